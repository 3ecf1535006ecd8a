"""Wrappers through which other tools use an image as they would a virtual environment."""

import shlex
from contextlib import suppress
from pathlib import Path

from torchkiln.image.freshness import checksums_path, keep_checksums
from torchkiln.image.outputs.image import Image
from torchkiln.image.store import current_path
from torchkiln.project.model import Project
from torchkiln.project.sites import find_site
from torchkiln.runtime.describe import describe_run
from torchkiln.runtime.library import quote
from torchkiln.system.assets import START_LIBRARY
from torchkiln.system.errors import InputError, KilnError
from torchkiln.system.files import ignore_in_git, write_atomic
from torchkiln.system.records import Record, read_record
from torchkiln.workflows.launchers import ENV_FILE, write_launcher

_LAUNCHER = "torchkiln-launch"
_HEADING = "#!/bin/sh\n# A wrapper that torchkiln wrote.\n"
_NOT_PROGRAMS = ("activate", "torchkiln-exec")
_MOVED = "error: these wrappers were moved or copied\\nhint: write them again: torchkiln wrap --output FOLDER\\n"
_ACTIVATE = """# A wrapper that torchkiln wrote. Source it from bash or zsh to put this folder first on PATH.
if ! [ "${{BASH_SOURCE[0]:-$0}}" -ef {folder}/activate ]; then printf '{moved}' >&2; return 2; fi
case {folder} in *:*) echo "error: PATH cannot hold a colon, so call these wrappers by path" >&2; return 2 ;; esac
if typeset -f deactivate >/dev/null; then deactivate; fi
_path_before_wrappers=$PATH
deactivate() {{
    PATH=$_path_before_wrappers
    unset -f deactivate
}}
export PATH={folder}:"$PATH"
"""


class _Wrapped(Record):
    folders: tuple[str, ...]
    """These hold the wrappers of one image, and get those of new programs when it is built again."""


def programs_of(project: Project, image: Image) -> list[str]:
    if image.tag or not image.manifest or image.manifest.kind == "oci":
        raise InputError(f"{project.label(image.path)} cannot be wrapped", "build a SIF or a plain environment")
    if "programs" in image.manifest.absent_fields:
        raise InputError(f"{project.label(image.path)} is from before `wrap`", image.manifest.rebuild_command)
    return [name for name in image.manifest.programs if name not in _NOT_PROGRAMS]


def refuse_foreign_files(project: Project, folder: Path, programs: list[str]) -> None:
    for path in (folder / "bin" / name for name in (*programs, "activate")):
        if (path.is_symlink() or path.exists()) and not _is_a_wrapper(path):
            message = f"{project.label(path)} is in the way, and torchkiln did not write it"
            raise InputError(message, "choose another --output, such as a new folder")


def write_wrappers(project: Project, image: Image, site: str, folder: Path) -> None:
    assert image.manifest
    spec = describe_run(project, find_site(project, site), image, "wrapper").with_mount(folder)
    if not folder.exists() or spec.env:
        ignore_in_git(folder, (f"/{ENV_FILE}",))
    parts, call = [START_LIBRARY.with_name("wrapper.sh")], 'kiln_wrapper "$@"'
    write_launcher(
        project, image, spec, folder / _LAUNCHER, call, parts, wrappers=folder / "bin", name=image.manifest.name
    )
    write_atomic(folder / "bin/activate", _ACTIVATE.format(folder=shlex.quote(str(folder / "bin")), moved=_MOVED))
    _write_programs(folder, programs_of(project, image))
    if image.path == current_path(project, image.manifest.name, image.kind):
        folders = dict.fromkeys([*map(str, _folders(image)), str(folder)])
        write_atomic(_record(image), _Wrapped(folders=tuple(folders)).to_json())


def update_wrappers(project: Project, image: Image) -> None:
    """Give a new build's programs their wrappers, and remove those of the programs that are gone."""
    if checksums_path(image).exists():
        keep_checksums(project, image)
    for folder in _folders(image):
        try:
            refuse_foreign_files(project, folder, programs := programs_of(project, image))
            _write_programs(folder, programs)
        except (KilnError, OSError) as error:
            project.reporter.warn(f"the wrappers in {project.label(folder)} were not updated: {error}")


def _write_programs(folder: Path, programs: list[str]) -> None:
    for name in programs:
        guard = f"""[ "$0" -ef {shlex.quote(str(folder / "bin" / name))} ] || {{ printf '{_MOVED}' >&2; exit 2; }}"""
        text = f'{_HEADING}{guard}\nexec /bin/bash {shlex.join([str(folder / _LAUNCHER), name])} "$0" "$@"\n'
        if not ((path := folder / "bin" / name).exists() and path.read_bytes() == text.encode()):
            write_atomic(path, text)
        path.chmod(0o755)
    for path in (folder / "bin").iterdir():
        if path.name not in (*programs, "activate") and _is_a_wrapper(path):
            path.unlink()


def _is_a_wrapper(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return not path.is_symlink() and b"A wrapper that torchkiln wrote" in file.read(len(_HEADING))
    return False


def _folders(image: Image) -> list[Path]:
    """Return those that still hold this image's wrappers."""
    with suppress(InputError):
        launchers = (Path(each, _LAUNCHER) for each in read_record(_Wrapped, _record(image), "", "").folders)
        return [each.parent for each in launchers if each.exists() and quote(str(image.path)) in each.read_text()]
    return []


def _record(image: Image) -> Path:
    return image.path.with_name(f".{image.path.name}.wrappers.json")

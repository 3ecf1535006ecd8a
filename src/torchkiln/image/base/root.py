"""Another image as the base: unpacking it, checking that it suits the lock, and fitting it out."""

import os
import re
import stat
import sys
from pathlib import Path

from packaging.version import Version

from torchkiln import process
from torchkiln.assets import CONTAINERS
from torchkiln.cache import Bucket
from torchkiln.conda.toolchain import tool
from torchkiln.errors import NO_NAMESPACES, InputError, Unavailable
from torchkiln.files import fingerprint, overwrite
from torchkiln.image.base import as_mapped_root
from torchkiln.image.base.custom import Base
from torchkiln.image.formats import sif
from torchkiln.image.manifest import PREFIX
from torchkiln.lock.model import Lock
from torchkiln.project import Project

_LIBRARY_FOLDERS = ("lib/x86_64-linux-gnu", "lib64", "usr/lib/x86_64-linux-gnu", "usr/lib64", "usr/lib")
_OWN_TORCH = ("usr/lib*/python3*", "usr/local/lib*/python3*", "opt/*/lib/python3*", "opt/*/envs/*/lib/python3*")
_OUR_FILES = (".singularity.d/env/96-torchkiln.sh", ".singularity.d/test", ".singularity.d/runscript.help")


def unpack_base(project: Project, base: Base, root: Path, *, offline: bool) -> None:
    is_image = isinstance(base.source, Path) and base.source.is_file()
    image = Path(base.source) if is_image else _as_sif(project, base, offline)
    start = sif.file_system_start(image)
    if start is None:
        raise InputError(f"the base {base.label} is encrypted or not a squashfs image", "build it again unencrypted")
    unsquashfs = tool(project, "unsquashfs", offline=offline)
    argv: process.Argv = [unsquashfs, "-no-xattrs", "-no-progress", "-offset", str(start), "-dest", root]
    with project.reporter.stage("Unpacking the base"):
        # Only root could make the device files, and a runtime brings its own.
        process.capture([*argv, "-excludes", image, "dev/*"]).require("unpacking the base")
        _make_ours(root)


def _as_sif(project: Project, base: Base, offline: bool) -> Path:
    """Cached, so that changing a package does not run the Dockerfile again."""
    kept = project.cache.path(Bucket.BASES) / f"{fingerprint(base.identity)[:24]}.sif"
    with project.cache.lock_path(kept), project.cache.scratch() as work:
        if not kept.exists():
            if offline and base.digests:
                raise Unavailable(f"--offline, but the cache lacks the base {base.label}", "build once with a network")
            (work / "base.def").write_text(base.definition, encoding="utf-8")
            with project.reporter.stage(f"Building the base {base.label}"):
                _apptainer_build(project, base, work, offline)
            kept.parent.mkdir(exist_ok=True)
            (work / "base.sif").replace(kept)
    return kept


def _apptainer_build(project: Project, base: Base, work: Path, offline: bool) -> None:
    apptainer = tool(project, "apptainer", offline=offline)
    # A site's binds have no mount points in an image that is being built.
    env = {
        name: value for name, value in os.environ.items() if not re.match("(APPTAINER|SINGULARITY)_(BIND|MOUNT)", name)
    }
    env |= project.mirrors.network_variables | {
        "APPTAINER_CACHEDIR": str(project.cache.path(Bucket.TOOL_CACHES) / "apptainer"),
        "APPTAINER_TMPDIR": str(work),
        "PATH": f"{apptainer.parent}:{env.get('PATH', os.defpath)}",
    }
    start: process.Argv = [sys.executable, "-I", as_mapped_root.__file__] if _root_lacks_capabilities() else []
    quick = f"-comp zstd -Xcompression-level 1 -processors {project.jobs} -mem 512M"

    def attempt(*options: str) -> process.ProcessResult:
        argv = [*start, apptainer, "build", "--mksquashfs-args", quick, *options, work / "base.sif"]
        return process.capture([*argv, base.source or work / "base.def"], env=env, cwd=base.context or work)

    done = attempt()
    # The host's fakeroot cannot load in an image with another C library.
    if done.code and re.search(r"faked|fakeroot: |libfakeroot|libs/fakeroot", done.tail):
        done = attempt("--ignore-fakeroot-command")
    if done.code and base.definition and NO_NAMESPACES.search(done.tail):
        hint = "build the Dockerfile elsewhere, and give --base its SIF or archive"
        raise Unavailable("this host blocks user namespaces, which a Dockerfile's steps need", hint, done.tail)
    done.require(f"building the base {base.label}", "`torchkiln convert` shows the definition that was run")


def _root_lacks_capabilities() -> bool:
    held = re.search(r"CapPrm:\s*(\w+)", Path("/proc/self/status").read_text())
    count = int(Path("/proc/sys/kernel/cap_last_cap").read_text()) + 1
    return os.geteuid() == 0 and held is not None and int(held[1], 16) != (1 << count) - 1


def _make_ours(root: Path) -> None:
    """Some bases have files that not even their owner may read."""
    root.chmod(0o755)
    for parent, folders, files in os.walk(root):
        for names, needed in ((folders, 0o700), (files, 0o400)):
            for path in (Path(parent, name) for name in names):
                mode = path.lstat().st_mode
                if mode & needed != needed:
                    path.chmod(stat.S_IMODE(mode) | needed)


def check_base(project: Project, root: Path, label: str, lock: Lock) -> None:
    """Refuse a base on which the environment could not run, or would not be the one that runs."""
    found, needed = _glibc(root), Version(lock.record.glibc)
    if not found:
        raise InputError(
            f"the base {label} has no x86_64 glibc, which torch needs", "use one like Debian or Rocky Linux"
        )
    if found < needed:
        message = f"the base {label} has glibc {found}, and the lock needs {needed}"
        raise InputError(message, "use a newer base, or lock for older systems: TORCHKILN_GLIBC=2.17")
    # Writing through a link would write to this host.
    for path in (root / "opt", root / ".singularity.d", root / ".singularity.d/env"):
        if path.is_symlink():
            raise InputError(f"/{path.relative_to(root)} is a link in the base {label}", "make it a folder")
    if os.path.lexists(root / PREFIX.relative_to("/")):
        raise InputError(f"the base {label} already has {PREFIX}", "use a base with no environment there")
    if shadows := _shadows(root):
        message = (
            f"the base {label} sets {' and '.join(shadows)}, so its own Python or torch would shadow the locked one"
        )
        raise InputError(message, "use a plainer base, or a Dockerfile that starts FROM it and empties that variable")
    for torch in (path for pattern in _OWN_TORCH for path in root.glob(f"{pattern}/*-packages/torch")):
        project.reporter.warn(f"the base has its own torch, /{torch.relative_to(root)}; it takes space but is not used")
    if not any(_inside(root, f"{folder}/g++").exists() for folder in ("usr/bin", "usr/local/bin")):
        project.reporter.note("the base has no g++, which torch.compile needs")


def _glibc(root: Path) -> Version | None:
    for library in (_inside(root, f"{folder}/libc.so.6") for folder in _LIBRARY_FOLDERS):
        # Bytes 18 and 19 of an ELF file name its processor.
        if library.is_file() and (content := library.read_bytes())[18:20] == b"\x3e\0":
            named = re.findall(rb"release version (2\.\d+)", content) or re.findall(rb"GLIBC_(2\.\d+)", content)
            return max((Version(text.decode()) for text in named), default=None)
    return None


def _shadows(root: Path) -> list[str]:
    """The base's variables that lead to another Python's packages. Its scripts are read, not run."""
    values: dict[str, str] = {}
    for script in sorted(root.glob(".singularity.d/env/*.sh")):
        text = script.read_text(encoding="utf-8", errors="replace")
        for name, value in re.findall(r"(?m)^\s*(?:export\s+)?(PYTHONPATH|PYTHONHOME|LD_LIBRARY_PATH)=(.*)", text):
            values[name] = f"{values.get(name, '')}:{value}" if name in value else value
    shadows = []
    for name, value in values.items():
        for folder in re.findall(r"/[^\s:\"'}]+", value):
            packages = name == "PYTHONPATH" and re.search(r"/python\d|-packages", folder)
            holds = _inside(root, folder + ("/libtorch.so" if name == "LD_LIBRARY_PATH" else "/torch")).exists()
            if name == "PYTHONHOME" or packages or holds:
                shadows.append(f"{name}={folder}")
    return shadows


def _inside(root: Path, path: str) -> Path:
    """Where a path of the image leads, with its links followed inside the image."""
    waiting, place = path.split("/")[::-1], root
    for _ in range(200):
        if not waiting:
            break
        part = waiting.pop()
        place = (place.parent if place != root else root) if part == ".." else place / part
        if place != root and place.is_symlink():
            target = place.readlink()
            place = root if target.is_absolute() else place.parent
            waiting += str(target).split("/")[::-1]
    return place


def adapt_base(root: Path) -> None:
    """Put the environment on the base's PATH. The base keeps its own variables and its entrypoint."""
    for name in _OUR_FILES:
        overwrite(root / name, (CONTAINERS / "root" / name).read_bytes(), 0o755)
    for name in ("mnt", ".singularity.d/libs"):
        if not os.path.lexists(root / name):
            (root / name).mkdir()

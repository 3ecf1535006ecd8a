"""A folder from which Docker or Apptainer alone rebuilds a locked environment."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from string import Template

from torchkiln import __version__
from torchkiln.conda.first_use import micromamba_lock
from torchkiln.conda.lockfile import read_conda_lock
from torchkiln.dockerfile.context import Context
from torchkiln.dockerfile.convert import convert_text, unresolved
from torchkiln.image.manifest import MANIFEST_FILE, Manifest, TorchBuild
from torchkiln.image.packages.shipped import read_folder, write_files
from torchkiln.image.packages.variables import activation_files
from torchkiln.image.project.working_copy import own_files
from torchkiln.lock.model import Lock
from torchkiln.lock.torch.sources import TITLES
from torchkiln.net import trees
from torchkiln.net.mirrors import DEFAULT_CONDA_ALIAS, default_pip_index
from torchkiln.net.registry import Reference
from torchkiln.project.model import Project
from torchkiln.project.settings import Settings
from torchkiln.system.assets import BENCH, CONTAINERS
from torchkiln.system.errors import InputError
from torchkiln.system.files import fingerprint, overwrite, write_atomic
from torchkiln.system.source_folders import copy_sources

_MARKER = ".torchkiln"


class _Blanks(Template):
    delimiter = "@@"  # a recipe is full of dollar signs


def export_recipes(
    project: Project, name: str, lock: Lock, folder: Path, base: str, build_args: Mapping[str, str]
) -> None:
    if folder.exists() and not (folder / _MARKER).exists() and (folder.is_file() or any(folder.iterdir())):
        raise InputError(
            f"{project.label(folder)} is in the way, and torchkiln did not write it", "choose another --output"
        )
    with project.cache.scratch() as draft:
        _write(project, name, lock, draft, str(Reference.parse(base)), build_args)
        # File by file, so that whatever the user has added to an earlier export stays.
        for path in sorted(path for path in draft.rglob("*") if path.is_file()):
            target = folder / path.relative_to(draft)
            write_atomic(target, path.read_bytes())
            if target.is_file():
                shutil.copymode(path, target)


def _write(project: Project, name: str, lock: Lock, folder: Path, base: str, build_args: Mapping[str, str]) -> None:
    overwrite(folder / _MARKER, "`torchkiln export` writes this folder.\n")
    for file, text in lock.texts.items():
        overwrite(folder / "lock" / file, text)
    write_files(read_folder(BENCH, "bench", "*.py") | read_folder(CONTAINERS / "prefix", "prefix"), folder)
    write_files(read_folder(CONTAINERS / "root/.singularity.d/env", "apptainer", "96-*"), folder)
    write_files(activation_files(lock.record.variables, "prefix"), folder)
    _write_pip_lists(project, lock, folder / "pip")
    overwrite(folder / MANIFEST_FILE, _manifest(name, lock, base, project.settings.compiler).to_json())
    micromamba = next(p for p in read_conda_lock(micromamba_lock(project, lock.platform)) if p.name == "micromamba")
    needs_git = any(trees.is_git(package.url) for package in lock.record.pip)
    tools = {"bzip2": True, "g++": project.settings.compiler, "git": needs_git}
    torch_option = f'--extra-index-url "$TORCH_INDEX/{lock.variant.name}"'
    blanks = {
        "NAME": name,
        "SUMMARY": lock.describe(),
        "BASE": base,
        "TOOLS": " ".join(tool for tool, needed in tools.items() if needed),
        # The public addresses, not this machine's mirrors: the folder is for other people.
        "CONDA_ALIAS": DEFAULT_CONDA_ALIAS,
        "PIP_INDEX": default_pip_index(),
        "TORCH_INDEX": Settings.torch_index,
        "TORCH_OPTION": torch_option if lock.record.source == "pytorch" else "",
        "MICROMAMBA_URL": micromamba.url,
        "MICROMAMBA_SHA256": micromamba.sha256,
    }
    texts = {
        file: _Blanks((CONTAINERS / "docker" / file).read_text(encoding="utf-8")).substitute(blanks)
        for file in ("Dockerfile", "README.md")
    }
    overwrite(folder / "certificates/README", "A CA bundle saved here as bundle.crt is used for the downloads.\n")
    texts[f"{name}.def"] = convert_text(
        texts["Dockerfile"], "Dockerfile", Context(folder), unresolved, build_args
    ).definition
    for file, text in texts.items():
        overwrite(folder / file, text)


def _write_pip_lists(project: Project, lock: Lock, folder: Path) -> None:
    """Write one list of wheels and one of sources, since pip cannot mix them, and copy local files in."""

    def portable(address: str) -> str:
        if not address.startswith("."):
            return address
        source = project.root / address
        copy = folder / "local" / fingerprint(address)[:8] / source.resolve().name
        if not os.path.lexists(copy):
            copy.parent.mkdir(parents=True)
            if source.is_dir():
                _copy_public_sources(project, source, copy)
            else:
                shutil.copy(source, copy)
        return f"./{copy.relative_to(folder)}"

    packages = lock.record.pip
    options = {f"--extra-index-url {portable(p.index)}" for p in packages if p.index and p.index not in TITLES}
    options |= {f"--find-links {portable(p.links)}" for p in packages if p.links}
    lists: dict[str, list[str]] = {"wheels.txt": [], "sources.txt": []}
    for package in packages:
        line = portable(package.requirement) + (f" --hash=sha256:{package.sha256}" if package.sha256 else "")
        lists["sources.txt" if package.from_source else "wheels.txt"].append(line)
    overwrite(folder / "indexes.txt", "".join(f"{line}\n" for line in sorted(options)))
    for file, lines in lists.items():
        overwrite(folder / file, "".join(f"{line}\n" for line in lines))


def _copy_public_sources(project: Project, source: Path, copy: Path) -> None:
    """Copy a local package without the files that git ignores and the hidden ones that it does not track."""
    public = {path.relative_to(source) for path in own_files(replace(project, root=source), ())}
    for path in [path for path in copy_sources(source, copy).rglob("*") if path.is_file()]:
        if not public & {path.relative_to(copy), *path.relative_to(copy).parents}:
            path.unlink()


def _manifest(name: str, lock: Lock, base: str, compiler: bool) -> Manifest:
    record, variant = lock.record, lock.variant
    return Manifest(
        name=name,
        id=fingerprint([name, lock.texts, base, __version__])[:12],
        kind="export",
        flavor=record.flavor,
        variant=record.variant,
        source=record.source,
        python=record.python,
        torch=TorchBuild(version=record.torch["torch"], cuda=variant.cuda, hip=variant.rocm),
        compress=None,
        compiler=compiler,
        base=base,
        torchkiln=__version__,
        platform=lock.platform.name,
        imports=(),
        packages=dict(sorted(lock.versions.items())),
    )

"""What the files beside a spec add to it: another tool's lock, the Python to use, and pixi's tables."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from torchkiln.catalog.flavors import CORE
from torchkiln.catalog.target import PYTHONS
from torchkiln.spec.conda_syntax import is_within
from torchkiln.spec.model import Document, Hint, LockedVersion, Pin, Spec, applies, python_pin
from torchkiln.spec.readers import environment_yml, foreign_locks, pixi, pyproject_toml
from torchkiln.spec.readers.context import ReadContext, Source
from torchkiln.spec.readers.setup_files import declared_by_setup
from torchkiln.spec.rewrite import variant_in
from torchkiln.spec.rules import matches, pypi_name
from torchkiln.system.text import Origin, parse_toml

MANIFESTS = {
    "pixi.lock": ("pixi.toml", "pyproject.toml"),
    "uv.lock": ("pyproject.toml",),
    "poetry.lock": ("pyproject.toml",),
    "Pipfile.lock": ("Pipfile",),
    "conda-lock.yml": ("environment.yml", "environment.yaml"),
    "pylock.toml": (),
}
"""These are the names of other tools' locks, each with the files that it can be made from."""


def read_neighbours(context: ReadContext, source: Source) -> None:
    document, folder = context.document, source.path.parent
    if pyproject_toml.recognizes(source) and not pixi.recognizes(source):
        with source.expecting("see pixi's manual"):
            tables = parse_toml(source.text, source.label).get("tool", {}).get("pixi")
        if tables:
            pixi.read_tables(context, source, tables)
    if not document.python and any(
        path.name in ("setup.py", "setup.cfg") and path.parent == folder for path in context.opened
    ):
        declared = declared_by_setup(folder)
        if declared and _is_range(declared.python_requires):
            document.python.append(python_pin([declared.python_requires], Origin(context.label(declared.file))))
    for path in [path for top in dict.fromkeys((folder, context.root)) if (path := top / ".python-version").is_file()][
        :1
    ]:
        with context.open(path) as file:
            if found := re.search(r"(?m)^[a-z@-]*(3\.\d+)", file.text):
                document.preferred.insert(0, python_pin([f"=={found[1]}"], file.at(1)))
    locks = [folder / name for name in MANIFESTS if (folder / name).is_file()]
    if locks and source.path not in locks:
        with context.open(min(locks, key=lambda path: source.path.name not in MANIFESTS[path.name])) as lock:
            document.locked, document.locked_in = _versions_in(context, lock), lock.label
            foreign_locks.follow(context, lock, document.locked)


def _is_range(text: str) -> bool:
    try:
        return bool(SpecifierSet(text))
    except InvalidSpecifier:
        return False


def _versions_in(context: ReadContext, lock: Source) -> list[LockedVersion]:
    if lock.path.name != "conda-lock.yml":
        return foreign_locks.locked_versions(lock, context.document.platform)
    apart = ReadContext(context.root, Document(context.document.platform))
    environment_yml.read(apart, lock)
    conda = [LockedVersion(i.name, i.version.lstrip("="), conda_build=i.build or "*") for i in apart.document.conda]
    return conda + [LockedVersion(item.name, item.specifier.lstrip("="), url=item.url) for item in apart.document.pip]


def follow_locked_torch(spec: Spec) -> None:
    """Turn the other lock's torch and Python into preferences, since they are chosen before anything is solved."""
    origin = Origin(spec.locked_in)
    usable = [each for each in spec.locked if any(applies(each.marker, python, spec.platform) for python in PYTHONS)]
    for name in CORE:
        found = [each for each in usable if matches(f"conda.{name}", each.name) and re.match(r"\d", each.version)]
        if releases := dict.fromkeys(f"=={re.split('[^0-9.]', each.version)[0].rstrip('.')}" for each in found):
            spec.preferred.append(Pin(name, tuple(releases), origin, requested=False))
        for each in found if name == "torch" else ():
            if variant := variant_in(f"{each.version.partition('+')[2]} {each.conda_build}"):
                spec.hints.append(Hint(variant, f"torch {each.version}", origin))
    if pythons := [each.version for each in usable if each.name == "python"]:
        spec.preferred.append(python_pin([f"=={'.'.join(pythons[0].split('.')[:2])}"], origin))
    elif any(each.wheels for each in usable):
        fitting = foreign_locks.pythons_with_wheels(usable, spec.platform)
        spec.preferred.append(python_pin([f"=={python}" for python in fitting], origin))


def behind_the_spec(spec: Spec) -> Iterator[str]:
    """Yield each package of the spec that the other lock lacks, or has at a version which the spec does not allow."""
    for name, wanted, allows, origin in _demands(spec):
        versions = [each.version for each in spec.locked if name in (each.name, pypi_name(each.name))]
        if not versions:
            yield f"{name} is missing"
        elif not any(map(allows, versions)):
            yield f"{name} {versions[0]} is not {wanted} ({origin})"


def _demands(spec: Spec) -> Iterator[tuple[str, str, Callable[[str], bool], Origin]]:
    for item in (item for item in spec.pip if item.name and not item.url):
        yield item.name, item.specifier, partial(SpecifierSet(item.specifier).contains, prereleases=True), item.origin
    for package in spec.conda:
        yield package.name, package.version, partial(is_within, versions=package.version), package.origin

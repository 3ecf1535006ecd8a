"""Gathering all that is added to a spec, and naming what the code imports and a lock may still lack."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from torchkiln.catalog.flavors import CORE, Flavor
from torchkiln.project.model import Project
from torchkiln.spec.conda_syntax import parse_conda
from torchkiln.spec.inferred.code import Code, Import
from torchkiln.spec.inferred.entry_points import core_files, startup_imports
from torchkiln.spec.inferred.programs import signs_of_libraries, started_programs
from torchkiln.spec.inferred.steps import read_steps
from torchkiln.spec.model import Addition, CondaItem, Note, Pin, PipItem, Spec
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.readers.package_metadata import own_packages
from torchkiln.spec.rules import MODULES, OPENCV, PROGRAMS, matches, pypi_name
from torchkiln.system.assets import is_torchkilns_own_clone
from torchkiln.system.errors import InputError

_IMPORTED = "the code imports it, and the spec does not list it"
# Packages whose names differ only so are builds of one thing, as faiss-cpu and faiss-gpu are.
_BUILD = re.compile(r"(-(cpu|gpu|cuda\w*|cu\d+|rocm\w*|nightly|full|lite|simd|binary|headless))+$")


def find_additions(project: Project, spec: Spec) -> tuple[list[Addition], list[Note]]:
    """Return what the project needs beyond its spec, and notes on the install steps that are not followed."""
    if not project.settings.infer or is_torchkilns_own_clone(project.root):
        return [], []
    code = Code(project)
    try:
        packages = list(own_packages(project, spec))
    except InputError:  # which stops a build, but no lock
        packages = []
    own = [*(package.name for package in packages), project.root.name]
    own += [name for name in code.own_modules if (project.root / name / "__init__.py").is_file()]
    steps = read_steps(project, spec, [canonicalize_name(name) for name in own])
    listed = {_thing(line.name) for line in spec.lines} | {pin.name for pin in spec.torch if pin.requested}
    unpinned = {item.name for item in spec.pip} - {item.name for item in spec.pip if item.specifier or item.url}
    found: dict[tuple[bool, str], Addition] = {}
    # A package that is to come from somewhere else must not be replaced by a public one of that name.
    elsewhere = {_thing(name) for name, _ in steps.left_out}
    by_code = (
        each for each in _of_the_code(code, startup_imports(code, packages)) if _thing(each.name) not in elsewhere
    )
    for each in (*steps.additions, *by_code):
        is_a_pin = each.kind == "step" and isinstance(each.item, PipItem) and each.item.specifier
        if each.kind == "system":
            found.setdefault((True, each.name), each)
        elif _thing(each.name) not in listed or (is_a_pin and each.name in unpinned):
            found.setdefault((False, _thing(each.name)), each)
    taken = listed | {name for _, name in found}
    return list(found.values()), [note for name, note in steps.left_out if not name or _thing(name) not in taken]


def _of_the_code(code: Code, at_startup: Mapping[str, Sequence[Import]]) -> Iterator[Addition]:
    core = core_files(code)
    needed = [each for imports in at_startup.values() for each in imports]
    others = [each for each in code.third_party_imports(files=core) if not matches("pip.large", each.package.lower())]
    for each in (each for each in (*needed, *others) if each.module in MODULES and each.module != "torch"):
        item = parse_requirement(each.package, each.origin)
        if not matches("pip.never_added", item.name):
            yield Addition("module", item, _IMPORTED)
    for each in (each for each in (*needed, *others) if matches("conda.modules", each.module)):
        yield Addition("system", parse_conda(each.module, each.origin), _IMPORTED)
    for program, origin in started_programs(code, core).items():
        if program in PROGRAMS:
            yield Addition("system", parse_conda(PROGRAMS[program], origin), "the code starts it as a program")
    for package, origin in signs_of_libraries(code, core):
        yield Addition("system", parse_conda(package, origin), "the code asks for a renderer that needs no GPU")


def with_additions(spec: Spec, additions: Sequence[Addition], flavor: Flavor) -> Spec:
    """Return the spec with the steps and torch's companions among its lines. The others wait for a first solution."""
    spec = replace(spec, pip=list(spec.pip), conda=list(spec.conda), torch=list(spec.torch), notes=list(spec.notes))
    taken = []
    for each in additions:
        if flavor.vendor != "nvidia" and matches("pip.gpu_sources", each.name):
            spec.notes.append(Note("left out", each.name, "it needs a CUDA flavor", each.item.origin))
            continue
        taken.append(each)
        if each.name in CORE:
            spec.torch.append(Pin(each.name, ("",), each.item.origin))
        elif each.kind == "step" and isinstance(each.item, CondaItem):
            spec.conda.append(each.item)
        elif each.kind == "step" and isinstance(each.item, PipItem):
            spec.pip.append(each.item)
    return replace(spec, additions=taken)


def is_met(addition: Addition, versions: Mapping[str, str]) -> bool:
    """Return whether these packages include the one that an addition asks for, or another build of it."""
    if isinstance(item := addition.item, PipItem) and item.specifier and item.name in versions:
        return SpecifierSet(item.specifier).contains(versions[item.name], prereleases=True)
    return _thing(addition.name) in map(_thing, versions)


def unmet_imports(project: Project, versions: Mapping[str, str]) -> list[Import]:
    """Return the imports that none of these packages is known to supply. Only the built image tells for sure."""
    things = set(map(_thing, versions))
    words = {word for name in things for word in (name.replace("-", ""), *name.split("-"), name.removeprefix("py"))}

    def is_supplied(each: Import) -> bool:
        if each.module in MODULES:
            return _thing(parse_requirement(each.package, each.origin).name) in things
        return each.package.replace("-", "") in words

    return [each for each in Code(project).third_party_imports() if not is_supplied(each)]


def _thing(name: str) -> str:
    """Return one name for a package on conda and on PyPI, and for all of its builds."""
    name = pypi_name(name)
    return OPENCV[0] if name in OPENCV else "torch" if matches("conda.torch", name) else _BUILD.sub("", name)

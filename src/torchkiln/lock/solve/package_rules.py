"""Applying what rules.toml knows of packages: what they need but do not declare, and which exclude each other."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatch

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln.catalog.flavors import CORE, TRITONS
from torchkiln.lock.model import PipPackage
from torchkiln.lock.solve.local_index import Stub
from torchkiln.lock.solve.partition import OURS, Partition, as_pip
from torchkiln.spec.conda_syntax import conda_range
from torchkiln.spec.inferred.additions import is_met
from torchkiln.spec.model import Note, PipItem
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.rules import LIBRARIES, LIMITS, OPENCV, TRITON_FOR_TORCH, matches
from torchkiln.system.errors import Unsatisfiable


def with_companions(partition: Partition, names: Iterable[str]) -> Partition:
    """Return the partition in which conda, if it supplies torch, also supplies the companions that pip needs."""
    return (
        replace(partition, family=partition.family | (set(names) & set(CORE)))
        if partition.conda_owns_torch
        else partition
    )


def with_one_opencv(partition: Partition, solved: Sequence[PipPackage]) -> tuple[Partition, tuple[PipPackage, ...]]:
    """Return the partition and the packages with one OpenCV: the one that the user named, or else the fullest."""
    pinned = {item.name: bool(item.specifier) for item in partition.pip}
    builds = [name for name in OPENCV if any(package.name == name for package in solved)]
    kept = min(builds, key=lambda name: (not pinned.get(name), name not in pinned), default="")
    surplus = [name for name in builds if name != kept]
    notes = [Note("dropped", name, f"only one build can own cv2, and {kept} does") for name in surplus]
    return partition.changed(*notes), tuple(package for package in solved if package.name not in surplus)


def with_one_triton(partition: Partition, solved: Sequence[PipPackage]) -> Partition:
    tritons, on_rocm = [p for p in solved if p.name in TRITONS], bool(partition.choice.torch.variant.rocm)
    tritons.sort(key=lambda p: (("rocm" in p.name) != on_rocm, p.name != "triton"))
    notes = [Note("dropped", p.name, f"torch's own {tritons[0].name} takes its place") for p in tritons[1:]]
    stubs = [Stub(package.name, Version(tritons[0].version).public) for package in tritons[1:]]
    return partition.changed(*notes, tritons=(*partition.tritons, *stubs))


def with_missing_triton(partition: Partition) -> Partition:
    """Return the partition with Triton's wheel, if torch is a CUDA build from conda that comes without Triton."""
    torch = partition.choice.torch
    release = TRITON_FOR_TORCH.get(f"{torch.version.major}.{torch.version.minor}")
    if not (partition.conda_owns_torch and torch.variant.cuda and release) or "triton" in partition.requested:
        return partition
    listed = partition.channels.records(["pytorch"])["pytorch"]
    builds = (r for r in listed if str(r.version) == str(torch.version) and fnmatch(str(r.build), torch.build))
    has_own = all(any(each.split()[0] == "triton" for each in build.depends) for build in builds)
    if has_own or not partition.pip_has(item := PipItem("triton", release, OURS)):
        return partition
    note = Note("added", str(item), "torch.compile needs it on a GPU, and conda's torch comes without it")
    return partition.changed(note, for_conda_torch=(item,))


def with_libraries(partition: Partition, wheels: Mapping[str, str], present: Iterable[str] | None = None) -> Partition:
    """Return the partition with what these wheels load from the system, unless a `present` package supplies it.

    An empty version is one that is not known yet, and so is a `present` of None.
    """
    libraries, notes = list(partition.libraries), []
    for rule in LIBRARIES:
        among = {item.name for item in partition.pip} & wheels.keys() if rule.if_named else wheels
        found = (
            (each.specifier, wheels[each.name]) for each in map(Requirement, rule.wheels.split()) if each.name in among
        )
        is_needed = any(not specifier or (version and version in specifier) for specifier, version in found)
        is_there = rule.unless and (present is None or set(rule.unless.split()) & set(present))
        is_needed &= not rule.only_cuda or bool(partition.choice.torch.variant.cuda)
        if is_there or not is_needed or partition.python not in SpecifierSet(rule.python):
            continue
        wanted = map(Requirement, rule.conda.split())
        if rule.unless_base and partition.spec.on_custom_base:
            notes += (
                [] if rule.advice else [Note("left out", rule.conda, f"{rule.why}; the base is relied on for that")]
            )
        elif rule.advice:
            notes.append(Note("left out", rule.advice, rule.why))
        elif new := [each for each in wanted if each not in libraries and each.name not in partition.given_up]:
            libraries += new
            notes.append(Note("added", ", ".join(map(str, new)), rule.why))
    return partition.changed(*notes, libraries=tuple(libraries))


def without_dispensable(partition: Partition, names: Collection[str]) -> Partition:
    """Return the partition without the first of these libraries that can be done without."""
    blamed = (each.name for each in partition.libraries if each.name in names)
    if not (name := min((each for each in blamed if matches("conda.dispensable", each)), default="")):
        return partition
    note = Note(
        "left out", name, "it does not go with the other conda packages after all; a --base can supply its like"
    )
    libraries = tuple(each for each in partition.libraries if each.name != name)
    return partition.changed(note, libraries=libraries, given_up=partition.given_up | {name})


def with_system_packages(partition: Partition) -> Partition:
    """Return the partition with the programs and libraries that the project's Dockerfile and code call for."""
    named = {item.name for item in partition.conda}
    new = [each for each in partition.spec.additions if each.kind == "system" and each.name not in named]
    libraries = (*partition.libraries, *(Requirement(str(each.item)) for each in new))
    return partition.changed(*(each.note for each in new), libraries=libraries)


def with_imported(partition: Partition, versions: Mapping[str, str]) -> Partition:
    """Return the partition with the packages that the project's code imports, and that these ones do not include."""
    lacking = (each for each in partition.spec.additions if each.kind == "module" and not is_met(each, versions))
    new = [each for each in lacking if each.name not in CORE and each.item not in partition.pip]
    return partition.changed(*(each.note for each in new), pip=(*partition.pip, *(each.item for each in new)))


def with_known_limits(partition: Partition, versions: Mapping[str, str]) -> Partition:
    """Return the partition with the limits that rules.toml has for packages at these versions."""
    pinned = {item.name for item in partition.pip + partition.constraints if item.specifier}
    pinned |= {item.name for item in partition.conda if item.version}
    limited = partition
    for rule in LIMITS:
        limit, packages = parse_requirement(rule.limit, OURS), map(Requirement, rule.beside.split())
        relevant = any(each.name in versions and versions[each.name] in each.specifier for each in packages)
        gives_way = (rule.conda and not partition.conda_owns_torch) or (rule.soft and limit.name in pinned)
        if relevant and not gives_way and limit not in limited.constraints:
            _refuse_pins_beyond(partition, limit, rule.why)
            pinned.add(limit.name)
            limited = limited.changed(Note("added", rule.limit, rule.why), constraints=(*limited.constraints, limit))
            if any(item.name == limit.name for item in partition.conda):
                others = (cap for cap in limited.caps if cap[0] != limit.name)
                limited = replace(limited, caps=(*others, (limit.name, conda_range(limit.specifier))))
    return limited


def with_limits(partition: Partition, limits: Iterable[tuple[str, str]]) -> Partition:
    """Return the partition with limits that a solution has shown to be needed. The user's own pins win."""
    constraints, notes = list(partition.constraints), []
    for text, why in limits:
        limit = parse_requirement(text, OURS)
        pins = [item.specifier for item in partition.pip if item.name == limit.name]
        floors = (each.version for pin in pins for each in SpecifierSet(pin) if each.operator[0] in ">~")
        if any(pin.startswith("==") for pin in pins) or any(f not in SpecifierSet(limit.specifier) for f in floors):
            notes.append(Note("left out", text, f"{why}, but the spec's own pin wins"))
        elif limit not in constraints:
            constraints.append(limit)
            notes.append(Note("added", text, why))
    return partition.changed(*notes, constraints=tuple(constraints))


def _refuse_pins_beyond(partition: Partition, limit: PipItem, why: str) -> None:
    on_conda = [as_pip(item) for item in partition.conda if item.name == limit.name]
    for item in (item for item in (*partition.pip, *on_conda) if item.name == limit.name):
        floors = [c.version.removesuffix(".*") for c in SpecifierSet(item.specifier) if c.operator[0] in "=>~"]
        if any(floor not in SpecifierSet(limit.specifier) for floor in floors):
            message = f"{item} ({item.origin}) cannot go with torch {partition.choice.torch.release}: {why}"
            raise Unsatisfiable(message, f"pin {limit}, or take a newer torch")

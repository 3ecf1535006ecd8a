"""Which packages go to conda and which to pip, for one torch. What the solvers find can move them."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import rattler
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from torchkiln.catalog.flavors import CONDA_NAMES, CORE
from torchkiln.conda.channels import Channels, is_python_package, runs_on
from torchkiln.conda.lockfile import CondaPackage, dependency_closure
from torchkiln.lock.model import PipPackage
from torchkiln.lock.solve.cuda_tools import cuda_tools_for
from torchkiln.lock.solve.provided import Provided
from torchkiln.lock.torch.candidates import CandidateSet, wanted
from torchkiln.net.urls import strip_credentials
from torchkiln.project.settings import FILE_NAME
from torchkiln.spec.conda_syntax import conda_range, is_within, pip_ranges
from torchkiln.spec.model import Action, CondaItem, Note, PipItem, Spec, applies
from torchkiln.spec.pip_syntax import parse_requirement
from torchkiln.spec.rewrite import PIP_RUNS_LAST
from torchkiln.spec.rules import LIBRARIES, LIMITS, OPENCV, matches, pypi_name
from torchkiln.system.errors import InputError, Unsatisfiable
from torchkiln.system.text import Origin

OURS = Origin("")
"""This is the origin of what torchkiln adds."""

_SECOND_TORCH = "to the pip side, since conda's would bring a second torch"
_NOT_ON_CONDA = "to the pip side at the same version, which the channels lack for this Python"
_CONFLICT = "to the pip side at the same versions, since conda cannot install them together"

_ARM_VARIANT = "arm-variant"
"""This package chooses between CUDA for Arm servers (sbsa) and for Jetson boards (tegra)."""


class PackagePartition:
    """Each method that returns a boolean says whether it changed anything, which calls for solving again."""

    def __init__(self, spec: Spec, choice: CandidateSet, channels: Channels) -> None:
        self._spec, self._choice, self._channels = spec, choice, channels
        self._rearranged = spec.exported
        self.notes: list[Note] = []
        self.conda_owns_torch = bool(choice.torch.build)
        self.family = wanted(spec, choice.python)
        self.conda = list(spec.conda)
        self.pip = [item for item in spec.pip if applies(item.marker, choice.python, spec.platform)]
        self.constraints = [
            item for item in spec.constraints if applies(item.marker, choice.python, spec.platform) and not item.url
        ]
        self._caps: dict[str, list[str]] = {}
        self._libraries: list[Requirement] = []
        self._records = channels.records(["python", *(item.name for item in self.conda)])
        self.python, self._python_spec = self._choose_python()
        self._place_conda_items()
        self._place_cuda_tools()
        self.add_known_constraints({"torch": str(choice.torch.release)})
        self.add_libraries({item.name: "" for item in self.pip})

    @property
    def requested(self) -> list[str]:
        return sorted({item.name for item in self.conda} | {item.name for item in self.pip if item.name} | self.family)

    def conda_specs(self) -> list[str]:
        ranges: dict[str, list[str]] = {}
        for library in self._libraries:
            ranges.setdefault(library.name, []).append(str(library.specifier))
        builds = {}
        for item in map(self._from_its_channel, self.conda):
            ranges.setdefault(item.name, []).append(item.version)
            builds[item.name] = item.build
        for name, caps in self._caps.items():
            ranges.setdefault(name, []).extend(caps)
        if self.conda_owns_torch:
            ranges = {"pip": [], "setuptools": []} | ranges
            for candidate in self._choice.candidates:
                if candidate.name in self.family:
                    ranges[CONDA_NAMES[candidate.name]] = [f"=={candidate.version}"]
                    builds[CONDA_NAMES[candidate.name]] = candidate.build
            if cuda := self._choice.torch.variant.cuda:
                ranges["cuda-version"] = [f"{cuda}.*"]
                if self._spec.platform.machine == "aarch64" and self._channels.records([_ARM_VARIANT])[_ARM_VARIANT]:
                    ranges[_ARM_VARIANT], builds[_ARM_VARIANT] = [], "sbsa"
        specs = (f"{name} {_all_of(each)} {builds.get(name, '')}" for name, each in sorted(ranges.items()))
        return [self._python_spec, *(spec.strip().removesuffix(" *") for spec in specs)]

    def pip_items(self) -> list[PipItem]:
        """Return what pip is asked for. torch leads, so that the solver settles it first."""
        if self.conda_owns_torch:
            return self.pip
        # Much research code, and Triton, imports setuptools without asking for it.
        added = [*(name for name in CORE if name in self.family), "pip", "setuptools"]
        origins = {pin.name: pin.origin for pin in self._spec.torch if pin.requested}
        return [PipItem(name, "", origins.get(name, OURS)) for name in added] + self.pip

    def move_torch_dependents_to_pip(self, locked: Sequence[CondaPackage]) -> bool:
        def brings_torch(name: str) -> bool:
            return any(package.name in ("pytorch", "libtorch") for package in dependency_closure([name], locked))

        if self.conda_owns_torch:
            return False
        culprits = [item for item in self.conda if brings_torch(item.name)]
        for item in culprits:
            if not self._is_python(item):
                message = f"{item.name} needs conda's own torch, which would be a second one ({item.origin})"
                raise Unsatisfiable(message, "remove it, or let conda supply torch: --source conda-forge")
            self._move(item, _SECOND_TORCH)
        return bool(culprits)

    def apply_constraints(self, locked: Sequence[CondaPackage], provided: dict[str, Provided]) -> bool:
        """Hold what conda brought in to the pip side's pins and to the limits."""
        versions = {package.name: package.version for package in locked}
        changed = False
        for item in (*self.pip, *self.constraints):
            found = provided.get(item.name)
            if found and item.url:
                message = f"{item.name} is asked for by address, but a conda package needs it too ({item.origin})"
                self._rearranged = True
                raise Unsatisfiable(message, "move the packages that need it under `pip:`")
            name, version = (found.by.name, found.stub.version) if found else (item.name, versions.get(item.name))
            if version and (found or item.origin == OURS) and not is_within(version, conda_range(item.specifier)):
                changed |= self._cap(name, conda_range(item.specifier))
        if (cuda := self._choice.torch.variant.cuda) and "cuda-version" in versions:
            major = f"{cuda.partition('.')[0]}.*"
            changed |= not is_within(versions["cuda-version"], major) and self._cap("cuda-version", major)
        return changed

    def cap_conda_at_pip_versions(self, unhindered: Sequence[PipPackage], provided: dict[str, Provided]) -> bool:
        """Hold conda back to the versions that pip would take by itself."""
        changed = False
        for package in unhindered:
            found = provided.get(package.name)
            if found and package.name not in CORE and Version(package.version) < Version(found.stub.version):
                changed |= self._cap(found.by.name, f"<={package.version}")
        return changed

    def move_companions_to_conda(self, names: Iterable[str]) -> bool:
        """With conda's torch, a companion that a pip package needs has to be conda's too."""
        needed = (set(names) & set(CORE)) - self.family if self.conda_owns_torch else set()
        self.family |= needed
        return bool(needed)

    def with_one_opencv(self, solved: Sequence[PipPackage]) -> tuple[PipPackage, ...]:
        """Keep one build of OpenCV: the one that the user pinned or named, or else the fullest."""
        pinned = {item.name: bool(item.specifier) for item in self.pip}
        builds = [name for name in OPENCV if any(package.name == name for package in solved)]
        kept = min(builds, key=lambda name: (not pinned.get(name), name not in pinned), default="")
        surplus = [name for name in builds if name != kept]
        for name in surplus:
            self._note("dropped", name, f"only one build can own cv2, and {kept} does")
        return tuple(package for package in solved if package.name not in surplus)

    def add_libraries(self, wheels: Mapping[str, str], present: Iterable[str] | None = None) -> bool:
        """Add what these wheels load from the system, unless a package that is `present` meets that need.

        An empty version is one that is not known yet, and so is a `present` of None.
        """
        before = len(self._libraries)
        for rule in LIBRARIES:
            among = {item.name for item in self.pip} & wheels.keys() if rule.if_named else wheels
            found = (each for each in map(Requirement, rule.wheels.split()) if each.name in among)
            if not any(
                not each.specifier or (wheels[each.name] and wheels[each.name] in each.specifier) for each in found
            ):
                continue
            if rule.unless and (present is None or set(rule.unless.split()) & set(present)):
                continue
            if self.python not in SpecifierSet(rule.python):
                continue
            if rule.advice:
                self._note("left out", rule.advice, rule.why)
            elif rule.unless_base and self._spec.on_custom_base:
                self._note("left out", rule.conda, f"{rule.why}; the base is relied on for that")
            elif new := [each for each in map(Requirement, rule.conda.split()) if each not in self._libraries]:
                self._libraries += new
                self._note("added", ", ".join(map(str, new)), rule.why)
        return len(self._libraries) > before

    def add_known_constraints(self, versions: Mapping[str, str]) -> bool:
        """Add the limits that packages at these versions need but do not declare."""
        pinned = {item.name for item in self.pip + self.constraints if item.specifier}
        pinned |= {item.name for item in self.conda if item.version}
        before = len(self.constraints)
        for rule in LIMITS:
            limit, package = parse_requirement(rule.limit, OURS), Requirement(rule.beside)
            relevant = package.name in versions and versions[package.name] in package.specifier
            if not relevant or limit in self.constraints or (rule.conda and not self.conda_owns_torch):
                continue
            if not (rule.soft and limit.name in pinned):
                self._refuse_pins_beyond(limit, rule.why)
                self.constraints.append(limit)
                pinned.add(limit.name)
                self._note("added", rule.limit, rule.why)
                if any(item.name == limit.name for item in self.conda):
                    self._caps[limit.name] = [conda_range(limit.specifier)]
        return len(self.constraints) > before

    def add_limits(self, limits: Iterable[tuple[str, str]]) -> bool:
        """Add limits that a solution has shown to be needed. Each gives way to the user's own exact pin."""
        exact = {item.name for item in self.pip if item.specifier.startswith("==")}
        before = len(self.constraints)
        for text, why in limits:
            limit = parse_requirement(text, OURS)
            floors = (
                c.version
                for i in self.pip
                if i.name == limit.name
                for c in SpecifierSet(i.specifier)
                if c.operator[0] in ">~"
            )
            if limit.name in exact or any(floor not in SpecifierSet(limit.specifier) for floor in floors):
                self._note("left out", text, f"{why}, but the spec's own pin wins")
            elif limit not in self.constraints:
                self.constraints.append(limit)
                self._note("added", text, why)
        return len(self.constraints) > before

    def drop_pins_against_torch(self, explanation: str) -> bool:
        """Drop the pins of a conda export that suited conda's torch, where the wheel insists on others."""
        demanded = set(re.findall(r"\btorch(?:==\S+)? depends? on ([\w.-]+)", explanation))
        exported = {item.origin for item in self._spec.conda if self._spec.exported}
        clashing = [item for item in self.pip if item.name in demanded and item.origin in exported]
        for item in clashing:
            self.pip.remove(item)
            why = f"the wheel of torch {self._choice.torch.release} needs another version than conda's torch did"
            self._note("dropped", f"the pin {item}", why, item.origin)
        return bool(clashing)

    def relax_conda_pins(self, pip_has: Callable[[PipItem], bool]) -> bool:
        """After a conflict that is not the user's own, leave less to conda. What pip has keeps its version."""
        movable = [item for item in self.conda if self._rearranged and self._is_python(item) and pip_has(_as_pip(item))]
        for item in movable:
            self._move(item, _CONFLICT)
        if movable:
            self._caps.clear()
            return True
        pinned = [item for item in self.conda if item.version] if self._spec.exported else []
        for item in pinned:
            self.conda[self.conda.index(item)] = replace(item, version="", build="")
            self._note("dropped", f"the pin {item}", "the export's programs conflict on these channels", item.origin)
        return bool(pinned)

    def _choose_python(self) -> tuple[str, str]:
        """Return the release that conda will probably take, and the spec for it."""
        series = self._choice.python
        texts = {str(record.version) for record in self._records["python"]}
        listed = sorted(Version(text) for text in texts if text.removeprefix(f"{series}.").isdigit())
        if not listed:
            raise Unsatisfiable(f"the conda channels have no Python {series}", "pin another Python")
        allowed = [version for version in listed if all(pin.allows(version) for pin in self._spec.python)]
        if not allowed:
            pin = self._spec.python[0]
            why = "the conda channels lack that patch release"
            self._note("rewrote", f"python{pin.ranges[0]} as {series}.*", why, pin.origin)
        newest = str((allowed or listed)[-1])
        return newest, f"python {series}.*" if allowed in (listed, []) else f"python =={newest}"

    def _from_its_channel(self, item: CondaItem) -> CondaItem:
        """conda-lock loses `channel::` behind a mirror, so where channels compete, name that channel's build."""
        if not item.channel:
            return item
        listed, prefix = self._usable(item), self._channels.address_of(item.channel)
        own = [record for record in listed if strip_credentials(record.url).startswith(prefix)]
        if len(own) in (0, len(listed)):
            return item
        best = max(own, key=lambda record: (record.version, record.build_number))
        return replace(item, version=f"=={best.version}", build=str(best.build))

    def _usable(self, item: CondaItem) -> list[rattler.RepoDataRecord]:
        in_range = (record for record in self._records[item.name] if is_within(str(record.version), item.version))
        return [record for record in in_range if runs_on(record, self._choice.python)]

    def _place_conda_items(self) -> None:
        pinned_for_pip = {item.name for item in self.pip if item.specifier or item.url}
        for item in list(self.conda):
            available = bool(self._usable(item))
            if matches("conda.need_torch", item.name) and not (self.conda_owns_torch and available):
                self._move(item, _NOT_ON_CONDA if self.conda_owns_torch else _SECOND_TORCH)
            elif pypi_name(item.name) in pinned_for_pip and self._is_python(item):
                self.conda.remove(item)
                self._note("dropped", f"conda's {item.name}", PIP_RUNS_LAST, item.origin)
            elif available:
                continue
            elif self._is_python(item):
                self._move(item, _NOT_ON_CONDA)
            elif self._spec.exported and item.origin.file != FILE_NAME:
                self.conda.remove(item)
                self._note("dropped", str(item), "a part of the export that the channels lack", item.origin)
            else:
                raise _not_listed(item, self._records[item.name])

    def _place_cuda_tools(self) -> None:
        requirements, notes = cuda_tools_for(self._spec, self._choice.torch, self._channels)
        self._libraries += map(Requirement, requirements)
        self.notes += notes
        if requirements:
            self._caps["cuda-version"] = [f"{self._choice.torch.variant.cuda}.*"]

    def _refuse_pins_beyond(self, limit: PipItem, why: str) -> None:
        on_conda = [_as_pip(item) for item in self.conda if item.name == limit.name]
        for item in (item for item in self.pip + on_conda if item.name == limit.name):
            floors = [c.version.removesuffix(".*") for c in SpecifierSet(item.specifier) if c.operator[0] in "=>~"]
            if any(floor not in SpecifierSet(limit.specifier) for floor in floors):
                message = f"{item} ({item.origin}) cannot go with torch {self._choice.torch.release}: {why}"
                raise Unsatisfiable(message, f"pin {limit}, or take a newer torch")

    def _is_python(self, item: CondaItem) -> bool:
        return item.for_python or any(map(is_python_package, self._records[item.name]))

    def _cap(self, name: str, versions: str) -> bool:
        known = self._caps.setdefault(name, [])
        if versions in known:
            return False
        known.append(versions)
        self._rearranged = True
        return True

    def _move(self, item: CondaItem, why: str) -> None:
        moved = _as_pip(item)
        self.conda.remove(item)
        self.pip.append(moved)
        self._rearranged = True
        self._note("moved", item.name if moved.name == item.name else f"{item.name} as {moved.name}", why, item.origin)

    def _note(self, action: Action, what: str, why: str, origin: Origin | None = None) -> None:
        self.notes.append(Note(action, what, why, origin))


def _as_pip(item: CondaItem) -> PipItem:
    # pip cannot say "or"; of several alternatives, the last is the newest by convention.
    name, specifier = pypi_name(item.name), pip_ranges(item)[-1]
    if name.startswith("opencv-"):  # its wheels add a fourth number
        specifier = re.sub(r"^==\d+\.\d+\.\d+$", r"\g<0>.*", specifier)
    return PipItem(name, specifier, item.origin)


def _all_of(ranges: Iterable[str]) -> str:
    given = list(dict.fromkeys(filter(None, ranges)))
    return ",".join(f"({each})" if "|" in each and len(given) > 1 else each for each in given) or "*"


def _not_listed(item: CondaItem, records: Sequence[rattler.RepoDataRecord]) -> InputError:
    if not records:
        hint = "check the name; add its channel, or move it under `- pip:` if it is on PyPI"
        return InputError(f"no conda channel has {item.name} ({item.origin})", hint)
    versions = dict.fromkeys(str(version) for version in sorted(record.version for record in records))
    return Unsatisfiable(
        f"no conda channel has {item} ({item.origin})", f"the newest are {', '.join(list(versions)[-6:])}"
    )

"""Solving the conda side, as near to an earlier lock as the spec allows."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import date

from packaging.version import Version

from torchkiln.conda.channels import Channels, virtual_packages
from torchkiln.conda.lockfile import CondaPackage, parse_conda_lock
from torchkiln.lock.model import CONDA_FILE, Lock
from torchkiln.lock.solve.conda_problem import CondaProblem, without_replaced
from torchkiln.lock.solve.cutoff import Cutoff
from torchkiln.lock.solve.partition import Partition
from torchkiln.project.model import Project
from torchkiln.spec.model import Spec
from torchkiln.system.files import fingerprint
from torchkiln.system.tasks import head_start

# Each of these releases removed names that much older code uses, such as np.float.
_BREAKING_NUMPYS = {Version("1.24"): date(2022, 12, 18), Version("2"): date(2024, 6, 16)}


@dataclass
class CondaSolver:
    project: Project
    spec: Spec
    channels: Channels
    previous: Lock | None
    cutoff: Cutoff
    upgraded: frozenset[str]
    locks: dict[str, str] = field(default_factory=dict)
    """This has the text of each conda-lock.yml that is known so far, by the hash of its inputs."""
    _problems: dict[str, CondaProblem] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.previous and not self.upgraded & {package.name for package in self.previous.conda}:
            self.locks[self.previous.record.conda_inputs] = self.previous.texts[CONDA_FILE]

    def solve(self, partition: Partition) -> tuple[CondaPackage, ...]:
        inputs = self.inputs(partition)
        if inputs not in self.locks:
            text, replaced = self._problem(partition).solve(), dict(partition.replaced)
            self.locks[inputs] = without_replaced(text, partition.conda_specs(), replaced) if replaced else text
        return parse_conda_lock(self.locks[inputs], "the new conda lock")

    @contextmanager
    def head_start(self, partition: Partition) -> Iterator[Sequence[CondaPackage]]:
        """Run conda-lock during the block and yield its expected answer. A known answer needs neither."""
        expected = (
            () if self.inputs(partition) in self.locks or partition.replaced else self._problem(partition).expected
        )
        expected = expected if all(package.sha256 for package in expected) else ()
        with head_start(lambda: self.solve(partition)) if expected else nullcontext():
            yield expected

    def inputs(self, partition: Partition) -> str:
        """Return a hash of all that the conda side is asked for."""
        theirs = [[each.name, each.version] for each in self.spec.locked if each.conda_build]
        asked = [partition.conda_specs(), self._virtual_packages(partition), self.channels.stored]
        return fingerprint([*asked, *theirs, *partition.replaced])

    def _problem(self, partition: Partition) -> CondaProblem:
        inputs, specs, virtual = self.inputs(partition), partition.conda_specs(), self._virtual_packages(partition)
        if inputs not in self._problems:
            specs = self._nearest(partition, virtual) or specs
            self._problems[inputs] = CondaProblem(self.project, self.channels, specs, virtual)
        return self._problems[inputs]

    def _virtual_packages(self, partition: Partition) -> dict[str, str]:
        return virtual_packages(self.project.platform, self.project.settings.glibc, partition.choice.torch.variant.cuda)

    def _nearest(self, partition: Partition, virtual: dict[str, str]) -> list[str]:
        """Return exact specs that follow an earlier lock, or else the cutoff as far as that is possible."""
        specs, core = partition.conda_specs(), replace(partition, libraries=(), prebuilt=()).conda_specs()
        old = {package.name: package.filename for package in self.previous.conda} if self.previous else {}
        for each in (each for each in self.spec.locked if each.conda_build):
            old[each.name] = f"{each.name}-{each.version}-{each.conda_build.strip('*')}"
        # conda's matplotlib is an empty package that pins matplotlib-base, and pytorch pins libtorch.
        moving = [each for each in (self.previous.conda if self.previous else ()) if each.name in self.upgraded]
        versions = self.previous.versions if self.previous else {}
        parts = [name for each in moving for name in each.depends if versions.get(name) == each.version]
        old = {name: file for name, file in old.items() if name not in (*self.upgraded, *parts)}
        if old:
            return self.channels.nearest(specs, virtual, old)
        # Python and the libraries that we add are better for being new.
        dates = self.cutoff.later_dates() if self.spec.conda or any("torch" in spec for spec in specs) else ()
        limits = self._numpy_limits() if partition.conda_owns_torch else []
        moments: list[date | None] = [*dates, *[None] * bool(limits)]
        questions = (([*core, *limit], as_of) for limit in (*([each] for each in limits), []) for as_of in moments)
        dated = next(filter(None, (self.channels.solve(asked, virtual, as_of=as_of) for asked, as_of in questions)), [])
        # A library that is newer than the date must not take NumPy and the rest along with it.
        files = {record.name.normalized: record.file_name for record in dated}
        return self.channels.nearest(specs, virtual, files) if dated else []

    def _numpy_limits(self) -> list[str]:
        """Return the specs, best first, that keep the NumPy of conda's torch fit for pip packages older than that."""
        theirs = next(
            (Version(each.version) for each in self.spec.locked if each.name == "numpy" and each.version), None
        )
        written = self.cutoff.as_of or date.max
        later = [
            each for each, released in _BREAKING_NUMPYS.items() if (theirs < each if theirs else written < released)
        ]
        return [*[f"numpy =={theirs}"] * bool(theirs), *(f"numpy <{each}" for each in later)]

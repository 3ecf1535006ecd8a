"""The JSON that bench/ writes. Fields that the host has no use for pass through unchanged."""

from collections import Counter
from itertools import accumulate, pairwise
from typing import Annotated, Literal

from pydantic import AwareDatetime, Field, FiniteFloat, PositiveInt

from torchkiln.image.manifest import TorchBuild
from torchkiln.system.records import Model, Record

Seconds = Annotated[float, Field(gt=1e-12, lt=1e9)]


class BuildTag(Model):
    name: str
    id: str
    kind: str
    variant: str


class Host(Model):
    name: str


class Device(Model):
    id: str
    type: str
    name: str


class Measurement(Model):
    workload: str
    precision: str
    size: int
    device: str
    setting: str | None = None
    median_s: Seconds
    tflops: FiniteFloat | None
    gb_per_s: FiniteFloat | None = None
    bus_gb_per_s: FiniteFloat | None = None
    transport: str | None = None
    """An all-reduce has this and the bus bandwidth."""
    share_of_peak: FiniteFloat | None = None
    samples_s: tuple[Seconds, ...] = Field(min_length=1)
    samples_per_process: tuple[PositiveInt, ...] = ()
    sampled_at: tuple[FiniteFloat, ...] = ()
    """This is the time of each sample, if it was taken in turns with another image."""
    reference_s: tuple[Seconds | None, ...] = ()
    """On a CPU, this is the machine's own time beside each sample. A sample that had to share its cores has None."""
    handover_s: tuple[Seconds, ...] = ()
    """On several cores, this is each process's time for handing data from one core to another."""
    relative_error: float | None
    correct: bool

    @property
    def title(self) -> str:
        return f"{self.workload} {self.precision}".strip()

    @property
    def rate(self) -> tuple[float, str] | None:
        return (self.tflops, "TFLOP/s") if self.tflops else (self.gb_per_s, "GB/s") if self.gb_per_s else None

    @property
    def extent(self) -> str:
        return f"{self.size} x {self.size}" if self.tflops else f"{self.size >> 20} MiB" if self.size else ""

    @property
    def by_process(self) -> list[tuple[float, ...]]:
        if sum(self.samples_per_process) != len(self.samples_s):
            return [self.samples_s]
        return [self.samples_s[a:b] for a, b in pairwise(accumulate(self.samples_per_process, initial=0))]


class Reference(Model):
    """The machine's own speed during a run, from work that is the same in every image."""

    kernel: str
    threads: int
    best_s: tuple[Seconds, ...] = Field(min_length=1)
    """This has the best sample that was taken beside each process."""


class Finding(Model):
    id: str
    level: Literal["ok", "warning", "error"]
    message: str
    fix: str


class Result(Record):
    created: AwareDatetime
    build: BuildTag | None
    torch: TorchBuild
    python: str
    host: Host
    driver: str | None = None
    devices: tuple[Device, ...] = Field(min_length=1)
    no_gpu: str | None
    """This is why a GPU build was timed on the CPU."""
    threads: int
    measurements: tuple[Measurement, ...]
    reference: Reference | None = None
    warnings: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    packages: dict[str, str]
    from_build: bool = False
    """This says whether it is the quick check that ends a build."""

    def outranks(self, earlier: "Result | None") -> bool:
        """Building again on a login node must not hide what was timed on purpose."""
        return not earlier or earlier.from_build or not self.from_build

    @property
    def hardware(self) -> str:
        counts = Counter(device.name for device in self.devices)
        return ", ".join(name if count == 1 else f"{count} x {name}" for name, count in counts.items())

    @property
    def by_workload(self) -> dict[str, Measurement]:
        """Return the measurements by their titles. Of several devices, the first stands for the result."""
        found: dict[str, Measurement] = {}
        for each in self.measurements:
            found.setdefault(each.title, each)
        return found

    @property
    def correct(self) -> bool:
        return all(each.correct for each in self.measurements)


class Fit(Record):
    largest: int
    recommended: int
    margin_percent: float
    limited_by: str
    device: Device
    memory: int | None


class Facts(Model):
    torch: TorchBuild | None = None


class SelftestCheck(Model):
    id: str
    status: str
    reason: str
    remedy: str = ""


class UnmetNeed(Model):
    need: str
    """This is MODULE, MODULE:NAME, or a program's name after a `!`."""
    failure: str
    is_of_the_host: bool
    """This says whether the host lacks something, such as a GPU, so that it may work on another node."""
    conda_package: str
    """This most likely has the library that is missing, if one is."""


class Diagnosis(Record):
    unmet_needs: tuple[UnmetNeed, ...] = ()
    findings: tuple[Finding, ...]
    facts: Facts = Facts()
    checks: tuple[SelftestCheck, ...] = ()

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

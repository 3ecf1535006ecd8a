"""The JSON that bench/ writes. Fields that the host has no use for pass through unchanged."""

from typing import Literal

from pydantic import AwareDatetime, PositiveFloat

from torchkiln.image.manifest import TorchBuild
from torchkiln.records import Model, Record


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
    median_s: PositiveFloat
    tflops: float
    samples_s: tuple[float, ...]
    relative_error: float | None
    correct: bool


class Result(Record):
    created: AwareDatetime
    build: BuildTag | None
    torch: TorchBuild
    python: str
    host: Host
    devices: tuple[Device, ...]
    no_gpu: str | None
    """Why a GPU build was timed on the CPU."""
    threads: int
    measurements: tuple[Measurement, ...]
    packages: dict[str, str]

    @property
    def hardware(self) -> str:
        return ", ".join(f"{device.id} ({device.name})" for device in self.devices)


class Finding(Model):
    id: str
    level: Literal["ok", "warning", "error"]
    message: str
    fix: str


class Diagnosis(Record):
    findings: tuple[Finding, ...]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]

"""The check that ends a build: the doctor, then a quick benchmark."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.project.sites import Site
from torchkiln.results.measure import in_image
from torchkiln.results.model import Diagnosis, Finding, Result, UnmetNeed
from torchkiln.results.store import save_result
from torchkiln.runtime.apptainer import CannotRun
from torchkiln.runtime.binds import without_missing_binds
from torchkiln.runtime.describe import describe_run
from torchkiln.system.errors import KilnError

_OLDEST_PYTHON = Version("3.7")
# An image is often built for another machine's GPU, so these leave it to be checked on the CPU.
_UNFIT_FOR_THIS_HOST = (
    *("wrong-vendor", "no-driver", "driver-too-old", "driver-broken"),
    *("gpus-hidden", "arch-not-supported", "gpu-busy"),
)


@dataclass(frozen=True)
class Check:
    findings: tuple[Finding, ...] = ()
    result: Result | None = None
    saved: Path | None = None
    obstacle: KilnError | None = None
    """This is why the image could not be run on this host."""
    unmet_needs: tuple[UnmetNeed, ...] = ()

    @property
    def status(self) -> str:
        wrong = self.result and not self.result.correct
        if wrong or any(finding.level == "error" for finding in self.findings):
            return "failed"
        return "passed" if self.findings else "unchecked"


def check_image(project: Project, site: Site, image: Image, needs: Sequence[str] = (), *, offline: bool) -> Check:
    """Check an image, and try in it what a project `needs`, written as in `UnmetNeed`."""
    if image.manifest and Version(image.manifest.python) < _OLDEST_PYTHON:
        message = f"the check needs Python {_OLDEST_PYTHON} or later, and the image has {image.manifest.python}"
        return Check(
            obstacle=KilnError(message, "the image runs all the same; a later Python in the spec gets it checked")
        )
    asked = [f"--need={each}" for each in needs]
    try:
        spec = describe_run(without_missing_binds(project), site, image, offline=offline)
        with in_image(project, spec) as target:
            device = ["--device=cpu"] if spec.gpu == "cpu" else []
            diagnosis = target.diagnose([*device, *asked])
            if unfit := [finding for finding in diagnosis.errors if finding.id in _UNFIT_FOR_THIS_HOST]:
                device = ["--device=cpu"]
                warnings = [finding.model_copy(update={"level": "warning"}) for finding in unfit]
                on_cpu = target.diagnose([*device, *asked])
                diagnosis = Diagnosis(findings=(*warnings, *on_cpu.findings), unmet_needs=on_cpu.unmet_needs)
            if diagnosis.errors:
                return Check(diagnosis.findings, unmet_needs=diagnosis.unmet_needs)
            result = target.benchmark(["--quick", f"--threads={project.jobs}", *device])
    except CannotRun as obstacle:
        return Check(obstacle=obstacle)
    result = result.model_copy(update={"findings": diagnosis.findings, "from_build": True})
    return Check(diagnosis.findings, result, save_result(project, result), unmet_needs=diagnosis.unmet_needs)

"""The check that ends a build: the doctor, then a quick benchmark."""

from dataclasses import dataclass
from pathlib import Path

from torchkiln.errors import KilnError
from torchkiln.image.builds import Image
from torchkiln.image.runtime import CannotRun
from torchkiln.project import Project
from torchkiln.results.measure import in_image
from torchkiln.results.model import Finding, Result
from torchkiln.results.store import save_result


@dataclass(frozen=True)
class Check:
    findings: tuple[Finding, ...] = ()
    result: Result | None = None
    saved: Path | None = None
    obstacle: KilnError | None = None
    """Why the image could not be run on this host."""

    @property
    def status(self) -> str:
        wrong = self.result and not all(each.correct for each in self.result.measurements)
        if wrong or any(finding.level == "error" for finding in self.findings):
            return "failed"
        return "passed" if self.findings else "unchecked"

    @property
    def image_is_broken(self) -> bool:
        """As opposed to unfit for this host, which need not be the one that it is meant for."""
        return any(finding.id == "torch-import-failed" for finding in self.findings)


def check_image(project: Project, image: Image, *, offline: bool) -> Check:
    try:
        with in_image(project, image, offline=offline) as subject:
            diagnosis = subject.diagnose()
            if diagnosis.errors:
                return Check(diagnosis.findings)
            result = subject.benchmark(["--quick", f"--threads={project.jobs}"])
    except CannotRun as obstacle:
        return Check(obstacle=obstacle)
    return Check(diagnosis.findings, result, save_result(project, result))

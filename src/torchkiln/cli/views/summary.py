"""What `build` says at the end."""

import shlex
from dataclasses import dataclass
from typing import Any

from rich import filesize

from torchkiln.cli.command import program_name
from torchkiln.cli.terminal import show, show_fields
from torchkiln.cli.views import listings
from torchkiln.image.plan import BuildPlan
from torchkiln.image.store import Image, reference
from torchkiln.project import Project
from torchkiln.results.check import Check
from torchkiln.runtime.apptainer import gpu_flags, site_runtimes


@dataclass(frozen=True)
class Summary:
    project: Project
    plan: BuildPlan
    image: Image
    check: Check
    reused: bool
    seconds: float

    def facts(self) -> dict[str, Any]:
        check, manifest = self.check, self.image.manifest
        assert manifest
        return {
            **manifest.model_dump(mode="json", include={"name", "id", "kind", "flavor", "variant", "torch"}),
            "path": self.project.label(self.image.path),
            "tag": self.image.tag or None,
            "kept": self.project.label(self.plan.path),
            "bytes": self.image.size,
            "reused": self.reused,
            "seconds": round(self.seconds, 1),
            "check": check.status,
            "obstacle": check.obstacle and {"message": check.obstacle.message, "fix": check.obstacle.hint},
            "findings": [finding.model_dump() for finding in check.findings],
            "result": check.result and check.result.model_dump(mode="json", exclude={"packages"}),
            "result_path": check.saved and self.project.label(check.saved),
            "next": self._next_command(),
        }

    def show(self) -> None:
        check, manifest = self.check, self.image.manifest
        assert manifest
        verb = "Rejected" if check.image_is_broken else "Reused" if self.reused else "Built"
        size = filesize.decimal(self.image.size)
        name = self.image.tag or self.project.label(self.image.path)
        show(f"{verb} {name} ({size}, build {manifest.id}) in {self.seconds:.0f} s")
        status = check.status
        if check.obstacle:
            status += f": {check.obstacle.message}\nfix: {check.obstacle.hint}"
        elif self._awaits_gpu and check.result:
            status += " on the CPU only"
        fields = [
            ("torch", f"{manifest.torch} from {manifest.source}, Python {manifest.python}"),
            ("check", "\n".join([status, *map(listings.finding_text, check.findings)])),
        ]
        if check.result and check.saved:
            fields.append(("timings", "\n".join(listings.timing_lines(check.result))))
            fields.append(("result", self.project.label(check.saved)))
        if not check.image_is_broken:
            fields.append(("next", f"{'on a GPU node: ' * self._awaits_gpu}{self._next_command()}"))
        show_fields(fields)

    @property
    def _awaits_gpu(self) -> bool:
        return bool(gpu_flags(self.image)) and not (self.check.result and self.check.result.devices[0].type != "cpu")

    def _next_command(self) -> str:
        path = self.project.label(self.image.path)
        command = ["torchkiln-bench", "--device", "cuda"] if self._awaits_gpu else ["python"]
        site = site_runtimes(self.project)
        if self.image.is_plain_environment:
            return f"source {shlex.quote(f'{path}/bin/activate')} && {shlex.join(command)}"
        # A compute node needs only its own runtime; here, ours may be the only one.
        if not self.image.tag and (site or self._awaits_gpu):
            return shlex.join([site[0].name if site else "apptainer", "exec", *gpu_flags(self.image), path, *command])
        return f"{program_name()} run --image {reference(self.plan.name, self.plan.kind)} -- {shlex.join(command)}"

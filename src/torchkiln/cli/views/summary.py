"""What `build` says at the end."""

import shlex
from typing import Any

from rich import filesize

from torchkiln.cli.terminal import program_name, show, show_fields
from torchkiln.cli.views import listings
from torchkiln.image.store import reference
from torchkiln.project.model import Project
from torchkiln.runtime.apptainer import GPU_FLAGS, site_runtimes
from torchkiln.workflows.build import BuildResult

_MOST_IMPORTS = 25


def build_facts(project: Project, build: BuildResult) -> dict[str, Any]:
    check, image = build.check, build.image
    assert image.manifest
    return {
        **image.manifest.model_dump(
            mode="json", include={"name", "id", "kind", "flavor", "variant", "platform", "torch", "project"}
        ),
        "path": project.label(image.path),
        "tag": image.tag or None,
        "kept": project.label(build.plan.path),
        "bytes": image.size,
        "reused": build.reused,
        "seconds": round(build.seconds, 1),
        "check": check.status,
        "obstacle": check.obstacle and {"message": check.obstacle.message, "fix": check.obstacle.hint},
        "findings": [finding.model_dump() for finding in check.findings],
        "missing_imports": [
            {"module": each.module, "file": each.origin.file, "line": each.origin.line, "package": each.package}
            for each in build.missing_imports
        ],
        "result": check.result and check.result.model_dump(mode="json", exclude={"packages"}),
        "result_path": check.saved and project.label(check.saved),
        "next": _next_command(project, build),
    }


def show_summary(project: Project, build: BuildResult) -> None:
    check, image, manifest = build.check, build.image, build.image.manifest
    assert manifest
    verb = "Rejected" if check.status == "failed" else "Reused" if build.reused else "Built"
    name, size = image.tag or project.label(image.path), filesize.decimal(image.size)
    show(f"{verb} {name} ({size}, build {manifest.id}) in {build.seconds:.0f} s")
    status = check.status
    if check.obstacle:
        status += f": {check.obstacle.message}\nfix: {check.obstacle.hint}"
    elif _awaits_gpu(build) and check.result:
        status += " on the CPU only"
    fields = {
        "torch": f"{manifest.torch} from {manifest.source}, Python {manifest.python}",
        **({"project": str(manifest.project)} if manifest.project else {}),
        "check": "\n".join([status, *map(listings.finding_text, check.findings)]),
    }
    if missing := build.missing_imports:
        lines = [f"{each.module} ({each.origin}): add {each.package}" for each in missing[:_MOST_IMPORTS]]
        more = [f"and {len(missing) - _MOST_IMPORTS} more; --json lists all"] if len(missing) > _MOST_IMPORTS else []
        fields["imports"] = "\n".join(["the code imports these, which the image lacks", *lines, *more])
    if check.result and check.saved:
        fields |= {"timings": "\n".join(listings.timing_lines(check.result)), "result": project.label(check.saved)}
    if check.status != "failed":
        kind = f" {manifest.platform}" * build.plan.is_cross + " GPU" * _awaits_gpu(build)
        fields["next"] = (f"on a{kind} node: " if kind else "") + _next_command(project, build)
    show_fields(fields.items())


def _awaits_gpu(build: BuildResult) -> bool:
    result = build.check.result
    return build.plan.lock.variant.vendor != "cpu" and not (result and result.devices[0].type != "cpu")


def _next_command(project: Project, build: BuildResult) -> str:
    path, site = project.label(build.image.path), site_runtimes(project)
    command = ["torchkiln-bench", "--device", "cuda"] if _awaits_gpu(build) else ["python"]
    command = ["torchkiln-bench"] if build.plan.is_cross and not _awaits_gpu(build) else command
    if build.image.kind == "env":
        return f"source {shlex.quote(f'{path}/bin/activate')} && {shlex.join(command)}"
    # A compute node needs only its own runtime; here, ours may be the only one.
    if build.image.kind == "sif" and (site or _awaits_gpu(build) or build.plan.is_cross):
        flags = GPU_FLAGS[build.plan.lock.variant.vendor]
        return shlex.join([site[0].name if site else "apptainer", "exec", *flags, path, *command])
    return f"{program_name()} run --image {reference(build.plan.name, build.image.kind)} -- {shlex.join(command)}"

"""What `build` says at the end."""

import shlex
from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from rich import filesize

from torchkiln.cli.terminal import program_name, show, show_fields
from torchkiln.cli.views import listings
from torchkiln.image.store import reference
from torchkiln.project.model import Project
from torchkiln.runtime.apptainer import GPU_FLAGS, site_runtimes
from torchkiln.system.text import brief
from torchkiln.workflows.build import BuildResult

_MOST_IMPORTS = 25


def build_facts(project: Project, build: BuildResult) -> dict[str, Any]:
    check, image, readiness = build.check, build.image, build.readiness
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
        "ready": _is_ready(build),
        "entry_points": dict.fromkeys(readiness.ready, True) | dict.fromkeys(readiness.blocked, False),
        "failed_imports": [
            {"statement": str(each), "file": each.origin.file, "line": each.origin.line, "failure": cause.failure}
            for each, cause in readiness.failures
        ],
        "missing_programs": [
            {"program": name, "file": origin.file, "line": origin.line, "package": package or None}
            for name, origin, package in readiness.absent_programs
        ],
        "next": _remedy(project, build) if _is_ready(build) is False else _next_command(project, build),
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
    fields |= _unmet_needs(build)
    if check.result and check.saved:
        fields |= {"timings": "\n".join(listings.timing_lines(check.result)), "result": project.label(check.saved)}
    if _is_ready(build) is not False:
        kind = f" {manifest.platform}" * build.plan.is_cross + " GPU" * _awaits_gpu(build)
        fields["next"] = (f"on a{kind} node: " if kind else "") + _next_command(project, build)
    show_fields(fields.items())
    show(_last_line(project, build))


def summary_text(project: Project, build: BuildResult) -> str:
    with redirect_stdout(StringIO()) as printed:
        show_summary(project, build)
    return printed.getvalue()


def _unmet_needs(build: BuildResult) -> dict[str, str]:
    readiness, elsewhere = build.readiness, "; it may work on another node"
    imports = [
        f"`{each}` ({each.origin}): {cause.failure}{elsewhere * cause.is_of_the_host}"
        for each, cause in readiness.failures[:_MOST_IMPORTS]
    ]
    programs = [
        f"{name} ({origin}): " + (f"add --conda {package}" if package else "add its conda package, or give --base")
        for name, origin, package in readiness.absent_programs
    ]
    heading = ["the code starts these, which the image lacks"] if programs else []
    fields = {"failing": imports, "programs": heading + programs}
    return {name: "\n".join(lines) for name, lines in fields.items() if lines}


def _is_ready(build: BuildResult) -> bool | None:
    """Return whether the project is ready to run, or None if nothing was tried."""
    status = build.check.status
    return None if status == "unchecked" else status == "passed" and not build.readiness.blocked


def _last_line(project: Project, build: BuildResult) -> str:
    ready, blocked = build.readiness.ready, build.readiness.blocked
    if _is_ready(build) is None:
        return "Not checked, so it is not known whether the project is ready to run."
    if _is_ready(build):
        is_whole = not build.readiness.failures
        found = f"the imports of {brief(list(ready), 3)} work{'' if is_whole else ', as far as this host can tell'}"
        return f"Ready to run: {found if ready else 'the image works, and the project has no code to try'}."
    problem = f"an import of {brief(list(blocked), 3)} fails" if blocked else "the check failed"
    others = f", though those of {brief(list(ready), 3)} work" if blocked and ready else ""
    return f"Not ready to run: {problem}{others}. Next: {_remedy(project, build)}"


def _remedy(project: Project, build: BuildResult) -> str:
    arguments = build.readiness.remedy or ["doctor", "--image", project.label(build.plan.path)]
    return f"{program_name()} {shlex.join(arguments)}"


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

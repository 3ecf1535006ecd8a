"""Running the doctor and the self-test, here or as a job."""

from dataclasses import replace
from pathlib import Path

from torchkiln.cluster.compatibility import find_placement, image_problems, torch_problems
from torchkiln.cluster.resources import parse_resources
from torchkiln.cluster.script import JobPlan, Work
from torchkiln.image.manifest import BENCH_WITH_SELFTEST
from torchkiln.project.model import Project
from torchkiln.project.request import DiagnosisRequest, as_flags
from torchkiln.results.measure import in_image, under_python
from torchkiln.results.model import Diagnosis, Finding
from torchkiln.runtime.describe import describe_run, gpu_vendor, host_vendor
from torchkiln.runtime.mounts import can_mount
from torchkiln.runtime.run_spec import RunSpec
from torchkiln.system.errors import InputError, UsageError
from torchkiln.workflows.bench import with_one_target
from torchkiln.workflows.images import image_to_run
from torchkiln.workflows.jobs import plan_job
from torchkiln.workflows.rebuild import image_for_a_job

_SECONDS_OF_A_JOB = 1200


def diagnose(project: Project, request: DiagnosisRequest) -> Diagnosis:
    """Run the doctor. With --site, add what stands against this torch on its nodes, which this host cannot show."""
    request, site = with_one_target(project, request), request.allocation.site
    place, image = find_placement(project, site), image_to_run(project, request.image) if request.image else None
    spec = image and _with_the_reports_folder(project, request, describe_run(project, place.site, image))
    if spec and spec.gpu == "cpu" and host_vendor() == "nvidia" and spec.runtime.name == "apptainer":
        spec = spec.changed(gpu="nvidia")  # nvidia-smi then tells the doctor which GPUs the image cannot use
    # An image from an earlier release has a doctor that lacks these checks.
    our_bench = request.compile or request.selftest or bool(request.report)
    with in_image(project, spec, our_bench=our_bench) if spec else under_python(project, request.python) as target:
        diagnosis = target.diagnose(_options(project, request))
    problems, torch = [], diagnosis.facts.torch
    if site and image and image.manifest:
        problems = list(image_problems(place, image))
    elif site and torch:
        problems = list(torch_problems(place, torch.variant, torch.release))
    findings = [Finding(id="site-mismatch", level="error", message=each.message, fix=each.fix) for each in problems]
    return diagnosis.model_copy(update={"findings": (*findings, *diagnosis.findings)})


def plan_doctor_job(project: Project, request: DiagnosisRequest) -> JobPlan:
    request = with_one_target(project, request)
    image = image_for_a_job(project, request.image, request.allocation, dry_run=False) if request.image else None
    if not (image and image.manifest):
        raise UsageError("a job can check only an image that torchkiln built", "give --image with a build's name")
    if image.manifest.bench < BENCH_WITH_SELFTEST and (request.selftest or request.report):
        raise InputError(f"{project.label(image.path)} is from before the self-test", image.manifest.rebuild_command)
    resources = parse_resources(request.allocation)
    resources = replace(resources, seconds=resources.seconds or _SECONDS_OF_A_JOB)
    if request.device == "auto":
        request = replace(request, device="cpu" if resources.gpus == 0 or gpu_vendor(image) == "cpu" else "cuda")
    command = ("torchkiln-doctor", *_options(project, request))
    plan = plan_job(project, request.allocation, [image], resources, Work(), command, name="doctor")
    spec = _with_the_reports_folder(project, request, plan.spec)
    return replace(plan, spec=spec, batch=plan.batch.model_copy(update={"doctor": ()}))


def _options(project: Project, request: DiagnosisRequest) -> list[str]:
    switches = [f"--{name}" for name in ("compile", "selftest") if getattr(request, name)]
    report = str(_report_path(project, request)) if request.report else ""
    return [*as_flags(device=request.device, timeout=request.timeout), *switches, *as_flags(report=report)]


def _report_path(project: Project, request: DiagnosisRequest) -> Path:
    path = (project.cwd / request.report).resolve()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"--report cannot write {request.report}", "name a file in a folder that exists")
    return path


def _with_the_reports_folder(project: Project, request: DiagnosisRequest, spec: RunSpec) -> RunSpec:
    folder = _report_path(project, request).parent if request.report else project.root
    return spec.with_mount(folder) if can_mount(str(folder)) and not folder.is_relative_to(project.root) else spec

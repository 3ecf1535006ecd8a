"""The commands `doctor`, `bench` and `fit`, which run bench/ in an image."""

from rich import filesize

from torchkiln.cli.command import Trait, command
from torchkiln.cli.terminal import show, show_json, show_result
from torchkiln.project.model import Project
from torchkiln.project.request import BenchRequest, DiagnosisRequest, as_flags
from torchkiln.system.errors import DeviceError, UsageError


@command(traits=Trait.STARTS_A_CONTAINER)
def doctor(
    project: Project, request: DiagnosisRequest, script_only: bool = False, wait: bool = False, json: bool = False
) -> int:
    """Say whether torch can use its device, and if not, why.

    torchkiln doctor --image cu121
    torchkiln doctor --selftest --submit --wait
    torchkiln doctor --report report.json
    """
    from torchkiln.cli.views.jobs import submit_job
    from torchkiln.cli.views.listings import finding_text
    from torchkiln.workflows.doctor import diagnose, plan_doctor_job

    if request.submit:
        plan = plan_doctor_job(project, request)
        return submit_job(project, plan, script_only=script_only, wait=wait, json=json, dry_run=False)
    if script_only or wait or any(value for name, value in vars(request.allocation).items() if name != "site"):
        raise UsageError("those options are for a job", "add --submit")
    diagnosis = diagnose(project, request)
    lines = [*map(finding_text, diagnosis.findings)]
    for check in diagnosis.checks:
        lines += [f"{check.status}: {check.reason} [{check.id}]", *([f"  fix: {check.remedy}"] if check.remedy else [])]
    show_result(json, diagnosis.model_dump(mode="json"), "\n".join(lines))
    if request.report:
        project.reporter.note(f"wrote {request.report}")
    return DeviceError.exit_code if diagnosis.errors or any(c.status == "failed" for c in diagnosis.checks) else 0


@command(
    traits=Trait.STARTS_A_CONTAINER,
    image="A SIF's path or a build's name; several, with commas, take turns.",
    site="Submit the benchmark as a job on this site, instead of running it here.",
)
def bench(
    project: Project,
    request: BenchRequest,
    script_only: bool = False,
    wait: bool = False,
    json: bool = False,
    dry_run: bool = False,
) -> int:
    """Check and time a matmul, a backward pass and a training step, and keep the result.

    torchkiln bench --image cu118,cu121
    torchkiln bench --step train:step
    torchkiln bench --nodes 2 --gpus 4 --wait
    """
    from torchkiln.cli.views.jobs import submit_job
    from torchkiln.cli.views.listings import show_timings
    from torchkiln.results.store import save_result
    from torchkiln.workflows.bench import benchmark, find_images, plan_benchmark_job

    allocation = request.allocation
    is_a_job = allocation.site or request.nodes
    images = find_images(project, request, for_a_job=bool(is_a_job), dry_run=dry_run)
    if is_a_job:
        plan = plan_benchmark_job(project, request, images, dry_run=dry_run)
        return submit_job(project, plan, script_only=script_only, wait=wait, json=json, dry_run=dry_run)
    if script_only or wait or any(value for name, value in vars(allocation).items() if name != "no_check"):
        raise UsageError("those options are for a job", "add --site, as in --site generic")
    if dry_run:
        place = request.output or project.label(project.settings.results_dir)
        timed = request.image or request.python or project.label(images[0].path)
        show(f"would time {timed} and save to {place}")
        return 0
    results = benchmark(project, request, images)
    for result in results:
        if not json:
            show_timings(result)
        project.reporter.note(f"saved {project.label(save_result(project, result, request.output))}")
    if json:
        dumps = [result.model_dump(mode="json") for result in results]
        show_json(dumps[0] if len(dumps) == 1 else dumps)
    if not all(result.correct for result in results):
        raise DeviceError("a result differs from its float64 reference", "do not train on this device")
    return 0


@command(
    "target",
    traits=Trait.STARTS_A_CONTAINER | Trait.READS_DATA,
    target="module:function. It takes a batch size or a token budget, and does one step.",
    device="auto, cpu, cuda or cuda:N.",
    start="The first size to try (1).",
    max="The largest size to try.",
    margin="How many percent to stay below the largest size (10).",
    memory="Use no more than this, as in 16G. On a CPU the default is the job's memory, or half of what is free.",
)
def fit(
    project: Project,
    target: str,
    image: str = "",
    device: str = "",
    start: str = "",
    max: str = "",
    margin: str = "",
    memory: str = "",
    json: bool = False,
) -> None:
    """Find the largest batch that a step of yours runs without running out of memory, on this device.

    torchkiln fit train:step --image cu121
    """
    from torchkiln.results.measure import in_image
    from torchkiln.workflows.run import plan_run

    with in_image(project, plan_run(project, image).spec) as bench:
        found = bench.fit(target, as_flags(device=device, start=start, max=max, margin=margin, memory=memory))
    within = f" within {filesize.decimal(found.memory)}" if found.memory else ""
    advice = f"use {found.recommended}, which is {found.margin_percent:g}% below the largest size that ran"
    largest = f"largest: {found.largest} on {found.device.id} ({found.device.name}){within}"
    show_result(json, found.model_dump(mode="json"), f"{advice}\n{largest}")
    if found.limited_by == "max":
        project.reporter.warn("memory never ran out; raise --max, or check that the step uses its size")

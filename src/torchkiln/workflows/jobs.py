"""From a request to a checked job or an interactive shell."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchkiln.catalog.platforms import own_platform
from torchkiln.cluster import allocation, slurm
from torchkiln.cluster.allocation import Allocation, ResourceRequest, as_arguments
from torchkiln.cluster.arrays import format_indices
from torchkiln.cluster.command_list import read_commands
from torchkiln.cluster.compatibility import Problem, image_problems, refuse
from torchkiln.cluster.cost import cost_of
from torchkiln.cluster.dependencies import without_finished_jobs
from torchkiln.cluster.endings import RECORDS
from torchkiln.cluster.launchers import fitted_to_frameworks, idle_resources
from torchkiln.cluster.models import require_locked_models, tell_about_models
from torchkiln.cluster.resources import parse_job_resources, parse_resources
from torchkiln.cluster.script import Batch, JobPlan, Kind, Work
from torchkiln.cluster.sinfo import draft_profile
from torchkiln.cluster.snapshot import Snapshot, take_snapshot
from torchkiln.cluster.watching import watch_settings
from torchkiln.image.outputs.image import Image
from torchkiln.image.project import working_copy
from torchkiln.image.store import resolve_store_path
from torchkiln.project.model import Project
from torchkiln.project.request import AllocationRequest, JobRequest, checked
from torchkiln.project.sites import Site, find_site
from torchkiln.runs.declared import declared_data
from torchkiln.runs.recording import draft_record
from torchkiln.runtime.data import asked_data
from torchkiln.runtime.describe import describe_run, gpu_vendor, image_ref
from torchkiln.runtime.library import env_variable, quote, standalone_script
from torchkiln.runtime.mounts import expand
from torchkiln.runtime.run_spec import RunSpec, Way
from torchkiln.system.errors import InputError, KilnError, Unavailable, UsageError
from torchkiln.workflows.images import image_to_run
from torchkiln.workflows.rebuild import image_for_a_job
from torchkiln.workflows.run import with_extras


def plan_submission(project: Project, request: JobRequest, command: Sequence[str], *, dry_run: bool) -> JobPlan:
    if bool(command) == bool(request.each) or (request.each and request.distributed):
        hint = "as in: submit --image cu121 -- python train.py, or: submit --image cu121 --each commands.txt"
        raise UsageError("give either a command after two dashes, or --each FILE by itself", hint)
    resources = parse_job_resources(request)
    if request.distributed or (request.each and not request.array):
        if request.task_per_gpu:
            raise UsageError("--each and --distributed start a process for each GPU", "leave out --task-per-gpu")
        if resources.tasks_per_node > 1:
            raise UsageError("--each and --distributed start a process for each GPU", "leave out --ntasks-per-node")
    name = checked(
        "--job-name", request.job_name, r"(\w[\w.+-]*)?", "use letters, digits, dots, dashes and underscores"
    )
    of_a_file: Kind = "line" if request.array else "each"
    kind: Kind = of_a_file if request.each else "distributed" if request.distributed else "command"
    argv = tuple(command or read_commands(project.cwd / request.each, request.each))
    if kind == "line":
        _check_lines(project, request.each, len(argv), resources.indices)
    mpi = checked("--mpi", request.mpi, r"\w*", "see `srun --mpi=list`")
    if request.stage and not project.settings.data:
        raise UsageError("--stage has nothing to copy", "name a file from `pack`, as in --data birds.sqfs:/data/birds")
    watch = watch_settings(request, resources, has_packs=bool(project.settings.data))
    resources = without_finished_jobs(project, resources)
    image = image_for_a_job(project, request.image, request.allocation, dry_run=dry_run)
    work = Work(kind=kind, watch=watch, stage=request.stage, mpi=mpi)
    follows = bool(resources.after or resources.after_any)
    data = declared_data(project, request.declared, asked_data(project), follows_a_job=follows)
    if not request.allocation.no_check:
        require_locked_models(project)
    plan = plan_job(
        project, request.allocation, [image], resources, work, argv, name=name, snapshot=not request.no_snapshot
    )
    if dry_run:
        return plan
    draft = draft_record(project, plan.spec, image, data, snapshot=plan.snapshot, job=(request, plan.batch.work))
    return replace(plan, spec=draft.spec, save_record=draft.save)


def _check_lines(project: Project, file: str, count: int, indices: Sequence[int]) -> None:
    if beyond := format_indices(index for index in indices if index >= count):
        hint = f"they count from 0, without blank lines and comments: --array 0-{count - 1}"
        raise InputError(f"{file} has {count} command(s), and so none for task {beyond}", hint)
    if len(indices) < count:
        project.reporter.note(f"--array takes {len(indices)} of the {count} commands in {file}")


def snapshot_for_a_job(project: Project, image: Image, command: Sequence[str], *, follows_a_job: bool) -> Snapshot:
    store, own = project.settings.logs_dir / RECORDS / "snapshots", image.manifest.project if image.manifest else None
    packages = own.packages if own else ()
    for package in (package for package in packages if package.file.startswith("../")):
        message = f"{package.name} is imported from outside the project ({package.file}), so no snapshot can hold it"
        raise InputError(message, "move it into the project, or give --no-snapshot to run the code that the job finds")
    snapshot = take_snapshot(project, store, packages, command, follows_a_job=follows_a_job)
    project.reporter.note(
        f"the job runs these {len(snapshot.files)} files as they are now: {project.label(snapshot.code)}"
    )
    return snapshot


def plan_job(
    project: Project,
    request: AllocationRequest,
    images: Sequence[Image],
    resources: ResourceRequest,
    work: Work,
    command: Sequence[str],
    *,
    name: str = "",
    snapshot: bool = False,
) -> JobPlan:
    reporter, logs = project.reporter, project.settings.logs_dir
    images = [replace(image, path=resolve_store_path(project, image)) for image in images]
    spreads = work.kind not in ("command", "line") or resources.tasks_per_node == 0
    job = _allocate(project, request, images, resources, fills_node=spreads)
    if not request.no_check:
        refuse(
            list(idle_resources(job, work, command, ranks_asked_for=resources.tasks_per_node != 1 or bool(work.mpi)))
        )
    work = fitted_to_frameworks(project, job, images[0], work)
    doctor: tuple[str, ...] = ()
    if not request.no_check and all(image.manifest for image in images):
        doctor = tuple("cuda" if job.gpus and gpu_vendor(image) != "cpu" else "cpu" for image in images)
    elif not request.no_check:
        reporter.note("an image that torchkiln did not build has no doctor, so the job does not check its node")
    spec = _describe(project, job, images, "job").changed(command=tuple(command), resources=job.as_resources())
    tell_about_models(project, job.site)
    if re.search(r"[\x00-\x1f\\]", f"{project.cwd}{logs}"):
        raise InputError("Slurm cannot take a folder whose path has a line break or a backslash", "rename the folder")
    commit = working_copy.head_commit(project)
    follows = bool(resources.after or resources.after_any)
    code = snapshot_for_a_job(project, images[0], command, follows_a_job=follows) if snapshot else None
    batch = Batch(
        name=name or re.sub(r"[^\w.-]", "_", images[0].manifest.name if images[0].manifest else images[0].path.stem),
        folder=str(project.cwd),
        logs=str(logs),
        work=work,
        images=tuple(image_ref(project, image, spec.runtime) for image in images),
        doctor=doctor,
        commit=commit,
        clean=not working_copy.edited_files(project) if commit else None,
        snapshot=str(code.folder) if code else "",
    )
    return JobPlan(spec, batch, job, code)


def plan_shell(
    project: Project,
    argument: str,
    request: AllocationRequest,
    command: Sequence[str],
    requirements: Sequence[str],
    *,
    terminal: bool,
    dry_run: bool,
) -> tuple[list[str], dict[str, str]]:
    """Return the command line and the variables that open a shell: on a node that Slurm allocates, or else here."""
    resources, image = parse_resources(request), image_to_run(project, argument, request.site)
    image = replace(image, path=resolve_store_path(project, image))
    job, srun = Allocation(find_site(project, request.site), resources), []
    if "SLURM_JOB_ID" in os.environ and "SLURMD_NODENAME" in os.environ:
        project.reporter.note(f"this is job {os.environ['SLURM_JOB_ID']} already, so the shell opens here")
    elif not (slurm.available() or request.site or dry_run):
        project.reporter.note("there is no Slurm here, so the shell opens on this machine")
    else:
        job = _allocate(project, request, [image], resources, interactive=True)
        if job.site.interactive_command:
            ask = shlex.join([*job.site.interactive_command.split(), "-p", job.resources.partition])
            message = f"{job.site.title} gives interactive jobs only through {job.site.interactive_command}"
            raise Unavailable(message, f"run `{ask}`, and on the node: torchkiln shell --image {shlex.quote(argument)}")
        # The comment tells `clean` which build is in use.
        options = [("--job-name", "shell"), ("--comment", image.path.name), ("--export", "ALL"), *job.options]
        srun = ["srun", *as_arguments(options), *(["--pty"] if terminal else [])]
    # The host's .bashrc would put its own conda and modules before the image's.
    command = command or (["bash", "--norc"] if image.manifest and not image.manifest.base else ["sh"])
    spec = with_extras(project, _describe(project, job, [image], "shell"), image, requirements)
    script = standalone_script(spec, " ".join(["kiln_shell", *map(quote, command)]))
    return [*srun, "bash", "-c", script], env_variable(spec)


def _allocate(
    project: Project, request: AllocationRequest, images: Sequence[Image], resources: ResourceRequest, **use: bool
) -> Allocation:
    """Fill in what the request leaves to the site, refuse what cannot work there, and say what it costs."""
    for_gpus = [image for image in images if not image.manifest or gpu_vendor(image) != "cpu"]
    site = _with_live_partitions(find_site(project, request.site))
    job = allocation.allocate(site, resources, wants_gpu=bool(for_gpus), **use)
    if any(image.kind == "docker" for image in images):
        raise InputError("a job cannot run a Docker image", "build it with --format sif")
    if not request.no_check:
        found = [problem for image in images for problem in image_problems(job.place, image, on_gpus=job.gpus > 0)]
        refuse([*found, *allocation.problems(job), *_unfit_for_the_nodes(job, images, resources)])
    for caution in allocation.cautions(job):
        project.reporter.warn(caution)
    if cost := cost_of(job):
        project.reporter.note(f"cost: up to {cost}")
    return job


def _unfit_for_the_nodes(job: Allocation, images: Sequence[Image], asked: ResourceRequest) -> Iterator[Problem]:
    site = job.site
    if job.gpus and all(image.manifest and gpu_vendor(image) == "cpu" for image in images):
        message = "this image's torch is CPU only, so the job's GPUs would be paid for and idle"
        yield Problem(message, "leave out --gpus, or give --image a GPU flavor")
    for platform in {image.manifest.platform for image in images if image.manifest} - {own_platform().name}:
        if not (site.platform or asked.partition or asked.constraint):
            message = f"the image is for {platform} CPUs, unlike this host, and nothing asks for such nodes"
            yield Problem(message, "name them with --partition or --constraint")
    if site.format in ("sqsh", "oci") and any(image.kind not in (site.format, "env") for image in images):
        fix = f"build with --format {site.format}, and give --image NAME:{site.format}"
        yield Problem(f"{site.title} runs {site.runtime}, which cannot start this image", fix)
    # Away from the site, as when a script is written for later, its folder of images cannot be seen.
    if site.image_dir and (folder := expand(site.image_dir, os.environ)) and slurm.available():
        for path in (image.path for image in images if image.kind != "env"):
            if not Path(folder, path.name).is_file():
                fix = f"copy it there: {site.image_command} {shlex.quote(str(path))}"
                yield Problem(f"{site.title} starts only the images in {site.image_dir}", fix)


def _with_live_partitions(site: Site) -> Site:
    """Return the profile with Slurm's partitions if it lists none. Slurm would queue too long a job for ever."""
    if not site.partitions and slurm.available():
        with suppress(KilnError, ValueError):
            drafted = Site.model_validate({"name": "", "title": "", **draft_profile(slurm.partition_listing())})
            chosen = {key: getattr(site, key) or getattr(drafted, key) for key in ("partition", "cpu_partition")}
            return site.model_copy(update={"partitions": drafted.partitions, **chosen})
    return site


def _describe(project: Project, job: Allocation, images: Sequence[Image], way: Way) -> RunSpec:
    """Return the spec of the first of a job's images, which serves for the others too."""
    if len({image.kind.replace("sqsh", "sif") for image in images}) > 1:
        raise InputError("one job cannot mix images of these formats", "submit them one kind at a time")
    vendors = set(map(gpu_vendor, images)) - {"cpu"}
    if not all(image.manifest for image in images):
        vendors = {"amd" if any(gpu.startswith("gfx") for gpu in job.place.gpus.values()) else "nvidia"}
    site = job.site.for_a_job(job.resources.nodes)
    spec = describe_run(project, site, images[0], way, account=job.resources.account)
    if spec.runtime.name == "pyxis" and len(images) > 1:
        raise InputError("pyxis runs one image in a step, so images cannot take turns", "submit them one by one")
    for path in (image.path for image in images if spec.runtime.image_dir):
        if not Path(expand(site.image_dir, os.environ), path.name).is_file():
            copy = f"{site.image_command} {shlex.quote(str(path))}"
            project.reporter.note(f"{site.title} starts only images in {site.image_dir}; unless it is there: {copy}")
    return spec.changed(gpu=min(vendors, default="cpu"))

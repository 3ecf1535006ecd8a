"""From a request to a checked job or an interactive shell."""

import os
import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from torchkiln.catalog.platforms import own_platform
from torchkiln.cluster import allocation, slurm
from torchkiln.cluster.allocation import Allocation, ResourceRequest, as_arguments
from torchkiln.cluster.arrays import format_indices
from torchkiln.cluster.command_list import read_commands
from torchkiln.cluster.compatibility import image_problems, refuse
from torchkiln.cluster.cost import cost_of
from torchkiln.cluster.endings import RECORDS
from torchkiln.cluster.launchers import fitted_to_frameworks
from torchkiln.cluster.models import MODELS_MARKER, incomplete_models
from torchkiln.cluster.resources import parse_job_resources, parse_resources
from torchkiln.cluster.script import Batch, JobPlan, Kind, Work
from torchkiln.cluster.sinfo import draft_profile
from torchkiln.cluster.snapshot import Snapshot, take_snapshot
from torchkiln.image.outputs.image import Image
from torchkiln.image.project import working_copy
from torchkiln.image.store import resolve_store_path
from torchkiln.project.model import Project
from torchkiln.project.request import AllocationRequest, JobRequest, checked
from torchkiln.project.sites import Site, find_site
from torchkiln.runtime.describe import describe_run, gpu_vendor, image_ref
from torchkiln.runtime.library import env_variable, quote, standalone_script
from torchkiln.runtime.mounts import expand
from torchkiln.runtime.run_spec import RunSpec, Way
from torchkiln.system.errors import InputError, KilnError, Unavailable, UsageError
from torchkiln.workflows.images import image_to_run


def plan_submission(project: Project, request: JobRequest, command: Sequence[str]) -> JobPlan:
    if bool(command) == bool(request.each) or (request.each and request.distributed):
        hint = "as in: submit --image cu121 -- python train.py, or: submit --image cu121 --each commands.txt"
        raise UsageError("give either a command after two dashes, or --each FILE by itself", hint)
    resources = parse_job_resources(request)
    if request.distributed or (request.each and not request.array):
        if request.task_per_gpu:
            raise UsageError("--each and --distributed start a process for each GPU", "leave out --task-per-gpu")
        if resources.tasks_per_node > 1:
            project.reporter.warn("--ntasks-per-node is left out, since --gpus gives the number of processes here")
        resources = replace(resources, tasks_per_node=1)
    name = checked(
        "--job-name", request.job_name, r"(\w[\w.+-]*)?", "use letters, digits, dots, dashes and underscores"
    )
    of_a_file: Kind = "line" if request.array else "each"
    kind: Kind = of_a_file if request.each else "distributed" if request.distributed else "command"
    argv = tuple(command or read_commands(project.cwd / request.each, request.each, project.reporter))
    if kind == "line":
        _check_lines(project, request.each, len(argv), resources.indices)
    mpi = checked("--mpi", request.mpi, r"\w*", "see `srun --mpi=list`")
    image = image_to_run(project, request.image, request.allocation.site)
    work = Work(kind=kind, monitor=request.monitor, mpi=mpi)
    return plan_job(project, request.allocation, [image], resources, work, argv, name=name, snapshot=request.snapshot)


def _check_lines(project: Project, file: str, count: int, indices: Sequence[int]) -> None:
    if beyond := format_indices(index for index in indices if index >= count):
        hint = f"they count from 0, without blank lines and comments: --array 0-{count - 1}"
        raise InputError(f"{file} has {count} command(s), and so none for task {beyond}", hint)
    if len(indices) < count:
        project.reporter.note(f"--array takes {len(indices)} of the {count} commands in {file}")


def _snapshot(project: Project, image: Image, command: Sequence[str]) -> Snapshot:
    store, own = project.settings.logs_dir / RECORDS / "snapshots", image.manifest.project if image.manifest else None
    if ":" in str(store):
        raise InputError(f"a snapshot cannot lie in {store}, as its path has a colon", "set logs_dir to another folder")
    packages = own.packages if own else ()
    for package in (package for package in packages if package.file.startswith("../")):
        project.reporter.warn(f"{package.name} lies outside the project, so it is not in the snapshot")
    if image.kind == "env":
        limit = "only Python's files come from the snapshot, and none if the command replaces PYTHONPATH"
        project.reporter.warn(f"a plain environment has no mounts, so {limit}")
    snapshot = take_snapshot(project, store, packages, command)
    project.reporter.note(f"snapshot: {len(snapshot.files)} files of code, in {project.label(snapshot.code)}")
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
    spreads = work.kind not in ("command", "line") or resources.tasks_per_node == 0
    job = _allocate(project, request, images, resources, fills_node=spreads)
    if work.kind == "each" and len(command) < job.gpus * resources.nodes:
        reporter.warn(f"{len(command)} command(s) leave some of the {job.gpus * resources.nodes} GPUs idle")
    work = fitted_to_frameworks(project, job, images[0], work)
    doctor: tuple[str, ...] = ()
    if not request.no_check and all(image.manifest for image in images):
        doctor = tuple("cuda" if job.gpus and gpu_vendor(image) != "cpu" else "cpu" for image in images)
    elif not request.no_check:
        reporter.note("an image that torchkiln did not build has no doctor, so the job does not check its node")
    images = [replace(image, path=resolve_store_path(project, image)) for image in images]
    spec = _describe(project, job, images, "job").changed(command=tuple(command), resources=job.as_resources())
    _tell_about_models(project, job.site)
    if re.search(r"[\x00-\x1f\\]", f"{project.cwd}{logs}"):
        raise InputError("Slurm cannot take a folder whose path has a line break or a backslash", "rename the folder")
    commit = working_copy.head_commit(project)
    code = _snapshot(project, images[0], command) if snapshot else None
    batch = Batch(
        name=name or re.sub(r"[^\w.-]", "_", images[0].manifest.name if images[0].manifest else images[0].path.stem),
        folder=str(project.cwd),
        logs=str(logs),
        work=work,
        images=tuple(image_ref(project, image, spec.runtime) for image in images),
        doctor=doctor,
        commit=commit,
        clean=not working_copy.has_edits(project) if commit else None,
        snapshot=str(code.folder) if code else "",
    )
    return JobPlan(spec, batch, job, code)


def _tell_about_models(project: Project, site: Site) -> None:
    reporter, models = project.reporter, project.settings.models_dir
    if (models / MODELS_MARKER).exists() and "HF_HUB_OFFLINE" not in os.environ:
        reporter.note(f"the job uses the models in {models}, offline; HF_HUB_OFFLINE=0 lets it connect")
    elif site.offline:
        reporter.note(
            f"the nodes of {site.title} have no internet, so fetch models first: torchkiln download --model NAME"
        )
    for name in incomplete_models(models):
        finish = f"torchkiln download --model {name}"
        reporter.warn(f"the model {name} is incomplete, so it cannot be loaded offline; finish it: {finish}")


def plan_shell(
    project: Project,
    argument: str,
    request: AllocationRequest,
    command: Sequence[str],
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
    spec = _describe(project, job, [image], "shell")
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
        refuse([*found, *allocation.problems(job)])
    for platform in {image.manifest.platform for image in images if image.manifest} - {own_platform().name}:
        if not site.platform:
            project.reporter.warn(f"the image is for {platform} CPUs, unlike this host; the job needs such nodes")
    for caution in allocation.cautions(job):
        project.reporter.warn(caution)
    if site.format in ("sqsh", "oci") and any(image.kind not in (site.format, "env") for image in images):
        right = f"to be safe, build with --format {site.format} and give --image NAME:{site.format}"
        project.reporter.warn(f"{site.title} runs {site.runtime}, and this job will try Apptainer; {right}")
    if job.gpus and not for_gpus:
        project.reporter.warn("this image's torch is CPU only, so the job's GPUs will be paid for and idle")
    if cost := cost_of(job):
        project.reporter.note(f"cost: up to {cost}")
    return job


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
            project.reporter.warn(f"{site.title} starts only images in {site.image_dir}; unless it is there: {copy}")
    return spec.changed(gpu=min(vendors, default="cpu"))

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
from torchkiln.cluster.models import incomplete_models
from torchkiln.cluster.resources import parse_job_resources, parse_resources
from torchkiln.cluster.script import JobPlan, Work
from torchkiln.cluster.sinfo import draft_profile
from torchkiln.cluster.snapshot import Snapshot, take_snapshot
from torchkiln.image.outputs.image import Image
from torchkiln.image.project import working_copy
from torchkiln.image.store import resolve_store_path
from torchkiln.project.model import Project
from torchkiln.project.request import AllocationRequest, JobRequest, checked
from torchkiln.project.sites import Site, find_site
from torchkiln.runtime import bash
from torchkiln.runtime.container import MODELS_MARKER, ContainerSpec, container_spec, gpu_vendor, startable
from torchkiln.runtime.mounts import expand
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
    of_a_file = "line" if request.array else "each"
    kind = of_a_file if request.each else "distributed" if request.distributed else "command"
    argv = tuple(command or read_commands(project.cwd / request.each, request.each, project.reporter))
    if kind == "line":
        _check_lines(project, request.each, len(argv), resources.indices)
    work = Work(kind, argv, request.monitor, checked("--mpi", request.mpi, r"\w*", "see `srun --mpi=list`"))
    image = image_to_run(project, request.image, request.allocation.site)
    plan = plan_job(project, request.allocation, [image], resources, work)
    return replace(plan, name=name or plan.name, snapshot=_snapshot(project, image, argv) if request.snapshot else None)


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
    if image.runtime == "host":
        limit = "only Python's files come from the snapshot, and none if the command replaces PYTHONPATH"
        project.reporter.warn(f"a plain environment has no mounts, so {limit}")
    snapshot = take_snapshot(project, store, packages, command)
    project.reporter.note(f"snapshot: {len(snapshot.files)} files of code, in {project.label(snapshot.code)}")
    return snapshot


def plan_job(
    project: Project, request: AllocationRequest, images: Sequence[Image], resources: ResourceRequest, work: Work
) -> JobPlan:
    reporter, logs = project.reporter, project.settings.logs_dir
    spreads = work.kind not in ("command", "line") or resources.tasks_per_node == 0
    job = _allocate(project, request, images, resources, fills_node=spreads)
    if work.kind == "each" and len(work.argv) < job.gpus * resources.nodes:
        reporter.warn(f"{len(work.argv)} command(s) leave some of the {job.gpus * resources.nodes} GPUs idle")
    work = fitted_to_frameworks(project, job, images[0], work)
    doctor: tuple[str, ...] = ()
    if not request.no_check and all(image.manifest for image in images):
        doctor = tuple("cuda" if job.gpus and gpu_vendor(image) != "cpu" else "cpu" for image in images)
    elif not request.no_check:
        reporter.note("an image that torchkiln did not build has no doctor, so the job does not check its node")
    container, started = _container(project, job, images), [_as_started(project, job.site, each) for each in images]
    if (container.models / MODELS_MARKER).exists() and "HF_HUB_OFFLINE" not in os.environ:
        reporter.note(f"the job uses the models in {container.models}, offline; HF_HUB_OFFLINE=0 lets it connect")
    elif job.site.offline:
        reporter.note(f"the nodes of {job.site.title} have no internet; `torchkiln download` fetches models beforehand")
    for name in incomplete_models(container.models):
        reporter.warn(
            f"the model {name} is incomplete, so it cannot be loaded offline; finish it: torchkiln download {name}"
        )
    if re.search(r"[\x00-\x1f\\]", f"{project.cwd}{logs}"):
        raise InputError("Slurm cannot take a folder whose path has a line break or a backslash", "rename the folder")
    commit = working_copy.head_commit(project)
    return JobPlan(
        name=re.sub(r"[^\w.-]", "_", images[0].manifest.name if images[0].manifest else images[0].path.stem),
        allocation=job,
        container=container,
        runtime=_job_runtime(project, container, len(images)),
        images=tuple(image.path for image in started),
        tags={image.path: image.manifest.tag for image in started if image.manifest},
        work=work,
        doctor=doctor,
        folder=project.cwd,
        logs=logs,
        commit=commit,
        clean=not working_copy.has_edits(project) if commit else None,
    )


def _job_runtime(project: Project, container: ContainerSpec, image_count: int) -> bash.NodeRuntime:
    """A .sqsh file goes to pyxis, unless the site has Apptainer, or this Slurm is seen to lack pyxis."""
    named = project.settings.runtime or container.site.runtime
    may_have_pyxis = named in ("enroot", "pyxis") or (named == "auto" and not slurm.available())
    if container.image.kind == "sqsh" and (may_have_pyxis or (named == "auto" and slurm.has_pyxis())):
        if image_count > 1:
            raise InputError("pyxis runs one image in a step, so images cannot take turns", "submit them one by one")
        runtime = bash.NodeRuntime("pyxis")
    else:
        runtime = bash.node_runtime(project, container, on_cluster=slurm.available())
    if runtime.family in ("pyxis", "podman"):
        for mount in (mount for mount in container.mounts if not mount.is_plain):
            message = f"{runtime.family} cannot mount {mount.source}, as its path has a comma, a colon or a quote"
            raise InputError(message, "rename the folder")
    return runtime


def plan_shell(
    project: Project,
    argument: str,
    request: AllocationRequest,
    command: Sequence[str],
    *,
    terminal: bool,
    dry_run: bool,
) -> list[str]:
    """Return the command line that opens a shell in an image: on a node that Slurm allocates, or else here."""
    resources, image = parse_resources(request), image_to_run(project, argument, request.site)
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
        options = [("--job-name", "shell"), ("--comment", resolve_store_path(project, image).name), *job.options]
        srun = ["srun", *as_arguments(options), *(["--pty"] if terminal else [])]
    # The host's .bashrc would put its own conda and modules before the image's.
    command = command or (["bash", "--norc"] if image.manifest and not image.manifest.base else ["sh"])
    container = _container(project, job, [image])
    script = bash.shell_script(container, bash.node_runtime(project, container, on_cluster=slurm.available()), command)
    return [*srun, "bash", *(["-l"] if container.site.modules else []), "-c", script]


def _allocate(
    project: Project, request: AllocationRequest, images: Sequence[Image], resources: ResourceRequest, **use: bool
) -> Allocation:
    """Fill in what the request leaves to the site, refuse what cannot work there, and say what it costs."""
    for_gpus = [image for image in images if not image.manifest or gpu_vendor(image) != "cpu"]
    site = _with_live_partitions(find_site(project, request.site))
    job = allocation.allocate(site, resources, wants_gpu=bool(for_gpus), **use)
    if any(image.runtime == "docker" for image in images):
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
    """A profile that lists no partitions gets them from Slurm, which would accept too long a job and never run it."""
    if not site.partitions and slurm.available():
        with suppress(KilnError, ValueError):
            drafted = Site.model_validate({"name": "", "title": "", **draft_profile(slurm.partition_listing())})
            chosen = {key: getattr(site, key) or getattr(drafted, key) for key in ("partition", "cpu_partition")}
            return site.model_copy(update={"partitions": drafted.partitions, **chosen})
    return site


def _container(project: Project, job: Allocation, images: Sequence[Image]) -> ContainerSpec:
    """Describe the job's container. It names the stored build, so that a later build cannot change a queued job."""
    if len({image.runtime for image in images}) > 1:
        raise InputError("one job cannot mix images of these formats", "submit them one kind at a time")
    vendors = set(map(gpu_vendor, images)) - {"cpu"}
    if not all(image.manifest for image in images):
        vendors = {"amd" if any(gpu.startswith("gfx") for gpu in job.place.gpus.values()) else "nvidia"}
    stored, account = _as_started(project, job.site, images[0]), job.resources.account
    site = job.site.for_a_job(job.resources.nodes)
    for path in (resolve_store_path(project, image) for image in images if image.runtime == "apptainer"):
        if site.image_dir and not Path(expand(site.image_dir, os.environ), path.name).is_file():
            copy = f"{site.image_command} {shlex.quote(str(path))}"
            project.reporter.warn(f"{site.title} starts only images in {site.image_dir}; unless it is there: {copy}")
    return container_spec(project, site, stored, gpu=min(vendors, default="cpu"), account=account, in_a_job=True)


def _as_started(project: Project, site: Site, image: Image) -> Image:
    return startable(project, site, replace(image, path=resolve_store_path(project, image)), in_a_job=True)

"""The one description of a run, which every way of starting an image takes. It holds plain data and can be stored."""

from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from torchkiln.system.records import Model, VerbatimRecord

Way = Literal["run", "wrapper", "kernel", "shell", "job"]


@dataclass(frozen=True)
class Traits:
    """How one way of starting an image differs from the others. docs/images.md shows this table to users."""

    loads_modules: bool = False
    """It may start on another machine than this one, so it loads the site's modules to find the runtime there."""
    on_a_compute_node: bool = False
    """It caches compiled kernels on the node's disk, and uses downloaded models with no network."""
    allocated: bool = False
    """Slurm starts it, so it also gets the variables and the network settings that the site has for jobs."""


WAYS: dict[Way, Traits] = {
    "run": Traits(),
    "wrapper": Traits(loads_modules=True),
    "kernel": Traits(loads_modules=True, on_a_compute_node=True),
    "shell": Traits(loads_modules=True, on_a_compute_node=True, allocated=True),
    "job": Traits(loads_modules=True, on_a_compute_node=True, allocated=True),
}


class Mount(Model):
    source: str
    target: str = ""
    """With no target, the folder has the same path inside."""
    read_only: bool = False
    on_node: bool = False
    """The paths hold $VARIABLES that only the node can fill in, such as $SLURM_TMPDIR."""
    required: bool = False
    """The run fails if the source is missing. Any other mount is then left out."""


class ImageRef(Model):
    path: str
    id: str = ""
    """This is the id of the build. An image that torchkiln did not build has none."""
    tag: str = ""
    """Docker and podman know the image by this name."""
    machine: str = ""
    """The image needs this CPU, as uname spells it."""


class RuntimeChoice(Model):
    name: str
    """This names a row of RUNTIMES."""
    program: str = ""
    """An empty one stands for whichever of Apptainer and Singularity the node has."""
    options: tuple[str, ...] = ()
    program_dir: str = ""
    """This folder is added to PATH, for a node that has no runtime of its own."""
    gpu_flag: bool = True
    image_dir: str = ""


class Resources(Model):
    """What a job asks of Slurm."""

    options: tuple[tuple[str, str], ...]
    """These are sbatch's options, with their values."""
    node_step: tuple[str, ...]
    """These options of srun start one task on each node."""
    work_step: tuple[str, ...] = ()
    """These follow them for work that has several tasks on a node."""
    nodes: int = 1
    gpus: int = 0
    tasks: int = 1
    warn: int = 0
    requeues: int | None = None
    master_suffix: str = ""


class Recording(Model):
    """What record.sh needs in order to write a run's outcome. Its heading describes each of these."""

    path: str
    commit: str = ""
    reads: tuple[str, ...] = ()
    stamps: tuple[str, ...] = ()
    writes: tuple[str, ...] = ()
    ignored: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    root: str = ""
    code: str = ""


class ExtraPackage(Model):
    name: str
    version: str
    file: str
    sha256: str


class Extras(Model):
    """The packages of --with, and the folder that they are installed in."""

    folder: str
    packages: tuple[ExtraPackage, ...]


class Caller(Model):
    """What a program outside any job was given. The jobs that it submits get the same, and their records say so."""

    binds: tuple[Mount, ...] = ()
    data: tuple[Mount, ...] = ()
    extras: Extras | None = None
    record: str = ""
    """This is the path of the program's own record, without its suffix, if it has one."""


class RunSpec(VerbatimRecord):
    way: Way
    image: ImageRef
    runtime: RuntimeChoice
    gpu: str = "cpu"
    """This is the vendor whose GPUs the program gets, or "cpu" for none."""
    command: tuple[str, ...] = ()
    workdir: str = ""
    """An empty one stands for the caller's folder."""
    inner_workdir: str = ""
    """The command moves here once it is inside. A runtime would mount the host's folder of that name as `workdir`."""
    project: str = ""
    """The project's own package is imported from this folder."""
    mounts: tuple[Mount, ...] = ()
    """The folders that the node's variables name are added when the image starts."""
    data: tuple[Mount, ...] = ()
    """Each of these squashfs files is shown as a read-only folder."""
    libraries: tuple[str, ...] = ()
    """The site's library folders and files are mounted and searched. The node fills in their $VARIABLES and stars."""
    modules: tuple[str, ...] = ()
    site_env: dict[str, str] = Field(default_factory=dict)
    """The site sets these variables unless the user has."""
    env: dict[str, str] = Field(default_factory=dict)
    """The user has set these on purpose, and they win over all others. The shell's own are never stored."""
    env_file: str = ""
    """This private file takes the place of `env` in a spec that is written to disk, since a value may be secret."""
    local_dir: str = "/tmp"
    models: str = ""
    uses: str = ""
    """A run inside a job that torchkiln did not submit leaves a note in this folder, for `clean`."""
    extras: Extras | None = None
    prepare_jobs: tuple[str, ...] = ()
    """This command describes the jobs that the program submits. A job hands on its own description instead."""
    resources: Resources | None = None
    recording: Recording | None = None

    def changed(self, **fields: Any) -> "RunSpec":
        return self.model_copy(update=fields)

    def with_mount(self, source: object, target: str = "", *, read_only: bool = False) -> "RunSpec":
        return self.changed(mounts=(*self.mounts, Mount(source=str(source), target=target, read_only=read_only)))

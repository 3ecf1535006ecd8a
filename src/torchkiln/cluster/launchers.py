"""How a job's ranks start: what the frameworks in an image need from srun, and what would be left idle."""

import re
from collections.abc import Iterator, Sequence

from torchkiln.cluster import slurm
from torchkiln.cluster.allocation import Allocation
from torchkiln.cluster.compatibility import Problem
from torchkiln.cluster.script import Work
from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project
from torchkiln.system.errors import InputError

_LAUNCHER = re.compile(
    r"(?<![\w.=-])(torchrun|torch\.distributed\.(run|launch)|accelerate launch|deepspeed|composer)\s(?!.*--standalone)"
)
_LIGHTNING = {"lightning", "pytorch-lightning", "lightning-fabric"}
# mpi4py's wheels hold no MPI, so the library beside it decides. The others all descend from MPICH.
_MPI_PLUGINS = {"openmpi": "pmix", "mpich": "pmi2", "impi-rt": "pmi2", "mvapich": "pmi2"}


def fitted_to_frameworks(project: Project, job: Allocation, image: Image, work: Work) -> Work:
    """Return the work with what Lightning or MPI needs, if the image has them."""
    if work.kind in ("each", "bench"):
        return work
    packages = {name.replace("_", "-") for name in (image.manifest.packages if image.manifest else ())}
    resources, has_lightning = job.resources, bool(packages & _LIGHTNING)
    # MPI's link to Slurm does not reach the processes that a launcher starts.
    if work.kind == "distributed":
        if "mpi4py" in packages:
            project.reporter.note("torchrun's ranks are not MPI's; a program that uses mpi4py needs --task-per-gpu")
        return work
    if resources.tasks_per_node == resources.nodes == 1 and job.gpus > 1 and has_lightning:
        project.reporter.note("Lightning starts its own processes here; its requeue needs --task-per-gpu")
        return work.model_copy(update={"starts_own_ranks": True})
    # MPICH can run alone without Slurm's help, and Open MPI cannot.
    if "mpi4py" in packages and (job.task_count > 1 or "openmpi" in packages) and not work.mpi:
        plugin = job.site.mpi or next((each for name, each in _MPI_PLUGINS.items() if name in packages), "pmi2")
        if slurm.available() and plugin not in slurm.mpi_plugins():
            message = f"this image's MPI needs Slurm's plugin {plugin}, which is not here"
            hint = "use mpich with pmi2 or openmpi with pmix, as `srun --mpi=list` allows"
            raise InputError(message, f"{hint}; if the program uses no MPI, give --mpi none")
        project.reporter.note(f"the image has mpi4py, so srun gets --mpi={plugin}; --mpi chooses another")
        return work.model_copy(update={"mpi": plugin})
    return work


def idle_resources(job: Allocation, work: Work, command: Sequence[str], *, ranks_asked_for: bool) -> Iterator[Problem]:
    """Yield each way in which the work would leave the job's nodes or GPUs without a share of it."""
    resources, slots = job.resources, (job.gpus or 1) * job.resources.nodes
    if work.kind == "each" and len(command) < slots and (resources.nodes > 1 or not job.limits.whole_nodes):
        yield Problem(f"{len(command)} command(s) cannot keep {slots} GPUs or nodes busy", "lower --gpus or --nodes")
    # A command that starts its own ranks says so by naming a launcher.
    one_on_each_node = work.kind in ("command", "line") and resources.nodes > 1 and not ranks_asked_for
    if one_on_each_node and not _LAUNCHER.search(" ".join(command)):
        yield Problem(
            f"the command would run as {resources.nodes} unrelated copies, one on each node",
            "say how its ranks start: --distributed for torchrun, or --task-per-gpu for Lightning and MPI",
        )

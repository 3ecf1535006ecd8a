"""What the frameworks in an image need from srun."""

from torchkiln.cluster import slurm
from torchkiln.cluster.allocation import Allocation
from torchkiln.cluster.script import Work
from torchkiln.image.outputs.image import Image
from torchkiln.project.model import Project

_LIGHTNING = {"lightning", "pytorch-lightning", "lightning-fabric"}
# mpi4py's wheels hold no MPI, so the library beside it decides. The others all descend from MPICH.
_MPI_PLUGINS = {"openmpi": "pmix", "mpich": "pmi2", "impi-rt": "pmi2", "mvapich": "pmi2"}


def fitted_to_frameworks(project: Project, job: Allocation, image: Image, work: Work) -> Work:
    if work.kind in ("each", "bench"):
        return work
    packages = {name.replace("_", "-") for name in (image.manifest.packages if image.manifest else ())}
    resources, has_lightning = job.resources, bool(packages & _LIGHTNING)
    # MPI's link to Slurm does not reach the processes that a launcher starts.
    if work.kind == "distributed":
        if "mpi4py" in packages:
            project.reporter.note("torchrun's ranks are not MPI's; a program that uses mpi4py needs --task-per-gpu")
        return work
    if resources.tasks_per_node == 1 and job.gpus > 1 and has_lightning:
        if resources.nodes == 1:
            project.reporter.note("Lightning starts its own processes here; its requeue needs --task-per-gpu")
            return work.model_copy(update={"starts_own_ranks": True})
        project.reporter.warn("to use several GPUs on each node, Lightning needs --task-per-gpu or --distributed")
    # MPICH can run alone without Slurm's help, and Open MPI cannot.
    if "mpi4py" in packages and (job.task_count > 1 or "openmpi" in packages):
        return work.model_copy(update={"mpi": work.mpi or _mpi_plugin(project, job, packages)})
    if resources.tasks_per_node == 1 and resources.nodes > 1 and not has_lightning:
        project.reporter.warn("the command runs once on each node; --distributed would start torchrun across them")
    return work


def _mpi_plugin(project: Project, job: Allocation, packages: set[str]) -> str:
    wanted = job.site.mpi or next((plugin for name, plugin in _MPI_PLUGINS.items() if name in packages), "pmi2")
    if slurm.available() and wanted not in slurm.mpi_plugins():
        project.reporter.warn(
            f"this image's MPI needs Slurm's plugin {wanted}, which is not here, so each task will be rank 0 of 1; "
            "use mpich with pmi2 or openmpi with pmix, as `srun --mpi=list` allows"
        )
        return ""
    project.reporter.note(f"the image has mpi4py, so srun gets --mpi={wanted}; --mpi chooses another")
    return wanted

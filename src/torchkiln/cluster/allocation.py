"""What a job asks of Slurm: the user's request, filled in from the site's profile and checked against it."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from torchkiln.cluster.arrays import parse_indices
from torchkiln.cluster.compatibility import Placement, Problem
from torchkiln.project.sites import Partition, Site
from torchkiln.runtime.mounts import expand
from torchkiln.runtime.run_spec import Resources
from torchkiln.system.durations import format_duration

# A script or a charge depends on these, so they have flags of their own.
OUR_FLAGS = {
    **dict.fromkeys(("--time", "-t"), "--time"),
    **dict.fromkeys(("--partition", "-p"), "--partition"),
    **dict.fromkeys(("--nodes", "-N"), "--nodes"),
    **dict.fromkeys(("--account", "-A"), "--account"),
    **dict.fromkeys(("--cpus-per-task", "-c"), "--cpus"),
    **dict.fromkeys(("--gpus", "-G", "--gpus-per-node"), "--gpus"),
    **dict.fromkeys(("--job-name", "-J"), "--job-name"),
    **dict.fromkeys(("--output", "-o"), "the setting logs_dir"),
}
_TIME_WHERE_CHARGED = 3600


@dataclass(frozen=True)
class ResourceRequest:
    """Empty or 0 leaves a choice to the site."""

    gpus: int | None = None
    """This counts the GPUs on each node."""
    gpu_type: str = ""
    nodes: int = 1
    seconds: int = 0
    mem: str = ""
    cpus: int = 0
    account: str = ""
    partition: str = ""
    after: tuple[str, ...] = ()
    """These jobs must have succeeded. Those of `after_any` need only have ended."""
    after_any: tuple[str, ...] = ()
    extra: tuple[tuple[str, str], ...] = ()
    """These are other options of sbatch, with their values."""
    qos: str = ""
    constraint: str = ""
    tasks_per_node: int = 1
    """0 asks for one for each GPU."""
    array: str = ""
    warn: int = 0
    """The program gets SIGUSR1 this many seconds before the time limit."""
    requeue: int | None = None

    @property
    def indices(self) -> tuple[int, ...]:
        return parse_indices(self.array) if self.array else ()


@dataclass(frozen=True)
class Allocation:
    site: Site
    resources: ResourceRequest

    @property
    def gpus(self) -> int:
        return self.resources.gpus or 0

    @property
    def limits(self) -> Partition:
        return self.site.limits(self.resources.partition, self.resources.qos)

    @property
    def place(self) -> Placement:
        return Placement(self.site, self.resources.partition, self.resources.gpu_type)

    @property
    def task_count(self) -> int:
        return self.resources.nodes * self.resources.tasks_per_node

    @property
    def cpus(self) -> int:
        """Return the cores on each node. 0 leaves it to Slurm, which gives one however many GPUs need feeding."""
        fewest = self.gpus if self.gpus > 1 and not self.limits.whole_nodes else 0
        return self.resources.cpus or (self.limits.cores_per_gpu or self.site.cores_per_gpu) * self.gpus or fewest

    @property
    def options(self) -> list[tuple[str, str]]:
        """Return the options for sbatch or srun."""
        resources, tasks = self.resources, self.resources.tasks_per_node
        cores = str(self._cores_per_task(tasks) or "")
        waits = {"afterok": resources.after, "afterany": resources.after_any}
        # What the user typed is passed on even if the site is said to reject it, since --no-check leads here.
        ours = {"--ntasks": str(self.task_count), "--cpus-per-task": cores}
        options = {
            "--partition": resources.partition,
            "--qos": resources.qos,
            "--constraint": resources.constraint,
            "--account": resources.account,
            "--nodes": str(resources.nodes),
            **{name: value for name, value in ours.items() if name not in self.site.rejects},
            "--ntasks-per-node": str(tasks) if tasks > 1 else "",
            **({"--cpus-per-task": cores} if resources.cpus else {}),
            **self._gpu_request,
            "--mem": resources.mem,
            "--time": format_duration(resources.seconds) if resources.seconds else "",
            "--dependency": ",".join(":".join((kind, *ids)) for kind, ids in waits.items() if ids),
            "--kill-on-invalid-dep": "yes" if resources.after else "",  # it would otherwise wait for ever
            "--array": resources.array,
            # B: signals the batch shell alone. Slurm's own way would also reach launchers and data loaders.
            "--signal": f"B:USR1@{resources.warn}" if resources.warn else "",
        }
        extra = [*self.site.sbatch.items(), *([("--requeue", "")] if resources.requeue else [])]
        for name, value in resources.extra:
            if name in ("--gres", "--dependency") and options.get(name):  # a second one would replace ours
                options[name] += f",{value}"
            else:
                extra.append((name, value))
        return [*((name, value) for name, value in options.items() if value), *extra]

    def as_resources(self) -> Resources:
        """Return the part of a RunSpec that says what the job asks of Slurm."""
        asked = self.resources
        return Resources(
            options=tuple(self.options),
            node_step=tuple(self._step_options(1)),
            work_step=tuple(self._step_options(asked.tasks_per_node) if asked.tasks_per_node > 1 else ()),
            nodes=asked.nodes,
            gpus=self.gpus,
            tasks=self.task_count,
            warn=asked.warn,
            requeues=asked.requeue,
            master_suffix=self.site.master_suffix,
        )

    def _step_options(self, tasks_per_node: int) -> list[str]:
        """Return the options that give a step all of the job's cores and GPUs, which it may not inherit."""
        options = {
            "--nodes": self.resources.nodes,
            "--ntasks": self.resources.nodes * tasks_per_node,
            "--ntasks-per-node": tasks_per_node,
            "--cpus-per-task": self._cores_per_task(tasks_per_node),
        }
        return [f"{name}={value}" for name, value in (options | self._gpu_request).items() if value]

    def _cores_per_task(self, tasks_per_node: int) -> int:
        return self.cpus and max(1, self.cpus // tasks_per_node)

    @property
    def _gpu_request(self) -> dict[str, str]:
        site, resources = self.site, self.resources
        kind = f"{resources.gpu_type}:" if resources.gpu_type and site.gpu_type_in_request != "never" else ""
        # --gpus counts for the whole job, and does not spread them evenly over several nodes.
        form = "gpus-per-node" if site.gpu_request == "gpus" and resources.nodes > 1 else site.gpu_request
        option = {"--gres": f"gpu:{kind}{self.gpus}"} if form == "gres" else {f"--{form}": f"{kind}{self.gpus}"}
        return option if self.gpus and form != "none" else {}


def as_arguments(options: Iterable[tuple[str, str]]) -> list[str]:
    """Return Slurm's options, one word each."""
    return [f"{name}={value}" if value and name.startswith("--") else name + value for name, value in options]


def allocate(
    site: Site, resources: ResourceRequest, *, wants_gpu: bool, fills_node: bool = False, interactive: bool = False
) -> Allocation:
    """Fill in what the request leaves open. With `fills_node`, the work can use every GPU of a whole node."""
    on_gpus = wants_gpu if resources.gpus is None else resources.gpus > 0
    gpu_type = site.gpu_aliases.get(resources.gpu_type, resources.gpu_type)
    special = site.cpu_partition if not on_gpus else site.interactive_partition if interactive else ""
    partition = resources.partition or os.environ.get("SBATCH_PARTITION") or site.partition_for(gpu_type, special)
    usual = site.limits(partition)
    qos = resources.qos or os.environ.get("SBATCH_QOS") or (site.interactive_qos if interactive else "") or usual.qos
    limits, types = site.limits(partition, qos), site.gpus_in(partition) or {}
    if site.gpu_type_in_request == "always":
        gpu_type = gpu_type or next(iter(types), "")
    features = [resources.constraint or os.environ.get("SBATCH_CONSTRAINT", ""), site.gpu_constraints.get(gpu_type, "")]
    if (needed := usual.constraint if on_gpus else site.cpu_constraint) not in re.findall(r"[\w.:-]+", features[0]):
        features.insert(0, needed)
    usual_gpus = (limits.gpus_per_node or 1) if fills_node and limits.whole_nodes else 1
    gpus = (usual_gpus if on_gpus else 0) if resources.gpus is None else resources.gpus
    charged = limits.node_rate or limits.gpu_rate
    filled = replace(
        resources,
        partition=partition,
        qos=qos,
        constraint="&".join(filter(None, features)),
        gpu_type=gpu_type,
        gpus=gpus,
        tasks_per_node=resources.tasks_per_node or gpus or 1,
        seconds=resources.seconds
        or (min(_TIME_WHERE_CHARGED, limits.max_time or _TIME_WHERE_CHARGED) if charged else 0),
        account=resources.account or os.environ.get("SBATCH_ACCOUNT") or expand(site.account, os.environ),
    )
    return Allocation(site, filled)


def problems(allocation: Allocation) -> Iterator[Problem]:
    site, resources = allocation.site, allocation.resources
    place = " with ".join(f"{kind} {name}" for kind in ("partition", "qos") if (name := getattr(resources, kind)))
    for message, flag in _over_limits(allocation):
        fixes = [f"lower {flag}"]
        for kind, names in (("partition", site.partitions), ("qos", site.qos)):
            others = {name: Allocation(site, replace(resources, **{kind: name})) for name in names}  # type: ignore[arg-type]
            roomy = [name for name, job in others.items() if job.limits != Partition() and not any(_over_limits(job))]
            fixes += [f"use --{kind} {' or '.join(roomy)}"] if roomy else []
        yield Problem(f"{site.title}'s {place} {message}" if place else f"{site.title} {message}", ", or ".join(fixes))
    for name, _ in allocation.options:
        if name in site.rejects:
            yield Problem(f"{site.title} rejects {name}", f"leave out {OUR_FLAGS.get(name, name)}")
    if site.account_form and resources.account and not fnmatchcase(resources.account, site.account_form):
        message = f"an account at {site.title} looks like {site.account_form}, not {resources.account}"
        yield Problem(message, f"use --account {site.account_form.replace('*', resources.account)}")
    if {"--ntasks", "-n"} & set(dict(resources.extra)):
        yield Problem(
            "--ntasks would not start more tasks of the command", "use --task-per-gpu or --sbatch=--ntasks-per-node=N"
        )
    if resources.warn >= (resources.seconds or resources.warn + 1):
        message = f"SIGUSR1 is due {resources.warn} s before the time limit, and so as soon as the job starts"
        yield Problem(message, "give a shorter --warn or a longer --time")


def _over_limits(allocation: Allocation) -> Iterator[tuple[str, str]]:
    limits, resources = allocation.limits, allocation.resources
    if 0 < limits.max_time < resources.seconds:
        yield f"allows {format_duration(limits.max_time)}, not {format_duration(resources.seconds)}", "--time"
    if 0 < limits.max_nodes < resources.nodes:
        yield f"allows {limits.max_nodes} node(s), not {resources.nodes}", "--nodes"
    if allocation.gpus and allocation.site.gpus_in(resources.partition) == {}:
        yield "has no GPUs", "--gpus"
    if 0 < limits.gpus_per_node < allocation.gpus:
        yield f"has {limits.gpus_per_node} GPUs on a node, not {allocation.gpus}", "--gpus, which counts for each node"
    elif 0 < limits.max_gpus < allocation.gpus * resources.nodes:
        yield f"allows {limits.max_gpus} GPU(s) in a job, not {allocation.gpus * resources.nodes}", "--gpus"


def cautions(allocation: Allocation) -> Iterator[str]:
    site, resources, limits = allocation.site, allocation.resources, allocation.limits
    if site.account_form and not resources.account:
        yield f"{site.title} needs --account" + f", in the form {site.account_form}" * (site.account_form != "*")
    if site.partitions and resources.partition not in (*site.partitions, ""):
        yield f"no partition {resources.partition} is known at {site.title}, so its limits are not checked"
    if limits.whole_nodes and (idle := limits.gpus_per_node - allocation.gpus) > 0:
        yield (
            f"{idle} of each node's {limits.gpus_per_node} GPUs are paid for and idle; "
            "with no --gpus, --each FILE or --distributed would use them all"
        )


def gigabytes(mem: str) -> float:
    """Convert a value of --mem, whose default unit is the megabyte."""
    found = re.fullmatch(r"(\d+)([KMGT]?)", mem)
    return int(found[1]) * 1024.0 ** ("KMGT".index(found[2] or "M") - 2) if found else 0

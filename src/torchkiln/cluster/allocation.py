"""What a job asks of Slurm: the user's request, filled in from the site's profile and checked against it."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from torchkiln.cluster.compatibility import Placement, Problem
from torchkiln.durations import format_duration
from torchkiln.runtime.mounts import expand
from torchkiln.sites import Partition, Site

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
    extra: tuple[tuple[str, str], ...] = ()
    """These are other options of sbatch, with their values."""


@dataclass(frozen=True)
class Allocation:
    site: Site
    resources: ResourceRequest

    @property
    def gpus(self) -> int:
        return self.resources.gpus or 0

    @property
    def limits(self) -> Partition:
        return self.site.limits(self.resources.partition)

    @property
    def place(self) -> Placement:
        return Placement(self.site, self.resources.partition, self.resources.gpu_type)

    @property
    def cpus(self) -> int:
        """0 leaves it to Slurm, whose default is one core however many GPUs there are to feed."""
        fewest = self.gpus if self.gpus > 1 and not self.limits.whole_nodes else 0
        return self.resources.cpus or self.site.cores_per_gpu * self.gpus or fewest

    @property
    def options(self) -> list[tuple[str, str]]:
        """These are the options for sbatch or salloc."""
        resources = self.resources
        # What the user typed is passed on even if the site is said to reject it, since --no-check leads here.
        ours = {"--ntasks": str(resources.nodes), "--cpus-per-task": str(self.cpus or "")}
        options = {
            "--partition": resources.partition,
            "--account": resources.account,
            "--nodes": str(resources.nodes),
            **{name: value for name, value in ours.items() if name not in self.site.rejects},
            **({"--cpus-per-task": str(resources.cpus)} if resources.cpus else {}),
            **self._gpu_request,
            "--mem": resources.mem,
            "--time": format_duration(resources.seconds) if resources.seconds else "",
            "--dependency": ":".join(("afterany", *resources.after)) if resources.after else "",
        }
        extra = []
        for name, value in resources.extra:
            if name in ("--gres", "--dependency") and options.get(name):  # a second one would replace ours
                options[name] += f",{value}"
            else:
                extra.append((name, value))
        return [*((name, value) for name, value in options.items() if value), *extra]

    @property
    def step_options(self) -> list[str]:
        """These give a step one task on each node, with all of the job's cores and GPUs, which it may not inherit."""
        options = {"--nodes": self.resources.nodes, "--ntasks": self.resources.nodes, "--cpus-per-task": self.cpus}
        return [f"{name}={value}" for name, value in (options | self._gpu_request).items() if value]

    @property
    def _gpu_request(self) -> dict[str, str]:
        count = ":".join(filter(None, (self.resources.gpu_type, str(self.gpus))))
        forms = {"gres": {"--gres": f"gpu:{count}"}, "gpus-per-node": {"--gpus-per-node": count}, "none": {}}
        return forms[self.site.gpu_request] if self.gpus else {}


def as_arguments(options: Iterable[tuple[str, str]]) -> list[str]:
    """Return Slurm's options, one word each."""
    return [f"{name}={value}" if value and name.startswith("--") else name + value for name, value in options]


def allocate(
    site: Site, resources: ResourceRequest, *, wants_gpu: bool, fills_node: bool = False, interactive: bool = False
) -> Allocation:
    """Fill in what the request leaves open. With `fills_node`, the work can use every GPU of a whole node."""
    on_gpus = wants_gpu if resources.gpus is None else resources.gpus > 0
    special = site.cpu_partition if not on_gpus else site.interactive_partition if interactive else ""
    partition = resources.partition or os.environ.get("SBATCH_PARTITION") or special or site.partition
    limits = site.limits(partition)
    usual_gpus = (limits.gpus_per_node or 1) if fills_node and limits.whole_nodes else 1
    charged = limits.node_rate or limits.gpu_rate
    filled = replace(
        resources,
        partition=partition,
        gpu_type=site.gpu_aliases.get(resources.gpu_type, resources.gpu_type),
        gpus=(usual_gpus if on_gpus else 0) if resources.gpus is None else resources.gpus,
        seconds=resources.seconds
        or (min(_TIME_WHERE_CHARGED, limits.max_time or _TIME_WHERE_CHARGED) if charged else 0),
        account=resources.account or os.environ.get("SBATCH_ACCOUNT") or expand(site.account, os.environ),
    )
    return Allocation(site, filled)


def problems(allocation: Allocation) -> Iterator[Problem]:
    site, resources = allocation.site, allocation.resources
    where = f"{site.title}'s partition {resources.partition}" if resources.partition else site.title
    for message, flag in _over_limits(allocation):
        roomy = [
            name
            for name in site.partitions
            if site.limits(name) != Partition()
            and not any(_over_limits(Allocation(site, replace(resources, partition=name))))
        ]
        yield Problem(
            f"{where} {message}", f"lower {flag}" + (f", or use --partition {' or '.join(roomy)}" if roomy else "")
        )
    for name, _ in allocation.options:
        if name in site.rejects:
            yield Problem(f"{site.title} rejects {name}", f"leave out {OUR_FLAGS.get(name, name)}")
    if site.account_form and resources.account and not fnmatchcase(resources.account, site.account_form):
        message = f"an account at {site.title} looks like {site.account_form}, not {resources.account}"
        yield Problem(message, f"use --account {site.account_form.replace('*', resources.account)}")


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
        yield f"{site.title} needs --account, in the form {site.account_form}"
    if site.partitions and resources.partition not in (*site.partitions, ""):
        yield f"no partition {resources.partition} is known at {site.title}, so its limits are not checked"
    if limits.whole_nodes and (idle := limits.gpus_per_node - allocation.gpus) > 0:
        yield (
            f"{idle} of each node's {limits.gpus_per_node} GPUs are paid for and idle; "
            "--each FILE or --distributed would use them all"
        )


def gigabytes(mem: str) -> float:
    """Convert a value of --mem, whose default unit is the megabyte."""
    found = re.fullmatch(r"(\d+)([KMGT]?)", mem)
    return int(found[1]) * 1024.0 ** ("KMGT".index(found[2] or "M") - 2) if found else 0

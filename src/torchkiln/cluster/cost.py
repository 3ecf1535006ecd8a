"""What a job costs if it runs for all of its time, in every task and after every requeue."""

from dataclasses import dataclass
from math import ceil, prod

from torchkiln.cluster.allocation import Allocation, gigabytes


@dataclass(frozen=True)
class Cost:
    amount: float
    unit: str
    sum: str

    def __str__(self) -> str:
        return f"{_number(self.amount)} {self.unit} ({self.sum})"


def cost_of(allocation: Allocation) -> Cost | None:
    """Return the most that a job can cost, or None where the profile has no rate."""
    site, resources, limits = allocation.site, allocation.resources, allocation.limits
    hours = max(resources.seconds, site.minimum_charge) / 3600
    gpus = allocation.gpus
    if limits.share:
        gpus = max(gpus, ceil(allocation.cpus / limits.share.cores), ceil(gigabytes(resources.mem) / limits.share.gb))
    if any(name == "--exclusive" for name, _ in resources.extra):
        gpus = limits.gpus_per_node or gpus
    count, what, rate = (1, "node", limits.node_rate) if limits.node_rate else (gpus, "GPU", limits.gpu_rate)
    count *= resources.nodes
    if not (rate and count):
        return None
    factors = [_counted(count, what), f"{_number(hours)} h", f"{_number(rate)} per {what}-hour"]
    repeats = {"task": len(resources.indices) or 1, "run": (resources.requeue or 0) + 1}
    factors = [_counted(number, name) for name, number in repeats.items() if number > 1] + factors
    return Cost(count * hours * rate * prod(repeats.values()), site.unit, " x ".join(factors))


def _counted(count: int, what: str) -> str:
    return f"{count} {what}{'s' * (count > 1)}"


def _number(value: float) -> str:
    return f"{value:.2f}".rstrip("0").rstrip(".")

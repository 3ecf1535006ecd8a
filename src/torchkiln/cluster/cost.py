"""What a job costs if it runs for all of its time."""

from dataclasses import dataclass
from math import ceil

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
    sum_ = f"{count} {what}{'s' * (count > 1)} x {_number(hours)} h x {_number(rate)} per {what}-hour"
    return Cost(count * hours * rate, site.unit, sum_)


def _number(value: float) -> str:
    return f"{value:.2f}".rstrip("0").rstrip(".")

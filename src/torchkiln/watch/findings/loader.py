"""Whether a job spends its time waiting for the DataLoader."""

from __future__ import annotations

from ..record import Rank, Span, joined
from ..wording import counted, duration
from .case import Case, Finding
from .gpus import histories

# A job that computes on the CPU shares its cores with the loader, so some waiting is part of its work.
_SHARE_ON_GPUS, _SHARE_ON_CPUS = 0.3, 0.4
_BUSY_PERCENT = 70
_STEP = ("loader", "computing", "collective")
# A small file takes two reads. The messages between a loader and its workers are smaller still.
_READS_PER_SECOND, _SMALL_READ = 20, range(150, 256 << 10)
_FOR_SMALL_FILES = {
    "": "if its data is many small files, `torchkiln pack` makes one of them, for --data and --stage",
    "packed": "give submit --stage, so that it reads the pack from each node's own disk",
}


def loader_bound(case: Case) -> Finding | None:
    rank = max(case.ranks, key=_share, default=None)
    least = _SHARE_ON_GPUS if any(task.has_gpus for task in case.tasks) else _SHARE_ON_CPUS
    if not rank or _share(rank) < least or rank.seconds["loader"] < (15 if case.running else 4):
        return None
    task = next(task for task in case.tasks if rank in task.ranks)
    # One pass to read the data is part of the start.
    spans = [span for span in task.spans if span.share(*_STEP) > 0.5]
    recent = spans[len(spans) // 2 :]
    if sum(span.seconds for span in recent if span.share("loader") > 0.1) < sum(span.seconds for span in recent) / 2:
        return None
    # The main thread runs ahead of a GPU, so it can wait for the next batch while the GPU has plenty to do.
    gpus = [gpu.over(gpu.at_work) for gpu in histories(case.tasks) if gpu.at_work]
    if gpus and all(gpu.use > _BUSY_PERCENT and not gpu.spins for gpu in gpus):
        return None
    neighbours = sum(len(other.ranks) for other in case.tasks if other.node == task.node)
    workers = f"{counted(rank.workers, 'worker')}" if rank.workers >= 0 else "workers that could not be counted"
    sharing = f" for {neighbours} ranks" if neighbours > 1 else ""
    who = f"rank {rank.number}" if len(case.ranks) > 1 else "the program"
    evidence = [
        f"it waited for {duration(rank.seconds['loader'])} in all",
        f"the loader has {workers}, and the job has {counted(task.cpus, 'CPU')} on the node{sharing}",
    ]
    advice, lately = _advice(max(0, rank.workers), task.cpus, neighbours), joined(recent) if recent else None
    if lately and task.data in _FOR_SMALL_FILES and _reads_small_files(lately):
        rate, each = lately.reads / lately.seconds, lately.read_bytes / lately.reads
        evidence.append(f"it made {rate:.0f} reads a second, of {each / 1000:.1f} kB on average")
        advice += f"; {_FOR_SMALL_FILES[task.data]}"
    return Finding(
        "loader-bound",
        f"{who} spent {_share(rank):.0%} of its time waiting for the DataLoader",
        evidence,
        advice,
        {"share": round(_share(rank), 2), "workers": max(0, rank.workers), "cpus": task.cpus, "rank": rank.number},
    )


def _reads_small_files(span: Span) -> bool:
    return span.reads > _READS_PER_SECOND * span.seconds and span.read_bytes // span.reads in _SMALL_READ


def _share(rank: Rank) -> float:
    return rank.seconds.get("loader", 0) / (sum(rank.seconds.get(name, 0) for name in _STEP) or 1)


def _advice(workers: int, cpus: int, ranks: int) -> str:
    spare = cpus // ranks - 1  # the rank itself needs one
    if workers < spare:
        return f"give the DataLoader num_workers={spare}, and persistent_workers=True"
    more = max(4, 2 * workers)
    return f"ask for --cpus {(more + 1) * ranks} and give the DataLoader num_workers={more}, or prepare the data ahead"

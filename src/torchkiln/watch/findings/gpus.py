"""Whether a job's GPUs did any work, and enough of it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import dropwhile
from typing import Iterator, Sequence

from ..record import Gpu, Span, Task, joined
from ..wording import duration, size
from .case import Case, Finding
from .idleness import GPUS_IDLE

LOW_PERCENT = 25
_START_UP_SECONDS = 300
_MOST_LISTED = 4


@dataclass
class History:
    """The time line of one GPU."""

    node: str
    index: str
    spans: list[Span]

    @property
    def name(self) -> str:
        return f"GPU {self.index} on {self.node}"

    @property
    def whole(self) -> Gpu:
        return self.over(self.spans)

    def over(self, spans: Sequence[Span]) -> Gpu:
        return joined(spans).gpus[self.index]

    @property
    def at_work(self) -> list[Span]:
        """Return the spans from its first use on, without those that the program spent on saving or importing."""
        started = dropwhile(lambda span: not span.gpus[self.index].is_used, self.spans)
        return [span for span in started if span.share("saving", "importing") <= 0.5]

    @property
    def idle_end(self) -> list[Span]:
        """Return the spans since it last did any real work."""
        spans = self.at_work
        works = [n for n, span in enumerate(spans) if not _is_idle(span.gpus[self.index])]
        return spans[works[-1] + 1 :] if works else spans


def histories(tasks: Sequence[Task]) -> list[History]:
    found: dict[tuple[str, str], list[Span]] = {}
    for task in sorted(tasks, key=lambda task: (task.node, task.start)):
        for span in task.spans:
            for index in span.gpus:
                found.setdefault((task.node, index), []).append(span)
    return [History(node, index, spans) for (node, index), spans in found.items()]


def gpu_findings(case: Case) -> Iterator[Finding]:
    gpus = histories(case.tasks)
    unused = [gpu for gpu in gpus if not gpu.whole.is_used]
    used = [gpu for gpu in gpus if gpu not in unused]
    if unused and _has_had_time(case, unused, used):
        yield _unused(unused, len(gpus))
    idle = [(gpu, spans) for gpu, spans in ((gpu, _idle_spans(case, gpu)) for gpu in used) if spans]
    if idle:
        yield _idle(idle, len(gpus))


def monitor_lines(tasks: Sequence[Task]) -> list[str]:
    """Return what --monitor says at the end, however short the run was."""
    gpus = histories(tasks)
    lines = [f"{gpu.name}: {described(gpu.whole)}" for gpu in gpus]
    unused = sum(not gpu.whole.is_used for gpu in gpus)
    if not gpus:
        lines.append("warning: no GPU could be sampled: that needs nvidia-smi, amd-smi or rocm-smi, and no MIG")
    elif unused == len(gpus):
        lines.append('warning: the program never used the GPU; move the model and its data with .to("cuda")')
    elif unused:
        lines.append(f"warning: {unused} of {len(gpus)} GPUs were never used")
    return lines


def described(gpu: Gpu) -> str:
    words = [f"{gpu.use:.0f}% busy on average", f"{gpu.peak:.0f}% at most"]
    if gpu.watts:
        words.append(f"{gpu.watts:.0f} W" + (f" of {gpu.most_watts:.0f} W" if gpu.most_watts else ""))
    if gpu.total_memory:
        words.append(f"{size(gpu.memory)} of {size(gpu.total_memory)}")
    return ", ".join(words)


def _seconds(spans: Sequence[Span]) -> float:
    return sum(span.seconds for span in spans)


def _is_idle(gpu: Gpu) -> bool:
    return gpu.spins or (gpu.use < LOW_PERCENT and not gpu.watts > 0.5 * gpu.most_watts > 0)


def _has_had_time(case: Case, unused: Sequence[History], used: Sequence[History]) -> bool:
    """Say whether the program is past its start. It is once it trains, or once it has been using another GPU."""
    seconds = min(_seconds([span for span in gpu.spans if span.share("importing") <= 0.5]) for gpu in unused)
    if case.stopped.startswith(GPUS_IDLE) or seconds >= _START_UP_SECONDS:
        return True
    if case.running or case.failed:
        return (seconds >= 30 and any(rank.trains for rank in case.ranks)) or any(
            _seconds(gpu.at_work) >= 60 for gpu in used
        )
    return seconds >= (4 if case.state == "COMPLETED" else 30)


def _idle_spans(case: Case, gpu: History) -> list[Span]:
    """Return the time over which a GPU counts as idle: all since its first use, or a long stretch up to now."""
    at_work, end = gpu.at_work, gpu.idle_end
    if case.stopped.startswith(GPUS_IDLE):
        return end
    if _seconds(at_work) >= (120 if case.running else 10):
        spinning = _seconds([span for span in at_work if span.gpus[gpu.index].spins])
        mean = gpu.over(at_work)
        if (_is_idle(mean) and not mean.spins) or spinning > 0.75 * _seconds(at_work):
            return at_work
    return end if case.state != "COMPLETED" and _seconds(end) >= _START_UP_SECONDS else []


def _unused(unused: Sequence[History], count: int) -> Finding:
    evidence = [f"{gpu.name}: {described(gpu.whole)}, over {duration(_seconds(gpu.spans))}" for gpu in unused]
    if len(unused) < count:
        summary = f"{len(unused)} of {count} GPUs {'was' if len(unused) == 1 else 'were'} never used"
        advice = "ask for fewer with --gpus, or start a rank on each with --distributed"
    else:
        summary = f"the program never used {'its GPU' if count == 1 else f'any of its {count} GPUs'}"
        advice = 'move the model and its data with .to("cuda"), or submit it with --gpus 0'
    facts = {"gpus": [_facts(gpu, gpu.spans) for gpu in unused], "of": count}
    return Finding("gpu-unused", summary, evidence[:_MOST_LISTED], advice, {**facts}, cause=summary)


def _idle(idle: Sequence[tuple[History, list[Span]]], count: int) -> Finding:
    which = "the GPU was" if count == 1 else f"{len(idle)} of {count} GPUs {'was' if len(idle) == 1 else 'were'}"
    evidence = [f"{gpu.name}: {described(gpu.over(spans))}, over {duration(_seconds(spans))}" for gpu, spans in idle]
    if all(gpu.over(spans).use >= LOW_PERCENT for gpu, spans in idle):
        summary = f"{which} counted as busy, but drew little more than idle power"
        advice = "its kernels are tiny or wait for another rank; use larger batches, and look for a slow rank"
    else:
        summary = f"{which} mostly idle"
        advice = "use larger batches, move work from the CPU to the GPU, or ask for fewer or smaller GPUs"
    facts = {"gpus": [_facts(gpu, spans) for gpu, spans in idle], "of": count}
    return Finding("gpu-idle", summary, evidence[:_MOST_LISTED], advice, {**facts}, cause=summary)


def _facts(gpu: History, spans: Sequence[Span]) -> dict[str, object]:
    mean = gpu.over(spans)
    figures = {"utilization": mean.use, "watts": mean.watts, "power_limit": mean.most_watts, "seconds": _seconds(spans)}
    return {"node": gpu.node, "index": int(gpu.index), **{name: round(value) for name, value in figures.items()}}

"""A job's time line as one self-contained HTML page."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from torchkiln.cluster.explaining import Explanation
from torchkiln.system.durations import format_duration
from torchkiln.watch.findings.case import Case
from torchkiln.watch.findings.gpus import histories
from torchkiln.watch.record import Span, Task
from torchkiln.watch.stacks import named
from torchkiln.watch.verdict import ACTIVITIES
from torchkiln.watch.wording import size

# Readers with any common kind of colour blindness can tell these apart.
_COLOURS = dict(zip(ACTIVITIES, ("#009e73", "#e69f00", "#cc79a7", "#56b4e9", "#999999", "#f0e442"), strict=True))
_BLUE = "#0072b2"
_MOST_RUNS, _MOST_TASKS, _TICKS = 8, 16, 5


@dataclass(frozen=True)
class _Bar:
    """A rectangle in a strip. Its figures are shares of the strip's width and height."""

    left: float
    width: float
    bottom: float
    height: float
    colour: str = _BLUE


@dataclass(frozen=True)
class _Strip:
    title: str
    scale: str
    bars: list[_Bar]


@dataclass(frozen=True)
class _Chart:
    title: str
    strips: list[_Strip]
    ticks: list[str]


def render_timeline(explanation: Explanation, command: str) -> str:
    sampled = {number: case for number, case in explanation.cases.items() if case.seconds}
    # Of a large array, those that went wrong are the ones to look at.
    chosen = sorted(sampled, key=lambda number: (sampled[number].state == "COMPLETED", number))[:_MOST_RUNS]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return templates.get_template("timeline.html").render(
        job=explanation.id,
        command=command,
        verdict=explanation.verdict,
        charts=[_chart(explanation.noun and f"{explanation.noun} {number}", sampled[number]) for number in chosen],
        is_cut=len(sampled) > _MOST_RUNS or any(len(case.tasks) > _MOST_TASKS for case in sampled.values()),
        legend={words: _COLOURS[name] for name, words in ACTIVITIES.items()},
        stacks=explanation.stacks if explanation.status.state != "COMPLETED" else [],
    )


def _chart(title: str, case: Case) -> _Chart:
    start = min(task.start for task in case.tasks)

    def bar(span: Span, height: float, bottom: float = 0, colour: str = _BLUE) -> _Bar:
        return _Bar((span.start - start) / case.seconds, span.seconds / case.seconds, bottom, min(1, height), colour)

    def strip(title: str, scale: str, spans: Sequence[Span], height: Callable[[Span], float]) -> _Strip:
        return _Strip(title, f"0 to {scale}", [bar(span, height(span)) for span in spans])

    def of_a_task(task: Task) -> Iterator[_Strip]:
        who, names = f"{named(task.ranks)} on {task.node}" if task.ranks else task.node, list(ACTIVITIES)
        stacked = [
            bar(span, span.share(name), span.share(*names[:n]), _COLOURS[name])
            for span in task.spans
            for n, name in enumerate(names)
            if span.share(name)
        ]
        if stacked:
            yield _Strip(who, "main thread", stacked)
        cpus, memory = task.cpus or 1, max(span.memory for span in task.spans) or 1
        yield strip(f"CPUs of {who}", str(cpus), task.spans, lambda span: span.cpu_seconds / span.seconds / cpus)
        yield strip(f"memory of {who}", size(memory), task.spans, lambda span: span.memory / memory)

    tasks = [task for task in case.tasks if task.spans][:_MOST_TASKS]
    strips = [each for task in tasks for each in of_a_task(task)]
    for gpu in histories(tasks):
        whole = gpu.whole
        for what, figure, most, scale in (
            ("use", "use", 100, "100%"),
            ("power", "watts", whole.most_watts, f"{whole.most_watts:.0f} W"),
            ("memory", "memory", whole.total_memory, size(whole.total_memory)),
        ):
            if most:
                bars = [bar(span, getattr(span.gpus[gpu.index], figure) / most) for span in gpu.spans]
                strips.append(_Strip(f"{what} of {gpu.name}", f"0 to {scale}", bars))
    return _Chart(title, strips, [format_duration(round(case.seconds * n / _TICKS)) for n in range(_TICKS + 1)])

"""The one loop that runs the solvers again."""

from collections.abc import Callable, Sequence

from torchkiln.lock.attempt import A, Outcome, Step
from torchkiln.lock.conflict import Conflict, Kind
from torchkiln.system.errors import Unsatisfiable

BUDGET = 1000
"""Each attempt runs uv about once. Most locks take two, and old code with a cutoff takes some dozens."""


def search(
    first: A,
    run: Callable[[A], Step[A]],
    repairs: Sequence[Callable[[A, Outcome], A | None]],
    fall_back: Callable[[Sequence[Step[A]]], A | None] = lambda ends: None,
) -> list[Step[A]]:
    """Run attempts until none is left, and return the ends, which are the steps that no repair followed.

    The first repair that applies gives the next attempt. After an end, `fall_back` may start afresh elsewhere.
    """
    tried: list[A] = []
    ends: list[Step[A]] = []
    attempt: A | None = first
    while attempt and attempt not in tried and len(tried) < BUDGET:
        tried.append(attempt)
        step = run(attempt)
        try:
            attempt = next(filter(None, (repair(step.attempt, step.outcome) for repair in repairs)), None)
        except Unsatisfiable as refusal:  # the repair would go against the user's own pin
            attempt, step = None, Step(step.attempt, Conflict(Kind.REFUSED, refusal))
        if not attempt:
            ends.append(step)
            attempt = fall_back(ends)
    if not ends:
        raise Unsatisfiable("the conda and pip sides do not settle", "move the conda packages under `pip:`")
    return ends

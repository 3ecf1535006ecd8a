"""What to change for the next attempt with the same torch. A repair returns that attempt, or None if it has none."""

from dataclasses import replace

from torchkiln.lock.attempt import A, Attempt, Goal, Outcome, Solution
from torchkiln.lock.conflict import Conflict, Kind
from torchkiln.lock.solve.cutoff import Cutoff
from torchkiln.lock.solve.package_rules import (
    with_companions,
    with_imported,
    with_known_limits,
    with_libraries,
    with_limits,
    with_one_triton,
    without_dispensable,
)
from torchkiln.lock.solve.partition import Partition
from torchkiln.lock.solve.placement import relaxed, with_wheels_for, without_exported_pins, without_second_torch


def repeat_unfinished(attempt: A, outcome: Outcome) -> A | None:
    """Run uv again once it has what it lacked."""
    return replace(attempt, repeats=attempt.repeats + 1) if _is(outcome, Kind.UNFINISHED) else None


def move_cutoff(attempt: A, outcome: Outcome) -> A | None:
    """Give a later date to the packages that uv missed, or that would be compiled for want of a wheel."""
    if isinstance(outcome, Solution):
        return _with_cutoff(
            attempt, attempt.cutoff.with_first_wheels(outcome.files, outcome.wheels, outcome.problem.target)
        )
    return _with_cutoff(attempt, attempt.cutoff.past(outcome)) if _is(outcome, Kind.PIP, Kind.BROKEN) else None


def lift_cutoff(attempt: A, outcome: Outcome) -> A | None:
    """Do without a cutoff that is only preferred."""
    return _with_cutoff(attempt, attempt.cutoff.lifted()) if _is(outcome, Kind.PIP) else None


def compile_after_all(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Go back to the sources, if their published builds do not go with the other packages."""
    if (partition := attempt.partition) and _is(outcome, Kind.PIP, Kind.CONDA, Kind.BOTH_SIDES, Kind.BROKEN):
        compiled = partition.compiled | {each.name for each in partition.prebuilt}
        return _with_partition(attempt, outcome, replace(partition, prebuilt=(), compiled=compiled))
    return None


def give_up_a_library(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Leave out a renderer or a program that a rule has added, rather than touch the spec's own pins."""
    match attempt.partition, outcome:
        case Partition() as partition, Conflict(kind=Kind.CONDA, packages=names):
            return _with_partition(attempt, outcome, without_dispensable(partition, names))
    return None


def take_published_builds(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Lock the builds that others have made of what would be compiled."""
    match attempt.goal, attempt.partition, outcome:
        case Goal.LOCK, Partition() as partition, Solution(prebuilt=found):
            return _with_partition(attempt, outcome, replace(partition, prebuilt=(*partition.prebuilt, *found)))
    return None


def fit_conda_to_pip(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Keep conda from bringing a second torch, or a version that the pip side rules out."""
    match attempt.partition, outcome:
        case Partition() as partition, Conflict(kind=Kind.SECOND_TORCH, packages=names):
            return _with_partition(attempt, outcome, without_second_torch(partition, names))
        case Partition() as partition, Conflict(kind=Kind.BEYOND_LIMITS, ranges=ranges):
            return _with_partition(attempt, outcome, partition.with_caps(ranges))
    return None


def ask_pip_alone(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Find out whether conda is to blame for a conflict on the pip side."""
    return attempt.then(outcome, Goal.PIP_ALONE) if attempt.goal is Goal.LOCK and _is(outcome, Kind.PIP) else None


def drop_pins_against_torch(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Drop the pins of a conda export that suited conda's torch, where the wheel insists on others."""
    match attempt.goal, attempt.partition, outcome:
        case Goal.PIP_ALONE, Partition() as partition, Conflict(kind=Kind.PIP, needed_by_torch=names):
            return _with_partition(attempt, outcome, without_exported_pins(partition, names))
    return None


def hold_conda_back(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Hold conda to the versions that pip takes by itself."""
    match attempt.goal, attempt.partition, outcome:
        case Goal.PIP_ALONE, Partition() as partition, Solution(pip=pip, provided=provided):
            return _with_partition(attempt, outcome, partition.capped_at(pip, provided))
    return None


def relax_conda_pins(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Leave less to conda, when it is to blame for a conflict that is not the user's own."""
    hinders_pip = attempt.goal is Goal.PIP_ALONE and isinstance(outcome, Solution)
    if attempt.partition and (hinders_pip or _is(outcome, Kind.CONDA, Kind.BOTH_SIDES)):
        return _with_partition(attempt, outcome, relaxed(attempt.partition, always=_is(outcome, Kind.BOTH_SIDES)))
    return None


def take_pinned_wheels(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Let a wheel replace a package that conda's torch brings in, if conda cannot meet the spec's pin on it."""
    match attempt.partition, outcome:
        case Partition() as partition, Conflict(kind=Kind.CONDA, packages=names):
            return _with_partition(attempt, outcome, with_wheels_for(partition, names))
    return None


def keep_one_triton(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Let torch's own Triton stand in for the others, since all of them install the same folder."""
    match attempt.goal, attempt.partition, outcome:
        case Goal.LOCK, Partition() as partition, Solution(pip=pip):
            return _with_partition(attempt, outcome, with_one_triton(partition, pip))
    return None


def add_undeclared_needs(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Add the companions, libraries and limits that the solved packages need but do not declare."""
    if attempt.partition and isinstance(outcome, Solution) and attempt.goal in (Goal.LOCK, Goal.EXTRAS):
        return _with_partition(attempt, outcome, with_needs_of(outcome, attempt.goal, attempt.partition))
    return None


def ask_about_extras(attempt: Attempt, outcome: Outcome) -> Attempt | None:
    """Find out whether a new package refuses this torch in an extra, as transformers can."""
    match attempt.goal, attempt.partition, outcome:
        case Goal.LOCK, Partition() as partition, Solution(unproven=[_, *_]) as solution:
            return attempt.then(outcome, Goal.EXTRAS, partition=with_needs_of(solution, Goal.LOCK, partition))
    return None


CUTOFF_REPAIRS = (repeat_unfinished, move_cutoff, lift_cutoff)
REPAIRS = (
    *CUTOFF_REPAIRS,
    *(give_up_a_library, compile_after_all),
    *(fit_conda_to_pip, ask_pip_alone, drop_pins_against_torch, hold_conda_back, relax_conda_pins),
    *(take_pinned_wheels, keep_one_triton, add_undeclared_needs, take_published_builds, ask_about_extras),
)


def with_needs_of(solution: Solution, goal: Goal, partition: Partition) -> Partition:
    """Return the partition with all that a solution turns out to need. What extras bring in is never installed."""
    if goal is Goal.LOCK:
        by_conda = {name: each.stub.version for name, each in solution.provided.items()}
        # conda's graphviz and its like are no Python packages, and supply no module.
        partition = with_imported(partition, by_conda | solution.wheels)
        partition = with_libraries(with_companions(partition, solution.wheels), solution.wheels, solution.versions)
        partition = with_known_limits(partition, solution.versions)
    return with_limits(partition, solution.limits)


def _is(outcome: Outcome, *kinds: Kind) -> bool:
    return isinstance(outcome, Conflict) and outcome.kind in kinds


def _with_cutoff(attempt: A, cutoff: Cutoff) -> A | None:
    return replace(attempt, cutoff=cutoff) if cutoff != attempt.cutoff else None


def _with_partition(attempt: Attempt, outcome: Outcome, partition: Partition) -> Attempt | None:
    return attempt.then(outcome, partition=partition) if partition != attempt.partition else None

"""What the solvers are asked, and what they answer. None of these values is ever changed in place."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Generic, TypeVar

from torchkiln.catalog.target import Target
from torchkiln.conda.lockfile import CondaPackage
from torchkiln.lock.conflict import Conflict
from torchkiln.lock.model import PipPackage
from torchkiln.lock.plan import LockPlan
from torchkiln.lock.solve.cutoff import Cutoff
from torchkiln.lock.solve.local_index import Stub
from torchkiln.lock.solve.partition import Partition, PublishedBuild
from torchkiln.lock.solve.provided import Provided
from torchkiln.lock.torch.candidates import CandidateSet
from torchkiln.lock.torch.selection import Selection
from torchkiln.net.index import Link
from torchkiln.spec.model import Note, PipItem, Spec


@dataclass(frozen=True)
class PipProblem:
    target: Target
    python: str
    """This includes the patch number, which packages' own limits can depend on."""
    cutoff: Cutoff
    items: Sequence[PipItem] = ()
    constraints: Sequence[str] = ()
    source: str = "pypi"
    pages: Mapping[str, list[Link]] = field(default_factory=dict)
    """These are the only files that these packages may come from; `source` serves them."""
    stubs: Sequence[Stub] = ()
    """These stand for what conda installs."""
    kept: Sequence[PipPackage] = ()
    """uv keeps these versions wherever it can."""
    borrowed: Collection[str] = ()
    """These files on the pages are not served by `source`, which lacks their releases."""


@dataclass(frozen=True)
class Solution:
    problem: PipProblem
    pip: tuple[PipPackage, ...] = ()
    files: Mapping[str, Sequence[Link]] = field(default_factory=dict)
    """For each package that would be compiled, these are the files of all its releases."""
    conda: Sequence[CondaPackage] = ()
    provided: Mapping[str, Provided] = field(default_factory=dict)
    limits: Sequence[tuple[str, str]] = ()
    """The packages need these limits but do not declare them. Each comes with its reason."""
    unproven: Sequence[PipPackage] = ()
    """No earlier lock has shown that these packages work with this torch."""
    prebuilt: Sequence[PublishedBuild] = ()
    """These could take the place of packages that would be compiled."""

    @property
    def wheels(self) -> dict[str, str]:
        return {package.name: package.version for package in self.pip}

    @property
    def versions(self) -> dict[str, str]:
        return {package.name: package.version for package in self.conda} | self.wheels


Outcome = Solution | Conflict


class Goal(Enum):
    """Only the first goal gives a lock. The others put a question to uv, and a repair acts on the answer."""

    LOCK = auto()
    PIP_ALONE = auto()
    """Would the pip packages solve if conda's versions did not bind them?"""
    ANY_TORCH = auto()
    """Which of several releases of torch can the pip packages live with?"""
    EXTRAS = auto()
    """Does any package's `torch` extra refuse this torch?"""


@dataclass(frozen=True, kw_only=True)
class PipAttempt:
    """This much is enough for a search that has no conda side."""

    cutoff: Cutoff
    repeats: int = 0


@dataclass(frozen=True, kw_only=True)
class Attempt(PipAttempt):
    """The solver fills in `selection`, `choices` and `partition` where they are left out."""

    plan: LockPlan
    """This has the flavor."""
    spec: Spec
    """The preferences that are followed are among its pins."""
    proven_cutoff: Cutoff
    """This is the cutoff without the moves that have not led to a solution yet."""
    selection: Selection | None = None
    choices: tuple[CandidateSet, ...] = ()
    """This is the torch with its Python. Only `ANY_TORCH` has several."""
    partition: Partition | None = None
    goal: Goal = Goal.LOCK
    prompted_by: Outcome | None = field(default=None, compare=False)
    """This is the outcome that the goal asks about."""
    notes: tuple[Note, ...] = ()

    def then(self, outcome: Outcome, goal: Goal = Goal.LOCK, **changes: Any) -> "Attempt":
        """Return the attempt that follows an outcome. It keeps only those moves of the cutoff that were of use."""
        cutoff = self.cutoff if isinstance(outcome, Solution) and self.goal is not Goal.EXTRAS else self.proven_cutoff
        return replace(self, goal=goal, prompted_by=outcome, cutoff=cutoff, proven_cutoff=cutoff, **changes)


def first_attempt(plan: LockPlan, spec: Spec) -> Attempt:
    cutoff = Cutoff(plan.as_of, plan.as_of_is_preferred).without_limit_on(plan.upgraded)
    return Attempt(plan=plan, spec=spec, cutoff=cutoff, proven_cutoff=cutoff)


A = TypeVar("A", bound=PipAttempt)


@dataclass(frozen=True)
class Step(Generic[A]):
    attempt: A
    outcome: Outcome


def verdict(step: Step[Attempt]) -> Outcome:
    """Return what a step that no repair follows comes to. An answer that changes nothing leaves things as they were."""
    goal, is_solved = step.attempt.goal, isinstance(step.outcome, Solution)
    changes_nothing = goal is Goal.EXTRAS or (goal is Goal.PIP_ALONE and is_solved)
    return step.attempt.prompted_by if changes_nothing and step.attempt.prompted_by else step.outcome

"""Each repair, and the loop that applies them, with neither a network nor a solver."""

from dataclasses import replace
from datetime import date

import pytest

from tests.lock.made_up import EXPORT, conflict, link, locked, plan, provided, solution, split
from torchkiln.lock import repairs
from torchkiln.lock.attempt import Goal, PipAttempt, Step, first_attempt, verdict
from torchkiln.lock.conflict import Kind
from torchkiln.lock.search import BUDGET, search
from torchkiln.lock.solve.cutoff import Cutoff
from torchkiln.system.errors import Unsatisfiable

AS_OF = date(2021, 1, 1)
PREFERRED = Cutoff(AS_OF, is_preferred=True)
PIP_CONFLICT = conflict(Kind.PIP)
WHEELS = [link("a-1-cp38-cp38-linux_x86_64.whl"), link("a-2-cp311-cp311-linux_x86_64.whl", date(2022, 11, 1))]
NUMPY_FROM_CONDA = provided("numpy", "2.1.0")


@pytest.fixture
def attempt(tmp_path):
    def make(conda="", pip="", goal=Goal.LOCK, **options):
        partition = split(tmp_path, conda, pip, **options)
        first = first_attempt(plan(partition.spec, as_of=AS_OF, as_of_is_preferred=True), partition.spec)
        return replace(first, choices=(partition.choice,), partition=partition, goal=goal)

    return make


def repaired(attempt, outcome):
    """The name of the first repair that applies, and its attempt."""
    return next(((each.__name__, new) for each in repairs.REPAIRS if (new := each(attempt, outcome))), (None, None))


def asked(attempt):
    """What the solvers are asked for: the conda side, a bar, and the pip side with its limits and stand-ins."""
    partition = attempt.partition
    pip = [*partition.pip, *partition.constraints, *(f"no {stub.name}" for stub in partition.tritons)]
    return f"{', '.join(partition.conda_specs()[1:])} | {', '.join(map(str, pip))}".strip()


@pytest.mark.parametrize(
    ("moved", "outcome", "expected"),
    [
        ({}, conflict(Kind.PIP, too_new={"a": None}), {"a": date(2021, 4, 2)}),
        ({}, conflict(Kind.PIP, too_new={"a": date(2021, 2, 3)}), {"a": date(2021, 2, 3)}),
        ({}, conflict(Kind.PIP, too_new={"nvidia-nccl-cu12": None}), {"nvidia-nccl-cu12": date.today()}),
        ({"a": date(2021, 2, 3)}, conflict(Kind.PIP, too_new={"b": None}), dict.fromkeys("ab", date(2021, 2, 3))),
        ({"a": date(2021, 4, 2)}, conflict(Kind.BROKEN, packages={"a"}), {"a": date(2021, 7, 3)}),
        ({}, solution("a==1", files={"a": WHEELS}), {"a": date(2022, 11, 1)}),
        ({}, solution("a==0.5", files={"a": WHEELS}), None),
        ({"a": date.today()}, conflict(Kind.PIP, too_new={"a": None}), None),
        ({"a": date(2021, 4, 2)}, conflict(Kind.CONDA, packages={"a"}), None),
    ],
)
def test_move_cutoff(moved, outcome, expected):
    new = repairs.move_cutoff(PipAttempt(cutoff=replace(PREFERRED, moved=moved)), outcome)
    assert (new and new.cutoff.moved) == expected
    assert repairs.move_cutoff(PipAttempt(cutoff=Cutoff(AS_OF, moved=moved)), outcome) is None


@pytest.mark.parametrize(
    ("cutoff", "outcome", "options"),
    [
        (PREFERRED, PIP_CONFLICT, []),
        (PREFERRED, conflict(Kind.CONDA), None),
        (PREFERRED, solution(), None),
        (PREFERRED.lifted(), PIP_CONFLICT, None),
        (Cutoff(AS_OF), PIP_CONFLICT, None),
        (Cutoff(None, is_preferred=True), PIP_CONFLICT, None),
    ],
)
def test_lift_cutoff(cutoff, outcome, options):
    new = repairs.lift_cutoff(PipAttempt(cutoff=cutoff), outcome)
    assert (new and new.cutoff.uv_options()) == options


def test_a_later_torch_brings_what_it_imports():
    moved = PREFERRED.following_torch(date(2024, 1, 30)).moved
    assert (moved["typing-extensions"], moved["numpy"]) == (date(2024, 1, 30), date(2022, 12, 1))


def check_repair(before, outcome, repair, expected, goal=Goal.LOCK):
    """Check that this repair is the first to apply and asks for what is expected, or with None that none applies."""
    name, after = repaired(replace(before, cutoff=Cutoff(None)), outcome)
    assert (name, after and (asked(after), after.goal)) == (expected and repair, expected and (expected, goal))


def test_give_up_a_library(attempt):
    _, after = repaired(attempt(pip="mujoco"), conflict(Kind.CONDA, packages={"mesalib", "mesa-llvmpipe", "libgl"}))
    assert asked(after) == "libegl, libgl, libopengl, mesalib <25.1,>=25 | mujoco"
    assert repaired(after, solution("mujoco==3")) == (None, None)
    assert repaired(after, conflict(Kind.CONDA, packages={"libgl"})) == (None, None)


def test_repeat_unfinished(attempt):
    check_repair(attempt(pip="a"), conflict(Kind.UNFINISHED), "repeat_unfinished", "| a")


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (conflict(Kind.SECOND_TORCH, packages={"fancy"}), "six | fancy"),
        (conflict(Kind.BEYOND_LIMITS, ranges=[("numpy", "<2")]), "fancy, numpy <2, six |"),
        (conflict(Kind.REFUSED), None),
    ],
)
def test_fit_conda_to_pip(attempt, outcome, expected):
    check_repair(attempt("fancy, six"), outcome, "fit_conda_to_pip", expected)


@pytest.mark.parametrize(
    ("goal", "kind", "expected"),
    [
        (Goal.LOCK, Kind.PIP, "| a"),
        (Goal.LOCK, Kind.BROKEN, None),
        (Goal.PIP_ALONE, Kind.PIP, None),
        (Goal.ANY_TORCH, Kind.PIP, None),
        (Goal.EXTRAS, Kind.PIP, None),
    ],
)
def test_ask_pip_alone(attempt, goal, kind, expected):
    check_repair(attempt("", "a", goal), conflict(kind), "ask_pip_alone", expected, Goal.PIP_ALONE)


@pytest.mark.parametrize(
    ("conda", "needed", "expected"),
    [
        (f"{EXPORT}, numpy=1.2=py_0", "numpy", "ffmpeg ==6.1, six ==1.16.0, sympy ==1.13.2 |"),
        (f"{EXPORT}, numpy=1.2=py_0", "other", None),
        ("numpy=1.2", "numpy", None),
    ],
)
def test_drop_pins_against_torch(attempt, conda, needed, expected):
    outcome = conflict(Kind.PIP, needed_by_torch={needed})
    check_repair(attempt(conda, "", Goal.PIP_ALONE), outcome, "drop_pins_against_torch", expected)


@pytest.mark.parametrize(("pip_takes", "expected"), [("numpy==1.26.4", "numpy <=1.26.4 |"), ("numpy==2.2", None)])
def test_hold_conda_back(attempt, pip_takes, expected):
    outcome = solution(pip_takes, provided=NUMPY_FROM_CONDA)
    check_repair(attempt("numpy", "", Goal.PIP_ALONE), outcome, "hold_conda_back", expected)


@pytest.mark.parametrize(
    ("conda", "goal", "outcome", "expected"),
    [
        (EXPORT, Goal.LOCK, conflict(Kind.CONDA), "ffmpeg ==6.1, six ==1.16.0 | sympy==1.13.2"),
        (EXPORT, Goal.PIP_ALONE, solution(), "ffmpeg ==6.1, six ==1.16.0 | sympy==1.13.2"),
        (EXPORT.replace("sympy=1.13.2", "numpy=2.1.0"), Goal.LOCK, conflict(Kind.CONDA), "ffmpeg, numpy, six |"),
        ("sympy", Goal.LOCK, conflict(Kind.BOTH_SIDES), "| sympy"),
        ("sympy=1.13.2", Goal.LOCK, conflict(Kind.CONDA), None),
    ],
)
def test_relax_conda_pins(attempt, conda, goal, outcome, expected):
    check_repair(attempt(conda, "", goal), outcome, "relax_conda_pins", expected)


@pytest.mark.parametrize(
    ("pin", "from_conda", "replaced"),
    [("==1.12", True, (("sympy", "1.12"),)), ("<1.13", True, None), ("==1.12", False, None)],
)
def test_take_pinned_wheels(attempt, pin, from_conda, replaced):
    before = attempt("", f"sympy{pin}, numpy==1.26.4", from_conda=from_conda)
    before = replace(before, partition=before.partition.with_caps([("sympy", pin), ("numpy", "==1.26.4")]))
    after = repairs.take_pinned_wheels(before, conflict(Kind.CONDA, packages={"sympy", "numpy"}))
    assert (after and after.partition.replaced) == replaced
    assert not after or after.partition.caps == (("numpy", "==1.26.4"),)


@pytest.mark.parametrize(
    ("solved", "expected"), [("pytorch-triton-rocm==3 triton==3.1", "| no pytorch-triton-rocm"), ("triton==3.1", None)]
)
def test_keep_one_triton(attempt, solved, expected):
    check_repair(attempt(), solution(solved), "keep_one_triton", expected)


@pytest.mark.parametrize(
    ("pip", "goal", "outcome", "expected"),
    [
        ("a", Goal.LOCK, solution("a==1 mpi4py==4"), "openmpi | a"),
        ("mpi4py", Goal.LOCK, solution("mpi4py==4", conda=[locked("mpich", "4.2")]), None),
        ("a", Goal.LOCK, solution("tensorboard==2.8.0"), "| a, protobuf<3.21"),
        ("protobuf==4.0", Goal.LOCK, solution("tensorboard==2.8.0"), None),
        ("a", Goal.LOCK, solution(limits=[("numpy<2", "")]), "| a, numpy<2"),
        ("a", Goal.EXTRAS, solution("mpi4py==4", limits=[("a<=2", "")]), "| a, a<=2"),
        ("a==3", Goal.EXTRAS, solution(limits=[("a<=2", "")]), None),
        ("a>=3", Goal.EXTRAS, solution(limits=[("a<=2", "")]), None),
    ],
)
def test_add_undeclared_needs(attempt, pip, goal, outcome, expected):
    check_repair(attempt("", pip, goal), outcome, "add_undeclared_needs", expected)


@pytest.mark.parametrize(
    ("goal", "unproven", "expected"), [(Goal.LOCK, "a==1", "| a"), (Goal.LOCK, "", None), (Goal.EXTRAS, "a==1", None)]
)
def test_ask_about_extras(attempt, goal, unproven, expected):
    outcome = solution("a==1", unproven=solution(unproven).pip)
    check_repair(attempt("", "a", goal), outcome, "ask_about_extras", expected, Goal.EXTRAS)


def test_condas_torch_brings_any_companion_that_pip_needs(attempt):
    needs = solution("torchvision==0.19.1")
    _, after = repaired(attempt(from_conda=True), needs)
    assert "torchvision ==0.19.1 cuda121*" in asked(after)
    assert repaired(after, needs) == repaired(attempt(), needs) == (None, None)


def scripted(*outcomes):
    """A solver that gives these outcomes in turn, and the list of the attempts that it gets."""
    attempts = []

    def run(attempt):
        attempts.append(attempt)
        return Step(attempt, outcomes[len(attempts) - 1])

    return run, attempts


def test_the_cutoff_moves_and_is_lifted_before_conda_is_blamed_and_then_is_as_it_was(attempt):
    missed, alone = conflict(Kind.PIP, too_new={"a": None}), solution("numpy==1.26.4", provided=NUMPY_FROM_CONDA)
    run, attempts = scripted(missed, PIP_CONFLICT, PIP_CONFLICT, missed, alone, solution())
    [end] = search(attempt("numpy", "a"), run, repairs.REPAIRS)
    assert [(each.goal.name, len(each.cutoff.uv_options())) for each in attempts] == [
        *(("LOCK", 1), ("LOCK", 2), ("LOCK", 0)),
        *(("PIP_ALONE", 1), ("PIP_ALONE", 2), ("LOCK", 2)),
    ]
    assert asked(end.attempt) == "numpy <=1.26.4 | a"


def test_an_answer_that_changes_nothing_leaves_the_outcome_that_prompted_it(attempt):
    first, new = replace(attempt(pip="a"), cutoff=Cutoff(None)), solution("a==1", unproven=solution("a==1").pip)
    for outcomes in ((new, PIP_CONFLICT), (new, solution("a==1")), (PIP_CONFLICT, solution("a==1"))):
        [end] = search(first, scripted(*outcomes)[0], repairs.REPAIRS)
        assert verdict(end) is outcomes[0]


def test_a_repair_that_the_users_pin_forbids_ends_the_attempt():
    def refuse(attempt, outcome):
        raise Unsatisfiable("the pin is against it")

    [end] = search(PipAttempt(cutoff=PREFERRED), scripted(solution())[0], [refuse])
    assert (end.outcome.kind, end.outcome.error.message) == (Kind.REFUSED, "the pin is against it")


@pytest.mark.parametrize(("repair", "runs"), [(lambda attempt, _: attempt, 1), (repairs.repeat_unfinished, BUDGET)])
def test_the_search_stops_at_a_repeated_attempt_or_at_its_budget(repair, runs):
    run, attempts = scripted(*[conflict(Kind.UNFINISHED)] * BUDGET)
    with pytest.raises(Unsatisfiable, match="do not settle"):
        search(PipAttempt(cutoff=PREFERRED), run, [repair])
    assert len(attempts) == runs

"""Which torch, Python, flavor and preferences are tried next, with neither a network nor a solver."""

from dataclasses import replace

import pytest

from tests.lock.made_up import choice, conflict, link, plan, solution
from torchkiln.catalog.flavors import FLAVORS
from torchkiln.lock.attempt import Goal, Step
from torchkiln.lock.conflict import Kind
from torchkiln.lock.fallbacks import fall_back, following_preferences, solved
from torchkiln.lock.plan import Automatic
from torchkiln.lock.search import search
from torchkiln.lock.torch.selection import Selection
from torchkiln.spec.model import Pin, Spec
from torchkiln.system.text import Origin

FAILS, FINE, NO_SOURCE = conflict(Kind.PIP), solution(), conflict(Kind.NO_SOURCE)
ABOUT_TORCH = conflict(Kind.PIP, concerns_torch=True)
OTHER_FLAVORS = ("cu126", "cu118", "cu124", "cu128")


def searched(first_plan, offered, outcomes):
    """The attempts that a search makes when the solvers give exactly these outcomes, and its ends."""
    attempts = []

    def run(attempt):
        selection = attempt.selection or (Selection("pypi", offered, []) if offered else None)
        attempts.append(replace(attempt, selection=selection, choices=attempt.choices or tuple(offered[:1])))
        return Step(attempts[-1], outcomes[len(attempts) - 1])

    ends = search(following_preferences(first_plan), run, [], fall_back)
    assert len(attempts) == len(outcomes)
    return attempts, ends


def torches(attempts):
    """Each attempt's first torch and its Python. A question mark stands for asking uv which torch it would take."""
    return " ".join(
        f"{a.choices[0].torch.version}/{a.choices[0].python}{'?' * (a.goal is Goal.ANY_TORCH)}" for a in attempts
    )


@pytest.mark.parametrize(
    ("from_conda", "outcomes", "expected"),
    [
        (False, [FINE], "2.5/3.11"),
        (False, [conflict(Kind.BROKEN)], "2.5/3.11"),
        (False, [FAILS, solution("torch==2.4"), FINE], "2.5/3.11 2.5/3.11? 2.4/3.11"),
        (False, [FAILS, FAILS, FAILS], "2.5/3.11 2.5/3.11? 2.5/3.10?"),
        (False, [FAILS, solution("torch==2.5"), solution("torch==2.5"), FINE], "2.5/3.11 2.5/3.11? 2.5/3.10? 2.5/3.10"),
        (True, [FAILS, FINE, FINE, FINE], "2.5/3.11 2.5/3.11? 2.4/3.11? 2.4/3.11"),
    ],
)
def test_other_torch(from_conda, outcomes, expected):
    offered = [choice(torch, python, from_conda=from_conda) for torch in ("2.5", "2.4") for python in ("3.11", "3.10")]
    assert torches(searched(plan(Spec()), offered, outcomes)[0]) == expected


def test_the_best_torch_with_a_companion_that_a_package_needs():
    bare = replace(choice("2.4", "3.10", from_conda=True), companions=())
    offered = [bare, choice("2.4", "3.11", from_conda=True), choice("2.5", "3.10", from_conda=True)]
    attempts, _ = searched(plan(Spec()), offered, [conflict(Kind.PIP, packages={"timm", "torchvision"}), FINE])
    assert torches(attempts) == "2.4/3.10 2.4/3.11"


def test_only_six_other_torches_are_tried():
    offered = [choice("2.5", f"3.{minor}") for minor in range(14, 6, -1)]
    attempts, _ = searched(plan(Spec()), offered, [FAILS, FINE, *[FINE, FAILS] * 6])
    assert torches(attempts[-1:]) == "2.5/3.8"


@pytest.mark.parametrize(
    ("wheels", "later", "expected", "taken"),
    [
        ([], [], "2.5/3.11", "2.5/3.11"),
        (["39", "310"], [FINE], "2.5/3.11 2.5/3.10", "2.5/3.10"),
        (["39"], [FAILS, FINE], "2.5/3.11 2.5/3.9 2.4/3.9", "2.4/3.9"),
        (["39", "310"], [FAILS] * 3, "2.5/3.11 2.5/3.10 2.5/3.9 2.4/3.10", "2.5/3.11"),
    ],
)
def test_older_python(wheels, later, expected, taken):
    offered = [choice(torch, python) for torch in ("2.5", "2.4") for python in ("3.11", "3.10", "3.9")]
    compiles = solution("a==1", files={"a": [link(f"a-1-cp{each}-cp{each}-linux_x86_64.whl") for each in wheels]})
    attempts, ends = searched(plan(Spec()), offered, [compiles, *later])
    assert (torches(attempts), torches([solved(ends)[-1][0].attempt])) == (expected, taken)
    assert all(attempt.notes[0].why == "Python 3.11 has no wheel of a 1" for attempt in attempts[1:])


def under_auto(spec):
    def plan_for(flavor):
        return plan(spec, flavor.name, automatic=Automatic(1, [FLAVORS[name] for name in OTHER_FLAVORS], plan_for))

    return plan_for(FLAVORS["cu121"])


@pytest.mark.parametrize(
    ("outcomes", "expected"),
    [
        ([FAILS], "cu121"),
        ([ABOUT_TORCH, FINE], "cu121 cu126"),
        ([ABOUT_TORCH, FAILS], "cu121 cu126"),
        ([ABOUT_TORCH] * 4, "cu121 cu126 cu118 cu124"),
        ([replace(ABOUT_TORCH, ranges=(("torch", "==2.0.1"),)), FINE], "cu121 cu118"),
        ([NO_SOURCE, NO_SOURCE, FINE], "cu121 cu126 cu124"),  # PyPI has no cu118
    ],
)
def test_other_flavor(outcomes, expected):
    attempts, _ = searched(under_auto(Spec()), [], outcomes)
    assert " ".join(attempt.plan.name for attempt in attempts) == expected


@pytest.mark.parametrize(
    ("make_plan", "python", "outcomes", "expected"),
    [
        (plan, "3.10", [ABOUT_TORCH, FINE], "cu121+ cu121"),
        (plan, "3.10", [FAILS, FAILS], "cu121+ cu121"),
        (plan, "3.6", [FAILS], "cu121"),
        (under_auto, "3.10", [FAILS, ABOUT_TORCH], "cu121+ cu121"),
        (under_auto, "3.10", [ABOUT_TORCH, ABOUT_TORCH, FAILS, FAILS, FAILS], "cu121+ cu126+ cu118+ cu121 cu126"),
    ],
)
def test_drop_preferences(make_plan, python, outcomes, expected):
    """A plus marks an attempt that follows the README's Python."""
    spec = Spec(preferred=[Pin("python", (f"=={python}.*",), Origin("README.md", 1))])
    attempts, _ = searched(make_plan(spec), [], outcomes)
    assert " ".join(attempt.plan.name + "+" * len(attempt.spec.python) for attempt in attempts) == expected


def test_the_series_of_a_preferred_torch_is_given_up_last():
    wishes = [Pin(name, (pin,), Origin("README.md")) for name, pin in (("python", "==3.11.*"), ("torch", "==2.4.0"))]
    attempts, _ = searched(plan(Spec(preferred=wishes)), [], [NO_SOURCE] * 3)
    pins = [[pin.ranges[0] for pin in each.spec.torch + each.spec.python] for each in attempts]
    assert pins == [["==2.4.0", "==3.11.*"], ["==2.4.*"], []]

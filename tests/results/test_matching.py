"""A made-up machine, whose neighbours slow a workload threefold and the reference by half."""

import random

import pytest

from torchkiln.results.intervals import verdict
from torchkiln.results.matching import matched_ratio
from torchkiln.results.model import Measurement


def run(seed, busy_share, slowdown=1.0, crowded=False):
    chance = random.Random(seed)
    busy = [chance.random() < busy_share for _ in range(120)]
    return Measurement.model_construct(
        samples_s=[slowdown * (3 if each else 1) * chance.uniform(1, 1.1) for each in busy],
        reference_s=[None if crowded else (1.5 if each else 1) * chance.uniform(1, 1.05) for each in busy],
        samples_per_process=[30] * 4,
    )


@pytest.mark.parametrize(("slowdown", "expected"), [(1, "inconclusive"), (1.5, "slower"), (0.7, "faster")])
def test_a_busier_machine_is_not_blamed_on_the_build(slowdown, expected):
    ratio, interval = matched_ratio(run(1, 0.5), run(2, 1, slowdown))
    assert (ratio, verdict(interval)) == (pytest.approx(slowdown, rel=0.03), expected)


def test_runs_on_an_equally_busy_machine_can_be_the_same():
    assert verdict(matched_ratio(run(1, 1), run(2, 1))[1]) == "same"


def test_runs_with_no_moments_alike_are_not_matched():
    assert matched_ratio(run(1, 0), run(2, 1)) is None
    assert matched_ratio(run(1, 0.5), run(2, 0.5, crowded=True)) is None

"""Separate runs, mostly on a made-up machine whose neighbours slow a workload threefold and the reference by half."""

import json
import random
from pathlib import Path

import pytest

from torchkiln.results.compare import compare_results
from torchkiln.results.intervals import verdict
from torchkiln.results.matching import matched_ratio
from torchkiln.results.model import Measurement, Result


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


def test_cores_that_the_host_has_moved_apart_are_not_blamed_on_the_build():
    """These are two real runs of one workload in one image. Only in the first did the cores share a cache."""
    near, apart = map(Result.model_validate, json.loads(Path(__file__).with_name("cores_apart.json").read_text()))

    def judged(a, b):
        return compare_results(a, b, "A", "B").rows[0].verdict

    def changed(result, **fields):
        return result.model_copy(update={"measurements": (result.measurements[0].model_copy(update=fields),)})

    assert judged(near, apart) == judged(apart, near) == "inconclusive"
    assert judged(near, changed(apart, handover_s=())) == "slower"
    assert judged(near, changed(apart, samples_s=[1.5 * each for each in apart.measurements[0].samples_s])) == "slower"

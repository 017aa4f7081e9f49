"""The experiments of docs/internals/validation.md."""

import pytest

from bench.validation import bulk, impacts, plants
from bench.validation.results import Check


def assert_all_hold(results):
    checks = [result for result in results if isinstance(result, Check)]
    assert checks and not {check.name: check.worst() for check in checks if not check.holds}


@pytest.mark.parametrize("experiment", impacts.EXPERIMENTS)
def test_single_contacts(experiment):
    assert_all_hold(experiment())


@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["quick", "full"])
@pytest.mark.parametrize(
    "experiment",
    bulk.EXPERIMENTS
    + [pytest.param(x, marks=[pytest.mark.slow] * (x != plants.pour)) for x in plants.EXPERIMENTS],
)
def test_many_grains(experiment, quick):
    assert_all_hold(experiment(quick))

"""The SPH solver of the guide, run from the page's own code."""

import jax
import numpy as np
import pytest

import pallas_sim as ps
from tests.test_docs import ROOT, code_in, text_of

pytestmark = pytest.mark.slow

# Martin and Moyce (1952), a column of width a and height 2 a: t sqrt(2 g / a), and the front over a.
WIDTH = 0.05715
TIMES = np.array([0.832, 1.219, 1.997, 2.547, 3.345, 4.034, 5.091])
FRONTS = np.array([1.217, 1.474, 2.292, 2.995, 4.134, 4.944, 6.980])


@pytest.fixture(scope="module")
def guide():
    names = {"__name__": "__main__"}
    exec(code_in(text_of(ROOT / "docs/guide/solvers.md").partition("Now break the dam")[0]), names)
    return names


@pytest.fixture(scope="module")
def fronts(guide):
    """At the experiment's times."""
    water, tank = guide["dam"](across=40)
    unit = (WIDTH / (2 * 9.81)) ** 0.5
    final, frames = ps.rollout(guide["step"], water, tank, int(5.2 * unit / tank.dt), every=50)
    ps.check(final)
    times, places = frames.time / unit, (frames.r[..., 0].max(1) + tank.rad) / WIDTH
    found = np.interp(TIMES, times, places)
    print("fronts", found.round(2), "earlier by", (TIMES - np.interp(FRONTS, places, times)).round(2))
    return found


def test_the_front_runs_at_the_speed_of_martin_and_moyce(fronts):
    """The speed does not depend on the moment from which the experiment's time is counted."""
    ours, theirs = (np.polyfit(TIMES, places, 1)[0] for places in (fronts, FRONTS))
    print("speeds", ours, theirs)
    np.testing.assert_allclose(ours, theirs, rtol=0.15)


@pytest.mark.xfail(strict=True, reason="it leads by up to 21%; see docs/internals/validation.md")
def test_the_front_is_within_15_percent_of_martin_and_moyce(fronts):
    np.testing.assert_allclose(fronts, FRONTS, rtol=0.15)


def test_growing_the_list_changes_no_result(guide):
    water, tank = guide["dam"](across=8)
    tight = water.replace(near=ps.neighbors(water.r, water.near.cutoff, capacity=int(water.near.needed)))
    grown, roomy = (ps.rollout(guide["step"], start, tank, 600, every=600)[0] for start in (tight, water))
    assert grown.near.capacity > tight.near.capacity
    np.testing.assert_array_equal(grown.r, roomy.r)


def test_the_gradient_of_a_run_matches_differences(guide, x64):
    water, tank = guide["dam"](across=4)

    @jax.jit
    def spread(viscosity):
        final, _ = ps.rollout(guide["step"], water, tank.replace(viscosity=viscosity), 40, every=40)
        return final.v[:, 0].mean()

    slope = (spread(0.1 + 1e-6) - spread(0.1 - 1e-6)) / 2e-6
    assert slope
    np.testing.assert_allclose(jax.grad(spread)(0.1), slope, rtol=1e-4)

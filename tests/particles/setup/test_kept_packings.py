"""A random packing is kept on disk, under everything that decides it."""

import numpy as np
import pytest

from pallas_sim import particles
from pallas_sim.particles.setup import packings

RAD = np.full(20, 0.05)


def packed(floor=0.2, rad=RAD, seed=0):
    walls = [particles.Plane([0, floor], [0, 1])]
    return particles.random_packing([0, 0], [1, 1], rad, walls=walls, seed=seed)


@pytest.fixture
def solved(monkeypatch, tmp_path):
    """Counts the packings that are worked out, in a cache of their own. The grains stay as scattered."""
    calls = []
    monkeypatch.setenv("PALLAS_SIM_CACHE_DIR", str(tmp_path))

    def scattered(system, rad, rng):
        calls.append(rad)
        return rng.random((len(rad), 2))

    monkeypatch.setattr(packings, "_pushed_apart", scattered)
    return calls


def test_the_same_packing_is_read_back_and_may_be_edited(solved):
    first = packed()
    again = packed()
    np.testing.assert_array_equal(again, first)
    again += 1
    np.testing.assert_array_equal(packed(), first)
    assert len(solved) == 1


@pytest.mark.parametrize("change", [{"seed": 1}, {"rad": RAD * 1.01}, {"floor": 0.3}, {"floor": 0.2 + 1e-10}])
def test_any_other_packing_is_worked_out(solved, change):
    packed()
    packed(**change)
    assert len(solved) == 2

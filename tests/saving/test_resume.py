"""Real simulations through a file."""

import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from tests.saving.same import assert_same
from tests.saving.samples import STEPS, gas, robots, step_of


@pytest.mark.parametrize("make", [gas, robots])
def test_a_resumed_run_equals_the_whole_one_bit_for_bit(make, tmp_path):
    start, system = make()
    step = step_of(start)
    half = step(start, system, STEPS)
    ps.save(tmp_path / "half.npz", (half, system))
    assert_same(step(*ps.load(tmp_path / "half.npz"), STEPS), step(start, system, 2 * STEPS))


def test_a_file_from_one_back_end_goes_on_under_another(tmp_path):
    system = rigid.load("cartpole")
    state = rigid.make_state(system, 64, "hanging").replace(ctrl=np.ones((64, 1), np.float32))
    ps.save(tmp_path / "a.npz", (state := rigid.step(state, system, 10), system))
    with ps.backend("xla"):
        found = rigid.step(*ps.load(tmp_path / "a.npz"), 10)
    np.testing.assert_allclose(found.qvel, rigid.step(state, system, 10).qvel, rtol=1e-4)  # float32

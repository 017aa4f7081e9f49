"""The loop that a GPU takes, run on the CPU."""

from unittest import mock

import jax
import numpy as np

from pallas_sim import kernels, particles
from pallas_sim.particles import stepping
from tests.kernels.gpu import programs


def test_it_gives_the_same_bits_as_the_plain_loop_across_rebuilds():
    state, system = programs.chute()[1]
    with mock.patch.object(kernels, "has_warps", return_value=True) as asked:
        run = jax.jit(lambda *args: stepping._step.__wrapped__(*args)).lower(state, system, 0).compile()
    assert asked.called
    for n in (0, 1, 2, 600):
        expected = particles.step(state, system, n)
        jax.tree.map(np.testing.assert_array_equal, run(state, system, n), expected)
    assert np.abs(expected.r - state.r).max() > expected.neighbors.skin

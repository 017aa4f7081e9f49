"""The digits that float32 hides, where a program handles only the fields that it sees."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim import particles

RAD, MASS = 5e-4, 1.3e-6
FAR = np.array([-9.7331, -7.1234])
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def column(corner, spacing=2 * RAD - 1e-9):
    """Eight glass discs on a floor through `corner`."""
    law = particles.Hertz(young=7e10, poisson=0.25)
    floor = particles.Plane(corner, [0, 1])
    system = particles.make_system(2e-8, corner, [1, 1], law, False, [0, -9.81], [floor])
    r = corner + np.outer(np.arange(8) + 0.5, [0, spacing])
    return particles.make_state(system, r, RAD, MASS), system


def test_touching_grains_remade_from_rounded_positions_are_reported():
    state, system = column(FAR)
    with pytest.warns(UserWarning, match=r"given in float32.*particles.positions\(state\)"):
        particles.make_state(system, state.r, RAD, MASS)
    particles.make_state(system, particles.positions(state), RAD, MASS)


@pytest.mark.parametrize(("corner", "spacing"), [(FAR, 3 * RAD), (0 * FAR, 2 * RAD - 1e-9)])
def test_rounded_positions_pass_if_the_grains_are_apart_or_near_the_origin(corner, spacing):
    state, system = column(corner, spacing)
    particles.make_state(system, state.r, RAD, MASS)


def test_dataclasses_replace_leaves_no_digits_of_the_old_place():
    (far, far_system), (near, system) = column(FAR), column(0 * FAR)
    moved = dataclasses.replace(far, r=near.r)
    np.testing.assert_allclose(particles.positions(moved), near.r, rtol=3e-7)
    expected = particles.step(near, system, 50)
    for point in ([0.0, 0.0], jnp.zeros(2)):
        floor = dataclasses.replace(far_system.walls[0], point=point)
        after = particles.step(moved, system.replace(walls=[floor]), 50)
        # Rounding near the origin makes 1e-5 m/s, and the old low parts would make 1e-2.
        np.testing.assert_allclose(after.v, expected.v, atol=5e-4)


def test_a_profile_of_many_like_grains_keeps_its_digits():
    system = particles.make_system(1e-6, [0, 0], [0.45, 0.45], particles.Hooke(kn=1.0))
    r = particles.lattice([0, 0], [0.45, 0.45], 3 * RAD)
    state = particles.make_state(system, r, RAD, MASS, v=np.full(r.shape, 0.1))
    layers = particles.profile(state, system, bins=1)
    np.testing.assert_allclose(layers.packing_fraction, np.pi / 9, rtol=1e-5)
    np.testing.assert_allclose(layers.velocity, 0.1, rtol=1e-5)

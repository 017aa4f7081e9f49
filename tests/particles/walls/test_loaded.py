"""Walls that their loads move. In 2D, in float32 and SI units, far from the origin.

All stand in one scene, each with grains of its own, so that the tests share a compiled step.
"""

import jax
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles

X, Y = np.eye(2)
ORIGIN, RAD, MASS, KN, DT, G = np.array([30.0, -20.0]), 5e-3, 1e-3, 1e4, 1e-5, 9.81
FLOOR, LID, PISTON, SLED, FALLING = range(5)


def block(k, height=2 * RAD, **options):
    corner = ORIGIN + k * X + height * Y
    return particles.Box(corner, corner + 0.1, inside=False, **options)


def make(lid=0.01, force=2.0):
    walls = [
        particles.Plane(ORIGIN, Y),
        block(LID, mass=lid),
        block(PISTON, 3 * RAD, force=-force * Y),
        block(SLED, 0.5, mass=3 * MASS, free=[True, False]),
        block(FALLING, 9, mass=1.0, velocity=0.3 * X + Y, force=2 * X),
    ]
    law = particles.Hooke(KN, restitution=0.3)
    system = particles.make_system(DT, ORIGIN, [6, 10], law, False, -G * Y, walls)
    r = [[k + 0.05, RAD] for k in (LID, PISTON)] + [[SLED - 1.1 * RAD, 0.55]]
    return particles.make_state(system, ORIGIN + r, RAD, MASS, np.outer([0, 0, 0.5], X)), system


@pytest.fixture(scope="module")
def scene():
    state, system = make()
    final = particles.step(state, system, 40_000)
    ps.check(final)
    return state, system, final, particles.wall_loads(final, system)


def test_a_lid_rests_on_a_grain_with_its_weight(scene):
    *_, final, loads = scene
    np.testing.assert_allclose(loads.force[LID], 0.01 * G * Y, rtol=1e-4)
    np.testing.assert_allclose(final.clock.moved.shift[LID], -(0.02 + MASS) * G / KN * Y, rtol=1e-3)


def test_a_piston_closes_a_gap_and_holds_its_force(scene):
    *_, final, loads = scene
    np.testing.assert_allclose(loads.force[PISTON], 2 * Y, rtol=1e-4)
    np.testing.assert_allclose(final.clock.moved.shift[PISTON], -(RAD + (4 + MASS * G) / KN) * Y, rtol=1e-5)


def test_a_wall_that_is_struck_shares_the_momentum_with_the_right_restitution(scene):
    *_, final, loads = scene
    sled, grain = loads.velocity[SLED, 0], final.v[2, 0]
    np.testing.assert_allclose(3 * sled + grain, 0.5, rtol=1e-6)
    np.testing.assert_allclose(sled - grain, 0.3 * 0.5, rtol=0.03)  # of first order in the time step
    assert final.clock.moved.shift[SLED, 1] == 0


def test_a_free_wall_flies_in_a_parabola(scene):
    *_, final, loads = scene
    v, a = 0.3 * X + Y, 2 * X - G * Y
    np.testing.assert_allclose(final.clock.moved.shift[FALLING], v * 0.4 + a * 0.08, rtol=1e-6)
    np.testing.assert_allclose(loads.velocity[FALLING], v + a * 0.4, rtol=1e-6)


def test_a_wall_too_light_for_the_time_step_is_reported(scene):
    _, system, final, _ = scene
    walls = [wall.replace(mass=1e-7) if k == LID else wall for k, wall in enumerate(system.walls)]
    with pytest.raises(ps.SimulationError, match=r"walls\[1\] is too light"):
        ps.check(particles.step(final, system.replace(walls=walls), 2))


def test_a_saved_run_goes_on_bit_for_bit(scene, tmp_path):
    state, system, final, _ = scene
    ps.save(tmp_path / "run.npz", (particles.step(state, system, 3001), system))
    resumed = particles.step(*ps.load(tmp_path / "run.npz"), 36_999)
    jax.tree.map(np.testing.assert_array_equal, (resumed.r, resumed.clock), (final.r, final.clock))

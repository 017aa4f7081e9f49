"""Surfaces that slide, and walls that are switched. In float32 and SI units, far from the origin.

All stand in one scene, each with a grain of its own, so that the tests share a compiled step.
"""

import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles

X, Y, Z = np.eye(3)
ORIGIN, RAD, MASS, DT, G = np.array([20.0, -30.0, 10.0]), 5e-3, 1e-3, 2e-5, 9.81
LAW = particles.Hertz(young=1e7, poisson=0.3, restitution=0.3, friction=0.5)
SAG = (MASS * G / (4 / 3 * 1e7 / (2 * 0.91) * RAD**0.5)) ** (2 / 3)
FLOOR, BELT, TABLE, TRAP, GATE, SHAKER, SHEET = range(7)


def place(k):
    return ORIGIN + k * (Y + Z)


def square(center, **options):
    corners = center + 0.3 * np.array([-X - Y, X - Y, X + Y, Y - X])
    return particles.Mesh(corners, [[0, 1, 2], [0, 2, 3]], pivot=center, **options)


def block(top, **options):
    return particles.Box(top - 0.3, top + 0.3 * (X + Y), inside=False, **options)


@pytest.fixture(scope="module")
def scene():
    walls = [
        particles.Plane(place(FLOOR), Z, surface_velocity=0.2 * X),
        square(place(BELT), surface_velocity=0.2 * X),
        particles.Cylinder(place(TABLE) - 0.1 * Z, 0.3, length=0.2, inside=False, surface_omega=3.5 * Z),
        block(place(TRAP), active=True),
        square(place(GATE), off_at=0.1),
        block(place(SHAKER), motion=particles.Oscillation(5, 1e-3 * Z, phase=-np.pi / 2)),
        square(place(GATE) + 1e-5 * Z, active=False),  # which must not hide the gate
    ]
    system = particles.make_system(DT, ORIGIN - 1, [8] * 3, LAW, False, -G * Z, walls)
    r = np.array([place(k) + (RAD - SAG) * Z + 0.01 * X for k in range(SHEET)])
    v, omega = np.zeros((2, SHEET, 3))
    v[TABLE], omega[TABLE] = 0.01 * Y, 0.025 / RAD * X
    state = particles.make_state(system, r, RAD, MASS, v, omega)
    final = particles.step(state, system, 10_000)
    ps.check(final)
    return state, system, final


def test_a_ball_on_a_belt_ends_rolling_at_two_sevenths_of_its_speed(scene):
    final = scene[2]
    np.testing.assert_allclose(final.v[:2], [0.2 * 2 / 7 * X] * 2, atol=1e-5)
    np.testing.assert_allclose(final.omega[:2] * RAD, [-0.2 * 5 / 7 * Y] * 2, atol=1e-5)
    assert not final.clock.moved.shift[:3].any() and not final.clock.moved.turn[:3, 1:].any()


def test_a_ball_on_a_circling_surface_goes_round_at_two_sevenths_of_its_rate(scene):
    r = particles.positions(scene[2])[TABLE] - place(TABLE)
    np.testing.assert_allclose(r[:2], 0.01 * np.array([np.cos(0.2), np.sin(0.2)]), atol=2e-6)


def test_a_gate_opens_on_time(scene):
    np.testing.assert_allclose(scene[2].v[GATE], -G * 0.1 * Z, atol=1.5 * G * DT)


def test_a_wall_is_switched_off_between_steps(scene):
    _, system, final = scene
    assert abs(final.v[TRAP, 2]) < 1e-6
    walls = [wall.replace(active=False) if k == TRAP else wall for k, wall in enumerate(system.walls)]
    later = particles.step(final, system.replace(walls=walls), 1000)
    np.testing.assert_allclose(later.v[TRAP], -G * 1000 * DT * Z, atol=G * DT)


def test_a_grain_rides_on_a_shaker(scene):
    state, system, _ = scene
    later = particles.step(state, system, 2500)
    np.testing.assert_allclose(later.v[SHAKER], 1e-3 * 10 * np.pi * Z, atol=1e-4)
    np.testing.assert_allclose(
        particles.positions(later)[SHAKER, 2], place(SHAKER)[2] + RAD - SAG + 1e-3, atol=1e-7, rtol=0
    )


def test_a_wall_that_is_switched_on_inside_a_grain_is_reported(scene):
    _, system, final = scene

    def with_trap(active):
        return system.replace(
            walls=[x.replace(active=active) if k == TRAP else x for k, x in enumerate(system.walls)]
        )

    ps.check(particles.step(particles.step(final, with_trap(False), 10), with_trap(True), 10))
    with pytest.raises(ps.SimulationError, match=r"walls\[3\] was switched on in the midst of grains"):
        ps.check(particles.step(particles.step(final, with_trap(False), 1000), with_trap(True), 10))

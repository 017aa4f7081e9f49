"""Resistive ground that is fitted to a continuum. The fit to grains is in grains/test_validation.py."""

import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import coupling, mpm, particles
from tests.coupling.grains.scenes import FEET, GRAVITY, RAD, cube_of_grains, forces_on_foot, mass_of, medium

LOWER, UPPER, CELL = np.array([-0.08, -0.08, 0]), np.array([0.08, 0.08, 0.096]), 0.008


@pytest.fixture(scope="module")
def bed():
    sand, floor = mpm.Sand(young=3e5, poisson=0.3, friction_angle=25.0), mpm.Plane([0, 0, 0], [0, 0, 1])
    system = mpm.make_system(
        2e-4, LOWER, [0.16, 0.16, 0.32], CELL, sand, [0, 0, -GRAVITY], [floor], periodic=[True, True, False]
    )
    state = mpm.make_state(system, *mpm.fill(system, LOWER, UPPER), 1500.0)
    # Half a period of its ringing at half its weight leaves it at rest under all of it.
    state = mpm.step(state, system.replace(gravity=[0, 0, -GRAVITY / 2]), 58)
    ps.check(state)
    return state, system


@pytest.mark.slow
@pytest.mark.parametrize("foot", FEET)
def test_a_foot_meets_the_same_force_in_a_continuum_and_in_the_ground_fitted_to_it(bed, foot):
    (state, continuum), (probe, geom) = bed, FEET[foot]
    ground = coupling.fit_ground(continuum, state, probe, friction=0.5)
    assert ground.height == pytest.approx(UPPER[2], abs=1e-3)
    start = ground.height + 0.003
    in_ground, in_continuum = (
        forces_on_foot(geom, start, ground),
        forces_on_foot(geom, start, continuum, state),
    )
    print(ground, in_continuum, in_ground)
    np.testing.assert_allclose(in_ground, in_continuum, rtol=0.2)


@pytest.mark.parametrize(
    ("gravity", "arguments", "message"),
    [
        (0.0, {}, "must point down z"),
        (GRAVITY, {"probe": "cone"}, "'plate' for flat soles"),
        (GRAVITY, {"width": 0.04}, "would feel the walls"),
        (GRAVITY, {"depth": -1}, "depth"),
        (GRAVITY, {"friction": -1}, "friction"),
    ],
)
def test_a_bad_push_is_refused(gravity, arguments, message):
    system = medium(gravity=gravity)
    state = particles.make_state(system, cube_of_grains(), RAD, mass_of(RAD))
    with pytest.raises(ValueError, match=message):
        coupling.fit_ground(system, state, **{"probe": "plate"} | arguments)
    with pytest.raises(TypeError, match="and then its state"):
        coupling.fit_ground(state, system, "plate")

"""Mistakes in joining a robot and a continuum are named."""

import pytest

import pallas_sim as ps
from pallas_sim import coupling, mpm, rigid
from tests.coupling.continua.scenes import CELL, SAND, G, free, joined, model, run, slab

ABOVE = free(slab(0.3), [0, 0, 0.1])


def test_bad_input_is_refused_by_name():
    state, system = joined(model(ABOVE))
    ghost = rigid.load(model(free('<geom size="1" contype="0" conaffinity="0"/>', [0, 0, 0])))
    flat = mpm.make_system(5e-4, [0, 0], [1, 1], CELL, SAND)
    lone = mpm.make_state(system.medium, [[0, 0, 0.03]], 1e-6, 1500.0)
    for message, mistake in {
        "three dimensions": lambda: coupling.make_system(system.robot, flat),
        "no geom": lambda: coupling.make_system(ghost, system.medium),
        "substeps": lambda: coupling.make_system(system.robot, system.medium, substeps=0),
        "needs its state": lambda: coupling.make_state(system, state.robot),
        "made for 864 particles": lambda: coupling.step(state.replace(medium=lone), system),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


def test_a_buried_geom_and_a_bed_without_gravity_are_warned_of():
    with pytest.warns(UserWarning, match="256 particles are inside the robot's geoms"):
        joined(model(free(slab(0.3, size="0.041 0.041 0.021"), [0, 0, 0.03])))
    with pytest.warns(UserWarning, match="the medium has none"):
        joined(model(ABOVE), gravity=[0, 0, 0])


@pytest.mark.slow
def test_a_floor_that_covers_the_bed_or_will_not_hold_it_is_warned_of():
    def floor(height):
        return model(f'<geom type="plane" size="1 1 1" pos="0 0 {height}"/>' + ABOVE)

    with pytest.warns(UserWarning, match="beneath the rigid floor .geom 0"):
        joined(floor(0.06))
    with pytest.warns(UserWarning, match="will fall through"):
        joined(floor(0), walls=(), gravity=[0, 0, -G])


@pytest.mark.slow
def test_too_few_substeps_are_reported():
    state, system = joined(model(ABOVE))
    with pytest.raises(ps.SimulationError, match="substeps were longer"):
        run(state, coupling.make_system(system.robot, system.medium, substeps=3), 1)

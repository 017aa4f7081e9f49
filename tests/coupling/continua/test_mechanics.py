"""A body and a continuum obey mechanics together. Most scenes differ only in numbers, and share one step."""

import numpy as np
import pytest

from pallas_sim import mpm
from tests.coupling.continua.scenes import CELL, DT, G, free, joined, model, momenta, run, slab

slow = pytest.mark.slow
STIFF = mpm.Sand(young=3e5, poisson=0.3, friction_angle=35.0, cohesion=2e4)


def pressed(state, force):
    return state.replace(robot=state.robot.replace(xfrc_applied=np.array([[0.0] * 6, [*force, 0, 0, 0]])))


def assert_momenta_are_kept(robot, qvel, linear, angular):
    state, system = joined(robot, floor=-0.3, qvel=np.array(qvel, float))
    (before, _), (after, moved) = momenta(state, robot), momenta(run(state, system, 30), robot)
    for part, share in ((slice(3), linear), (slice(3, 6), angular)):
        size = np.linalg.norm(before[part])
        assert np.linalg.norm(moved[part]) > 0.4 * size
        print(f"momentum lost: {np.linalg.norm((after + moved - before)[part]) / size:.1e}")
        np.testing.assert_allclose((after + moved)[part], before[part], atol=share * size)


@pytest.mark.parametrize("mass", [0.3, 1e-3])
def test_without_gravity_body_and_sand_keep_their_momenta(mass):
    """The robot's own integrator keeps the angular momentum of a tumbling body only to first order."""
    robot = model(free(slab(mass), [0.03, 0.01, 0.08]), gravity=(0, 0, 0))
    assert_momenta_are_kept(robot, [0.1, 0, -1, 1, 2, 0], linear=1e-4, angular=2e-3)


def test_a_body_at_rest_loads_the_floor_by_its_weight():
    state, system = joined(model(free(slab(0.3), [0.004, 0, 0.072])))
    final = run(state, system, 400)
    on_floor = -mpm.wall_loads(final.medium, system.medium).force[0, 2]
    np.testing.assert_allclose(on_floor - G * state.medium.mass.sum(), 0.3 * G, rtol=0.01)
    np.testing.assert_allclose(final.load[1], [0, 0, 0.3 * G, 0, 0, 0], atol=0.003 * G)
    np.testing.assert_allclose(final.robot.qpos[2], 0.07, atol=CELL / 20)


def test_a_light_foot_under_a_heavy_load_comes_to_rest():
    """It weighs a gram, and the sand that it touches fifty."""
    state, system = joined(model(free(slab(1e-3), [0, 0, 0.0705])))
    final = run(pressed(state, [0, 0, -10]), system, 200)
    assert np.abs(final.robot.qvel).max() < 1e-3
    np.testing.assert_allclose(final.load[1, 2], 10 + 1e-3 * G, rtol=1e-3)
    np.testing.assert_allclose(final.robot.qpos[2], 0.07, atol=CELL / 20)


@pytest.mark.parametrize("pull", [0.2, 0.45])
def test_a_body_sticks_and_slides_as_coulomb_says(pull):
    state, system = joined(model(free(slab(0.3, friction=0.3), [-0.02, 0, 0.07])), STIFF)
    start = run(pressed(run(state, system, 150), [0.3 * G * pull, 0, 0]), system, 40)
    final = run(start, system, 50)
    gain = final.robot.qvel[0] - start.robot.qvel[0]
    np.testing.assert_allclose(gain, G * max(pull - 0.3, 0) * 50 * DT, atol=0.007)
    if pull < 0.3:
        assert abs(run(final, system, 250).robot.qpos[0] - final.robot.qpos[0]) < 2e-5


@pytest.mark.parametrize("speed", [1.0, 3.0])
def test_a_thin_plate_lets_nothing_through(speed):
    """It is a fortieth of a cell thick, and sweeps the sand up from below."""
    robot = model(free(slab(100, size="0.15 0.15 0.00025"), [0, 0, -0.01]), gravity=(0, 0, 0))
    state, system = joined(robot, floor=-0.3, qvel=np.array([0, 0, speed, 0, 0, 0]))
    final = run(state, system, round(0.1 / speed / DT))
    assert final.medium.r[:, 2].min() > final.robot.qpos[2] - speed * DT / 2 > 0.08


def test_default_precision_is_as_good_far_from_the_origin():
    def fall(origin):
        robot = model(free(slab(0.3), np.add(origin, [0.004, 0, 0.09])))
        state, system = joined(robot, origin=origin)
        final = run(state, system, 45)
        return mpm.positions(final.medium) - np.array([origin]), final.robot.qvel

    (near, velocity), (far, far_velocity) = fall([0, 0, 0]), fall([3000.0, -2000.0, 500.0])
    np.testing.assert_allclose(far, near, atol=1e-5)
    np.testing.assert_allclose(far_velocity, velocity, atol=2e-3)


@slow
def test_a_tumbling_chain_of_every_shape_keeps_the_momenta():
    links = """<geom size="0.015"/><geom type="ellipsoid" size="0.02 0.01 0.015" pos="0 0.03 0"/>
        <geom type="capsule" size="0.012 0.015" pos="0 -0.03 0.01"/>
        <body pos="0.03 0 0"><joint axis="0 1 0"/><geom type="cylinder" size=".012 .01" pos="0.01 -0.02 0"/>
        <geom type="mesh" mesh="wedge" pos="0 0.01 -0.01"/></body>"""
    wedge = '<asset><mesh name="wedge" vertex="0 0 0  0.03 0 0  0 0.03 0  0 0 0.02"/></asset>'
    robot = model(free(links, [0.01, 0.02, 0.085]), gravity=(0, 0, 0), extra=wedge)
    # Once it has joints, a robot's own integrator keeps neither exactly.
    assert_momenta_are_kept(robot, [0.1, 0, -1, 1, 0, 0, 2], linear=0.01, angular=0.01)


@slow
@pytest.mark.xfail(strict=True, reason="it floats 0.6 cells too high, and the bound is 0.5")
def test_a_raft_floats_as_deep_as_archimedes_says():
    state, system = joined(model(free(slab(0.108, "0.03 0.03 0.02"), [0, 0, 0.08])), mpm.Fluid(2e4, 2.0))
    final = run(state, system, 1500)
    draught = 0.108 / (1500 * 0.06**2)
    level = 0.06 + draught / 4
    np.testing.assert_allclose(level - (final.robot.qpos[2] - 0.02), draught, atol=CELL / 2)


@slow
def test_a_belt_drives_the_sand_and_a_periodic_bed_has_no_end():
    """The plate stands one period away from the particles."""
    plate = '<geom type="box" size="0.2 0.2 0.01" pos="0.8 0 -0.01" friction="0.3" surfacevel="0 1 0 0 0 0"/>'
    robot = model(plate + free('<geom size="0.01"/>', [0, 0, 5]))
    state, system = joined(robot, STIFF, walls=(), periodic=[True, False, False])
    np.testing.assert_allclose(run(state, system, 100).medium.v[:, 1].mean(), 0.3 * G * 100 * DT, rtol=0.03)


@slow
def test_a_thin_cup_that_is_shaken_keeps_all_its_sand():
    """It is a mocap body, with walls a fortieth of a cell thick, shaken at 5 g across and 2 g up."""
    walls = "".join(
        f'<geom type="box" pos="{x} {y} 0.3" size="{0.0605 - abs(x)} {0.0605 - abs(y)} 0.3"/>'
        for x, y in ((0.06025, 0), (-0.06025, 0), (0, 0.06025), (0, -0.06025))
    )
    bottom = '<geom type="box" pos="0 0 -0.00025" size="0.0605 0.0605 0.00025"/>'
    robot = model(f'<body mocap="true">{bottom}{walls}</body>' + free('<geom size="0.01"/>', [1, 0, 0]))
    state, system = joined(robot, walls=())
    for k in range(1, 401):
        place = G / 40**2 * np.array([4, 3, 2]) * (1 - np.cos(40 * k * DT))
        state = run(state.replace(robot=state.robot.replace(mocap_pos=place[None])), system, 1)
    inside = mpm.positions(state.medium) - place
    assert np.abs(inside[:, :2]).max() < 0.06 and inside[:, 2].min() > 0
    assert np.abs(state.medium.v).max() > 0.5

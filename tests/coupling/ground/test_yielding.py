"""The ground as a yield limit: closed-form depths, rest, and stability."""

import warnings

import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import coupling, rigid
from tests.coupling.ground.bodies import BOX, ENVS, SPHERE, places, pushed, run, scene, velocities

G, PLATE = 9.81, 0.8758 * 0.01  # the plate's force for each unit of stiffness and of depth
TOUCHING = np.array([[0, 0, z] for z in (0.01, 0.04, 0.08, 0.02, 0.02, 0)])
SOILS = np.geomspace(1e5, 3e6, ENVS)  # in which the plate of 1 kg sinks by 0.4 to 11 mm


def test_a_plate_that_is_loaded_slowly_rests_at_the_closed_form_depth():
    state, system = scene(TOUCHING, gravity=0, stiffness=SOILS, friction=0)
    for force in np.linspace(0, G, 300):
        state = run(pushed(state, (0, 0, -force)), system, 20)
    np.testing.assert_allclose(0.01 - places(state)[:, BOX, 2], G / (PLATE * SOILS), rtol=0.01)


def test_a_plate_that_is_released_sinks_twice_as_deep_and_stays():
    state, system = scene(TOUCHING, stiffness=SOILS, friction=0)
    sunk = run(state, system, 500)
    np.testing.assert_allclose(0.01 - places(sunk)[:, BOX, 2], 2 * G / (PLATE * SOILS), rtol=0.01)
    later = run(sunk, system, 5000)
    np.testing.assert_allclose(places(later)[:, [BOX, SPHERE]], places(sunk)[:, [BOX, SPHERE]], atol=1e-6)
    np.testing.assert_allclose(later.load[:, 1 + BOX], np.tile([0, 0, G, 0, 0, 0], (ENVS, 1)), atol=1e-3)


def test_a_plate_that_lifts_is_not_pushed_and_one_that_is_unloaded_does_not_rebound():
    state, system = scene(TOUCHING, stiffness=1e6)
    sunk = run(state, system, 500)
    floating = run(pushed(sunk, (0, 0, G)), system, 100)
    np.testing.assert_allclose(places(floating)[:, BOX], places(sunk)[:, BOX], atol=1e-6)
    lifted = run(pushed(sunk, (0, 0, G + 0.1)), system, 100)
    np.testing.assert_allclose(velocities(lifted)[:, BOX, 2], 0.1 * 0.2, rtol=0.01)  # as in free flight
    assert np.array_equal(lifted.robot.xfrc_applied[0, 1], np.float32([0, 0, G + 0.1, 0, 0, 0]))


def test_a_plate_holds_a_sideways_force_below_its_limit_and_slides_above_it():
    state, system = scene(TOUCHING, stiffness=1e6)
    forces = np.zeros((ENVS, 3))
    forces[:, 0] = np.repeat([0.1 * G, 2 * G], ENVS // 2)
    held = run(pushed(run(state, system, 500), forces), system, 250)
    moved = (places(run(held, system, 250)) - places(held))[:, BOX, 0]
    assert abs(moved[0]) < 1e-6 and moved[-1] > 0.1


def test_bodies_that_are_thrown_in_come_to_rest():
    state, system = scene(TOUCHING, qvel=(0.3, 0.1, -0.5, 1, 2, 3), stiffness=SOILS)
    speeds = np.abs(velocities(run(state, system, 2500)))
    assert speeds[..., :3].max() < 2e-4 and np.median(speeds.max(axis=-1)) < 1e-5


def test_no_soil_is_too_stiff_and_none_gives_energy():
    rng = np.random.default_rng(1)
    quat = rng.normal(size=(ENVS, 6, 4))
    qvel = rng.normal(size=(ENVS, 6, 6)) * np.repeat([1, 10], 3)[None, None]
    soil = {"stiffness": np.geomspace(1e3, 1e14, ENVS), "mass": 0.01, "gravity": 0}
    state, system = scene((0, 0, -0.2), quat / np.linalg.norm(quat, axis=-1, keepdims=True), qvel, **soil)
    inertia = np.asarray(system.robot.body_inertia)[:, 1:5]  # of the four whose axes are their bodies'

    def energy(state):
        speeds = velocities(state)[:, :4]
        return 0.01 * np.sum(speeds[..., :3] ** 2, axis=-1) + np.sum(inertia * speeds[..., 3:] ** 2, axis=-1)

    energies = [energy(state)] + [energy(state := run(state, system, 1)) for _ in range(100)]
    ps.check(state)
    # Euler's own step gives a tumbling body a little.
    assert (np.diff(energies, axis=0) < 2e-3 * energies[0][None]).all()
    assert np.median(energies[-1] / energies[0]) < 0.01


RIGS = """
<mujoco>
  <option timestep="0.002" integrator="{}"/>
  <default><geom type="box" size=".05 .05 .01" conaffinity="0" mass="1"/></default>
  <worldbody>
    <geom type="plane" size=".2 .2 .1" pos="0 0 -.03" contype="0" conaffinity="2"/>
    <body name="hand" mocap="true" pos="0 0 .01"/>
    <body pos="0 0 .3">
      <joint type="slide" axis="0 0 1"/><geom contype="0" mass="10"/>
      <body pos="0 0 -.29">
        <joint type="slide" axis="0 0 1" stiffness="1000" damping="{}"/><geom mass=".01"/>
      </body>
    </body>
    <body name="held" pos="0 0 .01"><freejoint/><geom/></body>
    <body pos="0 0 .01"><joint name="driven" type="slide" axis="0 0 1"/><geom/></body>
    <body pos="0 0 .01"><freejoint/><geom contype="2" mass="50"/></body>
    <body pos="0 0 .01">
      <freejoint/><geom pos=".2 0 0"/>
      <body pos="-.1 .17 0"><geom/></body><body pos="-.1 -.17 0"><geom/></body>
    </body>
  </worldbody>
  <equality><weld body1="hand" body2="held"/></equality>
  <actuator><velocity joint="driven" kv="{}"/></actuator>
</mujoco>"""


def test_rk4_warns_of_a_light_foot_unless_the_step_is_short():
    robot = rigid.load(mujoco.MjModel.from_xml_string(RIGS.format("RK4", 8, 500)))
    soil = coupling.RFT(stiffness=1e6, friction=0)
    with pytest.warns(UserWarning, match="a link of 0.01 kg can wander"):
        coupling.make_system(robot, soil)
    with warnings.catch_warnings(action="error"):
        coupling.make_system(robot.replace(opt=robot.opt.replace(timestep=2e-4)), soil)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:with RK4")
@pytest.mark.parametrize(
    "options", [("implicitfast", 100, 1e5), ("Euler", 100, 500), ("RK4", 8, 500)], ids=str
)
def test_light_feet_welds_servos_and_a_rigid_floor_share_the_load(options):
    robot = rigid.load(mujoco.MjModel.from_xml_string(RIGS.format(*options)))
    system = coupling.make_system(robot, coupling.RFT(stiffness=1e6, friction=0))
    state = coupling.make_state(system, rigid.make_state(robot)).replace(ctrl=np.array([-0.1]))
    for k in range(1, 501):
        hand = state.robot.replace(mocap_pos=np.array([[0, 0, 0.01 - 4e-5 * k]]))
        state = coupling.step(state.replace(robot=hand), system)
        if k == 100:
            assert float(state.load[5, 2]) == pytest.approx(
                1e6 * PLATE * -float(state.robot.qpos[9]), rel=0.02
            )
    ps.check(state)
    qpos, lift = np.asarray(state.robot.qpos), np.asarray(state.load[:, 2])
    assert lift[4] == pytest.approx(1e6 * PLATE * (0.01 - qpos[4]), rel=0.02) and qpos[4] < 0
    assert qpos[12] == pytest.approx(-0.02, abs=2e-3)  # on the floor
    assert lift[7:].sum() == pytest.approx(3 * G, rel=1e-3)
    assert 0.01 - qpos[19] == pytest.approx(2 * G / (1e6 * PLATE), rel=0.03)
    foot = -qpos[0] - qpos[1]
    if options[0] == "RK4":
        pytest.xfail("the foot of 10 g wanders by up to 9 mm, as make_system warns")
    assert 1 < foot / (10 * G / (1e6 * PLATE)) < 2.01
    for _ in range(500):
        state = coupling.step(state, system)
    assert -float(state.robot.qpos[:2].sum()) == pytest.approx(foot, abs=2e-5)

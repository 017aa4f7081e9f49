"""By default, example-robot-data's legged robots come to rest, and its arms hold and reach poses."""

import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from tests.rigid.loading.urdf.files import example_robots

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*urdf")]
LEGGED = """
a1 alexander_v1.lowerBodyOnly anymal-kinova anymal_b*/robots/anymal anymal_c*/urdf/anymal b1 b1-z1 bolt
centauro g1_29dof_rev_1_0 g1_29dof_with_hand_rev_1_0 go1 go2 human hyq_no_sensors icub icub_reduced laikago
quadruped romeo romeo_laas_small romeo_small simple_humanoid solo solo12 talos_full_v2 talos_full_v2_box
talos_reduced talos_reduced_box talos_reduced_corrected
"""
ARMS_AND_HANDS = """
TwoDofs alex_nub_hands alex_psyonic_hands alex_sake_hands allegro_left_hand allegro_right_hand baxter
double_pendulum double_pendulum_continuous double_pendulum_simple finger_edu kinova panda panda_collision
so100 so101 talos_left_arm ur10_joint_limited_robot ur10_robot ur3_gripper ur3_joint_limited_robot ur3_robot
ur5_gripper ur5_joint_limited_robot ur5_robot xarm7 z1
"""
ARMS_ON_VEHICLES = "borinot_flying_arm_2 hextilt_flying_arm_5 pr2 tiago tiago_dual tiago_no_hand tiago_pro"
OTHERS = "iris iris_simple quadrotor_base simple_humanoid_classical ur3"  # drones; no shapes; no links
SECOND = 500  # steps


def path_of(name):
    [path] = example_robots().rglob(f"{name}.urdf")
    return path


def test_no_robot_is_left_out():
    names = f"{LEGGED} {ARMS_AND_HANDS} {ARMS_ON_VEHICLES} {OTHERS}".split()
    assert set(map(path_of, names)) == set(example_robots().rglob("*.urdf"))


def positions(model, qpos):
    """Of the joints that have servos."""
    return np.asarray(qpos, np.float32)[model.jnt_qposadr[model.actuator_trnid[:, 0]]]


def run(state, system, seconds):
    """The last state, and the highest speed of any joint in the last half second."""
    state, fastest = rigid.step(state, system, int((seconds - 0.5) * SECOND)), 0
    for _ in range(10):
        state = rigid.step(state, system, 25)
        fastest = max(fastest, abs(state.qvel).max())
    ps.check(state)
    return state, fastest


@pytest.mark.parametrize("name", LEGGED.split())
def test_a_legged_robot_comes_to_rest_on_the_ground(name):
    """Some topple first, as their starting pose is not balanced."""
    model = rigid.read_urdf(
        path_of(name), floating=True, ground=True, actuators="position", visuals=False
    ).compile()
    system = rigid.load(model)
    settled, _ = run(rigid.make_state(system).replace(ctrl=positions(model, model.qpos0)), system, 8)
    later, fastest = run(settled, system, 4)
    assert np.linalg.norm(later.qpos[:3] - settled.qpos[:3]) < 0.002
    assert fastest < 0.05
    assert later.ncon > 0 and 0 < later.qpos[2] < 1.5


def posed(model, ctrl):
    data = mujoco.MjData(model)
    data.qpos[model.jnt_qposadr[model.actuator_trnid[:, 0]]] = ctrl
    for _ in range(3):  # one mimic may follow another
        mimic, leader = model.jnt_qposadr[model.eq_obj1id], model.jnt_qposadr[model.eq_obj2id]
        data.qpos[mimic] = model.qpos0[mimic] + model.eq_data[:, 1] * (data.qpos - model.qpos0)[leader]
    mujoco.mj_forward(model, data)
    return data


def is_bearable(model, ctrl):
    """For each servo, whether the file's effort limit carries the weight with a tenth to spare."""
    joints = model.actuator_trnid[:, 0]
    limits = np.where(model.jnt_actfrclimited[joints], model.jnt_actfrcrange[joints, 1], np.inf)
    return abs(posed(model, ctrl).qfrc_bias[model.jnt_dofadr[joints]]) < 0.9 * limits


def reachable_pose(model, start):
    """Moves each joint in turn by up to 0.8 rad, if nothing is then in the way and no more is too heavy."""
    rng, goal = np.random.default_rng(0), start
    low, high = np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, [[-9, 9]]).T
    for k in [*range(model.nu)] * 3:
        trial = goal.copy()
        trial[k] = rng.uniform(max(low[k], start[k] - 0.8), min(high[k], start[k] + 0.8))
        way = (posed(model, ctrl) for ctrl in np.linspace(trial, start, 5, endpoint=False))
        if (is_bearable(model, trial) >= is_bearable(model, goal)).all() and not any(x.ncon for x in way):
            goal = trial
    assert np.mean(goal != start) > 0.9
    return goal


@pytest.mark.parametrize("name", f"{ARMS_AND_HANDS} {ARMS_ON_VEHICLES}".split())
def test_an_arm_or_a_hand_holds_and_reaches_a_pose(name):
    """But for joints that their files make too weak, such as the shoulders of Baxter and the PR2."""
    model = rigid.read_urdf(path_of(name), floating=False, actuators="position", visuals=False).compile()
    system, start = rigid.load(model), positions(model, model.qpos0)
    is_strong = is_bearable(model, start)
    tolerance = np.where(
        model.jnt_type[model.actuator_trnid[:, 0]] == mujoco.mjtJoint.mjJNT_SLIDE, 0.005, 0.05
    )

    state, fastest = run(rigid.make_state(system).replace(ctrl=start), system, 4)
    is_held = abs(positions(model, state.qpos) - start) < tolerance
    assert is_held[is_strong].all()
    assert fastest < 0.05

    goal = reachable_pose(model, start)
    for ctrl in np.linspace(start, goal, 20, dtype=np.float32):
        state = rigid.step(state.replace(ctrl=ctrl), system, 25)
    state, fastest = run(state, system, 4)
    is_reached = abs(positions(model, state.qpos) - goal) < tolerance
    assert is_reached[is_strong].all()
    assert fastest < 0.05

"""Position servos are stable at the default time step, whatever the robot."""

import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from tests.rigid.loading.urdf.files import collision, compiled, inertial, joint, link, write
from tests.rigid.oracle import full_mass

pytestmark = pytest.mark.filterwarnings("error", "ignore:.*has no inertia about some axis")


def hinge(parent, child, xyz, axis, limits, more=""):
    lower, upper, effort = limits
    limit = f'<limit lower="{lower}" upper="{upper}" effort="{effort}"/>'
    return joint(parent, child, "revolute", f'<origin xyz="{xyz}"/><axis xyz="{axis}"/>{limit}{more}')


def dog(path):
    """Its strong motors drive very light legs."""
    foot = collision('<sphere radius="0.02"/>', '<origin xyz="0 0 -0.2"/>')
    parts = [link("trunk", inertial(10, (0.05, 0.15, 0.18)))]
    for k, (x, y) in enumerate([(0.3, 0.12), (0.3, -0.12), (-0.3, 0.12), (-0.3, -0.12)]):
        parts += [
            link(f"thigh{k}", inertial(0.3, (1e-3, 1e-3, 2e-4))),
            link(f"shin{k}", inertial(0.1, (3e-4, 3e-4, 1e-5)) + foot),
        ]
        parts.append(hinge("trunk", f"thigh{k}", f"{x} {y} 0", "0 1 0", (0.5, 2, 60)))
        parts.append(hinge(f"thigh{k}", f"shin{k}", "0 0 -0.2", "0 1 0", (-2.5, -1, 60)))
    return write(path, *parts)


def test_a_dog_stands_still(tmp_path):
    system = rigid.load(dog(tmp_path / "a.urdf"), floating=True, ground=True, actuators="position")
    state = rigid.make_state(system)
    settled = rigid.step(state.replace(ctrl=state.qpos[7:]), system, 2000)
    later = rigid.step(settled, system, 2000)
    ps.check(later)
    np.testing.assert_allclose(later.qpos, settled.qpos, atol=1e-3)
    assert abs(later.qvel).max() < 1e-3
    assert later.qpos[2] == pytest.approx(0.4 * np.cos(0.5) + 0.02, abs=0.005)


def gripper(path):
    """Four light links on a heavy palm, of which three mimic the first."""
    parts = [link("palm", inertial(15))]
    for name, parent, sign in [("a", "palm", 1), ("b", "a", -1), ("c", "palm", -1), ("d", "c", 1)]:
        mimic = "" if name == "a" else '<mimic joint="to_a"/>'
        parts.append(link(name, inertial(0.04, (2e-5, 2e-5, 2e-5))))
        parts.append(hinge(parent, name, "0 0.035 0.04", f"{sign} 0 0", (0, 0.8, 50), mimic))
    return write(path, *parts)


def test_a_gripper_comes_to_rest_and_its_mimics_bear_a_load(tmp_path):
    system = rigid.load(gripper(tmp_path / "a.urdf"), actuators="position")
    state = rigid.make_state(system)
    state = rigid.step(state.replace(ctrl=state.ctrl + 0.4), system, 500)
    np.testing.assert_allclose(state.qpos, 0.4, atol=1e-3)
    assert abs(state.qvel).max() < 1e-3
    state = rigid.step(state.replace(qfrc_applied=state.qfrc_applied.at[3].set(-10)), system, 500)
    np.testing.assert_allclose(state.qpos, 0.4 - 10 / system.actuator_gainprm[0, 0], atol=2e-3)


def random_robot(path, rng):
    """From 2 cm to 1 m, with links down to a ten-thousandth of the base's mass, and any effort."""

    def spread(low, high):
        return 10 ** rng.uniform(low, high)

    size = spread(-1.7, 0)
    mass = size * spread(-1, 2.5)
    base = collision(f'<box size="{size} {size} {0.3 * size}"/>')
    parts = [link("l0", inertial(mass, [0.1 * mass * size**2] * 3) + base)]
    for k in range(1, rng.integers(2, 10)):
        own = mass * spread(-4, 0)
        moment = own * size**2 * spread(-3, -0.5)
        ball = collision(f'<sphere radius="{0.2 * size}"/>')
        parts.append(link(f"l{k}", inertial(own, (moment, moment, moment * spread(-2, 0))) + ball))

        weight = 9.81 * mass * size
        damping, friction = (
            weight * spread(-3, 0) * rng.integers(2),
            weight * spread(-3, -1) * rng.integers(2),
        )
        more = f'<dynamics damping="{damping}" friction="{friction}"/>'
        if k > 1 and rng.random() < 0.25:
            more += f'<mimic joint="to_l{rng.integers(1, k)}" multiplier="{rng.choice([-1, 0.5, 1])}"/>'
        xyz, axis = (" ".join(map(str, scale * rng.normal(size=3))) for scale in (0.6 * size, 1))
        effort = weight * spread(1.5, 3) * rng.integers(2)
        parts.append(hinge(f"l{rng.integers(k)}", f"l{k}", xyz, axis, (-1.5, 1.5, effort), more))
    return write(path, *parts)


@pytest.mark.parametrize("seed", range(30))
def test_a_random_robot_reaches_a_pose_and_rests(tmp_path, seed):
    rng, floats = np.random.default_rng(seed), seed % 3 > 0
    options = {"floating": floats, "ground": floats, "self_collision": False}
    model = compiled(random_robot(tmp_path / "a.urdf", rng), actuators="position", **options)
    data = mujoco.MjData(model)
    data.ctrl = rng.uniform(-0.5, 0.5, model.nu)
    mujoco.mj_step(model, data, 4000)
    np.testing.assert_allclose(data.actuator_length, data.ctrl, atol=0.05)
    assert abs(data.actuator_velocity).max() < 0.01


@pytest.mark.parametrize("kp", [None, 1, 1e6])
@pytest.mark.parametrize("timestep", [0.0005, 0.002, 0.01])
def test_no_mode_is_too_fast_for_the_time_step_in_any_pose(tmp_path, timestep, kp):
    path, rng = dog(tmp_path / "a.urdf"), np.random.default_rng(0)
    option = f'<mujoco><option timestep="{timestep}"/></mujoco>'
    path.write_text(path.read_text().replace("</robot>", f"{option}</robot>"))
    data = mujoco.MjData(model := compiled(path, floating=True, actuators="position", kp=kp))
    _, stiffness, damping = -model.actuator_biasprm[:, :3].T
    for _ in range(10):
        data.qpos[7:] = rng.uniform(-3, 3, model.nu)
        mujoco.mj_forward(model, data)
        mobility = np.linalg.inv(full_mass(model, data))[6:, 6:]
        assert timestep * np.linalg.eigvals(mobility @ np.diag(damping)).real.max() <= 1
        assert timestep**2 * np.linalg.eigvals(mobility @ np.diag(stiffness)).real.max() <= 1 / 4


def test_only_servos_have_rotors(tmp_path):
    model = compiled(gripper(tmp_path / "a.urdf"), actuators="motor")
    assert not model.dof_armature.any() and not model.actuator_armature.any()


def test_a_lift_holds_its_load_unless_the_file_makes_it_too_weak(tmp_path):
    def lift(effort):
        slide = f'<axis xyz="0 0 1"/><limit lower="-1" upper="1" effort="{effort}"/>'
        parts = link("base"), link("load", inertial(50)), joint("base", "load", "prismatic", slide)
        return compiled(write(tmp_path / "a.urdf", *parts), actuators="position")

    data = mujoco.MjData(model := lift(1000))
    mujoco.mj_step(model, data, 500)
    assert data.qpos[0] == pytest.approx(-0.002)
    with pytest.warns(UserWarning, match=r"'to_load' cannot hold its starting position.* 490, .* allows 400"):
        lift(400)

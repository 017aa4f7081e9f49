"""Links, joints and options, against closed forms and MuJoCo's own URDF loader."""

import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from pallas_sim.rigid.model.tables import geoms_of
from tests.rigid.loading.urdf.files import ARM, compiled, inertial, joint, link, pendulum, write
from tests.rigid.oracle import full_mass

pytestmark = pytest.mark.filterwarnings("error")


def posed(model, qpos=None):
    data = mujoco.MjData(model)
    data.qpos = model.qpos0 if qpos is None else qpos
    mujoco.mj_forward(model, data)
    return data


def test_the_arm_has_the_mass_matrix_and_poses_of_its_drawing():
    model, elbow = compiled(ARM), 1.1
    data = posed(model, [0.7, elbow, 0, 0])
    fore, reach = 0.009 + 0.15**2 + 0.04 * 0.3**2 + 2e-6, 0.4 * (0.15 + 0.04 * 0.3) * np.cos(elbow)
    upper = 0.03 + 2 * 0.2**2 + 1.04 * 0.4**2  # the inertial's own x is along the joint
    expected = [[upper + fore + 2 * reach, fore + reach], [fore + reach, fore]]
    np.testing.assert_allclose(full_mass(model, data)[:2, :2], expected, rtol=1e-12)
    out, up = 0.4 * np.cos(0.7) + 0.3 * np.cos(1.8), 0.3 + 0.4 * np.sin(0.7) + 0.3 * np.sin(1.8)
    np.testing.assert_allclose(data.body("hand").xpos, [out * np.cos(0.5), out * np.sin(0.5), up])


def test_joints_are_as_mujocos_own_loader_reads_them():
    ours, theirs = compiled(ARM), mujoco.MjModel.from_xml_path(str(ARM))
    for name in ("jnt_type", "jnt_axis", "jnt_range", "jnt_actfrcrange", "dof_damping", "dof_frictionloss"):
        np.testing.assert_allclose(getattr(ours, name), getattr(theirs, name), err_msg=name)


def test_the_arm_starts_within_its_limits_and_keeps_its_names():
    system = rigid.load(ARM)
    np.testing.assert_allclose(system.qpos0, [0, 0.5, 0, -0.01])
    assert system.names("joint") == ("shoulder", "elbow", "left", "right")
    assert system.names("body")[1:5] == ("base", "upper", "fore", "hand")
    assert (system.nu, system.opt.integrator) == (0, "implicitfast")


def test_a_floating_arm_stands_on_the_ground_and_follows_its_servos():
    system = rigid.load(ARM, floating=True, ground=True, actuators="position")
    assert system.names("actuator") == ("shoulder", "elbow", "left")
    np.testing.assert_allclose(system.qpos0[2], 0.051, atol=1e-6)
    state = rigid.make_state(system)
    for fraction in np.linspace(0, 1, 60):  # upright, so that it does not topple
        state = rigid.step(
            state.replace(ctrl=np.float32([1.3, 0.6, 0.03]) * min(1, 12 * fraction)), system, 25
        )
    ps.check(state)
    np.testing.assert_allclose(state.qpos[7:], [1.3, 0.6, 0.03, -0.07], atol=0.01)
    np.testing.assert_allclose(state.qpos[10], -2 * state.qpos[9] - 0.01, atol=1e-4)
    assert 0.04 < state.qpos[2] < 0.2


def test_gains_and_motors():
    servos, motors = compiled(ARM, actuators="position", kp=123), compiled(ARM, actuators="motor")
    np.testing.assert_allclose(servos.actuator_gainprm[:, 0], 123)
    np.testing.assert_allclose(servos.actuator_ctrlrange[1:], [[0.5, 2.5], [0, 0.04]])
    np.testing.assert_allclose(motors.actuator_ctrlrange[:, 1], [40, 20, 30])
    assert not motors.actuator_biasprm.any() and not servos.actuator_ctrllimited[0]


@pytest.mark.parametrize(
    ("root", "kind", "sizes"),
    [("world", "fixed", (1, 7, 1)), ("odom", "floating", (7, 7, 1)), ("world", "planar", (4, 7, 4))],
)
def test_the_base_is_as_the_file_has_it_unless_asked(tmp_path, root, kind, sizes):
    mount = joint(root, "base", kind, '<origin xyz="0 0 2"/><axis xyz="0 0 1"/>')
    path = write(tmp_path / "a.urdf", link(root, ""), mount, link("base"), joint("base", "bob"), link("bob"))
    models = [compiled(path, floating=floating) for floating in (None, True, False)]
    assert tuple(model.nv for model in models) == sizes
    assert all(posed(model).body("base").xpos[2] == 2 for model in models)


def pairs_of(system):
    bodies = np.array(system.names("body"))[system.topology.geom_bodyid[geoms_of(system.topology.all_pairs)]]
    return {"".join(sorted(pair)) for pair in bodies}


def test_neighbors_and_links_that_start_overlapping_never_collide(tmp_path):
    def ball(name, x):
        shape = f'<origin xyz="{x} 0 0"/><geometry><sphere radius="0.1"/></geometry>'
        return link(name, f"{inertial()}<collision>{shape}</collision>")

    chain = [joint(*pair) for pair in ("ab", "bx", "xc", "cd")]
    path = write(
        tmp_path / "a.urdf", ball("a", 0), ball("b", 1), link("x"), ball("c", 2), ball("d", 0.1), *chain
    )
    assert pairs_of(rigid.load(path)) == {"ac", "bd"}
    assert pairs_of(rigid.load(path, self_collision=False, ground=True)) == {"bworld", "cworld", "dworld"}


def test_more_can_be_added_before_loading():
    spec = rigid.read_urdf(ARM, ground=True)
    box = spec.worldbody.add_body(name="box", pos=[1, 0, 0.1])
    box.add_freejoint()
    box.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.05] * 3)
    system = rigid.load(spec)
    assert system.nv == 10 and system.body_mass[system.index("body", "box")] == pytest.approx(1.0)


@pytest.mark.parametrize(
    ("mass", "moments", "complaint"),
    [
        (1, (0.001, 0.001, 0.01), "impossible inertia"),
        (1, (-0.001, 0.01, 0.01), "impossible inertia"),
        (1, (0, 0, 0), "no inertia about some axis"),
        (0, (0, 0, 0), "has no mass"),
        (-2, (0.01, 0.01, 0.01), "mass"),
    ],
)
def test_what_cannot_exist_is_repaired_by_name(tmp_path, mass, moments, complaint):
    with pytest.warns(UserWarning, match="link 'bob' ") as caught:
        bob = compiled(pendulum(tmp_path / "a.urdf", inertial(mass, moments))).body("bob")
    assert complaint in str(caught[0].message)
    least, middle, most = np.sort(bob.inertia)
    assert bob.mass[0] > 0 and least > 0 and least + middle >= most


def test_a_repair_keeps_the_inertia_of_links_that_are_fixed_together(tmp_path):
    parts = link("bob", inertial(1, (1, 1, 1))), link("lid", inertial(1, (0.01, 0.01, 0.1)))
    hinge, mount = joint("base", "bob"), joint("bob", "lid", "fixed", f'<origin rpy="0 {np.pi / 2} 0"/>')
    path = write(tmp_path / "a.urdf", link("base"), hinge, mount, *parts)
    with pytest.warns(UserWarning, match="link 'lid'"):
        model = compiled(path)
    np.testing.assert_allclose(full_mass(model, posed(model)), [[1.1]], rtol=1e-12)


def test_a_massless_link_between_two_joints_needs_no_repair(tmp_path):
    turns = joint("base", "cross"), joint("cross", "bob", inside='<axis xyz="0 1 0"/>')
    model = compiled(write(tmp_path / "a.urdf", link("base"), link("cross", ""), link("bob"), *turns))
    np.testing.assert_allclose(full_mass(model, posed(model)), 0.01 * np.eye(2), atol=1e-11)


def test_a_floating_base_with_no_mass_is_given_some(tmp_path):
    shape = '<collision><geometry><box size="0.2 0.2 0.1"/></geometry></collision>'
    path = write(tmp_path / "a.urdf", link("base", shape), joint("base", "bob"), link("bob"))
    with pytest.warns(UserWarning, match="link 'base' moves but has no mass"):
        model = compiled(path, floating=True)
    assert model.body("base").mass == pytest.approx(4)
    assert np.linalg.eigvalsh(full_mass(model, posed(model)))[0] > 1e-3


def test_a_mimic_follows_although_its_range_has_the_wrong_sign(tmp_path):
    limit = '<limit lower="0" upper="0.8" effort="100"/>'
    joints = [
        joint("base", "a", "revolute", limit),
        joint("a", "b", "revolute", f'{limit}<mimic joint="to_a" multiplier="-1"/>'),
        joint("b", "c", "revolute", f'{limit}<mimic joint="to_b" multiplier="-1"/>'),
    ]
    path = write(tmp_path / "a.urdf", *map(link, ["base", *"abc"]), *joints)
    with pytest.warns(UserWarning, match="joint 'to_b' is left unlimited"):
        model = compiled(path, actuators="position")
    data = mujoco.MjData(model)
    data.ctrl = 0.6
    mujoco.mj_step(model, data, 500)
    np.testing.assert_allclose(data.qpos, [0.6, -0.6, 0.6], atol=1e-3)
    assert model.jnt_limited.tolist() == [True, False, True]


def test_a_mujoco_element_sets_options(tmp_path):
    extension = (
        '<mujoco><option timestep="0.005" integrator="RK4"><flag gravity="disable"/></option></mujoco>'
    )
    system = rigid.load(write(tmp_path / "a.xml", extension, link("base"), joint("base", "bob"), link("bob")))
    assert system.opt.timestep == pytest.approx(0.005) and system.opt.integrator == "rk4"
    assert not system.topology.enabled("gravity")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"actuators": True}, 'choose "position"'),
        ({"kp": 10}, 'also pass actuators="position"'),
        ({"actuators": "position", "kp": -1}, "positive"),
        ({"floating": "yes"}, "True or False"),
        ({"max_hull_vertices": 3}, "at least 4"),
        ({"packages": "no/such/folder"}, "not a folder"),
        ({"kp": True, "actuators": "position"}, "positive"),
        ({"ground": np.array([True, False])}, "True or False"),
        ({"ground": None}, "True or False"),
        ({"max_hull_vertices": 2**32 + 8}, "whole number"),
        ({"packages": False}, "give a folder"),
        ({"packages": {"arm": 3}}, "give a folder"),
        ({"decompose": "upper"}, "list of links"),
        ({"decompose": ["uper"]}, "'uper', but the links are base, upper"),
        ({"gltf_up": "Y_UP"}, 'choose "y"'),
        ({"floor": True}, "floor"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        rigid.load(ARM, **options)


def test_other_models_take_no_options():
    with pytest.raises(TypeError, match=r"no URDF.*ground"):
        rigid.load("cartpole", ground=True)

"""The versions of URDF, and the dialects of PyBullet and Drake. What is not used must be named."""

import mujoco
import numpy as np
import pytest

from tests.rigid.loading.urdf.files import collision, compiled, inertial, joint, link, pendulum, write
from tests.rigid.oracle import full_mass

pytestmark = pytest.mark.filterwarnings("error")
BALL = '<sphere radius="0.1"/>'


def jointed(path, kind="continuous", inside="", *more, version=None):
    return write(path, link("base"), link("bob"), joint("base", "bob", kind, inside), *more, version=version)


def forward(model):
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return data


@pytest.mark.parametrize("version", ["1.1", "1.2"])
def test_a_quaternion_turns_joints_inertias_and_shapes(tmp_path, version):
    origin = '<origin quat_xyzw="2 0 0 2"/>'  # a quarter turn about x
    body = inertial(1, (2, 3, 4)).replace("<mass", f"{origin}<mass") + collision(BALL, origin)
    hinge = joint("base", "bob", inside=f'{origin}<axis xyz="0 1 0"/>')
    model = compiled(write(tmp_path / "a.urdf", link("base"), link("bob", body), hinge, version=version))
    np.testing.assert_allclose([model.body("bob").quat, model.geom_quat[0]], [[0.5**0.5] * 2 + [0, 0]] * 2)
    np.testing.assert_allclose(full_mass(model, forward(model)), [[4]])


def test_version_one_has_no_quaternions(tmp_path):
    with pytest.warns(UserWarning, match=r'quat_xyzw \(line 4\) is ignored.*version="1.1"'):
        model = compiled(jointed(tmp_path / "a.urdf", inside='<origin quat_xyzw="1 0 0 1"/>'))
    np.testing.assert_array_equal(model.body("bob").quat, [1, 0, 0, 0])


@pytest.mark.parametrize(
    ("version", "inside", "message"),
    [
        ("1.1", '<origin rpy="0 0 0" quat_xyzw="0 0 0 1"/>', "both rpy and quat_xyzw"),
        ("1.1", '<origin quat_xyzw="0 0 0 0"/>', "cannot be zero"),
        ("1.1", '<origin quat_xyzw="0 0 1"/>', "4 numbers"),
        ("1.0", '<origin rpy="0 0 0 1"/>', "3 numbers"),
        ("1.3", "", "only versions 1.0 to 1.2"),
        ("2.0", "", "only versions 1.0 to 1.2"),
    ],
)
def test_what_urdfdom_refuses_for_good_reason_is_refused(tmp_path, version, inside, message):
    with pytest.raises(ValueError, match=message):
        compiled(jointed(tmp_path / "a.urdf", inside=inside, version=version))


def test_a_missing_bound_is_zero_until_version_one_point_two(tmp_path):
    limit = '<limit upper="2"/>'
    assert compiled(jointed(tmp_path / "a.urdf", "revolute", limit)).jnt_range.tolist() == [[0, 2]]
    with pytest.warns(UserWarning, match="no lower limit"):
        model = compiled(jointed(tmp_path / "a.urdf", "revolute", limit, version="1.2"))
    assert model.jnt_range[0, 0] < -1e9


@pytest.mark.parametrize(
    ("kind", "damping", "expected"),
    [
        ("planar", "2", [2] * 3),
        ("planar", "1 2 3", [1, 2, 3]),
        ("spherical", "2", [2] * 3),
        ("ball", "2", [2] * 3),
        ("universal", "2", [2] * 2),
        ("floating", "2", [2] * 6),
    ],
)
@pytest.mark.parametrize("tag", ["joint", "drake:joint"])
def test_joints_of_several_axes_have_their_damping_and_friction(tmp_path, tag, kind, damping, expected):
    path = jointed(tmp_path / "a.urdf", kind, f'<dynamics damping="{damping}" friction="0.5"/>')
    path.write_text(path.read_text().replace("joint", tag))
    model = compiled(path)
    assert model.dof_damping.tolist() == expected and (model.dof_frictionloss == 0.5).all()


def transmission(actuator, joints=("to_bob",)):
    driven = "".join(f'<joint name="{name}"/>' for name in joints)
    return f'<transmission name="t"><type>Simple</type>{driven}<actuator>{actuator}</actuator></transmission>'


ROTOR = '<drake:gear_ratio value="100"/><drake:rotor_inertia value="1e-4"/>'


@pytest.mark.parametrize("actuators", [None, "motor", "position"])
def test_a_rotor_adds_its_inertia_times_the_square_of_its_gear(tmp_path, actuators):
    model = compiled(jointed(tmp_path / "a.urdf", "continuous", "", transmission(ROTOR)), actuators=actuators)
    np.testing.assert_allclose(full_mass(model, forward(model)), [[1.01]])


def test_the_world_need_not_be_declared(tmp_path):
    model = compiled(write(tmp_path / "a.urdf", link("bob"), joint("world", "bob")))
    assert (model.nbody, model.nv) == (2, 1)


def test_a_plane_faces_along_its_normal_and_cannot_move(tmp_path):
    wall = collision('<plane normal="0 -2 0"/>', '<origin xyz="0 1 0"/>')
    model = compiled(write(tmp_path / "a.urdf", link("wall", wall)))
    np.testing.assert_allclose(forward(model).geom_xmat[0, 2::3], [0, -1, 0], atol=1e-12)
    with pytest.raises(ValueError, match="link 'bob' moves, so it cannot have a <plane>"):
        compiled(pendulum(tmp_path / "a.urdf", inertial() + wall))


def test_drakes_shapes(tmp_path):
    shapes = collision('<drake:capsule radius="1" length="4"/>') + collision(
        '<drake:ellipsoid a="1" b="2" c="3"/>'
    )
    model = compiled(pendulum(tmp_path / "a.urdf", inertial() + shapes))
    assert model.geom_type.tolist() == [mujoco.mjtGeom.mjGEOM_CAPSULE, mujoco.mjtGeom.mjGEOM_ELLIPSOID]
    assert model.geom_size.tolist() == [[1, 2, 0], [1, 2, 3]]


DRAKES_FRICTION = '<drake:proximity_properties><drake:mu_dynamic value="{}"/></drake:proximity_properties>'
BRICK = '<box size="0.2 0.2 0.02"/>'


@pytest.mark.parametrize("mu", [0, 0.2])
@pytest.mark.parametrize(
    "shape",
    [
        collision(BRICK) + '<contact><lateral_friction value="{}"/></contact>',
        collision(BRICK, '<contact_coefficients mu="{}"/>'),
        collision(BRICK, DRAKES_FRICTION),
    ],
)
def test_a_brick_slows_down_by_its_own_friction(tmp_path, shape, mu):
    path = write(tmp_path / "a.urdf", link("brick", inertial() + shape.format(mu)))
    data = mujoco.MjData(model := compiled(path, floating=True, ground=True))
    data.qvel[0] = 2
    mujoco.mj_step(model, data, 250)
    assert data.qvel[0] == pytest.approx(2 - mu * 9.81 * 0.5, abs=0.03)


def test_drakes_filter_groups_exclude_pairs(tmp_path):
    balls = [link(x, inertial() + collision(BALL, f'<origin xyz="{k} 0 0"/>')) for k, x in enumerate("abc")]
    group = """<drake:collision_filter_group name="pair"><drake:member link="a"/><drake:member link="c"/>
    <drake:ignored_collision_filter_group name="pair"/></drake:collision_filter_group>"""
    model = compiled(
        write(tmp_path / "a.urdf", link("base"), *balls, *(joint("base", x) for x in "abc"), group)
    )
    assert model.exclude_signature.tolist() == [(model.body("a").id << 16) + model.body("c").id]


def test_a_macro_in_a_visual_and_a_closing_nul_do_no_harm(tmp_path):
    path = pendulum(
        tmp_path / "a.urdf", f"{inertial()}<visual><geometry>{BALL}</geometry><xacro:blue/></visual>"
    )
    path.write_text(path.read_text() + "\n\0")
    assert compiled(path).ngeom == 1


@pytest.mark.parametrize(
    ("inside", "field", "expected"),
    [
        ('<limit lower="-1.57." upper="1"/>', "jnt_range", [-1.57, 1]),
        ('<origin xyz="1 2 0 0"/><limit upper="1"/>', "body_pos", [1, 2, 0]),
        ('<origin xyz="$(optenv IMU_XYZ 1 2 3)"/><limit upper="1"/>', "body_pos", [1, 2, 3]),
    ],
)
def test_a_slip_with_one_meaning_is_mended_aloud(tmp_path, inside, field, expected):
    with pytest.warns(UserWarning, match="on line 4 is read as"):
        assert (
            getattr(compiled(jointed(tmp_path / "a.urdf", "revolute", inside)), field)[-1].tolist()
            == expected
        )


NAMED = {
    "no lower or upper": {"kind": "revolute", "in_joint": '<limit effort="1" velocity="1"/>'},
    "prismatic but has no": {"kind": "prismatic"},
    "spherical, so its <limit>": {"kind": "spherical", "in_joint": '<limit lower="-1" upper="1"/>'},
    r"<spring> in <joint> \(line 4\)": {"in_joint": '<spring k="3"/>'},
    "dampening of <dynamics>": {"in_joint": '<dynamics dampening="3"/>'},
    "jerk of <limit>": {"in_joint": '<limit jerk="3"/>'},
    "a further <origin> in <joint>": {"in_joint": '<origin xyz="0 0 1"/><origin rpy="0 0 1"/>'},
    "<colision> in <link>": {"in_link": "<colision/>"},
    "<restitution> in <contact>": {"in_link": '<contact><restitution value="1"/></contact>'},
    "a further <box> in <geometry>": {"in_link": collision(BALL + BRICK)},
    "decompose=True": {"in_link": collision(BALL).replace("<collision", '<collision concave="yes"')},
    "<motorInertia> in <actuator>": {"in_robot": transmission("<motorInertia>1</motorInertia>")},
    "rotor_inertia on line 5 is not used": {"in_robot": transmission(ROTOR, ["to_bob", "other"])},
    "<drake:linear_bushing_rpy> in <robot>": {"in_robot": "<drake:linear_bushing_rpy/>"},
    "<mu1> in <gazebo>": {"in_robot": '<gazebo reference="bob"><mu1>0</mu1><material/></gazebo>'},
    "settotalmass of <compiler>": {"in_robot": '<mujoco><compiler settotalmass="3"/></mujoco>'},
}


def robot(path, kind="continuous", in_joint="", in_link="", in_robot=""):
    return write(
        path, link("base"), link("bob", inertial() + in_link), joint("base", "bob", kind, in_joint), in_robot
    )


@pytest.mark.parametrize("message", NAMED)
def test_what_could_change_the_motion_but_is_not_used_is_named(tmp_path, message):
    with pytest.warns(UserWarning, match=message) as caught:
        compiled(robot(tmp_path / "a.urdf", **NAMED[message]))
    assert len(caught) == 1


def test_a_joint_that_gets_no_actuator_is_named(tmp_path):
    with pytest.warns(UserWarning, match="no actuator: 'to_bob'"):
        compiled(jointed(tmp_path / "a.urdf", "spherical"), actuators="motor")


def test_a_negative_effort_is_named(tmp_path):
    with pytest.warns(UserWarning, match="effort of joint 'to_bob' is left unlimited"):
        model = compiled(jointed(tmp_path / "a.urdf", inside='<limit effort="-5"/>'))
    assert not model.jnt_actfrclimited.any()


def test_a_link_that_drake_would_leave_out_is_named(tmp_path):
    bob = link("bob").replace("<link", '<link drake_ignore="true"')
    with pytest.warns(UserWarning, match="drake_ignore of <link>"):
        compiled(write(tmp_path / "a.urdf", link("base"), bob, joint("base", "bob")))

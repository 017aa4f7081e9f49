import subprocess
import sys
import warnings

import jax
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from pallas_sim.rigid.api.launch import weighed
from pallas_sim.rigid.loading.sources import MODELS
from pallas_sim.rigid.model.tables import geoms_of
from tests.rigid.scenes import FLOOR, WORKSHOP, model_of

ARM = '<body name="arm"><joint name="pivot"/><geom name="hand" size="0.1"/><site name="tip"/></body>'
TENDON = '<tendon><fixed name="cable" {}><joint joint="pivot" coef="1"/></fixed></tendon>'
MESH = '<asset><mesh name="wedge" vertex="0 0 0  1 0 0  0 1 0  0 0 1"/></asset>'


def test_a_path_a_name_and_a_model_give_the_same_system():
    path = MODELS / "quadruped.xml"
    systems = [rigid.load(x) for x in (path, str(path), "quadruped", mujoco.MjModel.from_xml_path(str(path)))]
    assert len({jax.tree.structure(system) for system in systems}) == 1
    assert (systems[0].nq, systems[0].nv, systems[0].nu, systems[0].nbody) == (19, 18, 12, 10)
    assert systems[0].body_mass.sum() == pytest.approx(9.0)
    assert systems[0].topology != rigid.load("cartpole").topology


def test_a_urdf_loads(tmp_path):
    inertial = (
        '<inertial><mass value="2"/><inertia ixx="1" iyy="1" izz="1" ixy="0" ixz="0" iyz="0"/></inertial>'
    )
    (tmp_path / "arm.urdf").write_text(
        f'<robot name="arm"><link name="base"/><link name="tip">{inertial}</link>'
        '<joint name="j" type="continuous"><parent link="base"/><child link="tip"/></joint></robot>'
    )
    assert rigid.load(tmp_path / "arm.urdf").body_mass[-1] == 2


def test_later_edits_of_the_model_do_not_reach_the_system(x64):
    model = model_of(ARM)
    system = rigid.load(model)
    model.body_mass[1] = model.dof_bodyid[0] = 7
    assert system.body_mass[1] != 7
    assert system.topology.dof_bodyid[0] == 1


def test_every_unsupported_feature_is_listed_in_one_message():
    bodies = """
        <site name="end" pos="3 0 0"/><site name="above" pos="1 1 0"/><site name="below" pos="2 -1 0"/>
        <geom name="near" type="cylinder" size="0.1 1" pos="1 0 0"/>
        <geom name="far" type="cylinder" size="0.1 1" pos="2 0 0"/>"""
    extra = """
        <tendon><spatial name="loop"><site site="tip"/><geom geom="near" sidesite="above"/>
            <geom geom="far" sidesite="below"/><site site="end"/></spatial></tendon>
        <actuator><general name="odd" joint="pivot" gaintype="user"/>
            </actuator>"""
    option = """<option integrator="discrete" noslip_iterations="2">
        <flag sleep="enable" primalnoslip="enable"/></option>"""
    with pytest.raises(NotImplementedError) as caught:
        rigid.load(model_of(FLOOR + ARM + bodies, extra, option))
    lines = str(caught.value).splitlines()
    expected = {
        "discrete": "",
        "noslip": "",
        "sleep": "",
        "wrap": "loop",
        "user": "odd",
    }
    for feature, element in expected.items():
        assert any(feature in line and element in line for line in lines), feature


def test_what_cannot_affect_the_motion_loads():
    decor = """<camera/><light/><geom type="mesh" mesh="wedge" contype="0" conaffinity="0" condim="6"/>
        <geom type="cylinder" size="1 1" contype="2" conaffinity="2"/>
        <body mocap="true"><geom type="ellipsoid" size="1 2 3" contype="0" conaffinity="0"/></body>"""
    sensors = '<sensor><gyro site="tip"/><rangefinder site="tip"/></sensor>'
    option = '<option cone="elliptic" wind="1 0 0"><flag energy="enable"/></option>'
    assert rigid.load(model_of(decor + ARM, MESH + TENDON.format("") + sensors, option)).nv == 1


def test_sensors_that_are_not_simulated_read_nan_and_spare_the_others():
    sensors = (
        '<sensor><user name="odd" dim="2"/><jointpos joint="pivot"/><user name="feel" dim="1"/></sensor>'
    )
    with pytest.warns(UserWarning, match=r"(?s)read NaN.*user sensors: odd, feel"):
        system = rigid.load(model_of(ARM, sensors))
    state = rigid.make_state(system)
    data = rigid.forward(state.replace(qpos=[2.0]), system)
    np.testing.assert_array_equal(data.sensordata, [np.nan, np.nan, 2, np.nan])
    ps.check({"data": data})
    with pytest.raises(ps.SimulationError, match="qacc is not finite"):
        ps.check(rigid.forward(state.replace(qpos=[np.nan]), system))


@pytest.mark.slow
def test_a_sensor_that_reads_nan_spares_the_gradient_of_the_others():
    with pytest.warns(UserWarning, match="read NaN"):
        system = rigid.load(model_of(ARM, '<sensor><user dim="1"/><gyro site="tip"/></sensor>'))

    def loss(qvel):
        data = rigid.forward(rigid.make_state(system).replace(qvel=qvel), system)
        return (data.sensordata**2)[1:].sum()

    np.testing.assert_allclose(jax.grad(loss)(np.array([3.0])), [6], rtol=1e-6)


def test_anchors_written_into_a_compiled_model_are_kept(x64):
    bodies = (
        '<body name="puppet" mocap="true"/><body name="b" pos="1 0 0"><freejoint/><geom size="1"/></body>'
    )
    ties = '<weld body1="puppet" body2="b"/><connect body1="puppet" body2="b" anchor="0 1 0"/>'
    model = model_of(bodies, f"<equality>{ties}{ties}</equality>")
    model.eq_data[:2, 3:6] = [0.1, 0.2, 0.3]
    model.body_ipos[2] = 0.1  # an edit that mj_setConst would refuse
    system = rigid.load(model)
    np.testing.assert_allclose(weighed(system)._weights.eq_data.reshape(4, 12)[:, :6], model.eq_data[:, :6])
    moved = weighed(system.replace(qpos0=system.qpos0.at[0].set(2)))._weights.eq_data.reshape(4, 12)
    np.testing.assert_allclose(moved[:, 3], [0.1, 0.1, 2, -2])  # the others still follow the default pose
    assert (rigid.load(WORKSHOP).eq_data[:, 11] >= 0).all()


def test_pgs_gets_newton_and_one_notice():
    with warnings.catch_warnings(record=True) as notices:
        warnings.simplefilter("always")
        system = rigid.load(model_of(ARM, option='<option solver="PGS"/>'))
    assert system.opt.solver == "newton"
    assert ["PGS" in str(notice.message) for notice in notices] == [True]


@pytest.mark.parametrize("flag", ["enable", "disable"])
def test_the_pairs_are_those_that_mujoco_collides_when_everything_overlaps(flag):
    rng = np.random.default_rng(0)

    def body(name, joint, children=""):
        bits = f'contype="{rng.integers(1, 4)}" conaffinity="{rng.integers(4)}"'
        geoms = f'<geom name="{name}" size="1" {bits}/><geom size="1" pos="0.1 0 0"/>'
        return f'<body name="{name}" pos="0.01 0 0">{joint}{geoms}{children}</body>'

    hinge = "<joint/>"
    chain = body("a", hinge, body("b", "", body("c", hinge, body("d", hinge))) + body("e", hinge))
    contact = """<contact><exclude body1="g" body2="d"/><pair geom1="c" geom2="b"/>
        <pair geom1="e" geom2="d"/></contact>"""
    bodies = FLOOR + chain + body("f", "", body("g", hinge))
    model = model_of(bodies, contact, f'<option><flag filterparent="{flag}"/></option>')
    now = mujoco.MjData(model)
    mujoco.mj_forward(model, now)
    assert sorted(geoms_of(rigid.load(model).topology.all_pairs).tolist()) == sorted(
        now.contact.geom.tolist()
    )


def test_bad_sources_name_the_cause(tmp_path):
    (tmp_path / "broken.xml").write_text("<mujoco><worldbody><bodie/></worldbody></mujoco>")
    ps.save(tmp_path / "saved.npz", rigid.load("cartpole"))
    for source, error, words in [
        (tmp_path / "absent.xml", FileNotFoundError, "absent.xml is not a file.*quadruped"),
        (tmp_path, FileNotFoundError, "is not a file"),
        (tmp_path / "broken.xml", ValueError, "(?s)broken.xml is not a valid.*bodie"),
        ("<mujoco/>", ValueError, "from_xml_string"),
        (tmp_path / "saved.npz", ValueError, r"opened by ps\.load"),
        (None, TypeError, "NoneType"),
        (b"cartpole", TypeError, "bytes"),
        (mujoco.MjData(model_of(ARM)), TypeError, "MjData"),
        (model_of(FLOOR), ValueError, "nothing in this model can move"),
    ]:
        with pytest.raises(error, match=words):
            rigid.load(source)


def test_mujoco_is_imported_only_to_load():
    script = """
import sys
from pallas_sim import rigid
assert "mujoco" not in sys.modules
sys.modules["mujoco"] = None
rigid.load("cartpole")"""
    result = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, cwd=MODELS.parents[2]
    )
    assert "pip install 'pallas-sim[rigid]'" in result.stderr.splitlines()[-1]

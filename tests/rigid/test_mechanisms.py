"""Tendons, equalities, transmissions, mocap, fluid, cones and sensors, against MuJoCo in float64."""

import copy

import jax
import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from tests.rigid.oracle import (
    assert_close,
    assert_data_matches,
    assert_stages_match,
    assert_step_matches,
    by_islands,
    converged,
    pick,
    state_of,
    trajectory,
)
from tests.rigid.scenes import WORKSHOP, model_of, workshop

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow


def test_every_stage_and_every_sensor():
    model = converged(workshop())
    seen = assert_stages_match(model, trajectory(model, push=0.1, count=40))
    assert {row for now in seen for row in now.efc_type} == set(range(7))  # all but elliptic contacts
    assert {dim for now in seen for dim in now.contact.dim} == {1, 3, 4, 6}
    readings = np.abs([now.sensordata for now in seen]).max(axis=0)
    assert np.add.reduceat(readings, model.sensor_adr).all()


@slow
@pytest.mark.parametrize("islands", [False, True])
@pytest.mark.parametrize(
    "option",
    [
        {},
        {"cone": 1, "integrator": 1},
        {"cone": 1, "integrator": 3, "solver": 1},
        {"integrator": 3, "solver": 1},
    ],
    ids=["pyramidal-euler", "elliptic-rk4", "elliptic-implicitfast-cg", "pyramidal-implicitfast-cg"],
)
def test_other_methods(option, islands):
    model = converged(workshop(**option))
    model.opt.iterations = 2000
    system = by_islands(rigid.load(model)) if islands else rigid.load(model)
    model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON  # its CG stops too early to compare with
    snapshots = trajectory(model, push=0.1)
    rtol = 1e-6 if system.opt.solver == "newton" else 1e-4  # CG stops where its gain drowns in rounding
    assert_stages_match(model, snapshots, system, rtol)
    assert_step_matches(model, snapshots, system, rtol)


@slow
@pytest.mark.parametrize("flags", ["equality limit", "spring damper", "actuation sensor", "constraint"])
def test_disable_flags(flags):
    bits = sum(int(getattr(mujoco.mjtDisableBit, f"mjDSBL_{flag.upper()}")) for flag in flags.split())
    model = converged(workshop(integrator=3, disableflags=bits))
    snapshots = trajectory(model, push=0.1, count=8)
    assert_stages_match(model, snapshots)
    assert_step_matches(model, snapshots)


@slow
def test_odd_corners_of_the_features():
    model = converged(mujoco.MjModel.from_xml_path(str(WORKSHOP.with_name("yard.xml"))))
    system, snapshots = rigid.load(model), trajectory(model, push=0.02)
    assert system.topology.islands
    assert_step_matches(model, snapshots, system)
    results = jax.device_get(rigid.forward(state_of(system, snapshots), system))
    for k, now in enumerate(snapshots):
        mujoco.mj_forward(model, now)
        assert_data_matches(model, now, pick(results, k))


def varied_workshop(seed):
    """The same structure, with other numbers, through MuJoCo's compiler."""
    spec, rng = mujoco.MjSpec.from_file(str(WORKSHOP)), np.random.default_rng(seed)
    fields = {
        "bodies": "pos",
        "geoms": "size pos density friction solref",
        "joints": "armature damping axis ref range frictionloss",
        "sites": "pos quat",
        "tendons": "stiffness damping range frictionloss",
        "equalities": "solref",
        "actuators": "gear dynprm actrange",
    }
    owners = [(one, names) for kind, names in fields.items() for one in getattr(spec, kind)]
    for owner, names in [*owners, (spec.option, "timestep gravity density viscosity wind impratio")]:
        for name in names.split():
            value = np.array(getattr(owner, name))
            setattr(owner, name, value * rng.uniform(0.85, 1.15, value.shape))
    spec.option.cone, spec.option.integrator = 1, 3
    return converged(spec.compile())


def test_each_environment_follows_its_own_compiled_model():
    """With elliptic cones, implicitfast and islands, which the test of the stages leaves out."""
    models = [varied_workshop(seed) for seed in range(20)]
    systems = [by_islands(rigid.load(model)) for model in models]
    snapshots = [trajectory(model, push=0.1, count=1, every=10 + 9 * k)[0] for k, model in enumerate(models)]

    def assert_steps_match(order):
        system = jax.tree.map(lambda *x: jax.device_put(np.stack(x)), *(systems[k] for k in order))
        after = jax.device_get(rigid.step(state_of(system, [snapshots[k] for k in order]), system))
        for k, ours in zip(order, (pick(after, j) for j in range(len(order)))):
            now = copy.copy(snapshots[k])
            mujoco.mj_step(models[k], now)
            for name in ("time", "qpos", "qvel", "act"):
                start = getattr(snapshots[k], name)
                assert_close(getattr(ours, name) - start, getattr(now, name) - start, name)

    assert_steps_match(range(10))
    with jax.no_tracing():
        assert_steps_match(range(10, 20))


def test_inverse_dynamics():
    model = converged(workshop())
    system, snapshots = rigid.load(model), trajectory(model, push=0.1)
    qacc = 5 * np.random.default_rng(0).normal(size=(len(snapshots), model.nv))
    for now, given, found in zip(snapshots, qacc, rigid.inverse(state_of(system, snapshots), system, qacc)):
        now.qacc = given
        mujoco.mj_inverse(model, now)
        assert_close(found, now.qfrc_inverse, "qfrc_inverse")


def test_keyframes_and_names():
    extra = """<actuator><intvelocity name="crank" joint="hip" actrange="-1 1"/></actuator>
        <sensor><clock/><ballquat name="tilt" joint="neck"/></sensor>
        <keyframe><key name="up" act="0.5" mpos="1 2 3" mquat="0 1 0 0"/></keyframe>"""
    bodies = """<body name="puppet" mocap="true" pos="0 0 1"/><body><freejoint/><geom size="1"/>
        <body name="head"><joint name="neck" type="ball"/><joint name="hip" type="slide"/>
        <geom size="1"/></body></body>"""
    system = rigid.load(model_of(bodies, extra))
    assert system.names("joint") == ("", "neck", "hip")
    assert (system.index("body", "head"), system.index("mocap", "puppet")) == (3, 0)
    spans = [
        system.index(*x)
        for x in [("qpos", "neck"), ("qvel", "hip"), ("sensordata", "tilt"), ("act", "crank")]
    ]
    assert spans == [slice(7, 11), slice(9, 10), slice(1, 5), slice(0, 1)]
    assert rigid.make_state(system).mocap_pos.tolist() == [[0, 0, 1]]
    state = rigid.make_state(system, 2, "up")
    assert [x[1].tolist() for x in (state.act, state.mocap_pos, state.mocap_quat)] == [
        [0.5],
        [[1, 2, 3]],
        [[0, 1, 0, 0]],
    ]
    for kind, name, words in [
        ("joint", "nek", "no joint named 'nek'.*neck"),
        ("link", "head", "no kind.*body"),
    ]:
        with pytest.raises(ValueError, match=words):
            system.index(kind, name)
    with pytest.raises(ValueError, match="loaded without a fluid"):
        rigid.step(state, system.replace(opt=system.opt.replace(density=1000.0)))
    with pytest.raises(ValueError, match=r"body_mass has shape \(2, 4\).*n_envs"):
        rigid.make_state(system.replace(body_mass=np.ones((2, 4))))

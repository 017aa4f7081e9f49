"""Tendons, equalities, transmissions, mocap, fluid, cones, sensors and islands, against MuJoCo in float64."""

import copy

import jax
import jax.numpy as jnp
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
from tests.rigid.scenes import FLOOR, WORKSHOP, model_of, numbers, workshop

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


def crowd(solver):
    """Balls and jointed pairs of capsules, which fall into heaps that merge and part."""
    rng, bodies = np.random.default_rng(0), ""
    leg = '<body><joint range="-20 20" frictionloss="0.01"/>'
    leg += '<geom type="capsule" size="0.03" fromto="0 0 0 .1 0 0"/>'
    for k in range(12):
        place = [k % 3 / 3, 0, 0.06 + k // 3 / 8] + rng.normal(size=3) * [0.03, 0.03, 0]
        limb = f"{leg}</body>" if k % 4 == 1 else ""
        bodies += f'<body name="b{k}" pos="{numbers(place)}"><freejoint/><geom size="0.05"/>{limb}</body>'
    tie = '<equality><connect body1="b0" body2="b11" anchor="0 0 0"/></equality>'
    return model_of(FLOOR + bodies, tie, f'<option solver="{solver}"/>')


@pytest.mark.parametrize("solver", ["Newton", pytest.param("CG", marks=slow)])
def test_islands_that_differ_from_lane_to_lane(solver):
    model, system = converged(crowd("Newton")), rigid.load(converged(crowd(solver)))
    snapshots = trajectory(model, count=32, every=10, push=0.2)
    assert system.topology.islands
    assert len({now.nisland for now in snapshots}) > 3
    state = state_of(system, snapshots)
    results = jax.device_get(rigid.forward(state, system))
    for k, now in enumerate(snapshots):
        mujoco.mj_forward(model, now)
        assert_data_matches(model, now, pick(results, k), 1e-6 if solver == "Newton" else 1e-4)

    # Lanes are padded to the largest island of their block, which must not change a bit.
    order = np.random.default_rng(0).permutation(len(snapshots))
    sick = pick(state, order).replace(qpos=state.qpos[order].at[0].set(jnp.nan))
    np.testing.assert_array_equal(rigid.forward(sick, system).qacc[1:], results.qacc[order][1:])


def test_rangefinders_meet_every_shape():
    shapes = ("sphere", "capsule", "ellipsoid", "cylinder", "box")
    geoms = [f'type="{shape}" size="0.3 0.2 0.4"' for shape in shapes]
    geoms += ['type="mesh" mesh="dent"', 'type="box" size=".5 .5 .5" rgba="1 1 1 0"']
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, len(geoms), endpoint=False)
    world = '<geom type="plane" size="2 1 1" pos="0 0 -1"/>'
    world += '<geom type="hfield" hfield="hills" pos="0 0 -0.7" euler="10 0 20"/>'
    for geom, angle in zip(geoms, angles):
        world += (
            f'<geom {geom} pos="{np.cos(angle)} {np.sin(angle)} 0" quat="{numbers(rng.normal(size=4))}"/>'
        )
    world += '<body><freejoint/><geom size="0.1"/><site name="eye"/></body>'
    extra = f"""<asset><hfield name="hills" size=".6 .5 .3 .1" nrow="4" ncol="5"
        elevation="{numbers(rng.random(20))}"/>
        <mesh name="dent" builtin="supertorus" params="8 .4 1 1" scale=".3 .3 .5"/></asset>
        <sensor><rangefinder site="eye"/></sensor>"""
    model = model_of(world, extra, '<option><flag contact="disable"/></option>')
    system, now, hit = rigid.load(model), mujoco.MjData(model), np.zeros(1, np.int32)
    qpos = np.hstack([rng.uniform(-1, 1, (1500, 3)), rng.normal(size=(1500, 4))])
    found, expected, seen = (
        rigid.forward(rigid.make_state(system, 1500).replace(qpos=qpos), system),
        [],
        set(),
    )
    for now.qpos in qpos:
        mujoco.mj_forward(model, now)
        mujoco.mj_ray(model, now, now.site_xpos[0], now.site_xmat[0, 2::3].copy(), None, True, 1, hit)
        expected.append(now.sensordata.copy())
        seen.add(int(hit[0]))
    assert seen == set(range(-1, 8))
    np.testing.assert_allclose(found.sensordata, expected, atol=1e-6)  # MuJoCo keeps meshes in float32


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

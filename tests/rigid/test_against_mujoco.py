"""Every stage, and the next state, against MuJoCo in float64."""

import pathlib
import warnings

import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from pallas_sim.rigid.api.launch import weighed
from pallas_sim.rigid.loading.mjcf import read_model
from tests.rigid.oracle import (
    assert_close,
    assert_stages_match,
    assert_step_matches,
    converged,
    state_of,
    trajectory,
)
from tests.rigid.scenes import model_of, random_scene

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.slow
ALL_SHAPES = ("sphere", "capsule", "box")
Row = mujoco.mjtConstraint


def assert_model_matches(model, rows=(Row.mjCNSTR_LIMIT_JOINT, Row.mjCNSTR_CONTACT_PYRAMIDAL), **options):
    snapshots = trajectory(converged(model), push=0.3, **options)
    seen = assert_stages_match(model, snapshots)
    assert_step_matches(model, snapshots)
    assert {int(row) for row in rows} <= {row for now in seen for row in now.efc_type}


@pytest.mark.parametrize("name", ["g1/scene.xml", pytest.param("humanoid.xml", marks=slow)])
def test_real_robots(real_input, name):
    assert_model_matches(read_model(real_input(name)), count=48)


def packaged(package, path):
    return pathlib.Path(pytest.importorskip(package).__file__).parent / path


def assert_unedited_model_matches(path, quick, **options):
    """The quick form checks one kernel, the step; the other every stage too."""
    model = converged(read_model(path))
    snapshots = trajectory(model, push=0.05, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the model asks for the PGS solver")
        system = rigid.load(model)
    model.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON
    assert any(now.nefc for now in snapshots) or not system.topology.pairs
    assert_step_matches(model, snapshots, system)
    if not quick:
        assert_stages_match(model, snapshots, system)


GYMNASIUM = ["ant", "half_cheetah", "hopper", "humanoid", "humanoidstandup", "inverted_double_pendulum"]
GYMNASIUM += ["inverted_pendulum", "pusher", "pusher_v5", "reacher", "swimmer", "walker2d", "walker2d_v5"]


@pytest.mark.parametrize(
    ("name", "quick"),
    [
        *((name, True) for name in ("ant", "humanoid", "pusher", "swimmer")),
        *(pytest.param(name, False, marks=slow) for name in GYMNASIUM),
    ],
)
def test_gymnasium_robots(name, quick):
    assets = packaged("gymnasium", "envs/mujoco/assets")
    assert {path.stem for path in assets.glob("*.xml")} <= {*GYMNASIUM, "point"}
    assert_unedited_model_matches(assets / f"{name}.xml", quick, count=32, every=12)


@pytest.mark.parametrize("quick", [True, pytest.param(False, marks=slow)])
@pytest.mark.parametrize("name", ["barkour_v0/assets/barkour_v0_mjx.xml", "shadow_hand/scene_right.xml"])
def test_robots_from_mjx(name, quick):
    path = packaged("mujoco", "mjx/test_data") / name
    if not path.exists():
        pytest.skip("needs mujoco-mjx")
    assert_unedited_model_matches(path, quick)


@slow
@pytest.mark.parametrize("floor", [-1e-6, 1e-6])
def test_gymnasiums_point(floor):
    """Its ball is exactly at the floor, where rounding decides whether there is friction."""
    spec = mujoco.MjSpec.from_file(str(packaged("gymnasium", "envs/mujoco/assets/point.xml")))
    spec.geom("floor").pos[2] = floor
    assert_model_matches(spec.compile(), rows=())


@slow
def test_bundled_robots():
    assert_model_matches(read_model("quadruped"), rows=[Row.mjCNSTR_CONTACT_PYRAMIDAL])
    assert_model_matches(read_model("cartpole"), rows=())


@pytest.mark.parametrize(
    ("seed", "option", "shapes"),
    [
        (0, 'integrator="implicitfast"', ALL_SHAPES),
        pytest.param(1, 'integrator="RK4" solmix="series" fricmix="geometric"', ALL_SHAPES[:2], marks=slow),
        pytest.param(2, 'integrator="Euler"', ALL_SHAPES, marks=slow),
        pytest.param(3, 'integrator="Euler" solmix="series" fricmix="min"', ALL_SHAPES, marks=slow),
        pytest.param(4, 'integrator="implicitfast"', ALL_SHAPES, marks=slow),
        pytest.param(6, 'integrator="RK4"', ALL_SHAPES, marks=slow),
        pytest.param(7, 'integrator="RK4" solmix="series" fricmix="min"', ALL_SHAPES, marks=slow),
    ],
)
def test_random_trees(seed, option, shapes):
    kinds = (Row.mjCNSTR_FRICTION_DOF, Row.mjCNSTR_LIMIT_JOINT, Row.mjCNSTR_CONTACT_PYRAMIDAL)
    assert_model_matches(random_scene(seed, option, shapes=shapes), kinds, seed=seed)


FLAGS = ["constraint", "frictionloss", "limit", "contact", "spring", "damper", "gravity", "clampctrl"]
FLAGS += ["warmstart", "filterparent", "actuation", "refsafe", "eulerdamp", "spring damper"]


@pytest.mark.parametrize(
    ("disabled", "integrator"),
    [
        ("frictionloss spring clampctrl filterparent refsafe warmstart", "Euler"),
        ("constraint gravity damper", "implicitfast"),
        *(pytest.param(flag, "Euler", marks=slow) for flag in FLAGS),
        *(pytest.param(flag, "implicitfast", marks=slow) for flag in ("actuation", "spring damper")),
    ],
)
def test_disable_flags(disabled, integrator):
    flags = " ".join(f'{flag}="disable"' for flag in disabled.split())
    option = f'integrator="{integrator}" solmix="series" fricmix="geometric"'
    model = converged(random_scene(20, option, flags, shapes=["sphere"]))
    assert_step_matches(model, trajectory(model, count=8, every=4, push=0.3))


def test_contact_override_and_disabled_actuator_groups():
    option = 'o_margin="0.01" o_solref="0.03 0.8" o_solimp="0.7 0.9 0.01" o_friction="0.4 0.6"'
    model = random_scene(21, option + ' actuatorgroupdisable="2"', 'override="enable"', shapes=["sphere"])
    assert_step_matches(converged(model), trajectory(model, count=8))


def test_servos_on_lone_bodies():
    """A ball servo aims the short way round, and implicitfast treats a tumbling body's gyroscopic force."""
    bodies = """
        <body><joint name="ball" type="ball"/><geom size="0.1" contype="0"/></body>
        <body pos="1 0 0"><freejoint name="free"/><geom type="box" size="0.1 0.2 0.3" contype="0"/></body>
        <body pos="2 0 0"><freejoint/><geom size="0.1" pos="0.1 0 0" contype="0"/>
            <body pos="0 0.2 0.1"><geom size="0.1" contype="0"/></body></body>"""
    actuators = """<actuator><position joint="ball" gear="0.1 0.2 0.1" kp="5" kv="0.5"/>
        <velocity joint="free" gear="1 0 2 0 1 1" kv="3"/></actuator>"""
    model = model_of(bodies, actuators, '<option integrator="implicitfast"/>')
    snapshots = trajectory(model, count=8)
    for now in snapshots:
        now.qvel *= 30
    assert_step_matches(model, snapshots)


def test_cg_agrees_with_newton():
    model = converged(read_model("quadruped"))
    system, snapshots = rigid.load(model), trajectory(model)
    state = state_of(system, snapshots)
    newton = rigid.forward(state, system)
    cg = rigid.forward(state, system.replace(opt=system.opt.replace(solver="cg")))
    assert cg.solver_niter.max() > newton.solver_niter.max() > 1
    for found, expected in zip(cg.qacc, newton.qacc):
        assert_close(found, expected, "qacc")

    warm = rigid.forward(state.replace(qacc_warmstart=newton.qacc), system)
    assert warm.solver_niter.max() <= 1
    np.testing.assert_allclose(warm.qacc, newton.qacc, atol=1e-8)


@slow
@pytest.mark.parametrize("name", ["g1/scene.xml", "humanoid.xml"])
def test_whole_trajectories_with_the_models_own_solver_settings(real_input, name):
    model = read_model(real_input(name))
    system, now = rigid.load(model), mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, now, 0)
    state = rigid.make_state(system, keyframe=0)
    for ctrl in np.random.default_rng(0).uniform(-1, 1, (100, model.nu)):
        now.ctrl = ctrl
        mujoco.mj_step(model, now)
        state = rigid.step(state.replace(ctrl=ctrl), system)
    np.testing.assert_allclose(state.qpos, now.qpos, atol=1e-5)  # the solvers' tolerance, grown for 0.5 s


def test_derived_constants_follow_changed_parameters():
    """With the bodies that MuJoCo treats apart: lone sliders, and one that only turns about its centre."""
    ball = '<geom size="0.1"/>'
    special = f'<body><joint type="slide" armature="2"/>{ball}</body><body><joint type="ball"/>{ball}</body>'
    for model in (random_scene(0), model_of(special)):
        system, rng = rigid.load(model), np.random.default_rng(0)
        changes = {}
        for name in ("body_mass", "body_inertia", "dof_armature"):
            values = getattr(model, name)
            more = values * rng.uniform(-0.1, 0.1, values.shape)
            values += more
            changes[name] = getattr(system, name) + more
        mujoco.mj_setConst(model, mujoco.MjData(model))
        weights = weighed(system.replace(**changes))._weights
        assert_close(weights.body, model.body_invweight0[:, 0], "body_invweight0", 1e-12)
        assert_close(weights.dof, model.dof_invweight0, "dof_invweight0", 1e-12)

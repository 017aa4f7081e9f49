"""Muscles, wrapping, armature, slider-cranks, wings, adhesion and the implicit integrator, against MuJoCo."""

import copy

import jax
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from tests.rigid.oracle import (
    assert_close,
    assert_stages_match,
    assert_step_matches,
    by_islands,
    converged,
    state_of,
    trajectory,
)
from tests.rigid.pipeline.test_derivatives import (
    INPUTS,
    assert_slopes_match,
    next_state,
    readings,
    weighted_sum,
)
from tests.rigid.scenes import FLOOR, anatomy, model_of, random_scene

slow = pytest.mark.slow
EULER, RK4, IMPLICIT, IMPLICITFAST = range(4)


def test_every_stage(x64):
    model = converged(anatomy())
    seen = assert_stages_match(model, trajectory(model, push=0.1, count=40))
    points = np.array([now.ten_wrapnum for now in seen])
    assert (np.ptp(points[:, 1:4], axis=0) > 0).all()  # these tendons meet their geoms, and leave them
    assert {bool(gap) for now in seen for gap in now.contact.dist > now.contact.includemargin} == {
        True,
        False,
    }


@pytest.mark.parametrize(
    ("option", "islands"),
    [
        ({"integrator": IMPLICIT, "cone": 1}, False),
        pytest.param({"integrator": IMPLICITFAST}, True, marks=slow),
        pytest.param({"integrator": RK4}, False, marks=slow),
        pytest.param({"integrator": EULER, "noslip_iterations": 3}, False, marks=slow),
    ],
    ids=["implicit", "implicitfast", "rk4", "euler"],
)
def test_a_step(x64, option, islands):
    model = converged(anatomy(**option))
    system = by_islands(rigid.load(model)) if islands else rigid.load(model)
    assert_step_matches(model, trajectory(model, push=0.1, count=40), system)


@slow
def test_the_implicit_integrator_on_fast_random_trees(x64):
    model = converged(random_scene(3, 'integrator="implicit" density="50"', shapes=["sphere"]))
    snapshots = trajectory(model, count=8)
    for now in snapshots:
        now.qvel *= 10
    assert_step_matches(model, snapshots)


def vary(spec, rng):
    fields = {
        "geoms": "size pos fluid_coefs adhesion surfacevel",
        "sites": "pos",
        "tendons": "armature",
        "actuators": "gainprm biasprm dynprm lengthrange cranklength armature",
    }
    for kind, names in fields.items():
        for owner in getattr(spec, kind):
            for name in names.split():
                value = np.array(getattr(owner, name))
                setattr(owner, name, value * rng.uniform(0.95, 1.05, value.shape))


@slow
def test_each_environment_follows_its_own_compiled_model(x64):
    rng = np.random.default_rng(0)
    models = [converged(anatomy(lambda spec: vary(spec, rng), integrator=IMPLICITFAST)) for _ in range(6)]
    snapshots = [trajectory(model, push=0.1, count=1, every=10 + 20 * k)[0] for k, model in enumerate(models)]
    system = jax.tree.map(lambda *x: np.stack(x), *map(rigid.load, models))
    after = rigid.step(state_of(system, snapshots), system)
    for model, before, qvel in zip(models, snapshots, after.qvel):
        now = copy.copy(before)
        mujoco.mj_step(model, now)
        assert_close(qvel - before.qvel, now.qvel - before.qvel, "qvel")


@slow
@pytest.mark.parametrize(
    ("call", "integrator"), [(next_state, IMPLICIT), (next_state, IMPLICITFAST), (readings, EULER)]
)
def test_the_gradient_by_every_input_and_parameter(x64, call, integrator):
    model = anatomy(tolerance=0, iterations=200, integrator=integrator)
    system = rigid.load(model)
    state = state_of(system, trajectory(model, count=8, every=31, push=0.1))
    values = {name: getattr(state, name) for name in INPUTS}, system

    def loss(values):
        return weighted_sum(call(state.replace(**values[0]), values[1]))

    moving = assert_slopes_match(loss, values, jax.jit(jax.grad(loss))(values))
    assert moving >= {"qpos", "qvel", "act", "ctrl", "site_pos", "geom_size", "geom_pos", "tendon_armature"}
    assert moving >= {"geom_fluid", "geom_adhesion", "pair_adhesion", "geom_surfacevel", "density"}
    assert moving >= {f"actuator_{x}" for x in ("gainprm", "biasprm", "lengthrange", "acc0", "cranklength")}


def move_far_away(spec):
    for element in (*spec.worldbody.bodies, *spec.worldbody.geoms, *spec.worldbody.sites):
        element.pos = element.pos + np.array([64, -32, 0])


@slow
def test_float32_far_from_the_origin_and_its_gradient_at_rest():
    model = converged(anatomy(move_far_away, integrator=IMPLICIT))
    system, snapshots = rigid.load(model), trajectory(model, push=0.1)
    assert not system.opt.float64
    state = state_of(system, snapshots)
    for before, qvel in zip(snapshots, rigid.step(state, system).qvel):
        now = copy.copy(before)
        mujoco.mj_step(model, now)
        # At 64 m the model's own positions are rounded to 4e-6 m, and its smallest geom is 1.5e-2 m.
        assert_close(qvel - before.qvel, now.qvel - before.qvel, "qvel", 2e-3)

    # No flow, no spin and no activation: each is a place where a norm or a clamp has a corner.
    system = system.replace(opt=system.opt.replace(wind=np.zeros(3)))
    state = rigid.make_state(system, len(snapshots))

    def loss(qvel, ctrl, system):
        return weighted_sum(next_state(state.replace(qvel=qvel, ctrl=ctrl), system))

    gradient = jax.jit(jax.grad(loss, (0, 1, 2)))(state.qvel, state.ctrl, system)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(gradient))
    assert np.all(gradient[1][:, :3] != 0)


def test_a_saved_model_keeps_its_muscles_and_wings(tmp_path):
    system = rigid.load(anatomy())
    ps.save(tmp_path / "anatomy.npz", system)
    loaded = ps.load(tmp_path / "anatomy.npz")
    assert jax.tree.structure(loaded) == jax.tree.structure(system)
    np.testing.assert_array_equal(loaded.actuator_gainprm, system.actuator_gainprm)


@pytest.mark.parametrize(
    ("name", "shape", "cure"),
    [("geom_adhesion", (2,), "give a geom or a pair some"), ("geom_surfacevel", (2, 6), "surfacevel")],
)
def test_a_feature_that_the_model_was_loaded_without_names_the_cure(name, shape, cure):
    system = rigid.load(model_of(FLOOR + '<body><freejoint/><geom size="1"/></body>'))
    with pytest.raises(ValueError, match=cure):
        rigid.make_state(system.replace(**{name: np.ones(shape)}))


def test_armature_that_would_do_nothing_is_refused():
    system = rigid.load(anatomy())
    with pytest.raises(ValueError, match=r"tendon 'deltoid', 'free'.*does not wrap"):
        system.replace(tendon_armature=system.tendon_armature + 1)
    with pytest.raises(ValueError, match=r"actuator 0, 1, 2, which.*does not wrap"):
        system.replace(actuator_armature=system.actuator_armature + 1)

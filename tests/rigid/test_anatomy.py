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
    weighted_sum,
)
from tests.rigid.scenes import FLOOR, anatomy, model_of

slow = pytest.mark.slow
IMPLICIT, IMPLICITFAST = 2, 3


def test_every_stage(x64):
    model = converged(anatomy())
    seen = assert_stages_match(model, trajectory(model, push=0.1, count=40))
    points = np.array([now.ten_wrapnum for now in seen])
    assert (np.ptp(points[:, 1:4], axis=0) > 0).all()  # these tendons meet their geoms, and leave them
    assert {bool(gap) for now in seen for gap in now.contact.dist > now.contact.includemargin} == {
        True,
        False,
    }


def test_an_implicit_step(x64):
    model = converged(anatomy(integrator=IMPLICIT, cone=1))
    assert_step_matches(model, trajectory(model, push=0.1, count=40))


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
    """With implicitfast and islands, which the other tests leave out."""
    rng = np.random.default_rng(0)
    models = [converged(anatomy(lambda spec: vary(spec, rng), integrator=IMPLICITFAST)) for _ in range(6)]
    snapshots = [trajectory(model, push=0.1, count=1, every=10 + 20 * k)[0] for k, model in enumerate(models)]
    system = jax.tree.map(lambda *x: np.stack(x), *(by_islands(rigid.load(model)) for model in models))
    after = rigid.step(state_of(system, snapshots), system)
    for model, before, qvel in zip(models, snapshots, after.qvel):
        now = copy.copy(before)
        mujoco.mj_step(model, now)
        assert_close(qvel - before.qvel, now.qvel - before.qvel, "qvel")


@slow
def test_the_gradient_by_every_input_and_parameter(x64):
    model = anatomy(tolerance=0, iterations=200, integrator=IMPLICIT)
    system = rigid.load(model)
    state = state_of(system, trajectory(model, count=8, every=31, push=0.1))
    values = {name: getattr(state, name) for name in INPUTS}, system

    def loss(values):
        return weighted_sum(next_state(state.replace(**values[0]), values[1]))

    moving = assert_slopes_match(loss, values, jax.jit(jax.grad(loss))(values))
    assert moving >= {"qpos", "qvel", "act", "ctrl", "site_pos", "geom_size", "geom_pos", "tendon_armature"}
    assert moving >= {"geom_fluid", "geom_adhesion", "pair_adhesion", "geom_surfacevel", "density"}
    assert moving >= {f"actuator_{x}" for x in ("gainprm", "biasprm", "lengthrange", "acc0", "cranklength")}


def move_far_away(spec):
    for element in (*spec.worldbody.bodies, *spec.worldbody.geoms, *spec.worldbody.sites):
        element.pos = element.pos + np.array([64, -32, 0])


@slow
def test_float32_far_from_the_origin():
    model = converged(anatomy(move_far_away, integrator=IMPLICIT))
    system, snapshots = rigid.load(model), trajectory(model, push=0.1)
    assert not system.opt.float64
    state = state_of(system, snapshots)
    for before, qvel in zip(snapshots, rigid.step(state, system).qvel):
        now = copy.copy(before)
        mujoco.mj_step(model, now)
        # At 64 m the model's own positions are rounded to 4e-6 m, and its smallest geom is 1.5e-2 m.
        assert_close(qvel - before.qvel, now.qvel - before.qvel, "qvel", 2e-3)


def wings():
    """A loose leaf, and a card whose mass matrix is diagonal, which a muscle turns."""
    plate = '<geom type="box" size="0.08 0.05 0.002" euler="0 25 0" fluidshape="ellipsoid"/>'
    bodies = f"""<body><freejoint/>{plate}</body>
        <body><joint type="slide" axis="1 0 0"/><joint name="pitch" axis="0 1 0"/>{plate}
            <inertial pos="0 0 0" mass="0.05" diaginertia="2e-4 2e-4 3e-4"/></body>"""
    muscle = '<actuator><muscle joint="pitch" gear="0.01" lengthrange="-0.02 0.02" force="1"/></actuator>'
    option = '<option integrator="implicitfast" density="500"><flag constraint="disable"/></option>'
    return model_of(bodies, muscle, option)


@slow
def test_the_gradient_of_wings_under_implicitfast(x64):
    model = wings()
    system = rigid.load(model)
    state = state_of(system, trajectory(model, count=4, push=0.01))

    def loss(values):
        return weighted_sum(next_state(state.replace(qvel=values[0], act=values[1]), system))

    values = state.qvel, state.act
    assert assert_slopes_match(loss, values, jax.jit(jax.grad(loss))(values)) == {"0", "1"}


@slow
def test_the_gradient_in_float32_at_rest_and_nearly_so():
    """No flow, no spin and no activation: each is where a norm or a clamp has a corner."""
    system = rigid.load(wings())
    state = rigid.make_state(system, 4)
    qvel = state.qvel + np.array([[0], [1e-14], [1e-8], [1]], np.float32)

    def loss(qvel, ctrl):
        after = rigid.step(state.replace(qvel=qvel, ctrl=ctrl), system)
        return after.qvel.sum() + after.act.sum()

    by_qvel, by_ctrl = jax.jit(jax.grad(loss, (0, 1)))(qvel, state.ctrl)
    assert np.isfinite(by_qvel).all()
    np.testing.assert_allclose(by_ctrl, 0.002 / (0.04 / 0.5), rtol=1e-5)  # dt over the time of deactivation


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

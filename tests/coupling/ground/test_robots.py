"""Jointed robots on resistive ground: standing, and gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import coupling, rigid
from tests.coupling.ground import bodies
from tests.coupling.walker import walker


def quadruped(soil, n_envs=None):
    robot = rigid.load("quadruped")
    system = coupling.make_system(robot.replace(geom_pos=robot.geom_pos.at[0, 2].add(-1)), soil)
    return coupling.make_state(system, rigid.make_state(robot, n_envs, "home")), system


@pytest.mark.slow
def test_the_quadruped_stands_without_creep_or_chatter_on_any_soil():
    state, system = quadruped(coupling.RFT(stiffness=np.geomspace(3e5, 1e12, 8), friction=0.6), 8)
    settled = coupling.step(state, system, 2500)
    later = coupling.step(settled, system, 2500)
    ps.check(later)
    np.testing.assert_allclose(later.robot.qpos, settled.robot.qpos, atol=1e-5)
    assert np.abs(later.robot.qvel).max() < 1e-4
    np.testing.assert_allclose(later.load[:, :, 2].sum(axis=1), 9 * 9.81, rtol=1e-4)
    assert (np.diff(later.robot.qpos[:6, 2]) > 0).all()


def assert_slopes(function, at, rtol):
    """Against central differences, along each parameter."""
    function = jax.jit(function)
    steps = 1e-7 * np.eye(len(at))
    differences = [(function(at + step) - function(at - step)) / 2e-7 for step in steps]
    assert np.abs(differences).min() > 1e-6
    np.testing.assert_allclose(jax.jit(jax.grad(function))(at), differences, rtol=rtol)


def changed(state, system, x):
    """Stiffness, friction, height, mass, size and control."""
    soil, robot = system.medium, system.robot
    soil = soil.replace(
        stiffness=soil.stiffness * x[0], friction=soil.friction * x[1], height=soil.height + 0.01 * x[2]
    )
    robot = robot.replace(body_mass=robot.body_mass * x[3], geom_size=robot.geom_size * x[4])
    return state.replace(ctrl=state.ctrl + 0.2 * x[5]), system.replace(robot=robot, medium=soil)


def outcome(state, system, n):
    def function(x):
        after = coupling.step(*changed(state, system, x), n)
        return jnp.sum(jnp.sin(after.robot.qpos)) + 1e-4 * after.load.sum()

    return function


def test_gradients_by_soil_robot_and_control(x64):
    assert_slopes(outcome(*walker(), 30), np.ones(6), rtol=1e-4)


@pytest.mark.slow
def test_gradients_of_the_quadruped_in_both_precisions():
    soil = coupling.RFT(stiffness=2e6, friction=0.6)
    with jax.enable_x64(True):
        function = outcome(*quadruped(soil), 50)
        assert_slopes(function, np.ones(6), rtol=1e-4)
        exact = np.asarray(jax.jit(jax.grad(function))(np.ones(6)))
    found = jax.grad(outcome(*quadruped(soil), 50))(jnp.ones(6))
    np.testing.assert_allclose(found, exact, atol=0.01 * np.abs(exact).max())


@pytest.mark.slow
def test_gradients_of_every_shape_under_a_height_field(x64):
    rng = np.random.default_rng(2)
    quat = rng.normal(size=(6, 4))
    field = {"height": rng.normal(0, 0.01, (9, 7)), "size": (0.5, 0.5)}
    pose = (0.03, 0.02, 0.01), quat / np.linalg.norm(quat, axis=1, keepdims=True)
    state, system = bodies.scene(*pose, rng.normal(size=(6, 6)), **field)
    function = outcome(state, system, 10)
    assert_slopes(lambda x: function(jnp.append(x, 0)), np.ones(5), rtol=1e-4)


@pytest.mark.slow
def test_gradients_are_finite_where_shapes_are_upright_or_at_rest():
    pos = np.zeros((bodies.ENVS, 6, 3))
    pos[..., 2] = np.array([-0.2, -0.01, 0, 0.01, 0.02, 0.04, 0.08, 0.5] * 2)[:, None]
    state, system = bodies.scene(pos, gravity=0)
    state = bodies.pushed(state, np.repeat([[0, 0, 0], [0, 0, -10]], 8, axis=0))
    slopes = jax.grad(lambda *args: coupling.step(*args, 8).robot.qpos.sum(), (0, 1), allow_int=True)(
        state, system
    )
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(slopes) if x.dtype != jax.float0)

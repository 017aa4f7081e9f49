"""Whole steps with the general collider."""

import jax
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from tests.rigid.collision import shapes
from tests.rigid.collision.shapes import ALONG_X, UPRIGHT, YAWED

STACK = {"tile": (0.02, UPRIGHT), "coin": (0.06, UPRIGHT), "nut": (0.11, YAWED), "brick": (0.18, UPRIGHT)}


def settle(model, poses, steps=1000):
    system = rigid.load(model)
    state = rigid.step(rigid.make_state(system).replace(qpos=np.ravel(poses).astype("f")), system, steps)
    ps.check(state)
    return np.reshape(state.qpos, (-1, 7)), np.asarray(state.qvel)


def test_a_stack_of_flat_things_stands_still_in_float32():
    poses = np.array([[20 + 0.004 * k, 0, z, *quat] for k, (z, quat) in enumerate(STACK.values())])
    after, speeds = settle(shapes.model_of(STACK), poses)
    np.testing.assert_allclose(after[:, :3], poses[:, :3], atol=2e-3)
    assert abs(speeds).max() < 1e-3


@pytest.mark.slow
def test_everything_comes_to_rest_on_level_terrain():
    names = ["ball", "rod", "lentil", "coin", "brick", "rock", "nut", "tile"]
    places = [shapes.HILLS + np.array([0.4 * (k % 4) - 0.6, 0.5 * (k // 4) - 0.2, 0.13]) for k in range(8)]
    poses = np.array([[*place, *(ALONG_X if name == "rod" else YAWED)] for name, place in zip(names, places)])
    after, speeds = settle(shapes.rough_model(names, 0), poses, 2500)
    np.testing.assert_allclose(
        after[[0, 1, 2, 3, 4, 6, 7], 2] - 1.05, [0.05, 0.03, 0.03, 0.02, 0.04, 0.03, 0.02], atol=1e-3
    )
    assert abs(speeds).max() < 2e-2


@pytest.mark.slow
def test_steps_of_a_tumbling_pile_are_mujocos(x64):
    model = shapes.model_of(["ball", "rod", "egg", "can", "brick", "rock", "nut"])
    model.opt.tolerance = 1e-14
    data, before, expected = mujoco.MjData(model), [], []
    data.qpos = shapes.scattered(1, 7, [-0.05] * 3, [0.05] * 3)[0].ravel()
    data.qpos[2::7] = 0.15 + 0.22 * np.arange(7)
    for _ in range(600):
        before.append((data.qpos.copy(), data.qvel.copy()))
        mujoco.mj_step(model, data)
        expected.append(data.qvel.copy())
    system, (qpos, qvel) = rigid.load(model), map(np.array, zip(*before))
    after = rigid.step(rigid.make_state(system, 600).replace(qpos=qpos, qvel=qvel), system)
    errors = abs(after.qvel - np.array(expected)).max(axis=1) / abs(np.array(expected) - qvel).max(axis=1)
    assert np.quantile(errors, 0.95) < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("egg", "step", "rtol"), [(1, 1e-7, 1e-5), (0.13, 3e-4, 1e-2)], ids=["flat", "curved"]
)
def test_the_gradient_of_a_landing(x64, egg, step, rtol):
    """The search finds the normal of an ellipsoid on a mesh to 1e-5, which a small step would magnify."""
    model = shapes.model_of(["nut", "rock", "egg"])
    model.opt.tolerance = 1e-14
    system = rigid.load(model)
    poses = [[0, 0, 0.029, *UPRIGHT], [0.01, 0, 0.098, 1, 0.1, 0.2, 0], [egg, 0.01, 0.055, 1, 0.7, 0.1, 0]]
    state = rigid.make_state(system).replace(qpos=np.ravel(poses))
    weights = np.random.default_rng(0).normal(size=model.nv)

    def loss(speed, stretch):
        start = state.replace(qvel=state.qvel.at[8].set(speed).at[12].set(speed))
        return weights @ rigid.step(start, system.replace(geom_size=system.geom_size * stretch), 20).qvel

    expected = [(loss(-1 + x, 1 + y) - loss(-1 - x, 1 - y)) / (2 * step) for x, y in step * np.eye(2)]
    np.testing.assert_allclose(jax.grad(loss, (0, 1))(-1.0, 1.0), expected, rtol=rtol)

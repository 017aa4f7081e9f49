"""Tendons around spheres and cylinders, with their ends anywhere, against MuJoCo."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from pallas_sim.rigid.api import launch
from pallas_sim.rigid.smooth.kinematics import kinematics
from pallas_sim.rigid.smooth.tendons import measure_tendons
from tests.rigid.scenes import model_of

SIDES = {"none": None, "outside": "0.02 0.2 0.05", "inside": "0.02 0.01 0.03", "on the axis": "0 0 0.3"}


def obstacles():
    """A tendon for each shape and side, between two ends that slide freely."""
    slides = "".join(f'<joint type="slide" axis="{axis}"/>' for axis in ("1 0 0", "0 1 0", "0 0 1"))
    world = "".join(f'<body>{slides}<geom size="0.01"/><site name="{end}"/></body>' for end in "ab")
    world += "".join(f'<site name="{side}" pos="{pos}"/>' for side, pos in SIDES.items() if pos)
    tendons = ""
    for shape in ("sphere", "cylinder"):
        world += f'<geom name="{shape}" type="{shape}" size="0.1 0.1"/>'
        for side, pos in SIDES.items():
            geom = f'<geom geom="{shape}" sidesite="{side}"/>' if pos else f'<geom geom="{shape}"/>'
            tendons += f'<spatial><site site="a"/>{geom}<site site="b"/></spatial>'
    return model_of(world, f"<tendon>{tendons}</tendon>", '<option><flag contact="disable"/></option>')


def measure(item, system):
    qpos, qvel = item
    tendons = measure_tendons(system, kinematics(system, qpos), qpos, qvel)
    return tendons.length, tendons.velocity


def poses():
    rng = np.random.default_rng(0)
    return 0.15 * rng.normal(size=(600, 6)), rng.normal(size=(600, 6))


def by_mujoco(model, qpos, qvel):
    now, results = mujoco.MjData(model), []
    for now.qpos, now.qvel in zip(qpos, qvel):
        mujoco.mj_forward(model, now)
        results.append(np.array([now.ten_length, now.ten_velocity, now.ten_wrapnum]))
    return np.moveaxis(results, 1, 0)


@pytest.mark.parametrize("double", [True, False], ids=["float64", "float32"])
def test_lengths_and_speeds(double):
    model, (qpos, qvel) = obstacles(), poses()
    length, velocity, points = by_mujoco(model, qpos, qvel)
    assert ((points == 4).sum(axis=0) > 30).all()
    with jax.enable_x64(double):
        found = launch.run(measure, (jnp.asarray(qpos), jnp.asarray(qvel)), rigid.load(model))
    np.testing.assert_allclose(found[0], length, rtol=0, atol=1e-10 if double else 1e-6)
    # MuJoCo stops its search for an inside wrap at 1e-6 rad.
    np.testing.assert_allclose(found[1], velocity, rtol=0, atol=1e-5 if double else 1e-4)


def test_the_slope_of_a_length_is_its_speed_also_where_the_path_is_singular(x64):
    qpos, qvel = poses()
    singular = [[0.3, 0, 0, -0.2, 0, 0], [0.3, 0, 0, 0.2, 0, 0], [0, 0, 0.3, 0, 0, -0.2], [0] * 6, [0.2] * 6]
    qpos[: len(singular)] = singular
    system, weights = rigid.load(obstacles()), np.linspace(1, 2, 8)[None]

    def total(qpos):
        length, velocity = launch.run(measure, (qpos, jnp.asarray(qvel)), system)
        return jnp.sum(length * weights), jnp.sum(velocity * weights, axis=1)

    slopes, expected = jax.jit(jax.grad(total, has_aux=True))(qpos)
    assert np.isfinite(slopes).all()
    np.testing.assert_allclose((slopes * qvel).sum(axis=1)[5:], expected[5:], atol=1e-8)

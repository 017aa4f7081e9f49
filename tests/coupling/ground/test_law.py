"""The theory's published check values, and its integrals over each shape."""

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim.coupling.ground import law
from tests.coupling.ground.bodies import BOX, ENVS, GEOMS, SPHERE, exact_wrench, run, scene

HALF = 0.5**0.5
HEAVY = {"mass": 1e4, "gravity": 0}  # so that the ground cannot stop or turn them within a step


@pytest.mark.parametrize(
    ("normal", "heading", "stress"),
    [
        ((0, 0, -1), (0, 0, -1), (0, 0, 0.8758)),
        ((1, 0, 0), (1, 0, 0), (-0.1918, 0, 0.0746)),
        ((HALF, 0, -HALF), (1, 0, 0), (-0.3908, 0, 0.2795)),
        ((0.5, 0.5, -HALF), (1, 0, 0), (-0.3303, -0.1260, 0.2491)),
        ((0, 0, 1), (0, 0, 1), (0, 0, -0.1646)),
    ],
)
def test_an_element_has_the_check_values(normal, heading, stress):
    found = law.uncapped(jnp.array(normal, float), jnp.array(heading, float))
    np.testing.assert_allclose(found, stress, atol=1e-4)  # they have four decimals


def loads(state, system):
    return np.asarray(run(state, system, 1).load)[:, 1:] / 1e6


def test_a_sphere_that_is_pushed_down_has_the_check_values():
    radius, pos = 0.04, np.zeros((ENVS, 6, 3))
    pos[::2, :, 2] = radius / 2
    friction = np.tile([100, 100, 0.4, 0.4], 4)
    found = loads(*scene(pos, qvel=(0, 0, -1, 0, 0, 0), friction=friction, **HEAVY))[:4, SPHERE] / radius**3
    np.testing.assert_allclose(found[:, 2], [0.6974, 2.3675, 0.6601, 2.0209], rtol=0.01)
    np.testing.assert_allclose(np.delete(found, 2, axis=1), 0, atol=1e-5)


def test_the_force_is_the_same_at_any_speed_and_none_above_the_surface():
    qvel = np.zeros((ENVS, 6, 6))
    qvel[..., 2] = -np.geomspace(1e-3, 10, ENVS)[:, None]
    found = loads(*scene((0, 0, 0), qvel=qvel, friction=0, **HEAVY))
    np.testing.assert_allclose(found[:, BOX, 2], 0.8758 * 0.01 * 0.01, rtol=1e-3)
    assert not loads(*scene((0, 0, 0.0801), qvel=qvel, **HEAVY)).any()


def tumbling():
    rng = np.random.default_rng(0)
    pos = rng.uniform([-0.8, -0.8, -0.05], [0.8, 0.8, 0.01], (ENVS, 6, 3))
    quat = rng.normal(size=(ENVS, 6, 4))
    qvel = rng.normal(size=(ENVS, 6, 6)) * np.repeat([1, 10], 3)[None, None]
    return pos, quat / np.linalg.norm(quat, axis=-1, keepdims=True), qvel


def assert_integrals(found, pos, quat, qvel, **surface):
    """Errors are in units of the stress coefficient, which is 0.876 under a plate that sinks."""
    for geom, name in enumerate(GEOMS):
        cases = [
            exact_wrench(geom, pos[k, geom], quat[k, geom], qvel[k, geom], 0.4, **surface) for k in range(6)
        ]
        exact, weights = map(np.array, zip(*cases))
        errors = np.abs(found[:6, geom] - exact) / np.repeat([1, 0.05], 3)[None]  # 0.05 m is their size
        assert weights.sum() > 1e-4 and (errors.max(axis=1) <= 0.03 * weights + 1e-7).all(), name


def test_each_shape_meets_the_integral_over_its_surface():
    case = tumbling()
    assert_integrals(loads(*scene(*case, **HEAVY)), *case)


def test_float32_gives_the_same_load_far_from_the_origin():
    pos, quat, qvel = tumbling()
    far = loads(*scene(pos + np.array([[[3e4, -1e5, 2000]]]), quat, qvel, height=2000.0, **HEAVY))
    np.testing.assert_allclose(far, loads(*scene(pos, quat, qvel, **HEAVY)), atol=2e-8)  # of about 2e-4


@pytest.mark.slow
def test_each_shape_meets_that_integral_under_a_height_field():
    def surface(x, y):
        return 0.06 * np.sin(7 * x) * np.cos(5 * y) + 0.1 * x

    x, y = np.meshgrid(np.linspace(-1, 1.4, 161), np.linspace(-1.1, 0.9, 121))
    pos, quat, qvel = tumbling()
    pos[..., 2] += surface(pos[..., 0], pos[..., 1])
    field = {"height": surface(x, y), "size": (1.2, 1.0), "center": (0.2, -0.1)}
    assert_integrals(loads(*scene(pos, quat, qvel, **field, **HEAVY)), pos, quat, qvel, surface=surface)

"""Gradients against float64 differences, and at rest."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import mpm
from tests.mpm.scenes import RUBBER, SAND, block, floor
from tests.mpm.test_walls import sheet

slow = pytest.mark.slow
OTHERS = [
    RUBBER,
    mpm.MuI(2e5, 0.3, 1e-3, 2500.0),
    mpm.Fluid(1e5, 0.5),
    mpm.Snow(2e5, 0.2, compression=0.01, stretch=0.002, hardening=3.0),
]


def problem(material, wall, dim, speed):
    """A block that lands askew on a moving floor. Returns a loss, and all that it depends on."""
    axes = np.eye(dim)
    state, system = block(material, [wall], dim=dim, lower=0.0031 * speed, wall_friction=0.3)
    swirl = np.random.default_rng(0).normal(size=state.v.shape)
    given = {
        "state": {
            "r": state.r,
            "v": speed * jnp.asarray(0.05 * swirl + 0.4 * axes[0] - 0.7 * axes[-1]),
            "mass": state.mass,
        },
        "system": {name: getattr(system, name) for name in ("material", "gravity", "wall_friction", "dt")},
        "wall": {
            name: x
            for name in ("point", "normal", "vertices", "velocity")
            if (x := getattr(system.walls[0], name, None)) is not None
        },
    }

    def loss(given):
        changed = system.replace(**given["system"], walls=[system.walls[0].replace(**given["wall"])])
        final = mpm.step(state.replace(**given["state"]), changed, 60)
        return jnp.sum(final.r * swirl) + jnp.sum(final.r**2) * 10, final

    return loss, given


def assert_matches_differences(material, wall, dim):
    loss, given = problem(material, wall, dim, speed=1)
    slopes, final = jax.jit(jax.grad(loss, has_aux=True))(given)
    ps.check(final)
    value, (leaves, tree), rng = (
        jax.jit(lambda x: loss(x)[0]),
        jax.tree.flatten(given),
        np.random.default_rng(1),
    )
    for k, (path, slope) in enumerate(jax.tree.leaves_with_path(slopes)):
        nudge = 1e-8 * max(np.abs(leaves[k]).max(), 1e-3) * rng.normal(size=slope.shape)
        above, below = (
            value(tree.unflatten([*leaves[:k], leaves[k] + x, *leaves[k + 1 :]])) for x in (nudge, -nudge)
        )
        assert abs(above - below) > 1e-14, f"{path} has no effect"
        np.testing.assert_allclose(
            (slope * nudge).sum(), (above - below) / 2, rtol=1e-3, atol=1e-15, err_msg=str(path)
        )


def test_gradients_by_the_state_the_sand_and_a_wall(x64):
    assert_matches_differences(SAND, floor(velocity=[0.1, 0.05]), 2)


@slow
@pytest.mark.parametrize("material", OTHERS, ids=lambda x: type(x).__name__)
def test_gradients_of_the_other_materials(x64, material):
    assert_matches_differences(material, floor(), 2)


@slow
def test_gradients_by_a_mesh_in_three_dimensions(x64):
    assert_matches_differences(SAND, sheet(3, velocity=[0.1, 0, 0.05]), 3)


@slow
def test_default_precision_gives_the_same_gradient():
    def slopes():
        loss, given = problem(SAND, floor(velocity=[0.1, 0.05]), 2, speed=1)
        return jax.tree.leaves(jax.grad(loss, has_aux=True)(given)[0])

    with jax.enable_x64(True):
        exact = list(map(np.asarray, slopes()))
    for found, expected in zip(slopes(), exact):
        np.testing.assert_allclose(found, expected, atol=0.02 * np.abs(expected).max())


@slow
@pytest.mark.parametrize("gravity", [0.0, 9.81])
def test_gradients_are_finite_at_rest(gravity):
    materials = [SAND, SAND.replace(cohesion=0.0), *OTHERS]
    system = mpm.make_system(
        2e-4, [0, 0], [0.2, 0.2], 0.01, materials, [0, -gravity], [floor()], wall_friction=0.3
    )
    r, volume = mpm.fill(system, [0.02, 0], [0.14, 0.02])
    state = mpm.make_state(system, r, volume, 1500.0, material=np.arange(len(r)) // 16)

    def reach(v, system):
        return mpm.step(state.replace(v=v), system, 20).r[:, 0].sum()

    by_velocity, by_system = jax.grad(reach, (0, 1))(state.v, system)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves((by_velocity, by_system)))
    if not gravity:
        np.testing.assert_allclose(by_velocity[:, 0], 20 * 2e-4, rtol=1e-3)


@slow
def test_forward_mode_a_rollout_and_a_batch_agree_with_reverse_mode():
    state, system = block(SAND, [floor()], v=[0.3, -0.5], wall_friction=0.3)

    def reach(angle):
        changed = system.replace(material=SAND.replace(friction_angle=angle))
        return ps.rollout(mpm.step, state, changed, 40, 20)[1].r[..., 1].sum()

    angles = jnp.array([0.3, 0.5])
    batched = jax.grad(lambda x: jax.vmap(reach)(x).sum())(angles)
    np.testing.assert_allclose(batched[1], jax.jacfwd(reach)(angles[1]), rtol=1e-3)
    assert batched[1] > 0

"""The derivative of each contact against finite differences of the search."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim import rigid
from pallas_sim.kernels import loop
from pallas_sim.rigid.api import launch
from pallas_sim.rigid.collision import collide, touch_again
from pallas_sim.rigid.model.tables import CYLINDER, ELLIPSOID, geoms_of
from pallas_sim.rigid.smooth.kinematics import kinematics
from tests.rigid.collision import shapes
from tests.rigid.collision.shapes import CAPACITY, GEOMS, HILLS

pytestmark = pytest.mark.usefixtures("x64")
MODEL = shapes.rough_model(GEOMS)
PILES = shapes.scattered(512, len(GEOMS), [-0.3, -0.3, 0.02], [0.3, 0.3, 0.25])
ON_HILLS = shapes.scattered(512, len(GEOMS), HILLS + np.array([-1, -1, 0.1]), HILLS + np.array([1, 1, 0.16]))


def as_rows(touch):
    return jnp.concatenate([touch.dist[..., None], touch.pos, touch.normal], axis=-1)


def _again(qpos, system):
    poses = kinematics(system, qpos)
    found = collide(*jax.lax.stop_gradient((system, poses)), CAPACITY)

    def fill(k, rows):
        return rows.at[k].set(as_rows(touch_again(system, poses, found, k)))

    return loop(0, found.kept, fill, jnp.zeros((CAPACITY, 7)))


def changed(system, qpos, amounts):
    names = ("geom_size", "hfield_data", "hfield_size")
    leaves = {name: getattr(system, name) * (1 + x) for name, x in zip(names, amounts[1:])}
    return qpos + amounts[0], system.replace(**leaves)


@jax.jit
def slopes(system, qpos, way):
    still = jax.tree.map(jnp.zeros_like, way)
    return jax.jvp(lambda amounts: launch.run(_again, *changed(system, qpos, amounts)), (still,), (way,))


def differentiate(poses):
    system, qpos, rng = rigid.load(MODEL), poses.reshape(len(poses), -1), np.random.default_rng(1)
    way = [rng.normal(size=x.shape) for x in (qpos, system.geom_size, system.hfield_data, system.hfield_size)]

    def at(step):
        return jax.device_get(shapes.search(*changed(system, qpos, [step * x for x in way])))

    return system, at, *jax.device_get(slopes(system, qpos, way))


@pytest.mark.parametrize(
    "poses", [PILES, shapes.almost_square(PILES, 0.015), ON_HILLS], ids=["random", "almost square", "hills"]
)
def test_slopes_by_pose_and_size(poses):
    system, at, values, found = differentiate(poses)
    # The search gives the normal of a curved surface to about 1e-5, which sets the step and the tolerance.
    step = 1e-4
    (total, pair, _, touch), before, after = at(0), at(-step), at(step)
    used = np.arange(CAPACITY)[None] < total[:, None]
    np.testing.assert_allclose(values[used], as_rows(touch)[used], atol=1e-4)
    assert np.isfinite(found).all()

    low, here, high = (np.asarray(as_rows(x)) for x in (before[3], touch, after[3]))
    with np.errstate(all="ignore"):  # unused slots hold anything
        expected, bend = (high - low) / (2 * step), abs(high + low - 2 * here).max(axis=2) / step
        scale = 1 + abs(expected).max(axis=2)
        smooth = used & (before[1] == pair) & (after[1] == pair) & (bend < 0.01 * scale)
        close = abs(found - expected).max(axis=2) < 0.03 * scale
    kinds = MODEL.geom_type[geoms_of(system.topology.all_pairs)[np.where(used, pair, 0)]]
    assert smooth.sum() > 1000
    for kind in np.unique(kinds[smooth], axis=0):
        which = smooth & (kinds == kind[None, None]).all(axis=2)
        assert close[which].mean() > 0.97, (kind, close[which].mean(), which.sum())
    # The rest are so deep in a curved shape that the search is cut short. Their depth has its slope too.
    missed = smooth & ~close
    assert np.isin(kinds[missed], [ELLIPSOID, CYLINDER]).any(axis=1).all() and (here[missed, 0] < -0.01).all()
    assert (abs(found - expected)[missed, 0] < 0.03 * scale[missed]).all()


def test_slopes_are_finite_where_shapes_line_up_exactly():
    poses = shapes.almost_square(np.round(PILES * 10) / 10, 0.0)
    poses[::2, :, :3] += HILLS[None, None]
    found = differentiate(poses)[3]
    assert np.isfinite(found).all() and found.any()

"""`mjx.ray` against mj_ray."""

import functools

import jax
import numpy as np
import pytest

from pallas_sim import mjx
from tests.rigid.queries.sights import jumble, mj_rays, posed, random_rays, shaken


@pytest.mark.slow
def test_one_ray_meets_what_mj_ray_does():
    model = jumble(0)
    data = posed(model, model.qpos0)
    found = mjx.ray(mjx.put_model(model), mjx.put_data(model, data), [0.1, 0.2, 3], [0, 0, -2])
    np.testing.assert_allclose(found, mj_rays(model, data, [0.1, 0.2, 3], [0, 0, -2])[:2], rtol=1e-5)


def test_rays_with_filters_under_vmap():
    model, rng = jumble(0), np.random.default_rng(0)
    data, rays = [posed(model, x) for x in shaken(model, rng, 2)], random_rays(rng, (1000,))
    batch = jax.tree.map(lambda *x: np.stack(x), *(mjx.put_data(model, x) for x in data))
    ray = functools.partial(mjx.ray, geomgroup=(1, 0, 1, 1, 0, 0), bodyexclude=3)
    many = jax.vmap(jax.vmap(ray, (None, None, 0, 0)), (None, 0, None, None))
    for own, dist, geom in zip(data, *jax.jit(many)(mjx.put_model(model), batch, *rays)):
        expected = mj_rays(model, own, *rays, groups=(0, 2, 3), exclude=3)
        np.testing.assert_array_equal(geom, expected[1])
        np.testing.assert_allclose(dist, expected[0], rtol=1e-4, atol=1e-5)

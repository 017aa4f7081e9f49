"""The tree of boxes, against trying every face."""

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.geometry.box_tree import box_tree, z_order


@pytest.mark.parametrize(("count", "first", "stop"), [(1, 0, 1), (64, 0, 64), (600, 61, 515), (9, 4, 4)])
def test_a_walk_visits_the_faces_whose_boxes_hold_a_point(count, first, stop):
    rng = np.random.default_rng(count)
    corners = (rng.uniform(size=(count, 1, 3)) + rng.normal(0, 0.2, (count, 3, 3))).astype(np.float32)
    corners = corners[z_order(corners)]
    points = np.concatenate([corners[:5].mean(1), rng.uniform(size=(30, 3)).astype(np.float32)])

    def visits(point):
        def holds(lower, upper, _):
            return ((lower <= point) & (point <= upper)).all()

        span = np.int32(first), np.int32(stop)
        return box_tree(corners).walk(*span, holds, lambda k, n: n.at[k].add(1), jnp.zeros(count, int))

    expected = ((corners.min(1) <= points[:, None]) & (points[:, None] <= corners.max(1))).all(-1)
    expected[:, :first] = expected[:, stop:] = False
    np.testing.assert_array_equal(ps.kernel(visits, 0)(points), expected)

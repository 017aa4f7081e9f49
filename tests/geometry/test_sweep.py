"""Sweep and prune inside one item, against trying every pair."""

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.geometry.sweep import over_overlaps, sorting_network


@pytest.mark.parametrize("count", [2, 3, 7, 16, 17, 100, 257])
def test_the_network_sorts(count):
    keys = np.random.default_rng(count).integers(0, count, (count, 200))
    expected = np.sort(keys, axis=0)
    for i, j in sorting_network(count):
        keys[[i, j]] = np.sort(keys[[i, j]], axis=0)
    np.testing.assert_array_equal(keys, expected)


def test_each_overlap_is_visited_once():
    rng = np.random.default_rng(0)
    centers = rng.integers(0, [40, 8, 8], (20, 50, 3)).astype(np.float32) / 4  # exact, with many ties
    centers[10:] = centers[10:, :, ::-1]
    radii = rng.integers(1, 4, (20, 50)).astype(np.float32) / 4

    def visits(centers, radii):
        return over_overlaps(centers, radii, lambda i, j, n: n.at[i, j].add(1), jnp.zeros((50, 50), int))

    found = np.asarray(ps.kernel(visits, (0, 0))(centers, radii))
    squares = ((centers[:, :, None] - centers[:, None]) ** 2).sum(-1)
    expected = (squares <= (radii[:, :, None] + radii[:, None]) ** 2) & ~np.eye(50, dtype=bool)
    np.testing.assert_array_equal(found + found.transpose(0, 2, 1), expected)

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim.geometry.cells import Cells


def cells(width):
    return Cells(origin=jnp.zeros(2), per_length=jnp.ones(2), shape=jnp.array([width, 6], jnp.int32))


def test_cells_fold_as_integers_do():
    """With a division that is a reciprocal and a product, as on a GPU, 41, 47 and 55 once went wrong."""
    x = np.arange(-700, 700)
    r = jnp.asarray(np.stack([x + 0.5, 0 * x + 7.5], 1))
    keys = jax.jit(jax.vmap(jax.vmap(Cells.key, (None, 0)), (0, None)))
    widths = np.arange(1, 300)
    found = keys(jax.vmap(cells)(widths), r)
    np.testing.assert_array_equal(found, widths[:, None] + x[None] % widths[:, None])


def test_no_float_is_divided_on_the_way_to_a_key():
    assert " div " not in str(jax.make_jaxpr(Cells.key)(cells(47), jnp.zeros(2)))


def test_a_runaway_grain_has_a_key_in_the_table():
    for x in (1e30, -np.inf, np.nan):
        assert 0 <= cells(47).key(jnp.array([x, x])) < 47 * 6

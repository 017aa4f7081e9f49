"""`indexed` arrays mean what plain ones do, and trace to bare slices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import ds

import pallas_sim as ps
from pallas_sim.kernels import (
    Records,
    choose,
    indexed,
    loop_while,
    over,
    over_numbered,
    plain,
    row,
    when,
    with_row,
)

X = np.arange(60, dtype=np.float32).reshape(4, 5, 3)
BLOCKS = {
    "row": lambda i: i,
    "entry": lambda i: (i, i + 1, 2),
    "fixed_first": lambda i: (3, i),
    "run": lambda i: ds(i, 2),
    "run_in_row": lambda i: (i, ds(i + 1, 3)),
}
OTHERS = {"last": lambda i: -1, "slice": lambda i: (i, slice(1, 3)), "many": lambda i: jnp.array([0, 3]) * i}
USES = {
    "read": lambda x, key: x[key],
    "set": lambda x, key: x.at[key].set(-2 * x[key]),
    "fill": lambda x, key: x.at[key].set(7),
    "add": lambda x, key: x.at[key].add(x[key]),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("key", BLOCKS | OTHERS)
def test_indexing_agrees_with_jax(key, use):
    x, key_at = jnp.asarray(X), (BLOCKS | OTHERS)[key]
    expected = USES[use](x, key_at(1))  # outside a trace, JAX 0.11.2 cannot start a run at an array
    np.testing.assert_array_equal(plain(USES[use](indexed(x), key_at(jnp.int32(1)))), expected, strict=True)


@pytest.mark.parametrize("use", ["read", "set", "add"])
@pytest.mark.parametrize("key", BLOCKS)
def test_a_block_needs_no_wrap_around_and_no_scatter(key, use):
    jaxpr = jax.make_jaxpr(lambda x, i: USES[use](indexed(x), BLOCKS[key](i)))(X, np.int32(1))
    moves = {eqn.primitive.name for eqn in jaxpr.eqns} - {"add", "mul", "squeeze", "broadcast_in_dim"}
    assert moves == ({"dynamic_slice"} if use == "read" else {"dynamic_slice", "dynamic_update_slice"})


def test_arithmetic_gives_plain_arrays():
    def formula(x):
        return jnp.where(x > 3, X * x - 2 / (1 + x), -x) + jnp.stack([x, abs(x)]).sum(0) + x.sum()

    result = formula(indexed(jnp.asarray(X)))
    assert isinstance(result, jax.Array)
    np.testing.assert_array_equal(result, formula(jnp.asarray(X)))


def test_a_table_and_what_follows_from_it_take_traced_indices():
    parents = indexed(np.array([0, 0, 1, 2], np.int32))
    grandparents = parents[parents] + 10
    assert jax.jit(lambda i: (parents[i], grandparents[i]))(3) == (2, 11)
    assert isinstance(parents.max(), np.int32)


def test_rows_of_a_pytree():
    arrays = {"plain": jnp.asarray(X), "indexed": indexed(jnp.arange(4))}
    changed = plain(with_row(arrays, 0, row(arrays, jnp.int32(2))))
    np.testing.assert_array_equal(changed["plain"], X[[2, 1, 2, 3]])
    np.testing.assert_array_equal(changed["indexed"], [2, 1, 2, 3])


class Edge(NamedTuple):
    child: int
    parent: int


EDGES = Records.of(Edge, [Edge(child=3, parent=1), Edge(child=2, parent=1), Edge(child=1, parent=0)])


def test_records_by_row_and_by_column():
    same = Records.from_columns(Edge(child=np.array([3, 2]), parent=1)) + EDGES.select(np.array([2]))
    assert list(same) == list(EDGES)
    np.testing.assert_array_equal(EDGES.select(EDGES.columns.parent == 1).columns.child, [3, 2])
    assert jax.jit(lambda k: EDGES[k])(1) == Edge(child=2, parent=1)


def test_a_kernel_sums_up_a_tree_and_has_its_gradient():
    @ps.kernel
    def subtrees(mass):
        mass = over(EDGES, lambda edge, mass: mass.at[edge.parent].add(mass[edge.child]), mass)
        return over_numbered(EDGES, lambda k, edge, out: out.at[k].set(mass[edge.parent]), jnp.zeros(3))

    mass = jnp.array([[1.0, 2, 4, 8], [0, 1, 0, 1]])
    assert isinstance(subtrees(mass), jax.Array)
    np.testing.assert_array_equal(subtrees(mass), [[14, 14, 15], [2, 2, 2]])
    np.testing.assert_array_equal(jax.grad(lambda mass: subtrees(mass).sum())(mass), [[1, 3, 3, 3]] * 2)


def test_a_carry_may_go_in_plain_and_come_back_indexed():
    def count_down(x):
        x = when(x[0] > 0, lambda x: x.at[1].set(5), x)
        return loop_while(lambda x: x[0] > 0, lambda x: choose(x[0] > 1, x.at[0].add(-1), 0 * x - x[1]), x)

    np.testing.assert_array_equal(jax.jit(count_down)(jnp.array([3, 0])), [-5, -5])

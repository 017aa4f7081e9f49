"""Loops for rewrites: unrolled where the data fits in registers, and compact elsewhere."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.kernels.compiler.long_sums import SHORT, block_size

_UNROLLED_TERMS = 9
_UNROLLED_ELEMENTS = 4  # of a long formula


def row_at(x: Array, k: Any) -> Array:
    return lax.dynamic_index_in_dim(x, k, keepdims=False, allow_negative_indices=False)


def with_row_at(x: Array, k: Any, row: Any) -> Array:
    return lax.dynamic_update_index_in_dim(x, row, k, 0, allow_negative_indices=False)


def loop(start: Any, stop: Any, body: Callable[[Any, Any], Any], state: Any, unroll: bool) -> Any:
    """`lax.fori_loop`. Unrolled, its counter is a Python integer that inner loops may take as a bound."""
    if not unroll:
        return lax.fori_loop(jnp.int32(start), jnp.int32(stop), body, state)
    for k in range(start, stop):
        state = body(k, state)
    return state


def combined(
    term: Callable[[Any], Any], count: int, combine: Callable[[Any, Any], Any], identity: Any
) -> Any:
    """`term(0)` to `term(count - 1)` under an associative `combine`: in order, and many of them in blocks."""
    if count <= SHORT:
        return loop(0, count, lambda k, total: combine(total, term(k)), identity, count <= _UNROLLED_TERMS)
    size = block_size(count)
    whole, rest = divmod(count, size)

    def block(first: Any, terms: int) -> Any:
        return combined(lambda k: term(first + k), terms, combine, identity)

    total = loop(0, whole, lambda i, total: combine(total, block(i * size, size)), identity, unroll=False)
    return combine(total, block(whole * size, rest)) if rest else total


def each_element(f: Callable[..., Any], *xs: Array) -> Any:
    """A long elementwise formula in one loop, so that its intermediate values never reach memory."""
    arrays = jnp.broadcast_arrays(*xs)
    if arrays[0].size <= _UNROLLED_ELEMENTS:
        return f(*arrays)
    results = lax.map(lambda scalars: f(*scalars), [x.ravel() for x in arrays])
    return jax.tree.map(lambda x: x.reshape(arrays[0].shape), results)

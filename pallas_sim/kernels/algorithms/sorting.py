"""A stable sort of items into numbered bins."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.kernels.blocks.call import pallas_call
from pallas_sim.kernels.compiler.vectorise import repeat
from pallas_sim.kernels.targets import backends


class Binned(NamedTuple):
    order: jax.Array  # (n,) the item at each sorted position
    rank: jax.Array  # (n,) the sorted position of each item
    starts: jax.Array  # (bins + 1,) bin b holds the positions from starts[b] up to starts[b + 1]


def sort_into_bins(keys: jax.Array, bins: int) -> Binned:
    """Sorts int32 keys that lie in range(bins). Every back end gives the same result."""
    general = functools.partial(_by_comparison, bins=bins)
    if backends.requested("auto") not in ("auto", "cpu"):
        return general(keys)
    # XLA's comparison sort is about twenty times slower than counting on a CPU.
    return lax.platform_dependent(keys, cpu=functools.partial(_by_counting, bins=bins), default=general)


def inverse(order: jax.Array) -> jax.Array:
    """The inverse of a permutation."""
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)


def _by_comparison(keys: jax.Array, bins: int) -> Binned:
    _, order = lax.sort_key_val(keys, jnp.arange(len(keys), dtype=jnp.int32))
    # Counting takes one pass over the bins, where a binary search for each would take twenty.
    counts = jnp.zeros(bins + 1, jnp.int32).at[keys + 1].add(1)
    return Binned(order=order, rank=inverse(order), starts=lax.cumsum(counts))


def _by_counting(keys: jax.Array, bins: int) -> Binned:
    count, zero = len(keys), np.int32(0)

    def counting_sort(keys: jax.Array, out: Any) -> None:
        def clear(b: jax.Array, _: None) -> None:
            out.starts[b] = zero

        def tally(i: jax.Array, _: None) -> None:
            out.starts[keys[i]] += 1

        def accumulate(b: jax.Array, total: jax.Array) -> jax.Array:
            total = out.starts[b] = total + out.starts[b]
            return total

        def place(t: jax.Array, _: None) -> None:  # backwards, so that each bin's end moves down to its start
            i = count - 1 - t
            position = out.starts[keys[i]] = out.starts[keys[i]] - 1
            out.order[position], out.rank[i] = i, position

        repeat(bins + 1, clear, None)
        repeat(count, tally, None)
        repeat(bins + 1, accumulate, zero)
        repeat(count, place, None)

    shapes = Binned(*(jax.ShapeDtypeStruct((size,), jnp.int32) for size in (count, count, bins + 1)))  # type: ignore[arg-type]
    return pallas_call(counting_sort, shapes)(keys)

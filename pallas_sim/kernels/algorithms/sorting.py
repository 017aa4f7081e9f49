"""A stable sort of items into numbered bins."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.kernels.blocks.call import pallas_call
from pallas_sim.kernels.compiler.vectorise import repeat
from pallas_sim.kernels.items.arguments import is_size
from pallas_sim.kernels.targets import backends


class Binned(NamedTuple):
    """Items in the order of their bins.

    Attributes:
        order: (n,) the item at each sorted position.
        rank: (n,) the sorted position of each item.
        starts: (bins + 1,) bin `b` holds the positions from `starts[b]` up to `starts[b + 1]`.
    """

    order: jax.Array
    rank: jax.Array
    starts: jax.Array


def sort_into_bins(keys: jax.Array, bins: int) -> Binned:
    """Sorts items by their bins, in linear time on a CPU. Items of one bin keep their order.

    Args:
        keys: (n,) integers: each item's bin. An item whose key is outside `range(bins)` is in no bin, and
            is sorted to the end, from `starts[bins]` on.
        bins: how many bins there are. It is static.

    Returns:
        The order, its inverse, and where each bin starts. Every back end gives the same.
    """
    keys = jnp.asarray(keys)
    if keys.ndim != 1 or not jnp.issubdtype(keys.dtype, jnp.integer):
        raise TypeError(f"keys is {keys.dtype}{list(keys.shape)} but must hold one integer for each item")
    if not is_size(bins):
        raise ValueError(f"bins is {bins!r} but must be a whole number, and static under jit")
    keys = keys.astype(jnp.int32) if keys.dtype.itemsize < 4 else keys
    keys = jnp.where((keys >= 0) & (keys < bins), keys, bins).astype(jnp.int32)
    general = functools.partial(_by_comparison, bins=bins)
    if not len(keys) or backends.requested("auto") not in ("auto", "cpu"):
        return general(keys)
    # XLA's comparison sort is about twenty times slower than counting on a CPU.
    return lax.platform_dependent(keys, cpu=functools.partial(_by_counting, bins=bins), default=general)


def inverse(order: jax.Array) -> jax.Array:
    """The inverse of a permutation."""
    return jnp.zeros_like(order).at[order].set(jnp.arange(len(order), dtype=order.dtype), unique_indices=True)


def _by_comparison(keys: jax.Array, bins: int) -> Binned:
    _, order = lax.sort_key_val(keys, jnp.arange(len(keys), dtype=jnp.int32))
    # Counting takes one pass over the bins, where a binary search for each would take twenty.
    counts = jnp.zeros(bins + 1, jnp.int32).at[keys + 1].add(1, mode="drop")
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

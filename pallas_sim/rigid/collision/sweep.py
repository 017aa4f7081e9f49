"""Sweep and prune: finds the bounding spheres that overlap among many, without trying every pair.

The spheres are sorted along the axis on which they are most spread, by a sorting network, whose steps are
the same in every environment. Each is then tried only against those that start before it ends.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.colliders.boxes import largest
from pallas_sim.geometry.vectors import dot
from pallas_sim.kernels import Index, choose, get, get_all, loop, over, put, put_all, when
from pallas_sim.rigid.collision.broad_phase import Bounds
from pallas_sim.rigid.model.tables import Table, table

T = TypeVar("T")


def sorting_network(count: int) -> Table:
    """(n, 2): the comparisons of Batcher's merge exchange, as in Knuth's algorithm 5.2.2 M."""
    each, steps = np.arange(count), []
    powers = [1 << k for k in reversed(range((count - 1).bit_length()))]
    for p in powers:
        for distance, bit in [(p, 0), *((q - p, p) for q in powers if q > p)]:
            low = each[(each & p == bit) & (each + distance < count)]
            steps.append(np.column_stack([low, low + distance]))
    return table(np.concatenate(steps))


def _widest_axis(bounds: Bounds, geoms: Table) -> Array:
    def gather(geom: Index, sums: Array) -> Array:
        offset = get(bounds.centers, geom) - get(bounds.centers, geoms[0])
        return sums + jnp.stack([offset, offset**2])

    total, squares = over(geoms, gather, jnp.zeros((2, 3), bounds.centers.dtype))
    return largest(squares - total**2 / len(geoms))


def over_overlaps(bounds: Bounds, geoms: Table, visit: Callable[[Index, Index, T], T], carry: T) -> T:
    """Runs `carry = visit(i, j, carry)` once for each two positions in `geoms` whose spheres overlap."""
    count, axis, dtype = len(geoms), _widest_axis(bounds, geoms), bounds.centers.dtype
    Keys = tuple[Array, Array]  # where each sphere starts, and its position in `geoms`

    def sphere(k: Index) -> Array:
        return jnp.append(*get_all((bounds.centers, bounds.radii), get(geoms, k)))

    def enter(k: Index, keys: Keys) -> Keys:
        return put_all(keys, (dot(sphere(k)[:3], axis) - sphere(k)[3], k), k)

    def exchange(i: Index, j: Index, keys: Keys) -> Keys:
        first, second = get_all(keys, i), get_all(keys, j)
        first, second = choose(second[0] < first[0], (second, first), (first, second))
        return put_all(put_all(keys, first, i), second, j)

    keys = loop(0, count, enter, (lax.empty((count,), dtype), lax.empty((count,), jnp.int32)))
    starts, order = over(sorting_network(count), exchange, keys)
    spheres = loop(0, count, lambda k, out: put(out, sphere(get(order, k)), k), lax.empty((count, 4), dtype))

    def sweep(i: Index, carry: T) -> T:
        own = get(spheres, i)
        end = dot(own[:3], axis) + own[3]

        def meet(state: tuple[Index, T]) -> tuple[Index, T]:
            j, other = state[0], get(spheres, state[0])
            near = dot(other[:3] - own[:3], other[:3] - own[:3]) <= (own[3] + other[3]) ** 2
            return j + 1, when(near, lambda carry: visit(get(order, i), get(order, j), carry), state[1])

        return lax.while_loop(
            lambda state: (state[0] < count) & (get(starts, state[0]) <= end), meet, (i + 1, carry)
        )[1]

    return loop(0, count - 1, sweep, carry)

"""Cell lists for grains of very different sizes: each class of size has cells that fit it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels import builtin_kernel, row, sort_into_bins
from pallas_sim.particles.model.types import System
from pallas_sim.particles.neighbors.cells import Cells, laid_out
from pallas_sim.pytree import Struct, static

_CELLS_PER_GRAIN = 6  # over all levels


class Levels(Struct):
    cells: Cells  # with a leading axis of levels, the smallest grains first
    shortfall: Array  # (levels,) by how much each level's reach is less than the largest grain's
    starts: Array  # the first slot of each entry, level after level
    entries: int = static()  # of each level

    def visit(self, slot: Array, r: Array, reach: Array, consider: Callable[..., Any], found: Any) -> Any:
        """Considers, at each level, the cells that hold grains which can be within reach."""

        def level(k: Array, found: Any) -> Any:
            first = k * self.entries
            return lax.cond(
                row(self.starts, first + self.entries) > row(self.starts, first),
                lambda: self._visit(
                    row(self.cells, k), first, r, reach - row(self.shortfall, k), consider, found
                ),
                lambda: found,
            )

        return lax.fori_loop(np.int32(0), np.int32(len(self.shortfall)), level, found)

    def _visit(self, cells: Cells, first: Array, r: Array, reach: Array, consider: Any, found: Any) -> Any:
        low, across = cells._place(r - reach), cells.shape[0]
        ends = [jnp.floor((x - cells.origin) / cells.width) for x in (r - reach, r + reach)]
        span = jnp.minimum(ends[1] - ends[0] + 1, cells.shape).astype(jnp.int32)  # no entry is visited twice

        def line(here: Array, found: Any) -> Any:
            """Along x the grains are one run of slots, or two at a seam."""
            base = first + cells._entry(here.at[0].set(0))
            start, end = row(self.starts, base + low[0]), low[0] + span[0]
            length = row(self.starts, base + jnp.minimum(end, across)) - start
            other, stop = lax.cond(
                end > across,
                lambda: (row(self.starts, base), row(self.starts, base + end - across)),
                lambda: (start, start),
            )

            def candidate(t: Array, found: Any) -> Any:
                return consider(jnp.where(t < length, start + t, other + (t - length)), True, found)

            return lax.fori_loop(np.int32(0), length + stop - other, candidate, found)

        def along(axis: int, here: Array, found: Any) -> Any:
            def layer(k: Array, found: Any) -> Any:
                place = low[axis] + k
                place = jnp.where(place >= cells.shape[axis], place - cells.shape[axis], place)
                return along(axis - 1, here.at[axis].set(place), found)

            return lax.fori_loop(np.int32(0), span[axis], layer, found) if axis else line(here, found)

        return along(len(r) - 1, low, found)


def _key(r: Array, level: Array, cells: Cells, entries: int) -> Array:
    count = len(cells.width)
    own = row(cells, jnp.minimum(level, count - 1))
    return level * entries + jnp.where(level < count, own._entry(own._place(r)), 0)


_keys = builtin_kernel(_key, (0, 0, None, None))


def prepare(
    r: Array, rad: Array, present: Array, count: int, widening: Any, system: System
) -> tuple[Array, Array, Levels]:
    """The grains in order of level and cell, with those not `present` last; its inverse; and the tables."""
    largest, smallest = rad.max(), rad.min()
    bounds = smallest * (largest / smallest) ** (np.arange(1, count, dtype=rad.dtype) / count)
    level = jnp.where(present, (rad[:, None] > bounds[None]).sum(1, dtype=jnp.int32), count)
    tops = jnp.where(level[None] == np.arange(count)[:, None], rad[None], smallest).max(1)
    # Measured from one of them, so that grains on both sides of a seam count as close.
    first, period = r[present.argmax()], jnp.where(np.array(system.periodic), system.box_length, np.inf)[None]
    offsets = r - first[None]
    offsets -= system.box_length[None] * jnp.round(offsets / period)
    spread = jnp.ptp(jnp.where(present[:, None], offsets, 0), 0)
    entries = min(4, max(2, _CELLS_PER_GRAIN // count)) * len(r) + 64
    # Most who look among the larger grains are small, and reach little further than one large radius.
    widths = (tops + jnp.where(np.arange(count) == 0, tops, 0) + system.skin) * widening
    cells = jax.vmap(lambda width: laid_out(spread, width, entries, system))(widths)
    order, rank, starts = sort_into_bins(_keys(r, level, cells, entries), count * entries + 1)
    return order, rank, Levels(cells, (largest - tops) * widening, starts, entries)

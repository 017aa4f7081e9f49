"""Cell lists for grains of very different sizes: each class of size has cells that fit it."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.cells import Cells, Region, laid_out
from pallas_sim.geometry.sweep import Consider
from pallas_sim.kernels import builtin_kernel, row, sort_into_bins
from pallas_sim.pytree import Struct, static

T = TypeVar("T")
_CELLS_PER_GRAIN = 6  # over all levels


class Levels(Struct):
    cells: Cells  # with a leading axis of levels, the smallest grains first
    shortfall: Array  # (levels,) by how much each level's reach is less than the largest grain's
    starts: Array  # the first slot of each entry, level after level
    entries: int = static()  # of each level

    def visit(self, slot: Array, r: Array, reach: Array, consider: Consider, found: T) -> T:
        """Considers, at each level, the cells that hold grains which can be within reach."""

        def level(k: Array, found: T) -> T:
            first = k * self.entries
            return lax.cond(
                row(self.starts, first + self.entries) > row(self.starts, first),
                lambda: self._visit(
                    row(self.cells, k), first, r, reach - row(self.shortfall, k), consider, found
                ),
                lambda: found,
            )

        return lax.fori_loop(np.int32(0), np.int32(len(self.shortfall)), level, found)

    def _visit(self, cells: Cells, first: Array, r: Array, reach: Array, consider: Consider, found: T) -> T:
        lowest = cells.cell(r - reach)
        span = jnp.minimum(cells.cell(r + reach) - lowest + 1, cells.shape)  # no entry is visited twice
        low, across = cells.folded(lowest), cells.shape[0]

        def line(here: Array, found: T) -> T:
            """Along x the grains are one run of slots, or two at a seam."""
            base = first + cells.entry(here.at[0].set(0))
            start, end = row(self.starts, base + low[0]), low[0] + span[0]
            length = row(self.starts, base + jnp.minimum(end, across)) - start
            other, stop = lax.cond(
                end > across,
                lambda: (row(self.starts, base), row(self.starts, base + end - across)),
                lambda: (start, start),
            )

            def candidate(t: Array, found: T) -> T:
                return consider(jnp.where(t < length, start + t, other + (t - length)), True, found)

            return lax.fori_loop(np.int32(0), length + stop - other, candidate, found)

        def along(axis: int, here: Array, found: T) -> T:
            def layer(k: Array, found: T) -> T:
                place = low[axis] + k
                place = jnp.where(place >= cells.shape[axis], place - cells.shape[axis], place)
                return along(axis - 1, here.at[axis].set(place), found)

            return lax.fori_loop(np.int32(0), span[axis], layer, found) if axis else line(here, found)

        return along(len(r) - 1, low, found)


def _key(r: Array, level: Array, cells: Cells, entries: int) -> Array:
    count = len(cells.shape)
    own = row(cells, jnp.minimum(level, count - 1))
    return level * entries + jnp.where(level < count, own.key(r), 0)


_keys = builtin_kernel(_key, (0, 0, None, None))


def _spread(r: Array, present: Array, region: Region) -> Array:
    """Measured from one of the grains, so that those on both sides of a seam count as close."""
    offsets = r - r[present.argmax()][None]
    laps = jnp.where(np.array([region.periodic]), jnp.round(offsets / region.length[None]), 0)
    return jnp.ptp(jnp.where(present[:, None], offsets - laps * region.length[None], 0), 0)


def prepare(
    r: Array, rad: Array, present: Array, count: int, skin: Array, widening: Array | float, region: Region
) -> tuple[Array, Array, Levels]:
    """The grains in order of level and cell, with those not `present` last; its inverse; and the tables."""
    largest, smallest = rad.max(), rad.min()
    bounds = smallest * (largest / smallest) ** (np.arange(1, count, dtype=rad.dtype) / count)
    level = jnp.where(present, (rad[:, None] > bounds[None]).sum(1, dtype=jnp.int32), count)
    tops = jnp.where(level[None] == np.arange(count)[:, None], rad[None], smallest).max(1)
    spread = _spread(r, present, region)
    entries = min(4, max(2, _CELLS_PER_GRAIN // count)) * len(r) + 64
    # Most who look among the larger grains are small, and reach little further than one large radius.
    widths = (tops + jnp.where(np.arange(count) == 0, tops, 0) + skin) * widening
    cells = jax.vmap(lambda width: laid_out(spread, width, entries, region))(widths)
    order, rank, starts = sort_into_bins(_keys(r, level, cells, entries), count * entries + 1)
    return (
        order,
        rank,
        Levels(cells=cells, shortfall=(largest - tops) * widening, starts=starts, entries=entries),
    )

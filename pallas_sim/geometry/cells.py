"""Cell lists. Space folds onto a table of bounded size, so cells stay small however far points spread.

Cells are counted and folded in integers: where division is approximate, floor(47 / 47) can be 0.
"""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.sweep import Consider
from pallas_sim.kernels import builtin_kernel, row, sort_into_bins
from pallas_sim.pytree import Struct, static

T = TypeVar("T")
_CELLS_PER_POINT = 4
_MOST_CELLS = 2**29  # along an axis, either way, so that a difference of two fits int32


class Region(Struct):
    """The space that a search covers."""

    origin: Array  # (d,) from which cells are counted
    length: Array  # (d,) the period, along periodic axes
    periodic: tuple[bool, ...] = static()

    @property
    def period(self) -> Array:
        return jnp.where(np.array(self.periodic), self.length, 0)

    def nearest(self, offset: Array) -> Array:
        """The shortest of an offset's periodic images."""
        sides = zip(offset, self.length, self.periodic)
        return jnp.stack([x - side * jnp.round(x * (1 / side)) if wraps else x for x, side, wraps in sides])


def _whole(x: Array) -> Array:
    """Rounded down. Whatever is out of range, NaN too, becomes some number within it."""
    return jnp.clip(jnp.floor(x).astype(jnp.int32), -_MOST_CELLS, _MOST_CELLS)


class Cells(Struct):
    origin: Array  # (d,)
    per_length: Array  # (d,) one over the width of a cell, which is at least the longest reach
    shape: Array  # (d,) int32 extent of the table; cells that far apart share an entry
    starts: Array | None = None  # the first slot of each entry

    def cell(self, r: Array) -> Array:
        return _whole((r - self.origin) * self.per_length)

    def folded(self, cell: Array) -> Array:
        """A cell's place in the table."""
        place = lax.rem(cell, self.shape)
        return jnp.where(place < 0, place + self.shape, place)

    def entry(self, place: Array) -> Array:
        entry = place[-1]
        for axis in reversed(range(len(place) - 1)):
            entry = entry * self.shape[axis] + place[axis]
        return entry

    def key(self, r: Array) -> Array:
        return self.entry(self.folded(self.cell(r)))

    def visit(self, slot: Array, r: Array, reach: Array, consider: Consider, found: T) -> T:
        """Considers the cells around `r`. Along x their points are one run of slots, or two at a seam."""
        span = jnp.minimum(self.shape, 3)  # a table under three cells wide must not be visited twice
        low = jnp.where(self.shape > 3, self.folded(self.cell(r)) - 1, 0)
        first, end, across = low[0], low[0] + span[0], self.shape[0]

        def run(start: Array, stop: Array) -> tuple[Array, Array]:
            return row(self.starts, start), row(self.starts, stop) - row(self.starts, start)

        def line(k: Array, found: T) -> T:
            here = low + jnp.stack([0 * k, lax.rem(k, span[1]), lax.div(k, span[1])][: len(r)])
            here = jnp.where(
                here < 0, here + self.shape, jnp.where(here >= self.shape, here - self.shape, here)
            )
            base = self.entry(here.at[0].set(0))
            start, length = run(base + jnp.maximum(first, 0), base + jnp.minimum(end, across))
            seam = base + jnp.where(first < 0, across - 1, 0)
            at_seam = (first < 0) | (end > across)
            other, extra = lax.cond(at_seam, lambda: run(seam, seam + 1), lambda: (start, 0 * length))

            def candidate(t: Array, found: T) -> T:
                return consider(jnp.where(t < length, start + t, other + (t - length)), True, found)

            return lax.fori_loop(np.int32(0), length + extra, candidate, found)

        return lax.fori_loop(np.int32(0), jnp.prod(span[1:], dtype=jnp.int32), line, found)


def _fitted(wanted: Array, entries: int) -> Array:
    """The table's extent: as wanted, but from the shortest axis on no more than a fair share of the room."""
    room = jnp.int32(entries)
    for k, axis in enumerate(jnp.argsort(wanted)):
        root = 0.999 * room.astype(jnp.float32) ** (1 / (len(wanted) - k))
        wanted = wanted.at[axis].min(jnp.clip(_whole(root), 1, room))
        room //= wanted[axis]
    return wanted


def laid_out(spread: Array, reach: Array, entries: int, region: Region) -> Cells:
    """Cells no narrower than `reach`, for points that are `spread` so far along each axis."""
    periodic = np.array(region.periodic)
    occupied = spread + 2 * reach
    extent = jnp.where(periodic, region.length, occupied)
    # Neither of these two quotients has to be exact: any smaller counts would serve as well.
    most = jnp.maximum(_whole(extent / reach * (1 - 4 * np.finfo(extent.dtype).eps)), 1)
    laps = jnp.maximum(_whole(extent / occupied), 1)  # of a box that is mostly empty
    shape = _fitted(jnp.clip(most // laps, 1, entries), entries)
    # Along a periodic axis the table must fit into the box a whole number of times.
    count = shape * jnp.maximum(most // shape, 1)
    per_length = jnp.where(periodic, count.astype(extent.dtype) / extent, 1 / reach)
    return Cells(origin=region.origin, per_length=per_length, shape=shape)


def _key(r: Array, cells: Cells) -> Array:
    return cells.key(r)


_keys = builtin_kernel(_key, (0, None))


def prepare(
    r: Array, reach: Array, region: Region, spread: Array | None = None, present: Array | None = None
) -> tuple[Array, Array, Cells]:
    """The points in the order of their cells, with those not `present` last; its inverse; the table."""
    entries = _CELLS_PER_POINT * len(r) + 64
    cells = laid_out(jnp.ptp(r, 0) if spread is None else spread, reach, entries, region)
    keys = _keys(r, cells)
    order, rank, starts = sort_into_bins(keys if present is None else jnp.where(present, keys, -1), entries)
    return order, rank, cells.replace(starts=starts)

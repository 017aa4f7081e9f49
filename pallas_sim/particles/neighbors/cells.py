"""Cell lists. Space folds onto a table of bounded size, so cells stay small however far grains spread."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels import builtin_kernel, row, sort_into_bins
from pallas_sim.particles.model.types import System
from pallas_sim.pytree import Struct

_CELLS_PER_GRAIN = 4


class Cells(Struct):
    origin: Array  # (d,)
    width: Array  # (d,) of one cell; at least the longest reach
    shape: Array  # (d,) int32 extent of the table; cells that far apart share an entry
    starts: Array | None = None  # the first slot of each entry

    def _place(self, r: Array) -> Array:
        cell = jnp.floor((r - self.origin) / self.width)
        folded = cell - jnp.floor(cell / self.shape) * self.shape
        return jnp.clip(folded.astype(jnp.int32), 0, self.shape - 1)

    def _entry(self, place: Array) -> Array:
        entry = place[-1]
        for axis in reversed(range(len(place) - 1)):
            entry = entry * self.shape[axis] + place[axis]
        return entry

    def visit(self, slot: Array, r: Array, reach: Array, consider: Callable[..., Any], found: Any) -> Any:
        """Considers the cells around `r`. Along x their grains are one run of slots, or two at a seam."""
        place, dim = self._place(r), len(r)
        span = jnp.minimum(self.shape, 3)  # a table under three cells wide must not be visited twice
        low = jnp.where(self.shape > 3, place - 1, 0)
        first, end, across = low[0], low[0] + span[0], self.shape[0]

        def run(start: Array, stop: Array) -> tuple[Array, Array]:
            return row(self.starts, start), row(self.starts, stop) - row(self.starts, start)

        def line(k: Array, found: Any) -> Any:
            steps = jnp.stack([0 * k, lax.rem(k, span[1]), lax.div(k, span[1])][:dim])
            here = low + steps
            here = jnp.where(
                here < 0, here + self.shape, jnp.where(here >= self.shape, here - self.shape, here)
            )
            base = self._entry(here.at[0].set(0))
            start, length = run(base + jnp.maximum(first, 0), base + jnp.minimum(end, across))
            seam = base + jnp.where(first < 0, across - 1, 0)
            at_seam = (first < 0) | (end > across)
            other, extra = lax.cond(at_seam, lambda: run(seam, seam + 1), lambda: (start, 0 * length))

            def candidate(t: Array, found: Any) -> Any:
                return consider(jnp.where(t < length, start + t, other + (t - length)), True, found)

            return lax.fori_loop(np.int32(0), length + extra, candidate, found)

        return lax.fori_loop(np.int32(0), jnp.prod(span[1:], dtype=jnp.int32), line, found)


def _fitted(wanted: Array, entries: int) -> Array:
    """The table's extent: as wanted, but from the shortest axis on no more than a fair share of the room."""
    order, room = jnp.argsort(wanted), jnp.asarray(entries, wanted.dtype)
    for k, axis in enumerate(order):
        share = jnp.maximum(jnp.floor(0.999 * room ** (1 / (len(order) - k))), 1)
        wanted = wanted.at[axis].min(share)
        room = room / wanted[axis]
    return wanted


def _key(r: Array, cells: Cells) -> Array:
    return cells._entry(cells._place(r))


_keys = builtin_kernel(_key, (0, None))


def laid_out(spread: Any, reach: Array, entries: int, system: System) -> Cells:
    """Cells no narrower than `reach`, for grains that are `spread` so far along each axis."""
    periodic = np.array(system.periodic)
    extent = (
        system.box_length if periodic.all() else jnp.where(periodic, system.box_length, spread + 2 * reach)
    )
    laps = jnp.maximum(jnp.floor(extent / (spread + 2 * reach)), 1)  # of a box that is mostly empty
    wanted = jnp.clip(jnp.nan_to_num(jnp.floor(extent / reach / laps), nan=entries), 1, entries)
    shape = _fitted(wanted, entries)
    # Along a periodic axis the table must fit into the box a whole number of times.
    width = jnp.where(periodic, extent / (shape * jnp.maximum(jnp.floor(extent / reach / shape), 1)), reach)
    return Cells(system.box_anchor, width, shape.astype(jnp.int32))


def prepare(r: Array, reach: Array, system: System) -> tuple[Array, Array, Cells]:
    """The grains in the order of their cells, its inverse, and the table."""
    entries = _CELLS_PER_GRAIN * len(r) + 64
    cells = laid_out(jnp.ptp(r, 0), reach, entries, system)
    order, rank, starts = sort_into_bins(_keys(r, cells), entries)
    return order, rank, cells.replace(starts=starts)

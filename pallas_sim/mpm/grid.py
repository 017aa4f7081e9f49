"""The grid's nodes, of which only those near particles are stored.

Nodes stand in columns along one axis. Each column stores one run of nodes, and the runs lie end to end. So
the 3 x 3 x 3 nodes of a particle are nine short runs of memory, and a table of the columns finds them.
"""

import itertools
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.twofold import Twofold, exactly
from pallas_sim.toolkit import Struct, static

_SLACK = 1  # cells that a particle may stray before the nodes are laid out anew
BORDER = _SLACK + 2  # cells: beyond that, its own nodes and their neighbours
_FAR = 2**30
_STRIDE = 1024  # cells between the nodes that may serve as the anchor


class Place(NamedTuple):
    """Where a particle is on the grid."""

    node: Array  # (d,) int32, the nearest
    offset: Array  # (d,) from that node, in cells
    inside: Array  # () whether it is on the grid at all


class Grid(Struct):
    """Node i is at `anchor + i * cell`."""

    anchor: Twofold  # (d,)
    length: Twofold  # (d,)
    cell: Array
    ends: Array  # (2, d) of the box, in cells from the anchor
    period: tuple[int, ...] = static()  # in cells; 0 along an open axis

    @classmethod
    def near(
        cls, point: Array, corner: Twofold, length: Twofold, cell: Array, period: tuple[int, ...]
    ) -> "Grid":
        """The grid of a box, anchored at a node near `point`, so that a huge box costs no digits."""
        cells = lax.stop_gradient((point - corner.high) / cell)
        skipped = jnp.where((np.array(period) == 0) & (cells > 0), _STRIDE * jnp.floor(cells / _STRIDE), 0)
        shift = exactly(skipped) * jnp.broadcast_to(cell, skipped.shape)
        ends = jnp.stack([-skipped, (length - shift).high * (1 / cell)])
        return cls(anchor=corner + shift, length=length, cell=cell, ends=ends, period=period)

    @property
    def along(self) -> int:
        """The axis of the columns."""
        return max(axis for axis, period in enumerate(self.period) if not period)

    @property
    def across(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.period)) if axis != self.along)

    def local(self, r: Twofold) -> Array:
        """From the anchor. Its rounding then depends only on how far the particles have spread."""
        x = r.high - self.anchor.high
        return x if r.low is None or self.anchor.low is None else x + (r.low - self.anchor.low)

    def place(self, r: Twofold) -> Place:
        scale = 1 / self.cell
        x, period = self.local(r) * scale, np.array(self.period, r.high.dtype)
        if period.any():
            x -= period * jnp.floor((x + 0.5) * (1 / np.maximum(period, 1)))
        inside = jnp.where(period > 0, x == x, (x >= self.ends[0] - 0.5) & (x < self.ends[1] + 0.5)).all()
        x = jnp.where(inside, x, 0)
        node = jnp.floor(lax.stop_gradient(x) + 0.5)
        return Place(node=node.astype(jnp.int32), offset=x - node, inside=inside)

    def wrapped(self, r: Twofold) -> Twofold:
        if not any(self.period):
            return r
        turns = jnp.floor(lax.stop_gradient(self.local(r) / self.length.high))
        return r - self.length.scaled(jnp.where(np.array(self.period) > 0, turns, 0))


class Room(Struct):
    """How large a layout may be, and how large it had to be if that was not enough."""

    nodes_needed: Array
    span_needed: Array
    nodes: int = static()
    span: tuple[int, ...] = static()  # the table's shape
    whole: tuple[bool, ...] = static()  # which of its axes are periodic, and so never grow


class Layout(Struct):
    """Where the stored nodes are. It changes no result, not even its rounding."""

    corner: Array  # (d - 1,) the first column of the table
    offsets: Array  # (*span,) the node at height k of a column is stored at its offset + k
    heights: Array  # (*span, 2) the least and the most that a particle's nearest node may have
    stored: Array  # (*span, 2) the same for the nodes themselves
    columns: Array | None  # (nodes,) each node's place in the table; only walls need it
    room: Room

    def _entry(self, grid: Grid, node: Array) -> list[Array]:
        return [node[axis] - self.corner[k] for k, axis in enumerate(grid.across)]

    def runs(self, grid: Grid, node: Array) -> dict[tuple[int, ...], Array]:
        """For each column round a node, where its three nodes round that height start."""
        entry, count = self._entry(grid, node), len(grid.across)
        shifts = list(itertools.product(range(3), repeat=count))
        if any(grid.period):
            entries = [_wrapped(grid, [i + (k - 1) for i, k in zip(entry, shift)]) for shift in shifts]
            offsets = [window(self.offsets, entry, (1,) * count).reshape(()) for entry in entries]
        else:
            offsets = list(window(self.offsets, [i - 1 for i in entry], (3,) * count).ravel())
        return {shift: offset + (node[grid.along] - 1) for shift, offset in zip(shifts, offsets)}

    def index(self, grid: Grid, node: Array) -> Array:
        entry = _wrapped(grid, self._entry(grid, node))
        return window(self.offsets, entry, (1,) * len(entry)).reshape(()) + node[grid.along]

    def holds(self, grid: Grid, place: Place) -> Array:
        return ~place.inside | self._is_within(self.heights, grid, place.node)

    def stores(self, grid: Grid, node: Array) -> Array:
        return self._is_within(self.stored, grid, node)

    def _is_within(self, table: Array, grid: Grid, node: Array) -> Array:
        entry = _wrapped(grid, self._entry(grid, node))
        least, most = window(table, entry, (1,) * len(entry)).ravel()
        return (node[grid.along] >= least) & (node[grid.along] <= most)

    def node(self, grid: Grid, index: Array, column: Array) -> Array:
        """The inverse of `index`."""
        width = np.int32(self.offsets.shape[-1])
        entry = [column] if self.offsets.ndim == 1 else [lax.div(column, width), lax.rem(column, width)]
        node = [i + self.corner[k] for k, i in enumerate(entry)]
        node.insert(grid.along, index - window(self.offsets, entry, (1,) * len(entry)).reshape(()))
        return jnp.stack(node)


def _wrapped(grid: Grid, entry: list[Array]) -> list[Array]:
    periods = [grid.period[axis] for axis in grid.across]
    return [jnp.where(i < 0, i + n, jnp.where(i >= n, i - n, i)) if n else i for i, n in zip(entry, periods)]


def _corner(array: Array, starts: list[Array]) -> list[Array]:
    return [*starts, *[np.int32(0)] * (array.ndim - len(starts))]  # type: ignore[list-item]


def window(array: Array, starts: list[Array], sizes: tuple[int, ...]) -> Array:
    """A block of an array, which compiles to plain loads from one address."""
    whole = (*sizes, *array.shape[len(sizes) :])
    return lax.dynamic_slice(array, _corner(array, starts), whole, allow_negative_indices=False)


def placed(rows: Array, start: Array, count: int) -> Array:
    """`count` rows of zeros with `rows` among them. In a sum over items, only those cost anything."""
    zeros = jnp.zeros((count, *rows.shape[1:]), rows.dtype)
    return lax.dynamic_update_slice(zeros, rows, _corner(zeros, [start]), allow_negative_indices=False)


def _widened(ends: Array, cells: int) -> Array:
    """Runs that reach `cells` further every way. A run is minus its least height, and its greatest."""
    for axis in range(ends.ndim - 1):
        rolled = [jnp.roll(ends, shift, axis) for shift in range(-cells, cells + 1)]
        ends = jnp.stack(rolled).max(0)
    return ends + cells


def laid_out(grid: Grid, node: Array, inside: Array, room: Room, with_columns: bool) -> Layout:
    """The layout for particles whose nearest nodes are `node`, (n, d)."""
    period = np.array([grid.period[axis] for axis in grid.across], np.int32)
    sideways, height = jnp.stack([node[:, axis] for axis in grid.across]), node[:, grid.along]
    first = jnp.min(sideways, 1, where=inside[None], initial=_FAR)
    last = jnp.max(sideways, 1, where=inside[None], initial=-_FAR)
    corner = jnp.where(period > 0, 0, first - BORDER)
    span = jnp.where(period > 0, period, last - first + 2 * BORDER + 1)
    entry = jnp.where(
        period[:, None] > 0, sideways % np.maximum(period, 1)[:, None], sideways - corner[:, None]
    )

    ends = jnp.where(inside[:, None], jnp.stack([-height, height], 1), -_FAR)
    column = jnp.ravel_multi_index(tuple(entry), room.span, mode="clip")  # one index scatters much faster
    occupied = (
        jnp.full((math.prod(room.span), 2), -_FAR, jnp.int32).at[column].max(ends).reshape(*room.span, 2)
    )
    allowed, stored = _widened(occupied, _SLACK), _widened(occupied, BORDER)
    lengths = jnp.maximum(stored.sum(-1, dtype=jnp.int32) + 1, 0).ravel()
    stops = jnp.cumsum(lengths, dtype=jnp.int32)
    columns = None
    if with_columns:
        passed = jnp.zeros(room.nodes, jnp.int32).at[stops].add(1, mode="drop", indices_are_sorted=True)
        columns = jnp.cumsum(passed, dtype=jnp.int32)
    too_wide = jnp.where(span > np.array(room.span, np.int32), span, 0)
    return Layout(
        corner=corner,
        offsets=(stops - lengths).reshape(room.span) + stored[..., 0],
        heights=jnp.stack([-allowed[..., 0], allowed[..., 1]], -1),
        stored=jnp.stack([-stored[..., 0], stored[..., 1]], -1),
        columns=columns,
        room=room.replace(
            nodes_needed=jnp.maximum(room.nodes_needed, jnp.where(stops[-1] > room.nodes, stops[-1], 0)),
            span_needed=jnp.maximum(room.span_needed, too_wide),
        ),
    )

"""`neighbors`: for each of some points, the others within a cutoff, found with the grains' cell list."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_sim.geometry import cells
from pallas_sim.geometry.cells import Cells, Region
from pallas_sim.geometry.sweep import Consider
from pallas_sim.health import Recurring
from pallas_sim.kernels import builtin_kernel, in_any_member, powers_of_two, row, with_row
from pallas_sim.toolkit import Buffer, State, static

_USUAL_CAPACITY = {2: 32, 3: 64}  # by dimension, where the points cannot be looked at


class Neighbors(State, Recurring):
    """What `neighbors` finds. Keep it in a state, and `ps.check` and `ps.rollout` look after its room.

    Attributes:
        index: (n, capacity) int32. Row `i` starts with the neighbours of point `i`, in no particular order.
            The other slots hold `n`.
        count: (n,) int32: how many neighbours each row holds.
        needed: () int32: the most neighbours that a point has had, here or before an `update`. If it is
            above the capacity, some were dropped.
        cutoff: () the distance within which points are neighbours, in m.
        box_length: (dim,) the period along each axis in m, and 0 along an open one.
        periodic: for each axis, whether it is periodic. It is static.
    """

    index: Array
    count: Array
    needed: Array
    cutoff: Array
    box_length: Array
    periodic: tuple[bool, ...] = static()

    @property
    def capacity(self) -> int:
        """How many neighbours a point has room for."""
        return self.index.shape[-1]

    def update(self, r: ArrayLike) -> Self:
        """Searches again, with the same cutoff, box and capacity. It keeps the record of any overflow.

        Args:
            r: (n, dim) the new positions, in m.
        """
        r = _points(r)
        if r.shape[1] != len(self.periodic):
            raise ValueError(f"r has shape {r.shape}, but these neighbours are in {len(self.periodic)}D")
        index, count = _search(r, self.cutoff, self.box_length, self.periodic, self.capacity)
        needed = jnp.maximum(self.needed, count.max(initial=0))
        return self.replace(index=index, count=jnp.minimum(count, self.capacity), needed=needed)

    def _after(self, earlier: Self) -> Self:
        if self.capacity != earlier.capacity:
            raise ValueError(
                f"the step was given neighbours with a capacity of {earlier.capacity}, but returns some with "
                f"{self.capacity}; in a step, call their update(r) in place of ps.neighbors, so that they "
                "keep their room and can grow"
            )
        return self.replace(needed=jnp.maximum(self.needed, earlier.needed))

    def _buffers(self) -> list[Buffer]:
        return [Buffer("neighbours per point", "capacity", self.capacity, self.needed, "ps.neighbors")]

    def _with_room(self, needed: Mapping[str, int]) -> Self:
        more = _with_margin(needed["capacity"]) - self.capacity
        widths = [(0, 0)] * (self.index.ndim - 1) + [(0, more)]
        return self.replace(index=jnp.pad(self.index, widths, constant_values=self.index.shape[-2]))

    def _faults(self) -> list[str]:
        """A traced cutoff or box could not be checked when it was given."""
        lengths = np.asarray(self.box_length)[..., np.array(self.periodic)]
        if (np.asarray(self.cutoff) > 0).all() and (lengths > 0).all():
            return []
        return ["ps.neighbors was given a cutoff or a box_length that is not above 0"]

    def _frame(self) -> None:
        return None


def neighbors(
    r: ArrayLike, cutoff: ArrayLike, box_length: Any = None, capacity: int | None = None
) -> Neighbors:
    """For each point, finds the others that are closer than `cutoff`. It works under `jit` and `vmap`.

    The time grows with the number of points and of their neighbours, however far they spread. A point that is
    not finite has no neighbours. The result has no derivative.

    Args:
        r: (n, dim) positions in m, in 2D or 3D.
        cutoff: () the distance in m.
        box_length: makes space periodic: one length in m, or one for each axis, with None for an open axis.
            Points may lie outside the box. Each other point counts once, by its nearest image.
        capacity: how many neighbours a point has room for. It is static. By default there is enough for
            these points and a margin or, under `jit` and `vmap`, room for 32 in 2D and 64 in 3D. `ps.check`
            of the result reports an overflow, and under `jit` a warning does too.

    Returns:
        The neighbours, as `.index` and `.count`.
    """
    r = _points(r)
    cutoff = _length("cutoff", cutoff, r.dtype)
    lengths, periodic = _box(box_length, r.shape[1], r.dtype)
    if capacity is None:
        capacity = _fitting_capacity(r, cutoff, lengths, periodic)
    if isinstance(capacity, bool) or not isinstance(capacity, int | np.integer) or capacity < 1:
        raise ValueError(f"capacity is {capacity!r} but must be a whole number from 1, and static under jit")
    index, count = _search(r, cutoff, lengths, periodic, int(capacity))
    needed = count.max(initial=0)
    if isinstance(needed, jax.core.Tracer):
        _warn_of_overflow(needed, int(capacity))
    return Neighbors(
        index=index,
        count=jnp.minimum(count, int(capacity)),
        needed=needed,
        cutoff=cutoff,
        box_length=lengths,
        periodic=periodic,
    )


def _warn_of_overflow(needed: Array, capacity: int) -> None:
    """A compiled step may use the result and then drop it, so that `ps.check` never sees it."""

    def warn() -> None:
        message = (
            f"a point has more than {capacity} neighbours, so ps.neighbors dropped some; give it a larger "
            "capacity, or keep its result in the state and call update(r), so that ps.rollout makes room"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=1)

    lax.cond(in_any_member(needed > capacity), lambda: jax.debug.callback(warn), lambda: None)


def _centred(r: ArrayLike) -> ArrayLike:
    """Float64 points that are to be rounded keep the digits of their distances, if moved to the origin."""
    if jax.dtypes.canonicalize_dtype(float) == np.float64:
        return r
    if any(isinstance(x, jax.Array) for x in jax.tree.leaves(r)):
        return r
    points = np.asarray(r)
    if points.dtype != np.float64 or points.ndim != 2 or not (present := np.isfinite(points).all(1)).any():
        return r
    return points - np.clip(0, points[present].min(0), points[present].max(0))


def _points(r: ArrayLike) -> Array:
    points = jnp.asarray(_centred(r))
    if points.ndim != 2 or points.shape[1] not in (2, 3) or jnp.iscomplexobj(points):
        raise ValueError(
            f"r is {points.dtype}{list(points.shape)} but must hold real points, (n, 2) or (n, 3); for a "
            "batch, use jax.vmap"
        )
    return points if points.dtype in (np.float32, np.float64) else points.astype(float)


def _length(name: str, value: Any, dtype: Any) -> Array:
    if value is None or np.ndim(value):
        raise ValueError(f"{name} must be one number, but is {value!r}")
    if not isinstance(value, jax.core.Tracer) and not 0 < float(value) < np.inf:
        raise ValueError(f"{name} is {value} but must be finite and above 0")
    return jnp.asarray(value, dtype)


def _box(box_length: Any, dim: int, dtype: Any) -> tuple[Array, tuple[bool, ...]]:
    is_many = isinstance(box_length, tuple | list) or np.ndim(box_length)
    if isinstance(box_length, jax.Array) and not isinstance(box_length, jax.core.Tracer):
        box_length = np.asarray(box_length)  # whose entries can be checked under jit too
    sides = list(box_length) if is_many else [box_length] * dim
    if len(sides) != dim:
        raise ValueError(f"box_length has {len(sides)} entries, but the points are in {dim}D")
    name = "box_length (give None for an open axis)"
    lengths = [jnp.zeros((), dtype) if side is None else _length(name, side, dtype) for side in sides]
    return jnp.stack(lengths), tuple(side is not None for side in sides)


def _with_margin(needed: int) -> int:
    return 8 * (1 + (needed + needed // 4) // 8)


def _fitting_capacity(r: Array, cutoff: Array, lengths: Array, periodic: tuple[bool, ...]) -> int:
    most = _search(r, cutoff, lengths, periodic, 0)[1].max(initial=0)
    wanted = _USUAL_CAPACITY[r.shape[1]] if isinstance(most, jax.core.Tracer) else _with_margin(int(most))
    return max(1, min(wanted, len(r) - 1))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _search(
    r: Array, cutoff: Array, lengths: Array, periodic: tuple[bool, ...], capacity: int
) -> tuple[Array, Array]:
    """The first `capacity` neighbours of each point, and how many it has in all."""
    if not len(r):
        return jnp.zeros((0, capacity), jnp.int32), jnp.zeros(0, jnp.int32)
    r, cutoff, lengths = lax.stop_gradient((r, cutoff.astype(r.dtype), lengths.astype(r.dtype)))
    present = jnp.isfinite(r).all(1)
    region, spread, reach = _extent(r, present, cutoff, lengths, periodic)
    order, rank, table = cells.prepare(r, reach, region, spread, present)
    # One record holds a point's place and its number, so a candidate costs one load.
    bits = lax.bitcast_convert_type(r, f"i{r.dtype.itemsize}")
    records = jnp.column_stack([bits[order], order.astype(bits.dtype)])
    index, count = _near(records, records, table, region, cutoff, capacity)
    return index[rank], count[rank]


def _extent(
    r: Array, present: Array, cutoff: Array, lengths: Array, periodic: tuple[bool, ...]
) -> tuple[Region, Array, Array]:
    """Where the points are, how far they spread, and a width of cell that rounding cannot make too narrow."""
    r = jnp.where(present[:, None], r, jnp.nan_to_num(r[present.argmax()])[None])
    lowest, highest = r.min(0), r.max(0)
    origin = jnp.clip(0, lowest, highest)
    rounding = np.finfo(r.dtype).eps * (abs(r - origin[None]) + lengths[None])
    # Further out, two numbers that differ at all are more than the cutoff apart.
    slack = 4 * jnp.where(rounding < 4 * cutoff, rounding, 0).max()
    reach = cutoff * (1 + 8 * np.finfo(r.dtype).eps) + slack
    return Region(origin=origin, length=lengths, periodic=periodic), highest - lowest, reach


def _near_one(
    own: Array, records: Array, table: Cells, region: Region, cutoff: Array, capacity: int
) -> tuple[Array, Array]:
    def place(record: Array) -> Array:
        return lax.bitcast_convert_type(record[:-1], cutoff.dtype)

    def weigh(_: Array, other: Array, eligible: Any, found: tuple[Array, Array]) -> tuple[Array, Array]:
        index, count = found
        offset = region.nearest(place(other) - r) * scale
        near = (offset @ offset < reach * reach) & (other[-1] != own[-1])
        if capacity:
            # The slot after the last neighbour takes every candidate, which is faster than a branch.
            index = with_row(index, jnp.minimum(count, capacity), other[-1].astype(jnp.int32))
        return index, count + near.astype(jnp.int32)

    scale = powers_of_two(cutoff)[0]  # keeps the squares in range, and rounds nothing
    reach = cutoff * scale
    r, none = place(own), (lax.empty((capacity + 1,), jnp.int32), jnp.int32(0))
    consider = Consider(load=functools.partial(row, records), weigh=weigh)
    index, count = lax.cond(
        jnp.isfinite(r).all(), lambda: table.visit(own[-1], r, cutoff, consider, none), lambda: none
    )
    return jnp.where(lax.iota(jnp.int32, capacity) < count, index[:capacity], len(records)), count


_near = builtin_kernel(_near_one, (0, None, None, None, None, None))

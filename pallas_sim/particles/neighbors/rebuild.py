"""Building the neighbour list with any of the searches, and carrying contact history over to it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry import cells, sweep
from pallas_sim.geometry.cells import Region
from pallas_sim.geometry.walls.tables import tabulated
from pallas_sim.kernels import builtin_kernel, pack, ragged_loop, row, unpack, with_row
from pallas_sim.particles.forces.contacts import history_length
from pallas_sim.particles.forces.grains import ABSENT, LAYOUT, Grain, Stored
from pallas_sim.particles.model.neighbor_list import Anchor, Frame, Large, Links, Neighbors
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import System
from pallas_sim.particles.neighbors import levels, validity
from pallas_sim.particles.walls import meshes
from pallas_sim.pytree import Struct, static

T = TypeVar("T")
_FEW = 100  # grains: up to so many, "auto" compares all pairs


class Search(Protocol):
    def visit(self, slot: Array, r: Array, reach: Array, consider: sweep.Consider, found: T) -> T:
        """Runs `found = consider(j, eligible, found)` for every slot that may be within reach of r."""


class _AllPairs(Struct):
    count: int = static()

    def visit(self, slot: Array, r: Array, reach: Array, consider: sweep.Consider, found: T) -> T:
        return lax.fori_loop(0, self.count, lambda j, found: consider(jnp.int32(j), True, found), found)


def _all_pairs(r: Array, reach: Array, region: Region) -> tuple[Array, Array, _AllPairs]:
    slots = jnp.arange(len(r), dtype=jnp.int32)
    return slots, slots, _AllPairs(len(r))


def _sweep(r: Array, reach: Array, region: Region) -> tuple[Array, Array, sweep.Sweep]:
    return sweep.sorted_points(r, region.origin, region.period)


# Each gives a new order of the grains, its inverse, and a `Search`.
SEARCHES: dict[str, Callable[[Array, Array, Region], tuple[Array, Array, Search]]] = {
    "sap": _sweep,
    "cells": cells.prepare,
    "all_pairs": _all_pairs,
}


class Room(NamedTuple):
    """The static sizes of a list."""

    capacity: int
    large_capacity: int = 0
    face_capacity: int = 0
    levels: int = 1


@functools.partial(jax.jit, static_argnums=(2, 3))
def empty(r: Array, system: System, sizes: Room, grouped: bool, large: Array | None = None) -> Neighbors:
    """A list that the first step will build. `large` has the rows whose lists are kept apart."""
    count, dim = r.shape
    walls, length = tabulated(system.walls), history_length(system)
    slots = jnp.arange(count, dtype=jnp.int32)
    zero, origin = jnp.zeros((), r.dtype), jnp.zeros(dim, r.dtype)

    def histories(count: int, capacity: int) -> Array | None:
        return None if length is None else jnp.zeros((count, capacity, length), r.dtype)

    def no_links(count: int, capacity: int) -> Links:
        none, index = jnp.zeros(count, jnp.int32), jnp.zeros((count, capacity), jnp.int32)
        return Links(
            count=none, held=none, index=index, history=histories(count, capacity), wall_history=None
        )

    links = no_links(count, sizes.capacity)
    links = links.replace(wall_history=histories(count, walls.part_count if walls else 0))
    listed = apart = None
    if walls and walls.faces:
        blank = no_links(count, sizes.face_capacity)
        normal = jnp.zeros((count, sizes.face_capacity, dim), r.dtype)
        faces = meshes.FaceLinks(
            count=blank.count, index=blank.index, held=blank.held, normal=normal, history=blank.history
        )
        links = links.replace(faces=faces)
        listed = meshes.unlisted(walls.faces)
    if large is not None:
        place = jnp.full(count, -1, jnp.int32).at[large].set(slots[: len(large)])
        long = pack(no_links(len(large), sizes.large_capacity), "blocks")
        apart = Large(rows=large, place=place, links=long, needed=jnp.int32(0))
    zeros = jnp.zeros(count, r.dtype)
    anchors = Anchor(r=jnp.zeros_like(r), rad=zeros, frozen=zeros, group=0 * slots if grouped else None)
    return Neighbors(
        order=slots,
        slot=slots,
        links=pack(links, "blocks"),
        anchors=pack(anchors, "blocks"),
        period=origin,
        skin=zero - 1,
        needed=jnp.int32(0),
        frame=Frame(center=origin, tilt=zero, largest=zero),
        faces=listed,
        large=apart,
        levels=sizes.levels,
    )


class _Ball(Struct):
    """A grain as the search sees it: one record of four numbers in 3D."""

    r: Array
    signed_rad: Array  # negative if frozen
    group: Array | None = None


class _Shared(Struct):
    """What the search of every grain reads."""

    balls: Any  # Packed outside a kernel, and a _Ball of all slots inside
    search: Search
    largest: Array  # () of the grains' extents
    skin: Array
    box: PeriodicBox
    rank: Array  # the new slot for each old one
    tree: meshes.Tree | None
    names: Array | None  # by new slot, if the old links hold names in place of slots
    lists_frozen: bool = static()  # even beside what is frozen too, because fields pass between them


class _Needed(NamedTuple):
    """How many entries a grain's links should have, whether or not they fit."""

    pairs: Array
    faces: Array | None


def _reordered(source: Array, grains: Stored) -> tuple[Stored, _Ball, Anchor]:
    own = row(grains, source)
    grain = own.grain
    frozen = grain.inverse_mass == 0
    ball = _Ball(r=grain.r, signed_rad=jnp.where(frozen, -grain.reach, grain.reach), group=grain.group)
    anchor = Anchor(r=grain.r, rad=grain.reach, frozen=frozen.astype(grain.rad.dtype), group=grain.group)
    return own, ball, anchor


def _widening(box: PeriodicBox) -> Array | float:
    """By how much a distance along x can grow in upright coordinates."""
    return 1.0 if box.tilt is None else jnp.sqrt(1 + box.slope**2)


def _near_grains(
    capacity: int, slot: Array, own: _Ball, idle: Array | None, shared: _Shared
) -> tuple[Array, Array]:
    """The slots of a grain's neighbours, and their number, which may exceed the capacity."""
    box = shared.box
    margin = jnp.abs(own.signed_rad) + shared.skin
    none: Any = jnp.zeros(capacity, jnp.int32), np.int32(0)

    def weigh(j: Array, other: _Ball, eligible: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        index, count = found
        offset = box.rough_offset(own.r, other.r)
        reach = margin + jnp.abs(other.signed_rad)
        near = eligible & (offset @ offset < reach * reach) & (j != slot)
        if not shared.lists_frozen:
            near &= (own.signed_rad > 0) | (other.signed_rad > 0)
        if own.group is not None:
            near &= (other.group != ABSENT) & ((own.group < 0) | (own.group != other.group))
        return lax.cond(near, lambda: (with_row(index, count, j), count + 1), lambda: found)

    def visit() -> tuple[Array, Array]:
        reach = (margin + shared.largest) * _widening(box)
        consider = sweep.Consider(load=functools.partial(row, shared.balls), weigh=weigh)
        return shared.search.visit(slot, box.upright(own.r), reach, consider, none)

    if own.group is not None:
        idle = (own.group == ABSENT) | (False if idle is None else idle)
    return visit() if idle is None else lax.cond(idle, lambda: none, visit)


def _near_faces(own: _Ball, capacity: int, shared: _Shared) -> tuple[Array, Array]:
    assert shared.tree is not None
    skin, period = shared.skin, shared.box.period
    place = own.r - shared.box.anchor.high
    jump = jnp.where(place < skin, period, jnp.where(place > period - skin, -period, 0))
    reach = jnp.where(own.signed_rad > 0, own.signed_rad + skin, 0)
    if shared.lists_frozen:
        reach = jnp.where(own.group is None or own.group != ABSENT, jnp.abs(own.signed_rad) + skin, 0)
    return meshes.search(shared.tree, own.r, reach, jump, shared.box.periodic, capacity)


def _relinked(own: Links, index: Array, count: Array, shared: _Shared) -> Links:
    """A grain's new links. A neighbour that it had before keeps its history."""
    count = jnp.minimum(count, len(index))
    if own.history is None:
        return own.replace(count=count, held=count, index=index)

    keys = index if shared.names is None else shared.names[index]

    def carry_over(m: Array, history: Array) -> Array:
        neighbor, remembered = row(own.index, m), row(own.history, m)
        if shared.names is None:
            neighbor = row(shared.rank, neighbor)

        def place(k: Array, history: Array) -> Array:
            return with_row(history, k, jnp.where(row(keys, k) == neighbor, remembered, row(history, k)))

        return ragged_loop(count, len(index), place, history)

    history = ragged_loop(own.held, len(index), carry_over, jnp.zeros_like(own.history))
    return own.replace(count=count, held=count, index=index, history=history)


def _linked(
    slot: Array, source: Array, own: _Ball, is_large: Array | None, old: Links, shared: _Shared
) -> tuple[Links, _Needed]:
    """The links of the grain that was in slot `source`."""
    links = row(old, source)
    index, count = _near_grains(len(links.index), slot, own, is_large, shared)
    links = _relinked(links, index, count, shared)
    if links.faces is None:
        return links, _Needed(pairs=count, faces=None)
    index, face_count = _near_faces(own, len(links.faces.index), shared)
    faces = links.faces.replace(count=jnp.minimum(face_count, len(index)), index=index)
    return links.replace(faces=faces), _Needed(pairs=count, faces=face_count)


def _linked_large(slot: Array, links: Links, shared: _Shared) -> tuple[Links, Array]:
    index, count = _near_grains(len(links.index), slot, row(shared.balls, slot), None, shared)
    return _relinked(links, index, count, shared), count


_reorder = builtin_kernel(_reordered, (0, None), out_layout=(LAYOUT, "records", "blocks"))
_link = builtin_kernel(_linked, (0, 0, 0, 0, None, None), out_layout=("blocks", "batch_first"))
_link_large = builtin_kernel(_linked_large, (0, 0, None), out_layout=("blocks", "batch_first"))


def _skin(plain: Grain, given: Array | None) -> Array:
    """A skin that rounding could use up is thickened, though not beyond the usual one."""
    usual = 2 * validity.SKIN * plain.rad.mean()
    if given is None:
        return usual
    needed = validity.rounding(jnp.abs(plain.r).max()) / validity.ROUNDING_SHARE
    return jnp.maximum(given, jnp.fmin(needed, usual))


def _sorted(plain: Grain, classes: int, skin: Array, now: Instant) -> tuple[Array, Array, Search]:
    box, name = now.box, now.search
    if name == "auto":
        name = "cells" if len(plain.r) > _FEW else "all_pairs"
    r, widening = box.upright(plain.r), _widening(box)
    # Measuring from a corner that is much further out than the grains would round their places.
    origin = jnp.where(jnp.abs(box.anchor.high) > 2 * jnp.abs(r).max(), 0, box.anchor.high)
    region = Region(origin=origin, length=box.length.high, periodic=box.periodic)
    if name == "cells" and (classes > 1 or plain.group is not None):
        present = (
            plain.rad > 0 if plain.group is None else plain.group != ABSENT
        )  # XLA folds constants slowly
        return levels.prepare(r, plain.reach, present, classes, skin, widening, region)
    if name == "cells" and box.tilt is not None:
        widening = jnp.ones_like(r[0]).at[0].set(widening)
    return SEARCHES[name](r, (2 * plain.reach.max() + skin) * widening, region)


@jax.jit
def rebuild(
    grains: Stored, old: Neighbors, now: Instant, names: Array | None = None
) -> tuple[Stored, Neighbors]:
    """The grains in new slots, and their list.

    With `names` for the rows, the old links hold such names in place of slots.
    """
    plain, now = lax.stop_gradient((unpack(grains).grain, now))
    skin, largest = _skin(plain, now.skin), plain.reach.max()
    source, rank, search = _sorted(plain, old.levels, skin, now)

    grains, *fixed = _reorder(source, grains)
    balls, anchors = lax.stop_gradient(fixed)
    # Without a sort no grain moves. JAX could not look a sharded batch of slots up in one common table.
    order, slot = (
        (old.order, old.slot) if isinstance(search, _AllPairs) else (old.order[source], rank[old.slot])
    )

    faces = now.walls.faces if now.walls else None
    shared = _Shared(
        balls=balls,
        search=search,
        largest=largest,
        skin=skin,
        box=now.box,
        rank=rank,
        tree=meshes.tree(faces, old.faces.order) if faces and old.faces else None,
        names=None if names is None else names[order],
        lists_frozen=now.has_fields,
    )
    is_large = old.large.place[order] >= 0 if old.large else None
    links, needed = _link(jnp.arange(len(order), dtype=jnp.int32), source, balls, is_large, old.links, shared)

    large, listed = old.large, old.faces
    if large:
        long, lengths = _link_large(slot[large.rows], large.links, shared)
        large = large.replace(links=long, needed=jnp.maximum(large.needed, lengths.max()))
    if listed and faces:
        most = jnp.maximum(listed.needed, needed.faces.max())
        listed = listed.replace(vertices=faces.vertices.high, corners=faces.corners, needed=most)
    tilt = jnp.zeros_like(skin) if now.box.tilt is None else now.box.tilt.high
    known = Neighbors(
        order=order,
        slot=slot,
        links=links,
        anchors=anchors,
        period=now.box.period,
        skin=skin,
        needed=jnp.maximum(old.needed, needed.pairs.max()),
        frame=old.frame and Frame(center=now.box.center.high, tilt=tilt, largest=largest),
        faces=listed,
        large=large,
        levels=old.levels,
    )
    return grains, known

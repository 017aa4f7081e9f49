"""Building the neighbour list with any of the searches, and carrying contact history over to it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry import sweep
from pallas_sim.kernels import Packed, builtin_kernel, pack, ragged_loop, row, unpack, with_row
from pallas_sim.particles.forces.contacts import ABSENT, Grain, history_length
from pallas_sim.particles.model import periodic_box
from pallas_sim.particles.model.types import Anchor, Frame, Large, Links, Neighbors, System
from pallas_sim.particles.neighbors import cells, levels
from pallas_sim.particles.walls import meshes
from pallas_sim.particles.walls.tables import tabulated
from pallas_sim.pytree import Struct, static

SKIN = 0.15  # of the mean diameter, unless the system sets one
_FEW = 100  # grains: up to so many, "auto" compares all pairs


class _AllPairs(Struct):
    count: int = static()

    def visit(self, slot: Array, r: Array, reach: Array, consider: Callable[..., Any], found: Any) -> Any:
        return lax.fori_loop(0, self.count, lambda j, found: consider(jnp.int32(j), True, found), found)


def _all_pairs(r: Array, reach: Array, system: System) -> tuple[Array, Array, _AllPairs]:
    slots = jnp.arange(len(r), dtype=jnp.int32)
    return slots, slots, _AllPairs(len(r))


# Each gives a new order of the grains, its inverse, and something that can `visit` a grain's candidates.
def _sweep(r: Array, reach: Array, system: System) -> tuple[Array, Array, sweep.Sweep]:
    return sweep.sorted_points(r, system.box_anchor, periodic_box.period(system))


SEARCHES = {"sap": _sweep, "cells": cells.prepare, "all_pairs": _all_pairs}


class _Ball(Struct):
    """A grain as the search sees it: one record of four numbers in 3D."""

    r: Array
    signed_rad: Array  # negative if frozen
    group: Array | None = None


class Room(NamedTuple):
    """The static sizes of a list."""

    capacity: int
    large_capacity: int = 0
    face_capacity: int = 0
    levels: int = 1


@functools.partial(jax.jit, static_argnums=(2, 3))
def empty(r: Array, system: System, sizes: Room, grouped: bool, large: Array | None = None) -> Neighbors:
    """A list that the first step will build. `large` has the rows whose lists are kept apart."""
    (count, dim), slots, zero = r.shape, jnp.arange(len(r), dtype=jnp.int32), jnp.zeros((), r.dtype)
    walls, length = tabulated(system.walls), history_length(system)

    def blank(count: int, capacity: int) -> tuple[Array, Array, Any]:
        history = None if length is None else jnp.zeros((count, capacity, length), r.dtype)
        return jnp.zeros(count, jnp.int32), jnp.zeros((count, capacity), jnp.int32), history

    links = Links(0 * slots, *blank(count, sizes.capacity), blank(count, walls.part_count if walls else 0)[2])
    listed, apart = None, None
    if walls and walls.faces:
        none, index, history = blank(count, sizes.face_capacity)
        faces = meshes.FaceLinks(none, index, none, jnp.zeros((*index.shape, dim), r.dtype), history)
        links, listed = links.replace(faces=faces), meshes.unlisted(walls.faces)
    if large is not None:
        place = jnp.full(count, -1, jnp.int32).at[large].set(slots[: len(large)])
        long = Links(0 * large, *blank(len(large), sizes.large_capacity), None)
        apart = Large(large, place, pack(long, "blocks"), jnp.int32(0))
    anchors = Anchor(jnp.zeros_like(r), *jnp.zeros((2, count), r.dtype), 0 * slots if grouped else None)  # type: ignore[call-arg]
    packed, origin = (pack(links, "blocks"), pack(anchors, "blocks")), jnp.zeros(dim, r.dtype)
    frame = Frame(origin, zero, zero)
    return Neighbors(
        slots, slots, *packed, origin, zero - 1, jnp.int32(0), frame, listed, apart, sizes.levels
    )


class Deformation(Struct):
    """How the box has carried grains along since the list was built."""

    center: Array  # (d,) then
    scale: Array  # (d,)
    slope: Array  # ()
    spent: Array  # () of the skin, by bringing grains closer

    def carried(self, r: Array, system: System) -> Array:
        r = (r - self.center) * self.scale
        return periodic_box.center(system) + r.at[0].add(self.slope * r[1])


def deformation(known: Neighbors, system: System) -> Deformation | None:
    if not periodic_box.deforms(system):
        return None
    assert known.frame is not None
    scale = jnp.where(known.period > 0, system.box_length / jnp.where(known.period > 0, known.period, 1), 1)
    slid = 0 * known.skin if system.tilt is None else system.tilt - known.frame.tilt
    slope = (slid - jnp.round(slid)) * system.box_length[0] / system.box_length[1]
    closing = jnp.maximum(1 - scale.min(), 0) + jnp.abs(slope) * scale.max()
    spent = closing * (2 * known.frame.largest + jnp.abs(known.skin))
    return lax.stop_gradient(Deformation(known.frame.center, scale, slope, spent))


def has_strayed(
    grain: Grain, anchor: Anchor, skin: Array, system: System, since: Deformation | None = None
) -> Array:
    """Whether a grain may now touch one that is not on its list."""
    expected, allowed = anchor.r, skin / 2 - jnp.abs(grain.reach - anchor.rad)
    strayed = (grain.inverse_mass == 0) != (anchor.frozen > 0)
    if since is not None:
        if system.walls and system.walls.faces:  # which the box does not carry
            strayed |= (grain.r - anchor.r) @ (grain.r - anchor.r) > allowed * allowed
        expected, allowed = since.carried(anchor.r, system), allowed - since.spent / 2
    moved = periodic_box.rij(grain.r, expected, system)
    too_far = moved @ moved > allowed * allowed
    if grain.group is not None:
        strayed, too_far = strayed | (grain.group != anchor.group), too_far & (grain.group != ABSENT)
    return strayed | too_far | (allowed < 0)


def _reordered(source: Array, grains: Grain) -> tuple[Grain, _Ball, Anchor]:
    grain = row(grains, source)
    frozen = grain.inverse_mass == 0
    ball = _Ball(grain.r, jnp.where(frozen, -grain.reach, grain.reach), grain.group)
    return grain, ball, Anchor(grain.r, grain.reach, frozen.astype(grain.rad.dtype), grain.group)


class _Scene(Struct):
    """What the search of every grain shares."""

    balls: Any
    search: Any
    largest: Array
    system: System
    rank: Array  # the new slot for each old one
    tree: meshes.Tree | None
    names: Array | None  # by new slot, if the old links hold names in place of slots


def _widening(system: System) -> Any:
    """By how much a distance along x can grow in upright coordinates."""
    return 1 if system.tilt is None else jnp.sqrt(1 + periodic_box.slope(system) ** 2)


def _search(capacity: int, slot: Array, own: _Ball, idle: Any, scene: _Scene) -> Any:
    """The slots of a grain's neighbours, and their number, which may exceed the capacity."""
    system = scene.system
    margin = jnp.abs(own.signed_rad) + system.skin

    def weigh(j: Array, other: _Ball, eligible: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        index, count = found
        offset, reach = periodic_box.rij(own.r, other.r, system), margin + jnp.abs(other.signed_rad)
        near = (
            eligible
            & (offset @ offset < reach * reach)
            & (j != slot)
            & ((own.signed_rad > 0) | (other.signed_rad > 0))
        )
        if own.group is not None:
            near &= (other.group != ABSENT) & ((own.group < 0) | (own.group != other.group))
        return lax.cond(near, lambda: (with_row(index, count, j), count + 1), lambda: found)

    def visit() -> Any:
        reach = (margin + scene.largest) * _widening(system)
        consider = sweep.Consider(functools.partial(row, scene.balls), weigh)
        return scene.search.visit(slot, periodic_box.upright(own.r, system), reach, consider, none)

    none = jnp.zeros(capacity, jnp.int32), np.int32(0)
    if own.group is not None:
        idle = (own.group == ABSENT) | (False if idle is None else idle)
    return visit() if idle is None else lax.cond(idle, lambda: none, visit)


def _relinked(own: Links, index: Array, count: Array, scene: _Scene) -> Links:
    """A grain's new links. A neighbour that it had before keeps its history."""
    count = jnp.minimum(count, len(index))
    if own.history is None:
        return own.replace(count=count, held=count, index=index)

    keys = index if scene.names is None else scene.names[index]

    def carry_over(m: Array, history: Array) -> Array:
        neighbor, remembered = row(own.index, m), row(own.history, m)
        neighbor = row(scene.rank, neighbor) if scene.names is None else neighbor

        def place(k: Array, history: Array) -> Array:
            return with_row(history, k, jnp.where(row(keys, k) == neighbor, remembered, row(history, k)))

        return ragged_loop(count, len(index), place, history)

    history = ragged_loop(own.held, len(index), carry_over, jnp.zeros_like(own.history))
    return own.replace(count=count, held=count, index=index, history=history)


def _near_faces(own: _Ball, capacity: int, scene: _Scene) -> tuple[Array, Array]:
    system = scene.system
    assert scene.tree is not None and system.skin is not None
    place, period = own.r - system.box_anchor, periodic_box.period(system)
    jump = jnp.where(place < system.skin, period, jnp.where(place > period - system.skin, -period, 0))
    reach = jnp.where(own.signed_rad > 0, own.signed_rad + system.skin, 0)
    return meshes.search(scene.tree, own.r, reach, jump, system.periodic, capacity)


def _linked(slot: Array, source: Array, own: _Ball, is_large: Any, old: Links, scene: _Scene) -> Any:
    """The links of the grain that was in slot `source`, and the room that its pairs and its faces need."""
    links = row(old, source)
    index, count = _search(len(links.index), slot, own, is_large, scene)
    links = _relinked(links, index, count, scene)
    if links.faces is None:
        return links, (count, None)
    index, faces = _near_faces(own, len(links.faces.index), scene)
    return links.replace(faces=links.faces.replace(count=jnp.minimum(faces, len(index)), index=index)), (
        count,
        faces,
    )


def _linked_large(slot: Array, links: Links, scene: _Scene) -> tuple[Links, Array]:
    index, count = _search(len(links.index), slot, row(scene.balls, slot), None, scene)
    return _relinked(links, index, count, scene), count


_reorder = builtin_kernel(_reordered, (0, None), out_layout=("records", "records", "blocks"))
_link = builtin_kernel(_linked, (0, 0, 0, 0, None, None), out_layout=("blocks", "batch_first"))
_link_large = builtin_kernel(_linked_large, (0, 0, None), out_layout=("blocks", "batch_first"))


def _sorted(plain: Grain, sizes: int, system: System) -> tuple[Array, Array, Any]:
    name = system.search if system.search != "auto" else "cells" if len(plain.r) > _FEW else "all_pairs"
    r, widening = periodic_box.upright(plain.r, system), _widening(system)
    if name == "cells" and (sizes > 1 or plain.group is not None):
        present = (
            plain.rad > 0 if plain.group is None else plain.group != ABSENT
        )  # XLA folds constants slowly
        return levels.prepare(r, plain.reach, present, sizes, widening, system)
    if name == "cells" and system.tilt is not None:
        widening = jnp.ones_like(r[0]).at[0].set(widening)
    return SEARCHES[name](r, (2 * plain.reach.max() + system.skin) * widening, system)


@jax.jit
def rebuild(
    grains: Packed, old: Neighbors, system: System, names: Array | None = None
) -> tuple[Packed, Neighbors]:
    """The grains in new slots, and their list. With `names` for the rows, the old links hold such names."""
    plain = lax.stop_gradient(unpack(grains))
    skin = lax.stop_gradient(2 * SKIN * plain.rad.mean() if system.skin is None else system.skin)
    system, largest = lax.stop_gradient(system.replace(skin=skin)), plain.reach.max()
    source, rank, search = _sorted(plain, old.levels, system)
    grains, *fixed = _reorder(source, grains)
    balls, anchors = lax.stop_gradient(fixed)
    order, slot, large, listed = old.order[source], rank[old.slot], old.large, old.faces
    tree = meshes.tree(system.walls.faces, listed.order) if listed else None
    tree = meshes.tree(system.walls.faces, listed.order) if listed else None
    scene = _Scene(balls, search, largest, system, rank, tree, None if names is None else names[order])
    slots = jnp.arange(grains.count, dtype=jnp.int32)
    links, (counts, faces) = _link(slots, source, balls, large and large.place[order] >= 0, old.links, scene)
    if large:
        long, lengths = _link_large(slot[large.rows], large.links, scene)
        large = large.replace(links=long, needed=jnp.maximum(large.needed, lengths.max()))
    if listed:
        mesh, needed = system.walls.faces, jnp.maximum(listed.needed, faces.max())
        listed = listed.replace(vertices=mesh.vertices, corners=mesh.corners, needed=needed)
    frame = old.frame and Frame(
        periodic_box.center(system), 0 * skin if system.tilt is None else system.tilt, largest
    )
    needed, period = jnp.maximum(old.needed, counts.max()), periodic_box.period(system)
    return grains, Neighbors(
        order, slot, links, anchors, period, skin, needed, frame, listed, large, old.levels
    )

"""The neighbour list as a state holds it. n is the number of grains and d the number of dimensions."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from pallas_sim.kernels import Packed, pack, unpack
from pallas_sim.particles.walls.meshes import FaceLinks, FaceList
from pallas_sim.pytree import Struct, static

Tables = TypeVar("Tables", "Links", FaceLinks)


class Links(Struct):
    """One grain's neighbours, and what its contacts remember."""

    count: Array  # () how many entries of `index` are in use
    held: Array  # () how many of those, from the first, have a history; the others' is left undefined
    index: Array  # (capacity,) the neighbours' slots
    history: Array | None  # (capacity, size); None for a law without history
    wall_history: Array | None  # (parts of walls, size)
    faces: FaceLinks | None = None


class Anchor(Struct):
    """A grain as it was when the list was built."""

    r: Array
    rad: Array  # its extent, if the law reaches across gaps
    frozen: Array  # 1.0 or 0.0
    group: Array | None = None


class Frame(Struct):
    """A deforming box as it was when the list was built."""

    center: Array  # (d,)
    tilt: Array  # ()
    largest: Array  # () of the grains' extents


class Large(Struct):
    """The few grains that are much larger than most. Their long lists are kept apart from the others."""

    rows: Array  # (m,)
    place: Array  # (n,) where each row is among those, or -1
    links: Packed  # of Links, without walls
    needed: Array


class Neighbors(Struct):
    """The neighbour list. It holds grains in slots, sorted so that neighbours are close in memory."""

    order: Array  # (n,) the row of the state that is in each slot
    slot: Array  # (n,) the slot of each row
    links: Packed  # of Links, by slot
    anchors: Packed  # of Anchor, by slot
    period: Array  # (d,) of the box that the list is for; 0 along an open axis
    skin: Array  # () negative if there is no list yet
    needed: Array  # () the most neighbours that any grain has had; above the capacity, some were dropped
    frame: Frame | None = None
    faces: FaceList | None = None
    large: Large | None = None
    levels: int = static(default=1)  # classes of size, each with cells of its own

    @property
    def capacity(self) -> int:
        return room(self.links)


def item_shapes(links: Packed) -> Links:
    return links.tree.unflatten([shape for shape, _ in links.items])


def room(links: Packed) -> int:
    return item_shapes(links).index[0]  # type: ignore[return-value]


def padded(tables: Tables, size: int) -> Tables:
    """The links of all grains, unpacked, with room for at least `size` entries each."""

    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, max(0, size - x.shape[1])), *[(0, 0)] * (x.ndim - 2)])

    names = ("index", "history") if isinstance(tables, Links) else ("index", "normal", "history")
    return tables.replace(**{name: jax.tree.map(pad, getattr(tables, name)) for name in names})


def widened(packed: Packed, pairs: int, faces: int) -> Packed:
    """With room for at least so many neighbours and faces."""
    links = padded(unpack(packed), pairs)
    return pack(links.replace(faces=links.faces and padded(links.faces, faces)), "blocks")


def with_margin(needed: int) -> int:
    return needed + max(2, needed // 4)

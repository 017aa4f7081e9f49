"""Which faces of the meshes are near a grain, and which of those it really touches."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.box_tree import BoxTree, box_tree, z_order
from pallas_sim.geometry.distances import Nearest, from_face, hides
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.walls.tables import Faces
from pallas_sim.kernels import plain, row, with_row
from pallas_sim.pytree import Struct

_SAME_CONTACT = 0.9  # the least cosine between a contact's normals at one step and the next


class FaceLinks(Struct):
    """One grain's faces. A contact's history goes by its normal, so that it passes from face to face."""

    count: Array  # () how many entries of `index` are in use
    index: Array  # (capacity,)
    held: Array  # () how many contacts the next two remember
    normal: Array  # (capacity, d)
    history: Array | None  # (capacity, size)


class FaceList(Struct):
    """The meshes as they were when the list was built."""

    order: Array  # (faces,) such that neighbours in it are close in space; it affects only the speed
    vertices: Array
    corners: Array
    needed: Array  # () the most faces that have been near any grain


def unlisted(faces: Faces) -> FaceList:
    vertices = lax.stop_gradient(faces.vertices.high)
    order = z_order(vertices[faces.corners])
    return FaceList(order=order, vertices=vertices, corners=faces.corners, needed=jnp.int32(0))


def have_moved(faces: Faces, known: FaceList, skin: Array) -> Array:
    return (4 * ((faces.vertices.high - known.vertices) ** 2).sum(1) > skin * skin).any()


class Tree(Struct):
    """The faces in the order of their tree of boxes."""

    boxes: BoxTree
    corners: Array  # (faces, d, d)
    order: Array  # (faces,) the index of each in the walls' table

    def near(self, r: Array, reach: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        """Appends the faces within `reach` of r to `found`, which holds their indices and their number."""

        def is_near(lower: Array, upper: Array, _: object) -> Array:
            gap = jnp.maximum(jnp.maximum(lower - r, r - upper), 0)
            return gap @ gap < reach * reach

        def measure(k: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
            index, count = found = plain(found)
            estimate, _ = from_face(Twofold(r), Twofold(row(self.corners, k)))
            return lax.cond(
                estimate.distance.high < reach,
                lambda: (with_row(index, count, row(self.order, k)), count + 1),
                lambda: found,
            )

        return plain(self.boxes.walk(np.int32(0), np.int32(len(self.order)), is_near, measure, found))


def tree(faces: Faces, order: Array) -> Tree:
    corners = faces.vertices.high[faces.corners[order]]
    return Tree(boxes=box_tree(corners), corners=corners, order=order)


def search(
    tree: Tree, r: Array, reach: Array, jump: Array, periodic: tuple[bool, ...], capacity: int
) -> tuple[Array, Array]:
    """The faces near r, and their number. `jump` is where a grain at the box's edge may wrap to, from r."""
    images = np.array(list(itertools.product(*[(False, True)[: 1 + wraps] for wraps in periodic])))

    def image(k: Array, found: tuple[Array, Array]) -> tuple[Array, Array]:
        axes = row(jnp.asarray(images), k)
        possible = (~axes | (jump != 0)).all() & (reach > 0)
        return lax.cond(
            possible, lambda: tree.near(r + jnp.where(axes, jump, 0), reach, found), lambda: found
        )

    none = jnp.zeros(capacity, jnp.int32), np.int32(0)
    return lax.fori_loop(np.int32(0), np.int32(len(images)), image, none)


def _rounding(r: Twofold, rad: Array) -> Array:
    """By how much two faces may disagree on the distance to a point that they share."""
    eps = np.finfo(rad.dtype).eps
    far = jnp.abs(r.high).max() * (1 if r.low is None else 16 * eps)
    return lax.stop_gradient(4 * eps * (far + rad))


def nearest(faces: Faces, face: Array, r: Twofold, rad: Array) -> Nearest:
    return from_face(r, faces.corners_of(face), _rounding(r, rad))[0]


class _Candidate(NamedTuple):
    face: Array
    normal: Array
    distance: Array
    rank: Array  # the least wins


def _within(
    faces: Faces, links: FaceLinks, r: Twofold, rad: Array, extent: Array
) -> tuple[_Candidate, Array]:
    """A table of the listed faces that are within `extent`, and their number."""
    rounding = _rounding(r, rad)

    def consider(k: Array, found: tuple[_Candidate, Array]) -> tuple[_Candidate, Array]:
        table, count = found
        face = row(links.index, k)

        def measure() -> tuple[_Candidate, Array]:
            (normal, distance), over = from_face(r, faces.corners_of(face), rounding)
            rank = distance.high - jnp.where(over, rounding, 0)  # a face's own normal is the exact one
            entry = _Candidate(face=face, normal=normal, distance=distance.high, rank=rank)
            is_within = (distance - extent).high < 0
            if faces.active is not None:  # or a face that is off would hide one that is on
                is_within &= faces.is_on(face)
            return lax.cond(is_within, lambda: (with_row(table, count, entry), count + 1), lambda: found)

        return (
            measure()
            if r.low is None
            else lax.cond(faces.estimate(face, r).at_least < extent, measure, lambda: found)
        )

    blank = jnp.zeros(len(links.index), rad.dtype)
    empty = _Candidate(
        face=jnp.zeros_like(links.index), normal=jnp.zeros_like(links.normal), distance=blank, rank=blank
    )
    return lax.fori_loop(np.int32(0), links.count, consider, (empty, np.int32(0)))


def touched(faces: Faces, links: FaceLinks, r: Twofold, rad: Array, extent: Array) -> tuple[Array, Array]:
    """The faces that give a grain a contact each, and their number.

    Where several faces share the nearest point, or continue one smooth surface, only the nearest counts.
    """
    faces, r, rad, extent = lax.stop_gradient((faces, r, rad, extent))
    table, count = _within(faces, links, r, rad, extent)
    slack = 1e-3 * rad + 2 * _rounding(r, rad)

    def choose(k: Array, chosen: tuple[Array, Array]) -> tuple[Array, Array]:
        own = row(table, k)

        def compare(m: Array, hidden: Array) -> Array:
            other = row(table, m)
            nearer = (other.rank < own.rank) | ((other.rank == own.rank) & (m < k))
            return hidden | (nearer & hides(other.normal, other.distance, own.normal, own.distance, slack))

        index, length = chosen
        hidden = lax.fori_loop(np.int32(0), count, compare, jnp.zeros((), bool))
        return lax.cond(hidden, lambda: chosen, lambda: (with_row(index, length, own.face), length + 1))

    return lax.fori_loop(np.int32(0), count, choose, (jnp.zeros_like(links.index), np.int32(0)))


def predecessor(links: FaceLinks, normal: Array) -> Array:
    """The earlier contact whose normal was most like this one, or -1 if this one is new."""
    normal, earlier = lax.stop_gradient((normal, links.normal))

    def compare(k: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        index, likeness = best
        cosine = row(earlier, k) @ normal
        return jnp.where(cosine > likeness, k, index), jnp.maximum(cosine, likeness)

    none = np.int32(-1), jnp.asarray(_SAME_CONTACT, normal.dtype)
    return lax.fori_loop(np.int32(0), links.held, compare, none)[0]

"""Which faces of the meshes are near a grain, and which of those it really touches."""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.box_tree import BoxTree, box_tree, z_order
from pallas_sim.geometry.distances import from_face, hides
from pallas_sim.kernels import row, with_row
from pallas_sim.particles.walls.tables import Faces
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
    vertices = lax.stop_gradient(faces.vertices)
    order = z_order(vertices[faces.corners])
    return FaceList(order=order, vertices=vertices, corners=faces.corners, needed=jnp.int32(0))


def have_moved(faces: Faces, known: FaceList, skin: Array) -> Array:
    return (4 * ((faces.vertices - known.vertices) ** 2).sum(1) > skin * skin).any()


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
            index, count = found
            distance = from_face(r, row(self.corners, k), 0 * reach)[1]
            return lax.cond(
                distance < reach,
                lambda: (with_row(index, count, row(self.order, k)), count + 1),
                lambda: found,
            )

        return self.boxes.walk(np.int32(0), np.int32(len(self.order)), is_near, measure, found)


def tree(faces: Faces, order: Array) -> Tree:
    corners = faces.vertices[faces.corners[order]]
    return Tree(boxes=box_tree(corners), corners=corners, order=order)


def search(tree: Tree, r: Array, reach: Array, jump: Array, periodic: tuple[bool, ...], capacity: int) -> Any:
    """The faces near r, and their number. `jump` is where a grain at the box's edge may wrap to, from r."""
    images = np.array(list(itertools.product(*[(False, True)[: 1 + wraps] for wraps in periodic])))

    def image(k: Array, found: Any) -> Any:
        axes = row(jnp.asarray(images), k)
        possible = (~axes | (jump != 0)).all() & (reach > 0)
        return lax.cond(
            possible, lambda: tree.near(r + jnp.where(axes, jump, 0), reach, found), lambda: found
        )

    return lax.fori_loop(
        np.int32(0), np.int32(len(images)), image, (jnp.zeros(capacity, jnp.int32), np.int32(0))
    )


def _rounding(r: Array, rad: Array) -> Array:
    return lax.stop_gradient(4 * np.finfo(r.dtype).eps * (jnp.abs(r).max() + rad))


def nearest(faces: Faces, face: Array, r: Array, rad: Array) -> tuple[Array, Array, Array]:
    return faces.nearest(face, r, _rounding(r, rad))


def touched(faces: Faces, links: FaceLinks, r: Array, rad: Array, extent: Array) -> tuple[Array, Array]:
    """The faces that give a grain a contact each, and their number.

    Where several faces share the nearest point, or continue one smooth surface, only the nearest counts.
    """
    faces, r, rad, extent = lax.stop_gradient((faces, r, rad, extent))
    capacity, rounding, zero = len(links.index), _rounding(r, rad), np.int32(0)

    def measure(k: Array, found: Any) -> Any:
        (rows, count), face = found, row(links.index, k)
        normal, distance, over = nearest(faces, face, r, rad)
        rank = jnp.where(over, distance - rounding, distance)  # a face's own normal is the exact one
        return lax.cond(
            distance < extent,
            lambda: (with_row(rows, count, (face, normal, distance, rank)), count + 1),
            lambda: found,
        )

    blank = jnp.zeros(capacity, r.dtype)
    rows = jnp.zeros(capacity, jnp.int32), jnp.zeros((capacity, len(r)), r.dtype), blank, blank
    rows, count = lax.fori_loop(zero, links.count, measure, (rows, zero))

    def choose(k: Array, chosen: Any) -> Any:
        face, normal, distance, rank = row(rows, k)

        def compare(m: Array, hidden: Array) -> Array:
            _, other_normal, other_distance, other_rank = row(rows, m)
            nearer = (other_rank < rank) | ((other_rank == rank) & (m < k))
            slack = 1e-3 * rad + 2 * rounding
            return hidden | (nearer & hides(other_normal, other_distance, normal, distance, slack))

        hidden = lax.fori_loop(zero, count, compare, jnp.zeros((), bool))
        return lax.cond(hidden, lambda: chosen, lambda: (with_row(chosen[0], chosen[1], face), chosen[1] + 1))

    return lax.fori_loop(zero, count, choose, (jnp.zeros(capacity, jnp.int32), zero))


def remembered(links: FaceLinks, normal: Array) -> Array | None:
    """The history of the earlier contact whose normal was most like this one."""
    if links.history is None:
        return None
    normal, earlier = lax.stop_gradient((normal, links.normal))

    def compare(k: Array, best: Any) -> Any:
        cosine = row(earlier, k) @ normal
        return jnp.where(cosine > best[1], k, best[0]), jnp.maximum(cosine, best[1])

    k, _ = lax.fori_loop(
        np.int32(0), links.held, compare, (np.int32(-1), jnp.asarray(_SAME_CONTACT, normal.dtype))
    )
    return jnp.where(k >= 0, row(links.history, jnp.maximum(k, 0)), 0)

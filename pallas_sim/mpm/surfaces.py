"""The walls as a step sees them, and which of their surfaces are near a point."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry import twofold
from pallas_sim.geometry.box_tree import BoxTree, box_tree
from pallas_sim.geometry.distances import NEAREST, from_face, hides
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.walls.tables import Parts, Walls
from pallas_sim.kernels import plain, row, with_row
from pallas_sim.toolkit import Struct, ragged_loop, static

T = TypeVar("T")


class Surface(NamedTuple):
    """A wall's surface, seen from a point."""

    normal: Array  # (d,) towards the point
    distance: Array  # negative inside a solid
    wall: Array
    covers: Array  # whether the point is over a face, rather than beyond its edge


class Triangles(Struct):
    """The faces of all meshes, in the order of their tree."""

    boxes: BoxTree
    corners: Array  # (faces, d, d)
    wall: Array


class Colliders(Struct):
    """The walls at one time, measured from the grid's anchor, so that one part is enough for each number."""

    walls: Walls  # without its faces
    triangles: Triangles | None
    friction: Array  # (walls,)
    sticky: tuple[bool, ...] = static()
    two_sided: bool = static()  # whether particles may be on both sides of a surface

    def velocity(self, surface: Surface, x: Array) -> Array:
        return self.walls.velocity_at(surface.wall, Twofold(x), surface.normal)


def near_anchor(walls: Walls, anchor: Twofold, order: Array | None) -> tuple[Walls, Triangles | None]:
    """Posed walls, from a new origin. `order` is that of the faces in their tree."""
    anchor = anchor[None]

    def moved(parts: Parts) -> Parts:
        point, size = parts.point - anchor, parts.size
        if parts.kind == "plane":  # whose point may be far away along it
            size -= jax.vmap(twofold.dot)(point, parts.axes[:, 0])[:, None]
            point = point.scaled(0)
        return parts.replace(point=point.rough(), axes=parts.axes.rough(), size=size.rough())

    triangles = None
    if faces := walls.faces:
        corners = (faces.vertices - anchor).high[faces.corners[order]]
        triangles = Triangles(
            boxes=box_tree(lax.stop_gradient(corners)), corners=corners, wall=faces.wall[order]
        )
    pivot = (walls.pivot - anchor).rough()
    return walls.replace(parts=tuple(map(moved, walls.parts)), faces=None, pivot=pivot), triangles


def _covers(part: Parts, normal: Array) -> Array:
    """Whether a normal is that of one of the part's faces, and not of an edge."""
    axes, size, is_flat = part.axes.high, part.size.high, lambda cosine: jnp.abs(cosine) > 0.98
    cosine = normal @ axes[0]
    if part.kind == "block":
        return is_flat(axes @ normal).any()
    if part.kind == "rod":
        return is_flat(cosine) | (jnp.abs(cosine) < 0.2)
    if part.kind == "band":
        length, rise = size[0], size[2] - size[1]
        sine = jnp.sqrt(jnp.maximum(1 - cosine * cosine, 0))
        return jnp.abs(jnp.abs(cosine) * length - sine * jnp.abs(rise)) < 0.2 * jnp.hypot(length, rise)
    return jnp.ones((), bool)


def over_surfaces(
    colliders: Colliders,
    x: Array,
    reach: Array,
    visit: Callable[[Surface, T], T],
    carry: T,
    overhang: Array | None = None,
) -> T:
    """Runs `carry = visit(surface, carry)` for the surfaces within `reach` of x.

    With an `overhang`, a mesh's faces count as that much wider, and their edges do not count.
    """

    def over_parts(parts: Parts, carry: T) -> T:
        def attempt(carry: T, part: Parts) -> tuple[T, None]:
            normal, distance = NEAREST[parts.kind](Twofold(x - part.point.high), part.axes, part.size)

            def near() -> T:
                covers = _covers(*lax.stop_gradient((part, normal)))
                return visit(Surface(normal, distance.high, part.wall, covers), carry)

            return lax.cond(
                (distance.high < reach) & colliders.walls.is_on(part.wall), near, lambda: carry
            ), None

        return lax.scan(attempt, carry, parts)[0]

    for parts in colliders.walls.parts:
        carry = over_parts(parts, carry)
    if (triangles := colliders.triangles) is None:
        return carry
    faces, count = _nearest_faces(*lax.stop_gradient((colliders, x, reach, overhang)))

    def at_face(k: Array, carry: T) -> T:
        return visit(_surface(triangles, row(faces, k), x, lax.stop_gradient(overhang)), carry)

    return ragged_loop(count, len(faces), at_face, carry)


def _surface(triangles: Triangles, face: Array, x: Array, overhang: Array | None) -> Surface:
    corners = Twofold(row(triangles.corners, face))
    (normal, distance), covers = from_face(Twofold(x), corners, 0.0 if overhang is None else overhang)
    return Surface(normal, distance.high, row(triangles.wall, face), covers)


class _Found(NamedTuple):
    face: Array
    normal: Array
    distance: Array


def _nearest_faces(
    colliders: Colliders, x: Array, reach: Array, overhang: Array | None
) -> tuple[Array, Array]:
    """As many faces as can meet in a corner, and their number: each the nearest that no earlier one hides."""
    triangles, dim = colliders.triangles, len(x)
    assert triangles is not None
    none = _Found(face=np.int32(-1), normal=jnp.zeros_like(x), distance=reach)

    def search(state: tuple[Array, Array, _Found]) -> tuple[Array, Array, _Found]:
        _, count, earlier = state

        def enters(lower: Array, upper: Array, best: _Found) -> Array:
            gap = jnp.maximum(jnp.maximum(lower - x, x - upper), 0)
            return gap @ gap < best.distance**2 + (0 if overhang is None else overhang**2)

        def measure(face: Array, best: _Found) -> _Found:
            normal, distance, wall, covers = _surface(triangles, face, x, overhang)
            hidden = jax.vmap(hides, (0, 0, None, None, None))(
                earlier.normal, earlier.distance, normal, distance, 1e-3 * reach
            )
            counts = (
                ~(hidden & (earlier.face >= 0)).any()
                & colliders.walls.is_on(wall)
                & (covers | (overhang is None))
            )
            found = _Found(face=face, normal=normal, distance=distance)
            return jax.tree.map(
                lambda *x: jnp.where(counts & (distance < best.distance), *x), found, plain(best)
            )

        best = plain(triangles.boxes.walk(np.int32(0), np.int32(len(triangles.wall)), enters, measure, none))
        count, earlier = count + (best.face >= 0), with_row(earlier, count, best)
        return (best.face >= 0) & (count < dim), count, earlier

    start = jnp.ones((), bool), np.int32(0), jax.tree.map(lambda x: jnp.stack([x] * dim), none)
    _, count, found = lax.while_loop(lambda state: state[0], search, start)
    return found.face, count

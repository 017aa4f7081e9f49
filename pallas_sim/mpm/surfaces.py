"""The walls as a step sees them, and which of their surfaces are near a point."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry import twofold
from pallas_sim.geometry.box_tree import box_tree
from pallas_sim.geometry.distances import NEAREST
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.walls.tables import Parts, Walls
from pallas_sim.geometry.walls.triangles import Surface, Triangles, nearest_faces, surface_of
from pallas_sim.toolkit import Struct, ragged_loop, static

T = TypeVar("T")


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
    faces, count = nearest_faces(*lax.stop_gradient((triangles, colliders.walls, x, reach, overhang)))

    def at_face(k: Array, carry: T) -> T:
        return visit(surface_of(triangles, faces[k], x, lax.stop_gradient(overhang)), carry)

    return ragged_loop(count, len(faces), at_face, carry)

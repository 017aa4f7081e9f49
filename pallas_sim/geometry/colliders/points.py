"""The signed distance of a point from a solid, and the outward normal there, both in the solid's own frame.

Sizes are as in MuJoCo's `geom_size`, and a capsule or a cylinder lies along z.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.distances import NEAREST, from_face
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import dot, sign, unit_or
from pallas_sim.kernels import row

_NEWTON_STEPS = 8
_OFF_PLANE = 1e-6  # of a semi-axis: on a plane of symmetry, an ellipsoid may have two nearest points


class Surface(NamedTuple):
    normal: Array  # (3,)
    distance: Array  # () negative inside


def from_sphere(x: Array, size: Array) -> Surface:
    normal, length = unit_or(x, np.array([1, 0, 0], x.dtype))
    return Surface(normal=normal, distance=length - size[0])


def from_capsule(x: Array, size: Array) -> Surface:
    return from_sphere(x.at[2].add(-jnp.clip(x[2], -size[1], size[1])), size)


def _as_wall(kind: str, x: Array, axes: list[int], size: Array) -> Surface:
    nearest = NEAREST[kind](Twofold(x), Twofold(jnp.asarray(np.eye(3)[axes], x.dtype)), Twofold(size))
    return Surface(normal=nearest.normal, distance=nearest.distance.high)


def from_cylinder(x: Array, size: Array) -> Surface:
    return _as_wall("rod", x, [2, 0, 1], size[:2])


def from_box(x: Array, size: Array) -> Surface:
    return _as_wall("block", x, [0, 1, 2], size)


def from_ellipsoid(x: Array, size: Array) -> Surface:
    """With semi-axes a, the nearest point is a^2 x / (a^2 + t), for the t that puts it on the surface.

    The unknown is t plus the least a^2, which is positive. Newton's method on one over the length of
    a x / (a^2 + t) rises to it steadily from below, since that function is concave.
    """
    x = sign(x) * jnp.maximum(jnp.abs(x), _OFF_PLANE * size)
    least = lax.stop_gradient(jnp.min(size * size))
    weighted, excess = size * x, size * size - least

    def improved(shift: Array, weighted: Array, excess: Array) -> Array:
        inverse = 1 / (excess + shift)
        squares = (weighted * inverse) ** 2
        total = squares.sum()
        return shift + (jnp.sqrt(total) - 1) * total / dot(squares, inverse)

    held = lax.stop_gradient((weighted, excess))
    below = jnp.max(jnp.abs(held[0]) - held[1])
    shift = lax.fori_loop(0, _NEWTON_STEPS, lambda _, shift: improved(shift, *held), below)
    shift = improved(shift, weighted, excess)  # one step from the root has the root's derivative
    normal, length = unit_or(x / (excess + shift), 0)
    return Surface(normal=normal, distance=(shift - least) * length)


class Triangles(NamedTuple):
    """The faces of convex hulls."""

    planes: Array  # (faces, 4) the outward normal, and the height of the origin over the face
    corners: Array  # (faces, 3, 3)


def _from_plane(x: Array, hulls: Triangles, face: Array, stretch: Array) -> Surface:
    plane = row(hulls.planes, face)
    normal = plane[:3] * (1 / stretch)
    scale = lax.rsqrt(dot(normal, normal))
    return Surface(normal=normal * scale, distance=(dot(normal, x) + plane[3]) * scale)


def _from_triangle(x: Array, hulls: Triangles, face: Array, stretch: Array) -> tuple[Surface, Array]:
    nearest, is_over = from_face(Twofold(x), Twofold(row(hulls.corners, face) * stretch[None]))
    return Surface(normal=nearest.normal, distance=nearest.distance.high), is_over


def _nearest_face(
    x: Array, hulls: Triangles, span: Array, stretch: Array, within: Array | float
) -> tuple[Array, Array]:
    """The face, and whether its plane gives the distance: inside, beyond `within`, or over its interior."""

    def higher(face: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        height = _from_plane(x, hulls, face, stretch).distance
        return jnp.maximum(height, best[0]), jnp.where(height > best[0], face, best[1])

    far = jnp.asarray(np.inf, x.dtype)
    height, top = lax.fori_loop(span[0], span[1], higher, (-far, span[0]))

    def nearer(face: Array, best: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        def measured() -> tuple[Array, Array, Array]:
            surface, is_over = _from_triangle(x, hulls, face, stretch)
            wins = surface.distance < best[0]
            least = jnp.minimum(surface.distance, best[0])
            return least, jnp.where(wins, face, best[1]), jnp.where(wins, is_over, best[2])

        return lax.cond(_from_plane(x, hulls, face, stretch).distance > 0, measured, lambda: best)

    stop = jnp.where((height > 0) & (height < within), span[1], span[0])
    distance, face, is_flat = lax.fori_loop(span[0], stop, nearer, (far, top, jnp.ones((), bool)))
    # Right above the seam of two triangles in one plane, the way from the seam is mere rounding.
    on_top = distance < height + 16 * np.finfo(x.dtype).eps * jnp.abs(x).max()
    return jnp.where(on_top, top, face), is_flat | on_top


def from_hull(x: Array, hulls: Triangles, span: Array, stretch: Array, within: Array | float) -> Surface:
    """From the faces `span[0]` to `span[1]`, scaled by `stretch`. Beyond `within` it may fall short."""
    face, is_flat = _nearest_face(*lax.stop_gradient((x, hulls, span, stretch, within)))
    return lax.cond(
        is_flat,
        lambda: _from_plane(x, hulls, face, stretch),
        lambda: _from_triangle(x, hulls, face, stretch)[0],
    )

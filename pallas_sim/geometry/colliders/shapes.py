"""Contact geometry of planes, spheres and capsules, for one pair.

A collider returns a fixed number of candidate contacts. Those that do not apply are FAR away.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import TINY, cross, dot, unit

FAR = 1e10


class Shape(NamedTuple):
    pos: Array  # (3,)
    mat: Array  # (3, 3) the columns are its axes
    size: Array  # (3,) as geom_size

    @property
    def axis(self) -> Array:
        """A plane's normal, or the direction of a capsule."""
        return self.mat[:, 2]


class Touch(NamedTuple):
    dist: Array  # () between the surfaces; negative when they overlap
    pos: Array  # (3,) midway between the surfaces
    normal: Array  # (3,) from the first shape to the second
    tangent: Array | None = None  # (3,) a hint for the first friction direction

    def only_if(self, condition: Array) -> "Touch":
        return self._replace(dist=jnp.where(condition, self.dist, FAR))


def plane_ball(plane: Shape, center: Array, radius: Array | float) -> Touch:
    dist = dot(center - plane.pos, plane.axis) - radius
    return Touch(dist=dist, pos=center - plane.axis * (radius + dist / 2), normal=plane.axis)


def plane_sphere(plane: Shape, sphere: Shape) -> list[Touch]:
    return [plane_ball(plane, sphere.pos, sphere.size[0])]


def plane_capsule(plane: Shape, capsule: Shape) -> list[Touch]:
    half = capsule.axis * capsule.size[1]
    ends = capsule.pos + half, capsule.pos - half
    return [plane_ball(plane, end, capsule.size[0])._replace(tangent=capsule.axis) for end in ends]


def balls(a: Shape, b: Shape, center_a: Array, center_b: Array) -> Touch:
    """The contact of two round shapes, given the nearest points of their cores."""
    offset = center_b - center_a
    coincide = dot(offset, offset) < TINY**2
    normal, length = unit(jnp.where(coincide, cross(a.axis, b.axis), offset))
    dist = jnp.where(coincide, 0, length) - a.size[0] - b.size[0]
    return Touch(dist=dist, pos=center_a + normal * (a.size[0] + dist / 2), normal=normal)


def sphere_sphere(a: Shape, b: Shape) -> list[Touch]:
    return [balls(a, b, a.pos, b.pos)]


def sphere_capsule(sphere: Shape, capsule: Shape) -> list[Touch]:
    along = jnp.clip(dot(sphere.pos - capsule.pos, capsule.axis), -capsule.size[1], capsule.size[1])
    return [balls(sphere, capsule, sphere.pos, capsule.pos + along * capsule.axis)]


class Segments(NamedTuple):
    """Two segments, each a centre, a unit direction and a half-length."""

    offset: Array  # from the first centre to the second
    axis_a: Array
    axis_b: Array
    half_a: Array
    half_b: Array

    def crossing(self, parallel_below: float) -> tuple[Array, Array]:
        """Where the first line is nearest to the second, and whether sin^2 of their angle is too small."""
        # Cross products, unlike 1 - cos^2, stay accurate at small angles.
        normal = cross(self.axis_a, self.axis_b)
        sine2 = dot(normal, normal)
        parallel = sine2 <= parallel_below
        return dot(normal, cross(self.offset, self.axis_b)) / jnp.where(parallel, 1, sine2), parallel

    def settle(self, guess: Array) -> tuple[Array, Array]:
        """The nearest points, as distances from the centres, starting from `guess` on the first segment."""
        cosine = dot(self.axis_a, self.axis_b)
        s = jnp.clip(guess, -self.half_a, self.half_a)
        free = cosine * s - dot(self.offset, self.axis_b)
        t = jnp.clip(free, -self.half_b, self.half_b)
        back = jnp.clip(cosine * t + dot(self.offset, self.axis_a), -self.half_a, self.half_a)
        return jnp.where(t == free, s, back), t


def capsule_capsule(a: Shape, b: Shape) -> list[Touch]:
    """One contact, or one at each end of the overlap if the capsules are parallel."""
    segments = Segments(
        offset=b.pos - a.pos, axis_a=a.axis, axis_b=b.axis, half_a=a.size[1], half_b=b.size[1]
    )
    crossing, parallel = segments.crossing(1e-8)

    def touch(guess: Array) -> Touch:
        s, t = segments.settle(guess)
        return balls(a, b, a.pos + s * a.axis, b.pos + t * b.axis)

    return [touch(jnp.where(parallel, -a.size[1], crossing)), touch(a.size[1]).only_if(parallel)]

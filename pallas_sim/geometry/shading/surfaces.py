"""From where a ray meets a shape to the colour that it sees."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.shading.lights import Light, finished, lit_by
from pallas_sim.geometry.shading.textures import Paint, sky_point, texture_at
from pallas_sim.geometry.vectors import dot, matvec, sign, unit_or, vecmat
from pallas_sim.kernels import loop, plain, row

_MESH = 7  # the tracer's kind


class Looks(NamedTuple):
    """How all shapes look. Pass it to a kernel as a shared argument. A table that is None costs nothing."""

    paints: Paint  # a row for each label. The last is the sky's
    texels: Any  # (n,) int32 of an Atlas, or None
    uv: Any  # (faces, 3, 2) at the corners of all meshes, or None
    normals: Any  # (faces, 3, 3) likewise, in each mesh's frame


class Seen(NamedTuple):
    paint: Paint
    texture: Array  # (3,)
    normal: Array  # (3,) smoothed, and on the side from which the ray comes
    face_normal: Array  # (3,) the true one, on the same side


def seen_at(looks: Looks, met: Any, way: Array, pixel_angle: Array, pixel_width: Any = 0.0) -> Seen:
    """What a ray sees where it `met` a surface. One that missed sees the sky.

    A pixel is `pixel_width + pixel_angle * distance` wide, in m.
    """
    looks, met, way = plain((looks, met, way))
    is_sky, is_mesh = met.label < 0, met.kind == _MESH
    paint = row(looks.paints, jnp.where(is_sky, len(looks.paints.rgba) - 1, met.label))
    paint = jax.tree.map(lambda x: x if x.dtype == jnp.int32 else x.astype(way.dtype), paint)
    face = jnp.where(is_mesh & ~is_sky, met.part, 0)
    normal = face_normal = -sign(dot(met.normal, way)) * met.normal
    if looks.normals is not None:
        smooth = unit_or(matvec(met.mat, vecmat(met.weights, row(looks.normals, face))), normal)[0]
        normal = jnp.where(is_mesh, sign(dot(smooth, normal)) * smooth, normal)
    texture = jnp.ones_like(way)
    if looks.texels is not None:
        uv = jnp.zeros(2, way.dtype) if looks.uv is None else vecmat(met.weights, row(looks.uv, face))
        slant = jnp.sqrt(jnp.maximum(-dot(face_normal, way), 1e-4))  # between a pixel's length and its width
        footprint = jnp.where(is_sky, pixel_angle, (pixel_width + pixel_angle * met.distance) / slant)
        point = jnp.where(is_sky, sky_point(way), met.local_point)
        texture = texture_at(looks.texels, paint, point, uv, footprint)
    return Seen(paint=paint, texture=texture, normal=normal, face_normal=face_normal)


def off_surface(point: Array, face_normal: Array, distance: Array) -> Array:
    """Where a ray can start without meeting the same surface by rounding. `distance` is how far it came."""
    return point + face_normal * (2e-5 * (distance + abs(point).max()))


def shade(
    looks: Looks,
    lights: Light,
    met: Any,
    start: Array,
    way: Array,
    pixel_angle: Array,
    pixel_width: Any = 0.0,
    is_blocked: Callable[[Array, Array, Array], Array] | None = None,
) -> Array:
    """(3,) from 0 to 1: the colour that a ray sees, by the rules of MuJoCo's own renderer.

    Args:
        looks: of all shapes.
        lights: with a leading axis, in the ray's frame.
        met: the tracer's Surface. Its label is negative for a miss.
        start: (3,) of the ray.
        way: (3,) its unit direction.
        pixel_angle: by how much a pixel widens over 1 m.
        pixel_width: a pixel's width at the start, in m.
        is_blocked: for shadows, a function of a ray's start, direction and length, which may be negative.
    """
    seen, is_sky = seen_at(looks, met, way, pixel_angle, pixel_width), met.label < 0
    distance = jnp.where(is_sky, 0, met.distance)
    point = start + distance * way
    lifted = off_surface(point, seen.face_normal, distance)

    def is_hidden(towards: Array, length: Array) -> Array:
        assert is_blocked is not None
        return is_blocked(lifted, towards, jnp.where(is_sky, -1, length))

    def add(k: Array, total: Array) -> Array:
        light = jax.tree.map(lambda x: x.astype(way.dtype), row(lights, k))
        return total + lit_by(light, seen.paint, point, seen.normal, way, is_blocked and is_hidden)

    light = loop(0, len(lights.pos), add, jnp.zeros(3, way.dtype))[:]
    return finished(seen.paint, jnp.where(is_sky, seen.paint.rgba[:3], light), seen.texture)

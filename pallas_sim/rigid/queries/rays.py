"""What one ray finds."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.tracing import Scene, first_hit, surface_at
from pallas_sim.geometry.vectors import matvec, unit_or
from pallas_sim.kernels import row
from pallas_sim.pytree import Struct


class RayHits(Struct):
    """What rays have met. Shapes are those of one ray; in front come the environments, and then the rays.

    Attributes:
        dist: () how far the ray went, or -1 for a miss. It is in m if the direction is a unit vector, and
            otherwise in multiples of it. It is NaN if the ray or the state is not finite.
        geom: () the number of the geom, or -1 for a miss.
        normal: (3,) the unit vector that points out of the surface, in the world. Zeros for a miss.
    """

    dist: Array
    geom: Array
    normal: Array


class Rays(NamedTuple):
    """Each is (environments, rays, 3), where either count may be 1 for all."""

    origins: Array
    directions: Array

    def of(self, item: Array) -> tuple[Array, "Rays"]:
        """An item's environment and its ray. Items count through one environment's rays after another's."""
        count = np.int32(max(x.shape[1] for x in self))
        world, ray = lax.div(item, count), lax.rem(item, count)
        own = (row(row(x, world if len(x) > 1 else 0), ray if x.shape[1] > 1 else 0) for x in self)
        return world, Rays(*own)


class Eye(NamedTuple):
    """The frame in which an environment's rays are given. With only an anchor, that is the world."""

    anchor: Array  # (3,)
    pos: Array | None = None  # (3,) from the anchor
    mat: Array | None = None  # (3, 3)
    heading: Array | None = None  # (2,) in place of `mat` for a level frame: its yaw's cosine and sine

    def turned(self, vector: Array) -> Array:
        if self.heading is None:
            return vector if self.mat is None else matvec(self.mat, vector)
        (cos, sin), (x, y, z) = self.heading, vector
        return jnp.stack([cos * x - sin * y, sin * x + cos * y, z])

    def placed(self, point: Array) -> Array:
        return point - self.anchor if self.pos is None else self.pos + self.turned(point)


def cast(scene: Scene, start: Array, direction: Array, limit: Array) -> RayHits:
    """`geom` is the label of the shape. `limit` is in multiples of the direction, as the distance is."""
    way, length = unit_or(direction, jnp.nan)
    is_valid = jnp.all(jnp.isfinite(start)) & jnp.all(jnp.isfinite(way))
    hit = first_hit(scene, start, way, limit * length)
    surface = surface_at(scene, hit, start, way)
    dist = jnp.where(hit.shape >= 0, surface.distance / length, jnp.where(is_valid, -1, jnp.nan))
    return RayHits(dist=dist, geom=hit.label, normal=surface.normal)


def one_ray(item: Array, rays: Rays, eyes: Eye, scene: Scene, limit: tuple[Array]) -> RayHits:
    world, (origin, direction) = rays.of(item)
    eye = row(eyes, world)
    return cast(scene.of_world(world, eye.anchor), eye.placed(origin), eye.turned(direction), *limit)


def one_height(item: Array, rays: Rays, eyes: Eye, scene: Scene, reach: tuple[Array, Array]) -> Array:
    """The ray's direction is a constant here, which saves much of its arithmetic."""
    world, (point, _) = rays.of(item)
    eye, (above, below) = row(eyes, world), reach
    down = jnp.array([0, 0, -1], above.dtype)
    start = eye.placed(point).at[2].add(above)
    dist = cast(scene.of_world(world, eye.anchor), start, down, above + below).dist
    return jnp.where(dist < 0, below, dist - above)

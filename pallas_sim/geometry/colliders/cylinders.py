"""The contacts of cylinders and ellipsoids that have a closed form."""

import math

import jax.numpy as jnp
from jax import lax

from pallas_sim.geometry.colliders.boxes import to_world
from pallas_sim.geometry.colliders.shapes import Shape, Touch, plane_ball
from pallas_sim.geometry.vectors import TINY, matvec, sign, unit, vecmat


def plane_ellipsoid(plane: Shape, ellipsoid: Shape) -> list[Touch]:
    down = unit(-vecmat(plane.axis, ellipsoid.mat) * ellipsoid.size)[0]
    return [plane_ball(plane, ellipsoid.pos + matvec(ellipsoid.mat, down * ellipsoid.size), 0.0)]


def plane_cylinder(plane: Shape, cylinder: Shape) -> list[Touch]:
    """Both ends of its side's lowest line, and two more corners of a regular triangle on the lower rim."""
    up = vecmat(plane.axis, cylinder.mat)
    outward, tilt = unit(-up[:2])
    # The lowest point races round the rim of a cylinder that stands almost upright, and that slope is noise.
    x, y = cylinder.size[0] * jnp.where(
        tilt**2 < jnp.finfo(up.dtype).eps, lax.stop_gradient(outward), outward
    )
    z = sign(-up[2]) * cylinder.size[1]
    sine = math.sqrt(0.75)
    points = [(x, y, z), (x, y, -z), *((-x / 2 - s * y, -y / 2 + s * x, z) for s in (sine, -sine))]
    return [plane_ball(plane, cylinder.pos + matvec(cylinder.mat, jnp.stack(point)), 0.0) for point in points]


def sphere_cylinder(sphere: Shape, cylinder: Shape) -> list[Touch]:
    center = vecmat(sphere.pos - cylinder.pos, cylinder.mat)
    radius = sphere.size[0]
    outward, off_axis = unit(center[:2])
    clearance = jnp.stack([off_axis - cylinder.size[0], jnp.abs(center[2]) - cylinder.size[1]])
    way, gap = unit(jnp.maximum(clearance, 0))
    # A centre inside the cylinder leaves through the nearer of the side and the cap.
    inside = gap <= TINY
    by_cap = clearance[1] > clearance[0]
    way = jnp.where(inside, jnp.stack([~by_cap, by_cap]).astype(way.dtype), way)
    gap = jnp.where(inside, jnp.max(clearance), gap)
    normal = -jnp.append(way[0] * outward, way[1] * sign(center[2]))
    local = Touch(dist=gap - radius, pos=center + normal * (radius + gap) / 2, normal=normal)
    return [to_world(cylinder, local)]

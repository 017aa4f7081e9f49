"""The buried part of a body as a whole, and the direction in which it slips.

A body at rest has no direction of motion, so it remembers the last one. The memory weighs as much as the
velocity that its load could cause in one step: about the least that keeps the direction from oscillating.
Motions and wrenches are as in `spatial`, about the patch's centre.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.vectors import cross, dot, matvec, outer
from pallas_sim.rigid.pipeline.implicit_damping import solve_small

LEAST_SPEED = 1e-8  # m/s. Below this and the next, derivatives overflow in float32
_LEAST_WEIGHT = 1e-17  # m^3
_DAMPING = 0.15  # the most force against a change of direction, as a share of the resistance
_BOOST = 200  # how much more a slow mode, such as a ball's rocking, may be damped than a fast one


def point_moments(weight: Array, point: Array) -> Array:
    """(10,) the moments of a weight at a point: of the second order, of the first, and itself."""
    (x, y, z), (wx, wy, wz) = point, weight * point
    return jnp.stack([wx * x, wy * y, wz * z, wx * y, wx * z, wy * z, wx, wy, wz, weight])


class Patch(NamedTuple):
    """The elements as a cloud of points, each of which weighs its depth times its area."""

    weight: Array  # () in m^3
    center: Array  # (3,)
    gyration: Array  # (3, 3) the cloud's inertia about that centre, over its weight

    @staticmethod
    def of(moments: Array) -> "Patch":
        is_buried = moments[9] > _LEAST_WEIGHT
        means = moments * jnp.where(is_buried, 1 / jnp.where(is_buried, moments[9], 1), 0)
        (xx, yy, zz, xy, xz, yz), center = means[:6], means[6:9]
        spread = jnp.array([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]]) - outer(center, center)
        # The rest keeps it positive definite in spite of rounding.
        size = 1.001 * (spread[0, 0] + spread[1, 1] + spread[2, 2]) + 1e-5 * (xx + yy + zz) + 1e-12
        gyration = size * jnp.eye(3, dtype=size.dtype) - spread
        return Patch(weight=jnp.where(is_buried, moments[9], 0), center=center, gyration=gyration)

    def weighted(self, motion: Array) -> Array:
        return jnp.concatenate([matvec(self.gyration, motion[:3]), motion[3:]])

    def squared_speed(self, motion: Array) -> Array:
        """The mean over its points."""
        return dot(motion, self.weighted(motion)) + LEAST_SPEED**2

    def ease(self, inverse_inertia: list[Array]) -> Array:
        """The sum over all modes of how fast a unit force, spread over the patch, accelerates it."""
        return sum(self.weighted(row)[k] for k, row in enumerate(inverse_inertia))  # type: ignore[return-value]


def motion_at(point: Array, motion: Array) -> Array:
    return jnp.concatenate([motion[:3], motion[3:] + cross(motion[:3], point)])


def wrench_about(point: Array, wrench: Array) -> Array:
    return jnp.concatenate([wrench[:3] - cross(point, wrench[3:]), wrench[3:]])


def steadying(
    patch: Patch, inverse_inertia: list[Array], wrench: Array, heading: Array, slip: Array
) -> Array:
    """A wrench against the change from the remembered `slip` to the new `heading`.

    It vanishes in steady motion and at rest. Without it a foot would rock, since a slight tilt of its motion
    hardly changes the theory's force. It is implicit in each mode, so that slow ones can be damped hard.
    """
    square = patch.squared_speed(heading)
    swerve = slip - heading * (dot(slip, patch.weighted(heading)) / square)
    speeds = (square + patch.squared_speed(slip)) / 2
    boost = lax.rsqrt(1 / _BOOST**2 + patch.squared_speed(swerve) / speeds)
    softness = boost / jnp.maximum(patch.ease(inverse_inertia), 1e-15)

    zeros = jnp.zeros_like(patch.center)
    turning = [jnp.concatenate([row, zeros]) for row in _inverse(patch.gyration)]
    sliding = [jnp.concatenate([zeros, row]) for row in jnp.eye(3, dtype=zeros.dtype)]
    matrix = [own + softness * row for own, row in zip(turning + sliding, inverse_inertia)]
    resistance = jnp.maximum(-dot(wrench, heading), 0) * lax.rsqrt(square)
    return _DAMPING * resistance * boost * lax.rsqrt(speeds) * solve_small(jnp.stack(matrix), swerve)


def _inverse(symmetric: Array) -> list[Array]:
    scale = 1 / (symmetric[0, 0] + symmetric[1, 1] + symmetric[2, 2])  # or the determinant would underflow
    a, b, c = symmetric * scale
    rows = [cross(b, c), cross(c, a), cross(a, b)]
    return [row * (scale / dot(a, rows[0])) for row in rows]

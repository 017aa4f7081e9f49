"""Rotations of one item, as quaternions (w, x, y, z)."""

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import cross, dot, sign, traced_once

UPRIGHT = (1.0, 0.0, 0.0, 0.0)  # the quaternion of no rotation


@traced_once
def quat_mul(a: Array, b: Array) -> Array:
    (aw, ax, ay, az), (bw, bx, by, bz) = a, b
    return jnp.stack(
        [
            aw * bw - ax * bx - ay * by - az * bz,
            aw * bx + ax * bw + ay * bz - az * by,
            aw * by - ax * bz + ay * bw + az * bx,
            aw * bz + ax * by - ay * bx + az * bw,
        ]
    )


def renormalized(quat: Array) -> Array:
    """One Newton step towards unit length, so that neither rounding nor a gradient can change the length."""
    return quat * (1.5 - 0.5 * dot(quat, quat))


def conjugate(quat: Array) -> Array:
    return jnp.concatenate([quat[:1], -quat[1:]])


@traced_once
def rotate(quat: Array, vector: Array) -> Array:
    twice = 2 * cross(quat[1:], vector)
    return vector + quat[0] * twice + cross(quat[1:], twice)


@traced_once
def quat_to_mat(quat: Array, scale: Array | float = 2.0) -> Array:
    """`scale` is 2 over the quaternion's squared length."""
    w, x, y, z = quat
    x2, y2, z2 = scale * x, scale * y, scale * z
    rows = [
        [1 - y * y2 - z * z2, x * y2 - w * z2, x * z2 + w * y2],
        [x * y2 + w * z2, 1 - x * x2 - z * z2, y * z2 - w * x2],
        [x * z2 - w * y2, y * z2 + w * x2, 1 - x * x2 - y * y2],
    ]
    return jnp.stack([jnp.stack(row) for row in rows])


def axis_angle(axis: Array, angle: Array) -> Array:
    return jnp.concatenate([jnp.cos(angle / 2)[None], jnp.sin(angle / 2) * axis])


@traced_once
def quat_exp(rotation: Array) -> Array:
    """The quaternion of a rotation vector."""
    square = dot(rotation, rotation)
    small = square < 1e-8  # the series is exact to rounding here, and has the right slope at 0
    angle = jnp.sqrt(jnp.where(small, 1, square))
    w = jnp.where(small, 1 - square / 8, jnp.cos(angle / 2))
    scale = jnp.where(small, 0.5 - square / 48, jnp.sin(angle / 2) / angle)
    return jnp.concatenate([w[None], scale * rotation])


@traced_once
def quat_log(quat: Array) -> Array:
    """The rotation vector of a unit quaternion, at most pi long."""
    quat = quat * sign(quat[0])
    square = dot(quat[1:], quat[1:])
    small = square < 1e-8
    sine = jnp.sqrt(jnp.where(small, 1, square))
    return quat[1:] * jnp.where(small, 2 + square / 3, 2 * jnp.arctan2(sine, quat[0]) / sine)


def rotation(quat: Array, dim: int) -> Array:
    """The (dim, dim) matrix of a quaternion of any length."""
    return quat_to_mat(quat, 2 / dot(quat, quat))[:dim, :dim]


def turning(quat: Array, angle: Array) -> Array:
    """What a small rotation vector, in the world's frame, adds to a quaternion."""
    half = (angle if angle.ndim else jnp.stack([0 * angle, 0 * angle, angle])) / 2
    square = dot(half, half)
    # The series spare the gradient a root of zero, and the sum a cancellation.
    cosine_less_one = square * (square * (1 / 24 - square / 720) - 1 / 2)
    sine = half * (1 - square * (1 / 6 - square / 120))
    return quat_mul(jnp.concatenate([cosine_less_one[None], sine]), quat)

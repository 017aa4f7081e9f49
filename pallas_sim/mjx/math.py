"""The helpers that programs import from `mujoco.mjx._src.math`, for when mujoco-mjx is not installed."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry import quaternions
from pallas_sim.rigid.smooth import spatial

quat_mul = quaternions.quat_mul
quat_inv = quaternions.conjugate
motion_cross = spatial.cross_motion
motion_cross_force = spatial.cross_wrench
inert_mul = spatial.inertia_times


def norm(x: Array, axis: Any = None) -> Array:
    """The length, with a slope of zero where it vanishes."""
    square = jnp.sum(x * x, axis=axis)
    return jnp.where(square > 0, jnp.sqrt(jnp.where(square > 0, square, 1)), 0)


def normalize_with_norm(x: Array, axis: Any = None) -> tuple[Array, Array]:
    length = norm(x, axis)
    return x / jnp.where(length > 0, length, 1), length


def normalize(x: Array, axis: Any = None) -> Array:
    return normalize_with_norm(x, axis)[0]


def sign(x: Array) -> Array:
    """1 for zero too."""
    return jnp.where(x < 0, -1, 1)


def rotate(vec: Array, quat: Array) -> Array:
    return quat_to_mat(quat) @ vec


def quat_to_mat(q: Array) -> Array:
    """As in MJX, the matrix of a quaternion that is not a unit is scaled by its squared length."""
    return quaternions.quat_to_mat(q) + (q @ q - 1) * jnp.eye(3, dtype=q.dtype)


def axis_angle_to_quat(axis: Array, angle: Array) -> Array:
    """The angle may have the shape (1,)."""
    return quaternions.axis_angle(axis, jnp.reshape(angle, ()))


def quat_to_axis_angle(q: Array) -> tuple[Array, Array]:
    axis, sine = normalize_with_norm(q[1:])
    angle = 2 * jnp.arctan2(sine, q[0])
    return axis, angle - jnp.where(angle > jnp.pi, 2 * jnp.pi, 0)


def quat_sub(u: Array, v: Array) -> Array:
    """The rotation vector that takes v to u, along the axes of v."""
    axis, angle = quat_to_axis_angle(quat_mul(quat_inv(v), u))
    return angle * axis


def quat_integrate(q: Array, v: Array, dt: Array) -> Array:
    return normalize(quat_mul(q, quaternions.quat_exp(v * dt)))


def transform_motion(vel: Array, offset: Array, rotmat: Array) -> Array:
    """A motion as seen from a frame at `offset`, whose axes are the columns of `rotmat`."""
    return jnp.concatenate([vel[:3] @ rotmat, (vel[3:] + jnp.cross(vel[:3], offset)) @ rotmat])

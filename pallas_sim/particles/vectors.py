"""Vectors, rotations and table look-ups for one item, in two or three dimensions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

INERTIA = {2: 1 / 2, 3: 2 / 5}  # of a disc and a sphere, over m R^2
UPRIGHT = (1.0, 0.0, 0.0, 0.0)  # the quaternion of no rotation


def row(tree: Any, j: Array) -> Any:
    """Item j of every leaf, for a j that is never negative."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, j, keepdims=False, allow_negative_indices=False), tree
    )


def with_row(tree: Any, k: Array, value: Any) -> Any:
    return jax.tree.map(
        lambda x, y: lax.dynamic_update_index_in_dim(x, y, k, 0, allow_negative_indices=False), tree, value
    )


def inner(a: Array, b: Array) -> Array:
    """`a @ b`, which outside a kernel a GPU may take in TF32."""
    return (a * b).sum()


def root(x: Any) -> Array:
    """The square root, with a slope of zero at zero, where the true one is infinite."""
    positive = x > np.finfo(jnp.result_type(x)).tiny ** 0.8
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, x, 1)), 0)


def ratio(x: Any, y: Any) -> Array:
    """x / y, or zero where y is not positive."""
    return jnp.where(y > 0, x / jnp.where(y > 0, y, 1), 0)


def unit(x: Array, otherwise: Any) -> tuple[Array, Array]:
    """The direction and the length of `x`. A vector of no length has the direction `otherwise`."""
    length = root(inner(x, x))
    return jnp.where(length > 0, x * (1 / jnp.where(length > 0, length, 1)), otherwise), length


def spin_shape(dim: int) -> tuple[int, ...]:
    return (3,) if dim == 3 else ()


def spin_cross(omega: Array, x: Array) -> Array:
    """omega x x, where in 2D omega is its component out of the plane."""
    return jnp.cross(omega, x) if omega.ndim else omega * jnp.stack([-x[1], x[0]])


def moment(arm: Array, force: Array) -> Array:
    return jnp.cross(arm, force) if len(arm) == 3 else arm[0] * force[1] - arm[1] * force[0]


def perpendicular(axis: Array) -> Array:
    """Some unit vector at right angles to a unit vector."""
    if len(axis) == 2:
        return jnp.stack([axis[1], -axis[0]])
    x, y, _ = np.eye(3, dtype=axis.dtype)
    other = jnp.where(jnp.abs(axis[0]) < 0.7, x, y)
    return unit(other - inner(other, axis) * axis, other)[0]


def turning(q: Array, angle: Array) -> Array:
    """What a small rotation vector, in the world's frame, adds to the quaternion q."""
    half = (angle if angle.ndim else jnp.stack([0 * angle, 0 * angle, angle])) / 2
    h2 = inner(half, half)  # the series spare the gradient a root of zero, and the sum a cancellation
    w, u = h2 * (h2 * (1 / 24 - h2 / 720) - 1 / 2), half * (1 - h2 * (1 / 6 - h2 / 120))
    return jnp.concatenate([(w * q[0] - inner(u, q[1:]))[None], w * q[1:] + q[0] * u + jnp.cross(u, q[1:])])


def rotation(q: Array, dim: int) -> Array:
    """The matrix of a quaternion of any length."""
    (w, x, y, z), s = q, 2 / inner(q, q)
    rows = [
        [1 - s * (y * y + z * z), s * (x * y - w * z), s * (x * z + w * y)],
        [s * (x * y + w * z), 1 - s * (x * x + z * z), s * (y * z - w * x)],
        [s * (x * z - w * y), s * (y * z + w * x), 1 - s * (x * x + y * y)],
    ]
    return jnp.stack([jnp.stack(entries[:dim]) for entries in rows[:dim]])


def times(matrix: Array, x: Array) -> Array:
    """`matrix @ x` over any leading axes, in full precision on a GPU too."""
    return (matrix * x[..., None, :]).sum(-1)

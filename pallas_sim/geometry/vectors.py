"""Vectors of one item, in two or three dimensions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

TINY = 1e-15  # MuJoCo's mjMINVAL


# These run hundreds of times in a trace; jit remembers each one's jaxpr.
traced_once = functools.partial(jax.jit, inline=True)


@traced_once
def dot(a: Array, b: Array) -> Array:
    """`a @ b`, which outside a kernel a GPU may take in TF32."""
    return jnp.sum(a * b)


@traced_once
def cross(a: Array, b: Array) -> Array:
    (ax, ay, az), (bx, by, bz) = a, b
    return jnp.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx])


@traced_once
def matvec(matrix: Array, vector: Array) -> Array:
    """`matrix @ vector` over any leading axes, in full precision on a GPU too."""
    return jnp.sum(matrix * vector[..., None, :], axis=-1)


@traced_once
def vecmat(vector: Array, matrix: Array) -> Array:
    return jnp.sum(matrix * vector[:, None], axis=0)


@traced_once
def outer(a: Array, b: Array) -> Array:
    return a[:, None] * b[None, :]


def sign(x: Array) -> Array:
    """-1 or 1, never 0."""
    return jnp.where(x < 0, -jnp.ones_like(x), jnp.ones_like(x))


def _least_square(like: ArrayLike) -> float:
    """Below this, the slope of a square root overflows."""
    return np.finfo(jnp.result_type(like)).tiny ** 0.8


def _direction(vector: Array, vanishes: Array, otherwise: ArrayLike) -> tuple[Array, Array]:
    # sqrt has infinite slope at 0, so the guard goes on its input.
    length = jnp.sqrt(jnp.where(vanishes, 1, dot(vector, vector)))
    return jnp.where(vanishes, otherwise, vector * (1 / length)), jnp.where(vanishes, 0, length)


@traced_once
def unit(vector: Array) -> tuple[Array, Array]:
    """Direction and length. A vector shorter than TINY points along the first axis, as in MuJoCo."""
    first_axis = jnp.eye(len(vector), dtype=vector.dtype)[0]
    return _direction(vector, dot(vector, vector) < TINY**2, first_axis)


def unit_or(vector: Array, otherwise: ArrayLike) -> tuple[Array, Array]:
    """Direction and length, in any units. A vector of no length has the direction `otherwise`."""
    return _direction(vector, ~(dot(vector, vector) > _least_square(vector)), otherwise)


def root(x: Array | float) -> Array:
    """The square root, with a slope of zero at zero, where the true one is infinite."""
    positive = x > _least_square(x)
    return jnp.where(positive, jnp.sqrt(jnp.where(positive, x, 1)), 0)


def ratio(x: Array | float, y: Array | float) -> Array:
    """x / y, or zero where y is not positive."""
    return jnp.where(y > 0, x / jnp.where(y > 0, y, 1), 0)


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
    return unit_or(other - dot(other, axis) * axis, other)[0]

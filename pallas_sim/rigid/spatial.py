"""Vectors, quaternions (w, x, y, z) and spatial algebra, for one body.

A motion is (angular, linear) and a wrench is (torque, force), both in world axes about the origin of the
body's tree. An inertia is ten numbers about that origin: xx, yy, zz, xy, xz, yz, the first moment, the mass.
"""

import functools

import jax
import jax.numpy as jnp

Array = jax.Array
TINY = 1e-15  # MuJoCo's mjMINVAL

# These run hundreds of times in a trace; jit remembers each one's jaxpr.
traced_once = functools.partial(jax.jit, inline=True)


@traced_once
def dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b)


@traced_once
def cross(a: Array, b: Array) -> Array:
    (ax, ay, az), (bx, by, bz) = a, b
    return jnp.stack([ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx])


@traced_once
def matvec(matrix: Array, vector: Array) -> Array:
    return jnp.sum(matrix * vector[None, :], axis=1)


@traced_once
def vecmat(vector: Array, matrix: Array) -> Array:
    return jnp.sum(matrix * vector[:, None], axis=0)


@traced_once
def outer(a: Array, b: Array) -> Array:
    return a[:, None] * b[None, :]


@traced_once
def unit(vector: Array) -> tuple[Array, Array]:
    """Direction and length. A vanishing vector points along the first axis, as in MuJoCo."""
    square = dot(vector, vector)
    vanishes = square < TINY**2
    # sqrt has infinite slope at 0, so the guard goes on its input.
    length = jnp.sqrt(jnp.where(vanishes, 1, square))
    first_axis = jnp.eye(len(vector), dtype=vector.dtype)[0]
    return jnp.where(vanishes, first_axis, vector * (1 / length)), jnp.where(vanishes, 0, length)


def sign(x: Array) -> Array:
    """-1 or 1, never 0."""
    return jnp.where(x < 0, -jnp.ones_like(x), jnp.ones_like(x))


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
def quat_to_mat(quat: Array) -> Array:
    w, x, y, z = quat
    x2, y2, z2 = x + x, y + y, z + z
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


@traced_once
def cross_motion(velocity: Array, motion: Array) -> Array:
    spin, slide = velocity[:3], velocity[3:]
    return jnp.concatenate([cross(spin, motion[:3]), cross(spin, motion[3:]) + cross(slide, motion[:3])])


@traced_once
def cross_wrench(velocity: Array, wrench: Array) -> Array:
    spin, slide = velocity[:3], velocity[3:]
    return jnp.concatenate([cross(spin, wrench[:3]) + cross(slide, wrench[3:]), cross(spin, wrench[3:])])


@traced_once
def body_inertia(mass: Array, moments: Array, axes: Array, center: Array) -> Array:
    """The inertia of a body with principal `moments` about the columns of `axes`, centred at `center`."""
    moment = mass * center
    rows, weighted = list(axes), list(axes * moments[None, :])
    shift = dot(moment, center)
    diagonal = [dot(weighted[i], rows[i]) + shift - moment[i] * center[i] for i in range(3)]
    products = [dot(weighted[i], rows[j]) - moment[i] * center[j] for i, j in ((0, 1), (0, 2), (1, 2))]
    return jnp.stack([*diagonal, *products, *moment, mass])


@traced_once
def inertia_times(inertia: Array, motion: Array) -> Array:
    xx, yy, zz, xy, xz, yz = inertia[:6]
    moment, mass = inertia[6:9], inertia[9]
    x, y, z = spin = motion[:3]
    turning = jnp.stack([xx * x + xy * y + xz * z, xy * x + yy * y + yz * z, xz * x + yz * y + zz * z])
    return jnp.concatenate([turning + cross(moment, motion[3:]), mass * motion[3:] - cross(moment, spin)])

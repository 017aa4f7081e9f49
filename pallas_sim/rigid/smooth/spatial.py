"""Spatial algebra for one body.

A motion is (angular, linear) and a wrench is (torque, force), both in world axes about the origin of the
body's tree. An inertia is ten numbers about that origin: xx, yy, zz, xy, xz, yz, the first moment, the mass.
"""

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import cross, dot, traced_once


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

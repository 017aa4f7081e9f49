"""3D resistive force theory for one element of a surface (Agarwal, Goldman and Kamrin, PNAS 2023)."""

import functools

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import dot

# The powers of x1 = g.v, x2 = |g.n| and x3 = n.v in a term, and its coefficients along n, v and g.
_TERMS: dict[tuple[int, ...], tuple[float, float, float]] = {
    (0, 0, 0): (0.00212, -0.06796, -0.02634),
    (1, 0, 0): (-0.02320, -0.10941, -0.03436),
    (0, 1, 0): (-0.20890, 0.04725, 0.45256),
    (0, 0, 1): (-0.43083, -0.06914, 0.00835),
    (2, 0, 0): (-0.00259, -0.05835, 0.02553),
    (0, 2, 0): (0.48872, -0.65880, -1.31290),
    (0, 0, 2): (-0.00415, -0.11985, -0.05532),
    (1, 1, 0): (0.07204, -0.25739, 0.06790),
    (0, 1, 1): (-0.02750, -0.26834, -0.16404),
    (1, 0, 1): (-0.08772, 0.02692, 0.02287),
    (3, 0, 0): (0.01992, -0.00736, 0.02927),
    (0, 3, 0): (-0.45961, 0.63758, 0.95406),
    (0, 0, 3): (0.40799, 0.08997, -0.00131),
    (1, 2, 0): (-0.10107, 0.21069, -0.11028),
    (2, 1, 0): (-0.06576, 0.04748, 0.01487),
    (0, 1, 2): (0.05664, 0.20406, -0.02730),
    (0, 2, 1): (-0.09269, 0.18519, 0.10911),
    (2, 0, 1): (0.01892, 0.04934, -0.04097),
    (1, 0, 2): (0.01033, 0.13527, 0.07881),
    (1, 1, 1): (0.15120, -0.33207, -0.27519),
}


def _cubic(variables: tuple[Array, ...], powers: tuple[int, ...] = ()) -> Array:
    """By Horner's rule in one variable after another, whose short chains a processor can overlap."""
    if len(powers) == len(variables):
        i, k, j = powers
        return jnp.array(_TERMS[i, j, k], variables[0].dtype)
    highest, *lower = (_cubic(variables, (*powers, k)) for k in range(3 - sum(powers), -1, -1))
    return functools.reduce(lambda total, term: total * variables[len(powers)] + term, lower, highest)


def uncapped(normal: Array, heading: Array) -> Array:
    """(3,) the stress for each unit of stiffness and of depth, on a surface that does not slip.

    The outward `normal` and the `heading` of the motion are unit vectors, and z is up. A face that looks
    upwards takes the absolute value of g.n, which is continuous and never gains energy.
    """
    # x2 is innermost: it is the same all round a level ring, so its part is hoisted out of that loop.
    variables = -heading[2], dot(normal, heading), jnp.abs(normal[2])
    along_normal, along_heading, downwards = _cubic(variables)
    return along_normal * normal + along_heading * heading - jnp.pad(downwards[None], (2, 0))


def resistance(normal: Array, heading: Array, friction: Array) -> Array:
    """`uncapped`, with no more shear than the surface's friction can carry."""
    stress = uncapped(normal, heading)
    pressure = dot(stress, normal)
    shear = stress - pressure * normal
    size = jnp.sqrt(dot(shear, shear) + 1e-12)  # the slope of a root is infinite at zero
    return pressure * normal + jnp.minimum(1, friction * jnp.abs(pressure) / size) * shear

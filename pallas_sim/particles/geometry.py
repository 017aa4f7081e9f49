"""Vectors of one grain or pair, in two or three dimensions."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.particles.types import System


def period(system: System) -> Array:
    return jnp.where(np.array(system.periodic), system.box_length, 0)


def _less_whole_boxes(x: Array, boxes: Array, system: System) -> Array:
    return jnp.where(np.array(system.periodic), x - boxes * system.box_length, x)


def rij(ri: Array, rj: Array, system: System) -> Array:
    """From the nearest image of j to i."""
    return _less_whole_boxes(ri - rj, jnp.round((ri - rj) * (1 / system.box_length)), system)


def wrap(r: Array, system: System) -> Array:
    """The image of a point that lies in the box, along periodic axes."""
    return _less_whole_boxes(r, jnp.floor((r - system.box_anchor) / system.box_length), system)


def spin_cross(omega: Array, x: Array) -> Array:
    """omega x x, where in 2D omega is its component out of the plane."""
    return jnp.cross(omega, x) if omega.ndim else omega * jnp.stack([-x[1], x[0]])


def moment(arm: Array, force: Array) -> Array:
    return jnp.cross(arm, force) if len(arm) == 3 else arm[0] * force[1] - arm[1] * force[0]

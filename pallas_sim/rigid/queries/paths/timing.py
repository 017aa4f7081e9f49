"""The quickest motion along straight legs, under limits on each joint's speed and acceleration.

A corner cannot be taken at any speed without leaving the path, so each leg begins and ends at rest. Along a
leg the speed is a trapezium in time, or a triangle if the leg is short.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import ratio, root


class Legs(NamedTuple):
    """The last axis is that of the legs. A leg of no length takes no time."""

    ramp: Array  # the time to reach its top speed
    at_speed: Array  # the time that the whole leg would take at that speed

    @property
    def duration(self) -> Array:
        return self.ramp + self.at_speed


def time_legs(points: Array, speed: Array, acceleration: Array) -> Legs:
    """`points` is (..., waypoints, n), and the limits are (..., n)."""
    change = jnp.abs(jnp.diff(points, axis=-2))
    by_speed = jnp.max(change / speed[..., None, :], axis=-1)
    by_acceleration = jnp.max(change / acceleration[..., None, :], axis=-1)  # in s^2
    at_speed = jnp.maximum(by_speed, root(by_acceleration))
    return Legs(ramp=ratio(by_acceleration, at_speed), at_speed=at_speed)


def progress(leg: Legs, time: Array) -> tuple[Array, Array]:
    """The part of a leg that is done at a time since it began, and how fast that part grows."""
    time = jnp.clip(time, 0, leg.duration)
    nearest = jnp.minimum(time, leg.duration - time)  # the two halves mirror each other
    share = jnp.where(nearest < leg.ramp, ratio(nearest, leg.ramp), nearest > 0)  # of the top speed
    covered = ratio(share * (nearest - jnp.minimum(nearest, leg.ramp) / 2), leg.at_speed)
    return jnp.where(time < leg.duration / 2, covered, 1 - covered), ratio(share, leg.at_speed)

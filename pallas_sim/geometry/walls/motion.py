"""Walls in time: how their poses advance, and where they then are."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry import twofold
from pallas_sim.geometry.quaternions import turning
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import cross, dot
from pallas_sim.geometry.walls.schedules import travel_size
from pallas_sim.geometry.walls.tables import Pose, Walls

_CATCHING_UP = 1 / 64  # of its lag, in each step


def advanced(walls: Walls, pose: Pose, time: Twofold, dt: Array) -> Pose:
    """The pose at `time + dt`, from that at `time`, for walls as they are `tabulated`."""
    if walls.velocity is None or walls.omega is None:
        return pose
    shift, angle, lag = pose.shift + walls.velocity * dt, walls.omega * dt, pose.lag
    if walls.motions:
        times = twofold.stack([time, time.plus_small(dt)])
        travel, rate = jax.vmap(lambda t: _scheduled(walls, t))(times)
        change = travel[1] - travel[0]
        if lag is not None:
            assert pose.lag is not None
            lag = lax.stop_gradient(_next_lag(lag, travel, rate, time.high, dt))
            change -= lag - lax.stop_gradient(pose.lag)
        linear, angular = _in_space(change, travel.mean(0))
        shift, angle = shift + linear, angle + angular
    return Pose(shift=shift, turn=pose.turn.plus_small(jax.vmap(turning)(pose.turn.high, angle)), lag=lag)


def at_time(walls: Walls, pose: Pose, time: Twofold) -> Walls:
    """Walls as they are `tabulated`, posed and with the velocities and switches that they then have."""
    if walls.motions:
        assert walls.velocity is not None and walls.omega is not None
        travel, rate = _scheduled(walls, time)
        linear, angular = _in_space(rate, travel)
        walls = walls.replace(velocity=walls.velocity + linear, omega=walls.omega + angular, motions=())
    return switched(walls.posed(pose), time)


def switched(walls: Walls, time: Twofold) -> Walls:
    """With those walls on that are so at this time."""
    if walls.switches is None:
        return walls
    allowed, on_at, off_at = walls.switches
    has_begun, has_ended = ((time[None] - moment).high >= 0 for moment in (on_at, off_at))
    comes_back = (on_at - off_at).high > 0
    active = allowed & jnp.where(comes_back, has_begun | ~has_ended, has_begun & ~has_ended)
    return walls.replace(active=active, faces=walls.faces and walls.faces.replace(active=active))


def _scheduled(walls: Walls, time: Twofold) -> tuple[Array, Array]:
    """Each wall's travel and its rate."""
    dim = walls.pivot.high.shape[1]
    none = jnp.zeros((2, travel_size(dim)), time.high.dtype)
    both = jnp.stack([sum((jnp.stack(x._at(time, dim)) for x in own), none) for own in walls.motions], 1)
    return both[0], both[1]


def _next_lag(lag: Array, travel: Array, rate: Array, time: Array, dt: Array) -> Array:
    """How far each wall stays behind its schedule.

    Late in a run, a step's travel is less than the rounding of the schedule, which then rises in stairs. So
    a wall goes by the rate, and makes up the difference slowly. More than rounding is made up at once.
    """
    rounding = 8 * np.finfo(dt.dtype).eps * (jnp.abs(travel) + jnp.abs(rate * time)).max(0)
    missed = jnp.nan_to_num(lag + (travel[1] - travel[0]) - rate.mean(0) * dt)
    return jnp.where(dt > 0, (1 - _CATCHING_UP) * jnp.clip(missed, -rounding, rounding), lag)


def _in_space(change: Array, travel: Array) -> tuple[Array, Array]:
    """The shifts and turns that small changes of these travels make."""
    if change.shape[1] == travel_size(2):
        return change[:, :2], change[:, 2]
    return change[:, :3], jax.vmap(_turn_of)(change[:, 3:], travel[:, 3:])


def _turn_of(change: Array, vector: Array) -> Array:
    """By the left Jacobian of a rotation vector. Along the vector, a change is itself the turn."""
    square = dot(vector, vector)
    is_small = square < 1e-3
    angle = jnp.sqrt(jnp.where(is_small, 1, square))
    first = jnp.where(is_small, 1 / 2 - square / 24, 2 * (jnp.sin(angle / 2) / angle) ** 2)
    second = jnp.where(is_small, 1 / 6 - square / 120, (angle - jnp.sin(angle)) / angle**3)
    across = cross(vector, change)
    return change + first * across + second * cross(vector, across)

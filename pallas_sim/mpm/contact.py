"""How walls hold the material. `docs/internals/mpm-step.md` explains the three parts.

Particles tell the nodes how close they are to a wall. Nodes in and behind the wall then take its velocity,
which gives the forces. Last, no particle may cross a surface, whatever the nodes have done.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import moment, ratio, root, spin_shape
from pallas_sim.kernels import row
from pallas_sim.mpm.surfaces import Colliders, Surface, over_surfaces

# In cells:
_SENSED = 0.5  # the widest gap that counts: the most that a particle moves in a step
_CLOSED = 0.01  # a gap that counts as none
_HELD = 0.45  # nodes up to so far in front of a surface are the wall's. Users put walls at 0 and at 0.5.
_OVERHANG = 0.5  # of a face, so that a node behind a seam finds both faces

_SKIN = 0.2  # of a particle's radius: how near its centre may come to a surface


class Loads(NamedTuple):
    force: Array  # (walls, d)
    torque: Array  # (walls, 3) or (walls,)


def no_loads(colliders: Colliders, like: Array) -> Loads:
    count, dim = len(colliders.friction), len(like)
    return Loads(jnp.zeros((count, dim), like.dtype), jnp.zeros((count, *spin_shape(dim)), like.dtype))


def channels(colliders: Colliders, dim: int) -> int:
    """Closeness is one number, or one for each way along each axis if a surface has two sides."""
    return 2 * dim if colliders.two_sided else 1


def _shares(colliders: Colliders, normal: Array) -> Array:
    """Of a direction in each channel. Opposite directions have none in common."""
    if not colliders.two_sided:
        return jnp.ones(1, normal.dtype)
    return jnp.concatenate([jnp.maximum(normal, 0), jnp.minimum(normal, 0)]) ** 2


def closeness(colliders: Colliders, x: Array, radius: Array, cell: Array) -> Array:
    """About 1 / gap^2, so that a sum over particles tells of the nearest."""

    def add(surface: Surface, total: Array) -> Array:
        gap = jnp.maximum((surface.distance - radius) * (1 / cell) + _CLOSED, _CLOSED / 4)
        return total + (1 / (gap * gap) - (_SENSED + _CLOSED) ** -2) * _shares(colliders, surface.normal)

    none = jnp.zeros(channels(colliders, len(x)), x.dtype)
    return over_surfaces(colliders, x, radius + _SENSED * cell, add, none)


def _slid(velocity: Array, normal: Array, approach: Array, friction: Array) -> Array:
    """Coulomb's law, for a velocity relative to a wall that may be approached at up to `approach`."""
    inwards = -(velocity @ normal)
    pressed = jnp.maximum(inwards - approach, 0)
    sliding = velocity + inwards * normal
    speed = root(sliding @ sliding)
    grip = friction * pressed
    slides = speed > grip
    return velocity + pressed * normal - jnp.where(slides, ratio(grip, speed), grip > 0) * sliding


def held(
    colliders: Colliders, x: Array, velocity: Array, frame: Array, close: Array, cell: Array, dt: Array
) -> tuple[Array, Loads]:
    """A node's velocity, relative to `frame`, once the walls have acted; and the change that each made."""

    def side(surface: Surface, normal: Array, acts: Array, relative: Array) -> Array:
        near = jnp.where(acts, close @ _shares(colliders, normal), 0)
        gap = jnp.maximum(1 / jnp.sqrt(near + 1e-6) - _CLOSED, 0)
        relative = _slid(relative, normal, gap * (cell / dt), row(colliders.friction, surface.wall))
        if not any(colliders.sticky):
            return relative
        return (
            jnp.where(row(jnp.array(colliders.sticky), surface.wall), jnp.maximum(1 - near, 0), 1) * relative
        )

    def act(surface: Surface, carry: tuple[Array, Loads]) -> tuple[Array, Loads]:
        before, loads = carry
        own = colliders.velocity(surface, x) - frame
        is_held = surface.distance < _HELD * cell
        start = before - own
        relative = side(surface, surface.normal, is_held, start)
        if colliders.two_sided:
            relative = side(surface, -surface.normal, is_held | surface.covers, relative)
        change = relative - start
        arm = x - row(colliders.walls.pivot.high, surface.wall)
        loads = Loads(
            force=loads.force.at[surface.wall].add(-change),
            torque=loads.torque.at[surface.wall].add(-moment(arm, change)),
        )
        return jnp.where((change != 0).any(), own + relative, before), loads

    reach = 1.5 * len(x) ** 0.5 if colliders.two_sided else _HELD
    return over_surfaces(
        colliders, x, reach * cell, act, (velocity, no_loads(colliders, x)), _OVERHANG * cell
    )


def kept_out(colliders: Colliders, x: Array, travel: Array, radius: Array, cell: Array, dt: Array) -> Array:
    """As much of a particle's travel as takes it through no surface. One that is too near is eased out."""
    skin = _SKIN * radius

    def limit(surface: Surface, travel: Array) -> Array:
        least = jnp.minimum(skin - surface.distance, skin / 2) + dt * (
            colliders.velocity(surface, x) @ surface.normal
        )
        return travel + jnp.maximum(least - travel @ surface.normal, 0) * surface.normal

    return over_surfaces(colliders, x, radius + _SENSED * cell, limit, travel)

"""How walls hold the material. `docs/internals/mpm-step.md` explains the three parts.

Particles tell the nodes how close they are to a wall. Nodes in and behind the wall then take its velocity,
which gives the forces. Last, no particle may cross a surface, whatever the nodes have done.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.vectors import moment, ratio, root, spin_shape
from pallas_sim.geometry.walls.triangles import Surface
from pallas_sim.mpm.surfaces import Colliders, over_surfaces

# In cells. The bounds are not round numbers, so that no wall that a user places or moves meets one exactly.
_SENSED = 0.5  # the widest gap that counts: the most that a particle moves in a step
_CLOSED = 0.01  # a gap that counts as none
_HELD = 0.45371  # nodes up to so far in front of a surface are the wall's
_OVERHANG = 0.51319  # of a face, so that a node behind a seam finds both faces
_SHALLOWER = 0.39137  # than a node's mirror image: where a node is sought that stands for that
_REFERENCE = 1.08713  # in front of a surface: where the material's velocity is taken, to be continued

_MOST_MIRRORED = -1.5  # times that velocity
_MOST_SHARED = 0.3  # of its image's change of velocity, so that a light node does not overshoot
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


class Node(NamedTuple):
    """A node near a wall. Velocities are relative to the step's frame."""

    x: Array
    closeness: Array
    frame: Array
    cell: Array
    dt: Array


class Neighbor(NamedTuple):
    velocity: Array
    weight: Array  # its mass over the node's own, or anything positive; 0 if it has none


Lookup = Callable[[Array], Neighbor]  # from a shift, in cells


def _change(colliders: Colliders, node: Node, wall: Array, normal: Array, relative: Array) -> Array:
    """What a wall does to a velocity relative to it, if the material is on the side of `normal`."""
    near = node.closeness @ _shares(colliders, normal)
    gap = jnp.maximum(1 / jnp.sqrt(near + 1e-6) - _CLOSED, 0)
    after = _slid(relative, normal, gap * (node.cell / node.dt), colliders.friction[wall])
    if any(colliders.sticky):
        after *= jnp.where(jnp.array(colliders.sticky)[wall], jnp.maximum(1 - near, 0), 1)
    return after - relative


def _is_alone(colliders: Colliders, node: Node, normal: Array) -> Array | bool:
    """Whether no material is on the other side."""
    return not colliders.two_sided or node.closeness @ _shares(colliders, -normal) < 1


def _across(lookup: Lookup, normal: Array, distance: Array, wanted: Array) -> tuple[Neighbor, Array]:
    """The node along the normal that is about `wanted` cells in front of the surface, and how far it is."""
    shift = jnp.floor(lax.stop_gradient((wanted - distance) * normal) + 0.5)
    return lookup(shift.astype(jnp.int32)), distance + shift @ normal


def _relative(colliders: Colliders, node: Node, surface: Surface, lookup: Lookup) -> Lookup:
    """With velocities relative to the wall's at each node's own place, which differs if the wall turns."""

    def find(shift: Array) -> Neighbor:
        other = lookup(shift)
        own = colliders.velocity(surface, node.x + shift * node.cell) - node.frame
        return other._replace(velocity=other.velocity - own)

    return find


def _spline(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < 0.5, 0.75 - x * x, jnp.maximum(1.5 - jnp.abs(x), 0) ** 2 / 2)


def _over_walls(
    colliders: Colliders, node: Node, reach: float, change: Callable[[Surface, Array], Array], velocity: Array
) -> tuple[Array, Loads]:
    """The velocity after each surface's `change(surface, velocity)`, and minus what each wall has added."""

    def act(surface: Surface, carry: tuple[Array, Loads]) -> tuple[Array, Loads]:
        before, loads = carry
        added, arm = change(surface, before), node.x - colliders.walls.pivot.high[surface.wall]
        return before + added, Loads(
            force=loads.force.at[surface.wall].add(-added),
            torque=loads.torque.at[surface.wall].add(-moment(arm, added)),
        )

    start = velocity, no_loads(colliders, node.x)
    return over_surfaces(colliders, node.x, reach * node.cell, act, start, _OVERHANG * node.cell)


def supported(colliders: Colliders, node: Node, velocity: Array, lookup: Lookup) -> tuple[Array, Loads]:
    """A node in front of a surface gets its share of the wall's push: as much as its mirror image does.

    Its spline reaches the surface. Without that share, the stress beside a wall would be a tenth too large.
    `lookup` gives velocities on which no wall has acted.
    """

    def change(surface: Surface, _: Array) -> Array:
        normal, distance = surface.normal, jnp.maximum(surface.distance / node.cell, _HELD)
        relative = _relative(colliders, node, surface, lookup)
        image, depth = _across(relative, normal, distance, _SHALLOWER - distance)
        own = colliders.velocity(surface, node.x) - node.frame
        mirrored = jnp.maximum(depth / distance, _MOST_MIRRORED) * (velocity - own)
        share = jnp.minimum(
            image.weight * _spline(distance) / jnp.maximum(_spline(depth), 0.01), _MOST_SHARED
        )
        acts = (surface.distance >= _HELD * node.cell) & (depth < _HELD) & surface.covers
        share = jnp.where(acts & _is_alone(colliders, node, normal), share, 0)
        return share * _change(colliders, node, surface.wall, normal, image.velocity - mirrored)

    return _over_walls(colliders, node, 1.5, change, velocity)


def held(colliders: Colliders, node: Node, velocity: Array, lookup: Lookup | None) -> tuple[Array, Loads]:
    """A node at or behind a surface keeps to the wall's velocity.

    With a `lookup` of what the others then do, it continues their velocity, so that this passes through the
    wall's at the surface. Otherwise it would have a kink there, which stiffens a solid and drags on a flow.
    """

    def from_side(sign: int, surface: Surface, acts: Array, velocity: Array) -> Array:
        normal, own = sign * surface.normal, colliders.velocity(surface, node.x) - node.frame
        if lookup is not None:
            distance = sign * surface.distance / node.cell
            relative = _relative(colliders, node, surface, lookup)
            other, height = _across(relative, normal, distance, jnp.full_like(distance, _REFERENCE))
            share = jnp.maximum(distance / jnp.maximum(height, 0.5), _MOST_MIRRORED)
            is_known = (other.weight > 0) & _is_alone(colliders, node, normal)
            own += jnp.where(is_known, share, 0) * other.velocity
        return jnp.where(acts, _change(colliders, node, surface.wall, normal, velocity - own), 0)

    def change(surface: Surface, velocity: Array) -> Array:
        is_held = surface.distance < _HELD * node.cell
        front = from_side(1, surface, is_held, velocity)
        if not colliders.two_sided:
            return front
        return front + from_side(-1, surface, is_held | surface.covers, velocity + front)

    return _over_walls(
        colliders, node, 1.5 * len(node.x) ** 0.5 if colliders.two_sided else _HELD, change, velocity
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

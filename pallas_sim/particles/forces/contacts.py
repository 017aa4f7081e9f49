"""The contacts of one grain. Each grain sums its own, so there are no atomics."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.vectors import moment, spin_cross
from pallas_sim.kernels import ragged_loop, row, with_row
from pallas_sim.particles.laws import Contact, Response, history_size, respond
from pallas_sim.particles.laws.base import INERTIA
from pallas_sim.particles.model import periodic_box
from pallas_sim.particles.model.types import Links, System
from pallas_sim.particles.walls import meshes
from pallas_sim.particles.walls.tables import Parts, Walls, tabulated
from pallas_sim.pytree import Struct

FREE, ABSENT = -1, -2  # the groups of a grain in no clump, and of an empty row


class Grain(Struct):
    """What a neighbour needs to know. Position and radius come first, so that one load tests for contact."""

    r: Array
    rad: Array
    v: Array
    inverse_mass: Array  # 0 if frozen; the clump's, for a grain in one
    omega: Array
    extent: Array | None = None  # how far the law reaches from the centre, if beyond the radius
    material: Array | None = None
    group: Array | None = None  # its clump, FREE or ABSENT

    @property
    def reach(self) -> Array:
        return self.rad if self.extent is None else self.extent

    @property
    def inverse_inertia(self) -> Array:
        return self.inverse_mass / (INERTIA[len(self.r)] * self.rad * self.rad)


class Rates(Struct):
    a: Array
    alpha: Array


class Tally:
    """What to make of a grain's contacts. This one sums their accelerations."""

    def __init__(self, own: Grain, system: System) -> None:
        self.own, self.system = own, system

    def nothing(self) -> Any:
        """The effect of no contact."""
        return jnp.zeros_like(self.own.v), jnp.zeros_like(self.own.omega)

    def lever(self, contact: Contact, is_wall: bool) -> Array:
        """From the centre to where the force acts, along the normal: to the surface for a wall's."""
        return -self.own.rad if is_wall else contact.overlap / 2 - self.own.rad

    def effect(self, contact: Contact, response: Response, partner: Array, is_wall: bool) -> Any:
        """Of a contact with the grain in a slot, or with a wall."""
        # Dividing each term by the inertia, not the sum, spares the gradient a second pass over the contacts.
        own, inverse_inertia = self.own, self.own.inverse_inertia
        alpha = self.lever(contact, is_wall) * inverse_inertia * moment(contact.normal, response.force)
        if response.torque is not None:
            alpha += inverse_inertia * response.torque
        return response.force * own.inverse_mass, alpha

    def add(self, total: Any, effect: Any) -> Any:
        return jax.tree.map(jnp.add, total, effect)


def history_length(system: System) -> int | None:
    return history_size(system.law, len(system.periodic), system.dt.dtype)


def _contact(own: Grain, other: Grain, velocity: Array, touch: Any, history: Any, system: System) -> Contact:
    normal, overlap, distance, rad = touch
    normal_speed = velocity @ normal
    slip = (
        velocity - normal_speed * normal - spin_cross(own.rad * own.omega + other.rad * other.omega, normal)
    )
    mobility = own.inverse_mass + other.inverse_mass
    mobility = jnp.where(mobility > 0, mobility, 1)  # plain XLA also visits the list's unused entries
    history = jnp.zeros_like(normal) if history is None else history
    materials = (jnp.int32(0) if x.material is None else x.material for x in (own, other))
    motion = normal, overlap, normal_speed, slip, rad, 1 / mobility, history, system.dt
    return Contact(*motion, distance, own.omega - other.omega, *materials)


def _evaluated(contact: Contact, tally: Tally, partner: Array, is_wall: bool) -> Any:
    """The effect of one contact, and its new history."""
    response = respond(tally.system.law, contact)
    return tally.effect(contact, response, partner, is_wall), response.history


def _pair(own: Grain, other: Grain, offset: Array, is_first: Array, history: Any, system: System) -> Contact:
    distance2, radii = offset @ offset, own.rad + other.rad
    apart = distance2 > np.finfo(offset.dtype).tiny ** 0.8
    distance = jnp.sqrt(jnp.where(apart, distance2, 1))
    # Grains with one centre have no normal. They are pushed apart along x, in opposite directions.
    first = jnp.where(apart, offset[0], jnp.where(is_first, -1, 1))
    normal, distance = offset.at[0].set(first) * (1 / distance), jnp.where(apart, distance, 0)
    touch = normal, _overlap(own, radii, distance), distance, own.rad * other.rad / radii
    return _contact(own, other, periodic_box.vij(own, other, offset, system), touch, history, system)


def _overlap(own: Grain, touching: Array, distance: Array) -> Array:
    if own.extent is not None:
        return touching - distance
    return jnp.maximum(touching - distance, touching * np.finfo(distance.dtype).eps / 4)


def _wall(normal: Array, distance: Array, wall: Array, history: Any, walls: Walls, tally: Tally) -> Any:
    own = tally.own

    def contact() -> Contact:
        other = Grain(*(jnp.zeros_like(x) for x in (own.r, own.rad, own.v, own.rad, own.omega)))
        other = other.replace(material=row(walls.material, wall))
        if walls.velocity is not None:
            pivot, velocity, omega = row((walls.pivot, walls.velocity, walls.omega), wall)
            other = other.replace(
                v=velocity + spin_cross(omega, own.r - own.rad * normal - pivot), omega=omega
            )
        touch = normal, _overlap(own, own.rad, distance), distance, own.rad
        return _contact(own, other, own.v - other.v, touch, history, tally.system)

    return lax.cond(
        (distance < own.reach) & (own.inverse_mass > 0),
        lambda: _evaluated(contact(), tally, wall, True),
        lambda: (tally.nothing(), jax.tree.map(jnp.zeros_like, history)),
    )


def _summed(
    count: Any, bound: int, contact: Any, carry: Any, tally: Tally, reversible: bool, first: int = 0
) -> Any:
    """Adds the effect of each `contact(k, history)` to a total, and updates histories from `first` on."""
    histories = carry[1]

    def add(k: Array, carry: Any) -> Any:
        (total, updated), place = carry, k + first if first else k
        effect, history = contact(k, row(histories if reversible else updated, place))
        return tally.add(total, effect), with_row(updated, place, history)

    return _loop(count, bound, add, carry, reversible)


def _loop(count: Any, bound: int, body: Callable[[Array, Any], Any], carry: Any, reversible: bool) -> Any:
    return (
        ragged_loop(count, bound, body, carry)
        if reversible
        else lax.fori_loop(np.int32(0), count, body, carry)
    )


def _part(parts: Parts, walls: Walls, tally: Tally, k: Array, history: Any) -> Any:
    return _wall(*parts.nearest(k, tally.own.r), row(parts.wall, k), history, walls, tally)


def _faces(total: Any, links: meshes.FaceLinks, walls: Walls, tally: Tally) -> tuple[Any, meshes.FaceLinks]:
    own, faces = tally.own, walls.faces
    assert faces is not None

    def near() -> Any:
        index, count = meshes.touched(faces, links, own.r, own.rad, own.reach)

        def add(k: Array, carry: Any) -> Any:
            face = row(index, k)
            normal, distance, _ = meshes.nearest(faces, face, own.r, own.rad)
            earlier = meshes.remembered(links, normal)
            effect, history = _wall(normal, distance, row(faces.wall, face), earlier, walls, tally)
            return tally.add(carry[0], effect), with_row(carry[1], k, (lax.stop_gradient(normal), history))

        summed, (normal, history) = ragged_loop(
            count, len(index), add, (total, (links.normal, links.history))
        )
        return summed, count, normal, history

    total, held, normal, history = lax.cond(
        links.count > 0, near, lambda: (total, jnp.int32(0), links.normal, links.history)
    )
    return total, links.replace(held=held, normal=normal, history=history)


def _with_held(links: Links, k: Array, history: Any) -> Links:
    """Neighbour k joins those that touch, at the front of the list.

    Then all lanes of a block meet their contacts in the same few trips, and skip the law in the others.
    """

    def moved() -> tuple[Array, Any]:
        touching, apart = row(links.index, k), row(links.index, links.held)
        return with_row((with_row(links.index, k, apart), links.history), links.held, (touching, history))

    index, history = lax.cond(
        k == links.held, lambda: (links.index, with_row(links.history, k, history)), moved
    )
    return links.replace(index=index, history=history, held=links.held + 1)


def over_pairs(total: Any, slot: Array, links: Links, grains: Grain, tally: Tally, reversible: bool) -> Any:
    """Adds a grain's contacts with others to `total`, and advances their histories by `system.dt`.

    The list is updated in place, unless `reversible`: reverse mode would tape all of it per contact.
    """
    own, system = tally.own, tally.system

    def pair(k: Array, carry: tuple[Any, Links]) -> tuple[Any, Links]:
        (total, updated), source = carry, links if reversible else carry[1]
        j = row(source.index, k)

        def seen() -> tuple[Grain, Array]:
            other = row(grains, j)
            return other, periodic_box.rij(own.r, other.r, system)

        def touch() -> tuple[Any, Links]:
            history = jax.tree.map(lambda x: jnp.where(k < links.held, x, 0), row(source.history, k))
            # Read again, at no cost, so that the derivative adds to a neighbour only where they touch.
            effect, history = _evaluated(_pair(own, *seen(), slot < j, history, system), tally, j, False)
            return tally.add(total, effect), _with_held(updated, k, history)

        other, offset = seen()
        return lax.cond(offset @ offset < (own.reach + other.reach) ** 2, touch, lambda: carry)

    start = Links(links.count, jnp.int32(0), links.index, links.history, None)
    total, updated = _loop(links.count, len(links.index), pair, (total, start), reversible)
    return total, updated.replace(wall_history=links.wall_history, faces=links.faces)


def over_walls(total: Any, links: Links, tally: Tally, reversible: bool) -> Any:
    """As `over_pairs`, for its contacts with walls."""
    if not (walls := tabulated(tally.system.walls)):
        return total, links
    carry, first, faces = (total, links.wall_history), 0, links.faces
    for parts in walls.parts:
        count, contact = len(parts.wall), functools.partial(_part, parts, walls, tally)
        carry, first = (
            _summed(np.int32(count), count, contact, carry, tally, reversible, first),
            first + count,
        )
    total, wall_history = carry
    if faces is not None:
        total, faces = _faces(total, faces, walls, tally)
    return total, links.replace(wall_history=wall_history, faces=faces)


def accelerate(
    slot: Array, own: Grain, links: Links, grains: Grain, system: System, reversible: bool
) -> tuple[Rates, Links]:
    """One grain's accelerations from its contacts and gravity, and its links with their new histories."""
    tally = Tally(own, system)
    total, links = over_pairs(tally.nothing(), slot, links, grains, tally, reversible)
    (a, alpha), links = over_walls(total, links, tally, reversible)
    return Rates(a + jnp.where(own.inverse_mass > 0, system.gravity, 0), alpha), links


def accelerate_large(slot: Array, links: Links, grains: Grain, system: System, reversible: bool) -> Any:
    """What the long list of a large grain adds to its accelerations."""
    tally = Tally(row(grains, slot), system)
    total, links = over_pairs(tally.nothing(), slot, links, grains, tally, reversible)
    return Rates(*total), links

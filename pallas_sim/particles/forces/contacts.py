"""The contacts of one grain. Each grain sums its own, so there are no atomics."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.distances import Nearest
from pallas_sim.geometry.twofold import exactly
from pallas_sim.geometry.vectors import moment, spin_cross
from pallas_sim.geometry.walls.tables import Parts, Walls
from pallas_sim.kernels import ragged_loop, row, with_row, with_tangent
from pallas_sim.particles.forces import fields
from pallas_sim.particles.forces.grains import Grain, Rates, Stored
from pallas_sim.particles.laws import Contact, Response, history_size, respond_with_rates
from pallas_sim.particles.model.control import Drives
from pallas_sim.particles.model.fixed_point import Tiling
from pallas_sim.particles.model.neighbor_list import Links
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import System
from pallas_sim.particles.walls import meshes

T = TypeVar("T")


class Tally:
    """What to make of a grain's contacts. This one sums their accelerations; measurements have others."""

    def __init__(self, own: Grain, now: Instant) -> None:
        self.own = own
        self.now = now

    def nothing(self) -> Any:
        """The effect of no contact."""
        return jax.tree.map(jnp.zeros_like, Rates(a=self.own.v, alpha=self.own.omega, fields=self.own.fields))

    def lever(self, contact: Contact, is_wall: bool) -> Array:
        """From the centre to where the force acts, along the normal: to the surface for a wall's."""
        return -self.own.rad if is_wall else contact.overlap / 2 - self.own.rad

    def effect(self, contact: Contact, response: Response, partner: Array, is_wall: bool) -> Any:
        """Of a contact with the grain in a slot, or with a wall."""
        # Dividing each term by the inertia, not the sum, spares the gradient a second pass over the contacts.
        inverse_inertia = self.own.inverse_inertia
        alpha = self.lever(contact, is_wall) * inverse_inertia * moment(contact.normal, response.force)
        if response.torque is not None:
            alpha += inverse_inertia * response.torque
        return Rates(a=response.force * self.own.inverse_mass, alpha=alpha)

    def add(self, total: Any, effect: Any) -> Any:
        return jax.tree.map(jnp.add, total, effect)

    def add_face(self, total: Any, effect: Any, face: Array, is_new: Array) -> Any:
        """`add`, for a contact with a mesh that may have begun in this step."""
        return self.add(total, effect)

    def evaluated(self, contact: Contact, other: Grain, partner: Array) -> tuple[Any, Array | None]:
        """The effect of one contact, and its new history."""
        response, of_law = respond_with_rates(self.now.law, contact)
        effect = self.effect(contact, response, partner, contact.is_wall)
        if self.own.fields is None:
            return effect, response.history

        # Two bodies that cannot move are in contact only for the sake of their fields.
        bears_load = self.own.inverse_mass + other.inverse_mass > 0
        rates = fields.of_contact(contact, of_law, self.now.conduction)

        def completed(part: Any, nothing: Any) -> Any:
            if isinstance(part, Rates):  # those of such a grain's motion are zero already
                return part.replace(fields=rates)
            return jnp.where(bears_load, part, nothing)

        effect = jax.tree.map(completed, effect, self.nothing(), is_leaf=lambda x: isinstance(x, Rates))
        return effect, response.history


def history_length(system: System) -> int | None:
    return history_size(system.law, len(system.periodic), system.dt.dtype, system.fields)


def relative_velocity(one: Grain, other: Grain, offset: Array, box: PeriodicBox) -> Array:
    """Against the nearest image of the other, with what the box's stretching adds."""
    return box.stretching(one.v - box.image_velocity(other.v, one.r, other.r), offset)


class _Geometry(NamedTuple):
    normal: Array
    overlap: Array
    distance: Array
    reduced_rad: Array


def _contact(
    own: Grain, other: Grain, velocity: Array, geometry: _Geometry, history: Array | None, dt: Array
) -> Contact:
    normal = geometry.normal
    normal_speed = velocity @ normal
    rolling = spin_cross(own.rad * own.omega + other.rad * other.omega, normal)
    mobility = own.inverse_mass + other.inverse_mass
    mobility = jnp.where(mobility > 0, mobility, 1)  # plain XLA also visits the list's unused entries
    return Contact(
        normal=normal,
        overlap=geometry.overlap,
        normal_speed=normal_speed,
        slip=velocity - normal_speed * normal - rolling,
        rad=geometry.reduced_rad,
        mass=1 / mobility,
        history=jnp.zeros_like(normal) if history is None else history,
        dt=dt,
        distance=geometry.distance,
        spin=own.omega - other.omega,
        material=jnp.int32(0) if own.material is None else own.material,
        other_material=jnp.int32(0) if other.material is None else other.material,
        fields=own.fields or {},
        other_fields=other.fields or {},
        own_rad=own.rad,
        own_mass=own.mass,  # type: ignore[arg-type]
    )


def _as_laws_expect(overlap: Array, touching: Array, own: Grain) -> Array:
    """Positive in spite of rounding, unless the law reaches across gaps."""
    least = float(np.finfo(overlap.dtype).eps) ** 1.5
    return overlap if own.extent is not None else jnp.maximum(overlap, touching * least)


def _loop(
    count: Array | np.int32, bound: int, body: Callable[[Array, T], T], carry: T, reversible: bool
) -> T:
    if reversible:
        return ragged_loop(count, bound, body, carry)
    return lax.fori_loop(np.int32(0), count, body, carry)


# Between grains


class _Separation(NamedTuple):
    offset: Array  # from the other's nearest image
    in_reach: Array
    is_slight: Array | None = None  # whether they so nearly touch that the offset's length is too coarse
    slight_overlap: Array | None = None  # if so


def _separation(own: Grain, other: Grain, box: PeriodicBox, tiling: Tiling | None) -> _Separation:
    if tiling is None or own.place is None or other.place is None or other.reach_bits is None:  # in float64
        offset = box.rough_offset(own.r, other.r)
        return _Separation(offset=offset, in_reach=offset @ offset < (own.reach + other.reach) ** 2)
    boxes_up = None if box.tilt is None else box.boxes_up(own.r - other.r)
    units = tiling.units_between(own.place, other.place, boxes_up)
    offset = tiling.offset(units)
    reach = own.reach + lax.bitcast_convert_type(other.reach_bits, np.float32)
    touching = reach if own.extent is None else own.rad + other.rad
    shortfall = touching * touching - offset @ offset
    # A glass bead's weight presses in by a millionth of its size, which is a few roundings of its distance.
    is_slight = jnp.abs(shortfall) < 2 * tiling.doubt * (touching * touching)
    depth = lax.cond(is_slight, lambda: tiling.slight_overlap(units, touching), lambda: shortfall)
    in_reach = depth > 0
    if own.extent is not None:
        in_reach |= offset @ offset < reach * reach
    return _Separation(offset=offset, in_reach=in_reach, is_slight=is_slight, slight_overlap=depth)


def _pair_geometry(own: Grain, other: Grain, separation: _Separation, is_first: Array) -> _Geometry:
    offset, touching = separation.offset, own.rad + other.rad
    square = offset @ offset
    apart = square > np.finfo(offset.dtype).tiny ** 0.8
    length = jnp.sqrt(jnp.where(apart, square, 1))
    distance = jnp.where(apart, length, 0)
    # Grains with one centre have no normal. They are pushed apart along x, in opposite directions.
    along_x = jnp.where(apart, offset[0], jnp.where(is_first, -1, 1))
    overlap = touching - distance
    if separation.is_slight is not None and separation.slight_overlap is not None:
        overlap = with_tangent(jnp.where(separation.is_slight, separation.slight_overlap, overlap), overlap)
    return _Geometry(
        normal=offset.at[0].set(along_x) * (1 / length),
        overlap=_as_laws_expect(overlap, touching, own),
        distance=distance,
        reduced_rad=own.rad * other.rad / touching,
    )


def _with_held(links: Links, k: Array, history: Array | None) -> Links:
    """Neighbour k joins those that touch, at the front of the list.

    Then all lanes of a block meet their contacts in the same few trips, and skip the law in the others.
    """

    def in_place() -> tuple[Array, Array | None]:
        return links.index, with_row(links.history, k, history)

    def swapped() -> tuple[Array, Array | None]:
        touching, apart = row(links.index, k), row(links.index, links.held)
        return with_row((with_row(links.index, k, apart), links.history), links.held, (touching, history))

    index, histories = lax.cond(k == links.held, in_place, swapped)
    return links.replace(index=index, history=histories, held=links.held + 1)


def _apart_from(j: Array, grains: Stored, tally: Tally) -> _Separation:
    return _separation(*lax.stop_gradient((tally.own, grains.at(j), tally.now.box, tally.now.tiling)))


def _touch(
    slot: Array, j: Array, separation: _Separation, history: Array | None, grains: Stored, tally: Tally
) -> tuple[Any, Array | None]:
    """The effect of the grain in slot j, and the new history."""
    own, other, now = tally.own, grains.at(j), tally.now
    # The derivative goes by the positions, and so adds to a neighbour only where they touch.
    seen = separation._replace(offset=with_tangent(separation.offset, now.box.rough_offset(own.r, other.r)))
    geometry = _pair_geometry(own, other, seen, slot < j)
    velocity = relative_velocity(own, other, seen.offset, now.box)
    return tally.evaluated(_contact(own, other, velocity, geometry, history, now.dt), other, j)


def _remembered(history: Array | None, k: Array, held: Array) -> Array | None:
    return jax.tree.map(lambda x: jnp.where(k < held, x, 0), row(history, k))


def _in_one_pass(total: T, slot: Array, links: Links, grains: Stored, tally: Tally) -> tuple[T, Links]:
    """The list is updated in place."""

    def pair(k: Array, carry: tuple[T, Links]) -> tuple[T, Links]:
        total, updated = carry
        j = row(updated.index, k)
        separation = _apart_from(j, grains, tally)

        def touch() -> tuple[T, Links]:
            earlier = _remembered(updated.history, k, links.held)
            effect, history = _touch(slot, j, separation, earlier, grains, tally)
            return tally.add(total, effect), _with_held(updated, k, history)

        return lax.cond(separation.in_reach, touch, lambda: carry)

    return lax.fori_loop(np.int32(0), links.count, pair, (total, links.replace(held=jnp.int32(0))))


def _in_two_passes(total: T, slot: Array, links: Links, grains: Stored, tally: Tally) -> tuple[T, Links]:
    """The first finds the contacts, so that reverse mode goes through those alone, and tapes nothing."""
    capacity = len(links.index)

    def sift(k: Array, carry: tuple[Links, Array]) -> tuple[Links, Array]:
        front, places = carry
        touches = _apart_from(row(links.index, k), grains, tally).in_reach
        return lax.cond(
            touches, lambda: (_with_held(front, k, None), with_row(places, front.held, k)), lambda: carry
        )

    unsifted = links.replace(held=jnp.int32(0), history=None), jnp.zeros(capacity, jnp.int32)
    front, places = ragged_loop(links.count, capacity, sift, unsifted)

    def contact(m: Array, carry: tuple[T, Array | None]) -> tuple[T, Array | None]:
        total, histories = carry
        j, earlier = row(front.index, m), _remembered(links.history, row(places, m), links.held)
        effect, history = _touch(slot, j, _apart_from(j, grains, tally), earlier, grains, tally)
        # The derivative of an addition only reads, where that of a store would first copy all histories.
        return tally.add(total, effect), with_row(
            histories, m, jax.tree.map(jnp.add, row(histories, m), history)
        )

    none = jax.tree.map(jnp.zeros_like, links.history)
    total, histories = ragged_loop(front.held, capacity, contact, (total, none))
    return total, front.replace(history=histories)


def over_pairs(
    total: T, slot: Array, links: Links, grains: Stored, tally: Tally, reversible: bool
) -> tuple[T, Links]:
    """Adds a grain's contacts with others to `total`, and advances their histories by `now.dt`."""
    summed = _in_two_passes if reversible else _in_one_pass
    total, updated = summed(total, slot, links.replace(wall_history=None, faces=None), grains, tally)
    return total, updated.replace(wall_history=links.wall_history, faces=links.faces)


# Against walls


def _wall_as_grain(own: Grain, normal: Array, wall: Array, walls: Walls, drives: Drives | None) -> Grain:
    """A point that moves as the wall does where they touch, and is as hard to push."""
    zero, velocity, omega = jnp.zeros_like(own.rad), jnp.zeros_like(own.v), jnp.zeros_like(own.omega)
    if walls.velocity is not None or walls.surface_velocity is not None:
        arm = (own.position - row(walls.pivot, wall)).high - own.rad * normal
        velocity, omega = walls.surface_motion(wall, arm, normal)
    mobility = zero
    if drives is not None:
        mobility = jnp.where(own.inverse_mass > 0, row(drives.mobility, wall) @ normal**2, 0)
    return Grain(
        r=own.r, rad=zero, v=velocity, inverse_mass=mobility, omega=omega, material=row(walls.material, wall)
    )


def with_surface(own: Grain, other: Grain, nearest: Nearest, history: Array | None, dt: Array) -> Contact:
    """The contact with a flat surface, whose nearest point moves as `other` does."""
    geometry = _Geometry(
        normal=nearest.normal,
        overlap=_as_laws_expect(-(nearest.distance - own.rad).high, own.rad, own),
        distance=nearest.distance.high,
        reduced_rad=own.rad,
    )
    return _contact(own, other, own.v - other.v, geometry, history, dt).replace(is_wall=True)


def _against_wall(
    nearest: Nearest, wall: Array, history: Array | None, walls: Walls, tally: Tally
) -> tuple[Any, Array | None]:
    """The effect of a wall's nearest point, and the new history."""
    own = tally.own

    def touch() -> tuple[Any, Array | None]:
        other = _wall_as_grain(own, nearest.normal, wall, walls, tally.now.drives)
        other = other.replace(fields=fields.at_wall(own, wall, tally.now))
        return tally.evaluated(with_surface(own, other, nearest, history, tally.now.dt), other, wall)

    feels = own.inverse_mass > 0 if own.fields is None else own.is_present
    touches = ((nearest.distance - own.reach).high < 0) & feels
    if walls.active is not None:
        touches &= walls.is_on(wall)
    return lax.cond(touches, touch, lambda: (tally.nothing(), jax.tree.map(jnp.zeros_like, history)))


def _nearest_of(parts: Parts, k: Array, own: Grain, tiling: Tiling | None) -> Nearest:
    """With all digits only where the grain may touch, and the error of an estimate would matter."""
    if tiling is None:  # in float64
        return parts.nearest(k, own.position)
    estimate = parts.estimate(k, own.position)
    plain = estimate.nearest._replace(distance=exactly(estimate.nearest.distance.high))
    matters = (estimate.at_least < own.reach) & (estimate.error > tiling.harmless)
    return lax.cond(matters, lambda: parts.nearest(k, own.position), lambda: plain)


def _over_parts(
    total: T, histories: Array | None, parts: Parts, first: int, walls: Walls, tally: Tally, reversible: bool
) -> tuple[T, Array | None]:
    """The surfaces of one kind, whose histories are those from `first` on."""
    own = tally.own

    def add(k: Array, carry: tuple[T, Array | None]) -> tuple[T, Array | None]:
        total, updated = carry
        earlier = row(histories if reversible else updated, first + k)

        nearest = _nearest_of(parts, k, own, tally.now.tiling)
        effect, history = _against_wall(nearest, row(parts.wall, k), earlier, walls, tally)
        return tally.add(total, effect), with_row(updated, first + k, history)

    return _loop(np.int32(len(parts.wall)), len(parts.wall), add, (total, histories), reversible)


def _over_faces(total: T, links: meshes.FaceLinks, walls: Walls, tally: Tally) -> tuple[T, meshes.FaceLinks]:
    own, faces = tally.own, walls.faces
    assert faces is not None

    def near() -> tuple[T, meshes.FaceLinks]:
        index, count = meshes.touched(faces, links, own.position, own.rad, own.reach)

        def add(k: Array, carry: Any) -> Any:
            total, remembered = carry
            face = row(index, k)
            nearest = meshes.nearest(faces, face, own.position, own.rad)
            was = meshes.predecessor(links, nearest.normal)
            earlier = jax.tree.map(
                lambda x: jnp.where(was >= 0, x, 0), row(links.history, jnp.maximum(was, 0))
            )
            effect, history = _against_wall(nearest, row(faces.wall, face), earlier, walls, tally)
            return tally.add_face(total, effect, face, is_new=was < 0), with_row(
                remembered, k, (lax.stop_gradient(nearest.normal), history)
            )

        summed, (normal, history) = ragged_loop(
            count, len(index), add, (total, (links.normal, links.history))
        )
        return summed, links.replace(held=count, normal=normal, history=history)

    return lax.cond(links.count > 0, near, lambda: (total, links.replace(held=jnp.int32(0))))


def over_walls(total: T, links: Links, tally: Tally, reversible: bool) -> tuple[T, Links]:
    """As `over_pairs`, for its contacts with walls."""
    if (walls := tally.now.walls) is None:
        return total, links
    histories, faces, first = links.wall_history, links.faces, 0
    for parts in walls.parts:
        total, histories = _over_parts(total, histories, parts, first, walls, tally, reversible)
        first += len(parts.wall)
    if faces is not None:
        total, faces = _over_faces(total, faces, walls, tally)
    return total, links.replace(wall_history=histories, faces=faces)


def accelerate(
    slot: Array, own: Stored, links: Links, grains: Stored, now: Instant, reversible: bool
) -> tuple[Rates, Links]:
    """One grain's accelerations from its contacts and gravity, and its links with their new histories."""
    tally = Tally(own.grain, now)
    rates, links = over_pairs(tally.nothing(), slot, links, grains, tally, reversible)
    rates, links = over_walls(rates, links, tally, reversible)
    return rates.replace(a=rates.a + jnp.where(tally.own.inverse_mass > 0, now.gravity, 0)), links


def accelerate_large(
    slot: Array, links: Links, grains: Stored, now: Instant, reversible: bool
) -> tuple[Rates, Links]:
    """What the long list of a large grain adds to its accelerations."""
    tally = Tally(grains.at(slot), now)
    return over_pairs(tally.nothing(), slot, links, grains, tally, reversible)

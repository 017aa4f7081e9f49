"""Contact sensors, which pick from the contacts that the step has found."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ds, lax

from pallas_sim.geometry.vectors import TINY, cross, dot, matvec, unit
from pallas_sim.kernels import (
    Index,
    Records,
    choose,
    indexed,
    loop,
    loop_used,
    over,
    row,
    when,
    with_row,
)
from pallas_sim.rigid.collision import contact_frame
from pallas_sim.rigid.collision.order import pair_ranks
from pallas_sim.rigid.constraints.reactions import Pressed
from pallas_sim.rigid.model.records import ContactSlot
from pallas_sim.rigid.model.tables import CONTACT_FIELDS, MAXFORCE, MINDIST, chosen_fields
from pallas_sim.rigid.model.topology import Topology
from pallas_sim.rigid.sensors.readings import Readings
from pallas_sim.rigid.sensors.zones import is_in_site
from pallas_sim.rigid.smooth.motion import carried

_MEASURED = ("force", "torque", "linvel", "angvel")  # along the axes of the contact's frame


def _side(tree: Topology, sensor: ContactSlot, number: Index) -> Array:
    """1 if the pair of this number is one of the sensor's, -1 if it is so the other way round, or else 0."""
    pair = tree.all_pairs[number]

    def joins(first: Index, second: Index) -> Array:
        return (
            (sensor.start1 <= first)
            & (first < sensor.stop1)
            & (sensor.start2 <= second)
            & (second < sensor.stop2)
        )

    is_reversed = joins(pair.geom2, pair.geom1).astype(jnp.int32)
    return jnp.where(joins(pair.geom1, pair.geom2), jnp.int32(1), -is_reversed)


def _matcher(now: Readings, sensors: Records[ContactSlot]) -> Callable[[ContactSlot, Index], Array]:
    """A function that gives the `_side` of a listed contact, or 0 if that is outside the sensor's site."""
    system, poses, found = now.system, now.poses, now.reactions.found

    def match(sensor: ContactSlot, k: Index) -> Array:
        def in_zone(side: Array) -> Array:
            return jnp.where(
                is_in_site(system, poses, jnp.maximum(sensor.site, 0), found.touch.pos[k]), side, 0
            )

        side = _side(system.topology, sensor, found.pair[k])
        return (
            when((sensor.site >= 0) & (side != 0), in_zone, side) if max(sensors.columns.site) >= 0 else side
        )

    return match


def counts(now: Readings, sensors: Records[ContactSlot], values: Array) -> Array:
    """The sensors that only say how many contacts match. They need no forces and no order."""
    match, kept = _matcher(now, sensors), now.reactions.found.kept

    def count(sensor: ContactSlot, values: Array) -> Array:
        matches = loop(0, kept, lambda k, total: total + abs(match(sensor, k)), jnp.int32(0))
        return values.at[sensor.address].set(jnp.where(matches > sensor.rank, matches, 0))

    return over(sensors, count, values)


def _listed(now: Readings, names: set[str]) -> dict[str, Array]:
    """Some fields of all contacts, each as (max_contacts, size)."""
    poses, velocities = now.poses, now.rates.velocities
    room = len(now.reactions.found.pair)

    def note(k: Index, pressed: Pressed, listed: dict[str, Array]) -> dict[str, Array]:
        touch, frame = pressed.touch, contact_frame(pressed.touch)
        first, second = (carried(poses, velocities, last, touch.pos) for last in pressed.contact.lastdofs)
        fields = {
            "force": pressed.force,
            "torque": pressed.torque,
            "dist": touch.dist[None],
            "pos": poses.in_world(touch.pos),
            "normal": frame[0],
            "tangent": frame[1],
            "linvel": matvec(frame, second.linear - first.linear),
            "angvel": matvec(frame, second.angular - first.angular),
        }
        return with_row(listed, k, {name: fields[name] for name in names})

    zeros = {name: jnp.zeros((room, CONTACT_FIELDS[name]), now.state.qpos.dtype) for name in sorted(names)}
    return now.reactions.over_contacts(note, indexed(zeros))


class _Pick(NamedTuple):
    key: Array  # by which contacts are sorted
    place: Array  # of its pair in MuJoCo's order, which decides between equal keys
    listed: Array  # in the list of contacts, which decides within a pair
    side: Array  # 0 if there is no such contact

    def is_before(self, other: "_Pick") -> Array:
        is_earlier = jnp.where(
            self.place == other.place, self.listed < other.listed, self.place < other.place
        )
        return jnp.where(self.key == other.key, is_earlier, self.key < other.key)


def _sort_key(now: Readings, forces: Array | None) -> Callable[[Index, Index], Array]:
    """A function of a reduction and of a listed contact."""
    found, forces = lax.stop_gradient((now.reactions.found, forces))

    def key(reduce: Index, k: Index) -> Array:
        key = jnp.where(reduce == MINDIST, found.touch.dist[k], 0)
        return key if forces is None else jnp.where(reduce == MAXFORCE, -dot(forces[k], forces[k]), key)

    return key


def _as_seen(name: str, value: Array, side: Array) -> Array:
    """From the other side, the frame is turned half round its third axis, and all loads are reversed."""
    if name in _MEASURED:
        return jnp.append(value[:2], side * value[2])
    return side * value if name in ("normal", "tangent") else value


def slots(now: Readings, sensors: Records[ContactSlot], values: Array) -> Array:
    """The sensors that report single contacts. Each slot takes the next in order after that of the last."""
    names = chosen_fields(CONTACT_FIELDS, sensors.columns.fields[0])
    by_force = MAXFORCE in sensors.columns.reduce
    listed = _listed(now, {*names, *(["force"] if by_force else [])} - {"found"})
    match, key = _matcher(now, sensors), _sort_key(now, listed["force"] if by_force else None)
    found, order, zero = now.reactions.found, pair_ranks(now.system.topology), jnp.int32(0)
    nothing = _Pick(key=jnp.asarray(-jnp.inf, values.dtype), place=zero, listed=zero, side=zero)

    def fill(sensor: ContactSlot, carry: tuple[_Pick, Array]) -> tuple[_Pick, Array]:
        last, values = choose(sensor.rank == 0, nothing, carry[0]), carry[1]

        def consider(k: Index, best: tuple[_Pick, Array]) -> tuple[_Pick, Array]:
            pick, matches = best
            this = _Pick(
                key=key(sensor.reduce, k), place=order[found.pair[k]], listed=k, side=match(sensor, k)
            )
            is_next = (this.side != 0) & last.is_before(this) & this.is_before(pick)
            return choose(is_next, this, pick), matches + abs(this.side)

        start = nothing._replace(key=-nothing.key), zero
        pick, matches = loop(0, found.kept, consider, start)
        fields = row(listed, pick.listed) | {"found": matches[None].astype(values.dtype)}
        slot = jnp.concatenate([_as_seen(x, fields[x], pick.side.astype(values.dtype)) for x in names])
        return pick, values.at[ds(sensor.address, len(slot))].set(jnp.where(pick.side != 0, slot, 0))

    return over(sensors, fill, (nothing, values))[1]


class _Net(NamedTuple):
    """Sums over a sensor's contacts. Arms start at the first of them, to stay short."""

    matches: Array
    weight: Array  # the sizes of the forces
    weighted_arm: Array
    force: Array
    torque: Array


def net_forces(now: Readings, sensors: Records[ContactSlot], values: Array) -> Array:
    """The sensors that report all their contacts as one, in the world's axes, at their centre of force."""
    names = chosen_fields(CONTACT_FIELDS, sensors.columns.fields[0])
    found, match = now.reactions.found, _matcher(now, sensors)

    def note(k: Index, pressed: Pressed, loads: Array) -> Array:
        return loads.at[k].set(jnp.stack([*pressed.in_world(), pressed.touch.pos]))

    loads = now.reactions.over_contacts(note, indexed(jnp.zeros((len(found.pair), 3, 3), values.dtype)))
    zero, zeros = jnp.zeros((), values.dtype), jnp.zeros(3, values.dtype)
    x, y, _ = jnp.eye(3, dtype=values.dtype)

    def fill(sensor: ContactSlot, values: Array) -> Array:
        def add(k: Index, carry: tuple[Array, _Net]) -> tuple[Array, _Net]:
            side = match(sensor, k).astype(values.dtype)
            force, torque, pos = loads[k]
            origin, net = jnp.where(carry[1].matches == 0, lax.stop_gradient(pos), carry[0]), carry[1]
            weight = abs(side) * unit(force)[1]
            return origin, _Net(
                matches=net.matches + abs(side),
                weight=net.weight + weight,
                weighted_arm=net.weighted_arm + weight * (pos - origin),
                force=net.force + side * force,
                torque=net.torque + side * (torque + cross(pos - origin, force)),
            )

        none = _Net(matches=zero, weight=zero, weighted_arm=zeros, force=zeros, torque=zeros)
        origin, net = loop_used(found.kept, len(found.pair), add, (zeros, none))
        is_pressed = net.weight > TINY
        arm = net.weighted_arm / jnp.where(is_pressed, net.weight, 1)
        fields = {
            "found": net.matches[None],
            "force": net.force,
            "torque": net.torque - cross(arm, net.force),
            "dist": zero[None],
            "pos": jnp.where(is_pressed, now.poses.in_world(origin + arm), 0),
            "normal": x,
            "tangent": y,
        }
        slot = jnp.concatenate([fields[name] for name in names])
        return values.at[ds(sensor.address, len(slot))].set(jnp.where(net.matches > 0, slot, 0))

    return over(sensors, fill, values)

"""The contacts of one grain with the geoms on its list. One pass gives its force and their reactions."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.coupling.geoms import Geoms, nearest
from pallas_sim.coupling.grains.records import Nearby
from pallas_sim.coupling.substeps import Placed
from pallas_sim.geometry.distances import Nearest
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import cross, dot, matvec, root, vecmat
from pallas_sim.kernels import Packed, builtin_kernel, ragged_loop, row, with_row
from pallas_sim.particles.forces.contacts import Tally, with_surface
from pallas_sim.particles.forces.grains import Grain, Rates, Stored
from pallas_sim.particles.forces.loads import impedance_of
from pallas_sim.particles.laws import Contact, Response
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.rigid.model.tables import SPHERE


class Bodies(NamedTuple):
    """The G geoms, as a grain meets them now."""

    geoms: Geoms
    placed: Placed
    mobility: Array  # (G, 6, 6) as in a `Plan`
    crowd: Array  # (G,) how many contacts share the inertia of its link: 1 or more
    material: Array | None  # (G,) None if all are 0


class Reactions(NamedTuple):
    """Sums over the contacts of one geom, or with a leading axis of each."""

    wrench: Array  # (6,) force, and torque about its centre
    weight: Array  # () of the root of overlap over radius, as which the stiffness of Hertz's law grows
    weight_squared: Array
    stiffness: Array  # () (omega dt)^2 of the link on them
    inside: Array  # () how many have their centre within the geom

    def as_row(self) -> Array:
        return jnp.concatenate([self.wrench, jnp.stack(self[1:])])

    @classmethod
    def of_rows(cls, rows: Array) -> "Reactions":
        return cls(rows[:, :6], *rows[:, 6:].T)


_COLUMNS = 10


class _BothSides(Tally):
    """The effect on the grain, and that on the geom, as a row of `Reactions`."""

    def __init__(self, own: Grain, now: Instant, arm: Array, mobility: Array) -> None:
        super().__init__(own, now)
        self.arm = arm  # from the geom's centre to where the force acts
        self.mobility = mobility  # of that point along the normal

    def nothing(self) -> tuple[Rates, Array]:
        return super().nothing(), jnp.zeros(_COLUMNS, self.own.rad.dtype)

    def effect(self, contact: Contact, response: Response, partner: Array, is_wall: bool) -> Any:
        torque = cross(self.arm, response.force)
        if response.torque is not None:
            torque += response.torque
        law, held, dt, mobility = lax.stop_gradient(
            (self.now.law, contact, self.now.time_step, self.mobility)
        )
        weight = root(contact.overlap / self.own.rad)
        reaction = Reactions(
            wrench=-jnp.concatenate([response.force, torque]),
            weight=weight,
            weight_squared=weight * weight,
            stiffness=impedance_of(law, held, dt) * dt * mobility,
            inside=(contact.distance < 0).astype(weight.dtype),
        )
        return super().effect(contact, response, partner, is_wall), reaction.as_row()


def _surface_motion(bodies: Bodies, k: Array, arm: Array, normal: Array) -> tuple[Array, Array]:
    """The velocity and the spin of the geom's surface. A belt's drives sliding and twisting alone."""
    motion = row(bodies.placed.velocity, k)
    velocity, spin = motion[:3] + cross(motion[3:], arm), motion[3:]
    if bodies.geoms.belt is None:
        return velocity, spin
    axes, belt = row((bodies.placed.axes, bodies.geoms.belt), k)
    turning = matvec(axes, belt[3:])
    sliding = matvec(axes, belt[:3]) + cross(turning, arm)
    return velocity + sliding - dot(sliding, normal) * normal, spin + dot(turning, normal) * normal


def _reduced_radius(own: Grain, geoms: Geoms, k: Array) -> Array:
    """A sphere is curved as a grain is. The other shapes count as flat, as walls do."""
    if SPHERE not in geoms.kinds:
        return own.rad
    radius = row(geoms.size, k)[0]
    return jnp.where(row(geoms.kind, k) == SPHERE, own.rad * radius / (own.rad + radius), own.rad)


def _touching(
    own: Grain, k: Array, offset: Array, surface: Nearest, history: Array | None, bodies: Bodies, now: Instant
) -> tuple[tuple[Rates, Array], Array | None]:
    normal = surface.normal
    arm = offset - own.rad * normal
    lever = jnp.concatenate([normal, cross(arm, normal)])
    mobility = jnp.maximum(dot(lever, matvec(row(bodies.mobility, k), lever)), 0)
    velocity, spin = _surface_motion(bodies, k, arm, normal)
    other = Grain(
        r=own.r,
        rad=jnp.zeros_like(own.rad),
        v=now.box.image_velocity(velocity, own.r, row(bodies.placed.center.high, k)),
        inverse_mass=mobility * row(bodies.crowd, k),
        omega=spin,
        material=row(bodies.material, k),
        fields=own.fields,
    )
    contact = with_surface(own, other, surface, history, now.dt)
    contact = contact.replace(rad=_reduced_radius(own, bodies.geoms, k))
    return _BothSides(own, now, arm, mobility).evaluated(contact, other, k)


def _against_geom(
    own: Grain, k: Array, history: Array | None, bodies: Bodies, now: Instant
) -> tuple[tuple[Rates, Array], Array | None]:
    """The effects on the grain and on geom k, and the new history."""
    axes = row(bodies.placed.axes, k)
    offset = now.box.offset(own.position, row(bodies.placed.center, k)).high
    normal, distance = nearest(bodies.geoms, k, vecmat(offset, axes), lax.stop_gradient(own.reach))

    def touch() -> tuple[tuple[Rates, Array], Array | None]:
        surface = Nearest(normal=matvec(axes, normal), distance=Twofold(distance))
        return _touching(own, k, offset, surface, history, bodies, now)

    def apart() -> tuple[tuple[Rates, Array], Array | None]:
        return _BothSides(own, now, offset, distance).nothing(), jax.tree.map(jnp.zeros_like, history)

    one_moves = (own.inverse_mass > 0) | (row(bodies.geoms.link, k) >= 0)
    return lax.cond((distance < own.reach) & one_moves & own.is_present, touch, apart)


def _accelerated(
    own: Stored, rates: Rates, nearby: Nearby, bodies: Bodies, now: Instant
) -> tuple[Rates, Nearby, Array]:
    def add(entry: Array, carry: tuple[Rates, Array | None, Array]) -> tuple[Rates, Array | None, Array]:
        rates, histories, table = carry
        k = row(nearby.index, entry)
        (effect, reaction), history = _against_geom(own.grain, k, row(histories, entry), bodies, now)
        rates = jax.tree.map(jnp.add, rates, effect)
        return rates, with_row(histories, entry, history), table.at[k].add(reaction)

    none = jnp.zeros((len(bodies.geoms), _COLUMNS), rates.a.dtype)
    rates, history, table = ragged_loop(nearby.count, len(nearby.index), add, (rates, nearby.history, none))
    return rates, nearby.replace(history=history), table


_accelerate = builtin_kernel(
    _accelerated,
    (0, 0, 0, None, None),
    out_axes=(0, 0, "sum"),
    out_layout=("blocks", "blocks", "batch_first"),
    donate=(1, 2),
)


def with_geoms(
    grains: Stored, rates: Packed, nearby: Packed, bodies: Bodies, now: Instant
) -> tuple[Packed, Packed, Reactions]:
    """The grains' rates with the geoms' share, their lists with the new histories, and the reactions."""
    rates, nearby, table = _accelerate(grains, rates, nearby, bodies, now)
    return rates, nearby, Reactions.of_rows(table)


def by_link(geoms: Geoms, values: Array) -> Array:
    """(G,) for each geom, the sum over all that move with it."""
    return jnp.where(geoms.link[:, None] == geoms.link[None], values[None], 0).sum(axis=1)


def crowd_of(geoms: Geoms, reactions: Reactions) -> Array:
    """How many contacts each geom's link has. Slight ones count for less, so that it changes smoothly."""
    weight, squares = by_link(geoms, reactions.weight), by_link(geoms, reactions.weight_squared)
    return jnp.maximum(weight * weight / (squares + np.float32(1e-14)), 1)

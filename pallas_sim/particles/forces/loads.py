"""Sums over all grains of what their contacts do to walls, to faces and to the box.

Each is a pass of its own over the contacts, so that the kernel of forces is the same with and without them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.vectors import dot, ratio, root, spin_cross
from pallas_sim.kernels import Members, builtin_kernel, row, with_row
from pallas_sim.particles.forces import bonds, clumps
from pallas_sim.particles.forces.contacts import Tally, over_pairs, over_walls
from pallas_sim.particles.forces.grains import Grain, Stored
from pallas_sim.particles.forces.servo import BOX_INTERVAL, Amount, InBox, OnWalls
from pallas_sim.particles.laws import Contact, Response, respond
from pallas_sim.particles.model.neighbor_list import Links
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import Clumps

_CUT = 0.05  # of a radius: a wall that comes on with a deeper overlap would shoot the grain away


class Rows(NamedTuple):
    """What these sums need by row of the state."""

    mass: Array | None
    owned: Array | None = None  # in a slab, false for the ghosts of other slabs' grains
    clumps: Clumps | None = None
    ends: Members | None = None  # of bonds
    pulls: Any = None

    def counted(self, k: Array, add: Any, total: Any) -> Any:
        return add() if self.owned is None else lax.cond(row(self.owned, k), add, lambda: total)

    def amount(self, k: Array, own: Grain) -> Amount:
        counts = (own.inverse_mass > 0) & (True if self.owned is None else row(self.owned, k))
        amount = Amount(
            count=jnp.ones_like(own.rad), mass=row(self.mass, k), volume=(2 * own.rad) ** len(own.v)
        )
        return jax.tree.map(lambda x: jnp.where(counts, x, 0), amount)


def impedance_of(law: Any, contact: Contact, duration: Array) -> Array:
    """How much more a contact pushes after `duration`, for each unit of speed at which it is closed."""

    def push(speed: Array) -> Array:
        closed = contact.replace(
            overlap=contact.overlap + speed * duration,
            distance=contact.distance - speed * duration,
            normal_speed=contact.normal_speed - speed,
        )
        return dot(respond(law, closed).force, contact.normal)

    return jnp.abs(jax.jvp(push, (jnp.zeros_like(duration),), (jnp.ones_like(duration),))[1])


# On walls


class _ByWall(Tally):
    """Adds each contact's numbers to its wall's row of a table. A wall of -1 stands for no contact."""

    def add(self, total: Any, effect: Any) -> Any:
        wall, numbers = effect

        def added() -> Any:
            k = jnp.maximum(wall, 0)
            return with_row(total, k, jax.tree.map(jnp.add, row(total, k), numbers))

        return lax.cond(wall >= 0, added, lambda: total)

    def over_walls(self, k: Array, links: Links, rows: Rows) -> Any:
        count = len(self.now.walls or ())
        none = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), self.nothing()[1])
        return rows.counted(k, lambda: over_walls(none, links, self, reversible=True)[0], none)


class _Loads(_ByWall):
    def nothing(self) -> tuple[Array, OnWalls]:
        return jnp.int32(-1), OnWalls(
            force=jnp.zeros_like(self.own.v), impedance=jnp.zeros_like(self.own.rad)
        )

    def effect(self, contact: Contact, response: Response, partner: Array, is_wall: bool) -> Any:
        impedance = impedance_of(self.now.law, contact, self.now.time_step)
        return partner, OnWalls(force=-response.force, impedance=impedance)


class _Cuts(_ByWall):
    def nothing(self) -> tuple[Array, Array]:
        return jnp.int32(-1), jnp.zeros_like(self.own.rad)

    def effect(self, contact: Contact, response: Response, partner: Array, is_wall: bool) -> Any:
        return partner, (contact.overlap > _CUT * self.own.rad).astype(contact.overlap.dtype)


def _on_walls(k: Array, own: Stored, links: Links, rows: Rows, now: Instant) -> tuple[OnWalls, Amount]:
    """The walls that are not loaded are passed over."""
    assert now.walls is not None and now.drives is not None
    links = links if now.drives.has_mesh else links.replace(faces=None)
    matters = jnp.array(now.drives.is_loaded) & (True if now.walls.active is None else now.walls.active)
    now = now.replace(walls=now.walls.replace(active=matters))
    return _Loads(own.grain, now).over_walls(k, links, rows), rows.amount(k, own.grain)


def _cut_by_walls(k: Array, own: Stored, links: Links, rows: Rows, now: Instant) -> Array:
    """For each wall, whether it lies deep in the grain."""
    return _Cuts(own.grain, now).over_walls(k, links, rows)


# On faces


def finnie_energy(velocity: Array, normal: Array) -> Array:
    """v^2 f(angle to the surface): sin 2a - 3 sin^2 a up to tan a = 1/3, and then cos^2 a / 3.

    Finnie (1960), Erosion of surfaces by solid particles.
    """
    closing = jnp.maximum(-dot(velocity, normal), 0)
    along = velocity - dot(velocity, normal) * normal
    glancing = root(dot(along, along))
    return jnp.where(3 * closing < glancing, closing * (2 * glancing - 3 * closing), glancing**2 / 3)


class _OnFaces(Tally):
    """A face's row has the force on it, the load times the speed of sliding, and the energy of new cuts."""

    def nothing(self) -> Array:
        return jnp.zeros(len(self.own.v) + 2, self.own.v.dtype)

    def effect(self, contact: Contact, response: Response, partner: Array, is_wall: bool) -> Array:
        normal = contact.normal
        rubbing = jnp.maximum(dot(response.force, normal), 0) * root(dot(contact.slip, contact.slip))
        velocity = contact.slip + spin_cross(self.own.rad * self.own.omega, normal)
        cutting = contact.mass * finnie_energy(velocity + contact.normal_speed * normal, normal)
        return jnp.concatenate([-response.force, jnp.stack([rubbing, cutting])])

    def add(self, total: Array, effect: Array) -> Array:
        return total

    def add_face(self, total: Array, effect: Array, face: Array, is_new: Array) -> Array:
        return total.at[face].add(effect.at[-1].set(jnp.where(is_new, effect[-1], 0)))


def _on_faces(k: Array, own: Stored, links: Links, rows: Rows, now: Instant) -> Array:
    assert now.walls is not None and now.walls.faces is not None
    tally = _OnFaces(own.grain, now.replace(walls=now.walls.replace(parts=())))
    none = jnp.zeros((len(now.walls.faces.wall), *tally.nothing().shape), own.grain.rad.dtype)
    return rows.counted(k, lambda: over_walls(none, links, tally, reversible=True)[0], none)


# In the box


class _Virial(Tally):
    """The stress in a clump comes from arms that start at its centre, as in `particles.stress`."""

    def __init__(self, own: Grain, now: Instant, k: Array, rows: Rows) -> None:
        super().__init__(own, now)
        self.arm = clumps.arm(rows.clumps, k, now.box) if rows.clumps else jnp.zeros_like(own.v)
        self.duration = BOX_INTERVAL * now.time_step

    def nothing(self) -> InBox:
        return InBox(*[jnp.zeros_like(self.own.v)] * 3)

    def _of(self, force: Array, arm: Array, impedance: Array) -> InBox:
        arm = self.arm + arm
        return self.nothing()._replace(virial=-force * arm, impedance=2 * impedance * arm * arm)

    def effect(self, contact: Contact, response: Response, partner: Array, is_wall: bool) -> InBox:
        arm = self.lever(contact, is_wall) * contact.normal
        return self._of(response.force, arm, impedance_of(self.now.law, contact, self.duration))

    def add_bond(self, end: bonds.End, total: InBox) -> InBox:
        material, length = self.now.bond, 2 * root(dot(end.arm, end.arm))
        assert material is not None
        stiffness = ratio(material.young * np.pi * (material.radius * self.own.rad) ** 2, length)
        damping = 2 * material.damping * root(ratio(stiffness, 2 * self.own.inverse_mass))
        return self.add(total, self._of(end.force, end.arm, stiffness * self.duration + damping))

    def kinetic(self, k: Array, rows: Rows) -> InBox:
        r, v = self.own.position - self.arm, self.own.v
        if rows.clumps:
            clump = row(rows.clumps.of, k)
            v = jnp.where(clump >= 0, row(rows.clumps.v, jnp.maximum(clump, 0)), v)
        v -= self.now.box.streaming(r)
        momentum = rows.amount(k, self.own).mass * v
        return self.nothing()._replace(virial=momentum * v, momentum=momentum)


def _in_box(k: Array, slot: Array, links: Links, grains: Stored, rows: Rows, now: Instant) -> Any:
    tally = _Virial(grains.at(slot), now, k, rows)

    def add() -> InBox:
        total, _ = over_pairs(tally.kinetic(k, rows), slot, links, grains, tally, reversible=True)
        total, _ = over_walls(total, links, tally, reversible=True)
        return bonds.over_ends(k, rows.ends, rows.pulls, tally.add_bond, total) if rows.ends else total

    return rows.counted(k, add, tally.nothing()), rows.amount(k, tally.own)


def _of_large(k: Array, slot: Array, links: Links, grains: Stored, rows: Rows, now: Instant) -> InBox:
    tally = _Virial(grains.at(slot), now, k, rows)
    none = tally.nothing()
    return rows.counted(k, lambda: over_pairs(none, slot, links, grains, tally, reversible=True)[0], none)


on_walls, cut_by_walls, on_faces = (
    builtin_kernel(f, (0, 0, 0, None, None), out_axes="sum") for f in (_on_walls, _cut_by_walls, _on_faces)
)
in_box, of_large_in_box = (
    builtin_kernel(f, (0, 0, 0, None, None, None), out_axes="sum") for f in (_in_box, _of_large)
)

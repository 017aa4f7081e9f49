"""The contacts of a state, evaluated again as its last step evaluated them, for the measurements."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.vectors import moment
from pallas_sim.kernels import Members, Packed, builtin_kernel, row, with_row
from pallas_sim.particles.forces import bonds, clumps
from pallas_sim.particles.forces.contacts import Tally, over_pairs, over_walls
from pallas_sim.particles.forces.grains import Stored
from pallas_sim.particles.integrate import slots, verlet
from pallas_sim.particles.integrate.consistency import check_fit
from pallas_sim.particles.laws import BuiltIn, Contact, Law, Response, respond
from pallas_sim.particles.model.neighbor_list import Links
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import Clumps, State, System
from pallas_sim.pytree import Struct

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(12)


class Touch(Struct):
    """One grain's side of a contact."""

    present: Array
    other: Array  # a slot, or -1
    wall: Array  # or -1
    arm: Array  # from the grain's centre to the point of contact
    normal: Array
    overlap: Array
    force: Array
    couple: Array
    energy: Array  # the grain's share


class Sums(Struct):
    """Over one grain's contacts and bonds."""

    energy: Array
    force: Array
    virial: Array  # (d, d) force times arm, positive in compression
    wall_force: Array  # (walls, d)
    wall_torque: Array


def _stored_energy(law: Any, contact: Contact) -> Array:
    if isinstance(law, BuiltIn):
        return law._between(contact.material, contact.other_material)._energy(contact)
    # A user's law: the work of its normal force at rest, from the edge of its reach.
    touching = contact.distance + contact.overlap
    edge = touching * (1 - jnp.maximum(law.reach, 1)) if isinstance(law, Law) and law.reach is not None else 0
    rates = {
        name: jnp.zeros_like(getattr(contact, name)) for name in ("normal_speed", "slip", "spin", "history")
    }
    table = jnp.asarray(np.stack([(_NODES + 1) / 2, _WEIGHTS], 1), touching.dtype)

    def add(k: Array, work: Array) -> Array:
        u, weight = row(table, k)
        overlap = edge + (contact.overlap - edge) * u * u  # which makes a polynomial of Hertz's law
        force = respond(law, contact.replace(overlap=overlap, distance=touching - overlap, **rates)).force
        return work + weight * u * (contact.overlap - edge) * (force @ contact.normal)

    return lax.fori_loop(0, len(table), add, jnp.zeros_like(touching))


class _Touches(Tally):
    """Appends each contact to a table."""

    def nothing(self) -> Touch:
        vector, scalar = jnp.zeros_like(self.own.r), jnp.zeros_like(self.own.rad)
        return Touch(
            present=jnp.zeros((), bool),
            other=jnp.int32(-1),
            wall=jnp.int32(-1),
            arm=vector,
            normal=vector,
            overlap=scalar,
            force=vector,
            couple=jnp.zeros_like(self.own.omega),
            energy=scalar,
        )

    def effect(self, contact: Contact, response: Response, partner: Array, is_wall: bool) -> Touch:
        blank = self.nothing()
        history = contact.history if response.history is None else response.history
        energy = _stored_energy(self.now.law, contact.replace(history=history)) * (1 if is_wall else 0.5)
        return Touch(
            present=(contact.overlap > 0) | (response.force != 0).any(),
            other=blank.other if is_wall else partner,
            wall=partner if is_wall else blank.wall,
            arm=self.lever(contact, is_wall) * contact.normal,
            normal=contact.normal,
            overlap=contact.overlap,
            force=response.force,
            couple=blank.couple if response.torque is None else response.torque,
            energy=energy.astype(blank.energy.dtype),
        )

    def add(self, total: Any, effect: Touch) -> Any:
        table, count = total
        return lax.cond(effect.present, lambda: (with_row(table, count, effect), count + 1), lambda: total)

    def start(self, links: Links, with_walls: bool) -> Any:
        walls = self.now.walls
        size = len(links.index) + (walls.part_count if walls and with_walls else 0)
        size += len(links.faces.index) if links.faces else 0
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), self.nothing()), jnp.int32(0)


class _Sums(_Touches):
    """Adds each contact to `Sums`."""

    def add(self, total: Sums, effect: Touch) -> Sums:
        total = _with_load(effect, total)
        if (walls := self.now.walls) is None:
            return total
        loads = total.wall_force, total.wall_torque

        def on_wall() -> tuple[Array, Array]:
            wall = jnp.maximum(effect.wall, 0)
            lever = (self.own.position - row(walls.pivot, wall)).high + effect.arm
            load = effect.force, moment(lever, effect.force) + effect.couple
            return with_row(loads, wall, jax.tree.map(jnp.subtract, row(loads, wall), load))

        force, torque = lax.cond(effect.wall >= 0, on_wall, lambda: loads)
        return total.replace(wall_force=force, wall_torque=torque)

    def start(self, links: Links, with_walls: bool) -> Sums:
        zeros = functools.partial(jnp.zeros, dtype=self.own.r.dtype)
        dim, walls = len(self.own.r), len(self.now.walls or ())
        return Sums(
            energy=zeros(()),
            force=zeros(dim),
            virial=zeros((dim, dim)),
            wall_force=zeros((walls, dim)),
            wall_torque=zeros((walls, *self.own.omega.shape)),
        )


def _with_load(load: Touch | bonds.End, total: Sums) -> Sums:
    return total.replace(
        energy=total.energy + load.energy,
        force=total.force + load.force,
        virial=total.virial - jnp.outer(load.force, load.arm),
    )


def _visited(
    summed: bool, with_walls: bool, slot: Array, links: Links, grains: Stored, now: Instant
) -> Sums | Touch:
    tally = (_Sums if summed else _Touches)(grains.at(slot), now)
    total, _ = over_pairs(tally.start(links, with_walls), slot, links, grains, tally, reversible=True)
    if with_walls:
        total, _ = over_walls(total, links, tally, reversible=True)
    return total if summed else total[0]


def _with_bodies(
    k: Array, own: Sums, ends: Members | None, pulls: bonds.Pull, bodies: Clumps | None, box: PeriodicBox
) -> Sums:
    if ends:
        own = bonds.over_ends(k, ends, pulls, _with_load, own)
    if bodies:  # the stress in a clump comes from arms that start at its centre
        own = own.replace(virial=own.virial - jnp.outer(own.force, clumps.arm(bodies, k, box)))
    return own


_visit = builtin_kernel(_visited, (None, None, 0, 0, None, None))
_add_bodies = builtin_kernel(_with_bodies, (0, 0, None, None, None, None))


class Survey(NamedTuple):
    work: slots.Work
    now: Instant
    pulls: Packed | None  # of the bonds

    def visit(self, summed: bool) -> list[tuple[Array, Any]]:
        """Rows of the state with their `Sums` or `Touch` tables: all rows, and then the large ones again."""
        known, grains = self.work.neighbors, self.work.grains
        every = jnp.arange(len(known.order), dtype=jnp.int32)
        results = [(known.order, _visit(summed, True, every, known.links, grains, self.now))]
        if large := known.large:
            results.append(
                (large.rows, _visit(summed, False, known.slot[large.rows], large.links, grains, self.now))
            )
        return results

    def sums(self) -> Sums:
        """By row."""
        work = self.work
        (_, by_slot), *large = self.visit(summed=True)
        sums = jax.tree.map(lambda x: x[work.neighbors.slot], by_slot)
        for rows, more in large:
            sums = jax.tree.map(lambda x, y, rows=rows: x.at[rows].add(y, unique_indices=True), sums, more)
        if not (work.bonds or work.clumps):
            return sums
        every = jnp.arange(len(sums.energy), dtype=jnp.int32)
        return _add_bodies(every, sums, work.bonds and work.bonds.ends, self.pulls, work.clumps, self.now.box)


def survey(state: State, system: System) -> Survey:
    """Takes back the last half kick, so that the forces found are those that gave `state.a`."""
    check_fit(state, system)
    if not len(state.r):
        raise ValueError("the state has no grains, so there is nothing to measure")
    work, start = slots.enter(state, system)
    work = work.replace(owed=jnp.where(state.stale, 0, -start.dt / 2))
    work, now = verlet.move_boundaries(work, start, jnp.zeros_like(start.dt))
    work, outdated = verlet.kick_and_drift(work, now)
    work = verlet.update_neighbors(work, now, outdated)
    pulls = bonds.pulled(work.bonds, work.neighbors.slot, work.grains, now)[1] if work.bonds else None
    return Survey(work=work, now=now, pulls=pulls)

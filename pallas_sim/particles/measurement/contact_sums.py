"""The contacts of a state, evaluated again as its last step evaluated them, for the measurements."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.vectors import moment
from pallas_sim.kernels import builtin_kernel, row, with_row
from pallas_sim.particles.forces import bonds, clumps
from pallas_sim.particles.forces.contacts import Grain, Tally, over_pairs, over_walls
from pallas_sim.particles.integrate import verlet
from pallas_sim.particles.integrate.consistency import check_fit
from pallas_sim.particles.laws import BuiltIn, Contact, Law, Response, respond
from pallas_sim.particles.model.types import Links, State, System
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
        vector, scalar, none = jnp.zeros_like(self.own.r), jnp.zeros_like(self.own.rad), jnp.int32(-1)
        return Touch(
            jnp.zeros((), bool),
            none,
            none,
            vector,
            vector,
            scalar,
            vector,
            jnp.zeros_like(self.own.omega),
            scalar,
        )

    def effect(self, contact: Contact, response: Response, partner: Array, is_wall: bool) -> Touch:
        blank = self.nothing()
        history = contact.history if response.history is None else response.history
        energy = _stored_energy(self.system.law, contact.replace(history=history)) * (1 if is_wall else 0.5)
        return Touch(
            (contact.overlap > 0) | (response.force != 0).any(),
            *((blank.other, partner) if is_wall else (partner, blank.wall)),
            self.lever(contact, is_wall) * contact.normal,
            contact.normal,
            contact.overlap,
            response.force,
            blank.couple if response.torque is None else response.torque,
            energy.astype(blank.energy.dtype),
        )

    def add(self, total: Any, effect: Touch) -> Any:
        table, count = total
        return lax.cond(effect.present, lambda: (with_row(table, count, effect), count + 1), lambda: total)

    def start(self, links: Links, with_walls: bool) -> Any:
        walls = self.system.walls
        size = len(links.index) + (walls.part_count if walls and with_walls else 0)
        size += len(links.faces.index) if links.faces else 0
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (size, *x.shape)), self.nothing()), jnp.int32(0)


class _Sums(_Touches):
    """Adds each contact to `Sums`."""

    def add(self, total: Sums, effect: Touch) -> Sums:
        total = _with_load(effect.force, effect.couple, effect.arm, effect.energy, total)
        if not self.system.walls:
            return total

        def on_wall() -> Any:
            wall = jnp.maximum(effect.wall, 0)
            torque = (
                moment(self.own.r + effect.arm - row(self.system.walls.pivot, wall), effect.force)
                + effect.couple
            )
            return with_row(loads, wall, jax.tree.map(jnp.subtract, row(loads, wall), (effect.force, torque)))

        loads = total.wall_force, total.wall_torque
        force, torque = lax.cond(effect.wall >= 0, on_wall, lambda: loads)
        return total.replace(wall_force=force, wall_torque=torque)

    def start(self, links: Links, with_walls: bool) -> Sums:
        vector, walls = self.own.r.shape, len(self.system.walls)
        shapes = (), vector, 2 * vector, (walls, *vector), (walls, *self.own.omega.shape)
        return Sums(*(jnp.zeros(shape, self.own.r.dtype) for shape in shapes))


def _with_load(force: Array, couple: Array, arm: Array, energy: Array, total: Sums) -> Sums:
    return total.replace(
        energy=total.energy + energy, force=total.force + force, virial=total.virial - jnp.outer(force, arm)
    )


def _visited(summed: bool, with_walls: bool, slot: Array, links: Links, grains: Grain, system: System) -> Any:
    tally = (_Sums if summed else _Touches)(row(grains, slot), system)
    total, _ = over_pairs(tally.start(links, with_walls), slot, links, grains, tally, True)
    total = over_walls(total, links, tally, True)[0] if with_walls else total
    return total if summed else total[0]


def _completed(k: Array, own: Sums, work: Any, pulls: Any, system: System) -> Sums:
    if work.bonds:
        own = bonds.over_ends(k, work.bonds.ends, pulls, _with_load, own)
    if work.clumps:  # the stress in a clump comes from arms that start at its centre
        own = own.replace(virial=own.virial - jnp.outer(own.force, clumps.arm(work.clumps, k, system)))
    return own


_visit = builtin_kernel(_visited, (None, None, 0, 0, None, None))
_complete = builtin_kernel(_completed, (0, 0, None, None, None))


class Survey(NamedTuple):
    work: verlet.Work
    system: System  # with the box and the walls where they now are
    pulls: Any

    def visit(self, summed: bool) -> list[tuple[Array, Any]]:
        """Rows of the state with their `Sums` or `Touch` tables: all rows, and then the large ones again."""
        known, shared = self.work.neighbors, (self.work.grains, self.system)
        found = _visit(summed, True, jnp.arange(len(known.order), dtype=jnp.int32), known.links, *shared)
        results = [(known.order, found)]
        if large := known.large:
            results.append((large.rows, _visit(summed, False, known.slot[large.rows], large.links, *shared)))
        return results

    def sums(self) -> Sums:
        """By row."""
        (_, by_slot), *large = self.visit(True)
        sums = jax.tree.map(lambda x: x[self.work.neighbors.slot], by_slot)
        for rows, more in large:
            sums = jax.tree.map(lambda x, y, rows=rows: x.at[rows].add(y, unique_indices=True), sums, more)
        if not (self.work.bonds or self.work.clumps):
            return sums
        return _complete(
            jnp.arange(len(sums.energy), dtype=jnp.int32), sums, self.work, self.pulls, self.system
        )


def survey(state: State, system: System) -> Survey:
    """Takes back the last half kick, so that the forces found are those that gave `state.a`."""
    check_fit(state, system)
    if not len(state.r):
        raise ValueError("the state has no grains, so there is nothing to measure")
    work, system = verlet.enter(state, system)
    work = work.replace(owed=jnp.where(state.stale, 0, -system.dt / 2))
    work, now = verlet.moved(work, system, jnp.zeros_like(system.dt))
    return Survey(
        work, now, work.bonds and bonds.pulled(work.bonds, work.neighbors.slot, work.grains, now)[1]
    )

"""One step of velocity Verlet, as a list of stages. docs/internals/granular-step.md walks through them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from pallas_sim.kernels import Packed, builtin_kernel
from pallas_sim.loops import differentiated_as, rarely
from pallas_sim.particles.forces import bonds, clumps, contacts, fields
from pallas_sim.particles.forces.external import Extras, with_extras
from pallas_sim.particles.forces.grains import LAYOUT, Grain, Rates, Stored
from pallas_sim.particles.integrate import feedback
from pallas_sim.particles.integrate.feedback import WHOLE, Share
from pallas_sim.particles.integrate.slots import Work, aged, kicked
from pallas_sim.particles.model import prescribed_motion
from pallas_sim.particles.model.fixed_point import Tiling
from pallas_sim.particles.model.neighbor_list import Anchor, Neighbors
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import Clumps
from pallas_sim.particles.neighbors import rebuild, validity
from pallas_sim.particles.neighbors.validity import Allowance


@jax.jit
def advance(work: Work, start: Instant, dt: Array) -> Work:
    """The grains `dt` later. With a `dt` of zero nothing moves, and the forces are evaluated anew."""
    work, now = move_boundaries(work, start, dt)
    work, outdated = kick_and_drift(work, now)
    work = update_neighbors(work, now, outdated)
    return evaluate_forces(work, now)


@jax.jit
def begin_step(work: Work, start: Instant, dt: Array) -> tuple[Work, Array]:
    """`advance`, until it is known whether the list is outdated."""
    return kick_and_drift(*move_boundaries(work, start, dt))


@jax.jit
def end_step(work: Work, start: Instant, dt: Array, outdated: Array | None) -> Work:
    """The rest of it. With None, the list is known to be valid."""
    now = prescribed_motion.present(start, work.clock).replace(dt=dt)
    return evaluate_forces(work if outdated is None else update_neighbors(work, now, outdated), now)


def evaluate_forces(work: Work, now: Instant, share: Share = WHOLE) -> Work:
    return after_forces(forces_on_grains(work, now, share), now, share)


def forces_on_grains(work: Work, now: Instant, share: Share = WHOLE) -> Work:
    work = feedback.load_walls(work, now, share)
    work = feedback.wear_faces(work, now, share)
    work = contact_forces(work, now)
    return other_forces(work, now)


def after_forces(work: Work, now: Instant, share: Share = WHOLE) -> Work:
    """What needs each grain's whole force. A robot's geoms add theirs before this."""
    work = clump_forces(work, now)
    work = feedback.watch_switches(work, now, share)
    return feedback.load_box(work, now, share)


def move_boundaries(work: Work, start: Instant, dt: Array) -> tuple[Work, Instant]:
    """Advances the clock, and puts the walls and the box where they then are."""
    clock = prescribed_motion.ticked(work.clock, start, dt)
    return work.replace(clock=clock), prescribed_motion.present(start, clock).replace(dt=dt)


def kick_and_drift(work: Work, now: Instant) -> tuple[Work, Array]:
    """Moves the grains. Also says whether any may now touch something that is not on its list."""
    known = work.neighbors
    bodies = work.clumps and clumps.kick_and_drift(work.clumps, work.owed, now.dt, now.box)
    rows = known.order if bodies else None
    drift = _Drift(
        owed=work.owed,
        dt=now.dt,
        box=now.box,
        tiling=now.tiling,
        bodies=bodies,
        allowance=validity.allowance(known, now),
    )
    grains, strayed = _kick_and_drift(work.grains, work.rates, known.anchors, rows, drift)
    outdated = strayed.any() | validity.boundaries_have_changed(known, now)
    return work.replace(grains=grains, clumps=bodies, owed=now.dt / 2), outdated


def update_neighbors(work: Work, now: Instant, outdated: Array) -> Work:
    """If the list is outdated, sorts the grains into new slots and builds it again."""
    grains, known = rarely(outdated, _rebuilt, (work.grains, work.neighbors), now)
    return work.replace(grains=grains, neighbors=known)


def contact_forces(work: Work, now: Instant) -> Work:
    """The rates from gravity, listed neighbours and walls. The contacts' histories advance."""
    rates, links = _contact_rates(work.grains, work.neighbors.links, now)
    return work.replace(rates=rates, neighbors=work.neighbors.replace(links=links))


def other_forces(work: Work, now: Instant) -> Work:
    """Adds the long lists of large grains, bonds, the body force and the thermostat, in one pass."""
    known = work.neighbors
    if not (known.large or work.bonds or now.body_force or now.thermostat):
        return work
    extras = Extras(clock=work.clock, mass=work.mass, names=work.names)
    if large := known.large:
        rates, links = _large_rates(known.slot[large.rows], large.links, work.grains, now)
        work = work.replace(neighbors=known.replace(large=large.replace(links=links)))
        extras = extras.replace(place=large.place, large=rates)
    if work.bonds:
        joints, pulls = bonds.pulled(work.bonds, known.slot, work.grains, now)
        work = work.replace(bonds=joints)
        extras = extras.replace(ends=joints.ends, pulls=pulls)
    return work.replace(rates=_add_extras(known.order, work.grains, work.rates, extras, now))


def clump_forces(work: Work, now: Instant) -> Work:
    """Sums the rates of each clump's grains into the force and torque on the body."""
    if not work.clumps:
        return work
    bodies = clumps.pushed(work.clumps, work.neighbors.slot, work.grains, work.rates, now.gravity)
    if now.has_fields:
        known = work.neighbors
        rates = fields.shared_in_clumps(bodies, known.order, known.slot, work.grains, work.rates, now)
        work = work.replace(rates=rates)
    return work.replace(clumps=bodies)


# What the stages do for one grain


class _Drift(NamedTuple):
    owed: Array  # the duration of the last step's second kick
    dt: Array
    box: PeriodicBox
    tiling: Tiling | None
    bodies: Clumps | None
    allowance: Allowance


def _drifted(grain: Grain, dt: Array, box: PeriodicBox) -> Grain:
    r = box.carried(grain.position, dt).plus_small(dt * grain.v)
    r, v = box.wrapped(r, grain.velocity, moves=grain.inverse_mass > 0)
    return grain.moved_to(r).replace(v=v.high, v_low=v.low)


def _kicked_and_drifted(
    own: Stored, rates: Rates, anchor: Anchor, row: Array | None, drift: _Drift
) -> tuple[Stored, Array]:
    # Two kicks, not one of twice the length, so that n steps in one call equal n calls bit for bit.
    grain = kicked(aged(own.grain, rates, drift.owed), rates, drift.owed)
    grain = kicked(grain, rates, drift.dt / 2)
    grain = _drifted(grain, drift.dt, drift.box)
    if drift.bodies is not None and row is not None:
        grain = clumps.following(grain, row, drift.bodies, drift.box)
    strayed = validity.has_strayed(grain, anchor, drift.allowance, drift.box)
    return Stored.of(grain.placed(drift.tiling), drift.box), strayed


_kick_and_drift = builtin_kernel(
    _kicked_and_drifted, (0, 0, 0, 0, None), out_layout=(LAYOUT, "batch_first"), donate=0
)
_accelerate = builtin_kernel(
    contacts.accelerate, (0, 0, 0, None, None, None), out_layout=("blocks", "blocks"), donate=2
)
_accelerate_large = builtin_kernel(
    contacts.accelerate_large, (0, 0, None, None, None), out_layout=("records", "blocks"), donate=1
)
_add_extras = builtin_kernel(with_extras, (0, 0, 0, None, None), out_layout="blocks", donate=2)


def _rebuilt(listed: tuple[Stored, Neighbors], now: Instant) -> tuple[Stored, Neighbors]:
    return rebuild.rebuild(*listed, now)


def _over_all(reversible: bool, grains: Stored, links: Packed, now: Instant) -> tuple[Packed, Packed]:
    return _accelerate(jnp.arange(links.count, dtype=jnp.int32), grains, links, grains, now, reversible)


def _over_large(
    reversible: bool, slots: Array, links: Packed, grains: Stored, now: Instant
) -> tuple[Packed, Packed]:
    return _accelerate_large(slots, links, grains, now, reversible)


# The value comes from a loop that updates each list in place, and the derivative from one that does not.
_contact_rates, _large_rates = (
    differentiated_as(functools.partial(f, True), functools.partial(f, False), keep=True)
    for f in (_over_all, _over_large)
)

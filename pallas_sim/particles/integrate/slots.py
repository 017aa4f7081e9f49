"""The grains during a call of `step`: packed into records, in slots that are sorted by the neighbour list."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.kernels import Packed, builtin_kernel, row
from pallas_sim.particles import laws
from pallas_sim.particles.forces import clumps
from pallas_sim.particles.forces.clumps import Motion
from pallas_sim.particles.forces.grains import ABSENT, FREE, LAYOUT, Grain, Rates, Stored
from pallas_sim.particles.model import prescribed_motion
from pallas_sim.particles.model.fields import Digits
from pallas_sim.particles.model.fixed_point import Tiling
from pallas_sim.particles.model.neighbor_list import Neighbors
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import Instant, Sizes
from pallas_sim.particles.model.types import Bonds, Clock, Clumps, State, System
from pallas_sim.particles.neighbors import validity
from pallas_sim.particles.walls import meshes
from pallas_sim.pytree import Struct


class Work(Struct):
    """The grains by slot, between two steps. Their velocities still lack the last half kick."""

    grains: Stored
    rates: Packed  # of Rates
    neighbors: Neighbors
    owed: Array  # () the duration of that kick
    clock: Clock
    mass: Array | None  # (n,) by row, if a force needs it
    bonds: Bonds | None
    clumps: Clumps | None
    names: Array | None = None  # (n,) each row's row in the whole system, if this is a slab of one


def kicked(grain: Grain, rates: Rates, duration: Array) -> Grain:
    v = grain.velocity.plus_small(duration * rates.a)
    omega = grain.spin.plus_small(duration * rates.alpha)
    return grain.replace(v=v.high, v_low=v.low, omega=omega.high, omega_low=omega.low)


def aged(grain: Grain, rates: Rates, owed: Array) -> Grain:
    """With its fields after the step whose last half kick is `owed`, by Euler's method."""
    if (fields := grain.carried) is None or rates.fields is None:
        return grain
    return grain.carrying({name: x.plus_small(2 * owed * rates.fields[name]) for name, x in fields.items()})


class _Row(NamedTuple):
    motion: Motion
    rad: Array
    extent: Array | None
    mass: Array
    frozen: Array
    material: Array | None
    active: Array | None
    clump: Array | None
    fields: Digits | None


def _as_record(own: _Row, clump_mobility: Array | None) -> tuple[Grain, Rates]:
    inverse_mass = jnp.where(own.frozen, 0, 1 / own.mass)
    group = own.clump
    if group is not None:
        inverse_mass = jnp.where(group >= 0, row(clump_mobility, jnp.maximum(group, 0)), inverse_mass)
    if own.active is not None:
        group = jnp.where(own.active, jnp.int32(FREE) if group is None else group, ABSENT)
        inverse_mass = jnp.where(own.active, inverse_mass, 0)
    motion = jax.tree.map(lambda x: jnp.where(inverse_mass == 0, 0, x), own.motion)
    grain = Grain(
        r=own.motion.r.high,
        rad=own.rad,
        v=motion.v.high,
        inverse_mass=inverse_mass,
        omega=motion.omega.high,
        extent=own.extent,
        material=own.material,
        group=group,
        r_low=own.motion.r.low,
        v_low=motion.v.low,
        omega_low=motion.omega.low,
        mass=None if own.fields is None else own.mass,
    ).carrying(own.fields)
    return grain, Rates(a=motion.a, alpha=motion.alpha, fields=jax.tree.map(jnp.zeros_like, grain.fields))


def _in_slot(
    k: Array, records: tuple[Grain, Rates], box: PeriodicBox, tiling: Tiling | None
) -> tuple[Stored, Rates]:
    grain, rates = row(records, k)
    return Stored.of(grain.placed(tiling), box), rates


def _as_row(slot: Array, grains: Stored, rates: Rates, owed: Array) -> tuple[Motion, Digits | None]:
    own = row(rates, slot)
    grain = kicked(grains.at(slot), own, owed)
    motion = Motion(r=grain.position, v=grain.velocity, omega=grain.spin, a=own.a, alpha=own.alpha)
    return motion, aged(grain, own, owed).carried


# Rows are packed before they are sorted: one record is one or two cache misses, where eight arrays are eight.
_pack = builtin_kernel(_as_record, (0, None), out_layout="records")
_sort = builtin_kernel(_in_slot, (0, None, None, None), out_layout=(LAYOUT, "blocks"))
_unsort = builtin_kernel(_as_row, (0, None, None, None))


def in_precision(state: State) -> State:
    """A state is in one precision, that of its clock, even if `dataclasses.replace` has mixed them."""
    dtype = state.clock.moved.time.dtype
    plain = {name: getattr(state, name).astype(dtype) for name in ("a", "alpha", "rad", "mass")}
    if fields := state._carried():
        state = state._carrying({name: x.astype(dtype) for name, x in fields.items()})
    return dataclasses.replace(state._in_precision(dtype), **plain)  # type: ignore[type-var]


def _checked(known: Neighbors, start: Instant) -> Neighbors:
    """The system may have come with a thinner skin or other meshes than the list was built for."""
    assert start.sizes is not None
    changed = known.skin > 1.01 * start.sizes.skin
    if known.faces and start.walls and (faces := start.walls.faces):
        changed |= (faces.corners != known.faces.corners).any()
        if not start.walls_move:  # or else every step looks
            changed |= meshes.have_moved(faces, known.faces, known.skin)
    return known.replace(skin=jnp.where(changed, -1, known.skin))


def _sizes(state: State, start: Instant, ring: str | None) -> Sizes:
    extent = laws.extent(start.law, state.rad)
    reach = state.rad if extent is None else extent
    largest = lax.stop_gradient(reach).max()
    if ring is not None:
        largest = lax.pmax(largest, ring)
    usual = 2 * validity.SKIN * largest
    return Sizes(
        reach=largest, skin=usual if start.skin is None else lax.stop_gradient(jnp.maximum(start.skin, usual))
    )


def enter(state: State, system: System, ring: str | None = None) -> tuple[Work, Instant]:
    """The state in slots, and the `prepared` system. A slab gives the name of the devices' axis."""
    assert state.neighbors is not None
    known, state, clock = state.neighbors, in_precision(state), state.clock
    start = prescribed_motion.prepared(system, clock)
    clock = prescribed_motion.resumed(clock, start)
    start = prescribed_motion.tiled(start, _sizes(state, start, ring))
    bodies = state.clumps and clumps.refreshed(state, prescribed_motion.present(start, clock).box)
    motion = Motion(
        r=state._precise("r"),
        v=state._precise("v"),
        omega=state._precise("omega"),
        a=state.a,
        alpha=state.alpha,
    )
    rows = _Row(
        motion=motion,
        rad=state.rad,
        extent=lax.stop_gradient(laws.extent(start.law, state.rad)),
        mass=state.mass,
        frozen=state.frozen.astype(bool),
        material=state.material,
        active=state.active,
        clump=bodies.of if bodies else None,
        fields=state._carried(),
    )
    grains, rates = _sort(known.order, _pack(rows, bodies and bodies.inverse_mass), start.box, start.tiling)
    if system.shear_rate is None:
        clock = clock.replace(torn=clock.torn | (clock.moved.tilt != 0))
    work = Work(
        grains=grains,
        rates=rates,
        neighbors=_checked(known, start),
        owed=jnp.zeros_like(start.dt),
        clock=clock,
        mass=state.mass if start.body_force or start.thermostat or start.drives or start.barostat else None,
        bonds=state.bonds and state.bonds._completed(),
        clumps=bodies,
    )
    return work, start


def leave(work: Work, state: State, start: Instant) -> State:
    """The state with the grains back in its rows, after their last half kick."""
    rows, fields = _unsort(work.neighbors.slot, work.grains, work.rates, work.owed)
    if bodies := work.clumps:
        bodies, rows = clumps.finished(
            bodies, rows, work.owed, prescribed_motion.present(start, work.clock).box
        )
    return dataclasses.replace(  # type: ignore[type-var]
        state._with_precise(r=rows.r, v=rows.v, omega=rows.omega)._carrying(fields),
        a=rows.a,
        alpha=rows.alpha,
        stale=jnp.zeros((), bool),
        neighbors=work.neighbors,
        clock=work.clock,
        bonds=work.bonds,
        clumps=bodies,
    )

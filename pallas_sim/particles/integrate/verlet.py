"""One step of velocity Verlet. Grains move into sorted slots for a call, and back at its end."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.kernels import Packed, builtin_kernel, row
from pallas_sim.loops import differentiated_as, rarely
from pallas_sim.particles import laws
from pallas_sim.particles.forces import bonds, clumps
from pallas_sim.particles.forces.contacts import ABSENT, FREE, Grain, Rates, accelerate, accelerate_large
from pallas_sim.particles.forces.external import Extras, with_extras
from pallas_sim.particles.model import periodic_box, prescribed_motion
from pallas_sim.particles.model.types import Anchor, Bonds, Clock, Clumps, Neighbors, State, System
from pallas_sim.particles.neighbors import rebuild
from pallas_sim.particles.walls import meshes
from pallas_sim.pytree import Struct


class Work(Struct):
    """The grains by slot, between two steps. Their velocities still lack the last half kick."""

    grains: Packed  # of Grain
    rates: Packed  # of Rates
    neighbors: Neighbors
    owed: Array  # () the duration of that kick
    clock: Clock
    mass: Array | None  # (n,) by row, if a force needs it
    bonds: Bonds | None
    clumps: Clumps | None
    names: Array | None = None  # (n,) each row's row in the whole system, if this is a slab of one


def _entered(own: dict[str, Any], clump_mobility: Array | None) -> tuple[Grain, Rates]:
    inverse_mass, group = jnp.where(own["frozen"], 0, 1 / own["mass"]), own["clump"]
    if clump_mobility is not None:
        inverse_mass = jnp.where(group >= 0, row(clump_mobility, jnp.maximum(group, 0)), inverse_mass)
    if own["active"] is not None:
        group = jnp.where(own["active"], jnp.int32(FREE) if group is None else group, ABSENT)
        inverse_mass = jnp.where(own["active"], inverse_mass, 0)
    v, omega, a, alpha = (jnp.where(inverse_mass == 0, 0, own[name]) for name in ("v", "omega", "a", "alpha"))
    grain = Grain(own["r"], own["rad"], v, inverse_mass, omega, own["extent"], own["material"], group)
    return grain, Rates(a, alpha)


def kicked(grain: Grain, rates: Rates, duration: Array) -> Grain:
    return grain.replace(v=grain.v + duration * rates.a, omega=grain.omega + duration * rates.alpha)


def kicked_and_drifted(grain: Grain, rates: Rates, owed: Array, system: System) -> Grain:
    # Two kicks, not one of twice the length, so that n steps in one call equal n calls bit for bit.
    grain = kicked(kicked(grain, rates, owed), rates, system.dt / 2)
    carried, moves = periodic_box.stretched(grain.r, system), grain.inverse_mass > 0
    r, v = periodic_box.wrap(carried + system.dt * grain.v, grain.v, system)
    return grain.replace(
        r=jnp.where(moves, r, carried), v=v if system.tilt is None else jnp.where(moves, v, 0)
    )


def _drifted(grain: Grain, rates: Rates, anchor: Anchor, k: Any, shared: Any, system: System) -> Any:
    owed, skin, since, bodies = shared
    grain = kicked_and_drifted(grain, rates, owed, system)
    grain = grain if bodies is None else clumps.following(grain, k, bodies, system)
    return grain, rebuild.has_strayed(grain, anchor, skin, system, since)


def _left(slot: Array, grains: Grain, rates: Rates, owed: Array) -> dict[str, Array]:
    own = row(rates, slot)
    grain = kicked(row(grains, slot), own, owed)
    return {"r": grain.r, "v": grain.v, "omega": grain.omega, "a": own.a, "alpha": own.alpha}


# Rows are packed before they are sorted: one record is one or two cache misses, where eight arrays are eight.
_enter = builtin_kernel(_entered, (0, None), out_layout="records")
_sort = builtin_kernel(lambda k, rows: row(rows, k), (0, None), out_layout=("records", "records"))
_drift = builtin_kernel(_drifted, (0, 0, 0, 0, None, None), out_layout=("records", "batch_first"), donate=0)
_accelerate = builtin_kernel(
    accelerate, (0, 0, 0, None, None, None), out_layout=("records", "blocks"), donate=2
)
_accelerate_large = builtin_kernel(
    accelerate_large, (0, 0, None, None, None), out_layout=("records", "blocks"), donate=1
)
_add_extras = builtin_kernel(with_extras, (0, 0, 0, None, None), out_layout="records", donate=2)
_leave = builtin_kernel(_left, (0, None, None, None))


def _forces(reversible: bool, grains: Packed, links: Packed, system: System) -> tuple[Packed, Packed]:
    return _accelerate(jnp.arange(grains.count, dtype=jnp.int32), grains, links, grains, system, reversible)


def _large_forces(reversible: bool, slots: Array, links: Packed, grains: Packed, system: System) -> Any:
    return _accelerate_large(slots, links, grains, system, reversible)


_rates, _large_rates = (
    differentiated_as(functools.partial(f, True), functools.partial(f, False), keep=True)
    for f in (_forces, _large_forces)
)


def drifted(work: Work, system: System, dt: Array) -> tuple[Work, System, Array]:
    """After the kicks and the drift; the system then, with this `dt`; and whether the list is outdated."""
    known, time = work.neighbors, prescribed_motion.ticked(work.clock, system, dt)
    now = dataclasses.replace(prescribed_motion.present(system, time), dt=dt)  # type: ignore[type-var]
    bodies = work.clumps and clumps.drifted(work.clumps, work.owed, now)
    shared = work.owed, known.skin, rebuild.deformation(known, now), bodies
    grains, strayed = _drift(work.grains, work.rates, known.anchors, bodies and known.order, shared, now)
    outdated = strayed.any()
    if not periodic_box.deforms(now):
        outdated |= (known.period != periodic_box.period(now)).any()
    if known.faces and prescribed_motion.walls_move(now):
        outdated |= meshes.have_moved(now.walls.faces, known.faces, known.skin)
    return work.replace(grains=grains, owed=dt / 2, clock=time, clumps=bodies), now, outdated


def _rebuilt(listed: tuple[Packed, Neighbors], system: System) -> tuple[Packed, Neighbors]:
    return rebuild.rebuild(*listed, system)


def moved(work: Work, system: System, dt: Array) -> tuple[Work, System]:
    """As `drifted`, with a valid list."""
    work, now, outdated = drifted(work, system, dt)
    grains, known = rarely(outdated, _rebuilt, (work.grains, work.neighbors), now)
    return work.replace(grains=grains, neighbors=known), now


def loaded(work: Work, now: System, dt: Array) -> Work:
    """With the rates that all forces give."""
    known, large, joints, large_rates, pulls = work.neighbors, work.neighbors.large, work.bonds, None, None
    rates, links = _rates(work.grains, known.links, now)
    if large:
        large_rates, long = _large_rates(known.slot[large.rows], large.links, work.grains, now)
        large = large.replace(links=long)
    if joints:
        joints, pulls = bonds.pulled(joints, known.slot, work.grains, now)
    if large or joints or work.mass is not None:
        ends, place = joints.ends if joints else None, large.place if large else None
        extras = Extras(work.mass, work.clock, dt, ends, pulls, place, large_rates)
        rates = _add_extras(known.order, work.grains, rates, extras.replace(names=work.names), now)
    bodies = work.clumps and clumps.pushed(work.clumps, known.slot, work.grains, rates, now)
    return work.replace(
        rates=rates, neighbors=known.replace(links=links, large=large), bonds=joints, clumps=bodies
    )


@jax.jit
def advance(work: Work, system: System, dt: Array) -> Work:
    return loaded(*moved(work, system, dt), system.dt)


def _in_precision(tree: Any, dtype: Any) -> Any:
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


def enter(state: State, system: System) -> tuple[Work, System]:
    """The state in slots, and the system as `advance` takes it."""
    assert state.neighbors is not None
    known, dtype = state.neighbors, state.neighbors.skin.dtype
    system = prescribed_motion.prepared(_in_precision(system, dtype), state.clock)
    numbers = {
        name: getattr(state, name).astype(dtype) for name in ("r", "v", "a", "omega", "alpha", "rad", "mass")
    }
    bodies = clumps.refreshed(
        dataclasses.replace(state, **numbers), prescribed_motion.present(system, state.clock)
    )  # type: ignore[type-var]
    rows = numbers | {"frozen": state.frozen.astype(bool), "material": state.material, "active": state.active}
    rows |= {
        "clump": bodies and bodies.of,
        "extent": lax.stop_gradient(laws.extent(system.law, numbers["rad"])),
    }
    grains, rates = _sort(known.order, _enter(rows, bodies and bodies.inverse_mass))
    if known.faces:
        faces = system.walls.faces
        changed = (faces.corners != known.faces.corners).any()
        changed |= (
            False
            if prescribed_motion.walls_move(system)
            else meshes.have_moved(faces, known.faces, known.skin)
        )
        known = known.replace(skin=jnp.where(changed, -1, known.skin))
    time = state.clock
    if system.shear_rate is None:
        time = time.replace(torn=time.torn | (time.moved.tilt != 0))
    mass = numbers["mass"] if system.body_force or system.thermostat else None
    return Work(grains, rates, known, jnp.zeros((), dtype), time, mass, state.bonds, bodies), system


def leave(work: Work, state: State, system: System) -> State:
    rows = _leave(work.neighbors.slot, work.grains, work.rates, work.owed)
    if work.clumps:
        rows = clumps.left(work.clumps, rows, work.owed, prescribed_motion.present(system, work.clock))
    fresh = jnp.zeros((), bool)
    return state.replace(**rows, stale=fresh, neighbors=work.neighbors, clock=work.clock, bonds=work.bonds)

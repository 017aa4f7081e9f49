"""The step of one slab: that of a whole system, with exchanges around the rebuild and after the forces."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.kernels import Packed, builtin_kernel
from pallas_sim.loops import rarely
from pallas_sim.particles import laws
from pallas_sim.particles.forces.grains import ABSENT, LAYOUT, Stored
from pallas_sim.particles.integrate import slots, verlet
from pallas_sim.particles.integrate.consistency import check_fit
from pallas_sim.particles.integrate.feedback import Share
from pallas_sim.particles.integrate.slots import Work
from pallas_sim.particles.model.neighbor_list import Neighbors
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import State, System
from pallas_sim.particles.neighbors import rebuild
from pallas_sim.particles.slabs import exchange, tables
from pallas_sim.particles.slabs.exchange import Holdings, Place
from pallas_sim.particles.slabs.types import Halo, Slabs, on_each
from pallas_sim.pytree import Struct

_MOVING = ("r", "v", "a", "omega", "alpha", "fields", "_low")  # these live in slots during a call


class _Part(Struct):
    work: Work
    rows: dict[str, Array]  # the other columns of the state, with "row" and "owned"
    halo: Halo


class _Listed(NamedTuple):
    """What a rebuild changes."""

    grains: Stored
    neighbors: Neighbors
    rows: dict[str, Array]
    halo: Halo


def _advance(part: _Part, shared: tuple[Instant, Place], dt: Array) -> _Part:
    start, place = shared
    work, now = verlet.move_boundaries(part.work, start, dt)
    work, outdated = verlet.kick_and_drift(work, now)
    part = _update_neighbors(part.replace(work=work), now, place, _anywhere(outdated, place.ring))
    work = verlet.evaluate_forces(part.work, now, Share(owned=part.rows["owned"], ring=place.ring))
    rates = exchange.with_ghost_rates(work.rates, work.neighbors.slot, part.halo, place.ring)
    return part.replace(work=work.replace(rates=rates, names=None))


def _update_neighbors(part: _Part, now: Instant, place: Place, outdated: Array) -> _Part:
    work = part.work
    listed = _Listed(grains=work.grains, neighbors=work.neighbors, rows=part.rows, halo=part.halo)
    listed = rarely(outdated, _rebuilt, listed, place, now)
    work = work.replace(grains=listed.grains, neighbors=listed.neighbors)
    if work.mass is not None:
        work = work.replace(mass=listed.rows["mass"].astype(work.mass.dtype), names=listed.rows["row"])
    return _Part(work=work, rows=listed.rows, halo=listed.halo)


def _rebuilt(old: _Listed, place: Place, now: Instant) -> _Listed:
    """Grains pass to the slabs that they have entered, ghosts are chosen anew, and then the list is built."""
    known = old.neighbors
    links = _named(known.links, old.rows["row"][known.order], old.halo.listed)
    held = Holdings(rows=old.rows, grains=old.grains, links=links, slot=known.slot)
    held, halo = exchange.migrated(held, old.halo, place, now.box)
    known = known.replace(links=held.links)
    held, halo = exchange.with_ghosts(held.replace(links=None), halo, place, now.box)
    grains = _empty(held.grains, held.rows["active"][known.order], now.box)
    grains, known = rebuild.rebuild(grains, known, now, held.rows["row"])
    halo = halo.replace(listed=jnp.ones((), bool))
    return _Listed(grains=grains, neighbors=known, rows=held.rows, halo=halo)


def _emptied(own: Stored, active: Array, box: PeriodicBox) -> Stored:
    grain = own.grain
    still = {name: getattr(grain, name) for name in ("v", "v_low", "omega", "omega_low", "inverse_mass")}
    still = jax.tree.map(lambda x: jnp.where(active, x, 0), still)
    assert grain.group is not None
    return Stored.of(grain.replace(**still, group=jnp.where(active, grain.group, ABSENT)), box)


_empty = builtin_kernel(_emptied, (0, 0, None), out_layout=LAYOUT, donate=0)


def _named(links: Packed, names: Array, listed: Array) -> Packed:
    """With neighbours named by their rows in the whole system, which mean the same on every device."""
    stored = links.tree.unflatten(links.data)
    index = jnp.where(listed, names[stored.index], stored.index)
    return links.replace(data=jax.tree.leaves(stored.replace(index=index)))


def _anywhere(flag: Array, ring: str) -> Array:
    return lax.pmax(flag.astype(jnp.int32), ring) > 0


def _reach(state: State, start: Instant, ring: str) -> Array:
    """The greatest distance between two neighbours, on any device."""
    assert state.active is not None and start.skin is not None
    extent = laws.extent(start.law, state.rad)
    largest = jnp.where(state.active, state.rad if extent is None else extent, 0).max()
    return 2 * lax.pmax(lax.stop_gradient(largest), ring) + start.skin


def _one_slab(loop: Callable[..., Any], slab: Slabs, system: System, ring: str) -> Slabs:
    state = slab.grains
    check_fit(state, system)
    assert slab.halo is not None
    if system.skin is None:
        system = dataclasses.replace(system, skin=slab.skin)  # type: ignore[type-var]
    work, start = slots.enter(state, system, ring)
    place = lax.stop_gradient(
        Place(faces=slab.faces, reach=_reach(state, start, ring), axis=slab.axis, ring=ring)
    )
    rows = {name: x for name, x in tables.columns(state).items() if name not in _MOVING}
    part = _Part(work=work, rows=rows | {"row": slab.row, "owned": slab.owned}, halo=slab.halo)
    part = loop(_advance, part, (start, place), start.dt, _anywhere(state.stale, ring))
    state = slots.leave(part.work, state.replace(**{name: part.rows[name] for name in rows}), start)
    return slab.replace(grains=state, row=part.rows["row"], owned=part.rows["owned"], halo=part.halo)


def run(loop: Callable[..., Any], slabs: Slabs, system: System) -> Slabs:
    check_axis(slabs.axis, system)
    if slabs.row.ndim != 2:
        raise ValueError("these slabs are a series of frames; continue from the rollout's final state")
    return on_each(functools.partial(_one_slab, loop), slabs, system)


def check_axis(axis: int, system: System) -> None:
    if axis == 0 and system.shear_rate is not None:
        raise ValueError("a sheared box slides along x, so it cannot be split along axis 0; use another")

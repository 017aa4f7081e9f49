"""The step of one slab: that of a whole system, with exchanges around the rebuild and after the forces."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.kernels import Packed, builtin_kernel
from pallas_sim.loops import rarely
from pallas_sim.particles import laws
from pallas_sim.particles.forces.contacts import ABSENT, Grain
from pallas_sim.particles.integrate import verlet
from pallas_sim.particles.integrate.consistency import check_fit
from pallas_sim.particles.model.types import System
from pallas_sim.particles.neighbors import rebuild
from pallas_sim.particles.slabs import exchange, tables
from pallas_sim.particles.slabs.types import Halo, Slabs, on_each
from pallas_sim.pytree import Struct

_MOVING = ("r", "v", "a", "omega", "alpha")  # these live in slots during a call


class _Part(Struct):
    work: verlet.Work
    rows: dict[str, Array]
    halo: Halo


def _emptied(grain: Any, active: Array) -> Grain:
    still = {name: jnp.where(active, getattr(grain, name), 0) for name in ("v", "omega", "inverse_mass")}
    return grain.replace(**still, group=jnp.where(active, grain.group, ABSENT))


_empty = builtin_kernel(_emptied, out_layout="records", donate=0)


def _named(links: Packed, names: Array, listed: Array) -> Packed:
    """With neighbours named by their rows in the whole system, which mean the same on every device."""
    stored = links.tree.unflatten(links.data)
    index = jnp.where(listed, names[stored.index], stored.index)
    return links.replace(data=jax.tree.leaves(stored.replace(index=index)))


def _rebuilt(carry: Any, place: exchange.Place, system: System) -> Any:
    grains, known, rows, halo = carry
    links = _named(known.links, rows["row"][known.order], halo.listed)
    held, halo = exchange.migrated(exchange.Holdings(rows, (grains, links), known.slot), halo, place, system)
    grains, links = held.packed
    held, halo = exchange.with_ghosts(held.replace(packed=(grains,)), halo, place, system)
    grains = _empty(held.packed[0], held.rows["active"][known.order])
    grains, known = rebuild.rebuild(grains, known.replace(links=links), system, held.rows["row"])
    return grains, known, held.rows, halo.replace(listed=jnp.ones((), bool))


def _advance(part: _Part, shared: tuple[System, exchange.Place], dt: Array) -> _Part:
    system, place = shared
    work, now, outdated = verlet.drifted(part.work, system, dt)
    carry = work.grains, work.neighbors, part.rows, part.halo
    grains, known, rows, halo = rarely(_anywhere(outdated, place.ring), _rebuilt, carry, place, now)
    work = work.replace(grains=grains, neighbors=known)
    if work.mass is not None:
        work = work.replace(mass=rows["mass"].astype(work.mass.dtype), names=rows["row"])
    work = verlet.loaded(work, now, system.dt)
    rates = exchange.with_ghost_rates(work.rates, known.slot, halo, place.ring)
    return _Part(work.replace(rates=rates, names=None), rows, halo)


def _anywhere(flag: Array, ring: str) -> Array:
    return lax.pmax(flag.astype(jnp.int32), ring) > 0


def _one_slab(loop: Callable[..., Any], slab: Slabs, system: System, ring: str) -> Slabs:
    state = slab.grains
    check_fit(state, system)
    assert slab.halo is not None and state.active is not None
    system = dataclasses.replace(system, skin=slab.skin if system.skin is None else system.skin)  # type: ignore[type-var]
    work, system = verlet.enter(state, system)
    extent = laws.extent(system.law, state.rad)
    largest = lax.stop_gradient(jnp.where(state.active, state.rad if extent is None else extent, 0).max())
    reach = 2 * lax.pmax(largest, ring) + system.skin
    place = lax.stop_gradient(exchange.Place(slab.faces, reach, slab.axis, ring))
    rows = {name: x for name, x in tables.columns(state).items() if name not in _MOVING}
    part = _Part(work, rows | {"row": slab.row, "owned": slab.owned}, slab.halo)
    part = loop(_advance, part, (system, place), system.dt, _anywhere(state.stale, ring))
    state = verlet.leave(part.work, state.replace(**{name: part.rows[name] for name in rows}), system)
    return slab.replace(grains=state, row=part.rows["row"], owned=part.rows["owned"], halo=part.halo)


def run(loop: Callable[..., Any], slabs: Slabs, system: System) -> Slabs:
    check_axis(slabs.axis, system)
    if slabs.row.ndim != 2:
        raise ValueError("these slabs are a series of frames; continue from the rollout's final state")
    return on_each(functools.partial(_one_slab, loop), slabs, system)


def check_axis(axis: int, system: System) -> None:
    if axis == 0 and system.shear_rate is not None:
        raise ValueError("a sheared box slides along x, so it cannot be split along axis 0; use another")

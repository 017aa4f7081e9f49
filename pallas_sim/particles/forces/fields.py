"""The rates of the user's fields: what a contact adds to them, and how a clump's grains share them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim import kernels
from pallas_sim.kernels import Packed, builtin_kernel, row
from pallas_sim.particles.forces.grains import Grain, Rates, Stored
from pallas_sim.particles.laws import TEMPERATURE, Conduction, Contact, checked_rates
from pallas_sim.particles.model.fields import Fields
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import Clumps


def of_contact(contact: Contact, of_law: Fields | None, conduction: Conduction | None) -> Fields:
    rates = checked_rates("the law", of_law, contact.fields)
    if conduction is not None:
        rates[TEMPERATURE] += conduction._rate(contact)
    return rates


def at_wall(own: Grain, wall: Array, now: Instant) -> Fields | None:
    """Where a wall holds no value of its own it mirrors the grain's, so that nothing flows."""
    if own.fields is None:
        return None
    held = row(now.wall_fields or {}, wall)
    return own.fields | {name: jnp.where(holds, x, own.fields[name]) for name, (holds, x) in held.items()}


def _shared_in_clump(
    k: Array, own: Rates, clumps: Clumps, slot: Array, grains: Stored, rates: Rates, heat: Conduction | None
) -> Rates:
    """The rates of the grain in row k. A mean by mass, or by heat capacity, conserves what flows in."""
    assert own.fields is not None
    fields, clump = own.fields, row(clumps.of, k)

    def add(j: Array, total: tuple[Fields, Fields]) -> tuple[Fields, Fields]:
        member, rate = grains.at(row(slot, j)), row(rates.fields, row(slot, j))
        weights: dict[str, Any] = dict.fromkeys(fields, member.mass)
        if heat is not None:
            weights[TEMPERATURE] *= heat._capacity(0 if member.material is None else member.material)
        return jax.tree.map(jnp.add, total, (jax.tree.map(jnp.multiply, weights, rate), weights))

    def mean() -> Fields:
        zeros = jax.tree.map(jnp.zeros_like, fields), dict.fromkeys(fields, jnp.zeros((), own.a.dtype))
        sums, weights = kernels.fold(clumps.members, jnp.maximum(clump, 0), add, zeros)
        return {name: sums[name] / jnp.where(weights[name] > 0, weights[name], 1) for name in fields}

    return own.replace(fields=lax.cond(clump >= 0, mean, lambda: fields))


_share = builtin_kernel(_shared_in_clump, (0, 0, None, None, None, None, None), out_layout="blocks")


def shared_in_clumps(
    clumps: Clumps, order: Array, slot: Array, grains: Stored, rates: Packed, now: Instant
) -> Packed:
    """A clump is one body, so all of its grains change alike."""
    return _share(order, rates, clumps, slot, grains, rates, now.conduction)

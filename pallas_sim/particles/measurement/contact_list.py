"""Who touches whom: the list of contacts, and the coordination number."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import kernels
from pallas_sim.geometry.vectors import moment, unit_or
from pallas_sim.kernels import unpack
from pallas_sim.particles import checks
from pallas_sim.particles.measurement.contact_sums import Survey, survey
from pallas_sim.particles.model.types import State, System
from pallas_sim.pytree import Struct


class Contacts(Struct):
    """One row for each pair of grains that touch, each contact with a wall, and each intact bond."""

    i: Array  # (m,) a row of the state; -1 in unused rows
    j: Array  # (m,) a later row, or -1 for a wall
    wall: Array  # (m,) its index in system.walls, or -1
    bonded: Array  # (m,) bool: the force is that of a bond
    point: Array  # (m, d) where the force acts, at the image nearest to i
    normal: Array  # (m, d) towards i
    overlap: Array  # (m,)
    force: Array  # (m, d) on i; j gets the opposite
    torque: Array  # on i, about its centre
    count: Array  # () how many there are, whether or not they all fit


def _sides(found: Survey) -> tuple[Array, Array, Any]:
    """Both sides of every contact, among unused entries: the two rows, and a `Touch`."""
    tables = [(jnp.repeat(rows, table.present.shape[1]), table) for rows, table in found.visit(False)]
    touch = jax.tree.map(
        lambda *x: jnp.concatenate([y.reshape(-1, *y.shape[2:]) for y in x]), *(t for _, t in tables)
    )
    other = jnp.where(touch.other >= 0, found.work.neighbors.order[touch.other], -1)
    return jnp.concatenate([rows for rows, _ in tables]), other, touch


@jax.jit
def _candidates(state: State, system: System) -> tuple[Array, Contacts]:
    found = survey(state, system)
    i, j, touch = _sides(found)
    wanted, loads = (
        touch.present & ((j < 0) | (i < j)),
        (touch.normal, touch.overlap, touch.force, touch.couple),
    )
    columns = i, j, touch.wall, jnp.zeros_like(wanted), touch.arm, *loads
    if joints := found.work.bonds:
        pull, (first, second) = unpack(found.pulls), joints.pairs.T
        normal, length = jax.vmap(lambda arms: unit_or(arms[1] - arms[0], 0))(pull.arms)
        loads = normal, state.rad[first] + state.rad[second] - length, pull.force, pull.couple
        more = first, second, jnp.full_like(first, -1), joints.intact, pull.arms[:, 0], *loads
        wanted, columns = jax.tree.map(
            lambda *x: jnp.concatenate(x), (wanted, columns), (joints.intact, more)
        )
    i, j, wall, bonded, arm, normal, overlap, force, couple = columns
    torque = couple + jax.vmap(moment)(arm, force)
    return wanted, Contacts(i, j, wall, bonded, state.r[i] + arm, normal, overlap, force, torque, None)  # type: ignore[arg-type]


def contacts(state: State, system: System, size: int | None = None) -> Contacts:
    """The contacts, in order of i and then j, with the forces that gave `state.a`.

    Under jit, give `size`: the result then has that many rows, of which the first `count` are in use.
    """
    wanted, table = _candidates(state, system)
    if size is not None:
        checks.require_count("size", size)
        return _padded(wanted, table, size)
    if kernels.is_tracing():
        raise TypeError("under jit, grad or vmap, contacts needs size=, the number of rows to return")
    table = jax.tree.map(lambda x: np.asarray(x)[np.asarray(wanted)], table)
    order = np.lexsort((table.wall, table.j, table.i))
    return jax.tree.map(lambda x: x[order], table).replace(count=np.int32(len(order)))


@functools.partial(jax.jit, static_argnums=2)
def _padded(wanted: Array, table: Contacts, size: int) -> Contacts:
    (places,), count = jnp.nonzero(wanted, size=size), wanted.sum(dtype=jnp.int32)
    used = jnp.arange(size) < count
    places = places[jnp.lexsort((table.wall[places], table.j[places], table.i[places], ~used))]

    def take(x: Array) -> Array:
        unused = jnp.asarray(-1 if x.dtype == np.int32 else 0, x.dtype)
        return jnp.where(used.reshape(-1, *[1] * (x.ndim - 1)), x[places], unused)

    return jax.tree.map(take, table).replace(count=count)


@jax.jit
def coordination(state: State, system: System, least: int = 0) -> Array:
    """The mean number of contacts with grains, per grain or clump that can move.

    Those with fewer than `least`, walls included, are left out with their contacts, until none remains:
    the dimension plus one leaves out the rattlers of a frictionless packing.
    """
    state, system = lax.stop_gradient((state, system))
    (i, j, touch), body = _sides(survey(state, system)), jnp.arange(len(state.r), dtype=jnp.int32)
    counted = ~state.frozen if state.active is None else ~state.frozen & state.active
    if clumps := state.clumps:  # a clump goes by its first grain
        first = clumps.members.entries[clumps.members.starts[clumps.of]]
        counted, body = counted & ((clumps.of < 0) | (first == body)), jnp.where(clumps.of < 0, body, first)

    def numbers(dropped: Array, with_walls: bool) -> Array:
        held = touch.present & jnp.where(j < 0, with_walls, ~dropped[body[j]])
        return jnp.zeros_like(body).at[body[i]].add(held.astype(jnp.int32))

    def drop(carry: Any) -> Any:
        dropped = counted & (numbers(carry[1], True) < least)
        return (dropped != carry[1]).any(), dropped

    _, dropped = lax.while_loop(
        lambda carry: carry[0], drop, (jnp.asarray(least > 0), jnp.zeros_like(counted))
    )
    kept = counted & ~dropped
    return (jnp.where(kept, numbers(dropped, False), 0).sum() / jnp.maximum(kept.sum(), 1)).astype(
        state.r.dtype
    )

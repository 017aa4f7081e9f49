"""Who touches whom: the list of contacts, and the coordination number."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import checks, kernels
from pallas_sim.geometry.vectors import moment, unit_or
from pallas_sim.kernels import unpack
from pallas_sim.particles.forces.bonds import Pull
from pallas_sim.particles.measurement.contact_sums import Survey, Touch, survey
from pallas_sim.particles.model.types import State, System
from pallas_sim.pytree import Struct


class Contacts(Struct):
    """One row for each pair of grains that touch, each contact with a wall, and each intact bond.

    Attributes:
        i: (m,) a row of the state; -1 in unused rows.
        j: (m,) a later row, or -1 for a wall.
        wall: (m,) the wall's index in `system.walls`, or -1.
        bonded: (m,) true where the force is that of a bond.
        point: (m, dim) where the force acts, at the image nearest to i, in m.
        normal: (m, dim) unit vectors towards i.
        overlap: (m,) in m.
        force: (m, dim) on i, in N; j gets the opposite.
        torque: (m, 3), or (m,) in 2D: on i, about its centre, in N m.
        count: () how many contacts there are, whether or not they all fit.
    """

    i: Array
    j: Array
    wall: Array
    bonded: Array
    point: Array
    normal: Array
    overlap: Array
    force: Array
    torque: Array
    count: Array


def _sides(found: Survey) -> tuple[Array, Array, Touch]:
    """Both sides of every contact, among unused entries: the two rows, and a `Touch`."""
    tables = [(jnp.repeat(rows, table.present.shape[1]), table) for rows, table in found.visit(summed=False)]
    touch = jax.tree.map(
        lambda *x: jnp.concatenate([y.reshape(-1, *y.shape[2:]) for y in x]), *(t for _, t in tables)
    )
    other = jnp.where(touch.other >= 0, found.work.neighbors.order[touch.other], -1)
    return jnp.concatenate([rows for rows, _ in tables]), other, touch


def _of_bonds(state: State, pairs: Array, intact: Array, pull: Pull) -> Touch:
    first, second = pairs.T
    normal, length = jax.vmap(lambda arms: unit_or(arms[1] - arms[0], 0))(pull.arms)
    return Touch(
        present=intact,
        other=second,
        wall=jnp.full_like(first, -1),
        arm=pull.arms[:, 0],
        normal=normal,
        overlap=state.rad[first] + state.rad[second] - length,
        force=pull.force,
        couple=pull.couple,
        energy=pull.energy,
    )


@jax.jit
def _candidates(state: State, system: System) -> tuple[Array, Contacts]:
    """Which rows of a table are contacts, and the table, without its count."""
    found = survey(state, system)
    i, j, touch = _sides(found)
    touch = touch.replace(present=touch.present & ((j < 0) | (i < j)), other=j)
    bonded = jnp.zeros_like(touch.present)
    if joints := found.work.bonds:
        more = (
            joints.pairs[:, 0],
            joints.intact,
            _of_bonds(state, joints.pairs, joints.intact, unpack(found.pulls)),
        )
        i, bonded, touch = jax.tree.map(lambda *x: jnp.concatenate(x), (i, bonded, touch), more)
    table = Contacts(
        i=i,
        j=touch.other,
        wall=touch.wall,
        bonded=bonded,
        point=(state._precise("r")[i] + touch.arm).high,
        normal=touch.normal,
        overlap=touch.overlap,
        force=touch.force,
        torque=touch.couple + jax.vmap(moment)(touch.arm, touch.force),
        count=None,  # type: ignore[arg-type]
    )
    return touch.present, table


def contacts(state: State, system: System, size: int | None = None) -> Contacts:
    """Lists the contacts, with the forces that gave `state.a`.

    Args:
        state: the grains.
        system: their `System`.
        size: how many rows to return, of which the first `count` are in use. It is needed under `jit`, `vmap`
            and `grad`, where shapes cannot depend on values.

    Returns:
        The contacts, in order of i and then j.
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
    (places,) = jnp.nonzero(wanted, size=size)
    count = wanted.sum(dtype=jnp.int32)
    used = jnp.arange(size) < count
    places = places[jnp.lexsort((table.wall[places], table.j[places], table.i[places], ~used))]

    def take(x: Array) -> Array:
        unused = jnp.asarray(-1 if x.dtype == np.int32 else 0, x.dtype)
        return jnp.where(used.reshape(-1, *[1] * (x.ndim - 1)), x[places], unused)

    return jax.tree.map(take, table).replace(count=count)


def coordination(state: State, system: System, least: int = 0) -> Array:
    """The mean number of contacts with grains, per grain or clump that can move.

    Args:
        state: the grains.
        system: their `System`.
        least: those with fewer contacts, walls included, are left out with their contacts, until none
            remains. The dimension plus one leaves out the rattlers of a frictionless packing.

    Returns:
        One number.
    """
    if not checks.is_traced(least):
        checks.require_count("least", np.asarray(least)[()], 0)
    return _coordination(state, system, least)


@jax.jit
def _coordination(state: State, system: System, least: Array | int) -> Array:
    state, system = lax.stop_gradient((state, system))
    i, j, touch = _sides(survey(state, system))
    body = jnp.arange(len(state.r), dtype=jnp.int32)
    counted = ~state.frozen if state.active is None else ~state.frozen & state.active
    if clumps := state.clumps:  # a clump goes by its first grain
        first = clumps.members.entries[clumps.members.starts[clumps.of]]
        counted &= (clumps.of < 0) | (first == body)
        body = jnp.where(clumps.of < 0, body, first)

    def numbers(dropped: Array, with_walls: bool) -> Array:
        held = touch.present & jnp.where(j < 0, with_walls, ~dropped[body[j]])
        return jnp.zeros_like(body).at[body[i]].add(held.astype(jnp.int32))

    def drop(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        dropped = counted & (numbers(carry[1], True) < least)
        return (dropped != carry[1]).any(), dropped

    _, dropped = lax.while_loop(
        lambda carry: carry[0], drop, (jnp.asarray(least > 0), jnp.zeros_like(counted))
    )
    kept = counted & ~dropped
    mean = jnp.where(kept, numbers(dropped, False), 0).sum() / jnp.maximum(kept.sum(), 1)
    return mean.astype(state.r.dtype)

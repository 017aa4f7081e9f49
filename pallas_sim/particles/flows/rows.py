"""Filling and emptying the rows of a state, and whether new grains overlap anything."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.walls.tables import Walls, clearance
from pallas_sim.kernels import builtin_kernel, row
from pallas_sim.particles.forces.bonds import axis_of
from pallas_sim.particles.model.fields import Digits
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.types import State

THERE, NOWHERE = np.int32(-1), np.int32(2**31 - 1)  # the ranks of a grain that is in place, and of none


class Balls(NamedTuple):
    r: Twofold
    rad: Array
    rank: Array  # of two that overlap, the one of higher rank gives way; those of one rank form a clump


def _is_clear(own: Balls, others: Balls, count: Array, box: PeriodicBox, walls: Walls | None) -> Array:
    lookout = own.rad + box.rough_error(own.r.high)

    def test(j: Array, clear: Array) -> Array:
        other = row(others, j)
        rough = box.rough_offset(own.r.high, other.r.high)
        return lax.cond(
            (other.rank < own.rank) & (rough @ rough < (lookout + other.rad) ** 2),
            lambda: clear & ((axis_of(own.r, other.r, box)[1] - own.rad - other.rad).high >= 0),
            lambda: clear,
        )

    def search() -> Array:
        clear = clearance(walls, own.r) >= own.rad if walls else jnp.ones((), bool)
        return lax.fori_loop(np.int32(0), count, test, clear)

    return lax.cond((own.rank != THERE) & (own.rank != NOWHERE), search, lambda: jnp.zeros((), bool))


_clear = builtin_kernel(_is_clear, (0, None, None, None, None))


def clear(offered: Balls, others: Balls, count: Array | int, box: PeriodicBox, walls: Walls | None) -> Array:
    """Which of those offered overlap no wall, and none of a lower rank among the first `count` others."""
    return _clear(*lax.stop_gradient((offered, others, jnp.int32(count), box, walls)))


def present(state: State) -> Balls:
    assert state.active is not None
    return Balls(r=state._precise("r"), rad=state.rad, rank=jnp.where(state.active, THERE, NOWHERE))


def free(state: State) -> Array:
    """(n,) the empty rows that belong to no clump."""
    assert state.active is not None
    return ~state.active if state.clumps is None else ~state.active & (state.clumps.of < 0)


def leading(state: State) -> Array:
    """(n,) the rows that count: those of free grains, and the first of each clump."""
    if (clumps := state.clumps) is None:
        return jnp.ones(len(state.r), bool)
    return (clumps.of < 0).at[clumps.members.entries[clumps.members.starts[:-1]]].set(True)


def filled(
    state: State, rows: Array, motion: dict[str, Twofold], fields: Digits | None, **numbers: Array | int
) -> State:
    """With new grains in these rows. A row beyond the last takes none."""

    def put(old: Array, new: Array | int) -> Array:
        return old.at[rows].set(jnp.asarray(new, old.dtype), mode="drop")

    dtype = state.r.dtype
    motion = {name: jax.tree.map(put, state._precise(name), x.astype(dtype)) for name, x in motion.items()}
    if (carried := state._carried()) and fields:
        state = state._carrying(
            jax.tree.map(put, carried, {name: x.astype(dtype) for name, x in fields.items()})
        )
    numbers |= {"frozen": False, "active": True}
    changes = {name: put(old, x) for name, x in numbers.items() if (old := getattr(state, name)) is not None}
    return state._with_precise(**motion).replace(**changes, stale=state.stale | (rows < len(state.r)).any())


def emptied(state: State, where: Array) -> State:
    """Without these grains. A clump goes as a whole, and a grain's bonds break."""
    assert state.active is not None
    if clumps := state.clumps:
        hit = jnp.zeros(len(clumps.r) + 1, bool).at[clumps.of].max(where)  # the last is for free grains
        where |= (clumps.of >= 0) & hit[clumps.of]
    joints = state.bonds and state.bonds.replace(intact=state.bonds.intact & ~where[state.bonds.pairs].any(1))
    active = state.active & ~where
    return state.replace(active=active, bonds=joints, stale=state.stale | (active != state.active).any())

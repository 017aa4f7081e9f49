"""Changing what a state holds: inserting and removing grains, and bonding them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import kernels
from pallas_sim.kernels import builtin_kernel, row
from pallas_sim.particles import checks
from pallas_sim.particles.integrate.consistency import check_fit
from pallas_sim.particles.model import periodic_box, prescribed_motion
from pallas_sim.particles.model.types import Bonds, State, System
from pallas_sim.particles.setup.create import checked_grains
from pallas_sim.particles.setup.timestep import warn_of_long_steps
from pallas_sim.particles.walls.tables import clearance


def _mask(name: str, value: Any, count: int, reason: str) -> Array:
    mask = jnp.asarray(value)
    if mask.dtype != bool:
        raise TypeError(f"{name} holds {mask.dtype} but must hold True or False for each grain")
    checks.require_shape(name, mask, (count,) if mask.ndim else (), reason)
    return jnp.broadcast_to(mask, (count,))


def _require_rows(what: str, state: State) -> None:
    if state.active is None:
        raise ValueError(f"{what} needs a state whose rows can be empty; give make_state spare=0 or more")


def remove(state: State, where: Any) -> State:
    """Empties the rows where `where` is true. A clump goes as a whole, and a grain's bonds break."""
    _require_rows("remove", state)
    return _removed(state, _mask("where", where, len(state.r), f"the state has {len(state.r)} rows"))


@jax.jit
def _removed(state: State, where: Array) -> State:
    assert state.active is not None
    if clumps := state.clumps:
        hit = jnp.zeros(len(clumps.r) + 1, bool).at[clumps.of].max(where)  # the last is for free grains
        where |= (clumps.of >= 0) & hit[clumps.of]
    joints = state.bonds and state.bonds.replace(intact=state.bonds.intact & ~where[state.bonds.pairs].any(1))
    active = state.active & ~where
    return state.replace(active=active, bonds=joints, stale=state.stale | (active != state.active).any())


def insert(
    state: State,
    system: System,
    r: Any,
    rad: Any,
    mass: Any,
    v: Any = None,
    omega: Any = None,
    *,
    material: Any = None,
    where: Any = True,
) -> tuple[State, Array]:
    """Puts new grains into empty rows. Returns the state, and the row of each new grain or -1.

    A grain is left out if `where` is false for it, or if it would overlap a wall, a grain that is there, or
    one offered before it. If the rows run out, `ps.check` says so. The arguments are as for `make_state`.
    """
    _require_rows("insert", state)
    check_fit(state, system)
    if material is not None and state.material is None:
        raise ValueError("this state has one material; give make_state material= to insert grains of others")
    grains = checked_grains(system, r=r, rad=rad, mass=mass, v=v, omega=omega, frozen=None, material=material)
    where = _mask("where", where, len(grains["r"]), f"r holds {len(grains['r'])} grains")
    return _inserted(state, system, grains, where) if len(where) else (state, jnp.zeros(0, jnp.int32))


def _is_clear(k: Array, r: Array, rad: Array, there: Any, offered: Any, system: System) -> Array:
    def clear_of(others: Any, count: Any, clear: Array) -> Array:
        def test(j: Array, clear: Array) -> Array:
            other_r, other_rad, counts = row(others, j)
            offset = periodic_box.rij(r, other_r, system)
            return clear & ~(counts & (j < count) & (offset @ offset < (rad + other_rad) ** 2))

        return lax.fori_loop(0, len(others[0]), test, clear)

    clear = clearance(system.walls, r) >= rad if system.walls else jnp.ones((), bool)
    return clear_of(offered, k, clear_of(there, len(there[0]), clear))


_clear = builtin_kernel(_is_clear, (0, 0, 0, None, None, None))


@jax.jit
def _inserted(state: State, system: System, grains: dict[str, Any], where: Array) -> tuple[State, Array]:
    assert state.active is not None and state.unplaced is not None
    now, count = (
        prescribed_motion.present(prescribed_motion.prepared(system, state.clock), state.clock),
        len(state.r),
    )
    r, rad, every = grains["r"], grains["rad"], jnp.arange(len(where), dtype=jnp.int32)
    wanted = where & _clear(
        every, *lax.stop_gradient((r, rad, (state.r, state.rad, state.active), (r, rad, where), now))
    )
    empty = ~state.active if state.clumps is None else ~state.active & (state.clumps.of < 0)
    (free,) = jnp.nonzero(empty, size=len(where), fill_value=count)
    rows = jnp.where(wanted, free[jnp.cumsum(wanted) - 1], count).astype(jnp.int32)
    placed, changes = rows < count, {}
    for name, new in (grains | {"active": True}).items():
        if (old := getattr(state, name)) is not None:
            changes[name] = old.at[rows].set(jnp.asarray(0 if new is None else new, old.dtype), mode="drop")
    unplaced = state.unplaced + (wanted & ~placed).sum(dtype=jnp.int32)
    return state.replace(**changes, unplaced=unplaced, stale=state.stale | placed.any()), jnp.where(
        placed, rows, -1
    )


def bond(state: State, system: System, pairs: Any = None, *, gap: float = 0.0) -> State:
    """Bonds `pairs` of rows, (m, 2), or else all grains within `gap` of each other, in place of any bonds.

    Each bond is at rest as its grains now are. Under jit or grad, `pairs` must be given, and not traced.
    """
    if system.bond is None:
        raise ValueError("the system has no material for bonds; give make_system bond=particles.Bond(...)")
    check_fit(state, system)
    count, now = (
        len(state.r),
        prescribed_motion.present(prescribed_motion.prepared(system, state.clock), state.clock),
    )
    checks.on_host("bond, for `pairs`,", pairs)
    pairs = _close_pairs(state, now, gap) if pairs is None else _checked_pairs(pairs, count)
    if not len(pairs):
        raise ValueError("there are no pairs to bond; give some, or a larger gap")
    offset = jax.vmap(periodic_box.rij, (0, 0, None))(state.r[pairs[:, 0]], state.r[pairs[:, 1]], now)
    length = jnp.linalg.norm(offset, axis=1)
    checks.require("the length of bonds", length, *checks.POSITIVE)
    rest = jnp.zeros_like(offset), jnp.zeros((len(pairs), *state.omega.shape[1:]), offset.dtype)
    joints = Bonds(
        jnp.asarray(pairs, jnp.int32),
        jnp.ones(len(pairs), bool),
        length,
        *rest,
        kernels.grouped(pairs.ravel(), count),
    )  # type: ignore[call-arg]
    state = state.replace(bonds=joints, stale=jnp.ones((), bool))
    warn_of_long_steps(state, system)
    return state


def _checked_pairs(pairs: Any, count: int) -> np.ndarray:
    pairs = np.asarray(pairs, float)
    checks.require_shape("pairs", pairs, (*pairs.shape[:1], 2), "each bond joins two rows")
    checks.require(
        "pairs", pairs, lambda x: (x % 1 == 0) & (x >= 0) & (x < count), f"a row, from 0 to {count - 1}"
    )
    checks.require("pairs", pairs, lambda x: x != x[:, ::-1], "bonded to another row than itself")
    return np.unique(np.sort(pairs.astype(np.int64), axis=1), axis=0)


def _close_pairs(state: State, system: System, gap: float) -> np.ndarray:
    from scipy.spatial import KDTree  # JAX depends on SciPy, but does not load this part

    checks.on_host("bond, unless it is given `pairs`,", state.r, state.rad, system.box_length, gap)
    checks.require("gap", float(gap), *checks.NOT_NEGATIVE)
    r, rad, period = (
        np.asarray(x, float)
        for x in (periodic_box.upright(state.r, system), state.rad, periodic_box.period(system))
    )
    r = np.where(
        period > 0, r % np.where(period > 0, period, 1) % np.where(period > 0, period, 1), r - r.min(0)
    )
    gap += 8 * np.finfo(state.r.dtype).eps * float(jnp.abs(state.r).max())  # a lattice's grains just touch
    reach = (2 * rad.max() + gap) * (1 + abs(float(periodic_box.slope(system))))
    tree = KDTree(r, boxsize=np.where(period > 0, period, r.max(0) + 2 * reach))
    i, j = tree.query_pairs(reach, output_type="ndarray").T
    offset = np.asarray(jax.vmap(periodic_box.rij, (0, 0, None))(state.r[i], state.r[j], system))
    close = np.linalg.norm(offset, axis=1) <= rad[i] + rad[j] + gap
    if state.active is not None:
        close &= np.asarray(state.active)[i] & np.asarray(state.active)[j]
    if state.clumps is not None:
        of = np.asarray(state.clumps.of)
        close &= (of[i] < 0) | (of[i] != of[j])
    return np.unique(np.stack([i, j], 1)[close], axis=0)

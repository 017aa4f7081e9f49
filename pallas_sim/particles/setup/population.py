"""Changing what a state holds: inserting and removing grains, and bonding them."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import checks, kernels
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.kernels import builtin_kernel, row
from pallas_sim.particles.flows.rows import NOWHERE, Balls, clear, emptied, filled, free, present
from pallas_sim.particles.flows.schedule import sighted
from pallas_sim.particles.forces.bonds import axis_of
from pallas_sim.particles.integrate.consistency import check_fit, check_kinds
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import instant_of
from pallas_sim.particles.model.types import Bonds, State, System
from pallas_sim.particles.setup.create import Grains, Numbers, checked_grains
from pallas_sim.particles.setup.timestep import warn_of_long_steps


def _mask(name: str, value: Numbers, count: int, reason: str) -> Array:
    checks.require_real(name, value)
    mask = jnp.asarray(value)
    if mask.dtype != bool:
        raise TypeError(f"{name} holds {mask.dtype} but must hold True or False for each grain")
    checks.require_shape(name, mask, (count,) if mask.ndim else (), reason)
    return jnp.broadcast_to(mask, (count,))


def _require_rows(what: str, state: State) -> None:
    if state.active is None:
        raise ValueError(f"{what} needs a state whose rows can be empty; give make_state spare=0 or more")


def remove(state: State, where: Numbers) -> State:
    """Takes grains out. A clump goes as a whole, and a grain's bonds break.

    Args:
        state: one that was made with `spare=0` or more.
        where: (n,) true for each grain that is to go.

    Returns:
        The state with those rows empty, which `insert` can then fill.
    """
    _require_rows("remove", state)
    return _removed(state, _mask("where", where, len(state.r), f"the state has {len(state.r)} rows"))


_removed = jax.jit(emptied)


def insert(
    state: State,
    system: System,
    r: Numbers,
    rad: Numbers,
    mass: Numbers,
    v: Numbers | None = None,
    omega: Numbers | None = None,
    *,
    material: Numbers | None = None,
    fields: Mapping[str, Numbers] | None = None,
    where: Numbers = True,
) -> tuple[State, Array]:
    """Puts new grains into empty rows.

    A grain is left out if it would overlap a wall, a grain that is there, or one offered before it. If the
    rows run out, `ps.check` says so.

    Args:
        state: one that was made with `spare` rows.
        system: its `System`.
        r: (m, dim) the centres of the grains offered, in m.
        rad: (m,) radii in m, or one for all.
        mass: (m,) in kg, or one for all.
        v: (m, dim) velocities, in m/s; zero by default.
        omega: (m, 3) angular velocities, or (m,) in 2D, in rad/s; zero by default.
        material: (m,) indices, from 0, into the law's parameters.
        fields: any of the system's `fields` by name, each with one value for all or one for each. The others
            get the system's values.
        where: (m,) false for a grain that is not to be offered after all, or one flag for all.

    Returns:
        The state, and (m,) the row of each new grain, or -1 if it was left out.
    """
    check_kinds(state, system)
    _require_rows("insert", state)
    check_fit(state, system)
    if material is not None and state.material is None:
        raise ValueError("this state has one material; give make_state material= to insert grains of others")
    grains = checked_grains(
        system, r=r, rad=rad, mass=mass, v=v, omega=omega, material=material, fields=fields
    )
    mask = _mask("where", where, len(grains.rad), f"r holds {len(grains.rad)} grains")
    return _inserted(state, system, grains, mask) if len(mask) else (state, jnp.zeros(0, jnp.int32))


@jax.jit
def _inserted(state: State, system: System, grains: Grains, where: Array) -> tuple[State, Array]:
    state, now = state._completed(), instant_of(state, system)
    assert state.unplaced is not None
    count, dtype = len(state.r), state.r.dtype
    rank = jnp.where(where, jnp.arange(len(where), dtype=jnp.int32), NOWHERE)
    offered = Balls(r=grains.r.astype(dtype), rad=grains.rad.astype(dtype), rank=rank)
    wanted = clear(offered, present(state), count, now.box, now.walls)
    wanted &= clear(offered, offered, len(where), now.box, None)

    (vacant,) = jnp.nonzero(free(state), size=len(where), fill_value=count)
    rows = jnp.where(wanted, vacant[jnp.cumsum(wanted) - 1], count).astype(jnp.int32)
    placed = rows < count
    motion = {name: getattr(grains, name) for name in ("r", "v", "omega")}
    material = 0 if grains.material is None else grains.material
    after = filled(state, rows, motion, grains.fields, rad=grains.rad, mass=grains.mass, material=material)
    after = after.replace(unplaced=state.unplaced + (wanted & ~placed).sum(dtype=jnp.int32))
    return sighted(after, system, after.active != state.active), jnp.where(placed, rows, -1)


def bond(state: State, system: System, pairs: Numbers | None = None, *, gap: float = 0.0) -> State:
    """Joins grains by beams of `system.bond`, in place of any bonds that the state has.

    Each bond is at rest as its grains now are.

    Args:
        state: the grains.
        system: a `System` that was made with `bond=`.
        pairs: (m, 2) the rows to join; by default all that are within `gap` of each other. Under `jit` or
            `grad` it must be given, and not be traced.
        gap: between the surfaces of two grains, in m.

    Returns:
        The state, with its `bonds`.
    """
    check_kinds(state, system)
    if system.bond is None:
        raise ValueError("the system has no material for bonds; give make_system bond=particles.Bond(...)")
    check_fit(state, system)
    checks.on_host("bond, for `pairs`,", pairs)
    box = _box_of(state, system)
    rows = _close_pairs(state, box, gap) if pairs is None else _checked_pairs(pairs, len(state.r))
    if not len(rows):
        raise ValueError("there are no pairs to bond; give some, or a larger gap")
    length = _distances(state, rows, box)
    checks.require("the length of bonds", length.high, *checks.POSITIVE)
    joints = Bonds(
        pairs=jnp.asarray(rows, jnp.int32),
        intact=jnp.ones(len(rows), bool),
        length=length.high,
        sheared=jnp.zeros((len(rows), *state.r.shape[1:]), state.r.dtype),
        turned=jnp.zeros((len(rows), *state.omega.shape[1:]), state.r.dtype),
        ends=kernels.grouped(rows.ravel(), len(state.r)),
    )
    state = state.replace(bonds=joints._with_precise(length=length)._completed(), stale=jnp.ones((), bool))
    warn_of_long_steps(state, system)
    return state


@jax.jit
def _box_of(state: State, system: System) -> PeriodicBox:
    return instant_of(state, system).box


def _distance(pair: Array, r: Twofold, box: PeriodicBox) -> Twofold:
    return axis_of(row(r, pair[0]), row(r, pair[1]), box)[1]


_measure = builtin_kernel(_distance, (0, None, None))


def _distances(state: State, pairs: np.ndarray, box: PeriodicBox) -> Twofold:
    return _measure(jnp.asarray(pairs, jnp.int32), state._precise("r").astype(state.r.dtype), box)


def _checked_pairs(given: Numbers, count: int) -> np.ndarray:
    checks.require_real("pairs", given)
    pairs = np.asarray(given, float)
    checks.require_shape("pairs", pairs, (*pairs.shape[:1], 2), "each bond joins two rows")
    checks.require(
        "pairs", pairs, lambda x: (x % 1 == 0) & (x >= 0) & (x < count), f"a row, from 0 to {count - 1}"
    )
    checks.require("pairs", pairs, lambda x: x != x[:, ::-1], "bonded to another row than itself")
    return np.unique(np.sort(pairs.astype(np.int64), axis=1), axis=0)


def _close_pairs(state: State, box: PeriodicBox, gap: float) -> np.ndarray:
    from scipy.spatial import KDTree  # JAX depends on SciPy, but does not load this part

    checks.on_host("bond, unless it is given `pairs`,", state.r, state.rad, box, gap)
    checks.require_real("gap", gap)
    checks.require("gap", float(gap), *checks.NOT_NEGATIVE)
    r, rad = state._precise("r").on_host(), np.asarray(state.rad, float)
    # A lattice's grains just touch, as far as the digits go that their positions came with.
    has_more_digits = (r != np.asarray(state.r)).any()
    scale = np.ptp(r, axis=0).max() + rad.max() if has_more_digits else np.abs(r).max()
    gap = gap + 8 * np.finfo(state.r.dtype).eps * scale

    slope = float(box.slope)
    reach = (2 * rad.max() + gap) * (1 + abs(slope))
    r[:, 0] -= slope * r[:, 1]  # now the images lie on a rectangular lattice
    r -= r.min(0)
    size = np.where(box.periodic, box.length.on_host(), r.max(0) + 2 * reach)
    pairs = KDTree(r % size % size, boxsize=size).query_pairs(reach, output_type="ndarray")
    if not len(pairs):
        return pairs
    i, j = pairs.T
    close = _distances(state, pairs, box).on_host() <= rad[i] + rad[j] + gap
    if state.active is not None:
        close &= np.asarray(state.active)[i] & np.asarray(state.active)[j]
    if state.clumps is not None:
        of = np.asarray(state.clumps.of)
        close &= (of[i] < 0) | (of[i] != of[j])
    return np.unique(pairs[close], axis=0)

"""Velocity Verlet. Grains move into sorted slots for the duration of a call, and back at its end."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.dispatching.steps import StepDispatcher, at_width
from pallas_sim.kernels import Packed, builtin_kernel, compat, unpack
from pallas_sim.loops import checkpointed_scan, differentiated_as
from pallas_sim.particles import checks, geometry, neighbors
from pallas_sim.particles.forces import Grain, Rates, accelerate, has_history, row
from pallas_sim.particles.laws import Hertz, Hooke
from pallas_sim.particles.types import Anchor, Neighbors, State, System
from pallas_sim.pytree import Struct
from pallas_sim.running import repeats


class _Work(Struct):
    """The grains by slot, between two steps. Their velocities still lack the last half kick."""

    grains: Packed  # of Grain
    rates: Packed  # of Rates
    neighbors: Neighbors
    owed: Array  # () the duration of that kick


def _entered(own: State) -> tuple[Grain, Rates]:
    v, omega, a, alpha = (jnp.where(own.frozen, 0, x) for x in (own.v, own.omega, own.a, own.alpha))
    return Grain(own.r, own.rad, v, jnp.where(own.frozen, 0, 1 / own.mass), omega), Rates(a, alpha)


def _kicked(grain: Grain, rates: Rates, duration: Array) -> Grain:
    return grain.replace(v=grain.v + duration * rates.a, omega=grain.omega + duration * rates.alpha)


def _drifted(grain: Grain, rates: Rates, anchor: Anchor, owed: Array, skin: Array, system: System) -> Any:
    # Two kicks, not one of twice the length, so that n steps in one call equal n calls bit for bit.
    grain = _kicked(_kicked(grain, rates, owed), rates, system.dt / 2)
    r = jnp.where(grain.inverse_mass > 0, geometry.wrap(grain.r + system.dt * grain.v, system), grain.r)
    grain = grain.replace(r=r)
    return grain, neighbors.has_strayed(grain, anchor, skin, system)


def _left(slot: Array, grains: Grain, rates: Rates, owed: Array) -> dict[str, Array]:
    own = row(rates, slot)
    grain = _kicked(row(grains, slot), own, owed)
    return {"r": grain.r, "v": grain.v, "omega": grain.omega, "a": own.a, "alpha": own.alpha}


# Rows are packed before they are sorted: one record is one or two cache misses, where eight arrays are eight.
_enter = builtin_kernel(_entered, out_layout="records")
_sort = builtin_kernel(lambda k, rows: row(rows, k), (0, None), out_layout=("records", "records"))
_drift = builtin_kernel(
    _drifted, (0, 0, 0, None, None, None), out_layout=("records", "batch_first"), donate=0
)
_accelerate = builtin_kernel(
    accelerate, (0, 0, 0, None, None, None), out_layout=("records", "blocks"), donate=2
)
_leave = builtin_kernel(_left, (0, None, None, None))


def _rebuilt(outdated: Array, grains: Packed, known: Neighbors, system: System) -> tuple[Packed, Neighbors]:
    """As a loop of no trip or one, because XLA copies whatever passes through a `cond`."""

    def trip(carry: Any) -> Any:
        return jnp.zeros((), bool), neighbors.rebuild(*carry[1], system)

    return lax.while_loop(lambda carry: carry[0], trip, (outdated, (grains, known)))[1]


def _rebuilt_reversibly(
    outdated: Array, grains: Packed, known: Neighbors, system: System
) -> tuple[Packed, Neighbors]:
    rebuild = jax.checkpoint(neighbors.rebuild, prevent_cse=False)
    return lax.cond(outdated, rebuild, lambda *same: same[:2], grains, known, system)


def _forces(reversible: bool, grains: Packed, links: Packed, system: System) -> tuple[Packed, Packed]:
    return _accelerate(jnp.arange(grains.count, dtype=jnp.int32), grains, links, grains, system, reversible)


_maybe_rebuild = differentiated_as(_rebuilt_reversibly, _rebuilt, keep=True)
_rates = differentiated_as(functools.partial(_forces, True), functools.partial(_forces, False), keep=True)


@jax.jit
def _advance(work: _Work, system: System, dt: Array) -> _Work:
    known, system = work.neighbors, dataclasses.replace(system, dt=dt)
    grains, strayed = _drift(work.grains, work.rates, known.anchors, work.owed, known.skin, system)
    outdated = strayed.any() | (known.period != geometry.period(system)).any()
    grains, known = _maybe_rebuild(outdated, grains, known, system)
    rates, links = _rates(grains, known.links, system)
    return _Work(grains, rates, known.replace(links=links), dt / 2)


def _in_slots(run: Callable[[_Work, System], _Work], state: State, system: System) -> State:
    known = _checked_neighbors(state, system)
    if not len(state.r):
        return state
    dtype = known.skin.dtype
    system = jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, system)
    rows = jax.tree.map(lambda x: x.astype(dtype), dataclasses.replace(state, stale=None, neighbors=None))  # type: ignore[arg-type]
    grains, rates = _sort(known.order, _enter(dataclasses.replace(rows, frozen=state.frozen)))
    work = run(_Work(grains, rates, known, jnp.zeros((), dtype)), system)
    moved = _leave(work.neighbors.slot, work.grains, work.rates, work.owed)
    return state.replace(**moved, stale=jnp.zeros((), bool), neighbors=work.neighbors)


@jax.jit
def _step(state: State, system: System, n: Array) -> State:
    """Stale accelerations are renewed by a first step of no duration."""

    def run(work: _Work, system: System) -> _Work:
        def advance(t: Array, work: _Work) -> _Work:
            return _advance(work, system, jnp.where(t < 0, 0, system.dt))

        return lax.fori_loop(-state.stale.astype(jnp.int32), jnp.int32(n), advance, work)

    return _in_slots(run, state, system)


@functools.partial(jax.jit, static_argnames="n")
def _reversible_step(state: State, system: System, n: int) -> State:
    def run(work: _Work, system: System) -> _Work:
        advance = jax.checkpoint(_advance, prevent_cse=False)
        work = lax.cond(state.stale, advance, lambda work, *_: work, work, system, jnp.zeros_like(system.dt))
        return checkpointed_scan(lambda work, _: (advance(work, system, system.dt), None), work, n)[0]

    return _in_slots(run, state, system)


def _steps(search: str, state: State, system: System, n: Any) -> State:
    if system.search == "auto":
        system = dataclasses.replace(system, search=search)
    if not compat.is_tracing() or isinstance(n, jax.core.Tracer):
        return _step(state, system, n)
    twin = functools.partial(_reversible_step, n=int(n))
    return differentiated_as(twin, functools.partial(_step, n=n))(state, system)


def _geometry(state: State, system: System) -> dict[str, Any]:
    room = state.neighbors and state.neighbors.capacity
    sizes = {
        "grains": np.shape(state.r),
        "room": room,
        "walls": len(system.walls),
        "periodic": system.periodic,
    }
    return sizes | {"in": system.dt.dtype.name, "law": type(system.law).__name__, "search": system.search}


def _trial(run: Callable[..., State], state: State, system: System) -> Any:
    """A new list and the steps that one usually lasts, which are too few for chaos to matter."""
    assert state.neighbors is not None
    unlisted = state.neighbors.replace(skin=-jnp.ones_like(state.neighbors.skin))
    return run(state.replace(neighbors=unlisted), system, 20).v


def _is_free(state: State, system: System) -> bool:
    return system.search == "auto"


_usual = functools.partial(_steps, "auto")
_forms = StepDispatcher(
    "particles.step",
    {
        "usual": _usual,
        "narrow": at_width(0.5, _usual),
        "wide": at_width(2, _usual),
        "sap": (functools.partial(_steps, "sap"), _is_free),
    },
    _geometry,
    _trial,
)


@repeats
@_forms.serves
def step(state: State, system: System, n: int = 1) -> State:
    """The state after `n` time steps, with positions wrapped into the box along periodic axes."""
    if not isinstance(state, State) or not isinstance(system, System):
        raise TypeError(
            f"step takes a State and a System, not {type(state).__name__} and {type(system).__name__}"
        )
    if not isinstance(n, jax.core.Tracer) and not (np.issubdtype(np.result_type(n), np.integer) and n >= 0):
        raise ValueError(f"n is {n!r} but must be a whole number of steps, 0 or more")
    return _forms.run(state, system, n)


def _checked_neighbors(state: State, system: System) -> Neighbors:
    """The state's list, once its shapes are known to fit the state and the system."""
    if state.neighbors is None:
        raise ValueError(
            "this state is a frame, without contact history; continue from the rollout's final state, record "
            "whole states with record=lambda state: state, or start afresh with make_state"
        )
    if state.neighbors.order.ndim != 1:
        raise ValueError(
            "this state holds a batch of worlds; step it with jax.vmap(particles.step, (0, None))"
        )
    count, dim = len(state.neighbors.order), len(state.neighbors.period)
    reason = f"the state was made with {count} grains in {dim}D; make_state makes one of another size"
    spin = (3,) if dim == 3 else ()
    for names, item in (("r v a", (dim,)), ("omega alpha", spin), ("rad mass frozen ID", ())):
        for name in names.split():
            checks.require_shape(f"state.{name}", getattr(state, name), (count, *item), reason)
    check_system_shapes(system, dim)
    wall_history = jax.eval_shape(unpack, state.neighbors.links).wall_history
    remembered = None if wall_history is None else wall_history.shape[1]
    if remembered != (len(system.walls) if has_history(system) else None):
        raise ValueError(
            "the state has no room for this system's contact history: it was made for another number of "
            "walls or another kind of law; call make_state with this system"
        )
    return state.neighbors


def check_system_shapes(system: System, dim: int) -> None:
    vectors = {name: getattr(system, name) for name in ("box_length", "box_anchor", "gravity", "periodic")}
    for k, wall in enumerate(system.walls):
        vectors |= {f"walls[{k}].point": wall.point, f"walls[{k}].normal": wall.normal}
    for name, value in vectors.items():
        checks.require_shape(name, value, (dim,), f"the simulation is in {dim}D")
    scalars = {"dt": system.dt} | ({} if system.skin is None else {"skin": system.skin})
    if isinstance(system.law, Hooke | Hertz):
        scalars |= {f"law.{name}": value for name, value in vars(system.law).items()}
    for name, value in scalars.items():
        checks.require_shape(name, value, (), "it is one number; use jax.vmap for a batch of systems")
    if system.search not in ("auto", *neighbors.SEARCHES):
        raise ValueError(
            f"search is {system.search!r}; choose 'auto', {', '.join(map(repr, neighbors.SEARCHES))}"
        )

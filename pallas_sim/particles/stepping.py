"""The public step: loops over `verlet.advance`, for values and gradients, and the choice of its form."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.dispatching.steps import StepDispatcher, at_width
from pallas_sim.kernels import compat
from pallas_sim.loops import checkpointed_scan, differentiated_as
from pallas_sim.particles import verlet
from pallas_sim.particles.consistency import check_fit
from pallas_sim.particles.types import State, System
from pallas_sim.particles.verlet import Work
from pallas_sim.running import repeats


def _in_slots(run: Callable[[Work, System], Work], state: State, system: System) -> State:
    check_fit(state, system)
    if not len(state.r):
        return state
    work, system = verlet.enter(state, system)
    return verlet.leave(run(work, system), state, system)


@jax.jit
def _step(state: State, system: System, n: Array) -> State:
    """Stale accelerations are renewed by a first step of no duration."""

    def run(work: Work, system: System) -> Work:
        def advance(t: Array, work: Work) -> Work:
            return verlet.advance(work, system, jnp.where(t < 0, 0, system.dt))

        return lax.fori_loop(-state.stale.astype(jnp.int32), jnp.int32(n), advance, work)

    return _in_slots(run, state, system)


@functools.partial(jax.jit, static_argnames="n")
def _reversible_step(state: State, system: System, n: int) -> State:
    def run(work: Work, system: System) -> Work:
        advance = jax.checkpoint(verlet.advance, prevent_cse=False)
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

"""The public step: loops over `verlet.advance`, for values and gradients, and the choice of its form."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import kernels
from pallas_sim.dispatching.steps import StepDispatcher, at_width, for_gpu
from pallas_sim.kernels import independent
from pallas_sim.loops import alike, checkpointed_scan, differentiated_as, when
from pallas_sim.particles.integrate import verlet
from pallas_sim.particles.integrate.consistency import check_fit
from pallas_sim.particles.model.types import State, System
from pallas_sim.particles.slabs import stepping as slabs
from pallas_sim.particles.slabs.parts import join
from pallas_sim.particles.slabs.types import Slabs
from pallas_sim.running import repeats

S = TypeVar("S", State, Slabs)


def _looped(n: Array, advance: Callable[..., Any], work: Any, shared: Any, dt: Array, stale: Array) -> Any:
    """Stale accelerations are renewed by a first step of no duration."""

    def trip(t: Array, work: Any) -> Any:
        return advance(work, shared, jnp.where(t < 0, 0, dt))

    return lax.fori_loop(-stale.astype(jnp.int32), jnp.int32(n), trip, work)


def _scanned(n: int, advance: Callable[..., Any], work: Any, shared: Any, dt: Array, stale: Array) -> Any:
    work, again = (
        when(stale, advance, work, shared, jnp.zeros_like(dt)),
        jax.checkpoint(advance, prevent_cse=False),
    )
    return checkpointed_scan(lambda work, _: (alike(again(work, shared, dt), work), None), work, n)[0]


def _run(loop: Callable[..., Any], state: Any, system: System) -> Any:
    if isinstance(state, Slabs):
        return slabs.run(loop, state, system)
    check_fit(state, system)
    if not len(state.r):
        return state
    work, system = verlet.enter(state, system)
    return verlet.leave(loop(verlet.advance, work, system, system.dt, state.stale), state, system)


@jax.jit
def _step(state: Any, system: System, n: Array) -> Any:
    return _run(functools.partial(_looped, n), state, system)


@functools.partial(jax.jit, static_argnames="n")
def _reversible_step(state: Any, system: System, n: int) -> Any:
    return _run(functools.partial(_scanned, n), state, system)


def _steps(search: str, state: Any, system: System, n: Any) -> Any:
    if system.search == "auto":
        system = dataclasses.replace(system, search=search)
    if not kernels.is_tracing():
        return _step(state, system, n)
    plain = _step if isinstance(state, Slabs) else independent(_step)
    if isinstance(n, jax.core.Tracer):
        return differentiated_as(_step, plain)(state, system, n)
    twin = functools.partial(_reversible_step, n=int(n))
    return differentiated_as(twin, lambda *args: plain(*args, n))(state, system)


def _geometry(state: Any, system: System) -> dict[str, Any]:
    state = state.grains if isinstance(state, Slabs) else state
    room = state.neighbors and state.neighbors.capacity
    sizes = {
        "grains": np.shape(state.r),
        "room": room,
        "walls": len(system.walls),
        "periodic": system.periodic,
    }
    return sizes | {"in": system.dt.dtype.name, "law": type(system.law).__name__, "search": system.search}


def _trial(run: Callable[..., Any], state: Any, system: System) -> Any:
    """A new list and the steps that one usually lasts, which are too few for chaos to matter."""

    def unlisted(state: Any) -> State:
        return state.replace(neighbors=state.neighbors.replace(skin=-jnp.ones_like(state.neighbors.skin)))

    if isinstance(state, Slabs):
        return join(run(state.replace(grains=unlisted(state.grains)), system, 20)).v
    return run(unlisted(state), system, 20).v


def _is_free(state: State, system: System) -> bool:
    return system.search == "auto"


def _may_sweep(state: State, system: System) -> bool:
    return system.search in ("auto", "sap")


_usual = functools.partial(_steps, "auto")
_forms = StepDispatcher(
    "particles.step",
    {
        "usual": _usual,
        "narrow": at_width(0.5, _usual),
        "wide": at_width(2, _usual),
        "sap": (functools.partial(_steps, "sap"), _is_free),
        **for_gpu("tiled_sap", functools.partial(_steps, "sap"), _may_sweep, _usual),
    },
    _geometry,
    _trial,
)


@repeats
@_forms.serves
def step(state: S, system: System, n: int = 1) -> S:
    """The state after `n` time steps, with positions wrapped into the box along periodic axes."""
    if not isinstance(state, State | Slabs) or not isinstance(system, System):
        raise TypeError(
            f"step takes a State and a System, not {type(state).__name__} and {type(system).__name__}"
        )
    if not isinstance(n, jax.core.Tracer) and not (np.issubdtype(np.result_type(n), np.integer) and n >= 0):
        raise ValueError(f"n is {n!r} but must be a whole number of steps, 0 or more")
    return _forms.run(state, system, n)

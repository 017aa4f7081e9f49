"""The public step: loops over `verlet.advance`, for values and gradients, and the choice of its form."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import checks, kernels
from pallas_sim.dispatching.steps import StepDispatcher, for_gpu
from pallas_sim.kernels import independent
from pallas_sim.loops import alike, checkpointed_scan, differentiated_as, when
from pallas_sim.particles.flows import checking, schedule
from pallas_sim.particles.integrate import slots, verlet
from pallas_sim.particles.integrate.consistency import check_fit
from pallas_sim.particles.integrate.slots import Work
from pallas_sim.particles.integrate.tape import taped
from pallas_sim.particles.model.types import State, System
from pallas_sim.particles.slabs import stepping as slabs
from pallas_sim.particles.slabs.parts import join
from pallas_sim.particles.slabs.types import Slabs
from pallas_sim.running import repeats
from pallas_sim.running.plan import ByIdentity

S = TypeVar("S", State, Slabs)
W = TypeVar("W")
C = TypeVar("C")
Advance = Callable[[W, C, Array], W]
_FILLS_LANES = 16  # grains: from so many on, a CPU is faster with one world of a batch at a time


def _looped(n: Array, advance: Advance[W, C], work: W, shared: C, dt: Array, stale: Array) -> W:
    """Stale accelerations are renewed by a first step of no duration."""

    if advance is verlet.advance and kernels.has_warps():
        return _looped_with_few_waits(n, work, shared, dt, stale)

    def trip(t: Array, work: W) -> W:
        return advance(work, shared, jnp.where(t < 0, 0, dt))

    return lax.fori_loop(-stale.astype(jnp.int32), jnp.int32(n), trip, work)


def _looped_with_few_waits(n: Array, work: Any, start: Any, dt: Array, stale: Array) -> Any:
    """A GPU waits for the host at each test of a loop, so here one test decides on the step and the list."""

    def duration(t: Array) -> Array:
        return jnp.where(t < 0, 0, dt)

    def next_step(carry: tuple[Array, Any, Array]) -> tuple[Array, Any, Array]:
        t, work, _ = carry
        work = verlet.end_step(work, start, duration(t), None)
        return alike((t + 1, *verlet.begin_step(work, start, dt)), carry)

    def until_outdated(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        t, work = carry
        begun = alike((t, *verlet.begin_step(work, start, duration(t))))
        t, work, outdated = lax.while_loop(lambda x: (x[0] + 1 < n) & ~x[2], next_step, begun)
        return alike((t + 1, verlet.end_step(work, start, duration(t), outdated)), carry)

    return lax.while_loop(lambda x: x[0] < n, until_outdated, alike((-stale.astype(jnp.int32), work)))[1]


def _scanned(n: int, advance: Advance[W, C], work: W, shared: C, dt: Array, stale: Array) -> W:
    """`_looped`, in a form that reverse mode can follow."""
    recomputed = jax.checkpoint(advance, prevent_cse=False)

    def trip(work: W, _: Array) -> tuple[W, None]:
        return alike(recomputed(work, shared, dt), work), None

    work = when(stale, advance, work, shared, jnp.zeros_like(dt))
    return checkpointed_scan(trip, work, n)[0]


def _taped(n: int, advance: Advance[Work, C], work: Work, shared: C, dt: Array, stale: Array) -> Work:
    """`_scanned`, with a faster reverse mode. Step 0 is the one of no duration."""

    def step(t: Array, work: Work, shared: tuple[C, Array]) -> Work:
        return advance(work, shared[0], jnp.where(t == 0, 0, shared[1]))

    def twin(work: Work, shared: tuple[C, Array], first: Array) -> Work:
        return _scanned(n, advance, work, *shared, first == 0)

    in_turn = work.rates.count >= _FILLS_LANES
    return taped(step, twin, work, (shared, dt), 1 - stale.astype(jnp.int32), n, in_turn)


def _run(loop: Callable[..., Any], state: S, system: System) -> S:
    if isinstance(state, Slabs):
        return slabs.run(loop, state, system)  # type: ignore[return-value]
    check_fit(state, system)
    if not len(state.r):
        return state
    work, start = slots.enter(state, system)
    work = loop(verlet.advance, work, start, start.dt, state.stale)
    return slots.leave(work, state, start)


def ready_for_flows(state: State | Slabs, system: System) -> State:
    """In the form that a step returns, so that a loop can carry it."""
    if isinstance(state, Slabs):
        raise NotImplementedError("sources, sinks and meters cannot span devices; step this state on one")
    check_fit(state, system)
    checking.check_flows(system)
    checking.check_accounts(state, system)
    return slots.in_precision(state)


def _flowing(state: State, system: System, n: Array) -> State:
    """Stretches of plain steps, each from one time that a flow is due to the next. There is at least one."""

    def stretch(carry: tuple[State, Array, Array]) -> tuple[State, Array, Array]:
        state, left, _ = carry
        length = jnp.minimum(left, schedule.steps_to_next(state, system))
        run = functools.partial(_run, functools.partial(_looped, length), system=system)
        return schedule.around(run, state, system, length > 0), left - length, left > length

    return lax.while_loop(lambda carry: carry[2], stretch, (state, jnp.int32(n), jnp.ones((), bool)))[0]


@jax.jit
def _step(state: S, system: System, n: Array) -> S:
    if schedule.flows_of(system):
        return _flowing(ready_for_flows(state, system), system, n)  # type: ignore[return-value]
    return _run(functools.partial(_looped, n), state, system)


@functools.partial(jax.jit, static_argnames="n")
def _reversible_step(state: S, system: System, n: int) -> S:
    if n == 0 or not schedule.flows_of(system):
        return _run(functools.partial(_scanned if isinstance(state, Slabs) else _taped, n), state, system)

    # When a flow is due depends on the clock, so any step may be the one.
    def one(state: State, _: Array) -> tuple[State, None]:
        run = functools.partial(_run, functools.partial(_taped, 1), system=system)
        return schedule.around(run, state, system), None

    return checkpointed_scan(jax.checkpoint(one, prevent_cse=False), ready_for_flows(state, system), n)[0]


def _steps(search: str, state: S, system: System, n: Array | int) -> S:
    if system.search == "auto":
        system = dataclasses.replace(system, search=search)
    if not kernels.is_tracing():
        return _step(state, system, n)
    plain = _step if isinstance(state, Slabs) else independent(_step, in_turn=len(state.r) >= _FILLS_LANES)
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
    """Timings say nothing of the grains that sources have yet to add."""
    return system.search == "auto" and not system.sources


def _may_sweep(state: State, system: System) -> bool:
    return system.search in ("auto", "sap")


_usual = functools.partial(_steps, "auto")
_forms = StepDispatcher(
    "particles.step",
    {
        "usual": _usual,
        "sap": (functools.partial(_steps, "sap"), _is_free),
        **for_gpu("tiled_sap", functools.partial(_steps, "sap"), _may_sweep),
    },
    _geometry,
    _trial,
    former_names={"narrow": "usual", "wide": "usual"},
)


@repeats
@_forms.serves
def step(state: S, system: System, n: int | Array = 1) -> S:
    """Advances the grains by `n` steps of velocity Verlet. It works under `jit`, `vmap` and `grad`.

    The system's sources, sinks and meters act on the way.

    Args:
        state: a `State`, or the `Slabs` that `split` has made of one.
        system: the `System`.
        n: how many steps. One call equals `n` calls bit for bit, and is faster. Under `grad` it must not be
            traced.

    Returns:
        The state `n * system.dt` later, with positions wrapped into the box along periodic axes.
    """
    if not isinstance(state, State | Slabs) or not isinstance(system, System):
        raise checks.wrong_pair("particles", state, system)
    checks.require_steps("n", n)
    return _forms.run(state, system, n)


def step_until(
    state: State, system: System, done: Callable[[State], Any], n: int | Array, every: int = 100
) -> State:
    """Steps until a condition holds, such as that the grains are at rest. It works under `jit` and `vmap`.

    Args:
        state: the grains.
        system: the `System`. For the next stage of a run, pass on the result with `system.replace(...)`.
        done: `done(state)` returns True to stop. It is traced, and first asked after `every` steps.
        n: the most steps to take. If `state.clock.steps` has gone up by so many, `done` may not have held.
        every: the steps from one look to the next.

    Returns:
        The first state for which `done` was true, or that after `n` steps.
    """
    if not callable(done):
        raise TypeError(f"done must be a function of the state that returns True or False, but is {done!r}")
    checks.require_steps("n", n)
    checks.require_count("every", every)
    check_fit(state, system)
    return _until(ByIdentity(done), slots.in_precision(state), system, jnp.int32(n), every)


@functools.partial(jax.jit, static_argnums=0)
def _until(done: ByIdentity, state: State, system: System, n: Array, every: Array) -> State:
    def stretch(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, left = carry
        length = jnp.minimum(left, every).astype(jnp.int32)
        state = step(state, system, length)
        stops = jnp.asarray(done.f(state))
        if stops.shape or stops.dtype != bool:
            raise TypeError(
                f"done returns {stops.dtype}{list(stops.shape)} but must return one True or False"
            )
        return state, jnp.where(stops, 0, left - length)

    return lax.while_loop(lambda carry: carry[1] > 0, stretch, (state, n))[0]

"""`rollout`: many steps of any step function, with frames, controls and room that grows."""

import dataclasses
import functools
import inspect
import time
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import health
from pallas_sim.kernels import compat
from pallas_sim.loops import checkpointed_scan

F = TypeVar("F", bound=Callable[..., Any])

_STRETCHES = 16  # so that an overflow repeats a small part of a run


def repeats(step: F) -> F:
    """Marks a `step(state, system, n)` whose n steps in one call equal n calls, and are faster."""
    step._repeats = step  # type: ignore[attr-defined]  # a wrapper that copies the mark is not the function it names
    return step


def rollout(
    step: Callable[..., Any],
    state: Any,
    system: Any,
    steps: int,
    every: int = 1,
    *,
    control: Any = None,
    record: Callable[[Any], Any] | None = None,
    truncate: int | None = None,
) -> tuple[Any, Any]:
    """Applies `step(state, system)` `steps` times. Returns the final state and `steps // every` frames.

    Outside jit, a buffer that overflows is enlarged and that stretch of the run is repeated. Inside, call
    `check` on the result. The memory of a gradient grows as the square root of `steps`.

    Args:
        every: steps from one frame to the next. The first frame is the state after `every` steps.
        control: arrays that lead with `steps`, or a policy, `control(state)` or `control(state, t)`.
            Its value at each step becomes `state.ctrl` or, for a state without one, `step`'s third argument.
        record: what a frame holds, as a function of the state; by default all but its working storage.
        truncate: stops gradients from flowing back through the state after each so many steps.
    """
    for name, value, least in (("steps", steps, 0), ("every", every, 1), ("truncate", truncate, 1)):
        if not (isinstance(value, int | np.integer) and value >= least) and (
            value is not None or name != "truncate"
        ):
            raise ValueError(
                f"{name} is {value!r} but must be a whole number, at least {least}, and static under jit"
            )
    sequence = None if callable(control) else _checked_sequence(control, steps)
    policy, weights = _split_policy(control) if callable(control) else (None, None)
    sequence = weights if policy else sequence
    plan = _Plan(_ByIdentity(step), policy, _ByIdentity(record), int(steps), int(every), truncate)
    if compat.is_tracing():
        return _traced(plan, state, system, sequence)
    return _on_host(plan, state, system, sequence)


def _checked_sequence(control: Any, steps: int) -> Any:
    for path, leaf in jax.tree.leaves_with_path(control):
        if np.shape(leaf)[:1] != (steps,):
            name = f"control{jax.tree_util.keystr(path)}"
            raise ValueError(
                f"{name} has shape {np.shape(leaf)} but must be an array that leads with {steps} steps"
            )
    return jax.tree.map(jnp.asarray, control)


@dataclasses.dataclass(frozen=True, eq=False)
class _ByIdentity:
    """Any callable as a static argument of jit, hashable or not."""

    f: Any

    def __hash__(self) -> int:
        return id(self.f)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and self.f is other.f


@dataclasses.dataclass(frozen=True)
class _Policy:
    """A callable without its arrays. If it is a pytree, such as a network, new weights need no compile."""

    tree: Any
    others: tuple[_ByIdentity | None, ...]  # its leaves, with None for each array

    def __call__(self, weights: list[Any], state: Any, t: Array) -> Any:
        policy = self.tree.unflatten([x if leaf is None else leaf.f for leaf, x in zip(self.others, weights)])
        state = jax.tree.map(
            lambda x: x._for_policy() if health.is_monitored(x) else x, state, is_leaf=health.is_monitored
        )
        return policy(*(state, t)[: _arity(policy)])


def _split_policy(policy: Any) -> tuple[_Policy, list[Any]]:
    leaves, tree = compat.flatten(policy)
    weights = [x if isinstance(x, jax.Array | np.ndarray) else None for x in leaves]
    return _Policy(
        tree, tuple(_ByIdentity(x) if w is None else None for x, w in zip(leaves, weights))
    ), weights


@dataclasses.dataclass(frozen=True)
class _Plan:
    """Its methods take a `sequence` of controls or, with a policy, the policy's weights in that place."""

    step: _ByIdentity
    policy: _Policy | None
    record: _ByIdentity
    steps: int
    every: int
    truncate: int | None
    form: str | None = None  # of a built-in step; a new choice has to reach what was compiled before

    @property
    def inner(self) -> Any:
        step = self.step.f
        return getattr(step, "__wrapped__", step) if isinstance(step, jax.stages.Wrapped) else step

    def frame(self, state: Any) -> Any:
        if self.record.f:
            return self.record.f(state)
        return jax.tree.map(
            lambda x: x._frame() if health.is_monitored(x) else x, state, is_leaf=health.is_monitored
        )

    def advance(self, state: Any, system: Any, sequence: Any, start: Array, count: int) -> Any:
        """Runs `count` steps, of which the first is number `start`."""
        inner = self.inner
        if (
            id(getattr(inner, "_repeats", None)) == id(inner)
            and not (self.policy or self.truncate)
            and sequence is None
        ):
            return inner(state, system, count)

        def one(state: Any, t: Array) -> tuple[Any, None]:
            return self._one_step(state, system, sequence, start + t), None

        return checkpointed_scan(one, state, count)[0]

    def _one_step(self, state: Any, system: Any, sequence: Any, t: Array) -> Any:
        if self.truncate:
            cut = (t > 0) & (t % self.truncate == 0)
            state = jax.tree.map(lambda x: lax.select(cut, lax.stop_gradient(x), x), state)
        if self.policy:
            control = self.policy(sequence, state, t)
        elif sequence is not None:
            control = jax.tree.map(lambda x: x[t], sequence)
        else:
            return self.step.f(state, system)
        if not hasattr(state, "ctrl"):
            return self.step.f(state, system, control)
        if jnp.shape(control) not in (state.ctrl.shape, state.ctrl.shape[-1:]):
            raise ValueError(
                f"the control for one step has shape {jnp.shape(control)}, but state.ctrl {state.ctrl.shape}"
            )
        ctrl = jnp.broadcast_to(jnp.asarray(control, state.ctrl.dtype), state.ctrl.shape)
        return self.step.f(dataclasses.replace(state, ctrl=ctrl), system)


def _arity(policy: Callable[..., Any]) -> int:
    parameters = inspect.signature(policy).parameters.values()
    return max(
        1, sum((p.default is p.empty or p.name == "t") and p.kind < p.VAR_POSITIONAL for p in parameters)
    )


def _traced(plan: _Plan, state: Any, system: Any, sequence: Any) -> tuple[Any, Any]:
    def stretch(state: Any, k: Array) -> tuple[Any, Any]:
        state = plan.advance(state, system, sequence, k * plan.every, plan.every)
        return state, plan.frame(state)

    state, frames = checkpointed_scan(stretch, state, plan.steps // plan.every)
    return _tail(plan, state, system, sequence) if plan.steps % plan.every else state, frames


@functools.partial(jax.jit, static_argnums=0)
def _tail(plan: _Plan, state: Any, system: Any, sequence: Any) -> Any:
    """The steps after the last frame."""
    rest = plan.steps % plan.every
    return plan.advance(state, system, sequence, jnp.int32(plan.steps - rest), rest)


@functools.partial(jax.jit, static_argnums=0)
def _repeated_frame(plan: _Plan, state: Any) -> Any:
    """Room for the frames, on the devices that will make them."""
    return jax.tree.map(lambda x: lax.broadcast(x, (plan.steps // plan.every,)), plan.frame(state))


def _monitored(state: Any) -> list[health.Monitored]:
    return list(filter(health.is_monitored, jax.tree.leaves(state, is_leaf=health.is_monitored)))


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _fill(plan: _Plan, frames: Any, state: Any, system: Any, sequence: Any, first: Array, end: Array) -> Any:
    """Writes frames from `first` up to `end`, and stops early at an overflow."""

    def going(carry: Any) -> Array:
        fits = [(b.needed <= b.capacity).all() for node in _monitored(carry[1]) for b in node._buffers()]
        return functools.reduce(jnp.logical_and, fits, carry[0] < end)

    def stretch(carry: Any) -> Any:
        k, state, frames = carry
        state = plan.advance(state, system, sequence, k * plan.every, plan.every)
        return k + 1, state, jax.tree.map(lambda rows, x: _with_row(rows, x, k), frames, plan.frame(state))

    return lax.while_loop(going, stretch, (first, state, frames))[1:]


def _with_row(rows: Array, x: Any, k: Array) -> Array:
    return lax.dynamic_update_index_in_dim(rows, jnp.asarray(x, rows.dtype), k, 0)


def _grown(before: Any, after: Any) -> Any | None:
    """`before` with the room that `after` lacked, or None if it lacked none."""
    if not any(map(health.overflows, _monitored(after))):
        return None

    def grow(old: Any, new: Any) -> Any:
        # Once entries are dropped the physics is wrong, and so may be the count: grow by steps.
        found = health.overflows(new) if health.is_monitored(new) else []
        return (
            old._with_room({b.option: min(needed, 8 * b.capacity + 8) for b, needed in found})
            if found
            else old
        )

    return jax.tree.map(grow, before, after, is_leaf=health.is_monitored)


def _tuned(plan: _Plan, seconds_left: float, state: Any, system: Any) -> _Plan:
    """The plan with the fastest form of a built-in step, if the run is long enough to look for that."""
    step = plan.inner
    is_built_in = hasattr(step, "_dispatcher") and step is getattr(step, "_repeats", None)
    if is_built_in and step._dispatcher.tune_within(seconds_left, state, system):
        return dataclasses.replace(plan, step=_ByIdentity(step), form=step._dispatcher.chosen(state, system))
    return plan


def _on_host(plan: _Plan, state: Any, system: Any, sequence: Any) -> tuple[Any, Any]:
    if any(map(health.overflows, _monitored(state))):
        health.check(state)  # the damage was done before this run
    if any(jax.typeof(x).weak_type for x in jax.tree.leaves(state)):  # as a loop would, before any frame
        after = jax.eval_shape(functools.partial(plan.advance, count=1), state, system, sequence, np.int32(0))
        state = jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), state, after)
    initial, count = state, plan.steps // plan.every
    form = jax.eval_shape(plan.frame, state)
    if any(isinstance(x, jax.Array) and len(x.sharding.device_set) > 1 for x in jax.tree.leaves(state)):
        frames = _repeated_frame(plan, state)
    else:
        frames = jax.tree.map(lambda x: jnp.zeros((count, *x.shape), x.dtype), form)
    length = max(-(-count // _STRETCHES), -(-64 // plan.every)) if _monitored(state) else count
    done, stretches = 0, 0
    while done < plan.steps:
        began = time.perf_counter()
        first = done // plan.every
        end = min(first + length, count)
        if first < count:
            after, frames = _fill(plan, frames, state, system, sequence, np.int32(first), np.int32(end))
        else:
            after = _tail(plan, state, system, sequence)
        if (roomier := _grown(state, after)) is None:
            state, done, stretches = after, end * plan.every if first < count else plan.steps, stretches + 1
            # The first stretch includes the compile, so it is the second that tells how long the run is.
            if stretches == 2:
                plan = _tuned(plan, (time.perf_counter() - began) * (count - end) / length, state, system)
        elif jax.eval_shape(plan.frame, roomier) == form:
            state = roomier
        else:  # the frames hold the buffer itself, so all of them need its new size
            return _on_host(plan, _grown(initial, after), system, sequence)
    return state, frames

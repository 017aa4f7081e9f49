"""What a rollout does at each step and each frame, as a static argument of jit."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import health, kernels
from pallas_sim.loops import checkpointed_scan

F = TypeVar("F", bound=Callable[..., Any])


def repeats(step: F) -> F:
    """Marks a `step(state, system, n)` whose n steps in one call equal n calls, also for a traced n.

    `ps.rollout` then takes all the steps between two frames in one call.

    Args:
        step: the step function.

    Returns:
        The same function.
    """
    step._repeats = step  # type: ignore[attr-defined]  # a wrapper that copies the mark is not the function it names
    return step


def sees_system(record: F) -> F:
    """Marks a `record(state, system)`. One that closes over the system is compiled anew for each."""
    record._sees_system = True  # type: ignore[attr-defined]
    return record


@dataclasses.dataclass(frozen=True, eq=False)
class ByIdentity:
    """Any callable as a static argument of jit, hashable or not."""

    f: Any

    def __hash__(self) -> int:
        return id(self.f)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and self.f is other.f


@dataclasses.dataclass(frozen=True)
class _Policy:
    """A callable without its arrays. If it is a pytree, such as a network, new weights need no compile."""

    tree: Any
    others: tuple[ByIdentity | None, ...]  # its leaves, with None for each array

    def __call__(self, weights: list[Any], state: Any, t: Array) -> Any:
        policy = self.tree.unflatten([x if leaf is None else leaf.f for leaf, x in zip(self.others, weights)])
        state = jax.tree.map(
            lambda x: x._for_policy() if health.is_monitored(x) else x, state, is_leaf=health.is_monitored
        )
        return policy(*(state, t)[: _arity(policy)])


def split_policy(policy: Any) -> tuple[_Policy, list[Any]]:
    leaves, tree = kernels.flatten(policy)
    weights = [x if isinstance(x, jax.Array | np.ndarray) else None for x in leaves]
    return _Policy(
        tree, tuple(ByIdentity(x) if w is None else None for x, w in zip(leaves, weights))
    ), weights


@dataclasses.dataclass(frozen=True)
class Plan:
    """Its methods take a `sequence` of controls or, with a policy, the policy's weights in that place."""

    step: ByIdentity
    policy: _Policy | None
    record: ByIdentity
    every: int
    truncate: int | None
    form: str | None = None  # of a built-in step; a new choice has to reach what was compiled before

    @property
    def inner(self) -> Any:
        step = self.step.f
        return getattr(step, "__wrapped__", step) if isinstance(step, jax.stages.Wrapped) else step

    def frame(self, state: Any, system: Any) -> Any:
        if getattr(self.record.f, "_sees_system", False):
            return self.record.f(state, system)
        return (self.record.f or default_frame)(state)

    def advance(self, state: Any, system: Any, sequence: Any, start: Array, count: int | Array) -> Any:
        """Runs `count` steps, of which the first is number `start`. Reverse mode needs a static count."""
        inner = self.inner
        if (
            id(getattr(inner, "_repeats", None)) == id(inner)
            and not (self.policy or self.truncate)
            and sequence is None
        ):
            return inner(state, system, count)

        def one(state: Any, t: Array) -> tuple[Any, None]:
            return health.with_records_kept(state, self._one_step(state, system, sequence, start + t)), None

        if isinstance(count, int):
            return checkpointed_scan(one, state, count)[0]
        return lax.fori_loop(jnp.int32(0), count, lambda t, state: one(state, t)[0], state)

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
        is_forwarded = isinstance(getattr(type(state), "ctrl", None), property)  # to a part of the state
        state = state.replace(ctrl=ctrl) if is_forwarded else dataclasses.replace(state, ctrl=ctrl)
        return self.step.f(state, system)


def default_frame(state: Any) -> Any:
    return jax.tree.map(
        lambda x: x._frame() if health.is_monitored(x) else x, state, is_leaf=health.is_monitored
    )


def _arity(policy: Callable[..., Any]) -> int:
    parameters = inspect.signature(policy).parameters.values()
    return max(
        1, sum((p.default is p.empty or p.name == "t") and p.kind < p.VAR_POSITIONAL for p in parameters)
    )

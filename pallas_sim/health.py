"""What a state reports about itself, and `check`, which turns the reports into errors."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np


class SimulationError(RuntimeError):
    """Raised by `check` when a buffer has overflowed, or when the state is no longer finite."""


class Buffer(NamedTuple):
    """A buffer of static size inside a state, as `ps.check` and `ps.rollout` see it.

    Attributes:
        name: what it holds, for messages, such as "neighbours per particle".
        option: the name of the argument that sets its size.
        capacity: how many entries it has room for.
        needed: the most room that any step so far needed: integers of any shape. Above `capacity`, entries
            were dropped.
        maker: the name of the function that takes `option`, for messages.
    """

    name: str
    option: str
    capacity: int
    needed: jax.Array
    maker: str = "make_state"


class Monitored:
    """The hooks through which `check` and `rollout` see a state without knowing its physics."""

    def _buffers(self) -> list[Buffer]:
        return []

    def _with_room(self, needed: Mapping[str, int]) -> Self:
        """The same state with room, plus a margin, for `needed` entries of each `Buffer.option` given."""
        return self

    def _faults(self) -> list[str]:
        """Problems other than overflow and non-finite values. Runs on the host."""
        return []

    def _must_be_finite(self) -> Self:
        """The state without the fields in which a NaN is no fault."""
        return self

    def _for_policy(self) -> Self:
        """What a policy sees of the state."""
        return self

    def _frame(self) -> Any:
        """What `rollout` records by default: the state without its working storage."""
        return self


class Recurring:
    """A part of a state that a step may make afresh, whose record of overflow must last all the same."""

    def _after(self, earlier: Self) -> Self:
        raise NotImplementedError


def with_records_kept(before: Any, after: Any) -> Any:
    """The result of a step, with the records of the `Recurring` parts of the state that it was given."""

    def recurs(node: Any) -> bool:
        return isinstance(node, Recurring)

    earlier, later = (list(filter(recurs, jax.tree.leaves(x, is_leaf=recurs))) for x in (before, after))
    if not earlier or len(earlier) != len(later):
        return after
    kept = (new._after(old) for old, new in zip(earlier, later))
    return jax.tree.map(lambda node: next(kept) if recurs(node) else node, after, is_leaf=recurs)


def is_monitored(node: Any) -> bool:
    return isinstance(node, Monitored)


def monitored(tree: Any) -> list[Monitored]:
    return list(filter(is_monitored, jax.tree.leaves(tree, is_leaf=is_monitored)))


def _is_remote(x: Any) -> bool:
    return isinstance(x, jax.Array) and not x.is_fully_addressable


def on_host(x: Any) -> np.ndarray:
    """Also for an array that other hosts hold parts of; then all of them must ask."""
    if not _is_remote(x):
        return np.asarray(x)
    from jax.experimental import multihost_utils

    return multihost_utils.process_allgather(x, tiled=True)


def overflows(state: Monitored) -> list[tuple[Buffer, int]]:
    """Each buffer that dropped entries, with the room that it needed."""
    peaks = [(buffer, int(np.max(on_host(buffer.needed), initial=0))) for buffer in state._buffers()]
    return [(buffer, needed) for buffer, needed in peaks if needed > buffer.capacity]


def lacking_room(state: Any) -> list[dict[str, int]]:
    """For each monitored part of a pytree, the room to give each of its buffers that overflowed."""

    def lacking(part: Monitored) -> dict[str, int]:
        # Once entries are dropped the physics is wrong, and so may be the count: grow by steps.
        wanted = [(buffer.option, min(needed, 8 * buffer.capacity + 8)) for buffer, needed in overflows(part)]
        return dict(sorted(wanted))  # of two buffers with one option, the larger wish counts

    return list(map(lacking, monitored(state)))


def with_room(state: Any, rooms: list[dict[str, int]]) -> Any:
    """`state` with the room that `lacking_room` found in a pytree of the same structure."""
    remaining = iter(rooms)

    def grow(node: Any) -> Any:
        room = next(remaining) if is_monitored(node) else None
        return node._with_room(room) if room else node

    return jax.tree.map(grow, state, is_leaf=is_monitored)


def grown(before: Any, after: Any) -> Any | None:
    """`before` with the room that `after` lacked, or None if it lacked none."""
    rooms = lacking_room(after)
    return with_room(before, rooms) if any(rooms) else None


def check(state: Any) -> None:
    """Raises an error if a simulation has gone wrong. Call it on a result, outside `jit`.

    A compiled step cannot raise errors, so it leaves a record in the state, which this reads.

    Args:
        state: a state, the frames of a rollout, or any pytree that holds them.

    Raises:
        SimulationError: a buffer overflowed, a value is not finite, or the state reports another fault. The
            message names the field and the cure.
    """
    if isinstance(state, str | os.PathLike):
        raise TypeError(f"ps.check takes a state, not the name {state!r}; for a file, pass ps.load(name)")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(state)):
        raise TypeError("ps.check reads values on the host; call it on a result, outside jit, scan and vmap")
    problems = []
    for node in monitored(state):
        problems += [_overflow_message(*overflow) for overflow in overflows(node)] + node._faults()
    strict = jax.tree.map(
        lambda x: x._must_be_finite() if is_monitored(x) else x, state, is_leaf=is_monitored
    )
    problems += _non_finite(strict)[:3]
    if problems:
        raise SimulationError("\n".join(problems))


def _overflow_message(buffer: Buffer, needed: int) -> str:
    return (
        f"overflow: there is room for {buffer.capacity} {buffer.name} but {needed} were needed, so some were "
        f"dropped; repeat the run with {buffer.maker}(..., {buffer.option}={needed}) or more, or call "
        "ps.rollout outside jit, which makes room by itself"
    )


def _non_finite(state: Any) -> list[str]:
    problems = []
    for path, leaf in jax.tree.leaves_with_path(state):
        if not isinstance(leaf, float | np.ndarray | np.generic | jax.Array):
            continue
        if not jnp.issubdtype(getattr(leaf, "dtype", float), jnp.floating):
            continue
        if (
            _is_remote(leaf) and jnp.isfinite(jnp.asarray(leaf)).all()
        ):  # so that a healthy state is never gathered
            continue
        bad = ~np.isfinite(on_host(leaf))
        if bad.any():
            first = [int(i) for i in np.unravel_index(bad.argmax(), bad.shape)]
            problems.append(
                f"state{jax.tree_util.keystr(path)} is not finite ({bad.sum()} NaN or infinite values, the "
                f"first at {first}); the usual cause is a time step too large for the stiffness"
            )
    return problems

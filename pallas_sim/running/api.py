"""`rollout` checks its arguments, and runs either as part of a traced program or from the host."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim import kernels
from pallas_sim.files import Path, as_path
from pallas_sim.loops import checkpointed_scan
from pallas_sim.running import host
from pallas_sim.running.outputs import InFolder, InMemory, Output, Streamed
from pallas_sim.running.plan import ByIdentity, Plan, split_policy

_MOST_STEPS = 2**31 - 1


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
    progress: bool | None = None,
    output: Path | None = None,
    resume: bool = False,
    on_frame: Callable[[Any], Any] | None = None,
) -> tuple[Any, Any]:
    """Applies `step(state, system)` `steps` times. Returns the final state and `steps // every` frames.

    Outside jit, a buffer that overflows is enlarged and that stretch of the run is repeated, and Ctrl-C
    raises `Interrupted` with the results so far. Inside, call `check` on the result. The memory of a gradient
    grows as the square root of `steps`.

    Args:
        step: a function `step(state, system)` that returns the next state, such as `rigid.step`.
        state: the state to start from: any pytree that `step` takes.
        system: passed to `step` unchanged.
        steps: how many steps to take, up to 2**31 - 1.
        every: steps from one frame to the next. The first frame is the state after `every` steps.
        control: arrays that lead with `steps`, or a policy, `control(state)` or `control(state, t)`.
            Its value at each step becomes `state.ctrl` or, for a state without one, `step`'s third argument.
        record: what a frame holds, as a function of the state; by default all but its working storage.
        truncate: stops gradients from flowing back through the state after each so many steps.
        progress: whether to show a bar; by default after two seconds, in a terminal or a notebook.
        output: a folder for the frames, which then stay on the disk, and for a checkpoint every minute.
        resume: goes on from the checkpoint in `output`, if there is one, until `steps` are done in all.
        on_frame: is called with each frame, as NumPy arrays. Without `output`, no frames are then kept.

    Returns:
        The final state, and the frames, whose arrays lead with an axis of length `steps // every`.
    """
    _check_kinds(step, record, on_frame, progress, resume)
    steps, every = _count("steps", steps, 0), _count("every", every, 1)
    truncate = None if truncate is None else _count("truncate", truncate, 1)
    policy, sequence = split_policy(control) if callable(control) else (None, _sequence(control, steps))
    plan = Plan(ByIdentity(step), policy, ByIdentity(record), every, truncate)
    if isinstance(output, str) and not output:  # as from an unset variable, which would mean this folder
        raise ValueError("output is empty; name a folder for the frames, or pass None to keep them in memory")
    if resume and output is None:
        raise ValueError("resume=True needs output=, the folder that holds the run")
    if kernels.is_tracing():
        if output is not None or on_frame is not None:
            raise TypeError("output= and on_frame= work on the host; call this rollout outside jit and grad")
        return _traced(plan, steps, state, system, sequence)
    sink: Output = InMemory() if on_frame is None else Streamed()
    if output is not None:  # the command brings an Output of its own
        sink = output if isinstance(output, Output) else InFolder(as_path(output), resume)
    return host.Run(plan, steps, system, sequence, sink, on_frame).finish(state, progress)


def _check_kinds(step: Any, record: Any, on_frame: Any, progress: Any, resume: Any) -> None:
    if not callable(step):
        raise TypeError(f"step must be a function such as rigid.step, not {type(step).__name__}")
    for name, function in {"record": record, "on_frame": on_frame}.items():
        if not (function is None or callable(function)):
            raise TypeError(f"{name} must be a function of one argument, but is {function!r}")
    for name, flag in {"progress": progress, "resume": resume}.items():
        if np.ndim(flag) or flag not in (None, True, False):
            raise TypeError(f"{name} must be True or False, but is {flag!r}")


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not (isinstance(value, int | np.integer) and least <= value <= _MOST_STEPS):
        raise ValueError(
            f"{name} is {value!r} but must be a whole number from {least} to 2**31 - 1, and static under jit"
        )
    return int(value)


def _sequence(control: Any, steps: int) -> Any:
    def checked(path: Any, leaf: Any) -> Array:
        name = f"control{jax.tree_util.keystr(path)}"
        if np.shape(leaf)[:1] != (steps,):
            raise ValueError(
                f"{name} has shape {np.shape(leaf)} but must be an array that leads with {steps} steps"
            )
        rows = jnp.asarray(leaf)
        if (
            isinstance(leaf, np.ndarray)
            and leaf.dtype.kind in "iu"
            and (leaf.astype(rows.dtype) != leaf).any()
        ):
            raise ValueError(f"{name} holds integers beyond {rows.dtype}; give floats, or set jax_enable_x64")
        return rows

    return jax.tree.map_with_path(checked, control)


def _traced(plan: Plan, steps: int, state: Any, system: Any, sequence: Any) -> tuple[Any, Any]:
    def stretch(state: Any, k: Array) -> tuple[Any, Any]:
        state = plan.advance(state, system, sequence, k * plan.every, plan.every)
        return state, plan.frame(state, system)

    state, frames = checkpointed_scan(stretch, state, steps // plan.every)
    if rest := steps % plan.every:
        state = plan.advance(state, system, sequence, jnp.int32(steps - rest), rest)
    return state, frames

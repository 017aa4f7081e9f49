"""A rollout outside jit: stretches of a fraction of a second, between which the host looks at the state."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import health
from pallas_sim.convert import to_numpy
from pallas_sim.hosts import agreed
from pallas_sim.kernels import bytes_of, flatten, require_memory
from pallas_sim.running.outputs import Output
from pallas_sim.running.plan import ByIdentity, Plan
from pallas_sim.running.watching import Interrupted, Progress, deferred

_SECONDS = 0.4  # that a stretch should take
_SHORTEST = 16  # steps in a stretch: a call of the granular step costs a few steps more, to sort its grains
_GROWTH = 32  # from one stretch to the next, at most
_OUTPUT_SECONDS = 0.4  # that the output of its frames should take; at twice that, it is cut short

OnFrame = Callable[[Any], Any]


class Run:
    def __init__(
        self, plan: Plan, steps: int, system: Any, sequence: Any, output: Output, on_frame: OnFrame | None
    ) -> None:
        self.plan = plan
        self.steps = steps
        self.system = system
        self.sequence = sequence
        self.output = output
        self.on_frame = on_frame

    def finish(self, state: Any, progress: bool | None) -> tuple[Any, Any]:
        if any(map(health.overflows, health.monitored(state))):
            health.check(state)  # the damage was done before this run
        self._begin(self._strongly_typed(state))
        with (
            deferred(self.output.signals) as asked,
            contextlib.closing(Progress(self.steps, progress)) as bar,
        ):
            while self.done < self.steps and not asked.is_set():
                self._compile()
                bar.show(self.done)
                self._stretch()
                if self.output.has_ended(self.state, self.done):
                    break
            bar.show(self.done)
            self.output.keep(self.state, self.done)
            frames = self.output.frames(self.buffer, self.done // self.plan.every)
        if asked.is_set():
            message = f"The rollout stopped after {self.done:,} of {self.steps:,} steps. {self.output.hint}"
            raise Interrupted(message, self.state, frames, self.done)
        return self.state, frames

    def _strongly_typed(self, state: Any) -> Any:
        """As a loop would make it, before any frame."""
        if not any(jax.typeof(x).weak_type for x in jax.tree.leaves(state)):
            return state
        one_step = functools.partial(self.plan.advance, count=1)
        after = jax.eval_shape(one_step, state, self.system, self.sequence, np.int32(0))
        return jax.tree.map(lambda x, y: jnp.asarray(x, y.dtype), state, after)

    def _begin(self, state: Any) -> None:
        self.state, self.done = self.output.start(state, self.system, self.steps, self.plan.every)
        self.initial, self.length = self.state, _SHORTEST
        self.frames_at_once = _SHORTEST
        self.is_compiled = self.output.keeps_buffer and self.steps <= _SHORTEST  # or nobody needs its time
        self.form = jax.eval_shape(self.plan.frame, self.state, self.system)
        self.rows = self.output.rows(self.form, self.steps // self.plan.every)
        cure = "raise `every`, record less with `record`, or stream them with output= or on_frame="
        require_memory(self.rows * bytes_of(self.form), f"{self.rows:,} frames", cure)
        leaves = jax.tree.leaves(self.state)
        if any(isinstance(x, jax.Array) and len(x.sharding.device_set) > 1 for x in leaves):
            self.buffer = _repeated_frame(self.plan, self.rows, self.state, self.system)
        else:
            self.buffer = jax.tree.map(lambda x: jnp.zeros((self.rows, *x.shape), x.dtype), self.form)
        self.output.take(self.buffer, *[self.done // self.plan.every] * 2)

    def _compile(self) -> None:
        """By a stretch of no steps, so that the times of the others are those of their steps."""
        if not self.is_compiled:
            self._attempt(self.done)
            self.is_compiled = True

    def _stretch(self) -> None:
        every = self.plan.every
        stop = min(self.done + self.length, self.steps)
        if not self.output.keeps_buffer:
            stop = min(stop, (self.done // every + min(self.rows, self.frames_at_once)) * every)
        after, seconds = self._attempt(stop)
        if (roomier := health.grown(self.state, after)) is not None:
            self._make_room(roomier, after)
        elif self.done or not self._tune(stop, seconds):
            fitting = int((stop - self.done) * min(_SECONDS / seconds, _GROWTH))
            self.length = max(fitting, _SHORTEST)
            delivered = self._deliver(stop)
            if delivered < stop:  # the state must not run ahead of the frames
                stop, after = delivered, self._attempt(delivered)[0]
            self.state, self.done = after, stop
            self.output.reached(after, stop, seconds)

    def _deliver(self, stop: int) -> int:
        """Hands over the frames of a stretch, as far as time allows. Returns the step that this reached."""
        began = time.perf_counter()
        first, last = self.done // self.plan.every, stop // self.plan.every
        end = first + self._announce(last - first)
        self.output.take(self.buffer, first, end)
        if end > first:
            seconds = agreed(time.perf_counter() - began + 1e-9)
            self.frames_at_once = max(int((end - first) * min(_OUTPUT_SECONDS / seconds, _GROWTH)), 1)
        return stop if end == last else end * self.plan.every

    def _announce(self, count: int) -> int:
        """Calls `on_frame` with the buffer's first frames, and returns how many it took in time."""
        if not (self.on_frame and count):
            return count
        deadline = time.perf_counter() + 2 * _OUTPUT_SECONDS
        is_alone = jax.process_count() == 1  # several hosts must all stop at the same step
        leaves, tree = flatten(to_numpy(self.buffer))
        for k in range(count):
            # Copies, because the buffer is used again and the function may keep what it gets.
            self.on_frame(tree.unflatten([np.array(x[k]) for x in leaves]))
            if is_alone and time.perf_counter() > deadline:
                return k + 1
        return count

    def _attempt(self, stop: int) -> tuple[Any, float]:
        """The state at step `stop` or at an overflow before it, and the seconds that this took."""
        began, kept = time.perf_counter(), self.output.keeps_buffer
        span = np.array([self.done, stop, 0 if kept else self.done // self.plan.every], np.int32)
        has_tail = kept and self.steps % self.plan.every > 0
        after, self.buffer = _fill(
            self.plan, has_tail, self.buffer, self.state, self.system, self.sequence, span
        )
        jax.block_until_ready(after)
        return after, agreed(time.perf_counter() - began + 1e-9)

    def _make_room(self, roomier: Any, overflowed: Any) -> None:
        if jax.eval_shape(self.plan.frame, roomier, self.system) == self.form:
            self.state, self.length, self.is_compiled = roomier, max(self.length // 4, _SHORTEST), False
        elif self.output.keeps_buffer:  # the frames hold what overflowed, so all of them need its new size
            self._begin(health.grown(self.initial, overflowed))
        else:
            raise ValueError("a buffer must grow, but streamed frames hold it; leave it out of `record`")

    def _tune(self, stop: int, seconds: float) -> bool:
        """Takes the fastest form of a built-in step, if the run is long enough to look for that.

        Forms may round differently, so the choice comes before the first step is kept, and never on resuming.
        """
        step, args = self.plan.inner, (self.state, self.system)
        forms: Any = getattr(step, "_dispatcher", None)
        if self.plan.form or not forms or getattr(step, "_repeats", None) is not step:
            return False
        if stop == self.steps or not forms.would_tune(seconds * self.steps / stop, *args):
            return False
        overhead = self._attempt(0)[1]
        if not forms.tune_within(max(seconds - overhead, seconds / 10) * self.steps / stop, *args):
            return False
        self.plan = dataclasses.replace(self.plan, step=ByIdentity(step), form=forms.chosen(*args))
        self.is_compiled = False
        return True


@functools.partial(jax.jit, static_argnums=(0, 1))
def _repeated_frame(plan: Plan, rows: int, state: Any, system: Any) -> Any:
    """Room for the frames, on the devices that will make them."""
    return jax.tree.map(lambda x: lax.broadcast(x, (rows,)), plan.frame(state, system))


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _fill(
    plan: Plan, has_tail: bool, buffer: Any, state: Any, system: Any, sequence: Any, span: Array
) -> Any:
    """Steps from `start` to `stop`, or to an overflow. The buffer's first row is for frame number `first`."""
    start, stop, first = span

    def going(carry: Any) -> Array:
        fits = [
            (b.needed <= b.capacity).all() for node in health.monitored(carry[1]) for b in node._buffers()
        ]
        return functools.reduce(jnp.logical_and, fits, carry[0] < stop)

    def to_next_frame(carry: Any) -> Any:
        t, state, buffer = carry
        count = 1 if plan.every == 1 else jnp.minimum(stop - t, plan.every - t % plan.every)
        state = plan.advance(state, system, sequence, t, count)
        put = functools.partial(_with_row, t // plan.every - first, has_tail)
        return t + count, state, jax.tree.map(put, buffer, plan.frame(state, system))

    return lax.while_loop(going, to_next_frame, (start, state, buffer))[1:]


def _with_row(k: Array, has_tail: bool, rows: Array, x: Any) -> Array:
    """A row that is written early is written again in time. The steps after the last frame have no row."""
    if not len(rows):
        return rows
    row = jnp.asarray(x, rows.dtype)
    if has_tail:
        row = lax.select(k < len(rows), row, lax.dynamic_index_in_dim(rows, k, keepdims=False))
    return lax.dynamic_update_index_in_dim(rows, row, k, 0)

"""The samples that delayed actuators and sensors keep in `State.history`.

Each has a buffer as in MuJoCo: the time of its last tick, a cursor, the samples' times, and their values. But
the oldest sample always comes first, and times count in steps from now. They are whole numbers then, so that
no rounding of the clock can make a sample early or late.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.vectors import ratio
from pallas_sim.kernels import Index, indexed, loop, loop_used, over, over_numbered, when
from pallas_sim.rigid.model.records import HistoryBuffer, HistoryEntry
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import HistoryTables

_LINEAR, _CUBIC = 1, 2  # MuJoCo's interp


def _tables(system: System) -> HistoryTables:
    assert system.topology.history is not None
    return system.topology.history


def _slack(like: Array) -> float:
    """In steps. Times that are closer than this are the same."""
    return 1e-3 if like.dtype == np.float32 else 1e-7


def _period(interval: Array, timestep: Array) -> Array:
    """In steps. A period that is meant to be a round number of them becomes one, so that it cannot drift."""
    steps = lax.stop_gradient(interval / timestep)
    nearest = jnp.floor(64 * steps + 0.5) / 64
    return jnp.where(abs(steps - nearest) <= 4 * jnp.finfo(steps.dtype).eps * steps, nearest, steps)


def initial_history(system: System) -> Array:
    """Zeros at the times that MuJoCo gives them. This runs outside the kernel, on any batch of leaves."""
    assert system.sensor_interval is not None
    entries = _tables(system).entries.columns
    padding = [(0, 0)] * (system.sensor_interval.ndim - 2) + [(0, 1), (0, 0)]  # a last row for the actuators
    intervals = jnp.pad(system.sensor_interval, padding)[..., np.asarray(entries.sensor), :]
    period, phase, timestep = jnp.broadcast_arrays(
        intervals[..., 0], intervals[..., 1], system.opt.timestep.reshape(*system.opt.timestep.shape, 1)
    )
    period = jnp.where(period > 0, _period(period, timestep), 1)
    tick = jnp.where(phase != 0, lax.stop_gradient(phase / timestep), -period)
    is_tick, is_time, rank = (
        np.broadcast_to(x, tick.shape) for x in (entries.is_tick, entries.is_time, entries.rank)
    )
    rank = rank.astype(tick.dtype)
    times = jnp.ceil(tick - rank * period - _slack(tick))
    return jnp.where(is_tick != 0, tick, jnp.where(is_time != 0, times, rank))


def aged(system: System, history: Array | None, steps: Array) -> Array | None:
    """As it is seen so much later."""
    return (
        None
        if history is None
        else history - steps * _tables(system).entries.columns.is_time.astype(history.dtype)
    )


class _Blend(NamedTuple):
    """A value between samples, as a weighted sum of the four around it."""

    samples: tuple[Index, ...]
    weights: tuple[Array, ...]


def _blend(history: Array, buffer: HistoryBuffer, time: Array) -> _Blend:
    """Beyond its ends a buffer is constant. The cubic is Catmull and Rom's, and starts and ends level."""
    held, latest = indexed(lax.stop_gradient((history, time + _slack(time))))
    passed = loop(0, buffer.samples, lambda k, n: n + (held[buffer.address + 2 + k] <= latest), jnp.int32(0))
    samples = tuple(jnp.clip(passed + k, 0, buffer.samples - 1) for k in (-2, -1, 0, 1))
    before, start, stop, after = (held[buffer.address + 2 + k] for k in samples)
    x = jnp.where(buffer.interp >= _LINEAR, ratio(time - start, stop - start), 0)
    is_cubic = buffer.interp == _CUBIC
    rise = jnp.where(is_cubic, x * x * (3 - 2 * x), x)
    leaving = jnp.where(is_cubic & (before < start), x * (1 - x) ** 2 * ratio(stop - start, stop - before), 0)
    arriving = jnp.where(is_cubic & (after > stop), x * x * (x - 1) * ratio(stop - start, after - start), 0)
    return _Blend(samples=samples, weights=(-leaving, 1 - rise - arriving, rise + leaving, arriving))


def _recall(
    system: System, history: Array, buffer: HistoryBuffer, delay: Array, widest: int
) -> Callable[[Array], Array]:
    """A function that puts the buffer's value of `delay` seconds ago in its place in an array."""

    def update(values: Array) -> Array:
        samples, weights = _blend(history, buffer, -delay / system.opt.timestep)

        def mix(k: Index, values: Array) -> Array:
            first = buffer.address + 2 + buffer.samples + k
            mixed = sum(
                weight * history[first + sample * buffer.size] for sample, weight in zip(samples, weights)
            )
            return values.at[buffer.target + k].set(mixed)

        return loop_used(buffer.size, widest, mix, values)

    return update


def delayed_controls(system: System, history: Array | None, ctrl: Array) -> Array:
    if history is None:
        return ctrl

    def read(buffer: HistoryBuffer, ctrl: Array) -> Array:
        assert system.actuator_delay is not None
        delay = system.actuator_delay[buffer.element]
        return when(delay > 0, _recall(system, history, buffer, delay, 1), ctrl)

    return over(_tables(system).actuators, read, ctrl)


def _sensor_period(system: System, buffer: HistoryBuffer) -> Array:
    assert system.sensor_interval is not None
    return _period(system.sensor_interval[buffer.element, 0], system.opt.timestep)


def _is_due(system: System, history: Array, buffer: HistoryBuffer) -> Array:
    """Whether a sensor takes a sample now."""
    period = _sensor_period(system, buffer)
    return (period <= 0) | (history[buffer.address] + period <= _slack(period))


def delayed_readings(system: System, history: Array | None, fresh: Array) -> Array:
    """sensordata, from what the sensors would read without delays and intervals."""
    if history is None:
        return fresh
    buffers = _tables(system).sensors

    def read(buffer: HistoryBuffer, values: Array) -> Array:
        assert system.sensor_delay is not None
        delay = system.sensor_delay[buffer.element]
        recall = _recall(system, history, buffer, delay, int(buffers.columns.size.max()))
        return when((delay > 0) | ~_is_due(system, history, buffer), recall, values)

    return over(buffers, read, fresh)


def next_history(system: System, history: Array | None, ctrl: Array, fresh: Array | None) -> Array | None:
    """One step later. Each buffer that is due drops its oldest sample for the present one."""
    if history is None or fresh is None:
        return None
    tables = _tables(system)
    pool = indexed(jnp.concatenate([history, ctrl, fresh, jnp.zeros(1, ctrl.dtype)]))

    def tick(buffer: HistoryBuffer, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        is_due, later = carry
        period, due = _sensor_period(system, buffer), _is_due(system, history, buffer)
        last = history[buffer.address] + jnp.where(due, period, 0) - 1
        return is_due.at[buffer.element].set(due), later.at[buffer.address].set(
            jnp.where(period > 0, last, -1)
        )

    is_due, later = over(tables.sensors, tick, (jnp.ones(len(system.sensor_cutoff) + 1, jnp.int32), history))

    def shift(k: Index, entry: HistoryEntry, later: Array) -> Array:
        value = jnp.where(is_due[entry.sensor] != 0, pool[entry.source], history[k])
        value -= entry.is_time.astype(value.dtype)
        return later.at[k].set(jnp.where(entry.is_tick != 0, later[k], value))

    return over_numbered(tables.entries, shift, later)

"""One environment's history in MuJoCo's form and in a State's, for arrays of NumPy or of JAX.

A `model` is anything with MuJoCo's index arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def in_seconds(model: Any, history: Any, time: Any, timestep: Any) -> Any:
    """MuJoCo's form, whose times are those of the clock."""
    xp = jnp if isinstance(history, jax.Array) else np
    return xp.where(_is_time(model), time + history * timestep, history)


def in_steps(model: Any, history: Any, time: Any, timestep: Any) -> Any:
    """MuJoCo's rings with the oldest sample first, and with times in steps from now."""
    if len(history) != model.nhistory:
        raise ValueError(f"data.history has {len(history)} numbers, but this system's has {model.nhistory}")
    xp = jnp if isinstance(history, jax.Array) else np
    parts = []
    for address, count, size in sorted(_buffers(model)):
        tick, cursor, times, values = xp.split(
            history[address : address + 2 + count * (1 + size)], [1, 2, 2 + count]
        )
        order = (cursor.astype(int) + 1 + np.arange(count)) % count
        last = xp.full_like(cursor, count - 1)
        parts += [tick, last, times[order], values.reshape(count, size)[order].ravel()]
    history = xp.concatenate(parts)
    steps = (history - time) / timestep
    rounding = 1e-6 * (1 + abs(steps)) + 4 * np.finfo(history.dtype).eps * abs(time) / timestep
    steps = xp.where(abs(steps - steps.round()) < rounding, steps.round(), steps)
    return xp.where(_is_time(model), steps, history)


def _buffers(model: Any) -> list[tuple[int, int, int]]:
    """Of each in the history: its address, its number of samples, and their size."""
    addresses = np.concatenate([model.actuator_historyadr, model.sensor_historyadr])
    counts = np.concatenate([model.actuator_history, model.sensor_history])[:, 0]
    sizes = np.concatenate([np.ones(model.nu, int), model.sensor_dim])
    return [buffer for buffer in zip(addresses.tolist(), counts.tolist(), sizes.tolist()) if buffer[1] > 0]


def _is_time(model: Any) -> np.ndarray:
    """A mask of each buffer's last tick and of its samples' times."""
    mask = np.zeros(model.nhistory, bool)
    for address, count, _ in _buffers(model):
        mask[address + np.r_[0, 2 : 2 + count]] = True
    return mask

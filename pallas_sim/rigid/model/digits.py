"""The digits of a state's `time` and `qpos` that float32 has no room for.

Beside each such field the state keeps its parts, an array with a last axis of two: the value as it was last
stored, and the remainder that rounding took from it. A remainder counts only while the field still has that
value. So users may change the field in any way, and the entries that they leave alone keep their digits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_sim.geometry.twofold import Twofold


def joined(value: Array, parts: Array) -> Twofold:
    """The field with its remainder, which has no derivative. A field in float64 needs none."""
    if value.dtype != np.float32:
        return Twofold(value)
    high = parts[..., 0]
    low = parts[..., 1]
    # The second test fails if a tree.map has changed the parts along with the field.
    belongs = (high == value) & (high + low == high)
    return Twofold(value, lax.stop_gradient(jnp.where(belongs, low, 0)))


def in_float64(value: np.ndarray, parts: np.ndarray) -> np.ndarray:
    """All the digits of a field, on the host. It may be in float64 already, as it was given to `replace`."""
    if parts.dtype != np.float32 or parts.shape != (*value.shape, 2):
        return value
    rounded = value.astype(np.float32)
    return np.where(value == rounded, joined(jnp.asarray(rounded), jnp.asarray(parts)).on_host(), value)


def as_fields(time: Twofold, qpos: Twofold) -> dict[str, Array]:
    """The four fields of a State that hold these."""
    return {"time": time.high, "qpos": qpos.high, "_time_parts": _parts(time), "_qpos_parts": _parts(qpos)}


def _parts(number: Twofold) -> Array:
    if number.low is None:
        return jnp.zeros((*number.high.shape, 2), number.high.dtype)
    return lax.stop_gradient(jnp.stack([number.high, number.low], axis=-1))


def with_digits_of(value: ArrayLike, parts: Array) -> Array:
    """The parts, with the remainders of `value` if that is float64 on the host, which JAX will round."""
    is_on_host = all(isinstance(x, float | int | np.ndarray) for x in jax.tree.leaves(value))
    if not is_on_host or getattr(parts, "dtype", None) != np.float32:
        return parts
    exact = np.asarray(value)
    if exact.dtype != np.float64 or (*exact.shape, 2) != parts.shape[-1 - exact.ndim :]:
        return parts
    with np.errstate(over="ignore", invalid="ignore"):
        high = exact.astype(np.float32)
        low = (exact - high).astype(np.float32)
    # An entry that has merely been to NumPy and back has no remainder of its own, and keeps the one it had.
    is_finer = np.isfinite(low) & (low != 0)
    if not is_finer.any():
        return parts
    finer = np.broadcast_to(np.stack([high, low], axis=-1), parts.shape)
    return jnp.where(np.broadcast_to(is_finer[..., None], parts.shape), finer, parts)

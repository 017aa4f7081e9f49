"""How a record keeps the digits that float32 rounds off its fields, while those stay plain arrays."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_sim import checks
from pallas_sim.geometry.twofold import Twofold

Lows = dict[str, Array]


def in_two_parts(name: str, value: Any, dtype: DTypeLike = float) -> Twofold:
    """What a user gave for `name`, with all the digits of Python's and NumPy's float64."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if isinstance(value, Twofold):
        return value.astype(dtype)
    high = checks.numbers(name, value, dtype)
    if dtype != np.float32:
        return Twofold(high)
    if isinstance(value, Array):
        return Twofold(value if value.dtype == np.float64 else high).astype(dtype)
    # A list may hold traced numbers beside Python's.
    known = jax.tree.map(lambda x: np.zeros(x.shape) if isinstance(x, jax.core.Tracer) else x, value)
    exact = np.asarray(known, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        low = np.nan_to_num(exact - exact.astype(np.float32), posinf=0, neginf=0)
    return Twofold(high, jnp.asarray(low, dtype))


@jax.jit
def _kept(new: Twofold, old: Twofold) -> Array:
    """An element that is given back as it was shown has not been changed, and keeps its hidden digits."""
    assert new.low is not None and old.low is not None
    return jnp.where((new.high == old.high) & (new.low == 0), old.low, new.low)


@jax.jit
def _plausible(number: Twofold) -> Array:
    """The low part, where it is small enough to be what rounding took off the high one."""
    assert number.low is not None
    is_small = jnp.abs(number.low) <= 2 * np.finfo(np.float32).eps * jnp.abs(number.high)
    return jnp.where(is_small, number.low, 0)


class Precise:
    """For a record whose last field, `_low`, has the low part of some others by name; None in float64."""

    _low: Lows | None

    def _precise_fields(self) -> tuple[str, ...]:
        raise NotImplementedError

    def _precise(self, name: str) -> Twofold:
        low = (self._low or {}).get(name)
        return Twofold(getattr(self, name), lax.stop_gradient(low) if isinstance(low, Array) else low)

    def _as_given(self, name: str) -> Twofold:
        """`_precise`, for a user's record: `dataclasses.replace` leaves the low part of the old value."""
        number = self._precise(name)
        is_float32 = getattr(number.high, "dtype", None) == np.float32
        if number.low is None or not is_float32 or number.low.shape != number.high.shape:
            return Twofold(number.high)
        return Twofold(number.high, _plausible(number))

    def _with_precise(self, **numbers: Twofold | None) -> Self:
        """With these fields set, both parts."""
        highs = {name: x and x.high for name, x in numbers.items()}
        lows = (self._low or {}) | {name: x and x.low for name, x in numbers.items()}
        lows = {name: low for name, low in sorted(lows.items()) if low is not None}
        return dataclasses.replace(self, **highs, _low=lows or None)  # type: ignore[type-var]

    def _in_precision(self, dtype: DTypeLike) -> Self:
        return self._with_precise(
            **{name: self._as_given(name).astype(dtype) for name in self._precise_fields()}
        )

    def _completed(self) -> Self:
        """With zeros for the low parts that float32 fields lack, as they do in an older file."""
        lows: dict[str, Any] = dict(self._low or {})
        for name in self._precise_fields():
            high = getattr(self, name)
            if name not in lows and getattr(high, "dtype", None) == np.float32:
                lows[name] = (
                    jnp.zeros_like(high) if isinstance(high, Array) else np.zeros(high.shape, high.dtype)
                )
        return dataclasses.replace(self, _low=dict(sorted(lows.items())) or None)  # type: ignore[type-var]

    def _replaced(self, **changes: Any) -> Self:
        """`replace`, where the new values of precise fields are a user's input."""
        given = {name: changes.pop(name) for name in self._precise_fields() if name in changes}
        others = {
            name: x for name, x in given.items() if not isinstance(x, Array | np.ndarray | list | tuple)
        }
        numbers = {name: self._succeeding(name, x) for name, x in given.items() if name not in others}
        changed = dataclasses.replace(self, **changes, **others)  # type: ignore[type-var]
        return changed._with_precise(**numbers) if numbers else changed

    def _succeeding(self, name: str, value: Any) -> Twofold:
        old = self._precise(name)
        new = in_two_parts(name, value, getattr(old.high, "dtype", float))
        if new.low is None or not isinstance(old.low, Array | np.ndarray):
            return new
        if new.high.ndim > old.low.ndim:  # a batch for this field alone, which `in_axes` will name
            return Twofold(new.high, jnp.zeros_like(old.low))
        return Twofold(new.high, _kept(new, old)) if new.high.shape == old.low.shape else new

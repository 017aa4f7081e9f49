"""Strided views of flat memory. Every access through one stays inside its array."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.errors import Unsupported
from pallas_sim.kernels.base.flat import Memory

Guard = Callable[[Any], Any]


def _all(*conditions: Any) -> Any:
    present = [condition for condition in conditions if condition is not None]
    return functools.reduce(jnp.logical_and, present) if present else None


def _int32(index: Any) -> Any:
    return index.astype(jnp.int32) if isinstance(index, jax.Array) else np.asarray(index, np.int32)[()]


@dataclasses.dataclass(frozen=True)
class Axis:
    size: int
    stride: int
    guard: Guard | None = None  # which positions exist, where some may not

    def exists(self, position: Any) -> Any:
        return self.guard(position) if self.guard else None

    def sliced(self, start: Any, size: int, step: int, inside: bool) -> "Axis":
        """`inside` promises that the slice lies within this axis."""

        def guard(i: Any) -> Any:
            position = start + i * np.int32(step)
            return _all(self.exists(position), None if inside else (position >= 0) & (position < self.size))

        return Axis(size, self.stride * step, None if inside and not self.guard else guard)


@dataclasses.dataclass(frozen=True)
class Window:
    """Position p is at `origin + sum(p * strides) + lookup[p]`, where `lookup` spans `lookup_axes`."""

    memory: Memory
    dtype: Any
    axes: tuple[Axis, ...]
    origin: Any = np.int32(0)  # noqa: RUF009
    lookup: Any = None
    lookup_axes: tuple[int, ...] = ()
    exists: Any = None  # a scalar, or of the shape of `lookup`
    in_range: Any = None  # the same; false where an index was clamped, so that a write is dropped

    @classmethod
    def whole(cls, memory: Memory, shape: Sequence[int], dtype: Any) -> "Window":
        return cls(
            memory, dtype, tuple(Axis(size, math.prod(shape[k + 1 :])) for k, size in enumerate(shape))
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes)

    def indexed(self, indices: Sequence[Any], inside: bool = False, wrap: bool = True) -> "Window":
        """NumPy indexing with one `compat.Slice` or integer array for each axis."""
        if self.lookup is not None:
            raise Unsupported("a view of a ref that was already indexed with an array")
        window, axes, places = self, [], []
        for k, (axis, index) in enumerate(zip(self.axes, indices, strict=True)):
            if isinstance(index, compat.Slice):
                start, size = _int32(index.start), index.size
                if isinstance(size, jax.Array):
                    raise Unsupported("a slice whose size is not known when the kernel is traced")
                known = (
                    not isinstance(start, jax.Array)
                    and 0 <= start <= axis.size - (size - 1) * index.stride - 1
                )
                axes.append(axis.sliced(start, size, index.stride, inside or bool(known)))
                window = dataclasses.replace(window, origin=window.origin + start * np.int32(axis.stride))
            else:
                window = window._picked(axis, index, wrap)
                places.append(k)
        extent = np.shape(window.lookup)
        first = places[0] if places and places[-1] - places[0] == len(places) - 1 else 0
        axes[first:first] = [Axis(size, 0) for size in extent]
        return dataclasses.replace(
            window, axes=tuple(axes), lookup_axes=tuple(range(first, first + len(extent)))
        )

    def _picked(self, axis: Axis, index: Any, wrap: bool) -> "Window":
        xp: Any = jnp if isinstance(index, jax.Array) else np
        index = xp.where(index < 0, index + axis.size, index) if wrap else index
        position = _int32(xp.minimum(xp.maximum(index, 0), axis.size - 1))
        in_range = position == index
        in_range = None if xp is np and in_range.all() else in_range
        step = position * np.int32(axis.stride)
        lookup, origin = self.lookup, self.origin
        if np.shape(step):
            lookup = step if lookup is None else lookup + step
        else:
            origin = origin + step
        exists, in_range = _all(self.exists, axis.exists(position)), _all(self.in_range, in_range)
        return dataclasses.replace(self, origin=origin, lookup=lookup, exists=exists, in_range=in_range)

    def _spread(self, x: Any) -> Any:
        return (
            None
            if x is None
            else lax.broadcast_in_dim(x, self.shape, self.lookup_axes if np.shape(x) else ())
        )

    def _addresses(self, mask: Any, adjacent: bool = True) -> tuple[Any, Any]:
        """An index and a mask for `Memory`."""
        iotas = [lax.broadcasted_iota(jnp.int32, self.shape, k) for k in range(len(self.axes))]
        mask = None if mask is None else jnp.broadcast_to(mask, self.shape)
        mask = _all(mask, self._spread(self.exists), *(axis.exists(i) for axis, i in zip(self.axes, iotas)))
        if adjacent and [axis.stride for axis in self.axes] == [1]:
            return self.origin, mask
        steps = [i * np.int32(axis.stride) for axis, i in zip(self.axes, iotas) if axis.stride]
        return sum([*steps, *([] if self.lookup is None else [self._spread(self.lookup)])], self.origin), mask

    def read(self, mask: Any = None, other: Any = None) -> jax.Array:
        if not math.prod(self.shape):
            return jnp.zeros(self.shape, self.dtype)
        index, mask = self._addresses(mask)
        value = self.memory.read(index, 0, self.shape, mask)
        return (
            value
            if mask is None
            else jnp.where(mask, value, jnp.asarray(0 if other is None else other, self.dtype))
        )

    def write(self, value: Any, mask: Any = None, how: str | None = None) -> Any:
        """Stores `value`, or combines it atomically as `how` says and returns the old contents."""
        value = jnp.broadcast_to(jnp.asarray(value, self.dtype), self.shape)
        if not value.size:
            return value
        index, mask = self._addresses(mask, adjacent=how is None)
        mask = _all(mask, self._spread(self.in_range))
        return (
            self.memory.update(how, index, value, mask) if how else self.memory.write(index, 0, value, mask)
        )

"""Numbers in two parts, which give float32 about 46 significant bits on any processor.

Every product taken here is exact, so the results are the same whether or not a compiler fuses it with an
addition. No quotient or root needs to be correctly rounded. Derivatives pass through the high part alone.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from pallas_sim.geometry import vectors
from pallas_sim.geometry.vectors import traced_once
from pallas_sim.pytree import Struct

Operand: TypeAlias = "Twofold | Array | float"
_HALF_BITS = 12  # of float32's 24


class Twofold(Struct):
    """The number `high + low`, of which `high` is the nearest float.

    Without a low part the arithmetic is the ordinary one. That serves float64, and quick estimates.
    """

    high: Array
    low: Array | None = None

    __array_ufunc__ = None  # NumPy then leaves `array * twofold` to this class

    def __getitem__(self, index: Any) -> "Twofold":
        return jax.tree.map(lambda part: part[index], self)

    def __iter__(self) -> Iterator["Twofold"]:
        return (self[k] for k in range(len(self.high)))

    def __neg__(self) -> "Twofold":
        return jax.tree.map(jnp.negative, self)

    def __abs__(self) -> "Twofold":
        return where(self.high < 0, -self, self)

    def __add__(self, other: Operand) -> "Twofold":
        return _sum(self, self._like(other))

    def __sub__(self, other: Operand) -> "Twofold":
        return _sum(self, -self._like(other))

    def __rsub__(self, other: Operand) -> "Twofold":
        return -self + other

    def __mul__(self, other: Operand) -> "Twofold":
        return _product(self, self._like(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def _like(self, other: Operand) -> "Twofold":
        return other if isinstance(other, Twofold) else Twofold(jnp.asarray(other, self.high.dtype))

    def reshape(self, *shape: int) -> "Twofold":
        return jax.tree.map(lambda part: part.reshape(shape), self)

    def scaled(self, factor: Array | float) -> "Twofold":
        """Times a power of two or its negative, which needs no rounding."""
        return jax.tree.map(lambda part: part * factor, self)

    def plus_small(self, increment: Array | np.floating) -> "Twofold":
        """Kahan's sum. It is cheaper than `+`, and as exact if the increment is the smaller term."""
        if self.low is None:
            return Twofold(self.high + increment)
        return _normalized(self.high, self.low + increment)

    def rough(self) -> "Twofold":
        """Without the low part."""
        return Twofold(self.high)

    def astype(self, dtype: DTypeLike) -> "Twofold":
        """With a low part in float32, and without one in float64."""
        high = self.high.astype(dtype)
        if high.dtype != np.float32:
            return Twofold(high if self.low is None else high + self.low.astype(dtype))
        if self.high.dtype != np.float32:
            return Twofold(high, lax.stop_gradient(self.high - high).astype(dtype))
        return Twofold(high, jnp.zeros_like(high) if self.low is None else self.low)

    def on_host(self) -> np.ndarray:
        """All of its digits, in float64."""
        high = np.array(self.high, np.float64)
        return high if self.low is None else high + np.asarray(self.low, np.float64)


def exactly(x: Array) -> Twofold:
    """A number that has no more digits than it shows, ready for arithmetic that keeps them all."""
    return Twofold(x).astype(x.dtype)


def _normalized(large: Array, small: Array) -> Twofold:
    high = large + small
    return Twofold(high, lax.stop_gradient(small - (high - large)))


@traced_once
def _sum(a: Twofold, b: Twofold) -> Twofold:
    high = a.high + b.high
    if a.low is None and b.low is None:
        return Twofold(high)
    # Knuth's form needs no comparison, but XLA simplifies its (x + c) - c to x wherever c is a constant.
    is_first = jnp.abs(a.high) >= jnp.abs(b.high)
    larger = jnp.where(is_first, a.high, b.high)
    smaller = jnp.where(is_first, b.high, a.high)
    lost = lax.stop_gradient(smaller - (high - larger))
    return _normalized(
        high, functools.reduce(operator.add, [x.low for x in (a, b) if x.low is not None], lost)
    )


def _halves(x: Array) -> tuple[Array, Array]:
    """Two numbers of 12 bits that add up to x."""
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), np.int32)
    rounded = (bits + (1 << (_HALF_BITS - 1))) & -(1 << _HALF_BITS)
    head = lax.bitcast_convert_type(rounded, np.float32)
    return head, x - head


@traced_once
def _product(a: Twofold, b: Twofold) -> Twofold:
    """Dekker (1971), A floating-point technique for extending the available precision."""
    if a.low is None and b.low is None:
        return Twofold(a.high * b.high)
    a_head, a_tail = _halves(a.high)
    b_head, b_tail = _halves(b.high)
    leading = _normalized(a_head * b_head, a_head * b_tail + a_tail * b_head)
    assert leading.low is not None
    rest = a_tail * b_tail + leading.low
    for one, other in ((a, b), (b, a)):
        if other.low is not None:
            rest += one.high * other.low
    return _normalized(leading.high, rest)


def where(condition: Array | np.ndarray, yes: Twofold, no: Twofold) -> Twofold:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), yes, no)


def stack(numbers: Sequence[Twofold]) -> Twofold:
    return jax.tree.map(lambda *parts: jnp.stack(parts), *numbers)


def concatenate(tables: Sequence[Twofold]) -> Twofold:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *tables)


@traced_once
def dot(a: Twofold, b: Twofold) -> Twofold:
    return functools.reduce(operator.add, a * b)


@traced_once
def cross(a: Twofold, b: Twofold) -> Twofold:
    def turned(x: Twofold, places: int) -> Twofold:
        return jax.tree.map(lambda part: jnp.roll(part, -places), x)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


def reciprocal(x: Twofold) -> Twofold:
    """One Newton step from the quotient of the high parts."""
    guess = 1 / x.high
    if x.low is None:
        return Twofold(guess)
    return _normalized(guess, lax.stop_gradient(guess * (1 - x * guess).high))


def unit_or(vector: Twofold, otherwise: Array | float) -> tuple[Array, Twofold]:
    """The direction, in one part, and the length. A vector of no length has the direction `otherwise`."""
    direction, guess = vectors.unit_or(vector.high, otherwise)
    if vector.low is None:
        return direction, Twofold(guess)
    excess = dot(vector, vector) - exactly(guess) * guess
    return direction, _normalized(guess, lax.stop_gradient(vectors.ratio(excess.high, 2 * guess)))


def unit(vector: Twofold) -> Twofold:
    """The direction in two parts, or zero for a vector of no length."""
    length = unit_or(vector, 0)[1]
    one = jax.tree.map(jnp.zeros_like, length) + 1
    return vector * reciprocal(where(length.high > 0, length, one))


def rotate(quat: Twofold, vector: Twofold) -> Twofold:
    """By a quaternion (w, x, y, z) of any length. In 2D it must turn about z."""
    scale = reciprocal(dot(quat, quat)).scaled(2)
    if len(vector.high) == 2:
        across = stack([-vector[1], vector[0]]) * quat[3]
        return vector + scale * (quat[0] * across - quat[3] * quat[3] * vector)
    across = cross(quat[1:], vector)
    return vector + scale * (quat[0] * across + cross(quat[1:], across))


def expm1(x: Twofold) -> Twofold:
    """The series of a small fraction of x, which is then doubled until it is x."""
    if x.low is None:
        return Twofold(jnp.expm1(x.high))
    doublings = 8
    small = x.scaled(2.0**-doublings)
    y = small.high
    series = small + (small * small).scaled(0.5) + y**3 * (1 / 6 + y * (1 / 24 + y / 120))
    return lax.fori_loop(0, doublings, lambda _, grown: grown * (grown + 2), series)

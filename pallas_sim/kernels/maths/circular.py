"""sin, cos and tan, which write their argument as k π/2 + r with |r| ≤ π/4, and their inverses."""

import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

from jax import Array, lax

from pallas_sim.kernels.maths import fits
from pallas_sim.kernels.maths import floats as fl

_LARGEST_SQUARE = 0.64  # of r, with room for a k that was rounded the wrong way
_HALF_PI = Fraction(fits.PI) / 2


def _sin_tail(z: Decimal) -> Decimal:
    """(sin r - r) / r³ at r² = z. The other tails are alike."""
    return -fits.series(lambda k: -z / ((2 * k + 2) * (2 * k + 3))) / 6


def _cos_tail(z: Decimal) -> Decimal:
    return -fits.series(lambda k: -z / ((2 * k + 1) * (2 * k + 2))) / 2


def _tan_tail(z: Decimal) -> Decimal:
    return (_sin_tail(z) - _cos_tail(z)) / (1 + z * _cos_tail(z))


def _asin_tail(z: Decimal) -> Decimal:
    return (fits.asin_ratio(z) - 1) / z


def _atan_tail(z: Decimal) -> Decimal:
    return (fits.asin_ratio(z / (1 + z)) / (1 + z).sqrt() - 1) / z


def _odd_terms(tail: fits.Exact, r: Array, largest_square: float) -> tuple[Array, Array, Array]:
    """The function is the product of the first two, plus the third."""
    z = r * r
    return r * z, fl.approximate(tail, z, 0, largest_square, 0.25 / largest_square), r


def _odd(tail: fits.Exact, r: Array, largest_square: float) -> Array:
    return fl.mad(*_odd_terms(tail, r, largest_square))


def _reduced(a: Array) -> tuple[Array, Array]:
    n, k = fl.nearest(a, 2 / math.pi)
    for piece in fits.pieces(_HALF_PI, *[fl.digits(a)] * 3):
        a = fl.fma(n, -piece, a)
    return k, a


def _unless_huge(x: Array, slow: Callable[[Array], Array], usual: Array) -> Array:
    """Three pieces of π/2 are enough only for so many turns."""
    hard = (abs(x) > 2.0 ** (fl.digits(x) - 7)) & (abs(x) < math.inf)
    return fl.rarely(hard, lambda: slow(x), usual)


def _sine(k: Array, r: Array) -> Array:
    cosine = fl.mad(r * r, fl.approximate(_cos_tail, r * r, 0, _LARGEST_SQUARE, 0.25), 1)
    size = fl.choose(k & 1 == 0, _odd(_sin_tail, r, _LARGEST_SQUARE), cosine)
    return fl.flipped(size, k << (8 * k.dtype.itemsize - 2))


def sin(x: Array) -> Array:
    return _unless_huge(x, lax.sin, fl.flipped(_sine(*_reduced(abs(x))), fl.bits(x)))


def cos(x: Array) -> Array:
    k, r = _reduced(abs(x))
    return _unless_huge(x, lax.cos, _sine(k + 1, r))


def tan(x: Array) -> Array:
    k, r = _reduced(abs(x))
    slope = _odd(_tan_tail, r, _LARGEST_SQUARE)
    return _unless_huge(x, lax.tan, fl.flipped(fl.choose(k & 1 == 0, slope, -1 / slope), fl.bits(x)))


def _quarter_turns_less(turns: int, angle: Array) -> Array:
    first, second = fits.pieces(turns * _HALF_PI, fl.digits(angle), fl.digits(angle))
    return (first - angle) + second


def _complement(cube: Array, series: Array, r: Array) -> Array:
    """π/2 less an angle in `_odd_terms`. To round the angle first would cost up to a unit."""
    first, second = fits.pieces(_HALF_PI, fl.digits(r), fl.digits(r))
    return (first - r) + fl.mad(-cube, series, second)


def _small_asin(a: Array) -> tuple[Array, Array, Array]:
    """The terms of asin a up to ½, and from there of half of acos a."""
    return _odd_terms(_asin_tail, fl.choose(a <= 0.5, a, lax.sqrt(fl.mad(a, -0.5, 0.5))), 0.25)


def asin(x: Array) -> Array:
    cube, series, r = _small_asin(abs(x))
    outer = _complement(cube + cube, series, r + r)
    return fl.flipped(fl.choose(abs(x) <= 0.5, fl.mad(cube, series, r), outer), fl.bits(x))


def acos(x: Array) -> Array:
    angle = fl.mad(*_small_asin(abs(x)))
    outer = fl.choose(x < 0, _quarter_turns_less(2, angle + angle), angle + angle)
    return fl.choose(abs(x) <= 0.5, _quarter_turns_less(1, fl.flipped(angle, fl.bits(x))), outer)


def _in_quadrant(steep: Array, ratio: Array) -> Array:
    terms = _odd_terms(_atan_tail, ratio, 1)
    return fl.choose(steep, _complement(*terms), fl.mad(*terms))


def atan(x: Array) -> Array:
    a = abs(x)
    return fl.flipped(_in_quadrant(a > 1, fl.choose(a > 1, 1 / a, a)), fl.bits(x))


def atan2(y: Array, x: Array) -> Array:
    a, b = abs(y), abs(x)
    ratio = fl.choose(a > b, b, a) / fl.choose(a > b, a, b)
    ratio = fl.choose(a == b, (a > 0).astype(x.dtype), ratio)  # two zeros, or two infinities
    angle = _in_quadrant(a > b, ratio)
    return fl.flipped(fl.choose(fl.bits(x) < 0, _quarter_turns_less(2, angle), angle), fl.bits(y))

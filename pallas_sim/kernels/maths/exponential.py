"""exp and the functions made from it. Each writes its argument as k ln 2 + r, with |r| ≤ ln 2 / 2."""

import math
from decimal import Decimal

from jax import Array

from pallas_sim.kernels.maths import fits
from pallas_sim.kernels.maths import floats as fl

_LN2 = math.log(2)
_REACH = 0.35


def ln2_pieces(x: Array) -> list[float]:
    """ln 2 as a sum, whose first piece times any exponent is exact."""
    return fits.pieces(fits.LN2, fl.digits(x) - fl.max_exponent(x).bit_length() - 1, fl.digits(x))


def _exp_tail(r: Decimal) -> Decimal:
    return (r.exp() - 1 - r) / (r * r)


def _sinh_tail(z: Decimal) -> Decimal:
    return fits.series(lambda k: z / ((2 * k + 2) * (2 * k + 3))) / 6


def _expm1_near_zero(r: Array, tolerance: float) -> Array:
    return fl.mad(r * r, fl.approximate(_exp_tail, r, -_REACH, _REACH, tolerance), r)


def _reach(x: Array) -> float:
    """Beyond this, even half the exponential has overflowed or underflowed."""
    return (fl.max_exponent(x) + 3) * _LN2


def _reduced(x: Array) -> tuple[Array, Array]:
    n, k = fl.nearest(x, 1 / _LN2)
    first, second = ln2_pieces(x)
    return k, fl.mad(n, -second, fl.mad(n, -first, x))


def exp(x: Array, doublings: int = 0) -> Array:
    k, r = _reduced(fl.clamped(x, -_reach(x), _reach(x)))
    return fl.scaled(1 + _expm1_near_zero(r, 2), k + doublings)


def exp_of_sum(x: Array, small: Array) -> Array:
    """exp(x + small) for |small| < 1, with so little error that exact results come out exactly."""
    small = fl.choose(abs(x) < _reach(x), small, 0)
    x = fl.clamped(x, -_reach(x), _reach(x))
    n, k = fl.nearest(x + small, 1 / _LN2)
    first, second = ln2_pieces(x)
    r, lost = fl.exact_sum(fl.mad(n, -first, x), fl.mad(n, -second, small))
    head, rest = fl.exact_sum(fl.like(x, 1), r)
    tail = fl.approximate(_exp_tail, r, -_REACH, _REACH, 0.25)
    return fl.scaled(head + fl.mad(r * r, tail, fl.mad(lost, head, rest)), k)


def exp2(x: Array) -> Array:
    x = fl.clamped(x, -_reach(x) / _LN2, _reach(x) / _LN2)
    n, k = fl.nearest(x, 1)
    return fl.scaled(1 + _expm1_near_zero((x - n) * _LN2, 2), k)


def expm1(x: Array) -> Array:
    k, r = _reduced(fl.clamped(x, -2 * fl.digits(x) * _LN2, (fl.max_exponent(x) + 1.25) * _LN2))
    half = fl.power_of_two(k - 1)  # 2^k itself may overflow where the result does not
    return fl.choose(abs(x) < fl.epsilon(x) / 2, x, 2 * fl.mad(half, _expm1_near_zero(r, 0.5), half - 0.5))


def sinh(x: Array) -> Array:
    a, z = abs(x), x * x
    half = exp(a, -1)
    near = fl.mad(a * z, fl.approximate(_sinh_tail, z, 0, 1, 0.25), a)
    return fl.flipped(fl.choose(a < 1, near, half - 0.25 / half), fl.bits(x))


def cosh(x: Array) -> Array:
    half = exp(abs(x), -1)
    return half + 0.25 / half


def tanh(x: Array) -> Array:
    k, r = _reduced(2 * fl.at_most(abs(x), fl.digits(x)))
    power = fl.power_of_two(k)
    grown = fl.mad(power, _expm1_near_zero(r, 0.5), power - 1)
    return fl.flipped(grown / (grown + 2), fl.bits(x))

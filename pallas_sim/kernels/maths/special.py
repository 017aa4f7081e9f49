"""erf, erfc and lgamma. They take exp and log as arguments, so that Triton can use them with its own."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from jax import Array, lax

from pallas_sim.kernels.maths import exponential, fits, logarithmic
from pallas_sim.kernels.maths import floats as fl

_ERF_CENTRE = 2
_ERFC_PIVOT = 3
_STIRLING_FROM = 3.25


def _erf_tail(z: Decimal) -> Decimal:
    """erf(x) / x - 1 at x² = z."""
    return 2 / fits.PI.sqrt() * fits.series(lambda k: -z * (2 * k - 1) / (k * (2 * k + 1))) - 1


def _log_scaled_erfc(offset: Decimal) -> Decimal:
    return fits.scaled_erfc(_ERF_CENTRE + offset).ln()


def _flat_erfc(t: Decimal) -> Decimal:
    """(1 + 2x) exp(x²) erfc(x) - 1, which stays between 0 and 0.3, at t = (x - pivot) / (x + pivot)."""
    x = _ERFC_PIVOT * (1 + t) / (1 - t)
    return (1 + 2 * x) * fits.scaled_erfc(x) - 1


def _lgamma_slope(t: Decimal) -> Decimal:
    return fits.log_gamma(2 + t) / t


def _stirling_tail(z: Decimal) -> Decimal:
    """x times what Stirling's formula lacks, at 1 / x² = z."""
    x = 1 / z.sqrt()
    return x * (fits.log_gamma(x) - (x - Decimal("0.5")) * x.ln() + x - (2 * fits.PI).ln() / 2)


def _small_erf(x: Array, reach: float) -> Array:
    tail = fl.approximate(_erf_tail, x * x, 0, reach**2, 0.25)
    # The product with the tail alone underflows for the least numbers.
    return fl.choose(x * x > 0, fl.mad(x, tail, x), x * (2 / math.sqrt(math.pi)))


def erf(x: Array, exp: Callable[[Array], Array] = exponential.exp) -> Array:
    last = math.sqrt(-math.log(fl.epsilon(x)))  # from here on, erf rounds to 1
    a = fl.at_most(abs(x), last)
    exponent = fl.approximate(_log_scaled_erfc, a - _ERF_CENTRE, 1 - _ERF_CENTRE, last - _ERF_CENTRE, 1)
    return fl.flipped(fl.choose(a < 1, _small_erf(a, 1), 1 - exp(fl.mad(a, -a, exponent))), fl.bits(x))


def _pivoted(x: Any) -> Any:
    return (x - _ERFC_PIVOT) / (x + _ERFC_PIVOT)


def erfc(x: Array, exp_of_sum: Callable[[Array, Array], Array] = exponential.exp_of_sum) -> Array:
    last = math.sqrt(-math.log(fl.tiny(x)))  # from here on, erfc underflows
    a = fl.at_most(abs(x), last)
    flat = fl.approximate(_flat_erfc, _pivoted(a), _pivoted(0.5), _pivoted(last), 0.25)
    head, rest = fl.halves(a)
    decay = exp_of_sum(-head * head, -rest * (a + head))
    tail = fl.choose(a >= last, 0, fl.mad(decay, flat, decay) / fl.mad(a, 2, 1))
    return fl.choose(a < 0.5, 1 - _small_erf(x, 0.5), fl.choose(x < 0, 2 - tail, tail))


def positive_lgamma(x: Array, log: Callable[[Array], tuple[Array, Array]]) -> Array:
    """Small arguments are moved next to 2 by Γ(x + 1) = x Γ(x). `log` gives its result in two parts."""
    large, above, below, least = x >= _STIRLING_FROM, x >= 2.25, x < 1.25, x < 0.25
    t = fl.choose(below, fl.choose(least, x, x - 1), fl.choose(above, x - 3, x - 2))
    factor = fl.choose(least, fl.mad(x, x, x), fl.choose(below | large, x, fl.choose(above, x - 1, 1)))
    head, rest = log(factor)
    slope = fl.approximate(_lgamma_slope, t, -0.75, 0.25, 0.05)
    sign = fl.choose(below, -1, fl.like(x, 1))
    small = fl.mad(sign, head, fl.mad(t, slope, sign * rest))
    inverse = 1 / x
    tail = fl.approximate(_stirling_tail, inverse * inverse, 0, _STIRLING_FROM**-2, 0.5)
    stirling = fl.mad(x - 0.5, (head - 1) + rest, fl.mad(inverse, tail, (math.log(2 * math.pi) - 1) / 2))
    return fl.choose(large, stirling, small)


def lgamma(x: Array) -> Array:
    # The reflection formula would cancel at the zeros that lie between the negative integers.
    return fl.rarely(x < 0, lambda: lax.lgamma(x), positive_lgamma(abs(x), logarithmic.long_log))

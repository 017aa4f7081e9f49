"""log and the functions made from it. Each writes its argument as 2^k m, with m between √½ and √2.

Then log m = 2 atanh s, with s = (m - 1) / (m + 1).
"""

import math
from decimal import Decimal
from fractions import Fraction

from jax import Array, lax

from pallas_sim.kernels.maths import fits
from pallas_sim.kernels.maths import floats as fl
from pallas_sim.kernels.maths.exponential import exp_of_sum, ln2_pieces

_LARGEST_SQUARE = 0.0295  # of s


def _from_cube(z: Decimal) -> Decimal:
    """(2 atanh s - 2 s) / s³ at s² = z."""
    return 2 * fits.series(lambda k: z * (2 * k + 1) / (2 * k + 3)) / 3


def _from_fifth(z: Decimal) -> Decimal:
    return (_from_cube(z) - Decimal(2) / 3) / z


def _cube_root(f: Decimal) -> Decimal:
    return ((1 + f).ln() / 3).exp()


def _parts(x: Array) -> tuple[Array, Array]:
    k = (fl.bits(x) - fl.bits_of(math.sqrt(0.5), x)) >> (fl.digits(x) - 1)
    return k, fl.from_bits(fl.bits(x) - (k << (fl.digits(x) - 1)))


def _assembled(k: Array, f: Array) -> Array:
    """k ln 2 + log(1 + f). Since 2 s = f - s f, the rounding of s touches only a small term."""
    n, s = fl.as_float(k), f / (f + 2)
    first, second = ln2_pieces(f)
    rest = fl.mad(s * s, fl.approximate(_from_cube, s * s, 0, _LARGEST_SQUARE, 8), -f)
    return fl.mad(n, first, f + fl.mad(s, rest, n * second))


def _at_the_ends(x: Array, logarithm: Array) -> Array:
    unusual = fl.choose(x < 0, math.nan, fl.choose(x < 1, -math.inf, x))
    return fl.choose((x >= fl.tiny(x)) & (x < math.inf), logarithm, unusual)


def log(x: Array) -> Array:
    k, m = _parts(x)
    return _at_the_ends(x, _assembled(k, m - 1))


def _log_of_one_plus(x: Array, doublings: Array | int = 0) -> Array:
    total = 1 + x
    k, m = _parts(total)
    lost = fl.choose(x < 1 / fl.epsilon(x), (x - (total - 1)) * fl.power_of_two(-k), 0)
    return _at_the_ends(total, _assembled(k + doublings, (m - 1) + lost))


def log1p(x: Array) -> Array:
    return fl.choose(x == 0, x, _log_of_one_plus(x))


def _inverse_hyperbolic(a: Array, less_one: Array) -> Array:
    """log(1 + less_one), which for a large `a` is log 2a."""
    large = a > 1 / fl.epsilon(a)
    return _log_of_one_plus(fl.choose(large, a, less_one), large.astype(fl.bits(a).dtype))


def asinh(x: Array) -> Array:
    a = abs(x)
    return fl.flipped(_inverse_hyperbolic(a, a + a * a / (1 + lax.sqrt(fl.mad(a, a, 1)))), fl.bits(x))


def acosh(x: Array) -> Array:
    t = fl.choose(x < 1, math.nan, x - 1)
    return _inverse_hyperbolic(x, t + lax.sqrt(fl.mad(t, t, t + t)))


def atanh(x: Array) -> Array:
    a = abs(x)
    return fl.flipped(0.5 * _log_of_one_plus((a + a) / (1 - a)), fl.bits(x))


def long_log(x: Array) -> tuple[Array, Array]:
    """log x as the sum of two floats, which holds some ten bits more than one."""
    k, m = _parts(x)
    n, f = fl.as_float(k), m - 1
    below, below_rest = fl.exact_sum(fl.like(x, 2), f)
    inverse = 1 / below
    s = f * inverse
    s_rest = fl.mad(s, -below_rest, fl.fma(s, -below, f)) * inverse
    z, z_rest = fl.exact_product(s, s)
    cube, cube_rest = fl.exact_product(z, s)
    factor, factor_rest = fits.pieces(Fraction(2, 3), fl.digits(x), fl.digits(x))
    term, rest = fl.exact_product(cube, factor)
    rest = fl.mad(fl.mad(z_rest, s, cube_rest), factor, rest)
    rest = fl.mad(cube, fl.mad(z, fl.approximate(_from_fifth, z, 0, _LARGEST_SQUARE, 0.5), factor_rest), rest)
    first, second = ln2_pieces(x)
    rest = fl.mad(n, second, fl.mad(s_rest, fl.mad(z, 2, 2), rest))
    head, lost = fl.exact_sum(n * first, s + s)
    head, lost_too = fl.exact_sum(head, term)
    head, rest = fl.exact_sum(head, rest + (lost + lost_too))
    return _at_the_ends(x, head), rest


def pow(x: Array, y: Array) -> Array:
    head, rest = long_log(abs(x))
    product, lost = fl.exact_product(y, head)
    size = fl.choose(abs(x) == 1, 1, exp_of_sum(product, fl.mad(y, rest, lost)))
    whole = lax.floor(y) == y
    odd = whole & (lax.floor(0.5 * y) != 0.5 * y)
    undefined = ((x < 0) & (x > -math.inf) & ~whole) | ((y != y) & (x != 1))
    return fl.choose(
        y == 0, 1, fl.choose(undefined, math.nan, fl.choose(odd, fl.flipped(size, fl.bits(x)), size))
    )


def cbrt(x: Array) -> Array:
    """Half the digits from a polynomial, and the others from a step of Newton's method."""
    a = abs(x)
    k, m = _parts(a)
    _, third = fl.nearest(fl.as_float(k), 1 / 3)
    left = k - third - third - third
    root = fl.approximate(_cube_root, m - 1, -0.3, 0.42, 0.1 / math.sqrt(fl.epsilon(x)))
    root *= fl.choose(left < 0, 2 ** (-1 / 3), fl.choose(left > 0, 2 ** (1 / 3), fl.like(x, 1)))
    root -= fl.mad(root * root, root, -m * fl.power_of_two(left)) / (3 * (root * root))
    usual = (a >= fl.tiny(x)) & (a < math.inf)
    return fl.choose(usual, fl.flipped(root * fl.power_of_two(third), fl.bits(x)), x)

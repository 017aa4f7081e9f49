"""Polynomials fitted on first use, in decimal arithmetic, so that the source holds no table of numbers."""

import decimal
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction

Exact = Callable[[Decimal], Decimal]

_PRECISION = decimal.Context(prec=70)
_SAMPLES = 32
_STIRLING_FROM, _STIRLING_TERMS = 40, 10  # the first term left out is below 1e-32


def series(ratio: Callable[[int], Decimal]) -> Decimal:
    """The sum that starts with 1, and whose term k is the one before it times `ratio(k)`."""
    total = term = Decimal(1)
    for k in itertools.count(1):
        term *= ratio(k)
        if total + term == total:
            break
        total += term
    return total


def asin_ratio(z: Decimal) -> Decimal:
    """asin(x) / x at x² = z."""
    return series(lambda k: z * (2 * k - 1) ** 2 / (2 * k * (2 * k + 1)))


with decimal.localcontext(_PRECISION):
    PI = 3 * asin_ratio(Decimal("0.25"))
    LN2 = Decimal(2).ln()


def scaled_erfc(x: Decimal) -> Decimal:
    """exp(x²) erfc(x): by erf's series, and by Laplace's continued fraction where that would cancel."""
    if x < 5:
        return (x * x).exp() - 2 * x / PI.sqrt() * series(lambda k: 2 * x * x / (2 * k + 1))
    tail = functools.reduce(lambda rest, k: x + k / (2 * rest), range(60, 0, -1), x)
    return 1 / (PI.sqrt() * tail)


@functools.cache
def bernoulli(n: int) -> Fraction:
    return -sum(math.comb(n + 1, k) * bernoulli(k) for k in range(n)) / Fraction(n + 1) if n else Fraction(1)


def log_gamma(x: Decimal) -> Decimal:
    """For positive x, by Stirling's series at a larger argument."""
    product = math.prod((x + k for k in range(_STIRLING_FROM)), start=Decimal(1))
    x += _STIRLING_FROM
    total = (x - Decimal("0.5")) * x.ln() - x + ((2 * PI).sqrt() / product).ln()
    for n in range(2, 2 * _STIRLING_TERMS + 1, 2):
        total += bernoulli(n).numerator / (bernoulli(n).denominator * n * (n - 1) * x ** (n - 1))
    return total


@functools.cache
def fit(f: Exact, low: float, high: float, tolerance: float) -> list[float]:
    """The shortest Chebyshev series that is within `tolerance` of `f`, as coefficients of 1, x, x², ..."""
    with decimal.localcontext(_PRECISION):
        middle, radius = (Decimal(high) + Decimal(low)) / 2, (Decimal(high) - Decimal(low)) / 2
        nodes = [Decimal(math.cos(math.pi * (k + 0.5) / _SAMPLES)) for k in range(_SAMPLES)]
        powers = _through(nodes, [f(middle + radius * node) for node in nodes])
        powers = _economised(powers, Decimal(tolerance))
        powers = _expanded(powers, [middle / radius] * len(powers))
        return [float(c / radius**k) for k, c in enumerate(powers)]


@functools.cache
def _chebyshev(n: int) -> list[int]:
    if n < 2:
        return [0] * n + [1]
    return [2 * a - b for a, b in zip([0, *_chebyshev(n - 1)], [*_chebyshev(n - 2), 0, 0])]


def _economised(powers: list[Decimal], tolerance: Decimal) -> list[Decimal]:
    """Drops the highest power by subtracting a Chebyshev polynomial, for as long as that is small enough."""
    chebyshev = _chebyshev(len(powers) - 1)
    weight = powers[-1] / chebyshev[-1]
    if abs(weight) > tolerance:
        return powers
    return _economised([c - weight * t for c, t in zip(powers[:-1], chebyshev)], tolerance - abs(weight))


def _through(nodes: Sequence[Decimal], values: list[Decimal]) -> list[Decimal]:
    """The interpolating polynomial, from Newton's divided differences."""
    for gap in range(1, len(nodes)):
        for k in range(len(nodes) - 1, gap - 1, -1):
            values[k] = (values[k] - values[k - 1]) / (nodes[k] - nodes[k - gap])
    return _expanded(values, nodes)


def _expanded(nested: Sequence[Decimal], roots: Sequence[Decimal]) -> list[Decimal]:
    """c0 + (x - r0) (c1 + (x - r1) (...)) in powers of x."""
    powers: list[Decimal] = []
    for constant, root in zip(nested[::-1], roots[::-1]):
        powers = [lower - root * same for lower, same in zip([constant, *powers], [*powers, Decimal(0)])]
    return powers


def pieces(number: Decimal | Fraction, *bits: int) -> list[float]:
    """Floats that add up to `number`, with so many significant bits each."""
    rest, found = Fraction(number), []
    for count in bits:
        unit = Fraction(2) ** (math.frexp(rest)[1] - count)
        found.append(float(round(rest / unit) * unit))
        rest -= Fraction(found[-1])
    return found

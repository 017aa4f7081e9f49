"""Item functions that call the parts of JAX's library which the compiler rewrites."""

import jax
import jax.numpy as jnp
import jax.scipy.linalg as sla
import numpy as np
from jax import lax, random

COUNT = 21
CASES = {}


def case(*shapes):
    """The function gets one per-item array of each shape, between -1 and 1."""

    def register(f):
        CASES[f.__name__] = f, shapes
        return f

    return register


def build(name):
    f, shapes = CASES[name]
    rng = np.random.default_rng(list(name.encode()))
    return f, [jnp.asarray(rng.uniform(-1, 1, (COUNT, *shape))) for shape in shapes]


def _solves(a, b):
    n = len(a)
    definite = a @ a.T / n + jnp.eye(n)
    general = jnp.roll(a / n + 1.1 * jnp.eye(n), jnp.argmax(b), 0)  # well conditioned, but only with pivoting
    by_lu = jnp.linalg.solve(general, b), jnp.linalg.inv(general), jnp.linalg.det(general)
    by_cholesky = jnp.linalg.cholesky(definite), sla.cho_solve(sla.cho_factor(definite), b)
    return by_lu, by_cholesky, jnp.linalg.slogdet(general)


@case((4, 4), (4,))
def unrolled_solves(a, b):
    return _solves(a, b), jax.grad(lambda m: jnp.linalg.solve(m + 5 * jnp.eye(4), b)[0])(a)


@case((9, 9), (9,))
def looped_solves(a, b):
    return _solves(a, b)


@case((2, 3, 3), (2, 3, 3))
def triangular_solves(a, b):
    a += 3 * jnp.eye(3)[None]
    return [
        lax.linalg.triangular_solve(
            a, b, left_side=left, lower=lower, transpose_a=transpose, unit_diagonal=left and lower
        )
        for left in (False, True)
        for lower in (False, True)
        for transpose in (False, True)
    ]


@case((3, 3), (2, 4, 2))
def failing_and_oblong_factors(a, b):
    singular = a.at[:, 1].set(0)
    factors = lax.linalg.lu(singular), lax.linalg.lu(b), lax.linalg.lu(b.mT)
    order = lax.linalg.lu_pivots_to_permutation(factors[1][1], 4)
    return factors, order, jnp.linalg.cholesky(a + a.T + jnp.eye(3)), jnp.linalg.slogdet(singular)


@case((3,), (20,))
def special_functions(x, y):
    special = jax.scipy.special
    below_zero = special.digamma(x / 4 - 2.5), special.gammaln(x / 5 - 1.5)
    errors = special.erf(3 * x), special.erfc(3 * x), special.erfinv(0.9 * y), special.ndtri(0.5 + 0.4 * x)
    return (
        below_zero,
        errors,
        special.digamma(jnp.exp(3 * y)),
        jnp.log2(2 + x),
        jnp.sinc(3 * x),
        jnp.hanning(3) * x,
    )


@case((12,), (3,), (4, 5))
def signals(x, taps, m):
    knots = jnp.sort(x)
    return (
        [jnp.convolve(x, taps, mode) for mode in ("full", "same", "valid")],
        jnp.correlate(m.ravel(), x),
        jax.scipy.signal.convolve2d(m, taps[:2, None] * taps[None, :], "same"),
        (jnp.interp(taps, np.linspace(-0.8, 0.8, 12), x), jnp.polyval(x, taps), jnp.polyval(taps, x)),
        (jnp.searchsorted(knots, taps), jnp.digitize(taps, knots), jnp.histogram(x, 4, (-1, 1))[0]),
        (jnp.trapezoid(x), jnp.gradient(x), jnp.unwrap(5 * x), jnp.frexp(taps), jnp.nonzero(x > 0, size=4)),
    )


@case((2, 5, 4), (2, 2, 6), (2, 4, 2))
def convolutions(x, grouped, batched):
    def convolve(weights, **options):
        return lax.conv_general_dilated(
            x, weights, (2,), [(2, -1)], (2,), (3,), dimension_numbers=("NWC", "WIO", "CNW"), **options
        )

    return convolve(grouped, feature_group_count=2), convolve(batched, batch_group_count=2)


@case((4, 5))
def custom_reductions(m):
    def best(a, b):
        return jnp.maximum(a[0], b[0]), jnp.where(a[0] > b[0], a[1], b[1])

    def softly(a, b):
        return a + b - a * b

    return (
        lax.reduce(m, 0.0, softly, (0, 1)),
        lax.reduce((m, lax.broadcasted_iota(jnp.int32, m.shape, 0)), (-np.inf, np.int32(0)), best, (0,)),
        lax.reduce_window(m, 0.0, lax.add, (2, 2), (1, 2), "SAME"),
        lax.reduce_window(m, -np.inf, lax.max, (3, 4), (1, 1), "SAME"),
        lax.reduce_window(m, np.inf, lax.min, (1, 2), (1, 1), "VALID", (1, 2), (1, 3)),
        lax.reduce_window(m, 0.0, softly, (2, 1), (2, 1), "VALID"),
    )


@case(())
def samples(x):
    key = random.key((1e6 * x).astype(jnp.int32))
    return (
        random.normal(key, (3,)),
        random.normal(key, (20,)),
        random.gamma(key, 2 + x),
        random.poisson(key, 2 + x),
    )

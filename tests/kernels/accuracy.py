"""The maths routines' errors in units in the last place. `python -m tests.kernels.accuracy` prints it."""

import jax
import mpmath
import numpy as np
import scipy.special
from jax import lax

import pallas_sim as ps
from pallas_sim.kernels.compiler.scalar.operations import FUNCTIONS

NAMES = (*FUNCTIONS, "rem")
BINARY = ("atan2", "pow", "rem", "nextafter")
_NUMPY = {
    **{"rem": np.fmod, "erf": scipy.special.erf, "erfc": scipy.special.erfc},
    "lgamma": lambda x: np.where(np.isinf(x), np.inf, scipy.special.gammaln(x)),
}


def in_numpy(name, *args):
    with np.errstate(all="ignore"):
        return (_NUMPY.get(name) or getattr(np, name))(*args)


def _in_mpmath(name, x):
    if name == "lgamma":
        return mpmath.inf if x <= 0 and x == int(x) else mpmath.loggamma(x).real
    return getattr(mpmath, name)(min(max(x, -40), 40))


def reference(name, *args):
    """Results with at least 11 more bits than the arguments have."""
    if name == "nextafter":
        return in_numpy(name, *args).astype(np.longdouble)
    if args[0].dtype == np.float32:
        return in_numpy(name, *(x.astype(np.float64) for x in args))
    if name not in ("erf", "erfc", "lgamma"):
        return in_numpy(name, *(x.astype(np.longdouble) for x in args))
    with mpmath.workprec(80):
        values = [_in_mpmath(name, mpmath.mpf(x)) for x in args[0].tolist()]
        rests = [float(v - float(v)) if np.isfinite(float(v)) else 0.0 for v in values]
    return np.array([float(v) for v in values], np.longdouble) + np.array(rests)


def arguments(name, dtype, count, seed=0):
    """Numbers of every size, of ordinary sizes, and close to where the function is hard to compute."""
    rng, info, n = np.random.default_rng(seed), np.finfo(dtype), count // 8

    def spread(low, high):
        return rng.choice([-1, 1], n) * 2 ** rng.uniform(low, high, n)

    def mixed():
        ordinary = [rng.uniform(-reach, reach, n) for reach in (1, 4, 30, 0.71 * info.maxexp)]
        turns = np.round(spread(0, info.nmant - 5)) * (np.pi / 2)
        near_whole = rng.integers(-2, 4, n) + spread(-info.nmant, 0)
        sizes = spread(info.minexp, info.maxexp - 0.01), spread(-30, 30)
        return np.concatenate([*ordinary, turns, near_whole, *sizes]).astype(dtype)

    if name not in BINARY:
        return (mixed(),)
    x, y = mixed(), rng.permutation(mixed())
    with np.errstate(all="ignore"):
        if name == "pow":  # results all over the range
            x[::2] = abs(x[::2])
            y[::2] = np.nan_to_num(
                rng.uniform(info.minexp, info.maxexp, 4 * n) / np.log2(x[::2]), posinf=1, neginf=1
            )
            y[1::4] = np.round(y[1::4])
        if name == "rem":  # quotients next to whole numbers
            x[::2] = np.clip(
                y[::2] * np.round(2 ** rng.uniform(0, info.nmant + 2, 4 * n)), info.min, info.max
            )
    return x, y


def ulps(got, exact):
    """The error of each result. Whatever is below the least normal number may be flushed to zero."""
    info = np.finfo(got.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(got.dtype)
        unit = np.ldexp(exact.dtype.type(1), np.frexp(exact)[1] - info.nmant - 1)
        error = np.nan_to_num(abs(got - exact) / unit, nan=np.inf, posinf=np.inf)
    flushed = (abs(exact) < info.tiny * (1 + 4 * info.eps)) & (abs(got) <= info.tiny)
    return np.where((got == rounded) & np.isinf(got) | np.isnan(got) & np.isnan(exact) | flushed, 0, error)


def each(args):
    return {name: getattr(lax, name)(*xs) for name, xs in args.items()}


def apply_all(args, backend="cpu"):
    """Each function on its own arguments, in one kernel because compiling it takes most of the time."""
    run = ps.kernel(each, backend=backend)
    return jax.tree.map(np.asarray, run(args))


def worst_errors(dtype, count, backend="cpu", names=NAMES):
    """For each function, the largest error and its arguments."""
    args = {name: arguments(name, dtype, count) for name in names}
    with jax.enable_x64(dtype == np.float64):
        results = apply_all(args, backend)
    worst = {}
    for name in names:
        step = 20 if dtype == np.float64 and name in ("erf", "erfc", "lgamma") else 1  # mpmath is slow
        chosen = [x[::step] for x in args[name]]
        errors = ulps(results[name][::step], reference(name, *chosen))
        worst[name] = float(errors.max()), [x[errors.argmax()] for x in chosen]
    return worst


if __name__ == "__main__":
    single, double = (worst_errors(dtype, 1_000_000) for dtype in (np.float32, np.float64))
    for name in NAMES:
        print(f"{name:10}{single[name][0]:6.2f}{double[name][0]:6.2f}")

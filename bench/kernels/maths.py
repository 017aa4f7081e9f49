"""The maths routines in a CPU kernel against XLA's own, on 2^18 numbers."""

import functools

import jax
import numpy as np
from jax import lax

import pallas_sim as ps
from bench import common
from pallas_sim.kernels.maths import ROUTINES

COUNT = 2**18
BINARY = ("atan2", "nextafter", "pow", "rem")


def speedup(name, dtype):
    def f(x, y):
        return getattr(lax, name)(*((x, y) if name in BINARY else (x,)))

    x, y = np.random.default_rng(0).uniform(0.05, 0.95, (2, COUNT)).astype(dtype)
    x = x if name in ("asin", "acos", "atanh") else 1 + 4 * x
    args = jax.device_put((x, y))
    runs = {"xla": jax.jit(f), "kernel": jax.jit(ps.kernel(f, backend="cpu"))}
    np.testing.assert_allclose(runs["kernel"](*args), runs["xla"](*args), rtol=1e-4, atol=1e-4)
    timings = common.interleave({key: functools.partial(run, *args) for key, run in runs.items()}, rounds=31)
    return timings["kernel"].seconds / COUNT * 1e9, timings["kernel"].speedup(timings["xla"])


if __name__ == "__main__":
    print(common.hardware())
    with jax.enable_x64(True):
        common.print_table(
            ["", "float32 ns", "Speed-up", "float64 ns", "Speed-up"],
            [[name, *speedup(name, "f4"), *speedup(name, "f8")] for name in sorted(ROUTINES)],
        )

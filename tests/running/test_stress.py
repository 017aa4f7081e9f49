"""Threads, small stacks and requests that cannot fit."""

import concurrent.futures
import pathlib
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles, rigid
from pallas_sim.kernels.base import memory_limit

ROOT = pathlib.Path(__file__).resolve().parents[2]


def test_threads_compile_and_call_at_once():
    """Each has a kernel of its own and all share one, in two precisions and on two back ends."""
    start, grid = threading.Barrier(6), np.linspace(0, 1, 30_000).reshape(-1, 3)
    shared = ps.kernel(lambda x, k: jnp.sin(k * x).sum(), (0, None))

    def work(k):
        x = grid.copy()  # JAX remembers one precision for each NumPy array
        own = ps.kernel(lambda x: jax.lax.fori_loop(0, k + 1, lambda _, y: y * x + 1, x))
        expected = np.polyval([1] + [0] + [1] * (k + 1), x)
        with jax.enable_x64(k % 2 == 1), ps.backend("xla" if k == 4 else "auto"):
            start.wait()
            for _ in range(30):
                tolerance = 1e-13 if k % 2 else 1e-5
                np.testing.assert_allclose(own(x), expected, atol=tolerance)
                np.testing.assert_allclose(shared(x, k + 0.5), np.sin((k + 0.5) * x).sum(1), atol=tolerance)
            slope = jax.grad(lambda scale: shared(x, scale).mean())(1.0)
        return float(slope)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        np.testing.assert_allclose(
            list(pool.map(work, range(6))), (grid * np.cos(grid)).sum(1).mean(), rtol=1e-5
        )


SMALL_STACK = """
import threading, jax, jax.numpy as jnp, numpy as np, pallas_sim as ps
jax.config.update("jax_cpu_enable_async_dispatch", False)  # so that the kernel runs on the caller's stack

def wide(x, mul, add):
    values = [x]
    for k in range({values}):
        values.append(mul(values[-1], np.float32(1 + (-1) ** k / 4096)))
    total = values.pop()
    while values:  # so all of them are alive at once
        total = add(mul(total, np.float32(0.999)), values.pop())
    return total

x = np.linspace(1, 2, 40, dtype=np.float32)
run = jax.jit(ps.kernel(lambda x: wide(x, jax.lax.mul, jax.lax.add))).lower(x).compile()

def check():
    np.testing.assert_allclose(run(x), wide(x, np.multiply, np.add), rtol=1e-4)
    print("right")

threading.stack_size(64 * 1024)
threading.Thread(target=check).start()
"""


def test_a_large_kernel_runs_on_a_small_stack():
    """Its live values take twice that stack or more. In a process of its own, since an overflow is fatal."""
    code = SMALL_STACK.format(values=4096)
    child = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert child.stdout == "right\n", (child.returncode, child.stderr[-2000:])


def test_what_cannot_fit_is_refused_with_an_estimate(monkeypatch):
    monkeypatch.setattr(memory_limit, "host_memory", lambda: 2e9)
    system = particles.make_system(1e-3, [0, 0, 0], [9, 9, 9], particles.Hooke(kn=1.0))
    with pytest.raises(
        MemoryError, match=r"100,000,001 grains .* about 121\.2 GB, but there are 2\.0; use fewer"
    ):
        particles.make_state(system, [[1, 1, 1]], 0.5, 1.0, spare=10**8)
    with pytest.raises(MemoryError, match=r"1,000,000,000 environments would need about [\d,.]+ GB"):
        rigid.make_state(rigid.load("cartpole"), 10**9)
    with pytest.raises(MemoryError, match=r"1,000,000 frames would need about 4\.0 GB.*output= or on_frame="):
        ps.rollout(lambda x, _: x + 1, jnp.zeros(1000), None, 10**6)
    with pytest.raises(MemoryError, match=r"the kernel lambda would need about 4\.0 GB"):
        ps.kernel(lambda x: jnp.full(1000, x))(jnp.zeros(10**6))

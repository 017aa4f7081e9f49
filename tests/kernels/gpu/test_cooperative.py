"""A warp for each item, against NumPy's solves and against the same function under vmap."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_sim as ps
from pallas_sim.kernels.items.cooperative import CholeskySolve, TreeSolve, together
from pallas_sim.kernels.lanes import tiled_loop
from pallas_sim.kernels.targets import backends
from tests.kernels.gpu.stand_ins import HAS_GPU, on, on_cpu

PANEL = 4
BACKENDS = {"cpu": on_cpu, "xla": functools.partial(ps.backend, "xla")} | {
    name: functools.partial(on, name) for name in ("triton", "mosaic_gpu")
}
rng = np.random.default_rng(0)


def on_device(*values, quick=False):
    """A case for `make test-gpu`. These need no MuJoCo, which a machine with a GPU may lack."""
    return pytest.param(
        *values, marks=[pytest.mark.device, *[pytest.mark.slow] * (not quick and not HAS_GPU)]
    )


def poisoned(*operands):
    """Stands for the plain function, where only the warp may be at work."""
    return operands[-1] + jnp.nan * sum(x.sum() for x in operands)


def cooperating(f, backend, *args, in_axes=0):
    with backends.cooperates(True), BACKENDS[backend]():
        return jax.block_until_ready(ps.kernel(f, in_axes)(*args))


def definite(count, n):
    roots = rng.normal(size=(count, n, n))
    return roots @ roots.mT / n + np.eye(n)


def panels(matrices):
    n = matrices.shape[1]
    upper = np.where(np.triu(np.ones((n, n), bool)), matrices, np.nan)
    return np.concatenate([upper[:, :end, end - PANEL : end] for end in range(PANEL, n + 1, PANEL)], axis=1)


@pytest.mark.parametrize(
    ("backend", "n", "dtype"),
    [
        on_device("mosaic_gpu", 36, np.float32, quick=True),
        pytest.param("mosaic_gpu", 64, np.float32, marks=pytest.mark.slow),
        on_device("mosaic_gpu", 40, np.float64),
        on_device("triton", 36, np.float32),
    ],
)
def test_cholesky_solves_as_numpy_does(backend, n, dtype):
    matrices, b = definite(35, n), rng.normal(size=(35, n))

    def solve(matrix, b):
        return together(CholeskySolve(n, PANEL), poisoned, matrix, b)

    with jax.enable_x64(dtype == np.float64):
        x = cooperating(solve, backend, panels(matrices).astype(dtype), b.astype(dtype))
    # The condition number is about 5, and each sum has up to n terms.
    np.testing.assert_allclose(
        x, np.linalg.solve(matrices, b[..., None])[..., 0], atol=100 * np.finfo(dtype).eps
    )


def random_forest(n):
    """Each node's path from its root, in depth-first order."""
    paths = [[0]]
    for node in range(1, n):
        paths.append(
            [
                *paths[-1][
                    : rng.integers(0 if node % 19 == 0 else len(paths[-1]) // 2 + 1, len(paths[-1]) + 1)
                ],
                node,
            ]
        )
    return paths


@pytest.mark.parametrize("backend", [on_device("mosaic_gpu", quick=True), on_device("triton")])
def test_the_tree_solve_inverts_its_factors(backend):
    n, count, paths = 41, 3, random_forest(41)
    width = max(map(len, paths))
    rows, lower = np.full((count, n, width), np.nan), np.tile(np.eye(n), (count, 1, 1))
    diagonal, b = rng.uniform(1, 2, (count, n)), rng.normal(size=(count, n + 3))
    for node, (*ancestors, _) in enumerate(paths):
        lower[:, node, ancestors] = rng.uniform(-0.2, 0.2, (count, len(ancestors)))
        rows[:, node, : len(ancestors)] = diagonal[:, [node]] * lower[:, node, ancestors]
    ends = tuple(1 + max(path[-1] for path in paths if node in path) for node in range(n))
    method = TreeSolve(tuple(len(path) - 1 for path in paths), ends, width)
    x = cooperating(
        lambda *xs: together(method, poisoned, *xs), backend, *map(np.float32, (rows, 1 / diagonal, b))
    )
    expected = np.linalg.solve(lower.mT @ (diagonal[..., None] * lower), b[:, :n, None])[..., 0]
    np.testing.assert_allclose(x, np.concatenate([expected, b[:, n:]], axis=1), atol=1e-5)


def test_a_warp_takes_problems_from_16_rows_until_its_registers_run_out():
    single, double = np.dtype(np.float32), np.dtype(np.float64)
    assert [CholeskySolve(n, PANEL).applies(single) for n in (12, 16, 64, 68)] == [False, True, True, False]
    assert [CholeskySolve(n, PANEL).applies(double) for n in (48, 52)] == [True, False]


def test_a_kernel_is_split_inside_loops_and_branches():
    """Each item has its own number of trips, and some never reach a solve."""

    def whole(matrix, b):
        columns = [jnp.pad(x, ((0, 16 - len(x)), (0, 0))) for x in jnp.split(matrix, [4, 12, 24])]
        upper = jnp.nan_to_num(jnp.hstack(columns))
        return jnp.linalg.solve(upper + jnp.triu(upper, 1).T, b)

    def iterate(alone, matrix, b, trips, weights):
        @jax.jit
        def solve(matrix, x):
            return together(CholeskySolve(16, PANEL), alone, matrix, x * weights)

        def trip(k, carry):
            matrix, x = carry[0].at[0, 0].add(1.0), carry[1]
            return matrix, lax.cond(k % 2 == trips % 2, lambda: solve(matrix, x), lambda: x + 1)

        x = lax.fori_loop(0, trips, trip, (matrix, b))[1]
        return lax.scan(lambda x, k: (solve(matrix, x + k), x.sum()), x, jnp.arange(2.0)), b[0] * 2

    args = np.float32(panels(definite(37, 16))), np.float32(rng.normal(size=(37, 16))), np.arange(37) % 5
    weights, axes = np.linspace(1, 2, 16, dtype=np.float32), (0, 0, 0, None)
    got = cooperating(lambda *xs: iterate(poisoned, *xs), "cpu", *args, weights, in_axes=axes)
    expected = jax.jit(jax.vmap(lambda *xs: iterate(whole, *xs), axes))(*args, weights)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4), got, expected)


@pytest.mark.parametrize(
    "backend", ["cpu", "xla", on_device("mosaic_gpu", quick=True), on_device("triton", quick=True)]
)
def test_a_tiled_loop_visits_each_row_once_and_in_order(backend):
    table, start = rng.normal(size=(100, 3)).astype(np.float32), rng.integers(0, 60, 45).astype(np.int32)
    stop = start + rng.integers(0, 41, 45).astype(np.int32)

    def horner(start, stop, table):
        def body(j, row, total):
            return jnp.where(j >= start, total / 2 + row, total)

        return tiled_loop(start, stop, lambda j: table[j], body, jnp.zeros(3))

    with BACKENDS[backend]():
        got = ps.kernel(horner, (0, 0, None))(start, stop, table)
    expected = [0.5 ** np.arange(b - a)[::-1] @ table[a:b] for a, b in zip(start, stop)]
    np.testing.assert_allclose(got, expected, atol=1e-6)

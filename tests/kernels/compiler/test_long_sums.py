"""Long sums in float32, against float64. Equal terms are the worst case: their roundings all lean one way."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_sim as ps

TOLERANCE = 2e-6  # three blocks of 32 terms; in one run, the shortest sum here would be 3e-5 off

SUMS = {
    "mean": (jnp.mean, (100_003,)),
    "all axes": (jnp.sum, (1001, 33, 3)),
    "columns": (lambda x: x.sum(0), (20_001, 3)),
    "many rows": (lambda x: x.sum(1), (20, 5001)),
    "dot": (lambda x: x @ x[::-1], (50_001,)),
    "matmul": (lambda x: x.T @ x, (10_001, 5)),
    "cumsum": (jnp.cumsum, (50_001,)),
    "cumsum backwards": (lambda x: lax.cumsum(x, 1, reverse=True), (2, 5001)),
    "cumlogsumexp": (lambda x: lax.cumlogsumexp(x + 9), (20_001,)),
    "convolve": (lambda x: jnp.convolve(x, x[:-2], "valid"), (20_001,)),
    "window": (lambda x: lax.reduce_window(x, 0.0, lax.add, (101, 99), (1, 1), "VALID"), (102, 100)),
    "own reduction": (lambda x: lax.reduce(x, 0.0, lambda a, b: a + b, (0,)), (20_001,)),
    "gradient": (lambda x: jax.grad(lambda k: (k * x).sum())(x[0]), (20_001,)),
}


@pytest.mark.parametrize("name", SUMS)
def test_a_long_sum_keeps_its_digits(name):
    f, shape = SUMS[name]
    x = np.stack([np.full(shape, 0.1), np.random.default_rng(0).uniform(size=shape)]).astype(np.float32)
    with jax.enable_x64(True):
        exact = jax.jit(jax.vmap(f))(x.astype(float))
    np.testing.assert_allclose(ps.kernel(f, backend="cpu")(x), exact, rtol=TOLERANCE)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("interpret", marks=pytest.mark.slow)])
def test_every_term_counts_once(backend):
    def sums(x):
        plain = [x[:n].sum() for n in (64, 65, 96, 97, 1024, 1025, 1057, 2113)]
        stacked = jnp.stack([x[k] for k in range(70)]).sum()
        return plain, stacked, x[:2100].reshape(3, 70, 10).sum((0, 1)), jnp.cumsum(x), jnp.cumsum(x[:96])

    x = np.random.default_rng(1).integers(1, 1000, (3, 2113)).astype(np.float32)  # so that sums are exact
    x[2, 80] = np.inf
    jax.tree.map(np.testing.assert_array_equal, ps.kernel(sums, backend=backend)(x), jax.vmap(sums)(x))


def weighted(x, weights):
    return (x * weights).sum()


@pytest.mark.parametrize("size", [3, 100])
def test_a_sum_over_many_items_keeps_its_digits(size):
    def loss(weights, x):
        return ps.kernel(weighted, (0, None), backend="cpu")(x, weights).sum()

    x, weights = np.full(100_003, 0.1, np.float32), np.ones((30, size), np.float32)
    exact = x.sum(dtype=float)
    np.testing.assert_allclose(jax.grad(loss)(weights[0], x), exact, rtol=TOLERANCE)
    by_member = jax.vmap(jax.grad(loss), (0, None))(weights, x)
    np.testing.assert_allclose(by_member, exact, rtol=TOLERANCE)
    together = jax.grad(lambda weights: jax.vmap(loss, (0, None))(weights, x).sum())(weights)
    np.testing.assert_allclose(together, exact, rtol=TOLERANCE)
    x[5] = np.inf
    np.testing.assert_array_equal(jax.grad(loss)(weights[0], x), np.inf)

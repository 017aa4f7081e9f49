import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from jax import lax, random

import pallas_sim as ps
from tests.kernels.library_cases import CASES, build
from tests.kernels.processors import quick_jit
from tests.kernels.test_against_vmap import assert_same

slow = pytest.mark.slow
RARE = ("samples", "convolutions", "custom_reductions", "failing_and_oblong_factors", "triangular_solves")


@pytest.mark.parametrize(
    ("backend", "x64"),
    [("cpu", False), pytest.param("cpu", True, marks=slow), pytest.param("interpret", False, marks=slow)],
)
@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name in RARE)) for name in CASES])
def test_library_function_equals_vmap(name, backend, x64):
    with jax.enable_x64(x64):
        f, args = build(name)
        assert_same(ps.kernel(f, backend=backend)(*args), quick_jit(jax.vmap(f))(*args))


def test_digamma_at_its_poles_and_far_out(x64):
    x = [-1e5 - 0.5, -0.999, -1e-9, 1e-300, 1, 1.4616, 1e8, 1e300, np.inf]
    got = ps.kernel(lax.digamma, backend="cpu")(np.array([*x, -np.inf, -3, np.nan]))
    expected = [*(float(mpmath.digamma(value)) for value in x), np.nan, np.nan, np.nan]
    np.testing.assert_allclose(got, expected, rtol=1e-15, atol=1e-15)  # it has a zero at 1.4616


def _bits(tree):
    return jax.tree.map(lambda x: random.key_data(x) if isinstance(x, type(random.key(0))) else x, tree)


def _draws(own, shared, i):
    key, other = random.split(random.fold_in(shared[i % 3], i))

    def step(_, state):
        key, sub = random.split(state[0])
        return key, state[1] + random.randint(sub, (), 0, 100)

    chosen = lax.cond(i % 2 == 0, lambda: key, lambda: own)
    return lax.fori_loop(0, i, step, (own, 0)), random.uniform(other, (3,)), random.bits(chosen, (5, 4))


@pytest.mark.parametrize(
    ("make_key", "partitionable", "backend"),
    [
        (random.key, True, "cpu"),
        pytest.param(random.PRNGKey, False, "cpu", marks=slow),
        pytest.param(random.key, False, "interpret", marks=slow),
    ],
)
def test_random_bits_are_those_of_vmap(make_key, partitionable, backend):
    with jax.threefry_partitionable(partitionable):
        args = random.split(make_key(1), 19), random.split(make_key(2), 3), jnp.arange(19)
        got = ps.kernel(_draws, (0, None, 0), backend=backend)(*args)
        expected = quick_jit(jax.vmap(_draws, (0, None, 0)))(*args)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
    jax.tree.map(np.testing.assert_array_equal, _bits(got), _bits(expected))


@pytest.mark.parametrize(
    "layout", ["blocks", *(pytest.param(name, marks=slow) for name in ("batch_last", "records"))]
)
def test_keys_in_any_layout(layout):
    captured = random.key(7)

    def f(keys):
        return jnp.stack([keys[2], random.fold_in(keys[0], 1), jax.jit(lambda: captured)()]), keys == keys[1]

    keys = random.split(random.key(0), (5, 3))
    got = ps.unpack(ps.kernel(f, backend="cpu", out_layout=layout)(ps.pack(keys, layout)))
    jax.tree.map(np.testing.assert_array_equal, _bits(got), _bits(jax.vmap(f)(keys)))


def test_another_generator_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="rng_bit_generator"):
        ps.kernel(random.uniform, backend="cpu")(random.split(random.key(0, impl="rbg"), 3))

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from tests.kernels import accuracy
from tests.kernels.processors import running_as

# In units in the last place, as docs/guide/maths.md promises.
BOUNDS = {
    **dict.fromkeys(accuracy.NAMES, 2.5),
    **dict.fromkeys(["exp", "exp2", "log", "pow", "cbrt", "erf"], 1.5),
    **dict.fromkeys(["tan", "tanh"], 3.5),
    **dict.fromkeys(["erfc", "lgamma"], 5),
    **dict.fromkeys(["rem", "nextafter"], 0),
}
COUNT = 16_000  # the same in every test, so that they share their machine code


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param == np.float64):
        yield request.param


@pytest.fixture(params=["host", "x86-64", pytest.param("haswell", marks=pytest.mark.slow)])
def processor(request):
    with running_as(request.param):
        yield


def assert_within_bounds(worst):
    assert {name: found for name, found in worst.items() if found[0] > BOUNDS[name]} == {}


def test_accuracy(dtype, processor):
    assert_within_bounds(accuracy.worst_errors(dtype, COUNT))


@pytest.mark.slow
def test_accuracy_densely(dtype, processor):
    assert_within_bounds(accuracy.worst_errors(dtype, 1_000_000))


def special_arguments(name, dtype):
    info = np.finfo(dtype)
    edge = np.log(info.max)
    sizes = [
        0,
        info.tiny,
        info.eps,
        0.5,
        1,
        2,
        3,
        edge - 0.01,
        edge + 0.5,
        edge + 0.8,
        info.maxexp,
        2 / info.eps,
    ]
    values = [np.nan, *(sign * x for x in [*sizes, info.max, np.inf] for sign in (1.0, -1.0))]
    rows = itertools.product(values, repeat=1 + (name in accuracy.BINARY))
    return tuple(np.resize(np.array(column, dtype), COUNT) for column in zip(*rows))


def test_special_values(dtype, processor):
    args = {name: special_arguments(name, dtype) for name in accuracy.NAMES}
    for name, got in accuracy.apply_all(args).items():
        expected = accuracy.in_numpy(name, *args[name]).astype(dtype)
        rough = np.isfinite(expected) & (expected != 0) & (abs(expected) != 1)
        np.testing.assert_array_equal(got[~rough], expected[~rough], name)
        np.testing.assert_array_equal(*(np.signbit(x[expected == expected]) for x in (got, expected)), name)
        info = np.finfo(dtype)  # SciPy's own error is a few units
        np.testing.assert_allclose(got[rough], expected[rough], 8 * info.eps, info.tiny, err_msg=name)


def test_a_result_does_not_depend_on_the_other_lanes(dtype):
    # Sorted, the arguments that need the C library share blocks with each other; shuffled, with all the rest.
    args = {name: accuracy.arguments(name, dtype, COUNT) for name in accuracy.NAMES}
    results = []
    for order in (lambda x: np.argsort(abs(x)), lambda x: np.random.default_rng(0).permutation(COUNT)):
        got = accuracy.apply_all({name: tuple(x[order(xs[0])] for x in xs) for name, xs in args.items()})
        results.append({name: got[name][np.argsort(order(args[name][0]))] for name in got})
    np.testing.assert_equal(*results)


def test_shared_arguments_give_the_same_bits_as_per_item_ones():
    def f(x):
        return jnp.sin(x), jnp.exp(x / 1e6), jnp.log(x), x**0.3, jnp.fmod(x, 0.7)

    both = ps.kernel(lambda own, shared: (f(own), f(shared)), (0, None))
    for x in np.float32([0.3, 17.0, 3e7]):
        np.testing.assert_array_equal(*both(np.full(3, x), x))


def test_exact_results_come_out_exactly(dtype, processor):
    def f(base, power, whole):
        return jax.lax.pow(base, power), jax.lax.cbrt(base * base * base), jax.lax.exp2(whole)

    cases = [(b, p) for b in range(-200, 200) for p in range(1, 24) if abs(b) ** p < 2**24]
    base, power = np.array(cases, dtype).T
    expected = [b**p for b, p in cases], base, np.ldexp(1.0, base.astype(int) // 2)
    np.testing.assert_array_equal(ps.kernel(f)(base, power, base // 2), expected)

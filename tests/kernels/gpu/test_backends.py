"""Both GPU back ends against the CPU's results. Without a GPU, interpreters stand in for it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.kernels.targets import scratch
from tests.kernels.blocks.test_pallas_call import lane_program
from tests.kernels.cases import CASES, build
from tests.kernels.gpu import programs
from tests.kernels.gpu.stand_ins import HAS_GPU, on, with_and_without_gpu
from tests.kernels.test_against_vmap import assert_same

pytestmark = pytest.mark.device
rehearsal = () if HAS_GPU else pytest.mark.slow
# tests/kernels already runs Triton's kernels in the interpreter.
backends = pytest.mark.parametrize("backend", ["mosaic_gpu", pytest.param("triton", marks=rehearsal)])


@backends
def test_the_smallest_kernel(backend):
    with on(backend):
        np.testing.assert_array_equal(ps.kernel(lambda x: x + 1)(jnp.arange(5.0)), [1, 2, 3, 4, 5])


@backends
def test_arithmetic_is_correctly_rounded(backend):
    """With a reciprocal and a product, floor(n / n) is 0 for n = 41, 47, 55 and many more."""
    a, b = np.random.default_rng(0).uniform(1, 1000, (2, 1000)).astype(np.float32)
    a[:300] = b[:300] = np.arange(1, 301)
    with on(backend):
        got = ps.kernel(lambda a, b: (a / b, jnp.sqrt(a), (a + b) - a))(a, b)
    np.testing.assert_array_equal(got, [a / b, np.sqrt(a), (a + b) - a])


@backends
def test_threads_exchange_values_through_scratch(backend):
    fn, args = programs.exchange_through_scratch()
    with on(backend):
        np.testing.assert_array_equal(jax.jit(fn)(*args), np.arange(128)[::-1])


@backends
def test_programs_take_turns_in_the_scratch_of_those_that_are_resident(backend, monkeypatch):
    monkeypatch.setattr(scratch, "resident_programs", lambda _: 3)
    x = np.random.default_rng(0).integers(0, 50, (333, 40)).astype(np.int32)

    def most_frequent(x):
        return jax.lax.fori_loop(0, 40, lambda k, n: n.at[x[k]].add(1), jnp.zeros(50, jnp.int32)).argmax()

    with on(backend):
        got = ps.kernel(most_frequent)(x)
    np.testing.assert_array_equal(got, [np.bincount(row).argmax() for row in x])


@backends
@pytest.mark.parametrize("name", CASES)
def test_every_rule(name, backend):
    f, in_axes, args = build(name)
    assert_same(*with_and_without_gpu(backend, ps.kernel(f, in_axes), args))


@backends
@pytest.mark.parametrize("name", ["functions", "rounding", "ragged_loops"])
def test_float64(name, backend, x64):
    f, in_axes, args = build(name)
    assert_same(*with_and_without_gpu(backend, ps.kernel(f, in_axes), args))


@pytest.mark.smoke
@backends
def test_a_hand_written_kernel(backend):
    assert_same(*with_and_without_gpu(backend, *lane_program()))


@backends
def test_rows_changed_in_place_in_a_ragged_warp(backend):
    x = np.arange(35 * 3, dtype=np.float32).reshape(35, 3)
    with on(backend):
        np.testing.assert_array_equal(jax.jit(ps.kernel(lambda row: row + 1, donate=0))(x), x + 1)


@backends
def test_the_sum_for_a_shared_gradient_repeats_bit_for_bit(backend):
    fn, args = programs.shared_gradient()
    got, expected = with_and_without_gpu(backend, fn, args)
    assert_same(got, expected)
    with on(backend):
        np.testing.assert_array_equal(jax.jit(fn)(*args), got)


@backends
def test_a_matrix_product_keeps_all_of_float32(backend):
    """TF32 has 10 bits, so it would round this factor to 1."""
    factor = np.float32(1 + 2**-14)
    with on(backend):
        product = ps.kernel(jnp.matmul)(np.full((40, 16, 16), factor), np.ones((40, 16, 16), np.float32))
    np.testing.assert_array_equal(product, 16 * factor)


def assert_same_motion(got, expected):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        # A few steps of stiff contact amplify a different rounding about a thousand times.
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=5e-4 * np.abs(theirs * 1.0).max(initial=0))


@backends
@pytest.mark.parametrize(
    "across", [pytest.param(47, marks=rehearsal), pytest.param(4700, marks=pytest.mark.gpu)]
)
def test_a_scene_that_folds_the_cell_table(across, backend):
    assert_same_motion(*with_and_without_gpu(backend, *programs.heap_in_a_large_box(across)))


@backends
@pytest.mark.parametrize("name", [pytest.param(name, marks=rehearsal) for name in programs.CORE])
def test_built_in_programs(name, backend):
    assert_same_motion(*with_and_without_gpu(backend, *programs.BUILT_IN[name]()))

"""`out_axes="sum"`, against `jax.vmap(f)(...).sum(0)` and NumPy."""

import os
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_sim as ps
from pallas_sim.kernels.base.sharding import SUMMED
from pallas_sim.kernels.targets import cpu
from tests.kernels.gpu.compiling import compile_for_gpu
from tests.kernels.gpu.stand_ins import each_backend, on

slow = pytest.mark.slow


def items(n, size):
    """Some indices are negative, and some out of range."""
    rng = np.random.default_rng(0)
    return rng.integers(-5, size + 5, n).astype(np.int32), rng.normal(size=(n, 4)).astype(np.float32)


def row(zeros, j, v):
    return zeros.at[j].add(v * v)


def stencil(zeros, j, v):
    return zeros.at[j + jnp.arange(27)].add(jnp.arange(27.0)[:, None] * v[None])


def looped(zeros, j, v):
    return lax.fori_loop(0, 3, lambda k, total: total.at[j + k].add(k * jnp.sin(v)), zeros)


def ragged(zeros, j, v):
    def add(k, total):
        return lax.cond(v[0] > 0, lambda: total.at[j + k].add(v * v), lambda: total)

    return lax.fori_loop(0, j % 4, add, zeros)


def arithmetic(zeros, j, v):
    difference = zeros.at[j].set(v) - zeros.at[j + 1].subtract(v * v) / 3
    return jnp.where(v[0] > 0, -2 * difference, 0)


def window(zeros, j, v):
    return lax.dynamic_update_slice(zeros, jnp.stack([v, v * v]), (j, 0))


FORMS = [row, ragged, arithmetic, *(pytest.param(f, marks=slow) for f in (stencil, looped, window))]


def summed(form, size, **options):
    return ps.kernel(lambda j, v: form(jnp.zeros((size, 4)), j, v), out_axes="sum", **options)


def plain(form, size):
    return lambda j, v: jax.vmap(lambda j, v: form(jnp.zeros((size, 4)), j, v))(j, v).sum(0)


def assert_close(got, wanted):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-5 * np.abs(y).max(initial=0))


def with_derivatives(f):
    """The value, a tangent, and the gradient of a weighted sum."""

    def run(j, v):
        value, tangent = jax.jvp(lambda v: f(j, v), (v,), (jnp.cos(v),))
        return value, tangent, jax.vjp(lambda v: f(j, v), v)[1](jnp.sin(value))[0]

    return jax.jit(run)


@pytest.mark.parametrize("form", FORMS)
def test_values_and_derivatives(form):
    j, v = items(101, 40)
    value, tangent, gradient = with_derivatives(summed(form, 40, backend="cpu"))(j, v)
    # Plain JAX has no reverse mode for a loop of unknown length, so the Jacobian is taken forwards.
    jacobian = jax.jit(jax.jacfwd(plain(form, 40), 1))(j, v)
    assert_close(value, jax.jit(plain(form, 40))(j, v))
    assert_close(tangent, jnp.tensordot(jacobian, jnp.cos(v)))
    assert_close(gradient, jnp.tensordot(jnp.sin(value), jacobian))


@slow
@pytest.mark.parametrize("form", [row, stencil, looped, ragged, arithmetic, window])
def test_only_the_entries_touched_cost_time(form):
    """Written out for each item, these results would hold 10^12 numbers."""
    j, v = items(250_000, 10**6)
    run = with_derivatives(summed(form, 10**6, backend="cpu"))
    assert all(np.isfinite(x).all() and np.any(x) for x in run(j, v))


@pytest.mark.parametrize("form", [row, pytest.param(ragged, marks=slow), pytest.param(looped, marks=slow)])
def test_a_shared_array_to_start_from_is_added_once_for_each_item(form):
    j, v = items(200_000, 10**6)
    start = np.zeros((10**6, 4), np.float32)
    start[7] = 1
    got = ps.kernel(form, (None, 0, 0), "sum")(start, j, v)
    assert_close(got, summed(form, 10**6)(j, v) + len(j) * start)


def mixed(j, v):
    counts = jnp.zeros(100, jnp.int32).at[j].add(1)
    return {"own": 2 * v, "sums": (v @ v, v > 0, counts, jnp.zeros((100, 4)).at[j].add(v))}


MIXED_AXES = {"own": 1, "sums": "sum"}


def mixed_by_vmap(j, v):
    results = jax.vmap(mixed, out_axes={"own": 1, "sums": 0})(j, v)
    return {**results, "sums": tuple(x.sum(0) for x in results["sums"])}


@pytest.mark.parametrize("n", [0, 77])
def test_sums_of_any_type_beside_other_results(n):
    j, v = items(n, 100)
    assert_close(ps.kernel(mixed, 0, MIXED_AXES, backend="cpu")(j, v), jax.jit(mixed_by_vmap)(j, v))


def test_a_batch_and_its_gradient():
    j, v = items(3 * 700, 100)
    j, v = j.reshape(3, -1), v.reshape(3, -1, 4)
    got, wanted = (with_derivatives(jax.vmap(f))(j, v) for f in (summed(row, 100), plain(row, 100)))
    assert_close(got, wanted)


@slow
def test_items_on_several_devices():
    j, v = items(400, 100)
    split = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices("cpu")), "items"), jax.P("items"))
    got = jax.jit(ps.kernel(mixed, 0, MIXED_AXES))(*jax.device_put((j, v), split))
    assert_close(got, mixed_by_vmap(j, v))


@each_backend
def test_on_a_gpu(backend):
    j, v = items(77, 100)
    with on(backend):
        got = jax.jit(ps.kernel(mixed, 0, MIXED_AXES))(j, v)
    assert_close(got, jax.jit(mixed_by_vmap)(j, v))


def gpu_program():
    def run(j, v):
        return ps.kernel(mixed, 0, MIXED_AXES)(j, v), with_derivatives(summed(ragged, 100))(j, v)

    return run, items(77, 100)


@slow
@pytest.mark.compiles
def test_it_compiles_for_a_gpu():
    assert compile_for_gpu(gpu_program)[0].kernels


@pytest.mark.parametrize(("form", "n"), [(row, 100_000), pytest.param(looped, 50, marks=slow)])
def test_xla_never_holds_a_large_result_for_all_items(form, n):
    j, v = items(n, 10**5)
    run = jax.jit(summed(form, 10**5, backend="xla"))
    assert run.lower(j, v).compile().memory_analysis().temp_size_in_bytes < 2**26
    assert_close(run(j, v), summed(form, 10**5)(j, v))


@slow
def test_more_terms_than_float32_can_count():
    j = jnp.zeros(2**24 + 2**20, jnp.int8)
    assert ps.kernel(lambda j: jnp.zeros(100).at[j].add(1.0), out_axes="sum")(j)[0] == len(j)


def test_a_scatter_that_cannot_stay_sparse_warns():
    j, v = items(9, 500)
    with pytest.warns(UserWarning, match=r"all 2,000 entries .* 'tanh' at .*test_sums.py"):
        got = summed(lambda *args: jnp.tanh(row(*args)), 500)(j, v)
    assert_close(got, plain(lambda *args: jnp.tanh(row(*args)), 500)(j, v))


@pytest.mark.parametrize("cores", [2, 8, 32])
def test_a_granular_gradient_has_a_part_for_every_core(cores, monkeypatch):
    """With the sizes of the contact forces' gradient."""
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    form = types.SimpleNamespace(outputs=[((11 * 10**5,), "float32")], cycles=4800)
    assert cpu.parts_of_sums(form, types.SimpleNamespace(count=10**5, outputs=[SUMMED])) == cores


@slow
def test_the_bits_and_the_memory_do_not_depend_on_the_threads():
    script = """if True:
        import hashlib, jax, jax.numpy as jnp, numpy as np, pallas_sim as ps
        rng = np.random.default_rng(0)
        j, v = rng.integers(0, 10**5, 10**6), rng.normal(size=(10**6, 4)).astype("f4")
        def f(j, v):
            return jnp.zeros((10**5, 4)).at[j].add(v), jnp.zeros(99).at[j % 99].add(v[0]), v, v[0]
        run = jax.jit(ps.kernel(f, out_axes="sum")).lower(j, v).compile()
        print([hashlib.sha256(np.asarray(x)).hexdigest() for x in run(j, v)])
        print(run.memory_analysis().temp_size_in_bytes)
    """
    command = [sys.executable, "-c", script]
    outputs = {
        subprocess.check_output(command, env={**os.environ, "PJRT_NPROC": n}) for n in ("1", "3", "32")
    }
    assert len(outputs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"out_axes": "mean"}, "entry 'mean'"),
        ({"out_axes": None}, "entry None"),
        ({"out_axes": (0, "sum", 0)}, "out_axes is a tuple of 3 but stands for a tuple of 2"),
        ({"out_axes": 2}, "axis 2"),
        ({"out_axes": (0, "sum"), "out_layout": "blocks"}, "must be 0"),
    ],
)
def test_bad_axes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ps.kernel(lambda x: (x, x), **options)(jnp.ones(3))

"""Derivatives of kernels, against JAX's own of `vmap` and, where JAX has none, finite differences."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import pallas_sim as ps
from pallas_sim.kernels.base import stages
from tests.kernels.cases import build
from tests.kernels.gpu.compiling import lower_for_gpu
from tests.kernels.test_against_vmap import assert_same

pytestmark = pytest.mark.usefixtures("x64")
rng = np.random.default_rng(2)


def scalar_loss(run, args):
    """A weighted sum of all float results, as a function of all float arguments; and those arguments."""
    floats = {k: x for k, x in enumerate(args) if jnp.issubdtype(x.dtype, jnp.floating)}

    def loss(floats):
        results = jax.tree.leaves(ps.unpack(run(*(floats.get(k, x) for k, x in enumerate(args)))))
        results = [jnp.nan_to_num(y).ravel() for y in results if jnp.issubdtype(y.dtype, jnp.floating)]
        return sum(jnp.sin(y + jnp.arange(len(y))).sum() for y in results)

    return loss, floats


def assert_close(result, expected, tolerance=1e-10):
    jax.tree.map(
        lambda x, y: np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance), result, expected
    )


@pytest.mark.parametrize(
    "name", ["small_algebra", "own_lookup", "updates", "branches", "scans", "transformations"]
)
def test_gradient_equals_that_of_vmap(name):
    f, in_axes, args = build(name)
    (loss, x), (reference, _) = (scalar_loss(over(f, in_axes), args) for over in (ps.kernel, jax.vmap))
    assert_close(jax.jit(jax.grad(loss))(x), jax.jit(jax.grad(reference))(x))


def springs(r, js, table, weights, k):
    def add(total, j):
        offset = r - table["r"][j]
        pull = lambda: total + k * table["mass"][j] * offset / jnp.linalg.norm(offset)  # noqa: E731
        return lax.cond(j % 3 > 0, pull, lambda: total), None

    return lax.scan(add, jnp.zeros(3), js)[0] * weights[js].sum()


SPRING_AXES = (0, 0, None, None, None)


def spring_loss(over, count=45, size=70, layout="batch_first"):
    draw = np.random.default_rng(3)
    js = draw.integers(0, size, (count, 4))
    x = draw.normal(size=(count, 3)), {"r": draw.normal(size=(size, 3)), "mass": draw.normal(size=size)}

    def loss(x):
        r, table, weights, k = x
        return jnp.sin(
            over(springs, SPRING_AXES)(ps.pack(r, layout), js, ps.pack(table, layout), weights, k)
        ).sum()

    return loss, (*x, draw.normal(size=size), 1.5)


@pytest.mark.parametrize(
    ("backend", "layout"),
    [("cpu", "records"), ("cpu", "blocks"), pytest.param("interpret", "batch_first", marks=pytest.mark.slow)],
)
def test_shared_cotangents_are_summed(backend, layout):
    loss, x = spring_loss(ps.kernel, layout=layout)
    with ps.backend(backend):
        assert_close(jax.jit(jax.grad(loss))(x), jax.grad(spring_loss(jax.vmap)[0])(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_gpus_sums_do_not_depend_on_the_order_of_the_items(dtype):
    j = rng.integers(0, 98, 3000)
    weights = (rng.normal(size=3000) * 10.0 ** rng.integers(-3, 3, 3000) * 10.0 ** (j % 7 * 10 - 30)).astype(
        dtype
    )
    weights[j == 5] = np.nan
    lookup = ps.kernel(lambda j, table: table[j], (0, None), backend="interpret")
    gradient = jax.jit(jax.grad(lambda table, j, weights: lookup(j, table) @ weights))
    result = gradient(np.ones(100, dtype), j, weights)
    np.testing.assert_array_equal(gradient(np.ones(100, dtype), j[::-1], weights[::-1]), result)
    np.testing.assert_allclose(
        result, [math.fsum(weights[j == k]) for k in range(100)], rtol=4 * np.finfo(dtype).eps
    )


def test_a_large_shared_cotangent_takes_linear_room_and_repeats_bit_for_bit():
    loss, x = spring_loss(ps.kernel, 200_000, 200_000)
    gradient = jax.jit(jax.grad(loss)).lower(x).compile()
    assert gradient.memory_analysis().temp_size_in_bytes < 500 * 200_000
    first = gradient(x)
    jax.tree.map(np.testing.assert_array_equal, gradient(x), first)
    step = jax.tree.map(lambda y: 1e-6 * np.sign(y), first)
    change = loss(jax.tree.map(np.add, x, step)) - loss(jax.tree.map(np.subtract, x, step))
    np.testing.assert_allclose(change, 2e-6 * sum(np.abs(y).sum() for y in jax.tree.leaves(first)), rtol=1e-4)


TRANSFORMS = {
    "jvp": lambda f, x: jax.jvp(f, (x,), (x,)),
    "jacfwd": lambda f, x: jax.jacfwd(lambda k: f((*x[:3], k[0] * k[1])))(jnp.array([1.0, 2.0])),
    "jacrev": lambda f, x: jax.jacrev(lambda x: jnp.stack([f(x), f(x) ** 2]))(x),
    "hessian_vector": lambda f, x: jax.jvp(jax.grad(f), (x,), (x,))[1],
    "grad_of_grad": lambda f, x: jax.grad(lambda x: (jax.grad(f)(x)[1]["r"] ** 2).sum())(x),
    "vmap_of_grad": lambda f, x: jax.vmap(jax.grad(f))(jax.tree.map(lambda y: jnp.stack([y, 2 * y]), x)),
    "grad_of_vmap": lambda f, x: jax.grad(
        lambda x: jax.vmap(lambda k: f((*x[:3], k)))(jnp.arange(2.0)).sum()
    )(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_compose(name):
    (loss, x), (reference, _) = spring_loss(ps.kernel), spring_loss(jax.vmap)
    result, expected = (jax.jit(lambda x, f=f: TRANSFORMS[name](f, x))(x) for f in (loss, reference))
    assert_close(result, expected)


def ragged(x, trips, table):
    """More trips than the tape holds, nested, and with a carry that the derivative needs."""

    def outer(state):
        t, y = state
        inner = lax.fori_loop(0, t % 3, lambda j, z: z + 0.01 * table[(7 * t + j) % 90] * jnp.cos(z), y)
        return t + 1, 0.9 * inner + 0.1 * jnp.sin(inner[::-1]) * x

    return lax.while_loop(lambda state: state[0] < trips, outer, (0, x))[1]


def test_while_loops_have_gradients():
    args = rng.normal(size=(19, 2)), rng.integers(0, 80, 19), rng.normal(size=90)
    (loss, x), (reference, _) = (
        scalar_loss(over(ragged, (0, 0, None)), args) for over in (ps.kernel, jax.vmap)
    )
    assert_close(jax.jit(jax.grad(loss))(x), jax.jit(jax.jacfwd(reference))(x))


def test_untaken_branches_and_spare_lanes_leak_no_nan():
    def root(x, scale):
        return lax.cond(x > 0, lambda: scale * jnp.sqrt(x) / x, lambda: 0.0)

    loss = lambda x, scale: ps.kernel(root, (0, None))(x, scale).sum()  # noqa: E731
    assert_same(
        jax.grad(loss, (0, 1))(jnp.array([-1.0, 0.0, 4.0]), 2.0), (jnp.array([0, 0, -0.125]), jnp.array(0.5))
    )


def test_a_hand_written_kernel_takes_a_custom_vjp():
    def blockwise(body, *arrays):
        spec = pl.BlockSpec((16,), lambda i: i)
        shape = jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype)
        return ps.pallas_call(body, shape, grid=2, in_specs=spec, out_specs=spec)(*arrays)

    def cube(x):
        return blockwise(lambda x, out: out.__setitem__(..., x**3), x)

    x = rng.normal(size=20)
    with pytest.raises(NotImplementedError, match=r"jax\.custom_vjp"):
        jax.grad(lambda x: cube(x).sum())(x)
    attached = jax.custom_vjp(cube)
    attached.defvjp(
        lambda x: (cube(x), x),
        lambda x, g: (blockwise(lambda x, g, out: out.__setitem__(..., 3 * x * x * g), x, g),),
    )
    assert_close(jax.grad(lambda x: attached(x).sum())(x), 3 * x * x)


def test_a_gradient_lowers_for_a_gpu():
    loss, x = spring_loss(ps.kernel)
    assert "springs_vjp" in lower_for_gpu(jax.grad(loss), x)


@jax.custom_vjp
def clipped_slope(x):
    return x


clipped_slope.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -0.1, 0.1),))


def test_work_on_whole_shared_arrays_is_differentiated_once_for_all_items():
    @jax.jit
    def scaled(x, j, r, k):
        return clipped_slope(k) * x / r.max() + (2 * r)[j]

    def loss(over, x, r, k):
        return jnp.sin(over(scaled, (0, 0, None, None))(x, np.arange(300)[::-1], r, k)).sum()

    args = *rng.normal(size=(2, 300)), 1.5
    with stages.collected() as found:
        result = jax.jit(jax.grad(loss, (1, 2, 3)), static_argnums=0)(ps.kernel, *args)
    assert_close(result, jax.grad(loss, (1, 2, 3))(jax.vmap, *args))
    programs = [text for name, stage, text in found if name.endswith("vjp") and stage == "allocate"]
    assert programs and not any(" loop " in text for text in programs)


def test_a_linear_kernel_can_be_transposed():
    x, matrix = rng.normal(size=(5, 3)), rng.normal(size=(2, 3))
    product = ps.kernel(lambda x, matrix: matrix @ x, (0, None))
    (result,) = jax.linear_transpose(lambda x: product(x, matrix), x)(np.ones((5, 2)))
    assert_close(result, np.ones((5, 2)) @ matrix)

"""A custom_vjp that clips, on data that the items share, against `jax.vmap`."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_sim as ps

X = np.linspace(0.1, 0.9, 20, dtype=np.float32)


@jax.custom_vjp
def clipped(tree):
    return tree


clipped.defvjp(lambda tree: (tree, None), lambda _, g: (jax.tree.map(lambda y: jnp.clip(y, -1, 1), g),))


@jax.custom_jvp
def clipped_by_its_rule(x):
    return x


clipped_by_its_rule.defjvp(lambda primals, tangents: jax.jvp(clipped, primals, tangents))


def repeated(f, start):
    return lax.fori_loop(0, 3, lambda _, now: f(now), start)


IN_THE_KERNEL = {
    "checkpoint": jax.checkpoint(lambda x, w: x * clipped(w)),
    "own branch": lambda x, w: lax.cond(x > 0.5, lambda: x * clipped(w), lambda: x),
    "own data in a loop": lambda x, w: repeated(lambda y: clipped(y * w), x),
    "constant in a loop": lambda x, w: repeated(lambda y: y * clipped(2.0), x * w),
}
IN_XLA = {
    "scan": lambda x, w: repeated(lambda y: y * clipped(w), x),
    "shared carry": lambda x, w: repeated(lambda s: (s[0] * s[1], clipped(s[1]) * 0.9), (x, w))[0],
    "after a scan": lambda x, w: (s := repeated(lambda s: (s[0] + 1, s[1] * 0.9), (x, w)))[0] * clipped(s[1]),
    "shared branch": lambda x, w: lax.cond(w > 0, lambda: x * clipped(w), lambda: x),
    "with own data": lambda x, w: jnp.multiply(*clipped((x, w))),
    "inner kernel": lambda x, w: ps.kernel(lambda y: y * clipped(w))(x * X[:3]).sum(),
    "rule of a custom_jvp": lambda x, w: x * clipped_by_its_rule(w),
}


def slopes(over, f):
    return jax.grad(lambda x, w: over(f, (0, None))(x, w).sum(), (0, 1))(X, 1.1)


def assert_close(result, expected):
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-5), result, expected)


@pytest.mark.parametrize("name", IN_THE_KERNEL | IN_XLA)
def test_a_rule_sees_what_it_sees_under_vmap(name):
    f = (IN_THE_KERNEL | IN_XLA)[name]
    expected = pytest.warns(match="custom_vjp") if name in IN_XLA else warnings.catch_warnings(action="error")
    with expected:
        assert_close(slopes(ps.kernel, f), slopes(jax.vmap, f))


def test_in_a_while_loop_a_rule_sees_the_items_that_are_still_running():
    def looped(x, w):
        return lax.fori_loop(0, (5 * x).astype(int), lambda _, y: y * clipped(w), x)

    def masked(x, w):
        return lax.fori_loop(0, 5, lambda k, y: jnp.where(k < (5 * x).astype(int), y * clipped(w), y), x)

    with pytest.warns(match="custom_vjp"):
        assert_close(slopes(ps.kernel, looped), slopes(jax.vmap, masked))


@pytest.mark.parametrize("f", [lambda x, w: x * clipped(w), lambda x, w: clipped(x) * w])
def test_under_vmap_a_rule_sees_the_sum_over_its_own_axis(f):
    def loss(over, x, w):
        return jax.vmap(over(f, (0, None)), (None, 0))(x, w).sum()

    w = jnp.array([0.5, 0.7, 0.9])
    with warnings.catch_warnings(action="error"):
        assert_close(loss(ps.kernel, X, w), loss(jax.vmap, X, w))
    with pytest.warns(match="custom_vjp"):
        assert_close(*(jax.grad(loss, (1, 2))(over, X, w) for over in (ps.kernel, jax.vmap)))


def test_vmap_alone_asks_for_no_derivative():
    def f(x):
        return clipped(lax.reduce(x, 0.0, lambda a, b: jnp.nextafter(a + b, 9.0), (0,)))

    x = X.reshape(2, 5, 2)
    assert_close(jax.vmap(ps.kernel(f))(x), x.sum(-1))


def test_under_vmap_a_custom_jvp_has_derivatives_of_any_order():
    sine = jax.custom_jvp(lambda x: jnp.sin(x))
    sine.defjvp(lambda x, t: (sine(*x), 2 * jnp.cos(*x) * t[0]))

    def curvature(over):
        mapped = jax.vmap(over(lambda x, w: (sine(x * w), x > w), (0, None)), (None, 0))
        return jax.hessian(lambda w: mapped(X, w)[0].sum())(X[:2])

    with warnings.catch_warnings(action="error"):
        assert_close(curvature(ps.kernel), curvature(jax.vmap))

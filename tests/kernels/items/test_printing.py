"""A kernel prints what its function prints when it is called for one item after another."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_sim as ps

X = np.float32([0.5, 9, 3, 40, 1.5])


def halving(x):
    jax.debug.print("start {} {pair} {name}", x, pair=jnp.stack([x, -x]), name="item", ordered=True)

    def halve(x):
        lax.cond(x > 8, lambda: jax.debug.print("large: {:.1f}", x, ordered=True), lambda: None)
        return x / 2

    def count(k, x):
        jax.debug.print("round {}", k, ordered=True)
        return x * x

    return lax.fori_loop(0, 2, count, lax.while_loop(lambda x: x > 1, halve, x))


def printed(capsys, f, *args):
    result = jax.block_until_ready(f(*args))
    jax.effects_barrier()
    return capsys.readouterr().out, result


def test_prints_in_loops_and_branches(capsys):
    one = jax.jit(halving)
    wanted, values = printed(capsys, lambda xs: [one(x) for x in xs], X)
    assert wanted.count("large") == 4
    text, got = printed(capsys, ps.kernel(halving, backend="cpu"), X)
    assert text == wanted
    np.testing.assert_array_equal(got, values)


@pytest.mark.slow
def test_a_gradient_and_a_batch_print_each_line_once(capsys):
    run = ps.kernel(halving, out_axes="sum", backend="cpu")
    wanted, _ = printed(capsys, run, X)
    text, gradient = printed(capsys, jax.jit(jax.grad(run)), X)
    assert text == wanted
    scale = 0.5 ** np.maximum(np.ceil(np.log2(X)), 0)
    np.testing.assert_allclose(gradient, 4 * X**3 * scale**4, rtol=1e-6)
    assert printed(capsys, jax.vmap(run), np.stack([X, X]))[0] == 2 * wanted


@pytest.mark.slow
def test_lines_beyond_the_room_are_reported():
    seen = []

    def chatter(n):
        lax.fori_loop(0, n, lambda k, _: jax.debug.callback(lambda k: seen.append(int(k)), k), None)

    with pytest.warns(UserWarning, match="ran 5,000 times"):
        ps.kernel(chatter, backend="cpu")(jnp.array([2, 5000]))
        jax.effects_barrier()
    assert seen == [0, 1, *range(4096)]

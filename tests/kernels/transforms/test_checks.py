"""`checkify` of a kernel, against that of `jax.vmap`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify

import pallas_sim as ps
from pallas_sim.kernels import builtin_kernel

TABLE = jnp.arange(3.0)


def asserted(x, table):
    checkify.check(x > 0, "{} is not positive", x)
    return x


FAULTS = {
    "nan": (lambda x, table: jnp.log(x), -1.0),
    "hidden nan": (lambda x, table: jnp.where(x > 0, jnp.sqrt(x), 0), -1.0),
    "nan in a loop": (lambda x, table: lax.fori_loop(0, 3, lambda _, y: jnp.sqrt(y), x), -1.0),
    "read": (lambda x, table: table[x.astype(int)], 7.0),
    "division": (lambda x, table: 1 / x, 0.0),
    "own check": (asserted, -1.0),
}


@pytest.mark.filterwarnings("ignore:the kernel asserted")
@pytest.mark.parametrize("name", FAULTS)
def test_checks_see_what_they_see_under_vmap(name):
    f, bad = FAULTS[name]
    ours, theirs = (
        jax.jit(checkify.checkify(m(f, (0, None)), checkify.all_checks)) for m in (ps.kernel, jax.vmap)
    )
    for last in (2.0, bad):
        (error, result), (expected, values) = (run(jnp.array([1.0, last]), TABLE) for run in (ours, theirs))
        assert error.get() == expected.get() and (error.get() is None) == (last != bad)
        np.testing.assert_allclose(result, values, rtol=1e-6)


def message(f, *args):
    return checkify.checkify(f, checkify.float_checks)(*args)[0].get()


@pytest.mark.parametrize("size", [3, 100])
def test_checks_see_into_derivatives(size):
    run = ps.kernel(lambda x, table: jnp.sqrt(x * x * table[0]), (0, None))
    for slope in (
        lambda x: jax.grad(lambda table: run(x, table).sum())(jnp.ones(size)),
        lambda x: jax.jvp(lambda x: run(x, jnp.ones(size)), (x,), (x,)),
    ):
        assert message(slope, jnp.ones(2)) is None
        assert message(slope, jnp.zeros(2))


def test_loops_of_any_length_are_checked_and_keep_their_gradient():
    run = ps.kernel(lambda x: lax.fori_loop(0, x.astype(int), lambda _, y: jnp.log(y), x))
    assert message(run, jnp.array([1.0, 3.0])) is None
    assert "log" in message(run, jnp.array([1.0, 5.0]))
    checked = checkify.checkify(run, checkify.float_checks)
    np.testing.assert_allclose(jax.grad(lambda x: checked(x)[1].sum())(jnp.array([0.5, 1.5])), [1, 1 / 1.5])


def test_a_write_out_of_range_is_seen():
    run = ps.kernel(lambda k, table: table.at[k].add(1), (0, None))
    checked = checkify.checkify(run, checkify.index_checks)
    assert checked(jnp.array([0, 2]), TABLE)[0].get() is None
    assert "index 7 is out of bounds" in checked(jnp.array([0, 7]), TABLE)[0].get()


def test_a_built_in_kernel_answers_for_its_results_alone():
    run = builtin_kernel(lambda x: jnp.where(x > -2, jnp.sqrt(x), 0))
    assert message(run, jnp.array([1.0, -3.0])) is None
    assert "nan" in message(run, jnp.array([1.0, -1.0]))


def test_users_checks_alone_leave_a_kernel_in_place():
    assert "pallas_sim" in jax.jit(checkify.checkify(ps.kernel(jnp.log))).lower(TABLE).as_text()

"""CasADi's own values and Jacobians, in the layout of an imported function."""

import casadi as ca
import jax
import numpy as np

import pallas_sim as ps


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def values(function, *batches):
    """One array per output, each with a leading axis of items."""
    results = [function.call([ca.DM(np.asarray(x, float)) for x in item]) for item in zip(*batches)]
    dense = [np.array([y.full() for y in column]) for column in zip(*results)]
    return tuple(y[..., 0] if y.shape[-1] == 1 else y for y in dense)


def assert_values(function, *batches, rtol=1e-11, atol=1e-12):
    """The default tolerances are for float64, and allow for rounding that grows over many operations."""
    ours = as_tuple(ps.from_casadi(function)(*batches))
    for name, y, expected in zip(function.name_out(), ours, values(function, *batches), strict=True):
        assert y.shape == expected.shape, name
        np.testing.assert_allclose(y, expected, rtol, atol, err_msg=name)


def jacobians(function, x):
    """(items, outputs, inputs), for a function from one vector to another."""
    symbol = ca.MX.sym("x", function.sparsity_in(0))
    jacobian = ca.Function("jacobian", [symbol], [ca.jacobian(function(symbol), symbol)])
    return np.array([jacobian(row).full() for row in np.asarray(x, float)])


def our_jacobians(function, x, mode=jax.jacrev):
    return jax.jit(jax.vmap(mode(ps.from_casadi(function))))(x)


def assert_jacobians(function, x, mode=jax.jacrev, rtol=1e-9, atol=1e-11):
    np.testing.assert_allclose(our_jacobians(function, x, mode), jacobians(function, x), rtol, atol)


def of_vector(size, build, kind=ca.SX):
    """The function of one vector whose result stacks the expressions `build(x)`."""
    x = kind.sym("x", size)
    return ca.Function("f", [x], [ca.densify(ca.veccat(*build(x)))], ["x"], ["y"])

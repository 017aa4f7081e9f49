import itertools

import casadi as ca
import jax
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.casadi import matrix_nodes
from tests.casadi import reference
from tests.casadi.reference import of_vector

UNARY = """neg exp log sqrt sq twice sin cos tan asin acos atan not floor ceil fabs sign erf inv sinh
    cosh tanh asinh acosh atanh erfinv log1p expm1""".split()  # noqa: SIM905
BINARY = """add sub mul div pow constpow lt le eq ne and or fmod copysign if_else_zero fmin fmax atan2 hypot
    remainder""".split()  # noqa: SIM905
EDGES = [0.0, -0.0, 0.5, -0.5, 0.75, -0.875, 1, -1, 1.5, 2, -2, 2.5, -2.5, 3, 5, -7, np.inf, -np.inf, np.nan]


def code(name):
    return getattr(ca, f"OP_{name.upper()}")


def every_operation(x):
    return [ca.SX.unary(code(op), x[0]) for op in UNARY] + [
        ca.SX.binary(code(op), x[0], x[1]) for op in BINARY
    ]


def test_the_lists_hold_every_scalar_operation_of_casadi():
    others = """assign const input output parameter call map mtimes transpose dot bilin rank1 horzcat vertcat
        diagcat horzsplit vertsplit diagsplit reshape subref subassign getnonzeros addnonzeros setnonzeros
        project assertion monitor norm2 norm1 norminf normf mmin mmax horzrepmat horzrepsum printme lift
        einstein convexify sparsity_cast dump kron kron_contract"""
    names = {name[3:].lower() for name in dir(ca) if name.startswith("OP_")}
    assert names - set(others.split()) - set(matrix_nodes.RULES) == {*UNARY, *BINARY}


@pytest.mark.parametrize(
    ("backend", "dtype"), [("auto", "f4"), ("auto", "f8"), ("xla", "f8"), ("interpret", "f4")]
)
def test_values_at_zeros_ties_infinities_and_nan(backend, dtype):
    f = of_vector(2, every_operation)
    x = np.array(list(itertools.product(EDGES, repeat=2)), dtype)
    with jax.enable_x64(dtype == "f8"), ps.backend(backend):
        ours = np.asarray(ps.from_casadi(f)(x))
    assert ours.dtype == dtype
    for op, y, expected in zip(UNARY + BINARY, ours.T, reference.values(f, x)[0].T):
        np.testing.assert_allclose(y, expected, rtol=16 * np.finfo(dtype).eps, err_msg=op)
        if op not in ("fmin", "fmax"):  # C leaves the order of the two zeros open
            zero = expected == 0
            np.testing.assert_array_equal(np.signbit(y[zero]), np.signbit(expected[zero]), err_msg=op)


def test_remainders_of_large_numbers_and_extreme_hypot_are_exact(x64):
    f = of_vector(2, lambda x: [ca.fmod(x[0], x[1]), ca.remainder(x[0], x[1]), ca.hypot(x[0], x[1])])
    x = np.array([[1e17, 0.1], [-1e300, 3], [1e308, 1.5e308], [3e-200, 4e-200], [6.0, 0.1], [1e200, -7e199]])
    reference.assert_values(f, x, rtol=1e-15, atol=0)


def test_erfinv_keeps_its_digits_near_one_in_float32():
    x = np.float32([[0.9], [0.999], [0.99999], [-0.99999], [1e-20]])
    reference.assert_values(of_vector(1, lambda x: [ca.erfinv(x)]), x, rtol=1e-6, atol=0)


def test_tiny_and_infinite_constants_survive(x64):
    f = of_vector(
        1, lambda x: [x * 1e-300, x + 1e-17, ca.fmin(x, ca.inf), x * 1e300, x > -ca.inf, ca.SX.nan()]
    )
    reference.assert_values(f, np.array([[0.0], [3.0]]), rtol=1e-15, atol=0)


def test_float32_warns_of_a_constant_that_it_cannot_hold():
    with pytest.warns(RuntimeWarning, match="1e-60.*float32"):
        y = ps.from_casadi(of_vector(1, lambda x: [x * 1e-60, x * 1e-30]))(np.ones((1, 1)))
    np.testing.assert_array_equal(y, np.float32([[0, 1e-30]]))


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_slopes_match_wherever_casadi_has_one(x64, mode):
    f = of_vector(2, every_operation)
    x = np.array(list(itertools.product(EDGES[:-3], repeat=2)))
    ours, theirs = np.asarray(reference.our_jacobians(f, x, mode)), reference.jacobians(f, x)
    for k, op in enumerate(UNARY + BINARY):
        finite = np.isfinite(theirs[:, k])
        assert finite.any()
        np.testing.assert_allclose(ours[:, k][finite], theirs[:, k][finite], 1e-12, 1e-15, err_msg=op)


def random_graph(seed, size):
    """Each operation at least once, on arguments squeezed into its domain, with results kept near one."""
    rng = np.random.default_rng(seed)
    domains = dict.fromkeys(
        ["log", "sqrt", "inv", "acosh", "log1p", "pow", "constpow"], lambda a: 1.5 + a * a
    )
    domains |= dict.fromkeys(["asin", "acos", "atanh", "erfinv", "tan"], lambda a: 0.9 * ca.sin(a))

    def build(x):
        pool = ca.vertsplit(x)
        for op in rng.permutation(np.resize(UNARY + BINARY, size)):
            a, b, c = (pool[k] for k in rng.choice(len(pool), 3, replace=False))
            a = domains.get(op, lambda a: a)(a)
            b = 0.5 + b * b if op in ("div", "fmod", "remainder") else b
            a = a > c if op in ("not", "and", "or", "if_else_zero") else a
            y = ca.SX.unary(code(op), a) if op in UNARY else ca.SX.binary(code(op), a, b)
            pool.append(ca.atan(y) + rng.uniform(0.3, 0.7) * c)
        return [sum(pool[k::3]) for k in range(3)]

    return of_vector(4, build), rng.normal(size=(37, 4))


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(k, marks=pytest.mark.slow) for k in range(2, 12))])
def test_random_graphs(x64, seed):
    f, x = random_graph(seed, 48 if seed < 2 else 150)
    reference.assert_values(f, x)
    reference.assert_jacobians(f, x, (jax.jacfwd, jax.jacrev)[seed % 2])


@pytest.mark.slow
def test_second_derivatives_of_a_random_graph(x64):
    f, x = random_graph(100, 48)
    ours = jax.hessian(lambda x: ps.from_casadi(f)(x)[0])(x[0])
    s = f.sx_in(0)
    np.testing.assert_allclose(ours, ca.Function("h", [s], [ca.hessian(f(s)[0], s)[0]])(x[0]), 1e-9, 1e-11)


@pytest.mark.smoke
@pytest.mark.parametrize("kind", [ca.SX, ca.MX])
def test_a_branch_not_taken_leaks_no_nan(kind):
    f = ps.from_casadi(of_vector(1, lambda x: [ca.if_else(x > 0, ca.sqrt(x), 0)], kind))
    x = np.float32([[-1], [0], [1]])
    np.testing.assert_array_equal(f(x), [[0], [0], [1]])
    np.testing.assert_array_equal(jax.grad(lambda x: f(x).sum())(x), [[0], [0], [0.5]])
    np.testing.assert_array_equal(jax.jvp(f, (x,), (np.ones_like(x),))[1], [[0], [0], [0.5]])


@pytest.mark.parametrize(("outer", "inner"), list(itertools.product([jax.jacfwd, jax.jacrev], repeat=2)))
def test_second_derivatives_of_a_branch_not_taken_are_zero(outer, inner):
    def build(v):
        x, y = ca.vertsplit(v)
        return [ca.if_else(x > 0, ca.sin(ca.log(x)) * y * y, 3 * x * y) + ca.fmax(ca.sqrt(x - 2) * y, -1)]

    f = ps.from_casadi(of_vector(2, build))
    hessians = jax.vmap(outer(inner(lambda v: f(v)[0])))(np.float32([[-1, 2], [0, 2], [1, 2]]))
    np.testing.assert_allclose(hessians, [[[0, 3], [3, 0]]] * 2 + [[[-4, 4], [4, 0]]], atol=1e-6)


def test_a_singular_value_may_also_feed_the_condition():
    def build(x):
        distance = ca.norm_2(x)
        return [ca.if_else(distance > 1e-6, x / distance, ca.SX.zeros(2))]

    ours = reference.our_jacobians(of_vector(2, build), np.float32([[0, 0], [2, 0]]))
    np.testing.assert_array_equal(ours, [[[0, 0], [0, 0]], [[0, 0], [0, 0.5]]])

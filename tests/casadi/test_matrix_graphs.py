import casadi as ca
import jax
import numpy as np
import pytest

import pallas_sim as ps
from tests.casadi import reference
from tests.casadi.reference import of_vector

pytestmark = pytest.mark.usefixtures("x64")

GRID = [0, 0.5, 1.5, 2, 3.5, 4]
FINE = np.cumsum(np.random.default_rng(0).uniform(0.01, 0.1, 77))


def points(size, low=-1.0, high=1.0):
    return np.random.default_rng(size).uniform(low, high, (21, size))


def table(count):
    return np.random.default_rng(count).normal(size=count)


def step(**options):
    x, u = ca.SX.sym("x", 2), ca.SX.sym("u")
    return ca.Function("step", [x, u], [ca.vertcat(x[1] * u, ca.sin(x[0]))], options)


def solving_step():
    """CasADi cannot expand this one, so what calls it is taken apart node by node."""
    x, u = ca.MX.sym("x", 2), ca.MX.sym("u")
    return ca.Function("solving", [x, u], [ca.solve(ca.blockcat([[u, 2], [3, x[0]]]), x)])


def calls(x):
    results = [step(never_inline=True)(x[:2], x[2])]
    for g in step(), solving_step():
        states, controls = ca.reshape(x, 2, 3), x[:3].T
        results += [g(g(x[:2], x[2]), x[3]), g.mapaccum(3)(x[:2], controls), g.fold(3)(x[:2], controls)]
        results += [g.map(3, how)(states, controls) for how in ("serial", "thread")]
        results += [
            g.map(3, [False, True], [True])(states, x[0]),
            g.map("m", "serial", 3, [1], [0])(states, x[0]),
        ]
    return results


def algebra(x):
    a, v = ca.reshape(x[:9], 3, 3), x[9:]
    sparse = ca.project(a, ca.Sparsity.lower(3))
    changed = ca.MX(a)
    changed[1, :] = v.T
    whole = [
        a @ v,
        sparse.T @ a,
        ca.cos(sparse) + a * v[0],
        changed,
        ca.bilin(a, v, v),
        ca.diagsplit(a, 3)[0],
    ]
    small = [ca.norm_2(v), ca.norm_1(v), ca.mmax(a), ca.logsumexp(300 * v), ca.cumsum(v), ca.repmat(v, 1, 2)]
    return [*whole, *small, ca.det(a), v.attachAssert(v[0] < 9, "large"), ca.stop_diff(v * v, 1) * v]


def solves(x):
    a, b = ca.reshape(x[:9], 3, 3), x[9:]
    symmetric = a @ a.T + ca.DM.eye(3)
    swapped = ca.blockcat([[ca.MX(1, 1), b[0] + 2], [b[1] + 2, b[2]]])  # no pivot on the diagonal
    linear = ca.Linsol("linear", "qr", a.sparsity())
    named = [
        ca.solve(symmetric, b, "ldl"),
        ca.solve(a, b, "lapacklu"),
        linear.solve(a, ca.horzcat(b, 2 * b), True),
    ]
    triangular = [ca.solve(ca.triu(symmetric), b), ca.solve(ca.tril(symmetric), b)]
    return [ca.solve(a, b), *named, *triangular, ca.solve(swapped, b[:2]), ca.inv(a), ca.pinv(a[:, :2])]


def switches(x):
    cases = [ca.sqrt(x[1] + 1), x[1] ** 2, ca.MX(1, 1)]
    return [
        ca.conditional(3 * x[0] + 1, cases, x[1] * 5, True),
        ca.if_else(x[0] > 0, ca.log(x[0]), x[1], True),
    ]


def computed_indices(x):
    a, i = ca.reshape(x[:9], 3, 3), 1.4 * (x[9:] + 1)
    changed = ca.MX(x[:4])
    changed.nz[2 * i[:2]] = x[4:6]
    read = [a.nz[3 * i], a[i[:2], :], a[:, i[0]], a[i[:2], i[1:]], ca.MX(ca.DM([5, 6, 8])).nz[i]]
    return [*read, changed, ca.find(x[:3] > 0.3), ca.low(ca.cumsum(x[:4] ** 2), x[9:])]


def linear_tables(x):
    plane = ca.interpolant("plane", "linear", [GRID, GRID[:4]], table(48))
    lines = [ca.interpolant("line", "linear", [grid], table(len(grid))) for grid in (GRID, FINE, [0, 1])]
    return [plane(x), *(line(x[0]) for line in lines), lines[0](x.T)]


def splines(x):
    surface = ca.interpolant("surface", "bspline", [GRID, GRID[:5]], table(60), {"degree": [3, 1]})
    curves = [ca.interpolant("curve", "bspline", [grid], table(len(grid))) for grid in (GRID, FINE)]
    return [surface(x), *(curve(x[0]) for curve in curves)]


def spline_nodes(x):
    knots = [0, 0, 0, 1, 2.5, 2.5, 4, 4, 4]
    fixed = ca.bspline(x[0], ca.DM(table(12)), [knots], [2], 2, {})
    return [fixed, ca.bspline(x[1], ca.repmat(x, 3), [knots], [2], 1, {}), ca.jacobian(fixed, x)]


def variable_tables(x):
    values = ca.vertcat(x, x * x, 1, 2)
    inline = ca.interpolant("inline", "linear", [GRID], table(6), {"inline": True})
    both = ca.interpolant("both", "linear", [3, 2], 1)(x, ca.vertcat(0, 1, 6 + x[0], -1, 2), values)
    return [ca.interpolant("line", "linear", [GRID], 1)(x[0], values), both, inline(x[1])]


CASES = {
    calls: points(6),
    algebra: points(12),
    solves: points(12),
    switches: points(2),
    computed_indices: points(12),
    linear_tables: np.concatenate(
        [points(2, -1, 5), [[0, 0], [1.5, 0.5], [4, 2], [FINE[31], 1], [FINE[-1], 0]]]
    ),
    splines: np.concatenate(
        [points(2, -0.5, 4.5), [[0, 0.1], [2, 1], [4, 3], [FINE[31], 1], [FINE[-1], 0.2]]]
    ),
    spline_nodes: points(2, -0.5, 4.5),
    variable_tables: points(2, -1, 5),
}
QUICK = (switches, linear_tables, splines)


@pytest.mark.parametrize("build", CASES)
def test_values(build):
    # The random matrices have condition numbers up to 1e3, and least squares squares them.
    reference.assert_values(of_vector(CASES[build].shape[1], build, ca.MX), CASES[build], rtol=1e-9)


@pytest.mark.parametrize(
    "build", [b if b in QUICK else pytest.param(b, marks=pytest.mark.slow) for b in CASES]
)
def test_jacobians(build):
    x = CASES[build]
    f = of_vector(x.shape[1], build, ca.MX)
    if build not in (computed_indices, spline_nodes):
        reference.assert_jacobians(f, x, rtol=1e-8)
        return
    # CasADi fails to differentiate the first, and leaves out a spline's slope by its coefficients.
    steps = 1e-6 * np.eye(x.shape[1])
    central = [(reference.values(f, x + h)[0] - reference.values(f, x - h)[0]) / 2e-6 for h in steps]
    np.testing.assert_allclose(reference.our_jacobians(f, x), np.stack(central, -1), atol=1e-8)


@pytest.mark.parametrize("build", [linear_tables, splines, computed_indices])
def test_values_of_derivatives_that_casadi_built(build):
    size = CASES[build].shape[1]
    f = of_vector(size, lambda x: [ca.gradient(ca.sumsqr(ca.veccat(*build(x))), x)], ca.MX)
    reference.assert_values(f, CASES[build], rtol=1e-9)


def test_interpolants_called_from_sx_and_imported_directly():
    reference.assert_values(of_vector(2, lambda x: linear_tables(x)[:2] + splines(x)[1:2]), CASES[splines])
    reference.assert_values(ca.interpolant("curve", "bspline", [GRID], table(6)), points(1, 0, 4))


def test_a_spline_through_variable_values():
    curve = ca.interpolant("curve", "bspline", [GRID], 1)
    reference.assert_values(curve, points(1, 0, 4), points(6), rtol=1e-6)  # CasADi fits it iteratively


def test_a_solve_has_the_right_slopes_at_the_identity():
    f = of_vector(4, lambda x: [ca.solve(ca.reshape(x, 2, 2), ca.DM([1, 2]))], ca.MX)
    reference.assert_jacobians(f, np.array([[1.0, 0, 0, 1], [0, 1, 1, 0]]))


def test_larger_determinants_and_inverse_nodes_match_numpy():
    a, matrices = ca.MX.sym("a", 5, 5), points(25).reshape(-1, 5, 5)
    determinant, inverse = ps.from_casadi(ca.Function("f", [a], [ca.det(a), ca.inv_node(a)]))(matrices)
    np.testing.assert_allclose(determinant[:, 0], np.linalg.det(matrices), rtol=1e-11)
    np.testing.assert_allclose(inverse, np.linalg.inv(matrices), rtol=1e-9)


def test_inputs_marked_as_not_differentiable_have_no_slope():
    x, p = ca.SX.sym("x"), ca.SX.sym("p")
    f = ps.from_casadi(ca.Function("f", [x, p], [x * p], {"is_diff_in": [True, False]}))
    assert jax.grad(lambda x, p: f(x, p)[0], (0, 1))(2.0, 3.0) == (3, 0)


class Doubler(ca.Callback):
    def __init__(self):
        super().__init__()
        self.construct("doubler", {})

    def eval(self, args):
        return [2 * args[0]]


def opaque(name):
    s = ca.SX.sym("s")
    return {
        "planner": lambda: ca.nlpsol("planner", "sqpmethod", {"x": s, "f": s * s}, {"qpsol": "qrqp"}),
        "flow": lambda: ca.integrator("flow", "cvodes", {"x": s, "ode": -s}, 0, 1),
        "root": lambda: ca.rootfinder("root", "newton", ca.Function("r", [s], [s**3 - 1])),
        "doubler": Doubler,
    }[name]()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("planner", "NLP solver"),
        ("flow", "integrator plugin"),
        ("root", "root finder"),
        ("doubler", "callback"),
    ],
)
def test_what_cannot_become_a_kernel_is_refused_by_name(name, kind, tmp_path):
    node, x = opaque(name), ca.MX.sym("x")
    middle = ca.Function("middle", [x], [node.call([x] + [ca.MX()] * (node.n_in() - 1))[0]])
    outer = ca.Function("outer", [x], [middle(x + 1)])
    with pytest.raises(ValueError, match=f"outer cannot become a kernel: it calls '{name}'.*middle.*{kind}"):
        ps.from_casadi(outer)
    if name != "doubler":  # CasADi cannot save a callback
        outer.save(str(tmp_path / "outer.casadi"))
        with pytest.raises(ValueError, match=f"outer.casadi holds '{name}', an? {kind}"):
            ps.from_casadi(tmp_path / "outer.casadi")


def test_an_operation_without_a_scalar_form_is_named():
    a = ca.MX.sym("a", 2, 2)
    with pytest.raises(ValueError, match="uses the operation 'convexify'"):
        ps.from_casadi(ca.Function("f", [a], [ca.convexify(a + a.T, {"strategy": "regularize"})]))


def test_free_variables_are_named():
    x, gain = ca.SX.sym("x"), ca.SX.sym("gain")
    with pytest.raises(ValueError, match="free variables gain"):
        ps.from_casadi(ca.Function("f", [x], [x * gain], {"allow_free": True}))


def test_functions_past_the_limit_are_refused():
    inner, a = of_vector(1, lambda x: [sum(ca.sin(k * x) for k in range(1, 400))]), ca.MX.sym("a", 100, 100)
    for f in inner.map(5000), ca.Function("f", [a], [a @ a]), ca.Function("f", [a], [ca.inv(a)]):
        with pytest.raises(ValueError, match="more than 1,000,000 scalar operations"):
            ps.from_casadi(f)


def test_a_banded_solve_stays_small():
    a, b = ca.MX.sym("a", ca.Sparsity.banded(200, 1)), ca.MX.sym("b", 200)
    assert ps.from_casadi(ca.Function("f", [a, b], [ca.solve(a, b)])).manifest.operations < 30 * 200

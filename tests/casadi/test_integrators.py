"""The integrator plugin "rk" against CasADi's own evaluation of it."""

import casadi as ca
import numpy as np
import pytest

import pallas_sim as ps
from tests.casadi import reference

POINTS = np.random.default_rng(0).uniform(-1, 1, (3, 6))


def pendulum(times, kind=ca.MX, **options):
    """Driven by the time, a parameter and a control, with a running cost."""
    x, p, u, t = kind.sym("x", 2), kind.sym("p"), kind.sym("u"), kind.sym("t")
    ode = ca.vertcat(x[1], u * t - p * ca.sin(x[0]))
    problem = {"x": x, "p": p, "u": u, "t": t, "ode": ode, "quad": ca.sumsqr(x) + u * u}
    return ca.integrator("advance", "rk", problem, 0.25, times, {"number_of_finite_elements": 4} | options)


def flow(z, times=(0.25, 0.4, 1.0), **options):
    result = pendulum(list(times), **options)(x0=z[:2], p=z[2], u=z[3 : 3 + len(times)].T)
    return ca.veccat(result["xf"], result["qf"])


CASES = {
    "one interval": lambda z: flow(z, [0.5], kind=ca.SX),
    "a grid of times": flow,
    "tangents": lambda z: ca.jtimes(flow(z), z, ca.horzcat(z, z * z)),
    "adjoints": lambda z: ca.jtimes(flow(z), z, ca.reshape(ca.DM(range(18)), 9, 2), True),
    "hessian": lambda z: ca.jtimes(ca.gradient(ca.sumsqr(flow(z, [0.4, 0.5])), z), z, ca.horzcat(z, z * z)),
}


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("case", CASES)
def test_values_and_casadis_derivatives_agree(case):
    reference.assert_values(reference.of_vector(6, lambda z: [CASES[case](z)], ca.MX), POINTS)


def test_the_integrator_itself_is_imported_and_differentiated_in_the_default_precision():
    advance = pendulum(0.5)
    result = ps.from_casadi(advance)(x0=POINTS[0, :2], p=1.0, u=0.5)[0]
    np.testing.assert_allclose(result, advance(x0=POINTS[0, :2], p=1, u=0.5)["xf"].full()[:, 0], rtol=1e-5)
    function = reference.of_vector(6, lambda z: [flow(z, [0.5])], ca.MX)
    reference.assert_jacobians(function, POINTS, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("debug", [False, True])
def test_a_file_may_hold_rk_but_no_other_plugin(tmp_path, debug):
    path, x = str(tmp_path / "f.casadi"), ca.SX.sym("x")
    pendulum(0.5).save(path, {"debug": debug})
    assert ps.from_casadi(path).manifest == ps.from_casadi(pendulum(0.5)).manifest
    ca.integrator("stiff", "collocation", {"x": x, "ode": -x}, 0, 1).save(path, {"debug": debug})
    with pytest.raises(ValueError, match="holds 'stiff', an integrator plugin other than 'rk'"):
        ps.from_casadi(path)


def test_too_many_steps_are_refused_at_once():
    with pytest.raises(ValueError, match="more than 1,000,000 scalar operations"):
        ps.from_casadi(pendulum(0.5, number_of_finite_elements=10**6))


def test_events_are_refused_and_not_stepped_over():
    x = ca.SX.sym("x", 2)
    ball = ca.integrator("bounce", "rk", {"x": x, "ode": ca.vertcat(x[1], -9.8), "zero": x[0]}, 0, 1)
    with pytest.raises(ValueError, match=r"bounce.* is an integrator with events"):
        ps.from_casadi(ball)

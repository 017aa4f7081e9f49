"""After install(), mujoco.mjx is this package, however a program has imported it."""

import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim import mjx
from pallas_sim.mjx import math
from pallas_sim.mjx.installation import uninstall
from tests.rigid.scenes import model_of

PROGRAM = """
import mujoco.mjx
from mujoco import mjx
from mujoco.mjx import Data, render, step
from mujoco.mjx._src import math, support
from mujoco.mjx._src.smooth import kinematics
from mujoco.mjx._src.types import JointType
"""


@pytest.fixture
def program(monkeypatch):
    module = types.ModuleType("program")
    monkeypatch.setitem(sys.modules, "program", module)
    yield module
    uninstall()


def assert_runs_here(program):
    assert program.mjx.step is program.mujoco.mjx.step is program.step is mjx.step
    assert program.Data is mjx.Data and program.kinematics is mjx.kinematics
    assert program.support.contact_force is mjx.contact_force
    assert program.JointType.FREE.qpos_width() == 7
    np.testing.assert_array_equal(program.math.quat_inv(jnp.ones(4)), [1, -1, -1, -1])
    with pytest.raises(NotImplementedError, match="has no render"):
        program.render()


@pytest.mark.parametrize("imports_first", [True, False])
def test_imports_before_and_after(program, imports_first):
    original = pytest.importorskip("mujoco.mjx").step
    if imports_first:
        exec(PROGRAM, vars(program))
    mjx.install()
    if not imports_first:
        exec(PROGRAM, vars(program))
    assert_runs_here(program)
    uninstall()
    assert sys.modules["mujoco.mjx"].step is original


def test_a_function_that_was_wrapped_before(program):
    step = jax.jit(pytest.importorskip("mujoco.mjx").step)
    mjx.install(max_contacts=3)
    model = mjx.put_model(model_of('<body><joint type="slide" axis="0 0 1"/><geom size="0.1"/></body>'))
    data = step(model, mjx.make_data(model))
    np.testing.assert_allclose(data.qvel, [-9.81 * 0.002], rtol=1e-6)
    assert len(data._found.dist) == 3


def test_without_mujoco_mjx(program, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("mujoco.mjx.")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "mujoco.mjx", None)  # which makes its import fail
    mjx.install()
    exec(PROGRAM, vars(program))
    assert_runs_here(program)


def test_the_math_is_mjxs():
    theirs = pytest.importorskip("mujoco.mjx._src.math")
    q, p, v, motion, inertia = (
        jnp.sin(size + jnp.arange(size) * k) for k, size in enumerate((4, 4, 3, 6, 10), 1)
    )
    unit = math.normalize(q)
    calls = {
        "rotate": (v, q),
        "quat_to_mat": (q,),
        "quat_sub": (unit, math.normalize(p)),
        "quat_integrate": (unit, v, 0.3),
        "axis_angle_to_quat": (jnp.array([0, 0, 1]), jnp.array([0.4])),
        "transform_motion": (motion, v, math.quat_to_mat(unit)),
        "motion_cross": (motion, motion[::-1]),
        "motion_cross_force": (motion, motion[::-1]),
        "inert_mul": (inertia, motion),
    }
    for name, args in calls.items():
        np.testing.assert_allclose(
            getattr(math, name)(*args), getattr(theirs, name)(*args), atol=1e-6, err_msg=name
        )

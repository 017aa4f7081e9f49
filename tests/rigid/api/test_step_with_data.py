"""A step that reports what it has solved for."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from tests.rigid import oracle
from tests.rigid.scenes import FLOOR, model_of

LEG = """
<body pos="0 0 0.09"><joint type="slide" axis="0 0 1"/><joint type="slide" axis="1 0 0"/><geom size="0.1"/>
  <body pos="0.1 0 0.1"><joint name="knee" axis="0 1 0" pos="0.02 0 0"/>
    <geom size="0.03" pos="0.1 0 0" contype="0" conaffinity="0"/><site name="imu" pos="0.1 0 0"/>
  </body>
</body>"""
PARTS = '<actuator><motor joint="knee" gear="0.1"/></actuator><sensor><accelerometer site="imu"/></sensor>'


def hopper(integrator):
    return oracle.converged(model_of(FLOOR + LEG, PARTS, f'<option integrator="{integrator}"/>'))


@pytest.mark.parametrize(
    ("integrator", "n"),
    [("Euler", 3), ("RK4", 1), pytest.param("implicitfast", jnp.int32(3), marks=pytest.mark.slow)],
)
def test_the_data_is_of_the_last_steps_start(x64, integrator, n):
    model = hopper(integrator)
    system, snapshots = rigid.load(model), oracle.trajectory(model, count=3, every=3)
    after, data = jax.device_get(rigid.step_with_data(oracle.state_of(system, snapshots), system, n))
    assert data.ncon.all()
    for k, now in enumerate(map(copy.copy, snapshots)):
        for _ in range(n - 1):
            mujoco.mj_step(model, now)
        start = copy.copy(now)
        mujoco.mj_forward(model, start)
        oracle.assert_data_matches(model, start, oracle.pick(data, k))
        mujoco.mj_step(model, now)
        oracle.assert_close(after.qvel[k], now.qvel, "qvel")
        oracle.assert_close(after.qpos[k], now.qpos, "qpos")


@pytest.mark.parametrize("n", [0, pytest.param(jnp.int32(0), marks=pytest.mark.slow)])
def test_no_steps_report_the_state_itself(n):
    system = rigid.load("cartpole")
    state = rigid.make_state(system).replace(qpos=jnp.array([0.5, 0.0]), qvel=jnp.ones(2))
    after, data = rigid.step_with_data(state, system, n)
    np.testing.assert_array_equal(after.qpos, state.qpos)
    assert data.xpos[1, 0] == 0.5


@pytest.mark.parametrize("integrator", ["Euler", pytest.param("RK4", marks=pytest.mark.slow)])
def test_the_gradient_of_state_and_data_is_that_of_mujocos_differences(x64, integrator):
    model = hopper(integrator)
    system, (start,) = rigid.load(model), oracle.trajectory(model, count=1, every=3)
    state = rigid.from_mujoco(start, system)

    def score(qvel, data):
        return qvel.sum() + data.sensordata.sum() + data.cvel.sum() + data.xanchor.sum() + data.xmat.sum()

    def ours(x):
        after, data = rigid.step_with_data(state.replace(qpos=x[:3], qvel=x[3:6], ctrl=x[6:]), system)
        return score(after.qvel, data)

    def theirs(x):
        now = copy.copy(start)
        now.qpos, now.qvel, now.ctrl = x[:3], x[3:6], x[6:]
        mujoco.mj_forward(model, now)
        after = copy.copy(now)
        mujoco.mj_step(model, after)
        return score(after.qvel, now)

    x = np.concatenate([start.qpos, start.qvel, start.ctrl])
    expected = [(theirs(x + h) - theirs(x - h)) / 2e-6 for h in 1e-6 * np.eye(7)]
    np.testing.assert_allclose(jax.jit(jax.grad(ours))(x), expected, rtol=1e-5, atol=1e-6)


def test_a_state_says_where_each_field_of_data_is():
    state = rigid.make_state(rigid.load("cartpole"))
    for name in {field.name for field in dataclasses.fields(rigid.Data)} - {"ncon"}:
        with pytest.raises(AttributeError, match="step_with_data"):
            getattr(state, name)
    with pytest.raises(AttributeError, match=r"has no qpso$"):
        _ = state.qpso

"""Fields of a Model whose use is settled when it is put, and the state vector of a model with delays."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from pallas_sim import mjx

XML = """
<mujoco>
  <worldbody>
    <body>
      <joint name="lift" type="slide" range="-1 1"/><joint name="turn"/><geom size="0.1"/><site name="imu"/>
    </body>
  </worldbody>
  <tendon><fixed armature="0.1"><joint joint="lift" coef="1"/></fixed></tendon>
  <actuator><motor joint="turn" delay="0.005" nsample="3" armature="0.1"/></actuator>
  <sensor><velocimeter site="imu" delay="0.005" interval="0.006" nsample="4"/></sensor>
</mujoco>"""


@pytest.fixture(scope="module")
def model():
    return mujoco.MjModel.from_xml_string(XML)


@pytest.mark.parametrize(
    "name", ["jnt_range", "sensor_delay", "actuator_delay", "tendon_armature", "actuator_armature"]
)
def test_a_field_that_is_in_use_can_be_replaced(model, name):
    halved = getattr(model, name) / 2
    np.testing.assert_array_equal(getattr(mjx.put_model(model).replace(**{name: halved}), name), halved)


def test_a_range_on_a_joint_without_limits_is_refused(model):
    with pytest.raises(ValueError, match="joint 'turn', which was loaded without limits"):
        mjx.put_model(model).replace(jnt_range=jnp.array([[-1.0, 1], [-1, 1]]))


def test_wind_needs_no_fluid_but_a_density_does(model):
    windy = mjx.put_model(model).tree_replace({"opt.wind": jnp.ones(3)})
    with pytest.raises(NotImplementedError, match="density cannot be changed"):
        windy.tree_replace({"opt.density": 1.2})


def test_a_state_vector_with_a_history_passes_to_and_from_mujoco(model):
    spec, now = mujoco.mjtState.mjSTATE_INTEGRATION, mujoco.MjData(model)
    for k in range(17):
        now.ctrl = k
        mujoco.mj_step(model, now)
    vector = np.zeros(mujoco.mj_stateSize(model, spec))
    mujoco.mj_getState(model, now, vector, spec)

    m = mjx.put_model(model)
    data = jax.jit(lambda d, x: mjx.set_state(m, d, x, spec))(mjx.make_data(m), vector)
    np.testing.assert_allclose(data.history, mjx.put_data(model, now).history, rtol=1e-6)

    back = mujoco.MjData(model)
    mujoco.mj_setState(model, back, np.float64(mjx.get_state(m, data, spec)), spec)
    back.time = now.time  # MuJoCo compares clock times more finely than float32 holds them
    for each in (now, back):
        mujoco.mj_step(model, each)
    assert now.actuator_force[0] == 14
    np.testing.assert_allclose(back.actuator_force, now.actuator_force)
    np.testing.assert_allclose(back.sensordata, now.sensordata, rtol=1e-6)

"""Delays and intervals of sensors, and delays of actuators."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid

DT = 1 / 64  # exact in binary, so that MuJoCo's own clock decides no tie by rounding
ARM = f"""<mujoco><option timestep="{DT}" integrator="{{}}"/><worldbody>
  <body><joint name="a" axis="0 1 0" damping=".1"/><geom size=".05" pos=".2 0 0"/>
    <site name="tip" pos=".2 0 0"/></body>
</worldbody><actuator>
  <motor joint="a" gear=".3" delay="{2 * DT}" nsample="2" ctrlrange="-.5 .5"/> <motor joint="a" gear=".1"/>
  <motor name="late" joint="a" gear=".2" delay="{2.3 * DT}" nsample="5" interp="cubic"/>
</actuator><sensor>
  <jointpos joint="a" delay="{3 * DT}" nsample="3"/> <jointvel name="now" joint="a"/>
  <gyro site="tip" delay="{1.4 * DT}" nsample="3" interp="linear" cutoff="3"/>
  <accelerometer site="tip" interval="{2.5 * DT} {-1.25 * DT}" nsample="2"/>
  <framepos objtype="site" objname="tip" interval="{3 * DT}" delay="{4.5 * DT}" nsample="4" interp="cubic"/>
  <jointvel joint="a" nsample="2"/> <jointpos joint="a" delay="{9 * DT}" nsample="2"/>
</sensor></mujoco>"""
CONTROLS = np.random.default_rng(0).uniform(-1, 1, (40, 3))


def arm(integrator="Euler"):
    return mujoco.MjModel.from_xml_string(ARM.format(integrator))


def mujocos_run(model, controls):
    now, readings = mujoco.MjData(model), []
    for now.ctrl in controls:
        mujoco.mj_step(model, now)
        readings.append(now.sensordata.copy())
    return now, np.array(readings)


@jax.jit
def our_run(state, system, controls):
    def follow(state, ctrl):
        state, data = rigid.step_with_data(state.replace(ctrl=ctrl), system)
        return state.replace(
            ctrl=jnp.zeros_like(state.qpos, shape=(*state.time.shape, system.nu))
        ), data.sensordata

    return jax.lax.scan(follow, state, controls)


@pytest.mark.parametrize("integrator", ["Euler", pytest.param("RK4", marks=pytest.mark.slow)])
def test_a_run_is_mujocos_and_can_change_hands(x64, integrator):
    model = arm(integrator)
    system = rigid.load(model)
    end, expected = mujocos_run(model, CONTROLS)
    state, found = our_run(rigid.make_state(system), system, CONTROLS)
    np.testing.assert_allclose(found, expected, atol=1e-9)

    halfway, _ = mujocos_run(model, CONTROLS[:17])
    _, found = our_run(rigid.from_mujoco(halfway, system), system, np.roll(CONTROLS, -17, axis=0))
    np.testing.assert_allclose(found[:23], expected[17:], atol=1e-9)

    handed = rigid.to_mujoco(state, model)
    for now in (handed, end):
        now.ctrl = 1
        mujoco.mj_step(model, now, 2)
    np.testing.assert_allclose(handed.sensordata, end.sensordata, atol=1e-9)


def test_each_environment_has_its_own_delay_and_no_sample_slips_in_float32(tmp_path):
    """At this time a float32 clock is coarser than a step."""
    system = rigid.load(
        mujoco.MjModel.from_xml_string("""<mujoco><option gravity="0 0 0"/>
        <worldbody><body><joint name="a" type="slide"/><geom size="1"/></body></worldbody><sensor>
        <jointpos joint="a" delay=".006" nsample="5"/><jointpos joint="a" interval=".014" nsample="1"/>
        </sensor></mujoco>""")
    )
    system = system.replace(sensor_delay=jnp.array([[0.006, 0], [0.01, 0]]))
    start = rigid.make_state(system, 2).replace(
        time=jnp.full(2, 1e5), qvel=jnp.full((2, 1), 500.0)
    )  # 1 m a step
    state, readings = our_run(start, system, jnp.zeros((20_000, 0)))
    steps = np.arange(20_000)
    for env, delay in enumerate((3, 5)):
        expected = np.column_stack([np.maximum(steps - delay, 0), steps - steps % 7])
        np.testing.assert_allclose(readings[:, env], expected, atol=0.01)

    ps.save(tmp_path / "state.npz", state)
    again = rigid.reset(ps.load(tmp_path / "state.npz"), jnp.array([True, False]), start)
    np.testing.assert_array_equal(again.history, np.stack([start.history[0], state.history[1]]))


@pytest.mark.slow
def test_the_gradient_reaches_old_controls_and_the_delays(x64):
    model = arm()
    system, rng = rigid.load(model), np.random.default_rng(1)
    weights, way = rng.normal(size=(12, model.nsensordata)), rng.normal(size=(12, 3))
    sensors, actuators = DT * np.isin(np.arange(7), (2, 4)), np.array([0, 0, DT])  # those that interpolate

    def ours(shift):
        delays = {
            "sensor_delay": model.sensor_delay + shift[1] * sensors,
            "actuator_delay": model.actuator_delay + shift[2] * actuators,
        }
        _, found = our_run(rigid.make_state(system), system.replace(**delays), CONTROLS[:12] + shift[0] * way)
        return jnp.sum(found * weights)

    def theirs(shift):
        changed = copy.copy(model)
        changed.sensor_delay += shift[1] * sensors
        changed.actuator_delay += shift[2] * actuators
        return np.sum(mujocos_run(changed, CONTROLS[:12] + shift[0] * way)[1] * weights)

    expected = [(theirs(x) - theirs(-x)) / 2e-6 for x in 1e-6 * np.eye(3)]
    np.testing.assert_allclose(jax.grad(ours)(np.zeros(3)), expected, rtol=1e-6)


def test_a_delay_that_would_do_nothing_is_refused():
    system = rigid.load(arm())
    with pytest.raises(ValueError, match=r"sensor_delay is set for sensor 'now'.*an nsample"):
        system.replace(sensor_delay=system.sensor_delay + DT)
    with pytest.raises(ValueError, match="only one of the state and the system has delays"):
        rigid.step(rigid.make_state(system).replace(history=None), system)

"""A user's forces and actuators, against the built-in ones that they imitate, as MuJoCo simulates those."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from tests.rigid.oracle import assert_close, assert_step_matches, state_of, trajectory
from tests.rigid.scenes import model_of

pytestmark = pytest.mark.usefixtures("x64")


def arm(stiffness=0, gravcomp=0, actuator="<motor "):
    links = f"""<body><joint name="a" axis="0 1 0" stiffness="{stiffness}"/><geom size="0.1" pos="0.2 0 0"/>
        <body pos="0.4 0 0" gravcomp="{gravcomp}"><joint name="b" axis="1 1 0"/>
        <geom size="0.05" pos="0.2 0 0"/></body></body>"""
    ranges = 'gear="2" ctrlrange="-1 1" forcerange="-3 3"'
    actuators = f'<actuator><motor joint="a"/>{actuator} name="servo" joint="b" {ranges}/></actuator>'
    return model_of(links, actuators, '<option integrator="implicitfast"/>')


def spring(now, stiffness):
    return jnp.array([-stiffness * now.qpos[0], 0])


def balloon(now, lift):
    return jnp.zeros_like(now.xvel).at[2, :3].set(lift)


def servo(ctrl, length, velocity, gains):
    return gains["kp"] * (ctrl - length) - gains["kv"] * velocity


def imitation(law=servo):
    system = rigid.add_force(rigid.load(arm()), spring, stiffness=7.0)
    system = rigid.add_force(system, balloon, lift=[0, 0, 0.5 * 9.81 * arm().body_mass[2]])
    return rigid.set_actuator(system, "servo", law, gains={"kp": 4.0, "kv": 0.2})


def original(stiffness=7, kp=4):
    return arm(stiffness, 0.5, f'<position kp="{kp}" kv="0.2"')


def test_jax_functions_act_as_the_built_in_forces_do_and_have_gradients():
    system, snapshots = imitation(), trajectory(original())
    assert_step_matches(original(), snapshots, system)

    def speed(params):
        return rigid.step(state_of(system, snapshots), system.replace(params=params)).qvel.sum()

    def by_mujoco(**changes):
        model, total = original(**changes), 0
        for before in snapshots:
            mujoco.mj_step(model, now := copy.copy(before))
            total += now.qvel.sum()
        return total

    slopes = jax.jit(jax.grad(speed))(system.params)
    assert_close(slopes["stiffness"], (by_mujoco(stiffness=7.001) - by_mujoco(stiffness=6.999)) / 0.002, "k")
    assert_close(slopes["gains"]["kp"], (by_mujoco(kp=4.00001) - by_mujoco(kp=3.99999)) / 2e-5, "kp")


def test_a_casadi_function_as_an_actuator_with_gains_for_each_environment():
    casadi = pytest.importorskip("casadi")
    inputs = ctrl, length, velocity, gains = [
        casadi.SX.sym(name, size) for name, size in zip("clvg", (1, 1, 1, 2))
    ]
    law = casadi.Function(
        "law", inputs, [gains[0] * (ctrl - length) - gains[1] * velocity], ["c", "l", "v", "gains"], ["f"]
    )
    system = rigid.set_actuator(rigid.load(arm()), "servo", ps.from_casadi(law), gains=[1.0, 1.0])
    gains = np.array([[4, 0.2], [1, 0.5], [2, 0]])
    models = [arm(actuator=f'<position kp="{kp}" kv="{kv}"') for kp, kv in gains]
    snapshots = [trajectory(model, count=1)[0] for model in models]
    after = rigid.step(state_of(system, snapshots), system.replace(params={"gains": gains}))
    for model, now, qvel in zip(models, snapshots, after.qvel):
        mujoco.mj_step(model, now)
        assert_close(qvel, now.qvel, "qvel")


def test_mistakes_are_named():
    system = rigid.load(arm())
    for call, error, words in [
        (lambda: rigid.add_force(system, 3), TypeError, "expected a function"),
        (lambda: rigid.add_force(imitation(), spring, stiffness=1), ValueError, "already has 'stiffness'"),
        (lambda: rigid.set_actuator(system, "serv", servo), ValueError, "no actuator named 'serv'"),
        (lambda: rigid.set_actuator(system, [], servo), ValueError, "one or more"),
    ]:
        with pytest.raises(error, match=words):
            call()
    with pytest.raises(ValueError, match=r"returns shape \(3,\), but must return \(2,\) or \(3, 6\)"):
        rigid.step(rigid.make_state(system), rigid.add_force(system, lambda now: now.xpos[1]))

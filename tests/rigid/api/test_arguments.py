"""Arguments that cannot mean what they would be taken for. Nothing here compiles a kernel."""

import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from tests.rigid.scenes import model_of

ARM = "".join(f'<body name="{x}"><joint name="{x}"/><geom size="0.1"/></body>' for x in "ab")
EXTRA = (
    '<equality><joint joint1="a" joint2="b"/></equality><actuator><motor joint="a"/></actuator>'
    '<keyframe><key/><key qpos="1 1"/></keyframe>'
)
MODEL = model_of(ARM, EXTRA)
SYSTEM = rigid.load(MODEL)
STATE = rigid.make_state(SYSTEM, 2)


def step_with(**fields):
    return rigid.step(STATE.replace(**fields), SYSTEM)


def reach(**options):
    return rigid.inverse_kinematics(STATE, SYSTEM, **{"body": "a", "pos": [0, 0, 0]} | options)


REFUSED = {
    "2**32 + 3 steps": (lambda: rigid.step(STATE, SYSTEM, np.int64(2**32 + 3)), r"below 2\*\*31"),
    "10**30 steps": (lambda: rigid.step(STATE, SYSTEM, 10**30), r"below 2\*\*31"),
    "unsigned steps": (lambda: rigid.step(STATE, SYSTEM, jnp.uint32(2**31 + 3)), r"below 2\*\*31"),
    "True steps": (lambda: rigid.step(STATE, SYSTEM, True), "whole number"),
    "steps as text": (lambda: rigid.step(STATE, SYSTEM, "3"), "whole number"),
    "2**32 + 3 contacts": (lambda: rigid.make_state(SYSTEM, max_contacts=2**32 + 3), "max_contacts must be"),
    "True environments": (lambda: rigid.make_state(SYSTEM, True), "n_envs must be"),
    "keyframe True": (lambda: rigid.make_state(SYSTEM, keyframe=True), "name or its number"),
    "keyframe 1.0": (lambda: rigid.make_state(SYSTEM, keyframe=1.0), "name or its number"),
    "complex qpos": (lambda: step_with(qpos=STATE.qpos + 1j), "qpos must hold real numbers"),
    "complex ctrl": (lambda: step_with(ctrl=np.array([1j])), "ctrl must hold real numbers"),
    "ctrl None": (lambda: step_with(ctrl=None), "ctrl must hold real numbers, but holds None"),
    "masked ctrl": (lambda: step_with(ctrl=np.ma.array([1.0], mask=[1])), "masked array"),
    "ctrl as text": (lambda: step_with(ctrl=["1"]), "ctrl must hold real numbers"),
    "eq_active as text": (lambda: step_with(eq_active=["False"]), "eq_active must hold real numbers"),
    "eq_active 0.5": (lambda: step_with(eq_active=[0.5]), "eq_active must hold booleans"),
    "complex b": (lambda: rigid.solve_mass(STATE, SYSTEM, np.ones(2, complex)), "b must hold real numbers"),
    "reset to a system": (lambda: rigid.reset(STATE, True, SYSTEM), r"expected \(state, mask, initial"),
    "reset by text": (lambda: rigid.reset(STATE, "False", STATE), "mask must hold real numbers"),
    "body True": (lambda: rigid.jacobian(STATE, SYSTEM, body=True), "name or its number"),
    "bodies in rows": (lambda: rigid.jacobian(STATE, SYSTEM, body=[[1, 2]]), "flat list"),
    "joints as a mask": (lambda: reach(joints=np.array([False, True])), "name or its number"),
    "2**32 + 3 iterations": (lambda: reach(iterations=2**32 + 3), "iterations must be"),
    "negative tolerance": (lambda: reach(tolerance=-1e-3), "tolerance must be"),
    "within True": (lambda: rigid.clearance(STATE, SYSTEM, True), "within must be"),
    "no data": (lambda: rigid.from_mujoco([], SYSTEM), "one or more"),
    "a model for data": (lambda: rigid.from_mujoco(MODEL, SYSTEM), "needs a mujoco.MjData"),
    "swapped": (lambda: rigid.to_mujoco(MODEL, mujoco.MjData(MODEL)), "needs a State"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_it_is_refused(case):
    call, words = REFUSED[case]
    with pytest.raises((TypeError, ValueError), match=words):
        call()


def test_reset_does_not_take_a_shared_vector_for_one_number_in_each_environment():
    state = STATE.replace(qvel=jnp.array([1.0, 2.0]))
    after = rigid.reset(state, np.array([True, False]), rigid.make_state(SYSTEM))
    np.testing.assert_array_equal(after.qvel, [[0, 0], [1, 2]])

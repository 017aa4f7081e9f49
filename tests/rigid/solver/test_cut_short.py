"""A solver that may stop early has no true gradient, and says so."""

import warnings

import jax
import mujoco
import pytest

from pallas_sim import rigid

BALL = """<mujoco><option {}/><worldbody><geom type="plane" size="1 1 1"/>
    <body pos="0 0 .098"><joint type="slide"/><geom size=".1"/></body></worldbody></mujoco>"""


def speed_after_a_step(option):
    system = rigid.load(mujoco.MjModel.from_xml_string(BALL.format(option)))
    start = rigid.make_state(system)
    return lambda qvel: rigid.step(start.replace(qvel=qvel), system).qvel[0], start.qvel


@pytest.mark.parametrize("option", ['iterations="1"', 'iterations="30" solver="CG"'])
def test_differentiating_warns_and_names_the_cure_but_stepping_does_not(option):
    speed, qvel = speed_after_a_step(option)
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(speed, qvel)
    with pytest.warns(RuntimeWarning, match=r"opt.replace\(iterations=100\)"):
        jax.eval_shape(jax.jacfwd(speed), qvel)


def test_mujocos_default_gives_no_warning():
    speed, qvel = speed_after_a_step("")
    with warnings.catch_warnings(action="error"):
        assert jax.eval_shape(jax.jacfwd(speed), qvel).shape == (1,)


@pytest.mark.parametrize("count", [-1, 2.5, "10"])
def test_a_count_that_is_none_is_refused(count):
    with pytest.raises(ValueError, match="whole number"):
        rigid.load("cartpole").opt.replace(iterations=count)


def test_the_warning_also_comes_when_the_derivative_is_in_the_cache():
    speed, qvel = speed_after_a_step('iterations="2"')
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="opt.iterations is 2"):
            jax.jit(jax.jacfwd(speed)).lower(qvel)
        jax.clear_caches()  # as in a new process, only the kernels remain

"""A step from Python remembers its system, and must still see every change to it."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim import rigid
from tests.rigid.scenes import model_of

DT = 0.002


def pushed(now, force):
    return jnp.stack([force])


@pytest.fixture
def slider():
    """A mass of 2 kg that slides along z."""
    body = '<body><joint type="slide" axis="0 0 1"/><geom size="0.1" mass="2"/></body>'
    system = rigid.add_force(rigid.load(model_of(body)), pushed, force=0.0)
    return system.replace(opt=system.opt.replace(timestep=DT, gravity=(0.0, 0.0, -10.0)))


def acceleration(system):
    return float(rigid.step(rigid.make_state(system), system).qvel[0]) / DT


def test_it_equals_the_step_under_jit(slider):
    state = jitted = rigid.make_state(slider)
    for _ in range(3):
        state, jitted = rigid.step(state, slider), jax.jit(rigid.step)(jitted, slider)
    jax.tree.map(np.testing.assert_array_equal, state, jitted)


def test_changes_in_place_are_seen(slider):
    assert acceleration(slider) == pytest.approx(-10)
    slider.params["force"] = jnp.asarray(4.0)
    assert acceleration(slider) == pytest.approx(-8)
    for gravity in np.array([0, 0, -10], np.float32), [0.0, 0.0, -10.0]:
        system = slider.replace(opt=slider.opt.replace(gravity=gravity))
        assert acceleration(system) == pytest.approx(-8)
        gravity[2] = -3.0
        assert acceleration(system) == pytest.approx(-1)


def test_a_key_that_is_renamed_in_place_is_seen(slider):
    def lifted(now, thrusts):
        return jnp.stack([thrusts.get("up", 0.0) - thrusts.get("down", 0.0)])

    system = rigid.add_force(slider, lifted, thrusts={"up": 4.0})
    assert acceleration(system) == pytest.approx(-8)
    thrusts = system.params["thrusts"]
    thrusts["down"] = thrusts.pop("up")
    assert acceleration(system) == pytest.approx(-12)


def test_a_first_call_inside_jit_leaves_no_tracer_behind(slider):
    state = rigid.make_state(slider)
    inside = jax.jit(lambda: rigid.step(state, slider).qvel)()
    np.testing.assert_array_equal(rigid.step(state, slider).qvel, inside)


def test_a_system_is_not_kept_alive(slider):
    system = slider.replace(body_mass=jnp.array([0.0, 3.0]))
    acceleration(system)
    alive = weakref.ref(system)
    del system
    gc.collect()
    assert alive() is None

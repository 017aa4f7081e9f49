"""Gradients through a robot in a continuum, against differences in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim import coupling
from tests.coupling.continua.scenes import SAND, joined, model

pytestmark = pytest.mark.slow
NUMBERS = ("control", "mass", "size", "friction", "young", "angle", "density")
PADDLE = """<body pos="0.003 0.002 0.12"><joint type="slide" damping="0.5"/>
    <joint name="hip" axis="0 1 0" damping="0.01"/>
    <geom type="box" pos="0 0 -0.045" euler="5 20 10" size="0.017 0.021 0.004" mass="0.2" friction="0.2"/>
    <geom pos="0.01 0.03 -0.047" size="0.011" mass="0.05" friction="0.3"/></body>"""


def outcome_of_a_stroke():
    """A paddle strikes the sand and turns in it. The function scales each of `NUMBERS`."""
    paddle = model(PADDLE, extra='<actuator><position joint="hip" kp="1"/></actuator>')
    state, system = joined(paddle, SAND.replace(friction_angle=0.6), qvel=np.array([-0.6, 0.0]))

    def outcome(scales):
        control, mass, size, friction, young, angle, density = scales
        robot, sand, bed = system.robot, system.medium.material, state.medium
        robot = robot.replace(
            body_mass=mass * robot.body_mass,
            geom_size=size * robot.geom_size,
            geom_friction=friction * robot.geom_friction,
        )
        sand = sand.replace(young=young * sand.young, friction_angle=angle * sand.friction_angle)
        trial = system.replace(robot=robot, medium=system.medium.replace(material=sand))
        start = state.replace(ctrl=0.5 * control[None], medium=bed.replace(mass=density * bed.mass))
        after = coupling.step(start, trial, 20)
        return after.robot.qvel.sum() + 100 * after.robot.qpos[0] + (after.medium.v**2).sum()

    return outcome


@pytest.fixture(scope="module")
def differences():
    with jax.enable_x64(True):
        outcome, ones = jax.jit(outcome_of_a_stroke()), np.ones(len(NUMBERS))
        found = np.array([(outcome(ones + d) - outcome(ones - d)) / 2e-8 for d in 1e-8 * np.diag(ones)])
    assert (np.abs(found) > 1e-3).all(), found
    return found


def assert_near(slopes, differences, rtol):
    errors = np.abs(slopes / differences - 1)
    print("\n".join(f"{name}: {x:.4g}, off by {y:.1e}" for name, x, y in zip(NUMBERS, differences, errors)))
    np.testing.assert_allclose(slopes, differences, rtol=rtol)


def test_gradients_by_controls_robot_and_soil(differences, x64):
    assert_near(jax.jit(jax.grad(outcome_of_a_stroke()))(jnp.ones(len(NUMBERS))), differences, 1e-4)


def test_default_precision_gives_them_too_in_a_batch_across_devices(differences):
    """Rounding makes a few particles touch or yield a substep sooner, which the slope feels."""
    mesh = jax.make_mesh((2,), ("batch",), axis_types=(jax.sharding.AxisType.Auto,))
    scales = np.float32([[1.05] * len(NUMBERS), [1] * len(NUMBERS)])
    scales = jax.device_put(scales, jax.NamedSharding(mesh, jax.P("batch")))
    other, slopes = np.asarray(jax.jit(jax.vmap(jax.grad(outcome_of_a_stroke())))(scales))
    assert_near(slopes, differences, 0.02)
    assert np.isfinite(other).all() and not np.allclose(other, slopes, rtol=0.02)

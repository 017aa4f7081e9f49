"""Robots with joints, constraints and mocap bodies in grains; batches, gradients and the grains' features."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import coupling, particles, rigid
from tests.coupling.grains.scenes import COUNT, GRAVITY, RAD, SAND, cube_of_grains, load, mass_of, medium

pytestmark = pytest.mark.slow

# A light paddle on a limited slide. Its base is free, and may be welded to the world.
PADDLE = """
<body name="base" pos="-0.1 0.002 0.001">
  <freejoint/><geom size="0.01" mass="0.5"/>
  <body pos="0.063 0 0">
    <joint name="slide" type="slide" axis="1 0 0" range="0 0.05" damping="0.5"/>
    <geom size="0.01" mass="0.002"/>
  </body>
</body>"""
DRIVE = """
<actuator><motor joint="slide"/></actuator>
<equality><weld body1="base" active="false"/></equality>"""


def paddle(law=SAND, v=0.0, **options):
    robot, grains = load(PADDLE, DRIVE, **options), medium(law)
    system = coupling.make_system(robot, grains)
    bed = particles.make_state(grains, cube_of_grains(), RAD, mass_of(RAD), v=np.tile([v, 0, 0], (COUNT, 1)))
    return coupling.make_state(system, rigid.make_state(robot), bed), system


def run(state, system, n):
    state = coupling.step(state, system, jnp.int32(n))
    ps.check(state)
    return state


def momentum(state, system):
    own = (rigid.mass_matrix(state.robot, system.robot)[:3] * state.robot.qvel[None]).sum(axis=1)
    return own + (state.medium.mass[:, None] * state.medium.v).sum(axis=0)


def test_a_light_link_at_its_limit_passes_the_blow_to_its_base():
    state, system = paddle(v=-1.0)
    after = run(state.replace(ctrl=jnp.array([-0.1])), system, 40)
    assert after.robot.qvel[0] < -0.03
    assert after.robot.qpos[7] > -0.01
    before = momentum(state, system)
    np.testing.assert_allclose(momentum(after, system), before, atol=2e-3 * abs(before[0]))


def test_a_weld_holds_the_robot_while_it_digs():
    state, system = paddle()
    state = state.replace(robot=state.robot.replace(eq_active=jnp.array([True]), ctrl=jnp.array([0.5])))
    after = run(state, system, 40)
    assert after.robot.qpos[7] > 0.01
    assert abs(after.robot.qpos[0] + 0.1) < 1e-4
    assert after.medium.v[:, 0].max() > 0.1


def test_a_batch_equals_its_environments_alone():
    state, system = paddle()
    ctrl, masses = jnp.array([[0.5], [1.0]]), system.robot.body_mass[None] * jnp.array([[1.0], [2.0]])
    many = system.replace(robot=system.robot.replace(body_mass=masses))
    batch = coupling.make_state(many, rigid.make_state(system.robot, 2).replace(ctrl=ctrl), state.medium)
    batch = run(batch, many, 15)
    for k in range(2):
        own = system.replace(robot=system.robot.replace(body_mass=masses[k]))
        alone = run(state.replace(ctrl=ctrl[k]), own, 15)
        assert alone.medium.v[:, 0].max() > 0.1
        np.testing.assert_allclose(batch.medium.v[k], alone.medium.v, atol=1e-4)


def test_gradients_by_controls_robot_and_soil_match_finite_differences(x64):
    """The weld is active and the joint is damped, so the robot's response has a slope through both."""
    state, system = paddle(SAND.replace(friction=0.05), v=-0.5)  # so low that contacts slide
    state = state.replace(robot=state.robot.replace(eq_active=jnp.array([True])))

    @jax.jit
    def outcome(scales):
        ctrl, mass, size, damping, young, friction = scales
        robot, law = system.robot, system.medium.law
        robot = robot.replace(
            body_mass=mass * robot.body_mass,
            geom_size=size * robot.geom_size,
            dof_damping=damping * robot.dof_damping,
        )
        grains = system.medium.replace(
            law=law.replace(young=young * law.young, friction=friction * law.friction)
        )
        after = coupling.step(
            state.replace(ctrl=0.5 * ctrl[None]), system.replace(robot=robot, medium=grains), 5
        )
        return after.robot.qvel.sum() + 100 * after.robot.qpos[7] + (after.medium.v**2).sum()

    ones = jnp.ones(6)
    differences = np.array([(outcome(ones + d) - outcome(ones - d)) / 2e-7 for d in 1e-7 * jnp.eye(6)])
    assert (np.abs(differences) > 1e-4).all(), differences
    np.testing.assert_allclose(jax.jit(jax.grad(outcome))(ones), differences, rtol=1e-4)


def test_default_precision_gives_the_values_and_gradients_of_float64_for_a_batch_of_soils():
    def outcome(scales):
        state, system = made

        def in_soil(young):
            grains = system.medium.replace(law=system.medium.law.replace(young=young))
            pushing = state.replace(ctrl=0.5 * scales[:1])
            return ps.rollout(coupling.step, pushing, system.replace(medium=grains), 4)[0]

        after = jax.vmap(in_soil)(scales[1:] * 5e6)
        return after.robot.qvel.sum() + (after.medium.v**2).sum()

    made, scales = paddle(v=-0.5), np.array([1.0, 1.0, 0.5])
    value, gradient = jax.jit(jax.value_and_grad(outcome))(jnp.float32(scales))
    with jax.enable_x64(True):
        made, exact = paddle(v=-0.5), jax.jit(lambda scales: outcome(scales))
        differences = [(exact(scales + d) - exact(scales - d)) / 2e-7 for d in 1e-7 * np.eye(3)]
        np.testing.assert_allclose(value, exact(scales), rtol=1e-4)
    np.testing.assert_allclose(gradient, differences, rtol=1e-2)


def test_a_cohesive_grain_hangs_from_a_geom_by_the_force_at_which_it_would_leave_a_wall():
    """JKR's pull-off force is 3/2 pi times the work of adhesion and the radius."""
    robot = load(
        '<body><joint type="slide"/><geom type="cylinder" size="0.02 0.01" mass="1e6"/></body>', timestep=1e-4
    )
    law = particles.JKR(young=5e6, poisson=0.3, restitution=0.1, friction=0.5, surface_energy=0.5)
    grains = medium(law, dt=1e-5)
    system = coupling.make_system(robot, grains)
    bed = particles.make_state(grains, [[0, 0, -0.01 - 0.999 * RAD]], RAD, mass_of(RAD))
    state, pull_off = coupling.make_state(system, rigid.make_state(robot), bed), 1.5 * np.pi * RAD
    for share in np.linspace(0, 0.95, 20):
        weighing = system.replace(medium=grains.replace(gravity=[0, 0, -share * pull_off / mass_of(RAD)]))
        state = run(state, weighing, 200)
    np.testing.assert_allclose(state.load[1, 2], -0.95 * pull_off, rtol=0.01)
    weighing = system.replace(medium=grains.replace(gravity=[0, 0, -1.05 * pull_off / mass_of(RAD)]))
    assert not run(state, weighing, 500).load.any()


def test_a_mocap_body_strikes_at_the_speed_at_which_it_is_moved():
    """And a geom of the world stops the grain, with the material that it is given."""
    robot = load(
        '<geom name="stop" type="box" pos="0.04 0 0" size="0.01 0.1 0.1"/>'
        '<body mocap="true" pos="-0.02 0 0"><geom type="box" size="0.01 0.1 0.1"/></body>'
        '<body pos="0 0 1"><freejoint/><geom size="0.01"/></body>'
    )
    grains = medium(SAND.replace(restitution=[[0.5, 0.9], [0.9, 0.9]]), dt=1e-5)
    system = coupling.make_system(robot, grains, material={"stop": 1})
    bed = particles.make_state(grains, [[0, 0, 0]], RAD, mass_of(RAD))

    def pushing(state, system):
        travel = jnp.minimum(state.time + 1e-3, 0.008)
        pos = jnp.array([[-0.02, 0, 0]]).at[0, 0].add(travel)
        return coupling.step(state.replace(robot=state.robot.replace(mocap_pos=pos)), system)

    start = coupling.make_state(system, rigid.make_state(robot), bed)
    _, frames = ps.rollout(pushing, start, system, 28)
    np.testing.assert_allclose(frames.medium.v[[12, -1], 0, 0], [1.5, -1.5 * 0.9], rtol=0.02)


def test_a_source_pours_clumps_into_a_cup_that_feels_their_weight():
    sides = "".join(
        f'<geom type="box" pos="{x} {y} 0.04" size="{0.035 - abs(x)} {0.035 - abs(y)} 0.04"/>'
        for x, y in ((0.03, 0), (-0.03, 0), (0, 0.03), (0, -0.03))
    )
    cup = f'<joint type="slide" stiffness="1e4" damping="100"/><geom type="box" size=".04 .04 .005"/>{sides}'
    robot = load(f"<body>{cup}</body>", gravity=GRAVITY, timestep=2e-3)
    pair = [[-0.8 * RAD, 0, 0, 0.8 * RAD], [0.8 * RAD, 0, 0, 0.8 * RAD]]
    region = particles.Box([-0.02, -0.02, 0.04], [0.02, 0.02, 0.07])
    source = particles.Source(region, rad=RAD, density=2500, total=20, every=70, template=pair)
    grains = medium(gravity=GRAVITY, sources=[source])
    system = coupling.make_system(robot, grains)
    state = coupling.make_state(system, rigid.make_state(robot), particles.make_state(grains, spare=40))
    after = run(state, system, 400)
    assert after.medium.active.sum() == 40
    np.testing.assert_allclose(after.load[1, 2], -20 * mass_of(RAD) * GRAVITY, rtol=0.01)

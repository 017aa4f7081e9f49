"""A free body among grains, against conservation laws and closed forms. Most tests share a compiled step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import pallas_sim as ps
from pallas_sim import coupling, particles, rigid
from tests.coupling.grains.scenes import (
    COUNT,
    GRAVITY,
    RAD,
    SAND,
    SHAPES,
    coupled,
    cube_of_grains,
    load,
    mass_of,
    medium,
    probe,
)

THROWN = {"pos": (-0.06, 0.004, 0.003), "qvel": (1, 0, 0.1, 5, 10, 15)}


def run(state, system, n):
    """With traced counts of steps and substeps, so that one compiled step serves all."""
    system = system.replace(_interface=system._interface.replace(gradient_substeps=None))
    state = coupling.step(state, system, jnp.int32(n))
    ps.check(state)
    return state


def momenta(state, system):
    grains, body = jax.tree.map(lambda x: np.asarray(x, float), (state.medium, state.robot))
    mass, inertia = float(system.robot.body_mass[1]), float(system.robot.body_inertia[1, 0])
    spin = Rotation.from_quat(np.roll(body.qpos[3:], -1)).apply(body.qvel[3:])
    each = grains.mass[:, None] * grains.v
    turning = np.cross(grains.r, each) + (0.4 * grains.mass * grains.rad**2)[:, None] * grains.omega
    own = mass * body.qvel[:3]
    return each.sum(0) + own, turning.sum(0) + np.cross(body.qpos[:3], own) + inertia * spin


def one_grain():
    """At the origin, with the others out of the way."""
    return np.concatenate([np.zeros((1, 3)), cube_of_grains()[1:] + np.array([[0, 0, 0.5]])])


@pytest.mark.parametrize("shape", SHAPES)
def test_robot_and_grains_keep_their_momenta(shape):
    state, system = coupled(probe(shape), medium(SAND), cube_of_grains(), **THROWN)
    after = run(state, system, 60)
    assert after.robot.qvel[0] < 0.8
    (linear, angular), (linear_after, angular_after) = momenta(state, system), momenta(after, system)
    np.testing.assert_allclose(linear_after, linear, atol=1e-5 * np.linalg.norm(linear))
    np.testing.assert_allclose(angular_after, angular, atol=1e-3 * np.linalg.norm(angular))


@pytest.mark.parametrize("ratio", [0.05, 1, 1000])
@pytest.mark.parametrize("timestep", [3e-6, 3.3e-4, 5e-3])
def test_a_grain_rebounds_by_the_restitution_whatever_the_mass_and_the_step(ratio, timestep):
    robot = probe("box", mass=ratio * mass_of(RAD), timestep=timestep)
    v = np.zeros((COUNT, 3))
    v[0, 0] = -0.5
    state, system = coupled(robot, medium(dt=4e-6), one_grain(), pos=(-0.0203, 0, 0), v=v)
    after = run(state, system, max(round(2.5e-3 / timestep), 1))
    np.testing.assert_allclose(after.medium.v[0, 0] - after.robot.qvel[0], 0.5 * 0.5, rtol=0.02)


def test_a_sphere_meets_grains_as_a_large_grain_would():
    """The blow glances, so that friction and its history count."""
    size, mass, v = 3 * RAD, 0.02, np.zeros((COUNT, 3))
    v[0] = -0.5, 0.3, 0
    r, grains = one_grain(), medium(dt=5e-6)
    state, system = coupled(probe("sphere", (size,) * 3, mass), grains, r, pos=(-0.0205, 0, 0), v=v)
    after = run(state, system, 5)

    r[1], rad, masses = (-0.0205, 0, 0), np.full(COUNT, RAD), np.full(COUNT, mass_of(RAD))
    rad[1], masses[1] = size, mass
    alone = particles.step(particles.make_state(grains, r, rad, masses, v=v, capacity=20), grains, 1000)
    np.testing.assert_allclose(after.medium.v[0], alone.v[0], atol=3e-3)
    np.testing.assert_allclose(after.medium.omega[0], alone.omega[0], rtol=0.02, atol=0.01)
    np.testing.assert_allclose(after.robot.qvel, np.append(alone.v[1], alone.omega[1]), rtol=0.02, atol=1e-4)


def test_a_robot_that_touches_nothing_moves_as_it_does_alone():
    robot = probe("box", gravity=GRAVITY)
    state, system = coupled(robot, medium(gravity=GRAVITY), cube_of_grains(), (0.2, 0, 0), (0, 1, 2, 3, 4, 5))
    after, alone = run(state, system, 20).robot, rigid.step(state.robot, robot, 20)
    np.testing.assert_allclose(after.qpos, alone.qpos, atol=1e-6)
    np.testing.assert_allclose(after.qvel, alone.qvel, atol=1e-6)


@pytest.fixture(scope="module")
def resting():
    robot = probe("box", (0.015, 0.015, 0.005), mass=0.2, gravity=GRAVITY)
    grains = medium(SAND.replace(restitution=0.2), gravity=GRAVITY, floor=-5.2 * RAD, side=10.5 * RAD)
    state, system = coupled(robot, grains, cube_of_grains(), (0, 0, 6.4 * RAD))
    return run(state, system, 1500), system


def test_a_body_at_rest_loads_the_floor_by_its_weight(resting):
    state, system = resting
    weight = 0.2 * GRAVITY
    np.testing.assert_allclose(state.load[1, :3], [0, 0, weight], atol=2e-3 * weight)
    on_floor = particles.wall_loads(state.medium, system.medium).force[0, 2]
    np.testing.assert_allclose(-on_floor - COUNT * mass_of(RAD) * GRAVITY, weight, rtol=5e-3)


def sheet():
    """Frozen, in the plane z = 0."""
    r = np.zeros((COUNT, 3))
    r[:, :2] = (np.indices((12, 12)).reshape(2, -1).T[:COUNT] - np.array([[4.5, 5.5]])) * 2.01 * RAD
    return {"r": r, "frozen": np.ones(COUNT, bool)}


def test_friction_remembers_so_that_a_pushed_body_does_not_creep():
    robot = probe("box", (0.02, 0.02, 0.003), gravity=GRAVITY)
    state, system = coupled(robot, medium(), pos=(0, 0, RAD + 0.003), **sheet())

    def pushed(state, share):
        force = jnp.zeros((2, 6)).at[1, 0].set(share * 0.1 * GRAVITY)
        return run(state.replace(robot=state.robot.replace(xfrc_applied=force)), system, 50)

    held = run(pushed(pushed(run(state, system, 50), 0.2), 0.4), system, 200)
    assert abs(pushed(held, 0.4).robot.qpos[0] - held.robot.qpos[0]) < 1e-7
    np.testing.assert_allclose(pushed(held, 0.8).robot.qvel[0], (0.8 - 0.5) * GRAVITY * 0.05, rtol=0.05)


@pytest.mark.parametrize("restitution", [0.3, 0.9])
def test_a_plate_lighter_than_one_grain_comes_to_rest_on_many(restitution):
    """Its contacts ring many times in a step of the robot, under a thousand times its weight."""
    robot = probe("box", (0.04, 0.04, 0.001), mass=5e-4, gravity=1000 * GRAVITY, timestep=2e-3)
    grains = medium(SAND.replace(restitution=restitution))
    state, system = coupled(robot, grains, pos=(0, 0, RAD + 0.001), **sheet())
    after = run(state, system, 100)
    assert jnp.abs(after.robot.qvel[:3]).max() < 1e-3
    each = 5e-4 * 1000 * GRAVITY / 64
    overlap = (each / (4 / 3 * 5e6 / (2 * (1 - 0.3**2)) * RAD**0.5)) ** (2 / 3)  # by Hertz
    np.testing.assert_allclose(RAD + 0.001 - after.robot.qpos[2], overlap, rtol=0.02)


def test_a_link_too_light_for_the_substeps_is_reported():
    robot = probe("box", (0.04, 0.04, 0.001), mass=1e-6)
    state, system = coupled(robot, medium(), pos=(0, 0, RAD + 0.00099), **sheet())
    with pytest.raises(ps.SimulationError, match="too light"):
        run(state, system, 1)


def test_one_call_equals_many():
    state, system = coupled(probe("mesh"), medium(), cube_of_grains(), **THROWN)
    once = run(state, system, 40)
    for n in (25, 0, 1, 14):
        state = run(state, system, n)
    np.testing.assert_array_equal(once.medium.v, state.medium.v)
    np.testing.assert_array_equal(once.robot.qpos, state.robot.qpos)


def test_the_origin_does_not_matter():
    def after(origin):
        pos, r = np.add(THROWN["pos"], origin), cube_of_grains() + np.array([origin])
        return run(*coupled(probe("ellipsoid"), medium(origin=origin), r, pos, THROWN["qvel"]), 30)

    near, far = after((0, 0, 0)), after((300.3, -500.7, 100.1))
    assert near.robot.qvel[0] < 0.9
    np.testing.assert_allclose(far.robot.qvel[:3], near.robot.qvel[:3], atol=1e-4)
    np.testing.assert_allclose(far.medium.v, near.medium.v, atol=2e-3)


def test_a_saved_run_goes_on_as_if_unbroken(resting, tmp_path):
    ps.save(tmp_path / "run.ps", resting)
    np.testing.assert_array_equal(run(*ps.load(tmp_path / "run.ps"), 3).medium.v, run(*resting, 3).medium.v)


def test_a_robot_put_into_the_grains_is_reported():
    with pytest.raises(ps.SimulationError, match="inside a geom"):
        run(*coupled(probe("box"), medium(), cube_of_grains(), (0, 0, 0)), 1)


@pytest.mark.slow
def test_too_many_geoms_near_a_grain_are_reported_or_given_room():
    robot = probe("box")
    robot = robot.replace(geom_size=jnp.full((6, 3), 0.012))
    state, system = coupled(robot, medium(), cube_of_grains(), geoms_per_grain=1, **THROWN)
    with pytest.raises(ps.SimulationError, match=r"coupling.make_system\(..., geoms_per_grain="):
        ps.check(jax.jit(coupling.step)(state, system, 30))
    roomy = run(*coupled(robot, medium(), cube_of_grains(), **THROWN), 30)
    np.testing.assert_array_equal(run(state, system, 30).robot.qvel, roomy.robot.qvel)


def test_common_slips_are_warned_of():
    ball = '<body pos="0 0 0.5"><freejoint/><geom size="0.01"/></body>'
    robot = load(f'<geom type="plane" size="1 1 1"/>{ball}', gravity=GRAVITY)
    sound = medium(gravity=GRAVITY)
    for message, grains, height in (
        ("beneath the rigid floor", sound, -0.1),
        ("will fall through", sound.replace(walls=()), 0.1),
        ("the medium has none", medium(), 0.1),
        ("periodic along x", medium(gravity=GRAVITY, origin=(0.6, 0, 0)), 0.1),
    ):
        bed = particles.make_state(grains, cube_of_grains() + np.array([[0.2, 0, height]]), RAD, mass_of(RAD))
        with pytest.warns(UserWarning, match=message) as caught:
            coupling.make_state(coupling.make_system(robot, grains), rigid.make_state(robot), bed)
        assert [x.filename for x in caught] == [__file__]


def test_bad_input_is_refused_by_name():
    robot, flat = probe("box"), particles.make_system(1e-5, [0, 0], [1, 1], SAND)
    with pytest.raises(ValueError, match="three dimensions"):
        coupling.make_system(robot, flat)
    with pytest.raises(ValueError, match="no geom"):
        coupling.make_system(
            load('<body><freejoint/><geom size="1" contype="0" conaffinity="0"/></body>'), medium()
        )
    with pytest.raises(ValueError, match="materials 0 to 1"):
        coupling.make_system(robot, medium(SAND.replace(friction=[0.1, 0.2])), material={"box": 2})
    with pytest.raises(ValueError, match="no geom named 'bucket'"):
        coupling.make_system(robot, medium(), material={"bucket": 0})
    with pytest.raises(TypeError, match="needs their state"):
        coupling.make_state(coupling.make_system(robot, medium()), rigid.make_state(robot))
    state, system = coupled(robot, medium(), cube_of_grains(), **THROWN)
    fewer = particles.make_state(system.medium, cube_of_grains()[:100], RAD, mass_of(RAD))
    with pytest.raises(ValueError, match="made for 125 grains"):
        coupling.step(state.replace(medium=fewer), system)

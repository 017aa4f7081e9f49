"""Poses in float32 against closed forms, also late in a run, when a step is below the time's resolution."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pallas_sim import particles
from pallas_sim.geometry.digits import in_two_parts
from pallas_sim.geometry.walls import motion
from pallas_sim.geometry.walls.schedules import Formulas
from pallas_sim.geometry.walls.tables import Pose, tabulated

X, Y, Z = np.eye(3)
DT, STEPS, LATE = np.float32(2e-6), 50_000, 300.0
TIMES = LATE + np.array([0.01, 0.020001, 0.05, 0.08])
PLACES = 40 + np.array([[0, 0, 0], [0.01, 0, 0], [0.01, 0.02, 0], [0, 0, -0.01]])
MOTIONS = [
    particles.Oscillation(47.3, 1e-3 * Z, angle=0.01 * X, phase=0.4),
    particles.Trajectory(TIMES, PLACES),
    particles.Motion(lambda t, size: [size * jnp.sin(16 * t), 0, 1e-3 * (t > LATE + 0.05)], 0.01),
    lambda t: (None, jnp.stack([8 * (t - LATE), jnp.sin(16 * (t - LATE)), 0 * t])),
    [Formulas(("0", "(t - 300)^2", "0"), None), particles.Oscillation(10, 1e-3 * Z)],
]


@jax.jit
def followed(walls):
    tables, zeros = tabulated(walls), np.zeros((len(walls), 6))
    upright = in_two_parts("turn", np.eye(4)[[0] * len(walls)])
    pose = Pose(shift=in_two_parts("shift", zeros[:, :3]), turn=upright, lag=jnp.asarray(zeros))

    def step(carry, _):
        pose, time = motion.advanced(tables, *carry, jnp.asarray(DT)), carry[1].plus_small(DT)
        return (pose, time), pose

    (pose, time), poses = jax.lax.scan(step, (pose, in_two_parts("time", LATE)), length=STEPS)
    return poses, motion.at_time(tables, pose, time).velocity.high


@pytest.fixture(scope="module")
def path():
    poses, velocity = followed([particles.Plane(0 * Z, Z, motion=x)._as_arrays() for x in MOTIONS])
    turns = Rotation.from_quat(np.roll(poses.turn.on_host()[-1], -1, axis=1))
    return float(DT) * np.arange(1, STEPS + 1), poses.shift.on_host(), turns.as_rotvec(), velocity


def test_an_oscillation_keeps_its_phase(path):
    t, shift, turn, velocity = path
    phase = 2 * np.pi * 47.3 * (LATE + np.append(0, t)) + 0.4
    swing = np.sin(phase[1:]) - np.sin(phase[0])
    np.testing.assert_allclose(shift[:, 0], np.outer(swing, 1e-3 * Z), atol=1e-8)
    np.testing.assert_allclose(turn[0], 0.01 * swing[-1] * X, atol=1e-7)
    np.testing.assert_allclose(velocity[0], 2e-3 * np.pi * 47.3 * np.cos(phase[-1]) * Z, atol=1e-5)


def test_a_table_is_followed_from_its_first_row_and_ends_at_its_last(path):
    t, shift, _, velocity = path
    expected = np.stack([np.interp(LATE + t, TIMES, x) for x in (PLACES - PLACES[0]).T], 1)
    np.testing.assert_allclose(shift[:, 1], expected, atol=3e-5)  # a corner is timed to 3e-5 s, at 1 m/s
    np.testing.assert_allclose(shift[-1, 1], expected[-1], atol=1e-8)
    assert not velocity[1].any()


def test_a_function_moves_a_wall_smoothly_although_its_time_rises_in_stairs(path):
    t, shift, *_ = path
    expected = 0.01 * (np.sin(16 * (LATE + t)) - np.sin(16 * LATE))
    np.testing.assert_allclose(shift[:, 2, 0], expected, atol=3e-6)  # 0.16 m/s for half of 3e-5 s
    speed = np.diff(shift[:, 2, 0]) / DT  # stairs would make it 0 or 15 times the truth
    np.testing.assert_allclose(speed[500:], np.diff(expected)[500:] / DT, atol=0.15 * 0.16)
    np.testing.assert_allclose(shift[-1, 2, 2], 1e-3, rtol=1e-5)  # a jump has no rate, and is followed too


def test_an_angle_is_a_rotation_vector(path):
    t, _, turn, _ = path
    np.testing.assert_allclose(turn[3], [8 * t[-1], np.sin(16 * t[-1]), 0], atol=2e-4)


def test_motions_add_up(path):
    t, shift, *_ = path
    np.testing.assert_allclose(shift[:, 4, 1], t**2, atol=3e-6)
    np.testing.assert_allclose(shift[:, 4, 2], 1e-3 * np.sin(20 * np.pi * t), atol=1e-8)


def test_switches():
    options = [{}, {"active": False}, {"on_at": 1}, {"off_at": 1}, {"on_at": 1, "off_at": 2}]
    options += [{"off_at": 1, "on_at": 2}, {"on_at": 1, "active": False}]
    walls = tabulated([particles.Plane(0 * Z, Z, **x)._as_arrays() for x in options])
    found = jax.vmap(lambda t: motion.switched(walls, t).active)(in_two_parts("time", [1 - 1e-9, 1, 2]))
    expected = ["111", "000", "011", "100", "010", "101", "000"]
    assert ["".join(map(str, x)) for x in np.array(found.T, int)] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"motion": 3.0}, "function of time"),
        ({"motion": lambda t: t}, r"must give a shift of shape \(3,\)"),
        ({"motion": particles.Oscillation(5)}, "needs an amplitude"),
        ({"motion": particles.Oscillation(5, 1e-3)}, r"motion.amplitude has shape \(\)"),
        ({"motion": particles.Trajectory([0, 1, 1], np.eye(3))}, r"times\[2\] is 1 but must be later"),
        ({"motion": particles.Trajectory([0, 1], np.eye(3))}, "there are 2 times"),
        ({"motion": Formulas(("0", "0", "open('x')"), None)}, "no formula"),
        ({"active": "no"}, "text"),
        ({"mass": 0}, "mass is 0 but must be positive"),
        ({"free": [False, False, True]}, "needs a mass"),
        ({"mass": 1, "free": [2]}, "True or False for each axis"),
        ({"mass": 1, "max_speed": 1}, "has no mass"),
    ],
)
def test_what_describes_no_motion_is_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        particles.make_system(1, 0 * Z, X + Y + Z, particles.Hooke(1), walls=particles.Plane(Z, Z, **options))


@pytest.mark.parametrize(
    ("options", "message"), [({"surface_velocity": X + Z}, "only 1 moves"), ({"force": -Z}, "pulls the wall")]
)
def test_a_likely_slip_is_warned_of(options, message):
    with pytest.warns(UserWarning, match=message):
        particles.make_system(1, 0 * Z, X + Y + Z, particles.Hooke(1), walls=particles.Plane(Z, Z, **options))


def test_walls_that_a_jitted_function_closes_over_are_checked_too():
    belt, piston = (
        particles.Mesh(np.eye(3), [[0, 1, 2]], surface_velocity=X - Y),
        particles.Plane(Z, Z, force=Z),
    )
    walls = [wall._as_arrays() for wall in (belt, piston.replace(motion=MOTIONS[1]))]
    made = jax.jit(lambda dt: particles.make_system(dt, 0 * Z, X + Y + Z, particles.Hooke(1), walls=walls))
    np.testing.assert_array_equal(made(1.0).walls[1].force, Z)

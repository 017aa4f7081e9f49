"""time_path, against closed forms and finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_sim import rigid
from pallas_sim.rigid.queries.paths.plan import Plan
from tests.rigid.queries.paths.scenes import puck

SYSTEM = rigid.load(puck([]))
CORNERS = [[0, 0], [3, 1], [3, 1.25], [-1, 2], [-1, 2], [-1, 2]]
SPEED, ACCELERATION = np.array([2.0, 0.5]), np.array([1.0, 4.0])  # of y, and then of x


def plan_of(qpos):
    qpos = jnp.asarray(qpos, float)
    none = jnp.zeros(qpos.shape[:-2], int)
    fields = {"found": none == 0, "count": none + 4, "reason": none, "geom": none, "joint": none}
    return Plan(qpos=qpos, joints=(1, 0), held=(), **fields)


def test_each_leg_takes_the_least_time_that_the_limits_allow():
    motion = rigid.time_path(plan_of(CORNERS), SYSTEM, speed=SPEED, acceleration=ACCELERATION)
    # The first leg: x cruises at 0.5 for 6 s, and y takes 1/6 s to reach its 1/6. The second never cruises.
    legs = [6 + 1 / 6, 2 * np.sqrt(0.25), 8 + 0.5 / 4, 0, 0]
    np.testing.assert_allclose(motion.times, np.cumsum([0, *legs]), rtol=1e-6)
    np.testing.assert_allclose(motion.at(motion.times)[0], CORNERS, atol=1e-6)
    qpos, qvel = motion.at(jnp.array([-1, motion.duration, 100]))
    np.testing.assert_array_equal(qpos, [CORNERS[0], CORNERS[-1], CORNERS[-1]])
    assert not qvel.any()


def test_the_motion_stays_on_the_path_and_within_the_limits(x64):
    motion = rigid.time_path(plan_of(CORNERS), SYSTEM, speed=SPEED, acceleration=ACCELERATION)
    times, dt = np.linspace(-0.1, motion.duration + 0.1, 20001, retstep=True)
    qpos, qvel = map(np.asarray, motion.at(times))
    np.testing.assert_allclose(np.diff(qpos, axis=0) / dt, (qvel[1:] + qvel[:-1]) / 2, atol=4 * dt)
    assert (np.abs(qvel).max(axis=0) <= SPEED[::-1] + 1e-12).all()
    np.testing.assert_allclose(np.abs(np.diff(qvel, axis=0) / dt).max(axis=0), ACCELERATION[::-1], rtol=1e-6)
    first, legs = np.array(CORNERS[:3])[None], np.diff(CORNERS[:4], axis=0)[None]
    parts = np.clip(np.sum((qpos[:, None] - first) * legs, axis=2) / np.sum(legs**2, axis=2), 0, 1)
    off = np.linalg.norm(first + parts[..., None] * legs - qpos[:, None], axis=2).min(axis=1)
    assert off.max() < 1e-12


def test_a_batch_under_jit_and_a_failed_plan_that_stays_put():
    plan = plan_of([CORNERS, [[0.5, 0.5]] * 6])
    motion = jax.jit(lambda plan, speed: rigid.time_path(plan, SYSTEM, speed=speed, acceleration=1e9))(
        plan, 1.0
    )
    np.testing.assert_allclose(motion.duration, [3 + 0.25 + 4, 0], rtol=1e-6)
    qpos, qvel = motion.at(np.array([1.5, 3.1])[:, None])
    np.testing.assert_allclose(qpos, [[[1.5, 0.5], [0.5, 0.5]], [[3, 1.1], [0.5, 0.5]]], rtol=1e-6)
    np.testing.assert_allclose(qvel, [[[1, 1 / 3], [0, 0]], [[0, 1], [0, 0]]], rtol=1e-6)
    with pytest.raises(ValueError, match=r"time\[:, None\]"):
        motion.at(np.zeros(3))


@pytest.mark.parametrize(
    ("speed", "message"), [(0, "positive"), (np.nan, "positive"), ([1, 1, 1], "2 joints")]
)
def test_bad_limits_are_refused(speed, message):
    with pytest.raises(ValueError, match=message):
        rigid.time_path(plan_of(CORNERS), SYSTEM, speed=speed, acceleration=1)

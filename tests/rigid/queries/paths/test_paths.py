"""plan_path, judged by MuJoCo's collisions and by geometry."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from tests.rigid.queries.paths.scenes import ARM, along, cell, free_poses, gaps, geoms_under, puck

KEY = jax.random.key(0)
COUNT = 12


@pytest.fixture(scope="module")
def model():
    return cell()


def across_the_sheet(model):
    """Starts and goals whose straight lines go through it."""
    start, goal = np.tile(model.qpos0.astype(np.float32), (2, COUNT, 1))
    start[:, 0], goal[:, 0] = np.linspace(0.2, 0.6, COUNT), np.linspace(-0.2, -0.9, COUNT)
    return start, goal


def plan_in(model, start, goal, **options):
    return jax.device_get(
        rigid.plan_path(start, goal, rigid.load(model), key=KEY, iterations=5000, **options)
    )


def least_gap(model, plan, within=0.0):
    return min(gaps(model, along(plan, k), geoms_under(model, "base"), within).min() for k in range(COUNT))


def test_paths_are_free_within_the_limits_and_padded_with_the_goal(model):
    start, goal = free_poses(model, COUNT, 0), free_poses(model, COUNT, 1)
    start[:6], goal[:6] = (x[:6] for x in across_the_sheet(model))
    goal[:, 4:6] = 0.015  # the fingers open
    goal[3, 0] -= 2 * np.pi  # and the hinge with no limits makes a whole turn more
    plan = plan_in(model, start, goal)
    assert plan.found.all() and not plan.reason.any() and (plan.geom == -1).all()
    assert (plan.count[:6] > 2).all() and least_gap(model, plan) == 0
    np.testing.assert_array_equal(plan.qpos[:, 0], start)
    for qpos, count, own in zip(plan.qpos, plan.count, goal):
        assert (qpos[count - 1 :] == own[None]).all() and (qpos[count - 2] != own).any()
    low, high = np.float32(model.jnt_range[1:6].T)
    assert (plan.qpos[..., 1:6] >= low[None, None]).all() and (plan.qpos[..., 1:6] <= high[None, None]).all()
    np.testing.assert_allclose(plan.qpos[..., 4], plan.qpos[..., 5], atol=1e-8)  # they are coupled
    # The box is in its table, and the drawer in the floor, but neither has anywhere to go.
    assert (plan.qpos[..., 6:] == start[:, None, 6:]).all()


def test_a_margin_is_kept(model):
    plan = plan_in(model, *across_the_sheet(model), margin=0.02)
    data, least = mujoco.MjData(model), np.inf
    for data.qpos in np.concatenate([along(plan, k, 0.01) for k in range(COUNT)]):
        mujoco.mj_kinematics(model, data)
        for geom in geoms_under(model, "base"):
            least = min(least, mujoco.mj_geomDistance(model, data, geom, model.geom("sheet").id, 0.1, None))
    assert plan.found.all() and 0.02 - 1e-6 <= least < 0.03


def test_far_from_the_origin_in_float32():
    model = cell(at="2000.3 -1500.1 100")
    plan = plan_in(model, *across_the_sheet(model))
    assert plan.qpos.dtype == np.float32 and plan.found.all() and least_gap(model, plan) == 0


def test_each_fault_is_a_result_that_names_its_cause(model):
    start, goal = across_the_sheet(model)
    start[0, 0] = 0.03  # the arm is in the sheet
    goal[1, :3] = -1, 0.9, 0  # and in the floor
    start[2, 1], goal[3, 2] = -1.7, -2.41
    goal[4, 8] += 0.1  # the box
    goal[5, 1], start[6, 7] = np.nan, np.inf
    start[7, 1] = -1.605  # as a soft limit allows
    system, plan = rigid.load(model), plan_in(model, start, goal)
    assert plan.reason.tolist() == [1, 2, 3, 4, 5, 6, 6, 0, 0, 0, 0, 0]
    assert plan.joint[:5].tolist() == [-1, -1, 1, 2, model.joint("box").id]
    data = mujoco.MjData(model)
    for data.qpos, pair in zip((start[0], goal[1]), plan.geom):
        mujoco.mj_kinematics(model, data)
        assert mujoco.mj_geomDistance(model, data, *pair, 1, None) < 0
    assert not plan.found[:7].any() and not plan.count[:7].any() and (plan.geom[2:] == -1).all()
    assert (plan.qpos[:6] == start[:6, None]).all()
    lines = plan.explain(system).splitlines()
    assert lines[0] == "found 5 of 12 paths" and "at the start" in lines[1] and "geom 'sheet'" in lines[1]
    assert "joint 'lift' is outside" in lines[3] and "moves joint 'box'" in lines[5]


def test_a_key_decides_a_path_whatever_else_is_in_the_batch(model):
    system, (start, goal) = rigid.load(model), across_the_sheet(model)
    keys, order = jax.random.split(KEY, COUNT), np.roll(np.arange(COUNT), 5)
    plan = rigid.plan_path(start, goal, system, key=keys, iterations=5000)
    mixed = rigid.plan_path(start[order], goal[order], system, key=keys[order], iterations=5000)
    other = rigid.plan_path(start, goal, system, key=keys[order], iterations=5000)
    np.testing.assert_array_equal(mixed.qpos, plan.qpos[order])
    assert (other.qpos != plan.qpos).any(axis=(1, 2)).all()


def test_a_held_object_leaves_its_table_and_goes_around_the_sheet(model, tmp_path):
    system, data = rigid.load(model), mujoco.MjData(model)
    start = np.float32(model.qpos0)
    start[0] = np.arctan2(0.55, 0.35)  # the fingers are in the box, which is 0.3 mm in the table
    goal = np.where(np.arange(model.nq) == 0, -0.6, start)
    plan = rigid.plan_path(start, np.tile(goal, (4, 1)), system, key=KEY, held={"box": "hand"})
    assert plan.found.all() and plan.joints == (0, 1, 2, 3, 8)
    motion = rigid.time_path(plan, system, speed=1.0, acceleration=2.0)
    qpos = np.float64(motion.at(np.linspace(0, 1, 2000)[:, None] * motion.duration[None])[0])

    def box_in_hand(qpos):
        data.qpos = qpos
        mujoco.mj_kinematics(model, data)
        hand, box = data.body("hand"), data.body("box")
        return hand.xmat.reshape(3, 3).T @ np.column_stack([box.xpos - hand.xpos, box.xmat.reshape(3, 3)])

    for one in [*qpos[::100, 0], *np.asarray(plan.qpos[1, :8])]:
        np.testing.assert_allclose(box_in_hand(one), box_in_hand(start), atol=2e-6)
    for own in qpos.swapaxes(0, 1):
        assert gaps(model, own, [model.geom("sheet").id]).min() == 0
        on_table = gaps(model, own, [model.geom("table").id])
        assert on_table.min() > -1.6e-3 and (on_table[np.abs(own[:, 0] - start[0]) > 0.5] == 0).all()
    ps.save(tmp_path / "plan.npz", plan)
    assert ps.load(tmp_path / "plan.npz").held == plan.held


class TestThinWall:
    """A ball of 0.1 mm and a wall of 1 mm, which no sampling of an edge would find."""

    model = puck([(0, -0.5, 0.0005, 1)], radius=1e-4)
    start, goal = np.float32([-0.5, 0]), np.float32([0.5, 0])

    def plan(self, half_length, **options):
        system = rigid.load(self.model)
        system = system.replace(geom_size=system.geom_size.at[0, 1].set(half_length))
        keys = jax.random.split(KEY, 8)
        return rigid.plan_path(
            self.start, self.goal, system, key=keys, iterations=4000, waypoints=8, **options
        )

    def test_the_path_goes_around_its_end_and_is_nearly_the_shortest(self):
        plan = jax.device_get(self.plan(1.0, shortcuts=200))
        for path in plan.qpos:
            (leg,) = np.flatnonzero(np.diff(np.sign(path[:, 0])))
            assert np.interp(0, path[leg : leg + 2, 0], path[leg : leg + 2, 1]) >= 0.5 + 1e-4
        lengths = np.linalg.norm(np.diff(plan.qpos, axis=1), axis=2).sum(axis=1)
        assert (lengths > np.sqrt(2)).all() and (lengths < 1.05 * np.sqrt(2)).all()

    def test_with_no_way_around_the_search_gives_up(self):
        plan = self.plan(2.0)
        assert (
            (plan.reason == 7).all() and not plan.found.any() and (plan.qpos == self.start[None, None]).all()
        )

    def test_a_free_straight_line_is_the_path(self):
        assert (self.plan(0.499).count == 2).all()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"key": 0}, TypeError, "jax.random.key"),
        ({"key": jax.random.split(KEY, 3)}, ValueError, r"start has \(12,\).*key has \(3,\)"),
        ({"joints": ["turn", "swing"]}, ValueError, "'swing' is a free or a ball joint"),
        ({"joints": ["turn", 0]}, ValueError, "listed twice"),
        ({"joints": "trun"}, ValueError, "nearest are turn"),
        ({"held": "box"}, TypeError, "which body holds"),
        ({"held": {"hand": "box"}}, ValueError, "'hand', which has no free joint"),
        ({"held": {"box": "box"}}, ValueError, "itself held"),
        ({"margin": -0.1}, ValueError, "margin must be"),
        ({"ignore": ("box", "table")}, ValueError, "list of pairs"),
        ({"ignore": None}, ValueError, "list of pairs"),
        ({"ignore": [("box", "tabel")]}, ValueError, "no geom named 'tabel'"),
        ({"waypoints": 1}, ValueError, "waypoints must be from 2"),
        ({"iterations": 0}, ValueError, "iterations must be"),
        ({"shortcuts": 1.5}, ValueError, "shortcuts must be"),
    ],
)
def test_bad_arguments_are_refused(model, options, error, message):
    with pytest.raises(error, match=message):
        rigid.plan_path(*across_the_sheet(model), rigid.load(model), **{"key": KEY} | options)


@pytest.mark.slow
def test_states_chosen_joints_and_vmap_under_jit(model):
    system, (start, goal) = rigid.load(model), across_the_sheet(model)
    state = rigid.make_state(system, COUNT).replace(qpos=jnp.asarray(start))
    state = state.replace(
        mocap_pos=state.mocap_pos.at[::2, 0, 2].add(2)
    )  # every other sheet is out of the way
    goal[:, ARM:] += 1  # which must not count
    keys = jax.random.split(KEY, COUNT)

    def plan(state, goal, key):
        return rigid.plan_path(
            state, state.replace(qpos=goal), system, key=key, joints=["bend", "turn", "lift"]
        )

    whole, mapped = jax.jit(plan)(state, goal, keys), jax.jit(jax.vmap(plan))(state, goal, keys)
    one = plan(*jax.tree.map(lambda x: x[1], (state, goal, keys)))
    assert (whole.count[::2] == 2).all() and (whole.count[1::2] > 2).all() and whole.joints == (2, 0, 1)
    assert (whole.qpos[..., 3:] == start[:, None, 3:]).all()
    np.testing.assert_array_equal(mapped.qpos, whole.qpos)
    np.testing.assert_array_equal(one.qpos, whole.qpos[1])


@pytest.mark.slow
def test_queues_change_no_path(model):
    system, count = rigid.load(model), 2 * 16 * ps.kernels.thread_count() * 2 + 3
    start, goal, keys = free_poses(model, count, 2), free_poses(model, count, 3), jax.random.split(KEY, count)
    start[5, 0] = np.nan
    many = rigid.plan_path(start, goal, system, key=keys, iterations=5000)
    assert many.found.sum() == count - 1
    for part in (slice(COUNT), slice(-COUNT, None)):
        few = rigid.plan_path(start[part], goal[part], system, key=keys[part], iterations=5000)
        np.testing.assert_array_equal(many.qpos[part], few.qpos)


@pytest.mark.slow
def test_an_ignored_pair_may_collide_and_a_path_may_be_too_long(model):
    start, goal = across_the_sheet(model)
    pairs = [("sheet", x) for x in ("upper", "fore", "hand", "left", "right")]
    for ignore in (pairs, iter(pairs)):
        assert (plan_in(model, start, goal, ignore=ignore).count == 2).all()
    assert (plan_in(model, start, goal, waypoints=2).reason == 8).all()


@pytest.mark.slow
@pytest.mark.xfail(strict=True, reason="the search gives up at four doors that leave 0.5% of the width")
def test_a_maze_with_narrow_doors_in_float64(x64):
    """Each wall leaves a door of 3 cm for a ball of 2 cm, at alternate ends."""
    model = puck(
        [(x, 0.03 * (-1) ** k, 0.01, 1) for k, x in enumerate(np.linspace(-0.6, 0.6, 4))], 'range="-.99 .99"'
    )
    plan = rigid.plan_path([-0.9, 0], [0.9, 0], rigid.load(model), key=jax.random.split(KEY, 8))
    assert plan.found.all() and plan.qpos.dtype == np.float64
    assert all(gaps(model, along(plan, k), [4]).min() == 0 for k in range(8))


@pytest.mark.slow
@pytest.mark.xfail(strict=True, reason="the search mostly gives up on a detour of 200 times the distance")
def test_slides_with_no_limits_go_around_a_long_wall_far_away():
    model = puck([(1000, 0, 0.0005, 20)], joint="")
    plan = rigid.plan_path([999.9, 0], [1000.1, 0], rigid.load(model), key=jax.random.split(KEY, 8))
    assert plan.found.all() and (jnp.abs(plan.qpos[..., 1]).max(axis=1) > 20).all()
    assert all(gaps(model, along(plan, k, 0.004), [1]).min() == 0 for k in range(8))


@pytest.mark.slow
def test_a_model_with_nothing_to_collide_with():
    system = rigid.load(puck([]))
    plan = rigid.plan_path([0, 0], [[0.5, 0.2], [0, 0]], system, key=jax.random.PRNGKey(0))
    assert plan.count.tolist() == [2, 2]
    assert rigid.time_path(plan, system, speed=1, acceleration=1).duration[1] == 0


def test_a_goal_that_is_a_hair_from_a_wall_does_not_let_the_path_into_it():
    """The straight line would cut the corner by 15 micrometres."""
    model = puck([(-0.25, -0.25, 0.25, 0.25)])
    plan = plan_in(model, np.array([0.03, 0.01 - 35e-6]), np.array([-0.03, 0.01 + 5e-6]))
    assert plan.found and gaps(model, along(plan, stride=1e-4), [1]).min() == 0

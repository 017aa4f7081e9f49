"""The public calls as programs use them, in float32 unless a test says otherwise."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from pallas_sim.rigid.constraints import cholesky
from pallas_sim.rigid.loading.mjcf import read_model
from tests.rigid.oracle import assert_close, full_mass, pick, state_of, trajectory
from tests.rigid.scenes import FLOOR, model_of, scattered_boxes, stack

ENVS = 37  # not a whole number of blocks


@pytest.fixture(scope="module")
def robot():
    return rigid.load("quadruped")


@pytest.fixture(scope="module")
def flailing(robot):
    """Robots in different poses, most of them in contact."""
    state = rigid.make_state(robot, ENVS, "home")
    ctrl = state.ctrl + np.random.default_rng(0).normal(size=state.ctrl.shape).astype(np.float32)
    return stepped(state.replace(ctrl=ctrl), robot, 60)


def stepped(state, system, count):
    """Single steps, so that the tests share one compiled program."""
    for _ in range(count):
        state = rigid.step(state, system)
    return state


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


def test_make_state(robot):
    one, many = rigid.make_state(robot), rigid.make_state(robot, 3, "home")
    assert all(b.shape == (3, *a.shape) for a, b in zip(jax.tree.leaves(one), jax.tree.leaves(many)))
    np.testing.assert_array_equal(one.qpos, robot.qpos0)
    np.testing.assert_allclose(many.ctrl[2, :3], [0, 0.7, -1.4])
    assert_same(many, rigid.make_state(robot, 3, 0))


@pytest.mark.smoke
def test_a_standing_robot_comes_to_rest_where_mujoco_does(robot):
    model = read_model("quadruped")
    now = mujoco.MjData(model)
    mujoco.mj_resetDataKeyframe(model, now, 0)
    mujoco.mj_step(model, now, 300)
    state = stepped(rigid.make_state(robot, ENVS, "home"), robot, 300)
    np.testing.assert_allclose(state.qpos[-1], now.qpos, atol=1e-4)  # float32 rounding over 300 steps
    assert state.ncon[-1] == now.ncon == 4
    ps.check(state)


def test_n_steps_are_n_single_steps(robot, flailing):
    after = rigid.step(flailing, robot, 3)
    assert_same(after, stepped(flailing, robot, 3))
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, flailing)


@pytest.mark.parametrize(("field", "value"), [("qvel", 1e30), ("qpos", np.nan), ("xfrc_applied", np.inf)])
def test_an_environment_that_blows_up_is_flagged_and_spares_the_others(robot, flailing, field, value):
    sick = flailing.replace(**{field: getattr(flailing, field).at[5].set(value)})
    sick, healthy = stepped(sick, robot, 10), stepped(flailing, robot, 10)
    others = np.arange(ENVS) != 5
    assert_same(pick(sick, others), pick(healthy, others))
    np.testing.assert_array_equal(sick.diverged, ~others)
    with pytest.raises(ps.SimulationError, match=r"1 of 37 environments, first \[5\], blew up"):
        ps.check(sick)

    home = rigid.make_state(robot, keyframe="home")
    cured = jax.jit(rigid.reset)(sick, sick.diverged, home)
    assert_same(pick(cured, others), pick(healthy, others))
    np.testing.assert_array_equal(cured.qpos[5], home.qpos)
    ps.check(stepped(cured, robot, 2))


def test_results_do_not_depend_on_an_environments_neighbours(robot, flailing):
    order = np.random.default_rng(0).permutation(ENVS)
    assert_same(stepped(pick(flailing, order), robot, 20), pick(stepped(flailing, robot, 20), order))


def test_one_environment_needs_no_batch_axis_and_may_be_vmapped(robot, flailing):
    assert_same(jax.vmap(rigid.step, (0, None))(flailing, robot), rigid.step(flailing, robot))


def test_reset_takes_a_state_for_each_environment_and_keeps_the_overflow_record(robot, flailing):
    mask, fresh = np.arange(ENVS) % 2 == 0, rigid.make_state(robot, ENVS)
    fresh = fresh.replace(qvel=fresh.qvel + jnp.arange(ENVS)[:, None])
    after = rigid.reset(flailing, mask, fresh)
    np.testing.assert_array_equal(after.qvel, np.where(mask[:, None], fresh.qvel, flailing.qvel))
    np.testing.assert_array_equal(after.contacts_needed, flailing.contacts_needed)


def test_changed_parameters_act_without_a_recompile(robot, flailing):
    model = read_model("quadruped")
    model.dof_frictionloss[6:], model.geom_friction[:, 0], model.opt.gravity = 0.5, 0.3, (0, 1, -5)
    changed = robot.replace(
        dof_frictionloss=jnp.asarray(model.dof_frictionloss),
        geom_friction=jnp.asarray(model.geom_friction),
        opt=robot.opt.replace(gravity=(0.0, 1.0, -5.0)),
    )
    snapshots = trajectory(model, count=ENVS, every=3)
    state = state_of(robot, snapshots)
    with jax.no_tracing():
        after = rigid.step(
            state, changed.replace(opt=changed.opt.replace(gravity=jax.device_put(np.float32([0, 1, -5]))))
        )
    assert_same(after, rigid.step(state, changed))
    for qvel, now in zip(after.qvel, snapshots):
        mujoco.mj_step(model, now)
        assert_close(qvel, now.qvel, "qvel", 1e-4)  # float32


def test_parameters_may_differ_between_environments():
    system = rigid.load(
        model_of('<body><joint type="slide" axis="0 0 1"/><geom size="0.1" mass="1"/></body>')
    )
    mass = np.array([1.0, 2.0, 4.0])
    system = system.replace(body_mass=np.column_stack([0 * mass, mass]))
    after = rigid.step(rigid.make_state(system, 3).replace(qfrc_applied=[12.0]), system, jnp.asarray(10))
    np.testing.assert_allclose(after.qvel[:, 0], (12 / mass - 9.81) * 0.02, rtol=1e-5)


@pytest.mark.slow
def test_the_xla_back_end_gives_the_same_step(robot, flailing):
    with ps.backend("xla"):
        plain = rigid.step(flailing, robot)
    assert_close(
        plain.qvel, rigid.step(flailing, robot).qvel, "qvel", 1e-4
    )  # float32, summed in other orders


def test_mass_matrix_and_solve_mass(x64):
    model = read_model("quadruped")
    system, snapshots = rigid.load(model), trajectory(model, count=5)
    state, b = state_of(system, snapshots), np.random.default_rng(0).normal(size=(5, model.nv))
    for now in snapshots:
        mujoco.mj_forward(model, now)
    mass = np.array([full_mass(model, now) for now in snapshots])
    assert_close(rigid.mass_matrix(state, system), mass, "mass matrix", 1e-12)
    assert_close(rigid.solve_mass(state, system, b), np.linalg.solve(mass, b[..., None])[..., 0], "x", 1e-10)
    assert_close(rigid.solve_mass(state, system, b[0]), np.linalg.solve(mass, b[0]), "x for one b", 1e-10)


def test_twelve_boxes_overflow_eight_contacts_and_stand_once_regrown():
    system = rigid.load(stack(12))
    start = rigid.make_state(system, max_contacts=8)
    cramped = stepped(start, system, 300)
    assert np.isfinite(cramped.qpos).all()
    with pytest.raises(ps.SimulationError, match=r"room for 8 contacts.*max_contacts=\d+"):
        ps.check(cramped)

    roomy, frames = ps.rollout(rigid.step, start, system, 1600, every=100)
    assert frames.qpos.shape == (16, 12 * 7)
    assert roomy.max_contacts >= roomy.ncon >= 4 * 12
    ps.check(roomy)
    positions = roomy.qpos.reshape(12, 7)[:, :3]
    np.testing.assert_allclose(positions[:, :2], 0, atol=1e-3)
    np.testing.assert_allclose(positions[:, 2], 0.05 + 0.1 * np.arange(12), atol=0.01)  # soft contacts sag
    assert np.abs(roomy.qvel).max() < 1e-2


@pytest.mark.slow
def test_four_hundred_boxes_land_where_mujocos_do():
    model = scattered_boxes(400)
    system, now = rigid.load(model), mujoco.MjData(model)
    state = stepped(rigid.make_state(system), system, 100)
    mujoco.mj_step(model, now, 100)
    assert state.ncon == now.ncon > 400
    np.testing.assert_allclose(state.qpos, now.qpos, atol=1e-3)  # float32, through the first impacts


def test_contacts_with_almost_no_friction_survive_float32():
    """MuJoCo's softness goes to zero with the friction, far below what float32 can hold beside the mass."""
    ball = '<body pos="0 0 0.1"><freejoint/><geom size="0.1" friction="0" priority="1"/></body>'
    system = rigid.load(model_of(FLOOR + ball))
    state = stepped(rigid.make_state(system).replace(qvel=[1.0, 0, -1, 0, 0, 0]), system, 500)
    np.testing.assert_allclose(state.qpos[:3], [1, 0, 0.1], atol=2e-3)


def test_bad_arguments_name_the_cause(robot, flailing):
    for call, error, words in [
        (lambda: rigid.step(robot, flailing), TypeError, r"expected \(state, system\)"),
        (lambda: rigid.step(flailing, robot, -1), ValueError, "whole number, 0 or more"),
        (lambda: rigid.step(flailing, robot, 0.01), ValueError, "whole number, 0 or more"),
        (lambda: rigid.step(flailing.replace(ctrl=np.zeros(5)), robot), ValueError, r"ctrl has shape \(5,\)"),
        (lambda: rigid.step(flailing, rigid.load("cartpole")), ValueError, r"qpos has shape \(37, 19\)"),
        (lambda: rigid.step(flailing, robot.replace(body_mass=1.0)), ValueError, r"body_mass has shape \(\)"),
        (lambda: rigid.solve_mass(flailing, robot, np.ones(3)), ValueError, r"b has shape \(3,\)"),
        (lambda: rigid.make_state(robot, 0), ValueError, "n_envs must be"),
        (lambda: rigid.make_state(robot, max_contacts=0), ValueError, "max_contacts must be"),
        (lambda: rigid.make_state(robot, keyframe="hom"), ValueError, "no keyframe 'hom'.*'home'"),
        (lambda: rigid.reset(flailing, [1, 2], flailing), ValueError, "one boolean for each environment"),
        (lambda: rigid.reset(flailing, True, pick(flailing, slice(2))), ValueError, "initial.time has shape"),
        (lambda: robot.opt.replace(solver="pgs"), ValueError, "choose one of"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_a_scene_past_the_size_limits_is_refused():
    system = rigid.load(scattered_boxes(10))
    with pytest.raises(ValueError, match="60 DoFs has room for at most 93206 contacts"):
        rigid.step(rigid.make_state(system, max_contacts=100_000), system)
    with pytest.raises(ValueError, match=r'up to 4092 DoFs.*solver="cg"'):
        cholesky.zeros(4096, jnp.float32, 1)


def random_run(path, envs, steps):
    system = rigid.load(path)
    low, high = np.array(system.actuator_ctrlrange, np.float32).T
    state, rng = rigid.make_state(system, envs, 0), np.random.default_rng(0)
    for _ in range(steps):
        state = rigid.step(state.replace(ctrl=jnp.asarray(rng.uniform(low, high, state.ctrl.shape))), system)
        yield state


@pytest.mark.slow
def test_g1_has_the_same_statistics_in_float32_as_in_float64(real_input):
    def history():
        states = list(random_run(real_input("g1/scene.xml"), 256, 50))
        ps.check(states[-1])
        return [
            np.array([getattr(state, name) for state in states], float) for name in ("qpos", "qvel", "ncon")
        ]

    single = history()
    with jax.enable_x64(True):
        double = history()
    # The sampling error of a mean over 256 environments is 6% of the spread; precision must matter much less.
    for ours, exact in zip(single, double):
        spread = exact.std(axis=1).mean(axis=0)
        for statistic in (np.mean, np.std):
            assert (np.abs(statistic(ours, axis=1) - statistic(exact, axis=1)) < 0.03 * spread[None]).all()


@pytest.mark.slow
def test_g1_at_full_size_stays_finite_without_overflow(real_input):
    for state in random_run(real_input("g1/scene.xml"), 8192, 500):
        last = state
    ps.check(last)
    assert last.qpos.dtype == np.float32
    assert (np.abs(last.qpos[:, 2]) < 3).all()

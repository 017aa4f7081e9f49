"""What all three media share: batches, rollouts, resets, files, sensors and learning."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import coupling, health, learning, rigid
from tests.coupling.walker import WEIGHT, walker

OTHERS = [pytest.param(name, marks=pytest.mark.slow) for name in ("grains", "continuum")]
each_medium = pytest.mark.parametrize("medium", ["ground", *OTHERS])
CONTROLS = np.float32([[0], [0.1], [-0.2], [0.3]])


def stepped(state, system, n):
    return coupling.step(state, system, jnp.int32(n))  # one compile for every n


def assert_same(a, b, **tolerances):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(x, y, **({"rtol": 0} | tolerances))


@each_medium
def test_a_rollout_takes_controls_and_its_results_can_be_saved_and_continued(medium, tmp_path):
    state, system = walker(medium, 4)
    final, frames = ps.rollout(coupling.step, state, system, 40, 10, control=np.tile(CONTROLS, (40, 1, 1)))
    ps.check((final, frames))
    assert frames.load.shape == (4, 4, 3, 6) and frames._contact is None
    assert (frames.load[-1, :, 2, 2] > 0).all() and final.robot.qpos[3, 1] > 0 > final.robot.qpos[2, 1]
    np.testing.assert_allclose(
        final.robot.qpos, stepped(state.replace(ctrl=CONTROLS), system, 40).robot.qpos, atol=1e-4
    )

    ps.save(tmp_path / "run.npz", (final, system, frames))
    loaded, its_system, its_frames = ps.load(tmp_path / "run.npz")
    assert_same(its_frames.robot, frames.robot)
    assert_same(stepped(loaded, its_system, 10).robot, stepped(final, system, 10).robot)


@pytest.mark.slow
@each_medium
def test_a_new_process_loads_a_coupled_state(medium, tmp_path):
    ps.save(tmp_path / "run.npz", walker(medium))
    code = f"import pallas_sim as ps; print(ps.load({str(tmp_path / 'run.npz')!r})[0].load.shape)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "(3, 6)\n"


@each_medium
def test_reset_starts_some_environments_again(medium):
    start, system = walker(medium, 4)
    state = stepped(start, system, 30)
    mixed = coupling.reset(state, np.array([False, True, False, False]), walker(medium)[0])
    after = stepped(mixed, system, 30)
    assert_same(after.robot.qpos[1], state.robot.qpos[1])
    assert_same(after.robot.qpos[0], stepped(state, system, 30).robot.qpos[0])


@pytest.mark.slow
@pytest.mark.parametrize(("medium", "capacity"), [("grains", 6), ("continuum", 100)])
def test_a_medium_gets_more_room_and_can_still_be_reset(medium, capacity):
    cramped, system = walker(medium, 4, capacity=capacity)
    roomy, _ = walker(medium, 4)
    for state in (stepped(cramped, system, 30), ps.rollout(coupling.step, cramped, system, 30)[0]):
        ps.check(state)
        assert_same(state.robot.qpos, stepped(roomy, system, 30).robot.qpos, atol=1e-5)
        again = coupling.reset(state, True, cramped)
        assert_same(stepped(again, system, 30).robot.qpos, state.robot.qpos, atol=1e-5)


@pytest.mark.slow
@each_medium
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_a_batch_stays_divided_among_devices(medium, kind):
    state, system = walker(medium, 4)
    state = state.replace(ctrl=CONTROLS)
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(kind,))
    robots = jax.device_put(state.robot, jax.NamedSharding(mesh, jax.P("batch")))
    after = stepped(coupling.make_state(system, robots, walker(medium)[0].medium), system, 20)
    ps.check(after)
    assert {x.addressable_shards[0].data.shape[0] for x in jax.tree.leaves(after) if x.size} == {1}
    assert_same(after.robot.qpos, stepped(state, system, 20).robot.qpos, atol=1e-5)


@pytest.mark.slow
@each_medium
def test_a_gradient_by_what_is_shared_can_be_traced_under_an_explicit_mesh(medium):
    state, system = walker(medium, 4)
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(jax.sharding.AxisType.Explicit,))
    robots = jax.device_put(state.robot, jax.NamedSharding(mesh, jax.P("batch")))
    state = coupling.make_state(system, robots, walker(medium)[0].medium)

    def speed(mass, state):
        trial = system.replace(robot=system.robot.replace(body_mass=mass))
        return coupling.step(state, trial, 2).robot.qvel.sum()

    with jax.set_mesh(mesh):
        assert jax.eval_shape(jax.grad(speed), system.robot.body_mass, state).shape == (3,)


@each_medium
def test_an_env_runs_and_restarts_episodes(medium):
    start, system = walker(medium)
    env = learning.Env(
        start=lambda key: coupling.make_state(system, start.robot, start.medium),
        advance=lambda state, action: coupling.step(state.replace(ctrl=action), system, 10),
        observe=lambda state: state.robot.qpos,
        reward=lambda before, action, state: state.load[2, 2],
        action_size=1,
        max_steps=2,
    )
    first = env.step(env.reset(jax.random.key(0), 4), CONTROLS)
    second = env.step(first, CONTROLS)
    ps.check(second)
    assert second.truncated.all() and not second.obs.any() and second.reward[0] > 0
    assert_same(env.step(second, CONTROLS).obs, first.obs)
    assert_same(
        first.obs, stepped(walker(medium, 4)[0].replace(ctrl=CONTROLS), system, 10).robot.qpos, atol=1e-5
    )


def test_sensors_feel_the_load():
    state, system = walker(n_envs=4)
    before = stepped(state, system, 299)
    state, data = coupling.step_with_data(before, system, jnp.int32(1))
    assert np.array_equal(data.xpos[:, 1, 2], np.float32(0.12) + before.robot.qpos[:, 0])
    # The accelerometer reads g as on any floor, the slider's base carries nothing, and the sole all.
    np.testing.assert_allclose(data.sensordata[0], [0, 0, 9.81, 0, 0, 0, WEIGHT, 0], atol=2e-3)
    assert not state.robot.xfrc_applied.any()


def test_each_environment_has_its_own_soil_and_robot():
    state, system = walker(n_envs=4)
    heavier = system.robot.replace(body_mass=system.robot.body_mass[None] * jnp.array([[1], [1], [1], [2]]))
    soil = coupling.RFT(stiffness=[2e6, 4e6, 2e6, 2e6], friction=0.5, height=[0, 0, -0.01, 0])
    after = stepped(state, system.replace(robot=heavier, medium=soil), 300)
    plain, firm, low, heavy = after.robot.qpos[:, 0].tolist()
    assert plain == pytest.approx(float(stepped(state, system, 300).robot.qpos[0, 0]), rel=1e-4)
    assert firm > plain > heavy and low < plain - 0.01


def test_a_blow_up_is_reported_and_stays_in_its_environment():
    state, system = walker(n_envs=4)
    xfrc = state.robot.xfrc_applied.at[2, 1, 2].set(jnp.nan)
    after = stepped(state.replace(robot=state.robot.replace(xfrc_applied=xfrc)), system, 20)
    assert after.robot.diverged.tolist() == [False, False, True, False]
    with pytest.raises(health.SimulationError, match="1 of 4 environments"):
        ps.check(after)
    ps.check(stepped(coupling.reset(after, after.robot.diverged, state), system, 20))


def with_nan_control(state):
    return state.replace(ctrl=state.ctrl.at[1].set(jnp.nan))


@each_medium
def test_a_robot_that_blew_up_can_start_again_without_its_medium(medium):
    """As `ps.check` advises."""
    start, system = walker(medium, 4)
    after = stepped(with_nan_control(start), system, 2)
    assert after.robot.diverged[1] and not after.load[1].any()
    again = stepped(after.replace(robot=rigid.reset(after.robot, True, start.robot)), system, 30)
    ps.check(again)
    np.testing.assert_allclose(again.robot.qpos[1], again.robot.qpos[0], atol=1e-4)  # the beds hardly differ


@pytest.mark.slow
@each_medium
def test_a_blow_up_adds_nothing_to_the_gradient_of_what_is_shared(medium):
    start, system = walker(medium, 2)
    start = stepped(start, system, 20)

    @jax.jit
    @jax.grad
    def slope(mass, state):
        after = coupling.step(state, system.replace(robot=system.robot.replace(body_mass=mass)), 3)
        return after.robot.qvel[0, 0]

    healthy = slope(system.robot.body_mass, start)
    assert healthy[1] < 0  # a heavier body is slowed less
    np.testing.assert_allclose(slope(system.robot.body_mass, with_nan_control(start)), healthy, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("medium", ["grains", "continuum"])
def test_a_gradient_takes_the_substeps_of_a_time_step_that_was_replaced(medium):
    _, system = walker(medium)
    finer = system.medium.replace(dt=1e-4)
    assert system.replace(medium=finer)._interface.gradient_substeps == 20  # in 2 ms
    slower = system.robot.replace(opt=system.robot.opt.replace(timestep=jnp.float32(0.004)))
    assert system.replace(robot=slower, medium=finer)._interface.gradient_substeps == 40
    fixed = coupling.make_system(system.robot, system.medium, substeps=7)
    assert fixed.replace(medium=finer)._interface.gradient_substeps == 7


@pytest.mark.slow
@pytest.mark.parametrize("medium", ["grains", "continuum"])
def test_mix_ups_of_beds_are_named(medium):
    state, system = walker(medium, 4)
    one, stack = walker(medium)[0], jax.tree.map(lambda x: jnp.stack([x] * 4), system.medium)
    timeless = jax.tree.map(jnp.zeros_like, system.medium)
    for message, mistake in {
        "options.*substeps, but got steps": lambda: coupling.make_system(
            system.robot, system.medium, steps=2
        ),
        "give every robot this medium": lambda: coupling.step(state.replace(medium=one.medium), system),
        "another kind of medium": lambda: coupling.reset(state, True, walker()[0]),
        "jax.vmap over coupling.step": lambda: coupling.make_system(system.robot, stack),
        "dt is 0 but must be positive": lambda: coupling.step(state, system.replace(medium=timeless)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


def test_replace_refuses_a_model_whose_hull_is_another():
    def model(top):
        mesh = f'<asset><mesh name="m" vertex="0 0 0 1 0 0 0 1 0 0 0 1 {top} {top} {top}"/></asset>'
        body = '<worldbody><body><freejoint/><geom type="mesh" mesh="m"/></body></worldbody>'
        return rigid.load(mujoco.MjModel.from_xml_string(f"<mujoco>{mesh}{body}</mujoco>"))

    system = coupling.make_system(model(1), coupling.RFT(stiffness=1e6, friction=0.5))
    system.replace(robot=model(1))
    with pytest.raises(ValueError, match="other geoms"):
        system.replace(robot=model(0.5))


def test_a_floor_that_covers_the_soil_is_warned_of():
    with pytest.warns(UserWarning, match="never touch the soil.*geom_pos"):
        coupling.make_system(rigid.load("quadruped"), coupling.RFT(stiffness=1e6, friction=0.5))


@pytest.mark.parametrize(
    ("soil", "message"),
    [
        ({"stiffness": -1}, "stiffness is -1 but must be zero or more"),
        ({"friction": np.nan}, "must be finite"),
        ({"friction": None}, "friction is None"),
        ({"stiffness": [1, 2, 3]}, r"needs \(\), or \(4,\)"),
        ({"height": np.zeros((5, 5))}, "also needs size="),
        ({"size": (1, 1)}, "at least 2 rows"),
        ({"center": (1, 1)}, "also needs size="),
    ],
)
def test_a_bad_soil_is_refused(soil, message):
    state, system = walker(n_envs=4)
    with pytest.raises(ValueError, match=message):
        coupling.step(state, system.replace(medium=system.medium.replace(**soil)))


def test_mix_ups_are_named():
    state, system = walker(n_envs=4)
    for message, mistake in {
        "result of rigid.load": lambda: coupling.make_system(system.medium, system.robot),
        "must be a coupling.RFT": lambda: coupling.make_system(system.robot, "sand"),
        "takes no options": lambda: coupling.make_system(system.robot, system.medium, substeps=2),
        "no state of its own": lambda: coupling.make_state(system, state.robot, state.robot),
        "got rigid.State, coupling.System": lambda: coupling.step(state.robot, system),
        "state.robot.replace.qpos=": lambda: state.replace(qpos=0),
        "keeps the kind": lambda: system.replace(medium=None),
        "call coupling.make_state": lambda: coupling.step(
            state.replace(robot=rigid.make_state(system.robot)), system
        ),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()

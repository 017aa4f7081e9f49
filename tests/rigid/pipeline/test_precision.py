"""Float32 at the scale of real equipment: long runs, far places and long chains."""

import dataclasses
import warnings

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from pallas_sim.rigid.loading.mjcf import read_model
from tests.rigid.oracle import assert_close, full_mass, state_of, trajectory
from tests.rigid.scenes import FLOOR, model_of

slow = pytest.mark.slow
DT = 2.0**-9  # exact in both precisions, so that closed forms need no allowance for it

# A free ball, a slider and a wheel, on which nothing acts.
COASTING = (
    '<body><freejoint/><geom size="0.1"/></body>'
    '<body><joint type="slide" axis="1 0 0"/><geom size="0.1"/></body>'
    '<body><joint axis="0 0 1"/><geom size="0.1"/><site pos="1 0 0"/></body>'
)
FAR = np.array([5000.000123, 0, 0, 0.6, 0.8, 0, 0, -3000.000456, 1e5 + 0.000789])
SLOW = np.array([2.0**-10, 0, 0, 2.0**-17, 0, 0, -(2.0**-10), 2.0**-7])
MOVING = [0, 7, 8]  # of qpos; the ball's quaternion is checked apart


def coasting(integrator="Euler"):
    settings = f'gravity="0 0 0" timestep="{DT}" integrator="{integrator}"'
    model = model_of(COASTING, option=f'<option {settings}><flag contact="disable"/></option>')
    system = rigid.load(model)
    return model, system, rigid.make_state(system).replace(time=70000.001, qpos=FAR, qvel=SLOW)


def assert_coasted(model, state, steps):
    """Each increment is far below float32's spacing there. The bound is 0.1% of 500 of them."""
    now, seconds = rigid.to_mujoco(state, model), steps * DT
    np.testing.assert_allclose(now.time, 70000.001 + seconds, rtol=0, atol=1e-6)
    np.testing.assert_allclose(now.qpos[MOVING], FAR[MOVING] + SLOW[[0, 6, 7]] * seconds, rtol=0, atol=1e-6)
    angle = 2 * (np.arctan2(now.qpos[4], now.qpos[3]) - np.arctan2(FAR[4], FAR[3]))
    np.testing.assert_allclose(angle, SLOW[3] * seconds, rtol=1e-3)


@pytest.mark.parametrize("integrator", ["Euler", "RK4", pytest.param("implicitfast", marks=slow)])
def test_no_increment_is_lost(integrator):
    model, system, state = coasting(integrator)
    state = rigid.step(state, system, jnp.int32(500))
    assert_coasted(model, state, 500)
    assert state.qpos.dtype == state.time.dtype == np.float32


def test_increments_add_up_however_the_state_is_handled():
    model, system, start = coasting()

    def edited(state):
        return state.replace(qpos=np.array(state.qpos, float) * [1, 0, 1, 1, 1, 1, 1, 1, 1])

    for handle in (
        lambda state: state,
        edited,
        lambda state: dataclasses.replace(state, qpos=state.qpos + 0),
        lambda state: rigid.reset(state, False, start),
        lambda state: rigid.reset(start, True, state),
        lambda state: rigid.from_mujoco(rigid.to_mujoco(state, model), system),
    ):
        state = jax.jit(lambda state: state)(start)
        for _ in range(100):
            state = handle(rigid.step(state, system))
        assert_coasted(model, state, 100)


def test_a_new_position_leaves_no_trace_of_the_old():
    _, system, start = coasting()
    fresh = rigid.make_state(system).replace(qvel=SLOW)
    used = rigid.step(start, system)
    used = dataclasses.replace(used, time=fresh.time, qpos=fresh.qpos)
    np.testing.assert_array_equal(rigid.step(used, system).qpos, rigid.step(fresh, system).qpos)

    shifted = jax.tree.map(lambda x: x + 1 if x.dtype == np.float32 else x, fresh)
    np.testing.assert_allclose(rigid.step(shifted, system).time, 1 + DT)


def test_a_state_made_from_its_public_fields_alone_goes_through_scan():
    _, system, one = coasting()
    public = [name for name in vars(one) if not name.startswith("_") and name != "max_contacts"]
    batch = jax.tree.map(lambda x: jnp.stack([x] * 3), {name: getattr(one, name) for name in public})
    for state in (rigid.State(**batch, max_contacts=one.max_contacts), one.replace(**batch)):
        after = jax.eval_shape(
            lambda x: jax.lax.scan(lambda s, _: (rigid.step(s, system), None), x, length=2), state
        )
        assert after[0].qpos.shape == (3, system.nq)


def test_under_grad_the_value_and_the_slope_keep_their_increments():
    _, system, start = coasting()

    def place(qvel):
        return rigid.step(start.replace(qvel=qvel), system, 1024).qpos[0]

    value, slope = jax.value_and_grad(place)(SLOW)
    assert value == np.float32(FAR[0] + SLOW[0] * 1024 * DT) != np.float32(FAR[0])
    np.testing.assert_allclose(slope, np.eye(8)[0] * 1024 * DT, atol=1e-5)


def test_a_wheel_that_has_turned_many_times_is_where_its_angle_says():
    _, system, state = coasting()
    angle = FAR[-1]
    site = rigid.forward(state, system).site_xpos[0]
    np.testing.assert_allclose(site, [np.cos(angle), np.sin(angle), 0], atol=1e-6)


def test_a_robot_far_from_the_origin_moves_as_it_does_there():
    """MuJoCo is the reference, at the origin. At 20 km float32's own spacing is 2 mm."""
    model = read_model("quadruped")
    system, snapshots = rigid.load(model), trajectory(model, count=37, every=5)
    shift = np.zeros(model.nq)
    shift[:2] = 20000.123, -7000.456
    state = state_of(system, snapshots).replace(qpos=np.array([now.qpos + shift for now in snapshots]))
    after = rigid.step(state, system)
    for found, now in zip(rigid.to_mujoco(after, model), snapshots):
        mujoco.mj_step(model, now)
        assert_close(found.qvel, now.qvel, "qvel", 1e-4)  # as in float32 at the origin
        np.testing.assert_allclose(found.qpos - shift, now.qpos, atol=1e-6)
    assert np.count_nonzero(after.ncon) > 10
    ps.check(after)


def test_a_base_on_nested_slides_and_its_reports_far_from_the_origin():
    arm = (
        '<body><joint type="slide" axis="1 0 0"/><geom size="0.1"/>'
        '<body><joint type="slide" axis="0 1 0"/><geom size="0.1"/>'
        '<body name="arm"><joint axis="0 1 0"/><geom size="0.02" pos="0.1 0 0"/>'
        '<site name="tip" pos="0.2 0 0"/></body></body></body>'
    )
    sensors = '<sensor><subtreecom body="arm"/><framepos objtype="site" objname="tip"/></sensor>'
    model = model_of(arm, sensors, '<option><flag contact="disable"/></option>')
    now = mujoco.MjData(model)
    now.qpos, now.qvel = [3000.1, -2000.2, 0.3], [1, 2, 3]
    mujoco.mj_forward(model, now)
    system = rigid.add_force(rigid.load(model), lambda now: jnp.zeros(3).at[0].set(now.xpos[1, 0] / 3000.1))
    data = rigid.forward(rigid.from_mujoco(now, system), system)
    for name in ("xpos", "xipos", "geom_xpos", "site_xpos", "subtree_com", "sensordata"):
        assert_close(getattr(data, name), getattr(now, name), name, 2e-7)
    now.qpos[:2], now.qfrc_applied[0] = 0, 1  # MuJoCo's own lever arms are long out there
    mujoco.mj_forward(model, now)
    assert_close(data.qacc, now.qacc, "qacc", 1e-5)


def test_a_box_rests_on_a_slope_far_from_the_slopes_centre():
    slope = '<geom type="plane" size="0 0 1" zaxis="-0.28 0 0.96"/>'
    cube = '<geom type="box" size="0.05 0.05 0.05"/>'
    box = f'<body pos="-0.014 0 0.0479" zaxis="-0.28 0 0.96"><freejoint/>{cube}</body>'
    system = rigid.load(model_of(slope + box))
    state = rigid.make_state(system, 2)
    qpos = np.array(state.qpos, float)
    qpos[1, :3] += 1000 * np.array([0.96, 0, 0.28])
    near, far = rigid.step(state.replace(qpos=qpos), system, 500).qvel
    np.testing.assert_allclose(far, near, atol=1e-5)  # both only creep, as soft contacts do


def test_bodies_too_far_apart_are_reported_unless_one_only_falls():
    ball = '<body pos="{} 0 0.099"><freejoint/><geom size="0.1"/></body>'
    system = rigid.load(model_of(FLOOR + ball.format(0) + ball.format(1)))
    state = rigid.make_state(system)
    with warnings.catch_warnings(action="error"):
        for qpos in (state.qpos.at[9].set(5000), state.qpos.at[::7].add(5000)):
            ps.check(rigid.step(state.replace(qpos=qpos), system))
    with pytest.warns(RuntimeWarning, match=r"over 100 m apart.*float64=True"):
        ps.check(rigid.step(state.replace(qpos=state.qpos.at[7].set(5000)), system))


def chain(links, joint, first=None, height=1.0, floor=""):
    rod = '<geom type="capsule" fromto="0 0 0 .03 0 0" size=".003" conaffinity="0"/>'
    bodies = (
        f'<body pos="0 0 {height}">{first or joint}{rod}' + (links - 1) * f'<body pos=".03 0 0">{joint}{rod}'
    )
    return model_of(floor + bodies + links * "</body>")


def cable(links=20):
    return chain(links, '<joint type="ball" damping=".001"/>', "<freejoint/>", height=0.02, floor=FLOOR)


def test_only_the_models_that_need_float64_get_it(real_input):
    assert rigid.load(cable()).opt.float64
    assert rigid.load(chain(120, '<joint axis="0 1 0"/>')).opt.float64
    assert not rigid.load(chain(120, '<joint axis="0 1 0" armature="0.01"/>')).opt.float64
    for robot in ("quadruped", "cartpole"):
        assert not rigid.load(robot).opt.float64
    for name in ("g1/scene.xml", "humanoid.xml"):
        assert not rigid.load(real_input(name)).opt.float64


@pytest.mark.parametrize(
    "model",
    [cable(), pytest.param(chain(120, '<joint axis="0 1 0"/>'), marks=slow)],
    ids=["cable", "hinges"],
)
def test_long_light_chains_follow_mujoco(model):
    system, rng = rigid.load(model), np.random.default_rng(0)
    runs = [mujoco.MjData(model) for _ in range(4)]
    for now in runs:
        now.qvel = 0.3 * rng.normal(size=model.nv)
    after = rigid.step(rigid.from_mujoco(runs, system), system, 40)
    for now in runs:
        mujoco.mj_step(model, now, 40)
    # The model's numbers and the velocities are still rounded to float32.
    np.testing.assert_allclose(after.qpos, [now.qpos for now in runs], atol=1e-4)
    assert after.ncon.tolist() == [now.ncon for now in runs]
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, rigid.make_state(system, 4))
    ps.check(after)


@pytest.fixture(scope="module")
def rope():
    """A model of 60 hinges, and a state of it that float32 holds exactly."""
    model = chain(60, '<joint axis="0 1 0"/>')
    now, rng = mujoco.MjData(model), np.random.default_rng(0)
    now.qpos, now.qvel = np.float32(0.05 * rng.normal(size=(2, model.nv)))
    mujoco.mj_forward(model, now)
    system = rigid.load(model)
    return model, now, system, rigid.from_mujoco(now, system)


def test_the_mass_solve_of_a_chain(rope):
    model, now, system, state = rope
    expected = np.linalg.solve(full_mass(model, now), now.qvel)
    assert_close(rigid.solve_mass(state, system, state.qvel), expected, "x", 1e-5)


@slow
def test_forward_and_inverse_dynamics_of_a_chain(rope):
    model, now, system, state = rope
    data = rigid.forward(state, system)
    assert data.qacc.dtype == np.float32
    assert_close(data.qacc, now.qacc, "qacc", 1e-5)
    expected = full_mass(model, now) @ now.qvel + now.qfrc_bias
    assert_close(rigid.inverse(state, system, state.qvel), expected, "qfrc_inverse", 1e-5)


def test_the_gradient_of_a_chain_matches_mujocos_differences(rope):
    model, now, system, state = rope
    direction, weights = np.random.default_rng(1).normal(size=(2, model.nv))

    def by_mujoco(change):
        moved = mujoco.MjData(model)
        moved.qpos, moved.qvel = now.qpos + change * direction, now.qvel
        mujoco.mj_step(model, moved, 3)
        return moved.qvel @ weights

    slope = jax.grad(lambda qpos: rigid.step(state.replace(qpos=qpos), system, 3).qvel @ weights)(state.qpos)
    np.testing.assert_allclose(slope @ direction, (by_mujoco(1e-5) - by_mujoco(-1e-5)) / 2e-5, rtol=1e-3)


def test_check_names_the_cure_for_a_chain_in_float32(rope):
    *_, system, state = rope
    single = system.replace(opt=system.opt.replace(float64=False))
    after = rigid.step(state, single)
    with pytest.warns(RuntimeWarning, match=r"too ill-conditioned for float32.*float64=True"):
        ps.check(after.replace(diverged=False))
    with pytest.raises(ps.SimulationError, match=r"blew up.*no shorter time step cures.*float64=True"):
        ps.check(after.replace(diverged=True))

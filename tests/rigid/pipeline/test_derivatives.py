"""Gradients in contact, against central differences in float64: of our own step, and of MuJoCo's."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from pallas_sim.rigid.loading.mjcf import read_model
from tests.rigid.oracle import assert_close, by_islands, converged, state_of, trajectory
from tests.rigid.scenes import FLOOR, model_of, random_scene, workshop

slow = pytest.mark.slow
INPUTS = ("qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied", "mocap_pos", "mocap_quat")
ROUND, ALL_SHAPES = ("sphere", "capsule"), ("sphere", "capsule", "box")


def weighted_sum(tree):
    rng = np.random.default_rng(1)
    floats = [x for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)]
    return sum((x * rng.normal(size=x.shape)).sum() for x in floats)


def assert_slopes_match(loss, values, gradient, step=1e-6):
    """One random direction for each leaf. Returns the names of the leaves that matter."""
    (leaves, tree), rng = jax.tree.flatten_with_path(values), np.random.default_rng(0)
    noise, moving = 1e-14 / step * max(abs(loss(values)), 100), set()
    for k, ((path, leaf), slope) in enumerate(zip(leaves, jax.tree.leaves(gradient))):
        # Relative changes leave the zeros alone, where many parameters have a kink.
        change = step * rng.normal(size=leaf.shape) * np.abs(leaf)
        ahead, behind = (
            loss(tree.unflatten([x + way * change if j == k else x for j, (_, x) in enumerate(leaves)]))
            for way in (1, -1)
        )
        name, expected = jax.tree_util.keystr(path[-1:], simple=True), (ahead - behind) / (2 * step)
        np.testing.assert_allclose((slope * change).sum() / step, expected, 1e-5, noise, err_msg=name)
        moving |= {name} if abs(expected) > 100 * noise else set()
    return moving


@pytest.mark.parametrize(
    ("seed", "option", "shapes", "backend"),
    [
        pytest.param(0, 'integrator="implicitfast"', ROUND, "auto", marks=slow),
        pytest.param(2, 'integrator="Euler" solver="CG" solmix="series"', ALL_SHAPES, "auto", marks=slow),
        pytest.param(1, 'integrator="RK4" fricmix="geometric"', ROUND, "auto", marks=slow),
        pytest.param(0, 'integrator="Euler"', ROUND[:1], "xla", marks=slow),
    ],
)
def test_every_input_and_parameter_of_a_step(x64, seed, option, shapes, backend):
    model = converged(random_scene(seed, option, shapes=shapes))
    model.opt.tolerance, model.opt.iterations = 0, 1000
    system, snapshots = rigid.load(model), trajectory(model, count=12, every=11, push=0.3)
    state = state_of(system, snapshots)
    values = {name: getattr(state, name) for name in INPUTS}, system

    def loss(values):
        after = rigid.step(state.replace(**values[0]), values[1])
        return weighted_sum((after.qpos, after.qvel))

    with ps.backend(backend):
        gradient = jax.jit(jax.grad(loss))(values)
        moving = assert_slopes_match(loss, values, gradient)
    assert moving >= {"qpos", "qvel", "ctrl", "xfrc_applied", "body_mass", "body_inertia", "geom_friction"}
    assert moving >= {"dof_damping", "actuator_gainprm", "geom_size", "geom_solref", "jnt_range"}

    def by_mujoco(scale):
        """MuJoCo recomputes the constants that follow from the masses."""
        changed, after = copy.copy(model), list(map(copy.copy, snapshots))
        changed.body_mass[:] *= scale
        changed.opt.solver = mujoco.mjtSolver.mjSOL_NEWTON  # its CG stops too early for differences
        mujoco.mj_setConst(changed, mujoco.MjData(changed))
        for now in after:
            mujoco.mj_step(changed, now)
        return weighted_sum((np.array([now.qpos for now in after]), np.array([now.qvel for now in after])))

    change = 1e-5 * np.random.default_rng(0).normal(size=model.nbody)
    expected = (by_mujoco(1 + change) - by_mujoco(1 - change)) / 2
    np.testing.assert_allclose(gradient[1].body_mass @ (model.body_mass * change), expected, rtol=1e-4)


def next_state(state, system):
    after = rigid.step(state, system)
    return after.qpos, after.qvel, after.act


def readings(state, system):
    data = rigid.forward(state, system)
    return data.sensordata, data.contact.force, data.contact.torque


@pytest.mark.parametrize(
    ("call", "option", "islands"),
    [
        (next_state, {"cone": 1, "integrator": 3}, True),
        pytest.param(next_state, {"integrator": 1}, False, marks=slow),
        pytest.param(readings, {}, False, marks=slow),
        pytest.param(
            lambda state, system: rigid.inverse(state, system, state.qvel), {"cone": 1}, False, marks=slow
        ),
    ],
    ids=["step", "rk4", "sensors", "inverse"],
)
def test_every_input_and_parameter_of_the_mechanisms(x64, call, option, islands):
    model = workshop(tolerance=0, iterations=200, **option)
    system = by_islands(rigid.load(model)) if islands else rigid.load(model)
    state = state_of(system, trajectory(model, count=8, every=21, push=0.1))
    values = {name: getattr(state, name) for name in INPUTS}, system

    def loss(values):
        return weighted_sum(call(state.replace(**values[0]), values[1]))

    moving = assert_slopes_match(loss, values, jax.jit(jax.grad(loss))(values))
    assert moving >= {"qpos", "qvel", "mocap_pos", "mocap_quat", "body_mass", "geom_friction", "geom_size"}
    assert moving >= {"eq_data", "eq_solref", "site_pos", "wrap_prm", "tendon_stiffness", "density"}


@pytest.mark.parametrize("name", ["quadruped", pytest.param("g1/scene.xml", marks=slow)])
def test_linearize_matches_mujocos_finite_differences(x64, real_input, name):
    model = converged(read_model(real_input(name) if name.endswith(".xml") else name))
    system, snapshots = rigid.load(model), trajectory(model, count=4, every=30)
    assert sum(now.ncon for now in snapshots) >= 4
    for now, *ours in zip(snapshots, *rigid.linearize(state_of(system, snapshots), system)):
        a, b = np.zeros((2 * model.nv, 2 * model.nv)), np.zeros((2 * model.nv, model.nu))
        mujoco.mjd_transitionFD(model, now, 1e-7, True, a, b, None, None)
        assert_close(ours[0], a, "A")
        assert_close(ours[1], b, "B")


ARM = (
    '<body pos="0 0 0.12"><joint type="slide" axis="0 0 1"/><joint axis="0 1 0"/><geom size="0.05"/>'
    '<body pos="0.2 0 -0.075"><joint type="ball" pos="-0.1 0 0"/><geom size="0.05" pos="0 0.02 0"/></body>'
    "</body>"
)


@pytest.mark.parametrize(
    "call",
    [
        lambda state, system: rigid.solve_mass(state, system, state.qvel),
        pytest.param(rigid.mass_matrix, marks=slow),
        pytest.param(rigid.forward, marks=slow),
    ],
    ids=["solve_mass", "mass_matrix", "forward"],
)
def test_the_other_calls(x64, call):
    model = converged(model_of(FLOOR + ARM))
    system = rigid.load(model)
    state = state_of(system, trajectory(model, count=3, every=40))
    values = state.qpos, state.qvel, system.body_mass, system.body_pos

    def loss(values):
        moved = state.replace(qpos=values[0], qvel=values[1])
        return weighted_sum(call(moved, system.replace(body_mass=values[2], body_pos=values[3])))

    assert assert_slopes_match(loss, values, jax.jit(jax.grad(loss))(values)) >= {"0", "2", "3"}


def landing_loss():
    stiff = 'solimp="0.99 0.99 0.01" solref="0.001 1"'
    ball = f'<body pos="0 0 0.3"><freejoint/><geom size="0.15" mass="1" {stiff}/></body>'
    system = rigid.load(model_of(f'<geom type="plane" size="0 0 1" {stiff}/>{ball}'))
    state = rigid.make_state(system)

    def loss(qvel):
        final, _ = ps.rollout(rigid.step, state.replace(qvel=qvel), system, 200, every=200)
        return jnp.sum((final.qpos[:3] - jnp.array([1.0, 0.5, 0])) ** 2)

    return loss


def test_a_sphere_that_lands_on_a_stiff_plane_in_float32():
    qvel = np.array([0.6, 0.2, -1, 0, 0, 0])
    gradient = jax.jit(jax.grad(landing_loss()))(qvel)
    with jax.enable_x64(True):
        loss = landing_loss()
        expected = [(loss(qvel + change) - loss(qvel - change)) / 2e-6 for change in 1e-6 * np.eye(6)]
    assert np.abs(expected[:2]).min() > 0.1
    assert_close(gradient, expected, "gradient", 1e-3)  # float32


def loose(shape, size, pos, euler="0 0 0"):
    return f'<body pos="{pos}" euler="{euler}"><freejoint/><geom type="{shape}" size="{size}"/></body>'


SINGULAR = {
    "round": [
        loose("sphere", 0.125, "0 0 0.125"),  # touching down, with no overlap
        loose("sphere", 0.125, "1 0 0.12"),  # resting, with no slip
        *[loose("sphere", 0.125, "2 0 1")] * 2,  # coincident
        *(loose("capsule", "0.125 0.25", f"3 0 {z}", "0 90 0") for z in (0.12, 0.36)),  # parallel
        *[loose("capsule", "0.125 0.25", "4 0 0.37")] * 2,  # on end, and coincident
        loose("sphere", 0.125, "4 0 0.37"),  # on their axis
    ],
    "boxes": [
        *(loose("box", "0.125 0.125 0.125", f"0 0 {z}") for z in (0.12, 0.36)),  # squarely stacked
        loose("capsule", "0.125 0.25", "0 0 0.6", "0 90 0"),  # along an edge
        *[loose("box", "0.125 0.125 0.125", "2 0 1")] * 2,
        loose("sphere", 0.125, "2 0 1"),
        loose("capsule", "0.125 0.25", "2 0 1"),
    ],
}


@slow
@pytest.mark.parametrize("scene", SINGULAR)
def test_gradients_are_finite_at_singular_poses_and_beside_a_blow_up(scene):
    limited = '<body pos="5 0 1"><joint type="ball" range="0 10" stiffness="1"/><geom size="0.1"/></body>'
    system = rigid.load(model_of(FLOOR + limited + "".join(SINGULAR[scene])))
    state = rigid.make_state(system, 3)  # so most lanes are padding
    qvel = state.qvel.at[1, 5::6].set(1.0).at[2, 0].set(np.nan)  # at rest, lifting off, blown up

    def loss(qpos, qvel, sizes):
        after = rigid.step(state.replace(qpos=qpos, qvel=qvel), system.replace(geom_size=sizes))
        return weighted_sum((after.qpos[:2], after.qvel[:2])), after

    gradient, after = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(state.qpos, qvel, system.geom_size)
    assert after.diverged.tolist() == [False, False, True]
    assert after.ncon[0] >= 10
    assert all(np.isfinite(x).all() and np.any(x != 0) for x in gradient)


def test_a_policys_gradient_survives_a_blow_up_and_is_whole_on_a_control_bound():
    system = rigid.load("cartpole")
    state = rigid.make_state(system, 2)
    state = state.replace(qvel=state.qvel.at[1, 0].set(np.nan))

    def speed(gain):
        final, _ = ps.rollout(rigid.step, state, system, 1, control=lambda s: gain * (1 + s.qvel[:, :1]))
        return final.qvel[0, 0]

    # Within its range, which ends at 1, the control acts linearly.
    expected = (speed(1.0) - speed(0.5)) / 0.5
    np.testing.assert_allclose(jax.jit(jax.grad(speed))(1.0), expected, rtol=1e-5)


@pytest.mark.parametrize("steps", [1, 2])
def test_second_derivatives_are_refused(steps):
    system = rigid.load("cartpole")
    state = rigid.make_state(system)

    def speed(qpos):
        return rigid.step(state.replace(qpos=qpos), system, steps).qvel[0]

    with pytest.raises(NotImplementedError, match=r"first derivatives only.*Gauss-Newton"):
        jax.eval_shape(jax.hessian(speed), state.qpos)

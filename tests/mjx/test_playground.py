"""Playground's tasks, unedited, give the observations and rewards that they give on MJX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bench.robots import playground_tasks

DM_CONTROL = """
    AcrobotSwingup AcrobotSwingupSparse BallInCup CartpoleBalance CartpoleBalanceSparse CartpoleSwingup
    CartpoleSwingupSparse CheetahRun FingerSpin FingerTurnEasy FingerTurnHard FishSwim HopperHop HopperStand
    HumanoidStand HumanoidWalk HumanoidRun PendulumSwingup PointMass ReacherEasy ReacherHard SwimmerSwimmer6
    WalkerRun WalkerStand WalkerWalk
"""
ROBOTS = "Go1JoystickFlatTerrain G1JoystickFlatTerrain"
QUICK = ("CartpoleSwingup", "PendulumSwingup")
ENVS, STEPS = 3, 20

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def episode(name, engine):
    """Observations, rewards and ends under random actions, in Playground's wrappers for training."""
    pytest.importorskip("mujoco_playground")
    with playground_tasks.engine(engine), jax.numpy_rank_promotion("allow"):
        env = playground_tasks.for_training(name, ENVS, converged=True)
        assert type(env.mjx_model).__module__.startswith("pallas_sim") == (engine == "pallas_sim")

        def step(state, action):
            state = env.step(state, action)
            return state, {"obs": state.obs, "reward": state.reward, "done": state.done}

        def run(keys, actions):
            first = env.reset(keys)
            return {"first": first.obs} | jax.lax.scan(step, first, actions)[1]

        actions = np.random.default_rng(0).uniform(-1, 1, (STEPS, ENVS, env.action_size))
        program = jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})
        return jax.device_get(program(jax.random.split(jax.random.PRNGKey(0), ENVS), jnp.asarray(actions)))


def largest_difference(ours, theirs):
    """Each entry's, over the larger of 1 and the most that this entry reaches in any step."""

    def of(x, y):
        return np.max(np.abs(x - y) / np.maximum(np.abs(y).max(axis=0, keepdims=True), 1))

    return np.max(jax.tree.leaves(jax.tree.map(of, ours, theirs)))


def cases(names):
    return [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in names.split()]


@pytest.mark.parametrize("name", cases(DM_CONTROL) + cases(ROBOTS))
def test_a_task_gives_mjxs_observations_and_rewards(x64, name):
    ours, theirs = episode(name, "pallas_sim"), episode(name, "MJX")
    if name.startswith("G1") and largest_difference(ours, theirs) >= 1e-6:
        ongoing = ours | {"reward": np.where(theirs["done"], theirs["reward"], ours["reward"])}
        assert largest_difference(ongoing, theirs) < 1e-6
        pytest.xfail("an episode's last reward differs: feet that meet are boxes, which collide as in MuJoCo")
    assert largest_difference(ours, theirs) < 1e-6

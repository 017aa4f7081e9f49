import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from bench.robots import playground_tasks
from pallas_sim import learning, rigid


def aiming(scale=1.0):
    """One step, whose best action is half of what is seen. Only the critic sees the rest."""
    return learning.Env(
        start=lambda key: jax.random.uniform(key, (2,), minval=-1, maxval=1),
        advance=lambda state, action: state,
        observe=lambda state: {"state": 1000 + 50 * state[:1], "privileged_state": state},
        reward=lambda before, action, state: -scale * (action[0] - state[0] / 2 - state[1] / 4) ** 2,
        terminated=lambda state: True,
        action_size=1,
    )


@pytest.fixture(scope="module")
def trained():
    calls = []
    options = {"n_envs": 64, "horizon": 8, "hidden": [16], "learning_rate": 1e-2, "progress": False}
    policy, curve = learning.train_ppo(
        aiming(1e-4), jax.random.key(0), 40_000, watch=lambda *x: calls.append(x), **options
    )
    return policy, curve, calls


def test_ppo_finds_the_best_action_at_any_scale_and_without_privileged_state(trained):
    policy, curve, calls = trained
    seen = np.linspace(-0.8, 0.8, 9)[:, None]
    obs = {"state": 1000 + 50 * seen, "privileged_state": np.full((9, 2), np.nan)}
    np.testing.assert_allclose(policy(obs), seen / 2, atol=0.06)
    assert curve.samples[-1] == 79 * 512 and len(calls) == 79
    assert curve.reward[-1] > curve.reward[0] / 3


def test_a_policy_takes_one_observation_or_a_batch_and_can_be_saved(trained, tmp_path):
    policy = trained[0]
    ps.save(tmp_path / "policy.npz", policy)
    loaded = ps.load(tmp_path / "policy.npz")
    np.testing.assert_allclose(
        loaded(np.array([1020.0])), policy(np.full((2, 3, 1), 1020.0))[1, 2], rtol=1e-5
    )
    with pytest.raises(ValueError, match=r"trained on \[\(1,\)\]"):
        policy(np.zeros(3))


@pytest.mark.parametrize(
    "wrong", [{"discount": 1.0}, {"n_envs": 0}, {"hidden": 64}, {"minibatches": 10**6}, {"learning_rate": 0}]
)
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        learning.train_ppo(aiming(), jax.random.key(0), 100, **wrong)


@pytest.mark.slow
def test_a_round_that_drops_contacts_is_repeated_with_more_room():
    system = rigid.load("quadruped")
    standing = rigid.make_state(system, keyframe="home", max_contacts=1)
    env = learning.Env(
        start=lambda key: standing,
        advance=lambda state, action: rigid.step(state, system, 20),
        observe=lambda state: state.qpos,
        reward=lambda before, action, state: jnp.minimum(state.ncon, state.max_contacts),
        action_size=1,
    )
    _, curve = learning.train_ppo(env, jax.random.key(0), 16, n_envs=2, horizon=8, progress=False)
    assert curve.reward[0] > 3  # it stands on four feet


@pytest.mark.slow
def test_a_playground_task_keeps_its_rewards_and_gets_a_model_for_each_episode():
    pytest.importorskip("mujoco_playground")

    def randomize(model, keys):
        gravity = jax.vmap(lambda key: model.opt.gravity * jax.random.uniform(key, minval=0.5))(keys)
        in_axes = jax.tree.map(lambda _: None, model).tree_replace({"opt.gravity": 0})
        return model.tree_replace({"opt.gravity": gravity}), in_axes

    with playground_tasks.engine("pallas_sim"):
        task = playground_tasks.load("PendulumSwingup")
        env, action = learning.from_playground(task, randomize), jnp.full((3, 1), 0.5)
        before = env.reset(jax.random.key(0), 3)
        after = env.step(before, action)
        (gravity,) = before.state.drawn.values()
        assert len(np.unique(gravity[:, 2])) == 3
        task._mjx_model = task.mjx_model.tree_replace({"opt.gravity": gravity[1]})
        expected = jax.jit(task.step)(jax.tree.map(lambda x: x[1], before.state.task), action[1])
    np.testing.assert_allclose(after.obs[1], expected.obs, atol=1e-5)
    assert after.reward[1] == expected.reward and env.max_steps == 1000

import dataclasses
import sys
import warnings

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence
from gymnasium.vector import SyncVectorEnv

import pallas_sim as ps
from pallas_sim import learning, particles, rigid

# A point on a line, which is done at 2.
LINE = learning.Env(
    start=lambda key: 0.0,
    advance=lambda x, action: x + action[0],
    observe=lambda x: {"x": x[None]},
    reward=lambda before, action, after: after - before,
    terminated=lambda x: x >= 2,
    action_size=1,
    max_steps=3,
)
RANDOM_LINE = dataclasses.replace(LINE, start=jax.random.uniform)
ACTIONS = np.array([[5.0], [0.5]], np.float32)


@pytest.fixture(scope="module")
def cartpole():
    system = rigid.load("cartpole")
    upright = rigid.make_state(system)
    return learning.Env(
        start=lambda key: upright.replace(qpos=0.1 * jax.random.normal(key, (2,))),
        advance=lambda state, action: rigid.step(state.replace(ctrl=action), system),
        observe=lambda state: jnp.concatenate([state.qpos, state.qvel]),
        reward=lambda before, action, state: jnp.cos(state.qpos[1]),
        terminated=lambda state: jnp.abs(state.qpos[1]) > 0.5,
        action_size=1,
    )


def test_episodes_restart_inside_jit():
    def step(episodes, _):
        return (after := LINE.step(episodes, ACTIONS)), after

    _, seen = jax.jit(lambda key: jax.lax.scan(step, LINE.reset(key, 2), length=4))(jax.random.key(0))
    assert seen.obs["x"][..., 0].T.tolist() == [[1, 0, 1, 0], [0.5, 1, 0, 0.5]]
    assert seen.final_obs["x"][..., 0].T.tolist() == [[1, 2, 1, 2], [0.5, 1, 1.5, 0.5]]
    assert seen.terminated.T.tolist() == [[0, 1, 0, 1], [0, 0, 0, 0]]
    assert seen.truncated.T.tolist() == [[0, 0, 0, 0], [0, 0, 1, 0]]
    assert seen.reward.T.tolist() == [[1] * 4, [0.5] * 4]


def test_every_episode_has_a_start_of_its_own():
    env = dataclasses.replace(LINE, start=jax.random.uniform, max_steps=1)
    episodes, starts = env.reset(jax.random.key(0), 2), []
    for _ in range(3):
        starts += episodes.state.tolist()
        episodes = env.step(episodes, ACTIONS)
    assert len(set(starts)) == 6


def test_rewards_have_gradients():
    episodes = LINE.reset(jax.random.key(0), 2)
    assert jax.grad(lambda a: LINE.step(episodes, a).reward.sum())(ACTIONS).tolist() == [[0], [1]]


def test_a_blow_up_is_seen_in_any_part_of_the_state():
    blown = rigid.make_state(rigid.load("cartpole")).replace(diverged=jnp.array(True))
    env = learning.Env(
        start=lambda key: (blown, 1.0),
        advance=lambda state, action: state,
        observe=lambda state: state[1],
        reward=lambda *_: 1.0,
        action_size=1,
    )
    assert env.step(env.reset(jax.random.key(0), 1), np.zeros((1, 1))).terminated.all()


def test_a_blow_up_ends_its_episode_and_an_overflow_is_remembered(cartpole):
    episodes = cartpole.reset(jax.random.key(0), 3)
    state = episodes.state
    state = state.replace(qvel=state.qvel.at[1].set(np.nan), contacts_needed=state.contacts_needed + 999)
    after = cartpole.step(episodes.replace(state=state), np.zeros((3, 1)))
    assert after.terminated.tolist() == [False, True, False] and after.reward[1] == 0
    assert all(np.isfinite(x).all() for x in (after.obs, after.final_obs, after.state.qvel))
    assert after.state.contacts_needed.tolist() == [999] * 3
    with pytest.raises(ps.SimulationError, match="overflow"):
        ps.check(after)


def test_mistakes_are_named():
    episodes = LINE.reset(jax.random.key(0), 2)
    with pytest.raises(ValueError, match=r"action has shape \(2,\)"):
        LINE.step(episodes, np.ones(2))
    with pytest.raises(ValueError, match=r"reward returns shape \(1,\)"):
        dataclasses.replace(LINE, reward=lambda before, action, after: action).step(episodes, ACTIONS)
    with pytest.raises(ValueError, match="n_envs is 0"):
        LINE.reset(jax.random.key(0), 0)
    with pytest.raises(gymnasium.error.ResetNeeded):
        learning.to_gymnasium(LINE, 2).step(ACTIONS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dataclasses.replace(LINE, start=0.0), "start is a float"),
        (lambda: dataclasses.replace(LINE, terminated=False), "terminated is a bool"),
        (lambda: dataclasses.replace(LINE, action_size=True), "action_size is True"),
        (lambda: dataclasses.replace(LINE, max_steps=np.int64(2**32 + 3)), "max_steps is"),
        (lambda: LINE.reset(0, 2), "key is 0"),
        (lambda: LINE.reset(jax.random.split(jax.random.key(0)), 2), "one random key"),
        (lambda: LINE.step(jnp.zeros(2), ACTIONS), "pass the result of reset"),
        (lambda: begun(dataclasses.replace(LINE, advance=jnp.add)).step(ACTIONS), "advance returns"),
        (lambda: learning.to_gymnasium("CartPole-v1"), "env is a str"),
        (lambda: learning.to_gymnasium(LINE, True), "n_envs is True"),
        (lambda: learning.to_gymnasium(LINE, 2, autoreset_mode="next"), "choose one of NextStep"),
        (lambda: learning.to_gymnasium(LINE, autoreset_mode="SameStep"), "give n_envs"),
        (lambda: learning.to_gymnasium(dataclasses.replace(LINE, observe=lambda x: None)), "observe returns"),
        (lambda: learning.to_gymnasium(LINE).step(0.5), r"action has shape \(\)"),
        (lambda: begun(LINE).reset(seed=[1, 2, 3]), "a list of 2"),
        (lambda: begun(LINE).reset(seed=[1.5, 2]), "a seed is 1.5"),
        (lambda: begun(LINE).reset(seed=-1), "a seed is -1"),
        (lambda: begun(LINE).reset(options={"reset_mask": [0, 1]}), "must be 2 booleans"),
        (lambda: begun(LINE).reset(options={"reset_mask": [True]}), "must be 2 booleans"),
    ],
)
def test_odd_arguments_are_refused(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def begun(env):
    envs = learning.to_gymnasium(env, 2)
    envs.reset()
    return envs


def test_gymnasiums_checks_pass(cartpole):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        # Gymnasium says this of any unbounded observation, as of those of its own MuJoCo tasks.
        warnings.filterwarnings("ignore", ".*observation space m.*imum value is -?infinity")
        for env in (LINE, cartpole):
            check_env(learning.to_gymnasium(env), skip_render_check=True)


def test_observations_are_unbounded():
    assert not learning.to_gymnasium(LINE, 2).single_observation_space["x"].is_bounded()


@pytest.mark.parametrize("mode", gymnasium.vector.AutoresetMode)
def test_the_vector_behaves_and_seeds_as_gymnasiums_own(mode):
    ours = learning.to_gymnasium(RANDOM_LINE, 2, autoreset_mode=mode)
    theirs = SyncVectorEnv([lambda: learning.to_gymnasium(RANDOM_LINE)] * 2, autoreset_mode=mode)
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)

    def reset_both(seed, mask=None):
        options = {} if mask is None else {"reset_mask": np.array(mask)}
        results = [envs.reset(seed=seed, options=dict(options)) for envs in (ours, theirs)]
        assert data_equivalence(*results, exact=True)
        assert ours.np_random_seed == theirs.np_random_seed

    for arguments in [
        (1,),
        (None,),
        ([7, 2**70],),
        ([None, 7],),
        (4, [False, True]),
        ([8, 9], [True, False]),
    ]:
        reset_both(*arguments)
        for _ in range(7):
            result = ours.step(ACTIONS)
            assert data_equivalence(result, theirs.step(ACTIONS), exact=True)
            if mode.name == "DISABLED" and (ended := result[2] | result[3]).any():
                reset_both(None, ended)


def test_a_seed_decides_the_starts_of_its_own_environment_alone():
    def starts(n_envs, seed):
        return learning.to_gymnasium(RANDOM_LINE, n_envs).reset(seed=seed)[0]["x"][:, 0].tolist()

    first, second, third = starts(3, 5)
    assert len({first, second, third}) == 3
    assert starts(2, np.array([7, 5])) == [third, first]
    assert starts(2, None) != starts(2, None)


def test_the_vector_grows_buffers_also_for_the_episodes_that_follow():
    system = particles.make_system(1e-3, [0, 0], [9, 9], particles.Hooke(kn=1e3))
    row = particles.make_state(system, [[1, 1], [3, 1], [5, 1]], rad=0.5, mass=1.0, capacity=1)
    env = learning.Env(
        start=lambda key: row.replace(r=jnp.array([[1, 1], [1.9, 1], [2.8, 1]])),
        advance=lambda state, action: particles.step(state, system),
        observe=lambda state: state.a[:, 0],
        reward=lambda *_: 0.0,
        action_size=1,
        max_steps=1,
    )
    envs = learning.to_gymnasium(env, 2, autoreset_mode="SameStep")
    envs.reset()
    for _ in range(2):
        # Each overlap of 0.1 pushes with 100 N, less 0.05 N for the step's own drift.
        np.testing.assert_allclose(envs.step(ACTIONS)[4]["final_obs"][0], [-100, 0, 100], atol=0.1)
    ps.check(envs.episodes)


def test_gymnasiums_wrappers_take_the_vector():
    envs = gymnasium.wrappers.vector.RecordEpisodeStatistics(learning.to_gymnasium(LINE, 2))
    envs.reset(seed=[1, 2])
    infos = [envs.step(ACTIONS)[4] for _ in range(3)]
    assert infos[1]["episode"]["r"][0] == 2 and infos[2]["episode"]["r"][1] == 1.5


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(ImportError, match=r"pip install 'pallas-sim\[gymnasium\]'"):
        learning.to_gymnasium(LINE)

"""An Env behind Gymnasium's interfaces. Arrays cross as NumPy copies, which the caller may keep or change."""

import functools
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from pallas_sim import health
from pallas_sim.learning.env import Env, Episodes


class Vector(VectorEnv):
    """`episodes` is the present state of all environments, for `ps.show` or `ps.save`."""

    def __init__(self, env: Env, n_envs: int, autoreset_mode: Any) -> None:
        self.env, self.num_envs, self._mode = env, n_envs, AutoresetMode(autoreset_mode)
        self.metadata = {"autoreset_mode": self._mode, "render_modes": []}
        form = jax.eval_shape(functools.partial(env.reset, n_envs=n_envs), jax.random.key(0))
        self.single_observation_space = _space(form.obs)
        self.single_action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, n_envs)
        self.action_space = batch_space(self.single_action_space, n_envs)
        self.episodes: Any = None

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if np.ndim(seed):  # a seed for each environment: together they seed all
            seed = int(np.random.SeedSequence(list(map(int, seed))).generate_state(1)[0])
        super().reset(seed=seed)
        if (mask := (options or {}).get("reset_mask")) is None:
            self.episodes = self.env.reset(jax.random.key(self.np_random.integers(2**31)), self.num_envs)
        else:
            self.episodes = _begun_anew(self.env, self._running(), jnp.asarray(mask, bool))
        return _copied(self.episodes.obs), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        before, actions = self._running(), np.asarray(actions, np.float32)
        now = _step(self.env, self._mode, before, actions)
        while (roomier := health.grown(before, now)) is not None:
            before, now = roomier, _step(self.env, self._mode, roomier, actions)
        self.episodes, info = now, {}
        obs, reward, terminated, truncated = _copied((now.obs, now.reward, now.terminated, now.truncated))
        if self._mode == AutoresetMode.SAME_STEP and (ended := terminated | truncated).any():
            final, rows = _copied(now.final_obs), np.full(self.num_envs, None)
            for k in np.flatnonzero(ended):
                rows[k] = _row(final, k)
            info = {"final_obs": rows, "_final_obs": ended, "final_info": {}, "_final_info": ended.copy()}
        return obs, reward.astype(np.float64), terminated, truncated, info

    def _running(self) -> Episodes:
        if self.episodes is None:
            raise gymnasium.error.ResetNeeded("call reset() before the first step")
        return self.episodes


class Single(gymnasium.Env):
    def __init__(self, env: Env) -> None:
        self._vector = Vector(env, 1, AutoresetMode.DISABLED)
        self.observation_space = self._vector.single_observation_space
        self.action_space = self._vector.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return _row(self._vector.reset(seed=int(self.np_random.integers(2**31)))[0], 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        obs, reward, terminated, truncated, _ = self._vector.step(np.asarray(action)[None])
        return _row(obs, 0), float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(env: Env, mode: AutoresetMode, episodes: Episodes, actions: Any) -> Episodes:
    if mode == AutoresetMode.SAME_STEP:
        return env.step(episodes, actions)
    after = env._advanced(episodes, actions)
    if mode == AutoresetMode.DISABLED:
        return after
    return _begun_anew(env, after, episodes.terminated | episodes.truncated)


@functools.partial(jax.jit, static_argnums=0)
def _begun_anew(env: Env, episodes: Episodes, mask: jax.Array) -> Episodes:
    flags = {"terminated": episodes.terminated & ~mask, "truncated": episodes.truncated & ~mask}
    return env._restarted(episodes, mask).replace(reward=jnp.where(mask, 0, episodes.reward), **flags)


def _space(form: Any) -> spaces.Space:
    if isinstance(form, dict):
        return spaces.Dict({key: _space(part) for key, part in form.items()})
    if isinstance(form, tuple | list):
        return spaces.Tuple(map(_space, form))
    if form.dtype == bool:
        return spaces.Box(0, 1, form.shape[1:], form.dtype)
    limits = np.finfo(form.dtype) if form.dtype.kind == "f" else np.iinfo(form.dtype)
    return spaces.Box(limits.min, limits.max, form.shape[1:], form.dtype)  # type: ignore[arg-type]


def _copied(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)


def _row(tree: Any, k: Any) -> Any:
    return jax.tree.map(lambda x: x[k, ...], tree)

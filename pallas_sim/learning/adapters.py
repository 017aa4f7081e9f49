"""An Env behind Gymnasium's interfaces. Arrays cross as NumPy copies, which the caller may keep or change."""

import functools
from collections.abc import Sequence
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from pallas_sim import health
from pallas_sim.learning.env import Env, Episodes, starting_with_room


def adapter(env: Env, n_envs: int | None, autoreset_mode: AutoresetMode | str) -> "Single | Vector":
    names = [mode.value for mode in AutoresetMode]
    if not isinstance(autoreset_mode, AutoresetMode) and autoreset_mode not in names:
        raise ValueError(f"autoreset_mode is {autoreset_mode!r}; choose one of {', '.join(names)}")
    mode = AutoresetMode(autoreset_mode)
    if n_envs is None and mode == AutoresetMode.SAME_STEP:
        raise ValueError("a single gymnasium.Env never resets itself; give n_envs to use autoreset_mode")
    return Single(env) if n_envs is None else Vector(env, n_envs, mode)


class Vector(VectorEnv):
    """Behaves as a `SyncVectorEnv` of `Single`s: each environment draws its starts from its own generator."""

    def __init__(self, env: Env, n_envs: int, mode: AutoresetMode) -> None:
        form = jax.eval_shape(functools.partial(env.reset, n_envs=n_envs), jax.random.key(0))
        self.env = env
        self.num_envs = int(n_envs)
        self.metadata = {"autoreset_mode": mode, "render_modes": []}
        self.single_observation_space = _space(form.obs)
        self.single_action_space = spaces.Box(-1, 1, (env.action_size,), np.float32)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.episodes: Episodes | None = None
        self._mode = mode
        self._streams = [seeding.np_random() for _ in range(n_envs)]  # a generator and its seed, for each

    @property  # type: ignore[misc]
    def np_random(self) -> tuple[np.random.Generator, ...]:  # type: ignore[override]
        return tuple(generator for generator, _ in self._streams)

    @property
    def np_random_seed(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(seed for _, seed in self._streams)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        mask = _reset_mask(options, self.num_envs)
        seeds = _seeds(seed, self.num_envs)
        self._streams = [
            seeding.np_random(own) if is_reset and own is not None else stream
            for stream, own, is_reset in zip(self._streams, seeds, mask)
        ]
        if mask.all():
            self.episodes = _begun(self.env, self._draw(mask))
        else:
            self.episodes = _begun_anew(self.env, self._running(), mask, self._draw(mask))
        return _copied(self.episodes.obs), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        before = self._running()
        now = self._advanced(before, np.asarray(actions, np.float32))
        info: dict[str, Any] = {}
        if self._mode == AutoresetMode.NEXT_STEP and (ended := _ended(before)).any():
            now = _begun_anew(self.env, now, ended, self._draw(ended))
        reward, terminated, truncated = _copied((now.reward, now.terminated, now.truncated))
        if self._mode == AutoresetMode.SAME_STEP and (ended := terminated | truncated).any():
            info = _final_info(_copied(now.obs), ended)
            now = _restarted(self.env, now, ended, self._draw(ended))
        self.episodes = now
        return _copied(now.obs), reward.astype(np.float64), terminated, truncated, info

    def _advanced(self, before: Episodes, actions: np.ndarray) -> Episodes:
        """One step, repeated with larger buffers for as long as one overflows."""
        after = _advanced(self.env, before, actions)
        while any(rooms := health.lacking_room(after)):
            before = health.with_room(before, rooms)
            self.env = starting_with_room(self.env, rooms)
            after = _advanced(self.env, before, actions)
        return after

    def _draw(self, mask: np.ndarray) -> np.ndarray:
        """(n_envs, 2) uint32: the bits of a new key for each environment of the mask."""
        bits = np.zeros(self.num_envs, np.uint64)
        for k in np.flatnonzero(mask):
            generator, _ = self._streams[k]
            bits[k] = generator.bit_generator.random_raw()
        return bits.view(np.uint32).reshape(-1, 2)

    def _running(self) -> Episodes:
        if self.episodes is None:
            raise gymnasium.error.ResetNeeded("call reset() for all environments before anything else")
        return self.episodes


class Single(gymnasium.Env):
    def __init__(self, env: Env) -> None:
        self._vector = Vector(env, 1, AutoresetMode.DISABLED)
        self.observation_space = self._vector.single_observation_space
        self.action_space = self._vector.single_action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._vector._streams = [(self.np_random, self.np_random_seed)]
        obs, info = self._vector.reset()
        return _row(obs, 0), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if np.shape(action) != self.action_space.shape:
            raise ValueError(f"action has shape {np.shape(action)} but must have {self.action_space.shape}")
        obs, reward, terminated, truncated, _ = self._vector.step(np.asarray(action)[None])
        return _row(obs, 0), float(reward[0]), bool(terminated[0]), bool(truncated[0]), {}


def _seeds(seed: Any, n_envs: int) -> list[int | None]:
    """One for each environment. A single number counts up from itself, and None leaves a stream running."""
    if seed is None:
        return [None] * n_envs
    given = np.array(seed, object)
    for value in given.flat:
        is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
        if value is not None and not (is_whole and value >= 0):
            raise ValueError(f"a seed is {value!r} but must be None or a whole number, 0 or more")
    if given.shape == ():
        return [int(seed) + k for k in range(n_envs)]
    if given.shape != (n_envs,):
        raise ValueError(f"seed has shape {given.shape}; give one seed, or a list of {n_envs}, one for each")
    return [None if value is None else int(value) for value in given]


def _reset_mask(options: dict[str, Any] | None, n_envs: int) -> np.ndarray:
    if not isinstance(options, dict | None):
        raise TypeError(f"options is {options!r} but must be a dict, such as {{'reset_mask': mask}}")
    if (mask := (options or {}).get("reset_mask")) is None:
        return np.ones(n_envs, bool)
    mask = np.asarray(mask)
    if mask.shape != (n_envs,) or mask.dtype != bool:
        raise ValueError(
            f"reset_mask is {mask.dtype} of shape {mask.shape} but must be {n_envs} booleans, one for each "
            "environment"
        )
    return mask


def _ended(episodes: Episodes) -> np.ndarray:
    return np.asarray(episodes.terminated) | np.asarray(episodes.truncated)


def _final_info(obs: Any, ended: np.ndarray) -> dict[str, Any]:
    """The last observations of the episodes that ended, in the form of Gymnasium's same-step mode."""
    rows = np.full(len(ended), None)
    for k in np.flatnonzero(ended):
        rows[k] = _row(obs, k)
    return {"final_obs": rows, "_final_obs": ended, "final_info": {}, "_final_info": ended.copy()}


def _keys(bits: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(bits, impl="threefry2x32")


@functools.partial(jax.jit, static_argnums=0)
def _begun(env: Env, bits: jax.Array) -> Episodes:
    return env._begun(_keys(bits))


@functools.partial(jax.jit, static_argnums=0)
def _advanced(env: Env, episodes: Episodes, actions: jax.Array) -> Episodes:
    return env._advanced(episodes, actions)


@functools.partial(jax.jit, static_argnums=0)
def _restarted(env: Env, episodes: Episodes, mask: jax.Array, bits: jax.Array) -> Episodes:
    return env._restarted(episodes.replace(key=jnp.where(mask, _keys(bits), episodes.key)), mask)


@functools.partial(jax.jit, static_argnums=0)
def _begun_anew(env: Env, episodes: Episodes, mask: jax.Array, bits: jax.Array) -> Episodes:
    """Restarted, and with no trace of how the last episode ended."""
    return _restarted(env, episodes, mask, bits).replace(
        reward=jnp.where(mask, 0, episodes.reward),
        terminated=episodes.terminated & ~mask,
        truncated=episodes.truncated & ~mask,
    )


def _space(form: Any) -> spaces.Space:
    if isinstance(form, dict):
        return spaces.Dict({key: _space(part) for key, part in form.items()})
    if isinstance(form, tuple | list):
        return spaces.Tuple(map(_space, form))
    if not isinstance(form, jax.ShapeDtypeStruct):
        raise TypeError(
            f"observe returns a {type(form).__name__}; Gymnasium needs an array, or a dict or tuple of them"
        )
    shape, dtype = form.shape[1:], form.dtype
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype)
    if dtype.kind == "f":
        return spaces.Box(-np.inf, np.inf, shape, dtype)
    return spaces.Box(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)


def _copied(tree: Any) -> Any:
    return jax.tree.map(np.array, tree)


def _row(tree: Any, k: int | np.integer) -> Any:
    return jax.tree.map(lambda x: x[k, ...], tree)

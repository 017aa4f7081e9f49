"""A task is a few functions of one environment. `Env` runs many, and restarts each when its episode ends."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import health, kernels
from pallas_sim.pytree import Struct


class Episodes(Struct):
    """A batch of running episodes. Where one has just ended, the next has already begun.

    Attributes:
        state: the present state of each environment; every leaf leads with n_envs.
        obs: what to act on next; every leaf leads with n_envs.
        reward: (n_envs,) the reward for the last step.
        terminated: (n_envs,) bool: the last step failed or finished the task, or the simulation blew up.
        truncated: (n_envs,) bool: the last step was the final one that `max_steps` allows.
        final_obs: what the last step led to, before any restart. Bootstrap a value from this.
        steps: (n_envs,) int32: the steps taken so far in the present episode.
        key: (n_envs,) random keys, from which the next starts are drawn.
    """

    state: Any
    obs: Any
    reward: Array
    terminated: Array
    truncated: Array
    final_obs: Any
    steps: Array
    key: Array


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Env:
    """A task for reinforcement learning, given as functions of one environment and run for a batch.

    A state is any pytree. `reset` and `step` are pure, so they work under `jit`, `scan` and `grad`.

    Attributes:
        start: `start(key)` returns the first state of an episode.
        advance: `advance(state, action)` returns the next state. The action has shape (action_size,), and
            has been clipped to [-1, 1].
        observe: `observe(state)` returns what the policy sees: an array, or a dict or tuple of arrays.
        reward: `reward(state, action, next_state)` returns one number.
        action_size: the length of an action.
        terminated: `terminated(state)` returns whether the episode is over. None means never.
        max_steps: the number of steps after which an episode is truncated.
    """

    start: Callable[[Array], Any]
    advance: Callable[[Any, Array], Any]
    observe: Callable[[Any], Any]
    reward: Callable[[Any, Array, Any], Any]
    action_size: int
    terminated: Callable[[Any], Any] | None = None
    max_steps: int = 1000

    def __post_init__(self) -> None:
        for name in ("start", "advance", "observe", "reward"):
            _require_function(name, getattr(self, name))
        if self.terminated is not None:
            _require_function("terminated", self.terminated)
        require_count("action_size", self.action_size)
        require_count("max_steps", self.max_steps)

    def reset(self, key: Array, n_envs: int) -> Episodes:
        """Begins an episode in each of a batch of environments.

        Args:
            key: one random key, such as `jax.random.key(0)`. It decides these starts and all later ones.
            n_envs: the number of environments.

        Returns:
            The episodes before their first step.
        """
        require_key(key)
        require_count("n_envs", n_envs)
        return self._reset(key, n_envs)

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, episodes: Episodes, action: Array) -> Episodes:
        """Takes one step in every environment, and restarts the episodes that end with it.

        Args:
            episodes: the result of `reset`, or of the last `step`.
            action: (n_envs, action_size) the actions, which are clipped to [-1, 1].

        Returns:
            The episodes after the step.
        """
        if not isinstance(episodes, Episodes):
            raise TypeError(f"episodes is a {type(episodes).__name__}; pass the result of reset or step")
        after = self._advanced(episodes, action)
        return self._restarted(after, after.terminated | after.truncated)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def _reset(self, key: Array, n_envs: int) -> Episodes:
        return self._begun(jax.random.split(key, n_envs))

    def _begun(self, keys: Array) -> Episodes:
        keys, state, obs = jax.vmap(self._started)(keys)
        return Episodes(
            state=state,
            obs=obs,
            reward=jnp.zeros(len(keys)),
            terminated=jnp.zeros(len(keys), bool),
            truncated=jnp.zeros(len(keys), bool),
            final_obs=obs,
            steps=jnp.zeros(len(keys), jnp.int32),
            key=keys,
        )

    def _started(self, key: Array) -> tuple[Array, Any, Any]:
        key, now = jax.random.split(key)
        state = jax.tree.map(
            lambda x: x if kernels.is_key(jax.typeof(x).dtype) else _strong(x), self.start(now)
        )
        return key, state, self.observe(state)

    def _advanced(self, episodes: Episodes, action: Array) -> Episodes:
        """Without any restart."""
        action, shape = jnp.asarray(action, float), (len(episodes.steps), self.action_size)
        if action.shape != shape:
            raise ValueError(f"action has shape {action.shape} but must have (n_envs, action_size), {shape}")
        state, obs, reward, terminated = jax.vmap(self._one_step)(episodes.state, jnp.clip(action, -1, 1))
        steps = episodes.steps + 1
        return episodes.replace(
            state=state,
            obs=obs,
            reward=reward.astype(episodes.reward.dtype),
            terminated=terminated,
            truncated=steps >= self.max_steps,
            final_obs=obs,
            steps=steps,
        )

    def _one_step(self, state: Any, action: Array) -> tuple[Any, Any, Array, Array]:
        after = self.advance(state, action)
        _require_same_shapes(state, after)
        obs, reward = self.observe(after), jnp.asarray(self.reward(state, action, after), float)
        terminated = jnp.asarray(self.terminated(after) if self.terminated else False, bool)
        for name, value in (("reward", reward), ("terminated", terminated)):
            if value.shape:
                raise ValueError(
                    f"{name} returns shape {value.shape}; it must be one value for one environment"
                )
        # One NaN would reach every weight of a policy, so a blow-up ends its episode with zeros.
        is_sound = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves((obs, reward))]).all()
        for part in health.monitored(after):
            is_sound &= ~jnp.any(getattr(part, "diverged", False))
        obs, reward = jax.tree.map(lambda x: jnp.where(is_sound, x, jnp.zeros_like(x)), (obs, reward))
        return after, obs, reward, terminated | ~is_sound

    def _restarted(self, episodes: Episodes, mask: Array) -> Episodes:
        def restart() -> Episodes:
            old = episodes.key, episodes.state, episodes.obs
            key, state, obs = _chosen(mask, jax.vmap(self._started)(episodes.key), old)
            return episodes.replace(state=state, obs=obs, key=key, steps=jnp.where(mask, 0, episodes.steps))

        return lax.cond(mask.any(), restart, lambda: episodes)


def starting_with_room(env: Env, rooms: list[dict[str, int]]) -> Env:
    """A new episode takes an old one's place in the batch, so its buffers must be as large."""
    return dataclasses.replace(env, start=lambda key: health.with_room(env.start(key), rooms))


def _require_function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} is a {type(value).__name__} but must be a function of one environment")


def require_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not 1 <= value < 2**31:
        raise ValueError(f"{name} is {value!r} but must be a whole number from 1 to 2**31 - 1")


def require_key(key: Any) -> None:
    is_typed = isinstance(key, Array) and kernels.is_key(key.dtype) and key.ndim == 0
    is_raw = isinstance(key, Array | np.ndarray) and key.dtype == np.uint32 and key.ndim == 1
    if not (is_typed or is_raw):
        raise TypeError(f"key is {key!r} but must be one random key, such as jax.random.key(0)")


def _require_same_shapes(before: Any, after: Any) -> None:
    given, returned = ([jnp.shape(x) for x in jax.tree.leaves(state)] for state in (before, after))
    if given != returned:
        raise ValueError(
            f"advance returns arrays of shapes {returned} but was given {given}; it must return the next "
            "state, in the form that start gives it"
        )


def _strong(x: Any) -> Array:
    """A Python number would change its type in the first step, which compiles the second again."""
    return jnp.asarray(x, jnp.result_type(x))


def _chosen(mask: Array, new: Any, old: Any) -> Any:
    """A record of overflow outlasts its episode, so that `ps.check` still reports it."""
    records = [buffer.needed for node in health.monitored(old) for buffer in node._buffers()]

    def choose(x: Array, y: Array) -> Array:
        if any(y is record for record in records):
            return y
        x = x if x.dtype == y.dtype else x.astype(y.dtype)
        return jnp.where(mask.reshape(-1, *[1] * (y.ndim - 1)), x, y)

    leaves, tree = kernels.flatten(old)
    return tree.unflatten([choose(x, y) for x, y in zip(jax.tree.leaves(new), leaves, strict=True)])

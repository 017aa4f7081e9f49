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
    """Every field leads with the environments. Where an episode has just ended, the next has begun."""

    state: Any
    obs: Any  # what to act on next
    reward: Array  # for the last step
    terminated: Array  # bool: that step failed or finished the task, or the simulation blew up
    truncated: Array  # bool: it was the last that `max_steps` allows
    final_obs: Any  # what it led to, before any restart: the observation to bootstrap from
    steps: Array  # int32, so far in the present episode
    key: Array


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Env:
    """Each function is written for one environment, and `state` is any pytree."""

    start: Callable[[Array], Any]  # (key) -> state
    advance: Callable[[Any, Array], Any]  # (state, action) -> state; the action is clipped to [-1, 1]
    observe: Callable[[Any], Any]  # (state) -> an array, or a dict or tuple of them
    reward: Callable[[Any, Array, Any], Any]  # (state, action, next state) -> a number
    action_size: int
    terminated: Callable[[Any], Any] | None = None  # (state) -> bool
    max_steps: int = 1000

    def __post_init__(self) -> None:
        _require_count("action_size", self.action_size)
        _require_count("max_steps", self.max_steps)

    def reset(self, key: Array, n_envs: int) -> Episodes:
        _require_count("n_envs", n_envs)
        return self._reset(key, n_envs)

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, episodes: Episodes, action: Array) -> Episodes:
        """One step of every environment, under actions (n_envs, action_size). It also works inside jit."""
        after = self._advanced(episodes, action)
        return self._restarted(after, after.terminated | after.truncated)

    @functools.partial(jax.jit, static_argnums=(0, 2))
    def _reset(self, key: Array, n_envs: int) -> Episodes:
        key, state, obs = jax.vmap(self._started)(jax.random.split(key, n_envs))
        no = jnp.zeros(n_envs, bool)
        return Episodes(state, obs, jnp.zeros(n_envs), no, no, obs, jnp.zeros(n_envs, jnp.int32), key)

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
        steps, reward = episodes.steps + 1, reward.astype(episodes.reward.dtype)
        return Episodes(state, obs, reward, terminated, steps >= self.max_steps, obs, steps, episodes.key)

    def _one_step(self, state: Any, action: Array) -> tuple[Any, Any, Array, Array]:
        after = self.advance(state, action)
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


def _require_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} is {value!r} but must be a whole number, 1 or more")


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

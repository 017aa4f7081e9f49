"""A task of MuJoCo Playground as an `Env`. Nothing of Playground is imported."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from pallas_sim import kernels
from pallas_sim.learning.env import Env


class Episode(NamedTuple):
    task: Any  # Playground's own State
    drawn: dict[int, Array]  # the model's leaves that were randomised, by their number


def from_playground(task: Any, randomize: Callable[[Any, Array], tuple[Any, Any]] | None = None) -> Env:
    """Makes an `Env` of a MuJoCo Playground task. Call `mjx.install()` before loading the task.

    Args:
        task: from `mujoco_playground.registry.load`, without Brax's wrappers. Its configuration gives the
            length of an episode, and how often an action is repeated.
        randomize: the task's domain randomisation, from `registry.get_domain_randomizer`. Each episode
            then gets a model of its own.

    Returns:
        The environment. `episodes.state.task` holds Playground's states.
    """
    if not all(hasattr(task, name) for name in ("reset", "step", "action_size", "mjx_model", "unwrapped")):
        raise TypeError(f"task is a {type(task).__name__} but must come from Playground's registry.load")
    config = task.unwrapped._config
    repeats = config.get("action_repeat", 1)

    def start(key: Array) -> Episode:
        model_key, state_key = jax.random.key_data(jax.random.split(key))  # Playground keeps raw keys
        drawn = _drawn(*randomize(task.mjx_model, model_key[None])) if randomize else {}
        with _using(task.unwrapped, drawn):
            return Episode(task=task.reset(state_key), drawn=drawn)

    def advance(episode: Episode, action: Array) -> Episode:
        def repeat(state: Any, _: None) -> tuple[Any, Array]:
            after = task.step(state, action)
            return after, after.reward

        with _using(task.unwrapped, episode.drawn):
            state, rewards = lax.scan(repeat, episode.task, length=repeats)
        return episode._replace(task=state.replace(reward=rewards.sum()))

    return Env(
        start=start,
        advance=advance,
        observe=lambda episode: episode.task.obs,
        reward=lambda before, action, episode: episode.task.reward,
        terminated=lambda episode: episode.task.done > 0,
        action_size=task.action_size,
        max_steps=config.get("episode_length", 1000) // repeats,
    )


def _drawn(models: Any, in_axes: Any) -> dict[int, Array]:
    leaves, structure = kernels.flatten(models)
    axes = structure.flatten_up_to(in_axes)
    return {k: x.squeeze(axis) for k, (x, axis) in enumerate(zip(leaves, axes)) if axis is not None}


@contextlib.contextmanager
def _using(task: Any, drawn: dict[int, Array]) -> Iterator[None]:
    """A task reads its model from an attribute, so that is where Playground puts a randomised one too."""
    own = task._mjx_model
    leaves, structure = kernels.flatten(own)
    task._mjx_model = structure.unflatten([drawn.get(k, x) for k, x in enumerate(leaves)])
    try:
        yield
    finally:
        task._mjx_model = own

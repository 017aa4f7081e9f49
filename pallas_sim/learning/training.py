"""The loop of training, on the host."""

import dataclasses
import math
import numbers
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from pallas_sim import health
from pallas_sim.learning.env import Env, require_count, require_key, starting_with_room
from pallas_sim.learning.policy import Policy
from pallas_sim.pytree import Struct


class Curve(Struct):
    """How training went, with one entry for each round. The actions were noisy, as training explores.

    Attributes:
        samples: (rounds,) the steps of all environments so far.
        seconds: (rounds,) the time so far, compiling included.
        reward: (rounds,) the mean reward of a step.
        terminated: (rounds,) the share of the steps that terminated their episode.
    """

    samples: np.ndarray
    seconds: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def train_ppo(
    env: Env,
    key: Array,
    samples: int,
    *,
    n_envs: int = 256,
    horizon: int = 24,
    epochs: int = 3,
    minibatches: int = 6,
    hidden: Sequence[int] = (128, 64),
    learning_rate: float = 1e-3,
    discount: float = 0.97,
    gae_lambda: float = 0.9,
    noise: float = 0.3,
    watch: Callable[[Policy, Curve], object] | None = None,
    progress: bool = True,
) -> tuple[Policy, Curve]:
    """Trains a policy by proximal policy optimisation. Observations and rewards may have any scale.

    If an observation is a dict of "state" and "privileged_state", as in Playground, the policy sees only
    the first, and the critic the second.

    Args:
        env: the task. `from_playground` makes one of a Playground task.
        key: one random key, such as `jax.random.key(0)`.
        samples: how many steps all environments take together, rounded up to whole rounds.
        n_envs: how many environments run at once. A GPU wants several thousand.
        horizon: the steps that each takes in a round.
        epochs: how often a round's samples are learned from.
        minibatches: into how many updates each epoch is cut.
        hidden: the widths of the hidden layers, of the policy and of the critic.
        learning_rate: Adam's, at the start. It falls evenly to a twentieth of that.
        discount: what a reward is worth one step earlier, from 0 to below 1.
        gae_lambda: from 0, to trust the critic's next value, to 1, to trust the rewards that followed.
        noise: the spread that is added to each action, to explore. In the second half it falls to a third.
        watch: `watch(policy, curve)` is called after each round, to try or to save the policy so far.
        progress: whether to show a progress bar.

    Returns:
        The `Policy`, and the `Curve` of its learning.
    """
    from pallas_sim.learning.ppo import Ppo  # flax and optax are slow to import

    if not isinstance(env, Env):
        raise TypeError(f"env is a {type(env).__name__} but must be a learning.Env; see from_playground")
    require_key(key)
    sizes = {"n_envs": n_envs, "horizon": horizon, "epochs": epochs, "minibatches": minibatches}
    _check_sizes(samples, sizes, hidden)
    _require_within("learning_rate", learning_rate, 1e-9, 1)
    _require_within("discount", discount, 0, 1)
    _require_within("gae_lambda", gae_lambda, 0, math.nextafter(1, 2))
    _require_within("noise", noise, 1e-6, math.inf)
    ppo = Ppo(
        env=env,
        rounds=math.ceil(samples / (n_envs * horizon)),
        horizon=horizon,
        epochs=epochs,
        minibatches=minibatches,
        hidden=tuple(hidden),
        learning_rate=float(learning_rate),
        discount=float(discount),
        gae_lambda=float(gae_lambda),
        noise=float(noise),
    )
    began = time.perf_counter()
    rows: list[tuple[int, float, float, float]] = []
    start_key, weights_key, rounds_key = jax.random.split(key, 3)
    learner = ppo.begin(env.reset(start_key, n_envs), weights_key)
    with tqdm(
        total=ppo.rounds * n_envs * horizon, unit="sample", unit_scale=True, disable=not progress
    ) as bar:
        while len(rows) < ppo.rounds:
            after, reward, terminated = ppo.round(learner, np.int32(len(rows)), rounds_key)
            if any(rooms := health.lacking_room(after.episodes)):  # repeat the round, with larger buffers
                learner = learner._replace(episodes=health.with_room(learner.episodes, rooms))
                ppo = dataclasses.replace(ppo, env=starting_with_room(ppo.env, rooms))
                continue
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(after.weights)):
                raise health.SimulationError(
                    f"the policy's weights became NaN in round {len(rows) + 1}; lower learning_rate, and "
                    "check that no first observation is NaN"
                )
            learner, seen = after, (len(rows) + 1) * n_envs * horizon
            rows.append((seen, time.perf_counter() - began, float(reward), float(terminated)))
            bar.set_postfix(reward=float(reward), refresh=False)
            bar.update(n_envs * horizon)
            if watch:
                watch(ppo.policy(learner), _curve(rows))
    return ppo.policy(learner), _curve(rows)


def _curve(rows: list[tuple[int, float, float, float]]) -> Curve:
    samples, seconds, reward, terminated = map(np.array, zip(*rows))
    return Curve(samples=samples, seconds=seconds, reward=reward, terminated=terminated)


def _check_sizes(samples: float, sizes: dict[str, int], hidden: Sequence[int]) -> None:
    _require_within("samples", samples, 1, math.inf)
    for name, count in sizes.items():
        require_count(name, count)
    if not isinstance(hidden, Sequence):
        raise TypeError(f"hidden is {hidden!r} but must be a list of widths, such as (128, 64)")
    for width in hidden:
        require_count("a width in hidden", width)
    if sizes["minibatches"] > sizes["n_envs"] * sizes["horizon"]:
        raise ValueError(
            f"minibatches is {sizes['minibatches']}, more than a round's n_envs * horizon samples"
        )


def _require_within(name: str, value: object, least: float, beyond: float) -> None:
    if not (isinstance(value, numbers.Real) and least <= float(value) < beyond):
        raise ValueError(f"{name} is {value!r} but must be a number between {least:g} and {beyond:g}")

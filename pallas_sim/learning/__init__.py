"""Environments for reinforcement learning, as pure functions and for Gymnasium, and a trainer."""

import importlib.util
from typing import Any

from pallas_sim.learning.env import Env, Episodes
from pallas_sim.learning.playground import from_playground
from pallas_sim.learning.policy import Policy
from pallas_sim.learning.training import Curve, train_ppo

__all__ = ["Curve", "Env", "Episodes", "Policy", "from_playground", "to_gymnasium", "train_ppo"]


def to_gymnasium(env: Env, n_envs: int | None = None, *, autoreset_mode: Any = "NextStep") -> Any:
    """Puts an `Env` behind Gymnasium's interface, on NumPy arrays. It needs the `gymnasium` extra.

    Seeds work as in Gymnasium's `SyncVectorEnv`. `reset(seed=s)` gives the environments the seeds
    `s, s + 1, ...`, and a list gives each its own. An environment whose seed is None goes on with the
    random numbers that it has.

    Args:
        env: the task.
        n_envs: how many environments step together. None gives a single one.
        autoreset_mode: when a vector restarts an episode that has ended: "NextStep", "SameStep" or
            "Disabled", or the `gymnasium.vector.AutoresetMode` of that name.

    Returns:
        A `gymnasium.vector.VectorEnv`, whose attribute `episodes` holds the present `Episodes`; or a
        `gymnasium.Env` if `n_envs` is None.
    """
    if not isinstance(env, Env):
        raise TypeError(f"env is a {type(env).__name__} but must be a learning.Env")
    if importlib.util.find_spec("gymnasium") is None:
        raise ImportError("this needs Gymnasium; install it with: pip install 'pallas-sim[gymnasium]'")
    from pallas_sim.learning import adapters

    return adapters.adapter(env, n_envs, autoreset_mode)

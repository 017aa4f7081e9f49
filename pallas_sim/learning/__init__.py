"""Environments for reinforcement learning, as pure functions and for Gymnasium."""

import importlib.util
from typing import Any

from pallas_sim.learning.env import Env, Episodes

__all__ = ["Env", "Episodes", "to_gymnasium"]


def to_gymnasium(env: Env, n_envs: int | None = None, *, autoreset_mode: Any = "NextStep") -> Any:
    """A `gymnasium.vector.VectorEnv` of `n_envs` environments or, without that, one `gymnasium.Env`."""
    if importlib.util.find_spec("gymnasium") is None:
        raise ImportError("this needs Gymnasium; install it with: pip install 'pallas-sim[gymnasium]'")
    from pallas_sim.learning import adapters

    return adapters.Single(env) if n_envs is None else adapters.Vector(env, n_envs, autoreset_mode)

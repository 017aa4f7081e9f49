"""A trained policy, and how an observation becomes the input of a network."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from pallas_sim.pytree import Struct, static

_MOST_DEVIATIONS = 10.0


def seen_by_policy(obs: Any) -> Any:
    return obs["state"] if _is_split(obs) else obs


def seen_by_critic(obs: Any) -> Any:
    return obs["privileged_state"] if _is_split(obs) else obs


def _is_split(obs: Any) -> bool:
    return isinstance(obs, dict) and obs.keys() == {"state", "privileged_state"}


def as_rows(obs: Any) -> Array:
    """(n_envs, size): a batch of observations, each as one vector."""
    leaves = [jnp.asarray(x, float) for x in jax.tree.leaves(obs)]
    return jnp.concatenate([x.reshape(len(x), math.prod(x.shape[1:])) for x in leaves], axis=1)


class Moments(Struct):
    """The running mean and variance of each entry of a vector."""

    count: Array
    mean: Array
    variance: Array

    @classmethod
    def of(cls, rows: Array) -> Self:
        # The first rows are few and may all be alike, so they count as having some spread.
        return cls(count=jnp.array(len(rows), float), mean=rows.mean(axis=0), variance=rows.var(axis=0) + 1)

    def including(self, rows: Array) -> Self:
        count = self.count + len(rows)
        share, shift = len(rows) / count, rows.mean(axis=0) - self.mean
        variance = (1 - share) * (self.variance + share * shift**2) + share * rows.var(axis=0)
        return self.replace(count=count, mean=self.mean + share * shift, variance=variance)

    def standardised(self, rows: Array) -> Array:
        deviations = (rows - self.mean[None]) * jax.lax.rsqrt(self.variance + 1e-12)[None]
        return jnp.clip(deviations, -_MOST_DEVIATIONS, _MOST_DEVIATIONS)


class Policy(Struct):
    """What `train_ppo` has learned. Call it on an observation to get an action. `ps.save` can store it.

    Attributes:
        weights: Internal: of the network, as flax keeps them.
        inputs: Internal: the mean and the variance of what it has seen.
        widths: of the network's layers. The last is the size of an action.
        shapes: of the arrays in one observation, as far as the policy sees it.
    """

    weights: dict[str, Any]
    inputs: Moments
    widths: tuple[int, ...] = static()
    shapes: tuple[tuple[int, ...], ...] = static()

    @jax.jit
    def __call__(self, obs: Any) -> Array:
        """The action, without the noise with which training explores.

        Args:
            obs: one observation, or a batch of them.

        Returns:
            (action_size,) for each observation, in [-1, 1].
        """
        from pallas_sim.learning.networks import Perceptron  # flax is slow to import

        leaves = jax.tree.leaves(seen_by_policy(obs))
        found = [x.shape for x in leaves]
        batch = found[0][: len(found[0]) - len(self.shapes[0])]
        if found != [batch + shape for shape in self.shapes]:
            raise ValueError(
                f"the observation has arrays of shapes {found}, but the policy was trained on "
                f"{list(self.shapes)} for each environment"
            )
        rows = as_rows([x.reshape(math.prod(batch), *shape) for x, shape in zip(leaves, self.shapes)])
        action = Perceptron(self.widths).apply(self.weights, self.inputs.standardised(rows))
        return jnp.clip(jnp.asarray(action), -1, 1).reshape(*batch, self.widths[-1])

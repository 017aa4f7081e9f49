"""One round of proximal policy optimisation (Schulman et al., 2017): explore, then learn from that."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from pallas_sim.learning.env import Env, Episodes
from pallas_sim.learning.networks import Perceptron
from pallas_sim.learning.policy import Moments, Policy, as_rows, seen_by_critic, seen_by_policy

_CLIP = 0.2  # of the ratio between an action's new and old densities
_LAST_NOISE = 1 / 3  # of the first
_LAST_RATE = 0.05  # of the first learning rate


class Weights(NamedTuple):
    actor: Any
    critic: Any


class Learner(NamedTuple):
    """All that a round changes."""

    weights: Weights
    memory: optax.OptState
    actor_inputs: Moments
    critic_inputs: Moments
    reward_size: Moments  # values are learned in its unit, so that the scale of the rewards does not matter
    episodes: Episodes


class _Samples(NamedTuple):
    """Each field leads with the steps and the environments, or with both as one axis."""

    actor_input: Array
    critic_input: Array
    action: Array
    log_density: Array
    advantage: Array
    value: Array  # what the critic should have said


class _Steps(NamedTuple):
    """What exploring records. Each field leads with the steps and the environments."""

    actor_rows: Array
    critic_rows: Array
    action: Array
    log_density: Array
    final_rows: Array  # what the critic sees after the step, before any restart
    reward: Array
    terminated: Array
    ended: Array


def _log_density(action: Array, mean: Array, spread: Array) -> Array:
    """Without the term that is the same throughout a round."""
    return -0.5 * jnp.sum(((action - mean) / spread) ** 2, axis=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ppo:
    env: Env
    rounds: int
    horizon: int
    epochs: int
    minibatches: int
    hidden: tuple[int, ...]
    learning_rate: float
    discount: float
    gae_lambda: float
    noise: float

    @property
    def actor(self) -> Perceptron:
        return Perceptron((*self.hidden, self.env.action_size))

    @property
    def critic(self) -> Perceptron:
        return Perceptron((*self.hidden, 1))

    @property
    def optimiser(self) -> optax.GradientTransformation:
        updates = self.rounds * self.epochs * self.minibatches
        rate = optax.linear_schedule(self.learning_rate, _LAST_RATE * self.learning_rate, updates)
        return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))

    @functools.partial(jax.jit, static_argnums=0)
    def begin(self, episodes: Episodes, key: Array) -> Learner:
        actor_rows, critic_rows = as_rows(seen_by_policy(episodes.obs)), as_rows(seen_by_critic(episodes.obs))
        actor_key, critic_key = jax.random.split(key)
        weights = Weights(
            actor=self.actor.init(actor_key, actor_rows),
            critic=self.critic.init(critic_key, critic_rows),
        )
        # Episodes run out in turn, a group of them in each round, so that most steps restart none.
        groups = max(self.env.max_steps // self.horizon, 1)
        steps = jnp.arange(len(episodes.steps), dtype=jnp.int32) % groups * self.horizon
        return Learner(
            weights=weights,
            memory=self.optimiser.init(weights),
            actor_inputs=Moments.of(actor_rows),
            critic_inputs=Moments.of(critic_rows),
            reward_size=Moments(count=jnp.zeros(()), mean=jnp.zeros(()), variance=jnp.zeros(())),
            episodes=episodes.replace(steps=steps),
        )

    def policy(self, learner: Learner) -> Policy:
        shapes = tuple(x.shape[1:] for x in jax.tree.leaves(seen_by_policy(learner.episodes.obs)))
        return Policy(
            weights=learner.weights.actor,
            inputs=learner.actor_inputs,
            widths=self.actor.widths,
            shapes=shapes,
        )

    @functools.partial(jax.jit, static_argnums=0)
    def round(self, learner: Learner, number: Array, key: Array) -> tuple[Learner, Array, Array]:
        """Also gives the mean reward of a step, and the share of the steps that were terminated."""
        noise, order = jax.random.split(jax.random.fold_in(key, number))
        # A spread that is learned collapses early, and leaves a legged robot standing still.
        spread = self.noise * (1 - (1 - _LAST_NOISE) * jnp.maximum(2 * number / self.rounds - 1, 0))
        episodes, steps = self._explored(learner, spread, noise)
        learner = learner._replace(reward_size=learner.reward_size.including(steps.reward.ravel()))
        weights, memory = self._improved(learner, self._judged(learner, steps), spread, order)
        learner = learner._replace(
            weights=weights,
            memory=memory,
            actor_inputs=learner.actor_inputs.including(lax.collapse(steps.actor_rows, 0, 2)),
            critic_inputs=learner.critic_inputs.including(lax.collapse(steps.critic_rows, 0, 2)),
            episodes=episodes,
        )
        return learner, steps.reward.mean(), steps.terminated.mean()

    def _explored(self, learner: Learner, spread: Array, key: Array) -> tuple[Episodes, _Steps]:
        weights = learner.weights

        def act(episodes: Episodes, noise: Array) -> tuple[Episodes, _Steps]:
            rows = as_rows(seen_by_policy(episodes.obs))
            mean = jnp.asarray(self.actor.apply(weights.actor, learner.actor_inputs.standardised(rows)))
            action = mean + spread * noise
            after = self.env.step(episodes, action)
            return after, _Steps(
                actor_rows=rows,
                critic_rows=as_rows(seen_by_critic(episodes.obs)),
                action=action,
                log_density=_log_density(action, mean, spread),
                final_rows=as_rows(seen_by_critic(after.final_obs)),
                reward=after.reward,
                terminated=after.terminated,
                ended=after.terminated | after.truncated,
            )

        shape = self.horizon, len(learner.episodes.steps), self.env.action_size
        return lax.scan(act, learner.episodes, jax.random.normal(key, shape))

    def _value(self, critic: Any, inputs: Array) -> Array:
        return jnp.asarray(self.critic.apply(critic, inputs))[:, 0]

    def _judged(self, learner: Learner, steps: _Steps) -> _Samples:
        """By generalised advantage estimation. A value of 1 is that of a usual reward for ever."""
        flat = jax.tree.map(lambda x: lax.collapse(x, 0, 2), steps)
        inputs, finals = map(learner.critic_inputs.standardised, (flat.critic_rows, flat.final_rows))
        value, ahead = (self._value(learner.weights.critic, x) for x in (inputs, finals))
        size = jnp.hypot(learner.reward_size.mean, jnp.sqrt(learner.reward_size.variance))
        reward = flat.reward * (1 - self.discount) / jnp.where(size > 0, size, 1)
        surprise = reward + self.discount * jnp.where(flat.terminated, 0, ahead) - value

        def look_back(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
            surprise, ended = step
            advantage = surprise + jnp.where(ended, 0, self.discount * self.gae_lambda * later)
            return advantage, advantage

        by_step = surprise.reshape(steps.ended.shape), steps.ended
        advantage = lax.scan(look_back, jnp.zeros_like(steps.reward[0]), by_step, reverse=True)[1].ravel()
        return _Samples(
            actor_input=learner.actor_inputs.standardised(flat.actor_rows),
            critic_input=inputs,
            action=flat.action,
            log_density=flat.log_density,
            advantage=(advantage - advantage.mean()) / (advantage.std() + 1e-8),
            value=value + advantage,
        )

    def _loss(self, weights: Weights, samples: _Samples, spread: Array) -> Array:
        mean = jnp.asarray(self.actor.apply(weights.actor, samples.actor_input))
        ratio = jnp.exp(_log_density(samples.action, mean, spread) - samples.log_density)
        gain = jnp.minimum(
            ratio * samples.advantage, jnp.clip(ratio, 1 - _CLIP, 1 + _CLIP) * samples.advantage
        )
        error = self._value(weights.critic, samples.critic_input) - samples.value
        # Actions are clipped, so nothing else would bring back a mean that has left their range.
        outside = jnp.sum(jnp.maximum(jnp.abs(mean) - 1, 0) ** 2, axis=1)
        return jnp.mean(error**2 + 0.1 * outside - gain)

    def _improved(
        self, learner: Learner, samples: _Samples, spread: Array, key: Array
    ) -> tuple[Weights, optax.OptState]:
        def descend(carry: tuple[Any, Any], rows: Array) -> tuple[tuple[Any, Any], None]:
            weights, memory = carry
            slope = jax.grad(self._loss)(weights, jax.tree.map(lambda x: x[rows], samples), spread)
            changes, memory = self.optimiser.update(slope, memory)
            return (optax.apply_updates(weights, changes), memory), None

        size = len(samples.action) // self.minibatches
        shuffled = jax.random.permutation(key, len(samples.action))[: size * self.minibatches]
        minibatches = jnp.tile(shuffled.reshape(self.minibatches, size), (self.epochs, 1))
        return lax.scan(descend, (learner.weights, learner.memory), minibatches)[0]

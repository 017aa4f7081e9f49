"""Trains the bundled quadruped to trot, by proximal policy optimisation (Schulman et al., 2017).

python notebooks/walk.py    # writes walk.html, to open in a browser, and the weights to walk.npz
"""

import argparse
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import pallas_sim as ps
from pallas_sim import learning, rigid

SPEED = 0.8  # m/s along x, which the robot is asked for
GAIT = 2.0  # strides per second
SUBSTEPS = 5  # of the physics, for each action: the policy runs at 50 Hz
REACH = 0.5  # rad from the standing pose, for an action of 1

ENVS, HORIZON, EPOCHS, MINIBATCHES = 256, 24, 3, 6
DISCOUNT, GAE_LAMBDA, CLIP = 0.97, 0.9, 0.2

system = rigid.load("quadruped")
standing = rigid.make_state(system, keyframe="home")


def start(key):
    pose, phase = jax.random.split(key)
    qpos = standing.qpos.at[7:].add(0.1 * jax.random.normal(pose, (12,)))
    return standing.replace(qpos=qpos, time=jax.random.uniform(phase) / GAIT)


def advance(state, action):
    return rigid.step(state.replace(ctrl=standing.ctrl + REACH * action), system, SUBSTEPS)


def in_trunk_frame(state, vector):
    w, axis = state.qpos[3], -state.qpos[4:7]
    return vector + 2 * jnp.cross(axis, jnp.cross(axis, vector) + w * vector)


def observe(state):
    ahead, _, up = jnp.eye(3)
    phase = 2 * jnp.pi * GAIT * state.time
    trunk = [in_trunk_frame(state, vector) for vector in (ahead, 3 * up, state.qvel[:3])]
    legs = [3 * (state.qpos[7:] - standing.ctrl), 0.1 * state.qvel[6:], 2 * (state.ctrl - standing.ctrl)]
    trunk[1] -= 3 * up
    return jnp.concatenate(
        [*trunk, 0.3 * state.qvel[3:6], *legs, jnp.stack([jnp.sin(phase), jnp.cos(phase)])]
    )


def reward(before, action, state):
    """For speed, a level trunk that faces ahead, and bending diagonal pairs of knees in turn."""
    speed = 1 - jnp.hypot(state.qvel[0] - SPEED, state.qvel[1]) / SPEED
    lift = jnp.maximum(jnp.sin(2 * jnp.pi * GAIT * state.time) * jnp.array([1, -1, -1, 1]), 0)
    roll, _, knee = (state.qpos[7:] - standing.ctrl).reshape(4, 3).T
    gait = jnp.sum((knee + 0.45 * lift) ** 2) + jnp.sum(roll**2)
    wobble = (
        10 * jnp.sum(state.qpos[4:7] ** 2) + 0.02 * jnp.sum(state.qvel[3:6] ** 2) + 0.3 * state.qvel[2] ** 2
    )
    return 0.1 * (1.5 + speed - 1.5 * gait - wobble - 0.1 * jnp.sum((state.ctrl - before.ctrl) ** 2))


def has_fallen(state):
    return (state.qpos[2] < 0.16) | (jnp.sum(state.qpos[4:6] ** 2) > 0.2)


env = learning.Env(
    start=start,
    advance=advance,
    observe=observe,
    reward=reward,
    terminated=has_fallen,
    action_size=12,
    max_steps=300,
)


class Agent(nn.Module):
    """Returns the mean and the logarithm of the spread of the actions, and the value."""

    @nn.compact
    def __call__(self, obs):
        def network(outputs, scale):
            hidden = nn.tanh(nn.Dense(64)(nn.tanh(nn.Dense(64)(obs))))
            return nn.Dense(outputs, kernel_init=nn.initializers.orthogonal(scale))(hidden)

        log_spread = self.param("log_spread", nn.initializers.constant(-1.0), (env.action_size,))
        return network(env.action_size, 0.01), log_spread[None], network(1, 1.0)[:, 0]


agent = Agent()


def log_density(action, mean, log_spread):
    return jnp.sum(-0.5 * ((action - mean) / jnp.exp(log_spread)) ** 2 - log_spread, axis=1)


def explore(weights, episodes, key):
    """A stretch of every episode, as one batch of samples with their advantages."""

    def act(episodes, key):
        mean, log_spread, value = agent.apply(weights, episodes.obs)
        action = mean + jnp.exp(log_spread) * jax.random.normal(key, mean.shape)
        after = env.step(episodes, action)
        ahead = jnp.where(after.terminated, 0, agent.apply(weights, after.final_obs)[2])
        surprise, ended = after.reward + DISCOUNT * ahead - value, after.terminated | after.truncated
        return after, (
            (episodes.obs, action, log_density(action, mean, log_spread), value),
            (surprise, ended),
        )

    def look_back(later, step):
        surprise, ended = step
        advantage = surprise + jnp.where(ended, 0, DISCOUNT * GAE_LAMBDA * later)
        return advantage, advantage

    episodes, (samples, steps) = jax.lax.scan(act, episodes, jax.random.split(key, HORIZON))
    _, advantage = jax.lax.scan(look_back, jnp.zeros(ENVS), steps, reverse=True)
    return episodes, jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), (*samples, advantage))


def loss(weights, samples):
    obs, action, old_density, old_value, advantage = samples
    mean, log_spread, value = agent.apply(weights, obs)
    ratio = jnp.exp(log_density(action, mean, log_spread) - old_density)
    scaled = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
    gain = jnp.minimum(ratio * scaled, jnp.clip(ratio, 1 - CLIP, 1 + CLIP) * scaled)
    return jnp.mean(0.5 * (value - old_value - advantage) ** 2 - gain)


def train(iterations, seed):
    optimiser = optax.chain(
        optax.clip_by_global_norm(1),
        optax.adam(optax.linear_schedule(2e-3, 1e-4, iterations * EPOCHS * MINIBATCHES)),
    )

    @jax.jit
    def improve(weights, memory, episodes, key):
        def descend(carry, rows):
            weights, memory = carry
            changes, memory = optimiser.update(jax.grad(loss)(weights, [x[rows] for x in samples]), memory)
            return (optax.apply_updates(weights, changes), memory), None

        noise, order = jax.random.split(key)
        episodes, samples = explore(weights, episodes, noise)
        shuffled = jax.random.permutation(order, ENVS * HORIZON).reshape(MINIBATCHES, -1)
        return *jax.lax.scan(descend, (weights, memory), jnp.tile(shuffled, (EPOCHS, 1)))[0], episodes

    keys = jax.random.split(jax.random.key(seed), iterations + 2)
    episodes = env.reset(keys[0], ENVS)
    episodes = episodes.replace(steps=jnp.arange(ENVS) * env.max_steps // ENVS)  # so that they end in turn
    weights = agent.init(keys[1], episodes.obs)
    memory, began = optimiser.init(weights), time.perf_counter()
    for k, key in enumerate(keys[2:], 1):
        weights, memory, episodes = improve(weights, memory, episodes, key)
        if k % 20 == 0:
            speed, mean_reward = float(episodes.state.qvel[:, 0].mean()), float(episodes.reward.mean())
            seconds = time.perf_counter() - began
            print(
                f"{k:4}/{iterations} {seconds:4.0f} s {speed:5.2f} m/s, reward {mean_reward:.3f}", flush=True
            )
    return weights


def try_out(weights, seconds=10):
    """Frames of 64 robots from new starts, without noise and without restarts."""

    def policy(state):
        action = agent.apply(weights, jax.vmap(observe)(state))[0]
        return standing.ctrl[None] + REACH * jnp.clip(action, -1, 1)

    state, steps = (
        env.reset(jax.random.key(2**30), 64).state,
        round(seconds / SUBSTEPS / float(system.opt.timestep)),
    )
    final, frames = ps.rollout(
        lambda state, system: rigid.step(state, system, SUBSTEPS), state, system, steps, control=policy
    )
    ps.check(final)
    return frames


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    weights = train(args.iterations, args.seed)
    ps.save("walk.npz", weights)
    frames = try_out(weights)
    fell = np.any(jax.vmap(jax.vmap(has_fallen))(frames), axis=0)
    print(
        f"In 10 s the robots walk {frames.qpos[-1, :, 0].mean():.1f} m on average; {fell.sum()} of 64 fall."
    )
    print(ps.show(frames, system, "walk.html", envs=1))


if __name__ == "__main__":
    main()

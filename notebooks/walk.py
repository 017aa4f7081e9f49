"""Trains the bundled quadruped to trot, by proximal policy optimisation.

python notebooks/walk.py    # writes walk.html, to open in a browser, and the policy to walk.npz
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import pallas_sim as ps
from pallas_sim import learning, rigid

SPEED = 0.8  # m/s along x, which the robot is asked for
GAIT = 2.0  # strides per second
SUBSTEPS = 5  # of the physics, for each action: the policy runs at 50 Hz
REACH = 0.5  # rad from the standing pose, for an action of 1
ROUND = 256 * 24  # samples in one iteration of training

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


def try_out(policy, seconds=10):
    """Frames of 64 robots from new starts, without noise and without restarts."""

    def control(state):
        return standing.ctrl[None] + REACH * policy(jax.vmap(observe)(state))

    state, steps = (
        env.reset(jax.random.key(2**30), 64).state,
        round(seconds / SUBSTEPS / float(system.opt.timestep)),
    )
    final, frames = ps.rollout(
        lambda state, system: rigid.step(state, system, SUBSTEPS), state, system, steps, control=control
    )
    ps.check(final)
    return frames


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--iterations", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    policy, _ = learning.train_ppo(env, jax.random.key(args.seed), args.iterations * ROUND)
    ps.save("walk.npz", policy)
    frames = try_out(policy)
    fell = np.any(jax.vmap(jax.vmap(has_fallen))(frames), axis=0)
    print(
        f"In 10 s the robots walk {frames.qpos[-1, :, 0].mean():.1f} m on average; {fell.sum()} of 64 fall."
    )
    print(ps.show(frames, system, "walk.html", envs=1))


if __name__ == "__main__":
    main()

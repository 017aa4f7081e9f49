"""Trains Playground's own Go1 joystick task, with its randomisation, and measures how it follows commands."""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np

from bench import common
from bench.robots import playground_tasks
from pallas_sim import learning, mjx

NAME = "Go1JoystickFlatTerrain"
SETTINGS = {"horizon": 48, "epochs": 2, "minibatches": 8, "discount": 0.95, "gae_lambda": 0.85}
TRIED_ENVS, TRIED_STEPS = 64, 500  # for each trial, without the noise of exploring


def trial_of(task, env):
    @jax.jit
    def trial(policy):
        """The mean errors of the velocity in m/s and of the turning in rad/s, and the falls."""

        def act(episodes, _):
            command = episodes.state.task.info["command"]
            after = env.step(episodes, policy(episodes.obs))
            data = after.state.task.data
            velocity, spin = jax.vmap(task.get_local_linvel)(data), jax.vmap(task.get_gyro)(data)
            asked = jnp.linalg.norm(command[:, :2], axis=1), jnp.abs(command[:, 2])
            missed = jnp.linalg.norm(command[:, :2] - velocity[:, :2], axis=1), abs(command - spin)[:, 2]
            return after, (jnp.array([*missed, *asked, after.reward / task.dt]), after.terminated)

        start = env.reset(jax.random.key(2**30), TRIED_ENVS)
        figures, fell = jax.lax.scan(act, start, length=TRIED_STEPS)[1]
        return jnp.append(figures.mean(axis=(0, 2)), fell.sum())

    return trial


def draw(path, rows):
    import matplotlib.pyplot as plt

    samples, _, velocity, turning, _, _, reward, _ = np.array(rows).T
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 2.8), layout="constrained")
    left.plot(samples, reward, "o-")
    left.set(xlabel="million samples", ylabel="reward a second")
    right.plot(samples, velocity, "o-", label="velocity, m/s")
    right.plot(samples, turning, "s-", label="turning, rad/s")
    right.set(xlabel="million samples", ylabel="off the command by", ylim=0)
    right.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=float, default=14e6)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", help="a file for the learning curve")
    args = parser.parse_args()
    mjx.install()
    from mujoco_playground import registry

    task = playground_tasks.load(NAME)
    env = learning.from_playground(task, registry.get_domain_randomizer(NAME))
    trial, rows, paused = trial_of(task, env), [], [0.0]

    def watch(policy, curve):
        if curve.samples[-1] >= len(rows) * args.samples / 7:
            began = time.perf_counter()
            rows.append([curve.samples[-1] / 1e6, curve.seconds[-1] - sum(paused), *trial(policy).tolist()])
            paused.append(time.perf_counter() - began)
            print(*(f"{x:.3g}" for x in rows[-1]), flush=True)

    key = jax.random.key(args.seed)
    learning.train_ppo(env, key, args.samples, watch=watch, progress=False, **SETTINGS)
    print(common.hardware())
    header = ["Million samples", "Seconds", "Velocity off, m/s", "Turning off, rad/s", "Asked, m/s"]
    common.print_table([*header, "Asked, rad/s", "Reward a second", "Falls"], rows)
    if args.picture:
        draw(args.picture, rows)


if __name__ == "__main__":
    main()

"""Playground's Go1 joystick task, unedited, against MJX and against the same task written on `rigid`.

    python -m bench.robots.playground [--without-mjx]

The task has its own solver settings and its domain randomisation, in Playground's wrappers for training.
"""

import argparse
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from bench import common
from bench.robots import playground_tasks
from pallas_sim import rigid
from pallas_sim.pytree import Struct

TASK = "Go1JoystickFlatTerrain"
RANDOMIZED = ("geom_friction", "body_ipos", "body_mass", "qpos0", "dof_frictionloss", "dof_armature")
READ = ("sensordata", "site_xpos", "site_xmat", "actuator_force")


class Lean(Struct):
    """What the task would carry if it were written on `rigid`: a State, and the few fields that it reads."""

    state: rigid.State
    read: dict

    def __getattr__(self, name):
        return self.read[name] if name in READ else getattr(self.state, name)


def on_rigid(env):
    """Patches that give the task's own observations and rewards the physics of `rigid`."""
    from mujoco import mjx
    from mujoco_playground._src import mjx_env

    loaded = rigid.load(env.mj_model)

    def system_of(model):
        return loaded.replace(**{name: getattr(model, name) for name in RANDOMIZED})

    def lean(state, data):
        return Lean(state=state, read={name: getattr(data, name) for name in READ})

    def make_data(model, qpos, qvel, ctrl, **_):
        return rigid.make_state(loaded).replace(qpos=qpos, qvel=qvel, ctrl=ctrl)

    def forward(model, state):
        return lean(state, rigid.forward(state, system_of(model)))

    def step(model, data, action, n_substeps):
        return lean(*rigid.step_with_data(data.state.replace(ctrl=action), system_of(model), n_substeps))

    return mock.patch.multiple(mjx_env, make_data=make_data, step=step), mock.patch.object(
        mjx, "forward", forward
    )


def rollout(env, state, actions):
    """As a trainer collects experience. The last state is returned whole, with every field of its Data."""

    def step(state, action):
        state = env.step(state, action)
        return state, (state.obs, state.reward)

    return jax.lax.scan(step, state, actions)


def one_by_one(step, state, actions):
    """Each call returns the whole state, with every field of its Data."""
    for action in actions:
        state = step(state, action)
    return state


def programs(env, actions, with_scan=True):
    state = jax.jit(env.reset)(jax.random.split(jax.random.PRNGKey(0), actions.shape[1]))
    seconds, step = common.compiled(env.step, state, actions[0])
    runs = {"calls": functools.partial(one_by_one, step, state, list(actions))}
    if with_scan:
        scan = common.compiled(functools.partial(rollout, env), state, actions)[1]
        runs["scan"] = functools.partial(scan, state, actions)
    return seconds, runs


def contenders(actions, with_mjx):
    """For each engine, its time to compile a step, and its two ways to run."""
    envs, found = actions.shape[1], {}
    with playground_tasks.engine("pallas_sim"):
        env = playground_tasks.for_training(TASK, envs)
        found["pallas_sim.mjx"] = programs(env, actions)
        env = playground_tasks.for_training(TASK, envs)
        physics, forward = on_rigid(env)
        with physics, forward:
            found["rigid"] = programs(env, actions)
    if with_mjx:
        found["MJX"] = programs(playground_tasks.for_training(TASK, envs), actions)
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without-mjx", action="store_true", help="MJX takes minutes to compile")
    args = parser.parse_args()
    actions = jnp.asarray(np.random.default_rng(0).uniform(-0.3, 0.3, (args.steps, args.envs, 12)), float)
    report(contenders(actions, not args.without_mjx), args.envs * args.steps, args.rounds)


def report(found, work, rounds):
    print(common.hardware())
    # The task cuts the solver short after one iteration, and the engines' line searches differ.
    rewards = {name: float(runs["scan"]()[1][1].mean()) for name, (_, runs) in found.items()}
    for name in list(found)[1:]:
        common.require_close(
            f"Mean reward, {name}", rewards["pallas_sim.mjx"], rewards[name], rewards[name] / 10
        )
    for way, title in (("scan", "In one scan"), ("calls", "One call a step, which returns every field")):
        runs = {name: ways[way] for name, (_, ways) in found.items()}
        timings = common.interleave(runs, rounds)
        rows = [[name, timings[name].seconds / work * 1e6, found[name][0]] for name in runs]
        common.print_table([title, "µs a step of the task", "Compile s"], rows)
        ours = timings["pallas_sim.mjx"]
        common.target("Time over that on rigid", timings["rigid"].speedup(ours), at_most=1.2)
        if "MJX" in timings:
            common.target("Speed-up over MJX", ours.speedup(timings["MJX"]), at_least=10)


if __name__ == "__main__":
    main()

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


def in_one_scan(env, state, actions):
    """As a trainer collects experience. The last state is returned whole, with every field of its Data."""

    def step(state, action):
        state = env.step(state, action)
        return state, (state.reward, state.obs)

    state, (rewards, observations) = jax.lax.scan(step, state, actions)
    return rewards, observations, state


def call_by_call(step, state, actions):
    """Each call returns the whole state."""
    rewards = []
    for action in actions:
        state = step(state, action)
        rewards.append(state.reward)
    return rewards, state


def programs(engine, env, actions, ways):
    """By engine and way to run: the time to compile, and a function that runs."""
    reset = jax.jit(env.reset, compiler_options={"xla_backend_optimization_level": 0})  # it runs only once
    state = reset(jax.random.split(jax.random.PRNGKey(0), actions.shape[1]))
    found = {}
    if "scan" in ways:
        seconds, scan = common.compiled(functools.partial(in_one_scan, env), state, actions)
        found[engine, "scan"] = seconds, functools.partial(scan, state, actions)
    if "lean scan" in ways:  # only rewards and observations leave the program
        seconds, lean = common.compiled(lambda *args: in_one_scan(env, *args)[:2], state, actions)
        found[engine, "lean scan"] = seconds, functools.partial(lean, state, actions)
    if "calls" in ways:
        seconds, step = common.compiled(env.step, state, actions[0])
        found[engine, "calls"] = seconds, functools.partial(call_by_call, step, state, list(actions))
    return found


def contenders(actions, ways, with_mjx):
    task = functools.partial(playground_tasks.for_training, TASK, actions.shape[1])
    with playground_tasks.engine("pallas_sim"):
        found = programs("pallas_sim.mjx", task(), actions, ways)
        env = task()
        physics, forward = on_rigid(env)
        with physics, forward:
            found |= programs("rigid", env, actions, ways)
    return found | (programs("MJX", task(), actions, ways) if with_mjx else {})


def report(found, ways, work, rounds):
    runs = {key: run for key, (_, run) in found.items()}
    # The task cuts the solver short after one iteration, and the engines' line searches differ.
    ours, *others = ((key, float(np.mean(run()[0]))) for key, run in runs.items())
    for key, reward in others:
        common.require_close(f"Mean reward, {', '.join(key)}", ours[1], reward, reward / 10)
    timings = common.interleave(runs, rounds)
    rows = [[*key, timings[key].seconds / work * 1e6, found[key][0]] for key in runs]
    common.print_table(["Engine", "Run by", "µs a step of the task", "Compile s"], rows)
    for way in ways:
        ours = timings["pallas_sim.mjx", way]
        common.target(f"Time over that on rigid, by {way}", timings["rigid", way].speedup(ours), at_most=1.2)
        if ("MJX", way) in timings:
            common.target(f"Speed-up over MJX, by {way}", ours.speedup(timings["MJX", way]), at_least=10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--ways", nargs="+", choices=["lean scan", "scan", "calls"], default=["lean scan", "scan"]
    )
    parser.add_argument("--envs", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--without-mjx", action="store_true", help="MJX takes minutes to compile")
    args = parser.parse_args()
    print(common.hardware())
    actions = jnp.asarray(np.random.default_rng(0).uniform(-0.3, 0.3, (args.steps, args.envs, 12)), float)
    found = contenders(actions, args.ways, not args.without_mjx)
    report(found, args.ways, args.envs * args.steps, args.rounds)


if __name__ == "__main__":
    main()

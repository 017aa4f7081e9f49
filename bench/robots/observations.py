"""What it costs to observe: `rigid.step_with_data` against `rigid.step`, and against a second solve.

    python -m bench.robots.observations

Robots get fresh random controls at every step, with self-collision on and the model's own solver settings.
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

from bench import common
from bench.robots import rigid as robots
from pallas_sim import rigid
from pallas_sim.rigid.loading.mjcf import read_model

TARGET = 1.15


def usual(data):
    """What a task reads: the sensors, the poses of bodies and sites, and the actuators' forces."""
    return data.sensordata, data.xpos, data.xquat, data.site_xpos, data.site_xmat, data.actuator_force


def everything(data):
    return data


def plain(state, system, n):
    return rigid.step(state, system, n), None


def in_the_step(read, state, system, n):
    state, data = rigid.step_with_data(state, system, n)
    return state, read(data)


def solved_again(state, system, n):
    state = rigid.step(state, system, n)
    return state, usual(rigid.forward(state, system))


def rollout(advance, n, state, system, ctrl):
    """Each trip computes its observation and keeps it until the next, as a task does."""

    def trip(carry, ctrl):
        return advance(carry[0].replace(ctrl=ctrl), system, n), None

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: advance(state, system, n)[1]))
    return jax.lax.scan(trip, (state, blank), ctrl)[0]


WAYS = {
    "step": plain,
    "step_with_data, a task's fields": functools.partial(in_the_step, usual),
    "step_with_data, every field": functools.partial(in_the_step, everything),
    "step and forward, a task's fields": solved_again,
}


def race(model, envs, trips, n, rounds):
    system = rigid.load(model)
    state = rigid.make_state(system, envs, 0)
    ctrl = jnp.asarray(robots.controls(model, envs, trips).swapaxes(0, 1), float)
    runs = {}
    for name, advance in WAYS.items():
        program = common.compiled(functools.partial(rollout, advance, n), state, system, ctrl)[1]
        runs[name] = functools.partial(program, state, system, ctrl)
    heights = {name: float(np.mean(run()[0].qpos[:, 2])) for name, run in runs.items()}
    for name, height in list(heights.items())[1:]:
        common.require_close(f"Mean height, {name}", height, heights["step"], 1e-3)
    return common.interleave(runs, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("robots", nargs="*", default=list(robots.ROBOTS))
    parser.add_argument("--envs", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--substeps", type=int, nargs="+", default=[1, 5])
    args = parser.parse_args()
    print(common.hardware())
    rows = []
    for robot in args.robots:
        for n in args.substeps:
            step, *others = race(
                read_model(robots.ROBOTS[robot]), args.envs, 30 // n, n, args.rounds
            ).values()
            each = step.seconds / (args.envs * (30 // n) * n) * 1e6
            rows.append([robot, n, each, *(step.speedup(other) for other in others)])
    common.print_table(["Robot", "Steps a call", "µs a step", *list(WAYS)[1:]], rows)
    common.target("step_with_data over step, a task's fields", max(row[3] for row in rows), at_most=TARGET)
    common.target("step_with_data over step, every field", max(row[4] for row in rows), at_most=TARGET)


if __name__ == "__main__":
    main()

"""What `ps.dispatch` chooses for the built-in steps, against every fixed choice.

The choice is made first. Then each implementation is pinned and timed again, on a longer run.
"""

import argparse
import functools

import jax
import numpy as np

import pallas_sim as ps
from bench import common
from bench.grains import chute
from bench.robots import rigid as robots
from pallas_sim import particles, rigid
from pallas_sim.rigid.loading.mjcf import read_model


def robot_scenes():
    model = read_model(robots.ROBOTS[robots.FIRST])
    system = rigid.load(model)
    for envs in (1, 256, 1024, 4096, 8192):
        state = rigid.make_state(system, envs, 0)
        for ctrl in robots.controls(model, envs, 40).swapaxes(0, 1):
            state = rigid.step(state.replace(ctrl=ctrl), system)
        yield f"{robots.FIRST}, {envs}", rigid.step, state, system, int(np.clip(16384 // envs, 2, 1000))


def grain_scenes():
    if chute.DATA.exists():
        state, system = chute.make_chute(particles.read(chute.DATA))
        yield "Chute", particles.step, particles.step(state, system, 100), system, 100


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    print(common.hardware())
    rows = []
    for scenes in (robot_scenes, grain_scenes):
        for title, step, state, system, steps in scenes():
            choice, runs = ps.dispatch.tune(step, state, system), {}
            for name in choice.seconds:
                with ps.dispatch.pin({choice.function: name}):
                    program = common.compiled(functools.partial(step, n=steps), state, system)[1]
                runs[name] = functools.partial(program, state, system)
                jax.block_until_ready(runs[name]())
            timings = common.interleave(runs, args.rounds)
            chosen, first = timings[choice.chosen], next(iter(timings.values()))
            best = max(
                timings, key=lambda name, timings=timings, chosen=chosen: timings[name].speedup(chosen)
            )
            rows.append([title, choice.chosen, best, timings[best].speedup(chosen), chosen.speedup(first)])
    common.print_table(["", "Chosen", "Best fixed", "Chosen over best", "Speed-up over the first"], rows)
    common.target("Worst time of the chosen over the best", max(row[3] for row in rows), at_most=1.05)


if __name__ == "__main__":
    main()

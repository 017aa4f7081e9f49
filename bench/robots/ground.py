"""What a step on resistive ground costs, against the same robot's step on a rigid plane.

python -m bench.robots.ground [environments]

Both take fresh random controls at every step, with self-collision on. The plane stays in the model on soil
too, a metre below its surface.
"""

import functools
import sys

import jax
import numpy as np

import pallas_sim as ps
from bench import common
from pallas_sim import coupling, rigid

STEPS = 100
SOILS = {"Loose sand, 1e6 N/m^3": 1e6, "Firm sand, 1e7 N/m^3": 1e7}


def race(envs, rounds=5):
    robot = rigid.load("quadruped")
    standing = rigid.make_state(robot, envs, "home")
    controls = standing.ctrl[None] + 0.3 * jax.random.normal(jax.random.key(0), (STEPS, envs, robot.nu))
    lowered = robot.replace(geom_pos=robot.geom_pos.at[0, 2].add(-1))

    def runner(step):
        def run(state, system, controls):
            return jax.lax.scan(lambda now, u: (step(now.replace(ctrl=u), system), None), state, controls)[0]

        return run

    seconds, on_plane = common.compiled(runner(rigid.step), standing, robot, controls)
    start = on_plane(standing, robot, controls)  # past the first fall
    contenders, compile_times = (
        {"Rigid plane": lambda: on_plane(start, robot, controls)},
        {"Rigid plane": seconds},
    )
    on_soil = None
    for name, stiffness in SOILS.items():
        system = coupling.make_system(lowered, coupling.RFT(stiffness=stiffness, friction=0.6))
        state = coupling.make_state(system, standing)
        if on_soil is None:
            compile_times[name], on_soil = common.compiled(runner(coupling.step), state, system, controls)
        state = on_soil(state, system, controls)
        ps.check(state)
        carried = float(state.load[:, :, 2].sum(axis=1).mean())
        weight = float(-robot.opt.gravity[2] * robot.body_mass.sum())
        common.require_close(f"{name}: mean load against the weight, in N", carried, weight, 0.1 * weight)
        contenders[name] = functools.partial(on_soil, state, system, controls)
    return common.interleave(contenders, rounds), compile_times


def main(envs):
    print(common.hardware())
    timings, compile_times = race(envs)
    common.print_comparison(timings, compile_times, envs * STEPS, "steps")
    for name in SOILS:
        cost = np.median(timings["Rigid plane"].speedups(timings[name]))
        common.target(f"{name}: its time over the plane's", float(cost), at_most=1.5)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1024)

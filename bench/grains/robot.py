"""A quadruped that stamps on a bed of grains: the coupled step against the same grains alone."""

import argparse
import functools

import jax.numpy as jnp
import numpy as np

import pallas_sim as ps
from bench import common
from pallas_sim import coupling, particles, rigid

SIDES = np.array([0.7, 0.42, 0.12])
LAW = particles.Hertz(young=1e7, poisson=0.3, restitution=0.3, friction=0.5)
GRAVITY, DT, STEPS = 9.81, 5e-5, 2


def bed(count):
    """A lattice of unequal grains, which slumps into a disordered packing."""
    spacing = (SIDES.prod() * 2**0.5 / count) ** (1 / 3)
    anchor, floor = np.append(-SIDES[:2] / 2, 0), particles.Plane([0, 0, 0], [0, 0, 1])
    r = particles.lattice(anchor, SIDES + np.array([0, 0, 2 * spacing]), spacing, "fcc")
    r = r[np.argsort(r[:, 2], kind="stable")[:count]]
    rad = spacing / 2 * np.random.default_rng(0).uniform(0.9, 1, count)
    system = particles.make_system(DT, anchor, SIDES, LAW, [True, True, False], [0, 0, -GRAVITY], [floor])
    return particles.make_state(system, r, rad, 2500 * 4 / 3 * np.pi * rad**3), system


def landed(grains, medium, steps):
    """The robot once it has come down on the bed. Its momentum must have changed by its load and weight."""
    robot = rigid.load("quadruped")
    body = rigid.make_state(robot, keyframe="home")
    body = body.replace(qpos=body.qpos.at[2].add(grains.r[:, 2].max() + 2 * grains.rad.max()))
    system = coupling.make_system(robot, medium)
    state, rng, impulse = coupling.make_state(system, body, grains), np.random.default_rng(0), 0.0
    mass, dt = float(robot.body_mass.sum()), float(robot.opt.timestep)
    for _ in range(steps):
        state = coupling.step(
            state.replace(ctrl=body.ctrl + rng.uniform(-0.3, 0.3, 12)), system, jnp.int32(1)
        )
        impulse += float(state.load[:, 2].sum()) * dt
    ps.check(state)
    momentum = (rigid.mass_matrix(state.robot, robot)[2] * state.robot.qvel).sum()
    weight = mass * GRAVITY * steps * dt
    common.require_close("Impulse of the grains, N s", impulse, float(momentum) + weight, 0.02 * weight)
    return state, system


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--grains", type=int, default=50_000)
    parser.add_argument("--landing", type=int, default=30, help="steps of the robot before the timing")
    options = parser.parse_args()
    state, system = landed(*bed(options.grains), options.landing)
    substeps = STEPS * round(float(system.robot.opt.timestep) / DT)
    contenders = {
        "Grains alone": functools.partial(particles.step, state.medium, system.medium, substeps),
        "With the robot": functools.partial(coupling.step, state, system, jnp.int32(STEPS)),
    }
    common.interleave(contenders, rounds=1)
    timings = common.interleave(contenders)
    print(f"{common.hardware()}; {options.grains:,} grains, which bear {state.load[:, 2].sum():.0f} N")
    common.print_comparison(timings, {}, options.grains * substeps, "grain-steps")
    alone, coupled = timings.values()
    common.target("A coupled step over the grains alone", alone.speedup(coupled), at_most=1.3)


if __name__ == "__main__":
    main()

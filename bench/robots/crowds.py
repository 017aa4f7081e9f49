"""Scenes of many separate bodies, beside MuJoCo's C engine on all cores.

    python -m bench.robots.crowds [boxes] [humanoids]

Boxes are dropped on a floor, each environment's with other velocities; any two may collide. The humanoids are
those of mujoco-mjx's test data, with MuJoCo's default solver settings.
"""

import argparse
import pathlib

import jax
import mujoco
import mujoco.rollout
import numpy as np

import pallas_sim as ps
from bench import common
from pallas_sim import rigid

THEIRS, OURS = "MuJoCo C, float64", "pallas_sim, float32"


def scattered_boxes(count):
    spec, rng, side = mujoco.MjSpec(), np.random.default_rng(0), int(np.ceil(count**0.5))
    spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0, 0, 1])
    for k in range(count):
        pos = [
            k % side / 2 + rng.uniform(-0.1, 0.1),
            k // side / 2 + rng.uniform(-0.1, 0.1),
            rng.uniform(0.11, 0.2),
        ]
        body = spec.worldbody.add_body(pos=pos, quat=rng.normal(size=4))
        body.add_freejoint()
        body.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=rng.uniform(0.03, 0.06, 3))
    return spec.compile()


def humanoid_crowd(count):
    path = pathlib.Path(mujoco.__file__).parent / f"mjx/test_data/humanoid/{count:02}_humanoids.xml"
    model = mujoco.MjModel.from_xml_path(str(path))
    model.opt.iterations, model.opt.ls_iterations = 100, 50
    return model


def mujoco_run(model, qvel, steps):
    start = np.hstack([np.zeros((len(qvel), 1)), np.tile(model.qpos0, (len(qvel), 1)), qvel])
    datas = [mujoco.MjData(model) for _ in range(common.cores())]
    states = np.ones((len(qvel), steps, start.shape[1]))
    return lambda: mujoco.rollout.rollout(
        model, datas, start, nstep=steps, state=states, persistent_pool=True
    )[0]


def our_run(model, qvel, steps):
    def rollout(state, system):  # mujoco.rollout records every state too
        return ps.rollout(rigid.step, state, system, steps, record=lambda s: (s.qpos, s.qvel))

    system = rigid.load(model)
    state = rigid.make_state(system, len(qvel)).replace(qvel=jax.numpy.asarray(qvel))
    seconds, program = common.compiled(rollout, state, system)
    return seconds, lambda: program(state, system)


def race(model, args):
    """A row of the table: both rates, the speed-up, our compile time, and the contacts at the end."""
    qvel = 0.3 * np.random.default_rng(0).normal(size=(args.envs, model.nv))
    theirs, (seconds, ours) = mujoco_run(model, qvel, args.steps), our_run(model, qvel, args.steps)
    (last, (qpos, _)), early = ours(), min(args.steps, 100) - 1  # after the first impacts, before chaos
    ps.check(last)
    error = np.median(np.abs(np.asarray(qpos[early]) - theirs()[:, early, 1 : 1 + model.nq]).max(axis=1))
    common.require_close(f"median error of qpos after {early + 1} steps", error, 0, 1e-3)
    timings = common.interleave({THEIRS: theirs, OURS: ours}, args.rounds)
    rates = [args.envs * args.steps / timing.seconds for timing in timings.values()]
    return [*rates, timings[OURS].speedup(timings[THEIRS]), seconds, float(last.ncon.mean())]


def table(what, make, counts, args):
    rows = [[count, *race(make(count), args)] for count in counts]
    print(f"\n{args.envs} environments, {args.steps} steps; steps per second")
    common.print_table([what, THEIRS, OURS, "Speed-up", "Compile, s", "Contacts"], rows)
    return rows


def boxes(args):
    few, _, many = table("Boxes", scattered_boxes, (10, 30, 100), args)
    common.target("Cost of 100 boxes over that of 10", few[2] / many[2], at_most=15)


def humanoids(args):
    one, _, ten = table("Humanoids", humanoid_crowd, (1, 3, 10), args)
    common.target("Compile time of 10 humanoids over that of 1", ten[4] / one[4], at_most=1.5)


def main():
    parts = {part.__name__: part for part in (boxes, humanoids)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--envs", type=int, default=64)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part {unknown.pop()!r}; choose from {', '.join(parts)}")
    print(common.hardware(), f"MuJoCo {mujoco.__version__}", sep=", ")
    for name in args.parts or parts:
        parts[name](args)


if __name__ == "__main__":
    main()

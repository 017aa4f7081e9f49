"""A pile of convex meshes against MuJoCo's C engine on all cores, for hulls of several sizes.

    python -m bench.robots.meshes [--vertices 16 128 2048] [--bodies 6] [--envs 256] [--steps 500]

Each environment drops the same rocks into a bowl of four planes, from its own random poses, so the run has
falling, tumbling and resting in it, and no two environments touch alike.
"""

import argparse

import jax
import jax.numpy as jnp
import mujoco
import mujoco.rollout
import numpy as np

import pallas_sim as ps
from bench import common
from pallas_sim import rigid


def rock_pile(bodies, vertices):
    spec, rng = mujoco.MjSpec(), np.random.default_rng(0)
    for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1)):
        quat = np.zeros(4)
        mujoco.mju_quatZ2Vec(quat, np.array([x, y, 1.5]))
        spec.worldbody.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=(0, 0, 1), quat=quat)
    for k in range(bodies):
        points = rng.normal(size=(vertices, 3))
        points *= rng.uniform(0.04, 0.08, (1, 3)) / np.linalg.norm(points, axis=1, keepdims=True)
        spec.add_mesh(name=f"rock{k}", uservert=points.ravel().tolist())
        body = spec.worldbody.add_body(pos=(0, 0, 0.12 + 0.16 * k))
        body.add_freejoint()
        body.add_geom(type=mujoco.mjtGeom.mjGEOM_MESH, meshname=f"rock{k}")
    return spec.compile()


def random_poses(model, envs):
    rng, poses = np.random.default_rng(1), np.tile(model.qpos0.reshape(1, -1, 7), (envs, 1, 1))
    poses[..., :2] = rng.uniform(-0.03, 0.03, poses[..., :2].shape)
    quats = rng.normal(size=poses[..., 3:].shape)
    poses[..., 3:] = quats / np.linalg.norm(quats, axis=2, keepdims=True)
    return poses.reshape(envs, -1)


def mujoco_run(model, qpos, steps):
    """A function that returns time, qpos and qvel after every step. The output array is reused."""
    start = np.column_stack([np.zeros(len(qpos)), qpos, np.zeros((len(qpos), model.nv))])
    datas = [mujoco.MjData(model) for _ in range(common.cores())]
    states = np.ones((len(qpos), steps, start.shape[1]))
    return lambda: mujoco.rollout.rollout(
        model, datas, start, nstep=steps, state=states, persistent_pool=True
    )[0]


def our_run(model, qpos, steps, precision):
    def rollout(state, system):
        def one_step(state, _):
            state = rigid.step(state, system)
            return state, (state.qpos, state.qvel)  # mujoco.rollout records every state too

        return jax.lax.scan(one_step, state, length=steps)

    with jax.enable_x64(precision == "float64"):
        system = rigid.load(model)
        args = rigid.make_state(system, len(qpos)).replace(qpos=jnp.asarray(qpos)), system
        seconds, program = common.compiled(rollout, *args)
    return seconds, common.in_precision(precision, lambda: program(*args))


def race(args, vertices):
    model = rock_pile(args.bodies, vertices)
    qpos = random_poses(model, args.envs)
    runs, compile_times = {"MuJoCo C, float64": mujoco_run(model, qpos, args.steps)}, {}
    # By then the first rocks have met the bowl and each other. Later on, chaos pulls any two engines apart.
    early = min(100, args.steps) - 1
    expected = runs["MuJoCo C, float64"]()[..., 1 : 1 + model.nq].copy()
    print(f"\n{args.bodies} hulls of {vertices} vertices, {args.envs} environments, {args.steps} steps")
    for precision in args.precisions:
        name = f"pallas_sim, {precision}"
        compile_times[name], runs[name] = our_run(model, qpos, args.steps, precision)
        last, (found, _) = runs[name]()
        ps.check(last)
        error = np.median(np.abs(np.asarray(found)[early] - expected[:, early]).max(axis=1))
        common.require_close(f"{precision}: median error of qpos after {early + 1} steps", error, 0, 1e-3)
        heights = np.asarray(found)[-1, :, 2::7].mean(), expected[:, -1, 2::7].mean()
        common.require_close(f"{precision}: mean height at the end", *heights, 5e-3)
    timings = common.interleave(runs, args.rounds)
    common.print_comparison(timings, compile_times, args.envs * args.steps, "steps")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--vertices", type=int, nargs="+", default=[16, 128, 2048])
    parser.add_argument(
        "--precisions", nargs="+", choices=["float32", "float64"], default=["float32", "float64"]
    )
    for name, default in (("bodies", 6), ("envs", 256), ("steps", 500), ("rounds", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    for vertices in args.vertices:
        race(args, vertices)


if __name__ == "__main__":
    main()

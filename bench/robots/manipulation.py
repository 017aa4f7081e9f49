"""Manipulation and a crowd, beside MuJoCo's C engine on all cores.

    python -m bench.robots.manipulation [aloha] [humanoids] [hand]

Each environment gets fresh random controls at every step, with the model's own solver settings. The Aloha is
from the test data of mujoco-warp, and the hand from that of mujoco-mjx.
"""

import argparse
import importlib.metadata

import jax
import jax.numpy as jnp
import mujoco
import mujoco.rollout
import numpy as np

import pallas_sim as ps
from bench import common
from bench.robots.rigid import controls, rollout
from pallas_sim import rigid

TARGET = 3.5
THEIRS = "MuJoCo C, float64"


def _model(package, path):
    return mujoco.MjModel.from_xml_path(str(importlib.metadata.distribution(package).locate_file(path)))


def _after(model, steps, envs):
    data = mujoco.MjData(model)
    mujoco.mj_step(model, data, steps)
    return np.tile(data.qpos, (envs, 1))


def aloha(envs, steps):
    """Two arms lift a pot and its lid. Environments begin at different keyframes of that motion."""
    model = _model("mujoco-warp", "mujoco_warp/test_data/aloha_pot/scene.xml")
    keys = np.array([k for k in range(model.nkey) if model.key(k).name.startswith("lift_pot")])
    first = keys[np.arange(envs) % (len(keys) - 1)]
    done = np.linspace(0, 1, steps)[None, :, None]
    planned = (1 - done) * model.key_ctrl[first, None] + done * model.key_ctrl[first + 1, None]
    return model, model.key_qpos[first], 0.98 * planned + 0.02 * controls(model, envs, steps)


def humanoids(envs, steps):
    """Three of them fall and thrash. At qpos0 their feet touch exactly, which rounding would decide."""
    model = mujoco.MjModel.from_xml_path(str(common.DATA / "three_humanoids.xml"))
    return model, _after(model, 10, envs), controls(model, envs, steps)


def hand(envs, steps):
    """The Shadow hand, with a ball in its palm."""
    model = _model("mujoco-mjx", "mujoco/mjx/test_data/shadow_hand/scene_right.xml")
    return model, _after(model, 200, envs), controls(model, envs, steps, spread=0.5)


def mujoco_run(model, qpos, ctrl):
    start = np.zeros((len(qpos), mujoco.mj_stateSize(model, mujoco.mjtState.mjSTATE_FULLPHYSICS)))
    start[:, 1 : 1 + model.nq] = qpos
    datas = [mujoco.MjData(model) for _ in range(common.cores())]
    states = np.ones((*ctrl.shape[:2], start.shape[1]))
    return lambda: mujoco.rollout.rollout(model, datas, start, ctrl, state=states, persistent_pool=True)[0]


def our_run(model, qpos, ctrl, precision):
    with jax.enable_x64(precision == "float64"):
        system = rigid.load(model)
        state = rigid.make_state(system, len(qpos)).replace(qpos=jnp.asarray(qpos))
        args = state, system, jnp.asarray(ctrl.swapaxes(0, 1))
        program = common.compiled(rollout, *args)[1]
    return common.in_precision(precision, lambda: program(*args))


def race(scene, args):
    model, qpos, ctrl = scene(args.envs, args.steps)
    runs, early = {THEIRS: mujoco_run(model, qpos, ctrl)}, 9  # later on, chaos pulls any two engines apart
    expected = runs[THEIRS]()[:, early, 1 : 1 + model.nq].copy()
    for precision in ("float32", "float64"):
        runs[precision] = our_run(model, qpos, ctrl, precision)
        last, (found, _) = runs[precision]()
        ps.check(last)
        error = np.median(np.abs(np.asarray(found[early]) - expected).max(axis=1))
        common.require_close(f"{scene.__name__}, {precision}: median error of qpos", error, 0, 1e-4)
    theirs, *ours = common.interleave(runs, args.rounds).values()
    rate = args.envs * args.steps / ours[0].seconds
    return [scene.__name__, float(last.ncon.mean()), rate, *(x.speedup(theirs) for x in ours)]


def main():
    scenes = {scene.__name__: scene for scene in (aloha, humanoids, hand)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenes", nargs="*", help=f"any of {', '.join(scenes)}; all by default")
    parser.add_argument("--envs", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.scenes) - set(scenes):
        parser.error(f"unknown scene {unknown.pop()!r}; choose from {', '.join(scenes)}")
    print(common.hardware(), f"MuJoCo {mujoco.__version__}", sep=", ")
    rows = [race(scenes[name], args) for name in args.scenes or scenes]
    common.print_table(["Scene", "Contacts", "Steps/s", "Speed-up, float32", "Speed-up, float64"], rows)
    for name, _, _, speedup, _ in rows:
        common.target(f"{name} against mujoco.rollout", speedup, at_least=TARGET)


if __name__ == "__main__":
    main()

"""What kinematics alone costs, beside a step of the same robot.

Without ../shared/data, the bundled quadruped stands in for the G1.
"""

import argparse

import jax
import mujoco
import numpy as np

from bench import common
from pallas_sim import rigid
from pallas_sim.rigid.loading.mjcf import read_model

G1 = common.DATA / "g1" / "scene.xml"


def configurations(model, count):
    """The first keyframe, with each limited joint a third of the way to a random angle in its range."""
    qpos, limited = np.tile(model.key_qpos[0], (count, 1)), model.jnt_limited.astype(bool)
    angles = np.random.default_rng(0).uniform(*model.jnt_range[limited].T, (count, limited.sum()))
    qpos[:, model.jnt_qposadr[limited]] += (angles - qpos[:, model.jnt_qposadr[limited]]) / 3
    return qpos


def check(model, qpos, results):
    data, errors, differs = mujoco.MjData(model), [], []
    for data.qpos, xpos, colliding in zip(qpos[:200], *jax.device_get(results)):
        mujoco.mj_fwdPosition(model, data)
        errors.append(np.abs(xpos - data.xpos).max())
        differs.append(colliding != (data.contact.dist < 0).any())
    common.require_close("largest error of xpos", max(errors), 0, 1e-5)
    common.require_close("share of other verdicts on collision", np.mean(differs), 0, 0.005)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    model = read_model(G1 if G1.exists() else "quadruped")
    system, qpos, tip = rigid.load(model), configurations(model, args.count), model.nbody - 1
    state = rigid.make_state(system, args.count, 0).replace(qpos=jax.numpy.asarray(qpos))
    goals, joints = rigid.forward_kinematics(state, system), list(range(1, model.njnt))

    def reach(_, system):
        goal = {"pos": goals.xpos[:, tip], "quat": goals.xquat[:, tip]}
        return rigid.inverse_kinematics(system.key_qpos[0], system, body=tip, joints=joints, **goal)

    calls = {
        "step": rigid.step,
        "forward_kinematics, xpos": lambda *x: rigid.forward_kinematics(*x).xpos,
        "forward_kinematics, all": rigid.forward_kinematics,
        "jacobian": lambda *x: rigid.jacobian(*x, body=tip),
        "clearance": lambda *x: rigid.clearance(*x).colliding,
        "clearance within 5 cm": lambda *x: rigid.clearance(*x, 0.05),
        "inverse_kinematics of one pose": reach,
    }
    compiled = {name: common.compiled(call, state, system) for name, call in calls.items()}
    runs = {name: lambda run=run: run(state, system) for name, (_, run) in compiled.items()}
    print(common.hardware())
    check(model, qpos, (runs["forward_kinematics, xpos"](), runs["clearance"]()))
    print(f"{runs['inverse_kinematics of one pose']().converged.mean():.1%} of the goals were reached")
    seconds = {name: x[0] for name, x in compiled.items()}
    common.print_comparison(common.interleave(runs, args.rounds), seconds, args.count, "configurations")


if __name__ == "__main__":
    main()

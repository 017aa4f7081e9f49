"""Kinematics alone: poses, Jacobians, clearance and inverse kinematics, judged by MuJoCo."""

import itertools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from tests.rigid.oracle import POSES, assert_close, assert_fields_match, pick, state_of, trajectory
from tests.rigid.scenes import model_of, workshop


def arm():
    """Seven limited hinges, with a gripper's slide and two obstacles."""
    links = '<body pos="0 0 0.1"><joint name="grip" type="slide"/><geom size="0.02"/></body>'
    links += '<site name="tool" pos="0.02 0 0.15" euler="10 20 30"/>'
    for k in reversed(range(7)):
        joint = (
            f'<joint name="j{k}" axis="0 {k % 2} {1 - k % 2}" range="{"-120 100" if k % 2 else "-160 160"}"/>'
        )
        geom = '<geom type="capsule" size="0.03" fromto="0 0 0.03 0 0.01 0.11"/>'
        links = f'<body name="link{k}" pos="0.02 0 0.15">{joint}{geom}{links}</body>'
    return model_of('<geom size="0.15" pos="0.3 0 0.6"/><geom size="0.2" pos="-0.3 0.2 0.4"/>' + links)


def poses_of(model, count, seed=0):
    return np.random.default_rng(seed).uniform(*model.jnt_range.T, (count, model.nq))


def tool_poses(model, qpos):
    now, poses = mujoco.MjData(model), np.zeros((len(qpos), 7))
    for now.qpos, pose in zip(qpos, poses):
        mujoco.mj_kinematics(model, now)
        pose[:3] = now.site("tool").xpos
        mujoco.mju_mat2Quat(pose[3:], now.site("tool").xmat)
    return poses[:, :3], poses[:, 3:]


def test_poses_and_jacobians(x64):
    model = workshop()
    system, snapshots = rigid.load(model), trajectory(model, count=5, every=30)
    state, points = state_of(system, snapshots), np.random.default_rng(0).normal(size=(5, 3))
    frames = rigid.forward_kinematics(state, system)
    of_sites = np.concatenate(rigid.jacobian(state, system, site=["tip", "edge", "hook"]), axis=2)
    of_points = np.concatenate(rigid.jacobian(state, system, body="flap", point=points), axis=1)
    for k, now in enumerate(snapshots):
        mujoco.mj_forward(model, now)
        assert_fields_match(pick(frames, k), now, POSES, 1e-12)
        expected = np.zeros((4, 6, model.nv))
        for both, name in zip(expected, ["tip", "edge", "hook"]):
            mujoco.mj_jacSite(model, now, both[:3], both[3:], model.site(name).id)
        mujoco.mj_jac(model, now, expected[3, :3], expected[3, 3:], points[k], model.body("flap").id)
        assert_close(np.concatenate([of_sites[k], of_points[k : k + 1]]), expected, "Jacobians", 1e-12)


def test_clearance_and_its_gradient(x64):
    model = arm()
    system, now, qpos = rigid.load(model), mujoco.MjData(model), poses_of(model, 200)
    qpos[0, 3] = np.nan

    @jax.jit
    def query(qpos, within):
        return jax.grad(
            lambda q: ((found := rigid.clearance(q, system, within)).dist[1:].sum(), found), has_aux=True
        )(qpos)

    def nearest(qpos):
        now.qpos = qpos
        mujoco.mj_kinematics(model, now)
        bodies = model.geom_bodyid
        pairs = [
            (a, b)
            for a, b in itertools.combinations(range(model.ngeom), 2)
            if bodies[b] > (bodies[a] and bodies[a] + 1)
        ]
        return min((mujoco.mj_geomDistance(model, now, a, b, 1.0, None), a, b) for a, b in pairs)

    expected = np.array([nearest(q) for q in qpos[1:]])
    (slopes, found), (_, touching) = query(qpos, 0.08), query(qpos, 0.0)
    assert found.colliding[0]
    found, near = pick(found, slice(1, None)), expected[:, 0] < 0.08
    assert 20 < (expected[:, 0] < 0).sum() < near.sum() < 190
    assert_close(found.dist, np.minimum(expected[:, 0], 0.08), "dist")
    np.testing.assert_array_equal(np.sort(found.geom), np.where(near[:, None], expected[:, 1:], -1))
    np.testing.assert_array_equal(touching.colliding[1:], expected[:, 0] < 0)
    change = 1e-6 * np.random.default_rng(0).normal(size=model.nq)
    differences = [(nearest(q + change)[0] - nearest(q - change)[0]) / 2 for q in qpos[1:]]
    assert_close(slopes[1:] @ change, np.where(near, differences, 0), "gradient", 1e-5)


@pytest.mark.smoke
def test_inverse_kinematics_reaches_poses_within_the_ranges_in_float32():
    model = arm()
    system, joints = rigid.load(model), [f"j{k}" for k in range(7)]
    pos, quat = tool_poses(model, 0.7 * poses_of(model, 200))
    pos[0] = 0, 0, 3  # out of reach
    start = np.append(np.full(7, 0.3), 0.25)
    found = jax.device_get(
        rigid.inverse_kinematics(start, system, site="tool", pos=pos, quat=quat, joints=joints)
    )
    assert found.converged.mean() > 0.8  # the rest end in local minima against the limits
    assert not found.converged[0] and 1.7 < found.error[0] < 2.5
    low, high = np.float32(model.jnt_range[:7].T)
    assert ((found.qpos[:, :7] >= low[None]) & (found.qpos[:, :7] <= high[None])).all()
    assert (found.qpos[:, 7] == 0.25).all()
    reached = tool_poses(model, found.qpos[found.converged])
    np.testing.assert_allclose(reached[0], pos[found.converged], atol=1e-5)
    np.testing.assert_allclose(np.abs(np.sum(reached[1] * quat[found.converged], axis=1)), 1, atol=1e-9)


@pytest.mark.slow
def test_inverse_kinematics_of_a_floating_robot_has_gradients(x64):
    system = rigid.load("quadruped")
    home, feet = rigid.make_state(system, keyframe="home").qpos, [3, 5, 7, 9]
    goals = rigid.forward_kinematics(home, system).xpos[feet, :]
    goals += 0.02 * np.random.default_rng(0).normal(size=goals.shape)

    def solve(goals, offsets):
        return rigid.inverse_kinematics(home, system.replace(body_pos=offsets), body=feet, pos=goals)

    def loss(*values):
        return jnp.sin(solve(*values).qpos).sum()

    found = solve(goals, system.body_pos)
    assert found.converged
    assert_close(rigid.forward_kinematics(found.qpos, system).xpos[feet, :], goals, "feet", 1e-9)
    changes = [1e-6 * np.random.default_rng(1).normal(size=x.shape) for x in (goals, system.body_pos)]
    ahead, behind = (loss(goals + way * changes[0], system.body_pos + way * changes[1]) for way in (1, -1))
    slopes = jax.jit(jax.grad(loss, (0, 1)))(goals, system.body_pos)
    np.testing.assert_allclose(sum(map(np.vdot, slopes, changes)), (ahead - behind) / 2, rtol=1e-5)


def test_bad_arguments_name_the_cause():
    system, qpos = rigid.load(arm()), np.zeros((4, 8))
    for call, words in [
        (lambda: rigid.forward_kinematics(np.zeros(7), system), r"qpos has shape \(7,\)"),
        (lambda: rigid.jacobian(qpos, system), "either body= or site="),
        (lambda: rigid.jacobian(qpos, system, site="tol"), "no site named 'tol'.*tool"),
        (lambda: rigid.jacobian(qpos, system, body=99), "no body 99"),
        (lambda: rigid.clearance(qpos, system, -1), "0 or more"),
        (lambda: rigid.inverse_kinematics(qpos, system, site="tool"), "needs a goal"),
        (lambda: rigid.inverse_kinematics(qpos, system, site="tool", pos=np.zeros((5, 3))), r"pos has shape"),
    ]:
        with pytest.raises(ValueError, match=words):
            call()


def test_frames_keep_their_mocap_poses():
    system = rigid.load(model_of('<body mocap="true"><body><joint/><geom size="0.1"/></body></body>'))
    state = rigid.make_state(system, 2).replace(mocap_pos=np.array([[[1.0, 2, 3]], [[4, 5, 6]]]))
    _, frames = ps.rollout(rigid.step, state, system, 3)
    found = rigid.forward_kinematics(frames, system).xpos[:, :, 2]
    np.testing.assert_allclose(found, np.broadcast_to([[1, 2, 3], [4, 5, 6]], (3, 2, 3)))

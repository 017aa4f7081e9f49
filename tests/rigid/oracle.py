"""Compares every stage of a step with MuJoCo's, from states along MuJoCo's own trajectories."""

import copy

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from pallas_sim import rigid
from pallas_sim.rigid import data, dynamics, inertia, launch

STATE = ("time", "qpos", "qvel", "ctrl", "qfrc_applied", "xfrc_applied", "qacc_warmstart")


def converged(model):
    """Both solvers run to the end, so that 1e-6 compares the problems and not where each one stops."""
    model.opt.tolerance, model.opt.iterations = 1e-15, 200
    return model


def trajectory(model, count=24, every=8, push=0.0, seed=0):
    """Snapshots of a run from the first keyframe with fresh random controls, and forces, at every step."""
    rng, now, snapshots = np.random.default_rng(seed), mujoco.MjData(model), []
    if model.nkey:
        mujoco.mj_resetDataKeyframe(model, now, 0)
    now.qvel += rng.normal(size=model.nv) * 0.3
    for k in range(count * every):
        now.ctrl = rng.uniform(-1.2, 1.2, model.nu)  # past most control ranges
        now.qfrc_applied = push * rng.normal(size=model.nv)
        now.xfrc_applied = push * rng.normal(size=(model.nbody, 6))
        if k % every == every - 1:
            snapshots.append(copy.copy(now))
        mujoco.mj_step(model, now)
    assert not now.warning.number.any()
    return snapshots


def state_of(system, snapshots, **options):
    fields = {name: jnp.asarray(np.array([getattr(one, name) for one in snapshots])) for name in STATE}
    return rigid.make_state(system, len(snapshots), **options).replace(**fields)


def assert_close(found, expected, name, rtol=1e-6):
    """Relative to the largest entry, since single entries pass through zero."""
    scale = np.max(np.abs(expected), initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=rtol * scale + 1e-11, err_msg=name)


def _stages(state, system):
    found = dynamics.forward_dynamics(state, system)
    return data.report(state, system, found), inertia.to_dense(system.topology, found.mass), found.constraints


stages = jax.jit(lambda state, system: launch.run(_stages, state, launch.weighed(system)))


def dense_rows(constraints, nv):
    """Rows of (Jacobian, aref, D, force bound) as MuJoCo would list them, in some order."""
    rows = []
    friction, limits, lines, contacts = constraints
    for k in range(friction.used if friction else 0):
        if (loss := friction.laws.bounds[k, 1]) > 0:
            rows.append([*np.eye(nv)[k], friction.aref[k, 0], friction.laws.stiffness[k], loss])
    for k in range(limits.used if limits else 0):
        side = 1 if limits.laws.bounds[k, 0] == 0 else -1
        rows.append(
            [*side * np.eye(nv)[limits.dof[k]], side * limits.aref[k, 0], limits.laws.stiffness[k], 0]
        )
    for k, span in enumerate(lines.rows.spans if lines else ()):
        sparse, jacobian = lines.rows, np.zeros(nv)
        jacobian[sparse.dofs[slice(*span)]], most = sparse.values[slice(*span)], sparse.laws.bounds[k, 1]
        if sparse.laws.stiffness[k] and most:
            rows.append([*jacobian, sparse.aref[k, 0], sparse.laws.stiffness[k], most * (most < 1e30)])
    for k in range(contacts.used if contacts else 0):
        normal, *others = contacts.jacobian[k, :nv].T
        edges = [normal + side * other for other in others for side in (1, -1)]
        stiffness = np.broadcast_to(contacts.laws.stiffness[k], len(edges))
        stiffness = stiffness if np.any(others) else 4 * stiffness[:1]
        rows += [[*edge, aref, d, 0] for edge, aref, d in zip(edges, contacts.aref[k], stiffness) if d]
    return np.reshape(rows, (-1, nv + 3))


def mujoco_rows(model, now):
    jacobian = np.zeros((now.nefc, model.nv))
    for k, unit in enumerate(np.eye(now.nefc)):
        mujoco.mj_mulJacTVec(model, now, jacobian[k], unit)
    return np.column_stack([jacobian, now.efc_aref, now.efc_D, now.efc_frictionloss])


def pairing(found, expected):
    """For each expected row, the nearest found row that is not yet taken."""
    assert len(found) == len(expected)
    left = list(range(len(found)))
    return [left.pop(np.abs(found[left] - row).sum(axis=1).argmin()) for row in expected]


def assert_contacts_match(model, now, ours, rtol=1e-6):
    assert ours.ncon == now.ncon
    contact, n = ours.contact, now.ncon
    order = pairing(
        np.hstack([contact.geom[:n], contact.pos[:n]]), np.hstack([now.contact.geom, now.contact.pos])
    )
    np.testing.assert_array_equal(contact.geom[order], now.contact.geom)
    np.testing.assert_array_equal(contact.geom[n:], -1)
    assert_close(contact.dist[order], now.contact.dist, "dist")
    assert_close(contact.pos[order], now.contact.pos, "contact pos")
    assert_close(contact.frame[order].reshape(-1, 9), now.contact.frame, "contact frame")
    forces = np.zeros((n, 6))
    for k in range(n):
        mujoco.mj_contactForce(model, now, k, forces[k])
    assert_close(contact.force[order], forces[:, :3], "contact force", rtol)


def assert_stages_match(model, snapshots, system=None, rtol=1e-6):
    """`rtol` applies to what the solver finds. Returns MuJoCo's data, to check what the states covered."""
    system = system or rigid.load(model)
    results, seen = jax.device_get(stages(state_of(system, snapshots), system)), []
    for k, now in enumerate(map(copy.copy, snapshots)):
        mujoco.mj_forward(model, now)
        ours, mass, constraints = jax.tree.map(lambda x, k=k: x[k], results)
        smooth = ("xpos", "xquat", "xipos", "geom_xpos", "qfrc_bias", "qfrc_passive", "actuator_force")
        for name in (*smooth, "qfrc_actuator", "qacc_smooth"):
            assert_close(getattr(ours, name), getattr(now, name), name)
        assert_close(ours.geom_xmat.reshape(-1, 9), now.geom_xmat, "geom_xmat")
        assert_close(mass, full_mass(model, now), "mass matrix")
        rows, expected = dense_rows(constraints, model.nv), mujoco_rows(model, now)
        rows = rows[pairing(rows, expected)]
        assert_close(rows[:, :-3], expected[:, :-3], "constraint Jacobian")
        np.testing.assert_allclose(
            rows[:, -3:], expected[:, -3:], rtol=1e-6, atol=1e-9, err_msg="aref, D, loss"
        )
        assert_contacts_match(model, now, ours, rtol)
        assert_close(ours.qacc, now.qacc, "qacc", rtol)
        assert_close(ours.qfrc_constraint, now.qfrc_constraint, "qfrc_constraint", rtol)
        seen.append(now)
    return seen


def full_mass(model, now):
    mass = np.zeros((model.nv, model.nv))
    for row, unit in zip(mass, np.eye(model.nv)):
        mujoco.mj_mulM(model, now, row, unit)
    return mass


def assert_step_matches(model, snapshots, system=None, rtol=1e-6):
    """Compares the changes, which is stricter than comparing the states."""
    system = system or rigid.load(model)
    after = jax.device_get(rigid.step(state_of(system, snapshots), system))
    for k, before in enumerate(snapshots):
        now = copy.copy(before)
        mujoco.mj_step(model, now)
        for name in ("time", "qpos", "qvel"):
            start = getattr(before, name)
            assert_close(getattr(after, name)[k] - start, getattr(now, name) - start, f"next {name}", rtol)
        assert_close(after.qacc_warmstart[k], now.qacc_warmstart, "qacc_warmstart", rtol)
    assert not after.diverged.any()

"""Compares every stage of a step with MuJoCo's, from states along MuJoCo's own trajectories."""

import copy
import dataclasses

import jax
import jax.numpy as jnp
import mujoco
import numpy as np

from pallas_sim import rigid
from pallas_sim.rigid.api import launch
from pallas_sim.rigid.constraints import costs
from pallas_sim.rigid.pipeline import data, step
from pallas_sim.rigid.smooth import inertia

STATE = ("time", "qpos", "qvel", "act", "ctrl", "qfrc_applied", "xfrc_applied", "qacc_warmstart")
STATE += ("mocap_pos", "mocap_quat", "eq_active")
POSES = ("xpos", "xquat", "xipos", "geom_xpos", "geom_xmat", "site_xpos", "site_xmat")
LINKS = ("xmat", "ximat", "xanchor", "xaxis", "cinert", "cvel", "cdof", "cdof_dot")
SMOOTH = ("subtree_com", "ten_length", "actuator_length", "act_dot", "qfrc_bias", "qfrc_passive")
SMOOTH += LINKS
SMOOTH += ("actuator_force", "qfrc_actuator", "qacc_smooth", "ten_velocity", "actuator_velocity")
SMOOTH += ("qfrc_gravcomp", "qfrc_fluid", "qfrc_smooth")


def converged(model):
    """Both solvers run to the end, so that 1e-6 compares the problems and not where each one stops."""
    model.opt.tolerance, model.opt.iterations, model.opt.ls_iterations = 1e-15, 200, 50
    model.opt.ccd_tolerance, model.opt.ccd_iterations = 1e-12, 300
    return model


def by_islands(system):
    """A scene this small is otherwise solved whole."""
    return system.replace(topology=dataclasses.replace(system.topology, islands=True))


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
        now.mocap_pos += 0.002 * rng.normal(size=(model.nmocap, 3))
        now.mocap_quat += 0.01 * rng.normal(size=(model.nmocap, 4))
        now.eq_active ^= rng.random(model.neq) < 0.01
        if k % every == every - 1:
            snapshots.append(copy.copy(now))
        mujoco.mj_step(model, now)
    assert not now.warning.number.any()
    return snapshots


def state_of(system, snapshots, **options):
    fields = {name: jnp.asarray(np.array([getattr(one, name) for one in snapshots])) for name in STATE}
    fields["eq_active"] = fields["eq_active"].astype(bool)
    return rigid.make_state(system, len(snapshots), **options).replace(**fields)


def assert_close(found, expected, name, rtol=1e-6):
    """Relative to the largest entry, since single entries pass through zero."""
    scale = np.max(np.abs(expected), initial=0)
    np.testing.assert_allclose(found, expected, rtol=0, atol=rtol * scale + 1e-11, err_msg=name)


def _stages(state, system):
    dynamics = step.forward_dynamics(state, system)
    mass = inertia.to_dense(system.topology, dynamics.problem.mass.matrix)
    return data.report(state, system, dynamics), mass, dynamics.problem.constraints


stages = jax.jit(lambda state, system: launch.run(_stages, state, launch.weighed(system)))


def has_pyramids(constraints):
    """Only these contact rows are laid out as MuJoCo's. The others are checked by their forces."""
    return constraints.contacts is not None and isinstance(constraints.contacts.laws, costs.Pyramid)


def dense_rows(constraints, nv):
    """Rows of (Jacobian, aref, D, force bound) as MuJoCo would list them, in some order."""
    rows = []
    friction, limits, contacts = constraints.friction, constraints.limits, constraints.contacts
    sparse = constraints.sparse and constraints.sparse.rows
    for k in range(friction.used if friction else 0):
        if (loss := friction.laws.bounds[k, 1]) > 0:
            rows.append([*np.eye(nv)[k], friction.aref[k, 0], friction.laws.stiffness[k], loss])
    for k in range(limits.used if limits else 0):
        side = 1 if limits.laws.bounds[k, 0] == 0 else -1
        rows.append(
            [*side * np.eye(nv)[limits.dof[k]], side * limits.aref[k, 0], limits.laws.stiffness[k], 0]
        )
    for k, span in enumerate(sparse.spans if sparse else ()):
        jacobian = np.zeros(nv)
        jacobian[sparse.dofs[slice(*span)]] = sparse.values[slice(*span)]
        most = sparse.laws.bounds[k, 1]
        if sparse.laws.stiffness[k] and most:
            rows.append([*jacobian, sparse.aref[k, 0], sparse.laws.stiffness[k], most * (most < 1e30)])
    for k in range(contacts.used if has_pyramids(constraints) else 0):
        normal, *others = contacts.jacobian[k, :nv].T
        edges = [normal + side * other for other in others for side in (1, -1)]
        stiffness = np.broadcast_to(contacts.laws.stiffness[k], len(edges))
        stiffness = stiffness if np.any(others) else 4 * stiffness[:1]
        rows += [[*edge, aref, d, 0] for edge, aref, d in zip(edges, contacts.aref[k], stiffness) if d]
    return np.reshape(rows, (-1, nv + 3))


def mujoco_rows(model, now, with_contacts):
    jacobian = np.zeros((now.nefc, model.nv))
    for k, unit in enumerate(np.eye(now.nefc)):
        mujoco.mj_mulJacTVec(model, now, jacobian[k], unit)
    rows = np.column_stack([jacobian, now.efc_aref, now.efc_D, now.efc_frictionloss])
    return rows[with_contacts | (now.efc_type < int(mujoco.mjtConstraint.mjCNSTR_CONTACT_FRICTIONLESS))]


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
    assert_close(np.hstack([contact.force, contact.torque])[order], forces, "contact force and torque", rtol)


def assert_fields_match(ours, now, names, rtol=1e-6):
    for name in names:
        expected = np.asarray(getattr(now, name), float)
        assert_close(np.reshape(getattr(ours, name), expected.shape), expected, name, rtol)


def assert_sensors_match(model, now, sensordata, rtol=1e-6):
    for k, (start, size) in enumerate(zip(model.sensor_adr, model.sensor_dim)):
        found, expected = sensordata[start : start + size], now.sensordata[start : start + size]
        name = f"sensor {k}, {mujoco.mjtSensor(model.sensor_type[k]).name}"
        np.testing.assert_allclose(found, expected, 0, rtol * (1 + np.abs(expected).max()), err_msg=name)


def assert_data_matches(model, now, ours, rtol=1e-6):
    assert_fields_match(ours, now, POSES + SMOOTH)
    assert_contacts_match(model, now, ours, rtol)
    assert_fields_match(ours, now, ("qacc", "qfrc_constraint"), rtol)
    assert_sensors_match(model, now, ours.sensordata, rtol)


def pick(tree, which):
    return jax.tree.map(lambda x: x[which], tree)


def assert_stages_match(model, snapshots, system=None, rtol=1e-6):
    """`rtol` applies to what the solver finds. Returns MuJoCo's data, to check what the states covered."""
    system = system or rigid.load(model)
    results, seen = jax.device_get(stages(state_of(system, snapshots), system)), []
    for k, now in enumerate(map(copy.copy, snapshots)):
        mujoco.mj_forward(model, now)
        ours, mass, constraints = pick(results, k)
        assert_close(mass, full_mass(model, now), "mass matrix")
        rows, expected = dense_rows(constraints, model.nv), mujoco_rows(model, now, has_pyramids(constraints))
        rows = rows[pairing(rows, expected)]
        assert_close(rows[:, :-3], expected[:, :-3], "constraint Jacobian")
        np.testing.assert_allclose(
            rows[:, -3:], expected[:, -3:], rtol=1e-6, atol=1e-9, err_msg="aref, D, loss"
        )
        assert_data_matches(model, now, ours, rtol)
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
        for name in ("time", "qpos", "qvel", "act"):
            start = getattr(before, name)
            assert_close(getattr(after, name)[k] - start, getattr(now, name) - start, f"next {name}", rtol)
        assert_close(after.qacc_warmstart[k], now.qacc_warmstart, "qacc_warmstart", rtol)
    assert not after.diverged.any()

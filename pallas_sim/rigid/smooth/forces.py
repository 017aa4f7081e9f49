"""Bias forces (recursive Newton-Euler), springs, dampers, gravity compensation and applied forces."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, ds, lax

from pallas_sim.geometry.quaternions import conjugate, quat_log, quat_mul
from pallas_sim.geometry.vectors import cross, dot, unit
from pallas_sim.kernels import Index, empty, indexed, loop, over, plain, when, with_tangent
from pallas_sim.rigid.model.records import Joint, MovingBody
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth import sparse_jacobian
from pallas_sim.rigid.smooth.inertia import from_the_world, link_motions, sum_subtrees
from pallas_sim.rigid.smooth.kinematics import Poses, quat_at
from pallas_sim.rigid.smooth.motion import carried
from pallas_sim.rigid.smooth.spatial import cross_motion, cross_wrench, inertia_times
from pallas_sim.rigid.smooth.tendons import inertial_jacobian


def gravity_of(system: System) -> Array:
    return system.opt.gravity if system.topology.enabled("gravity") else jnp.zeros_like(system.opt.gravity)


def joint_forces(system: System, poses: Poses, wrenches: Array) -> Array:
    """The generalised force of one wrench on the link behind each DoF."""
    totals = sum_subtrees(system.topology, wrenches)

    def project(dof: Index, qfrc: Array) -> Array:
        return qfrc.at[dof].set(dot(poses.motion[dof], totals[dof]))

    return loop(0, system.nv, project, empty((system.nv,), wrenches.dtype))


def mass_times(system: System, poses: Poses, links: Array, qacc: Array) -> Array:
    """M qacc, without forming M."""
    motions = link_motions(system.topology, poses, qacc)

    def resist(dof: Index, wrenches: Array) -> Array:
        return wrenches.at[dof].set(inertia_times(links[dof], motions[dof + 1]))

    wrenches = loop(0, system.nv, resist, empty((system.nv, 6), qacc.dtype))
    product = joint_forces(system, poses, wrenches) + system.dof_armature * qacc
    if system.tendon_armature is None:
        return product
    return sparse_jacobian.add_coupled(
        *inertial_jacobian(system, poses), system.tendon_armature, qacc, product
    )


def tendon_drift(system: System, poses: Poses, qvel: Array) -> Array:
    """The tendons' acceleration while the joints keep their speeds."""
    tree = system.topology
    velocities = link_motions(tree, poses, qvel)

    def of_body(moving: MovingBody, rates: tuple[Array, Array]) -> tuple[Array, Array]:
        spin, velocity = carried(poses, velocities, moving.lastdof, poses.xpos[moving.body])
        turn = quat_mul(jnp.pad(spin / 2, (1, 0)), poses.xquat[moving.body])
        return rates[0].at[moving.body].set(velocity), rates[1].at[moving.body].set(turn)

    def of_dof(dof: Index, rates: Array) -> Array:
        return rates.at[dof].set(cross_motion(velocities[tree.dof_carrier[dof] + 1], poses.motion[dof]))

    def speeds(xpos: Array, xquat: Array, motion: Array) -> Array:
        moved = indexed(poses._replace(xpos=xpos, xquat=xquat, motion=motion))
        return plain(sparse_jacobian.times(*inertial_jacobian(system, moved), qvel))

    of_bodies = over(tree.moving_bodies, of_body, (jnp.zeros_like(poses.xpos), jnp.zeros_like(poses.xquat)))
    rates = (*of_bodies, loop(0, tree.nv, of_dof, jnp.zeros_like(poses.motion)))
    return jax.jvp(speeds, plain((poses.xpos, poses.xquat, poses.motion)), plain(rates))[1]


class _NewtonEuler(NamedTuple):
    velocities: Array  # (nv + 1, 6) shifted by one row, to put the world in row 0
    accelerations: Array  # likewise
    wrenches: Array  # (nv, 6)


def bias_forces(system: System, poses: Poses, links: Array, qvel: Array) -> Array:
    """The force that holds every joint's acceleration at zero, against gravity and Coriolis forces."""
    tree, dtype = system.topology, qvel.dtype

    def descend(dof: Index, known: _NewtonEuler) -> _NewtonEuler:
        parent = tree.dof_parentid[dof] + 1
        carrier = tree.dof_carrier[dof] + 1
        own = poses.motion[dof] * qvel[dof]
        velocity = known.velocities[parent] + own
        acceleration = known.accelerations[parent] + cross_motion(known.velocities[carrier], own)
        inertia = links[dof]
        momentum = inertia_times(inertia, velocity)
        wrench = inertia_times(inertia, acceleration) + cross_wrench(velocity, momentum)
        return _NewtonEuler(
            velocities=known.velocities.at[dof + 1].set(velocity),
            accelerations=known.accelerations.at[dof + 1].set(acceleration),
            wrenches=known.wrenches.at[dof].set(wrench),
        )

    world = _NewtonEuler(
        velocities=from_the_world(tree, jnp.zeros(6, dtype)),
        accelerations=from_the_world(tree, jnp.concatenate([jnp.zeros(3, dtype), -gravity_of(system)])),
        wrenches=empty((tree.nv, 6), dtype),
    )
    return joint_forces(system, poses, loop(0, tree.nv, descend, world).wrenches)


def body_forces(system: System, poses: Poses, load: Callable[[Index], Array]) -> Array:
    """The generalised force of `load(body)`: a force and a torque at each centre of mass."""

    def apply(moving: MovingBody, wrenches: Array) -> Array:
        force, torque = jnp.split(load(moving.body), 2)
        arm = poses.xipos[moving.body] - poses.origin[moving.lastdof]
        return wrenches.at[moving.lastdof].add(jnp.concatenate([torque + cross(arm, force), force]))

    wrenches = over(system.topology.moving_bodies, apply, jnp.zeros((system.nv, 6), poses.xpos.dtype))
    return joint_forces(system, poses, wrenches)


def _seldom_body_forces(system: System, poses: Poses, load: Callable[[Index], Array], acts: Array) -> Array:
    """`body_forces` of a load that is usually zero, and is then skipped. Its derivative never is."""

    def computed(_: Array) -> Array:
        return lax.stop_gradient(body_forces(system, poses, load))

    value = when(acts, computed, jnp.zeros(system.nv, poses.xpos.dtype))
    return with_tangent(value, body_forces(system, poses, load))


def applied_forces(system: System, poses: Poses, xfrc_applied: Array) -> Array:
    xfrc_applied = indexed(xfrc_applied)
    return _seldom_body_forces(system, poses, lambda body: xfrc_applied[body], jnp.any(xfrc_applied != 0))


def gravity_compensation(system: System, poses: Poses) -> Array:
    tree = system.topology
    if not tree.has_passive_forces:
        return jnp.zeros(tree.nv, poses.xpos.dtype)

    def lift(body: Index) -> Array:
        force = -gravity_of(system) * (system.body_mass[body] * system.body_gravcomp[body])
        return jnp.concatenate([force, jnp.zeros_like(force)])

    return _seldom_body_forces(system, poses, lift, jnp.any(system.body_gravcomp != 0))


def spring_forces(system: System, qpos: Array) -> Array:
    tree = system.topology

    def stiffness(joint: Index, stretch: Array) -> Array:
        quadratic, cubic = system.jnt_stiffnesspoly[joint]
        return system.jnt_stiffness[joint] + stretch * (quadratic + stretch * cubic)

    def scalar(at: Joint, qfrc: Array) -> Array:
        stretch = qpos[at.qposadr] - system.qpos_spring[at.qposadr]
        return qfrc.at[at.dofadr].set(-stiffness(at.joint, stretch) * stretch)

    def translation(at: Joint, qfrc: Array) -> Array:
        stretch = qpos[ds(at.qposadr, 3)] - system.qpos_spring[ds(at.qposadr, 3)]
        return qfrc.at[ds(at.dofadr, 3)].set(-stiffness(at.joint, unit(stretch)[1]) * stretch)

    def rotation(at: Joint, qfrc: Array) -> Array:
        rest = system.qpos_spring[ds(at.qposadr, 4)]
        twist = quat_log(quat_mul(conjugate(rest), quat_at(qpos, at.qposadr)))
        return qfrc.at[ds(at.dofadr, 3)].set(-stiffness(at.joint, unit(twist)[1]) * twist)

    qfrc = jnp.zeros(tree.nv, qpos.dtype)
    if not tree.enabled("spring"):
        return qfrc
    qfrc = over(tree.scalar_joints, scalar, qfrc)
    qfrc = over(tree.translations, translation, qfrc)
    return over(tree.rotations, rotation, qfrc)


def damper_forces(system: System, linear: Array, poly: Array, velocity: Array) -> tuple[Array, Array]:
    """The force on each DoF or tendon, and the damping there: minus the force's slope in the velocity."""
    if not system.topology.enabled("damper"):
        return jnp.zeros_like(velocity), jnp.zeros_like(velocity)
    speed = jnp.abs(velocity)
    quadratic, cubic = poly.T
    force = -velocity * (linear + speed * (quadratic + speed * cubic))
    return force, linear + speed * (2 * quadratic + 3 * speed * cubic)

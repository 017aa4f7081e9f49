"""Bias forces (recursive Newton-Euler), springs, dampers, gravity compensation and applied forces."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.quaternions import conjugate, quat_log, quat_mul
from pallas_sim.geometry.vectors import cross, dot, unit
from pallas_sim.kernels import Index, add, get, loop, over, put, put_all
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth.inertia import link_motions, sum_subtrees
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.spatial import cross_motion, cross_wrench, inertia_times


def gravity_of(system: System) -> Array:
    return system.opt.gravity if system.topology.enabled("gravity") else jnp.zeros_like(system.opt.gravity)


def joint_forces(system: System, poses: Poses, wrenches: Array) -> Array:
    """The generalised force of one wrench on the link behind each DoF."""
    totals = sum_subtrees(system.topology, wrenches)

    def project(dof: Index, qfrc: Array) -> Array:
        return put(qfrc, dot(get(poses.motion, dof), get(totals, dof)), dof)

    return loop(0, system.nv, project, lax.empty((system.nv,), wrenches.dtype))


def mass_times(system: System, poses: Poses, links: Array, qacc: Array) -> Array:
    """M qacc, without forming M."""
    motions = link_motions(system.topology, poses, qacc)

    def resist(dof: Index, wrenches: Array) -> Array:
        return put(wrenches, inertia_times(get(links, dof), get(motions, dof + 1)), dof)

    wrenches = loop(0, system.nv, resist, lax.empty((system.nv, 6), qacc.dtype))
    return joint_forces(system, poses, wrenches) + system.dof_armature * qacc


def bias_forces(system: System, poses: Poses, links: Array, qvel: Array) -> Array:
    """The force that holds every joint's acceleration at zero, against gravity and Coriolis forces."""
    tree, dtype = system.topology, qvel.dtype

    # Velocities and accelerations are shifted by one row, to put the world in row 0.
    def descend(dof: Index, carry: tuple[tuple[Array, Array], Array]) -> tuple[tuple[Array, Array], Array]:
        (velocities, accelerations), wrenches = carry
        parent, carrier = get(tree.dof_parentid, dof) + 1, get(tree.dof_carrier, dof) + 1
        own, inertia = get(poses.motion, dof) * get(qvel, dof), get(links, dof)
        velocity = get(velocities, parent) + own
        acceleration = get(accelerations, parent) + cross_motion(get(velocities, carrier), own)
        wrench = inertia_times(inertia, acceleration) + cross_wrench(
            velocity, inertia_times(inertia, velocity)
        )
        return put_all((velocities, accelerations), (velocity, acceleration), dof + 1), put(
            wrenches, wrench, dof
        )

    world = jnp.zeros(6, dtype), jnp.concatenate([jnp.zeros(3, dtype), -gravity_of(system)])
    motions = put_all((lax.empty((tree.nv + 1, 6), dtype), lax.empty((tree.nv + 1, 6), dtype)), world, 0)
    _, wrenches = loop(0, tree.nv, descend, (motions, lax.empty((tree.nv, 6), dtype)))
    return joint_forces(system, poses, wrenches)


def body_forces(system: System, poses: Poses, load: Callable[[Index], Array]) -> Array:
    """The generalised force of `load(body)`: a force and a torque at each centre of mass."""

    def apply(body: Index, dof: Index, wrenches: Array) -> Array:
        force, torque = jnp.split(load(body), 2)
        arm = get(poses.xipos, body) - get(poses.origin, dof)
        return add(wrenches, jnp.concatenate([torque + cross(arm, force), force]), dof)

    wrenches = over(system.topology.moving_bodies, apply, jnp.zeros((system.nv, 6), poses.xpos.dtype))
    return joint_forces(system, poses, wrenches)


def applied_forces(system: System, poses: Poses, xfrc_applied: Array) -> Array:
    return body_forces(system, poses, lambda body: get(xfrc_applied, body))


def gravity_compensation(system: System, poses: Poses) -> Array:
    tree = system.topology
    if not tree.has_passive_forces:
        return jnp.zeros(tree.nv, poses.xpos.dtype)

    def lift(body: Index) -> Array:
        force = -gravity_of(system) * (get(system.body_mass, body) * get(system.body_gravcomp, body))
        return jnp.concatenate([force, jnp.zeros_like(force)])

    return body_forces(system, poses, lift)


def spring_forces(system: System, qpos: Array) -> Array:
    tree = system.topology

    def stiffness(joint: Index, stretch: Array) -> Array:
        quadratic, cubic = get(system.jnt_stiffnesspoly, joint)
        return get(system.jnt_stiffness, joint) + stretch * (quadratic + stretch * cubic)

    def scalar(joint: Index, address: Index, dof: Index, qfrc: Array) -> Array:
        stretch = get(qpos, address) - get(system.qpos_spring, address)
        return put(qfrc, -stiffness(joint, stretch) * stretch, dof)

    def translation(joint: Index, address: Index, dof: Index, qfrc: Array) -> Array:
        stretch = get(qpos, address, size=3) - get(system.qpos_spring, address, size=3)
        return put(qfrc, -stiffness(joint, unit(stretch)[1]) * stretch, dof)

    def rotation(joint: Index, address: Index, dof: Index, qfrc: Array) -> Array:
        rest, quat = get(system.qpos_spring, address, size=4), unit(get(qpos, address, size=4))[0]
        twist = quat_log(quat_mul(conjugate(rest), quat))
        return put(qfrc, -stiffness(joint, unit(twist)[1]) * twist, dof)

    qfrc = jnp.zeros(tree.nv, qpos.dtype)
    if not tree.enabled("spring"):
        return qfrc
    qfrc = over(tree.scalar_joints, scalar, qfrc)
    return over(tree.rotations, rotation, over(tree.translations, translation, qfrc))


def damper_forces(system: System, linear: Array, poly: Array, velocity: Array) -> tuple[Array, Array]:
    """The force on each DoF or tendon, and the damping there: minus the force's slope in the velocity."""
    if not system.topology.enabled("damper"):
        return jnp.zeros_like(velocity), jnp.zeros_like(velocity)
    speed, (quadratic, cubic) = jnp.abs(velocity), poly.T
    force = -velocity * (linear + speed * (quadratic + speed * cubic))
    return force, linear + speed * (2 * quadratic + 3 * speed * cubic)

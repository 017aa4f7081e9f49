"""MuJoCo's frames and spatial vectors that the step has no use for, but that `Data` reports."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.quaternions import conjugate, quat_mul, quat_to_mat, rotate
from pallas_sim.geometry.vectors import cross
from pallas_sim.kernels import Index, Table, empty, loop, over, row, with_row
from pallas_sim.rigid.model.records import Joint
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import BALL, SLIDE, table
from pallas_sim.rigid.model.topology import Topology
from pallas_sim.rigid.smooth.kinematics import Poses, inertial_axes, quat_at
from pallas_sim.rigid.smooth.motion import carried
from pallas_sim.rigid.smooth.spatial import body_inertia, cross_motion


class CenteredMotion(NamedTuple):
    """Spatial vectors about the centre of mass of each child of the world, with all that it carries."""

    cvel: Array  # (nbody, 6)
    cdof: Array  # (nv, 6)
    cdof_dot: Array  # (nv, 6)


def body_axes(system: System, poses: Poses) -> tuple[Array, Array]:
    """xmat and ximat, (nbody, 3, 3) each."""

    def fill(body: Index, axes: tuple[Array, Array]) -> tuple[Array, Array]:
        return with_row(axes, body, (quat_to_mat(poses.xquat[body]), inertial_axes(system, poses, body)))

    shape, dtype = (system.nbody, 3, 3), poses.xpos.dtype
    return loop(0, system.nbody, fill, (empty(shape, dtype), empty(shape, dtype)))


def joint_axes(system: System, poses: Poses, qpos: Array) -> tuple[Array, Array]:
    """xanchor and xaxis, (njnt, 3) each. MuJoCo takes them before the joint itself has moved its body."""
    tree, dtype = system.topology, qpos.dtype

    def anchor_of(joint: Index) -> Array:
        pos, quat = row(poses.joints, joint)
        return poses.in_world(pos + rotate(quat, system.jnt_pos[joint]))

    def scalar(at: Joint, found: tuple[Array, Array]) -> tuple[Array, Array]:
        axis = rotate(poses.joints.quat[at.joint], system.jnt_axis[at.joint])
        slid = jnp.where(tree.jnt_type[at.joint] == SLIDE, qpos[at.qposadr] - system.qpos0[at.qposadr], 0)
        return with_row(found, at.joint, (anchor_of(at.joint) - slid * axis, axis))

    def rotation(at: Joint, found: tuple[Array, Array]) -> tuple[Array, Array]:
        unturned = quat_mul(poses.joints.quat[at.joint], conjugate(quat_at(qpos, at.qposadr)))
        local = system.jnt_axis[at.joint]
        axis = jnp.where(tree.jnt_type[at.joint] == BALL, rotate(unturned, local), local)
        return with_row(found, at.joint, (anchor_of(at.joint), axis))

    shape = (len(tree.jnt_type), 3)
    found = over(tree.scalar_joints, scalar, (empty(shape, dtype), empty(shape, dtype)))
    return over(tree.rotations, rotation, found)


def centered_motion(tree: Topology, poses: Poses, velocities: Array, centers: Array) -> CenteredMotion:
    """From the links' `velocities`, (nv + 1, 6), and the subtrees' `centers` of mass, as `poses` counts."""
    dtype = velocities.dtype
    roots = root_bodies(tree)

    def of_body(body: Index, cvel: Array) -> Array:
        motion = carried(poses, velocities, tree.body_lastdof[body], centers[roots[body]])
        return cvel.at[body].set(jnp.concatenate(motion))

    def of_dof(dof: Index, found: tuple[Array, Array]) -> tuple[Array, Array]:
        arm = centers[roots[tree.dof_bodyid[dof]]] - poses.origin[dof]

        def centered(motion: Array) -> Array:
            return jnp.concatenate([motion[:3], motion[3:] + cross(motion[:3], arm)])

        rate = cross_motion(velocities[tree.dof_carrier[dof] + 1], poses.motion[dof])
        return with_row(found, dof, (centered(poses.motion[dof]), centered(rate)))

    cvel = loop(0, tree.nbody, of_body, empty((tree.nbody, 6), dtype))
    cdof, cdof_dot = loop(0, tree.nv, of_dof, (empty((tree.nv, 6), dtype), empty((tree.nv, 6), dtype)))
    return CenteredMotion(cvel=cvel, cdof=cdof, cdof_dot=cdof_dot)


def centered_inertias(system: System, poses: Poses, centers: Array) -> Array:
    """cinert, (nbody, 10): each body's inertia about the same point as its cvel."""
    roots = root_bodies(system.topology)

    def weigh(body: Index, cinert: Array) -> Array:
        axes, center = inertial_axes(system, poses, body), poses.xipos[body] - centers[roots[body]]
        return cinert.at[body].set(
            body_inertia(system.body_mass[body], system.body_inertia[body], axes, center)
        )

    return loop(1, system.nbody, weigh, empty((system.nbody, 10), centers.dtype).at[0].set(0))


def root_bodies(tree: Topology) -> Table:
    """MuJoCo's body_rootid: for each body, its ancestor that is a child of the world."""
    roots = np.arange(tree.nbody)
    for branch in reversed(list(tree.body_branches)):
        if branch.parent:
            roots[branch.child] = roots[branch.parent]
    return table(roots)

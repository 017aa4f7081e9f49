"""Forward kinematics: where the bodies are, and how each DoF moves them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.quaternions import axis_angle, quat_mul, quat_to_mat, renormalized, rotate
from pallas_sim.geometry.vectors import cross, unit
from pallas_sim.kernels import Index, choose, get, get_all, loop, over, put, put_all
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import HINGE

Pose = tuple[Array, Array]  # positions and quaternions


class Poses(NamedTuple):
    xpos: Array  # (nbody, 3)
    xquat: Array  # (nbody, 4)
    xipos: Array  # (nbody, 3) centres of mass
    # Each tree's spatial vectors are taken about its first body's centre of mass, which keeps lever arms
    # short, and float32 accurate, wherever the tree is.
    origin: Array  # (nv, 3) that point, for each DoF
    motion: Array  # (nv, 6) the motion that a unit velocity of each DoF causes


def kinematics(system: System, qpos: Array, mocap: Pose | None = None) -> Poses:
    """No loop here has a branch or a varying length, so that reverse mode can follow it on any back end."""
    tree, dtype = system.topology, qpos.dtype
    moves, offsets = _joint_moves(system, qpos), _body_offsets(system, mocap)
    Carry = tuple[Pose, Array, Pose]

    def place(body: Index, base: Index, is_offset: Index, joint: Index, carry: Carry) -> Carry:
        bodies, centers, joints = carry
        offset = choose(is_offset != 0, get_all(offsets, body), _identity(dtype))
        pos, quat = _compose(_compose(get_all(bodies, base), offset), get_all(moves, joint))
        quat = renormalized(quat)
        centers = put(centers, pos + rotate(quat, get(system.body_ipos, body)), body)
        return put_all(bodies, (pos, quat), body), centers, put_all(joints, (pos, quat), joint)

    world = _poses(tree.nbody, 0, dtype)
    start = world, world[0], _poses(len(moves[0]), 0, dtype)
    (xpos, xquat), xipos, joints = over(tree.segments, place, start)

    def direct(dof: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        joint, k, turns, in_world = get(tree.dof_axes, dof)
        (pos, quat), origin = get_all(joints, joint), get(xipos, get(tree.dof_rootbody, dof))
        local = jnp.where(
            k < 0, get(system.jnt_axis, joint), (np.arange(3, dtype=np.int32) == k).astype(dtype)
        )
        axis = jnp.where(in_world != 0, local, rotate(quat, local))
        arm = origin - pos - rotate(quat, get(system.jnt_pos, joint))
        motion = jnp.where(turns != 0, axis, 0), jnp.where(turns != 0, cross(axis, arm), axis)
        return put_all(carry, (origin, jnp.concatenate(motion)), dof)

    empty = lax.empty((tree.nv, 3), dtype), lax.empty((tree.nv, 6), dtype)
    return Poses(xpos, xquat, xipos, *loop(0, tree.nv, direct, empty))


def _body_offsets(system: System, mocap: Pose | None) -> Pose:
    """Each body's pose in its parent. Without `mocap`, such bodies stay where the model puts them."""
    if mocap is None:
        return system.body_pos, system.body_quat

    def place(body: Index, k: Index, offsets: Pose) -> Pose:
        return put_all(offsets, (get(mocap[0], k), unit(get(mocap[1], k))[0]), body)

    return over(system.topology.mocap_bodies, place, (system.body_pos, system.body_quat))


def _identity(dtype: np.dtype) -> Pose:
    return jnp.zeros(3, dtype), jnp.array([1, 0, 0, 0], dtype)


def _poses(count: int, identity: int, dtype: np.dtype) -> Pose:
    """Room for `count` poses, of which one is set."""
    return put_all((lax.empty((count, 3), dtype), lax.empty((count, 4), dtype)), _identity(dtype), identity)


def _compose(outer: Pose, inner: Pose) -> Pose:
    return outer[0] + rotate(outer[1], inner[0]), quat_mul(outer[1], inner[1])


def _joint_moves(system: System, qpos: Array) -> Pose:
    """How each joint moves its body, in the body's frame. One more row stands for no joint."""
    tree = system.topology

    def turned(joint: Index, quat: Array) -> Array:
        pivot = get(system.jnt_pos, joint)
        return pivot - rotate(quat, pivot)

    def scalar(joint: Index, address: Index, _: Index, moves: Pose) -> Pose:
        amount, axis = get(qpos, address) - get(system.qpos0, address), get(system.jnt_axis, joint)
        is_hinge = get(tree.jnt_type, joint) == HINGE
        quat = axis_angle(axis, jnp.where(is_hinge, amount, 0))
        return put_all(moves, (jnp.where(is_hinge, turned(joint, quat), axis * amount), quat), joint)

    def rotation(joint: Index, address: Index, _: Index, moves: Pose) -> Pose:
        quat = unit(get(qpos, address, size=4))[0]
        return put_all(moves, (turned(joint, quat), quat), joint)

    def translation(joint: Index, address: Index, _: Index, moves: Pose) -> Pose:
        return put(moves[0], get(qpos, address, size=3), joint), moves[1]

    count = len(tree.jnt_type)
    moves = over(tree.scalar_joints, scalar, _poses(count + 1, count, qpos.dtype))
    return over(tree.translations, translation, over(tree.rotations, rotation, moves))


def attached(poses: Poses, body: Index, local: Pose) -> Pose:
    """The pose in the world of a frame that is fixed to a body."""
    pos, quat = _compose(get_all((poses.xpos, poses.xquat), body), local)
    return pos, renormalized(quat)


def inertial_axes(system: System, poses: Poses, body: Index) -> Array:
    return quat_to_mat(quat_mul(get(poses.xquat, body), renormalized(get(system.body_iquat, body))))


def site_pose(system: System, poses: Poses, site: Index) -> Pose:
    local = get_all((system.site_pos, system.site_quat), site)
    return attached(poses, get(system.topology.site_bodyid, site), local)


def site_frames(system: System, poses: Poses) -> tuple[Array, Array]:
    count, dtype = len(system.site_pos), poses.xpos.dtype

    def place(site: Index, out: tuple[Array, Array]) -> tuple[Array, Array]:
        pos, quat = site_pose(system, poses, site)
        return put_all(out, (pos, quat_to_mat(quat)), site)

    empty = lax.empty((count, 3), dtype), lax.empty((count, 3, 3), dtype)
    return over(np.arange(count, dtype=np.int32), place, empty)


def geom_frame(system: System, poses: Poses, geom: Index) -> tuple[Array, Array]:
    """A geom's position and orientation (3, 3) in the world."""
    local = get_all((system.geom_pos, system.geom_quat), geom)
    pos, quat = attached(poses, get(system.topology.geom_bodyid, geom), local)
    return pos, quat_to_mat(quat)


def geom_frames(system: System, poses: Poses, geoms: np.ndarray) -> tuple[Array, Array]:
    """Positions (ngeom, 3) and orientations (ngeom, 3, 3). Only the rows `geoms` are set."""
    ngeom, dtype = system.topology.ngeom, poses.xpos.dtype
    empty = lax.empty((ngeom, 3), dtype), lax.empty((ngeom, 3, 3), dtype)
    return over(geoms.astype(np.int32), lambda k, out: put_all(out, geom_frame(system, poses, k), k), empty)

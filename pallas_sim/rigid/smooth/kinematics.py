"""Forward kinematics: where the bodies are, and how each DoF moves them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ds

from pallas_sim.geometry.quaternions import UPRIGHT, axis_angle, quat_mul, quat_to_mat, renormalized, rotate
from pallas_sim.geometry.vectors import cross, unit
from pallas_sim.kernels import Index, choose, empty, loop, over, row, with_row
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import HINGE


class Pose(NamedTuple):
    """Of one frame, or with a leading axis of many."""

    pos: Array  # (3,)
    quat: Array  # (4,)


class Poses(NamedTuple):
    xpos: Array  # (nbody, 3)
    xquat: Array  # (nbody, 4)
    xipos: Array  # (nbody, 3) centres of mass
    # Each tree's spatial vectors are taken about its first body's centre of mass, which keeps lever arms
    # short, and float32 accurate, wherever the tree is.
    origin: Array  # (nv, 3) that point, for each DoF
    motion: Array  # (nv, 6) the motion that a unit velocity of each DoF causes

    def of_body(self, body: Index) -> Pose:
        return Pose(pos=self.xpos[body], quat=self.xquat[body])


Mocap = tuple[Array, Array]  # mocap_pos and mocap_quat


class _Placed(NamedTuple):
    bodies: Pose
    centers: Array  # (nbody, 3) of mass
    joints: Pose  # of each joint's body, once that joint has moved it


def kinematics(system: System, qpos: Array, mocap: Mocap | None = None) -> Poses:
    """No loop here has a branch or a varying length, so that reverse mode can follow it on any back end."""
    placed = _place_bodies(system, qpos, mocap)
    origin, motion = _dof_motions(system, placed)
    return Poses(
        xpos=placed.bodies.pos, xquat=placed.bodies.quat, xipos=placed.centers, origin=origin, motion=motion
    )


def _place_bodies(system: System, qpos: Array, mocap: Mocap | None) -> _Placed:
    tree, dtype = system.topology, qpos.dtype
    moves = _joint_moves(system, qpos)
    offsets = _body_offsets(system, mocap)

    def place(body: Index, base: Index, is_offset: Index, joint: Index, placed: _Placed) -> _Placed:
        offset = choose(is_offset != 0, row(offsets, body), identity(dtype))
        pose = _compose(_compose(row(placed.bodies, base), offset), row(moves, joint))
        pose = pose._replace(quat=renormalized(pose.quat))
        center = pose.pos + rotate(pose.quat, system.body_ipos[body])
        return _Placed(
            bodies=with_row(placed.bodies, body, pose),
            centers=placed.centers.at[body].set(center),
            joints=with_row(placed.joints, joint, pose),
        )

    world = _poses(tree.nbody, 0, dtype)
    start = _Placed(bodies=world, centers=world.pos, joints=_poses(len(moves.pos), 0, dtype))
    return over(tree.segments, place, start)


def _dof_motions(system: System, placed: _Placed) -> tuple[Array, Array]:
    """The fields `origin` and `motion` of `Poses`."""
    tree, dtype = system.topology, placed.centers.dtype

    def direct(dof: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        joint, k, turns, in_world = tree.dof_axes[dof]
        pos, quat = row(placed.joints, joint)
        origin = placed.centers[tree.dof_rootbody[dof]]
        local = jnp.where(k < 0, system.jnt_axis[joint], (np.arange(3, dtype=np.int32) == k).astype(dtype))
        axis = jnp.where(in_world != 0, local, rotate(quat, local))
        arm = origin - pos - rotate(quat, system.jnt_pos[joint])
        angular = jnp.where(turns != 0, axis, 0)
        linear = jnp.where(turns != 0, cross(axis, arm), axis)
        return with_row(carry, dof, (origin, jnp.concatenate([angular, linear])))

    return loop(0, tree.nv, direct, (empty((tree.nv, 3), dtype), empty((tree.nv, 6), dtype)))


def _body_offsets(system: System, mocap: Mocap | None) -> Pose:
    """Each body's pose in its parent. Without `mocap`, such bodies stay where the model puts them."""
    offsets = Pose(pos=system.body_pos, quat=system.body_quat)
    if mocap is None:
        return offsets

    def place(body: Index, k: Index, offsets: Pose) -> Pose:
        pos, quat = row(mocap, k)
        return with_row(offsets, body, Pose(pos=pos, quat=unit(quat)[0]))

    return over(system.topology.mocap_bodies, place, offsets)


def identity(dtype: np.dtype) -> Pose:
    return Pose(pos=jnp.zeros(3, dtype), quat=jnp.array(UPRIGHT, dtype))


def empty_poses(count: int, dtype: np.dtype) -> Pose:
    return Pose(pos=empty((count, 3), dtype), quat=empty((count, 4), dtype))


def _poses(count: int, at_rest: int, dtype: np.dtype) -> Pose:
    """Room for `count` poses, of which the one numbered `at_rest` is the identity."""
    return with_row(empty_poses(count, dtype), at_rest, identity(dtype))


def _compose(outer: Pose, inner: Pose) -> Pose:
    return Pose(pos=outer.pos + rotate(outer.quat, inner.pos), quat=quat_mul(outer.quat, inner.quat))


def quat_at(qpos: Array, address: Index) -> Array:
    """The unit quaternion that starts at an address in qpos."""
    return unit(qpos[ds(address, 4)])[0]


def _joint_moves(system: System, qpos: Array) -> Pose:
    """How each joint moves its body, in the body's frame. One more row stands for no joint."""
    tree = system.topology

    def turned(joint: Index, quat: Array) -> Array:
        pivot = system.jnt_pos[joint]
        return pivot - rotate(quat, pivot)

    def scalar(joint: Index, address: Index, _: Index, moves: Pose) -> Pose:
        amount = qpos[address] - system.qpos0[address]
        axis = system.jnt_axis[joint]
        is_hinge = tree.jnt_type[joint] == HINGE
        quat = axis_angle(axis, jnp.where(is_hinge, amount, 0))
        pos = jnp.where(is_hinge, turned(joint, quat), axis * amount)
        return with_row(moves, joint, Pose(pos=pos, quat=quat))

    def rotation(joint: Index, address: Index, _: Index, moves: Pose) -> Pose:
        quat = quat_at(qpos, address)
        return with_row(moves, joint, Pose(pos=turned(joint, quat), quat=quat))

    def translation(joint: Index, address: Index, _: Index, moves: Pose) -> Pose:
        return moves._replace(pos=moves.pos.at[joint].set(qpos[ds(address, 3)]))

    count = len(tree.jnt_type)
    moves = over(tree.scalar_joints, scalar, _poses(count + 1, count, qpos.dtype))
    moves = over(tree.rotations, rotation, moves)
    return over(tree.translations, translation, moves)


def attached(poses: Poses, body: Index, local: Pose) -> Pose:
    """The pose in the world of a frame that is fixed to a body."""
    pose = _compose(poses.of_body(body), Pose(*local))
    return pose._replace(quat=renormalized(pose.quat))


def inertial_axes(system: System, poses: Poses, body: Index) -> Array:
    return quat_to_mat(quat_mul(poses.xquat[body], renormalized(system.body_iquat[body])))


def site_pose(system: System, poses: Poses, site: Index) -> Pose:
    local = Pose(pos=system.site_pos[site], quat=system.site_quat[site])
    return attached(poses, system.topology.site_bodyid[site], local)


def site_frames(system: System, poses: Poses) -> tuple[Array, Array]:
    """Positions (nsite, 3) and orientations (nsite, 3, 3)."""
    count, dtype = len(system.site_pos), poses.xpos.dtype

    def place(site: Index, frames: tuple[Array, Array]) -> tuple[Array, Array]:
        pos, quat = site_pose(system, poses, site)
        return with_row(frames, site, (pos, quat_to_mat(quat)))

    room = empty((count, 3), dtype), empty((count, 3, 3), dtype)
    return over(np.arange(count, dtype=np.int32), place, room)


def geom_frame(system: System, poses: Poses, geom: Index) -> tuple[Array, Array]:
    """A geom's position and orientation (3, 3) in the world."""
    local = Pose(pos=system.geom_pos[geom], quat=system.geom_quat[geom])
    pos, quat = attached(poses, system.topology.geom_bodyid[geom], local)
    return pos, quat_to_mat(quat)


def geom_frames(system: System, poses: Poses, geoms: np.ndarray) -> tuple[Array, Array]:
    """Positions (ngeom, 3) and orientations (ngeom, 3, 3). Only the rows `geoms` are set."""
    ngeom, dtype = system.topology.ngeom, poses.xpos.dtype

    def place(geom: Index, frames: tuple[Array, Array]) -> tuple[Array, Array]:
        return with_row(frames, geom, geom_frame(system, poses, geom))

    return over(geoms.astype(np.int32), place, (empty((ngeom, 3), dtype), empty((ngeom, 3, 3), dtype)))

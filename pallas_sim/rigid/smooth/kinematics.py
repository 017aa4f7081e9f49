"""Forward kinematics: where the bodies are, and how each DoF moves them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ds, lax

from pallas_sim.geometry.quaternions import UPRIGHT, axis_angle, quat_mul, quat_to_mat, renormalized, rotate
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import cross, unit
from pallas_sim.kernels import Index, Records, choose, empty, indexed, loop, over, row, with_row
from pallas_sim.rigid.model.records import Joint, MocapBody, Segment
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import HINGE, SLIDE
from pallas_sim.rigid.model.topology import Topology

_GRID = 2.0  # m between the places that an anchor can have


class Pose(NamedTuple):
    """Of one frame, or with a leading axis of many."""

    pos: Array  # (3,)
    quat: Array  # (4,)


class Poses(NamedTuple):
    """Positions are along the world's axes, but may count from an anchor: see `local_kinematics`."""

    xpos: Array  # (nbody, 3)
    xquat: Array  # (nbody, 4)
    xipos: Array  # (nbody, 3) centres of mass
    # Each tree's spatial vectors are taken about the centre of mass of its first body that turns, which keeps
    # lever arms short, and float32 accurate, wherever the tree is.
    origin: Array  # (nv, 3) that point, for each DoF
    motion: Array  # (nv, 6) the motion that a unit velocity of each DoF causes
    joints: Pose  # (njnt + 1,) of each joint's body, once that joint has moved it

    def of_body(self, body: Index) -> Pose:
        return Pose(pos=self.xpos[body], quat=self.xquat[body])

    def in_world(self, points: Array) -> Array:
        """The same points, (..., 3), counted from the world's origin."""
        return points - jnp.broadcast_to(self.xpos[0], points.shape)


Mocap = tuple[Array, Array]  # mocap_pos and mocap_quat


class _Placed(NamedTuple):
    bodies: Pose
    centers: Array  # (nbody, 3) of mass
    joints: Pose  # of each joint's body, once that joint has moved it


class _Moves(NamedTuple):
    """How each joint moves its body, in the body's frame. One more row stands for no joint."""

    poses: Pose
    remainders: Array | None  # (njnt + 1, 3) what the positions have no digits for


def kinematics(system: System, qpos: Array, mocap: Mocap | None = None) -> Poses:
    """No loop here has a branch or a varying length, so that reverse mode can follow it on any back end."""
    moves = _joint_moves(system, Twofold(qpos))
    return _all_poses(system, moves, _body_offsets(system, mocap), jnp.zeros(3, qpos.dtype))


def local_kinematics(system: System, qpos: Twofold, mocap: Mocap | None = None) -> Poses:
    """`kinematics` with positions that count from an anchor near the robots, so that they keep their digits.

    The world is a body like the others, at minus the anchor, so all that takes differences works unchanged.
    """
    moves = _joint_moves(system, qpos)
    offsets = _body_offsets(system, mocap)
    anchor = _anchor(*lax.stop_gradient((system, moves, offsets)))
    return _all_poses(system, moves, offsets, anchor)


def _all_poses(system: System, moves: _Moves, offsets: Pose, anchor: Array) -> Poses:
    placed = _place_bodies(system, system.topology.segments, moves, offsets, anchor)
    origin, motion = _dof_motions(system, placed)
    return Poses(
        xpos=placed.bodies.pos,
        xquat=placed.bodies.quat,
        xipos=placed.centers,
        origin=origin,
        motion=motion,
        joints=placed.joints,
    )


def _anchor(system: System, moves: _Moves, offsets: Pose) -> Array:
    """The point nearest to the world's origin in the box around all trees, on a coarse grid.

    So no tree is much farther from it than from the origin, even if another has fallen off the table.
    """
    roots = np.unique(system.topology.dof_rootbody)
    zeros = jnp.zeros(3, offsets.pos.dtype)
    segments = _segments_up_to(system.topology, roots)
    centers = _place_bodies(system, segments, moves._replace(remainders=None), offsets, zeros).centers

    def enclose(body: Index, box: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.minimum(box[0], centers[body]), jnp.maximum(box[1], centers[body])

    first = centers[int(roots[0])]
    low, high = over(roots[1:], enclose, (first, first))
    return _GRID * jnp.floor(jnp.clip(zeros, low, high) / _GRID + 0.5)


def _segments_up_to(tree: Topology, bodies: np.ndarray) -> Records[Segment]:
    """The segments that place these bodies and their ancestors."""
    is_needed = np.zeros(tree.nbody, bool)
    is_needed[bodies] = True
    for branch in tree.body_branches:
        is_needed[branch.parent] |= is_needed[branch.child]
    return tree.segments.select(is_needed[tree.segments.columns.body])


def _place_bodies(
    system: System, segments: Records[Segment], moves: _Moves, offsets: Pose, anchor: Array
) -> _Placed:
    tree, dtype = system.topology, anchor.dtype
    has_slides = SLIDE in tree.jnt_type  # a free joint's remainder is along the world's axes already

    def place(segment: Segment, placed: _Placed) -> _Placed:
        body, joint = segment.body, segment.joint
        offset = choose(segment.is_offset != 0, row(offsets, body), identity(dtype))
        at_rest = _compose(row(placed.bodies, segment.base), offset)
        pos, quat = _compose(at_rest, row(moves.poses, joint))
        if moves.remainders is not None:  # the anchor has cancelled the leading digits, which makes room
            remainder = moves.remainders[joint]
            pos += rotate(at_rest.quat, remainder) if has_slides else remainder
        pose = Pose(pos=pos, quat=renormalized(quat))
        center = pos + rotate(pose.quat, system.body_ipos[body])
        return _Placed(
            bodies=with_row(placed.bodies, body, pose),
            centers=placed.centers.at[body].set(center),
            joints=with_row(placed.joints, joint, pose),
        )

    world = with_row(empty_poses(tree.nbody, dtype), 0, identity(dtype)._replace(pos=0 - anchor))
    start = _Placed(bodies=world, centers=world.pos, joints=_poses(len(moves.poses.pos), 0, dtype))
    return over(segments, place, start)


def _dof_motions(system: System, placed: _Placed) -> tuple[Array, Array]:
    """The fields `origin` and `motion` of `Poses`."""
    tree, dtype = system.topology, placed.centers.dtype

    def direct(dof: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        how = tree.dof_axes[dof]
        pos, quat = row(placed.joints, how.joint)
        origin = placed.centers[tree.dof_rootbody[dof]]
        one_hot = (np.arange(3, dtype=np.int32) == how.axis).astype(dtype)
        local = jnp.where(how.axis < 0, system.jnt_axis[how.joint], one_hot)
        axis = jnp.where(how.in_world != 0, local, rotate(quat, local))
        arm = origin - pos - rotate(quat, system.jnt_pos[how.joint])
        angular = jnp.where(how.turns != 0, axis, 0)
        linear = jnp.where(how.turns != 0, cross(axis, arm), axis)
        return with_row(carry, dof, (origin, jnp.concatenate([angular, linear])))

    return loop(0, tree.nv, direct, (empty((tree.nv, 3), dtype), empty((tree.nv, 6), dtype)))


def _body_offsets(system: System, mocap: Mocap | None) -> Pose:
    """Each body's pose in its parent. Without `mocap`, such bodies stay where the model puts them."""
    offsets = Pose(pos=system.body_pos, quat=system.body_quat)
    if mocap is None:
        return offsets

    def place(driven: MocapBody, offsets: Pose) -> Pose:
        pos, quat = row(mocap, driven.mocapid)
        return with_row(offsets, driven.body, Pose(pos=pos, quat=unit(quat)[0]))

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


def _joint_moves(system: System, qpos: Twofold) -> _Moves:
    tree, dtype = system.topology, qpos.high.dtype
    qpos = indexed(qpos)

    def turned(joint: Index, quat: Array) -> Array:
        pivot = system.jnt_pos[joint]
        return pivot - rotate(quat, pivot)

    def scalar(at: Joint, moves: _Moves) -> _Moves:
        amount = row(qpos, at.qposadr) - system.qpos0[at.qposadr]
        axis = system.jnt_axis[at.joint]
        is_hinge = tree.jnt_type[at.joint] == HINGE
        quat = _turn_about(axis, jax.tree.map(lambda part: jnp.where(is_hinge, part, 0), amount))
        pose = Pose(pos=jnp.where(is_hinge, turned(at.joint, quat), axis * amount.high), quat=quat)
        remainder = None if amount.low is None else axis * jnp.where(is_hinge, 0, amount.low)
        return with_row(moves, at.joint, _Moves(poses=pose, remainders=remainder))

    def rotation(at: Joint, moves: _Moves) -> _Moves:
        quat = quat_at(qpos.high, at.qposadr)
        return moves._replace(
            poses=with_row(moves.poses, at.joint, Pose(pos=turned(at.joint, quat), quat=quat))
        )

    def translation(at: Joint, moves: _Moves) -> _Moves:
        pose = Pose(pos=qpos.high[ds(at.qposadr, 3)], quat=moves.poses.quat[at.joint])
        remainder = None if qpos.low is None else qpos.low[ds(at.qposadr, 3)]
        return with_row(moves, at.joint, _Moves(poses=pose, remainders=remainder))

    count = len(tree.jnt_type)
    remainders = None if qpos.low is None else jnp.zeros((count + 1, 3), dtype)
    moves = _Moves(poses=_poses(count + 1, count, dtype), remainders=remainders)
    moves = over(tree.scalar_joints, scalar, moves)
    moves = over(tree.rotations, rotation, moves)
    return over(tree.translations, translation, moves)


def _turn_about(axis: Array, angle: Twofold) -> Array:
    """After many turns the angle's remainder is a visible rotation, though small enough for a series."""
    if angle.low is None:
        return axis_angle(axis, angle.high)
    cos, sin = jnp.cos(angle.high / 2), jnp.sin(angle.high / 2)
    half = angle.low / 2
    small_cos = 1 - half * half / 2
    small_sin = half * (1 - half * half * (1 / 6))
    whole_cos = cos * small_cos - sin * small_sin
    whole_sin = sin * small_cos + cos * small_sin
    return jnp.concatenate([whole_cos[None], whole_sin * axis])


def attached(poses: Poses, body: Index, local: Pose) -> Pose:
    """The pose in the world of a frame that is fixed to a body."""
    pose = _compose(poses.of_body(body), local)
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

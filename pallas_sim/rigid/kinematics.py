"""Forward kinematics: where the bodies are, and how each DoF moves them."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.rigid.loops import Array, Index, get, loop, over, put, put_all
from pallas_sim.rigid.spatial import axis_angle, cross, quat_mul, quat_to_mat, rotate, unit
from pallas_sim.rigid.system import BALL, FREE, HINGE, SLIDE, System


class Poses(NamedTuple):
    xpos: Array  # (nbody, 3)
    xquat: Array  # (nbody, 4)
    xipos: Array  # (nbody, 3) centres of mass
    # Each tree's spatial vectors are taken about its first body's centre of mass, which keeps lever arms
    # short, and float32 accurate, wherever the tree is.
    origin: Array  # (nv, 3) that point, for each DoF
    motion: Array  # (nv, 6) the motion that a unit velocity of each DoF causes


class _Walk(NamedTuple):
    """A body's pose as its joints are applied one by one, and the DoFs met so far."""

    pos: Array
    quat: Array
    motion: Array  # (nv, 6) about each DoF's anchor
    anchor: Array  # (nv, 3)


def kinematics(system: System, qpos: Array) -> Poses:
    tree, dtype = system.topology, qpos.dtype

    def place(
        body: Index, carry: tuple[tuple[Array, ...], Array, Array]
    ) -> tuple[tuple[Array, ...], Array, Array]:
        frames, motion, anchor = carry
        parent, first = get(tree.body_parentid, body), get(tree.body_jntadr, body)
        pos, quat = get(frames[0], parent), get(frames[1], parent)
        pos, quat = (
            pos + rotate(quat, get(system.body_pos, body)),
            quat_mul(quat, get(system.body_quat, body)),
        )
        walk = loop(
            first,
            first + get(tree.body_jntnum, body),
            lambda joint, walk: _apply_joint(system, qpos, joint, walk),
            _Walk(pos, quat, motion, anchor),
        )
        # One Newton step towards unit length stops rounding from building up along a chain.
        quat = walk.quat * (1.5 - 0.5 * jnp.sum(walk.quat**2))
        center = walk.pos + rotate(quat, get(system.body_ipos, body))
        return put_all(frames, (walk.pos, quat, center), body), walk.motion, walk.anchor

    world = (jnp.zeros(3, dtype), jnp.array([1, 0, 0, 0], dtype), jnp.zeros(3, dtype))
    frames = put_all(tuple(lax.empty((tree.nbody, len(part)), dtype) for part in world), world, 0)
    dofs = lax.empty((tree.nv, 6), dtype), lax.empty((tree.nv, 3), dtype)
    (xpos, xquat, xipos), motion, anchor = loop(1, tree.nbody, place, (frames, *dofs))

    def shift(dof: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        origin, local = get(xipos, get(tree.dof_rootbody, dof)), get(motion, dof)
        linear = local[3:] + cross(local[:3], origin - get(anchor, dof))
        return put_all(carry, (origin, jnp.concatenate([local[:3], linear])), dof)

    empty = lax.empty((tree.nv, 3), dtype), lax.empty((tree.nv, 6), dtype)
    return Poses(xpos, xquat, xipos, *loop(0, tree.nv, shift, empty))


def _apply_joint(system: System, qpos: Array, joint: Index, walk: _Walk) -> _Walk:
    tree = system.topology
    kinds, which = np.unique(tree.jnt_type, return_inverse=True)
    branches = [lambda walk, kind=kind: _JOINTS[kind](system, qpos, joint, walk) for kind in kinds]
    return lax.switch(get(which.astype(np.int32), joint), branches, walk)


def _record(walk: _Walk, dof: Index, axis: Array, anchor: Array, turns: bool) -> _Walk:
    parts = [axis, jnp.zeros_like(axis)] if turns else [jnp.zeros_like(axis), axis]
    return walk._replace(
        motion=put(walk.motion, jnp.concatenate(parts), dof), anchor=put(walk.anchor, anchor, dof)
    )


def _record_rotation(walk: _Walk, dof: Index, anchor: Array) -> _Walk:
    for k, axis in enumerate(quat_to_mat(walk.quat).T):
        walk = _record(walk, dof + k, axis, anchor, turns=True)
    return walk


def _turn(walk: _Walk, pivot: Array, rotation: Array) -> tuple[_Walk, Array]:
    """Turns the body about `pivot`, a point in its own frame, and says where that point is."""
    anchor, quat = walk.pos + rotate(walk.quat, pivot), quat_mul(walk.quat, rotation)
    return walk._replace(pos=anchor - rotate(quat, pivot), quat=quat), anchor


def _displacement(system: System, qpos: Array, joint: Index) -> Array:
    address = get(system.topology.jnt_qposadr, joint)
    return get(qpos, address) - get(system.qpos0, address)


def _free(system: System, qpos: Array, joint: Index, walk: _Walk) -> _Walk:
    pose = get(qpos, get(system.topology.jnt_qposadr, joint), size=7)
    dof = get(system.topology.jnt_dofadr, joint)
    walk = walk._replace(pos=pose[:3], quat=unit(pose[3:])[0])
    for k, axis in enumerate(jnp.eye(3, dtype=qpos.dtype)):
        walk = _record(walk, dof + k, axis, walk.pos, turns=False)
    return _record_rotation(walk, dof + 3, walk.pos)


def _ball(system: System, qpos: Array, joint: Index, walk: _Walk) -> _Walk:
    rotation = unit(get(qpos, get(system.topology.jnt_qposadr, joint), size=4))[0]
    walk, anchor = _turn(walk, get(system.jnt_pos, joint), rotation)
    return _record_rotation(walk, get(system.topology.jnt_dofadr, joint), anchor)


def _slide(system: System, qpos: Array, joint: Index, walk: _Walk) -> _Walk:
    axis = rotate(walk.quat, get(system.jnt_axis, joint))
    walk = walk._replace(pos=walk.pos + axis * _displacement(system, qpos, joint))
    return _record(walk, get(system.topology.jnt_dofadr, joint), axis, walk.pos, turns=False)


def _hinge(system: System, qpos: Array, joint: Index, walk: _Walk) -> _Walk:
    local = get(system.jnt_axis, joint)
    axis = rotate(walk.quat, local)
    walk, anchor = _turn(
        walk, get(system.jnt_pos, joint), axis_angle(local, _displacement(system, qpos, joint))
    )
    return _record(walk, get(system.topology.jnt_dofadr, joint), axis, anchor, turns=True)


_JOINTS = {FREE: _free, BALL: _ball, SLIDE: _slide, HINGE: _hinge}


def geom_frames(system: System, poses: Poses, geoms: np.ndarray) -> tuple[Array, Array]:
    """World positions (ngeom, 3) and orientations (ngeom, 3, 3). Only the rows `geoms` are set."""
    tree, dtype = system.topology, poses.xpos.dtype

    def place(geom: Index, frames: tuple[Array, Array]) -> tuple[Array, Array]:
        body = get(tree.geom_bodyid, geom)
        quat = get(poses.xquat, body)
        pos = get(poses.xpos, body) + rotate(quat, get(system.geom_pos, geom))
        return put_all(frames, (pos, quat_to_mat(quat_mul(quat, get(system.geom_quat, geom)))), geom)

    empty = lax.empty((tree.ngeom, 3), dtype), lax.empty((tree.ngeom, 3, 3), dtype)
    return over(geoms.astype(np.int32), place, empty)

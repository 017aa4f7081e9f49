"""Builds the constraint rows of one environment: friction loss, joint limits and contacts."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.rigid.collision import Found, contact_frame, pair_table
from pallas_sim.rigid.kinematics import Poses
from pallas_sim.rigid.loops import Array, Index, get, get_all, loop, loop_used, over, put, put_all, when
from pallas_sim.rigid.rows import JointRows, PyramidRows, Rows, pyramid_edges
from pallas_sim.rigid.shapes import Touch
from pallas_sim.rigid.softness import Softness, contact_surface, row_stiffness, softness
from pallas_sim.rigid.spatial import cross, dot, matvec, quat_log, unit
from pallas_sim.rigid.system import TILE, System


class Constraints(NamedTuple):
    """A kind that the model cannot have is None."""

    friction: JointRows | None
    limits: JointRows | None
    contacts: PyramidRows | None  # a slot for each limited ball joint, then one for each contact

    @property
    def kinds(self) -> tuple[Rows, ...]:
        return tuple(rows for rows in self if rows is not None)


def make_constraints(system: System, poses: Poses, found: Found, qpos: Array, qvel: Array) -> Constraints:
    # Decided at run time, so that friction can be given to a model that was loaded without any.
    rubbing = jnp.max(jnp.where(system.dof_frictionloss > 0, np.arange(1, system.nv + 1, dtype=np.int32), 0))
    return Constraints(*joint_rows(system, qpos, qvel, rubbing), pyramids(system, poses, found, qpos, qvel))


def joint_rows(
    system: System, qpos: Array, qvel: Array, rubbing: Index
) -> tuple[JointRows | None, JointRows | None]:
    """Friction loss, for the first `rubbing` DoFs, and limits."""
    tree = system.topology
    return (
        _friction_loss(system, qvel, rubbing) if tree.enabled("constraint", "frictionloss") else None,
        _scalar_limits(system, qpos, qvel) if len(tree.scalar_limits) else None,
    )


def _empty_joint_rows(slots: int, dtype: np.dtype) -> tuple[Array, ...]:
    return tuple(lax.empty(shape, dtype) for shape in ((slots, 1), (slots,), (slots, 2)))


def _friction_loss(system: System, qvel: Array, used: Index) -> JointRows:
    def fill(dof: Index, rows: tuple[Array, ...]) -> tuple[Array, ...]:
        solref, solimp, loss = get_all((system.dof_solref, system.dof_solimp, system.dof_frictionloss), dof)
        soft = softness(system, solref, solimp, jnp.zeros_like(loss))
        stiffness = row_stiffness(soft.compliance, get(system._weights.dof, dof))
        return put_all(
            rows, (-soft.damping * get(qvel, dof, size=1), stiffness, jnp.stack([-loss, loss])), dof
        )

    aref, stiffness, bounds = loop(0, used, fill, _empty_joint_rows(system.nv, qvel.dtype))
    return JointRows(used, aref, stiffness, bounds, None)


def _limit_softness(system: System, joint: Index, violation: Array) -> Softness:
    return softness(system, get(system.jnt_solref, joint), get(system.jnt_solimp, joint), violation)


def _scalar_limits(system: System, qpos: Array, qvel: Array) -> JointRows:
    """Lists the limits that are reached. There is a slot for both ends of every range."""
    table = system.topology.scalar_limits
    ends = np.concatenate([np.insert(table, 0, end, axis=1) for end in (0, 1)])
    Reached = tuple[Array, Array]  # how many, and their rows of `ends`

    def violation(end: Index, joint: Index, address: Index) -> Array:
        past = get(qpos, address) - get(system.jnt_range, joint, end)
        return jnp.where(end == 0, past, -past) - get(system.jnt_margin, joint)

    def test(k: Index, reached: Reached) -> Reached:
        return when(violation(*get(ends, k)[:3]) < 0, lambda r: (r[0] + 1, put(r[1], k, r[0])), reached)

    used, which = loop(0, len(ends), test, (jnp.int32(0), lax.empty((len(ends),), jnp.int32)))

    def fill(slot: Index, rows: tuple[Array, ...]) -> tuple[Array, ...]:
        end, joint, address, dof = get(ends, get(which, slot))
        soft = _limit_softness(system, joint, violation(end, joint, address))
        aref = jnp.where(end == 0, soft.push, -soft.push) - soft.damping * get(qvel, dof, size=1)
        most = jnp.finfo(qpos.dtype).max
        bounds = jnp.where(end == 0, jnp.array([0, most], qpos.dtype), jnp.array([-most, 0], qpos.dtype))
        stiffness = row_stiffness(soft.compliance, get(system._weights.dof, dof))
        return put_all(rows, (aref, stiffness, bounds, dof), slot)

    empty = (*_empty_joint_rows(len(ends), qpos.dtype), lax.empty((len(ends),), jnp.int32))
    return JointRows(used, *loop_used(used, len(ends), fill, empty))


def pyramids(system: System, poses: Poses, found: Found, qpos: Array, qvel: Array) -> PyramidRows | None:
    tree, dtype = system.topology, qpos.dtype
    if not (tree.pairs or len(tree.ball_limits)):
        return None
    balls, n = len(tree.ball_limits), tree.padded_nv
    slots = balls + len(found.pair)
    aref, stiffness, jacobian = (lax.empty(shape, dtype) for shape in ((slots, 4), (slots,), (slots, n, 3)))
    rows = PyramidRows(
        balls + found.kept, aref, stiffness, jacobian, lax.empty((slots, n // TILE), jnp.int32)
    )
    rows = over(numbered(tree.ball_limits), functools.partial(_ball_limit, system, qpos, qvel), rows)
    if tree.pairs:
        rows = loop(0, found.kept, functools.partial(_contact, system, poses, found, qvel), rows)
    return rows


def numbered(table: np.ndarray) -> np.ndarray:
    return np.insert(table, 0, np.arange(len(table)), axis=1)


def _finish(rows: PyramidRows, slot: Index, soft: Softness, velocity: Array, stiffness: Array) -> PyramidRows:
    aref = soft.reference(pyramid_edges(velocity))
    return rows._replace(aref=put(rows.aref, aref, slot), stiffness=put(rows.stiffness, stiffness, slot))


def ball_limit_terms(
    system: System, qpos: Array, joint: Index, address: Index, dof: Index
) -> tuple[Softness, Array, Array]:
    """The softness, the stiffness of each of four equal rows, and the axis of the joint's rotation."""
    axis, angle = unit(quat_log(unit(get(qpos, address, size=4))[0]))
    violation = jnp.max(get(system.jnt_range, joint)) - angle - get(system.jnt_margin, joint)
    soft = _limit_softness(system, joint, violation)
    stiffness = jnp.where(violation < 0, row_stiffness(soft.compliance, get(system._weights.dof, dof)) / 4, 0)
    return soft, stiffness, axis


def _ball_limit(
    system: System,
    qpos: Array,
    qvel: Array,
    slot: Index,
    joint: Index,
    address: Index,
    dof: Index,
    rows: PyramidRows,
) -> PyramidRows:
    """A limit on a ball joint's angle is a frictionless contact whose Jacobian is the axis of rotation."""
    soft, stiffness, axis = ball_limit_terms(system, qpos, joint, address, dof)
    normal = jnp.array([1, 0, 0], qpos.dtype)
    jacobian = put(rows.jacobian, jnp.zeros(rows.jacobian.shape[1:], qpos.dtype), slot)
    jacobian = put(jacobian, -axis[:, None] * normal[None, :], slot, dof)
    starts = np.arange(0, system.topology.padded_nv, TILE, dtype=np.int32)
    touches = put(rows.touches, (starts < dof + 3) & (starts + TILE > dof), slot)
    velocity = -dot(axis, get(qvel, dof, size=3)) * normal
    return _finish(rows._replace(jacobian=jacobian, touches=touches), slot, soft, velocity, stiffness)


def _contact(
    system: System, poses: Poses, found: Found, qvel: Array, k: Index, rows: PyramidRows
) -> PyramidRows:
    slot = k + len(system.topology.ball_limits)
    soft, stiffness, point = contact_terms(system, get(found.pair, k), get_all(found.touch, k))
    rows, velocity = _fill_jacobian(system, poses, qvel, point, slot, rows)
    return _finish(rows, slot, soft, velocity, stiffness)


class Point(NamedTuple):
    """Where, and along what, the motion of one body relative to another is measured."""

    pos: Array
    directions: Array  # (3, 3), one a row
    chains: tuple[Index, Index]  # the last DoF of each body


def contact_terms(system: System, pair: Index, touch: Touch) -> tuple[Softness, Array, Point]:
    """The softness and the stiffness of a contact's rows, and where they act."""
    tree = system.topology
    a, b, explicit = get(pair_table(tree), pair)
    surface, margin = contact_surface(system, a, b, explicit)
    soft = softness(system, surface.solref, surface.solimp, touch.dist - margin)

    weight_a, weight_b = (get(system._weights.body, get(tree.geom_bodyid, geom)) for geom in (a, b))
    slides, mu2 = surface.condim == 1, surface.friction[0] ** 2
    # MuJoCo softens a pyramid's edges so that together they act like the elliptic cone.
    edge = jnp.where(slides, 4, 2 * mu2 * (1 + mu2) / system.opt.impratio)
    lastdof = tree.body_lastdof[tree.geom_bodyid]
    chains = get(lastdof, a), get(lastdof, b)
    acts = (touch.dist < margin) & (chains[0] != chains[1])  # not in the gap, nor within one rigid link
    stiffness = jnp.where(acts, row_stiffness(soft.compliance * edge, weight_a + weight_b), 0)
    return soft, stiffness, Point(touch.pos, contact_frame(touch) * surface.scale[:, None], chains)


def _fill_jacobian(
    system: System, poses: Poses, qvel: Array, point: Point, slot: Index, rows: PyramidRows
) -> tuple[PyramidRows, Array]:
    """Also returns the Jacobian times qvel."""
    tree = system.topology
    Carry = tuple[Array, Array, Array]

    def fill_dof(dof: Index, carry: Carry) -> Carry:
        jacobian, velocity, in_play = carry
        # A DoF moves a body whose last DoF is among its descendants: a range test, so no gathers.
        first, second = ((dof <= last) & (last < get(tree.dof_end, dof)) for last in point.chains)
        motion = get(poses.motion, dof)
        column = matvec(point.directions, motion[3:] + cross(motion[:3], point.pos - get(poses.origin, dof)))
        column = column * (second.astype(qvel.dtype) - first.astype(qvel.dtype))
        return (
            put(jacobian, column, slot, dof),
            velocity + column * get(qvel, dof),
            in_play | (first != second),
        )

    def fill_tile(tile: Index, carry: Carry) -> Carry:
        jacobian, velocity, touches = carry
        stop = jnp.minimum((tile + 1) * TILE, tree.nv)
        jacobian, velocity, in_play = loop(tile * TILE, stop, fill_dof, (jacobian, velocity, jnp.bool(False)))
        return jacobian, velocity, put(touches, in_play, slot, tile)

    start = rows.jacobian, jnp.zeros(3, qvel.dtype), rows.touches
    jacobian, velocity, touches = loop(0, tree.padded_nv // TILE, fill_tile, start)
    if tree.padded_nv > tree.nv:
        jacobian = put(jacobian, jnp.zeros((tree.padded_nv - tree.nv, 3)), slot, tree.nv)
    return rows._replace(jacobian=jacobian, touches=touches), velocity

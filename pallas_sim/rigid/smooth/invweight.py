"""The constants that MuJoCo's `mj_setConst` derives: chiefly, how easily each part accelerates at qpos0.

Articulated-body inertias pass up the tree and inverse inertias down it, so the cost is linear in nv.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.quaternions import conjugate, quat_mul, rotate
from pallas_sim.geometry.vectors import TINY, dot, unit
from pallas_sim.kernels import Index, add, choose, get, get_all, loop, loop_down, over, put, put_all
from pallas_sim.rigid.model.system import System, Weights
from pallas_sim.rigid.smooth import sparse_jacobian
from pallas_sim.rigid.smooth.inertia import link_inertias
from pallas_sim.rigid.smooth.kinematics import Poses, kinematics
from pallas_sim.rigid.smooth.tendons import measure_tendons

# A symmetric 6 x 6 matrix is kept as its six rows, so that each is small enough to stay in registers.
Rows = list[Array]

# The leaves that the weights depend on.
SOURCES = [
    "qpos0",
    "body_pos",
    "body_quat",
    "body_ipos",
    "body_iquat",
    "body_mass",
    "body_inertia",
    "jnt_pos",
]
SOURCES += ["jnt_axis", "dof_armature", "site_pos", "site_quat", "wrap_prm", "eq_data"]


def inverse_weights(qpos0: Array, system: System) -> Weights:
    tree, poses = system.topology, kinematics(system, qpos0)
    responses, diagonal = _responses(system, poses, _articulate(system, poses))

    def weigh_turning(body: Index, dof: Index, weights: Array) -> Array:
        return put(weights, sum(get(responses, dof + 1, k, k) for k in range(3)) / 3, body)

    def weigh(body: Index, dof: Index, weights: Array) -> Array:
        response = _rows(responses, dof + 1)
        probes = jnp.concatenate(
            [_skew(get(poses.origin, dof) - get(poses.xipos, body)), _eye(qpos0)], axis=1
        )
        return put(weights, sum(dot(probe, _times(response, probe)) for probe in probes) / 3, body)

    bodies = over(tree.moving_bodies, weigh, jnp.zeros(tree.nbody, qpos0.dtype))

    def share(_: Index, address: Index, dof: Index, weights: Array) -> Array:
        return put(weights, jnp.full(3, jnp.sum(get(weights, dof, size=3)) / 3), dof)

    dofs = over(np.concatenate([tree.translations, tree.rotations]), share, diagonal)

    def by_mass_alone(dof: Index, body: Index, weights: Weights) -> Weights:
        inverse = 1 / jnp.maximum(get(system.body_mass, body), TINY)
        return Weights(put(weights.body, inverse, body), put(weights.dof, inverse, dof))

    owners = np.column_stack([np.arange(tree.nv, dtype=np.int32), tree.dof_bodyid])
    weights = over(owners[tree.body_simple[tree.dof_bodyid] == 2], by_mass_alone, Weights(bodies, dofs))
    if tree.lines is not None and len(tree.lines.welds):
        weights = weights._replace(turning=over(tree.moving_bodies, weigh_turning, jnp.zeros_like(bodies)))
    if len(system.eq_data):
        weights = weights._replace(eq_data=_equality_data(system, poses).reshape(-1))
    return _with_tendons(system, poses, qpos0, weights)


def _equality_data(system: System, poses: Poses) -> Array:
    """An equality between bodies holds at qpos0, unless its relative pose or second anchor was given."""

    def complete(eq: Index, is_weld: Index, a: Index, b: Index, data: Array) -> Array:
        row = get(system.eq_data, eq)
        owner, other = choose(is_weld != 0, (b, a), (a, b))
        anchor = get(poses.xpos, owner) + rotate(get(poses.xquat, owner), row[:3])
        seen = rotate(conjugate(get(poses.xquat, other)), anchor - get(poses.xpos, other))
        derived = jnp.concatenate([seen, quat_mul(conjugate(get(poses.xquat, a)), get(poses.xquat, b))])
        given = jnp.concatenate([row[3:6], unit(row[6:10])[0]])
        is_given = (row[11] < 0) | ((is_weld != 0) & (row[11] == 0))
        return put(data, jnp.where(is_given, given, derived), eq, 3)

    return over(system.topology.eq_anchors, complete, system.eq_data)


def _with_tendons(system: System, poses: Poses, qpos0: Array, weights: Weights) -> Weights:
    """A tendon's weight is J M^-1 J^T. The articulated bodies give that as a sum of squares."""
    tree, zeros = system.topology, jnp.zeros(system.nv, qpos0.dtype)
    tendons = measure_tendons(system, poses, qpos0, zeros)
    if tendons is None or tree.tendons is None:
        return weights
    pattern, articulated = tree.tendons.pattern, _articulate(system, poses)

    def weigh(tendon: Index, found: Array) -> Array:
        pull = put(jnp.zeros_like(tendons.length), 1, tendon)
        qfrc = sparse_jacobian.add_forces(pattern, tendons.jacobian, pull, zeros)

        def pass_up(dof: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            (reaction, inverse), (total, passed) = get_all(articulated, dof), carry
            wrench = get(passed, dof + 1)
            left = get(qfrc, dof) - dot(get(poses.motion, dof), wrench)
            return total + inverse * left**2, add(
                passed, wrench + reaction * left, get(tree.dof_parentid, dof) + 1
            )

        start = jnp.zeros((), qpos0.dtype), jnp.zeros((tree.nv + 1, 6), qpos0.dtype)
        return put(found, loop_down(tree.nv, pass_up, start)[0], tendon)

    found = loop(0, pattern.rows, weigh, jnp.zeros_like(tendons.length))
    return weights._replace(tendon=found, tendon_length=tendons.length)


def with_actuator_shares(system: System) -> System:
    """Adds the actuators' armature and damping, seen through their gears, to what they drive."""
    if system.actuator_armature is None:
        return system
    changes = {}
    for field in ("dof_armature", "dof_damping", "dof_dampingpoly", "tendon_damping", "tendon_dampingpoly"):
        target, _, name = field.partition("_")
        actuators, driven = system.topology.reflections[target].T
        own, share = getattr(system, field), getattr(system, f"actuator_{name}")
        if name != "dampingpoly":
            own, share = own[..., None], share[..., None]
        added = jnp.multiply(*jnp.broadcast_arrays(system.actuator_gear[..., :1] ** 2, share))
        own = jnp.broadcast_to(own, jnp.broadcast_shapes(own.shape[:-2], added.shape[:-2]) + own.shape[-2:])
        total = own.at[..., driven, :].add(added[..., actuators, :])
        changes[field] = total if name == "dampingpoly" else total[..., 0]
    return system.replace(**changes)


def _eye(like: Array) -> Array:
    return jnp.eye(3, dtype=like.dtype)


def _skew(vector: Array) -> Array:
    (x, y, z), zero = vector, jnp.zeros((), vector.dtype)
    return jnp.array([[zero, -z, y], [z, zero, -x], [-y, x, zero]])


def _rows(matrices: Array, index: Index) -> Rows:
    return [get(matrices, index, k) for k in range(6)]


def _times(rows: Rows, vector: Array) -> Array:
    return jnp.stack([dot(row, vector) for row in rows])


def _spatial_matrix(inertia: Array) -> Rows:
    xx, yy, zz, xy, xz, yz = inertia[:6]
    turning, moment = jnp.array([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]]), _skew(inertia[6:9])
    pairs = *zip(turning, moment), *zip(-moment, inertia[9] * _eye(inertia))
    return [jnp.concatenate(pair) for pair in pairs]


def _articulate(system: System, poses: Poses) -> tuple[Array, Array]:
    """For each DoF with motion S and articulated inertia I: I S / d and 1 / d, where d is its own inertia."""
    tree, links, dtype = system.topology, link_inertias(system, poses), poses.xpos.dtype
    Carry = tuple[Array, tuple[Array, Array]]

    def eliminate(dof: Index, carry: Carry) -> Carry:
        passed, found = carry
        rows = [a + b for a, b in zip(_rows(passed, dof + 1), _spatial_matrix(get(links, dof)))]
        momentum = _times(rows, get(poses.motion, dof))
        inverse = 1 / jnp.maximum(dot(momentum, get(poses.motion, dof)) + get(system.dof_armature, dof), TINY)
        for k, (row, factor) in enumerate(zip(rows, momentum * inverse)):
            passed = add(passed, row - factor * momentum, get(tree.dof_parentid, dof) + 1, k)
        return passed, put_all(found, (momentum * inverse, inverse), dof)

    empty = lax.empty((tree.nv, 6), dtype), lax.empty((tree.nv,), dtype)
    return loop_down(tree.nv, eliminate, (jnp.zeros((tree.nv + 1, 6, 6), dtype), empty))[1]


def _responses(system: System, poses: Poses, articulated: tuple[Array, Array]) -> tuple[Array, Array]:
    """The inverse inertia of the world and then of each link, and the diagonal of the inverse mass matrix."""
    tree, dtype = system.topology, poses.xpos.dtype

    def descend(dof: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        responses, diagonal = carry
        (reaction, inverse), motion = get_all(articulated, dof), get(poses.motion, dof)
        rows = _rows(responses, get(tree.dof_parentid, dof) + 1)
        recoil = _times(rows, reaction)
        own = inverse + dot(reaction, recoil)
        for k, (row, along, back) in enumerate(zip(rows, motion, recoil)):
            responses = put(responses, row + along * (own * motion - recoil) - back * motion, dof + 1, k)
        return responses, put(diagonal, own, dof)

    return loop(0, tree.nv, descend, (jnp.zeros((tree.nv + 1, 6, 6), dtype), lax.empty((tree.nv,), dtype)))

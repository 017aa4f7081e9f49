"""The constants that MuJoCo's `mj_setConst` derives: chiefly, how easily each part accelerates at qpos0.

Articulated-body inertias pass up the tree and inverse inertias down it, so the cost is linear in nv. Tendon
armature belongs to no body, so a model that has some solves with its mass matrix instead.
"""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ds, lax

from pallas_sim.geometry.quaternions import conjugate, quat_mul, rotate
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import TINY, dot, unit
from pallas_sim.kernels import (
    Index,
    choose,
    empty,
    indexed,
    loop,
    loop_down,
    over,
    over_numbered,
    plain,
    row,
    with_row,
)
from pallas_sim.rigid.model.records import BodyEquality, Entry, Joint, MovingBody
from pallas_sim.rigid.model.system import System, Weights
from pallas_sim.rigid.model.tables import table
from pallas_sim.rigid.smooth.forces import mass_times
from pallas_sim.rigid.smooth.inertia import (
    Factor,
    back_solve,
    factorize,
    link_inertias,
    link_motions,
    sparse_mass,
)
from pallas_sim.rigid.smooth.kinematics import Poses, local_kinematics
from pallas_sim.rigid.smooth.tendons import measure_tendons

# A symmetric 6 x 6 matrix is kept as its six rows, so that each is small enough to stay in registers.
Matrix = list[Array]

# The leaves that the weights depend on.
_SOURCES = (
    "qpos0",
    "body_pos",
    "body_quat",
    "body_ipos",
    "body_iquat",
    "body_mass",
    "body_inertia",
    "jnt_pos",
    "jnt_axis",
    "dof_armature",
    "site_pos",
    "site_quat",
    "wrap_prm",
    "tendon_armature",
    "eq_data",
)


def sources_of(system: System) -> tuple[str, ...]:
    """Geoms count only if tendons wrap around some, so that elsewhere their sizes may vary for free."""
    tendons = system.topology.tendons
    return _SOURCES + (("geom_pos", "geom_quat", "geom_size") if tendons and len(tendons.wraps) else ())


class _Articulated(NamedTuple):
    """For each DoF, with its motion S, its articulated inertia I, and its own inertia d = S^T I S."""

    reaction: Array  # (nv, 6) I S / d
    inverse: Array  # (nv,) 1 / d


class _ByArticulation(NamedTuple):
    system: System
    poses: Poses
    articulated: _Articulated

    @classmethod
    def of(cls, system: System, poses: Poses) -> "_ByArticulation":
        return cls(system=system, poses=poses, articulated=_articulate(system, poses))

    def of_dof(self, dof: Index, above: Matrix) -> tuple[Array, Array]:
        """For a unit force on a DoF: its acceleration, and minus that of the link above it."""
        reaction = self.articulated.reaction[dof]
        recoil = _times(above, reaction)
        return self.articulated.inverse[dof] + dot(reaction, recoil), recoil

    def along(self, qfrc: Array) -> Array:
        """qfrc^T M^-1 qfrc, as a sum of squares."""
        tree = self.system.topology

        def pass_up(dof: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            total, passed = carry
            own = row(self.articulated, dof)
            wrench = passed[dof + 1]
            left = qfrc[dof] - dot(self.poses.motion[dof], wrench)
            passed = passed.at[tree.dof_parentid[dof] + 1].add(wrench + own.reaction * left)
            return total + own.inverse * left**2, passed

        return loop_down(
            tree.nv, pass_up, (jnp.zeros((), qfrc.dtype), jnp.zeros((tree.nv + 1, 6), qfrc.dtype))
        )[0]


class _ByFactor(NamedTuple):
    """The same two methods, with one solve for each call."""

    system: System
    poses: Poses
    links: Array
    factor: Factor  # held fixed

    @classmethod
    def of(cls, system: System, poses: Poses) -> "_ByFactor":
        links = link_inertias(system, poses)
        mass = sparse_mass(*lax.stop_gradient((system, poses, links)))
        return cls(system=system, poses=poses, links=links, factor=factorize(system.topology, mass))

    def _solve(self, qfrc: Array) -> Array:
        return lax.custom_linear_solve(
            lambda qacc: plain(mass_times(self.system, self.poses, self.links, qacc)),
            plain(qfrc),
            solve=lambda _, b: plain(back_solve(self.system.topology, self.factor, b)),
            symmetric=True,
        )

    def of_dof(self, dof: Index, above: Matrix) -> tuple[Array, Array]:
        tree = self.system.topology
        qacc = indexed(self._solve(indexed(jnp.zeros(tree.nv, self.links.dtype)).at[dof].set(1)))
        return qacc[dof], -link_motions(tree, self.poses, qacc)[tree.dof_parentid[dof] + 1]

    def along(self, qfrc: Array) -> Array:
        return jnp.sum(qfrc * self._solve(qfrc))


_Mobility = _ByArticulation | _ByFactor


def inverse_weights(qpos0: Array, system: System) -> Weights:
    tree, dtype = system.topology, qpos0.dtype
    poses = local_kinematics(system, Twofold(qpos0))
    mobility = (_ByArticulation if system.tendon_armature is None else _ByFactor).of(system, poses)
    responses, diagonal = _responses(system, poses, mobility)

    def weigh_sliding(moving: MovingBody, weights: Array) -> Array:
        response = _matrix(responses, moving.lastdof + 1)
        arm = poses.origin[moving.lastdof] - poses.xipos[moving.body]
        probes = jnp.concatenate([_skew(arm), jnp.eye(3, dtype=dtype)], axis=1)
        return weights.at[moving.body].set(sum(dot(probe, _times(response, probe)) for probe in probes) / 3)

    def weigh_turning(moving: MovingBody, weights: Array) -> Array:
        return weights.at[moving.body].set(sum(responses[moving.lastdof + 1, k, k] for k in range(3)) / 3)

    def average(at: Joint, weights: Array) -> Array:
        dofs = ds(at.dofadr, 3)
        return weights.at[dofs].set(jnp.sum(weights[dofs]) / 3)

    def by_mass_alone(dof: Index, weights: Weights) -> Weights:
        body = tree.dof_bodyid[dof]
        inverse = 1 / jnp.maximum(system.body_mass[body], TINY)
        return Weights(body=weights.body.at[body].set(inverse), dof=weights.dof.at[dof].set(inverse))

    weights = Weights(
        body=over(tree.moving_bodies, weigh_sliding, jnp.zeros(tree.nbody, dtype)),
        dof=over(tree.translations + tree.rotations, average, diagonal),
    )
    weights = over(table(np.flatnonzero(tree.body_simple[tree.dof_bodyid] == 2)), by_mass_alone, weights)
    if tree.sparse_rows is not None and len(tree.sparse_rows.welds):
        turning = over(tree.moving_bodies, weigh_turning, jnp.zeros(tree.nbody, dtype))
        weights = weights._replace(turning=turning)
    if len(system.eq_data):
        weights = weights._replace(eq_data=_equality_data(system, poses).reshape(-1))
    return _with_tendons(system, poses, qpos0, mobility, weights)


def _equality_data(system: System, poses: Poses) -> Array:
    """An equality between bodies holds at qpos0, unless its relative pose or second anchor was given."""

    def complete(equality: BodyEquality, completed: Array) -> Array:
        data = system.eq_data[equality.eq]
        a, b = equality.body1, equality.body2
        is_weld = equality.is_weld != 0
        owner, other = map(poses.of_body, choose(is_weld, (b, a), (a, b)))
        anchor = owner.pos + rotate(owner.quat, data[:3])
        seen = rotate(conjugate(other.quat), anchor - other.pos)
        derived = jnp.concatenate([seen, quat_mul(conjugate(poses.xquat[a]), poses.xquat[b])])
        given = jnp.concatenate([data[3:6], unit(data[6:10])[0]])
        is_given = (data[11] < 0) | (is_weld & (data[11] == 0))
        return completed.at[equality.eq, ds(3, 7)].set(jnp.where(is_given, given, derived))

    return over(system.topology.body_equalities, complete, system.eq_data)


def _with_tendons(
    system: System, poses: Poses, qpos0: Array, mobility: _Mobility, weights: Weights
) -> Weights:
    """A tendon's weight is J M^-1 J^T."""
    tree = system.topology
    tendons = measure_tendons(system, poses, qpos0, jnp.zeros(tree.nv, qpos0.dtype))
    if tendons is None or tree.tendons is None:
        return weights
    pattern = tree.tendons.pattern

    def spread(k: Index, entry: Entry, dense: Array) -> Array:
        return dense.at[entry.row, entry.dof].set(tendons.jacobian[k])

    dense = over_numbered(pattern.entries, spread, jnp.zeros((pattern.rows, tree.nv), qpos0.dtype))

    def weigh(tendon: Index, known: Array) -> Array:
        return known.at[tendon].set(mobility.along(indexed(dense[tendon])))

    of_tendons = loop(0, pattern.rows, weigh, jnp.zeros_like(tendons.length))
    return weights._replace(tendon=of_tendons, tendon_length=tendons.length)


def with_actuator_shares(system: System) -> System:
    """Adds the actuators' armature and damping, seen through their gears, to what they drive."""
    if system.actuator_armature is None:
        return system
    changes = {}
    for target, name in itertools.product(("dof", "tendon"), ("armature", "damping", "dampingpoly")):
        field, reflections = f"{target}_{name}", system.topology.reflections[target].columns
        own, share = getattr(system, field), getattr(system, f"actuator_{name}")
        if own is None:
            continue
        if name != "dampingpoly":
            own, share = own[..., None], share[..., None]
        added = jnp.multiply(*jnp.broadcast_arrays(system.actuator_gear[..., :1] ** 2, share))
        own = jnp.broadcast_to(own, jnp.broadcast_shapes(own.shape[:-2], added.shape[:-2]) + own.shape[-2:])
        total = own.at[..., reflections.driven, :].add(added[..., reflections.actuator, :])
        changes[field] = total if name == "dampingpoly" else total[..., 0]
    return system.replace(**changes)


def _skew(vector: Array) -> Array:
    x, y, z = vector
    zero = jnp.zeros((), vector.dtype)
    return jnp.array([[zero, -z, y], [z, zero, -x], [-y, x, zero]])


def _matrix(matrices: Array, index: Index) -> Matrix:
    return [matrices[index, k] for k in range(6)]


def _times(matrix: Matrix, vector: Array) -> Array:
    return jnp.stack([dot(entries, vector) for entries in matrix])


def _spatial_matrix(inertia: Array) -> Matrix:
    xx, yy, zz, xy, xz, yz = inertia[:6]
    turning = jnp.array([[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]])
    moment = _skew(inertia[6:9])
    sliding = inertia[9] * jnp.eye(3, dtype=inertia.dtype)
    return [jnp.concatenate(halves) for halves in (*zip(turning, moment), *zip(-moment, sliding))]


def _articulate(system: System, poses: Poses) -> _Articulated:
    tree, dtype = system.topology, poses.xpos.dtype
    links = link_inertias(system, poses)

    def eliminate(dof: Index, carry: tuple[Array, _Articulated]) -> tuple[Array, _Articulated]:
        passed, articulated = carry
        inertia = [a + b for a, b in zip(_matrix(passed, dof + 1), _spatial_matrix(links[dof]))]
        momentum = _times(inertia, poses.motion[dof])
        inverse = 1 / jnp.maximum(dot(momentum, poses.motion[dof]) + system.dof_armature[dof], TINY)
        own = _Articulated(reaction=momentum * inverse, inverse=inverse)
        for k, (entries, factor) in enumerate(zip(inertia, own.reaction)):
            passed = passed.at[tree.dof_parentid[dof] + 1, k].add(entries - factor * momentum)
        return passed, with_row(articulated, dof, own)

    room = _Articulated(reaction=empty((tree.nv, 6), dtype), inverse=empty((tree.nv,), dtype))
    return loop_down(tree.nv, eliminate, (jnp.zeros((tree.nv + 1, 6, 6), dtype), room))[1]


def _responses(system: System, poses: Poses, mobility: _Mobility) -> tuple[Array, Array]:
    """The inverse inertia of the world and then of each link, and the diagonal of the inverse mass matrix."""
    tree, dtype = system.topology, poses.xpos.dtype

    def descend(dof: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        responses, diagonal = carry
        motion = poses.motion[dof]
        above = _matrix(responses, tree.dof_parentid[dof] + 1)
        own, recoil = mobility.of_dof(dof, above)
        for k, (entries, along, back) in enumerate(zip(above, motion, recoil)):
            responses = responses.at[dof + 1, k].set(
                entries + along * (own * motion - recoil) - back * motion
            )
        return responses, diagonal.at[dof].set(own)

    return loop(0, tree.nv, descend, (jnp.zeros((tree.nv + 1, 6, 6), dtype), empty((tree.nv,), dtype)))

"""The constraint rows with a sparse Jacobian: equalities, tendons' friction and limits, ball joints' limits.

Every row has a slot of its own. One that does not act has no stiffness.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.quaternions import UPRIGHT, conjugate, quat_log, quat_mul
from pallas_sim.geometry.vectors import cross, dot, unit
from pallas_sim.kernels import Index, choose, empty, indexed, over, with_row
from pallas_sim.rigid.constraints.costs import Bounded
from pallas_sim.rigid.constraints.impedance import Softness, row_stiffness, softness
from pallas_sim.rigid.constraints.rows import SparseRows
from pallas_sim.rigid.model.records import BallLimit, Coupler, Joining, TendonFriction, TendonLimit
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth import sparse_jacobian
from pallas_sim.rigid.smooth.kinematics import Pose, Poses, attached, quat_at
from pallas_sim.rigid.smooth.motion import LinkRates, carried, link_rates, point_acceleration
from pallas_sim.rigid.smooth.tendons import Tendons


class Terms(NamedTuple):
    """What the rows are made from. Each field leads with the rows."""

    violation: Array  # only of limits
    push: Array
    damping: Array
    laws: Bounded
    factors: Array  # (3,) for `sparse_jacobian.assemble`
    loads: Array  # (2, 3, 3) likewise

    def with_law(self, row: Index, soft: Softness, law: Bounded) -> "Terms":
        return self._replace(
            push=self.push.at[row].set(soft.push),
            damping=self.damping.at[row].set(soft.damping),
            laws=with_row(self.laws, row, law),
        )

    def with_factors(self, row: Index, *factors: Array | int) -> "Terms":
        padded = jnp.stack([jnp.asarray(x, self.push.dtype) for x in (*factors, 0, 0)[:3]])
        return self._replace(factors=self.factors.at[row].set(padded))

    def with_limit(self, row: Index, soft: Softness, violation: Array, weight: Array) -> "Terms":
        law = Bounded(
            stiffness=jnp.where(violation < 0, row_stiffness(soft.compliance, weight), 0),
            bounds=jnp.array([0, jnp.finfo(weight.dtype).max], weight.dtype),
        )
        return self.with_law(row, soft, law)._replace(violation=self.violation.at[row].set(violation))


class SparseConstraints(NamedTuple):
    rows: SparseRows
    terms: Terms
    velocity: Array  # (rows,)


def sparse_constraints(
    state: State, system: System, poses: Poses, tendons: Tendons | None
) -> SparseConstraints | None:
    tables = system.topology.sparse_rows
    if tables is None:
        return None
    pattern = tables.pattern

    def room(*shape: int) -> Array:
        return empty((pattern.rows, *shape), state.qpos.dtype)

    laws = Bounded(stiffness=room(), bounds=room(2))
    terms = Terms(
        violation=room(), push=room(), damping=room(), laws=laws, factors=room(3), loads=room(2, 3, 3)
    )
    if len(tables.connects) or len(tables.welds):
        join = functools.partial(_join, state, system, poses, link_rates(system.topology, poses, state.qvel))
        terms = over(tables.connects, functools.partial(join, is_weld=False), terms)
        terms = over(tables.welds, functools.partial(join, is_weld=True), terms)
    terms = over(tables.couplers, functools.partial(_couple, state, system, tendons), terms)
    terms = over(tables.frictions, functools.partial(_rub, system), terms)
    if tendons is not None:
        terms = over(tables.tendon_limits, functools.partial(_limit_tendon, system, tendons), terms)
    terms = over(tables.ball_limits, functools.partial(_limit_ball, state, system), terms)

    of_tendons = None if tendons is None else tendons.jacobian
    loads, factors = terms.loads.reshape(-1, 3, 3), terms.factors.reshape(-1)
    values = sparse_jacobian.assemble(pattern, poses, loads, factors, of_tendons)
    velocity = sparse_jacobian.times(pattern, values, state.qvel)
    rows = SparseRows(
        used=pattern.rows,
        aref=(terms.push - terms.damping * velocity)[:, None],
        laws=terms.laws,
        spans=jnp.asarray(np.column_stack([pattern.starts[:-1], pattern.starts[1:]])),
        dofs=jnp.asarray(np.resize(pattern.entries.columns.dof, len(values))),
        values=values,
    )
    return SparseConstraints(rows=indexed(rows), terms=terms, velocity=velocity)


def _equality_softness(system: System, eq: Index, size: Array) -> Softness:
    """That of a unit error, where all the equality's errors together have this size."""
    return softness(system, system.eq_solref[eq], system.eq_solimp[eq], jnp.ones_like(size), size)


def _equality_law(acts: Array, soft: Softness, weight: Array) -> Bounded:
    most = jnp.finfo(weight.dtype).max
    stiffness = jnp.where(acts, row_stiffness(soft.compliance, weight), 0)
    return Bounded(stiffness=stiffness, bounds=jnp.array([-most, most], weight.dtype))


def _anchors(system: System, poses: Poses, joining: Joining, is_weld: bool) -> tuple[Pose, Pose]:
    """The frames in the world that an equality keeps together."""
    assert system._invweight.eq_data is not None
    data = indexed(system._invweight.eq_data.reshape(-1, 12))[joining.eq]
    upright = jnp.array(UPRIGHT, data.dtype)
    if is_weld:
        local = [Pose(pos=data[3:6], quat=data[6:10]), Pose(pos=data[:3], quat=upright)]
    else:
        local = [Pose(pos=data[:3], quat=upright), Pose(pos=data[3:6], quat=upright)]
    if len(system.site_pos):
        sites = jnp.maximum(joining.site1, 0), jnp.maximum(joining.site2, 0)
        given = [Pose(pos=system.site_pos[site], quat=system.site_quat[site]) for site in sites]
        local = choose(joining.site1 >= 0, given, local)
    return attached(poses, joining.body1, local[0]), attached(poses, joining.body2, local[1])


def _join(
    state: State,
    system: System,
    poses: Poses,
    rates: LinkRates,
    joining: Joining,
    terms: Terms,
    *,
    is_weld: bool,
) -> Terms:
    """Three rows hold two points together. A weld has three more, for the quaternion between two frames."""
    a, b = _anchors(system, poses, joining, is_weld)
    last_a, last_b = (system.topology.body_lastdof[body] for body in (joining.body1, joining.body2))
    drift_a = point_acceleration(poses, rates, last_a, a.pos)
    drift_b = point_acceleration(poses, rates, last_b, b.pos)
    axes = list(jnp.eye(3, dtype=a.pos.dtype))
    zero = jnp.zeros_like(a.pos)

    def of_both(weights: Array) -> Array:
        return weights[joining.body1] + weights[joining.body2]

    error = a.pos - b.pos
    drift = drift_a.linear - drift_b.linear
    wrenches = [(zero, axis) for axis in axes]
    weights = [of_both(system._invweight.body)] * 3
    if is_weld:
        scale = system.eq_data[joining.eq, 10]

        def twist(w: Array | int, vector: Array) -> Array:
            between = jnp.concatenate([jnp.full(1, w, zero.dtype), vector])
            return scale * quat_mul(quat_mul(conjugate(b.quat), between), a.quat)[1:]

        spin_a, spin_b = (carried(poses, rates.velocities, last, a.pos).angular for last in (last_a, last_b))
        slip = spin_a - spin_b
        turn = drift_a.angular - drift_b.angular + cross(slip, spin_a + spin_b) / 2
        drift = jnp.concatenate([drift, twist(-dot(slip, slip) / 2, turn) / 2])
        error = jnp.concatenate([error, twist(1, zero)])
        wrenches += [(torque, zero) for torque in jnp.stack([twist(0, axis) / 2 for axis in axes], axis=1)]
        assert system._invweight.turning is not None
        weights += [of_both(system._invweight.turning)] * 3

    soft = _equality_softness(system, joining.eq, unit(error)[1])
    acts = state.eq_active[joining.eq] & (last_a != last_b)
    for k, (wrench, weight) in enumerate(zip(wrenches, weights)):
        row = joining.row + k
        own = soft._replace(push=soft.push * error[k] - drift[k])
        loads = terms.loads.at[row, 0].set(jnp.stack([*wrench, a.pos]))
        loads = loads.at[row, 1].set(jnp.stack([*wrench, b.pos]))
        terms = terms.with_law(row, own, _equality_law(acts, soft, weight))._replace(loads=loads)
    return terms


def _couple(state: State, system: System, tendons: Tendons | None, coupler: Coupler, terms: Terms) -> Terms:
    """One joint or tendon follows a quartic of another. Both count from the default pose."""
    weights = system._invweight
    length = None if tendons is None else tendons.length

    def either(of_joints: Array, of_tendons: Array | None, k: Index) -> Array:
        value = of_joints[jnp.clip(k, 0, len(of_joints) - 1)]
        if of_tendons is not None:
            value = jnp.where(k < len(of_joints), value, of_tendons[jnp.maximum(k - len(of_joints), 0)])
        return jnp.where(k < 0, 0, value)

    def displacement(k: Index) -> Array:
        return either(state.qpos, length, k) - either(system.qpos0, weights.tendon_length, k)

    y, x = displacement(coupler.coordinate1), displacement(coupler.coordinate2)
    c0, c1, c2, c3, c4 = system.eq_data[coupler.eq][:5]
    error = y - (c0 + x * (c1 + x * (c2 + x * (c3 + x * c4))))
    slope = c1 + x * (2 * c2 + x * (3 * c3 + x * 4 * c4))
    soft = _equality_softness(system, coupler.eq, abs(error))
    weight1, weight2 = (either(weights.dof, weights.tendon, k) for k in (coupler.weight1, coupler.weight2))
    law = _equality_law(state.eq_active[coupler.eq], soft, weight1 + weight2)
    terms = terms.with_law(coupler.row, soft._replace(push=soft.push * error), law)
    return terms.with_factors(coupler.row, 1, -slope)


def _rub(system: System, friction: TendonFriction, terms: Terms) -> Terms:
    assert system._invweight.tendon is not None
    tendon = friction.tendon
    loss = system.tendon_frictionloss[tendon]
    solref, solimp = system.tendon_solref_fri[tendon], system.tendon_solimp_fri[tendon]
    soft = softness(system, solref, solimp, jnp.zeros_like(loss))
    stiffness = row_stiffness(soft.compliance, system._invweight.tendon[tendon])
    terms = terms.with_law(friction.row, soft, Bounded(stiffness=stiffness, bounds=jnp.stack([-loss, loss])))
    return terms.with_factors(friction.row, 1)


def _limit_tendon(system: System, tendons: Tendons, limit: TendonLimit, terms: Terms) -> Terms:
    assert system._invweight.tendon is not None
    tendon = limit.tendon
    side = (1 - 2 * limit.end).astype(tendons.length.dtype)
    past = tendons.length[tendon] - system.tendon_range[tendon, limit.end]
    violation = side * past - system.tendon_margin[tendon]
    soft = softness(system, system.tendon_solref_lim[tendon], system.tendon_solimp_lim[tendon], violation)
    terms = terms.with_limit(limit.row, soft, violation, system._invweight.tendon[tendon])
    return terms.with_factors(limit.row, side)


def _limit_ball(state: State, system: System, limit: BallLimit, terms: Terms) -> Terms:
    joint = limit.joint
    axis, angle = unit(quat_log(quat_at(state.qpos, limit.qposadr)))
    violation = jnp.max(system.jnt_range[joint]) - angle - system.jnt_margin[joint]
    soft = softness(system, system.jnt_solref[joint], system.jnt_solimp[joint], violation)
    terms = terms.with_limit(limit.row, soft, violation, system._invweight.dof[limit.dofadr])
    return terms.with_factors(limit.row, *-axis)

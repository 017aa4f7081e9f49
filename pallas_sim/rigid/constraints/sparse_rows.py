"""The constraint rows with a sparse Jacobian: equalities, tendons' friction and limits, ball joints' limits.

Every row has a slot of its own. One that does not act has no stiffness.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.quaternions import conjugate, quat_log, quat_mul
from pallas_sim.geometry.vectors import cross, dot, unit
from pallas_sim.kernels import Index, choose, get, get_all, over, put, put_all
from pallas_sim.rigid.constraints.costs import Bounded
from pallas_sim.rigid.constraints.impedance import Softness, row_stiffness, softness
from pallas_sim.rigid.constraints.rows import SparseRows
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth import sparse_jacobian
from pallas_sim.rigid.smooth.kinematics import Pose, Poses, attached
from pallas_sim.rigid.smooth.motion import carried, link_rates, point_acceleration
from pallas_sim.rigid.smooth.tendons import Tendons


class Terms(NamedTuple):
    """Each field leads with the rows."""

    violation: Array
    push: Array
    damping: Array
    laws: Bounded
    factors: Array  # (3,)
    loads: Array  # (2, 3, 3)


class Lines(NamedTuple):
    rows: SparseRows
    terms: Terms
    velocity: Array  # (rows,)


def make_lines(state: State, system: System, poses: Poses, tendons: Tendons | None) -> Lines | None:
    tables, dtype = system.topology.lines, state.qpos.dtype
    if tables is None:
        return None
    pattern = tables.pattern

    def room(*shape: int) -> Array:
        return lax.empty((pattern.rows, *shape), dtype)

    terms = Terms(room(), room(), room(), Bounded(room(), room(2)), room(3), room(2, 3, 3))
    if len(tables.connects) or len(tables.welds):
        rates = link_rates(system.topology, poses, state.qvel)
        terms = over(tables.connects, functools.partial(_join, False, state, system, poses, rates), terms)
        terms = over(tables.welds, functools.partial(_join, True, state, system, poses, rates), terms)
    terms = over(tables.couplers, functools.partial(_couple, state, system, tendons), terms)
    terms = over(tables.frictions, functools.partial(_rub, system), terms)
    if tendons is not None:
        terms = over(tables.tendon_limits, functools.partial(_limit_tendon, system, tendons), terms)
    terms = over(tables.ball_limits, functools.partial(_limit_ball, state, system), terms)

    sources = None if tendons is None else tendons.jacobian
    values = sparse_jacobian.assemble(
        pattern, poses, terms.loads.reshape(-1, 3, 3), terms.factors.reshape(-1), sources
    )
    velocity = sparse_jacobian.times(pattern, values, state.qvel)
    spans = np.column_stack([pattern.starts[:-1], pattern.starts[1:]])
    aref, dofs = (
        (terms.push - terms.damping * velocity)[:, None],
        np.resize(pattern.entries[:, 1], len(values)),
    )
    rows = SparseRows(pattern.rows, aref, terms.laws, jnp.asarray(spans), jnp.asarray(dofs), values)
    return Lines(rows, terms, velocity)


def _set(terms: Terms, row: Index, soft: Softness, stiffness: Array, bounds: Array) -> Terms:
    kept = terms.push, terms.damping, terms.laws
    push, damping, laws = put_all(kept, (soft.push, soft.damping, Bounded(stiffness, bounds)), row)
    return terms._replace(push=push, damping=damping, laws=laws)


def _with_factors(terms: Terms, row: Index, *factors: Array | int) -> Terms:
    padded = jnp.stack([jnp.asarray(x, terms.push.dtype) for x in (*factors, 0, 0)[:3]])
    return terms._replace(factors=put(terms.factors, padded, row))


def _equal(state: State, system: System, eq: Index, size: Array) -> tuple[Softness, Array, Array]:
    """For an error of this size: the softness of a unit error, the rows' bounds, and whether they act."""
    soft = softness(system, get(system.eq_solref, eq), get(system.eq_solimp, eq), jnp.ones_like(size), size)
    most = jnp.finfo(size.dtype).max
    return soft, jnp.array([-most, most], size.dtype), get(state.eq_active, eq)


def _anchors(
    is_weld: bool, system: System, poses: Poses, eq: Index, bodies: tuple, sites: tuple
) -> tuple[Pose, Pose]:
    """The frames in the world that an equality keeps together."""
    data = get(system._weights.eq_data.reshape(-1, 12), eq)
    upright = jnp.array([1, 0, 0, 0], data.dtype)
    local = (
        [(data[3:6], data[6:10]), (data[:3], upright)]
        if is_weld
        else [(data[:3], upright), (data[3:6], upright)]
    )
    if len(system.site_pos):
        given = [get_all((system.site_pos, system.site_quat), jnp.maximum(site, 0)) for site in sites]
        local = choose(sites[0] >= 0, given, local)
    return attached(poses, bodies[0], local[0]), attached(poses, bodies[1], local[1])


def _both(weights: Array, bodies: list[Index]) -> Array:
    return get(weights, bodies[0]) + get(weights, bodies[1])


def _join(
    is_weld: bool,
    state: State,
    system: System,
    poses: Poses,
    rates: tuple[Array, Array],
    *entry: Index,
) -> Terms:
    """Three rows hold two points together. A weld has three more, for the quaternion between two frames."""
    row, eq, *bodies, site_a, site_b, terms = entry
    (a, quat_a), (b, quat_b) = _anchors(is_weld, system, poses, eq, tuple(bodies), (site_a, site_b))
    lasts = [get(system.topology.body_lastdof, body) for body in bodies]
    (turn_a, drift_a), (turn_b, drift_b) = (point_acceleration(poses, rates, *x) for x in zip(lasts, (a, b)))
    axes, none = list(jnp.eye(3, dtype=a.dtype)), jnp.zeros(3, a.dtype)
    error, drift, wrenches = a - b, drift_a - drift_b, [(none, axis) for axis in axes]
    weights = [_both(system._weights.body, bodies)] * 3
    if is_weld:
        scale = get(system.eq_data, eq, 10)

        def twist(w: Array | int, vector: Array) -> Array:
            between = jnp.concatenate([jnp.full(1, w, a.dtype), vector])
            return scale * quat_mul(quat_mul(conjugate(quat_b), between), quat_a)[1:]

        spin_a, spin_b = (carried(poses, rates[0], last, a)[0] for last in lasts)
        slip = spin_a - spin_b
        turning = twist(-dot(slip, slip) / 2, turn_a - turn_b + cross(slip, spin_a + spin_b) / 2) / 2
        error, drift = jnp.concatenate([error, twist(1, none)]), jnp.concatenate([drift, turning])
        wrenches += [(torque, none) for torque in jnp.stack([twist(0, axis) / 2 for axis in axes], axis=1)]
        weights += [_both(system._weights.turning, bodies)] * 3

    soft, bounds, acts = _equal(state, system, eq, unit(error)[1])
    for k, (wrench, weight) in enumerate(zip(wrenches, weights)):
        stiffness = jnp.where(acts & (lasts[0] != lasts[1]), row_stiffness(soft.compliance, weight), 0)
        terms = _set(terms, row + k, soft._replace(push=soft.push * error[k] - drift[k]), stiffness, bounds)
        loads = put(
            put(terms.loads, jnp.stack([*wrench, a]), row + k, 0), jnp.stack([*wrench, b]), row + k, 1
        )
        terms = terms._replace(loads=loads)
    return terms


def _couple(state: State, system: System, tendons: Tendons | None, *entry: Index) -> Terms:
    """One joint or tendon follows a quartic of another. Both count from the default pose."""
    row, eq, first, second, weight_a, weight_b, terms = entry

    def either(of_joints: Array, of_tendons: Array | None, k: Index) -> Array:
        value = get(of_joints, jnp.clip(k, 0, len(of_joints) - 1))
        if of_tendons is not None:
            value = jnp.where(k < len(of_joints), value, get(of_tendons, jnp.maximum(k - len(of_joints), 0)))
        return jnp.where(k < 0, 0, value)

    weights, length = system._weights, None if tendons is None else tendons.length
    y, x = (
        either(state.qpos, length, k) - either(system.qpos0, weights.tendon_length, k)
        for k in (first, second)
    )
    c0, c1, c2, c3, c4 = get(system.eq_data, eq)[:5]
    error = y - (c0 + x * (c1 + x * (c2 + x * (c3 + x * c4))))
    soft, bounds, acts = _equal(state, system, eq, abs(error))
    weight = either(weights.dof, weights.tendon, weight_a) + either(weights.dof, weights.tendon, weight_b)
    stiffness = jnp.where(acts, row_stiffness(soft.compliance, weight), 0)
    terms = _set(terms, row, soft._replace(push=soft.push * error), stiffness, bounds)
    return _with_factors(terms, row, 1, -(c1 + x * (2 * c2 + x * (3 * c3 + x * 4 * c4))))


def _rub(system: System, row: Index, tendon: Index, terms: Terms) -> Terms:
    given = system.tendon_solref_fri, system.tendon_solimp_fri, system.tendon_frictionloss
    solref, solimp, loss = get_all(given, tendon)
    soft = softness(system, solref, solimp, jnp.zeros_like(loss))
    stiffness = row_stiffness(soft.compliance, get(system._weights.tendon, tendon))
    return _with_factors(_set(terms, row, soft, stiffness, jnp.stack([-loss, loss])), row, 1)


def _limit(terms: Terms, row: Index, soft: Softness, violation: Array, weight: Array) -> Terms:
    stiffness = jnp.where(violation < 0, row_stiffness(soft.compliance, weight), 0)
    terms = _set(terms, row, soft, stiffness, jnp.array([0, jnp.finfo(weight.dtype).max], weight.dtype))
    return terms._replace(violation=put(terms.violation, violation, row))


def _limit_tendon(
    system: System, tendons: Tendons, row: Index, tendon: Index, end: Index, terms: Terms
) -> Terms:
    side = (1 - 2 * end).astype(tendons.length.dtype)
    past = get(tendons.length, tendon) - get(system.tendon_range, tendon, end)
    violation = side * past - get(system.tendon_margin, tendon)
    soft = softness(system, *get_all((system.tendon_solref_lim, system.tendon_solimp_lim), tendon), violation)
    return _with_factors(_limit(terms, row, soft, violation, get(system._weights.tendon, tendon)), row, side)


def _limit_ball(
    state: State, system: System, row: Index, joint: Index, address: Index, dof: Index, terms: Terms
) -> Terms:
    axis, angle = unit(quat_log(unit(get(state.qpos, address, size=4))[0]))
    violation = jnp.max(get(system.jnt_range, joint)) - angle - get(system.jnt_margin, joint)
    soft = softness(system, *get_all((system.jnt_solref, system.jnt_solimp), joint), violation)
    return _with_factors(_limit(terms, row, soft, violation, get(system._weights.dof, dof)), row, *-axis)

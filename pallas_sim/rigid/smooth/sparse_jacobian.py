"""Sparse Jacobians with a constant pattern: of tendons, transmissions and equalities.

A load is (3, 3): a torque, a force, and the point where the force acts. Every loop runs over a whole table,
so that reverse mode can follow it on any back end.
"""

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import cross, dot
from pallas_sim.kernels import Index, indexed, over, over_numbered
from pallas_sim.rigid.model.records import Copy, Coupling, Entry, Push, Term
from pallas_sim.rigid.model.tables import Pattern
from pallas_sim.rigid.smooth.kinematics import Poses


def assemble(pattern: Pattern, poses: Poses, loads: Array, factors: Array, tendons: Array | None) -> Array:
    """The values of the entries. `tendons` are those of the tendons' Jacobian."""
    loads, factors = indexed((loads, factors))

    def add_push(push: Push, values: Array) -> Array:
        torque, force, point = loads[push.load]
        motion = poses.motion[push.dof]
        moment = torque + cross(point - poses.origin[push.dof], force)
        power = dot(moment, motion[:3]) + dot(force, motion[3:])
        return values.at[push.entry].add(push.sign.astype(power.dtype) * power)

    def add_term(term: Term, values: Array) -> Array:
        return values.at[term.entry].add(factors[term.factor])

    def add_copy(copy: Copy, values: Array) -> Array:
        assert tendons is not None
        return values.at[copy.entry].add(factors[copy.factor] * tendons[copy.source])

    values = over(pattern.pushes, add_push, jnp.zeros(max(len(pattern.entries), 1), poses.xpos.dtype))
    values = over(pattern.terms, add_term, values)
    return over(pattern.copies, add_copy, values)


def times(pattern: Pattern, values: Array, x: Array) -> Array:
    """J x."""
    x = indexed(x)

    def accumulate(k: Index, entry: Entry, product: Array) -> Array:
        return product.at[entry.row].add(values[k] * x[entry.dof])

    return over_numbered(pattern.entries, accumulate, jnp.zeros(pattern.rows, x.dtype))


def add_forces(pattern: Pattern, values: Array, forces: Array, qfrc: Array) -> Array:
    """qfrc + J^T forces."""
    forces = indexed(forces)

    def accumulate(k: Index, entry: Entry, qfrc: Array) -> Array:
        return qfrc.at[entry.dof].add(values[k] * forces[entry.row])

    return over_numbered(pattern.entries, accumulate, qfrc)


def add_coupling(pattern: Pattern, values: Array, weights: Array, matrix: Array) -> Array:
    """matrix + J^T diag(weights) J, for the rows whose DoFs all lie on one branch."""
    weights = indexed(weights)

    def accumulate(pair: Coupling, matrix: Array) -> Array:
        coupling = weights[pair.row] * values[pair.entry1] * values[pair.entry2]
        return matrix.at[pair.dof, pair.level].add(coupling)

    return over(pattern.couplings, accumulate, matrix)


def add_coupled(pattern: Pattern, values: Array, weights: Array, x: Array, product: Array) -> Array:
    """product + (what `add_coupling` adds) x."""
    weights, x = indexed((weights, x))

    def accumulate(pair: Coupling, product: Array) -> Array:
        coupling = weights[pair.row] * values[pair.entry1] * values[pair.entry2]
        other = pattern.entries[pair.entry2].dof
        product = product.at[pair.dof].add(coupling * x[other])
        return product.at[other].add(jnp.where(pair.entry1 == pair.entry2, 0, coupling * x[pair.dof]))

    return over(pattern.couplings, accumulate, product)

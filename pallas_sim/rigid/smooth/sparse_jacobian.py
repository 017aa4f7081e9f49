"""Sparse Jacobians with a constant pattern: of tendons, transmissions and equalities.

A load is (3, 3): a torque, a force, and the point where the force acts. Every loop runs over a whole table,
so that reverse mode can follow it on any back end.
"""

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import cross, dot
from pallas_sim.kernels import Index, add, get, numbered, over
from pallas_sim.rigid.model.tables import Pattern
from pallas_sim.rigid.smooth.kinematics import Poses


def assemble(pattern: Pattern, poses: Poses, loads: Array, factors: Array, tendons: Array | None) -> Array:
    """The values of the entries. `tendons` are those of the tendons' Jacobian."""

    def push(entry: Index, dof: Index, load: Index, sign: Index, values: Array) -> Array:
        (torque, force, point), motion = get(loads, load), get(poses.motion, dof)
        power = dot(torque + cross(point - get(poses.origin, dof), force), motion[:3]) + dot(
            force, motion[3:]
        )
        return add(values, sign.astype(power.dtype) * power, entry)

    def copy(entry: Index, source: Index, factor: Index, values: Array) -> Array:
        return add(values, get(factors, factor) * get(tendons, source), entry)

    values = over(pattern.pushes, push, jnp.zeros(max(len(pattern.entries), 1), poses.xpos.dtype))
    values = over(pattern.terms, lambda entry, factor, x: add(x, get(factors, factor), entry), values)
    return over(pattern.copies, copy, values)


def times(pattern: Pattern, values: Array, x: Array) -> Array:
    """J x."""

    def accumulate(entry: Index, row: Index, dof: Index, product: Array) -> Array:
        return add(product, get(values, entry) * get(x, dof), row)

    return over(numbered(pattern.entries), accumulate, jnp.zeros(pattern.rows, x.dtype))


def add_forces(pattern: Pattern, values: Array, forces: Array, qfrc: Array) -> Array:
    """qfrc + J^T forces."""

    def accumulate(entry: Index, row: Index, dof: Index, qfrc: Array) -> Array:
        return add(qfrc, get(values, entry) * get(forces, row), dof)

    return over(numbered(pattern.entries), accumulate, qfrc)


def add_coupling(pattern: Pattern, values: Array, weights: Array, matrix: Array) -> Array:
    """matrix + J^T diag(weights) J, for the rows whose DoFs all lie on one branch."""

    def accumulate(row: Index, first: Index, second: Index, dof: Index, level: Index, matrix: Array) -> Array:
        return add(matrix, get(weights, row) * get(values, first) * get(values, second), dof, level)

    return over(pattern.couplings, accumulate, matrix)


def add_coupled(pattern: Pattern, values: Array, weights: Array, x: Array, product: Array) -> Array:
    """product + (what `add_coupling` adds) x."""

    def accumulate(row: Index, first: Index, second: Index, dof: Index, _: Index, product: Array) -> Array:
        entry, other = (
            get(weights, row) * get(values, first) * get(values, second),
            get(pattern.entries, second, 1),
        )
        product = add(product, entry * get(x, other), dof)
        return add(product, jnp.where(first == second, 0, entry * get(x, dof)), other)

    return over(pattern.couplings, accumulate, product)

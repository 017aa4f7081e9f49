"""The mass matrix, by the composite rigid body algorithm, and its sparse L^T D L factorisation.

Only a DoF and its ancestors are coupled, so a symmetric matrix is kept as (nv, width): row i holds the
entries for `dof_path[i]`, with the diagonal at `dof_depth[i]`. Column j of the full matrix then sits at the
same place, `dof_depth[j]`, in the consecutive rows of j's descendants, and elimination from the leaves up
creates no new entries (Featherstone, "Efficient factorization of the joint-space inertia matrix for branched
kinematic trees", 2005).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.vectors import TINY, dot
from pallas_sim.kernels import Index, TreeSolve, add, get, loop, loop_down, over, put, together
from pallas_sim.rigid.model.system import TILE, System, Topology
from pallas_sim.rigid.smooth.kinematics import Poses, inertial_axes, kinematics
from pallas_sim.rigid.smooth.spatial import body_inertia, inertia_times


class Factor(NamedTuple):
    rows: Array  # (nv, width) D L, in the matrix's own layout
    inverse_diagonal: Array  # (nv,) 1 / D


def link_inertias(system: System, poses: Poses) -> Array:
    """(nv, 10): for each DoF, the inertia of the bodies for which it is the last DoF."""

    def weigh(body: Index, dof: Index, inertias: Array) -> Array:
        axes = inertial_axes(system, poses, body)
        center = get(poses.xipos, body) - get(poses.origin, dof)
        inertia = body_inertia(get(system.body_mass, body), get(system.body_inertia, body), axes, center)
        return add(inertias, inertia, dof)

    return over(system.topology.moving_bodies, weigh, jnp.zeros((system.nv, 10), poses.xpos.dtype))


def sum_subtrees(tree: Topology, values: Array) -> Array:
    """Adds to each DoF's row those of all its descendants."""

    def pass_up(dof: Index, parent: Index, values: Array) -> Array:
        return add(values, get(values, dof), parent)

    edges = np.column_stack([np.arange(tree.nv, dtype=np.int32), tree.dof_parentid])
    return over(edges[tree.dof_parentid >= 0][::-1], pass_up, values)


def link_motions(tree: Topology, poses: Poses, rates: Array) -> Array:
    """(nv + 1, 6): the motion of the world, and then of the link behind each DoF, at these joint rates."""

    def descend(dof: Index, motions: Array) -> Array:
        above = get(motions, get(tree.dof_parentid, dof) + 1)
        return put(motions, above + get(poses.motion, dof) * get(rates, dof), dof + 1)

    return loop(0, tree.nv, descend, put(lax.empty((tree.nv + 1, 6), rates.dtype), jnp.zeros(6), 0))


def sparse_mass(system: System, poses: Poses, links: Array) -> Array:
    tree = system.topology
    composite = sum_subtrees(tree, links)

    def fill_row(dof: Index, mass: Array) -> Array:
        motion, depth = get(poses.motion, dof), get(tree.dof_depth, dof)
        momentum = inertia_times(get(composite, dof), motion)

        def couple(level: Index, mass: Array) -> Array:
            return put(mass, dot(get(poses.motion, get(tree.dof_path, dof, level)), momentum), dof, level)

        mass = loop(0, depth, couple, mass)
        return put(mass, dot(motion, momentum) + get(system.dof_armature, dof), dof, depth)

    return loop(0, tree.nv, fill_row, jnp.zeros(tree.dof_path.shape, links.dtype))


def factorize(tree: Topology, matrix: Array) -> Factor:
    def eliminate(dof: Index, factor: Factor) -> Factor:
        depth, end = get(tree.dof_depth, dof), get(tree.dof_end, dof)

        def reduce_tile(tile: Index, rows: Array) -> Array:
            def subtract(below: Index, entries: Array) -> Array:
                scale = get(rows, below, depth) * get(factor.inverse_diagonal, below)
                return entries - scale * get(rows, below, tile * TILE, size=TILE)

            # The last tile runs past the diagonal, into places that nothing reads.
            entries = loop(dof + 1, end, subtract, get(matrix, dof, tile * TILE, size=TILE))
            return put(rows, entries, dof, tile * TILE)

        rows = loop(0, lax.div(depth, jnp.int32(TILE)) + 1, reduce_tile, factor.rows)
        pivot = jnp.maximum(get(rows, dof, depth), TINY)
        return Factor(rows, put(factor.inverse_diagonal, 1 / pivot, dof))

    empty = Factor(lax.empty(matrix.shape, matrix.dtype), lax.empty((tree.nv,), matrix.dtype))
    return loop_down(tree.nv, eliminate, empty)


def _over_descendants(tree: Topology, matrix: Array, x: Array, dof: Index) -> Array:
    depth = get(tree.dof_depth, dof)

    def accumulate(below: Index, total: Array) -> Array:
        return total + get(matrix, below, depth) * get(x, below)

    return loop(dof + 1, get(tree.dof_end, dof), accumulate, jnp.zeros((), x.dtype))


def _over_ancestors(tree: Topology, matrix: Array, x: Array, dof: Index) -> Array:
    def accumulate(level: Index, total: Array) -> Array:
        return total + get(matrix, dof, level) * get(x, get(tree.dof_path, dof, level))

    return loop(0, get(tree.dof_depth, dof), accumulate, jnp.zeros((), x.dtype))


def back_solve(tree: Topology, factor: Factor, b: Array) -> Array:
    """Solves L^T D L x = b. Entries of `b` past nv pass through."""

    def upwards(dof: Index, x: Array) -> Array:  # the L^T solve, and the scaling by 1 / D
        rest = get(x, dof) - _over_descendants(tree, factor.rows, x, dof)
        return put(x, rest * get(factor.inverse_diagonal, dof), dof)

    def downwards(dof: Index, x: Array) -> Array:  # the L solve
        return add(x, -_over_ancestors(tree, factor.rows, x, dof) * get(factor.inverse_diagonal, dof), dof)

    return loop(0, tree.nv, downwards, loop_down(tree.nv, upwards, b))


def warp_solve(tree: Topology) -> TreeSolve:
    return TreeSolve(tuple(tree.dof_depth.tolist()), tuple(tree.dof_end.tolist()), tree.dof_path.shape[1])


def back_solve_together(tree: Topology, factor: Factor, b: Array) -> Array:
    """`back_solve`, which on a GPU a warp may do."""
    return together(warp_solve(tree), lambda *xs: back_solve(tree, Factor(*xs[:2]), xs[2]), *factor, b)


def multiply(tree: Topology, matrix: Array, x: Array) -> Array:
    """The product with `x`. Entries past nv are zero."""

    def row(dof: Index, product: Array) -> Array:
        own = get(matrix, dof, get(tree.dof_depth, dof)) * get(x, dof)
        others = _over_ancestors(tree, matrix, x, dof) + _over_descendants(tree, matrix, x, dof)
        return put(product, own + others, dof)

    return loop(0, tree.nv, row, jnp.zeros_like(x))


def trace(tree: Topology, matrix: Array) -> Array:
    def accumulate(dof: Index, total: Array) -> Array:
        return total + get(matrix, dof, get(tree.dof_depth, dof))

    return loop(0, tree.nv, accumulate, jnp.zeros((), matrix.dtype))


def to_dense(tree: Topology, matrix: Array) -> Array:
    def spread_row(dof: Index, dense: Array) -> Array:
        def spread(level: Index, dense: Array) -> Array:
            entry, other = get(matrix, dof, level), get(tree.dof_path, dof, level)
            return put(put(dense, entry, dof, other), entry, other, dof)

        return loop(0, get(tree.dof_depth, dof) + 1, spread, dense)

    return loop(0, tree.nv, spread_row, jnp.zeros((tree.nv, tree.nv), matrix.dtype))


def mass_of(system: System, qpos: Array) -> Array:
    poses = kinematics(system, qpos)
    return sparse_mass(system, poses, link_inertias(system, poses))

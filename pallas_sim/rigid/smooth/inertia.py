"""The mass matrix, by the composite rigid body algorithm, and its sparse L^T D L factorisation.

Only a DoF and its ancestors are coupled, so a symmetric matrix is kept as (nv, width): row i holds the
entries for `dof_path[i]`, with the diagonal at `dof_depth[i]`. Column j of the full matrix then sits at the
same place, `dof_depth[j]`, in the consecutive rows of j's descendants, and elimination from the leaves up
creates no new entries (Featherstone, "Efficient factorization of the joint-space inertia matrix for branched
kinematic trees", 2005).
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ds, lax

from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import TINY, dot
from pallas_sim.kernels import Index, TreeSolve, empty, indexed, loop, loop_down, over, together
from pallas_sim.rigid.model.records import Branch, MovingBody
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.topology import TILE, Topology
from pallas_sim.rigid.smooth import sparse_jacobian
from pallas_sim.rigid.smooth.kinematics import Poses, inertial_axes, local_kinematics
from pallas_sim.rigid.smooth.spatial import body_inertia, inertia_times
from pallas_sim.rigid.smooth.tendons import inertial_jacobian


class Factor(NamedTuple):
    rows: Array  # (nv, width) D L, in the matrix's own layout
    inverse_diagonal: Array  # (nv,) 1 / D


def link_inertias(system: System, poses: Poses) -> Array:
    """(nv, 10): for each DoF, the inertia of the bodies for which it is the last DoF."""

    def weigh(moving: MovingBody, inertias: Array) -> Array:
        body, dof = moving.body, moving.lastdof
        axes = inertial_axes(system, poses, body)
        center = poses.xipos[body] - poses.origin[dof]
        inertia = body_inertia(system.body_mass[body], system.body_inertia[body], axes, center)
        return inertias.at[dof].add(inertia)

    return over(system.topology.moving_bodies, weigh, jnp.zeros((system.nv, 10), poses.xpos.dtype))


def sum_subtrees(tree: Topology, values: Array) -> Array:
    """Adds to each DoF's row those of all its descendants."""

    def pass_up(branch: Branch, values: Array) -> Array:
        return values.at[branch.parent].add(values[branch.child])

    return over(tree.dof_branches, pass_up, values)


def from_the_world(tree: Topology, motion: Array) -> Array:
    """(nv + 1, 6): the world's motion in row 0, and room for that of the link behind each DoF."""
    return empty((tree.nv + 1, 6), motion.dtype).at[0].set(motion)


def link_motions(tree: Topology, poses: Poses, rates: Array) -> Array:
    """(nv + 1, 6): the motion of the world, and then of the link behind each DoF, at these joint rates."""
    rates = indexed(rates)

    def descend(dof: Index, motions: Array) -> Array:
        above = motions[tree.dof_parentid[dof] + 1]
        return motions.at[dof + 1].set(above + poses.motion[dof] * rates[dof])

    return loop(0, tree.nv, descend, from_the_world(tree, jnp.zeros(6, rates.dtype)))


def sparse_mass(system: System, poses: Poses, links: Array) -> Array:
    tree = system.topology
    composite = sum_subtrees(tree, links)

    def fill_row(dof: Index, mass: Array) -> Array:
        motion, depth = poses.motion[dof], tree.dof_depth[dof]
        momentum = inertia_times(composite[dof], motion)

        def couple(level: Index, mass: Array) -> Array:
            ancestor = tree.dof_path[dof, level]
            return mass.at[dof, level].set(dot(poses.motion[ancestor], momentum))

        mass = loop(0, depth, couple, mass)
        return mass.at[dof, depth].set(dot(motion, momentum) + system.dof_armature[dof])

    mass = loop(0, tree.nv, fill_row, jnp.zeros(tree.dof_path.shape, links.dtype))
    if system.tendon_armature is None:
        return mass
    return sparse_jacobian.add_coupling(*inertial_jacobian(system, poses), system.tendon_armature, mass)


def factorize(tree: Topology, matrix: Array) -> Factor:
    def eliminate(dof: Index, factor: Factor) -> Factor:
        depth, end = tree.dof_depth[dof], tree.dof_end[dof]

        def reduce_tile(tile: Index, rows: Array) -> Array:
            # The last tile runs past the diagonal, into places that nothing reads.
            levels = ds(tile * TILE, TILE)

            def subtract(below: Index, entries: Array) -> Array:
                scale = rows[below, depth] * factor.inverse_diagonal[below]
                return entries - scale * rows[below, levels]

            return rows.at[dof, levels].set(loop(dof + 1, end, subtract, matrix[dof, levels]))

        rows = loop(0, lax.div(depth, jnp.int32(TILE)) + 1, reduce_tile, factor.rows)
        pivot = jnp.maximum(rows[dof, depth], TINY)
        return Factor(rows=rows, inverse_diagonal=factor.inverse_diagonal.at[dof].set(1 / pivot))

    room = Factor(rows=empty(matrix.shape, matrix.dtype), inverse_diagonal=empty((tree.nv,), matrix.dtype))
    return loop_down(tree.nv, eliminate, room)


def _over_descendants(tree: Topology, matrix: Array, x: Array, dof: Index) -> Array:
    depth = tree.dof_depth[dof]

    def accumulate(below: Index, total: Array) -> Array:
        return total + matrix[below, depth] * x[below]

    return loop(dof + 1, tree.dof_end[dof], accumulate, jnp.zeros((), x.dtype))


def _over_ancestors(tree: Topology, matrix: Array, x: Array, dof: Index) -> Array:
    def accumulate(level: Index, total: Array) -> Array:
        return total + matrix[dof, level] * x[tree.dof_path[dof, level]]

    return loop(0, tree.dof_depth[dof], accumulate, jnp.zeros((), x.dtype))


def back_solve(tree: Topology, factor: Factor, b: Array) -> Array:
    """Solves L^T D L x = b. Entries of `b` past nv pass through."""
    return sweep_down(tree, factor, sweep_up(tree, factor, b))


def sweep_up(tree: Topology, factor: Factor, b: Array) -> Array:
    """The L^T solve, and the scaling by 1 / D."""

    def upwards(dof: Index, x: Array) -> Array:
        rest = x[dof] - _over_descendants(tree, factor.rows, x, dof)
        return x.at[dof].set(rest * factor.inverse_diagonal[dof])

    return loop_down(tree.nv, upwards, b)


def sweep_down(tree: Topology, factor: Factor, b: Array) -> Array:
    """The L solve."""

    def downwards(dof: Index, x: Array) -> Array:
        return x.at[dof].add(-_over_ancestors(tree, factor.rows, x, dof) * factor.inverse_diagonal[dof])

    return loop(0, tree.nv, downwards, b)


def warp_solve(tree: Topology) -> TreeSolve:
    return TreeSolve(tuple(tree.dof_depth.tolist()), tuple(tree.dof_end.tolist()), tree.dof_path.shape[1])


def back_solve_together(tree: Topology, factor: Factor, b: Array) -> Array:
    """`back_solve`, which on a GPU a warp may do."""

    def alone(rows: Array, inverse_diagonal: Array, b: Array) -> Array:
        return back_solve(tree, Factor(rows=rows, inverse_diagonal=inverse_diagonal), b)

    return together(warp_solve(tree), alone, factor.rows, factor.inverse_diagonal, b)


def multiply(tree: Topology, matrix: Array, x: Array) -> Array:
    """The product with `x`. Entries past nv are zero."""
    x = indexed(x)

    def fill(dof: Index, product: Array) -> Array:
        own = matrix[dof, tree.dof_depth[dof]] * x[dof]
        others = _over_ancestors(tree, matrix, x, dof) + _over_descendants(tree, matrix, x, dof)
        return product.at[dof].set(own + others)

    return loop(0, tree.nv, fill, jnp.zeros_like(x))


def trace(tree: Topology, matrix: Array) -> Array:
    def accumulate(dof: Index, total: Array) -> Array:
        return total + matrix[dof, tree.dof_depth[dof]]

    return loop(0, tree.nv, accumulate, jnp.zeros((), matrix.dtype))


def to_dense(tree: Topology, matrix: Array) -> Array:
    def spread_row(dof: Index, dense: Array) -> Array:
        def spread(level: Index, dense: Array) -> Array:
            entry, other = matrix[dof, level], tree.dof_path[dof, level]
            return dense.at[dof, other].set(entry).at[other, dof].set(entry)

        return loop(0, tree.dof_depth[dof] + 1, spread, dense)

    return loop(0, tree.nv, spread_row, jnp.zeros((tree.nv, tree.nv), matrix.dtype))


def mass_of(system: System, qpos: Array) -> Array:
    poses = local_kinematics(system, Twofold(qpos))
    return sparse_mass(system, poses, link_inertias(system, poses))

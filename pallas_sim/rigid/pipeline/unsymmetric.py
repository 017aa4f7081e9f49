"""What the integrator "implicit" adds to implicitfast: the slope of the bias force, and a solve with it.

That slope couples the same DoFs as the mass matrix does, but it is not symmetric. So a matrix is kept as two
triangles in the layout of `inertia`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import TINY, cross, dot
from pallas_sim.kernels import Index, empty, indexed, loop, loop_down
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import table
from pallas_sim.rigid.model.topology import Topology
from pallas_sim.rigid.smooth.inertia import Factor, link_motions, sum_subtrees, sweep_down, sweep_up
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.spatial import cross_motion, cross_wrench, inertia_times


class Triangles(NamedTuple):
    """Both have the diagonal."""

    lower: Array
    upper: Array  # transposed


def _inertia_rate(inertia: Array, velocity: Array) -> Array:
    """How fast the ten numbers of an inertia change, about a fixed origin, as its body moves."""
    xx, yy, zz, xy, xz, yz = inertia[:6]
    moment, mass = inertia[6:9], inertia[9]
    spin, slide = velocity[:3], velocity[3:]
    columns = [jnp.stack(column) for column in ((xx, xy, xz), (xy, yy, yz), (xz, yz, zz))]
    half = [list(cross(spin, column) - moment * slide[k]) for k, column in enumerate(columns)]
    diagonal = [2 * (half[k][k] + dot(moment, slide)) for k in range(3)]
    products = [half[i][j] + half[j][i] for i, j in ((0, 1), (0, 2), (1, 2))]
    return jnp.stack([*diagonal, *products, *(mass * slide + cross(spin, moment)), jnp.zeros_like(mass)])


def add_bias_slope(system: System, poses: Poses, links: Array, qvel: Array, matrix: Triangles) -> Triangles:
    """Adds the time step times d qfrc_bias / d qvel, at the cost of one more composite-body pass.

    Let I, I' and h be the inertia, its rate and the momentum of all that the lower of two DoFs carries. The
    entry is then S_i . (I U_j + I' S_j + S_j x h), where S is a DoF's motion, and U is the cross product with
    S of the sum of the velocities on the two sides of its joint.
    """
    tree, dt = system.topology, system.opt.timestep
    velocities = link_motions(tree, poses, qvel)
    axis = tree.dof_axes.columns.axis
    beyond = table(np.arange(tree.nv) + np.where(axis < 0, 0, 2 - axis))  # a rotation's DoFs count as one

    def measure(dof: Index, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        rates, momenta, drifts = carry
        velocity = velocities[dof + 1]
        sides = velocities[tree.dof_carrier[dof] + 1] + velocities[beyond[dof] + 1]
        return (
            rates.at[dof].set(_inertia_rate(links[dof], velocity)),
            momenta.at[dof].set(inertia_times(links[dof], velocity)),
            drifts.at[dof].set(cross_motion(sides, poses.motion[dof])),
        )

    room = empty((tree.nv, 10), qvel.dtype), empty((tree.nv, 6), qvel.dtype), empty((tree.nv, 6), qvel.dtype)
    rates, momenta, drifts = loop(0, tree.nv, measure, room)
    inertias, rates, momenta = (sum_subtrees(tree, values) for values in (links, rates, momenta))

    def fill_row(dof: Index, matrix: Triangles) -> Triangles:
        motion = dt * poses.motion[dof]
        resisted, changed = inertia_times(inertias[dof], motion), inertia_times(rates[dof], motion)
        turned = cross_wrench(motion, momenta[dof])
        in_row = changed - turned
        in_column = dt * inertia_times(inertias[dof], drifts[dof]) + changed + turned

        def couple(level: Index, matrix: Triangles) -> Triangles:
            above = tree.dof_path[dof, level]
            other = poses.motion[above]
            return Triangles(
                lower=matrix.lower.at[dof, level].add(dot(drifts[above], resisted) + dot(other, in_row)),
                upper=matrix.upper.at[dof, level].add(dot(other, in_column)),
            )

        return loop(0, tree.dof_depth[dof] + 1, couple, matrix)

    return loop(0, tree.nv, fill_row, matrix)


def solver(tree: Topology, matrix: Triangles) -> Callable[..., Array]:
    """Factorises from the leaves up. Returns the function that solves with the matrix or its transpose."""

    def eliminate(dof: Index, carry: tuple[Triangles, Array]) -> tuple[Triangles, Array]:
        reduced, inverse_diagonal = carry
        depth = tree.dof_depth[dof]

        def reduce(level: Index, reduced: Triangles) -> Triangles:
            def subtract(below: Index, entry: Triangles) -> Triangles:
                lower, upper, scale = reduced.lower, reduced.upper, inverse_diagonal[below]
                return Triangles(
                    lower=entry.lower - scale * upper[below, depth] * lower[below, level],
                    upper=entry.upper - scale * lower[below, depth] * upper[below, level],
                )

            entry = Triangles(lower=reduced.lower[dof, level], upper=reduced.upper[dof, level])
            entry = loop(dof + 1, tree.dof_end[dof], subtract, entry)
            return Triangles(*(triangle.at[dof, level].set(x) for triangle, x in zip(reduced, entry)))

        reduced = loop(0, depth + 1, reduce, reduced)
        pivot = reduced.lower[dof, depth]
        return reduced, inverse_diagonal.at[dof].set(1 / jnp.where(abs(pivot) < TINY, TINY, pivot))

    reduced, inverse_diagonal = loop_down(tree.nv, eliminate, (matrix, empty((tree.nv,), matrix.lower.dtype)))
    lower, upper = (Factor(rows=rows, inverse_diagonal=inverse_diagonal) for rows in reduced)

    def solve(force: Array, transposed: bool = False) -> Array:
        first, second = (lower, upper) if transposed else (upper, lower)
        return sweep_down(tree, second, sweep_up(tree, first, indexed(force)))

    return solve

"""The stages of forward dynamics that join several modules, and the records that pass between them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from pallas_sim.rigid.collision import ContactBuffer
from pallas_sim.rigid.constraints.assemble import Constraints, mechanism_rows, rubbing_dofs
from pallas_sim.rigid.constraints.reactions import Reactions
from pallas_sim.rigid.constraints.rows import PerRow
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth import inertia
from pallas_sim.rigid.smooth.dynamics import Smooth
from pallas_sim.rigid.solver import islands, minimize, noslip
from pallas_sim.rigid.solver.dof_space import Whole
from pallas_sim.rigid.solver.minimize import Solution


class Mass(NamedTuple):
    """The joint-space inertia, in the sparse layout of `inertia`."""

    matrix: Array
    factor: inertia.Factor


class Problem(NamedTuple):
    """All that the constraint solver starts from."""

    smooth: Smooth
    found: ContactBuffer
    constraints: Constraints
    mass: Mass
    qacc_smooth: Array  # (nv,) the acceleration without constraints


class Dynamics(NamedTuple):
    problem: Problem
    solution: Solution


def make_constraints(state: State, system: System, smooth: Smooth, found: ContactBuffer) -> Constraints:
    """The rows of friction loss, limits, equalities and contacts."""
    rows = mechanism_rows(state, system, smooth.poses, smooth.tendons, rubbing_dofs(system))
    return rows.with_contacts(system, smooth.poses, found, state.qvel)


def factor_mass(system: System, smooth: Smooth) -> Mass:
    matrix = inertia.sparse_mass(system, smooth.poses, smooth.links)
    return Mass(matrix=matrix, factor=inertia.factorize(system.topology, matrix))


def unconstrained_acceleration(system: System, smooth: Smooth, mass: Mass) -> Array:
    return inertia.back_solve(system.topology, mass.factor, smooth.qfrc)


def solve_constraints(state: State, system: System, problem: Problem) -> Solution:
    solution = minimum(state, system, problem)
    return _without_slip(state, system, problem, solution) if system.opt.noslip_iterations else solution


def minimum(state: State, system: System, problem: Problem) -> Solution:
    """Of the constraints' cost, which is the solution unless the noslip pass follows."""
    if system.topology.islands:
        return islands.solve(_by_islands(state, system, problem), state.qacc_warmstart)
    return minimize.solve(_as_a_whole(system, problem), state.qacc_warmstart)


def reactions_of(state: State, system: System, dynamics: Dynamics) -> Reactions:
    problem, solution = dynamics
    return Reactions(
        system=system,
        poses=problem.smooth.poses,
        qvel=state.qvel,
        qacc=solution.qacc,
        found=problem.found,
        rows=problem.constraints,
        residuals=solution.residuals,
        differentiable=False,
    )


def curvature_at(
    state: State, system: System, problem: Problem, qacc: Array
) -> tuple[PerRow, Callable[[Array], Array]]:
    """The rows' residuals at a solution, and a function that applies the inverse of the Hessian there."""
    if system.topology.islands:
        return islands.curvature_at(_by_islands(state, system, problem), qacc)
    return minimize.curvature_at(_as_a_whole(system, problem), qacc)


def _without_slip(state: State, system: System, problem: Problem, soft: Solution) -> Solution:
    tree, mass = system.topology, problem.mass
    reactions = Reactions(
        system=system,
        poses=problem.smooth.poses,
        qvel=state.qvel,
        qacc=soft.qacc,
        found=problem.found,
        rows=problem.constraints,
        residuals=soft.residuals,
        differentiable=False,
    )
    solve = functools.partial(inertia.back_solve, tree, mass.factor)
    stuck = noslip.stop_slip(reactions, solve, inertia.trace(tree, mass.matrix))
    return soft._replace(
        qacc=stuck.qacc,
        qfrc_constraint=soft.qfrc_constraint + stuck.added_qfrc,
        qfrc_total=soft.qfrc_total + stuck.added_qfrc,
        residuals=stuck.residuals,
    )


def _as_a_whole(system: System, problem: Problem) -> minimize.Problem:
    return minimize.Problem(
        system=system,
        space=Whole(tree=system.topology, mass=problem.mass.matrix, factor=problem.mass.factor),
        qacc_smooth=problem.qacc_smooth,
        qfrc_smooth=problem.smooth.qfrc,
        kinds=problem.constraints.kinds,
    )


def _by_islands(state: State, system: System, problem: Problem) -> islands.Scene:
    return islands.Scene(
        system=system,
        poses=problem.smooth.poses,
        qvel=state.qvel,
        found=problem.found,
        constraints=problem.constraints,
        mass=problem.mass.matrix,
        factor=problem.mass.factor,
        qacc_smooth=problem.qacc_smooth,
        qfrc_smooth=problem.smooth.qfrc,
    )

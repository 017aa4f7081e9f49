"""Forward dynamics of one environment, stage by stage."""

from collections.abc import Callable
from typing import Any, NamedTuple

from jax import Array

from pallas_sim.rigid.collision import Found, collide
from pallas_sim.rigid.constraints.assemble import Constraints, mechanism_rows, rubbing_dofs
from pallas_sim.rigid.constraints.rows import PerRow
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth import inertia
from pallas_sim.rigid.smooth.dynamics import Smooth, smooth_dynamics
from pallas_sim.rigid.solver import islands, minimize
from pallas_sim.rigid.solver.dof_space import Whole
from pallas_sim.rigid.solver.minimize import Problem, Solution


class Dynamics(NamedTuple):
    smooth: Smooth
    mass: Array  # in the layout of `inertia`
    qacc_smooth: Array
    found: Found
    constraints: Constraints
    solution: Solution


class Posed(NamedTuple):
    """All that comes before the constraint solve."""

    smooth: Smooth
    found: Found
    constraints: Constraints
    mass: Array
    factor: inertia.Factor
    qacc_smooth: Array

    def _problem(self, state: State, system: System) -> tuple[Any, Any]:
        """The module that solves it, and the problem in that module's form."""
        vectors = self.qacc_smooth, self.smooth.qfrc
        if not system.topology.islands:
            space = Whole(system.topology, self.mass, self.factor)
            return minimize, Problem(system, space, *vectors, self.constraints.kinds)
        parts = self.smooth.poses, state.qvel, self.found, self.constraints, self.mass, self.factor
        return islands, islands.Scene(system, *parts, *vectors)

    def solve(self, state: State, system: System) -> Solution:
        method, problem = self._problem(state, system)
        return method.solve(problem, state.qacc_warmstart)

    def curvature_at(
        self, state: State, system: System, qacc: Array
    ) -> tuple[PerRow, Callable[[Array], Array]]:
        method, problem = self._problem(state, system)
        return method.curvature_at(problem, qacc)


def pose(state: State, system: System) -> Posed:
    smooth = smooth_dynamics(state, system)
    rows = mechanism_rows(state, system, smooth.poses, smooth.tendons, rubbing_dofs(system))
    return with_contacts(state, system, smooth, rows)


def with_contacts(state: State, system: System, smooth: Smooth, rows: Constraints) -> Posed:
    found = collide(system, smooth.poses, state.max_contacts)
    rows = rows.with_contacts(system, smooth.poses, found, state.qvel)
    mass = inertia.sparse_mass(system, smooth.poses, smooth.links)
    factor = inertia.factorize(system.topology, mass)
    return Posed(smooth, found, rows, mass, factor, inertia.back_solve(system.topology, factor, smooth.qfrc))


def constrain(state: State, system: System, posed: Posed) -> Dynamics:
    solution = posed.solve(state, system)
    return Dynamics(posed.smooth, posed.mass, posed.qacc_smooth, posed.found, posed.constraints, solution)


def forward_dynamics(state: State, system: System) -> Dynamics:
    return constrain(state, system, pose(state, system))

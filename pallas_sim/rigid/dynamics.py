"""Forward dynamics of one environment, stage by stage."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp

from pallas_sim.rigid import fluid, forces, inertia, islands, solver, sparse
from pallas_sim.rigid.actuation import Actuation, actuate
from pallas_sim.rigid.collision import Found, collide
from pallas_sim.rigid.constraints import Constraints, mechanism_rows, rubbing_dofs
from pallas_sim.rigid.custom import add_custom_forces
from pallas_sim.rigid.kinematics import Poses, kinematics
from pallas_sim.rigid.loops import Array
from pallas_sim.rigid.solver import PerRow, Problem, Solution
from pallas_sim.rigid.spaces import Whole
from pallas_sim.rigid.state import State
from pallas_sim.rigid.system import System
from pallas_sim.rigid.tendons import Tendons, measure_tendons, tendon_springs


class Smooth(NamedTuple):
    """All that needs no equation solved."""

    poses: Poses
    links: Array  # (nv, 10) their inertias
    qfrc_bias: Array
    qfrc_passive: Array
    damping: Array  # (nv,) of the joints
    actuation: Actuation
    qfrc: Array  # every force but the constraints'
    drag: fluid.Drag | None
    tendons: Tendons | None
    tendon_force: Any  # (ntendon,) of springs and dampers, or None
    tendon_damping: Any


class Dynamics(NamedTuple):
    smooth: Smooth
    mass: Array  # in the layout of `inertia`
    qacc_smooth: Array
    found: Found
    constraints: Constraints
    solution: Solution


def mass_of(system: System, qpos: Array) -> Array:
    poses = kinematics(system, qpos)
    return inertia.sparse_mass(system, poses, inertia.link_inertias(system, poses))


def smooth_dynamics(state: State, system: System) -> Smooth:
    tree, qpos, qvel = system.topology, state.qpos, state.qvel
    poses = kinematics(system, qpos, state._mocap)
    links, tendons = inertia.link_inertias(system, poses), measure_tendons(system, poses, qpos, qvel)
    bias = forces.bias_forces(system, poses, links, qvel)
    gravcomp, by_actuators = forces.gravity_compensation(system, poses), tree.dof_actgravcomp != 0
    dampers, damping = forces.damper_forces(system, system.dof_damping, system.dof_dampingpoly, qvel)
    passive = forces.spring_forces(system, qpos) + dampers + jnp.where(by_actuators, 0, gravcomp)

    drag = pull = slowing = None
    if tree.tendons is not None and tendons is not None:
        coefficients = system.tendon_damping, system.tendon_dampingpoly
        pull, slowing = forces.damper_forces(system, *coefficients, tendons.velocity)
        pull += tendon_springs(system, tendons.length)
        passive = sparse.add_forces(tree.tendons.pattern, tendons.jacobian, pull, passive)
    if system.opt.density is not None and tree.has_passive_forces:
        drag = fluid.fluid_drag(system, poses, qvel)
        passive += fluid.drag_forces(system, poses, drag)
    passive = add_custom_forces(state, system, poses, passive)

    actuation = actuate(state, system, poses, tendons, jnp.where(by_actuators, gravcomp, 0))
    applied = state.qfrc_applied + forces.applied_forces(system, poses, state.xfrc_applied)
    qfrc = passive + actuation.qfrc + applied - bias
    return Smooth(poses, links, bias, passive, damping, actuation, qfrc, drag, tendons, pull, slowing)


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
            return solver, Problem(system, space, *vectors, self.constraints.kinds)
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

"""Forward dynamics of one environment, stage by stage."""

from typing import NamedTuple

import jax.numpy as jnp

from pallas_sim.rigid import forces, inertia
from pallas_sim.rigid.actuation import Actuation, actuate
from pallas_sim.rigid.collision import Found, collide
from pallas_sim.rigid.constraints import Constraints, make_constraints
from pallas_sim.rigid.kinematics import Poses, kinematics
from pallas_sim.rigid.loops import Array
from pallas_sim.rigid.solver import Problem, Solution, solve
from pallas_sim.rigid.state import State
from pallas_sim.rigid.system import System


class Smooth(NamedTuple):
    """All that needs no equation solved."""

    poses: Poses
    links: Array  # (nv, 10) their inertias
    qfrc_bias: Array
    qfrc_passive: Array
    damping: Array  # (nv,) of the joints
    actuation: Actuation
    qfrc: Array  # every force but the constraints'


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
    qpos, qvel = state.qpos, state.qvel
    poses = kinematics(system, qpos)
    links = inertia.link_inertias(system, poses)
    bias = forces.bias_forces(system, poses, links, qvel)
    gravcomp, by_actuators = forces.gravity_compensation(system, poses), system.topology.dof_actgravcomp != 0
    dampers, damping = forces.damper_forces(system, qvel)
    passive = forces.spring_forces(system, qpos) + dampers + jnp.where(by_actuators, 0, gravcomp)
    actuation = actuate(system, qpos, qvel, state.ctrl, jnp.where(by_actuators, gravcomp, 0))
    applied = state.qfrc_applied + forces.applied_forces(system, poses, state.xfrc_applied)
    return Smooth(poses, links, bias, passive, damping, actuation, passive + actuation.qfrc + applied - bias)


class Posed(NamedTuple):
    """All that comes before the constraint solve."""

    smooth: Smooth
    found: Found
    constraints: Constraints
    mass: Array
    factor: inertia.Factor
    qacc_smooth: Array

    def problem(self, system: System) -> Problem:
        return Problem(
            system, self.mass, self.factor, self.qacc_smooth, self.smooth.qfrc, self.constraints.kinds
        )


def pose(state: State, system: System) -> Posed:
    smooth = smooth_dynamics(state, system)
    found = collide(system, smooth.poses, state.max_contacts)
    constraints = make_constraints(system, smooth.poses, found, state.qpos, state.qvel)
    return with_inertia(system, smooth, found, constraints)


def with_inertia(system: System, smooth: Smooth, found: Found, constraints: Constraints) -> Posed:
    mass = inertia.sparse_mass(system, smooth.poses, smooth.links)
    factor = inertia.factorize(system.topology, mass)
    return Posed(
        smooth, found, constraints, mass, factor, inertia.back_solve(system.topology, factor, smooth.qfrc)
    )


def constrain(state: State, system: System, posed: Posed) -> Dynamics:
    solution = solve(posed.problem(system), state.qacc_warmstart)
    return Dynamics(posed.smooth, posed.mass, posed.qacc_smooth, posed.found, posed.constraints, solution)


def forward_dynamics(state: State, system: System) -> Dynamics:
    return constrain(state, system, pose(state, system))

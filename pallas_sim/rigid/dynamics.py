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


class Dynamics(NamedTuple):
    poses: Poses
    mass: Array  # in the layout of `inertia`
    qfrc_bias: Array
    qfrc_passive: Array
    damping: Array  # (nv,) of the joints
    actuation: Actuation
    qacc_smooth: Array
    found: Found
    constraints: Constraints
    solution: Solution


def mass_of(system: System, qpos: Array) -> Array:
    poses = kinematics(system, qpos)
    return inertia.sparse_mass(system, poses, inertia.link_inertias(system, poses))


def forward_dynamics(state: State, system: System) -> Dynamics:
    tree, qpos, qvel = system.topology, state.qpos, state.qvel
    poses = kinematics(system, qpos)
    links = inertia.link_inertias(system, poses)
    bias = forces.bias_forces(system, poses, links, qvel)
    mass = inertia.sparse_mass(system, poses, links)
    factor = inertia.factorize(tree, mass)

    gravcomp, by_actuators = forces.gravity_compensation(system, poses), tree.dof_actgravcomp != 0
    dampers, damping = forces.damper_forces(system, qvel)
    passive = forces.spring_forces(system, qpos) + dampers + jnp.where(by_actuators, 0, gravcomp)
    actuation = actuate(system, qpos, qvel, state.ctrl, jnp.where(by_actuators, gravcomp, 0))
    applied = state.qfrc_applied + forces.applied_forces(system, poses, state.xfrc_applied)
    qfrc_smooth = passive + actuation.qfrc + applied - bias
    qacc_smooth = inertia.back_solve(tree, factor, qfrc_smooth)

    found = collide(system, poses, state.max_contacts)
    constraints = make_constraints(system, poses, found, qpos, qvel)
    kinds = tuple(rows for rows in constraints if rows is not None)
    solution = solve(Problem(system, mass, factor, qacc_smooth, qfrc_smooth, kinds), state.qacc_warmstart)
    return Dynamics(poses, mass, bias, passive, damping, actuation, qacc_smooth, found, constraints, solution)

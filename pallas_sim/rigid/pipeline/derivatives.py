"""Twins of the kernels, which have their first derivatives without following any solver.

Where x solves F(x, p) = 0, it changes by -(dF/dx)^-1 (dF/dp) dp. The matrix dF/dx is factorised from values
that are held fixed. Only F itself is differentiated, in a form whose cost is linear in DoFs and contacts:
inverse dynamics, with no mass matrix and no Jacobian. A twin's items hold the solution that the kernel found.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.twofold import Twofold
from pallas_sim.kernels import Index, choose, indexed, loop, plain, with_tangent
from pallas_sim.rigid.collision import ContactBuffer, collide
from pallas_sim.rigid.constraints.assemble import Constraints, mechanism_rows
from pallas_sim.rigid.constraints.reactions import Reactions
from pallas_sim.rigid.model.state import State, Stepped
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline import data, implicit_damping, reporting, stages
from pallas_sim.rigid.pipeline.adhering import with_adhesion
from pallas_sim.rigid.pipeline.integrators import Motion, Rates, advance, runge_kutta, semi_implicit
from pallas_sim.rigid.pipeline.stages import Problem
from pallas_sim.rigid.sensors import Readings, sample_sensors
from pallas_sim.rigid.smooth import inertia
from pallas_sim.rigid.smooth.dynamics import Smooth, smooth_dynamics
from pallas_sim.rigid.smooth.forces import mass_times
from pallas_sim.rigid.smooth.kinematics import local_kinematics
from pallas_sim.rigid.solver import noslip

Solve = Callable[[Array], Array]


class _Dynamics(NamedTuple):
    """Forward dynamics at the solver's result."""

    smooth: Smooth
    reactions: Reactions
    qacc: Array
    held: Problem  # has no derivative


def step(state: State, system: System) -> Stepped:
    return step_from(at_rest_if_diverged(state, system), system)


def step_from(state: State, system: System, smooth: Smooth | None = None) -> Stepped:
    """From a state that is sound. A caller may have `smooth` already."""
    if system.opt.integrator == "rk4":
        motion = runge_kutta(state, system, _solved_rates)
    else:
        motion = _euler(state, system, _forward_dynamics(state, system, smooth))
    return advance(state, system, motion)


def observe(state: State, system: System) -> data.Data:
    state = at_rest_if_diverged(state, system)
    return _report(state, system, _forward_dynamics(state, system))


def step_with_data(state: State, system: System, as_mujoco: bool) -> tuple[Stepped, data.Data]:
    state = at_rest_if_diverged(state, system)
    if system.opt.integrator == "rk4":
        return reporting.runge_kutta_with_data(state, system, _solved_rates_with_data, as_mujoco)
    dynamics = _forward_dynamics(state, system)
    return advance(state, system, _euler(state, system, dynamics)), _report(state, system, dynamics)


def _report(state: State, system: System, dynamics: _Dynamics) -> data.Data:
    smooth, reactions, qacc, held = dynamics
    inertial_force = functools.partial(mass_times, system, smooth.poses, smooth.links)
    solve = functools.partial(inertia.back_solve, system.topology, held.mass.factor)
    qacc_smooth = _root(held.qacc_smooth, smooth.qfrc - inertial_force(held.qacc_smooth), solve)
    qfrc_constraint = inertial_force(qacc) - smooth.qfrc
    return data.assemble(state, smooth, reactions, qacc_smooth, qfrc_constraint)


def mass_solve(item: tuple[Array, Array, Array], system: System) -> Array:
    qpos, b, x = item
    poses = local_kinematics(system, Twofold(qpos))
    links = inertia.link_inertias(system, poses)
    mass = inertia.sparse_mass(*lax.stop_gradient((system, poses, links)))
    solve = functools.partial(inertia.back_solve, system.topology, inertia.factorize(system.topology, mass))
    return _root(x, b - mass_times(system, poses, links, x), solve)


def dense_mass(qpos: Array, system: System) -> Array:
    """Row by row, in loops of fixed length. Unlike the others, this twin has derivatives of every order."""
    nv = system.nv
    poses = local_kinematics(system, Twofold(qpos))
    links = inertia.link_inertias(system, poses)

    def fill_row(dof: Index, mass: Array) -> Array:
        qacc = indexed(jnp.zeros(nv, qpos.dtype)).at[dof].set(1)
        return mass.at[dof].set(mass_times(system, poses, links, qacc))

    return loop(0, nv, fill_row, jnp.zeros((nv, nv), qpos.dtype))


def _root(x: Array, shortfall: Array, solve: Solve, transposed: Solve | None = None) -> Array:
    """`x`, moving so that `shortfall` stays zero. `solve` inverts the rate at which x makes it fall."""
    change = lax.custom_linear_solve(
        lambda b: b,  # the matrix is held fixed, so nothing asks for its product
        plain(shortfall),
        solve=lambda _, b: plain(solve(b)),
        transpose_solve=lambda _, b: plain((transposed or solve)(b)),
    )
    return with_tangent(x, change)


def at_rest_if_diverged(state: State, system: System) -> State:
    """So that the NaN of an environment that blew up reaches no shared gradient."""
    rest = jax.tree.map(jnp.zeros_like, state).replace(qpos=lax.stop_gradient(system.qpos0))
    return indexed(choose(state.diverged, rest, state))


def _problem(
    state: State, system: System, smooth: Smooth, rows: Constraints, found: ContactBuffer
) -> Problem:
    constraints = rows.with_contacts(system, smooth.poses, found, state.qvel)
    mass = stages.factor_mass(system, smooth)
    qacc_smooth = stages.unconstrained_acceleration(system, smooth, mass)
    return Problem(smooth=smooth, found=found, constraints=constraints, mass=mass, qacc_smooth=qacc_smooth)


def _forward_dynamics(
    state: State, system: System, smooth: Smooth | None = None, is_solved: bool = True
) -> _Dynamics:
    """If the state `is_solved`, its warm start is the solution."""
    if smooth is None:
        smooth = smooth_dynamics(state, system)
    # Every DoF gets a friction row, so that a loss of zero has a slope too.
    rows = mechanism_rows(state, system, smooth.poses, smooth.tendons, system.nv)

    held_state, held_system = lax.stop_gradient((state, system))
    found = collide(held_system, lax.stop_gradient(smooth.poses), state.max_contacts)
    smooth = with_adhesion(state, system, smooth, found, differentiable=True)
    held = _problem(held_state, held_system, *lax.stop_gradient((smooth, rows)), found)
    if is_solved and not system.opt.noslip_iterations:  # that pass moves on from the minimum
        qacc = held_state.qacc_warmstart
    else:
        qacc = stages.minimum(held_state, held_system, held).qacc
    residuals, inverse_hessian = stages.curvature_at(held_state, held_system, held, qacc)

    reactions = Reactions(
        system=system,
        poses=smooth.poses,
        qvel=state.qvel,
        qacc=qacc,
        found=held.found,
        rows=rows,
        residuals=residuals,
        differentiable=True,
    )
    shortfall = reactions.added_to(smooth.qfrc) - mass_times(system, smooth.poses, smooth.links, qacc)
    qacc = _root(qacc, shortfall, inverse_hessian)
    reactions = reactions._replace(qacc=qacc)
    if system.opt.noslip_iterations:
        reactions = _without_slip(system, smooth, held, reactions)
    return _Dynamics(smooth=smooth, reactions=reactions, qacc=reactions.qacc, held=held)


def _solved_by_mass(system: System, smooth: Smooth, held: Problem, b: Array) -> Array:
    """The x that solves M x = b."""
    solve = functools.partial(inertia.back_solve, system.topology, held.mass.factor)
    x = solve(lax.stop_gradient(b))
    return _root(x, b - mass_times(system, smooth.poses, smooth.links, x), solve)


def _without_slip(system: System, smooth: Smooth, held: Problem, soft: Reactions) -> Reactions:
    solve = functools.partial(_solved_by_mass, system, smooth, held)
    stuck = noslip.stop_slip(soft, solve, inertia.trace(system.topology, held.mass.matrix))
    return soft._replace(qacc=stuck.qacc, residuals=stuck.residuals, have_slopes=True)


def _rates(state: State, dynamics: _Dynamics) -> Rates:
    actuation = dynamics.smooth.actuation
    return Rates(
        qacc=dynamics.qacc,
        act_dot=actuation.act_dot,
        actuator_length=actuation.length,
        ncon=state.ncon,
        precision_loss=state._precision_loss,
        samples=sample_sensors(Readings(state=state, smooth=dynamics.smooth, reactions=dynamics.reactions)),
    )


def _solved_rates(state: State, system: System) -> Rates:
    """The kernel keeps only the last of RK4's four solutions, so the twin finds each again."""
    return _rates(state, _forward_dynamics(state, system, is_solved=False))


def _solved_rates_with_data(state: State, system: System) -> Rates:
    dynamics = _forward_dynamics(state, system, is_solved=False)
    return _rates(state, dynamics)._replace(report=_report(state, system, dynamics))


def _euler(state: State, system: System, dynamics: _Dynamics) -> Motion:
    qacc = _damped(state, system, dynamics) if implicit_damping.is_implicit(system) else dynamics.qacc
    return semi_implicit(state, system, _rates(state, dynamics), qacc)


def _damped(state: State, system: System, dynamics: _Dynamics) -> Array:
    """The x that solves (M + dt D) x = M qacc."""
    smooth, _, qacc, held = dynamics
    solve = implicit_damping.solver(*lax.stop_gradient((state, system)), held.smooth, held.mass.matrix)
    damped = solve(inertia.multiply(system.topology, held.mass.matrix, lax.stop_gradient(qacc)))
    drag = system.opt.timestep * implicit_damping.times(state, system, smooth, damped)
    shortfall = mass_times(system, smooth.poses, smooth.links, qacc - damped) - drag
    return _root(damped, shortfall, solve, functools.partial(solve, transposed=True))

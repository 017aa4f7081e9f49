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

from pallas_sim.kernels import Index, choose, loop, put, with_tangent
from pallas_sim.rigid.constraints.assemble import mechanism_rows
from pallas_sim.rigid.constraints.reactions import Reactions
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline import data, implicit_damping, integrators
from pallas_sim.rigid.pipeline.forward import Posed, with_contacts
from pallas_sim.rigid.smooth import inertia
from pallas_sim.rigid.smooth.dynamics import Smooth, smooth_dynamics
from pallas_sim.rigid.smooth.forces import mass_times
from pallas_sim.rigid.smooth.kinematics import kinematics

Solve = Callable[[Array], Array]


def _root(x: Array, shortfall: Array, solve: Solve, transposed: Solve | None = None) -> Array:
    """`x`, moving so that `shortfall` stays zero. `solve` inverts the rate at which x makes it fall."""
    # The matrix is held fixed, so nothing asks for its product.
    solves = (lambda _, b: solve(b)), (lambda _, b: (transposed or solve)(b))
    return with_tangent(x, lax.custom_linear_solve(lambda b: b, shortfall, *solves))


class _Settled(NamedTuple):
    """The dynamics at the solver's result. `posed` is held fixed."""

    smooth: Smooth
    posed: Posed
    reactions: Reactions
    qacc: Array


def _settle(state: State, system: System, is_solved: bool = True) -> _Settled:
    smooth = smooth_dynamics(state, system)
    # Every DoF gets a friction row, so that a loss of zero has a slope too.
    rows = mechanism_rows(state, system, smooth.poses, smooth.tendons, system.nv)

    held_state, held_system, held, held_rows = lax.stop_gradient((state, system, smooth, rows))
    posed = with_contacts(held_state, held_system, held, held_rows)
    qacc = held_state.qacc_warmstart if is_solved else posed.solve(held_state, held_system).qacc
    residuals, inverse_hessian = posed.curvature_at(held_state, held_system, qacc)

    reactions = Reactions(system, smooth.poses, state.qvel, qacc, posed.found, rows, residuals, True)
    shortfall = reactions.added_to(smooth.qfrc) - mass_times(system, smooth.poses, smooth.links, qacc)
    qacc = _root(qacc, shortfall, inverse_hessian)
    return _Settled(smooth, posed, reactions._replace(qacc=qacc), qacc)


def advance(state: State, system: System) -> integrators.Stepped:
    state = _calmed(state, system)
    if system.opt.integrator != "rk4":
        return integrators.finish(state, system, _euler(state, system))

    def rates(state: State) -> integrators.Rates:
        now = _settle(state, system, is_solved=False)
        return now.qacc, now.smooth.actuation, state.ncon

    return integrators.finish(state, system, integrators.runge_kutta(state, system, rates))


def _calmed(state: State, system: System) -> State:
    """An environment that blew up is replaced by one at rest, so that its NaN reaches no shared gradient."""
    rest = jax.tree.map(jnp.zeros_like, state).replace(qpos=lax.stop_gradient(system.qpos0))
    return choose(state.diverged, rest, state)


def _euler(state: State, system: System) -> integrators.Motion:
    now = _settle(state, system)
    smooth, qacc = now.smooth, now.qacc
    if implicit_damping.is_implicit(system):
        mass = now.posed.mass
        solve = implicit_damping.solver(*lax.stop_gradient((state, system, smooth)), mass)
        damped = solve(inertia.multiply(system.topology, mass, lax.stop_gradient(qacc)))
        drag = system.opt.timestep * implicit_damping.times(state, system, smooth, damped)
        shortfall = mass_times(system, smooth.poses, smooth.links, qacc - damped) - drag
        qacc = _root(damped, shortfall, solve, functools.partial(solve, transposed=True))
    moved = integrators.accelerate(state, system, qacc, smooth.actuation)
    return integrators.Motion(*moved, now.qacc, state.ncon, state.ncon)


def observe(state: State, system: System) -> data.Data:
    state = _calmed(state, system)
    now = _settle(state, system)
    smooth, free = now.smooth, now.posed.qacc_smooth
    times = functools.partial(mass_times, system, smooth.poses, smooth.links)
    solve = functools.partial(inertia.back_solve, system.topology, now.posed.factor)
    solved = _root(free, smooth.qfrc - times(free), solve), times(now.qacc) - smooth.qfrc
    return data.assemble(state, smooth, now.reactions, *solved)


def mass_solve(item: tuple[Array, Array, Array], system: System) -> Array:
    (qpos, b, x), tree = item, system.topology
    poses = kinematics(system, qpos)
    links = inertia.link_inertias(system, poses)
    factor = inertia.factorize(tree, inertia.sparse_mass(*lax.stop_gradient((system, poses, links))))
    return _root(
        x, b - mass_times(system, poses, links, x), functools.partial(inertia.back_solve, tree, factor)
    )


def dense_mass(qpos: Array, system: System) -> Array:
    """Row by row, in loops of fixed length. Unlike the others, this twin has derivatives of every order."""
    poses, nv = kinematics(system, qpos), system.nv
    links = inertia.link_inertias(system, poses)

    def fill(dof: Index, mass: Array) -> Array:
        return put(mass, mass_times(system, poses, links, put(jnp.zeros(nv, qpos.dtype), 1, dof)), dof)

    return loop(0, nv, fill, jnp.zeros((nv, nv), qpos.dtype))

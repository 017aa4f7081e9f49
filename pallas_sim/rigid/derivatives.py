"""Twins of the kernels, which have their first derivatives without following any solver.

Where x solves F(x, p) = 0, it changes by -(dF/dx)^-1 (dF/dp) dp. The matrix dF/dx is factorised from values
that are held fixed. Only F itself is differentiated, in a form whose cost is linear in DoFs and contacts:
inverse dynamics, with no mass matrix and no Jacobian. A twin's items hold the solution that the kernel found.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_sim.rigid import constraints, damping, data, inertia, integrators
from pallas_sim.rigid.collision import Found, collide, touch_again
from pallas_sim.rigid.dynamics import Smooth, smooth_dynamics, with_inertia
from pallas_sim.rigid.forces import joint_forces, mass_times
from pallas_sim.rigid.kinematics import kinematics
from pallas_sim.rigid.loops import Array, Index, add, choose, get, get_all, loop, loop_used, over, put
from pallas_sim.rigid.rows import Rows, pushing, pyramid_edges, pyramid_sum
from pallas_sim.rigid.shapes import Touch
from pallas_sim.rigid.solver import Problem, curvature_at, row_force, solve
from pallas_sim.rigid.spatial import cross, dot, matvec, vecmat
from pallas_sim.rigid.state import State
from pallas_sim.rigid.system import System

Solve = Callable[[Array], Array]


@jax.custom_jvp
def with_tangent(value: Any, like: Any) -> Any:
    """`value`, with the derivative of `like`."""
    return value


with_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[1]))


def _root(x: Array, shortfall: Array, solve: Solve, transposed: Solve | None = None) -> Array:
    """`x`, moving so that `shortfall` stays zero. `solve` inverts the rate at which x makes it fall."""
    # The matrix is held fixed, so nothing asks for its product.
    solves = (lambda _, b: solve(b)), (lambda _, b: (transposed or solve)(b))
    return with_tangent(x, lax.custom_linear_solve(lambda b: b, shortfall, *solves))


class _Settled(NamedTuple):
    """The dynamics at the solver's result. `problem`, `found` and `residuals` are held fixed."""

    smooth: Smooth
    problem: Problem
    found: Found
    residuals: Array  # of the pyramids
    qacc: Array


def _settle(state: State, system: System, is_solved: bool = True) -> _Settled:
    smooth = smooth_dynamics(state, system)
    # Every DoF gets a friction row, so that a loss of zero has a slope too.
    joints = constraints.joint_rows(system, state.qpos, state.qvel, system.nv)

    held_state, held_system, held = lax.stop_gradient((state, system, smooth))
    found = collide(held_system, held.poses, state.max_contacts)
    pyramids = constraints.pyramids(held_system, held.poses, found, held_state.qpos, held_state.qvel)
    rows = constraints.Constraints(*lax.stop_gradient(joints), pyramids)
    problem = with_inertia(held_system, held, found, rows).problem(held_system)
    qacc = held_state.qacc_warmstart if is_solved else solve(problem, held_state.qacc_warmstart).qacc
    residuals, inverse_hessian = curvature_at(problem, qacc)

    now = _Settled(smooth, problem, found, residuals[-1] if pyramids else qacc, qacc)
    force = smooth.qfrc + _pyramid_forces(state, system, now)
    for kind, residual in zip(filter(None, joints), residuals):
        force = _add_joint_forces(kind, residual, qacc, force)
    shortfall = force - mass_times(system, smooth.poses, smooth.links, qacc)
    return now._replace(qacc=_root(qacc, shortfall, inverse_hessian))


def _add_joint_forces(rows: Rows, residuals: Array, qacc: Array, qfrc: Array) -> Array:
    # Each residual takes the value that decided the Hessian, so that both see the same rows as active.
    def push(slot: Index, qfrc: Array) -> Array:
        residual = with_tangent(get(residuals, slot), rows.times(slot, qacc) - get(rows.aref, slot))
        return rows.add_force(slot, row_force(rows, slot, residual)[0], qfrc)

    return loop_used(rows.used, len(residuals), push, qfrc)


def _pyramid_forces(state: State, system: System, now: _Settled) -> Array:
    tree, poses = system.topology, now.smooth.poses

    def limit_ball(slot: Index, joint: Index, address: Index, dof: Index, qfrc: Array) -> Array:
        soft, stiffness, axis = constraints.ball_limit_terms(system, state.qpos, joint, address, dof)
        speed, rate = (-dot(axis, get(x, dof, size=3)) for x in (state.qvel, now.qacc))
        residual = with_tangent(get(now.residuals, slot, 0), rate - soft.reference(speed))
        return add(qfrc, -4 * pushing(-stiffness * residual) * axis, dof)

    qfrc = over(constraints.numbered(tree.ball_limits), limit_ball, jnp.zeros_like(state.qvel))
    if not tree.pairs:
        return qfrc
    contact = _contacts(state, system, now)

    def press(k: Index, wrenches: Array) -> Array:
        _, edges, point = contact(k)
        force = vecmat(pyramid_sum(edges), point.directions)
        for side, last in zip((-force, force), point.chains):
            arm = point.pos - get(poses.origin, jnp.maximum(last, 0))
            wrenches = add(wrenches, jnp.concatenate([cross(arm, side), side]), last + 1)
        return wrenches

    wrenches = loop_used(now.found.kept, state.max_contacts, press, jnp.zeros((tree.nv + 1, 6), qfrc.dtype))
    return qfrc + joint_forces(system, poses, wrenches[1:])


def _contacts(
    state: State, system: System, now: _Settled
) -> Callable[[Index], tuple[Touch, Array, constraints.Point]]:
    """A function that gives one contact, the forces on the edges of its pyramid, and where they act."""
    tree, poses, found = system.topology, now.smooth.poses, now.found
    motions = [inertia.link_motions(tree, poses, rates) for rates in (state.qvel, now.qacc)]

    def along_edges(point: constraints.Point, motions: Array) -> Array:
        def carried(last: Index) -> Array:
            motion = get(motions, last + 1)
            return motion[3:] + cross(motion[:3], point.pos - get(poses.origin, jnp.maximum(last, 0)))

        return pyramid_edges(matvec(point.directions, carried(point.chains[1]) - carried(point.chains[0])))

    def contact(k: Index) -> tuple[Touch, Array, constraints.Point]:
        touch = with_tangent(get_all(found.touch, k), touch_again(system, poses, found, k))
        soft, stiffness, point = constraints.contact_terms(system, get(found.pair, k), touch)
        speed, rate = (along_edges(point, x) for x in motions)
        residual = with_tangent(get(now.residuals, k + len(tree.ball_limits)), rate - soft.reference(speed))
        return touch, pushing(-stiffness * residual), point

    return contact


def advance(state: State, system: System) -> integrators.Stepped:
    state = _calmed(state, system)
    if system.opt.integrator != "rk4":
        return integrators.finish(state, system, _euler(state, system))

    def rates(state: State) -> tuple[Array, Array]:
        return _settle(state, system, is_solved=False).qacc, state.ncon

    return integrators.finish(state, system, integrators.runge_kutta(state, system, rates))


def _calmed(state: State, system: System) -> State:
    """An environment that blew up is replaced by one at rest, so that its NaN reaches no shared gradient."""
    rest = jax.tree.map(jnp.zeros_like, state).replace(qpos=lax.stop_gradient(system.qpos0))
    return choose(state.diverged, rest, state)


def _euler(state: State, system: System) -> integrators.Motion:
    now = _settle(state, system)
    smooth, qacc = now.smooth, now.qacc
    if damping.is_implicit(system):
        mass = now.problem.mass
        solve = damping.solver(*lax.stop_gradient((state, system, smooth)), mass)
        damped = solve(inertia.multiply(system.topology, mass, lax.stop_gradient(qacc)))
        drag = system.opt.timestep * damping.times(state, system, smooth, damped)
        shortfall = mass_times(system, smooth.poses, smooth.links, qacc - damped) - drag
        qacc = _root(damped, shortfall, solve, functools.partial(solve, transposed=True))
    return integrators.Motion(*integrators.accelerate(state, system, qacc), now.qacc, state.ncon, state.ncon)


def observe(state: State, system: System) -> data.Data:
    state = _calmed(state, system)
    now = _settle(state, system)
    smooth, free = now.smooth, now.problem.qacc_smooth
    times = functools.partial(mass_times, system, smooth.poses, smooth.links)
    solve = functools.partial(inertia.back_solve, system.topology, now.problem.factor)
    solved = now.qacc, _root(free, smooth.qfrc - times(free), solve), times(now.qacc) - smooth.qfrc
    contact = _contacts(state, system, now)
    return data.assemble(system, smooth, solved, now.found, lambda k: contact(k)[:2])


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

"""One time step of one environment: Euler with implicit damping, implicitfast, or RK4."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_sim.rigid import inertia
from pallas_sim.rigid.actuation import add_actuator_damping
from pallas_sim.rigid.dynamics import Dynamics, forward_dynamics
from pallas_sim.rigid.loops import Array, Index, add, get, loop, over, put, when
from pallas_sim.rigid.spatial import cross, dot, matvec, quat_exp, quat_mul, quat_to_mat, unit
from pallas_sim.rigid.state import State
from pallas_sim.rigid.system import System

BLOWN_UP = 1e10  # MuJoCo's mjMAXVAL


class Stepped(NamedTuple):
    """The fields of a State that a step changes."""

    time: Array
    qpos: Array
    qvel: Array
    qacc_warmstart: Array
    ncon: Array
    contacts_needed: Array
    diverged: Array


def advance(state: State, system: System) -> Stepped:
    qpos, qvel, qacc, ncon, most = (_runge_kutta if system.opt.integrator == "rk4" else _euler)(state, system)
    sane = jnp.all(jnp.abs(qpos) < BLOWN_UP) & jnp.all(
        (jnp.abs(qvel) < BLOWN_UP) & (jnp.abs(qacc) < BLOWN_UP)
    )
    diverged = state.diverged | ~sane
    # The contacts of an environment that blew up say nothing about the room that the others need.
    needed = jnp.where(diverged, state.contacts_needed, jnp.maximum(state.contacts_needed, most))
    return Stepped(state.time + system.opt.timestep, qpos, qvel, qacc, ncon, needed, diverged)


def displace(system: System, qpos: Array, step: Array) -> Array:
    """Moves `qpos` by `step`, a velocity times a time."""
    tree = system.topology

    def scalar(_: Index, address: Index, dof: Index, qpos: Array) -> Array:
        return add(qpos, get(step, dof), address)

    def translation(_: Index, address: Index, dof: Index, qpos: Array) -> Array:
        return add(qpos, get(step, dof, size=3), address)

    def rotation(_: Index, address: Index, dof: Index, qpos: Array) -> Array:
        return put(
            qpos, quat_mul(unit(get(qpos, address, size=4))[0], quat_exp(get(step, dof, size=3))), address
        )

    qpos = over(tree.translations, translation, over(tree.scalar_joints, scalar, qpos))
    return over(tree.rotations, rotation, qpos)


def _euler(state: State, system: System) -> tuple[Array, ...]:
    """Semi-implicit in position, and implicit in the forces that the integrator's damping matrix covers."""
    dynamics, dt = forward_dynamics(state, system), system.opt.timestep
    qacc = dynamics.solution.qacc
    if system.opt.integrator == "implicitfast":
        qacc = _implicit_acceleration(state, system, dynamics)
    elif system.topology.enabled("eulerdamp", "damper"):
        damped = jnp.any(system.dof_damping != 0) | jnp.any(system.dof_dampingpoly != 0)
        qacc = when(damped, lambda _: _implicit_acceleration(state, system, dynamics), qacc)
    qvel = state.qvel + dt * qacc
    ncon = dynamics.found.total
    return displace(system, state.qpos, dt * qvel), qvel, dynamics.solution.qacc, ncon, ncon


def _implicit_acceleration(state: State, system: System, dynamics: Dynamics) -> Array:
    """Solves (M + dt D) qacc = force."""
    tree, dt, force = system.topology, system.opt.timestep, dynamics.solution.qfrc_total
    fast = system.opt.integrator == "implicitfast"

    def damp(dof: Index, matrix: Array) -> Array:
        return add(matrix, dt * get(dynamics.damping, dof), dof, get(tree.dof_depth, dof))

    matrix = loop(0, tree.nv, damp, dynamics.mass)
    if fast:
        matrix = add_actuator_damping(system, state.qpos, dt * dynamics.actuation.damping, matrix)
    qacc = inertia.back_solve(tree, inertia.factorize(tree, matrix), force)

    def spin(_: Index, address: Index, dof: Index, qacc: Array) -> Array:
        own = _free_block(dynamics.mass, dof)
        own = own - jnp.diag(get(system.dof_armature, dof, size=6))
        axes = quat_to_mat(unit(get(state.qpos, address + 3, size=4))[0])
        slope = _gyroscopic_slope(own, axes, get(state.qvel, dof + 3, size=3))
        return put(qacc, _solve_small(_free_block(matrix, dof) + dt * slope, get(force, dof, size=6)), dof)

    return over(tree.loose_bodies, spin, qacc) if fast else qacc


def _free_block(matrix: Array, dof: Index) -> Array:
    rows = [list(get(matrix, dof + i, 0, size=i + 1)) for i in range(6)]
    return jnp.stack([jnp.stack([rows[max(i, j)][min(i, j)] for j in range(6)]) for i in range(6)])


def _gyroscopic_slope(mass: Array, axes: Array, spin: Array) -> Array:
    """The derivative of a free body's bias force by its velocity; left out, a tumbling body gains energy.

    With C and I the coupling and rotational blocks of its mass matrix, the bias is ((R w) x C w, w x I w).
    """
    coupling, rotational = mass[:3, 3:], mass[3:, 3:]
    columns = [jnp.zeros(6, mass.dtype)] * 3
    for k, direction in enumerate(jnp.eye(3, dtype=mass.dtype)):
        force = cross(axes[:, k], matvec(coupling, spin)) + cross(matvec(axes, spin), coupling[:, k])
        torque = cross(direction, matvec(rotational, spin)) + cross(spin, rotational[:, k])
        columns.append(jnp.concatenate([force, torque]))
    return jnp.stack(columns, axis=1)


def _solve_small(matrix: Array, b: Array) -> Array:
    """Gauss-Jordan elimination. The matrix is close to a mass matrix, so it needs no pivoting."""
    rows = list(jnp.concatenate([matrix, b[:, None]], axis=1))
    for k in range(len(rows)):
        pivot_row = rows[k] * (1 / rows[k][k])
        rows = [pivot_row if i == k else row - row[k] * pivot_row for i, row in enumerate(rows)]
    return jnp.stack([row[-1] for row in rows])


def _rotation_rates(system: System, step: Array, qvel: Array) -> Array:
    """The rate of `step` when the velocity there is `qvel`. They differ for rotations (Munthe-Kaas)."""

    def correct(_: Index, address: Index, dof: Index, rates: Array) -> Array:
        rotation, spin = get(step, dof, size=3), get(qvel, dof, size=3)
        square = dot(rotation, rotation)
        small = square < 0.01  # where the closed form cancels
        half = jnp.sqrt(jnp.where(small, 1, square)) / 2
        series = 1 / 12 + square * (1 / 720 + square * (1 / 30240 + square / 1209600))
        bortz = jnp.where(small, series, (1 - half * jnp.cos(half) / jnp.sin(half)) / (4 * half**2))
        turn = cross(rotation, spin)
        return put(rates, spin + turn / 2 + bortz * cross(rotation, turn), dof)

    return over(system.topology.rotations, correct, qvel)


class _Stage(NamedTuple):
    rate: Array
    qacc: Array
    mean_rate: Array
    mean_qacc: Array
    ncon: Array
    most: Array


def _runge_kutta(state: State, system: System) -> tuple[Array, ...]:
    """The classical fourth-order method, as a loop, so that the dynamics are compiled once."""
    dt = system.opt.timestep
    tableau = np.array([[0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1, 1 / 6]], state.qpos.dtype)

    def stage(k: Index, last: _Stage) -> _Stage:
        ahead, weight = get(tableau, k)
        step, qvel = ahead * dt * last.rate, state.qvel + ahead * dt * last.qacc
        dynamics = forward_dynamics(state.replace(qpos=displace(system, state.qpos, step), qvel=qvel), system)
        rate, qacc, ncon = _rotation_rates(system, step, qvel), dynamics.solution.qacc, dynamics.found.total
        means = last.mean_rate + weight * rate, last.mean_qacc + weight * qacc
        return _Stage(rate, qacc, *means, ncon, jnp.maximum(last.most, ncon))

    zeros = jnp.zeros_like(state.qvel)
    end = loop(0, 4, stage, _Stage(zeros, zeros, zeros, zeros, jnp.int32(0), jnp.int32(0)))
    qpos = displace(system, state.qpos, dt * end.mean_rate)
    return qpos, state.qvel + dt * end.mean_qacc, end.qacc, end.ncon, end.most

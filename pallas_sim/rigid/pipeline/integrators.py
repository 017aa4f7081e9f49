"""One time step of one environment: Euler with implicit damping, implicitfast, or RK4."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.quaternions import conjugate, quat_exp, quat_log, quat_mul
from pallas_sim.geometry.vectors import cross, dot, unit
from pallas_sim.kernels import Index, add, get, loop, over, put, when
from pallas_sim.rigid.model.state import State, is_sane
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline import implicit_damping
from pallas_sim.rigid.pipeline.forward import Dynamics, forward_dynamics
from pallas_sim.rigid.smooth.actuation import Actuation, next_activation


class Stepped(NamedTuple):
    """The fields of a State that a step changes."""

    time: Array
    qpos: Array
    qvel: Array
    act: Array
    qacc_warmstart: Array
    ncon: Array
    contacts_needed: Array
    diverged: Array


class Motion(NamedTuple):
    qpos: Array
    qvel: Array
    act: Array
    qacc: Array  # the solver's last result
    ncon: Array
    most: Array  # contacts in any stage


Rates = tuple[Array, Actuation, Array]  # qacc, what the actuators do, and the number of contacts


def advance(state: State, system: System) -> Stepped:
    def rates(state: State) -> Rates:
        dynamics = forward_dynamics(state, system)
        return dynamics.solution.qacc, dynamics.smooth.actuation, dynamics.found.total

    if system.opt.integrator == "rk4":
        return finish(state, system, runge_kutta(state, system, rates))
    return finish(state, system, euler(state, system, forward_dynamics(state, system)))


def finish(state: State, system: System, motion: Motion) -> Stepped:
    qpos, qvel, act, qacc, ncon, most = motion
    diverged = state.diverged | ~(is_sane(qpos) & is_sane(qvel) & is_sane(qacc))
    if len(act):
        diverged |= ~is_sane(act)
    # The contacts of an environment that blew up say nothing about the room that the others need.
    needed = jnp.where(diverged, state.contacts_needed, jnp.maximum(state.contacts_needed, most))
    return Stepped(state.time + system.opt.timestep, qpos, qvel, act, qacc, ncon, needed, diverged)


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


def difference(system: System, start: Array, end: Array) -> Array:
    """The step by which `displace` takes `start` to `end`."""
    tree = system.topology

    def linear(size: int, _: Index, address: Index, dof: Index, step: Array) -> Array:
        return put(step, get(end, address, size=size) - get(start, address, size=size), dof)

    def rotation(_: Index, address: Index, dof: Index, step: Array) -> Array:
        before, after = (unit(get(qpos, address, size=4))[0] for qpos in (start, end))
        return put(step, quat_log(quat_mul(conjugate(before), after)), dof)

    step = over(tree.scalar_joints, functools.partial(linear, 1), jnp.zeros(tree.nv, start.dtype))
    return over(tree.rotations, rotation, over(tree.translations, functools.partial(linear, 3), step))


def euler(state: State, system: System, dynamics: Dynamics) -> Motion:
    qacc = dynamics.solution.qacc

    def damped(_: Array) -> Array:
        return implicit_damping.solver(state, system, dynamics.smooth, dynamics.mass)(
            dynamics.solution.qfrc_total
        )

    if system.opt.integrator == "implicitfast":
        qacc = damped(qacc)
    elif implicit_damping.is_implicit(system):
        qacc = when(jnp.any(system.dof_damping != 0) | jnp.any(system.dof_dampingpoly != 0), damped, qacc)
    ncon = dynamics.found.total
    return Motion(
        *accelerate(state, system, qacc, dynamics.smooth.actuation), dynamics.solution.qacc, ncon, ncon
    )


def accelerate(state: State, system: System, qacc: Array, actuation: Actuation) -> tuple[Array, Array, Array]:
    """Semi-implicit Euler: the new position follows from the new velocity."""
    qvel = state.qvel + system.opt.timestep * qacc
    act = next_activation(system, state.act, actuation.act_dot, actuation.length)
    return displace(system, state.qpos, system.opt.timestep * qvel), qvel, act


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


class _Slope(NamedTuple):
    rate: Array
    qacc: Array
    act_dot: Array


class _Stage(NamedTuple):
    last: _Slope
    mean: _Slope
    length: Array  # of the actuators, in the first stage
    ncon: Array
    most: Array


def runge_kutta(state: State, system: System, rates: Callable[[State], Rates]) -> Motion:
    """The classical method, as a loop, so that `rates` is compiled once."""
    dt = system.opt.timestep
    tableau = np.array([[0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1, 1 / 6]], state.qpos.dtype)

    def stage(k: Index, before: _Stage) -> _Stage:
        ahead, weight = get(tableau, k)
        step, faster, stronger = (ahead * dt * x for x in before.last)
        moved = state.replace(qpos=displace(system, state.qpos, step), qvel=state.qvel + faster)
        qacc, actuation, ncon = rates(moved.replace(act=state.act + stronger, time=state.time + ahead * dt))
        slope = _Slope(_rotation_rates(system, step, moved.qvel), qacc, actuation.act_dot)
        mean = _Slope(*(total + weight * x for total, x in zip(before.mean, slope)))
        length = jnp.where(k == 0, actuation.length, before.length)
        return _Stage(slope, mean, length, ncon, jnp.maximum(before.most, ncon))

    zeros = _Slope(*map(jnp.zeros_like, (state.qvel, state.qvel, state.act)))
    end = loop(0, 4, stage, _Stage(zeros, zeros, jnp.zeros_like(state.ctrl), jnp.int32(0), jnp.int32(0)))
    qpos, qvel = displace(system, state.qpos, dt * end.mean.rate), state.qvel + dt * end.mean.qacc
    act = next_activation(system, state.act, end.mean.act_dot, end.length)
    return Motion(qpos, qvel, act, end.last.qacc, end.ncon, end.most)

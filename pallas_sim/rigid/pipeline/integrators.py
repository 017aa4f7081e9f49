"""From accelerations to the next state: Euler with implicit damping, implicitfast, or RK4."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.quaternions import conjugate, quat_exp, quat_log, quat_mul
from pallas_sim.geometry.vectors import cross, dot, unit
from pallas_sim.kernels import Index, add, get, loop, over, put, when
from pallas_sim.pytree import Struct
from pallas_sim.rigid.model.state import State, is_sane
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.pipeline import implicit_damping
from pallas_sim.rigid.pipeline.stages import Dynamics
from pallas_sim.rigid.smooth.actuation import next_activation


class Rates(NamedTuple):
    """What an integrator needs of forward dynamics."""

    qacc: Array  # (nv,) the solver's result
    act_dot: Array  # (na,)
    actuator_length: Array  # (nu,)
    ncon: Array


class Motion(NamedTuple):
    """What an integrator makes of one time step."""

    displacement: Array  # (nv,)
    qvel: Array
    act: Array
    qacc: Array  # the solver's last result
    ncon: Array  # in the last evaluation of the dynamics
    most_contacts: Array  # in any evaluation


class Stepped(Struct):
    """The fields of a State that a step changes."""

    time: Array
    qpos: Array
    qvel: Array
    act: Array
    qacc_warmstart: Array
    ncon: Array
    contacts_needed: Array
    diverged: Array

    @classmethod
    def of(cls, state: State) -> Self:
        return cls(**{name: getattr(state, name) for name in cls.__annotations__})

    def into(self, state: State) -> State:
        return state.replace(**vars(self))


def rates_of(dynamics: Dynamics) -> Rates:
    actuation = dynamics.problem.smooth.actuation
    return Rates(
        qacc=dynamics.solution.qacc,
        act_dot=actuation.act_dot,
        actuator_length=actuation.length,
        ncon=dynamics.problem.found.total,
    )


def advance(state: State, system: System, motion: Motion) -> Stepped:
    """Moves the positions and the clock on, and keeps the records of blow-ups and of contacts."""
    qpos = displace(system, state.qpos, motion.displacement)
    is_sound = is_sane(qpos) & is_sane(motion.qvel) & is_sane(motion.qacc) & is_sane(motion.act)
    diverged = state.diverged | ~is_sound
    # The contacts of an environment that blew up say nothing about the room that the others need.
    most_contacts = jnp.where(diverged, 0, motion.most_contacts)
    return Stepped(
        time=state.time + system.opt.timestep,
        qpos=qpos,
        qvel=motion.qvel,
        act=motion.act,
        qacc_warmstart=motion.qacc,
        ncon=motion.ncon,
        contacts_needed=jnp.maximum(state.contacts_needed, most_contacts),
        diverged=diverged,
    )


def displace(system: System, qpos: Array, step: Array) -> Array:
    """Moves `qpos` by `step`, a velocity times a time."""
    tree = system.topology

    def scalar(_: Index, address: Index, dof: Index, qpos: Array) -> Array:
        return add(qpos, get(step, dof), address)

    def translation(_: Index, address: Index, dof: Index, qpos: Array) -> Array:
        return add(qpos, get(step, dof, size=3), address)

    def rotation(_: Index, address: Index, dof: Index, qpos: Array) -> Array:
        quat, _ = unit(get(qpos, address, size=4))
        return put(qpos, quat_mul(quat, quat_exp(get(step, dof, size=3))), address)

    qpos = over(tree.scalar_joints, scalar, qpos)
    qpos = over(tree.translations, translation, qpos)
    return over(tree.rotations, rotation, qpos)


def difference(system: System, start: Array, end: Array) -> Array:
    """The step by which `displace` takes `start` to `end`."""
    tree = system.topology

    def linear(size: int, _: Index, address: Index, dof: Index, step: Array) -> Array:
        return put(step, get(end, address, size=size) - get(start, address, size=size), dof)

    def rotation(_: Index, address: Index, dof: Index, step: Array) -> Array:
        before, _ = unit(get(start, address, size=4))
        after, _ = unit(get(end, address, size=4))
        return put(step, quat_log(quat_mul(conjugate(before), after)), dof)

    step = jnp.zeros(tree.nv, start.dtype)
    step = over(tree.scalar_joints, functools.partial(linear, 1), step)
    step = over(tree.translations, functools.partial(linear, 3), step)
    return over(tree.rotations, rotation, step)


def euler(state: State, system: System, dynamics: Dynamics) -> Motion:
    """The integrators "euler" and "implicitfast", which differ in the damping that they take implicitly."""
    problem, solution = dynamics

    def damped(_: Array) -> Array:
        solve = implicit_damping.solver(state, system, problem.smooth, problem.mass.matrix)
        return solve(solution.qfrc_total)

    qacc = solution.qacc
    if system.opt.integrator == "implicitfast":
        qacc = damped(qacc)
    elif implicit_damping.is_implicit(system):
        has_damping = jnp.any(system.dof_damping != 0) | jnp.any(system.dof_dampingpoly != 0)
        qacc = when(has_damping, damped, qacc)
    return semi_implicit(state, system, rates_of(dynamics), qacc)


def semi_implicit(state: State, system: System, rates: Rates, qacc: Array) -> Motion:
    """The velocity changes by `qacc`, and the position then follows the new velocity."""
    dt = system.opt.timestep
    qvel = state.qvel + dt * qacc
    return Motion(
        displacement=dt * qvel,
        qvel=qvel,
        act=next_activation(system, state.act, rates.act_dot, rates.actuator_length),
        qacc=rates.qacc,
        ncon=rates.ncon,
        most_contacts=rates.ncon,
    )


class _Slope(NamedTuple):
    """The rates of the displacement, of qvel and of act."""

    velocity: Array
    qacc: Array
    act_dot: Array


class _Progress(NamedTuple):
    last: _Slope
    mean: _Slope  # weighted, of the evaluations so far
    actuator_length: Array  # in the first evaluation
    ncon: Array
    most_contacts: Array


def runge_kutta(state: State, system: System, rates_at: Callable[[State, System], Rates]) -> Motion:
    """The classical method of order four, as a loop, so that `rates_at` is compiled once."""
    dt = system.opt.timestep
    tableau = np.array([[0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1, 1 / 6]], state.qpos.dtype)

    def evaluate(k: Index, before: _Progress) -> _Progress:
        fraction, weight = get(tableau, k)
        ahead = fraction * dt
        displacement = ahead * before.last.velocity
        trial = state.replace(
            time=state.time + ahead,
            qpos=displace(system, state.qpos, displacement),
            qvel=state.qvel + ahead * before.last.qacc,
            act=state.act + ahead * before.last.act_dot,
        )
        rates = rates_at(trial, system)
        velocity = _displacement_rate(system, displacement, trial.qvel)
        slope = _Slope(velocity=velocity, qacc=rates.qacc, act_dot=rates.act_dot)
        return _Progress(
            last=slope,
            mean=jax.tree.map(lambda total, x: total + weight * x, before.mean, slope),
            actuator_length=jnp.where(k == 0, rates.actuator_length, before.actuator_length),
            ncon=rates.ncon,
            most_contacts=jnp.maximum(before.most_contacts, rates.ncon),
        )

    at_rest = jnp.zeros_like(state.qvel)
    flat = _Slope(velocity=at_rest, qacc=at_rest, act_dot=jnp.zeros_like(state.act))
    start = _Progress(
        last=flat,
        mean=flat,
        actuator_length=jnp.zeros_like(state.ctrl),
        ncon=jnp.int32(0),
        most_contacts=jnp.int32(0),
    )
    end = loop(0, 4, evaluate, start)
    return Motion(
        displacement=dt * end.mean.velocity,
        qvel=state.qvel + dt * end.mean.qacc,
        act=next_activation(system, state.act, end.mean.act_dot, end.actuator_length),
        qacc=end.last.qacc,
        ncon=end.ncon,
        most_contacts=end.most_contacts,
    )


def _displacement_rate(system: System, displacement: Array, qvel: Array) -> Array:
    """How fast a displacement grows when the velocity is `qvel`. They differ for rotations (Munthe-Kaas)."""

    def correct(_: Index, address: Index, dof: Index, rates: Array) -> Array:
        rotation = get(displacement, dof, size=3)
        spin = get(qvel, dof, size=3)
        square = dot(rotation, rotation)
        small = square < 0.01  # where the closed form cancels
        half = jnp.sqrt(jnp.where(small, 1, square)) / 2
        series = 1 / 12 + square * (1 / 720 + square * (1 / 30240 + square / 1209600))
        bortz = jnp.where(small, series, (1 - half * jnp.cos(half) / jnp.sin(half)) / (4 * half**2))
        turn = cross(rotation, spin)
        return put(rates, spin + turn / 2 + bortz * cross(rotation, turn), dof)

    return over(system.topology.rotations, correct, qvel)

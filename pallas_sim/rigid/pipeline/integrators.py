"""From accelerations to the next state: Euler with implicit damping, implicitfast, implicit or RK4."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ds

from pallas_sim.geometry.quaternions import UPRIGHT, conjugate, quat_exp, quat_log, quat_mul
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import cross, dot, unit
from pallas_sim.kernels import Index, choose, empty, indexed, loop, over, plain, when
from pallas_sim.rigid.model import digits
from pallas_sim.rigid.model.history import aged, next_history
from pallas_sim.rigid.model.records import Joint
from pallas_sim.rigid.model.state import State, Stepped, is_sane
from pallas_sim.rigid.model.system import IMPLICIT, System
from pallas_sim.rigid.pipeline import implicit_damping
from pallas_sim.rigid.pipeline.precision import precision_loss
from pallas_sim.rigid.pipeline.stages import Dynamics, reactions_of
from pallas_sim.rigid.sensors import Readings, sample_sensors
from pallas_sim.rigid.smooth.actuation import next_activation
from pallas_sim.rigid.smooth.kinematics import quat_at


class Rates(NamedTuple):
    """What an integrator needs of forward dynamics."""

    qacc: Array  # (nv,) the solver's result
    act_dot: Array  # (na,)
    actuator_length: Array  # (nu,)
    ncon: Array
    precision_loss: Array
    samples: Array | None  # of the sensors, for the history
    report: Any = None  # whatever else the caller wants to keep of this evaluation


class Reports(NamedTuple):
    """What RK4 keeps of its four evaluations."""

    first: Any
    last: Any
    mean_qacc: Array


class Motion(NamedTuple):
    """What an integrator makes of one time step."""

    displacement: Array  # (nv,)
    qvel: Array
    act: Array
    qacc: Array  # the solver's last result
    ncon: Array  # in the last evaluation of the dynamics
    most_contacts: Array  # in any evaluation
    precision_loss: Array  # likewise
    samples: Array | None  # in the first evaluation
    reports: Reports | None = None


def rates_of(state: State, system: System, dynamics: Dynamics) -> Rates:
    actuation = dynamics.problem.smooth.actuation
    now = Readings(
        state=state, smooth=dynamics.problem.smooth, reactions=reactions_of(state, system, dynamics)
    )
    return Rates(
        qacc=dynamics.solution.qacc,
        act_dot=actuation.act_dot,
        actuator_length=actuation.length,
        ncon=dynamics.problem.found.total,
        precision_loss=precision_loss(system, dynamics.problem),
        samples=sample_sensors(now),
    )


def advance(state: State, system: System, motion: Motion) -> Stepped:
    """Moves the positions and the clock on, and keeps the records of blow-ups and of contacts."""
    time = state._whole_time.plus_small(system.opt.timestep)
    qpos = displaced(system, state._whole_qpos, motion.displacement)
    is_sound = is_sane(qpos.high) & is_sane(motion.qvel) & is_sane(motion.qacc) & is_sane(motion.act)
    diverged = state.diverged | ~is_sound
    # The contacts of an environment that blew up say nothing about the room that the others need.
    most_contacts = jnp.where(diverged, 0, motion.most_contacts)
    return Stepped(
        **digits.as_fields(time, qpos),
        qvel=motion.qvel,
        act=motion.act,
        qacc_warmstart=motion.qacc,
        ncon=motion.ncon,
        contacts_needed=jnp.maximum(state.contacts_needed, most_contacts),
        diverged=diverged,
        _precision_loss=state._precision_loss | motion.precision_loss,
        history=next_history(system, state.history, state.ctrl, motion.samples),
    )


def displace(system: System, qpos: Array, step: Array) -> Array:
    """Moves `qpos` by `step`, a velocity times a time."""
    return displaced(system, Twofold(qpos), step).high


def displaced(system: System, qpos: Twofold, step: Array) -> Twofold:
    """Every entry changes by an addition, a quaternion's too, so that its remainder takes what rounds off."""
    tree = system.topology
    start, step = indexed((qpos.high, step))

    def linear(size: int, at: Joint, increment: Array) -> Array:
        return increment.at[ds(at.qposadr, size)].set(step[ds(at.dofadr, size)])

    def rotation(at: Joint, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        start, increment = carry
        quat = start[ds(at.qposadr, 4)]
        direction, length = unit(quat)
        # Normalising would round the direction. An increment along the quaternion cannot.
        is_unit = jnp.abs(length - 1) < 0.5
        to_unit_length = quat * (1 / jnp.where(is_unit, length, 1) - 1)
        turn = quat_mul(direction, quat_exp(step[ds(at.dofadr, 3)]) - jnp.array(UPRIGHT, quat.dtype))
        start = start.at[ds(at.qposadr, 4)].set(jnp.where(is_unit, quat, direction))
        return start, increment.at[ds(at.qposadr, 4)].set(to_unit_length + turn)

    increment = empty((tree.nq,), step.dtype)
    increment = over(tree.scalar_joints, functools.partial(linear, 1), increment)
    increment = over(tree.translations, functools.partial(linear, 3), increment)
    start, increment = plain(over(tree.rotations, rotation, (start, increment)))
    return Twofold(start, qpos.low).plus_small(increment)


def difference(system: System, start: Array, end: Array) -> Array:
    """The step by which `displace` takes `start` to `end`."""
    tree = system.topology

    def linear(size: int, at: Joint, step: Array) -> Array:
        return step.at[ds(at.dofadr, size)].set(end[ds(at.qposadr, size)] - start[ds(at.qposadr, size)])

    def rotation(at: Joint, step: Array) -> Array:
        turn = quat_mul(conjugate(quat_at(start, at.qposadr)), quat_at(end, at.qposadr))
        return step.at[ds(at.dofadr, 3)].set(quat_log(turn))

    step = jnp.zeros(tree.nv, start.dtype)
    step = over(tree.scalar_joints, functools.partial(linear, 1), step)
    step = over(tree.translations, functools.partial(linear, 3), step)
    return over(tree.rotations, rotation, step)


def euler(state: State, system: System, dynamics: Dynamics) -> Motion:
    """The integrators "euler", "implicitfast" and "implicit", which differ in what they take implicitly."""
    problem, solution = dynamics

    def damped(_: Array) -> Array:
        solve = implicit_damping.solver(state, system, problem.smooth, problem.mass.matrix)
        return solve(solution.qfrc_total)

    qacc = solution.qacc
    if system.opt.integrator in IMPLICIT:
        qacc = damped(qacc)
    elif implicit_damping.is_implicit(system):
        has_damping = jnp.any(system.dof_damping != 0) | jnp.any(system.dof_dampingpoly != 0)
        qacc = when(has_damping, damped, qacc)
    return semi_implicit(state, system, rates_of(state, system, dynamics), qacc)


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
        precision_loss=rates.precision_loss,
        samples=rates.samples,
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
    precision_loss: Array
    samples: Array | None  # in the first evaluation
    first_report: Any
    last_report: Any


def runge_kutta(
    state: State, system: System, rates_at: Callable[[State, System], Rates], report_like: Any = None
) -> Motion:
    """The classical method of order four, as a loop, so that `rates_at` is compiled once.

    If the rates come with a report, `report_like` has its shapes and types.
    """
    dt = system.opt.timestep
    tableau = indexed(np.array([[0, 1 / 6], [0.5, 1 / 3], [0.5, 1 / 3], [1, 1 / 6]], state.qpos.dtype))

    def evaluate(k: Index, before: _Progress) -> _Progress:
        fraction, weight = tableau[k]
        ahead = fraction * dt
        displacement = ahead * before.last.velocity
        time = state._whole_time.plus_small(ahead)
        qpos = displaced(system, state._whole_qpos, displacement)
        trial = state.replace(
            **digits.as_fields(time, qpos),
            qvel=state.qvel + ahead * before.last.qacc,
            act=state.act + ahead * before.last.act_dot,
            history=aged(system, state.history, fraction),
        )
        rates = rates_at(indexed(trial), system)
        velocity = _displacement_rate(system, displacement, trial.qvel)
        slope = _Slope(velocity=velocity, qacc=rates.qacc, act_dot=rates.act_dot)
        return _Progress(
            last=slope,
            mean=jax.tree.map(lambda total, x: total + weight * x, *plain((before.mean, slope))),
            actuator_length=jnp.where(k == 0, rates.actuator_length, before.actuator_length),
            ncon=rates.ncon,
            most_contacts=jnp.maximum(before.most_contacts, rates.ncon),
            precision_loss=before.precision_loss | rates.precision_loss,
            samples=choose(k == 0, rates.samples, before.samples),
            first_report=choose(k == 0, rates.report, before.first_report),
            last_report=rates.report,
        )

    blank = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), report_like)
    at_rest = jnp.zeros_like(state.qvel)
    flat = _Slope(velocity=at_rest, qacc=at_rest, act_dot=jnp.zeros_like(state.act))
    start = _Progress(
        last=flat,
        mean=flat,
        actuator_length=jnp.zeros_like(state.ctrl),
        ncon=jnp.int32(0),
        most_contacts=jnp.int32(0),
        precision_loss=jnp.int32(0),
        samples=None if state.history is None else jnp.zeros(system.topology.sensors.size, dt.dtype),
        first_report=blank,
        last_report=blank,
    )
    end = loop(0, 4, evaluate, start)
    return Motion(
        displacement=dt * end.mean.velocity,
        qvel=state.qvel + dt * end.mean.qacc,
        act=next_activation(system, state.act, end.mean.act_dot, end.actuator_length),
        qacc=end.last.qacc,
        ncon=end.ncon,
        most_contacts=end.most_contacts,
        precision_loss=end.precision_loss,
        samples=end.samples,
        reports=Reports(first=end.first_report, last=end.last_report, mean_qacc=end.mean.qacc),
    )


def _displacement_rate(system: System, displacement: Array, qvel: Array) -> Array:
    """How fast a displacement grows when the velocity is `qvel`. They differ for rotations (Munthe-Kaas)."""
    displacement, qvel = indexed((displacement, qvel))

    def correct(at: Joint, rates: Array) -> Array:
        rotation = displacement[ds(at.dofadr, 3)]
        spin = qvel[ds(at.dofadr, 3)]
        square = dot(rotation, rotation)
        small = square < 0.01  # where the closed form cancels
        half = jnp.sqrt(jnp.where(small, 1, square)) / 2
        series = 1 / 12 + square * (1 / 720 + square * (1 / 30240 + square / 1209600))
        bortz = jnp.where(small, series, (1 - half * jnp.cos(half) / jnp.sin(half)) / (4 * half**2))
        turn = cross(rotation, spin)
        return rates.at[ds(at.dofadr, 3)].set(spin + turn / 2 + bortz * cross(rotation, turn))

    return over(system.topology.rotations, correct, qvel)

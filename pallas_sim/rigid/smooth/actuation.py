"""Affine actuators: force = gain(length, velocity) input + bias(length, velocity).

The input is the control, or for an actuator with dynamics its activation, which the control drives.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import TINY, outer, unit
from pallas_sim.kernels import Index, add, get, over, put, put_all
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import FILTEREXACT, INTEGRATOR, TendonTables
from pallas_sim.rigid.smooth.custom import custom_actuators
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.tendons import Tendons
from pallas_sim.rigid.smooth.transmissions import add_actuator_forces, measure_actuators, over_joint_drives

Drive = tuple[Array, Array]  # forces, and dampings


class Actuation(NamedTuple):
    force: Array  # (nu,)
    damping: Array  # (nu,) minus the force's slope in the actuator's velocity
    qfrc: Array  # (nv,)
    length: Array  # (nu,)
    velocity: Array  # (nu,)
    act_dot: Array  # (na,)
    moments: Any  # the entries of `topology.drives.pattern`


def _clamp(value: Array, limited: Array, bounds: Array) -> Array:
    # On a bound the slope is that from within, where jnp.clip's would be half of it.
    low, high = bounds
    return jnp.where(limited != 0, jnp.where(value < low, low, jnp.where(value > high, high, value)), value)


def _nearest_turn(system: System, actuator: Index, setpoint: Array, near: Array) -> Array:
    """A position servo that turns freely aims at the copy of its setpoint that is within half a turn."""
    servos = system.topology.circular_servos
    if not len(servos):
        return setpoint
    kinds = np.zeros(system.nu, np.int32)
    kinds[servos[:, 0]] = 1 + servos[:, 1]
    kind, gear = get(kinds, actuator), get(system.actuator_gear, actuator)
    period = 2 * jnp.pi * unit(jnp.where(kind == 1, gear[:3], gear[3:]))[1]
    is_servo = get(system.actuator_gainprm, actuator, 0) == -get(system.actuator_biasprm, actuator, 1)
    wraps = is_servo & (period > 0) & ((kind == 1) | ((kind == 2) & jnp.all(gear[:3] == 0)))
    turns = jnp.floor((setpoint - near) / jnp.where(wraps, period, 1) + 0.5)
    return jnp.where(wraps, setpoint - period * turns, setpoint)


def _time_constant(system: System, actuator: Index) -> Array:
    return jnp.maximum(get(system.actuator_dynprm, actuator, 0), TINY)


def _stepped(system: System, actuator: Index, kind: Index, limited: Index, act: Array, rate: Array) -> Array:
    dt, tau = system.opt.timestep, jnp.where(kind == FILTEREXACT, _time_constant(system, actuator), 1)
    span = jnp.where(kind == FILTEREXACT, -tau * jnp.expm1(-dt / tau), dt)
    return _clamp(act + span * rate, limited, get(system.actuator_actrange, actuator))


def next_activation(system: System, act: Array, act_dot: Array, length: Array) -> Array:
    tree = system.topology

    def advance(actuator: Index, address: Index, kind: Index, limited: Index, _: Index, out: Array) -> Array:
        rate = jnp.where(get(tree.actuator_on, actuator) != 0, get(act_dot, address), 0)
        following = _stepped(system, actuator, kind, limited, get(act, address), rate)
        return put(out, _nearest_turn(system, actuator, following, get(length, actuator)), address)

    return over(tree.activations, advance, jnp.zeros_like(act)) if tree.enabled("actuation") else act


def _inputs(state: State, system: System) -> tuple[Callable[[Index], Array], Array]:
    """A function that gives each actuator's input, and the rates of the activations."""
    tree = system.topology

    def control(actuator: Index) -> Array:
        limited, bounds = get(tree.actuator_ctrllimited, actuator), get(system.actuator_ctrlrange, actuator)
        return _clamp(get(state.ctrl, actuator), limited, bounds)

    def activate(
        actuator: Index, address: Index, kind: Index, limited: Index, early: Index, out: tuple
    ) -> tuple:
        act, ctrl = get(state.act, address), control(actuator)
        tau = jnp.where(kind == INTEGRATOR, 1, _time_constant(system, actuator))
        rate = jnp.where(kind == INTEGRATOR, ctrl, (_nearest_turn(system, actuator, ctrl, act) - act) / tau)
        used = jnp.where(early != 0, _stepped(system, actuator, kind, limited, act, rate), act)
        return put(out[0], used, actuator), put(out[1], rate, address)

    if not tree.na:
        return control, state.act
    controls = over(_each(system), lambda k, x: put(x, control(k), k), jnp.zeros_like(state.ctrl))
    inputs, act_dot = over(tree.activations, activate, (controls, jnp.zeros_like(state.act)))
    return lambda actuator: get(inputs, actuator), act_dot


def _each(system: System) -> np.ndarray:
    return np.flatnonzero(system.topology.actuator_on).astype(np.int32)


def actuate(
    state: State, system: System, poses: Poses, tendons: Tendons | None, gravcomp: Array
) -> Actuation:
    """`gravcomp` is the part of gravity compensation that the actuators supply."""
    tree, zeros = system.topology, jnp.zeros_like(state.ctrl)
    length, velocity, moments = measure_actuators(system, poses, tendons, state.qpos, state.qvel)
    if not tree.enabled("actuation"):
        return Actuation(
            zeros, zeros, jnp.zeros_like(gravcomp), length, zeros, jnp.zeros_like(state.act), moments
        )
    input_of, act_dot = _inputs(state, system)

    def affine(actuator: Index, out: Drive) -> Drive:
        command = _nearest_turn(system, actuator, input_of(actuator), get(length, actuator))
        terms = get(system.actuator_gainprm, actuator) * command + get(system.actuator_biasprm, actuator)
        force = terms[0] + terms[1] * get(length, actuator) + terms[2] * get(velocity, actuator)
        return put_all(out, (force, -terms[2]), actuator)

    def limit(actuator: Index, out: Drive) -> Drive:
        limited, bounds = get(tree.actuator_forcelimited, actuator), get(system.actuator_forcerange, actuator)
        force = _clamp(get(out[0], actuator), limited, bounds)
        saturated = (limited != 0) & ((force <= bounds[0]) | (force >= bounds[1]))
        return put_all(out, (force, jnp.where(saturated, 0, get(out[1], actuator))), actuator)

    drive = over(_each(system), affine, (zeros, zeros))
    force, damping = custom_actuators(system, input_of, length, velocity, drive)
    drive = _limit_tendon_totals(system, force), damping
    force, damping = over(np.flatnonzero(tree.actuator_forcelimited).astype(np.int32), limit, drive)
    qfrc = add_actuator_forces(system, state.qpos, moments, force, gravcomp)
    qfrc, damping = _limit_joint_totals(system, qfrc, _saturate_tendons(system, force, damping))
    return Actuation(force, damping, qfrc, length, velocity, act_dot, moments)


def _tendon_totals(tables: TendonTables, forces: Array) -> Array:
    zeros = jnp.zeros(tables.pattern.rows, forces.dtype)
    return over(tables.clamped, lambda k, tendon, x: add(x, get(forces, k), tendon), zeros)


def _saturate_tendons(system: System, forces: Array, damping: Array) -> Array:
    """Actuators whose tendon's total is at its limit, to the rounding of the scaling, do not damp."""
    tables = system.topology.tendons
    if tables is None:
        return damping
    totals = _tendon_totals(tables, forces)

    def saturate(actuator: Index, tendon: Index, damping: Array) -> Array:
        total, (low, high) = get(totals, tendon), get(system.tendon_actfrcrange, tendon)
        slack = max(1e-9, 32 * float(jnp.finfo(total.dtype).eps)) * abs(total)
        is_held = (total <= low + slack) | (total >= high - slack)
        return put(damping, jnp.where(is_held, 0, get(damping, actuator)), actuator)

    return over(tables.clamped, saturate, damping)


def _limit_tendon_totals(system: System, forces: Array) -> Array:
    """The actuators on a tendon are scaled down together."""
    tables = system.topology.tendons
    if tables is None:
        return forces
    totals = _tendon_totals(tables, forces)

    def scale(actuator: Index, tendon: Index, forces: Array) -> Array:
        total = get(totals, tendon)
        held = jnp.clip(total, *get(system.tendon_actfrcrange, tendon))
        over_limit = (held != total) & (total != 0)
        share = jnp.where(over_limit, held / jnp.where(over_limit, total, 1), 1)
        return put(forces, share * get(forces, actuator), actuator)

    return over(tables.clamped, scale, forces)


def _limit_joint_totals(system: System, qfrc: Array, damping: Array) -> tuple[Array, Array]:
    def limit(joint: Index, dof: Index, qfrc: Array) -> Array:
        return put(qfrc, jnp.clip(get(qfrc, dof), *get(system.jnt_actfrcrange, joint)), dof)

    def saturate(actuator: Index, joint: Index, dof: Index, damping: Array) -> Array:
        total, (low, high) = get(qfrc, dof), get(system.jnt_actfrcrange, joint)
        return put(damping, jnp.where((total <= low) | (total >= high), 0, get(damping, actuator)), actuator)

    damping = over(system.topology.clamped_actuators, saturate, damping)
    return over(system.topology.clamped_joints, limit, qfrc), damping


def over_damping_blocks(
    system: System, qpos: Array, damping: Array, visit: Callable[[Index, Array, Array], Array], carry: Array
) -> Array:
    """Runs `carry = visit(dof, block, carry)` with each joint actuator's `damping`, seen from its DoFs."""

    def reflect(actuator: Index, dof: Index, _: Array, moment: Array, carry: Array) -> Array:
        block = get(damping, actuator) * outer(moment, moment)
        if len(moment) == 3:  # where the mass matrix is diagonal, MuJoCo keeps only the diagonal of this too
            block = jnp.where(get(system.topology.dof_simplenum, dof) > 0, jnp.diag(jnp.diag(block)), block)
        return visit(dof, block, carry)

    return over_joint_drives(system, qpos, reflect, carry)

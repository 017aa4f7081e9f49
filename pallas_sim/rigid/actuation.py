"""Affine actuators on joints: force = gain(length, velocity) ctrl + bias(length, velocity)."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from pallas_sim.rigid.loops import Array, Index, add, get, over, put
from pallas_sim.rigid.spatial import conjugate, dot, outer, quat_log, rotate, unit
from pallas_sim.rigid.system import System

# Gives an actuator's length, and its moment on each DoF of its joint.
Transmission = Callable[[System, Array, Index, Index], tuple[Array, Array]]


class Actuation(NamedTuple):
    force: Array  # (nu,)
    damping: Array  # (nu,) minus the force's slope in the actuator's velocity
    qfrc: Array  # (nv,)


def _scalar(system: System, qpos: Array, actuator: Index, address: Index) -> tuple[Array, Array]:
    gear = get(system.actuator_gear, actuator, 0)
    return gear * get(qpos, address), gear[None]


def _torque_axis(system: System, actuator: Index, quat: Array, gear: Array) -> Array:
    in_parent = get(system.topology.actuator_inparent, actuator) != 0
    return jnp.where(in_parent, rotate(conjugate(quat), gear), gear)


def _ball(system: System, qpos: Array, actuator: Index, address: Index) -> tuple[Array, Array]:
    quat = unit(get(qpos, address, size=4))[0]
    axis = _torque_axis(system, actuator, quat, get(system.actuator_gear, actuator)[:3])
    return dot(quat_log(quat), axis), axis


def _free(system: System, qpos: Array, actuator: Index, address: Index) -> tuple[Array, Array]:
    quat, gear = unit(get(qpos, address + 3, size=4))[0], get(system.actuator_gear, actuator)
    return jnp.zeros((), qpos.dtype), jnp.concatenate(
        [gear[:3], _torque_axis(system, actuator, quat, gear[3:])]
    )


_TRANSMISSIONS = (_scalar, _ball, _free)


def _clamp(value: Array, limited: Array, bounds: Array) -> Array:
    # On a bound the slope is that from within, where jnp.clip's would be half of it.
    low, high = bounds
    return jnp.where(limited != 0, jnp.where(value < low, low, jnp.where(value > high, high, value)), value)


def _nearest_turn(system: System, actuator: Index, setpoint: Array, length: Array, moment: Array) -> Array:
    """A position servo on a ball joint aims at the copy of its setpoint that is within half a turn."""
    period = 2 * jnp.pi * unit(moment)[1]
    is_servo = get(system.actuator_gainprm, actuator, 0) == -get(system.actuator_biasprm, actuator, 1)
    wraps = (get(system.topology.actuator_wraps, actuator) != 0) & is_servo & (period > 0)
    turns = jnp.floor((setpoint - length) / jnp.where(wraps, period, 1) + 0.5)
    return jnp.where(wraps, setpoint - period * turns, setpoint)


def actuate(system: System, qpos: Array, qvel: Array, ctrl: Array, gravcomp: Array) -> Actuation:
    """`gravcomp` is the part of gravity compensation that the actuators supply."""
    tree = system.topology

    def drive(
        transmit: Transmission, actuator: Index, address: Index, dof: Index, out: Actuation
    ) -> Actuation:
        length, moment = transmit(system, qpos, actuator, address)
        velocity = dot(moment, get(qvel, dof, size=len(moment)))
        command = _clamp(
            get(ctrl, actuator),
            get(tree.actuator_ctrllimited, actuator),
            get(system.actuator_ctrlrange, actuator),
        )
        if transmit is _ball:
            command = _nearest_turn(system, actuator, command, length, moment)
        terms = get(system.actuator_gainprm, actuator) * command + get(system.actuator_biasprm, actuator)
        limited, bounds = get(tree.actuator_forcelimited, actuator), get(system.actuator_forcerange, actuator)
        force = _clamp(terms[0] + terms[1] * length + terms[2] * velocity, limited, bounds)
        saturated = (limited != 0) & ((force <= bounds[0]) | (force >= bounds[1]))
        damping = put(out.damping, jnp.where(saturated, 0, -terms[2]), actuator)
        return Actuation(put(out.force, force, actuator), damping, add(out.qfrc, moment * force, dof))

    out = Actuation(jnp.zeros_like(ctrl), jnp.zeros_like(ctrl), gravcomp)
    if not tree.enabled("actuation"):
        return out._replace(qfrc=jnp.zeros_like(qvel))
    for table, transmit in zip(tree.actuators, _TRANSMISSIONS):
        out = over(table, functools.partial(drive, transmit), out)
    return _limit_joint_totals(system, out)


def _limit_joint_totals(system: System, out: Actuation) -> Actuation:
    def limit(joint: Index, dof: Index, qfrc: Array) -> Array:
        return put(qfrc, jnp.clip(get(qfrc, dof), *get(system.jnt_actfrcrange, joint)), dof)

    def saturate(actuator: Index, joint: Index, dof: Index, damping: Array) -> Array:
        total, (low, high) = get(out.qfrc, dof), get(system.jnt_actfrcrange, joint)
        return put(damping, jnp.where((total <= low) | (total >= high), 0, get(damping, actuator)), actuator)

    damping = over(system.topology.clamped_actuators, saturate, out.damping)
    return Actuation(out.force, damping, over(system.topology.clamped_joints, limit, out.qfrc))


def over_damping_blocks(
    system: System, qpos: Array, damping: Array, visit: Callable[[Index, Array, Array], Array], carry: Array
) -> Array:
    """Runs `carry = visit(dof, block, carry)` with each actuator's `damping` as seen from its joint."""
    tree = system.topology

    def reflect(transmit: Transmission, actuator: Index, address: Index, dof: Index, carry: Array) -> Array:
        moment = transmit(system, qpos, actuator, address)[1]
        block = get(damping, actuator) * outer(moment, moment)
        if transmit is _ball:  # where the mass matrix is diagonal, MuJoCo keeps only the diagonal of this too
            block = jnp.where(get(tree.dof_simplenum, dof) > 0, jnp.diag(jnp.diag(block)), block)
        return visit(dof, block, carry)

    for table, transmit in zip(tree.actuators, _TRANSMISSIONS):
        carry = over(table, functools.partial(reflect, transmit), carry)
    return carry

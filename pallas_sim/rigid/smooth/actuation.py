"""Actuators: force = gain(length, velocity) input + bias(length, velocity), each affine or a muscle's.

The input is the control, or for an actuator with dynamics its activation, which the control drives.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import TINY, outer, unit
from pallas_sim.kernels import Index, Table, choose, indexed, over, row, with_row
from pallas_sim.rigid.model.history import delayed_controls
from pallas_sim.rigid.model.records import Activation, Joint, JointDrive, Muscle, TendonDrive
from pallas_sim.rigid.model.state import State
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import FILTEREXACT, INTEGRATOR, MUSCLE, TendonTables, table
from pallas_sim.rigid.smooth import adhesion, muscles
from pallas_sim.rigid.smooth.custom import Output, custom_actuators
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.tendons import Tendons
from pallas_sim.rigid.smooth.transmissions import add_actuator_forces, measure_actuators, over_joint_drives

_ON_BALL, _BETWEEN_SITES = 1, 2  # the servos whose setpoint lies on a circle


class Actuation(NamedTuple):
    force: Array  # (nu,)
    damping: Array  # (nu,) minus the force's slope in the actuator's velocity
    qfrc: Array  # (nv,)
    length: Array  # (nu,)
    velocity: Array  # (nu,)
    act_dot: Array  # (na,)
    moments: Array | None  # the entries of `topology.drives.pattern`


def _clamp(value: Array, limited: Array, bounds: Array) -> Array:
    # On a bound the slope is that from within, where jnp.clip's would be half of it.
    low, high = bounds
    return jnp.where(limited != 0, jnp.where(value < low, low, jnp.where(value > high, high, value)), value)


def _nearest_turn(system: System, actuator: Index, setpoint: Array, near: Array) -> Array:
    """A position servo that turns freely aims at the copy of its setpoint that is within half a turn."""
    servos = system.topology.circular_servos.columns
    if not len(servos.actuator):
        return setpoint
    kinds = table(np.zeros(system.nu))
    kinds[servos.actuator] = np.where(servos.is_between_sites, _BETWEEN_SITES, _ON_BALL)
    kind, gear = kinds[actuator], system.actuator_gear[actuator]
    period = 2 * jnp.pi * unit(jnp.where(kind == _ON_BALL, gear[:3], gear[3:]))[1]
    is_servo = system.actuator_gainprm[actuator, 0] == -system.actuator_biasprm[actuator, 1]
    only_turns = (kind == _ON_BALL) | ((kind == _BETWEEN_SITES) & jnp.all(gear[:3] == 0))
    wraps = is_servo & (period > 0) & only_turns
    turns = jnp.floor((setpoint - near) / jnp.where(wraps, period, 1) + 0.5)
    return jnp.where(wraps, setpoint - period * turns, setpoint)


def _time_constant(system: System, actuator: Index) -> Array:
    return jnp.maximum(system.actuator_dynprm[actuator, 0], TINY)


def _stepped(system: System, activation: Activation, act: Array, rate: Array) -> Array:
    dt = system.opt.timestep
    is_exact = activation.dyntype == FILTEREXACT
    tau = jnp.where(is_exact, _time_constant(system, activation.actuator), 1)
    span = jnp.where(is_exact, -tau * jnp.expm1(-dt / tau), dt)
    return _clamp(act + span * rate, activation.is_limited, system.actuator_actrange[activation.actuator])


def next_activation(system: System, act: Array, act_dot: Array, length: Array) -> Array:
    tree = system.topology

    def advance(activation: Activation, out: Array) -> Array:
        actuator, address = activation.actuator, activation.address
        rate = jnp.where(tree.actuator_on[actuator] != 0, act_dot[address], 0)
        following = _stepped(system, activation, act[address], rate)
        return out.at[address].set(_nearest_turn(system, actuator, following, length[actuator]))

    return over(tree.activations, advance, jnp.zeros_like(act)) if tree.enabled("actuation") else act


def _inputs(state: State, system: System) -> tuple[Callable[[Index], Array], Array]:
    """A function that gives each actuator's input, and the rates of the activations."""
    tree, controls = system.topology, delayed_controls(system, state.history, state.ctrl)

    def control(actuator: Index) -> Array:
        limited, bounds = tree.actuator_ctrllimited[actuator], system.actuator_ctrlrange[actuator]
        return _clamp(controls[actuator], limited, bounds)

    def activate(activation: Activation, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        inputs, act_dot = carry
        actuator = activation.actuator
        act, ctrl = state.act[activation.address], control(actuator)
        integrates = activation.dyntype == INTEGRATOR
        tau = jnp.where(integrates, 1, _time_constant(system, actuator))
        rate = jnp.where(integrates, ctrl, (_nearest_turn(system, actuator, ctrl, act) - act) / tau)
        if MUSCLE in tree.activations.columns.dyntype:
            of_muscle = muscles.activation_rate(system, actuator, ctrl, act)
            rate = jnp.where(activation.dyntype == MUSCLE, of_muscle, rate)
        used = jnp.where(activation.is_early != 0, _stepped(system, activation, act, rate), act)
        return inputs.at[actuator].set(used), act_dot.at[activation.address].set(rate)

    if not tree.na:
        return control, state.act
    clamped = over(_enabled(system), lambda k, x: x.at[k].set(control(k)), jnp.zeros_like(state.ctrl))
    inputs, act_dot = over(tree.activations, activate, (clamped, jnp.zeros_like(state.act)))
    return lambda actuator: inputs[actuator], act_dot


def _enabled(system: System) -> Table:
    return table(np.flatnonzero(system.topology.actuator_on))


def actuate(
    state: State,
    system: System,
    poses: Poses,
    tendons: Tendons | None,
    grips: adhesion.Grips | None,
    gravcomp: Array,
) -> Actuation:
    """`gravcomp` is the part of gravity compensation that the actuators supply."""
    length, velocity, moments = measure_actuators(system, poses, tendons, grips, state.qpos, state.qvel)
    if not system.topology.enabled("actuation"):
        zeros = jnp.zeros_like(state.ctrl)
        return Actuation(
            force=zeros,
            damping=zeros,
            qfrc=jnp.zeros_like(gravcomp),
            length=length,
            velocity=zeros,
            act_dot=jnp.zeros_like(state.act),
            moments=moments,
        )
    input_of, act_dot = _inputs(state, system)
    output = _affine(system, input_of, length, velocity)
    output = _muscles(system, input_of, length, velocity, output)
    output = custom_actuators(system, input_of, length, velocity, output)
    output = output._replace(force=_limit_tendon_totals(system, output.force))
    force, damping = _limit_forces(system, output)
    qfrc = add_actuator_forces(system, state.qpos, moments, force, gravcomp)
    if len(system.topology.body_drives) and grips is not None:
        qfrc = indexed(qfrc + adhesion.actuator_pull(system, poses, grips, force))
    damping = _saturate_tendons(system, force, damping)
    qfrc, damping = _limit_joint_totals(system, qfrc, damping)
    return Actuation(
        force=force,
        damping=damping,
        qfrc=qfrc,
        length=length,
        velocity=velocity,
        act_dot=act_dot,
        moments=moments,
    )


def _affine(system: System, input_of: Callable[[Index], Array], length: Array, velocity: Array) -> Output:
    def drive(actuator: Index, output: Output) -> Output:
        command = _nearest_turn(system, actuator, input_of(actuator), length[actuator])
        terms = system.actuator_gainprm[actuator][:3] * command + system.actuator_biasprm[actuator][:3]
        force = terms[0] + terms[1] * length[actuator] + terms[2] * velocity[actuator]
        return with_row(output, actuator, Output(force=force, damping=-terms[2]))

    zeros = jnp.zeros_like(length)
    affine = table(np.setdiff1d(_enabled(system), system.topology.muscles.columns.actuator))
    return over(affine, drive, Output(force=zeros, damping=zeros))


def _muscles(
    system: System, input_of: Callable[[Index], Array], length: Array, velocity: Array, output: Output
) -> Output:
    def contract(muscle: Muscle, output: Output) -> Output:
        actuator = muscle.actuator
        extent, speed = length[actuator], velocity[actuator]

        def or_affine(is_muscle: Index, own: tuple[Array, Array], terms: Array) -> tuple[Array, Array]:
            """A value, and its slope in the velocity."""
            return choose(is_muscle != 0, own, (terms[0] + terms[1] * extent + terms[2] * speed, terms[2]))

        active = muscles.muscle_gain(system, actuator, extent, speed)
        passive = muscles.muscle_bias(system, actuator, extent), jnp.zeros_like(extent)
        gain, gain_slope = or_affine(muscle.has_gain, active, system.actuator_gainprm[actuator])
        bias, bias_slope = or_affine(muscle.has_bias, passive, system.actuator_biasprm[actuator])
        command = input_of(actuator)
        own = Output(force=gain * command + bias, damping=-gain_slope * command - bias_slope)
        return with_row(output, actuator, own)

    tree = system.topology
    return over(tree.muscles.select(tree.actuator_on[tree.muscles.columns.actuator] != 0), contract, output)


def _limit_forces(system: System, output: Output) -> Output:
    """An actuator at the end of its range of forces does not damp."""
    is_limited = system.topology.actuator_forcelimited

    def limit(actuator: Index, output: Output) -> Output:
        own = row(output, actuator)
        limited, bounds = is_limited[actuator], system.actuator_forcerange[actuator]
        force = _clamp(own.force, limited, bounds)
        saturated = (limited != 0) & ((force <= bounds[0]) | (force >= bounds[1]))
        return with_row(output, actuator, Output(force=force, damping=jnp.where(saturated, 0, own.damping)))

    return over(table(np.flatnonzero(is_limited)), limit, output)


def _tendon_totals(tables: TendonTables, forces: Array) -> Array:
    def add_up(drive: TendonDrive, totals: Array) -> Array:
        return totals.at[drive.tendon].add(forces[drive.actuator])

    return over(tables.clamped, add_up, jnp.zeros(tables.pattern.rows, forces.dtype))


def _saturate_tendons(system: System, forces: Array, damping: Array) -> Array:
    """Actuators whose tendon's total is at its limit, to the rounding of the scaling, do not damp."""
    tables = system.topology.tendons
    if tables is None:
        return damping
    totals = _tendon_totals(tables, forces)

    def saturate(drive: TendonDrive, damping: Array) -> Array:
        total = totals[drive.tendon]
        low, high = system.tendon_actfrcrange[drive.tendon]
        slack = max(1e-9, 32 * float(jnp.finfo(total.dtype).eps)) * abs(total)
        is_held = (total <= low + slack) | (total >= high - slack)
        return damping.at[drive.actuator].set(jnp.where(is_held, 0, damping[drive.actuator]))

    return over(tables.clamped, saturate, damping)


def _limit_tendon_totals(system: System, forces: Array) -> Array:
    """The actuators on a tendon are scaled down together."""
    tables = system.topology.tendons
    if tables is None:
        return forces
    totals = _tendon_totals(tables, forces)

    def scale(drive: TendonDrive, forces: Array) -> Array:
        total = totals[drive.tendon]
        held = jnp.clip(total, *system.tendon_actfrcrange[drive.tendon])
        over_limit = (held != total) & (total != 0)
        share = jnp.where(over_limit, held / jnp.where(over_limit, total, 1), 1)
        return forces.at[drive.actuator].set(share * forces[drive.actuator])

    return over(tables.clamped, scale, forces)


def _limit_joint_totals(system: System, qfrc: Array, damping: Array) -> tuple[Array, Array]:
    def limit(at: Joint, limited: Array) -> Array:
        return limited.at[at.dofadr].set(jnp.clip(limited[at.dofadr], *system.jnt_actfrcrange[at.joint]))

    def saturate(drive: JointDrive, damping: Array) -> Array:
        total = qfrc[drive.dofadr]
        low, high = system.jnt_actfrcrange[drive.joint]
        is_held = (total <= low) | (total >= high)
        return damping.at[drive.actuator].set(jnp.where(is_held, 0, damping[drive.actuator]))

    damping = over(system.topology.clamped_actuators, saturate, damping)
    return over(system.topology.clamped_joints, limit, qfrc), damping


def over_damping_blocks(
    system: System, qpos: Array, damping: Array, visit: Callable[[Index, Array, Array], Array], carry: Array
) -> Array:
    """Runs `carry = visit(dof, block, carry)` with each joint actuator's `damping`, seen from its DoFs."""

    def reflect(drive: JointDrive, _: Array, moment: Array, carry: Array) -> Array:
        block = damping[drive.actuator] * outer(moment, moment)
        # Where the mass matrix is diagonal, MuJoCo's implicitfast keeps only the diagonal of this too.
        if len(moment) == 3 and system.opt.integrator == "implicitfast":
            is_diagonal = system.topology.dof_simplenum[drive.dofadr] > 0
            block = jnp.where(is_diagonal, jnp.diag(jnp.diag(block)), block)
        return visit(drive.dofadr, block, carry)

    return over_joint_drives(system, qpos, reflect, carry)

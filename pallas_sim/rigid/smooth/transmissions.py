"""How far each actuator is extended, and how its force reaches the DoFs: by a joint, a tendon or a site."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.quaternions import conjugate, quat_log, quat_mul, rotate
from pallas_sim.geometry.vectors import dot, unit
from pallas_sim.kernels import Index, add, get, numbered, over, put, put_all
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth import sparse_jacobian
from pallas_sim.rigid.smooth.kinematics import Poses, site_pose
from pallas_sim.rigid.smooth.tendons import Tendons

T = TypeVar("T")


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


def over_joint_drives(system: System, qpos: Array, visit: Callable[..., T], carry: T) -> T:
    """Runs `carry = visit(actuator, dof, length, moment, carry)` for each actuator on a joint."""

    def drive(transmit: Callable[..., Any], actuator: Index, address: Index, dof: Index, carry: T) -> T:
        return visit(actuator, dof, *transmit(system, qpos, actuator, address), carry)

    for table, transmit in zip(system.topology.actuators, (_scalar, _ball, _free)):
        carry = over(table, functools.partial(drive, transmit), carry)
    return carry


def _site(system: System, poses: Poses, actuator: Index, site: Index, base: Index) -> tuple[Array, Array]:
    """The length, and the loads on the site and on the reference site, which is the site if there is none."""
    (pos, quat), gear = site_pose(system, poses, site), get(system.actuator_gear, actuator)
    origin, frame = site_pose(system, poses, jnp.where(base < 0, site, base))
    force, torque = rotate(frame, gear[:3]), rotate(frame, gear[3:])
    length = dot(force, pos - origin) + dot(gear[3:], quat_log(quat_mul(conjugate(frame), quat)))
    return jnp.where(base < 0, 0, length), jnp.array([[torque, force, pos], [torque, force, origin]])


def measure_actuators(
    system: System, poses: Poses, tendons: Tendons | None, qpos: Array, qvel: Array
) -> tuple[Array, Array, Array | None]:
    """Lengths and velocities (nu,), and the entries of the Jacobian of those that are not on joints."""
    tables, gears = system.topology.drives, system.actuator_gear[:, 0]

    def of_joint(actuator: Index, dof: Index, length: Array, moment: Array, out: tuple) -> tuple:
        return put_all(out, (length, dot(moment, get(qvel, dof, size=len(moment)))), actuator)

    def of_tendon(actuator: Index, tendon: Index, length: Array) -> Array:
        assert tendons is not None
        return put(length, get(gears, actuator) * get(tendons.length, tendon), actuator)

    def of_site(row: Index, actuator: Index, site: Index, base: Index, out: tuple) -> tuple[Array, Array]:
        length, loads = _site(system, poses, actuator, site, base)
        return put(out[0], length, actuator), put(put(out[1], loads[0], 2 * row), loads[1], 2 * row + 1)

    room = lax.empty((system.nu,), qpos.dtype), lax.empty((system.nu,), qpos.dtype)
    length, velocity = over_joint_drives(system, qpos, of_joint, room)
    if tables is None:
        return length, velocity, None
    loads = lax.empty((2 * tables.pattern.rows, 3, 3), qpos.dtype)
    length, loads = over(tables.sites, of_site, (over(tables.tendons, of_tendon, length), loads))
    moments = sparse_jacobian.assemble(
        tables.pattern, poses, loads, gears, None if tendons is None else tendons.jacobian
    )
    speeds = sparse_jacobian.times(tables.pattern, moments, qvel)
    velocity = over(numbered(tables.actuators), lambda row, k, x: put(x, get(speeds, row), k), velocity)
    return length, velocity, moments


def add_actuator_forces(system: System, qpos: Array, moments: Any, force: Array, qfrc: Array) -> Array:
    def push(actuator: Index, dof: Index, _: Array, moment: Array, qfrc: Array) -> Array:
        return add(qfrc, moment * get(force, actuator), dof)

    tables, qfrc = system.topology.drives, over_joint_drives(system, qpos, push, qfrc)
    return (
        qfrc
        if tables is None
        else sparse_jacobian.add_forces(tables.pattern, moments, force[tables.actuators], qfrc)
    )

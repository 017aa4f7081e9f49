"""How far each actuator is extended, and how its force reaches the DoFs: by a joint, a tendon, a site or
a slider-crank. Those that act through the contacts of a body are in `adhesion`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, ds

from pallas_sim.geometry.quaternions import conjugate, quat_log, quat_mul, rotate
from pallas_sim.geometry.vectors import dot, ratio, root
from pallas_sim.kernels import Index, empty, indexed, over, over_numbered, with_row
from pallas_sim.rigid.model.records import CrankDrive, JointDrive, SiteDrive, TendonDrive
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth import adhesion, sparse_jacobian
from pallas_sim.rigid.smooth.kinematics import Poses, quat_at, site_pose
from pallas_sim.rigid.smooth.tendons import Tendons

T = TypeVar("T")
_Transmit = Callable[[System, Array, JointDrive], tuple[Array, Array]]  # gives a length and a moment


class Transmissions(NamedTuple):
    length: Array  # (nu,)
    velocity: Array  # (nu,)
    moments: (
        Array | None
    )  # the entries of `topology.drives.pattern`, for the actuators that are not on joints


def _scalar(system: System, qpos: Array, drive: JointDrive) -> tuple[Array, Array]:
    gear = system.actuator_gear[drive.actuator, 0]
    return gear * qpos[drive.qposadr], gear[None]


def _torque_axis(system: System, actuator: Index, quat: Array, gear: Array) -> Array:
    in_parent = system.topology.actuator_inparent[actuator] != 0
    return jnp.where(in_parent, rotate(conjugate(quat), gear), gear)


def _ball(system: System, qpos: Array, drive: JointDrive) -> tuple[Array, Array]:
    quat = quat_at(qpos, drive.qposadr)
    axis = _torque_axis(system, drive.actuator, quat, system.actuator_gear[drive.actuator][:3])
    return dot(quat_log(quat), axis), axis


def _free(system: System, qpos: Array, drive: JointDrive) -> tuple[Array, Array]:
    gear = system.actuator_gear[drive.actuator]
    axis = _torque_axis(system, drive.actuator, quat_at(qpos, drive.qposadr + 3), gear[3:])
    return jnp.zeros((), qpos.dtype), jnp.concatenate([gear[:3], axis])


def over_joint_drives(
    system: System, qpos: Array, visit: Callable[[JointDrive, Array, Array, T], T], carry: T
) -> T:
    """Runs `carry = visit(drive, length, moment, carry)` for each actuator on a joint."""
    drives = system.topology.joint_drives

    def measure(transmit: _Transmit, drive: JointDrive, carry: T) -> T:
        length, moment = transmit(system, qpos, drive)
        return visit(drive, length, moment, carry)

    carry = over(drives.scalar, functools.partial(measure, _scalar), carry)
    carry = over(drives.ball, functools.partial(measure, _ball), carry)
    return over(drives.free, functools.partial(measure, _free), carry)


def _site(system: System, poses: Poses, drive: SiteDrive) -> tuple[Array, Array]:
    """The length, and the loads on the site and on the reference site, which is the site if there is none."""
    gear = system.actuator_gear[drive.actuator]
    site = site_pose(system, poses, drive.site)
    reference = site_pose(system, poses, jnp.where(drive.refsite < 0, drive.site, drive.refsite))
    force, torque = rotate(reference.quat, gear[:3]), rotate(reference.quat, gear[3:])
    turn = quat_log(quat_mul(conjugate(reference.quat), site.quat))
    length = dot(force, site.pos - reference.pos) + dot(gear[3:], turn)
    loads = jnp.array([[torque, force, site.pos], [torque, force, reference.pos]])
    return jnp.where(drive.refsite < 0, 0, length), loads


def _slider_crank(system: System, poses: Poses, drive: CrankDrive) -> tuple[Array, Array]:
    """How far along the slider's z axis the rod from the crank ends, and the load on the crank."""
    assert system.actuator_cranklength is not None
    crank, slider = site_pose(system, poses, drive.crank).pos, site_pose(system, poses, drive.slider)
    axis = rotate(slider.quat, jnp.array([0, 0, 1], crank.dtype))
    along = dot(crank - slider.pos, axis)
    across = crank - slider.pos - along * axis
    reach = root(
        system.actuator_cranklength[drive.actuator] ** 2 - dot(across, across)
    )  # 0 if it falls short
    gear = system.actuator_gear[drive.actuator, 0]
    force = gear * (axis + ratio(across, reach))
    return gear * (along - reach), jnp.stack([jnp.zeros_like(force), force, crank])


def measure_actuators(
    system: System,
    poses: Poses,
    tendons: Tendons | None,
    grips: adhesion.Grips | None,
    qpos: Array,
    qvel: Array,
) -> Transmissions:
    tables = system.topology.drives
    gears = indexed(system.actuator_gear[:, 0])

    def of_joint(drive: JointDrive, length: Array, moment: Array, out: Transmissions) -> Transmissions:
        velocity = dot(moment, qvel[ds(drive.dofadr, len(moment))])
        return with_row(out, drive.actuator, Transmissions(length=length, velocity=velocity, moments=None))

    def of_tendon(drive: TendonDrive, lengths: Array) -> Array:
        assert tendons is not None
        return lengths.at[drive.actuator].set(gears[drive.actuator] * tendons.length[drive.tendon])

    def of_site(drive: SiteDrive, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        lengths, loads = carry
        length, (on_site, on_reference) = _site(system, poses, drive)
        loads = loads.at[2 * drive.row].set(on_site).at[2 * drive.row + 1].set(on_reference)
        return lengths.at[drive.actuator].set(length), loads

    def of_crank(drive: CrankDrive, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        length, load = _slider_crank(system, poses, drive)
        return carry[0].at[drive.actuator].set(length), carry[1].at[2 * drive.row].set(load)

    on_bodies = len(system.topology.body_drives) > 0  # these have no length
    room = functools.partial(jnp.zeros if on_bodies else empty, (system.nu,), qpos.dtype)
    by_joints = Transmissions(length=room(), velocity=room(), moments=None)
    by_joints = over_joint_drives(system, qpos, of_joint, by_joints)
    if on_bodies and grips is not None:
        velocity = adhesion.actuator_speeds(system, poses, grips, qvel, by_joints.velocity)
        by_joints = by_joints._replace(velocity=velocity)
    if tables is None:
        return by_joints
    length = over(tables.tendons, of_tendon, by_joints.length)
    length, loads = over(tables.sites, of_site, (length, empty((2 * tables.pattern.rows, 3, 3), qpos.dtype)))
    length, loads = over(tables.cranks, of_crank, (length, loads))
    of_tendons = None if tendons is None else tendons.jacobian
    moments = sparse_jacobian.assemble(tables.pattern, poses, loads, gears, of_tendons)
    speeds = sparse_jacobian.times(tables.pattern, moments, qvel)

    def of_row(row: Index, actuator: Index, velocity: Array) -> Array:
        return velocity.at[actuator].set(speeds[row])

    velocity = over_numbered(tables.actuators, of_row, by_joints.velocity)
    return Transmissions(length=length, velocity=velocity, moments=moments)


def add_actuator_forces(
    system: System, qpos: Array, moments: Array | None, force: Array, qfrc: Array
) -> Array:
    def push(drive: JointDrive, _: Array, moment: Array, qfrc: Array) -> Array:
        return qfrc.at[ds(drive.dofadr, len(moment))].add(moment * force[drive.actuator])

    qfrc = over_joint_drives(system, qpos, push, qfrc)
    tables = system.topology.drives
    if tables is None or moments is None:
        return qfrc
    return sparse_jacobian.add_forces(tables.pattern, moments, force[tables.actuators], qfrc)

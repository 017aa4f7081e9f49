"""Fills sensordata. The sensors of one kind are one loop, so the code does not grow with their number."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, ds

from pallas_sim.geometry.quaternions import conjugate, quat_mul, rotate
from pallas_sim.geometry.vectors import TINY, cross
from pallas_sim.kernels import Index, Records, indexed, over, when
from pallas_sim.rigid.constraints.assemble import limit_violation
from pallas_sim.rigid.constraints.reactions import Pressed
from pallas_sim.rigid.model.history import delayed_readings
from pallas_sim.rigid.model.records import (
    Cutoff,
    FrameSensor,
    InsideSensor,
    JointLimitSensor,
    Projection,
    RaySensor,
    RowLimitSensor,
    Sensor,
)
from pallas_sim.rigid.model.tables import RAY_FIELDS, chosen_fields
from pallas_sim.rigid.sensors import cameras, contacts, distances, rays, tactile, zones
from pallas_sim.rigid.sensors.readings import Readings
from pallas_sim.rigid.smooth.kinematics import Pose, quat_at, site_pose
from pallas_sim.rigid.smooth.motion import carried

# From a record of its group to that sensor's value: a number or a vector. Each function below that makes a
# reader first asks `Readings` for what its sensors share.
Reader = Callable[[Any], Array]


def _copy(now: Readings, kind: str) -> Reader:
    vector = now.vector(kind)
    return lambda sensor: vector[sensor.source]


def _ball_quat(now: Readings, _: str) -> Reader:
    return lambda sensor: quat_at(now.state.qpos, sensor.source)


def _frame_pose(now: Readings, kind: str) -> Reader:
    # As in MuJoCo, the quaternion of a tracking camera is that of its mount.
    mounts = Pose(pos=now.system.cam_pos, quat=now.system.cam_quat)
    frames = now.frames_with(mounts) if kind == "framequat" else now.frames

    def read(sensor: FrameSensor) -> Array:
        own, reference = frames(sensor.frame).pose, frames(sensor.reference).pose
        if kind == "framepos":
            return rotate(conjugate(reference.quat), own.pos - reference.pos)
        quat = quat_mul(conjugate(reference.quat), own.quat)
        if kind == "framequat":
            return quat
        return rotate(quat, (np.arange(3, dtype=np.int32) == sensor.axis) + 0 * own.pos)

    return read


def _frame_velocity(now: Readings, kind: str) -> Reader:
    frames, velocities = now.frames, now.rates.velocities

    def read(sensor: FrameSensor) -> Array:
        frame, reference = frames(sensor.frame), frames(sensor.reference)
        own = carried(now.poses, velocities, frame.lastdof, frame.pose.pos)
        moving = carried(now.poses, velocities, reference.lastdof, frame.pose.pos)
        relative = own.linear - moving.linear if kind == "framelinvel" else own.angular - moving.angular
        return rotate(conjugate(reference.pose.quat), relative)

    return read


def _frame_acceleration(now: Readings, kind: str) -> Reader:
    frames, rates = now.frames, now.rates

    def read(sensor: FrameSensor) -> Array:
        frame = frames(sensor.frame)
        felt = now.felt(rates, frame.lastdof, frame.pose.pos)
        return felt.linear if kind == "framelinacc" else felt.angular

    return read


def _on_site(now: Readings, kind: str) -> Reader:
    """The sensors that report a vector in their site's axes."""
    system, tree = now.system, now.system.topology
    rates = now.rates
    wrenches = now.joint_wrenches if kind in ("force", "torque") else None

    def in_world(body: Index, pos: Array) -> Array:
        if wrenches is not None:
            torque, force = jnp.split(wrenches[body], 2)
            return force if kind == "force" else torque + cross(now.poses.xipos[body] - pos, force)
        if kind == "magnetometer":
            return system.opt.magnetic
        if kind == "accelerometer":
            return now.felt(rates, tree.body_lastdof[body], pos).linear
        velocity = carried(now.poses, rates.velocities, tree.body_lastdof[body], pos)
        return velocity.linear if kind == "velocimeter" else velocity.angular

    def read(sensor: Sensor) -> Array:
        site = site_pose(system, now.poses, sensor.source)
        return rotate(conjugate(site.quat), in_world(tree.site_bodyid[sensor.source], site.pos))

    return read


def _projection(now: Readings, _: str) -> Reader:
    system, frames = now.system, now.frames

    def read(sensor: Projection) -> Array:
        eye, site = frames(sensor.frame).pose, site_pose(system, now.poses, sensor.site)
        camera = system.topology.sensors.cameras[sensor.camera]
        return cameras.projected(system, camera, rotate(conjugate(eye.quat), site.pos - eye.pos))

    return read


def _inside(now: Readings, _: str) -> Reader:
    frames, centers = now.frames, now.subtree_centers

    def read(sensor: InsideSensor) -> Array:
        is_massless = (sensor.body > 0) & (now.system.body_mass[sensor.body] < TINY)
        point = jnp.where(is_massless, centers[sensor.body], frames(sensor.frame).pose.pos)
        return zones.is_in_site(now.system, now.poses, sensor.site, point).astype(point.dtype)

    return read


def _one_of(quantity: Index, violation: Array, velocity: Array, force: Array) -> Array:
    return jnp.where(quantity == 0, violation, jnp.where(quantity == 1, velocity, force))


def _scalar_limit(now: Readings, _: str) -> Reader:
    at_lower, at_upper = now.limit_forces

    def read(sensor: JointLimitSensor) -> Array:
        qpos, dof = now.state.qpos, sensor.dofadr
        low, high = (limit_violation(now.system, qpos, end, sensor.joint, sensor.qposadr) for end in (0, 1))
        violation = jnp.where(low < 0, low, high)
        speed = now.state.qvel[dof]
        force = jnp.where(low < 0, at_lower[dof], at_upper[dof])
        value = _one_of(sensor.quantity, violation, jnp.where(low < 0, speed, -speed), force)
        return jnp.where(violation < 0, value, 0)

    return read


# By the name of a group. One that is not here copies entries of the `Readings.vector` of its name.
_READERS: dict[str, Callable[[Readings, str], Reader]] = {
    "unknown": lambda now, _: lambda sensor: jnp.full((), jnp.nan),
    "ballquat": _ball_quat,
    "camprojection": _projection,
    "insidesite": _inside,
    "scalar_limit": _scalar_limit,
    **dict.fromkeys(("framepos", "framequat", "frameaxis"), _frame_pose),
    **dict.fromkeys(("framelinvel", "frameangvel"), _frame_velocity),
    **dict.fromkeys(("framelinacc", "frameangacc"), _frame_acceleration),
    **dict.fromkeys(("accelerometer", "velocimeter", "gyro", "force", "torque", "magnetometer"), _on_site),
}


def _row_limits(now: Readings, sensors: Records[RowLimitSensor], values: Array) -> Array:
    """A sensor on a tendon has a record for each end of the range, and one that is reached sets its value."""
    sparse, forces = now.reactions.rows.sparse, now.sparse_forces
    assert sparse is not None

    def read(sensor: RowLimitSensor, values: Array) -> Array:
        violation = sparse.terms.violation[sensor.row]
        value = _one_of(sensor.quantity, violation, sparse.velocity[sensor.row], forces[sensor.row])
        return values.at[sensor.address].set(jnp.where(violation < 0, value, values[sensor.address]))

    return over(sensors, read, values)


def _touches(now: Readings, sensors: Records[Sensor], values: Array) -> Array:
    """A contact of the site's body counts if its normal, followed outwards, meets the site."""
    system, tree = now.system, now.system.topology

    def press(_: Index, pressed: Pressed, values: Array) -> Array:
        first, second = (tree.geom_bodyid[geom] for geom in pressed.contact.geoms)

        def feel(sensor: Sensor, values: Array) -> Array:
            site = sensor.source
            body = tree.site_bodyid[site]

            def test(values: Array) -> Array:
                outwards = jnp.where(body == second, -1, 1) * pressed.touch.normal
                meets = zones.meets_site(system, now.poses, site, pressed.touch.pos, outwards)
                return values.at[sensor.address].add(jnp.where(meets, pressed.force[0], 0))

            return when((body == first) | (body == second), test, values)

        return over(sensors, feel, values)

    return now.reactions.over_contacts(press, values)


def _rangefinders(now: Readings, sensors: Records[RaySensor], values: Array) -> Array:
    system, tables, frames = now.system, now.system.topology.sensors, now.frames
    names = chosen_fields(RAY_FIELDS, sensors.columns.fields[0])
    on_camera = sensors.columns.camera[0] >= 0
    scene = rays.scene_for_sensors(system, now.poses)

    def read(sensor: RaySensor) -> Array:
        pos, quat = frames(sensor.frame).pose
        start, way = jnp.zeros_like(pos), jnp.array([0, 0, 1], pos.dtype)
        if on_camera:
            start, way = cameras.pixel_ray(system, tables.cameras[sensor.camera], sensor.column, sensor.row)
        ahead, start, way = abs(way[2]), pos + rotate(quat, start), rotate(quat, way)
        dist, normal = rays.cast(system, scene, start, way, tables.frame_bodyid[sensor.frame])
        origin, is_hit = now.poses.in_world(start), dist >= 0
        lengths = {"dist": dist[None], "depth": dist[None] * ahead}
        vectors = {"dir": way, "point": origin + dist * way, "normal": normal}
        fields = {
            name: jnp.where(is_hit, x, -1 if name in lengths else 0)
            for name, x in (lengths | vectors).items()
        }
        return jnp.concatenate([fields.get(name, origin) for name in names])

    return over(sensors, functools.partial(_store, read), values)


# The groups that fill in their values themselves. After a space, a group's name may say which form it has.
_FILLERS: dict[str, Callable[[Readings, Records[Any], Array], Array]] = {
    "touch": _touches,
    "row_limit": _row_limits,
    "contact_count": contacts.counts,
    "contact_slot": contacts.slots,
    "contact_net": contacts.net_forces,
    "tactile": tactile.tactile,
    "rangefinder": _rangefinders,
    "distance": distances.distances,
    "enclosure": distances.enclosures,
}


def _store(read: Reader, sensor: Any, values: Array) -> Array:
    value = read(sensor)
    return values.at[ds(sensor.address, len(value)) if value.ndim else sensor.address].set(value)


def read_sensors(now: Readings) -> Array:
    fresh = _measured(now, now.system.topology.sensors.groups)
    return delayed_readings(now.system, now.state.history, fresh)


def sample_sensors(now: Readings) -> Array | None:
    """What a step adds to the history, if there is one. Only the entries that the history keeps are valid."""
    tree = now.system.topology
    if tree.history is None:
        return None
    kept = tree.history.sensors.columns.target
    groups = {
        name: rows for name, rows in tree.sensors.groups.items() if np.isin(rows.columns.address, kept).any()
    }
    return _measured(now, groups)


def _measured(now: Readings, groups: dict[str, Records[Any]]) -> Array:
    tables = now.system.topology.sensors
    values = indexed(jnp.zeros(tables.size, now.state.qpos.dtype))
    for name, sensors in groups.items():
        kind = name.partition(" ")[0]
        if kind.startswith(("contact", "tactile")) and not now.system.topology.pairs:
            continue
        if kind in _FILLERS:
            values = _FILLERS[kind](now, sensors, values)
        else:
            read = _READERS.get(kind, _copy)(now, kind)
            values = over(sensors, functools.partial(_store, read), values)

    def cut_off(cutoff: Cutoff, values: Array) -> Array:
        value, most = values[cutoff.address], now.system.sensor_cutoff[cutoff.sensor]
        is_too_low = (cutoff.is_signed != 0) & (value < -most)
        held = jnp.where(value > most, most, jnp.where(is_too_low, -most, value))
        return values.at[cutoff.address].set(jnp.where(most > 0, held, value))

    return over(tables.cutoffs, cut_off, values)

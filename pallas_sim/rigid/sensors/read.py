"""Fills sensordata. The sensors of one kind are one loop, so the code does not grow with their number."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.colliders.shapes import Shape
from pallas_sim.geometry.quaternions import conjugate, quat_mul, quat_to_mat, rotate
from pallas_sim.geometry.vectors import cross, unit
from pallas_sim.kernels import Index, add, get, get_all, over, put, when
from pallas_sim.rigid.constraints.assemble import limit_violation
from pallas_sim.rigid.constraints.reactions import Pressed
from pallas_sim.rigid.sensors import rays
from pallas_sim.rigid.sensors.readings import Readings
from pallas_sim.rigid.smooth.kinematics import site_pose
from pallas_sim.rigid.smooth.motion import carried

Reader = Callable[..., Array]  # from a row of its group, without the address, to the value


def _ball_quat(now: Readings, _: str) -> Reader:
    return lambda address: unit(get(now.state.qpos, address, size=4))[0]


def _frame_pose(now: Readings, kind: str) -> Reader:
    frames = now.frames

    def read(frame: Index, base: Index, axis: Index = 0) -> Array:
        (_, (pos, quat)), (_, (origin, turn)) = frames(frame), frames(base)
        if kind == "framepos":
            return rotate(conjugate(turn), pos - origin)
        quat = quat_mul(conjugate(turn), quat)
        return quat if kind == "framequat" else rotate(quat, (np.arange(3, dtype=np.int32) == axis) + 0 * pos)

    return read


def _frame_velocity(now: Readings, kind: str) -> Reader:
    frames, velocities = now.frames, now.rates[0]

    def read(frame: Index, base: Index) -> Array:
        (last, (pos, _)), (carrier, (_, turn)) = frames(frame), frames(base)
        own, moving = (
            carried(now.poses, velocities, dof, pos)[kind == "framelinvel"] for dof in (last, carrier)
        )
        return rotate(conjugate(turn), own - moving)

    return read


def _frame_acceleration(now: Readings, kind: str) -> Reader:
    frames, rates = now.frames, now.rates

    def read(frame: Index, _: Index) -> Array:
        last, (pos, _) = frames(frame)
        return now.felt(rates, last, pos)[kind == "framelinacc"]

    return read


def _on_site(now: Readings, kind: str) -> Reader:
    """The sensors that report a vector in their site's axes."""
    system, tree = now.system, now.system.topology
    rates, wrenches = now.rates, now.joint_wrenches if kind in ("force", "torque") else None

    def in_world(body: Index, pos: Array) -> Array:
        last = get(tree.body_lastdof, body)
        if kind in ("gyro", "velocimeter"):
            return carried(now.poses, rates[0], last, pos)[kind == "velocimeter"]
        if wrenches is None:
            return now.felt(rates, last, pos)[1] if kind == "accelerometer" else system.opt.magnetic
        torque, force = jnp.split(get(wrenches, body), 2)
        return force if kind == "force" else torque + cross(get(now.poses.xipos, body) - pos, force)

    def read(site: Index) -> Array:
        pos, quat = site_pose(system, now.poses, site)
        return rotate(conjugate(quat), in_world(get(tree.site_bodyid, site), pos))

    return read


def _rangefinder(now: Readings, _: str) -> Reader:
    def read(site: Index) -> Array:
        pos, quat = site_pose(now.system, now.poses, site)
        body = get(now.system.topology.site_bodyid, site)
        return rays.cast(now.system, now.poses, pos, quat_to_mat(quat)[:, 2], body)

    return read


def _one_of(which: Index, violation: Array, velocity: Array, force: Array) -> Array:
    return jnp.where(which == 0, violation, jnp.where(which == 1, velocity, force))


def _scalar_limit(now: Readings, _: str) -> Reader:
    forces = now.limit_forces

    def read(which: Index, joint: Index, address: Index, dof: Index) -> Array:
        low, high = (limit_violation(now.system, now.state.qpos, end, joint, address) for end in (0, 1))
        violation, speed = jnp.where(low < 0, low, high), get(now.state.qvel, dof)
        force = jnp.where(low < 0, *get_all(forces, dof))
        value = _one_of(which, violation, jnp.where(low < 0, speed, -speed), force)
        return jnp.where(violation < 0, value, 0)

    return read


_READERS: dict[str, Callable[[Readings, str], Reader]] = {
    "unknown": lambda now, _: lambda: jnp.full((), jnp.nan),
    "ballquat": _ball_quat,
    "rangefinder": _rangefinder,
    "scalar_limit": _scalar_limit,
    **dict.fromkeys(("framepos", "framequat", "frameaxis"), _frame_pose),
    **dict.fromkeys(("framelinvel", "frameangvel"), _frame_velocity),
    **dict.fromkeys(("framelinacc", "frameangacc"), _frame_acceleration),
    **dict.fromkeys(("accelerometer", "velocimeter", "gyro", "force", "torque", "magnetometer"), _on_site),
}


def _line_limits(now: Readings, table: np.ndarray, values: Array) -> Array:
    lines, forces = now.reactions.rows.lines, now.line_forces
    assert lines is not None

    def read(address: Index, which: Index, row: Index, values: Array) -> Array:
        violation = get(lines.terms.violation, row)
        value = _one_of(which, violation, get(lines.velocity, row), get(forces, row))
        return put(values, jnp.where(violation < 0, value, get(values, address)), address)

    return over(table, read, values)


def _touches(now: Readings, table: np.ndarray, values: Array) -> Array:
    """A contact of the site's body counts if its normal, followed outwards, meets the site."""
    system, tree = now.system, now.system.topology

    def press(_: Index, pressed: Pressed, values: Array) -> Array:
        first, second = (get(tree.geom_bodyid, geom) for geom in pressed.contact.geoms)

        def feel(address: Index, site: Index, values: Array) -> Array:
            body = get(tree.site_bodyid, site)

            def test(values: Array) -> Array:
                pos, quat = site_pose(system, now.poses, site)
                zone = Shape(pos, quat_to_mat(quat), get(system.site_size, site))
                outwards = jnp.where(body == second, -1, 1) * pressed.touch.normal
                ray = rays.seen_from(zone, pressed.touch.pos, outwards)
                meets = rays.to_primitive(get(tree.site_type, site), zone.size, *ray) < rays.MISS
                return add(values, jnp.where(meets, pressed.force[0], 0), address)

            return when((body == first) | (body == second), test, values)

        return over(table, feel, values)

    return now.reactions.over_contacts(press, values)


def _store(read: Reader, address: Index, *rest: Index) -> Array:
    *row, values = rest
    return put(values, read(*row), address)


def read_sensors(now: Readings) -> Array:
    tables = now.system.topology.sensors
    values = jnp.zeros(tables.size, now.state.qpos.dtype)
    for kind, table in tables.groups.items():
        if kind in ("touch", "line_limit"):
            values = (_touches if kind == "touch" else _line_limits)(now, table, values)
        else:
            read = _READERS[kind](now, kind) if kind in _READERS else functools.partial(get, now.vector(kind))
            values = over(table, functools.partial(_store, read), values)

    def cut_off(address: Index, sensor: Index, both_ways: Index, values: Array) -> Array:
        value, most = get(values, address), get(now.system.sensor_cutoff, sensor)
        held = jnp.where(value > most, most, jnp.where((both_ways != 0) & (value < -most), -most, value))
        return put(values, jnp.where(most > 0, held, value), address)

    return over(tables.cutoffs, cut_off, values)

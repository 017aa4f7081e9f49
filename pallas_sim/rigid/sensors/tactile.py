"""Tactile sensors: how deep each point of a pad lies in what its body touches, and how it slides."""

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import TINY, matvec, ratio, unit, vecmat
from pallas_sim.kernels import Index, Records, indexed, loop_used, over, when
from pallas_sim.rigid.model import variants
from pallas_sim.rigid.model.records import TactileSensor
from pallas_sim.rigid.model.tables import BOX, CAPSULE, CYLINDER, ELLIPSOID, HFIELD, MESH, PLANE
from pallas_sim.rigid.sensors.readings import Readings
from pallas_sim.rigid.smooth.kinematics import geom_frame
from pallas_sim.rigid.smooth.motion import carried


def _box_depth(size: Array, point: Array) -> Array:
    """Along a direction that turns from the nearest face's normal at the surface to a radial one within."""
    gaps = size - abs(point)
    is_inside = jnp.all(gaps > 0)
    size, gaps = jnp.where(is_inside, size, 1), jnp.where(is_inside, gaps, 1)
    return jnp.where(is_inside, jnp.min(gaps / unit(size / gaps)[0]), 0)


def _depth(kind: Index, size: Array, point: Array) -> Array:
    """Of a point in a shape's frame; not positive outside. In an ellipsoid or a box, MuJoCo's estimate."""
    height = abs(point[2])
    beyond = jnp.where(
        kind == CAPSULE, jnp.maximum(height - size[1], 0), jnp.where(kind == CYLINDER, 0, height)
    )
    depth = size[0] - unit(jnp.append(point[:2], beyond))[1]
    depth = jnp.where(kind == CYLINDER, jnp.minimum(depth, size[1] - height), depth)
    radii = jnp.where(size > TINY, size, 1)
    level, steepness = unit(point / radii)[1], unit(point / radii**2)[1]
    depth = jnp.where(kind == ELLIPSOID, ratio(level * (1 - level), steepness), depth)
    depth = jnp.where(kind == BOX, _box_depth(size, point), depth)
    return jnp.where(kind == PLANE, -point[2], depth)


def tactile(now: Readings, sensors: Records[TactileSensor], values: Array) -> Array:
    """Each sensor has the depths of all its points, and then their speeds along each of two tangents."""
    system, tree, poses, found = now.system, now.system.topology, now.poses, now.reactions.found
    velocities, pads = now.rates.velocities, tree.sensors.pads
    assert pads is not None
    taxels = pads.taxels.astype(values.dtype)

    def feel(sensor: TactileSensor, other: Index, values: Array) -> Array:
        (pos, mat), (other_pos, other_mat) = (geom_frame(system, poses, x) for x in (sensor.geom, other))
        kind = variants.geom_type(system, other)

        def press(k: Index, values: Array) -> Array:
            taxel = taxels[sensor.start + k]
            point = pos + matvec(mat, taxel[0])
            depth = _depth(kind, system.geom_size[other], vecmat(point - other_pos, other_mat))
            own, theirs = (
                carried(poses, velocities, tree.geom_lastdof[x], point) for x in (sensor.geom, other)
            )
            speeds = abs(matvec(taxel[1:], vecmat(own.linear - theirs.linear, mat)))
            at = sensor.address + k
            values = values.at[at].set(jnp.where(depth > values[at], depth, values[at]))
            for channel, speed in enumerate(speeds, 1):
                values = values.at[at + channel * sensor.points].add(jnp.where(depth > 0, speed, 0))
            return values

        def press_all(values: Array) -> Array:
            return loop_used(sensor.points, int(sensors.columns.points.max()), press, values)

        return when((kind != HFIELD) & (kind < MESH), press_all, values)

    def fill(sensor: TactileSensor, values: Array) -> Array:
        def visit(k: Index, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            is_seen, values = carry
            pair, weld = tree.all_pairs[found.pair[k]], pads.geom_weldid[sensor.geom]
            is_first, is_second = (pads.geom_weldid[x] == weld for x in (pair.geom1, pair.geom2))
            other = jnp.where(is_first, pair.geom2, jnp.where(is_second, pair.geom1, sensor.geom))
            values = when(is_seen[other] == 0, lambda values: feel(sensor, other, values), values)
            return is_seen.at[other].set(1), values

        is_seen = indexed(jnp.zeros(tree.ngeom, jnp.int32)).at[sensor.geom].set(1)
        return loop_used(found.kept, len(found.pair), visit, (is_seen, values))[1]

    return over(sensors, fill, values)

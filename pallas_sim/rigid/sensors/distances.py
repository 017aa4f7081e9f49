"""The sensors that measure between shapes: distance, normal, fromto, and how far one juts out of a site."""

import dataclasses
import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, ds, lax

from pallas_sim.geometry.colliders.shapes import FAR, Shape
from pallas_sim.geometry.quaternions import quat_mul, rotate
from pallas_sim.geometry.vectors import dot, matvec, sign, unit, vecmat
from pallas_sim.kernels import (
    Index,
    Records,
    choose,
    indexed,
    loop,
    loop_while,
    over,
    over_numbered,
    row,
    when,
    with_row,
    with_tangent,
)
from pallas_sim.rigid.collision import nearest_of_each, touch_again
from pallas_sim.rigid.collision.convex.solids import Solid, in_precision, make_solid, support
from pallas_sim.rigid.model import variants
from pallas_sim.rigid.model.records import DistanceSensor, Enclosure
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import ABSENT, CAPSULE, CYLINDER, MESH, SPHERE, Probes, table
from pallas_sim.rigid.sensors.readings import Readings
from pallas_sim.rigid.smooth.kinematics import Pose, geom_frame

_SEEDS = table([way for way in itertools.product((-1, 0, 1), repeat=3) if any(way)], float)
_CLIMBS = 200  # the most steps towards the direction in which a shape juts out furthest


def _probing(system: System, probes: Probes) -> System:
    """The system whose geoms are followed by its sites, and whose pairs are those of the sensors."""
    offsets = probes.site_offsets.astype(system.geom_pos.dtype)

    def place(site: Index, sites: Pose) -> Pose:  # a mesh has a frame of its own inside the site's
        (pos, quat), offset = row(sites, site), offsets[site]
        return with_row(
            sites, site, Pose(pos=pos + rotate(quat, offset[:3]), quat=quat_mul(quat, offset[3:]))
        )

    meshes = np.flatnonzero(system.topology.site_type == MESH).astype(np.int32)
    sites = over(meshes, place, Pose(pos=system.site_pos, quat=system.site_quat))
    leaves = {
        "geom_pos": jnp.concatenate([system.geom_pos, sites.pos]),
        "geom_quat": jnp.concatenate([system.geom_quat, sites.quat]),
        "geom_size": jnp.concatenate([system.geom_size, system.site_size]),
    }
    disabled = (*system.topology.disabled, "multiccd")  # which leaves the nearest point
    topology = dataclasses.replace(system.topology, disabled=disabled, **probes.topology)
    return system.replace(topology=topology, **indexed(leaves))


def distances(now: Readings, sensors: Records[DistanceSensor], values: Array) -> Array:
    system = _probing(now.system, now.system.topology.sensors.probes["distance"])
    cutoffs = indexed(now.system.sensor_cutoff[np.asarray(sensors.columns.sensor)])
    found = nearest_of_each(*lax.stop_gradient((system, now.poses, cutoffs)))

    def measure(k: Index, sensor: DistanceSensor, _: Array) -> Array:
        touch = row(found.touch, k)
        if now.reactions.differentiable:
            touch = with_tangent(touch, touch_again(system, now.poses, found, k))
        first = system.topology.all_pairs[found.pair[k]].geom1
        normal = jnp.where((sensor.start <= first) & (first < sensor.stop), touch.normal, -touch.normal)
        middle, half = now.poses.in_world(touch.pos), normal * touch.dist / 2
        return jnp.concatenate([touch.dist[None], sign(touch.dist) * normal, middle - half, middle + half])

    def fill(k: Index, sensor: DistanceSensor, values: Array) -> Array:
        reading = jnp.pad(cutoffs[k][None], (0, 9))
        if system.topology.pairs:
            reading = when(found.pair[k] >= 0, lambda far: measure(k, sensor, far), reading)
        for part in (reading[:1], reading[1:4], reading[4:]):  # the sensor's size says which it reports
            if len(part) in sensors.columns.size:
                is_own = sensor.size == len(part)
                at = ds(jnp.where(is_own, sensor.address, 0), len(part))
                values = values.at[at].set(jnp.where(is_own, part, values[at]))
        return values

    return over_numbered(sensors, fill, values)


def _span(inner: Solid, outer: Solid, way: Array) -> Array:
    """From the outer core's furthest point in a direction to the inner one's."""
    return support(inner, way)[0] - support(outer, way)[0]


class _Climb(NamedTuple):
    way: Array  # the best direction so far
    excess: Array  # how much further the inner core reaches that way
    uphill: Array  # a unit vector at right angles to it
    stride: Array
    trips: Array


def _climbed(inner: Solid, outer: Solid, seed: Array, barred: Array) -> _Climb:
    """Walks uphill over the directions at right angles to `barred`, which is a unit vector or zero."""

    def step(climb: _Climb) -> _Climb:
        way = unit(climb.way + climb.stride * climb.uphill)[0]
        span = _span(inner, outer, way)
        excess = dot(span, way)
        slope, steepness = unit(span - excess * way - dot(span, barred) * barred)
        both = climb.uphill + slope  # across a ridge, the slopes of its two sides add up to one along it
        along, length = unit(both - dot(both, climb.way) * climb.way)
        better = climb._replace(
            way=way, excess=excess, uphill=slope, stride=jnp.where(steepness > 0, climb.stride, 0)
        )
        shorter = climb._replace(uphill=along, stride=jnp.where(length > least, climb.stride / 2, 0))
        return choose(excess > climb.excess, better, shorter)._replace(trips=climb.trips + 1)

    least = float(jnp.finfo(seed.dtype).eps) ** 0.6
    excess, stride = jnp.asarray([-FAR, 0.5], seed.dtype)
    start = _Climb(way=seed, excess=excess, uphill=jnp.zeros_like(seed), stride=stride, trips=jnp.int32(0))
    return loop_while(lambda climb: (climb.stride > least) & (climb.trips < _CLIMBS), step, start)


def _furthest_out(inner: Solid, outer: Solid, axes: Array) -> Array:
    """The direction in which the inner solid reaches furthest beyond the outer."""
    seeds = _SEEDS.astype(axes.dtype)

    def try_seed(k: Index, best: tuple[Array, Array]) -> tuple[Array, Array]:
        seed = seeds[k]
        keeps_level = outer.is_any(CAPSULE, CYLINDER) & (
            seed[2] == 0
        )  # on the ridge that a tube's side makes
        climb = _climbed(inner, outer, unit(matvec(axes, seed))[0], jnp.where(keeps_level, axes[:, 2], 0))
        return choose(climb.excess > best[0], (climb.excess, climb.way), best)

    return loop(0, len(seeds), try_seed, (jnp.asarray(-FAR, axes.dtype), axes[:, 0]))[1]


def enclosures(now: Readings, sensors: Records[Enclosure], values: Array) -> Array:
    system = _probing(now.system, now.system.topology.sensors.probes["enclosure"])
    hulls = in_precision(system.topology.hulls, values.dtype)
    assert hulls is not None
    kinds = frozenset(range(SPHERE, MESH + 1 if len(hulls.neighbors) else MESH))

    def solid(geom: Index, shape: Shape) -> Solid:
        number = variants.shape_number(system, geom)
        return make_solid(hulls, kinds, variants.geom_type(system, geom), number, shape)

    def measure(sensor: Enclosure, values: Array) -> Array:
        geoms = sensor.inner, sensor.outer
        inner, outer = (Shape(*geom_frame(system, now.poses, x), size=system.geom_size[x]) for x in geoms)
        shapes = inner._replace(pos=inner.pos - outer.pos), outer._replace(pos=jnp.zeros_like(outer.pos))
        live, held = ([*map(solid, geoms, both)] for both in (shapes, lax.stop_gradient(shapes)))
        axes = lax.stop_gradient(outer.mat)
        way = _furthest_out(held[0], held[1], axes)
        a, b = (x.place.at(y.place.coordinates(support(y, way)[0])) for x, y in zip(live, held))
        # The direction turns with the site, since it may be the normal of one of its faces.
        excess = dot(a - b, matvec(outer.mat, vecmat(way, axes))) + live[0].radius - live[1].radius
        so_far = jnp.where(sensor.is_first != 0, -FAR, values[sensor.address])
        return values.at[sensor.address].set(
            jnp.where((live[0].kind != ABSENT) & (excess > so_far), excess, so_far)
        )

    return over(sensors, measure, values)

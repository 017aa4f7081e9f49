"""The volumes of sites. That of a mesh is its convex hull."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.quaternions import conjugate, rotate
from pallas_sim.geometry.tracing.primitives import MISS, Span, first_crossing, to_solid
from pallas_sim.geometry.vectors import TINY, dot, sign
from pallas_sim.kernels import Index, loop
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import BOX, CAPSULE, CYLINDER, ELLIPSOID, MESH, MeshSites
from pallas_sim.rigid.smooth.kinematics import Poses, site_pose


def _through_mesh(meshes: MeshSites, site: Index, start: Array, way: Array) -> Span:
    planes = meshes.planes.astype(start.dtype)

    def clip(k: Index, span: Span) -> Span:
        normal, offset = planes[k][:3], planes[k][3]
        rate = dot(normal, way)
        crossing = -(dot(normal, start) + offset) * sign(rate) / jnp.maximum(abs(rate), TINY)
        enter, leave = span
        is_leaving = rate >= 0
        return jnp.maximum(enter, jnp.where(is_leaving, enter, crossing)), jnp.minimum(
            leave, jnp.where(is_leaving, crossing, leave)
        )

    far = jnp.asarray(MISS, start.dtype)
    first, stop = meshes.spans[site]
    return loop(first, stop, clip, (-far, far))


def is_in_site(system: System, poses: Poses, site: Index, point: Array) -> Array:
    system, poses, point = lax.stop_gradient((system, poses, point))
    pos, quat = site_pose(system, poses, site)
    kind, size = system.topology.site_type[site], system.site_size[site]
    local = rotate(conjugate(quat), point - pos)
    past_end = abs(local[2]) - size[1]
    height = jnp.where(kind == CAPSULE, jnp.maximum(past_end, 0), jnp.where(kind == CYLINDER, 0, local[2]))
    scaled = jnp.append(local[:2], height) / jnp.maximum(jnp.where(kind == ELLIPSOID, size, size[0]), TINY)
    in_round = (dot(scaled, scaled) < 1) & ((kind != CYLINDER) | (past_end < 0))
    is_inside = jnp.where(kind == BOX, jnp.all(abs(local) < size), in_round)
    if (meshes := system.topology.sensors.mesh_sites) is None:
        return is_inside
    _, leave = _through_mesh(meshes, site, local, jnp.zeros_like(local))  # a ray that stays where it is
    return jnp.where(kind == MESH, leave >= 0, is_inside)


def meets_site(system: System, poses: Poses, site: Index, start: Array, way: Array) -> Array:
    """Whether a ray does."""
    system, poses, start, way = lax.stop_gradient((system, poses, start, way))
    pos, quat = site_pose(system, poses, site)
    kind = system.topology.site_type[site]
    start, way = (rotate(conjugate(quat), x) for x in (start - pos, way))
    distance = to_solid(kind, system.site_size[site], start, way)
    if (meshes := system.topology.sensors.mesh_sites) is not None:
        distance = jnp.where(kind == MESH, first_crossing(_through_mesh(meshes, site, start, way)), distance)
    return distance < MISS

"""The volumes of sites."""

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.quaternions import conjugate, rotate
from pallas_sim.geometry.vectors import TINY, dot
from pallas_sim.kernels import Index
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import BOX, CAPSULE, CYLINDER, ELLIPSOID
from pallas_sim.rigid.smooth.kinematics import Poses, site_pose


def is_in_site(system: System, poses: Poses, site: Index, point: Array) -> Array:
    pos, quat = site_pose(system, poses, site)
    kind, size = system.topology.site_type[site], system.site_size[site]
    point = jnp.abs(rotate(conjugate(quat), point - pos))
    past_end = point[2] - size[1]
    height = jnp.where(kind == CAPSULE, jnp.maximum(past_end, 0), jnp.where(kind == CYLINDER, 0, point[2]))
    scaled = jnp.append(point[:2], height) / jnp.maximum(jnp.where(kind == ELLIPSOID, size, size[0]), TINY)
    in_round = (dot(scaled, scaled) < 1) & ((kind != CYLINDER) | (past_end < 0))
    return jnp.where(kind == BOX, jnp.all(point < size), in_round)

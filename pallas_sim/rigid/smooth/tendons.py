"""Fixed tendons, and spatial tendons that run straight from site to site."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.vectors import unit
from pallas_sim.kernels import Index, add, get, numbered, over, put
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.smooth import sparse_jacobian
from pallas_sim.rigid.smooth.kinematics import Poses, site_pose


class Tendons(NamedTuple):
    length: Array  # (ntendon,)
    velocity: Array
    jacobian: Array  # the entries of its pattern
    loads: Array  # (stretches, 3, 3) of a unit force, on the far end of each


def measure_tendons(system: System, poses: Poses, qpos: Array, qvel: Array) -> Tendons | None:
    tables, dtype = system.topology.tendons, qpos.dtype
    if tables is None:
        return None

    def wind(tendon: Index, address: Index, wrap: Index, length: Array) -> Array:
        return add(length, get(system.wrap_prm, wrap) * get(qpos, address), tendon)

    def stretch(
        k: Index, tendon: Index, a: Index, b: Index, pulley: Index, out: tuple
    ) -> tuple[Array, Array]:
        start, end = site_pose(system, poses, a)[0], site_pose(system, poses, b)[0]
        direction, span = unit(end - start)
        share = 1 / jnp.where(pulley < 0, 1, get(system.wrap_prm, jnp.maximum(pulley, 0)))
        load = jnp.stack([jnp.zeros(3, dtype), share * direction, end])
        return add(out[0], share * span, tendon), put(out[1], load, k)

    length = over(tables.joints, wind, jnp.zeros(tables.pattern.rows, dtype))
    loads = lax.empty((len(tables.stretches), 3, 3), dtype)
    length, loads = over(numbered(tables.stretches), stretch, (length, loads))
    jacobian = sparse_jacobian.assemble(tables.pattern, poses, loads, system.wrap_prm, None)
    return Tendons(length, sparse_jacobian.times(tables.pattern, jacobian, qvel), jacobian, loads)


def tendon_springs(system: System, length: Array) -> Array:
    """A spring is slack between its two rest lengths."""
    if not system.topology.enabled("spring"):
        return jnp.zeros_like(length)
    (short, long), (quadratic, cubic) = system.tendon_lengthspring.T, system.tendon_stiffnesspoly.T
    stretch = jnp.where(length >= long, length - long, jnp.where(length < short, length - short, 0))
    return -stretch * (system.tendon_stiffness + stretch * (quadratic + stretch * cubic))

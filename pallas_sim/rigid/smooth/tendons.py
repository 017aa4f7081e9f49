"""Fixed tendons, and spatial tendons that run straight from site to site."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import unit
from pallas_sim.kernels import Index, empty, over, over_numbered
from pallas_sim.rigid.model.records import Stretch, TendonJoint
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

    def add_joint(term: TendonJoint, length: Array) -> Array:
        return length.at[term.tendon].add(system.wrap_prm[term.wrap] * qpos[term.qposadr])

    def add_stretch(k: Index, stretch: Stretch, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        length, loads = carry
        start = site_pose(system, poses, stretch.site1).pos
        end = site_pose(system, poses, stretch.site2).pos
        direction, span = unit(end - start)
        share = 1 / jnp.where(stretch.pulley < 0, 1, system.wrap_prm[jnp.maximum(stretch.pulley, 0)])
        load = jnp.stack([jnp.zeros(3, dtype), share * direction, end])
        return length.at[stretch.tendon].add(share * span), loads.at[k].set(load)

    length = over(tables.joints, add_joint, jnp.zeros(tables.pattern.rows, dtype))
    loads = empty((len(tables.stretches), 3, 3), dtype)
    length, loads = over_numbered(tables.stretches, add_stretch, (length, loads))
    jacobian = sparse_jacobian.assemble(tables.pattern, poses, loads, system.wrap_prm, None)
    velocity = sparse_jacobian.times(tables.pattern, jacobian, qvel)
    return Tendons(length=length, velocity=velocity, jacobian=jacobian, loads=loads)


def tendon_springs(system: System, length: Array) -> Array:
    """A spring is slack between its two rest lengths."""
    if not system.topology.enabled("spring"):
        return jnp.zeros_like(length)
    short, long = system.tendon_lengthspring.T
    quadratic, cubic = system.tendon_stiffnesspoly.T
    stretch = jnp.where(length >= long, length - long, jnp.where(length < short, length - short, 0))
    return -stretch * (system.tendon_stiffness + stretch * (quadratic + stretch * cubic))

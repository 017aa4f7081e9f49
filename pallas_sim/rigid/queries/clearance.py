"""How near one configuration is to a collision."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.kernels import get, get_all, when, with_tangent
from pallas_sim.pytree import Struct
from pallas_sim.rigid.collision import Touch, collide, touch_again
from pallas_sim.rigid.model.capacity import pair_table
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.queries.frames import Configuration
from pallas_sim.rigid.smooth.kinematics import kinematics


class Clearance(Struct):
    """Of the nearest pair of geoms. If none is within range, `geom` is -1 and `pos` and `normal` are zero."""

    colliding: Array  # () bool
    dist: Array  # () m, negative when they overlap, and at most the range
    geom: Array  # (2,) int32
    pos: Array  # (3,) midway between them
    normal: Array  # (3,) from the first to the second


def with_range(system: System, within: Array) -> System:
    """The system whose contacts are the places where geoms are at most this far apart."""
    ngeom, npair = system.topology.ngeom, len(system.topology.pair_dim)
    geoms = {"geom_margin": jnp.full(ngeom, within / 2), "geom_gap": jnp.zeros(ngeom)}
    pairs = {"pair_margin": jnp.full(npair, within), "pair_gap": jnp.zeros(npair)}
    # One contact for each pair is the nearest point. Several would be the corners of an overlap.
    topology = dataclasses.replace(system.topology, disabled=(*system.topology.disabled, "multiccd"))
    return system.replace(opt=system.opt.replace(o_margin=within), topology=topology, **geoms, **pairs)


def nearest(where: Configuration, system: System) -> Clearance:
    """The system must come from `with_range`."""
    poses, zeros = kinematics(system, *where), jnp.zeros(3, where.qpos.dtype)
    touch, geom = Touch(system.opt.o_margin, zeros, zeros, zeros), jnp.full(2, -1, jnp.int32)
    if system.topology.pairs:
        found = collide(*lax.stop_gradient((system, poses)), 1)

        def recall(_: tuple[Touch, Array]) -> tuple[Touch, Array]:
            touch = with_tangent(get_all(found.touch, 0), touch_again(system, poses, found, 0))
            return touch, get(pair_table(system.topology), get(found.pair, 0))[:2]

        touch, geom = when(found.total > 0, recall, (touch, geom))
    # A configuration that is not a number must never pass for a free one.
    dist = jnp.where(jnp.all(jnp.isfinite(where.qpos)), touch.dist, jnp.nan)
    return Clearance(~(dist >= 0), dist, geom, touch.pos, touch.normal)

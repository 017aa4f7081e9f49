"""How near one configuration is to a collision."""

import dataclasses

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.kernels import row, when, with_tangent
from pallas_sim.pytree import Struct
from pallas_sim.rigid.collision import Touch, collide, touch_again
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.queries.frames import Configuration
from pallas_sim.rigid.smooth.kinematics import kinematics


class Clearance(Struct):
    """The nearest pair of geoms, from `clearance`. Shapes are those of one configuration.

    Attributes:
        colliding: () whether any geoms overlap. It is also true of a configuration that holds a NaN.
        dist: () the distance between the two, in m: negative if they overlap, and at most `within`.
        geom: (2,) their numbers, or -1 if no pair is that near.
        pos: (3,) the point in the world midway between them, in m, or zero if no pair is that near.
        normal: (3,) the unit vector from the first to the second, or zero likewise.
    """

    colliding: Array
    dist: Array
    geom: Array
    pos: Array
    normal: Array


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
    poses = kinematics(system, where.qpos, where.mocap)
    zeros = jnp.zeros(3, where.qpos.dtype)
    touch = Touch(dist=system.opt.o_margin, pos=zeros, normal=zeros, tangent=zeros)
    geom = jnp.full(2, -1, jnp.int32)
    if system.topology.pairs:
        found = collide(*lax.stop_gradient((system, poses)), 1)

        def recall(_: tuple[Touch, Array]) -> tuple[Touch, Array]:
            touch = with_tangent(row(found.touch, 0), touch_again(system, poses, found, 0))
            pair = system.topology.all_pairs[found.pair[0]]
            return touch, jnp.stack([pair.geom1, pair.geom2])

        touch, geom = when(found.total > 0, recall, (touch, geom))
    # A configuration that is not a number must never pass for a free one.
    dist = jnp.where(jnp.all(jnp.isfinite(where.qpos)), touch.dist, jnp.nan)
    return Clearance(colliding=~(dist >= 0), dist=dist, geom=geom, pos=touch.pos, normal=touch.normal)

"""Velocities and accelerations of points, from tables of the links' that have the world in row 0."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.vectors import cross
from pallas_sim.kernels import Index, indexed, loop
from pallas_sim.rigid.model.topology import Topology
from pallas_sim.rigid.smooth.inertia import from_the_world, link_motions
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.spatial import cross_motion


class PointMotion(NamedTuple):
    """A velocity or an acceleration, in world axes."""

    angular: Array  # (3,)
    linear: Array  # (3,)


class LinkRates(NamedTuple):
    velocities: Array  # (nv + 1, 6)
    accelerations: Array  # (nv + 1, 6)


def carried(poses: Poses, motions: Array, last: Index, point: Array) -> PointMotion:
    """The motion of a point on the link behind the DoF `last`."""
    motion = motions[last + 1]
    arm = point - poses.origin[jnp.maximum(last, 0)]
    return PointMotion(angular=motion[:3], linear=motion[3:] + cross(motion[:3], arm))


def link_rates(tree: Topology, poses: Poses, qvel: Array, qacc: Array | None = None) -> LinkRates:
    """Without `qacc` the joints keep their speeds."""
    qvel, qacc = indexed((qvel, qacc))
    velocities = link_motions(tree, poses, qvel)

    def descend(dof: Index, accelerations: Array) -> Array:
        motion = poses.motion[dof]
        own = cross_motion(velocities[tree.dof_carrier[dof] + 1], motion * qvel[dof])
        if qacc is not None:
            own += motion * qacc[dof]
        return accelerations.at[dof + 1].set(accelerations[tree.dof_parentid[dof] + 1] + own)

    accelerations = loop(0, tree.nv, descend, from_the_world(tree, jnp.zeros(6, qvel.dtype)))
    return LinkRates(velocities=velocities, accelerations=accelerations)


def point_acceleration(poses: Poses, rates: LinkRates, last: Index, point: Array) -> PointMotion:
    """The acceleration of a point that is fixed to its link."""
    spin, velocity = carried(poses, rates.velocities, last, point)
    angular, linear = carried(poses, rates.accelerations, last, point)
    return PointMotion(angular=angular, linear=linear + cross(spin, velocity))

"""Velocities and accelerations of points, from tables of the links' that have the world in row 0."""

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.vectors import cross
from pallas_sim.kernels import Index, get, loop, put
from pallas_sim.rigid.model.system import Topology
from pallas_sim.rigid.smooth.inertia import link_motions
from pallas_sim.rigid.smooth.kinematics import Poses
from pallas_sim.rigid.smooth.spatial import cross_motion


def carried(poses: Poses, motions: Array, last: Index, point: Array) -> tuple[Array, Array]:
    """The angular and the linear motion of a point on the link behind the DoF `last`."""
    motion = get(motions, last + 1)
    return motion[:3], motion[3:] + cross(motion[:3], point - get(poses.origin, jnp.maximum(last, 0)))


def link_rates(tree: Topology, poses: Poses, qvel: Array, qacc: Array | None = None) -> tuple[Array, Array]:
    """Velocities and accelerations, each (nv + 1, 6). Without `qacc` the joints keep their speeds."""
    velocities = link_motions(tree, poses, qvel)

    def descend(dof: Index, accelerations: Array) -> Array:
        motion, above = get(poses.motion, dof), get(accelerations, get(tree.dof_parentid, dof) + 1)
        own = cross_motion(get(velocities, get(tree.dof_carrier, dof) + 1), motion * get(qvel, dof))
        return put(accelerations, above + (own if qacc is None else own + motion * get(qacc, dof)), dof + 1)

    world = put(lax.empty((tree.nv + 1, 6), qvel.dtype), jnp.zeros(6), 0)
    return velocities, loop(0, tree.nv, descend, world)


def point_acceleration(
    poses: Poses, rates: tuple[Array, Array], last: Index, point: Array
) -> tuple[Array, Array]:
    """The angular and the linear acceleration of a point that is fixed to its link."""
    (spin, velocity), (angular, linear) = (carried(poses, motions, last, point) for motions in rates)
    return angular, linear + cross(spin, velocity)

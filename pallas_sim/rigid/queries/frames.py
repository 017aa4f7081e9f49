"""Poses and Jacobians of one configuration, with no dynamics."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import cross
from pallas_sim.kernels import Index, Table, empty, loop, over_numbered, with_row
from pallas_sim.pytree import Struct
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import table
from pallas_sim.rigid.smooth.kinematics import (
    Mocap,
    Pose,
    Poses,
    empty_poses,
    geom_frames,
    kinematics,
    site_frames,
    site_pose,
)


class Configuration(NamedTuple):
    qpos: Array
    mocap: Mocap | None


class Frames(Struct):
    """The poses that `forward_kinematics` gives, in the world. Shapes are those of one configuration.

    Attributes:
        xpos: (nbody, 3) each body's origin, in m.
        xquat: (nbody, 4) each body's orientation.
        xipos: (nbody, 3) each body's centre of mass, in m.
        geom_xpos: (ngeom, 3) each geom's centre, in m.
        geom_xmat: (ngeom, 3, 3) each geom's orientation. The columns are its axes.
        site_xpos: (nsite, 3) each site's position, in m.
        site_xmat: (nsite, 3, 3) each site's orientation. The columns are its axes.
    """

    xpos: Array
    xquat: Array
    xipos: Array
    geom_xpos: Array
    geom_xmat: Array
    site_xpos: Array
    site_xmat: Array


class ChosenFrames(NamedTuple):
    """The bodies or the sites that a caller has named."""

    kind: str  # "body" or "site"
    numbers: tuple[int, ...]

    def bodies(self, system: System) -> Table:
        return table(self.numbers) if self.kind == "body" else system.topology.site_bodyid[list(self.numbers)]

    def poses(self, system: System, poses: Poses) -> Pose:
        def place(k: Index, number: Index, chosen: Pose) -> Pose:
            pose = poses.of_body(number) if self.kind == "body" else site_pose(system, poses, number)
            return with_row(chosen, k, pose)

        return over_numbered(table(self.numbers), place, empty_poses(len(self.numbers), poses.xpos.dtype))


def all_frames(where: Configuration, system: System) -> Frames:
    poses = kinematics(system, where.qpos, where.mocap)
    geom_xpos, geom_xmat = geom_frames(system, poses, np.arange(system.topology.ngeom))
    site_xpos, site_xmat = site_frames(system, poses)
    return Frames(
        xpos=poses.xpos,
        xquat=poses.xquat,
        xipos=poses.xipos,
        geom_xpos=geom_xpos,
        geom_xmat=geom_xmat,
        site_xpos=site_xpos,
        site_xmat=site_xmat,
    )


def point_jacobians(system: System, poses: Poses, bodies: Table, points: Array) -> Array:
    """(nv, points, 6): how fast each DoF moves a point that is fixed to each body, and then turns it."""
    tree = system.topology

    def of_point(k: Index, last: Index, columns: Array) -> Array:
        def of_dof(dof: Index, columns: Array) -> Array:
            motion = poses.motion[dof]
            moves = (dof <= last) & (last < tree.dof_end[dof])
            linear = motion[3:] + cross(motion[:3], points[k] - poses.origin[dof])
            return columns.at[dof, k].set(jnp.where(moves, jnp.concatenate([linear, motion[:3]]), 0))

        return loop(0, tree.nv, of_dof, columns)

    return over_numbered(tree.body_lastdof[bodies], of_point, empty((tree.nv, len(bodies), 6), points.dtype))


def jacobians(
    frames: ChosenFrames, item: tuple[Configuration, Array | None], system: System
) -> tuple[Array, Array]:
    """The linear and the angular ones, each (frames, 3, nv): of the origins, or of the item's points."""
    where, points = item
    poses = kinematics(system, where.qpos, where.mocap)
    if points is None:
        points = frames.poses(system, poses).pos
    both = point_jacobians(system, poses, frames.bodies(system), points).transpose(1, 2, 0)
    return both[:, :3], both[:, 3:]

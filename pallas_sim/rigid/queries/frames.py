"""Poses and Jacobians of one configuration, with no dynamics."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.vectors import cross
from pallas_sim.kernels import Index, get, get_all, loop, numbered, over, put, put_all
from pallas_sim.pytree import Struct
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import table
from pallas_sim.rigid.smooth.kinematics import Pose, Poses, attached, geom_frames, kinematics, site_frames


class Configuration(NamedTuple):
    qpos: Array
    mocap: Pose | None


class Frames(Struct):
    """The poses of `Data`, for one configuration."""

    xpos: Array  # (nbody, 3)
    xquat: Array  # (nbody, 4)
    xipos: Array  # (nbody, 3)
    geom_xpos: Array  # (ngeom, 3)
    geom_xmat: Array  # (ngeom, 3, 3)
    site_xpos: Array  # (nsite, 3)
    site_xmat: Array  # (nsite, 3, 3)


class Marks(NamedTuple):
    """Some frames that a caller has chosen."""

    kind: str  # "body" or "site"
    numbers: tuple[int, ...]

    def bodies(self, system: System) -> np.ndarray:
        return table(self.numbers) if self.kind == "body" else system.topology.site_bodyid[list(self.numbers)]

    def poses(self, system: System, poses: Poses) -> Pose:
        def place(k: Index, number: Index, body: Index, out: Pose) -> Pose:
            if self.kind == "body":
                return put_all(out, poses.of_body(body), k)
            return put_all(
                out, attached(poses, body, get_all((system.site_pos, system.site_quat), number)), k
            )

        count, dtype = len(self.numbers), poses.xpos.dtype
        rows = numbered(np.column_stack([table(self.numbers), self.bodies(system)]))
        return over(rows, place, Pose(lax.empty((count, 3), dtype), lax.empty((count, 4), dtype)))


def all_frames(where: Configuration, system: System) -> Frames:
    poses = kinematics(system, *where)
    geoms = geom_frames(system, poses, np.arange(system.topology.ngeom))
    return Frames(poses.xpos, poses.xquat, poses.xipos, *geoms, *site_frames(system, poses))


def point_jacobians(system: System, poses: Poses, bodies: np.ndarray, points: Array) -> Array:
    """(nv, points, 6): how fast each DoF moves a point that is fixed to each body, and then turns it."""
    tree = system.topology

    def of_point(k: Index, last: Index, columns: Array) -> Array:
        def of_dof(dof: Index, columns: Array) -> Array:
            motion, moves = get(poses.motion, dof), (dof <= last) & (last < get(tree.dof_end, dof))
            linear = motion[3:] + cross(motion[:3], get(points, k) - get(poses.origin, dof))
            return put(columns, jnp.where(moves, jnp.concatenate([linear, motion[:3]]), 0), dof, k)

        return loop(0, tree.nv, of_dof, columns)

    return over(
        numbered(tree.body_lastdof[bodies]), of_point, lax.empty((tree.nv, len(bodies), 6), points.dtype)
    )


def jacobians(marks: Marks, item: tuple[Configuration, Array | None], system: System) -> tuple[Array, Array]:
    poses = kinematics(system, *item[0])
    points = marks.poses(system, poses)[0] if item[1] is None else item[1]
    rows = point_jacobians(system, poses, marks.bodies(system), points).transpose(1, 2, 0)
    return rows[:, :3], rows[:, 3:]

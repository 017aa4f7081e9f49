"""The poses that rays and cameras need of one environment, and what one ray finds."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.quaternions import quat_to_mat
from pallas_sim.geometry.tracing import Scene, first_hit, surface_at
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import TINY, unit_or
from pallas_sim.kernels import Index, Records, empty, indexed, over, over_numbered, row, with_row
from pallas_sim.pytree import Struct
from pallas_sim.rigid.model.records import Branch
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import TARGET_COM, TRACK_COM
from pallas_sim.rigid.sensors.cameras import Mount, Placement, mounted_pose
from pallas_sim.rigid.sensors.rays import frames_of
from pallas_sim.rigid.smooth.kinematics import Mocap, Poses, local_kinematics


class RayHits(Struct):
    """What rays have met. Shapes are those of one ray; in front come the environments, and then the rays.

    Attributes:
        dist: () how far the ray went, or -1 for a miss. It is in m if the direction is a unit vector, and
            otherwise in multiples of it. It is NaN if the ray or the state is not finite.
        geom: () the number of the geom, or -1 for a miss.
        normal: (3,) the unit vector that points out of the surface, in the world. Zeros for a miss.
    """

    dist: Array
    geom: Array
    normal: Array


class Stance(NamedTuple):
    """What differs between environments, apart from the system."""

    qpos: Twofold
    mocap: Mocap | None
    placements: Placement | None = None  # a row for each mount


class Posed(NamedTuple):
    """Positions count from the anchor."""

    anchor: Array  # (3,); NaN if the state is not finite
    geom_pos: Array | None  # (geoms, 3)
    geom_mat: Array | None  # (geoms, 3, 3)
    mount_pos: Array | None  # (mounts, 3)
    mount_mat: Array | None  # (mounts, 3, 3)

    def from_anchor(self, anchor: Array) -> "Posed":
        """The same, for any leading axes, counted from another."""
        shift = (self.anchor - anchor)[..., None, :]
        geom_pos, mount_pos = (None if x is None else x + shift for x in (self.geom_pos, self.mount_pos))
        return self._replace(anchor=anchor + 0 * self.anchor, geom_pos=geom_pos, mount_pos=mount_pos)


def posed(geoms: tuple[int, ...], mounts: tuple[Mount, ...], stance: Stance, system: System) -> Posed:
    poses = local_kinematics(system, stance.qpos, stance.mocap)
    geom_pos, geom_mat = frames_of(system, poses, geoms) if geoms else (None, None)
    mount_pos, mount_mat = _mount_frames(system, poses, mounts, stance.placements) if mounts else (None, None)
    is_finite = jnp.all(jnp.isfinite(stance.qpos.high))
    anchor = jnp.where(is_finite, -lax.stop_gradient(poses.xpos[0]), jnp.nan)
    return Posed(anchor=anchor, geom_pos=geom_pos, geom_mat=geom_mat, mount_pos=mount_pos, mount_mat=mount_mat)


def _mount_frames(
    system: System, poses: Poses, mounts: tuple[Mount, ...], placements: Placement | None
) -> tuple[Array, Array]:
    uses_centers = any(mount.mode in (TRACK_COM, TARGET_COM) for mount in mounts)
    centers = _subtree_centers(system, poses) if uses_centers else poses.xpos

    def place(k: Index, mount: Mount, frames: tuple[Array, Array]) -> tuple[Array, Array]:
        pos, quat = mounted_pose(poses, centers, mount, row(placements, k))
        return with_row(frames, k, (pos, quat_to_mat(quat)))

    room = empty((len(mounts), 3), centers.dtype), empty((len(mounts), 3, 3), centers.dtype)
    if len(mounts) == 1:  # its numbers are then known while tracing
        return place(0, Mount(*map(np.int32, mounts[0])), room)
    return over_numbered(Records.of(Mount, mounts), place, room)


def _subtree_centers(system: System, poses: Poses) -> Array:
    """(nbody, 3). Without any mass, that is the body's own centre."""

    def pass_up(branch: Branch, sums: Array) -> Array:
        return sums.at[branch.parent].add(sums[branch.child])

    mass = system.body_mass[:, None]
    sums = over(system.topology.body_branches, pass_up, jnp.hstack([mass * poses.xipos, mass]))
    total = sums[:, 3:]
    return indexed(jnp.where(total > TINY, sums[:, :3] / jnp.maximum(total, TINY), poses.xipos))


def cast(scene: Scene | None, start: Array, direction: Array, limit: Array) -> RayHits:
    """`geom` is the label of the shape. `limit` is in multiples of the direction, as the distance is."""
    way, length = unit_or(direction, jnp.nan)
    is_valid = jnp.all(jnp.isfinite(start)) & jnp.all(jnp.isfinite(way))
    if scene is None:
        return RayHits(dist=jnp.where(is_valid, -jnp.ones_like(length), jnp.nan), geom=jnp.int32(-1), normal=0 * start)
    hit = first_hit(scene, start, way, jnp.where(is_valid, limit * length, -1))
    surface = surface_at(scene, hit, start, way)
    dist = jnp.where(hit.shape >= 0, surface.distance / length, jnp.where(is_valid, -1, jnp.nan))
    return RayHits(dist=dist, geom=hit.label, normal=surface.normal)

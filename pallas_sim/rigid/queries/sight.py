"""The poses that rays and cameras need of one environment."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.quaternions import quat_to_mat
from pallas_sim.geometry.shading.lights import Light
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import TINY
from pallas_sim.kernels import Index, indexed, loop, over, plain, row, with_row
from pallas_sim.rigid.model.paints import Lamp
from pallas_sim.rigid.model.records import Branch
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.sensors.cameras import Mount, Placement, mounted_pose
from pallas_sim.rigid.sensors.lamps import placed_light
from pallas_sim.rigid.sensors.rays import frames_of
from pallas_sim.rigid.smooth.kinematics import Mocap, Poses, local_kinematics


class Stance(NamedTuple):
    """What differs between environments, apart from the system."""

    qpos: Twofold
    mocap: Mocap | None
    placement: Placement | None = None  # of the camera, or of the frame in which rays are given
    lamps: Lamp | None = None


class Posed(NamedTuple):
    """Positions count from the anchor."""

    anchor: Array  # (3,); NaN if the state is not finite
    geom_pos: Array | None = None  # (geoms, 3)
    geom_mat: Array | None = None  # (geoms, 3, 3)
    mount_pos: Array | None = None  # (3,)
    mount_mat: Array | None = None  # (3, 3)
    lights: Light | None = None

    def from_anchor(self, anchor: Array) -> "Posed":
        """The same, for any leading axes, counted from another."""
        shift = self.anchor - anchor
        return self._replace(
            anchor=jnp.where(jnp.isnan(shift), jnp.nan, anchor),
            geom_pos=None if self.geom_pos is None else self.geom_pos + shift[..., None, :],
            mount_pos=None if self.mount_pos is None else self.mount_pos + shift,
            lights=self.lights and self.lights._replace(pos=self.lights.pos + shift[..., None, :]),
        )


def posed(geoms: tuple[int, ...], mount: Mount | None, stance: Stance, system: System) -> Posed:
    poses = local_kinematics(system, stance.qpos, stance.mocap)
    is_finite = jnp.all(jnp.isfinite(stance.qpos.high))
    result = Posed(anchor=jnp.where(is_finite, -lax.stop_gradient(poses.xpos[0]), jnp.nan))
    if geoms:
        pos, mat = frames_of(system, poses, geoms)
        result = result._replace(geom_pos=pos, geom_mat=mat)
    if mount is None or stance.placement is None:
        return result
    centers = subtree_centers(system, poses)  # not computed unless the mount or a light follows one
    pose = mounted_pose(poses, centers, Mount(*map(jnp.int32, mount)), plain(stance.placement))
    result = result._replace(mount_pos=pose.pos, mount_mat=quat_to_mat(pose.quat))
    if (lamps := stance.lamps) is None:
        return result

    def place(k: Index, lights: Light) -> Light:
        return with_row(lights, k, placed_light(row(lamps, k), poses, centers, pose))

    return result._replace(lights=loop(0, len(lamps.body), place, lamps.light))


def subtree_centers(system: System, poses: Poses) -> Array:
    """(nbody, 3). Without any mass, that is the body's own centre."""

    def pass_up(branch: Branch, sums: Array) -> Array:
        return sums.at[branch.parent].add(sums[branch.child])

    mass = system.body_mass[:, None]
    sums = over(system.topology.body_branches, pass_up, jnp.hstack([mass * poses.xipos, mass]))
    total = sums[:, 3:]
    return indexed(jnp.where(total > TINY, sums[:, :3] / jnp.maximum(total, TINY), poses.xipos))

"""Where a robot's geoms, bodies and cameras are in each frame."""

from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_sim.geometry.quaternions import quat_to_mat
from pallas_sim.kernels import Index, empty, loop, row, with_row
from pallas_sim.rigid import System
from pallas_sim.rigid.api.launch import run
from pallas_sim.rigid.queries.sight import subtree_centers
from pallas_sim.rigid.sensors.cameras import Mount, Placement, mounted_pose
from pallas_sim.rigid.smooth.kinematics import Poses, geom_frames, kinematics
from pallas_sim.view.scene import Camera, once


class _Frame(NamedTuple):
    qpos: Any
    mocap: Any  # positions and orientations, or nothing
    cameras: tuple[Mount, Placement] | None  # a row for each


def posed(
    system: System, qpos: np.ndarray, mocap: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, tuple[Camera, ...]]:
    """The geoms' poses (frames, ngeom, 3, 4), the bodies' centres of mass, and the cameras.

    The system is that of one environment, in NumPy arrays.
    """
    mounts = jax.tree.map(lambda x: np.broadcast_to(x, (len(qpos), *x.shape)), _mounts(system, qpos.dtype))
    geoms, bodies, cameras = jax.device_get(_poses(_Frame(qpos, tuple(mocap) or None, mounts), system))
    return _as_matrices(*geoms), bodies, () if cameras is None else _cameras(system, _as_matrices(*cameras))


def _as_matrices(pos: np.ndarray, mat: np.ndarray) -> np.ndarray:
    return np.concatenate([mat, pos[..., None]], 3)


def _leaf_or_loaded(system: System, name: str) -> np.ndarray:
    return getattr(system.topology.source if getattr(system, name) is None else system, name)


def _mounts(system: System, dtype: np.dtype) -> tuple[Mount, Placement] | None:
    """None without cameras. A file of an earlier release has lost those that no sensor reads."""
    source = system.topology.source
    if not source.ncam or (system.cam_fovy is None and np.isnan(source.cam_mat0).any()):
        return None
    from scipy.spatial.transform import Rotation  # SciPy is slow to import

    quat0 = system.cam_quat0
    if quat0 is None:
        quat0 = np.roll(Rotation.from_matrix(source.cam_mat0.reshape(-1, 3, 3)).as_quat(), 1, axis=1)
    pos0, poscom0 = (_leaf_or_loaded(system, name) for name in ("cam_pos0", "cam_poscom0"))
    placement = Placement(system.cam_pos, system.cam_quat, pos0, poscom0, quat0)
    mount = Mount(
        *(x.astype(np.int32) for x in (source.cam_bodyid, source.cam_mode, source.cam_targetbodyid))
    )
    return mount, Placement(*(x.astype(dtype) for x in placement))


@jax.jit
def _poses(frames: _Frame, system: System) -> Any:
    def of_frame(frame: _Frame, system: System) -> Any:
        poses = kinematics(system, frame.qpos, frame.mocap)
        geoms = geom_frames(system, poses, np.arange(system.topology.ngeom))
        return geoms, poses.xipos, frame.cameras and _camera_frames(system, poses, frame.cameras)

    return run(of_frame, frames, system)


def _camera_frames(system: System, poses: Poses, cameras: tuple[Mount, Placement]) -> Any:
    centers, count = subtree_centers(system, poses), len(cameras[0].body)

    def place(k: Index, frames: Any) -> Any:
        pose = mounted_pose(poses, centers, *row(cameras, k))
        return with_row(frames, k, (pose.pos, quat_to_mat(pose.quat)))

    dtype = poses.xpos.dtype
    return loop(0, count, place, (empty((count, 3), dtype), empty((count, 3, 3), dtype)))


def _cameras(system: System, poses: np.ndarray) -> tuple[Camera, ...]:
    fovy, is_flat = _leaf_or_loaded(system, "cam_fovy"), system.topology.source.cam_projection != 0
    heights = np.where(is_flat, fovy, 2 * np.tan(np.radians(fovy) / 2))
    poses = np.where(np.isfinite(poses).all((2, 3), keepdims=True), poses, np.eye(3, 4))
    return tuple(
        Camera(once(poses[:, k]), float(heights[k]), bool(is_flat[k]), name)
        for k, name in enumerate(system.names("camera"))
    )

"""Where cameras are, and what their pixels see. A camera looks along its -z, with x to the right and y up."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.quaternions import conjugate, quat_mul, rotate
from pallas_sim.geometry.vectors import TINY, sign, unit
from pallas_sim.kernels import Index, choose, row
from pallas_sim.rigid.model.records import Camera
from pallas_sim.rigid.model.system import System
from pallas_sim.rigid.model.tables import TARGET_BODY, TARGET_COM, TRACK_BODY, TRACK_COM
from pallas_sim.rigid.smooth.kinematics import Pose, Poses, attached


def _half_turn(cos: Array, sin: Array) -> tuple[Array, Array]:
    """The cosine and the sine of half an angle, up to their common sign."""
    is_acute = cos >= 0
    first, second = unit(jnp.stack([jnp.where(is_acute, 1 + cos, sin), jnp.where(is_acute, sin, 1 - cos)]))[0]
    return first, second


def _looking_back(axis: Array) -> Array:
    """The orientation whose z is this unit vector and whose x is level."""
    level, sine = unit(jnp.stack([-axis[1], axis[0]]))
    (yaw_w, yaw_z), (tilt_w, tilt_x) = _half_turn(*level), _half_turn(axis[2], sine)
    return jnp.stack([yaw_w * tilt_w, yaw_w * tilt_x, yaw_z * tilt_x, yaw_z * tilt_w])


class Mount(NamedTuple):
    """How a camera, a light or another frame follows a body."""

    body: Index
    mode: Index = 0  # mjtCamLight
    target: Index = -1


class Placement(NamedTuple):
    """The numbers of a mount, as a camera's. The last three may be None for one that is fixed."""

    pos: Any
    quat: Any
    pos0: Any = None
    poscom0: Any = None
    quat0: Any = None


def mounted_pose(poses: Poses, centers: Array, mount: Mount, placement: Placement) -> Pose:
    """Where a mount is. `centers` are the subtrees' of mass."""
    fixed = attached(poses, mount.body, Pose(pos=placement.pos, quat=placement.quat))
    if placement.pos0 is None:
        return fixed
    is_aimed = (mount.mode == TARGET_BODY) | (mount.mode == TARGET_COM)
    by_center = (mount.mode == TRACK_COM) | (mount.mode == TARGET_COM)
    watched = jnp.where(is_aimed, jnp.maximum(mount.target, 0), mount.body)
    point = jnp.where(by_center, centers[watched], poses.xpos[watched])

    aimed = fixed._replace(quat=_looking_back(unit(fixed.pos - point)[0]))
    follows = (mount.mode == TRACK_BODY) | (mount.mode == TRACK_COM)
    offset = jnp.where(by_center, placement.poscom0, placement.pos0)
    following = Pose(pos=point + offset, quat=placement.quat0)
    return choose(follows, following, choose(is_aimed & (mount.target >= 0), aimed, fixed))


def tracking_pose(system: System, poses: Poses, centers: Array, camera: Camera) -> Pose:
    """In the frame of its body, for a camera that is not fixed."""
    table = Placement(system.cam_pos, system.cam_quat, system.cam_pos0, system.cam_poscom0, system.cam_quat0)
    mount = Mount(body=camera.body, mode=camera.mode, target=camera.target)
    pose, body = mounted_pose(poses, centers, mount, row(table, camera.camera)), poses.of_body(camera.body)
    back = conjugate(body.quat)
    return Pose(pos=rotate(back, pose.pos - body.pos), quat=quat_mul(back, pose.quat))


def _lens(system: System, camera: Camera) -> tuple[Array, Array, Array]:
    """(2,) each, in pixels: the image's size, the focal lengths, and the pixel on the axis."""
    assert (
        system.cam_fovy is not None and system.cam_sensorsize is not None and system.cam_intrinsic is not None
    )
    k = camera.camera
    pixels = jnp.stack([camera.width, camera.height]).astype(system.cam_fovy.dtype)
    has_sensor = jnp.all(system.cam_sensorsize[k] != 0)
    density = pixels / jnp.where(has_sensor, system.cam_sensorsize[k], 1)
    half_angle = system.cam_fovy[k] * (np.pi / 360)
    by_angle = pixels[1] / 2 * jnp.cos(half_angle) / jnp.sin(half_angle)
    focal, principal = system.cam_intrinsic[k][:2] * density, system.cam_intrinsic[k][2:] * density
    return pixels, jnp.where(has_sensor, focal, by_angle), jnp.where(has_sensor, principal, pixels / 2)


def projected(system: System, camera: Camera, point: Array) -> Array:
    """(2,): the pixel, from the top left, of a point in the camera's frame."""
    pixels, focal, _ = _lens(system, camera)
    depth = sign(point[2]) * jnp.maximum(abs(point[2]), TINY)
    return pixels / 2 + focal * jnp.stack([-point[0], point[1]]) / depth


def pixel_ray(system: System, camera: Camera, column: Index, line: Index) -> tuple[Array, Array]:
    """The start and the direction of the ray through the middle of a pixel, in the camera's frame."""
    assert system.cam_fovy is not None
    pixels, focal, principal = _lens(system, camera)
    middle = jnp.stack([column, line]).astype(pixels.dtype) + 0.5
    flip = jnp.array([1, -1], pixels.dtype)
    is_parallel = camera.is_orthographic != 0
    shift = flip * (middle / pixels - 0.5) * system.cam_fovy[camera.camera]  # which is then a height in m
    slope = flip * (middle - principal) / focal
    start = jnp.pad(jnp.where(is_parallel, shift, 0), (0, 1))
    return start, unit(jnp.pad(jnp.where(is_parallel, 0, slope), (0, 1), constant_values=-1))[0]

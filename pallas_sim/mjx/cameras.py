"""Where the cameras are, from the poses of the bodies."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.quaternions import quat_mul, quat_to_mat, rotate
from pallas_sim.geometry.vectors import cross, unit
from pallas_sim.mjx.enums import CamLightType
from pallas_sim.mjx.model import Model


def camera_frames(m: Model, xpos: Array, xquat: Array, subtree_com: Array) -> tuple[Array, Array]:
    """cam_xpos and cam_xmat, for one environment or for a batch that shares the model."""
    if xpos.ndim > 2:
        return jax.vmap(camera_frames, (None, 0, 0, 0))(m, xpos, xquat, subtree_com)
    if not m.ncam:
        return jnp.zeros((0, 3), xpos.dtype), jnp.zeros((0, 3, 3), xpos.dtype)
    positions, axes = zip(*(_frame(m, k, xpos, xquat, subtree_com) for k in range(m.ncam)))
    return jnp.stack(positions).astype(xpos.dtype), jnp.stack(axes).astype(xpos.dtype)


def _frame(m: Model, camera: int, xpos: Array, xquat: Array, subtree_com: Array) -> tuple[Array, Array]:
    mode, body, target = m.cam_mode[camera], m.cam_bodyid[camera], m.cam_targetbodyid[camera]
    if mode == CamLightType.TRACK:
        return xpos[body] + m.cam_pos0[camera], m.cam_mat0[camera]
    if mode == CamLightType.TRACKCOM:
        return subtree_com[body] + m.cam_poscom0[camera], m.cam_mat0[camera]
    pos = xpos[body] + rotate(xquat[body], m.cam_pos[camera])
    if mode == CamLightType.FIXED or target < 0:
        return pos, quat_to_mat(quat_mul(xquat[body], m.cam_quat[camera]))
    seen = subtree_com[target] if mode == CamLightType.TARGETBODYCOM else xpos[target]
    backward = unit(pos - seen)[0]
    right = unit(cross(np.array([0, 0, 1], pos.dtype), backward))[0]
    return pos, jnp.stack([right, cross(backward, right), backward], axis=1)

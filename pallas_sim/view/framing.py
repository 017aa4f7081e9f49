"""Where the camera stands."""

from typing import NamedTuple

import numpy as np

from pallas_sim.view.scene import Camera, Scene, corners

_HEIGHT = 2 * np.tan(np.radians(28) / 2)  # of the free camera
_FILL = 0.86  # of the picture, that what is framed takes up


class Shot(NamedTuple):
    camera: Camera
    focus: np.ndarray  # (frames, 3) the middle of what matters
    size: float  # the length of its diagonal
    horizon: float  # how far from the focus a floor begins to fade
    sun: np.ndarray  # (3,) the direction to it


def direction(azimuth: float, elevation: float) -> np.ndarray:
    """The unit vector at `azimuth` degrees from x towards y, and `elevation` degrees above the horizon."""
    a, e = np.radians([azimuth, elevation])
    return np.array([np.cos(e) * np.cos(a), np.cos(e) * np.sin(a), np.sin(e)])


def _sun(axes: np.ndarray) -> np.ndarray:
    """High over the right shoulder of a camera with these axes."""
    right, _, back = axes.T
    towards = 0.55 * back + 0.55 * right + [0, 0, 0.7]
    return towards / np.linalg.norm(towards)


def shot_of(scene: Scene, aspect: float) -> Shot:
    """Through the scene's chosen camera."""
    free = free_shot(scene, aspect, is_orthographic=not any(angle % 90 for angle in scene.angles))
    if scene.camera is None:
        return free
    camera = scene.cameras[scene.camera]
    distance = np.linalg.norm(camera.poses[0, :, 3] - free.focus[0])
    horizon = max(30 * free.size, 2 * (distance + camera.height * camera.is_orthographic))
    lens = camera._replace(height=camera.height / scene.zoom)
    return free._replace(camera=lens, horizon=horizon, sun=_sun(camera.poses[0, :, :3]))


def free_shot(scene: Scene, aspect: float, is_orthographic: bool = False) -> Shot:
    """From the scene's angles, and just far enough away to see all of its outline."""
    back, right = direction(*scene.angles), direction(scene.angles[0] + 90, 0)
    axes = np.column_stack([right, np.cross(back, right), back])
    middle, size = scene.bounds.mean(0), float(np.linalg.norm(np.ptp(scene.bounds, axis=0))) or 1.0
    seen = ((corners(scene.bounds) if scene.outline is None else scene.outline) - middle) @ axes
    slopes = _FILL * _HEIGHT / 2 * np.array([aspect, 1])
    spread = 0 if is_orthographic else slopes * seen[:, 2:]
    ahead, behind = (seen[:, :2] + spread).max(0), (spread - seen[:, :2]).max(0)
    distance = max(float(np.max((ahead + behind) / (2 * slopes))), 0.6 * size)
    focus = scene.target
    if focus is None:
        focus = (
            middle
            + axes[:, :2] @ (ahead - behind) / 2
            + (np.zeros((1, 3)) if scene.shift is None else scene.shift)
        )

    # Zooming in narrows the lens, so that the camera never enters anything. Zooming out steps back.
    wider = max(1 / scene.zoom, 1)
    eyes = focus + wider * distance * back
    poses = np.concatenate([np.broadcast_to(axes, (len(eyes), 3, 3)), eyes[..., None]], 2)
    height = _HEIGHT / scene.zoom * (distance if is_orthographic else 1 / wider)
    horizon = 0.8 * wider * size
    return Shot(Camera(poses, float(height), is_orthographic), focus, size, horizon, _sun(axes))

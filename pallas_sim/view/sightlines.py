"""What stands between the free camera and what it frames. A part counts as the box around it."""

from collections.abc import Sequence

import numpy as np

from pallas_sim.view.framing import Shot, direction
from pallas_sim.view.scene import Part, Scene, at, corners, thinned

_AZIMUTHS, _ELEVATIONS = (-60, -120, -30, -150, 30, 150, 60, 120), (20, 40)  # in order of preference
_TOLERANCE = 0.15  # of what is framed: to see no more than this, the camera does not move
_DISTANCE = 2  # about so many diagonals of what it frames
_GROUPS, _POINTS, _FRAMES = 8, 16, 3  # at most: the rest is sampled
_GHOST = 0.1  # the opacity of a wall that is in the way


def _boxes(parts: Sequence[Part]) -> np.ndarray:
    """(parts, 2, 3), each in its own axes."""
    return np.reshape([[x.mesh.vertices.min(0), x.mesh.vertices.max(0)] for x in parts], (-1, 2, 3))


def _poses(parts: Sequence[Part], frame: int) -> np.ndarray:
    return np.reshape([at(part.poses, frame) for part in parts], (-1, 3, 4))


def _hides(boxes: np.ndarray, poses: np.ndarray, eye: np.ndarray, points: np.ndarray) -> np.ndarray:
    """(boxes, points): whether a box lies between the eye and a point, and holds neither."""
    start, ends = ((x - poses[:, None, :, 3]) @ poses[..., :3] for x in (eye, points))
    with np.errstate(divide="ignore", invalid="ignore"):
        crossings = (boxes[:, :, None] - start[:, None]) / (ends - start)[:, None]
    enter, leave = crossings.min(1).max(2), crossings.max(1).min(2)
    return (enter <= leave) & (enter > 0) & (leave < 1)


def clearest_angles(
    parts: Sequence[Part], groups: Sequence[np.ndarray], framed: np.ndarray
) -> tuple[float, float]:
    """From where most is seen of these groups of parts, which lie in the boxes `framed`, (frames, 2, 3).

    Each group counts the same, and what it hides of itself does not count.
    """
    angles = [(azimuth, elevation) for elevation in _ELEVATIONS for azimuth in _AZIMUTHS]
    boxes, is_opaque = _boxes(parts), np.array([part.rgba[3] >= 1 for part in parts], bool)
    seen = []
    for frame in thinned(len(framed), _FRAMES):
        poses = _poses(parts, frame)
        centers = poses[..., 3] + np.einsum("nij,nj->ni", poses[..., :3], boxes.mean(1))
        distance = _DISTANCE * np.linalg.norm(np.ptp(framed[frame], axis=0))
        eyes = [framed[frame].mean(0) + distance * direction(*pair) for pair in angles]
        for group in (groups[k] for k in thinned(len(groups), _GROUPS)):
            others = np.setdiff1d(np.flatnonzero(is_opaque), group)
            points = centers[group[thinned(len(group), _POINTS)]]
            seen.append([1 - _hides(boxes[others], poses[others], eye, points).any(0).mean() for eye in eyes])
    shares = np.mean(seen, 0) if seen else np.zeros(1)
    return angles[np.argmax(shares >= shares.max() - _TOLERANCE)]


def unblocked(scene: Scene, shot: Shot) -> tuple[Part, ...]:
    """The parts. A fixed one that would hide most of what is framed, such as a wall, is see-through."""
    if scene.camera is not None or len(shot.focus) > 1:
        return scene.parts
    middle, half = scene.bounds.mean(0), np.ptp(scene.bounds, axis=0) / 2
    points = (corners(scene.bounds) + middle) / 2

    def is_in_the_way(part: Part) -> bool:
        if part.backdrop or part.rgba[3] < 1 or len(part.poses) > 1:
            return False
        box, (pose,) = _boxes([part]), part.poses
        is_framed = (abs(corners(box[0]) @ pose[:, :3].T + pose[:, 3] - middle) <= 1.01 * half).all()
        return not is_framed and _hides(box, part.poses, shot.camera.poses[0, :, 3], points).mean() > 0.7

    return tuple(
        part._replace(rgba=(*part.rgba[:3], _GHOST)) if is_in_the_way(part) else part for part in scene.parts
    )

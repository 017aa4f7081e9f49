"""What there is to draw, as NumPy arrays. The z axis points up. An array over frames may have one for all."""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np


class Mesh(NamedTuple):
    vertices: np.ndarray  # (n, 3)
    faces: np.ndarray  # (m, 3), anticlockwise as seen from the front
    smooth: bool = False  # whether faces that share a vertex are shaded as one curved surface


class Part(NamedTuple):
    """A mesh that moves rigidly."""

    mesh: Mesh
    poses: np.ndarray  # (frames, 3, 4): a rotation, and then the position
    rgba: tuple[float, ...]
    name: str = ""
    backdrop: bool = False  # such as a container: unseen from behind, and it casts no shadow


class Spheres(NamedTuple):
    r: np.ndarray  # (frames, n, 3)
    rad: np.ndarray  # (frames, n); 0 hides one
    shade: np.ndarray  # (frames, n) rows of the palette
    palette: np.ndarray  # (shades, 3) sRGB from 0 to 1


class Legend(NamedTuple):
    """What the first and the last colour of the palette stand for."""

    label: str
    low: float
    high: float


@dataclasses.dataclass(frozen=True, eq=False)
class Scene:
    captions: list[str]  # one for each frame
    bounds: np.ndarray  # (2, 3) the corners of what the camera frames
    angles: tuple[float, float]  # of the camera: azimuth and elevation, in degrees
    parts: tuple[Part, ...] = ()
    spheres: Spheres | None = None
    legend: Legend | None = None
    shift: np.ndarray | None = None  # (frames, 3) of a camera that follows
    rate: float = 25.0  # frames per second
    title: str = ""


STILL = np.eye(3, 4)[None]


def at(array: np.ndarray, frame: int) -> np.ndarray:
    return array[frame if len(array) > 1 else 0]


def corners(bounds: np.ndarray) -> np.ndarray:
    return np.array(list(itertools.product(*np.transpose(bounds))))


def thinned(count: int, most: int) -> np.ndarray:
    """At most so many frames, evenly spaced, and ending with the last."""
    return np.arange(count - 1, -1, -max(1, -(-count // max(most, 1))))[::-1]


def captions(times: np.ndarray | None, chosen: np.ndarray) -> list[str]:
    if times is None and chosen[-1] == 0:
        return [""]
    return [f"frame {k}" if times is None else f"t = {times[k]:.4g}" for k in chosen]

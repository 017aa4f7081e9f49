"""What there is to draw, as NumPy arrays. The z axis points up. An array over frames may have one for all."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from pallas_sim.geometry.shading.textures import Paint

MATT = Paint(rgba=None, specular=0.0)
Choose = Callable[[int, int], np.ndarray]  # which frames to keep, of so many with so many bytes each


class Mesh(NamedTuple):
    vertices: np.ndarray  # (n, 3)
    faces: np.ndarray  # (m, 3), anticlockwise as seen from the front
    uv: np.ndarray | None = None  # (m, 3, 2) each corner's place in a texture


class Part(NamedTuple):
    """A mesh that moves rigidly."""

    mesh: Mesh
    poses: np.ndarray  # (frames, 3, 4): a rotation, and then the position
    rgba: tuple[float, ...]
    name: str = ""
    backdrop: bool = False  # such as a container: unseen from behind, and it casts no shadow
    paint: Paint = MATT  # its gloss, and how the texture lies on it
    texture: np.ndarray | None = None  # (1 or 6, side, side, 3) uint8
    fades: bool = False  # into the background, far from what is framed


class Camera(NamedTuple):
    """It looks along its -z, with x to the right and y up."""

    poses: np.ndarray  # (frames, 3, 4)
    height: float  # of what it sees at a distance of 1, or at any distance if it is orthographic
    is_orthographic: bool = False
    name: str = ""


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

    @property
    def ends(self) -> list[str]:
        """As text. An end that is tiny beside the other is 0."""
        least = 1e-3 * abs(self.high - self.low)
        return [f"{x if abs(x) > least else 0:.3g}" for x in (self.low, self.high)]


class Reel(NamedTuple):
    """All the frames of a run, of which a Scene holds only as many as fit in memory."""

    frames: int
    rate: float  # frames per second
    moving: Callable[[np.ndarray], dict[str, Any]]  # the fields of the Scene that other frames change


@dataclasses.dataclass(frozen=True, eq=False)
class Scene:
    captions: list[str]  # one for each frame
    bounds: np.ndarray  # (2, 3) the corners of what the free camera frames
    angles: tuple[float, float]  # of the free camera: azimuth and elevation, in degrees
    parts: tuple[Part, ...] = ()
    spheres: Spheres | None = None
    legend: Legend | None = None
    shift: np.ndarray | None = None  # (frames, 3) of the bounds, if the camera follows
    rate: float = 25.0  # frames per second
    title: str = ""
    outline: np.ndarray | None = None  # (n, 3) points that frame more tightly than the bounds do
    last_outline: np.ndarray | None = None  # likewise, of the last frame alone and with no shift
    target: np.ndarray | None = None  # (frames, 3) what the free camera looks at, if not the middle
    zoom: float = 1.0
    cameras: tuple[Camera, ...] = ()  # the model's
    camera: int | None = None  # which of them is used; None for the free one
    sky: np.ndarray | None = None  # a cube texture, which only the model's cameras see
    reel: Reel | None = None

    def as_still(self) -> "Scene":
        """Framed for a picture of the last frame, which needs no room for where things were before."""
        if (points := self.last_outline) is None:
            return self
        bounds = np.array([points.min(0), points.max(0)])
        return dataclasses.replace(self, bounds=bounds, outline=points, shift=None)

    def in_full(self) -> Iterator["Scene"]:
        """All frames of the run, in scenes that are no longer than this one."""
        length = len(self.captions)
        if self.reel is None or self.reel.frames == length:
            yield self
            return
        for first in range(0, self.reel.frames, length):
            chosen = np.arange(first, min(first + length, self.reel.frames))
            yield dataclasses.replace(self, **self.reel.moving(chosen))


STILL = np.eye(3, 4)[None]


def at(array: np.ndarray, frame: int) -> np.ndarray:
    return array[frame if len(array) > 1 else 0]


def once(array: np.ndarray) -> np.ndarray:
    """One frame for all, if they are the same."""
    return array[:1] if (array == array[:1]).all() else array


def corners(bounds: np.ndarray) -> np.ndarray:
    return np.array(list(itertools.product(*np.transpose(bounds))))


def thinned(count: int, most: int) -> np.ndarray:
    """At most so many frames, evenly spaced, and ending with the last."""
    return np.arange(count - 1, -1, -max(1, -(-count // max(most, 1))))[::-1]


def captions(times: np.ndarray | None, chosen: np.ndarray) -> list[str]:
    if times is None and chosen[-1] == 0:
        return [""]
    return [f"frame {k}" if times is None else f"t = {times[k]:.4g}" for k in chosen]

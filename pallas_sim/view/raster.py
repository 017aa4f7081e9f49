"""Which sphere or triangle each pixel sees, in NumPy, with no display or graphics driver."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

_BATCH = 2**20  # candidate pixels at one time


@dataclasses.dataclass(frozen=True, eq=False)
class Camera:
    """An orthographic view."""

    axes: np.ndarray  # (3, 3); the rows point right, down and towards the viewer
    scale: float  # pixels per unit length
    offset: np.ndarray  # (3,) pixels
    size: tuple[int, int]  # width, height

    @staticmethod
    def framing(
        points: np.ndarray, towards_viewer: np.ndarray, size: tuple[int, int], pad: float
    ) -> "Camera":
        """The view that just holds `points`, (n, 3), with a border of `pad` units of length."""
        axes = view_axes(towards_viewer)
        seen = points @ axes.T
        low, high = seen.min(axis=0) - pad, seen.max(axis=0) + pad
        scale = float(np.min(np.array(size) / (high - low)[:2]))
        return Camera(axes, scale, np.array([*size, 0]) / 2 - scale * (low + high) / 2, size)

    def project(self, points: np.ndarray) -> np.ndarray:
        """Column, row and nearness, all in pixels. The first pixel's centre is at (0.5, 0.5)."""
        return transformed(points, self.scale * self.axes, self.offset).T

    def unproject(self, pixels: np.ndarray) -> np.ndarray:
        """The points at the centres of pixels, given as column, row and nearness."""
        origin = (np.array([0.5, 0.5, 0]) - self.offset) @ self.axes / self.scale
        return np.ascontiguousarray(transformed(pixels, self.axes.T / self.scale, origin).T)


def transformed(points: np.ndarray, matrix: np.ndarray, offset: Any = (0, 0, 0)) -> np.ndarray:
    """A row for each of the matrix. Written out, as BLAS's threads are ten times slower on a busy machine."""
    x, y, z = points.T
    return np.stack([a * x + b * y + c * z + float(d) for (a, b, c), d in zip(matrix.tolist(), offset)])


def direction(azimuth: float, elevation: float) -> np.ndarray:
    """The unit vector at `azimuth` degrees from x towards y, and `elevation` degrees above the horizon."""
    a, e = np.radians([azimuth, elevation])
    return np.array([np.cos(e) * np.cos(a), np.cos(e) * np.sin(a), np.sin(e)])


def view_axes(towards_viewer: np.ndarray) -> np.ndarray:
    front = towards_viewer / np.linalg.norm(towards_viewer)
    right = np.cross([0, 0, 1], front) if np.any(front[:2]) else np.array([1.0, 0, 0])
    right = right / np.linalg.norm(right)
    return np.stack([right, np.cross(right, front), front])


def rasterise(
    r: np.ndarray, rad: np.ndarray, triangles: np.ndarray, camera: Camera
) -> tuple[np.ndarray, np.ndarray]:
    """Per pixel, the nearness of the nearest surface and its index, or -inf and -1. Spheres count first."""
    width, height = camera.size
    nearest, index = np.full(width * height, -np.inf, np.float32), np.full(width * height, -1, np.int32)
    for first, found in ((0, _spheres(r, rad, camera)), (len(r), _triangles(triangles, camera))):
        for pixel, nearness, owner in found:
            np.maximum.at(nearest, pixel, nearness)
            won = nearest[pixel] == nearness
            index[pixel[won]] = first + owner[won]
    return nearest.reshape(height, width), index.reshape(height, width)


Fragments = Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]  # pixels, their nearness, and their owners


def _spheres(r: np.ndarray, rad: np.ndarray, camera: Camera) -> Fragments:
    (width, height), radii = camera.size, rad * np.float32(camera.scale)
    x, y, z = camera.project(r).T
    for owner, row in _runs(y - radii, y + radii, height, cost=2 * radii + 1):
        half2 = np.maximum(radii[owner] ** 2 - (row.astype(np.float32) + 0.5 - y[owner]) ** 2, 0)
        half = np.sqrt(half2)
        k, column = _spread(*_covered(x[owner] - half, x[owner] + half, width))
        bulge2 = np.maximum(half2[k] - (column.astype(np.float32) + 0.5 - x[owner][k]) ** 2, 0)
        yield row[k] * width + column, (z[owner][k] + np.sqrt(bulge2)).astype(np.float32), owner[k]


def _triangles(triangles: np.ndarray, camera: Camera) -> Fragments:
    (width, height), seen = camera.size, camera.project(triangles.reshape(-1, 3)).reshape(-1, 3, 3)
    top, middle, bottom = np.take_along_axis(seen, np.argsort(seen[..., 1])[..., None], 1).swapaxes(0, 1)
    widths = np.minimum(np.ptp(seen[..., 0], axis=1), width) + 1
    for owner, row in _runs(top[:, 1], bottom[:, 1], height, cost=widths):
        a, b, c, y = top[owner], middle[owner], bottom[owner], row.astype(np.float32) + 0.5
        is_upper = (y < b[:, 1])[:, None]
        ends = _crossing(a, c, y), _crossing(np.where(is_upper, a, b), np.where(is_upper, b, c), y)
        left, right = np.where((ends[0][:, 0] < ends[1][:, 0])[:, None], ends, ends[::-1])
        slope = (right[:, 2] - left[:, 2]) / np.maximum(right[:, 0] - left[:, 0], 1e-6)
        k, column = _spread(*_covered(left[:, 0], right[:, 0], width))
        nearness = left[:, 2][k] + slope[k] * (column.astype(np.float32) + 0.5 - left[:, 0][k])
        yield row[k] * width + column, nearness.astype(np.float32), owner[k]


def _crossing(upper: np.ndarray, lower: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (
        upper + (lower - upper) * ((y - upper[:, 1]) / np.maximum(lower[:, 1] - upper[:, 1], 1e-9))[:, None]
    )


def _covered(low: np.ndarray, high: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """The first pixel whose centre lies in each interval, and how many do."""
    first, end = (np.ceil(np.clip(x, 0, size) - 0.5).astype(np.int32) for x in (low, high))
    return first, end - first


def _spread(first: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every number of every run: which run, and the number."""
    run = np.repeat(np.arange(len(counts)), counts)
    return run, np.arange(len(run), dtype=np.int32) + (first - np.cumsum(counts, dtype=np.int32) + counts)[
        run
    ]


def _runs(low: np.ndarray, high: np.ndarray, size: int, cost: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """The shapes' rows of pixels, in batches: whose each is, and which row."""
    first, counts = _covered(low, high, size)
    batches = np.cumsum(counts * cost, dtype=float) // _BATCH
    for shapes in np.split(np.arange(len(counts)), np.flatnonzero(np.diff(batches)) + 1):
        run, row = _spread(first[shapes], counts[shapes])
        yield shapes[run], row

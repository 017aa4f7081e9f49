"""Draws spheres with shadows, in NumPy, with no display or graphics driver. The z axis points up."""

import dataclasses

import numpy as np
from PIL import Image

_SKY_LIGHTS = 12  # their overlapping shadows darken the gaps between spheres
_SHADOW_PIXELS = 3.0  # per mean radius in a shadow map, at least
_MAX_SHADOW_MAP = 2000  # pixels a side
_BATCH = 2**20  # candidate pixels at one time
_GAMMA = 2.2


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
        axes = _axes(towards_viewer)
        seen = points @ axes.T
        low, high = seen.min(axis=0) - pad, seen.max(axis=0) + pad
        scale = float(np.min(np.array(size) / (high - low)[:2]))
        return Camera(axes, scale, np.array([*size, 0]) / 2 - scale * (low + high) / 2, size)

    def project(self, points: np.ndarray) -> np.ndarray:
        """Column, row and nearness, all in pixels. The first pixel's centre is at (0.5, 0.5)."""
        return points @ (self.scale * self.axes.T).astype(points.dtype) + self.offset.astype(points.dtype)


def direction(azimuth: float, elevation: float) -> np.ndarray:
    """The unit vector at `azimuth` degrees from x towards y, and `elevation` degrees above the horizon."""
    a, e = np.radians([azimuth, elevation])
    return np.array([np.cos(e) * np.cos(a), np.cos(e) * np.sin(a), np.sin(e)])


def draw_spheres(r: np.ndarray, rad: np.ndarray, colours: np.ndarray, camera: Camera) -> Image.Image:
    """Spheres at `r`, (n, 3), in sRGB `colours`, (n, 3) from 0 to 1, on a transparent background."""
    r, rad = np.asarray(r, np.float32), np.asarray(rad, np.float32)
    nearness, index = _rasterise(r, rad, camera)
    rows, columns = np.nonzero(index >= 0)
    owner = index[rows, columns]
    seen = np.stack([columns + 0.5, rows + 0.5, nearness[rows, columns]], axis=1)
    points = ((seen - camera.offset) @ camera.axes / camera.scale).astype(np.float32)
    normals = (points - r[owner]) / rad[owner, None]

    diffuse, gloss = _light(points, normals, r, rad, camera)
    linear = (np.asarray(colours, np.float32) ** _GAMMA)[owner] * diffuse[:, None] + gloss[:, None]
    pixels = np.zeros((*index.shape, 4), np.uint8)
    pixels[rows, columns, :3] = np.rint(255 * np.clip(linear, 0, 1) ** (1 / _GAMMA))
    pixels[rows, columns, 3] = 255
    return Image.fromarray(pixels)


def _axes(towards_viewer: np.ndarray) -> np.ndarray:
    front = towards_viewer / np.linalg.norm(towards_viewer)
    right = np.cross([0, 0, 1], front) if np.any(front[:2]) else np.array([1.0, 0, 0])
    right = right / np.linalg.norm(right)
    return np.stack([right, np.cross(right, front), front])


def _rasterise(r: np.ndarray, rad: np.ndarray, camera: Camera) -> tuple[np.ndarray, np.ndarray]:
    """Per pixel, the nearness of the nearest surface and the index of its sphere, or -inf and -1."""
    width, height = camera.size
    nearest, index = np.full(width * height, -np.inf, np.float32), np.full(width * height, -1, np.int32)
    centres, radii = camera.project(r), rad * np.float32(camera.scale)
    reaches = np.ceil(radii).astype(int)
    for reach in np.unique(reaches):
        spheres = np.flatnonzero(reaches == reach)
        steps = np.arange(-reach, reach + 1, dtype=np.float32)
        for batch in np.array_split(spheres, 1 + len(spheres) * len(steps) ** 2 // _BATCH):
            x, y, z = centres[batch].T[..., None]
            columns, rows = np.floor(x) + steps, np.floor(y) + steps
            dx2 = np.where((columns >= 0) & (columns < width), (columns + 0.5 - x) ** 2, np.inf)
            dy2 = np.where((rows >= 0) & (rows < height), (rows + 0.5 - y) ** 2, np.inf)
            bulge2 = radii[batch, None, None] ** 2 - dy2[:, :, None] - dx2[:, None, :]
            k, i, j = np.nonzero(bulge2 > 0)
            pixel = rows[k, i].astype(int) * width + columns[k, j].astype(int)
            nearness = z[k, 0] + np.sqrt(bulge2[k, i, j])
            np.maximum.at(nearest, pixel, nearness)
            won = nearest[pixel] == nearness
            index[pixel[won]] = batch[k[won]]
    return nearest.reshape(height, width), index.reshape(height, width)


def _light(
    points: np.ndarray, normals: np.ndarray, r: np.ndarray, rad: np.ndarray, camera: Camera
) -> tuple[np.ndarray, np.ndarray]:
    """The diffuse and the glossy light at surface points: from the sky, a sun and the viewer's side."""
    texel = min(float(rad.mean()) / _SHADOW_PIXELS, 3 / camera.scale)  # of a shadow map, in units of length
    lifted = points + normals * texel  # so that no surface shadows itself

    def lit_from(source: np.ndarray) -> np.ndarray:
        return np.maximum(normals @ source.astype(np.float32), 0) * _in_view(lifted, source, r, rad, texel)

    # A golden-angle spiral covers the sky evenly.
    heights = (np.arange(_SKY_LIGHTS) + 0.5) / _SKY_LIGHTS
    sky = sum(lit_from(direction(137.5 * k, np.degrees(np.arcsin(z)))) for k, z in enumerate(heights))
    sun = np.array([0.45, -0.55, 0.7]) @ camera.axes  # over the viewer's right shoulder
    sunlight = lit_from(sun)
    halfway = (sun + camera.axes[2]) / np.linalg.norm(sun + camera.axes[2])
    gloss = 0.35 * sunlight * np.maximum(normals @ halfway, 0.1) ** 30
    return 0.04 + 0.1 * (normals @ camera.axes[2]) + 1.2 * sky / _SKY_LIGHTS + 0.6 * sunlight, gloss


def _in_view(
    points: np.ndarray, source: np.ndarray, r: np.ndarray, rad: np.ndarray, texel: float
) -> np.ndarray:
    """Whether no sphere hides each point from a far light in the direction `source`."""
    pad = 2 * float(rad.max())
    extent = np.ptp(r @ _axes(source)[:2].T, axis=0) + 2 * pad
    width, height = np.clip(extent / texel, 1, _MAX_SHADOW_MAP).astype(int)
    light = Camera.framing(r, source, (width, height), pad)
    nearest, _ = _rasterise(r, rad, light)
    columns, rows, nearness = light.project(points).T
    return (
        nearness + 1 >= nearest[rows.astype(int).clip(0, height - 1), columns.astype(int).clip(0, width - 1)]
    )

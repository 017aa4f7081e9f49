"""One frame of a Scene as pixels, lit by a sun and the sky, with shadows."""

from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pallas_sim.view.meshes import corner_normals
from pallas_sim.view.raster import Camera, direction, rasterise, transformed, view_axes
from pallas_sim.view.scene import Part, Scene, at

SKY_LIGHTS = 12  # their overlapping shadows darken gaps and corners
_MAX_SHADOW_MAP = 1600  # pixels a side
_GAMMA = 2.2
_NO_SPHERES = np.zeros((0, 3), np.float32), np.zeros(0, np.float32)


class _Faces(NamedTuple):
    corners: np.ndarray  # (n, 3, 3)
    normals: np.ndarray  # (n, 3, 3)
    rgba: np.ndarray  # (n, 4)
    backdrop: np.ndarray  # (n,) bool


def draw(scene: Scene, frame: int, camera: Camera, sky_lights: int = SKY_LIGHTS) -> Image.Image:
    """On a transparent background. With no `sky_lights` only the sun casts shadows, which is faster."""
    (r, rad), rgb = _NO_SPHERES, _NO_SPHERES[0]
    if spheres := scene.spheres:
        shown = at(spheres.rad, frame) > 0
        r, rad = (at(x, frame)[shown].astype(np.float32) for x in (spheres.r, spheres.rad))
        rgb = spheres.palette[at(spheres.shade, frame)[shown]].astype(np.float32)
    faces = _faces([part for part in scene.parts if part.rgba[3] >= 1], frame, camera)
    nearness, index = rasterise(r, rad, faces.corners, camera)
    seen, points, normals = _surface(nearness, index, r, rad, faces, camera)
    diffuse, gloss = _light(points, normals, (r, rad, faces.corners[~faces.backdrop]), camera, sky_lights)
    owner = index.take(seen)
    is_backdrop = np.concatenate([np.zeros(len(r), bool), faces.backdrop]).take(owner)
    diffuse, gloss = np.where(is_backdrop, 0.3 + 0.65 * diffuse, diffuse), np.where(is_backdrop, 0, gloss)
    linear = (np.concatenate([rgb, faces.rgba[:, :3]]).T ** _GAMMA).take(owner, 1) * diffuse + gloss
    image = _image(camera, seen, *np.clip(linear, 0, 1) ** (1 / _GAMMA), 1)
    if glass := [part for part in scene.parts if part.rgba[3] < 1]:
        image.alpha_composite(_glass(_faces(glass, frame, camera), nearness, camera))
    return image


def _image(camera: Camera, seen: np.ndarray, *rgba: Any) -> Image.Image:
    bands = np.zeros((4, *camera.size[::-1]), np.uint8)
    for band, values in zip(bands, rgba):
        band.ravel()[seen] = np.uint8(255 * values + 0.5)
    return Image.merge("RGBA", [Image.fromarray(band) for band in bands])


def _faces(parts: list[Part], frame: int, camera: Camera) -> _Faces:
    found = [_Faces(np.zeros((0, 3, 3)), np.zeros((0, 3, 3)), np.zeros((0, 4)), np.zeros(0, bool))]
    for part in parts:
        pose = at(part.poses, frame)
        mesh = part.mesh._replace(vertices=part.mesh.vertices @ pose[:, :3].T + pose[:, 3])
        corners, normals = mesh.vertices[mesh.faces], corner_normals(mesh)
        kept = normals.sum(1) @ camera.axes[2] > 0 if part.backdrop else np.ones(len(corners), bool)
        count = kept.sum()
        found.append(
            _Faces(
                corners[kept], normals[kept], np.tile(part.rgba, (count, 1)), np.full(count, part.backdrop)
            )
        )
    *numbers, backdrop = map(np.concatenate, zip(*found))
    return _Faces(*(x.astype(np.float32) for x in numbers), backdrop)  # type: ignore[call-arg]


def _surface(
    nearness: np.ndarray, index: np.ndarray, r: np.ndarray, rad: np.ndarray, faces: _Faces, camera: Camera
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The pixels that see something, and there the point and its normal."""
    seen = np.flatnonzero(index >= 0)
    (rows, columns), owner = np.divmod(seen.astype(np.int32), index.shape[1]), index.take(seen)
    points = camera.unproject(np.stack([columns, rows, nearness.take(seen)], axis=1, dtype=np.float32))
    normals = np.concatenate([r, _facing(faces.normals[:, 0], camera)]).take(owner, 0)
    balls = np.flatnonzero(owner < len(r))
    normals[balls] = (points.take(balls, 0) - normals.take(balls, 0)) / rad.take(owner[balls])[:, None]
    is_curved = np.concatenate([np.zeros(len(r), bool), np.ptp(faces.normals, axis=1).any(1)])
    curved = np.flatnonzero(is_curved.take(owner))
    normals[curved] = _facing(_blended(faces, owner[curved] - len(r), points.take(curved, 0)), camera)
    return seen, points, normals


def _blended(faces: _Faces, owner: np.ndarray, points: np.ndarray) -> np.ndarray:
    """The corners' normals, by barycentric weights."""
    corners = faces.corners.astype(float)
    opposite = corners[:, [2, 0, 1]] - corners[:, [1, 2, 0]]
    slopes = np.cross(np.cross(opposite[:, 0], opposite[:, 1])[:, None], opposite)
    area = np.einsum("nd,nd->n", slopes[:, 1], opposite[:, 2])  # squared, times four
    slopes /= np.where(area > 1e-14 * (opposite**2).sum((1, 2)) ** 2, area, np.inf)[:, None, None]
    change = np.einsum("nkd,nke->nde", slopes, faces.normals).astype(np.float32)
    arms = points - faces.corners[:, 0].take(owner, 0)
    return faces.normals[:, 0].take(owner, 0) + np.einsum("nd,nde->ne", arms, change.take(owner, 0))


def _facing(normals: np.ndarray, camera: Camera) -> np.ndarray:
    """Of unit length, and turned towards the viewer."""
    length = np.maximum(np.sqrt(np.einsum("nd,nd->n", normals, normals, dtype=float)), 1e-100)
    return (normals / np.where(normals @ camera.axes[2] < 0, -length, length)[:, None]).astype(np.float32)


def _glass(faces: _Faces, behind: np.ndarray, camera: Camera) -> Image.Image:
    """The nearest translucent surface that nothing solid hides."""
    nearness, index = rasterise(*_NO_SPHERES, faces.corners, camera)
    seen, _, normals = _surface(nearness, np.where(nearness > behind, index, -1), *_NO_SPHERES, faces, camera)
    (*rgb, alpha), facing = faces.rgba.T.take(index.take(seen), 1), 0.6 + 0.4 * normals @ camera.axes[2]
    return _image(camera, seen, *(channel * facing for channel in rgb), alpha**facing)


def _light(
    points: np.ndarray, normals: np.ndarray, casters: tuple[np.ndarray, ...], camera: Camera, sky_lights: int
) -> tuple[np.ndarray, np.ndarray]:
    """The diffuse and the glossy light at surface points: from the sky, a sun and the viewer's side."""

    def lit_from(source: np.ndarray, texel: float) -> np.ndarray:
        facing = np.maximum(normals @ source.astype(np.float32), 0)
        return facing * _in_view(points, normals, source, casters, texel)

    rad = casters[1]
    texel = min(float(rad.mean()) / 3 if len(rad) else np.inf, 3 / camera.scale)  # of a shadow map
    sky = 0.25 * (1 + normals[:, 2])
    if sky_lights:  # a golden-angle spiral covers the sky evenly
        heights = np.degrees(np.arcsin((np.arange(sky_lights) + 0.5) / sky_lights))
        sky = np.mean([lit_from(direction(137.5 * k, z), texel) for k, z in enumerate(heights)], axis=0)
    sun = np.array([0.45, -0.55, 0.7]) @ camera.axes  # over the viewer's right shoulder
    sunlight = lit_from(sun, min(texel, 1.2 / camera.scale))
    halfway = (sun + camera.axes[2]) / np.linalg.norm(sun + camera.axes[2])
    gloss = 0.35 * sunlight * np.maximum(normals @ halfway.astype(np.float32), 0.2) ** 30
    return 0.04 + 0.1 * (normals @ camera.axes[2].astype(np.float32)) + (
        1.2 if sky_lights else 0.9
    ) * sky + 0.6 * sunlight, gloss


def _in_view(
    points: np.ndarray, normals: np.ndarray, source: np.ndarray, casters: tuple[np.ndarray, ...], texel: float
) -> np.ndarray:
    """Whether nothing hides each point from a far light in the direction `source`."""
    r, rad, triangles = casters
    if not len(points) or not len(r) + len(triangles):
        return np.ones(len(points), bool)
    axes = view_axes(source).astype(np.float32)
    lit, shading = (transformed(x, axes[:2]) for x in (points, np.concatenate([r, triangles.reshape(-1, 3)])))
    pad = 2 * texel + float(rad.max(initial=0))
    low, high = np.maximum(lit.min(1), shading.min(1)) - pad, np.minimum(lit.max(1), shading.max(1)) + pad
    near = np.flatnonzero((lit[0] > low[0]) & (lit[0] < high[0]) & (lit[1] > low[1]) & (lit[1] < high[1]))
    is_lit = np.ones(len(points), bool)
    if len(near):
        width, height = np.clip((high - low) / texel, 1, _MAX_SHADOW_MAP).astype(int)
        light = Camera.framing(np.array([low, high]) @ axes[:2], source, (width, height), 0)
        nearest, _ = rasterise(r, rad, triangles, light)
        lifted = points.take(near, 0) + normals.take(near, 0) / np.float32(
            light.scale
        )  # off their own shadow
        columns, rows, nearness = light.project(lifted).T
        texels = rows.astype(np.int32).clip(0, height - 1) * width + columns.astype(np.int32).clip(
            0, width - 1
        )
        is_lit[near] = nearness + 1 >= nearest.take(texels)
    return is_lit

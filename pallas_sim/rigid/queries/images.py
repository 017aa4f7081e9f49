"""Cameras and their images, and what one pixel sees. A camera looks along its -z, with x right and y up."""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_sim.geometry.shading.lights import Light
from pallas_sim.geometry.shading.surfaces import Looks, shade
from pallas_sim.geometry.tracing import Hit, Scene, first_hit, is_blocked, surface_at
from pallas_sim.geometry.vectors import matvec, unit
from pallas_sim.kernels import loop, plain, row, when
from pallas_sim.pytree import Struct, static

_LAYERS = 4  # of translucent geoms that a pixel sees through, counting the last, which is taken as opaque


class FreeCamera(Struct):
    """A camera that is not in the model, for `render`. Each array may lead with the environments.

    Attributes:
        pos: (3,) where it is, in m.
        lookat: (3,) the point in the middle of its image, in m.
        fovy: () the vertical field of view: in degrees, or in m for an orthographic camera.
        up: (3,) the direction that points up in the image. Looking along it, the image has x to the right.
        body: the name or number of a body that carries it. The three vectors are then in that body's frame.
        orthographic: whether its rays are parallel.
    """

    pos: Any
    lookat: Any
    fovy: Any = 45.0
    up: Any = (0.0, 0.0, 1.0)
    body: str | int = static(default=0)
    orthographic: bool = static(default=False)


class Image(Struct):
    """What `render` gives. Shapes are those of one environment, and the first row is the top one.

    Attributes:
        depth: (height, width) along the camera's axis, in m, or -1 where nothing is seen. It is NaN if the
            state is not finite.
        segmentation: (height, width) the number of the geom that is seen, or -1.
        rgb: (height, width, 3) from 0 to 1, or None if it was not asked for.
        camera_pos: (3,) in the world, in m.
        camera_mat: (3, 3) the camera's axes, as columns: to the right, up, and backwards.
        focal: (2,) the focal lengths in pixels, along a row and along a column. For an orthographic camera,
            the pixels in 1 m.
        principal: (2,) where the camera's axis meets the image, in pixels from the left and the top edge.
        orthographic: whether the camera's rays are parallel.
    """

    depth: Array
    segmentation: Array
    rgb: Array | None
    camera_pos: Array
    camera_mat: Array
    focal: Array
    principal: Array
    orthographic: bool = static(default=False)

    def points(self) -> Array:
        """The point cloud of `depth`, which may first be replaced by a noisy one.

        Returns:
            (height, width, 3): the point in the world that each pixel sees, in m, or NaN for none.
        """
        lead = tuple(range(self.depth.ndim - 2))
        lines, columns = jnp.indices(self.depth.shape[-2:], self.depth.dtype)
        pixels = jnp.expand_dims(jnp.stack([columns, lines], axis=-1), lead)
        pos, focal, principal = (x[..., None, None, :] for x in (self.camera_pos, self.focal, self.principal))
        depth = jnp.maximum(self.depth, 0)[..., None]
        across = _across(pixels, focal, principal) * (1 if self.orthographic else depth)
        points = pos + matvec(self.camera_mat[..., None, None, :, :], jnp.concatenate([across, -depth], -1))
        return jnp.where(self.depth[..., None] < 0, jnp.nan, points)


class View(NamedTuple):
    """One environment's camera and lights. Positions count from the anchor."""

    anchor: Array
    pos: Array
    mat: Array
    focal: Array
    principal: Array
    lights: Light | None


class Style(NamedTuple):
    is_orthographic: bool
    has_shadows: bool
    is_translucent: bool  # whether any geom is


class Pixel(NamedTuple):
    depth: Array
    label: Array
    rgb: Array | None


def _across(pixel: Array, focal: Array, principal: Array) -> Array:
    """(..., 2): how far the middle of a pixel (column, row) is to the right of the axis, and above it."""
    offset = (pixel + 0.5 - principal) / focal
    return jnp.stack([offset[..., 0], -offset[..., 1]], axis=-1)


def see_pixel(
    style: Style, world: Array, column: Array, line: Array, views: View, scene: Scene, looks: Looks | None
) -> Pixel:
    view = row(views, world)
    scene = scene.of_world(world, view.anchor)
    across = _across(jnp.stack([column, line]).astype(view.pos.dtype), view.focal, view.principal)
    if style.is_orthographic:
        start, way, length = (
            view.pos + matvec(view.mat[:, :2], across),
            -view.mat[:, 2],
            jnp.ones_like(across[0]),
        )
    else:
        start, (way, length) = view.pos, unit(matvec(view.mat, jnp.append(across, -1)))
    hit = first_hit(scene, start, way)
    missed = jnp.where(jnp.isfinite(start.sum() + way.sum()), -jnp.ones_like(length), jnp.nan)
    depth = jnp.where(hit.shape >= 0, surface_at(scene, hit, start, way).distance / length, missed)
    rgb = None if looks is None else _color(style, view, scene, looks, hit, start, way)
    return Pixel(depth=depth, label=hit.label, rgb=rgb)


class _Blend(NamedTuple):
    hit: Hit
    color: Array
    share: Array  # of the pixel that is left to what lies behind


def _color(style: Style, view: View, scene: Scene, looks: Looks, hit: Hit, start: Array, way: Array) -> Array:
    pitch = 1 / view.focal[1]
    angle, width = (0 * pitch, pitch) if style.is_orthographic else (pitch, 0 * pitch)
    shadows = functools.partial(is_blocked, scene) if style.has_shadows else None

    def shaded(hit: Hit) -> Array:
        assert view.lights is not None
        return shade(
            looks, view.lights, surface_at(scene, hit, start, way), start, way, angle, width, shadows
        )

    if not style.is_translucent:
        return shaded(hit)

    def add_layer(k: Array, blend: _Blend) -> _Blend:
        hit = blend.hit
        alpha = row(looks.paints.rgba, jnp.maximum(hit.label, 0))[3].astype(way.dtype)
        alpha = jnp.where((hit.shape < 0) | (k == _LAYERS - 1), 1, alpha)
        color, share = blend.color + blend.share * alpha * shaded(hit), blend.share * (1 - alpha)
        limit = jnp.where(share > 0, jnp.inf, -1)
        behind = first_hit(scene, start + hit.distance * way, way, limit, lambda label: label != hit.label)
        return _Blend(hit=behind._replace(distance=hit.distance + behind.distance), color=color, share=share)

    def if_any_is_left(k: Array, blend: _Blend) -> _Blend:
        return when(blend.share > 0, functools.partial(add_layer, k), blend)

    blend = _Blend(hit=hit, color=jnp.zeros_like(way), share=jnp.ones_like(pitch))
    return plain(loop(0, _LAYERS, if_any_is_left, blend).color)

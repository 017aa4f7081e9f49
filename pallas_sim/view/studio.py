"""Traces a picture, lit by a soft sun and the sky, in three kernels.

The first finds what four rays through each pixel see, and how bright that would be in each light. The second
sends a few rays from each pixel towards the sun and the sky. Their directions repeat every four pixels, so
the mean over any 4 x 4 pixels has the same directions, and no noise. The third takes that mean, among the
pixels on one surface. A picture is made of tiles of one size, so that its own size compiles nothing.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry import tracing
from pallas_sim.geometry.shading.lights import reflected
from pallas_sim.geometry.shading.surfaces import Seen, off_surface, seen_at
from pallas_sim.geometry.vectors import cross, dot, matvec, perpendicular, unit
from pallas_sim.kernels import builtin_kernel, choose, loop, loop_while, plain, row
from pallas_sim.view.tables import Tables

_PERIOD = 4  # pixels, after which the directions of the shadows' rays repeat
_BORDER = _PERIOD // 2
_TILE = 120  # pixels a side
_SIDE = _TILE + 2 * _BORDER
_RAYS = 4  # through each pixel
_LAYERS = 8  # of glass, at most
_GAMMA = 2.2
_FAINT = 1e-5  # a share of light that cannot be seen, even on black
_SUN, _SKY, _GROUND, _HEADLIGHT = 0.8, 0.66, 0.4, 0.16  # their strengths
_KNEE = 0.7  # the brightness above which a surface gets less light
_SUN_RADIUS = 0.07  # in radians
_BOUNCE = 0.14  # of the sky's light, that reaches even the deepest gap
_GOLDEN_ANGLE = np.pi * (3 - np.sqrt(5))


class Setup(NamedTuple):
    """The camera and the lights of one frame. Positions count from the focus."""

    pose: Any  # (3, 4) of the camera
    size: Any  # (2,) int32: the picture's width and height, in pixels
    pixel_angle: Any  # a pixel is `pixel_width + pixel_angle * distance` wide; one of the two is zero
    pixel_width: Any
    sun: Any  # (3,) the direction to it
    horizon: Any  # where a floor begins to fade
    shelter: Any  # how near a thing must be to hide the sky
    sun_rays: Any  # () int32 for each pixel
    sky_rays: Any  # () int32


class _Sample(NamedTuple):
    """What one ray sees. The colours are linear."""

    point: Array  # (3,) just above the first opaque surface
    normal: Array  # (3,) there; zero if there is none
    width: Array  # of a pixel there
    fixed: Array  # (3,) the colour that no shadow changes
    by_sun: Array  # (3,) what the sun adds if nothing hides it
    by_sky: Array  # (3,) likewise

    def packed(self) -> Array:
        return jnp.concatenate([jnp.atleast_1d(x) for x in self])

    @staticmethod
    def unpacked(x: Array) -> "_Sample":
        return _Sample(x[:3], x[3:6], x[6], x[7:10], x[10:13], x[13:])


class _Path(NamedTuple):
    sample: _Sample
    way: Array
    travelled: Array
    through: Array  # the share of what lies beyond that is still seen
    layer: Array


def _is_inside(column: Array, line: Array, corner: Array, setup: Setup) -> Array:
    """Whether a pixel of the tile at this corner is needed for the picture."""
    return jnp.all(corner + jnp.stack([column, line]) < setup.size + 2 * _BORDER)


def _camera_ray(setup: Setup, pixel: Array, ray: Array) -> tuple[Array, Array]:
    """The four rays of a pixel lie on a tilted grid, which smooths level and upright edges best."""
    within = (jnp.stack([ray, (0x8D >> 2 * ray) & 3]) + 0.5) / _RAYS
    x, y = pixel + within - setup.size / 2
    across = jnp.stack([x, -y, 0])
    start = setup.pose[:, 3] + matvec(setup.pose[:, :3], setup.pixel_width * across)
    return start, unit(matvec(setup.pose[:, :3], setup.pixel_angle * across - jnp.array([0, 0, 1.0])))[0]


def _lit(seen: Seen, rgb: Array, way: Array, setup: Setup) -> tuple[Array, Array, Array]:
    """The colours of a `_Sample`."""
    facing = jnp.clip(-dot(seen.normal, way), 0, 1)
    matt, gloss = reflected(seen.paint, seen.normal, way, setup.sun)
    sky = _GROUND + (_SKY - _GROUND) * (1 + seen.normal[2]) / 2
    sheen = seen.paint.specular * (0.02 + 0.25 * (1 - facing) ** 4)  # without it, black has no shape
    # A pale surface gets less light, so that it keeps its shape and is never brighter than white.
    excess = jnp.maximum((_SUN + _SKY + _HEADLIGHT) * jnp.max(rgb) - _KNEE, 0)
    rgb = rgb * (_KNEE + excess / (1 + 1.6 * excess)) / (_KNEE + excess)
    fixed = rgb * (seen.paint.emission + _HEADLIGHT * facing)
    return fixed, _SUN * (matt * rgb + 0.5 * gloss), sky * (rgb + sheen)


def _sample(index: Array, corner: Array, tables: Tables, setup: Setup) -> Array:
    """Follows a ray through any glass to an opaque surface, and beyond a fading floor to the background."""
    column, line = index // _RAYS % _SIDE, index // (_RAYS * _SIDE)
    start, way = _camera_ray(setup, corner + jnp.stack([column, line]) - _BORDER, index % _RAYS)

    def onward(path: _Path) -> _Path:
        sample, way, travelled, through, layer = plain(path)
        origin = start + travelled * way
        hit = tracing.first_hit(tables.scene, origin, way, jnp.where(layer < _LAYERS, tracing.MISS, -1))
        met = tracing.surface_at(tables.scene, hit, origin, way)
        distance, is_sky = travelled + met.distance, met.label < 0
        seen = seen_at(
            tables.looks, met._replace(distance=distance), way, setup.pixel_angle, setup.pixel_width
        )
        own = jnp.where(met.label == 0, row(tables.grain_rgb, met.part), seen.paint.rgba[:3])
        rgb = jnp.maximum(own * seen.texture, 1e-6) ** _GAMMA
        fixed, by_sun, by_sky = _lit(seen, rgb, way, setup)

        point, width = start + distance * way, setup.pixel_width + setup.pixel_angle * distance
        near = jnp.clip(1.5 - unit(point)[1] / (2 * setup.horizon), 0, 1)
        cover = 1 - row(tables.fades, jnp.maximum(met.label, 0)) * (1 - near * near * (3 - 2 * near)) ** 2
        is_opaque = ~is_sky & (seen.paint.rgba[3] >= 1)
        # Glass is denser where it is seen at a slant, which draws its outline.
        glass = 1 - jnp.maximum(1 - seen.paint.rgba[3], 1e-6) ** (
            1 / jnp.maximum(abs(dot(seen.normal, way)), 0.2)
        )
        share = through * jnp.where(is_sky, 1, jnp.where(is_opaque, cover, glass))
        lifted = off_surface(point, seen.face_normal, distance) + 0.5 * width * seen.face_normal
        solid = _Sample(
            lifted, seen.normal, width, sample.fixed + share * fixed, share * by_sun, share * by_sky
        )
        clear = sample._replace(fixed=sample.fixed + share * jnp.where(is_sky, rgb, fixed + by_sun + by_sky))
        to_horizon = jnp.stack([way[0], way[1], 0])  # a floor fades to the colour there
        return _Path(
            sample=choose(is_opaque, solid, clear),
            way=jnp.where(is_opaque, to_horizon, way),
            travelled=distance + 0.05 * width,
            through=through - share,
            layer=jnp.where(is_opaque, _LAYERS, layer + 1),
        )

    zeros, zero = jnp.zeros(3), jnp.zeros(())
    through = _is_inside(column, line, corner, setup).astype(zero.dtype)
    path = _Path(_Sample(zeros, zeros, zero + 1, zeros, zeros, zeros), way, zero, through, jnp.int32(0))
    return plain(loop_while(lambda path: path.through > _FAINT, onward, path)).sample.packed()


def _exposure(index: Array, samples: Array, tables: Tables, setup: Setup) -> Array:
    """(2,) the shares of the sun and of the sky that a pixel sees. Pixels with like rays come together."""
    blocks = _SIDE // _PERIOD
    phase, block = index // blocks**2, index % blocks**2
    column, line = block % blocks * _PERIOD + phase % _PERIOD, block // blocks * _PERIOD + phase // _PERIOD
    here = _Sample.unpacked(row(samples, _RAYS * (line * _SIDE + column)))
    across = perpendicular(setup.sun)

    def add(k: Array, seen: Array) -> Array:
        is_sun = k < setup.sun_rays
        # A golden-angle spiral covers the sun's disc evenly, and a sphere too.
        number = jnp.where(is_sun, k, k - setup.sun_rays) * _PERIOD**2 + phase * 7 % _PERIOD**2
        rays = jnp.where(is_sun, setup.sun_rays, setup.sky_rays)
        share, angle = (number + 0.5) / (rays * _PERIOD**2), _GOLDEN_ANGLE * number
        radius = jnp.sqrt(jnp.where(is_sun, _SUN_RADIUS**2 * share, 4 * share * (1 - share)))
        spoke = radius * (jnp.cos(angle) * across + jnp.sin(angle) * cross(setup.sun, across))
        # The normal plus a point of a sphere is a direction that is weighted by its cosine.
        way = unit(spoke + jnp.where(is_sun, setup.sun, (1 - 2 * share) * setup.sun + 1.1 * here.normal))[0]
        limit = jnp.where(dot(way, here.normal) > 0, jnp.where(is_sun, tracing.MISS, setup.shelter), -1)
        is_hidden = tracing.is_blocked(
            tables.scene, here.point, way, limit, lambda label: label < tables.casters
        )
        return seen + jnp.where(is_hidden, 0, jnp.stack([is_sun, ~is_sun]) / rays)

    return plain(loop(0, setup.sun_rays + setup.sky_rays, add, jnp.zeros(2)))


def _pixel(index: Array, samples: Array, exposures: Array) -> Array:
    """() int32, 0xBBGGRR."""
    column, line = index % _TILE + _BORDER, index // _TILE + _BORDER
    own = [_Sample.unpacked(row(samples, _RAYS * (line * _SIDE + column) + ray)) for ray in range(_RAYS)]
    blocks, span = _SIDE // _PERIOD, _PERIOD + 1

    def add(k: Array, sums: list[Array]) -> list[Array]:
        right, down = k % span - _BORDER, k // span - _BORDER
        x, y = column + right, line + down
        other = _Sample.unpacked(row(samples, _RAYS * (y * _SIDE + x)))
        phase = y % _PERIOD * _PERIOD + x % _PERIOD
        exposure = jnp.append(row(exposures, (phase * blocks + y // _PERIOD) * blocks + x // _PERIOD), 1)
        # The two ends of a row have the same rays, and count as one.
        weight = jnp.where(abs(right) == _BORDER, 0.5, 1) * jnp.where(abs(down) == _BORDER, 0.5, 1)
        return [total + weight * _likeness(sample, other) * exposure for sample, total in zip(own, sums)]

    rgb = jnp.zeros(3)
    for sample, (sun, sky, weight) in zip(own, loop(0, span**2, add, [jnp.zeros(3)] * _RAYS)):
        linear = (
            sample.fixed
            + sample.by_sun * sun / weight
            + sample.by_sky * (_BOUNCE + (1 - _BOUNCE) * sky / weight)
        )
        rgb += jnp.clip(linear, 1e-6, 1) ** (1 / _GAMMA)
    red, green, blue = (255 / _RAYS * rgb + 0.5).astype(jnp.int32)
    return red | green << 8 | blue << 16


def _likeness(sample: _Sample, other: _Sample) -> Array:
    """Near 1 if they lie on one smooth surface, and never quite 0."""
    step = dot(other.point - sample.point, sample.normal) / sample.width
    return jnp.maximum(dot(sample.normal, other.normal), 0) ** 4 / (1 + 0.25 * step * step) ** 2 + 1e-6


@jax.jit
def tile(corner: Array, tables: Tables, setup: Setup) -> Array:
    """(120, 120) int32: the pixels from this column and line on."""

    def each(function: Any, count: int, *shared: Any) -> Array:
        return builtin_kernel(function, (0,) + (None,) * len(shared))(lax.iota(np.int32, count), *shared)

    samples = each(_sample, _RAYS * _SIDE**2, corner, tables, setup)
    exposures = each(_exposure, _SIDE**2, samples, tables, setup)
    return each(_pixel, _TILE**2, samples, exposures).reshape(_TILE, _TILE)


def traced(tables: Tables, setup: Setup) -> np.ndarray:
    """(height, width, 3) uint8. Call it with 64-bit types off."""
    width, height = setup.size
    tables, setup = jax.device_put((tables, setup))
    columns, lines = range(0, width, _TILE), range(0, height, _TILE)
    pixels = np.block(
        [[np.asarray(tile(np.array([x, y], np.int32), tables, setup)) for x in columns] for y in lines]
    )
    return pixels.astype("<i4").view(np.uint8).reshape(*pixels.shape, 4)[:height, :width, :3]

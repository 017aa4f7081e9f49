"""The colour of a surface at a point. Textures are mapped as MuJoCo maps them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.kernels import loop, row, when

# How a flat texture lies on a shape: along z from the shape's middle, or from its corner; on each side of a
# box; by longitude and latitude; around z, with flat or with round ends; or as a mesh's corners say.
PROJECTED, ON_SHEET, ON_BOX, ON_BALL, ON_CYLINDER, ON_CAPSULE, UNWRAPPED = range(7)
_TINY = 1e-20


class Paint(NamedTuple):
    """Of one surface, or with a leading axis of many."""

    rgba: Any  # (4,)
    emission: Any = 0.0
    specular: Any = 0.5
    shininess: Any = 0.5  # 1 stands for an exponent of 128
    reflectance: Any = 0.0
    scale: Any = (1.0, 1.0, 1.0)  # (3,) in 1/m: it takes the shape to one that reaches from -1 to 1
    repeat: Any = (1.0, 1.0, 1.0)  # (3,) multiplies the place in a flat texture, or the direction in a cube
    density: Any = 0.5  # about how many widths of the texture there are in 1 m
    # The rest are integers.
    mapping: Any = PROJECTED
    is_cube: Any = 0
    address: Any = 0  # of the texture among the texels; 0 for none
    side: Any = 1  # of each face, in texels: a power of two
    face_stride: Any = 0  # texels from one face to the next; 0 if all are the same


def paint_table(paints: Sequence[Paint]) -> Paint:
    """With a leading axis, in 32 bits."""
    floats = Paint._fields.index("mapping")
    return Paint(*(np.array(x, np.float32 if k < floats else np.int32) for k, x in enumerate(zip(*paints))))


class Atlas:
    """Gathers textures into one array of texels, each with copies at half its size, a quarter and so on."""

    def __init__(self) -> None:
        self._runs = [np.full(1, 0xFFFFFF, np.int32)]
        self._known: dict[int, tuple[np.ndarray, dict[str, int]]] = {}

    def textured(self, paint: Paint, faces: np.ndarray | None) -> Paint:
        """The paint with a texture, (1 or 6, side, side, 3) uint8, whose side is a power of two."""
        if faces is None:
            return paint
        if id(faces) not in self._known:
            texels, address = _pyramids(faces), sum(map(len, self._runs))
            stride = texels.shape[1] * (len(faces) > 1)
            self._known[id(faces)] = (
                faces,
                {"address": address, "side": faces.shape[1], "face_stride": stride},
            )
            self._runs.append(texels.ravel())
        return paint._replace(**self._known[id(faces)][1])

    @property
    def texels(self) -> np.ndarray:
        """(n,) int32, each 0xBBGGRR."""
        return np.concatenate(self._runs)


def _pyramids(faces: np.ndarray) -> np.ndarray:
    levels = [faces.astype(np.int32)]
    while (last := levels[-1]).shape[1] > 1:
        rows = last[:, ::2] + last[:, 1::2]
        levels.append((rows[:, :, ::2] + rows[:, :, 1::2] + 2) >> 2)
    packed = [x[..., 0] | x[..., 1] << 8 | x[..., 2] << 16 for x in levels]
    return np.concatenate([x.reshape(len(faces), -1) for x in packed], axis=1)


def place_in_texture(paint: Paint, point: Array, uv: Array) -> Array:
    """(3,) a direction in a cube texture, or the place in a flat one, from its top left, and then a zero."""
    x, y, z = point * paint.scale
    mapping, flip = paint.mapping, jnp.where(z < 0, -1, 1).astype(z.dtype)
    beyond = (abs(z) - 1) * paint.scale[0] / paint.scale[2]  # a capsule's end, in radii
    on_dome = (mapping == ON_CAPSULE) & (beyond > 0)
    girth = jnp.sqrt(x * x + y * y)
    turn = jnp.arctan2(y, x) / (2 * np.pi)
    latitude = jnp.arctan2(jnp.where(on_dome, beyond, z), girth) / np.pi

    from_above = jnp.stack([x, -y]) / 2
    on_side = jnp.stack([jnp.where(abs(x) > abs(y), y, x), -z]) / 2
    is_level = (mapping == ON_SHEET) | (abs(z) >= jnp.maximum(abs(x), abs(y)))
    down = jnp.where(
        on_dome, (z > 0) - 2 * flip * latitude, 0.5 - jnp.where(mapping == ON_BALL, latitude, z / 2)
    )
    place = jnp.stack([turn - jnp.floor(turn), down])
    place = jnp.where((mapping == ON_CYLINDER) & (abs(z) > girth), jnp.stack([x, y]) / 2 + 0.5, place)
    place = jnp.where(mapping <= ON_BOX, jnp.where(is_level, from_above, on_side) + 0.5, place)
    place = jnp.where(mapping == UNWRAPPED, uv, place) * paint.repeat[:2]
    place = jnp.where(mapping == PROJECTED, from_above * paint.repeat[:2] - 0.5, place)
    direction = jnp.stack([x, y, jnp.where(on_dome, flip * (1 + beyond), z)]) * paint.repeat
    return jnp.where(paint.is_cube != 0, direction, jnp.pad(place, (0, 1)))


def _on_cube(point: Array) -> tuple[Array, Array]:
    """The face that lies in the point's direction, and the place on it.

    The faces are OpenGL's: +x, -x, +y, -y, +z and -z.
    """
    x, y, z = point
    is_x = (abs(x) >= abs(y)) & (abs(x) >= abs(z))
    is_y = ~is_x & (abs(y) >= abs(z))
    major = jnp.where(is_x, x, jnp.where(is_y, y, z))
    flip = jnp.where(major < 0, -1, 1).astype(point.dtype)
    across = jnp.where(is_x, -flip * z, jnp.where(is_y, x, flip * x))
    down = jnp.where(is_y, flip * z, -y)
    face = jnp.where(is_x, 0, jnp.where(is_y, 2, 4)).astype(jnp.int32) + (major < 0)
    return face, 0.5 + 0.5 * jnp.stack([across, down]) / jnp.maximum(abs(major), _TINY)


def _bilinear(texels: Array, address: Array, side: Array, place: Array, repeats: Array) -> Array:
    """(3,) from 0 to 255. `place` runs from 0 to 1 across the texture."""
    spot = place * side.astype(place.dtype) - 0.5
    corner = jnp.floor(spot)
    across, down = spot - corner

    def wrapped(index: Array) -> Array:
        return jnp.where(repeats, index & (side - 1), jnp.clip(index, 0, side - 1))

    def texel(column: Array, line: Array) -> Array:
        packed = row(texels, address + line * side + column)
        return jnp.stack([(packed >> shift) & 255 for shift in (0, 8, 16)]).astype(place.dtype)

    (left, top), (right, bottom) = (wrapped(corner.astype(jnp.int32) + k) for k in (0, 1))
    upper, lower = ((1 - across) * texel(left, y) + across * texel(right, y) for y in (top, bottom))
    return (1 - down) * upper + down * lower


def _filtered(texels: Array, paint: Paint, face: Array, place: Array, blur: Array) -> Array:
    """(3,) the mean over a patch that is `blur` texels wide, from the two copies nearest to that grain."""
    level = jnp.log2(jnp.clip(blur, 1, paint.side.astype(blur.dtype)))
    finer = jnp.floor(level)

    def add(k: Array, rgb: Array) -> Array:
        side = jnp.maximum(paint.side >> (finer.astype(jnp.int32) + k), 1)
        # The larger copies hold (side**2 - this**2) * 4 / 3 texels, which is a pattern of alternate bits.
        before = (4 * (paint.side * paint.side - 1) & 0x55555555) - (4 * (side * side - 1) & 0x55555555)
        address = paint.address + face * paint.face_stride + before
        weight = jnp.where(k == 0, 1 - (level - finer), level - finer)
        return rgb + weight * _bilinear(texels, address, side, place, paint.is_cube == 0)

    return loop(0, 2, add, jnp.zeros(3, place.dtype)) / 255


def texture_at(texels: Array, paint: Paint, point: Array, uv: Array, footprint: Array) -> Array:
    """(3,) the factor on the paint's colour, from 0 to 1; all ones if it has no texture.

    Args:
        texels: those of the Atlas.
        paint: of the surface.
        point: (3,) in the shape's own frame, in m. For the sky, `sky_point` of the ray's direction.
        uv: (2,) from a mesh's corners; it is only used if the paint is UNWRAPPED.
        footprint: the width of a pixel at the point, in m. Finer detail is averaged, or it would flicker.
    """

    def look_up(_: Array) -> Array:
        place, is_cube = place_in_texture(paint, point, uv), paint.is_cube != 0
        face, on_face = _on_cube(place)
        place = jnp.where(is_cube, on_face, place[:2] - jnp.floor(place[:2]))
        blur = footprint * paint.density * paint.side.astype(point.dtype)
        return _filtered(texels, paint, jnp.where(is_cube, face, 0), place, blur)

    return when(paint.address > 0, look_up, jnp.ones(3, point.dtype))[:]


def sky_point(way: Array) -> Array:
    """Where a ray of this unit direction meets a skybox, whose y is up."""
    return jnp.stack([way[0], way[2], -way[1]])

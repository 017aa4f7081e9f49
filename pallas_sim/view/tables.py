"""A Scene as the tables that rays are traced through.

A kernel is compiled for the lengths of its tables. So they are padded to lengths that few scenes exceed, and
one kernel draws them all. On a CPU the padding is never touched, and takes no memory.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_sim.geometry import tracing
from pallas_sim.geometry.shading.normals import corner_normals
from pallas_sim.geometry.shading.surfaces import Looks
from pallas_sim.geometry.shading.textures import Atlas, Paint, paint_table
from pallas_sim.geometry.tracing.host import scene_on_host
from pallas_sim.view import meshes
from pallas_sim.view.scene import MATT, Part, Spheres, at

PAPER = (251 / 255, 250 / 255, 247 / 255)
_SHAPES, _ITEMS, _TEXELS = 2**12, 2**20, 2**24  # the least room; it grows eightfold
_GRAIN = Paint(rgba=(1, 1, 1, 1), specular=0.6, shininess=0.2)
_ALIGNMENT = 64  # bytes: XLA takes such an array without a copy


class Tables(NamedTuple):
    """Of one frame. The label 0 is the grains', and the parts follow."""

    scene: tracing.Scene
    looks: Looks
    fades: Any  # (labels,) 1 for a floor that fades into the background
    casters: Any  # () the labels below this cast shadows
    grain_rgb: Any  # (grains, 3)


def _padded(array: np.ndarray, least: int) -> jax.Array:
    rows = least
    while rows < len(array):
        rows *= 8
    size = rows * array.itemsize * int(np.prod(array.shape[1:]))
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    padded = (
        memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(array.dtype).reshape(rows, *array.shape[1:])
    )
    padded[: len(array)] = array
    return jax.device_put(padded, may_alias=True)


def _padded_forest(forest: tracing.Forest) -> tracing.Forest:
    # A tree has a row of boxes for every two items or more, but a mesh of one triangle has one too.
    items, boxes = _padded(forest.items, _ITEMS), _padded(forest.boxes, _ITEMS // 2)
    numbers, spans = _padded(forest.numbers, _ITEMS), _padded(forest.spans, _SHAPES)
    return tracing.Forest(boxes=boxes, items=items, numbers=numbers, spans=spans)


class Props:
    """What stays the same from frame to frame: the trees of the meshes, and the paints."""

    def __init__(self, parts: tuple[Part, ...], sky: np.ndarray | None, is_one_sided: bool) -> None:
        def casts(part: Part) -> bool:
            return not part.backdrop and part.rgba[3] > 0.5

        self._parts = parts = tuple(sorted(parts, key=casts, reverse=True))
        self._casters = np.int32(1 + sum(map(casts, parts)))
        self._is_one_sided = np.array([False, *(part.backdrop or is_one_sided for part in parts)], np.int32)
        distinct = {id(part.mesh): part.mesh for part in parts} or {0: meshes.box(np.zeros((2, 3)))}
        numbers = {key: k for k, key in enumerate(distinct)}
        self._sources = np.array([0, *(numbers[id(part.mesh)] for part in parts)], np.int32)
        # A wall far from the origin keeps its digits. A texture needs the mesh's own coordinates.
        textured = {id(part.mesh) for part in parts if part.texture is not None}
        self._middles = np.array([x.vertices.mean(0) * (key not in textured) for key, x in distinct.items()])
        shapes = list(distinct.values())
        corners = [
            (x.vertices - middle).astype(np.float32)[x.faces] for x, middle in zip(shapes, self._middles)
        ]
        self._meshes = tracing.mesh_forest(corners, is_quick=True)
        self._padded_meshes = _padded_forest(self._meshes)
        self._looks = _looks(parts, shapes, sky)
        self._fades = _padded(np.array([False, *(part.fades for part in parts)], np.float32), _SHAPES)

    def tables(self, spheres: Spheres | None, frame: int, origin: np.ndarray) -> Tables:
        """Positions count from `origin`, so that float32 is enough wherever the scene lies."""
        poses = np.array([np.column_stack([np.eye(3), origin]), *(at(x.poses, frame) for x in self._parts)])
        middles = np.concatenate([np.zeros((1, 3)), self._middles[self._sources[1:]]])
        labels = np.arange(len(poses), dtype=np.int32)
        is_there = abs(np.linalg.det(poses[:, :, :3])) > 0.5  # or else it is switched off, or has blown up
        shapes = tracing.Shapes(
            kind=np.where(is_there, np.where(labels, tracing.MESH, tracing.BALLS), tracing.NOTHING).astype(
                np.int32
            ),
            pos=(poses[:, :, 3] + np.einsum("nij,nj->ni", poses[:, :, :3], middles) - origin).astype(
                np.float32
            ),
            mat=poses[:, :, :3].astype(np.float32),
            size=np.ones((len(poses), 3), np.float32),
            source=self._sources,
            label=labels,
            is_one_sided=self._is_one_sided,
        )
        balls, rgb = _balls(spheres, frame, origin)
        forest = tracing.ball_forest([balls])
        scene = scene_on_host(shapes, self._meshes, forest, lambda table: _padded(table, _SHAPES))
        scene = scene.replace(meshes=self._padded_meshes, balls=_padded_forest(forest))
        return Tables(scene, self._looks, self._fades, self._casters, _padded(rgb, _ITEMS))


def _balls(spheres: Spheres | None, frame: int, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(n, 4) their centres and radii, and (n, 3) their colours."""
    if spheres is None:
        return np.zeros((0, 4), np.float32), np.zeros((0, 3), np.float32)
    rad = at(spheres.rad, frame)
    balls = np.column_stack([at(spheres.r, frame) - origin, rad])[rad > 0]
    return balls.astype(np.float32), spheres.palette.astype(np.float32)[at(spheres.shade, frame)[rad > 0]]


def _looks(parts: tuple[Part, ...], shapes: list[meshes.Mesh], sky: np.ndarray | None) -> Looks:
    atlas = Atlas()
    paints = [_GRAIN, *(atlas.textured(part.paint._replace(rgba=part.rgba), part.texture) for part in parts)]
    backdrop = atlas.textured(
        MATT._replace(rgba=(*(PAPER if sky is None else (1, 1, 1)), 1), is_cube=True), sky
    )
    table = paint_table([*paints, backdrop])
    rows = _padded(table.side, _SHAPES).shape[0]
    uv = [np.zeros((len(x.faces), 3, 2), np.float32) if x.uv is None else x.uv for x in shapes]
    return Looks(
        paints=jax.device_put(Paint(*(x[np.minimum(np.arange(rows), len(paints))] for x in table))),
        texels=_padded(atlas.texels, _TEXELS),
        uv=_padded(np.concatenate(uv), _ITEMS),
        normals=_padded(np.concatenate([corner_normals(x.vertices, x.faces) for x in shapes]), _ITEMS),
    )

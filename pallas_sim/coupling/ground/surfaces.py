"""Which geoms meet the ground, and the triangles of those that have flat faces."""

import itertools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.spatial import ConvexHull

from pallas_sim import rigid
from pallas_sim.coupling.geoms import meets_medium
from pallas_sim.kernels import Index, Records
from pallas_sim.pytree import Struct, static
from pallas_sim.rigid.model.tables import ABSENT, BOX, MESH

_FEWEST_TRIANGLES = 48  # on a hull, so that each face can tell tipping from sinking


class Shape(NamedTuple):
    """A geom in one variant of the model."""

    kind: Index  # its type, or ABSENT if it meets nothing
    first: Index  # of its triangles
    count: Index


class Body(NamedTuple):
    """A body with geoms that meet the ground."""

    body: Index
    first: Index  # of its geoms, which are consecutive
    count: Index
    lastdof: Index
    sharing: Index  # how many such bodies are welded together, itself included


class Surfaces(Struct):
    triangles: Array  # (n, 3, 3) within the cube from -1 to 1, anticlockwise as seen from outside
    shape_rows: tuple[tuple[int, ...], ...] = static()  # a Shape for each geom, variant after variant
    body_rows: tuple[tuple[int, ...], ...] = static()

    @property
    def shapes(self) -> Records[Shape]:
        return Records(Shape, np.array(self.shape_rows, np.int32))

    @property
    def bodies(self) -> Records[Body]:
        return Records(Body, np.array(self.body_rows, np.int32))

    @property
    def kinds(self) -> set[int]:
        return {shape.kind for shape in self.shapes} - {ABSENT}


def surfaces_of(robot: rigid.System, is_uneven: bool) -> Surfaces:
    """On uneven ground the triangles are finer, since the depth is linear across each."""
    tree, source = robot.topology, robot.topology.source
    moves = np.tile(np.asarray(tree.geom_lastdof) >= 0, source.nvariant)
    meets = np.concatenate([meets_medium(source.variant(k)) for k in range(source.nvariant)])
    kinds = np.where(meets & moves, source.shapes("geom_type"), ABSENT)
    if (kinds == ABSENT).all():
        raise ValueError(
            "no geom of this model can meet the ground; it takes one with a contype or a conaffinity, or in "
            "a <pair>, on a body that a joint moves"
        )
    parts: list[np.ndarray] = [np.zeros((1, 3, 3))]  # so that the table is never empty
    spans: dict[object, tuple[int, int]] = {None: (0, 0)}
    shapes = []
    for kind, mesh, size in zip(kinds, source.shapes("geom_dataid"), source.shapes("geom_size")):
        key = {BOX: "cube", MESH: (mesh, size.tobytes())}.get(kind)
        if key not in spans:
            faces = (
                _cube() if kind == BOX else _hull(source.vertices_of(mesh) / np.maximum(size, 1e-15)[None])
            )
            while len(faces) < _FEWEST_TRIANGLES * (4 if is_uneven else 1):
                faces = _quartered(faces)
            spans[key] = sum(map(len, parts)), len(faces)
            parts.append(faces)
        shapes.append((int(kind), *spans[key]))
    return Surfaces(
        triangles=jnp.asarray(np.concatenate(parts), robot.qpos0.dtype),
        shape_rows=tuple(shapes),
        body_rows=_bodies(robot, (kinds != ABSENT).reshape(source.nvariant, -1).any(axis=0)),
    )


def _bodies(robot: rigid.System, meets: np.ndarray) -> tuple[tuple[int, ...], ...]:
    owners, lastdofs = np.asarray(robot.topology.geom_bodyid), np.asarray(robot.topology.body_lastdof)
    bodies = np.unique(owners[meets])

    def row(body: int) -> tuple[int, ...]:
        geoms = np.flatnonzero(meets & (owners == body))
        sharing = np.sum(lastdofs[bodies] == lastdofs[body])
        count = geoms[-1] + 1 - geoms[0]
        return tuple(
            map(int, Body(body=body, first=geoms[0], count=count, lastdof=lastdofs[body], sharing=sharing))
        )

    return tuple(map(row, bodies))


def _cube() -> np.ndarray:
    """Eight triangles around the middle of each face, so that it has all of a box's symmetry."""
    triangles = []
    for signs, axes in itertools.product(
        itertools.product((-1, 1), repeat=3), itertools.permutations(range(3))
    ):
        middle_edge_corner = np.cumsum(np.diag(signs)[list(axes)], axis=0).astype(float)
        triangles.append(middle_edge_corner)
    return _facing_out(np.array(triangles), np.array(triangles)[:, 0])


def _hull(points: np.ndarray) -> np.ndarray:
    hull = ConvexHull(points)
    return _facing_out(points[hull.simplices], hull.equations[:, :3])


def _facing_out(triangles: np.ndarray, outwards: np.ndarray) -> np.ndarray:
    a, b, c = triangles.transpose(1, 0, 2)
    is_right = np.sum(np.cross(b - a, c - a) * outwards, axis=1) > 0
    return np.where(is_right[:, None, None], triangles, triangles[:, ::-1])


def _quartered(triangles: np.ndarray) -> np.ndarray:
    a, b, c = triangles.transpose(1, 0, 2)
    ab, bc, ca = (a + b) / 2, (b + c) / 2, (c + a) / 2
    return np.concatenate(
        [np.stack(x, axis=1) for x in ((a, ab, ca), (b, bc, ab), (c, ca, bc), (ab, bc, ca))]
    )

"""The geoms that grains and continua meet, and the distance of a point from each.

They are all that can collide, moving or not, but for planes and height fields. Those have no edge, and so
would fill a bed that lies in a pit, and stand in for the medium's own floor under one that does not.
"""

import functools
import hashlib
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from scipy.spatial import ConvexHull

from pallas_sim import rigid
from pallas_sim.geometry.colliders import points
from pallas_sim.geometry.colliders.points import Surface, Triangles
from pallas_sim.kernels import Index, plain, row
from pallas_sim.pytree import Struct, static
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import ABSENT, BOX, CAPSULE, CYLINDER, ELLIPSOID, MESH, SPHERE
from pallas_sim.rigid.model.variants import shape_number

_PRIMITIVES = {
    SPHERE: points.from_sphere,
    CAPSULE: points.from_capsule,
    ELLIPSOID: points.from_ellipsoid,
    CYLINDER: points.from_cylinder,
    BOX: points.from_box,
}


class Table(NamedTuple):
    """What a model fixes. Rows of *shapes* are those of all its geoms, for one variant after another."""

    ids: np.ndarray  # (G,) the geoms' numbers in the model
    kind: np.ndarray  # (shapes,) ABSENT for one that does not meet the medium
    span: np.ndarray  # (shapes, 2) a mesh's faces in `hulls`
    hulls: Triangles  # scaled by one over the size as loaded
    loaded_size: np.ndarray  # (shapes, 3) of a mesh
    loaded_radius: np.ndarray  # (shapes,) likewise


class Geoms(Struct):
    """The G geoms of one environment that meet the medium."""

    kind: Array  # (G,) int32; ABSENT for one that only other variants of a stack have
    size: Array  # (G, 3)
    radius: Array  # (G,) of a sphere about the centre that holds it; without a derivative
    link: Array  # (G,) int32: the last DoF that moves it, or -1
    span: Array  # (G, 2) int32
    hulls: Triangles
    belt: Array | None  # (G, 6) as `geom_surfacevel`
    kinds: tuple[int, ...] = static()  # what `kind` can be; the others get no code

    def __len__(self) -> int:
        return len(self.kind)


def meets_medium(model: Source) -> np.ndarray:
    collides = (model.geom_contype | model.geom_conaffinity) != 0
    listed = [model.pair_geom1, model.pair_geom2, () if model.allowed_pairs is None else model.allowed_pairs]
    for geoms in listed:
        collides[np.ravel(geoms).astype(int)] = True
    return collides & (model.geom_type >= SPHERE) & (model.geom_type <= MESH)


@functools.lru_cache(maxsize=16)
def _table(model: Source) -> Table:
    meets = np.stack([meets_medium(model.variant(k)) for k in range(model.nvariant)])
    kind = np.where(meets.ravel(), model.shapes("geom_type"), ABSENT).astype(np.int32)
    size, mesh = np.maximum(model.shapes("geom_size"), 1e-15), model.shapes("geom_dataid")
    span, radius = np.zeros((len(kind), 2), np.int32), np.zeros(len(kind))
    planes, corners = [np.zeros((1, 4))], [np.zeros((1, 3, 3))]
    for shape in np.flatnonzero(kind == MESH):
        vertices = model.vertices_of(mesh[shape])
        hull = ConvexHull(vertices / size[shape][None])
        span[shape] = sum(map(len, planes)) + np.array([0, len(hull.equations)])
        radius[shape] = np.linalg.norm(vertices, axis=1).max()
        planes.append(hull.equations)
        corners.append(hull.points[hull.simplices])
    return Table(
        ids=np.flatnonzero(meets.any(axis=0)).astype(np.int32),
        kind=kind,
        span=span,
        hulls=Triangles(planes=np.concatenate(planes), corners=np.concatenate(corners)),  # type: ignore[arg-type]
        loaded_size=np.where((kind == MESH)[:, None], size, 1),
        loaded_radius=radius,
    )


def geom_ids(system: rigid.System) -> np.ndarray:
    """(G,) the number that each has in the model."""
    return _table(system.topology.source).ids


def digest(system: rigid.System) -> str:
    """For a static field. Two topologies are equal even if they differ in geoms that touch no other."""
    table = _table(system.topology.source)
    parts = (table.kind, table.hulls.corners, table.loaded_size)
    return hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()[:16]


def colliding_geoms(system: rigid.System) -> Geoms:
    """Of one environment."""
    table, dtype = _table(system.topology.source), system.geom_size.dtype
    shapes = shape_number(system, table.ids)
    kind, size = jnp.asarray(table.kind)[shapes], system.geom_size[table.ids]
    stretch = (size / jnp.asarray(table.loaded_size, dtype)[shapes]).max(axis=1)
    radii = {
        SPHERE: size[:, 0],
        CAPSULE: size[:, 0] + size[:, 1],
        ELLIPSOID: size.max(axis=1),
        CYLINDER: jnp.hypot(size[:, 0], size[:, 1]),
        BOX: jnp.linalg.norm(size, axis=1),
        MESH: stretch * jnp.asarray(table.loaded_radius, dtype)[shapes],
    }
    return Geoms(
        kind=kind,
        size=size,
        radius=jnp.select([kind == k for k in radii], lax.stop_gradient([*radii.values()])),
        link=jnp.asarray(system.topology.geom_lastdof[table.ids]),
        span=jnp.asarray(table.span)[shapes],
        hulls=Triangles(*(jnp.asarray(x, dtype) for x in table.hulls)),
        belt=None if system.geom_surfacevel is None else system.geom_surfacevel[table.ids],
        kinds=tuple(k for k in radii if k in table.kind),
    )


def nearest(geoms: Geoms, k: Index, x: Array, within: Array | float = np.inf) -> Surface:
    """The surface of geom k from the point x, in the geom's frame. Beyond `within` it may seem too near."""
    geoms, x = plain((geoms, x))
    kind, size = row((geoms.kind, geoms.size), k)

    def measured(shape: int) -> Surface:
        if shape == MESH:
            return points.from_hull(x, geoms.hulls, row(geoms.span, k), size, within)
        return _PRIMITIVES[shape](x, size)

    found = Surface(normal=jnp.zeros_like(x), distance=jnp.full((), np.finfo(x.dtype).max ** 0.25, x.dtype))
    for shape in geoms.kinds:
        found = lax.cond(kind == shape, lambda _, shape=shape: measured(shape), lambda found: found, found)
    return found

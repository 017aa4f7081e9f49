"""What rays can meet: posed shapes, with a tree of boxes over them, in one world or in many."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.geometry.terrain import Terrain
from pallas_sim.geometry.tracing.primitives import (
    BALLS,
    BOX,
    CAPSULE,
    CYLINDER,
    ELLIPSOID,
    HFIELD,
    MESH,
    NOTHING,
    PLANE,
    SPHERE,
)
from pallas_sim.geometry.tracing.trees import ENDLESS, Forest, halved, rows_over
from pallas_sim.geometry.vectors import vecmat
from pallas_sim.kernels import Index, indexed, row
from pallas_sim.pytree import Struct, static

_FEW = 6  # shapes: so many are tried one after another, which is faster than a tree


class Shapes(NamedTuple):
    """A table with a row for each shape, or one row of it."""

    kind: Any  # () int32
    pos: Any  # (3,)
    mat: Any  # (3, 3) the columns are its axes
    size: Any  # (3,) as MuJoCo's geom_size, except that a mesh or a cloud is stretched by these factors
    source: Any  # () int32: which mesh, cloud or height field
    label: Any  # () int32, 0 or more: the caller's number for it. Of two that are equally far, the lower wins
    is_one_sided: Any = None  # () whether it is unseen from inside or from behind; None if no shape is
    remainder: Any = None  # (3,) what `pos` has no digits for, or None


class Trees(NamedTuple):
    """Over the shapes: one tree for those that all worlds share, and then one for each world's own."""

    boxes: Array  # (rows, 12)
    leaves: Array  # int32: the shape in each leaf of the first tree and then of the others, if it has one
    used: Any = None  # () int32: the leaves of the first tree, if its tables are padded


class Scene(Struct):
    """The table of shapes has the shared ones first, and then those of one world after another.

    Rays and a world's own shapes count their positions from that world's anchor, so that they keep their
    digits far from the origin. The shared shapes count from the origin.
    """

    shapes: Shapes
    kinds: tuple[int, ...] = static()  # all that occur; the code for the others is left out
    shared: int = static()  # how many shapes all worlds share
    own: int = static(default=0)  # and how many more each has
    trees: Trees | None = None
    meshes: Forest | None = None
    balls: Forest | None = None
    fields: Terrain | None = None  # a table of height fields in one array of data
    world: Any = None  # () int32
    anchor: Any = None  # (3,)

    def of_world(self, world: Index, anchor: Array | None = None) -> "Scene":
        """As the rays of one world see it."""
        return self.replace(world=world, anchor=anchor)

    def shape(self, k: Index) -> Shapes:
        """The world's k-th, with the shared ones first."""
        is_shared = k < self.shared if self.shared and self.own else not self.own
        shape = row(self.shapes, _either(is_shared, k, k + self.world * self.own) if self.own else k)
        if len(self.kinds) == 1:
            shape = shape._replace(kind=np.int32(self.kinds[0]))
        if self.anchor is None:
            return shape
        pos = _either(is_shared, shape.pos - self.anchor, shape.pos)
        return shape._replace(pos=pos if shape.remainder is None else pos + shape.remainder)

    def terrain(self, field: Index) -> Terrain:
        assert self.fields is not None
        address, cells, size = row(self.fields[1:], field)
        return Terrain(data=indexed(self.fields.data), address=address, cells=cells, size=size)


def _either(condition: Array | bool, a: Any, b: Any) -> Any:
    return (a if condition else b) if isinstance(condition, bool) else jnp.where(condition, a, b)


def seen_from(shape: Shapes, start: Array, way: Array) -> tuple[Array, Array]:
    """A ray in a shape's frame."""
    return vecmat(start - shape.pos, shape.mat), vecmat(way, shape.mat)


def scene_of(
    shapes: Shapes | None,
    kinds: tuple[int, ...],
    *,
    own: Shapes | None = None,
    meshes: Forest | None = None,
    balls: Forest | None = None,
    fields: Terrain | None = None,
) -> Scene:
    """Builds the trees over the shapes, also under jit. Only their positions and sizes have derivatives.

    Args:
        shapes: a table (n, ...) of those that all worlds share.
        kinds: all that occur among the shapes, NOTHING included.
        own: a table (worlds, m, ...) of each world's own.
        meshes: what the shapes of the kind MESH refer to.
        balls: likewise for BALLS.
        fields: likewise for HFIELD.
    """
    worlds = [] if own is None else [jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), own)]
    tables = worlds if shapes is None else [shapes, *worlds]
    scene = Scene(
        shapes=jax.tree.map(lambda *columns: jnp.concatenate(columns), *tables),
        kinds=tuple(sorted(set(kinds))),
        shared=0 if shapes is None else len(shapes.kind),
        own=0 if own is None else own.kind.shape[1],
        meshes=meshes,
        balls=balls,
        fields=fields,
    )
    return (
        scene if scene.shared + scene.own <= _FEW else scene.replace(trees=_trees(lax.stop_gradient(scene)))
    )


def empty_scene(dtype: np.dtype) -> Scene:
    zero, ones = jnp.zeros(1, jnp.int32), jnp.ones((1, 3), dtype)
    shapes = Shapes(
        kind=zero + NOTHING, pos=ones, mat=jnp.eye(3, dtype=dtype)[None], size=ones, source=zero, label=zero
    )
    return Scene(shapes=shapes, kinds=(NOTHING,), shared=1)


@jax.jit
def _trees(scene: Scene) -> Trees:
    lower, upper = _bounds(scene)
    shared = _tree(lower[None, : scene.shared], upper[None, : scene.shared])
    worlds = (len(lower) - scene.shared) // max(scene.own, 1)
    own = _tree(*(x[scene.shared :].reshape(worlds, scene.own, 3) for x in (lower, upper)))
    return Trees(
        boxes=jnp.concatenate([shared[0], own[0]]), leaves=jnp.concatenate([shared[1], own[1] + scene.shared])
    )


def _tree(lower: Array, upper: Array) -> tuple[Array, Array]:
    """The rows for boxes (worlds, n, 3), and the leaves' shapes. All worlds take the order of the first."""
    if not lower.size:
        return jnp.zeros((0, 12), lower.dtype), jnp.zeros(0, jnp.int32)
    order = halved(lower[0] + upper[0])
    is_used = (order >= 0)[None, :, None]
    rows = rows_over(
        jnp.where(is_used, lower[:, order], ENDLESS), jnp.where(is_used, upper[:, order], -ENDLESS)
    )
    return rows.reshape(-1, 12), order


def _bounds(scene: Scene) -> tuple[Array, Array]:
    """(n, 3) each: the corners of the box around each shape. It is empty if the shape is not finite."""
    shapes, hull = scene.shapes, _hulls(scene)
    center = shapes.pos + _total(shapes.mat * hull.center[:, None])
    box, core = (_total(abs(shapes.mat) * x[:, None]) for x in (hull.box, hull.core))
    half = jnp.minimum(box, core + jnp.sqrt(_total((shapes.mat * hull.radii[:, None]) ** 2)))
    is_there = ((shapes.kind != NOTHING) & jnp.isfinite(_total(center + half)))[:, None]
    return jnp.where(is_there, center - half, ENDLESS), jnp.where(is_there, center + half, -ENDLESS)


def _total(x: Array) -> Array:
    """`x.sum(-1)` of three terms. XLA's own sum over so short an axis takes longer than the rays do."""
    return x[..., 0] + x[..., 1] + x[..., 2]


class _Hull(NamedTuple):
    """A shape lies within a box, and also within a core box that is swept by an ellipsoid. Each is (n, 3).

    Turned, the second is the tighter one for what is round, and exact for all solids.
    """

    center: Array  # in the shape's frame
    box: Array  # half-widths
    core: Array  # likewise
    radii: Array


def _hulls(scene: Scene) -> _Hull:
    kind, size, source = scene.shapes.kind[:, None], scene.shapes.size, scene.shapes.source
    is_up = np.array([[False, False, True]])
    radius, length = size[:, :1], size[:, 1:2]
    core = jnp.where(kind == BOX, size, 0)
    core = jnp.where(((kind == CAPSULE) | (kind == CYLINDER)) & is_up, length, core)
    core = jnp.where((kind == PLANE) & ~is_up, jnp.where(size > 0, size, ENDLESS), core)
    radii = jnp.where(kind == ELLIPSOID, size, 0)
    radii = jnp.where((kind == SPHERE) | (kind == CAPSULE) | ((kind == CYLINDER) & ~is_up), radius, radii)
    center = jnp.zeros_like(size)
    if scene.fields is not None:
        extents = jnp.asarray(scene.fields.size)[source]
        top, base = extents[:, 2:3], extents[:, 3:]
        center = jnp.where((kind == HFIELD) & is_up, (top - base) / 2, center)
        core = jnp.where(kind == HFIELD, jnp.where(is_up, (top + base) / 2, extents[:, :3]), core)
    box = core + radii
    for own, forest in ((MESH, scene.meshes), (BALLS, scene.balls)):
        if forest is not None:
            middle, reach, round_reach = forest.bounds(source)
            center = jnp.where(kind == own, middle * size, center)
            box = jnp.where(kind == own, reach * abs(size), box)
            radii = jnp.where(kind == own, round_reach * size, radii)
    return _Hull(center=center, box=box, core=core, radii=radii)

"""The geoms that rays can meet, as the tables of `geometry.tracing`."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.tracing import HFIELD, MESH, NOTHING, Forest, Shapes, Terrain, mesh_forest
from pallas_sim.kernels import Index
from pallas_sim.pytree import Struct, static
from pallas_sim.rigid.model.source import Source


class Scenery(Struct):
    """The tables have a row for each variant of a stack, and a column for each of `geoms`."""

    geoms: tuple[int, ...] = static()  # those that some variant shows
    kinds: tuple[int, ...] = static()  # all that occur in `kind`
    kind: Any  # NOTHING where the variant does not show the geom
    source: Any  # its tree in `meshes`, or its height field
    label: Any  # the variant times ngeom, plus the geom
    unit_size: Any  # (variants, geoms, 3): the geom_size at which a mesh is not stretched; otherwise 1
    grids: Any  # (nhfield, 3): a height field's address, and its cells along x and y
    meshes: Forest | None  # its numbers are rows of `Source.mesh_face`

    def only(self, columns: np.ndarray) -> "Scenery":
        """With some of the geoms."""
        tables = {name: getattr(self, name)[:, columns] for name in ("kind", "source", "label", "unit_size")}
        return self.replace(geoms=tuple(self.geoms[k] for k in columns), **tables)

    def shapes(self, variant: Index, geom_size: Array, pos: Array, mat: Array) -> Shapes:
        """For these poses of `geoms`. All arguments may lead with the environments."""
        kind, source, label, unit_size = (
            jnp.asarray(x)[variant] for x in (self.kind, self.source, self.label, self.unit_size)
        )
        size = jnp.broadcast_to(geom_size[..., np.array(self.geoms, np.int32), :], pos.shape)
        unit_size = jnp.broadcast_to(unit_size.astype(pos.dtype), pos.shape)
        size = jnp.where(unit_size > 0, size / jnp.where(unit_size > 0, unit_size, 1), 1)
        kind, source, label = (jnp.broadcast_to(x, pos.shape[:-1]) for x in (kind, source, label))
        return Shapes(kind=kind, pos=pos, mat=mat, size=size, source=source, label=label)

    def fields(self, hfield_data: Array, hfield_size: Array) -> Terrain | None:
        """Those of one environment, or with a leading axis those of one environment after another."""
        if HFIELD not in self.kinds:
            return None
        copies = max(hfield_data[..., 0].size, hfield_size[..., 0, 0].size)
        step = hfield_data.shape[-1] * (hfield_data.ndim > 1)
        grids = jnp.tile(self.grids, (copies, 1))
        address = grids[:, 0] + np.repeat(np.arange(copies, dtype=np.int32) * step, len(self.grids))
        size = jnp.broadcast_to(hfield_size, (copies, len(self.grids), 4)).reshape(-1, 4)
        return Terrain(data=hfield_data.reshape(-1), address=address, cells=grids[:, 1:], size=size)


def opaque_shapes(model: Source) -> np.ndarray:
    """(variants * ngeom,). As in MuJoCo, a ray passes through a geom that is wholly transparent."""
    materials = model.shapes("geom_matid")
    of_material = np.pad(model.mat_rgba[:, 3], (0, 1))[materials]
    return np.where(materials < 0, model.shapes("geom_rgba")[:, 3], of_material) != 0


def trees_of_meshes(model: Source, meshes: tuple[int, ...], is_quick: bool = True) -> Forest:
    """Over their own triangles, not their hulls."""
    faces = [model.mesh_faceadr[k] + np.arange(model.mesh_facenum[k], dtype=np.int32) for k in meshes]
    vertices = model.mesh_vert.astype(np.float32, copy=False)
    forest = mesh_forest(
        [vertices[model.mesh_vertadr[k] + model.mesh_face[x]] for k, x in zip(meshes, faces)], is_quick
    )
    return forest.replace(numbers=np.concatenate(faces).astype(np.int32)[forest.numbers])


def scenery_of(
    model: Source, is_shown: np.ndarray, trees: Callable[[Source, tuple[int, ...]], Forest] = trees_of_meshes
) -> Scenery:
    """Of the shapes in a mask, (variants * ngeom,). A geom with a distance function is seen by its mesh."""
    kind = np.where(is_shown, np.minimum(model.shapes("geom_type"), MESH), NOTHING)
    is_mesh, source = kind == MESH, np.maximum(model.shapes("geom_dataid"), 0)
    meshes = np.unique(source[is_mesh])
    geoms = np.flatnonzero((kind != NOTHING).reshape(model.nvariant, model.ngeom).any(0))
    grids = np.column_stack([model.hfield_adr, model.hfield_ncol - 1, model.hfield_nrow - 1])
    is_used = np.isin(np.arange(len(grids)), source[kind == HFIELD])  # an old file knows only those

    def by_variant(values: np.ndarray, dtype: type = np.int32) -> np.ndarray:
        return values.reshape(model.nvariant, model.ngeom, *values.shape[1:])[:, geoms].astype(dtype)

    return Scenery(
        geoms=tuple(geoms.tolist()),
        kinds=tuple(np.unique(by_variant(kind)).tolist()),
        kind=by_variant(kind),
        source=by_variant(np.where(is_mesh, np.searchsorted(meshes, source), source * (kind == HFIELD))),
        label=by_variant(np.arange(len(kind))),
        unit_size=by_variant(np.where(is_mesh[:, None], model.shapes("geom_size"), 1), float),
        grids=np.where(is_used[:, None], grids, 0).astype(np.int32),
        meshes=trees(model, tuple(meshes.tolist())) if len(meshes) else None,
    )

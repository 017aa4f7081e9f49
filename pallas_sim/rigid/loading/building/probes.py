"""The shapes that sensors look at: those of distances and enclosures, and the volumes of sites."""

import dataclasses
import itertools
from typing import Any

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from pallas_sim.rigid.loading.building.common import spans_of
from pallas_sim.rigid.loading.building.hulls import build_hulls
from pallas_sim.rigid.loading.building.pairs import by_shapes
from pallas_sim.rigid.loading.building.shapes import shape_tables
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import BOX, MESH, MeshSites, Pairs, Probes, table

DISTANCES = ("geomdist", "geomnormal", "geomfromto")


def geoms_in(model: Source, kind: str, index: int) -> range:
    """Those of a geom, a body or its subtree ("xbody"), or else all. Geoms come in their bodies' order."""
    if kind == "geom":
        return range(index, index + 1)
    if kind not in ("body", "xbody"):
        return range(model.ngeom)
    end = index + 1
    while kind == "xbody" and end < model.nbody and model.body_parentid[end] >= index:
        end += 1
    return range(*np.searchsorted(model.geom_bodyid, [index, end]))


def probed(model: Source, sensor: int) -> tuple[range, range]:
    """The shapes on a sensor's two sides, as `Probes` counts them."""

    def side(kind: str, index: int) -> range:
        if kind != "site":
            return geoms_in(model, kind, index)
        return range(model.ngeom + index, model.ngeom + index + 1)

    first = side(model.sensor_objtype[sensor], model.sensor_objid[sensor])
    return first, side(model.sensor_reftype[sensor], model.sensor_refid[sensor])


def _sites_as_geoms(model: Source) -> Source:
    """The model with a geom for each site, after its own."""
    known = {
        "geom_type": model.site_type,
        "geom_bodyid": model.site_bodyid,
        "geom_dataid": model.site_dataid,
        "geom_size": model.site_size,
        "geom_rbound": np.linalg.norm(model.site_size, axis=1),
    }

    def extended(name: str, values: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [values, known.get(name, np.zeros((model.nsite, *values.shape[1:]), values.dtype))]
        )

    rows: dict[str, Any] = {name: extended(name, getattr(model, name)) for name in model.rows_of("ngeom")}
    varied = {name: np.stack([extended(name, x) for x in values]) for name, values in model.varied.items()}
    return dataclasses.replace(model, ngeom=model.ngeom + model.nsite, varied=varied, **rows)


def _probes(model: Source, whole: Source, tables: dict[str, object]) -> Probes:
    is_mesh = model.site_type == MESH
    offsets = np.tile([0.0, 0, 0, 1, 0, 0, 0], (model.nsite, 1))
    offsets[is_mesh] = np.hstack([model.mesh_pos, model.mesh_quat])[model.site_dataid[is_mesh]]
    shared = {
        "ngeom": whole.ngeom,
        "geom_type": table(whole.geom_type),
        "geom_bodyid": table(whole.geom_bodyid),
    }
    return Probes(site_offsets=table(offsets, float), topology=shared | tables)


def distance_probes(model: Source, sensors: np.ndarray) -> Probes:
    """Each pair is `explicit`, and names its sensor by the place in `sensors`."""
    rows = [
        (a, b, k) for k, sensor in enumerate(sensors) for a, b in itertools.product(*probed(model, sensor))
    ]

    def pairs_of(variant: Source) -> tuple[Pairs, ...]:
        groups = by_shapes(variant, *np.array(rows, int).reshape(-1, 3).T)
        # The closed form for boxes is made for contacts. It is not the distance between their corners.
        return tuple(group._replace(is_searched=group.shapes == (BOX, BOX)) for group in groups)

    whole = _sites_as_geoms(model)
    return _probes(model, whole, shape_tables(whole, pairs_of))


def enclosure_probes(model: Source, sensors: np.ndarray) -> Probes:
    whole = _sites_as_geoms(model)
    geoms = np.unique([geom for sensor in sensors for side in probed(model, sensor) for geom in side])
    shapes = np.add.outer(whole.ngeom * np.arange(whole.nvariant), geoms).ravel()
    tables = shape_tables(whole, lambda _: ()) | {"hulls": build_hulls(whole, shapes, always=True)}
    return _probes(model, whole, tables)


def mesh_sites(model: Source) -> MeshSites | None:
    if not np.any((model.site_type == MESH) & (model.site_dataid >= 0)):
        return None
    planes = [np.zeros((0, 4))] * model.nsite
    for site in np.flatnonzero(model.site_type == MESH):
        mesh = model.site_dataid[site]
        turn = Rotation.from_quat(np.roll(model.mesh_quat[mesh], -1))
        corners = turn.apply(model.vertices_of(mesh)) + model.mesh_pos[mesh]
        planes[site] = np.unique(ConvexHull(corners).equations, axis=0)
    return MeshSites(spans=spans_of([len(x) for x in planes]), planes=table(np.concatenate(planes), float))

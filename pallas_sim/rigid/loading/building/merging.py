"""One Source for several models whose geoms differ. Each different set of geoms becomes a variant of it."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from pallas_sim.rigid.loading.building.patterns import WRAP_SITE
from pallas_sim.rigid.model.appearance import appearance_of
from pallas_sim.rigid.model.paints import mesh_uv
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import ABSENT, HFIELD, MESH

_VARYING = [
    *(f"geom_{x}" for x in ("type", "dataid", "size", "rbound", "contype", "conaffinity", "rgba", "group")),
    *(f"geom_{x}" for x in ("finish", "texture", "texcube", "texrepeat", "texuniform")),
]
# A stack is seen as its first model is, but for its geoms.
_SETTING = (
    *("extent", "center", "fovy", "azimuth", "elevation", "headlight", "skybox", "textures", "mesh_uv"),
    *(f"cam_{x}" for x in ("fovy", "sensorsize", "intrinsic", "pos0", "poscom0", "mat0")),
    *("nlight", *Source.rows_of("nlight")),
)
_SHORTCUTS = ("body_simple", "dof_simplenum")  # which only hold if they do in all models
_RANGES = ("jnt_range", "tendon_range")
_IGNORED = {"name", "names", "nmat", "mat_rgba", "site_size", *_SHORTCUTS, *_RANGES, *_VARYING, *_SETTING}
# By a count: the kind of element that it counts.
_KINDS = {"njnt": "joint", "neq": "equality", "ncam": "camera", "nu": "actuator", "nv": "DoF"}
_CURES = {
    "jnt_limited": "; give the joint a range in all of them, however wide",
    "tendon_limited": "; give the tendon a range in all of them, however wide",
}


class Merged(NamedTuple):
    source: Source
    variants: list[int]  # of each model
    geoms: list[np.ndarray]  # for each model, (ngeom,) its own number for each geom, or -1 if it has none


def merged(models: dict[int, Source]) -> Merged:
    """The keys are places in the user's list. The k-th geoms of a body stand for each other."""
    models = _with_united_textures(models)
    (first_place, first), sources = next(iter(models.items())), list(models.values())
    for place, model in models.items():
        _require_equal({first_place: first, place: model}, ["nbody"])
    slots = _slots(sources)
    meshes, mesh_numbers = _united_meshes(sources)
    geoms = [np.full(slots.total, -1) for _ in sources]
    for present, places in zip(geoms, slots.places):
        present[places] = np.arange(len(places))
    rows = [_geom_rows(*each) for each in zip(sources, geoms, mesh_numbers)]
    owners = np.argmax(np.array(geoms) >= 0, axis=0)  # the first model that has each geom
    shared = {name: np.array([x[name] for x in rows])[owners, np.arange(slots.total)] for name in rows[0]}
    names = tuple(sources[k].names["geom"][geoms[k][slot]] for slot, k in enumerate(owners))

    aligned = {}
    for (place, model), own, present, places, numbers in zip(
        models.items(), rows, geoms, slots.places, mesh_numbers
    ):
        filled = {name: _where(present >= 0, own[name], shared[name]) for name in shared}
        links = _renumbered(model, places, numbers)
        changes: dict[str, Any] = (
            {"ngeom": slots.total, "names": model.names | {"geom": names}} | filled | meshes | links
        )
        aligned[place] = dataclasses.replace(model, **changes)
        _require_alike({first_place: aligned[first_place], place: aligned[place]})
        if ((present < 0) & (shared["geom_type"] <= HFIELD)).any():
            raise ValueError(f"systems[{place}] lacks a plane or a height field that another model has")

    varied, variants = _variants(list(aligned.values()), geoms)
    common: dict[str, Any] = {
        name: np.min([getattr(x, name) for x in sources], axis=0) for name in _SHORTCUTS
    }
    for name in _RANGES:
        common[name] = np.where(
            np.ptp([getattr(x, name) for x in sources], axis=0) == 0, getattr(first, name), np.nan
        )
    source = dataclasses.replace(aligned[first_place], varied=varied, **common)
    return Merged(source=source, variants=variants, geoms=geoms)


def _with_united_textures(models: dict[int, Source]) -> dict[int, Source]:
    """Each model with the textures of all, each of which is kept once."""
    known: dict[bytes, tuple[int, np.ndarray]] = {}

    def numbers(model: Source) -> np.ndarray:
        return np.array([*(known.setdefault(x.tobytes(), (len(known), x))[0] for x in model.textures), -1])

    own = [numbers(model) for model in models.values()]
    textures = tuple(texture for _, texture in known.values())
    return {
        place: dataclasses.replace(
            x, textures=textures, geom_texture=k[x.geom_texture], skybox=int(k[x.skybox])
        )
        for (place, x), k in zip(models.items(), own)
    }


def _where(mask: np.ndarray, chosen: Any, other: np.ndarray) -> np.ndarray:
    return np.where(mask.reshape(-1, *[1] * (other.ndim - 1)), chosen, other)


class _Slots(NamedTuple):
    total: int
    places: list[np.ndarray]  # of each model's geoms


def _slots(models: list[Source]) -> _Slots:
    """Each body gets room for the most geoms that it has in any model."""
    room = np.max([np.bincount(x.geom_bodyid, minlength=x.nbody) for x in models], axis=0)
    starts = np.cumsum(room) - room
    ranks = [np.arange(x.ngeom) - np.searchsorted(x.geom_bodyid, x.geom_bodyid) for x in models]
    return _Slots(total=int(room.sum()), places=[starts[x.geom_bodyid] + k for x, k in zip(models, ranks)])


def _mesh_parts(model: Source, mesh: int) -> dict[str, np.ndarray]:
    polygons = model.mesh_polyadr[mesh] + np.arange(model.mesh_polynum[mesh])
    lengths = model.mesh_polyvertnum[polygons]
    corners = np.repeat(model.mesh_polyvertadr[polygons] - np.cumsum(lengths) + lengths, lengths)
    uv = mesh_uv(model, mesh)
    return {
        "mesh_uv": np.full((model.mesh_facenum[mesh], 3, 2), np.nan, np.float32) if uv is None else uv,
        "mesh_vert": model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]],
        "mesh_face": model.mesh_face[model.mesh_faceadr[mesh] :][: model.mesh_facenum[mesh]],
        "mesh_polynormal": model.mesh_polynormal[polygons],
        "mesh_polyvertnum": lengths,
        "mesh_polyvert": model.mesh_polyvert[corners + np.arange(len(corners))],
        "mesh_pos": model.mesh_pos[mesh : mesh + 1],
        "mesh_quat": model.mesh_quat[mesh : mesh + 1],
    }


def _united_meshes(models: list[Source]) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The fields for all meshes, each kept once; and each model's numbers for them, followed by -1."""
    known: dict[tuple[bytes, ...], tuple[int, dict[str, np.ndarray]]] = {}

    def number(parts: dict[str, np.ndarray]) -> int:
        return known.setdefault(tuple(x.tobytes() for x in parts.values()), (len(known), parts))[0]

    numbers = [np.array([*(number(_mesh_parts(x, k)) for k in range(x.nmesh)), -1]) for x in models]
    meshes = [parts for _, parts in known.values()]
    if not meshes:
        return {}, numbers
    fields: dict[str, Any] = {name: np.concatenate([parts[name] for parts in meshes]) for name in meshes[0]}
    for what, rows in (("vert", "mesh_vert"), ("face", "mesh_face"), ("poly", "mesh_polynormal")):
        fields[f"mesh_{what}num"] = np.array([len(parts[rows]) for parts in meshes])
    for what in ("vert", "face", "poly", "polyvert"):
        counts = fields[f"mesh_{what}num"]
        fields |= {f"mesh_{what}adr": np.cumsum(counts) - counts, f"nmesh{what}": int(counts.sum())}
    if np.isnan(fields["mesh_uv"]).all():
        fields["mesh_uv"] = None
    return fields | {"nmesh": len(meshes)}, numbers


def _geom_rows(model: Source, geoms: np.ndarray, mesh_numbers: np.ndarray) -> dict[str, np.ndarray]:
    """The fields of the geoms, in their new places. Materials give way to the colours that they stand for."""
    rows = {name: getattr(model, name) for name in model.rows_of("ngeom")}
    is_mesh = model.geom_type == MESH
    rows["geom_dataid"] = np.where(
        is_mesh, mesh_numbers[np.where(is_mesh, model.geom_dataid, -1)], model.geom_dataid
    )
    rows["geom_rgba"], rows["geom_matid"] = appearance_of(model).geom_rgba, np.full(model.ngeom, -1)
    has_material = model.geom_matid >= 0
    rows["geom_rgba"][has_material, 3] = model.mat_rgba[model.geom_matid[has_material], 3]  # which rays go by
    return {
        name: np.concatenate([x, np.zeros((1, *x.shape[1:]), x.dtype)])[geoms] for name, x in rows.items()
    }


def _renumbered(model: Source, places: np.ndarray, mesh_numbers: np.ndarray) -> dict[str, Any]:
    """The fields that name geoms or meshes."""

    def moved(ids: np.ndarray, is_geom: np.ndarray, is_mesh: np.ndarray | bool = False) -> np.ndarray:
        ids, is_mesh = np.array(ids), np.broadcast_to(is_mesh, ids.shape)
        ids[is_geom], ids[is_mesh] = places[ids[is_geom]], mesh_numbers[ids[is_mesh]]
        return ids

    return {
        "pair_geom1": places[model.pair_geom1],
        "pair_geom2": places[model.pair_geom2],
        "allowed_pairs": None if model.allowed_pairs is None else places[model.allowed_pairs],
        "site_dataid": mesh_numbers[model.site_dataid],
        "wrap_objid": moved(model.wrap_objid, model.wrap_type > WRAP_SITE),
        "sensor_objid": moved(
            model.sensor_objid, model.sensor_objtype == "geom", model.sensor_objtype == "mesh"
        ),
        "sensor_refid": moved(model.sensor_refid, model.sensor_reftype == "geom"),
    }


def _variants(models: list[Source], geoms: list[np.ndarray]) -> tuple[dict[str, np.ndarray], list[int]]:
    """`Source.varied`, and each model's row in it."""
    known: dict[tuple[bytes, ...], tuple[int, dict[str, np.ndarray]]] = {}
    variants = []
    for model, own in zip(models, geoms):
        rows = {name: getattr(model, name) for name in _VARYING}
        for name in ("geom_size", "geom_rbound"):  # only a mesh's matter; the leaves have the others
            rows[name] = _where(model.geom_type == MESH, rows[name], getattr(models[0], name))
        for name, nothing in (
            ("geom_type", ABSENT),
            ("geom_contype", 0),
            ("geom_conaffinity", 0),
            ("geom_rgba", 0),
        ):
            rows[name] = _where(own < 0, nothing, rows[name])
        variants.append(known.setdefault(tuple(x.tobytes() for x in rows.values()), (len(known), rows))[0])
    stacked = {name: np.array([rows[name] for _, rows in known.values()]) for name in _VARYING}
    return {name: x for name, x in stacked.items() if (x != x[:1]).any()}, variants


def _require_alike(two: dict[int, Source]) -> None:
    fields = [field.name for field in dataclasses.fields(Source) if field.name not in _IGNORED]
    _require_equal(two, fields)
    (a, *others) = two.values()
    is_ground = np.any([x.geom_type <= HFIELD for x in two.values()], axis=0)
    for b in others:
        differs = is_ground & ((a.geom_type != b.geom_type) | (a.geom_dataid != b.geom_dataid))
        if differs.any():
            raise ValueError(
                f"{_both(two)} differ in {_element(a, 'ngeom', int(differs.argmax()))}: a plane or a height "
                "field must be one in all of them. For level ground in some, use a height field of zeros"
            )


def _require_equal(two: dict[int, Source], names: list[str]) -> None:
    a, b = (list(two.values()) * 2)[:2]
    counts = {field.name: field.metadata.get("count", "") for field in dataclasses.fields(Source)}
    for name in names:
        x, y = getattr(a, name), getattr(b, name)
        if x is y or np.array_equal(x, y):
            continue
        where = ""
        if counts[name]:
            k = int((x != y).reshape(len(x), -1).any(axis=1).argmax())
            x, y, where = x[k].tolist(), y[k].tolist(), f" of {_element(a, counts[name], k)}"
        values = "" if isinstance(x, np.ndarray) or isinstance(y, np.ndarray) else f", {x!r} and {y!r}"
        cure = _CURES.get(
            name, "; only physical numbers and the shapes and collision masks of geoms may differ"
        )
        raise ValueError(f"{_both(two)} differ in {name}{where}{values}{cure}")


def _both(two: dict[int, Source]) -> str:
    return " and ".join(f"systems[{place}]" for place in two)


def _element(model: Source, count: str, k: int) -> str:
    kind = _KINDS.get(count, count[1:])
    name = model.names[kind][k] if k < len(model.names.get(kind, ())) else ""
    return f"{kind} {name!r}" if name else f"{kind} {k}"

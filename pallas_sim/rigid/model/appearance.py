"""How a model looks, which a System carries for `ps.show`."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Appearance:
    """No step reads it, so all are equal: other colours compile nothing."""

    name: str
    geom_rgba: np.ndarray  # (ngeom, 4), the material's if the geom has no colour of its own
    geom_group: np.ndarray  # (ngeom,)
    geom_dataid: np.ndarray  # (ngeom,) which mesh
    geom_size: np.ndarray  # (ngeom, 3) as loaded; a mesh is stretched as much as its size is changed
    mesh_spans: np.ndarray  # (nmesh, 4): the first vertex and their number, then the same for faces
    mesh_vert: np.ndarray  # (n, 3) in the geom's frame
    mesh_face: np.ndarray  # (n, 3) counted from the mesh's first vertex

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Appearance)

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "Appearance(...)"

    def _cache_key(self) -> bytes:
        return b""


def appearance_of(model: Any) -> Appearance:
    rgba = np.array(model.geom_rgba)
    from_material = (model.geom_matid >= 0) & (rgba == (0.5, 0.5, 0.5, 1)).all(1)
    rgba[from_material] = model.mat_rgba[model.geom_matid[from_material]]
    spans = np.stack([model.mesh_vertadr, model.mesh_vertnum, model.mesh_faceadr, model.mesh_facenum], 1)
    copied = ("geom_group", "geom_dataid", "geom_size", "mesh_vert", "mesh_face")
    return Appearance(
        name=model.names.partition(b"\0")[0].decode(errors="replace"),
        geom_rgba=rgba,
        mesh_spans=spans,
        **{name: np.array(getattr(model, name)) for name in copied},
    )

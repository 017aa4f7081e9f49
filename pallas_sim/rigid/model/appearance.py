"""How a model looks, for `ps.show`."""

from typing import NamedTuple

import numpy as np

from pallas_sim.rigid.model.source import Source

_NO_COLOR = (0.5, 0.5, 0.5, 1)  # MuJoCo's default, which gives way to a material


class Appearance(NamedTuple):
    name: str
    geom_type: np.ndarray  # (ngeom,)
    geom_rgba: np.ndarray  # (ngeom, 4), the material's if the geom has no colour of its own
    geom_group: np.ndarray  # (ngeom,)
    geom_dataid: np.ndarray  # (ngeom,) which mesh
    geom_size: np.ndarray  # (ngeom, 3) as loaded; a mesh is stretched as much as its size is changed
    mesh_spans: np.ndarray  # (nmesh, 4): the first vertex and their number, then the same for faces
    mesh_vert: np.ndarray  # (n, 3) in the geom's frame
    mesh_face: np.ndarray  # (n, 3) counted from the mesh's first vertex


def appearance_of(source: Source) -> Appearance:
    rgba = np.array(source.geom_rgba)
    from_material = (source.geom_matid >= 0) & (rgba == _NO_COLOR).all(axis=1)
    rgba[from_material] = source.mat_rgba[source.geom_matid[from_material]]
    spans = [source.mesh_vertadr, source.mesh_vertnum, source.mesh_faceadr, source.mesh_facenum]
    return Appearance(
        name=source.name,
        geom_type=source.geom_type,
        geom_rgba=rgba,
        geom_group=source.geom_group,
        geom_dataid=source.geom_dataid,
        geom_size=source.geom_size,
        mesh_spans=np.column_stack(spans),
        mesh_vert=source.mesh_vert,
        mesh_face=source.mesh_face,
    )

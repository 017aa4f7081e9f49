"""The one reader of mesh files, for the walls of grains and the shapes of robots."""

import os
import pathlib
from collections.abc import Callable

import numpy as np

from pallas_sim.files import as_path
from pallas_sim.geometry.meshes.collada import read_collada
from pallas_sim.geometry.meshes.gltf import read_gltf
from pallas_sim.geometry.meshes.mesh import Mesh, Part, joined
from pallas_sim.geometry.meshes.obj import read_obj
from pallas_sim.geometry.meshes.polygon_lists import read_off, read_ply
from pallas_sim.geometry.meshes.stl import read_stl
from pallas_sim.io.table import BadLine

_READERS: dict[str, Callable[[pathlib.Path], list[Part]]] = {
    "stl": read_stl,
    "obj": read_obj,
    "dae": read_collada,
    "ply": read_ply,
    "off": read_off,
    "glb": read_gltf,
    "gltf": read_gltf,
}
_Y_TO_Z = np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]])


def read_surface(path: str | os.PathLike[str], gltf_up: str = "y") -> Mesh:
    """All the triangles of a file, with equal vertices merged."""
    return joined([part.mesh for part in read_parts(path, gltf_up)])


def read_parts(path: str | os.PathLike[str], gltf_up: str = "y", skip_edges: bool = False) -> list[Part]:
    """The triangles of a file, in its order and with their colours.

    Damage that would leave a hole is refused. A fault in the appearance costs only the colour.
    `gltf_up` is the axis of a glTF file that is turned to +z. `skip_edges` lets an OBJ file have faces of
    two corners, for callers that take a hull and so cannot be harmed by a hole.
    """
    check_gltf_up(gltf_up)
    file = as_path(path)
    kind = file.suffix[1:].lower()
    if kind not in _READERS:
        raise ValueError(f"{file}: a mesh must be in one of the formats {', '.join(_READERS).upper()}")
    try:
        parts = read_obj(file, skip_edges) if kind == "obj" else _READERS[kind](file)
    except BadLine as error:
        raise ValueError(f"{file}, line {error.number}: {error}") from None
    except ValueError as error:
        raise ValueError(str(error) if str(file) in str(error) else f"{file}: {error}") from None
    parts = [part for part in parts if part.mesh.area > 0]
    if not parts:
        raise ValueError(f"{file}: there are no triangles; export the surface as a mesh of faces")
    if kind in ("glb", "gltf") and gltf_up == "y":
        return [Part(part.mesh.transformed(_Y_TO_Z), part.color) for part in parts]
    return parts


def check_gltf_up(axis: object) -> None:
    if not isinstance(axis, str) or axis not in ("y", "z"):
        raise ValueError(
            f'gltf_up is {axis!r}; choose "y", as the format says, or "z" for files that ignore it'
        )

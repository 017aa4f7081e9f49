"""glTF files, text or binary, read by trimesh."""

import io
import json
import pathlib
from typing import Any

import numpy as np

from pallas_sim.geometry.meshes.mesh import Color, Part, from_polygons
from pallas_sim.io.text import open_text

_TRIANGLE_FAN = 6  # a primitive's mode
_JSON_START = 20  # bytes into a binary file, after the JSON's length and a type of four bytes each


def read_gltf(path: pathlib.Path) -> list[Part]:
    content = path.read_bytes()
    if is_binary := content.startswith(b"glTF"):
        length = int.from_bytes(content[_JSON_START - 8 : _JSON_START - 4], "little")
        header = content[_JSON_START:][:length]
    else:
        with open_text(path) as file:
            header = content = file.read().encode()
    try:
        _refuse_what_would_be_skipped(json.loads(header))
        scene = _load_scene(content, "glb" if is_binary else "gltf", path)
    except Exception as error:  # trimesh raises whatever a broken file happens to cause
        raise ValueError(f"it cannot be read as glTF: {error!r}") from None

    parts = []
    for node in scene.graph.nodes_geometry:
        transform, name = scene.graph[node]
        found = scene.geometry[name]
        if not len(getattr(found, "faces", ())):
            continue
        if not np.any(found.vertices):  # trimesh's stand-in for what it cannot decompress
            raise ValueError(f"the vertices of {name!r} cannot be read; export it without compression")
        mesh = from_polygons(found.vertices, np.ravel(found.faces), np.full(len(found.faces), 3))
        parts.append(Part(mesh.transformed(transform), _color(found.visual)))
    return parts


def _refuse_what_would_be_skipped(header: dict[str, Any]) -> None:
    for mesh in header.get("meshes", []):
        for primitive in mesh["primitives"]:
            positions = header["accessors"][primitive["attributes"]["POSITION"]]
            if primitive.get("mode") == _TRIANGLE_FAN or "sparse" in positions or positions.get("normalized"):
                raise ValueError(
                    "fans, and sparse or quantised vertices, are not read; export plain triangles"
                )


def _load_scene(content: bytes, kind: str, path: pathlib.Path) -> Any:
    import trimesh  # takes half a second

    options: dict[str, Any] = {"resolver": trimesh.resolvers.FilePathResolver(str(path)), "process": False}
    try:
        return trimesh.load_scene(io.BytesIO(content), kind, **options)
    except Exception:  # the fault may be in a material alone
        return trimesh.load_scene(io.BytesIO(content), kind, skip_materials=True, **options)


def _color(visual: Any) -> Color:
    color = getattr(getattr(visual, "material", None), "baseColorFactor", None)
    return None if color is None else (*(np.asarray(color[:3]) / 255).tolist(), 1.0)

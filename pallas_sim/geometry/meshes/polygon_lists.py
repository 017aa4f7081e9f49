"""PLY and OFF files, each of which is a counted list of vertices and one of polygons."""

import io
import pathlib
import re

import numpy as np

from pallas_sim.geometry.meshes.mesh import Part, from_polygons
from pallas_sim.io.text import open_text


def read_ply(path: pathlib.Path) -> list[Part]:
    from trimesh.exchange.ply import load_ply  # takes half a second

    content = path.read_bytes()
    if b"format binary" not in content[:1024]:
        with open_text(path) as file:
            content = "".join(line for line in file if line.strip()).encode()
    try:
        with np.errstate(all="ignore"):  # what overflows is refused below
            loaded = load_ply(io.BytesIO(content), fix_texture=False, skip_materials=True)
        elements = loaded["metadata"]["_ply_raw"]  # its own faces are already cut into fans
        if "faces" not in loaded:
            return []
        polygons = _ply_polygons(elements["face"]["data"])
    except Exception as error:  # trimesh raises whatever a broken file happens to cause
        raise ValueError(
            f"it is not a valid PLY file ({error!r}); if it is whole, export it as text or as triangles"
        ) from None
    if len(polygons) != elements["face"]["length"] or min(map(len, polygons)) < 3:
        raise ValueError(
            f"the header says {elements['face']['length']} faces, but fewer follow; copy it again"
        )
    counts = np.array([len(polygon) for polygon in polygons])
    return [Part(from_polygons(loaded["vertices"], np.concatenate(polygons), counts))]


def _ply_polygons(columns: np.ndarray | dict[str, np.ndarray]) -> list[np.ndarray]:
    """trimesh gives a dict for a text file. For a binary one it gives records of a count and a list."""
    names = list(columns if isinstance(columns, dict) else columns.dtype.names or ())
    name = next((name for name in names if name in ("vertex_indices", "vertex_index")), names[0])
    polygons = columns[name] if isinstance(columns, dict) else columns[name]["f1"]
    return list(polygons if polygons.dtype == object else np.atleast_2d(polygons))


def read_off(path: pathlib.Path) -> list[Part]:
    with open_text(path) as file:
        text = re.sub("#.*", "", file.read())
    rows = [line.split() for line in text.partition("OFF")[2].splitlines() if line.strip()]
    try:
        vertex_count, face_count = map(int, rows[0][:2])
        vertices = np.array([row[:3] for row in rows[1:][:vertex_count]], float).reshape(vertex_count, 3)
        faces = rows[1 + vertex_count :]
        counts = np.array([row[0] for row in faces], int)
        # A colour may follow the corners.
        corners = np.array([k for row, count in zip(faces, counts) for k in row[1:][:count]], int)
    except (ValueError, IndexError, OverflowError) as error:
        raise ValueError(f"it is not a valid OFF file ({error})") from None
    if len(faces) != face_count:
        raise ValueError(f"the header says {face_count} faces, but {len(faces)} follow; copy it again")
    return [Part(from_polygons(vertices, corners, counts))]

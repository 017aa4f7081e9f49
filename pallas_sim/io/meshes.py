"""Triangles from STL and OBJ files. trimesh forgives damage that would leave holes, so it is checked for."""

import io
import os
import pathlib
import re
import struct
from collections.abc import Iterator

import numpy as np

from pallas_sim.io.table import BadLine, content, fields_of, located, quote
from pallas_sim.io.text import open_text

_NUMBER = r" [-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_POINT = re.compile(rf"vertex({_NUMBER}){{3}}|v({_NUMBER}){{3,7}}", re.ASCII)
_CORNER = re.compile(r"-?\d{1,10}(/.*)?", re.ASCII)


def read(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray]:
    """The vertices (m, 3) and the triangles (k, 3) of a file, with equal vertices merged."""
    import trimesh  # takes half a second

    kind = pathlib.Path(path).suffix.lower().lstrip(".")
    if kind not in ("stl", "obj"):
        raise ValueError(f"{path}: a mesh must be an .stl or .obj file; export it as one of those")
    with located(path):
        source = _binary_stl(path) if kind == "stl" else None
        if source is None:
            with open_text(path) as file:
                lines = ((number, fields_of(text.lower())) for number, text in content(file))
                source = "\n".join((_stl if kind == "stl" else _obj)(lines)).encode()
        mesh = trimesh.load_mesh(io.BytesIO(source), kind, process=False)
        if not len(mesh.faces):
            raise BadLine(0, "there are no triangles; export the surface as a mesh of faces")
        corners = np.asarray(mesh.vertices, float)[np.asarray(mesh.faces)].reshape(-1, 3)
        if not np.isfinite(corners).all():
            raise BadLine(0, "a vertex is not finite; repair the mesh and export it again")
    vertices, index = np.unique(corners, axis=0, return_inverse=True)
    return vertices, index.reshape(-1, 3)


def _binary_stl(path: str | os.PathLike[str]) -> bytes | None:
    """The content, unless it is text. Many binary files begin with "solid" too, so their length decides."""
    source = pathlib.Path(path).expanduser().read_bytes()
    count = struct.unpack("<I", source[80:84])[0] if len(source) >= 84 else -1
    if 0 <= len(source) - (84 + 50 * count) < 50 and count >= 0:
        return source[: 84 + 50 * count]
    if count >= 0 and 0 in source[:512] and b"facet" not in source[:2048].replace(b"\0", b"").lower():
        raise BadLine(
            0,
            f"the header says {count} triangles, but {(len(source) - 84) // 50} follow; copy it again",
        )
    return None


def _point(number: int, fields: list[str]) -> str:
    if not _POINT.fullmatch(text := " ".join(fields)):
        raise BadLine(number, f"cannot read {quote(text)}; a vertex has three numbers like -1.5 or 2e-3")
    return " ".join(fields[:4])


def _stl(lines: Iterator[tuple[int, list[str]]]) -> Iterator[str]:
    """The geometry alone, in its plainest spelling."""
    corners, number, fields = 0, 0, ["endsolid"]
    yield "solid"
    for number, fields in lines:
        if fields[0] == "vertex":
            corners += 1
            yield _point(number, fields)
        elif fields[0] == "endloop":
            if corners != 3:
                raise BadLine(number, f"this facet has {corners} vertices but needs 3; export the mesh again")
            corners = 0
    if corners or (fields[0] != "endsolid" and fields[:2] != ["end", "solid"]):
        raise BadLine(number, "the file ends before `endsolid`; copy it again if it is cut short")
    yield "endsolid"


def _obj(lines: Iterator[tuple[int, list[str]]]) -> Iterator[str]:
    """The same. Negative indices count back from the vertices so far."""
    count, highest = 0, (0, 0)
    for number, fields in lines:
        while fields[-1].endswith("\\"):
            fields = [*fields[:-1], *fields[-1][:-1].split(), *next(lines, (0, ["?"]))[1]]
        if fields[0] == "v":
            count += 1
            yield _point(number, fields)
        elif fields[0] == "f":
            given = [int(field.partition("/")[0]) if _CORNER.fullmatch(field) else 0 for field in fields[1:]]
            corners = [k + count + 1 if k < 0 else k for k in given]
            if len(corners) < 3 or min(corners) < 1:
                raise BadLine(number, f"{quote(' '.join(fields))} must list three or more vertices, from 1")
            highest = max(highest, (max(corners), number))
            yield f"f {' '.join(map(str, corners))}"
    if highest[0] > count:
        raise BadLine(highest[1], f"a face uses vertex {highest[0]} of {count}; export the mesh again")

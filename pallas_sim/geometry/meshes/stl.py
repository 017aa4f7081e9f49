"""STL files, binary or text. Libraries forgive damage that leaves holes, so they are read here."""

import pathlib
import re

import numpy as np

from pallas_sim.geometry.meshes.mesh import Part, from_polygons
from pallas_sim.io.table import BadLine, quote
from pallas_sim.io.text import open_text

_HEADER = 84  # bytes, of which the last four count the triangles
_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])
_NAMES_AND_COMMENTS = re.compile(r"(?<=solid).*|#.*")
_STATEMENT = re.compile(r"vertex((?:[ \t]+(?!vertex|end)\S+)*)|endloop")


def read_stl(path: pathlib.Path) -> list[Part]:
    points = _binary_corners(path.read_bytes())
    if points is None:
        with open_text(path) as file:
            points = _text_corners(file.read())
    return [Part(from_polygons(points, np.arange(len(points)), np.full(len(points) // 3, 3)))]


def _binary_corners(content: bytes) -> np.ndarray | None:
    """None if the content is text. Many binary files begin with "solid" too, so their length decides."""
    if len(content) < _HEADER:
        return None
    count = int.from_bytes(content[_HEADER - 4 : _HEADER], "little")
    end = _HEADER + count * _TRIANGLE.itemsize
    if len(content) >= end and len(content[end:].rstrip(b"\0")) < _TRIANGLE.itemsize:
        return np.frombuffer(content, _TRIANGLE, count, _HEADER)["corners"].reshape(-1, 3)
    if 0 in content[:512] and b"facet" not in content[:2048].replace(b"\0", b"").lower():
        found = (len(content) - _HEADER) // _TRIANGLE.itemsize
        raise ValueError(
            f"the header says {count} triangles, but {found} follow, "
            "so the file is cut short or miscounts them; copy or export it again"
        )
    return None


def _text_corners(text: str) -> np.ndarray:
    text = _NAMES_AND_COMMENTS.sub("", text.lower()).rstrip()

    def error(position: int, problem: str) -> BadLine:
        return BadLine(text.count("\n", 0, position) + 1, problem)

    points: list[tuple[float, float, float]] = []
    closed = 0  # the points of whole facets
    for statement in _STATEMENT.finditer(text):
        if statement[0] == "endloop":
            if (count := len(points) - closed) != 3:
                problem = f"this facet has {count} vertices but needs 3; export the mesh again"
                raise error(statement.start(), problem)
            closed += 3
            continue
        try:
            x, y, z = map(float, statement[1].split())
        except ValueError:
            problem = f"cannot read {quote(statement[0])}; a vertex has three numbers like -1.5 or 2e-3"
            raise error(statement.start(), problem) from None
        points.append((x, y, z))
    if points and (closed < len(points) or not re.search(r"end\s*solid", text[text.rfind("endloop") :])):
        raise error(len(text), "the file ends before `endsolid`; copy it again if it is cut short")
    return np.reshape(points, (-1, 3))

"""Wavefront OBJ files. Libraries cut their polygons into fans and forgive damage, so they are read here."""

import contextlib
import dataclasses
import pathlib
from collections.abc import Iterable, Iterator

import numpy as np

from pallas_sim.geometry.meshes.mesh import Color, Part, from_polygons
from pallas_sim.io.table import BadLine, quote
from pallas_sim.io.text import open_text


@dataclasses.dataclass
class _Group:
    """The faces from one `usemtl` to the next."""

    material: str | None
    corners: list[int] = dataclasses.field(default_factory=list)
    counts: list[int] = dataclasses.field(default_factory=list)


def read_obj(path: pathlib.Path, skip_edges: bool = False) -> list[Part]:
    """Old exporters write a loose edge as a face of two corners, which is also what damage may leave."""
    points: list[list[float]] = []
    groups = [_Group(material=None)]
    colors: dict[str | None, Color] = {}
    highest, highest_line = -1, 0  # a face may come before its vertices
    with open_text(path) as file:
        for number, keyword, rest in _statements(file):
            if keyword == "v":
                points.append(_point(number, rest))
            elif keyword == "f":
                corners = _corners(number, rest, len(points), fewest=2 if skip_edges else 3)
                groups[-1].corners += corners
                groups[-1].counts.append(len(corners))
                if max(corners) > highest:
                    highest, highest_line = max(corners), number
            elif keyword == "usemtl":
                groups.append(_Group(material=rest))
            elif keyword == "mtllib":
                colors |= _colors(path.parent / rest.replace("\\", "/"))
            elif keyword == "surf":
                raise BadLine(number, "a free-form surface is not read; export it as polygons")
    if highest >= len(points):
        raise BadLine(
            highest_line, f"a face uses vertex {highest + 1} of {len(points)}; export the mesh again"
        )
    vertices = np.reshape(points, (-1, 3))
    return [
        Part(from_polygons(vertices, np.array(x.corners), np.array(x.counts)), colors.get(x.material))
        for x in groups
    ]


def _statements(lines: Iterable[str]) -> Iterator[tuple[int, str, str]]:
    """The line's number, its keyword, and the rest. A backslash continues a line."""
    start = ""
    for number, line in enumerate(lines, 1):
        text, start = start + line.strip(), ""
        if text.endswith("\\") and "#" not in text:
            start = text[:-1] + " "
        elif words := text.split(maxsplit=1):
            yield number, words[0].lower(), "".join(words[1:])
    if start:
        raise BadLine(number, "the file ends in the middle of a statement; copy it again")


def _point(number: int, text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        values = [float(field) for field in text.partition("#")[0].split()]
        if 3 <= len(values) <= 7:  # a weight or a colour may follow
            return values[:3]
    raise BadLine(number, f"cannot read {quote('v ' + text)}; a vertex has three numbers like -1.5 or 2e-3")


def _corners(number: int, text: str, vertices_so_far: int, fewest: int) -> list[int]:
    """From 0. The file counts from 1, or back from the latest vertex."""
    with contextlib.suppress(ValueError):
        given = [int(field.partition("/")[0]) for field in text.partition("#")[0].split()]
        corners = [k + vertices_so_far if k < 0 else k - 1 for k in given]
        if len(corners) >= fewest and min(corners) >= 0:
            return corners
    raise BadLine(number, f"{quote('f ' + text)} must list three or more vertices, from 1")


def _colors(library: pathlib.Path) -> dict[str | None, Color]:
    """The diffuse colour of each material, as far as the library can be read."""
    colors: dict[str | None, Color] = {}
    if library.suffix.lower() != ".mtl":
        return colors
    name = ""
    with contextlib.suppress(OSError, ValueError), open_text(library) as file:
        for number, keyword, rest in _statements(file):
            if keyword == "newmtl":
                name = rest
            elif keyword == "kd":
                colors[name] = (*_point(number, rest), 1.0)
    return colors

"""VTK files for ParaView: a .vtu holds one frame, and a .pvd lists those of a time series."""

import pathlib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from pallas_sim.files import drafting
from pallas_sim.io.records import ParticleData


class Surface(NamedTuple):
    vertices: np.ndarray  # (m, 3)
    faces: np.ndarray  # triangles or segments
    by_face: Mapping[str, np.ndarray]


def _save(
    path: pathlib.Path,
    points: np.ndarray,
    cells: np.ndarray,
    by_cell: Mapping[str, np.ndarray],
    /,
    **arrays: np.ndarray,
) -> None:
    import meshio  # takes a third of a second

    kind = ("vertex", "line", "triangle")[cells.shape[1] - 1]
    with drafting(path, durable=False) as draft:
        cell_data = {name: [values] for name, values in by_cell.items()}
        meshio.Mesh(points, [(kind, cells)], arrays, cell_data).write(draft, file_format="vtu")


def write_frame(path: pathlib.Path, data: ParticleData) -> None:
    arrays = {"id": data.ID, "type": data.kind, "radius": data.rad, "mass": data.mass}
    arrays |= {"velocity": data.v, "omega": data.omega, **data.extra}
    given = {name: values for name, values in arrays.items() if values is not None}
    _save(path, data.r, np.arange(len(data.r), dtype=np.int32)[:, None], {}, **given)


def _entries(path: pathlib.Path) -> list[ElementTree.Element]:
    try:
        return ElementTree.parse(path).findall("Collection/DataSet")
    except ElementTree.ParseError as error:
        raise ValueError(f"{path} is not a ParaView collection ({error}); write to another name") from None


def _list(path: pathlib.Path, entries: Sequence[ElementTree.Element]) -> None:
    root = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    ElementTree.SubElement(root, "Collection").extend(entries)
    ElementTree.indent(root)
    with drafting(path, durable=False) as draft:
        ElementTree.ElementTree(root).write(draft, "utf-8", xml_declaration=True)


def write_series(
    path: pathlib.Path, data: ParticleData, surfaces: Sequence[Surface | None], append: bool
) -> None:
    """The list is replaced last, and at one stroke, so that a viewer may open it at any moment.

    A surface that is None is missing from this frame, and the others keep their numbers.
    """
    entries, folder = _entries(path) if append else [], path.with_name(f"{path.stem}_frames")
    index = sum(entry.get("part", "0") == "0" for entry in entries)
    time = next(x for x in (data.time, data.step, index) if x is not None)
    folder.mkdir(exist_ok=True)
    for part, surface in [(0, None), *((k, x) for k, x in enumerate(surfaces, 1) if x)]:
        name = f"mesh{part}" if part else "grains"
        file = folder / f"{name}_{index:06d}_step{data.step or 0}.vtu"
        _save(file, *surface) if surface else write_frame(file, data)
        attributes = {
            "timestep": str(time),
            "part": str(part),
            "name": name,
            "file": f"{folder.name}/{file.name}",
        }
        entries.append(ElementTree.Element("DataSet", attributes))
    _list(path, entries)


def rewind(path: pathlib.Path, step: int) -> None:
    def is_early(entry: ElementTree.Element) -> bool:
        found = re.search(r"_step(\d+)\.vtu$", entry.get("file", ""))
        return not found or int(found[1]) <= step

    _list(path, list(filter(is_early, _entries(path))))

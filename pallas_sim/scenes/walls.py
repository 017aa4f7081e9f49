"""What a scene says of its boundaries beyond plain numbers: motions, free axes and the box's stress."""

import dataclasses
import re
from typing import Any

import numpy as np

from pallas_sim.geometry.walls.schedules import Formulas, Oscillation, Schedule, Trajectory
from pallas_sim.io.table import content, quote
from pallas_sim.io.text import open_text
from pallas_sim.scenes.sections import Section

_OSCILLATION = ("frequency", "amplitude", "angle", "phase")
_TABLE = ("times", "shift", "angle")
_ANGLES = ("angle_x", "angle_y", "angle_z")
_OTHER_NAMES = {"t": "time", "angle": "angle_z"}


def box_stress(section: Section, dim: int) -> Any:
    """TOML has no None, so a table names the axes if only some hold a stress."""
    if not isinstance(given := section.values.get("stress"), dict):
        return section.numbers("stress", None)
    if not set(given) <= set("xyz"[:dim]) or not all(type(x) in (int, float) for x in given.values()):
        raise section.wrong("stress", "a number, or one for some axes, as in { x = 1e5, y = 1e5 }")
    return [given.get(axis) for axis in "xyz"[:dim]]


def _free_axes(section: Section, dim: int) -> tuple[bool, ...] | None:
    if isinstance(given := section.values.get("free"), str) and given and set(given) <= set("xyz"[:dim]):
        return tuple(axis in given for axis in "xyz"[:dim])
    if given is None or (isinstance(given, list) and [type(x) for x in given] == [bool] * dim):
        return None if given is None else tuple(given)
    raise section.wrong("free", f"the names of axes, such as 'xy', or {dim} of true and false")


def _motions(section: Section, dim: int) -> tuple[Schedule, ...] | None:
    if (given := section.values.get("motion")) is None:
        return None
    tables = given if isinstance(given, list) else [given]
    if not tables or not all(isinstance(table, dict) for table in tables):
        raise section.wrong("motion", "a table, such as { frequency = 50, amplitude = [0, 0, 1e-3] }")
    return tuple(
        _motion(_Motion(section.path, section.lines, x, section.name, section.index), dim) for x in tables
    )


READERS = {"free": _free_axes, "motion": _motions}


@dataclasses.dataclass(frozen=True)
class _Motion(Section):
    """A table within a wall's."""

    @property
    def title(self) -> str:
        return "a wall's motion"

    def _line(self, key: str) -> int:
        return super()._line("motion")


def _motion(section: Section, dim: int) -> Schedule:
    section.allow(dict.fromkeys([*_OSCILLATION, *_TABLE, "file"]))
    if "file" in section:
        section.allow(["file"])
        return _read_table(section, dim)
    if any(key in section for key in ("frequency", "amplitude", "phase")):
        section.allow(_OSCILLATION)
        rest = {key: section.numbers(key) for key in _OSCILLATION[1:] if key in section}
        return Oscillation(section.positive("frequency"), **rest)
    if "times" in section:
        return Trajectory(**{key: section.numbers(key, None) for key in _TABLE})
    shift, angle = (_texts(section.values.get(key)) for key in ("shift", "angle"))
    if not any(
        isinstance(x, str) for value in section.values.values() for x in np.ravel(np.array(value, object))
    ):
        raise section.bad("motion", "motion needs a frequency, times, a file, or formulas of t in quotes")
    return Formulas(shift=shift, angle=angle)


def _texts(value: Any) -> Any:
    return None if value is None else tuple(map(str, value)) if isinstance(value, list) else str(value)


def _read_table(section: Section, dim: int) -> Trajectory:
    """From a file with the columns time, x, y, z, angle_x, angle_y and angle_z. Those left out are zero."""
    angles = _ANGLES if dim == 3 else _ANGLES[2:]
    columns = _columns(section, ["time", *"xyz"[:dim], *angles])
    times = columns["time"]

    def vectors(names: Any) -> np.ndarray:
        return np.stack([columns.get(name, np.zeros_like(times)) for name in names], 1)

    angle = vectors(angles)
    return Trajectory(times=times, shift=vectors("xyz"[:dim]), angle=angle if dim == 3 else angle[:, 0])


def _columns(section: Section, known: list[str]) -> dict[str, np.ndarray]:
    with open_text(path := section.file()) as file:
        heading, lines = file.readline(), list(content(file))
    names = [_OTHER_NAMES.get(name, name) for name in _fields(heading.lower().lstrip("#"))]
    if "time" not in names or not set(names) <= set(known) or not 1 < len(set(names)) == len(names):
        rule = f"a line that names its columns: time, and any of {', '.join(known[1:])}"
        raise section.bad("file", f"{path} must begin with {rule}")
    rows = []
    for number, text in lines:
        try:
            rows.append(np.array(_fields(text), float).reshape(len(names)))
        except ValueError:
            problem = f"{path}, line {number + 1}: {quote(text)} must be {len(names)} numbers"
            raise section.bad("file", problem) from None
    return dict(zip(names, np.reshape(rows, (-1, len(names))).T))


def _fields(line: str) -> list[str]:
    return [field.strip('"') for field in re.split(r"\s*[,;]\s*|\s+", line.strip())]

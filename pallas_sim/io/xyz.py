"""Extended XYZ files, as ASE and OVITO write and read them, and plain ones."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator

import numpy as np

from pallas_sim.io import columns
from pallas_sim.io.records import Frame, ParticleData, checked_box, count_on, require_rows, triclinic
from pallas_sim.io.table import BadLine, Line, fields_of, has_content, quote

_PAIR = re.compile(r"""(?<![^\s])(\w+)\s*=\s*(?:"([^"]*)"|'([^']*)'|\{([^{}]*)\}|(\S+))""")
_PROPERTIES = re.compile(r"[^:]+:[RISL]:[1-9]\d{0,2}(:[^:]+:[RISL]:[1-9]\d{0,2}){0,999}", re.IGNORECASE)
_FLAGS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}


def is_count(text: str) -> bool:
    return text.partition("#")[0].strip().isdecimal()


def frames(file: Iterable[str]) -> Iterator[Frame]:
    lines = ((number, text.strip()) for number, text in enumerate(file, 1))
    filled = (line for line in lines if has_content(line[1]))
    for position, head in enumerate(itertools.dropwhile(lambda line: not is_count(line[1]), filled)):
        what = "the number of atoms" + (" of the next frame, if the last count was right" if position else "")
        count, comment = count_on(*head, what), next(lines, (head[0], ""))
        rows = list(itertools.islice(filled, 1 if count and not comment[1] else 0))
        if rows and "=" in rows[0][1]:  # a blank line came before the comment, not in its place
            comment = rows.pop()
        rows += itertools.islice(filled, count - len(rows))
        keys = {key.lower(): "".join(values) for key, *values in _PAIR.findall(comment[1])}
        digits = keys.get("step", keys.get("timestep", ""))
        step = int(digits) if digits.isdecimal() and len(digits) < 20 else None
        load = functools.partial(_load, head[0], count, comment[0], keys, rows, step)
        yield Frame(step, (rows[-1] if rows else comment)[0], load)


def _load(
    head: int, count: int, number: int, keys: dict[str, str], rows: list[Line], step: int | None
) -> ParticleData:
    require_rows(head, count, len(rows))
    headings = _headings(number, keys.get("properties", "species:S:1:pos:R:3"))
    table = columns.Columns.of(number, headings, ((n, fields_of(text)) for n, text in rows))
    box, time = _box(number, keys), _numbers(number, keys, "time", 1).item() if "time" in keys else None
    flags = [_FLAGS.get(word.lower()) for word in re.findall(r"\w+", keys.get("pbc", "T T T"))]
    if len(flags) != 3 or None in flags:
        raise BadLine(number, f'pbc is {quote(keys["pbc"])}; write it like pbc="T T F"')
    periodic = tuple(flags) if box else (False,) * 3 if "pbc" in keys else None
    return columns.grains(table, box, periodic=periodic, step=step, time=time)


def _headings(number: int, properties: str) -> list[str]:
    if not _PROPERTIES.fullmatch(properties):
        raise BadLine(
            number, f"cannot read {quote(properties)}; write it like Properties=species:S:1:pos:R:3"
        )
    parts = properties.split(":")
    return [
        name if width == "1" else f"{name}_{k}"
        for name, width in zip(parts[::3], parts[2::3])
        for k in range(int(width))
    ]


def _numbers(number: int, keys: dict[str, str], key: str, count: int) -> np.ndarray:
    try:
        return np.array([float(field) for field in keys.get(key, "0 " * count).split()]).reshape(count)
    except ValueError:
        raise BadLine(
            number, f"{key.title()} is {quote(keys[key])} but must be {count} numbers like -1.5 or 2e-3"
        ) from None


def _box(number: int, keys: dict[str, str]) -> columns.Box | None:
    cell = _numbers(number, keys, "lattice", 9).reshape(3, 3)
    if not cell.any():
        return None
    anchor, sides = _numbers(number, keys, "origin", 3), cell.diagonal().copy()
    if not sides[2]:  # a flat cell, which gets LAMMPS's thickness
        anchor[2], sides[2] = -0.5, 1
    box = checked_box(number, anchor, sides)
    if not (np.abs(cell[~np.eye(3, dtype=bool)]) <= 1e-12 * sides.max()).all():
        raise triclinic(number)
    return box


def text(data: ParticleData, first: bool) -> Iterator[str]:
    count, (x, y, z) = len(data.r), data.box_length.astype(str)
    # ASE takes only chemical symbols as species, and X is its symbol for none.
    arrays = {"species": np.full(count, "X"), "pos": data.r, "id": data.ID, "type": data.kind, "velo": data.v}
    arrays |= {"omega": data.omega, "radius": data.rad, "mass": data.mass, **data.extra}
    tables = {name: np.atleast_2d(values.T) for name, values in arrays.items() if values is not None}
    codes = {"U": "S", "f": "R"}
    properties = ":".join(f"{name}:{codes.get(t.dtype.kind, 'I')}:{len(t)}" for name, t in tables.items())
    keys = {
        "Lattice": f'"{x} 0 0 0 {y} 0 0 0 {z}"',
        "Origin": f'"{" ".join(data.box_anchor.astype(str))}"',
        "Properties": properties,
        "pbc": f'"{" ".join("T" if wraps else "F" for wraps in data.periodic or (False,) * 3)}"',
        "Step": data.step,
        "Time": data.time,
    }
    yield f"{count}\n{' '.join(f'{key}={value!s}' for key, value in keys.items() if value is not None)}\n"
    yield from columns.rows([column for table in tables.values() for column in table])

"""LAMMPS's and LIGGGHTS's text dump files, of style atom or custom."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from pallas_sim.io import columns
from pallas_sim.io.records import Frame, ParticleData, checked_box, count_on, require_rows, triclinic
from pallas_sim.io.table import BadLine, Line, content, fields_of, quote

_ITEMS = ("timestep", "time", "units", "number of atoms", "box bounds", "atoms")
# The results of computes, fixes and variables, and custom properties: v_x is the variable x.
_USER_DEFINED = re.compile(r"([cfv]|[id]2?)_")


class _Item(NamedTuple):
    number: int
    words: list[str]  # on its line, after its name
    body: list[Line]


def is_item(text: str) -> bool:
    return text[:5].lower() == "item:"


def is_user_defined(heading: str) -> bool:
    return bool(_USER_DEFINED.match(heading))


def frames(file: Iterable[str]) -> Iterator[Frame]:
    items: dict[str, _Item] = {}
    body: list[Line] = []  # whatever comes before the first item is a title
    end = 0
    for line in content(file):
        if is_item(line[1]):
            if "atoms" in items:
                yield _frame(items, end)
                items = {}
            name, words = _named(*line)
            if name in items:
                raise BadLine(line[0], "the frame before this one has no `ITEM: ATOMS`; remove that frame")
            items[name] = _Item(line[0], words, body := [])
        else:
            body.append(line)
        end = line[0]
    if items:
        yield _frame(items, end)


def _named(number: int, text: str) -> tuple[str, list[str]]:
    words = fields_of(text[5:])
    for name in _ITEMS:
        if " ".join(words[: len(name.split())]).lower() == name:
            return name, words[len(name.split()) :]
    raise BadLine(number, f"{quote(text)} is not an item of a dump of atoms; use dump style atom or custom")


def _frame(items: dict[str, _Item], end: int) -> Frame:
    lines = items["timestep"].body if "timestep" in items else []
    step = count_on(*lines[0], "the time step's number", 2**63 - 1) if lines else None
    return Frame(step, end, functools.partial(_load, items, step, end))


def _load(items: dict[str, _Item], step: int | None, end: int) -> ParticleData:
    for name, length in (("number of atoms", 1), ("box bounds", 3), ("atoms", None)):
        if name not in items or length not in (None, len(items[name].body)):
            raise BadLine(
                items[name].number if name in items else end,
                f"the frame lacks a complete `ITEM: {name.upper()}`; if the file ends in the middle of a "
                "frame, read the one before with frame=-2",
            )
    atoms, (count,) = items["atoms"], items["number of atoms"].body
    require_rows(count[0], count_on(*count, "the number of atoms"), len(atoms.body))
    rows = ((number, fields_of(text)) for number, text in atoms.body)
    table = columns.Columns.of(atoms.number, atoms.words, rows, set(filter(is_user_defined, atoms.words)))
    flags = [word.lower() for word in items["box bounds"].words[-3:]]
    known = len(flags) == 3 and all(len(flag) == 2 and set(flag) <= set("pfsm") for flag in flags)
    periodic = tuple(flag == "pp" for flag in flags) if known else None
    time = _numbers(items["time"].body[0], (1,))[0] if "time" in items and items["time"].body else None
    data = columns.grains(table, _box(items["box bounds"]))
    return dataclasses.replace(data, periodic=periodic, step=step, time=time)


def _numbers(line: Line, counts: tuple[int, ...]) -> list[float]:
    try:
        if len(values := [float(field) for field in fields_of(line[1])]) in counts:
            return values
    except ValueError:
        pass
    raise BadLine(line[0], f"cannot read {quote(line[1])}; it must be {counts[0]} numbers like -1.5 or 2e-3")


def _box(item: _Item) -> columns.Box:
    if "abc" in item.words:
        raise triclinic(item.number)
    bounds = [_numbers(line, (2, 3)) for line in item.body]
    if any(any(row[2:]) for row in bounds):
        raise triclinic(item.number)
    return checked_box(item.number, [row[0] for row in bounds], [row[1] - row[0] for row in bounds])


def text(data: ParticleData, first: bool) -> Iterator[str]:
    flags = " ".join("pp" if wraps else "ff" for wraps in data.periodic or (False,) * 3)
    yield f"ITEM: TIMESTEP\n{data.step or 0}\nITEM: NUMBER OF ATOMS\n{len(data.r)}\n"
    yield f"ITEM: BOX BOUNDS {flags}\n"
    yield from columns.rows([data.box_anchor, data.box_anchor + data.box_length])
    table = columns.named(data)
    yield f"ITEM: ATOMS {' '.join(table)}\n"
    yield from columns.rows(table)

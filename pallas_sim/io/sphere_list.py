"""Plain lists with a sphere on each line, `x y z radius`, as YADE and many packing programs write them."""

import dataclasses
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from pallas_sim.io import columns
from pallas_sim.io.delimited import TITLE_ROWS
from pallas_sim.io.headings import meaning
from pallas_sim.io.records import Frame, ParticleData, checked_box
from pallas_sim.io.table import BadLine, content, quote

_FORMAT = re.compile(r"\s*#\s*format\s+(\w*x_y_z_r\w*)\s*", re.IGNORECASE)  # of YADE's export.text
_PERIODIC = re.compile(r"\s*##PERIODIC::(.*)", re.IGNORECASE)  # of its SpherePack.save
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([ed][-+]?\d+)?", re.IGNORECASE)
_SPHERE = ["x", "y", "z", "radius"]


def _fields(text: str) -> list[str]:
    text = re.sub(r'\s#.*|"', "", text)
    fields = text.split()
    # Between spaces a comma may be decimal, and must not cut its number in two.
    is_listed = "," in text and all(field.endswith(",") for field in fields[:-1])
    return [field.strip() for field in text.split(",")] if is_listed else fields


def is_declared(head: Sequence[str]) -> bool:
    return any(_FORMAT.fullmatch(line) or _PERIODIC.match(line) for line in head)


def is_bare(lines: Sequence[str]) -> bool:
    """Whether the first line holds nothing but three numbers or more."""
    fields = _fields(lines[0]) if lines else []
    return len(fields) >= 3 and all(map(_NUMBER.fullmatch, fields))


def frames(file: Iterable[str]) -> Iterator[Frame]:
    lines = list(file)
    yield Frame(step=None, end=len(lines), load=lambda: _load(lines))


def _load(lines: list[str]) -> ParticleData:
    head = list(enumerate(lines[:TITLE_ROWS], 1))
    start, declared = next(((k, found[1]) for k, text in head if (found := _FORMAT.fullmatch(text))), (0, ""))
    box = next((_box(k, found[1]) for k, text in head if (found := _PERIODIC.match(text))), None)
    rows = [(number, _fields(text)) for number, text in content(lines) if number > start]
    number, first = rows[0] if rows else (len(lines), _SPHERE)
    remark = _words_above(lines, number)
    if declared.endswith("_attrs"):
        headings = declared.split("_")[:-1]
        is_named = len(remark) == len(first) and remark[: len(headings)] == headings
        headings = remark if is_named else headings + columns.unnamed(len(headings), len(first))
    elif declared:
        headings = declared.split("_")
    elif len(first) == 5 and (box or all(fields[-1] == "-1" for _, fields in rows)):
        headings = [*_SPHERE, "clumpId"]  # SpherePack's, which is -1 for a sphere on its own
    elif len(first) == 4:
        headings = _SPHERE
        _refuse_another_order(number, remark)
        if len(rows) > 2 and all(fields[0] == str(k) for k, (_, fields) in enumerate(rows, first[0] != "0")):
            warnings.warn(
                "the first column counts the rows, but a list without headings is read as `x y z radius`; "
                "if it is an id, put a line such as `id x y z` above the numbers",
                stacklevel=2,
            )
    else:
        raise BadLine(
            number,
            f"{quote(' '.join(first))} has {len(first)} values, but a list without headings is read as "
            "`x y z radius`; put a line above the numbers that names them, such as `id x y z diameter`",
        )
    data = columns.grains(columns.Columns.of(start or number, headings, rows), box)
    return dataclasses.replace(data, periodic=(True,) * 3) if box else data


def _words_above(lines: list[str], number: int) -> list[str]:
    """Those of the last comment before a line, which may name the columns."""
    above = [text for text in lines[: number - 1] if text.strip()]
    return _fields(above[-1].strip().lstrip("#")) if above else []


def _refuse_another_order(number: int, remark: list[str]) -> None:
    for word, usual in zip(remark, _SPHERE) if len(remark) == len(_SPHERE) else ():
        if meaning(word) in {*_SPHERE, "diameter", "id", "mass"} - {usual}:
            raise BadLine(
                number,
                f"the comment above has {quote(word)} where a list of spheres has {usual}; "
                "call the position x, y and z there, as in `# x y z diameter`",
            )


def _box(number: int, text: str) -> columns.Box:
    if len(sides := text.split()) != 3 or not all(map(_NUMBER.fullmatch, sides)):
        raise BadLine(number, f"{quote(text.strip())} must be the three sides of the periodic box")
    return checked_box(number, np.zeros(3), columns.floats(np.array(sides, "T")))

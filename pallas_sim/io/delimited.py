"""CSV files with a row of headings, as programs and spreadsheets in any language save them."""

import csv
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from pallas_sim.io import columns
from pallas_sim.io.columns import Columns, Row
from pallas_sim.io.headings import meaning
from pallas_sim.io.records import Frame, ParticleData
from pallas_sim.io.table import BadLine, has_content, quote

TITLE_ROWS = 100  # at most, before the headings
_STEP = ("step", "timestep", "frame")
_NUMBER = re.compile(r"[-+\u2212]?[.,]?\d")
_LOOKS_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")


def _split(number: int, text: str, separator: str) -> list[str]:
    if separator == " " or '"' not in text:
        return [field.strip(' \t\xa0"') for field in text.split(separator.strip(" ") or None)]
    try:
        return [
            field.strip() for field in next(csv.reader([text], delimiter=separator, skipinitialspace=True))
        ]
    except csv.Error as error:
        raise BadLine(number, f"cannot read {quote(text)}: {error}") from None


def headings(number: int, text: str) -> tuple[str, list[str]] | None:
    """The separator and the headings, if this line names positions. NumPy writes a # before them."""
    for separator in ",;\t| ":
        names = _split(number, text.rstrip().lstrip("# "), separator)
        if any({f"x{form}", f"y{form}"} <= set(map(meaning, names)) for form in ("", "u")):
            return separator, names
    return None


def _holds_data(fields: list[str]) -> bool:
    """Unlike a row of units under the headings."""
    return any(_NUMBER.match(field) or field.lower() == "nan" for field in fields)


def _find_headings(lines: Iterator[tuple[int, str]]) -> tuple[int, str, list[str], list[tuple[int, str]]]:
    """The last line that names positions before any data does, since a title may speak of x and y too."""
    found = None
    for number, text in lines:
        named, is_comment = headings(number, text), not has_content(text.lstrip())
        if named and not (found and is_comment and found[1] != " "):
            found = number, *named
        elif found and not is_comment and _holds_data(_split(number, text, found[1])):
            return *found, [(number, text)]
        if number >= TITLE_ROWS:
            break
    if not found:
        raise BadLine(0, "no row names the columns; put one above the numbers, such as `x,y,z,radius,mass`")
    return *found, []


def _rows(lines: Iterable[tuple[int, str]], separator: str, names: list[str]) -> Iterator[Row]:
    for number, text in lines:
        if not has_content(text.lstrip(' \t"')):
            continue
        fields = _split(
            number, text.rstrip("\n") if '"' in text else text.partition(" #")[0].rstrip("\n"), separator
        )
        while len(fields) > len(names) and not fields[-1]:
            fields.pop()
        if any(fields) and fields != names:  # files that were joined repeat their headings
            yield number, fields


def _with_points(table: Columns, separator: str) -> Columns:
    """Decimal commas become points, unless a comma or a point might be one that groups thousands."""
    text = np.strings.replace(table.text, "\u2212", "-")
    known = np.array([meaning(name) not in (None, "species", "type") for name in table.headings])
    commas, points = ((np.strings.find(text, mark) >= 0) & known for mark in ",.")
    if commas.any():
        row, place = np.argwhere(commas)[0]
        value = f"{table.headings[place][:60]} is {quote(str(text[row, place]))}"
        cure = "save the file without separators of thousands, and with one decimal mark"
        if points.any():
            other = table.lines[points.any(1).argmax()]
            raise BadLine(table.lines[row], f"{value}, with a comma, but line {other} has a point; {cure}")
        if separator != ";" and all(_LOOKS_GROUPED.fullmatch(field) for field in text[commas]):
            raise BadLine(table.lines[row], f"{value}, whose comma may be decimal or group thousands; {cure}")
    if commas.any() or (separator == ";" and not points.any()):
        text = np.strings.replace(text, ",", ".")
    return Columns(table.number, table.headings, text, table.lines)


def frames(file: Iterable[str]) -> Iterator[Frame]:
    """One for each value of a column called step, timestep or frame, in ascending order."""
    lines = enumerate(file, 1)
    number, separator, names, first = _find_headings(lines)
    while not names[-1]:
        names.pop()
    table = Columns.of(number, names, _rows(itertools.chain(first, lines), separator, names))
    table, words = _with_points(table, separator), [name.lower() for name in names]
    place = next((words.index(word) for word in _STEP if word in words), None)
    if place is None or not len(table.lines):
        yield Frame(None, table.lines.max(initial=number), functools.partial(_load, table, slice(None), None))
        return
    steps = table.whole(place, 2**53 - 1)
    order = np.argsort(steps, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(steps[order])) + 1):
        step = int(steps[rows[0]])
        yield Frame(step, table.lines[rows[-1]], functools.partial(_load, table, rows, step))


def _load(table: Columns, rows: Any, step: int | None) -> ParticleData:
    data = columns.grains(table.take(rows), None)
    times = [x for name, x in data.extra.items() if name.lower() == "time" and len(np.unique(x)) == 1]
    of_frame = (*_STEP, "time") if times else _STEP
    extra = {name: x for name, x in data.extra.items() if name.lower() not in of_frame}
    return dataclasses.replace(data, step=step, time=float(times[0][0]) if times else None, extra=extra)


def text(data: ParticleData, first: bool) -> Iterator[str]:
    frame = {"step": data.step or 0} | ({} if data.time is None else {"time": data.time})
    table = {name: np.full(len(data.r), value) for name, value in frame.items()} | columns.named(data)
    if first:
        yield ",".join(table) + "\n"
    yield from columns.rows(table, ",")

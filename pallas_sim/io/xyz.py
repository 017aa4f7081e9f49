"""Extended XYZ files, as ASE and OVITO write and read them, and plain ones."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from pallas_sim.io import columns, headings
from pallas_sim.io.columns import Columns
from pallas_sim.io.records import Frame, ParticleData, checked_box, count_on, require_rows
from pallas_sim.io.table import BadLine, Line, fields_of, has_content
from pallas_sim.io.xyz_comment import FLAGS, Comment, Property

_STANDARD = ("species", "pos", "velo", "mass", "masses", "momenta")  # of the specification, and of ASE


def is_count(text: str) -> bool:
    return text.partition("#")[0].strip().isdecimal()


def frames(file: Iterable[str]) -> Iterator[Frame]:
    lines = ((number, text.strip()) for number, text in enumerate(file, 1))
    filled = (line for line in lines if has_content(line[1]))
    if not (first := next((line for line in filled if is_count(line[1])), None)):
        cure = "an XYZ file starts with it, and a list of `x y z radius` is read if its name ends in .txt"
        raise BadLine(0, f"no line holds the number of atoms alone; {cure}")
    for position, head in enumerate(itertools.chain([first], filled)):
        what = "the number of atoms" + (" of the next frame, if the last count was right" if position else "")
        count, second = count_on(*head, what), next(lines, (head[0], ""))
        rows = list(itertools.islice(filled, 1 if count and not second[1] else 0))
        if rows and "=" in rows[0][1].partition("#")[0]:  # a blank line came before the comment
            second = rows.pop()
        rows += itertools.islice(filled, count - len(rows))
        comment = Comment(*second)
        load = functools.partial(_load, head[0], count, comment, rows)
        yield Frame(step=comment.step(), end=(rows[-1] if rows else second)[0], load=load)


def _load(head: int, count: int, comment: Comment, rows: list[Line]) -> ParticleData:
    require_rows(head, count, len(rows))
    properties = comment.properties()
    table = _extended(comment.number, properties, rows) if properties else _plain(comment.number, rows)
    data = columns.grains(table, None, _atomic_masses(table))
    if "Z" in data.extra and "type" not in table and "species" not in table:
        data = dataclasses.replace(data, kind=data.extra["Z"].astype(np.int64))
    return dataclasses.replace(_in_cell(data, comment), step=comment.step(), time=comment.time())


def _plain(number: int, rows: list[Line]) -> Columns:
    """Nothing says what the columns after the position mean, so none is taken for a radius or a velocity."""
    fields = [(n, fields_of(text)) for n, text in rows]
    widths = [len(row) for _, row in fields] or [4]
    width = max(4, min(widths))
    names = ["x", "y", "z"] if max(widths) == 3 else ["species", "x", "y", "z", *columns.unnamed(4, width)]
    return Columns.of(number, names, ((n, row[:width]) for n, row in fields))


def _extended(number: int, properties: list[Property], rows: list[Line]) -> Columns:
    owners = [each for each in properties for _ in range(each.width)]
    names = [x.name if x.width == 1 else f"{x.name}_{k}" for x in properties for k in range(x.width)]
    claimed = {headings.meaning(name) for name, owner in zip(names, owners) if owner.name in _STANDARD}

    def is_foreign(name: str, owner: Property) -> bool:
        meaning = headings.meaning(name)
        if owner.width > 3 or owner.code == "L" or (owner.code == "S" and meaning not in ("type", "species")):
            return True
        return meaning in claimed and owner.name not in _STANDARD  # Z is the atomic number, beside pos

    def split(text: str) -> list[str]:
        fields = text.split()  # a string may hold a #
        return fields if len(fields) == len(names) else fields_of(text)

    foreign = {name for name, owner in zip(names, owners) if is_foreign(name, owner)}
    table = Columns.of(number, names, ((n, split(text)) for n, text in rows), foreign)
    for k, owner in enumerate(owners):
        if owner.code == "L":
            table.text[:, k] = [
                str(int(FLAGS[x])) if x in FLAGS else x for x in map(str.lower, table.text[:, k])
            ]
    return table


def _atomic_masses(table: Columns) -> np.ndarray | None:
    """ASE writes momenta, and leaves out masses that are those of the elements in its own table."""
    if "momentumx" in table and "species" in table and not ("mass" in table or "vx" in table):
        with contextlib.suppress(ImportError, KeyError):
            from ase.data import atomic_masses, atomic_numbers

            return atomic_masses[[atomic_numbers[x] for x in table.text[:, table.places["species"]]]]
    return None


def _in_cell(data: ParticleData, comment: Comment) -> ParticleData:
    sides, periodic = comment.sides(), comment.periodic()
    if not sides.any():
        return dataclasses.replace(data, periodic=periodic and (False,) * 3)
    anchor = np.where(sides != 0, comment.origin(), data.box_anchor)
    length = np.where(sides != 0, sides, data.box_length)
    if not sides[2] and not data.r[:, 2].any():  # a flat cell, which gets LAMMPS's thickness
        anchor[2], length[2] = -0.5, 1
    anchor, length = checked_box(comment.number, anchor, length)
    return dataclasses.replace(data, box_anchor=anchor, box_length=length, periodic=periodic or (True,) * 3)


def text(data: ParticleData, first: bool) -> Iterator[str]:
    count, (x, y, z) = len(data.r), data.box_length.astype(str)
    # ASE takes only chemical symbols as species, and X is its symbol for none.
    arrays: dict[str, np.ndarray | None] = {"species": np.full(count, "X"), "pos": data.r, "id": data.ID}
    arrays |= {"type": data.kind, "velo": data.v, "omega": data.omega, "radius": data.rad, "mass": data.mass}
    if data.mass is not None:  # ASE does not know the specification's names for these
        arrays |= {"masses": data.mass, "momenta": data.mass[:, None] * data.v}
    arrays |= data.extra
    tables = {name: np.atleast_2d(values.T) for name, values in arrays.items() if values is not None}
    codes = {"U": "S", "f": "R"}
    properties = ":".join(f"{name}:{codes.get(t.dtype.kind, 'I')}:{len(t)}" for name, t in tables.items())
    keys = {
        "Lattice": f'"{x} 0 0 0 {y} 0 0 0 {z}"',
        "Origin": f'"{" ".join(data.box_anchor.astype(str))}"',
        "Properties": f'"{properties}"' if "[" in properties or "]" in properties else properties,
        "pbc": f'"{" ".join("T" if wraps else "F" for wraps in data.periodic or (False,) * 3)}"',
        "Step": data.step,
        "Time": data.time,
    }
    yield f"{count}\n{' '.join(f'{key}={value!s}' for key, value in keys.items() if value is not None)}\n"
    yield from columns.rows([column for table in tables.values() for column in table])

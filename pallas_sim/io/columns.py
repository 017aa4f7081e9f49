"""Grains from columns that go by name, as in dump, extended XYZ and CSV files, and back."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import numpy as np

from pallas_sim.io.headings import SHORT, length_units, meaning, word
from pallas_sim.io.records import MAX_ATOMS, ParticleData, by_id, sphere_mass
from pallas_sim.io.table import CHUNK, BadLine, Table, quote

Row = tuple[int, Sequence[str]]  # a line's number and its fields
Box = tuple[np.ndarray, np.ndarray]  # the lowest corner and the sides


class Columns:
    """The text of a table, under the headings on line `number`.

    `foreign` headings are those that the format rules out as the grains' own, whatever they look like.
    """

    def __init__(
        self,
        number: int,
        headings: Sequence[str],
        text: np.ndarray,
        lines: np.ndarray,
        foreign: Collection[str] = (),
    ) -> None:
        self.number, self.headings, self.text, self.lines = number, headings, text, lines
        own = [name for name in headings if name not in foreign]
        self.foreign = {*foreign, *_outranked(own), *_numbered_otherwise(own)}
        self.places: dict[str, int] = {}
        for k, heading in enumerate(headings):
            if heading not in self.foreign and (name := meaning(heading)):
                first = self.places.setdefault(name, k)
                if first != k and (text[:, first] != text[:, k]).any():  # LIGGGHTS's examples repeat the type
                    both = f"{quote(headings[first])} and {quote(heading)}"
                    raise BadLine(number, f"the columns {both} both give {name}, and differ; keep one")
        if len(length_units(headings[k] for k in self.places.values())) > 1:
            raise BadLine(number, "the lengths have different units; convert them all to one")

    @classmethod
    def of(
        cls, number: int, headings: Sequence[str], rows: Iterable[Row], foreign: Collection[str] = ()
    ) -> "Columns":
        text, lines = [np.zeros((0, len(headings)), "T")], [np.zeros(0, int)]
        rows = iter(rows)
        while chunk := list(itertools.islice(rows, CHUNK)):
            for line, fields in chunk:
                if len(fields) != len(headings):
                    raise BadLine(
                        line,
                        f"{quote(' '.join(fields))} has {len(fields)} values, but line {number} names "
                        f"{len(headings)} columns; correct it, or copy the file again if it is cut short",
                    )
            text.append(np.array([fields for _, fields in chunk], "T"))
            lines.append(np.array([line for line, _ in chunk]))
        return cls(number, headings, np.concatenate(text), np.concatenate(lines), foreign)

    def __contains__(self, name: str) -> bool:
        return name in self.places

    def take(self, rows: np.ndarray) -> "Columns":
        return Columns(self.number, self.headings, self.text[rows], self.lines[rows], self.foreign)

    def numbers(self, place: int) -> Table:
        """One column, which must hold finite numbers."""
        name, values = self.headings[place][:60], floats(self.text[:, place])
        if values is None:
            row = next(k for k in range(len(self.text)) if floats(self.text[k : k + 1, place]) is None)
            problem = f"{name} is {quote(str(self.text[row, place]))}, which is not a number"
            raise BadLine(
                self.lines[row], f"{problem}; write numbers like -1.5 or 2e-3, and # before a remark"
            )
        table = Table(values[:, None], self.lines, (name,))
        table.require(name, np.isfinite(values), "it must be finite, so check what wrote the file")
        return table

    def get(self, name: str, least: float = -np.inf) -> np.ndarray | None:
        if name not in self:
            return None
        table = self.numbers(self.places[name])
        table.require(table.columns[0], table.values[:, 0] >= least, f"it cannot be less than {least:g}")
        return table.values[:, 0]

    def whole(self, place: int, most: int) -> np.ndarray:
        table = self.numbers(place)
        table.require_whole(table.columns[0], 0, most, "correct it")
        return table.values[:, 0].astype(np.int64)

    def vector(self, before: str, after: str = "") -> np.ndarray | None:
        """(n, 3), if it is there. A flat file may leave out z, or x and y of the spin."""
        parts = {axis: self.get(before + axis + after) for axis in "xyz"}
        given = "".join(axis for axis, part in parts.items() if part is not None)
        is_flat = not any(f"z{form}" in self for form in ("", "u", "s", "su")) or not before
        if given not in ("", "xyz", "z" if before == "omega" else "xy" if is_flat else ""):
            lacking = " and ".join(before + axis + after for axis in "xyz" if axis not in given)
            raise BadLine(
                self.number, f"there is a column for {before}{given[0]}{after} but none for {lacking}"
            )
        zero = np.zeros(len(self.text))
        return np.stack([zero if x is None else x for x in parts.values()], 1) if given else None

    def others(self) -> dict[str, np.ndarray]:
        """The columns of numbers that mean nothing here."""
        found: dict[str, np.ndarray] = {}
        for k, name in enumerate(self.headings):
            is_other = name in self.foreign or (name and not meaning(name))
            if is_other and (values := floats(self.text[:, k])) is not None:
                is_new = name not in found or np.array_equal(found[name], values, equal_nan=True)
                found[name if is_new else f"{name}_column_{k + 1}"] = values
        return found


def _outranked(headings: Sequence[str]) -> set[str]:
    """The short headings that stand for something else here: r beside radius, or beside g and b."""
    words = {heading: word(heading) for heading in headings}
    spelled_out = {meaning(heading) for heading, name in words.items() if name not in SHORT}
    has_colours = {"r", "g", "b"} <= set(words.values())
    return {
        heading
        for heading, name in words.items()
        if spelled_out.intersection(SHORT.get(name, ())) or (has_colours and name == "r")
    }


def _numbered_otherwise(headings: Sequence[str]) -> set[str]:
    """Components count from 0. So v1 without v0 is not vy, and v0 without v1 is not vx."""
    words = {heading: word(heading) for heading in headings}
    return {
        heading
        for heading, name in words.items()
        if name.endswith(("0", "1", "2")) and not {f"{name[:-1]}0", f"{name[:-1]}1"} <= set(words.values())
    }


def unnamed(start: int, stop: int) -> list[str]:
    """Headings for columns that have none, which count from 1."""
    return [f"column_{k + 1}" for k in range(start, stop)]


def floats(text: np.ndarray) -> np.ndarray | None:
    with contextlib.suppress(ValueError):
        return text.astype(float)
    with contextlib.suppress(ValueError):  # Fortran writes 1.5D-3
        return np.strings.replace(np.strings.lower(text), "d", "e").astype(float)
    return None


def grains(columns: Columns, box: Box | None, implied_mass: np.ndarray | None = None) -> ParticleData:
    """Without a `box`, they get the smallest one that holds them. Momenta may go with an `implied_mass`."""
    with np.errstate(over="ignore", invalid="ignore"):
        r, (rad, mass) = _positions(columns, box), _sizes(columns)
        v = _velocities(columns, implied_mass if mass is None else mass)
        anchor, length = box or _bounds(r, rad)
    if not all(np.isfinite(x).all() for x in (r, v, length, 0 if mass is None else mass)):
        raise BadLine(columns.number, "the numbers below are so large that they overflow; check their units")
    count, ids = len(r), columns.places.get("id")
    labels = np.arange(1, count + 1) if ids is None else columns.whole(ids, 2**53 - 1)
    omega, extra = columns.vector("omega"), columns.others()
    spin = columns.headings[columns.places["omegaz"]] if "omegaz" in columns else ""
    if omega is not None and word(spin) == "omega" and len(np.unique(r[:, 2])) > 1:
        extra[spin] = omega[:, 2]  # in 3D, one number has no axis
        omega = None
    data = ParticleData(
        r=r,
        v=v,
        omega=np.zeros((count, 3)) if omega is None else omega,
        rad=rad,
        mass=mass,
        kind=_kinds(columns),
        ID=labels,
        box_anchor=anchor,
        box_length=length,
        extra=extra,
    )
    return data.take(by_id(labels, columns.lines))


def _positions(columns: Columns, box: Box | None) -> np.ndarray:
    for form in ("", "u", "s", "su") if box else ("", "u"):  # LAMMPS's: unwrapped, and scaled by the box
        if (r := columns.vector("", form)) is not None:
            flat = np.array([1, 1, f"z{form}" in columns])
            return flat * (box[0] + r * box[1]) if box and "s" in form else r
    raise BadLine(columns.number, f"{quote(' '.join(columns.headings))} has no positions; add x, y and z")


def _sizes(columns: Columns) -> tuple[np.ndarray | None, np.ndarray | None]:
    rad, diameter, mass, density = (
        columns.get(name, 0) for name in ("radius", "diameter", "mass", "density")
    )
    rad = diameter / 2 if rad is None and diameter is not None else rad
    if mass is None and density is not None and rad is not None:
        mass = sphere_mass(2 * rad, density)
    return rad, mass


def _velocities(columns: Columns, mass: np.ndarray | None) -> np.ndarray:
    v, momentum = columns.vector("v"), columns.vector("momentum")
    if v is not None or momentum is None:
        return np.zeros((len(columns.text), 3)) if v is None else v
    if mass is None or not mass.all():
        cure = "write the masses too, or velocities; the masses of the elements need `pip install ase`"
        raise BadLine(columns.number, f"there are momenta but no masses; {cure}")
    return momentum / mass[:, None]


def _kinds(columns: Columns) -> np.ndarray:
    """Types that are all words are numbered from 1, in alphabetical order."""
    if (place := columns.places.get("type", columns.places.get("species"))) is None:
        return np.ones(len(columns.text), np.int64)
    names, index = np.unique(columns.text[:, place], return_inverse=True)
    if all(re.match(r"[^\W\d]", name) for name in names):
        return index.astype(np.int64) + 1
    return columns.whole(place, MAX_ATOMS)


def _bounds(r: np.ndarray, rad: np.ndarray | None) -> Box:
    if not len(r):
        return np.zeros(3), np.ones(3)
    margin = 0 if rad is None else rad[:, None]
    lower, upper = (r - margin).min(0), (r + margin).max(0)
    return np.where(upper > lower, lower, lower - 0.5), np.where(upper > lower, upper - lower, 1)


def named(data: ParticleData) -> dict[str, np.ndarray]:
    """The columns to write, under LAMMPS's names."""
    columns = {"id": data.ID, "type": data.kind}
    for name, vector in (("", data.r), ("v", data.v), ("omega", data.omega)):
        columns |= {name + axis: values for axis, values in zip("xyz", vector.T)}
    columns |= {name: x for name, x in (("radius", data.rad), ("mass", data.mass)) if x is not None}
    for name, values in data.extra.items():
        columns |= {name: values} if values.ndim == 1 else {f"{name}_{k}": x for k, x in enumerate(values.T)}
    return columns


def rows(columns: Mapping[str, np.ndarray] | Sequence[np.ndarray], separator: str = " ") -> Iterator[str]:
    """Lines of text, with the fewest digits that read back as the same number in its own precision."""
    arrays = list(columns.values() if isinstance(columns, Mapping) else columns)
    for start in range(0, len(arrays[0]), CHUNK):
        fields = zip(*(x[start : start + CHUNK].astype(str).tolist() for x in arrays))
        yield "".join(separator.join(row) + "\n" for row in fields)

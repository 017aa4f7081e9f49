"""LAMMPS data files of atom_style sphere. docs/guide/files.md describes the format."""

import difflib
import math
import re
import warnings
from collections.abc import Iterable, Iterator

import numpy as np

from pallas_sim.io.columns import rows
from pallas_sim.io.records import MAX_ATOMS, ParticleData, by_id, sphere_mass
from pallas_sim.io.table import BadLine, Line, Table, content, quote, read_table

_ATOM_COLUMNS = ("id", "type", "diameter", "density", "x", "y", "z")
_IMAGE_COLUMNS = ("x image flag", "y image flag", "z image flag")
_VELOCITY_COLUMNS = ("id", "vx", "vy", "vz", "wx", "wy", "wz")
_BOUNDS = ("xlo xhi", "ylo yhi", "zlo zhi")

# Counts that are not zero only in files of other atom styles.
_OTHER_COUNTS = "bonds|angles|dihedrals|impropers|crossterms|ellipsoids|lines|triangles|bodies"
_HEADER_KEYWORDS = (  # a pattern, and how many numbers stand before it
    (rf"atoms?|\w+ types?|extra \w+ per atom|{_OTHER_COUNTS}", 1),
    ("|".join(_BOUNDS), 2),
    ("xy xz yz|avec|bvec|cvec|abc origin", 3),
)
_OTHER_STYLES = re.compile(
    r"(amoeba|angle|atomic|body|bond|bpm/sphere|charge|dielectric|dipole|[emt]?dpd|electron|ellipsoid|full"
    r"|hybrid|line|molecular|oxdna|peri|rheo|smd|sph|spin|superquadric|template|tri|wavepacket)(/\w+)?"
)
_SKIPPED_SECTIONS = re.compile(r"masses|molecules|charges|\w+ coeffs|\w+ type labels")
_TITLE = re.compile(r"[a-z]\w*( [a-z]\w*){0,2}")

_STRAY_CURE = "put # before a comment, or copy the file again if it is cut short"
_OTHER_STYLE_CURE = (
    "only atom_style sphere can be read, whose Atoms lines are `" + " ".join(_ATOM_COLUMNS) + "`"
)


def parse(lines: Iterable[str], name: str) -> ParticleData:
    return _Parser(lines, name).parse()


def text(data: ParticleData, first: bool) -> Iterator[str]:
    if data.rad is None or data.mass is None or data.kind.min(initial=1) < 1:
        raise ValueError("a LAMMPS data file needs each grain's radius, its mass and a kind of at least 1")
    yield f"Grains for atom_style sphere\n\n{len(data.r)} atoms\n{data.kind.max(initial=1)} atom types\n\n"
    lower, upper = data.box_anchor, data.box_anchor + data.box_length
    if data.periodic and len(data.r):  # LAMMPS loses what lies beyond an open side
        low, high, margin = data.r.min(0), data.r.max(0), data.rad.max()
        lower = np.where((low >= lower) | data.periodic, lower, low - margin)
        upper = np.where((high < upper) | data.periodic, upper, high + margin)
    yield from rows([lower, upper, np.array(_BOUNDS)])
    if len(data.r):
        diameter = (2 * data.rad).astype(str).astype(float)  # as it will be read
        yield "\nAtoms # sphere\n\n"
        yield from rows([data.ID, data.kind, diameter, data.mass / sphere_mass(diameter, 1), *data.r.T])
        yield "\nVelocities\n\n"
        yield from rows([data.ID, *data.v.T, *data.omega.T])


class _Parser:
    """One pass over a file. Memory follows the rows that are there, never the header's counts."""

    def __init__(self, file: Iterable[str], name: str) -> None:
        self.name = name
        self.lines = content(file)
        self.title: Line | None = None  # of the section that comes next
        self.header: dict[str, tuple[int, list[float]]] = {}  # keyword: line number, values
        self.labels: dict[str, float] = {}  # type label: type
        self.tables: dict[str, Table] = {}

    def parse(self) -> ParticleData:
        self._read_header()
        while self.title:
            self._read_section(*self.title)
        if "atoms" not in self.tables and self._count("atoms") > 0:
            raise BadLine(0, "there is no Atoms section; if the file is cut short, copy or write it again")
        empty = Table(np.zeros((0, 7)), np.zeros(0, int), _ATOM_COLUMNS)
        atoms = _sorted_by_id(self.tables.get("atoms", empty))
        motion = _motion(self.tables.get("velocities"), atoms["id"])
        lower, upper = self._bounds(atoms["z"])
        return ParticleData(
            r=atoms.values[:, 4:7].copy(),
            v=motion[:, :3].copy(),
            omega=motion[:, 3:].copy(),
            rad=atoms["diameter"] / 2,
            mass=_mass(atoms),
            kind=atoms["type"].astype(np.int64),
            ID=atoms["id"].astype(np.int64),
            box_anchor=lower,
            box_length=upper - lower,
        )

    def _read_header(self) -> None:
        for position, (number, text) in enumerate(self.lines):
            if position > 0 and _is_known_section(_words(text)):
                self.title = number, text
                break
            entry = _header_entry(number, text)
            if entry and not (number == 1 and re.fullmatch(_OTHER_COUNTS, entry[0])):  # a title: "2 bodies"
                self._add_to_header(number, *entry)
            elif position > 0:  # LAMMPS skips the first line as a title; here the title may be left out
                raise BadLine(
                    number,
                    f"{quote(text)} is not a header line of a LAMMPS data file, such as `100 atoms` or "
                    "`0.0 1.5 xlo xhi`, nor a section title such as `Atoms`; if it is a comment, put # first",
                )
        if not self.header and not self.title:
            raise BadLine(0, "the file holds no data; check that it is the right one and was fully written")
        for keyword, example in (("atoms", "100"), ("xlo xhi", "0 10"), ("ylo yhi", "0 10")):
            if keyword not in self.header:
                raise BadLine(0, f"the header of a LAMMPS data file needs a line like `{example} {keyword}`")

    def _add_to_header(self, number: int, keyword: str, values: list[float]) -> None:
        earlier, old = self.header.get(keyword, (1, values))
        if old != values and earlier > 1:  # line 1 may be a title that only looks like a header line
            raise BadLine(number, f"`{keyword}` was given another value on line {earlier}; keep one line")
        _check_header_entry(number, keyword, values)
        self.header[keyword] = number, values

    def _count(self, keyword: str) -> int:
        return int(self.header[keyword][1][0]) if keyword in self.header else MAX_ATOMS

    def _bounds(self, z: np.ndarray) -> np.ndarray:
        if "zlo zhi" not in self.header and np.any(np.abs(z) > 0.5):
            raise BadLine(0, "the atoms are not in one plane, so the header needs a line like `0 10 zlo zhi`")
        # The default is that of LAMMPS, on which 2D files rely.
        return np.array([self.header.get(axis, (0, [-0.5, 0.5]))[1] for axis in _BOUNDS]).T.copy()

    def _body(self) -> Iterator[Line]:
        """The lines of the current section. Leaves the next section's title in `self.title`."""
        self.title = None
        for line in self.lines:
            if line[1][0] > "9" and _TITLE.fullmatch(_words(line[1])):
                self.title = line
                return
            yield line

    def _read_section(self, number: int, title: str) -> None:
        name = _words(title)
        if name in self.tables:
            raise BadLine(number, f"this is a second {name.title()} section; keep one")
        if name in ("atoms", "velocities"):
            self.tables[name] = (
                self._read_atoms(number, title) if name == "atoms" else self._read_velocities()
            )
            self._check_row_count(name)
        elif name == "atom type labels":
            pairs = (text.split()[:2] for _, text in self._body())
            self.labels = {pair[-1]: float(pair[0]) for pair in pairs if pair[0].isdecimal()}
        else:
            self._skip_section(number, title)

    def _read_atoms(self, number: int, title: str) -> Table:
        hint = title.partition("#")[2].split()
        if hint and _OTHER_STYLES.fullmatch(hint[0]) and (len(hint) == 1 or hint[0] == "hybrid"):
            raise BadLine(number, f"the file has atom_style {hint[0]}; {_OTHER_STYLE_CURE}")
        layouts = _ATOM_COLUMNS, _ATOM_COLUMNS + _IMAGE_COLUMNS
        cure = f"{_OTHER_STYLE_CURE}, with three image flags after them on all lines or on none"
        atoms = read_table(self._body(), layouts, cure, {"type": self.labels} if self.labels else {})
        kinds = self._count("atom types")
        atoms.require_whole("type", 1, kinds, f"correct it or the `atom types` line ({_OTHER_STYLE_CURE})")
        atoms.require("diameter", atoms["diameter"] >= 0, f"it cannot be negative ({_OTHER_STYLE_CURE})")
        atoms.require("density", atoms["density"] > 0, f"it must be positive ({_OTHER_STYLE_CURE})")
        for flag in atoms.columns[len(_ATOM_COLUMNS) :]:
            atoms.require(flag, atoms[flag] % 1 == 0, f"it must be a whole number ({_OTHER_STYLE_CURE})")
        return atoms

    def _read_velocities(self) -> Table:
        cure = f"Velocities lines of atom_style sphere are `{' '.join(_VELOCITY_COLUMNS)}`"
        return read_table(self._body(), [_VELOCITY_COLUMNS], cure, {})

    def _check_row_count(self, name: str) -> None:
        found, expected = len(self.tables[name].values), self._count("atoms")
        if found != expected:
            end = f"line {self.title[0]}, {quote(self.title[1])}" if self.title else "the end of the file"
            cure = "correct the count" + (", or copy the file again if it is cut short" * (found < expected))
            raise BadLine(
                self.header["atoms"][0],
                f"the header says {expected} atoms, but the {name.title()} section has {found} lines before "
                f"{end}; {cure}",
            )

    def _skip_section(self, number: int, title: str) -> None:
        name = _words(title)
        if close := difflib.get_close_matches(name, ["atoms", "velocities"], cutoff=0.7):
            raise BadLine(number, f"there is no section {quote(title)}; did you mean {close[0].title()}?")
        length = sum(1 for _ in self._body())
        if not _SKIPPED_SECTIONS.fullmatch(name):  # a fix may define a section of any name
            if length == 0:
                raise BadLine(number, f"{quote(title)} starts no section; {_STRAY_CURE}")
            warnings.warn(f"{self.name}, line {number}: skipped the section {quote(title)}", stacklevel=7)


def _words(text: str) -> str:
    """The line in lower case, without its comment and with single spaces."""
    return " ".join(text.partition("#")[0].lower().split())


def _is_known_section(name: str) -> bool:
    return name in ("atoms", "velocities") or bool(_SKIPPED_SECTIONS.fullmatch(name))


def _header_entry(number: int, text: str) -> tuple[str, list[float]] | None:
    """The keyword and the numbers of a header line, or None if it is not one."""
    words = _words(text).split()
    for pattern, count in _HEADER_KEYWORDS:
        keyword = " ".join(words[count:])
        if not re.fullmatch(pattern, keyword):
            continue
        try:
            values = [float(word) for word in words[:count]]
        except ValueError:
            if number == 1:  # a title such as "Frozen atoms"
                return None
            raise BadLine(number, f"cannot read {quote(text)}; write numbers like 12000 or -1.5") from None
        return {"atom": "atoms", "atom type": "atom types"}.get(keyword, keyword), values
    return None


def _check_header_entry(number: int, keyword: str, values: list[float]) -> None:
    given = f"`{' '.join(f'{value:.15g}' for value in values)} {keyword}`"
    if keyword in _BOUNDS:
        if not 0 < values[1] - values[0] < math.inf:
            raise BadLine(number, f"{given} is not a box; give two finite bounds, the lower one first")
    elif len(values) == 3:
        if keyword != "xy xz yz" or any(values):
            raise BadLine(
                number,
                f"{given} makes the box triclinic, but only orthogonal boxes are supported; give the box as "
                "`xlo xhi`, `ylo yhi` and `zlo zhi` with no tilt",
            )
    elif not (0 <= values[0] <= MAX_ATOMS and values[0].is_integer()):
        raise BadLine(number, f"in {given}, the count must be a whole number from 0 to {MAX_ATOMS}")
    elif values[0] > 0 and re.fullmatch(_OTHER_COUNTS, keyword):
        raise BadLine(number, f"the file has {given}; {_OTHER_STYLE_CURE}")


def _sorted_by_id(table: Table) -> Table:
    table.require_whole("id", 0, 2**53 - 1, "renumber the atoms")  # float64 holds no larger ID exactly
    return table.take(by_id(table["id"], table.lines))


def _motion(velocities: Table | None, ids: np.ndarray) -> np.ndarray:
    """Velocity and angular velocity, (n, 6), of the atoms with the sorted `ids`."""
    if velocities is None:
        return np.zeros((len(ids), 6))
    velocities = _sorted_by_id(velocities)
    if not np.array_equal(velocities["id"], ids):
        velocities.require("id", np.isin(velocities["id"], ids), "no line of the Atoms section has that id")
    return velocities.values[:, 1:]


def _mass(atoms: Table) -> np.ndarray:
    mass = sphere_mass(atoms["diameter"], atoms["density"])
    atoms.require("diameter", np.isfinite(mass), "the mass overflows; check the diameter and the density")
    return mass

"""The second line of an XYZ frame: extended XYZ's key=value pairs, or any remark at all.

The grammar is that of https://github.com/libAtoms/extxyz. ASE also takes single quotes.
"""

import re
from typing import NamedTuple

import numpy as np

from pallas_sim.io.columns import floats
from pallas_sim.io.records import triclinic
from pallas_sim.io.table import BadLine, quote

_QUOTED = r'"(?:[^"\\]|\\.)*+"'
_GROUPED = rf"""{_QUOTED}|'[^']*'|\{{[^{{}}]*\}}|\[(?:{_QUOTED}|[^\[\]"]|\[[^\[\]]*\])*+\]"""
# What is no pair is matched too, so that a quoted remark is passed over whole.
_PAIR = re.compile(rf'({_QUOTED}|[^\s="]++)\s*=\s*(?:({_GROUPED})|(\S+))|{_QUOTED}|\S+')
_PROPERTIES = re.compile(r"[^:]+:[RISL]:[1-9]\d{0,2}(:[^:]+:[RISL]:[1-9]\d{0,2}){0,999}", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?\.?\d")
FLAGS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}


class Property(NamedTuple):
    name: str
    code: str  # R, I, S or L: real, integer, string or logical
    width: int


def _entries(value: str) -> list[str]:
    """Those of a vector or a matrix. Commas that might be decimal, as in "1,5 2,5", do not part them."""
    has_only_commas = value.count(",") > 1 and all(word.endswith(",") for word in value.split()[:-1])
    return (
        re.sub(r"[\[\],]", " ", value).split() if value.startswith("[") or has_only_commas else value.split()
    )


class Comment:
    """A key counts only if its value is of the right sort, since a remark may say `lattice = fcc` too."""

    def __init__(self, number: int, text: str) -> None:
        self.number = number
        self.values: dict[str, str] = {}
        self.strict: set[str] = set()  # the keys whose values are no remark, and so must be right
        for key, grouped, bare in _PAIR.findall(text):
            name = (key := key.strip('"')).lower()
            value = grouped if grouped.startswith("[") else grouped[1:-1] or bare.rstrip(",;")
            if name not in self.values or key in ("Lattice", "Origin", "Properties", "Time", "Step", "pbc"):
                self.values[name] = value
                if key in ("Lattice", "pbc") and (grouped or "Properties=" in text):
                    self.strict.add(name)

    def properties(self) -> list[Property] | None:
        """None for plain XYZ."""
        if ":" not in (text := self.values.get("properties", "")):
            return None
        if not _PROPERTIES.fullmatch(text):
            cure = "write it like Properties=species:S:1:pos:R:3"
            raise BadLine(self.number, f"cannot read {quote(text)}; {cure}")
        parts = text.split(":")
        triples = zip(parts[::3], parts[1::3], parts[2::3])
        return [Property(name=name, code=code.upper(), width=int(width)) for name, code, width in triples]

    def step(self) -> int | None:
        digits = self.values.get("step", self.values.get("timestep", ""))
        return int(digits) if digits.isdecimal() and len(digits) < 20 else None

    def time(self) -> float | None:
        values = floats(np.array(_entries(self.values.get("time", "")), "T"))
        return values.item() if values is not None and len(values) == 1 else None

    def periodic(self) -> tuple[bool, ...] | None:
        flags = [FLAGS.get(word.lower()) for word in re.findall(r"\w+", self.values.get("pbc", ""))]
        if len(flags) in (1, 3) and None not in flags:
            return tuple(map(bool, flags * (3 // len(flags))))
        if "pbc" in self.strict:
            raise BadLine(self.number, f'pbc is {quote(self.values["pbc"])}; write it like pbc="T T F"')
        return None

    def origin(self) -> np.ndarray:
        return self._numbers("origin", (3,))

    def sides(self) -> np.ndarray:
        """Of the cell; zero along an axis that it lacks."""
        cell = self._numbers("lattice", (9, 3))
        if len(cell) == 3:
            return cell
        cell = cell.reshape(3, 3)
        if (np.abs(cell[~np.eye(3, dtype=bool)]) > 1e-12 * np.abs(cell).max()).any():
            raise triclinic(self.number)
        return cell.diagonal().copy()

    def _numbers(self, key: str, counts: tuple[int, ...]) -> np.ndarray:
        entries = _entries(self.values.get(key, ""))
        if key not in self.strict and not (len(entries) > 1 and all(map(_NUMBER.match, entries[:2]))):
            return np.zeros(3)
        values = floats(np.array(entries, "T"))
        if values is None or len(values) not in counts or not np.isfinite(values).all():
            rule = f"must be {counts[0]} numbers like -1.5 or 2e-3"
            raise BadLine(self.number, f"{key.title()} is {quote(self.values[key])} but {rule}")
        return values

"""What every particle file is read into and written from."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from pallas_sim.io.table import BadLine, quote

MAX_ATOMS = 2**31 - 1  # particles are indexed with int32


@dataclasses.dataclass(frozen=True, eq=False)
class ParticleData:
    """The grains of a file, as NumPy arrays in the file's units. Rows are in order of ascending ID.

    Attributes:
        r: (n, dim) centres as written: neither wrapped into the box nor unwrapped by image flags.
        v: (n, dim) velocities; zero if the file has none.
        omega: (n, 3), or (n,) in 2D: angular velocities, in radians per unit of time; zero if it has none.
        rad: (n,) radii; None if the file has neither radii nor diameters.
        mass: (n,) masses, or densities times a sphere's volume, in 2D too; None if it has neither.
        kind: (n,) atom types, by default 1. Types that are words are numbered from 1 in alphabetical order.
        ID: (n,) labels, by default 1 to n.
        box_anchor: (dim,) the box's lower corner. A file without a box gets the smallest around its grains.
        box_length: (dim,) the box's sides.
        periodic: a flag for each axis; None if the file does not say.
        step: the number of the time step; None if the file does not say.
        time: the time of the frame; None if the file does not say.
        extra: the other columns of numbers, each (n,), by heading.
    """

    r: np.ndarray
    v: np.ndarray
    omega: np.ndarray
    rad: np.ndarray | None
    mass: np.ndarray | None
    kind: np.ndarray
    ID: np.ndarray
    box_anchor: np.ndarray
    box_length: np.ndarray
    periodic: tuple[bool, ...] | None = None
    step: int | None = None
    time: float | None = None
    extra: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def take(self, rows: np.ndarray) -> "ParticleData":
        """The same frame with some of its grains.

        Args:
            rows: their indices, or a mask.

        Returns:
            A copy with those rows, in that order.
        """
        fields = {name: getattr(self, name) for name in ("r", "v", "omega", "rad", "mass", "kind", "ID")}
        taken = {name: values[rows] for name, values in fields.items() if values is not None}
        return dataclasses.replace(self, **taken, extra={name: x[rows] for name, x in self.extra.items()})


class Frame(NamedTuple):
    """A frame that has been found in a file but not parsed, so that passing over it is cheap."""

    step: int | None
    end: int  # the number of its last line
    load: Callable[[], ParticleData]


def sphere_mass(diameter: np.ndarray, density: Any) -> np.ndarray:
    """As in LAMMPS: the volume is a sphere's even in 2D, and a point's density is its mass."""
    with np.errstate(over="ignore"):
        return np.where(diameter > 0, density * (np.pi / 6) * diameter**3, density)


def by_id(ids: np.ndarray, lines: np.ndarray) -> np.ndarray:
    """The order that sorts `ids`, which must all differ."""
    order = np.argsort(ids, kind="stable")
    if (repeats := np.flatnonzero(np.diff(ids[order]) == 0)).size:
        first, second = order[repeats[0] : repeats[0] + 2]
        raise BadLine(
            lines[second], f"id {ids[first]:.0f} is also on line {lines[first]}; give each atom its own id"
        )
    return order


def count_on(number: int, text: str, what: str, most: int = MAX_ATOMS) -> int:
    """The whole number that a line holds."""
    field = text.partition("#")[0].strip()
    if not (field.isdecimal() and len(field) < 20 and int(field) <= most):
        raise BadLine(number, f"{quote(text.strip())} must be {what}, a whole number from 0 to {most}")
    return int(field)


def require_rows(number: int, expected: int, found: int) -> None:
    if found != expected:
        cut = "; if the file ends in the middle of a frame, read the one before with frame=-2"
        raise BadLine(
            number, f"the frame should have {expected} atoms but has {found} lines" + cut * (found < expected)
        )


def triclinic(number: int) -> BadLine:
    return BadLine(number, "the box is triclinic, but only orthogonal boxes are supported; remove its tilt")


def checked_box(number: int, anchor: Any, length: Any) -> tuple[np.ndarray, np.ndarray]:
    anchor, length = np.array(anchor, float), np.array(length, float)
    if not (np.isfinite([anchor, length]).all() and (length > 0).all()):
        raise BadLine(
            number, "these numbers are not a box; its corners must be finite, and its sides positive"
        )
    return anchor, length

"""Which format a file has: by its content when it is read, and by its name when it is written."""

import collections
import contextlib
import dataclasses
import gzip
import itertools
import pathlib
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from types import ModuleType
from typing import overload

import numpy as np

from pallas_sim.files import Path, as_path
from pallas_sim.io import delimited, headings, lammps_data, lammps_dump, sphere_list, vtk, xyz
from pallas_sim.io.records import Frame, ParticleData
from pallas_sim.io.table import BadLine, content, located
from pallas_sim.io.text import COMPRESSORS, open_text, write_text

_TEXT = {
    **dict.fromkeys(("data", "lmp"), lammps_data),
    **dict.fromkeys(("dump", "lammpstrj"), lammps_dump),
    **dict.fromkeys(("xyz", "extxyz"), xyz),
    "csv": delimited,
}
SERIES = ("dump", "lammpstrj", "xyz", "extxyz", "csv", "pvd")  # hold any number of frames
_DATA_HEADER = re.compile(r"\S+\s+\S+\s+xlo\s+xhi\b.*", re.IGNORECASE)
_EMPTY = "the file holds no data; check that it is the right one and was fully written"
_RESERVED = ("step", "timestep", "frame", "time", "pos", "velo", "velocity")


def named(path: Path) -> str | None:
    """LAMMPS users also put it first, as in data.chute."""
    words = as_path(path).name.lower().split(".")
    if len(words) > 2 and words[-1] in COMPRESSORS:
        words.pop()
    elif words[-1] in ("vtu", "pvd"):
        return words[-1]
    return words[-1] if words[-1] in _TEXT else words[0] if words[0] in ("data", "dump") else None


def suffix(path: Path) -> str:
    if found := named(path):
        return found
    raise ValueError(
        f"{path}: the name must end in one of .{', .'.join(_TEXT)}, .vtu or .pvd, to choose a format"
    )


def _format(path: Path, head: Sequence[str]) -> ModuleType:
    lines, by_name = [text for _, text in content(head)], named(path)
    if as_path(path).suffix.lower() in (".txt", ".dat"):  # data.txt need not be LAMMPS's
        by_name = None
    if by_name in ("vtu", "pvd") or (lines and lines[0].startswith(("<?xml", "<VTK"))):
        raise BadLine(0, "VTK files are written, for viewers, but not read; write a .dump or .xyz file too")
    if len(head) < delimited.TITLE_ROWS and not "".join(head).strip():
        raise BadLine(0, _EMPTY)
    if any(map(lammps_dump.is_item, lines)):
        return lammps_dump
    if any(map(_DATA_HEADER.fullmatch, lines)):
        return lammps_data
    if sphere_list.is_declared(head):
        return sphere_list
    if by_name != "csv" and lines and xyz.is_count(lines[0]):
        return xyz
    if by_name in (None, "csv") and any(delimited.headings(*line) for line in enumerate(head, 1)):
        return delimited
    if by_name is None and sphere_list.is_bare(lines):
        return sphere_list
    return _TEXT.get(by_name or "", lammps_data)


def _frames(path: Path, file: Iterable[str]) -> Iterator[Frame]:
    head = list(itertools.islice(file, delimited.TITLE_ROWS))
    kind, lines = _format(path, head), itertools.chain(head, file)
    if kind is lammps_data:
        data = lammps_data.parse(lines, str(path))
        return iter([Frame(step=None, end=0, load=lambda: data)])
    return kind.frames(lines)


@overload
def read(path: Path, frame: int = -1, dim: int = 3) -> ParticleData: ...
@overload
def read(path: Path, frame: slice, dim: int = 3) -> list[ParticleData]: ...
def read(path: Path, frame: int | slice = -1, dim: int = 3) -> ParticleData | list[ParticleData]:
    """Reads the grains of a LAMMPS or LIGGGHTS data or dump file, an XYZ or CSV file, or a list of spheres.

    The content tells the format, and the file may be compressed with gzip, bzip2 or xz.

    Args:
        path: the file.
        frame: which of several frames, counted from 0; by default the last. A slice gives a list.
        dim: 3, or 2 to drop z and keep only the spin about it.

    Returns:
        The grains and their box, in float64 and in the file's units; a list of such for a slice.

    Raises:
        ValueError: the file is damaged or of another kind. The message names the line and the cure.
    """
    is_frame = isinstance(frame, int | np.integer | slice) and not isinstance(frame, bool)
    if not is_frame or dim not in (2, 3):
        raise ValueError(f"frame is {frame!r} and dim is {dim!r}; give a whole number or a slice, and 2 or 3")
    with located(path):
        if isinstance(frame, slice):
            with open_text(path) as file:
                wanted = range(sum(1 for _ in _frames(path, file)))[frame]
            with open_text(path) as file:
                found = {k: each.load() for k, each in enumerate(_frames(path, file)) if k in wanted}
            chosen = [_in_dim(found[k], dim) for k in wanted]
        else:
            with open_text(path) as file:
                chosen = [_in_dim(_chosen(_frames(path, file), int(frame)).load(), dim)]
    if chosen and not chosen[0].v.any() and (unused := headings.like_velocity(chosen[0].extra)):
        warnings.warn(
            f"{path}: the columns {unused[0]!r} and {unused[1]!r} look like a velocity, but may be something "
            "else, so they are in `extra` and `v` is zero; to have them read as one, call them vx, vy and vz",
            stacklevel=2,
        )
    return chosen if isinstance(frame, slice) else chosen[0]


def _chosen(frames: Iterator[Frame], index: int) -> Frame:
    last: collections.deque[Frame] = collections.deque(maxlen=max(1, min(-index, 2**31)))
    count = 0
    for count, frame in enumerate(frames, 1):
        if count == index + 1:
            return frame
        last.append(frame)
    if not count:
        raise BadLine(0, _EMPTY)
    if not -count <= index < 0:
        raise BadLine(0, f"there is no frame {index}; the file has {count}, numbered from 0")
    return last[0]


def _in_dim(data: ParticleData, dim: int) -> ParticleData:
    if dim == 3:
        return data
    if len(data.r) and np.ptp(data.r[:, 2]) > 1e-6 * data.box_length[:2].max():
        raise BadLine(0, "the grains differ in z, so this is not a 2D file; read it with dim=3")
    flat = {name: getattr(data, name)[..., :2].copy() for name in ("r", "v", "box_anchor", "box_length")}
    periodic = data.periodic and data.periodic[:2]
    return dataclasses.replace(data, **flat, omega=data.omega[:, 2].copy(), periodic=periodic)


def _in_3d(data: ParticleData) -> ParticleData:
    """LAMMPS wants a flat box to be periodic in z. It is as thick as the largest grain."""
    if data.r.shape[1] == 3:
        return data
    r, v = (np.pad(x, ((0, 0), (0, 1))) for x in (data.r, data.v))
    half = np.max(data.rad) if data.rad is not None and len(data.r) else data.box_length.min() / 2
    return dataclasses.replace(
        data,
        r=r,
        v=v,
        omega=np.pad(data.omega[:, None], ((0, 0), (2, 0))),
        box_anchor=np.append(data.box_anchor, [-half]),
        box_length=np.append(data.box_length, [2 * half]),
        periodic=(*(data.periodic or (False, False)), True),
    )


def _is_taken(name: str, kind: str) -> bool:
    """Whether a column of this name would be read back as one of the grains' own."""
    if _TEXT.get(kind) is lammps_dump and lammps_dump.is_user_defined(name):
        return False
    return bool(headings.meaning(name) or headings.meaning(f"{name}_0")) or name.lower() in _RESERVED


def renamed_extra(path: Path, data: ParticleData) -> dict[str, np.ndarray]:
    """The other columns that `read` gave, under names that are free in the format of `path`."""
    kind = suffix(path)
    return {f"extra_{name}" if _is_taken(str(name), kind) else name: x for name, x in data.extra.items()}


def _checked_extra(data: ParticleData, kind: str) -> ParticleData:
    extra = {}
    for name, given in data.extra.items():
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w.\[\]]*", name, re.ASCII)):
            raise ValueError(f"a column cannot be called {name!r}; use letters, digits and _")
        if _is_taken(name, kind):
            raise ValueError(f"the column {name!r} would be taken for one of the grains' own; rename it")
        values = np.asarray(given)
        if values.dtype.kind not in "biuf" or values.ndim not in (1, 2) or len(values) != len(data.r):
            raise ValueError(
                f"the column {name!r} must hold a number or a vector for each of {len(data.r)} grains"
            )
        extra[name] = values.astype(np.int32) if values.dtype == bool else values
    return dataclasses.replace(data, extra=extra)


def write(
    path: Path,
    data: ParticleData,
    append: bool = False,
    surfaces: Sequence[vtk.Surface | None] = (),
) -> None:
    kind, path = suffix(path), as_path(path)
    if append and kind not in SERIES:
        raise ValueError(f"{path} holds one frame, so none can be appended; use one of .{', .'.join(SERIES)}")
    data, append = _checked_extra(_in_3d(data), kind), append and path.exists() and path.stat().st_size > 0
    path.parent.mkdir(parents=True, exist_ok=True)
    if kind == "pvd":
        vtk.write_series(path, data, surfaces, append)
    elif kind == "vtu":
        vtk.write_frame(path, data)
    else:
        if append and kind == "csv":
            _require_same_columns(path, next(delimited.text(data, True)))
        write_text(path, _TEXT[kind].text(data, not append), append)


def _require_same_columns(path: pathlib.Path, first_line: str) -> None:
    with open_text(path) as file:
        if file.readline() != first_line:
            raise ValueError(f"{path} has other columns than these grains; write to a new file")


def rewind(path: pathlib.Path, step: int, every: int | None = None) -> None:
    """Cuts a series that `write` made after `step`. It may end in a frame that was left half written.

    Given `every`, the steps between its frames, a series that has lost its end before `step` is refused.
    """
    if (kind := suffix(path)) == "pvd":
        return vtk.rewind(path, step)
    ends: dict[int, int] = {}  # the last line of each step that stays
    goes_beyond = False
    with contextlib.suppress(ValueError), open_text(path) as file:
        lines = _whole_lines(file)
        for written, last in _csv_steps(lines) if kind == "csv" else _whole_steps(_TEXT[kind].frames(lines)):
            if written is None or written > step:
                goes_beyond = written is not None
                break
            ends[written] = last
    if every and not (goes_beyond or _reaches(list(ends), step, every)):
        raise ValueError(
            f"{path} is damaged or cut short, and lacks frames that a resumed run cannot make again; "
            "put back a whole copy, or move it away to go on with a new file"
        )
    with open_text(path) as file:
        write_text(path, itertools.islice(file, max(ends.values(), default=0)), False)


def _reaches(written: list[int], step: int, every: int) -> bool:
    """Whether no frame was due between the last one and `step`. They may have been further apart till now."""
    return bool(written) and written[-1] + max([every, *np.diff(written[-2:])]) > step


def _whole_lines(file: Iterable[str]) -> Iterator[str]:
    """Up to where the file is cut, if it is. Half a number would pass for an earlier step."""
    with contextlib.suppress(EOFError, gzip.BadGzipFile):
        yield from (line for line in file if line.endswith("\n"))


def _whole_steps(frames: Iterator[Frame]) -> Iterator[tuple[int | None, int]]:
    """The step and the last line of each frame. Only the final one is parsed, which raises if it is cut."""
    frame = next(frames, None)
    while frame:
        try:
            following = next(frames, None)
        except ValueError:
            following = None
        if following is None:
            frame.load()
        yield frame.step, frame.end
        frame = following


def _csv_steps(lines: Iterable[str]) -> Iterator[tuple[int, int]]:
    return ((int(line.partition(",")[0]) if k > 1 else 0, k) for k, line in enumerate(lines, 1))

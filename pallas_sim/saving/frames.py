"""Frames in a folder: a header, and one .npy file for each leaf, which grows as the run goes on.

Others may have the files mapped into memory, and reading a map beyond the end of its file kills a process. So
a file never shrinks. Its own header says how many frames count, and bytes beyond those mean nothing.
"""

import contextlib
import dataclasses
import json
import math
import os
import pathlib
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

import jax
import numpy as np

from pallas_sim.files import naming, replacing
from pallas_sim.saving import members
from pallas_sim.saving.decode import Unreadable, array_names, explained
from pallas_sim.saving.encode import Encoded
from pallas_sim.saving.header import VERSION, check_version, header_of, tree_of

HEADER = "frames.json"
_CHUNK = 2**24  # bytes that are checked at a time


@dataclasses.dataclass(frozen=True)
class _Column:
    """The file of one leaf."""

    path: pathlib.Path
    item: tuple[int, ...]  # the shape of one frame
    dtype: np.dtype
    announced: int  # the frames that its header counts
    start: int  # the bytes before the first frame

    @classmethod
    def at(cls, path: pathlib.Path) -> "_Column":
        if not path.is_file():
            raise ValueError(f"{path.name} is missing")
        with open(path, "rb") as file:
            try:
                (announced, *item), _, dtype = members.read_header(file)
            except ValueError:
                raise ValueError(f"{path.name} does not start as an array does") from None
            return cls(path=path, item=tuple(item), dtype=dtype, announced=announced, start=file.tell())

    def end_of(self, count: int) -> int:
        return self.start + count * math.prod(self.item) * self.dtype.itemsize

    def require(self, count: int) -> None:
        if self.announced < count or self.path.stat().st_size < self.end_of(count):
            raise ValueError(f"{self.path.name} holds fewer than its {count:,} frames")

    def mapped(self, count: int) -> np.ndarray:
        self.require(count)
        return np.memmap(self.path, self.dtype, "r", self.start, (count, *self.item))

    def checksum(self, count: int) -> int:
        self.require(count)
        checksum = 0
        with open(self.path, "rb") as file:
            file.seek(self.start)
            while chunk := file.read(min(_CHUNK, self.end_of(count) - file.tell())):
                checksum = zlib.crc32(chunk, checksum)
        return checksum

    @contextlib.contextmanager
    def changed_to(self, count: int) -> Iterator[BinaryIO]:
        """The header comes last, so that it never claims more than is there. It keeps its length."""
        with naming(self.path), open(self.path, "r+b") as file:
            yield file
            file.seek(0)
            members.write_header(file, (count, *self.item), self.dtype)


def _header(folder: pathlib.Path) -> dict[str, Any]:
    if not (folder / HEADER).is_file():
        raise Unreadable(f"is a folder without {HEADER}; name a saved file, or a rollout's `output`")
    header = json.loads((folder / HEADER).read_bytes())
    check_version(header)
    return header


def _columns(folder: pathlib.Path, header: dict[str, Any]) -> dict[str, _Column]:
    return {name: _Column.at(folder / f"{name}.npy") for name in array_names(header["tree"])}


def read(folder: pathlib.Path, like: Any, count: int | None = None) -> Any:
    """The first `count` frames, or all that are whole, as read-only maps of their files."""
    header = _header(folder)
    columns = _columns(folder, header)
    whole = min((column.announced for column in columns.values()), default=0) if count is None else count
    return tree_of(header, lambda name, _: columns[name].mapped(whole), like)


def clear(folder: pathlib.Path) -> None:
    """Removes the frames, and no other file. Whoever has them open keeps them."""
    if jax.process_index() or not (folder / HEADER).exists():
        return
    with explained(folder, "delete it"):
        names = array_names(_header(folder)["tree"])
    for name in names:
        (folder / f"{name}.npy").unlink(missing_ok=True)
    (folder / HEADER).unlink()


class Writer:
    """Adds frames to a folder. Of several hosts, all must call and the first writes."""

    def __init__(self, folder: pathlib.Path) -> None:
        self.folder = folder
        self.count = 0  # of the frames that are kept
        self.checksums: dict[str, int] = {}  # of each leaf's part of those
        self._columns: dict[str, _Column] = {}
        self.is_open = False

    def resume(self, count: int, checksums: dict[str, int]) -> None:
        """Makes sure of the first `count` frames, which are to be kept, by the checksums that are known."""
        self.count = count
        if jax.process_index() or not count:
            return
        cure = "to go on, put back a whole copy, or start a new run from the state in its checkpoint"
        with explained(self.folder, cure):
            if not (self.folder / HEADER).is_file():
                raise ValueError(f"{HEADER} is missing")
            self._survey()
            for name, found in self.checksums.items():
                if checksums.get(name, found) != found:
                    raise ValueError(f"{name}.npy has changed since it was written")

    def append(self, frames: Any) -> None:
        """`frames` is a tree of arrays that lead with the same number of frames, which may be 0."""
        encoded = Encoded(frames)
        is_first = not self.is_open
        self.is_open = True
        if jax.process_index():
            return
        if is_first:
            self._open(encoded, frames)
        added = min(map(len, encoded.arrays.values()), default=0)
        for name, rows in encoded.arrays.items():
            data = members.as_bytes(np.asarray(rows))
            column = self._columns[name]
            with column.changed_to(self.count + added) as file:
                file.seek(column.end_of(self.count))
                file.write(data)
            self.checksums[name] = zlib.crc32(data, self.checksums[name])
        self.count += added

    def sync(self) -> None:
        """Returns once the frames are on the disk, so that a checkpoint may count on them."""
        for column in self._columns.values():
            with column.changed_to(self.count) as file:
                os.fsync(file.fileno())

    def _survey(self) -> None:
        self._columns = _columns(self.folder, _header(self.folder))
        self.checksums = {name: column.checksum(self.count) for name, column in self._columns.items()}

    def _open(self, encoded: Encoded, frames: Any) -> None:
        if not self.count:
            clear(self.folder)
            self._lay_out(Encoded(jax.tree.map(lambda x: x[:0], frames)))
        elif (header := _header(self.folder))["version"] < VERSION or header["tree"] != encoded.structure:
            self._bring_up_to_date(encoded, frames)
        for name, rows in encoded.arrays.items():
            column = self._columns[name]
            if column.item != rows.shape[1:] or column.dtype != members.stored_dtype(rows.dtype):
                raise ValueError(
                    f"{column.path} holds frames of {column.dtype}{column.item}, not of "
                    f"{rows.dtype}{rows.shape[1:]}; resume with the same `record`"
                )

    def _bring_up_to_date(self, encoded: Encoded, frames: Any) -> None:
        """The folder may be an earlier release's, whose types had other fields."""
        other_fields = ValueError(
            f"the frames in {self.folder} hold other fields; resume with the same `record`"
        )
        try:
            earlier = Encoded(read(self.folder, frames, self.count))
        except Unreadable:
            raise other_fields from None
        if earlier.structure != encoded.structure:
            raise other_fields
        obsolete = [column.path for name, column in self._columns.items() if name not in earlier.arrays]
        self._lay_out(earlier)
        for path in obsolete:
            path.unlink()

    def _lay_out(self, encoded: Encoded) -> None:
        """Writes the leaves that have no file yet. The header comes last, so a kill changes nothing."""
        for name, rows in encoded.arrays.items():
            if name not in self._columns:
                with replacing(self.folder / f"{name}.npy") as file:
                    members.write_array(file, rows)
        with replacing(self.folder / HEADER) as file:
            file.write(json.dumps(header_of(encoded)).encode())
        self._survey()

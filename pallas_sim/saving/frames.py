"""Frames in a folder: one .npy file for each leaf, which grows as the run goes on."""

import json
import math
import os
import pathlib
import re
from typing import Any, BinaryIO

import jax
import numpy as np

from pallas_sim.files import replacing
from pallas_sim.saving import decode, members
from pallas_sim.saving.encode import Encoded
from pallas_sim.saving.header import header_of, tree_of

HEADER = "frames.json"


def write(folder: pathlib.Path, frames: Any, first: int) -> None:
    """Makes `frames` the last ones in the folder, from number `first` on."""
    encoded = Encoded(frames)
    if jax.process_index():
        return
    text = json.dumps(header_of(encoded)).encode()
    if first and json.loads((folder / HEADER).read_bytes())["tree"] != encoded.structure:
        raise ValueError(f"the frames in {folder} hold other fields; resume with the same `record`")
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in encoded.arrays.items():
        with open(folder / f"{name}.npy", "r+b" if first else "w+b") as file:
            _put(file, np.asarray(rows), first)
    if not first:
        with replacing(folder / HEADER) as file:
            file.write(text)


def _put(file: BinaryIO, rows: np.ndarray, first: int) -> None:
    """NumPy pads a header so that it keeps its length as the first axis grows."""
    item = rows.shape[1:]

    def announce(count: int) -> None:
        file.seek(0)
        members.write_header(file, (count, *item), rows.dtype)

    if first:
        np.lib.format.read_magic(file)
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        if shape[0] < first or shape[1:] != item or dtype.itemsize != rows.dtype.itemsize:
            raise ValueError(f"{file.name} holds {dtype}{shape}, not {first} frames of {rows.dtype}{item}")
    announce(first)  # the header never claims more than is there
    file.seek(first * math.prod(item) * rows.dtype.itemsize, os.SEEK_CUR)
    file.write(members.as_bytes(rows))
    file.truncate()
    announce(first + len(rows))


def clear(folder: pathlib.Path) -> None:
    """Removes the frames, and no other file."""
    if (header := folder / HEADER).exists():
        names = re.findall(r'"is": "(?:numpy|jax)", "name": "([\w.-]+)"', header.read_text("utf-8"))
        for path in [*(folder / f"{name}.npy" for name in names), header]:
            path.unlink(missing_ok=True)


def sync(folder: pathlib.Path) -> None:
    """Returns once the frames are on the disk, so that a checkpoint may count on them."""
    for path in folder.glob("*.npy") if jax.process_index() == 0 else ():
        with open(path, "r+b") as file:
            os.fsync(file.fileno())


def read(folder: pathlib.Path, like: Any) -> Any:
    """The frames that are whole, as read-only maps of their files."""
    if not (folder / HEADER).is_file():
        raise decode.Unreadable(f"is a folder without {HEADER}; name a saved file, or a rollout's `output`")
    head = json.loads((folder / HEADER).read_bytes())
    frames = tree_of(head, lambda name, _: np.load(folder / f"{name}.npy", "r", allow_pickle=False), like)
    count = min(map(len, jax.tree.leaves(frames)), default=0)
    return jax.tree.map(lambda x: x[:count], frames)

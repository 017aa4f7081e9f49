"""A saved tree as one file: a zip archive of .npy arrays, as `numpy.savez` writes, and a header."""

import functools
import json
import pathlib
import zipfile
from typing import Any

import jax

from pallas_sim.files import Path, as_path, replacing
from pallas_sim.hosts import wait_for_hosts
from pallas_sim.saving import decode, frames, members
from pallas_sim.saving.encode import Encoded
from pallas_sim.saving.header import header_of, tree_of

_HEADER = "pallas_sim.json"
_MAX_HEADER = 2**28  # bytes


def save(path: Path, tree: Any) -> None:
    """Writes states, systems and arrays to one file, from which `load` gives them back bit for bit.

    An earlier file of that name stays as it was until the new one is whole. In a program that runs on several
    hosts, all of them must call `save`, and the first writes.

    Args:
        path: of the file, by custom with the suffix .npz. Missing folders are made.
        tree: a state, a system, frames, an array, a random key, a number or a string, or any nest of these in
            tuples, lists, dicts, dataclasses and other pytrees. Of your own classes and functions, only the
            names are saved.

    Raises:
        TypeError: the tree holds something that would not come back as it is, such as a masked array.
    """
    path = as_path(path)
    encoded = Encoded(tree)
    if jax.process_index() == 0:
        _write(path, encoded)
    else:
        for array in encoded.arrays.values():
            for _ in members.pieces(array):
                pass
    wait_for_hosts()


def _write(path: pathlib.Path, encoded: Encoded) -> None:
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        text = json.dumps(header_of(encoded), separators=(",", ":"))
        archive.writestr(zipfile.ZipInfo(_HEADER), text, zipfile.ZIP_DEFLATED)
        for name, array in encoded.arrays.items():
            members.write(archive, name, array)


def load(path: Path, like: Any = None) -> Any:
    """Reads a file that `save` wrote, in this release or an earlier one, or the frames of a `rollout`.

    A file holds no code, so loading one runs none. A robot needs neither MuJoCo nor its model's files.

    Args:
        path: of the file, or of the folder that was a rollout's `output`.
        like: supplies your own classes and functions, if the saved tree had any. Give a tree built as that
            one was, or a list of the classes and functions. Its arrays are not used.

    Returns:
        The saved tree. Arrays that were sharded are sharded again if there are enough devices. The frames of
        a folder are read-only maps of their files, so they stay on the disk until they are used.

    Raises:
        ValueError: the file is damaged or foreign, or it needs a newer release, `like` or float64.
    """
    path = as_path(path)
    with decode.explained(path, "use another copy"):
        return frames.read(path, like) if path.is_dir() else _read(path, like)


def _read(path: pathlib.Path, like: Any) -> Any:
    with open(path, "rb") as file:
        if not (start := file.read(2)):
            raise decode.Unreadable("is empty")
        if start != b"PK":
            raise decode.Unreadable("was not written by ps.save")
        with zipfile.ZipFile(file) as archive:
            if _HEADER not in archive.namelist():
                raise decode.Unreadable("is an archive that ps.save did not write; try numpy.load")
            with archive.open(_HEADER) as member:
                header = json.loads(member.read(_MAX_HEADER))
            return tree_of(header, functools.partial(members.read, archive), like)

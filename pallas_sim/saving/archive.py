"""A saved tree as one file: a zip archive of .npy arrays, as `numpy.savez` writes, and a header."""

import functools
import json
import pathlib
import zipfile
import zlib
from typing import Any

import jax

from pallas_sim.files import Path, as_path, replacing
from pallas_sim.hosts import wait_for_hosts
from pallas_sim.saving import decode, frames, members
from pallas_sim.saving.encode import Encoded
from pallas_sim.saving.header import header_of, tree_of

_HEADER = "pallas_sim.json"
_MAX_HEADER = 2**28  # bytes
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, LookupError, TypeError, AttributeError)


def save(path: Path, tree: Any) -> None:
    """Writes a state, a system or any pytree of them and of arrays to one file, by custom named *.npz.

    An earlier file stays until the new one is whole. Of several hosts, all call and the first writes.
    """
    path, encoded = as_path(path), Encoded(tree)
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
    """What `save` wrote or, from the folder of a `rollout`, its frames, which stay on the disk.

    Sharded arrays are sharded again if there are enough devices. A file holds no code: your own classes and
    functions come from `like`, which is a tree built as the saved one was, or a list of them.
    """
    path = as_path(path)
    try:
        return frames.read(path, like) if path.is_dir() else _read(path, like)
    except decode.Unreadable as error:
        raise ValueError(f"{path} {error}") from None
    except (*_DAMAGE, RuntimeError, OSError) as error:
        if getattr(error, "filename", None) or isinstance(error, jax.errors.JaxRuntimeError):
            raise
        raise ValueError(f"{path} is damaged or cut short ({error}); use another copy") from error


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
                head = json.loads(member.read(_MAX_HEADER))
            return tree_of(head, functools.partial(members.read, archive), like)

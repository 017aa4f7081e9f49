"""The cache's folder: one verified file for each entry. Whatever goes wrong here costs only time."""

import contextlib
import hashlib
import os
import pathlib
import re
import sys
import tempfile
import time
import warnings

from pallas_sim.files import replacing

FOLDER, LIMIT = "PALLAS_SIM_CACHE_DIR", "PALLAS_SIM_CACHE_MB"
_DEFAULT_MB = 1024
_OURS = re.compile(r"[0-9a-f]{64}\.entry|\.?[0-9a-f]{64}\.[\w.]+\.partial")
_ABANDONED = 3600  # seconds, after which a partial file's writer is taken to be dead

# For each folder, how much more this process writes before it measures the folder again.
_allowance: dict[pathlib.Path, float] = {}


class Absent(Exception):
    """Says why an entry could not be read."""


def folder() -> pathlib.Path:
    if os.environ.get(FOLDER):
        return pathlib.Path(os.path.expanduser(os.environ[FOLDER]))
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    base = os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual)
    # A user with no home, as in some containers, must not get a folder named "~" wherever they run.
    return pathlib.Path(base if os.path.isabs(base) else tempfile.gettempdir(), "pallas_sim")


def limit() -> float:
    """In bytes."""
    text = os.environ.get(LIMIT) or str(_DEFAULT_MB)
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e6
    warnings.warn(f"{LIMIT} is {text!r} but must be a number of megabytes; using {_DEFAULT_MB}", stacklevel=1)
    return _DEFAULT_MB * 1e6


def _seal(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    """Entries hold machine code, so only those that nobody else can have written are read."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def read(key: str) -> bytes:
    if not limit():
        raise Absent(f"{LIMIT} is 0")
    path = folder() / f"{key}.entry"
    try:
        with open(path, "rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                raise Absent("its entry could have been written by another user")
            seal, payload = file.read(32), file.read()
    except FileNotFoundError:
        raise Absent() from None
    except OSError as error:
        raise Absent(f"its entry cannot be read: {error.strerror}") from None
    if seal != _seal(key, payload):
        raise Absent("its entry is damaged")
    with contextlib.suppress(OSError):
        os.utime(path)  # the time of last use, which decides what is evicted
    return payload


def write(key: str, payload: bytes) -> str | None:
    """Returns why the entry was not kept, if it was not."""
    home, size, most = folder(), len(payload) + 32, limit()
    if size > most:
        return f"it does not fit into {LIMIT}"
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        if _allowance.get(home, 0) < size:
            # Other processes write too, so the folder is measured again long before it should be full.
            _allowance[home] = min(most - _evict(most - size), most / 16 + size)
        _allowance[home] -= size
        with replacing(home / f"{key}.entry", private=True, durable=False) as file:
            file.write(_seal(key, payload) + payload)
    except OSError as error:
        return f"{home} cannot be written: {error.strerror}"
    return None


def files() -> list[tuple[str, os.stat_result]]:
    """The cache's own files, least recently used first. Anything else in the folder is left alone."""
    found = []
    with contextlib.suppress(FileNotFoundError), os.scandir(folder()) as listing:
        for entry in listing:
            with contextlib.suppress(FileNotFoundError):  # another process has just removed it
                found += [(entry.path, entry.stat())] if _OURS.fullmatch(entry.name) else []
    return sorted(found, key=lambda pair: pair[1].st_mtime_ns)


def _evict(room: float) -> int:
    """Removes entries until the rest fit into `room`, and returns their size."""
    found = files()
    total = sum(status.st_size for _, status in found)
    for path, status in found:
        # A recent partial file is another process's entry in the making.
        is_abandoned = time.time() - status.st_mtime > _ABANDONED
        if is_abandoned if path.endswith(".partial") else total > room:
            pathlib.Path(path).unlink(missing_ok=True)
            total -= status.st_size
    return total


def clear() -> None:
    for path, _ in files():
        pathlib.Path(path).unlink(missing_ok=True)

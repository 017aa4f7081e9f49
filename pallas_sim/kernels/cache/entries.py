"""Keys, lookups, and the record of how they went."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import pathlib
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jaxlib
import numpy as np

from pallas_sim.kernels.base import compat, stages
from pallas_sim.kernels.cache import store
from pallas_sim.kernels.cache.trust import Unkeyable

T = TypeVar("T")
_PACKAGE = pathlib.Path(__file__).parents[2]


def _sources() -> list[tuple[str, int]]:
    paths = (os.path.join(place, name) for place, _, names in os.walk(_PACKAGE) for name in names)
    return [(path, os.stat(path).st_mtime_ns) for path in sorted(paths) if path.endswith((".py", ".ll"))]


_IMPORTED = _sources()
_SOURCE = hashlib.sha256(b"\0".join(pathlib.Path(path).read_bytes() for path, _ in _IMPORTED)).hexdigest()


@functools.cache
def versions() -> str:
    """This library counts by its source, since a checkout changes without a new number."""
    import llvmlite  # not before a kernel is used

    return repr((_SOURCE, [module.__version__ for module in (jax, jaxlib, llvmlite, np)], sys.version))


def key_of(*parts: Any) -> str:
    """Each part must have a `repr` that says all about it."""
    return hashlib.sha256(repr((versions(), parts)).encode()).hexdigest()


def settings() -> str:
    """Everything in JAX's configuration that can change a trace."""
    described = compat.described_settings()
    if " at 0x" in described:
        raise Unkeyable("is traced under a setting that has no description")
    return described


class Lookup(NamedTuple):
    """One search for an entry of the cache.

    Attributes:
        kernel: The name of the kernel's function.
        what: The kind of entry: "trace", "launch" or "machine code".
        hit: Whether the entry was found.
        seconds: The time to load the entry or to make it, in s, without the lookups inside.
        why: The reason for a miss; empty for a hit.
    """

    kernel: str
    what: str
    hit: bool
    seconds: float
    why: str


@dataclasses.dataclass(frozen=True)
class CacheInfo:
    """What the cache did for this process.

    Attributes:
        folder: Where the entries are.
        hits: How many entries were found.
        misses: How many had to be made.
        seconds_loading: The time that the hits took, in s.
        seconds_compiling: The time that the misses took, in s.
        lookups: The latest 1000 lookups, each with `kernel`, `what`, `hit`, `seconds` and `why`.
        traced: For each kernel that every process has to trace, its name and the reason.
    """

    folder: str
    hits: int
    misses: int
    seconds_loading: float
    seconds_compiling: float
    lookups: tuple[Lookup, ...]
    traced: dict[str, str] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        misses = [f"  {x.kernel}, {x.what}, {x.seconds:.2f} s: {x.why}" for x in self.lookups if not x.hit]
        traced = [f"  {name} is always traced, because {why}" for name, why in self.traced.items()]
        spent = f"{self.hits} hits in {self.seconds_loading:.2f} s, {self.misses} misses in"
        return "\n".join(
            [f"{self.folder}: {spent} {self.seconds_compiling:.2f} s", *misses[-20:], *traced[-20:]]
        )


_lookups: collections.deque[Lookup] = collections.deque(maxlen=1000)
_counts, _seconds = [0, 0], [0.0, 0.0]  # of misses and hits
traced: dict[str, str] = {}  # as in `CacheInfo`


def cache_info() -> CacheInfo:
    """What the cache of compiled kernels has done in this process.

    Returns:
        The hits and misses, their time, and the reason for each miss. Print it for a summary.
    """
    return CacheInfo(
        folder=str(store.folder()),
        hits=_counts[True],
        misses=_counts[False],
        seconds_loading=_seconds[True],
        seconds_compiling=_seconds[False],
        lookups=tuple(_lookups),
        traced=dict(traced),
    )


class Entry:
    """One lookup. An entry holds JSON and a block of bytes. With no key there is nothing to find or keep."""

    def __init__(self, kernel: str, what: str, key: str | None, why: str = "") -> None:
        self.kernel, self.what, self.key, self.why = kernel, what, key, why
        self.start, self.inner = time.perf_counter(), sum(_seconds)

    def load(self, use: Callable[[Any, bytes], T]) -> T | None:
        """`use(notes, block)` may raise `store.Absent` too, if something that the entry needs is gone."""
        if self.key is None:
            return None
        try:
            if stages.is_watched():
                raise store.Absent("the compiler's stages are being printed")
            notes, _, block = store.read(self.key).partition(b"\n")
            found = use(json.loads(notes), block)
        except store.Absent as absent:
            self.why = str(absent)
            return None
        self._record(True, "")
        return found

    def save(self, notes: Any, block: bytes = b"") -> None:
        """Ends a lookup that missed. With None for `notes`, nothing is kept."""
        refusal = None
        if self.key is not None and notes is not None:
            refusal = _source_change() or store.write(self.key, json.dumps(notes).encode() + b"\n" + block)
        why = self.why or "not made before, or evicted since"
        self._record(False, f"{why}; not kept, because {refusal}" if refusal else why)

    def _record(self, hit: bool, why: str) -> None:
        seconds = max(0, time.perf_counter() - self.start - (sum(_seconds) - self.inner))
        _lookups.append(Lookup(self.kernel, self.what, hit, seconds, why))
        _counts[hit] += 1
        _seconds[hit] += seconds


def _source_change() -> str | None:
    """A module that was imported late may be newer than the source that the keys describe."""
    with contextlib.suppress(OSError):
        if _IMPORTED and _sources() == _IMPORTED:
            return None
    return "pallas_sim's source has changed since it was imported"


def what_changed(kernel: str, parts: dict[str, str]) -> str:
    """Compares the parts of a key with those of the last miss under the same name, and remembers them."""
    key = hashlib.sha256(f"last {kernel}".encode()).hexdigest()
    parts = {name: hashlib.sha256(part.encode()).hexdigest()[:16] for name, part in parts.items()}
    try:
        last = json.loads(store.read(key))
    except store.Absent:
        last = parts
    store.write(key, json.dumps(parts).encode())
    changed = [name for name, part in parts.items() if last.get(name) != part]
    return f"differs from the last kernel of this name in: {', '.join(changed)}" if changed else ""

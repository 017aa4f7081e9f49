"""Keeps XLA's own programs, the code around the kernels, in the cache's folder too."""

import contextlib
from collections.abc import Iterator

import jax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.cache import store
from pallas_sim.kernels.cache.entries import key_of


class _Programs:
    """What JAX expects of a compilation cache. `machine` tells apart processors that share the folder."""

    def __init__(self, machine: object) -> None:
        self._machine = machine
        self._path = store.folder()

    def get(self, key: str) -> bytes | None:
        with contextlib.suppress(store.Absent):
            return store.read(key_of("program", self._machine, key))
        return None

    def put(self, key: str, value: bytes) -> None:
        store.write(key_of("program", self._machine, key), value)


@contextlib.contextmanager
def keeping_programs(machine: object) -> Iterator[None]:
    """For a process that is ours alone, since it changes JAX's settings. A cache of the user's own stays."""
    has_own = jax.config.jax_compilation_cache_dir  # type: ignore[attr-defined]
    if has_own or jax.default_backend() != "cpu" or not store.limit():
        yield
        return
    with compat.compilation_cache(_Programs(machine)):
        yield

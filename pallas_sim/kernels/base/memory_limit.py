"""Refuses what cannot fit in memory. Linux would grant it, and kill the process once it is used."""

import contextlib
import math
import os
import pathlib
from typing import Any

import jax

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_SURELY_FITS = 2**28  # bytes


def bytes_of(tree: Any) -> int:
    """Of arrays, or of their shapes and dtypes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))


def host_memory() -> float:
    limits = [math.inf]
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(ValueError, OSError):
            limits.append(int(pathlib.Path(path).read_text()))
    return min(limits)


def require_memory(size: int, what: str, cure: str) -> None:
    """Only the impossible is refused: the limit is that of all devices together, whatever is in use."""
    if size <= _SURELY_FITS:
        return
    own = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    limit = own * jax.device_count() if own else host_memory() * jax.process_count()
    if size > limit:
        raise MemoryError(
            f"{what} would need about {size / 1e9:,.1f} GB, but there are {limit / 1e9:,.1f}; {cure}"
        )

"""Refuses what cannot fit in memory. Linux would grant it, and kill the process once it is used."""

import math
from typing import Any

import jax

from pallas_sim.kernels.base.allowance import host_memory

_SURELY_FITS = 2**28  # bytes


def bytes_of(tree: Any) -> int:
    """Of arrays, or of their shapes and dtypes."""
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree) if hasattr(x, "dtype"))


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

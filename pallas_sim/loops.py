"""A scan whose gradient needs memory for only the square root of its length."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

_SHORT = 16  # trips: so few keep every carry


def checkpointed_scan(f: Callable[[Any, Array], tuple[Any, Any]], carry: Any, length: int) -> tuple[Any, Any]:
    """`lax.scan(f, carry, arange(length))`. The backward pass recomputes each stretch from its start."""
    f = jax.jit(f)  # traced once, however many scans call it

    def stretch(carry: Any, times: Array) -> tuple[Any, Any]:
        return lax.scan(f, carry, times)

    times = jnp.arange(length, dtype=jnp.int32)
    if length <= _SHORT:
        return stretch(carry, times)
    root = math.isqrt(length)
    size = next((k for k in range(root, root // 2, -1) if length % k == 0), root)
    whole = length - length % size
    carry, rows = lax.scan(jax.checkpoint(stretch, prevent_cse=False), carry, times[:whole].reshape(-1, size))
    rows = jax.tree.map(lambda x: x.reshape(whole, *x.shape[2:]), rows)
    if whole == length:
        return carry, rows
    carry, rest = stretch(carry, times[whole:])
    return carry, jax.tree.map(lambda *parts: jnp.concatenate(parts), rows, rest)

"""Long loops under reverse mode."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from pallas_sim.kernels import compat

_SHORT = 16  # trips: so few keep every carry


def checkpointed_scan(f: Callable[[Any, Array], tuple[Any, Any]], carry: Any, length: int) -> tuple[Any, Any]:
    """`lax.scan(f, carry, arange(length))`, whose gradient needs memory for the square root of `length`.

    The backward pass recomputes each stretch from its first carry.
    """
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


def differentiated_as(
    twin: Callable[..., Any], f: Callable[..., Any], keep: bool = False
) -> Callable[..., Any]:
    """`f`, with the derivative of `twin`: the same function in a slower form that reverse mode can follow.

    `keep` takes the value from `f` even then, which pays if the derivative does not need the twin's value.
    """

    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        value, tangent = sparse_jvp(twin, primals, tangents)
        return result(*primals) if keep else value, tangent

    result: Any = jax.custom_jvp(f)
    result.defjvp(jvp, symbolic_zeros=True)
    return result


def sparse_jvp(f: Callable[..., Any], primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    """`jax.jvp`, for tangents of which some are symbolic zeros."""
    leaves, tree = compat.flatten(primals)
    moved = {k: t for k, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)}

    def narrowed(given: dict[int, Array]) -> Any:
        return f(*tree.unflatten([given.get(k, x) for k, x in enumerate(leaves)]))

    return jax.jvp(narrowed, ({k: leaves[k] for k in moved},), (moved,))

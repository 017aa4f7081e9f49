"""Long loops and rare branches under reverse mode."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from pallas_sim import kernels
from pallas_sim.kernels import in_any_member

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


def iterate(f: Callable[[Any], Any], state: Any, n: int | Array) -> Any:
    """Applies `f` to a state `n` times, in a compiled loop. A gradient's memory grows as the root of `n`.

    Args:
        f: a function from a state to the next, of the same types.
        state: any pytree.
        n: how many times. Under `grad` it must not be traced.

    Returns:
        The last state.
    """
    if jnp.ndim(n) or not jnp.issubdtype(jnp.result_type(n), jnp.integer):
        raise TypeError(f"n must be a whole number of steps, but is {n!r}")
    if isinstance(n, jax.core.Tracer):
        return lax.fori_loop(jnp.zeros_like(n), n, lambda _, state: f(state), state)
    if n < 0:
        raise ValueError(f"n is {n}, but a number of steps cannot be negative")
    return checkpointed_scan(lambda state, _: (alike(f(state), state), None), alike(state), int(n))[0]


def alike(tree: Any, *others: Any) -> Any:
    """Inside a `shard_map`, where a carry's type must not change: as if all leaves varied alike."""
    leaves, structure = kernels.flatten(tree)
    return structure.unflatten(kernels.varying_alike([*leaves, *jax.tree.leaves(others)[:1]])[: len(leaves)])


def when(condition: Array, change: Callable[..., Any], x: Any, *rest: Any) -> Any:
    """`change(x, *rest)` if the condition holds, or else `x`. Unlike `cond`, it allows `grad` of `vmap`.

    Under `vmap` the work is skipped if no member of the batch needs it.

    Args:
        condition: one boolean.
        change: a function that returns a new `x`, of the same types.
        x: any pytree.
        *rest: further arguments for `change`.
    """

    def changed(x: Any, *rest: Any) -> Any:
        new = jax.checkpoint(change, prevent_cse=False)(x, *rest)
        return jax.tree.map(lambda new, old: lax.select(condition, new, old), alike(new, x), x)

    return lax.cond(in_any_member(condition), changed, lambda x, *_: x, alike(x), *rest)


def rarely(condition: Array, change: Callable[..., Any], x: Any, *rest: Any) -> Any:
    """`when`, as a loop of no trip or one, because XLA copies whatever passes through a `cond`.

    Args:
        condition: one boolean.
        change: a function that returns a new `x`, of the same types.
        x: any pytree.
        *rest: further arguments for `change`: every traced value that it reads.
    """

    def looped(condition: Array, x: Any, *rest: Any) -> Any:
        def trip(carry: Any) -> Any:
            return alike((jnp.zeros((), bool), change(carry[1], *rest)), carry)

        return lax.while_loop(lambda carry: carry[0], trip, alike((condition, x)))[1]

    return differentiated_as(lambda now, *args: when(now, change, *args), looped, keep=True)(
        condition, x, *rest
    )


def differentiated_as(
    twin: Callable[..., Any], f: Callable[..., Any], keep: bool = False
) -> Callable[..., Any]:
    """`f`, with the derivative of `twin`: the same function in a slower form that reverse mode can follow.

    Args:
        twin: the function to differentiate.
        f: the function to run otherwise.
        keep: takes the value from `f` even under a derivative, which pays if that does not need the
            twin's value.
    """

    def jvp(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        value, tangent = sparse_jvp(twin, primals, tangents)
        return result(*primals) if keep else value, tangent

    result: Any = jax.custom_jvp(f)
    result.defjvp(jvp, symbolic_zeros=True)
    return result


def sparse_jvp(f: Callable[..., Any], primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
    """`jax.jvp`, for tangents of which some are symbolic zeros."""
    leaves, tree = kernels.flatten(primals)
    moved = {k: t for k, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)}

    def narrowed(given: dict[int, Array]) -> Any:
        return f(*tree.unflatten([given.get(k, x) for k, x in enumerate(leaves)]))

    return jax.jvp(narrowed, ({k: leaves[k] for k in moved},), (moved,))

"""Loops and indexing in the forms that the kernel compiler turns into plain loads, stores and branches.

Indices are never negative, which spares each access the wrap-around, and are int32 in either precision.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.lanes import ragged_loop

Index = Any  # an int, or an int32 scalar
T = TypeVar("T")


def _int32(index: Index) -> Index:
    return np.int32(index) if isinstance(index, int | np.integer) else index


def _corner(array: Any, index: tuple[Index, ...]) -> list[Index]:
    return [*map(_int32, index), *[np.int32(0)] * (array.ndim - len(index))]


def get(array: Any, *index: Index, size: int | None = None) -> Array:
    """`array[index]`. With `size`, the last index is the start of a run of that length."""
    sizes = [*[1] * (len(index) - 1), size or 1, *array.shape[len(index) :]]
    block = lax.dynamic_slice(array, _corner(array, index), sizes, allow_negative_indices=False)
    dropped = len(index) - (size is not None)
    return lax.squeeze(block, range(dropped)) if dropped else block


def put(array: Array, value: Any, *index: Index) -> Array:
    """The array with `value` where `get` would read it."""
    value = jnp.asarray(value, array.dtype)
    block = lax.expand_dims(value, range(array.ndim - value.ndim))
    return lax.dynamic_update_slice(array, block, _corner(array, index), allow_negative_indices=False)


def add(array: Array, value: Array, *index: Index) -> Array:
    """The array with `value` added where `get` would read it."""
    is_run = value.ndim > array.ndim - len(index)
    return put(array, get(array, *index, size=len(value) if is_run else None) + value, *index)


def row(tree: Any, j: Array) -> Any:
    """Item j of every leaf, for a j that is never negative."""
    return jax.tree.map(
        lambda x: lax.dynamic_index_in_dim(x, j, keepdims=False, allow_negative_indices=False), tree
    )


def with_row(tree: Any, k: Array, value: Any) -> Any:
    return jax.tree.map(
        lambda x, y: lax.dynamic_update_index_in_dim(x, y, k, 0, allow_negative_indices=False), tree, value
    )


def get_all(arrays: T, index: Index) -> T:
    return jax.tree.map(lambda array: get(array, index), arrays)


def put_all(arrays: T, values: Any, index: Index) -> T:
    return jax.tree.map(lambda array, value: put(array, value, index), arrays, values)


def loop(start: Index, stop: Index, body: Callable[[Index, T], T], carry: T) -> T:
    """A counted loop. Keep `start` the same for all environments, so that the counter is too."""
    start, stop = _int32(start), _int32(stop)
    if isinstance(start, np.integer) and isinstance(stop, np.integer):
        # fori_loop would count in int64 under x64.
        end, _ = lax.scan(lambda c, _: ((c[0] + 1, body(*c)), None), (start, carry), length=int(stop - start))
        return end[1]
    return lax.fori_loop(start, stop, body, carry)


def loop_used(used: Index, slots: int, body: Callable[[Index, T], T], carry: T) -> T:
    """A loop over the slots in use, which reverse mode can follow on every back end."""
    return loop(0, used, body, carry) if isinstance(used, int) else ragged_loop(used, slots, body, carry)


def loop_down(count: Index, body: Callable[[Index, T], T], carry: T) -> T:
    return loop(0, count, lambda i, carry: body(count - 1 - i, carry), carry)


def over(table: np.ndarray, body: Callable[..., T], carry: T) -> T:
    """Runs `carry = body(*row, carry)` for each row of a constant table of indices."""
    if not len(table):
        return carry
    rows = table.reshape(len(table), -1)
    return loop(0, len(rows), lambda i, carry: body(*get(rows, i), carry), carry)


def numbered(table: np.ndarray) -> np.ndarray:
    """The table with each row's number in front."""
    return np.column_stack([np.arange(len(table), dtype=np.int32), table])


def when(condition: Array, update: Callable[[T], T], carry: T) -> T:
    """A conditional update, which costs nothing if no environment of the block needs it."""
    return lax.cond(condition, update, lambda carry: carry, carry)


def choose(condition: Array, a: T, b: T) -> T:
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), a, b)


@jax.custom_jvp
def with_tangent(value: Any, like: Any) -> Any:
    """`value`, with the derivative of `like`."""
    return value


with_tangent.defjvp(lambda primals, tangents: (primals[0], tangents[1]))

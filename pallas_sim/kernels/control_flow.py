"""Loops and branches in the forms that compile best. Their carries and results are `indexed`.

Counters are int32 in either precision.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.indexing import Index, Records, indexed, indexed_as, plain
from pallas_sim.kernels.lanes import ragged_loop

T = TypeVar("T")


def _int32(index: Index) -> Index:
    return np.int32(index) if isinstance(index, int | np.integer) else index


def _for_lax(function: Callable[..., T]) -> Callable[..., T]:
    """`jax.lax` sees only plain arrays, while the function gets its last argument, the carry, `indexed`."""
    return lambda *args: plain(function(*args[:-1], indexed(args[-1])))


def loop(start: Index, stop: Index, body: Callable[[Index, T], T], carry: T) -> T:
    """A counted loop. Keep `start` the same for all environments, so that the counter is too."""
    start, stop = _int32(start), _int32(stop)
    trip = _for_lax(body)
    if not (isinstance(start, np.integer) and isinstance(stop, np.integer)):
        return indexed(lax.fori_loop(start, stop, trip, plain(carry)))

    # fori_loop would count in int64 under x64.
    def counted(state: tuple[Index, T], _: None) -> tuple[tuple[Index, T], None]:
        return (state[0] + 1, trip(*state)), None

    (_, carry), _ = lax.scan(counted, (start, plain(carry)), length=int(stop - start))
    return indexed(carry)


def loop_used(used: Index, slots: int, body: Callable[[Index, T], T], carry: T) -> T:
    """A loop over the slots in use, which reverse mode can follow on every back end."""
    if isinstance(used, int):
        return loop(0, used, body, carry)
    return indexed(ragged_loop(used, slots, _for_lax(body), plain(carry)))


def loop_down(count: Index, body: Callable[[Index, T], T], carry: T) -> T:
    return loop(0, count, lambda i, carry: body(count - 1 - i, carry), carry)


def loop_while(going: Callable[[T], Array], body: Callable[[T], T], carry: T) -> T:
    return indexed(lax.while_loop(_for_lax(going), _for_lax(body), plain(carry)))


def over_numbered(table: Records[Any] | np.ndarray, body: Callable[[Index, Any, T], T], carry: T) -> T:
    """Runs `carry = body(k, table[k], carry)` for each row of a constant table."""
    if not len(table):
        return indexed(carry)
    rows = indexed(table) if isinstance(table, np.ndarray) else table
    return loop(0, len(rows), lambda k, carry: body(k, rows[k], carry), carry)


def over(table: Records[Any] | np.ndarray, body: Callable[[Any, T], T], carry: T) -> T:
    """Runs `carry = body(row, carry)` for each row of a constant table."""
    return over_numbered(table, lambda _, row, carry: body(row, carry), carry)


def when(condition: Array, update: Callable[[T], T], carry: T) -> T:
    """A conditional update, which costs nothing if no environment of the block needs it."""
    return indexed(lax.cond(condition, _for_lax(update), lambda carry: carry, plain(carry)))


def choose(condition: Array, a: T, b: T) -> T:
    """`a` if the condition holds, or else `b`, for whole pytrees."""
    return indexed_as(b, jax.tree.map(lambda x, y: jnp.where(condition, x, y), plain(a), plain(b)))


@jax.custom_jvp
def _with_tangent(value: T, like: T) -> T:
    return value


_with_tangent.defjvp(
    lambda primals, tangents: (_with_tangent(*primals), tangents[1])
)  # for higher orders too


def with_tangent(value: T, like: T) -> T:
    """`value`, with the derivative of `like`."""
    return indexed_as(value, _with_tangent(plain(value), plain(like)))

"""A set of pairs, one bit each, which every environment walks at its own pace.

Environments of a block touch with different pairs. Walking the table of pairs together would run a collider
for each pair that any of them needs; walking the marks runs it as often as the busiest one needs.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.kernels import Index, get, loop_while, put

T = TypeVar("T")


def words_for(pairs: int) -> int:
    return -(-pairs // 32)


def no_marks(words: int) -> Array:
    return jnp.zeros(words, jnp.int32)


def mark(marks: Array, bit: Index, where: Array) -> Array:
    word = bit >> 5
    return put(marks, get(marks, word) | (where.astype(jnp.int32) << (bit & 31)), word)


def over_marked(marks: Array, words: range, visit: Callable[[Index, T], T], carry: T) -> T:
    """Runs `carry = visit(k, carry)` for each bit k that is set, counting from the first of `words`."""
    Cursor = tuple[Array, Array]  # a word, and its bits that are still to be visited

    def skip_empty(cursor: Cursor) -> Cursor:
        return loop_while(
            lambda at: (at[1] == 0) & (at[0] + 1 < words.stop),
            lambda at: (at[0] + 1, get(marks, at[0] + 1)),
            cursor,
        )

    def step(state: tuple[Cursor, T]) -> tuple[Cursor, T]:
        (word, bits), carry = state
        lowest = bits & -bits
        carry = visit(32 * (word - words.start) + lax.population_count(lowest - 1), carry)
        return skip_empty((word, bits ^ lowest)), carry

    start = skip_empty((jnp.int32(words.start - 1), jnp.int32(0)))
    return loop_while(lambda state: state[0][1] != 0, step, (start, carry))[1]

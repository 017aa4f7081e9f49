"""A set of pairs, one bit each, which every environment walks at its own pace.

Environments of a block touch with different pairs. Walking the table of pairs together would run a collider
for each pair that any of them needs; walking the bits runs it as often as the busiest one needs.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.kernels import Index, indexed, loop_while

T = TypeVar("T")


def words_for(pairs: int) -> int:
    return -(-pairs // 32)


def cleared(words: int) -> Array:
    return indexed(jnp.zeros(words, jnp.int32))


def set_if(bits: Array, bit: Index, condition: Array) -> Array:
    word = bit >> 5
    return bits.at[word].set(bits[word] | (condition.astype(jnp.int32) << (bit & 31)))


class _Cursor(NamedTuple):
    word: Array
    pending: Array  # its bits that are still to be visited


def over_set_bits(bits: Array, words: range, visit: Callable[[Index, T], T], carry: T) -> T:
    """Runs `carry = visit(k, carry)` for each bit k that is set, counting from the first of `words`."""

    def skip_empty(cursor: _Cursor) -> _Cursor:
        return loop_while(
            lambda at: (at.pending == 0) & (at.word + 1 < words.stop),
            lambda at: _Cursor(word=at.word + 1, pending=bits[at.word + 1]),
            cursor,
        )

    def step(state: tuple[_Cursor, T]) -> tuple[_Cursor, T]:
        at, carry = state
        lowest = at.pending & -at.pending
        carry = visit(32 * (at.word - words.start) + lax.population_count(lowest - 1), carry)
        return skip_empty(at._replace(pending=at.pending ^ lowest)), carry

    start = skip_empty(_Cursor(word=jnp.int32(words.start - 1), pending=jnp.int32(0)))
    return loop_while(lambda state: state[0].pending != 0, step, (start, carry))[1]

"""A kernel with one warp for each item. Row i of the item's problem belongs to lane i % 32."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.base.flat import WARP, Dialect, FlatKernel, Memory
from pallas_sim.kernels.base.layouts import TILE

Column = list[Array]  # a number for each row: one lane vector for every 32 rows


class Warp:
    """Operands and result have the "blocks" layout."""

    def __init__(
        self, dialect: Dialect, item: Array, memories: Sequence[Memory], sizes: Sequence[int], dtype: Any
    ) -> None:
        self.dialect, self.memories, self.dtype = dialect, memories, dtype
        self.length = sizes[-1]  # of the result
        within = item & np.int32(TILE - 1)
        self.origins = [(item - within) * np.int32(size) + within for size in sizes]
        self.rows = [lax.iota(jnp.int32, WARP) + np.int32(first) for first in range(0, self.length, WARP)]

    def _index(self, operand: int, element: Array) -> Array:
        return element * np.int32(TILE) + self.origins[operand]

    def read(self, operand: int, element: Array, offset: int, mask: Array) -> Array:
        """Each lane's `element + offset` where the mask is set, and 0 elsewhere."""
        value = self.memories[operand].read(self._index(operand, element), offset * TILE, (WARP,), mask)
        return self.where(mask, value)

    def vector(self, operand: int, length: int) -> Column:
        return [self.read(operand, rows, 0, rows < length) for rows in self.rows]

    def write(self, result: Column) -> None:
        for rows, x in zip(self.rows, result):
            self.memories[-1].write(self._index(-1, rows), 0, x, rows < self.length)

    def where(self, mask: Array, x: Array) -> Array:
        return lax.select_n(mask, lax.full_like(x, 0), x)

    def pick(self, x: Array, row: int) -> Array:
        """From the lane vector that holds `row`."""
        return self.dialect.pick(x, np.int32(row % WARP))

    def with_row(self, column: Column, row: int, value: Array) -> Column:
        """`value` is a lane vector, of which the row's own lane counts."""
        part = row // WARP
        return [
            *column[:part],
            lax.select_n(self.rows[part] == row, column[part], value),
            *column[part + 1 :],
        ]


def kernel_of(
    name: str, method: Callable[[Warp], None], count: int, operands: Sequence[Array], active: Array
) -> tuple[FlatKernel, list[Array]]:
    """The kernel and its inputs. An item that is not `active` gets no result."""
    sizes, dtype = [math.prod(x.shape[1:-1]) for x in (*operands, operands[-1])], operands[-1].dtype

    def body(dialect: Dialect, item: Any, ins: Sequence[Memory], outs: Sequence[Memory], _: Any) -> None:
        lax.cond(
            ins[0].read(item),
            lambda: method(Warp(dialect, item, [*ins[1:], *outs], sizes, dtype)),
            lambda: None,
        )

    result = jax.ShapeDtypeStruct(operands[-1].shape, dtype)
    return FlatKernel(name, body, count, [result]), [active, *operands]

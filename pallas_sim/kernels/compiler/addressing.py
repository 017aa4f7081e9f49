"""Where a block of items finds one element of a buffer, for each memory layout."""

from collections.abc import Callable, Collection
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.kernels.base.flat import Memory
from pallas_sim.kernels.base.layouts import TILE
from pallas_sim.kernels.compiler.scalar.ir import Buffer

_int = np.int32
_START, _UNIT = _int(0), _int(1)
_PADDABLE = 16384  # elements per item


def is_paddable(buffer: Buffer) -> bool:
    """Whether a back end that pads the last block's rows does so for this buffer."""
    return buffer.layout == "batch_first" and 0 < buffer.size <= _PADDABLE


class Block:
    """The items of one program. With no lanes, it is not vectorised and all its values are scalars."""

    def __init__(self, program_id: Any, lanes: int | None, count: Any, padded: bool = False) -> None:
        self.program_id, self.count, self.padded = program_id, count, padded
        self.shape = (lanes,) if lanes else ()
        self.lanes = lanes or 1
        self.valid: Any = None
        self.part: Any = None  # which of the partial sums this program adds to
        self.contested: Collection[Buffer] = ()  # where a spare lane would race with the last item's writes
        if lanes:
            self.lane = lax.iota(jnp.int32, lanes)
            self.first = program_id * _int(lanes)
            self.valid = self.first + self.lane < count
            self.item = lax.min(self.first + self.lane, count - _int(1))  # spare lanes repeat the last item

    def spread(self, value: Any) -> Any:
        return value if np.shape(value) == self.shape else lax.broadcast_in_dim(value, self.shape, ())


class Address:
    """Element e of a buffer is at `origin + e * stride`, in adjacent lanes if `origin` is a scalar."""

    def __init__(self, block: Block, buffer: Buffer, memory: Memory, memo: Callable[..., Any]) -> None:
        self.block, self.buffer, self.memory, self.memo = block, buffer, memory, memo
        self.origin: Any = _START
        self.stride: Any = _UNIT
        self.owned = buffer.kind == "scratch"  # whether spare lanes have memory of their own
        self.skips_padding = False
        if self.owned:
            self.stride = _int(block.lanes)
        elif buffer.layout == "blocks":
            self.stride, self.owned = _int(TILE), block.lanes <= TILE
            last = (block.count - _int(1)) | _int(TILE - 1)
            self.origin = self._in_tiles(
                block.first if self.owned else lax.min(block.first + block.lane, last)
            )
            self.in_a_tile: Any = None if self.owned else block.first + block.lane <= last
        elif is_paddable(buffer) and block.padded:
            self.origin, self.owned = block.first * _int(buffer.size), True
            if buffer.size > 1:
                self.origin += block.lane * _int(buffer.size)
        elif buffer.layout == "batch_last" or (buffer.layout and buffer.size == 1):
            self.origin, self.stride = block.first, block.count
        elif buffer.layout:
            self.origin = block.item * _int(buffer.size)
        elif buffer.kind == "output" and block.part is not None:
            self.origin = block.part * _int(buffer.size)

    def _in_tiles(self, item: Any) -> Any:
        within = item & _int(TILE - 1)
        return (item - within) * _int(self.buffer.size) + within

    def _index(self, element: Any) -> Any:
        step = element if self.stride is _UNIT else lax.mul(element, self.stride)
        if self.buffer.layout and np.shape(step) and not np.shape(self.origin):
            step = lax.add(step, self.block.lane)
        return step if self.origin is _START else lax.add(self.origin, step)

    def _locate(self, element: Any, offset: int) -> tuple[Any, int]:
        offset += self.buffer.start
        if not isinstance(self.stride, np.integer):
            return self._index(element + _int(offset)), 0
        # Accesses to one record must share their index, by which a back end recognises them.
        key = id(self.origin), bool(self.buffer.layout), int(self.stride), id(element)
        return self.memo(key, element, lambda: self._index(element)), offset * int(self.stride)

    def read(self, element: Any, offset: int) -> Any:
        index, offset = self._locate(element, offset)
        if not self.buffer.layout:
            return self.memory.read(index, offset, np.shape(index))
        if self.buffer.layout == "blocks" and not np.shape(index) and not isinstance(element, np.generic):
            # A loop reads only the start of each tile, a pattern that the hardware does not foresee.
            self.memory.prefetch(index, offset + self.buffer.size * TILE)
        ragged = not self.owned and (not np.shape(self.origin) or self.buffer in self.block.contested)
        return self.memory.read(index, offset, self.block.shape, self.block.valid if ragged else None)

    def add(self, element: Any, offset: int, value: Any) -> None:
        index, offset = self._locate(element, offset)
        if np.shape(index) or not self.buffer.is_compensated:
            self.memory.add(index, offset, value)
            return
        # Kahan's summation. An infinite total must not leave NaN behind.
        second = offset + self.buffer.size // 2
        before, term = self.memory.read(index, offset), lax.add(value, self.memory.read(index, second))
        after = lax.add(before, term)
        lost = lax.sub(term, lax.sub(after, before))
        self.memory.write(index, offset, after)
        self.memory.write(index, second, lax.select(lax.is_finite(lost), lost, lost.dtype.type(0)))

    def write(self, element: Any, offset: int, value: Any, mask: Any) -> None:
        """`mask` excludes spare lanes, unless it is `block.valid` itself or None."""
        index, offset = self._locate(element, offset)
        value = self.block.spread(value)
        if self.buffer.layout == "blocks" and mask is self.block.valid:
            # Padding is zero, so that equal states are equal bit for bit.
            value, mask = lax.select(mask, value, lax.full_like(value, 0)), self.in_a_tile
        elif self.buffer.layout == "blocks":
            self.skips_padding = True
        elif self.owned and mask is self.block.valid:
            mask = None
        self.memory.write(index, offset, value, mask, self.owned)

    def clear(self, spare: Any, element: Any, _: None) -> None:
        mask = spare if self.owned else lax.bitwise_and(spare, self.in_a_tile)
        zeros = self.block.spread(self.buffer.dtype.type(0))
        self.memory.write(*self._locate(element, 0), zeros, mask, self.owned)

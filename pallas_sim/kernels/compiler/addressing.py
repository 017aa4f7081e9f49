"""Where a block of items finds one element of a buffer, for each memory layout."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.kernels.compiler.ir import Buffer
from pallas_sim.kernels.flat import Memory
from pallas_sim.kernels.layouts import TILE

_int = np.int32


class Block:
    """The items of one program. With no lanes, it is not vectorised and all its values are scalars."""

    def __init__(self, program_id: Any, lanes: int | None, count: Any) -> None:
        self.program_id, self.count = program_id, count
        self.shape = (lanes,) if lanes else ()
        self.lanes = lanes or 1
        self.valid: Any = None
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
        self.origin: Any = _int(0)
        self.stride: Any = 1
        self.owned = buffer.kind == "scratch"  # whether spare lanes have memory of their own
        if self.owned:
            self.stride = block.lanes
        elif buffer.layout == "blocks":
            self.stride, self.owned = TILE, block.lanes <= TILE
            last = (block.count - _int(1)) | _int(TILE - 1)
            self.origin = self._in_tiles(
                block.first if self.owned else lax.min(block.first + block.lane, last)
            )
            self.in_a_tile = None if self.owned else block.first + block.lane <= last
        elif buffer.layout == "batch_last" or (buffer.layout and buffer.size == 1):
            self.origin, self.stride = block.first, block.count
        elif buffer.layout:
            self.origin = block.item * _int(buffer.size)

    def _in_tiles(self, item: Any) -> Any:
        within = item & _int(TILE - 1)
        return (item - within) * _int(self.buffer.size) + within

    def _locate(self, element: Any, offset: int) -> tuple[Any, int]:
        def index(extra: int) -> Any:
            step = element + _int(extra) if extra else element
            step = (
                step
                if isinstance(self.stride, int) and self.stride == 1
                else lax.mul(step, _scalar(self.stride))
            )
            if not self.buffer.layout:
                return step
            if np.shape(step) and not np.shape(self.origin):
                step = lax.add(step, self.block.lane)
            return step if isinstance(self.origin, np.generic) else lax.add(self.origin, step)

        offset += self.buffer.start
        key = id(self.origin) if self.buffer.kind != "scratch" and self.buffer.layout else self.stride
        if isinstance(self.stride, int):
            return self.memo(
                (key, self.buffer.kind, id(element)), element, functools.partial(index, 0)
            ), offset * self.stride
        return index(offset), 0

    def read(self, element: Any, offset: int) -> Any:
        index, offset = self._locate(element, offset)
        if not self.buffer.layout:
            return self.memory.read(index, offset, np.shape(index))
        ragged = not self.owned and not np.shape(self.origin)
        return self.memory.read(index, offset, self.block.shape, self.block.valid if ragged else None)

    def write(self, element: Any, offset: int, value: Any, mask: Any) -> None:
        """`mask` excludes spare lanes, unless it is `block.valid` itself or None."""
        index, offset = self._locate(element, offset)
        value = self.block.spread(value)
        if self.buffer.layout == "blocks" and mask is self.block.valid:
            # Padding is zero, so that equal states are equal bit for bit.
            value, mask = lax.select(mask, value, lax.full_like(value, 0)), self.in_a_tile
        self.memory.write(index, offset, value, mask, self.owned)


def _scalar(number: Any) -> Any:
    return _int(number) if isinstance(number, int) else number

"""Long batch-first rows, which one routine transposes tile by tile, by way of the stack.

Written out in place, the transposes of a thousand elements take LLVM longer than 10,000 operations do.
"""

from collections.abc import Callable, Sequence

import numpy as np

from pallas_sim.kernels.targets.cpu import memory
from pallas_sim.kernels.targets.cpu.memory import Pointer, Ramp
from pallas_sim.kernels.targets.cpu.text import Function, Operand, Type, literal

_TILE = 16  # elements
_MANY = 3  # tiles: fewer are quick enough in place
_ZERO = literal(0, Type(np.dtype(np.int32)))


def load_records(
    f: Function, ref: Pointer, index: Operand | Ramp, lanes: int, offsets: Sequence[int]
) -> dict[int, Operand]:
    """As `memory.load_records`, but the result may hold only some of the offsets."""
    fields: dict[int, Operand] = {}
    if isinstance(index, Ramp) and (starts := _tiles(offsets)):
        mover = _Mover(f, ref, index, lanes, _read_tile)
        for start in starts:
            mover.move(start)
            fields.update((start + k, x) for k, x in enumerate(_columns(f, mover.tile, lanes)))
    rest = [offset for offset in offsets if offset not in fields]
    return fields | (memory.load_records(f, ref, index, lanes, rest) if rest else {})


def store_records(
    f: Function, ref: Pointer, index: Operand | Ramp, fields: dict[int, Operand], mask: Operand | None
) -> None:
    rest = dict(fields)
    if isinstance(index, Ramp) and not mask and (starts := _tiles(sorted(fields))):
        mover = _Mover(f, ref, index, fields[starts[0]].type.lanes, _write_tile)
        for start in starts:
            _set_columns(f, mover.tile, [rest.pop(start + k) for k in range(_TILE)])
            mover.move(start)
    if rest:
        memory.store_records(f, ref, index, rest, mask)


def _tiles(offsets: Sequence[int]) -> list[int]:
    """The first offset of each whole tile, or none if they are few."""
    starts = [run[0] for run in memory.groups(offsets, _TILE, gaps=False) if len(run) == _TILE]
    return starts if len(starts) >= _MANY else []


class _Mover:
    """Calls `routine` on one tile of the rows after another. `tile` holds its columns."""

    def __init__(
        self, f: Function, ref: Pointer, index: Ramp, lanes: int, routine: Callable[..., None]
    ) -> None:
        self.f, self.ref, self.index = f, ref, index
        self.tile, self.symbol = Pointer(f.fresh(), ref.dtype), f.fresh("transpose")
        f.reserve(self.tile.name, _TILE * lanes * ref.dtype.itemsize)
        inner = Function(f.definitions)
        routine(
            inner, Pointer("%rows", ref.dtype), Pointer("%tile", ref.dtype), Ramp(_ZERO, index.step), lanes
        )
        header = f"define internal void @{self.symbol}(ptr noalias %rows, ptr noalias %tile) noinline #0 {{"
        f.definitions[self.symbol] = "\n".join([header, *inner.lines, "  ret void", "}"])

    def move(self, offset: int) -> None:
        rows = memory.address_of(self.f, self.ref, self.index.start, offset)
        self.f.do(f"call void @{self.symbol}({rows}, ptr {self.tile.name})")


def _read_tile(f: Function, rows: Pointer, tile: Pointer, index: Ramp, lanes: int) -> None:
    fields = memory.load_records(f, rows, index, lanes, range(_TILE))
    _set_columns(f, tile, [fields[k] for k in range(_TILE)])


def _write_tile(f: Function, rows: Pointer, tile: Pointer, index: Ramp, lanes: int) -> None:
    memory.store_records(f, rows, index, dict(enumerate(_columns(f, tile, lanes))), None)


def _columns(f: Function, tile: Pointer, lanes: int) -> list[Operand]:
    return [memory.load(f, tile, _ZERO, k * lanes, lanes, None) for k in range(_TILE)]


def _set_columns(f: Function, tile: Pointer, columns: Sequence[Operand]) -> None:
    for k, column in enumerate(columns):
        memory.store(f, tile, _ZERO, k * column.type.lanes, column, None, False)

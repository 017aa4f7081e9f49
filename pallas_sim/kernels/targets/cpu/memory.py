"""Loads and stores in LLVM: adjacent lanes, gathers, and whole records that are transposed in registers.

Loading each lane's record with 128-bit loads and transposing beats one hardware gather per field.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pallas_sim.kernels.targets.cpu import machine
from pallas_sim.kernels.targets.cpu.text import Function, Operand, Type, element_type, literal

SINK = "%sink"  # 16 bytes of stack, where inactive lanes store their records
_GROUP_BYTES = 16


class Pointer(NamedTuple):
    name: str
    dtype: np.dtype  # as stored: a boolean takes a byte


class Ramp(NamedTuple):
    """The index `start + lane * step`."""

    start: Operand
    step: int


def pointer(name: str, dtype: np.dtype) -> Pointer:
    return Pointer(name, np.dtype(np.uint8) if dtype.kind == "b" else dtype)


def _advance(f: Function, ref: Pointer, base: str, steps: object) -> str:
    return f.untyped(f"getelementptr {element_type(ref.dtype)}, {base}, {steps}")


def address_of(f: Function, ref: Pointer, index: Operand, offset: int) -> str:
    """A pointer, or for an index with lanes a vector of them, with its type."""
    base = f"ptr {_advance(f, ref, f'ptr {ref.name}', f'i64 {offset}')}" if offset else f"ptr {ref.name}"
    return f"{f'<{index.type.lanes} x ptr>' if index.type.lanes else 'ptr'} {_advance(f, ref, base, index)}"


def _masked(
    f: Function, name: str, type: Type, address: str, mask: Operand, value: Operand | None = None
) -> str:
    """A call of one of LLVM's masked memory intrinsics."""
    name = f"llvm.masked.{name}.{type.suffix}.{f'v{type.lanes}p0' if address[0] == '<' else 'p0'}"
    align = f"i32 {type.dtype.itemsize}"
    if value is None:
        return f.call_text(type, name, address, align, mask, literal(0, type))
    return f.call_text("void", name, value, address, align, mask)


def load(f: Function, ref: Pointer, index: Operand, offset: int, lanes: int, mask: Operand | None) -> Operand:
    type, address = Type(ref.dtype, lanes), address_of(f, ref, index, offset)
    if index.type.lanes:
        return f.emit(type, _masked(f, "gather", type, address, mask or literal(True, type.of(bool))))
    if mask is None:
        return f.emit(type, f"load {type}, {address}, align {ref.dtype.itemsize}")
    if lanes:
        return f.emit(type, _masked(f, "load", type, address, mask))
    return f.emit(type, f"load {type}, ptr {f.untyped(f'select {mask}, {address}, ptr {ref.name}')}")


def store(
    f: Function, ref: Pointer, index: Operand, offset: int, value: Operand, mask: Operand | None, owned: bool
) -> None:
    type, address, how = value.type, address_of(f, ref, index, offset), ""
    if index.type.lanes:
        f.do(_masked(f, "scatter", type, address, mask or literal(True, type.of(bool)), value))
        return
    if mask and not type.lanes:
        address = f"ptr {f.untyped(f'select {mask}, {address}, ptr {SINK}')}"
    elif mask and owned:
        value = f.select(mask, value, f.emit(type, f"load {type}, {address}, align {ref.dtype.itemsize}"))
        # LLVM would turn this blend into a masked store, which before AVX-512 is slow, above all on AMD.
        how = "" if machine.host().vector_bytes == 64 else "volatile "
    elif mask:
        f.do(_masked(f, "store", type, address, mask, value))
        return
    f.do(f"store {how}{value}, {address}, align {ref.dtype.itemsize}")


def prefetch(f: Function, ref: Pointer, index: Operand, offset: int) -> None:
    f.do(
        f.call_text("void", "llvm.prefetch.p0", address_of(f, ref, index, offset), "i32 0", "i32 3", "i32 1")
    )


def group_size(dtype: np.dtype, lanes: int) -> int:
    """How many adjacent fields move together, or 0 where records cannot be transposed."""
    size = _GROUP_BYTES // dtype.itemsize
    return size if dtype.itemsize >= 4 and lanes >= size and not lanes & (lanes - 1) else 0


def groups(offsets: Sequence[int], size: int, gaps: bool) -> Iterator[list[int]]:
    """Splits offsets into runs that each span at most `size` elements."""
    run: list[int] = []
    for offset in sorted(offsets):
        if run and (offset - run[0] >= size or (not gaps and offset != run[-1] + 1)):
            yield run
            run = []
        run.append(offset)
    yield run


def _transposed(f: Function, rows: Sequence[Operand]) -> list[Operand]:
    """Transposes each 128-bit square that the rows form. Doing it twice changes nothing."""
    size, lanes = len(rows), rows[0].type.lanes

    def interleaved(a: Operand, b: Operand, width: int) -> list[Operand]:
        def order(half: int) -> Iterator[int]:
            for start in range(half * size // 2, lanes, size):
                for piece in range(start, start + size // 2, width):
                    yield from (*range(piece, piece + width), *range(lanes + piece, lanes + piece + width))

        return [f.shuffle(a, b, order(half)) for half in (0, 1)]

    if size == 2:
        return interleaved(rows[0], rows[1], 1)
    upper, lower = interleaved(rows[0], rows[1], 1), interleaved(rows[2], rows[3], 1)
    return interleaved(upper[0], lower[0], 2) + interleaved(upper[1], lower[1], 2)


def _joined(f: Function, parts: Sequence[Operand]) -> Operand:
    if len(parts) == 1:
        return parts[0]
    left, right = _joined(f, parts[: len(parts) // 2]), _joined(f, parts[len(parts) // 2 :])
    return f.shuffle(left, right, range(2 * left.type.lanes))


def _of_lane(f: Function, index: Operand | Ramp, lane: int) -> tuple[Operand, int]:
    return (index.start, lane * index.step) if isinstance(index, Ramp) else (f.lane(index, lane), 0)


def _are_whole_rows(index: Operand | Ramp, offsets: Sequence[int]) -> bool:
    """Whether the lanes' records are short and fill a stretch of memory, which moves as whole vectors."""
    return isinstance(index, Ramp) and index.step == len(offsets) == offsets[-1] + 1 - offsets[0] <= 3


def load_records(
    f: Function, ref: Pointer, index: Operand | Ramp, lanes: int, offsets: Sequence[int]
) -> dict[int, Operand]:
    """The elements at `index + offset` by offset, or none if gathers are better. Only their span is read."""
    size, first, last = group_size(ref.dtype, lanes), offsets[0], offsets[-1]
    if _are_whole_rows(index, offsets):
        rows = load(f, ref, _of_lane(f, index, 0)[0], first, lanes * len(offsets), None)
        return {k: f.shuffle(rows, None, range(k - first, rows.type.lanes, len(offsets))) for k in offsets}
    runs = list(groups(offsets, size, gaps=True))
    if len(runs) == len(offsets):
        return {}
    width = min(size, last + 1 - first)
    starts = [min(run[0], last + 1 - width) for run in runs]
    pieces: list[list[Operand]] = [[] for _ in runs]
    for lane in range(lanes):
        own, shift = _of_lane(f, index, lane)
        for start, loaded in zip(starts, pieces):
            piece = load(f, ref, own, shift + start, width, None)
            loaded.append(
                piece if width == size else f.shuffle(piece, None, (min(k, width) for k in range(size)))
            )
    fields = {}
    for run, start, loaded in zip(runs, starts, pieces):
        columns = _transposed(f, [_joined(f, loaded[row::size]) for row in range(size)])
        fields.update({offset: columns[offset - start] for offset in run})
    return fields


def store_records(
    f: Function, ref: Pointer, index: Operand | Ramp, fields: dict[int, Operand], mask: Operand | None
) -> None:
    """Stores `fields[offset]` at `index + offset`, lane after lane."""
    offsets = sorted(fields)
    lanes = fields[offsets[0]].type.lanes
    unused = Operand(Type(ref.dtype, lanes), "poison")
    if _are_whole_rows(index, offsets) and not mask:
        columns = _joined(f, [fields[offset] for offset in offsets] + [unused] * (len(offsets) % 2))
        whole = f.shuffle(
            columns, None, (k * lanes + lane for lane in range(lanes) for k in range(len(offsets)))
        )
        store(f, ref, _of_lane(f, index, 0)[0], offsets[0], whole, None, False)
        return
    size = group_size(ref.dtype, lanes)
    runs = list(groups(offsets, size, gaps=False))
    rows = [_transposed(f, [fields[offset] for offset in run] + [unused] * (size - len(run))) for run in runs]
    for lane in range(lanes):
        (own, shift), start = _of_lane(f, index, lane), lane - lane % size
        for run, row in zip(runs, rows):
            address = address_of(f, ref, own, shift + run[0])
            if mask:
                address = f"ptr {f.untyped(f'select {f.lane(mask, lane)}, {address}, ptr {SINK}')}"
            piece = f.shuffle(row[lane % size], None, range(start, start + len(run)))
            f.do(f"store {piece}, {address}, align {ref.dtype.itemsize}")


def add_records(f: Function, ref: Pointer, index: Operand, terms: dict[int, Operand]) -> None:
    """Adds `terms[offset]` at `index + offset`, lane after lane, because lanes may share an index."""
    addition = "fadd" if ref.dtype.kind == "f" else "add"

    def add(own: Operand, offset: int, term: Operand) -> None:
        total = f.binary(addition, load(f, ref, own, offset, term.type.lanes, None), term)
        store(f, ref, own, offset, total, None, False)

    lanes = index.type.lanes
    if not lanes:
        for offset, term in terms.items():
            add(index, offset, term)
        return
    size = group_size(ref.dtype, lanes)
    unused = Operand(Type(ref.dtype, lanes), "poison")
    runs = list(groups(list(terms), size, gaps=False))
    rows = [_transposed(f, [terms[offset] for offset in run] + [unused] * (size - len(run))) for run in runs]
    for lane in range(lanes):
        own, start = f.lane(index, lane), lane - lane % size
        for run, row in zip(runs, rows):
            add(own, run[0], f.shuffle(row[lane % size], None, range(start, start + len(run))))

"""Pass: cuts a long stretch of code without branches into functions, which keep their values in one frame.

LLVM's register allocator takes more than linear time on one long block, and spills again what it has just
loaded. Such code outgrows the instruction cache, so its time goes with its length. Here a value is stored
at most once, and the one that gives up its register is the one that is needed last (Belady's rule).
"""

import collections
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pallas_sim.kernels.targets.cpu.machine import Processor
from pallas_sim.kernels.targets.cpu.text import Function, stored_bytes

_PIECE = 1000  # instructions
_LONG = 3 * _PIECE
_SPARE_REGISTERS = 2  # for constants, and for what one instruction needs
_CACHE_LINE = 64
_PER_PREFETCH = 8  # instructions of a stretch, at least
_NAME = re.compile(r"%[\w.]+")
_POINTER = re.compile(r"ptr (%[\w.]+)")
_CALL = re.compile(r"call [^@]*@(?!llvm\.)")
_CONTROL = re.compile(r"\S|  (?:br|switch) |  \S+ = phi ")


class Rows(NamedTuple):
    """A buffer of which each program has the next so many bytes."""

    pointer: str
    bytes: int
    is_input: bool


class _Instruction(NamedTuple):
    text: str
    result: str | None
    operands: list[str]


def _parsed(text: str) -> _Instruction:
    names = _NAME.findall(text)
    result = names.pop(0) if text.startswith("  %") else None
    return _Instruction(text, result, list(dict.fromkeys(names)))


def outline(f: Function, processor: Processor, rows: Sequence[Rows]) -> None:
    blocks = [list(lines) for _, lines in itertools.groupby(f.lines, lambda line: not _CONTROL.match(line))]
    longest = max(blocks, key=len, default=[])
    if len(longest) < _LONG:
        return
    uses = collections.Counter(name for line in f.lines for name in _parsed(line).operands)
    registers = processor.vector_registers - _SPARE_REGISTERS
    f.lines = []
    for lines in blocks:
        is_long = len(lines) >= _LONG and not _CONTROL.match(lines[0])
        if is_long and (stretch := _Stretch(f, lines, uses)).can_move():
            stretch.call(registers, rows if lines is longest else ())
        else:
            f.lines += lines


def _with_late_products(code: Sequence[_Instruction], uses: dict[str, int]) -> Iterator[_Instruction]:
    """Moves a product to the only sum that uses it. They can then fuse, and it needs no register."""
    terms = {name for x in code if " = fadd " in x.text or " = fsub " in x.text for name in x.operands}
    waiting = {}
    for x in code:
        if x.result in terms and uses[x.result] == 1 and " = fmul " in x.text:
            waiting[x.result] = x
        else:
            yield from (waiting.pop(name) for name in x.operands if name in waiting)
            yield x


def _prefetch(f: Function, rows: Rows, piece: int, pieces: int) -> None:
    """One piece's share of this program's results, or of the next one's arguments."""
    count = -(-rows.bytes // _CACHE_LINE)
    program = f.untyped(f"add i32 %program, {int(rows.is_input)}")
    program = f.untyped(f"zext i32 {program} to i64")
    start = f.untyped(f"getelementptr [{rows.bytes} x i8], ptr {rows.pointer}, i64 {program}")
    for line in range(piece * count // pieces, (piece + 1) * count // pieces):
        address = f.untyped(f"getelementptr i8, ptr {start}, i64 {_CACHE_LINE * line}")
        f.do(f.call_text("void", "llvm.prefetch.p0", f"ptr {address}", "i32 0", "i32 2", "i32 1"))


class _Stretch:
    def __init__(self, f: Function, lines: list[str], uses: dict[str, int]) -> None:
        self.f = f
        self.code = list(_with_late_products([_parsed(line) for line in lines], uses))
        inside = collections.Counter(name for x in self.code for name in x.operands)
        defined = dict.fromkeys(x.result for x in self.code if x.result)
        self.given = [name for name in inside if name not in defined]
        self.results = dict.fromkeys(name for name in defined if uses[name] > inside[name])
        self.last_use = {name: place for place, x in enumerate(self.code) for name in x.operands}
        self.slots: dict[str, int] = {}  # the place in the frame of each value that is there now
        self.free: dict[int, list[int]] = {}  # by size
        self.bytes = 0
        self.frame = f.fresh()

    def can_move(self) -> bool:
        """Numbers go in and out through the frame, and pointers go in as arguments."""
        pointers = {name for x in self.code for name in _POINTER.findall(x.text)}
        return all(name in self.f.types for name in (*set(self.given) - pointers, *self.results))

    def call(self, registers: int, rows: Sequence[Rows]) -> None:
        """Writes what takes the place of the stretch."""
        f, pieces = self.f, list(self._pieces())
        loads = self._plan_loads(pieces, registers)
        stored = {*self.results, *itertools.chain(*loads)}
        pointers = "".join(f", ptr {name}" for name in self.given if name not in f.types)
        prefetches = sum(x.bytes for x in rows) // _CACHE_LINE
        f.lines += [line for name in self.given if name in f.types for line in self._store(name)]
        for k, piece in enumerate(pieces):
            symbol = f.fresh("piece")
            body = "\n".join(self._body(piece, loads, stored))
            header = f"define internal void @{symbol}(ptr noalias {self.frame}{pointers}) noinline #0"
            f.definitions[symbol] = f"{header} {{\n{body}\n  ret void\n}}"
            if k + 1 < len(pieces) and prefetches * _PER_PREFETCH <= len(self.code):
                for buffer in rows:
                    _prefetch(f, buffer, k, len(pieces) - 1)
            f.do(f"call void @{symbol}(ptr {self.frame}{pointers})")
        f.reserve(self.frame, self.bytes)
        f.lines += [line for name in self.results for line in self._load(name, name)]

    def _pieces(self) -> Iterator[range]:
        """No cut parts an address from its access, or a product from its sum."""
        start = reach = 0
        for place, x in enumerate(self.code):
            last = self.last_use.get(x.result or "", 0)
            if x.result not in self.f.types or (" = fmul " in x.text and last <= place + 2):
                reach = max(reach, last)
            if place + 1 == len(self.code) or place >= max(reach, start + _PIECE):
                yield range(start, place + 1)
                start = place + 1

    def _plan_loads(self, pieces: list[range], registers: int) -> list[list[str]]:
        """For each instruction, the operands that are not in registers."""
        types = self.f.types
        later = collections.defaultdict(list)  # the places that use each value, the next one last
        for place in reversed(range(len(self.code))):
            for name in self.code[place].operands:
                later[name].append(place)
        loads = []
        for piece in pieces:
            floats: dict[str, int] = {}  # the next use of each that has a register
            others: set[str] = set()  # these are few, and left to LLVM
            for x in self.code[piece.start : piece.stop]:
                operands = [name for name in x.operands if name in types]
                loads.append([name for name in operands if name not in floats and name not in others])
                for name in operands:
                    later[name].pop()
                    floats.pop(name, None)
                if _CALL.search(x.text):  # which keeps no register
                    floats, operands = {}, []
                for name in (*operands, x.result or ""):
                    if name in types and types[name].dtype.kind != "f":
                        others.add(name)
                    elif name in types and later[name]:
                        floats[name] = later[name][-1]
                while len(floats) > registers:
                    del floats[max(floats, key=floats.__getitem__)]
        return loads

    def _body(self, piece: range, loads: list[list[str]], stored: set[str]) -> Iterator[str]:
        copies: dict[str, str] = {}  # the latest load of each value
        for place in piece:
            x = self.code[place]
            for name in loads[place]:
                copies[name] = self.f.fresh()
                yield from self._load(name, copies[name])
            yield _NAME.sub(lambda match: copies.get(match[0], match[0]), x.text)
            for name in x.operands:
                if self.last_use[name] == place and name in self.slots and name not in self.results:
                    self.free.setdefault(stored_bytes(self.f.types[name]), []).append(self.slots.pop(name))
            if x.result and x.result in stored:
                yield from self._store(x.result)

    def _address(self, name: str) -> tuple[str, str]:
        address = self.f.fresh()
        return address, f"  {address} = getelementptr i8, ptr {self.frame}, i32 {self.slots[name]}"

    # Volatile accesses stay as they were planned.

    def _load(self, name: str, copy: str) -> list[str]:
        address, line = self._address(name)
        return [line, f"  {copy} = load volatile {self.f.types[name]}, ptr {address}, align 1"]

    def _store(self, name: str) -> list[str]:
        size = stored_bytes(self.f.types[name])
        if not self.free.get(size):
            start = -(-self.bytes // size) * size
            self.free[size], self.bytes = [start], start + size
        self.slots[name] = self.free[size].pop()
        address, line = self._address(name)
        return [line, f"  store volatile {self.f.types[name]} {name}, ptr {address}, align 1"]

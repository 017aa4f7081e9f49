"""Pass: cuts a long stretch of arithmetic into functions, which hand values on through the stack.

LLVM's register allocator takes more than linear time on one long block. So many values are alive there that
most would be spilled anyway.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

from pallas_sim.kernels.targets.cpu.text import Function, stored_bytes

_PIECE = 1000  # instructions
_LONG = 3 * _PIECE
_NAME = re.compile(r"%[\w.]+")


def outline(f: Function) -> None:
    if len(f.lines) < _LONG:
        return
    names = [_NAME.findall(line) for line in f.lines]  # an instruction's result comes first
    last_use = {name: place for place, used in enumerate(names) for name in used}
    # A phi comes before the values that a loop hands back to it.
    last_use.update(
        (name, len(names)) for line, used in zip(f.lines, names) if " phi " in line for name in used
    )

    def is_arithmetic(place: int) -> bool:
        line = f.lines[place]
        return " = " in line and " phi " not in line and all(name in f.types for name in names[place])

    lines = []
    for arithmetic, group in itertools.groupby(range(len(names)), is_arithmetic):
        places = list(group)
        if arithmetic and len(places) >= _LONG:
            lines += _Stretch(f, names, last_use).calls(places)
        else:
            lines += [f.lines[place] for place in places]
    f.lines = lines


class _Stretch:
    def __init__(self, f: Function, names: Sequence[list[str]], last_use: dict[str, int]) -> None:
        self.f, self.names, self.last_use = f, names, last_use
        self.slots: dict[str, int] = {}  # the place in the frame of each value that is there now
        self.free: dict[int, list[int]] = {}  # by size
        self.bytes = 0
        self.frame = f.fresh()

    def calls(self, places: list[int]) -> list[str]:
        """What takes the place of these instructions."""
        defined = {self.names[place][0] for place in places}
        given = dict.fromkeys(name for place in places for name in self.names[place] if name not in defined)
        lines = [line for name in given for line in self._store(name)]
        count = len(places) // _PIECE
        for k in range(count):
            symbol = self.f.fresh("piece")
            body = "\n".join(self._piece(places[k * len(places) // count : (k + 1) * len(places) // count]))
            header = f"define internal void @{symbol}(ptr noalias {self.frame}) noinline #0"
            self.f.definitions[symbol] = f"{header} {{\n{body}\n  ret void\n}}"
            lines.append(f"  call void @{symbol}(ptr {self.frame})")
        self.f.reserve(self.frame, self.bytes)
        return lines + [line for name in self.slots if name in defined for line in self._load(name)]

    def _piece(self, places: list[int]) -> Iterator[str]:
        present: set[str] = set()
        for place in places:
            result, *operands = self.names[place]
            for name in operands:
                if name not in present:
                    present.add(name)
                    yield from self._load(name)
                if self.last_use[name] == place and name in self.slots:
                    self.free.setdefault(stored_bytes(self.f.types[name]), []).append(self.slots.pop(name))
            yield self.f.lines[place]
            present.add(result)
            if self.last_use[result] > places[-1]:
                yield from self._store(result)

    def _address(self, name: str) -> tuple[str, str]:
        address = self.f.fresh()
        return address, f"  {address} = getelementptr i8, ptr {self.frame}, i32 {self.slots[name]}"

    def _load(self, name: str) -> list[str]:
        address, line = self._address(name)
        return [line, f"  {name} = load {self.f.types[name]}, ptr {address}, align 1"]

    def _store(self, name: str) -> list[str]:
        size = stored_bytes(self.f.types[name])
        if not self.free.get(size):
            start = -(-self.bytes // size) * size
            self.free[size], self.bytes = [start], start + size
        self.slots[name] = self.free[size].pop()
        address, line = self._address(name)
        return [line, f"  store {self.f.types[name]} {name}, ptr {address}, align 1"]

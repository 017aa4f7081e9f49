"""Pass: keeps masks as wide as the numbers that they choose between, in optimised LLVM IR.

Before AVX-512, x86 has no registers for masks. Left alone, LLVM packs one into 16-bit lanes wherever it
leaves a basic block, and unpacks it for each use, which adds some ten cycles to every branch. The optimiser
would undo this pass, so it comes last.
"""

import re
from collections.abc import Iterator

_NAME = r"%[-\w.$]+"
_FUNCTION = re.compile(r"^define .*?^}", re.MULTILINE | re.DOTALL)
_LOGIC = re.compile(rf"  ({_NAME}) = (and|or|xor|phi|freeze)(?: disjoint)? <(\d+) x i1> (.*)")
_COMPARISON = re.compile(rf"  ({_NAME}) = [fi]cmp [a-z ]+ <(\d+) x ")
_SELECT = re.compile(rf"  ({_NAME}) = select <(\d+) x i1> ({_NAME}), <\d+ x i1> (.*), <\d+ x i1> (.*)")
_CONSTANT = re.compile(r"i1 (true|false|poison|undef)")
_NAMES = re.compile(_NAME)
_ARRIVAL = re.compile(rf"(?<=\[ ){_NAME}")


def widened(text: str, vector_bytes: int) -> str:
    return _FUNCTION.sub(lambda match: "\n".join(_Function(match[0], vector_bytes).rewritten()), text)


def _wide(name: str) -> str:
    return f"%wide.{name[1:]}"


class _Function:
    def __init__(self, text: str, vector_bytes: int) -> None:
        self.lines, self.vector_bytes = text.split("\n"), vector_bytes
        self.lanes: dict[str, int] = {}  # of each mask that gets a wide form
        for line in self.lines:
            if "cmp " in line and (match := _COMPARISON.match(line)):
                self.lanes[match[1]] = int(match[2])
            elif " x i1>" in line and (match := _LOGIC.match(line)):
                self.lanes.update(dict.fromkeys([match[1], *self._operands(match)], int(match[3])))
            elif " x i1>" in line and (match := _SELECT.match(line)):
                self.lanes.update(dict.fromkeys(_NAMES.findall(line), int(match[2])))

    @staticmethod
    def _operands(logic: re.Match[str]) -> list[str]:
        return (_ARRIVAL if logic[2] == "phi" else _NAMES).findall(logic[4])

    def _element(self, lanes: int) -> str:
        return "i64" if 8 * lanes <= self.vector_bytes else "i32"

    def _type(self, lanes: int) -> str:
        return f"<{lanes} x {self._element(lanes)}>"

    def _in_wide_form(self, operands: str, lanes: int) -> str:
        values = {"true": "-1", "false": "0"}
        operands = _CONSTANT.sub(lambda x: f"{self._element(lanes)} {values.get(x[1], x[1])}", operands)
        return _NAMES.sub(lambda x: _wide(x[0]) if x[0] in self.lanes else x[0], operands)

    def _widening(self, name: str) -> str:
        lanes = self.lanes[name]
        return f"  {_wide(name)} = sext <{lanes} x i1> {name} to {self._type(lanes)}"

    def rewritten(self) -> Iterator[str]:
        header, *body = self.lines
        if not self.lanes or not self.lanes.keys().isdisjoint(_NAMES.findall(header)):
            yield from self.lines
            return
        yield header
        for place, line in enumerate(body):
            names = _NAMES.findall(line)
            if self.lanes.keys().isdisjoint(names):
                yield line
            elif match := _LOGIC.match(line):
                lanes = int(match[3])
                operands = self._in_wide_form(match[4], lanes)
                yield f"  {_wide(match[1])} = {match[2]} {self._type(lanes)} {operands}"
            else:
                yield from self._using(line, names, place)

    def _using(self, line: str, names: list[str], place: int) -> Iterator[str]:
        """Any other instruction reads the sign bits, which costs nothing."""
        result = names.pop(0) if line.startswith("  %") else ""
        select = _SELECT.match(line)
        narrow = {name: f"%signs{place}.{name[1:]}" for name in names if name in self.lanes}
        for name, signs in narrow.items():
            yield f"  {signs} = icmp slt {self._type(self.lanes[name])} {_wide(name)}, zeroinitializer"
        if select:
            lanes = int(select[2])
            yes, no = (f"{self._type(lanes)} {self._in_wide_form(x, lanes)}" for x in select.group(4, 5))
            yield f"  {_wide(result)} = select <{lanes} x i1> {narrow[select[3]]}, {yes}, {no}"
            return
        yield _NAMES.sub(lambda x: narrow.get(x[0], x[0]), line)
        if result in self.lanes:
            yield self._widening(result)

"""The scalar program of one item: SSA values, structured control flow and flat arrays.

Besides the elementwise operations there are
    program_id              the index of the block
    lowest_in_block value   the least over the active lanes
    plus_lane, plus_lanes   a value plus the lane's number, and plus the number of lanes
    from_lane value, lane   the value in one lane, active or not
    input                   an array; attr is its Buffer
    alloc                   an array of undefined contents
    load  array, index      the element at index + attr
    store array, index, value, enabled     a new array with the element at index + attr replaced
    copy  array             the same contents in memory of their own
    put   value             element attr[1] of the output Buffer attr[0]
    put_all array           the whole of the output Buffer attr
    accumulate index, value    adds to a sum over all items; attr is (Buffer, offset)
    if    condition         regions (then, else)
    loop  go, *initial      the region maps (counter, *carries) to (go, *carries); attr is the number of
                            trips where that is known
Arrays are immutable until `allocate` places them in buffers and leaves these in their stead:
    read  index                   attr is (Buffer, offset)
    write index, value, enabled   attr is (Buffer, offset)
    move                          attr is (target Buffer, source Buffer)
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

BOOL, INDEX = np.dtype(bool), np.dtype(np.int32)
EFFECTS = frozenset({"accumulate", "put", "put_all", "write", "move"})


@dataclasses.dataclass(eq=False, slots=True)
class Buffer:
    """An operand or result of the kernel, or a piece of scratch memory."""

    kind: str  # "input", "output" or "scratch"
    number: int  # among the buffers of its kind
    dtype: np.dtype
    size: int  # elements per item, or in all if shared
    layout: str | None  # None if shared
    start: int = 0  # of a scratch buffer, in the scratch memory of its dtype
    scope: "Region | None" = None  # of a scratch buffer: the region outside which its contents are dead
    is_compensated: bool = False  # of a sum over items: its second half holds what the first has rounded away

    def __str__(self) -> str:
        return f"{self.kind}{self.number}"


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    dtype: np.dtype
    region: "Region | None"  # None for a constant
    size: int | None = None  # set for an array
    op: "Op | None" = None
    const: Any = None
    # An integer lies within these in every lane, active or not: they decide which index clamps can go.
    low: int = 0
    high: int = 0

    def _combine(self, name: str, other: "Index") -> "Index":
        assert self.region is not None
        return self.region.index_op(name, self, other)

    def __add__(self, other: "Index") -> "Index":
        return self._combine("add", other)

    def __mul__(self, other: "Index") -> "Index":
        return self._combine("mul", other)

    def __floordiv__(self, other: "Index") -> "Index":
        return self._combine("div", other)

    def __mod__(self, other: "Index") -> "Index":
        return self._combine("rem", other)

    __radd__, __rmul__ = __add__, __mul__


Index = int | Value


@dataclasses.dataclass(eq=False, slots=True)
class Op:
    name: str
    args: list[Value]
    results: list[Value]
    attr: Any = None
    regions: tuple["Region", ...] = ()


@dataclasses.dataclass(eq=False, slots=True)
class Region:
    index_op: Callable[[str, Index, Index], Index]  # the builder's, through which indices do arithmetic
    parent: "Region | None" = None
    is_loop: bool = False
    depth: int = 0
    params: list[Value] = dataclasses.field(default_factory=list)
    ops: list[Op] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)
    known: dict[Any, Value] = dataclasses.field(default_factory=dict)  # for reusing equal operations


def walk(region: Region) -> Iterator[Op]:
    for op in region.ops:
        yield op
        for inner in op.regions:
            yield from walk(inner)


def verify(region: Region, visible: frozenset[Value] = frozenset()) -> None:
    """Asserts that every value is defined before it is used, and that regions yield the right types."""
    defined = {*visible, *region.params}
    for op in region.ops:
        assert all(arg.region is None or arg in defined for arg in op.args), (
            f"{op.name} uses an undefined value"
        )
        for inner in op.regions:
            verify(inner, frozenset(defined))
            yielded = inner.results[1:] if op.name == "loop" else inner.results
            assert [(v.dtype, v.size) for v in yielded] == [(v.dtype, v.size) for v in op.results], op.name
        defined.update(op.results)
    assert all(v.region is None or v in defined for v in region.results), "an undefined value is yielded"


def render(program: Region, varying: frozenset[Value] | set[Value] = frozenset()) -> str:
    """The program as text. Values in `varying` are written with a star."""
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        if value.region is None:
            return str(value.const)
        return names.setdefault(value, f"{'*' if value in varying else '%'}{len(names)}")

    def typed(values: list[Value]) -> str:
        return ", ".join(f"{name(v)}: {v.dtype}{'' if v.size is None else [v.size]}" for v in values)

    def lines(region: Region, indent: str) -> Iterator[str]:
        for op in region.ops:
            attrs = op.attr if isinstance(op.attr, tuple) else () if op.attr is None else (op.attr,)
            words = [op.name, *map(name, op.args), *(f"<{attr}>" for attr in attrs)]
            yield f"{indent}{typed(op.results)}{' = ' if op.results else ''}{' '.join(words)}"
            for inner in op.regions:
                yield f"{indent}  ({typed(inner.params)}) ->"
                yield from lines(inner, indent + "    ")
                yield f"{indent}    yield {' '.join(map(name, inner.results))}"

    return "\n".join(lines(program, ""))

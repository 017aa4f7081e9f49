"""Builds the scalar program. Operations are folded, shared and lifted out of loops as they are made."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from pallas_sim.kernels.compiler.scalar import fold
from pallas_sim.kernels.compiler.scalar.ir import BOOL, INDEX, Buffer, Index, Op, Region, Value

_COMMUTATIVE = {"add", "mul", "rounded_mul", "and", "or", "xor", "min", "max", "eq", "ne"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_SMALL_OFFSET = 2**16


class Builder:
    def __init__(self) -> None:
        self.root = self.region = Region(self.index_op)
        self.tables: dict[Buffer, np.ndarray] = {}  # the inputs whose contents are known
        self._table_values: dict[tuple[np.dtype, bytes], Value] = {}
        self._constants: dict[tuple[np.dtype, bytes], Value] = {}
        self.true = self.const(True, BOOL)

    def const(self, number: Any, dtype: np.dtype) -> Value:
        scalar = dtype.type(number)
        key = dtype, scalar.tobytes()
        if key not in self._constants:
            exact = 0 if dtype.kind == "f" else int(scalar)
            self._constants[key] = Value(dtype, None, const=scalar, low=exact, high=exact)
        return self._constants[key]

    def op(self, name: str, *args: Value, dtype: np.dtype | None = None) -> Value:
        """An elementwise operation."""
        dtype = dtype or (BOOL if name in _COMPARISONS else args[-1].dtype)
        if name in _COMMUTATIVE and args[0].region is None:
            args = args[::-1]
        known = fold.evaluate(name, args, dtype) if all(arg.region is None for arg in args) else None
        known = fold.simplify(name, args) if known is None else known
        if known is None and dtype.kind in "iu":
            known = self._regroup(name, args[0], args[-1])
        if known is not None:
            return known if isinstance(known, Value) else self.const(known, dtype)
        return self._pure(
            name, args, dtype, None, fold.bounds(name, args, dtype) if dtype.kind in "iu" else None
        )

    def _regroup(self, name: str, a: Value, b: Value) -> Value | None:
        """Moves integer constants outwards, so that neighbouring elements share one computed index."""
        if name == "sub" and b.region is None:
            return self.op("add", a, self.op("neg", b))
        if name not in ("add", "mul"):
            return None
        if name == "add" and b.region is not None and _offset_of(b):
            a, b = b, a
        if not (parts := _offset_of(a)):
            return None
        base, offset = parts
        if b.region is None and name == "add":
            return self.op("add", base, self.op("add", offset, b))
        if b.region is None:
            return self.op("add", self.op("mul", base, b), self.op("mul", offset, b))
        return self.op("add", self.op("add", base, b), offset) if name == "add" else None

    def _pure(self, name: str, args: Sequence[Value], dtype: np.dtype, attr: Any, bounds: Any) -> Value:
        key = name, dtype, attr, *args
        depth = max((arg.region.depth for arg in args if arg.region), default=0)
        home = region = self.region
        while key not in region.known:
            if region.depth <= depth or region.parent is None:
                result = self._append(Op(name, list(args), [], attr), dtype, None, home)
                result.low, result.high = bounds or (result.low, result.high)
                home.known[key] = result
                return result
            home = region.parent if region.is_loop else home
            region = region.parent
        return region.known[key]

    def _append(self, op: Op, dtype: np.dtype, size: int | None, region: Region | None = None) -> Value:
        region = region or self.region
        op.results.append(Value(dtype, region, size, op, None, *fold.limits(dtype)))
        region.ops.append(op)
        return op.results[0]

    def convert(self, value: Value, dtype: np.dtype) -> Value:
        if value.op and value.op.name == "convert" and value.dtype.kind in "iu":
            source = value.op.args[0]
            if source.dtype.kind != "f" and (source.low, source.high) == (value.low, value.high):
                value = source
        return value if value.dtype == dtype else self.op("convert", value, dtype=dtype)

    def value(self, index: Index, dtype: np.dtype = INDEX) -> Value:
        return self.convert(index, dtype) if isinstance(index, Value) else self.const(index, dtype)

    def index(self, value: Value) -> Index:
        value = self.convert(value, INDEX)
        return value if value.region else int(value.const)

    def index_op(self, name: str, a: Index, b: Index) -> Index:
        return self.index(self.op(name, self.value(a), self.value(b)))

    def compare(self, name: str, a: Index, b: Index) -> Value:
        return self.op(name, self.value(a), self.value(b))

    def clamp(self, value: Value, low: int, high: int) -> Value:
        least, greatest = fold.limits(value.dtype)
        value = self.op("max", value, self.const(max(low, least), value.dtype))
        return self.op("min", value, self.const(min(high, greatest), value.dtype))

    def program_id(self) -> Value:
        return self._pure("program_id", (), INDEX, None, (0, fold.limits(INDEX)[1]))

    def input(self, buffer: Buffer) -> Value:
        return self._append(Op("input", [], [], buffer), buffer.dtype, buffer.size, self.root)

    def table(self, contents: np.ndarray) -> Value:
        """A constant array, passed to the kernel as a shared input."""
        key = contents.dtype, contents.tobytes()
        if key not in self._table_values:
            buffer = Buffer("input", -1, contents.dtype, contents.size, None)
            self.tables[buffer] = contents.ravel()
            array = self._table_values[key] = self.input(buffer)
            if contents.dtype.kind in "iu" and contents.size:
                array.low, array.high = int(contents.min()), int(contents.max())
        return self._table_values[key]

    def alloc(self, dtype: np.dtype, size: int) -> Value:
        return self._append(Op("alloc", [], []), dtype, size)

    def _address(self, index: Index) -> tuple[Value, int]:
        if not isinstance(index, Value):
            return self.const(0, INDEX), int(index)
        base, offset = _offset_of(index) or (index, self.const(0, INDEX))
        # Addresses are wider than indices, so a sum that is in range only by wrapping must stay whole.
        safe = -_SMALL_OFFSET < offset.low <= max(_SMALL_OFFSET, index.low)
        return (base, offset.low) if safe else (index, 0)

    def load(self, array: Value, index: Index) -> Value:
        base, offset = self._address(index)
        if array.op and array.op.name == "input" and base.region is None and array.op.attr in self.tables:
            return self.const(self.tables[array.op.attr][offset], array.dtype)
        last = array.op
        while last and last.name == "store" and last.args[1] is base and last.args[3] is self.true:
            if last.attr == offset:
                return last.args[2]
            last = last.args[0].op
        return self._pure("load", (array, base), array.dtype, offset, (array.low, array.high))

    def store(self, array: Value, index: Index, value: Value, enabled: Value | None = None) -> Value:
        base, offset = self._address(index)
        op = Op("store", [array, base, value, enabled or self.true], [], offset)
        return self._append(op, array.dtype, array.size)

    def read(self, buffer: Buffer, index: Index) -> Value:
        """An element of a buffer that the program also writes, so that order matters."""
        base, offset = self._address(index)
        return self._append(Op("read", [base], [], (buffer, offset)), buffer.dtype, None)

    def write(self, buffer: Buffer, index: Index, value: Value, enabled: Value) -> None:
        base, offset = self._address(index)
        self.effect("write", [base, value, enabled], (buffer, offset))

    def accumulate(self, buffer: Buffer, index: Index, value: Value) -> None:
        base, offset = self._address(index)
        self.effect("accumulate", [base, value], (buffer, offset))

    def effect(self, name: str, args: list[Value], attr: Any) -> None:
        self.region.ops.append(Op(name, args, [], attr))

    def child(self, is_loop: bool = False) -> Region:
        return Region(self.index_op, self.region, is_loop, self.region.depth + 1)

    @contextlib.contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        """Appends to `region`. In an enclosing region, that is just before the operation being built."""
        outer, self.region = self.region, region
        try:
            yield
        finally:
            self.region = outer

    def branch(self, condition: Value, then: Region, otherwise: Region) -> list[Value]:
        return self._control(Op("if", [condition], [], None, (then, otherwise)), then.results)

    def loop(
        self, go: int | Value, inits: Sequence[Value], body: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """Runs `body(counter, *carries)` `go` times, or from a true `go` while its first result is true."""
        trips = None if isinstance(go, Value) else go
        region = self.child(is_loop=True)
        counter = Value(INDEX, region, high=fold.limits(INDEX)[1] if trips is None else trips - 1)
        region.params = [counter, *(_like(init, region) for init in inits)]
        with self.inside(region):
            region.results = [*([] if trips is None else [self.true]), *body(*region.params)]
        first = go if isinstance(go, Value) else self.true
        return self._control(Op("loop", [first, *inits], [], trips, (region,)), inits)

    def _control(self, op: Op, types: Sequence[Value]) -> list[Value]:
        op.results = [_like(value, self.region, op) for value in types]
        self.region.ops.append(op)
        return list(op.results)


def _like(value: Value, region: Region, op: Op | None = None) -> Value:
    return Value(value.dtype, region, value.size, op, None, *fold.limits(value.dtype))


def _offset_of(value: Value) -> tuple[Value, Value] | None:
    if value.op and value.op.name == "add" and value.op.args[1].region is None:
        return value.op.args[0], value.op.args[1]
    return None

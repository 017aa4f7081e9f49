"""MLIR as text, which parses many times faster than Python can build it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

BOOL, INT = np.dtype(bool), np.dtype(np.int32)


class Value(NamedTuple):
    """One register of a thread."""

    name: str
    dtype: np.dtype
    constant: Any = None

    def __str__(self) -> str:
        return self.name

    @property
    def type(self) -> str:
        return type_of(self.dtype)


def type_of(dtype: np.dtype) -> str:
    return "i1" if dtype == BOOL else f"{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}"


def names(values: Sequence[Value]) -> str:
    return ", ".join(value.name for value in values)


def types(values: Sequence[Value]) -> str:
    return ", ".join(value.type for value in values)


class Body:
    """The lines of one function. Constants come first, so that every region sees them."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Value] = {}
        self.declarations: dict[str, str] = {}
        self.count = 0

    def fresh(self, dtype: np.dtype) -> Value:
        self.count += 1
        return Value(f"%v{self.count}", dtype)

    def emit(self, dtype: np.dtype, text: str) -> Value:
        value = self.fresh(dtype)
        self.lines.append(f"{value} = {text}")
        return value

    def literal(self, number: Any, dtype: np.dtype) -> Value:
        number = np.asarray(number).astype(dtype)[()]
        bits = number.view(f"u{dtype.itemsize}")
        text = str(bool(number)).lower() if dtype == BOOL else f"{bits:#x} : {type_of(dtype)}"
        if text not in self.constants:
            self.constants[text] = self.fresh(dtype)
        return Value(self.constants[text].name, dtype, number)

    def op(self, name: str, *args: Value, suffix: str = "") -> Value:
        """An operation whose operands and result have one type."""
        return self.emit(args[0].dtype, f"{name} {names(args)}{suffix} : {args[0].type}")

    def cast(self, name: str, x: Value, dtype: np.dtype) -> Value:
        if x.type == type_of(dtype):
            return Value(x.name, dtype)
        return self.emit(dtype, f"arith.{name} {x} : {x.type} to {type_of(dtype)}")

    def select(self, condition: Value, yes: Value, no: Value) -> Value:
        return self.emit(yes.dtype, f"arith.select {condition}, {yes}, {no} : {yes.type}")

    def intrinsic(self, dtype: np.dtype | None, name: str, *args: Value) -> Any:
        call = f'llvm.call_intrinsic "llvm.{name}"({names(args)}) : ({types(args)}) -> '
        return self.lines.append(call + "()") if dtype is None else self.emit(dtype, call + type_of(dtype))

    def call(self, symbol: str, *args: Value) -> Value:
        self.declarations[symbol] = f"llvm.func @{symbol}({types(args)}) -> {args[0].type}"
        return self.emit(
            args[0].dtype, f"llvm.call @{symbol}({names(args)}) : ({types(args)}) -> {args[0].type}"
        )

    def open(self, results: Sequence[Value], text: str) -> None:
        """Starts an operation that has regions."""
        self.lines.append(f"{names(results)} = {text} {{" if results else f"{text} {{")

    def leave(self, values: Sequence[Value], then: str = "") -> None:
        """Ends a region. `then` starts the operation's next one."""
        yielded = f" {names(values)} : {types(values)}" if values else ""
        self.lines.append(f"scf.yield{yielded}\n}}{f' {then} {{' if then else ''}")

    @contextlib.contextmanager
    def only_if(self, condition: Value | None) -> Iterator[None]:
        if condition is not None:
            self.open([], f"scf.if {condition}")
        yield
        if condition is not None:
            self.leave([])

    def text(self) -> str:
        constants = [f"{value} = arith.constant {text}" for text, value in self.constants.items()]
        return "\n".join([*constants, *self.lines])

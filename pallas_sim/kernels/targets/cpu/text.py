"""Writing LLVM's textual IR: typed operands, and one function's instructions."""

import dataclasses
import functools
import struct
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


@functools.cache
def element_type(dtype: np.dtype) -> str:
    return {"b": "i1", "f": "float" if dtype.itemsize == 4 else "double"}.get(
        dtype.kind
    ) or f"i{8 * dtype.itemsize}"


class Type(NamedTuple):
    dtype: np.dtype
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {element_type(self.dtype)}>" if self.lanes else element_type(self.dtype)

    @property
    def suffix(self) -> str:
        """As in the name of an overloaded intrinsic."""
        bits = 1 if self.dtype.kind == "b" else 8 * self.dtype.itemsize
        return f"{f'v{self.lanes}' if self.lanes else ''}{'f' if self.dtype.kind == 'f' else 'i'}{bits}"

    def of(self, dtype: Any) -> "Type":
        return Type(np.dtype(dtype), self.lanes)


def stored_bytes(type: Type) -> int:
    return max(4, max(type.lanes, 1) * type.dtype.itemsize)


class Operand(NamedTuple):
    type: Type
    name: str
    constant: Any = None  # the number in every lane, if it is known

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def _number(value: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":  # LLVM spells both widths as the bits of a double
        return f"0x{struct.unpack('<Q', struct.pack('<d', float(dtype.type(value))))[0]:016X}"
    return str(bool(value)).lower() if dtype.kind == "b" else str(int(value))


def literal(value: Any, type: Type) -> Operand:
    text = _number(value, type.dtype)
    return Operand(type, f"splat ({element_type(type.dtype)} {text})" if type.lanes else text, value)


def vector(values: Iterable[Any], dtype: Any) -> Operand:
    dtype = np.dtype(dtype)
    elements = [f"{element_type(dtype)} {_number(value, dtype)}" for value in values]
    return Operand(Type(dtype, len(elements)), f"<{', '.join(elements)}>")


@dataclasses.dataclass
class Function:
    definitions: dict[str, str]  # the module's other functions and declarations, by name
    contract: bool = True  # whether a multiply and an add may fuse
    lines: list[str] = dataclasses.field(default_factory=list)
    block: str = "entry"
    names: int = 0
    types: dict[str, Type] = dataclasses.field(default_factory=dict)  # of the values that hold numbers
    stack: list[str] = dataclasses.field(default_factory=list)  # instructions for the entry block

    def fresh(self, prefix: str = "%v") -> str:
        self.names += 1
        return f"{prefix}{self.names}"

    def untyped(self, instruction: str) -> str:
        name = self.fresh()
        self.lines.append(f"  {name} = {instruction}")
        return name

    def emit(self, type: Type, instruction: str) -> Operand:
        return self.named(type, self.untyped(instruction))

    def named(self, type: Type, name: str) -> Operand:
        self.types[name] = type
        return Operand(type, name)

    def reserve(self, name: str, size: int) -> None:
        """Makes `name` point to so many bytes of stack."""
        self.stack.append(f"  {name} = alloca [{size} x i8], align 64")

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def start(self, block: str) -> None:
        self.block = block
        self.lines.append(f"{block}:")

    def call_text(self, result: object, name: str, *args: object) -> str:
        """A call of an intrinsic or C function, which it declares. Arguments print as type and name."""
        types = ", ".join(
            str(arg.type) if isinstance(arg, Operand) else str(arg).rsplit(" ", 1)[0] for arg in args
        )
        self.definitions.setdefault(name, f"declare {result} @{name}({types})")
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def call(self, result: Type, name: str, *args: object) -> Operand:
        return self.emit(result, self.call_text(result, name, *args))

    def intrinsic(self, name: str, *args: Operand) -> Operand:
        return self.call(args[0].type, f"llvm.{name}.{args[0].type.suffix}", *args)

    def binary(self, instruction: str, a: Operand, b: Operand) -> Operand:
        type = a.type.of(bool) if "cmp " in instruction else a.type
        return self.emit(type, f"{instruction} {a}, {b.name}")

    def select(self, condition: Operand, yes: Operand, no: Operand) -> Operand:
        return self.emit(yes.type, f"select {condition}, {yes}, {no}")

    def cast(self, instruction: str, x: Operand, dtype: Any) -> Operand:
        return self.emit(x.type.of(dtype), f"{instruction} {x} to {x.type.of(dtype)}")

    def shuffle(self, a: Operand, b: Operand | None, order: Iterable[int]) -> Operand:
        picks = vector(order, np.int32)
        return self.emit(
            Type(a.type.dtype, picks.type.lanes), f"shufflevector {a}, {b or f'{a.type} poison'}, {picks}"
        )

    def lane(self, x: Operand, lane: int) -> Operand:
        return self.emit(Type(x.type.dtype), f"extractelement {x}, i32 {lane}")

    def spread(self, x: Operand, lanes: int) -> Operand:
        """`x` with that many lanes, repeating a scalar or a single lane."""
        if x.type.lanes == lanes:
            return x
        type = Type(x.type.dtype, lanes)
        if x.constant is not None:
            return literal(x.constant, type)
        if x.type.lanes:
            return self.shuffle(x, None, [0] * lanes) if lanes else self.lane(x, 0)
        first = self.emit(type, f"insertelement {type} poison, {x}, i32 0")
        return self.emit(type, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer")

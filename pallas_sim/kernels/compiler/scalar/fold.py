"""What is known about a scalar operation before it runs: its constant result, or its integer range.

Only identities that hold for NaN and infinity are used, so `x * 0` stays.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pallas_sim.kernels.compiler.scalar.ir import Value

_EXACT: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{"and": operator.and_, "or": operator.or_, "not": np.invert, "max": np.maximum, "min": np.minimum},
    **{"sqrt": np.sqrt, "floor": np.floor, "ceil": np.ceil},
}


@functools.cache
def limits(dtype: np.dtype) -> tuple[int, int]:
    if dtype.kind in "iu":
        return int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    return 0, 1


def evaluate(name: str, args: Sequence[Value], dtype: np.dtype) -> Any:
    """The result of an operation on constants, or None if it is left to the machine."""
    values = [arg.const for arg in args]
    with np.errstate(all="ignore"):
        if name in _EXACT:
            return _EXACT[name](*values)
        if name == "convert" and not (args[0].dtype.kind == "f" and dtype.kind in "iu"):
            return values[0].astype(dtype)
        if name == "bitcast":
            return values[0].view(dtype)
        if name == "div" and dtype.kind == "f":
            return values[0] / values[1]
        if name in ("div", "rem") and dtype.kind != "f" and values[0] >= 0 and values[1] > 0:
            return divmod(values[0], values[1])[name == "rem"]
    return None


def simplify(name: str, args: Sequence[Value]) -> Value | bool | int | None:
    """An operand or a constant that equals the operation, or None. A lone constant operand comes last."""
    a, b = args[0], args[-1]
    if name == "select":
        return args[1] if args[1] is b else None if a.const is None else args[1 if a.const else 2]
    if (name in ("add", "sub") and b.const == 0) or (name in ("mul", "div") and b.const == 1):
        return a
    if a.dtype.kind == "b" and name in ("and", "or") and b.const is not None:
        return a if bool(b.const) == (name == "and") else b
    return _simplify_integers(name, a, b) if a.dtype.kind in "iu" else None


def _simplify_integers(name: str, a: Value, b: Value) -> Value | bool | int | None:
    if name in ("gt", "ge"):
        name, a, b = "lt" if name == "gt" else "le", b, a
    if name == "lt" and (a.high < b.low or a.low >= b.high):
        return a.high < b.low
    if name == "le" and (a.high <= b.low or a.low > b.high):
        return a.high <= b.low
    if name in ("eq", "ne") and (a.high < b.low or b.high < a.low):
        return name == "ne"
    if name in ("min", "max") and (a.high <= b.low or b.high <= a.low):
        return a if (a.high <= b.low) == (name == "min") else b
    if name in ("div", "rem") and a.low >= 0 and a.high < b.low:
        return a if name == "rem" else 0
    return 0 if name == "mul" and b.const == 0 else None


def bounds(name: str, args: Sequence[Value], dtype: np.dtype) -> tuple[int, int]:
    """The least and greatest result of an integer operation."""
    least, greatest = limits(dtype)
    low, high = _unwrapped_bounds(name, args) or (least, greatest)
    return (low, high) if least <= low and high <= greatest else (least, greatest)


def _unwrapped_bounds(name: str, args: Sequence[Value]) -> tuple[int, int] | None:
    a, b = args[0], args[-1]
    if name == "convert" and a.dtype.kind != "f":
        return a.low, a.high
    if name == "select":
        return min(args[1].low, b.low), max(args[1].high, b.high)
    if name in ("add", "sub", "mul", "min", "max"):
        combine = {"min": min, "max": max}.get(name) or getattr(operator, name)
        corners = [combine(x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
        return min(corners), max(corners)
    if name == "div" and a.low >= 0 and b.low > 0:
        return a.low // b.high, a.high // b.low
    if name == "rem" and b.low > 0:
        return 0 if a.low >= 0 else 1 - b.high, b.high - 1
    return (0, b.high) if name == "and" and b.low >= 0 else None

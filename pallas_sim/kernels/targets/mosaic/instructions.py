"""The table from an elementwise primitive to MLIR, with XLA's results in the corner cases."""

import functools
from collections.abc import Callable

import numpy as np

from pallas_sim.kernels.compiler.scalar.operations import FUNCTIONS
from pallas_sim.kernels.targets.mosaic.text import BOOL, Body, Value

Rule = Callable[..., Value]


def _arithmetic(name: str, f: Body, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return f.op(f"arith.{name}f", a, b, suffix=" fastmath<contract>")
    return f.op(f"arith.{name}i", a, b)


def compare(name: str, f: Body, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return f.emit(BOOL, f"arith.cmpf {'u' if name == 'ne' else 'o'}{name}, {a}, {b} : {a.type}")
    sign = "" if name in ("eq", "ne") else _sign(a)
    return f.emit(BOOL, f"arith.cmpi {sign}{name}, {a}, {b} : {a.type}")


def _sign(x: Value) -> str:
    return "s" if x.dtype.kind == "i" else "u"


def _quotient(f: Body, a: Value, b: Value) -> Value:
    """Correctly rounded. Mosaic has LLVM turn a plain float32 division into a reciprocal and a product."""
    return f.intrinsic(a.dtype, "nvvm.div.rn.f", a, b) if a.dtype.itemsize == 4 else f.op("arith.divf", a, b)


def _divide(name: str, f: Body, a: Value, b: Value) -> Value:
    """An integer divided by 0 gives -1 and leaves itself; the least integer divided by -1 gives itself."""
    if a.dtype.kind == "f":
        return _quotient(f, a, b) if name == "div" else _library("fmod", f, a, b)
    instruction = f"arith.{name}{_sign(a)}i"
    if b.constant is not None and b.constant > 0:
        return f.op(instruction, a, b)
    minus_one = f.literal(-1, a.dtype)
    by_zero = unsafe = compare("eq", f, b, f.literal(0, a.dtype))
    if a.dtype.kind == "i":
        least = compare("eq", f, a, f.literal(np.iinfo(a.dtype).min, a.dtype))
        unsafe = f.op("arith.ori", by_zero, f.op("arith.andi", least, compare("eq", f, b, minus_one)))
    result = f.op(instruction, a, f.select(unsafe, f.literal(1, a.dtype), b))
    return f.select(by_zero, minus_one if name == "div" else a, result)


def _extremum(name: str, f: Body, a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return f.intrinsic(a.dtype, f"{name}imum", a, b)  # Mosaic would expand arith's into comparisons
    return f.op(f"arith.{name}{_sign(a)}i", a, b)


def _shift(instruction: str, f: Body, a: Value, by: Value) -> Value:
    last = f.literal(8 * a.dtype.itemsize - 1, a.dtype)
    shifted = f.op(f"arith.{instruction}", a, f.op("arith.minui", by, last))
    if instruction == "shrsi":
        return shifted
    beyond = f.emit(BOOL, f"arith.cmpi ugt, {by}, {last} : {by.type}")
    return f.select(beyond, f.literal(0, a.dtype), shifted)


def _negate(f: Body, x: Value) -> Value:
    return f.op("arith.negf", x) if x.dtype.kind == "f" else f.op("arith.subi", f.literal(0, x.dtype), x)


def _abs(f: Body, x: Value) -> Value:
    return f.intrinsic(x.dtype, "fabs", x) if x.dtype.kind == "f" else _extremum("max", f, x, _negate(f, x))


def _library(name: str, f: Body, *args: Value) -> Value:
    """A function of NVIDIA's libdevice."""
    return f.call(f"__nv_{name}{'f' if args[0].dtype.itemsize == 4 else ''}", *args)


def _intrinsic(name: str, f: Body, *args: Value) -> Value:
    return f.intrinsic(args[0].dtype, name, *args)


def convert(f: Body, x: Value, dtype: np.dtype) -> Value:
    if dtype == BOOL:
        return compare("ne", f, x, f.literal(0, x.dtype))
    narrows = x.dtype != BOOL and x.dtype.itemsize > dtype.itemsize
    if x.dtype.kind == "f" == dtype.kind:
        return f.cast("truncf" if narrows else "extf", x, dtype)
    if x.dtype.kind == "f":  # saturating, with 0 for NaN
        return f.intrinsic(dtype, f"fpto{'s' if dtype.kind == 'i' else 'u'}i.sat", x)
    name = f"{_sign(x)}itofp" if dtype.kind == "f" else "trunci" if narrows else f"ext{_sign(x)}i"
    return f.cast(name, x, dtype)


INSTRUCTIONS: dict[str, Rule] = {
    **{name: functools.partial(_arithmetic, name) for name in ("add", "sub", "mul", "and", "or", "xor")},
    **{name: functools.partial(compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: functools.partial(_divide, name) for name in ("div", "rem")},
    **{name: functools.partial(_extremum, name) for name in ("max", "min")},
    **{name: functools.partial(_intrinsic, name) for name in ("sqrt", "floor", "ceil")},
    **{name: functools.partial(_library, name) for name in FUNCTIONS},
    "abs": _abs,
    "clz": lambda f, x: _intrinsic("ctlz", f, x, f.literal(False, BOOL)),
    "neg": _negate,
    "not": lambda f, x: f.op("arith.xori", x, f.literal(-1, x.dtype)),
    "population_count": functools.partial(_intrinsic, "ctpop"),
    "round_away": functools.partial(_library, "round"),
    "round_even": functools.partial(_library, "rint"),
    "rounded_mul": lambda f, a, b: f.op("arith.mulf", a, b),
    "rsqrt": lambda f, x: _quotient(f, f.literal(1, x.dtype), _intrinsic("sqrt", f, x)),
    "shift_left": functools.partial(_shift, "shli"),
    "shift_right_arithmetic": functools.partial(_shift, "shrsi"),
    "shift_right_logical": functools.partial(_shift, "shrui"),
}

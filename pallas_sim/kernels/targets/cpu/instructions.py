"""The table from an elementwise primitive to LLVM instructions, with XLA's results in the corner cases."""

import functools
from collections.abc import Callable

import numpy as np

from pallas_sim.kernels.targets.cpu.text import Function, Operand, Type, literal

Rule = Callable[..., Operand]


def _arithmetic(name: str, f: Function, a: Operand, b: Operand) -> Operand:
    return f.binary(f"f{name}{' contract' * f.contract}" if a.type.dtype.kind == "f" else name, a, b)


def _compare(name: str, f: Function, a: Operand, b: Operand) -> Operand:
    kind = a.type.dtype.kind
    if kind == "f":
        return f.binary(f"fcmp {'u' if name == 'ne' else 'o'}{name}", a, b)
    return f.binary(f"icmp {'' if name in ('eq', 'ne') else 's' if kind == 'i' else 'u'}{name}", a, b)


def _divide(name: str, f: Function, a: Operand, b: Operand) -> Operand:
    """An integer divided by 0 gives -1 and leaves itself; the least integer divided by -1 gives itself."""
    type, signed = a.type, a.type.dtype.kind == "i"
    if type.dtype.kind == "f":
        return f.binary(f"f{name}", a, b)
    instruction = f"{'s' if signed else 'u'}{name}"
    if b.constant is not None and b.constant > 0:
        return f.binary(instruction, a, b)
    by_zero = unsafe = _compare("eq", f, b, literal(0, type))
    if signed:
        least = _compare("eq", f, a, literal(np.iinfo(type.dtype).min, type))
        unsafe = f.binary("or", by_zero, f.binary("and", least, _compare("eq", f, b, literal(-1, type))))
    b = f.select(unsafe, literal(1, type), b)
    if (
        type.lanes and type.dtype.itemsize <= 4
    ):  # no vector unit divides integers, and float64 holds these exactly
        quotient = f.binary("fdiv", convert(f, a, np.dtype("f8")), convert(f, b, np.dtype("f8")))
        quotient = f.cast("fptosi" if signed else "fptoui", quotient, type.dtype)
        result = quotient if name == "div" else f.binary("sub", a, f.binary("mul", quotient, b))
    else:
        result = f.binary(instruction, a, b)
    return f.select(by_zero, literal(-1, type) if name == "div" else a, result)


def _extremum(name: str, f: Function, a: Operand, b: Operand) -> Operand:
    if a.type.dtype.kind != "f":
        return f.intrinsic(f"{'s' if a.type.dtype.kind == 'i' else 'u'}{name}", a, b)
    a, b = (b, a) if b.constant is not None else (a, b)
    result = f.select(_compare("gt" if name == "max" else "lt", f, a, b), a, b)  # passes on a NaN in b
    return (
        result
        if a.constant is not None and a.constant == a.constant
        else f.select(_compare("ne", f, a, a), a, result)
    )


def _shift(instruction: str, f: Function, a: Operand, by: Operand) -> Operand:
    last = 8 * a.type.dtype.itemsize - 1
    if by.constant is not None and 0 <= by.constant <= last:
        return f.binary(instruction, a, by)
    shifted = f.binary(instruction, a, f.intrinsic("umin", by, literal(last, by.type)))
    if instruction == "ashr":
        return shifted
    return f.select(f.binary("icmp ugt", by, literal(last, by.type)), literal(0, a.type), shifted)


def _negate(f: Function, x: Operand) -> Operand:
    return f.emit(x.type, f"fneg {x}") if x.type.dtype.kind == "f" else f.binary("sub", literal(0, x.type), x)


def _abs(f: Function, x: Operand) -> Operand:
    if x.type.dtype.kind == "f":
        return f.intrinsic("fabs", x)
    return f.call(x.type, f"llvm.abs.{x.type.suffix}", x, "i1 false")


def _intrinsic(name: str, f: Function, *args: Operand) -> Operand:
    return f.intrinsic(name, *args)


def convert(f: Function, x: Operand, dtype: np.dtype) -> Operand:
    source = x.type.dtype
    if dtype.kind == "b":
        return _compare("ne", f, x, literal(0, x.type))
    if source.kind == "f":
        if dtype.kind != "f":
            return _truncate(f, x, dtype)
        return x if source == dtype else f.cast("fpext" if dtype.itemsize == 8 else "fptrunc", x, dtype)
    if dtype.kind == "f":
        return f.cast("sitofp" if source.kind == "i" else "uitofp", x, dtype)
    if source.kind != "b" and source.itemsize >= dtype.itemsize:
        return f.cast("trunc" if source.itemsize > dtype.itemsize else "bitcast", x, dtype)
    return f.cast("sext" if source.kind == "i" else "zext", x, dtype)


def _truncate(f: Function, x: Operand, dtype: np.dtype) -> Operand:
    """Float to integer, saturating and with 0 for NaN. LLVM's own saturating cast works lane by lane."""
    limits, type = np.iinfo(dtype), x.type.of(dtype)
    result = f.cast("fptosi" if dtype.kind == "i" else "fptoui", x, dtype)
    result = f.select(_compare("ge", f, x, literal(limits.max, x.type)), literal(limits.max, type), result)
    result = f.select(_compare("le", f, x, literal(limits.min, x.type)), literal(limits.min, type), result)
    return f.select(_compare("ne", f, x, x), literal(0, type), result)


def reduce_lanes(f: Function, name: str, x: Operand) -> Operand:
    """`name` is that of a reduction primitive, less its prefix."""
    scalar, kind = Type(x.type.dtype), x.type.dtype.kind
    if kind == "f" and name in ("sum", "prod"):
        intrinsic = f"llvm.vector.reduce.{'fadd' if name == 'sum' else 'fmul'}.{x.type.suffix}"
        call = f.call_text(scalar, intrinsic, literal(name == "prod", scalar), x)
        return f.emit(scalar, call.replace("call", "call reassoc", 1))
    if name in ("max", "min"):
        name = {"f": f"f{name}imum", "i": f"s{name}"}.get(kind, f"u{name}")
    return f.call(
        scalar, f"llvm.vector.reduce.{ {'sum': 'add', 'prod': 'mul'}.get(name, name) }.{x.type.suffix}", x
    )


def through_libm(name: str, f: Function, *args: Operand) -> Operand:
    """Calls the C library once for each lane."""
    type = args[0].type
    name = {"rem": "fmod"}.get(name, name) + ("f" if type.dtype.itemsize == 4 else "")
    if not type.lanes:
        return f.call(type, name, *args)
    result = Operand(type, "poison")
    for lane in range(type.lanes):
        value = f.call(Type(type.dtype), name, *(f.lane(arg, lane) for arg in args))
        result = f.emit(type, f"insertelement {result}, {value}, i32 {lane}")
    return result


INSTRUCTIONS: dict[str, Rule] = {
    **{name: functools.partial(_arithmetic, name) for name in ("add", "sub", "mul", "and", "or", "xor")},
    **{name: functools.partial(_compare, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{name: functools.partial(_divide, name) for name in ("div", "rem")},
    **{name: functools.partial(_extremum, name) for name in ("max", "min")},
    **{name: functools.partial(_intrinsic, name) for name in ("sqrt", "floor", "ceil", "fma")},
    "abs": _abs,
    "clz": lambda f, x: f.call(x.type, f"llvm.ctlz.{x.type.suffix}", x, "i1 false"),
    "neg": _negate,
    "not": lambda f, x: f.binary("xor", x, literal(-1, x.type)),
    "population_count": functools.partial(_intrinsic, "ctpop"),
    "round_away": functools.partial(_intrinsic, "round"),
    "round_even": functools.partial(_intrinsic, "roundeven"),
    "rounded_mul": lambda f, a, b: f.binary("fmul", a, b),
    "rsqrt": lambda f, x: f.binary("fdiv", literal(1, x.type), f.intrinsic("sqrt", x)),
    "shift_left": functools.partial(_shift, "shl"),
    "shift_right_arithmetic": functools.partial(_shift, "ashr"),
    "shift_right_logical": functools.partial(_shift, "lshr"),
}

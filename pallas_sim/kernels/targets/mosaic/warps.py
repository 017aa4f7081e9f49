"""What the 32 threads of a warp do together. All of them must arrive."""

import functools
from collections.abc import Sequence

import numpy as np

from pallas_sim.kernels.base.flat import WARP
from pallas_sim.kernels.targets.mosaic.instructions import INSTRUCTIONS, convert
from pallas_sim.kernels.targets.mosaic.text import BOOL, INT, Body, Value

_LONG = np.dtype(np.uint64)


def shuffle(f: Body, how: str, x: Value, lane: Value) -> Value:
    """The value in another thread: `lane` for "idx", or this one with those bits flipped for "bfly"."""

    def word(x: Value) -> Value:
        return f.intrinsic(
            INT, f"nvvm.shfl.sync.{how}.i32", f.literal(-1, INT), x, lane, f.literal(WARP - 1, INT)
        )

    if x.dtype.itemsize < 4:
        return convert(f, word(convert(f, x, INT)), x.dtype)
    if x.dtype.itemsize == 4:
        return f.cast("bitcast", word(f.cast("bitcast", x, INT)), x.dtype)
    bits, half = f.cast("bitcast", x, _LONG), f.literal(32, _LONG)
    low, high = (
        f.cast("extui", word(f.cast("trunci", part, INT)), _LONG)
        for part in (bits, f.op("arith.shrui", bits, half))
    )
    return f.cast("bitcast", f.op("arith.ori", low, f.op("arith.shli", high, half)), x.dtype)


def reduce(f: Body, name: str, registers: Sequence[Value]) -> Value:
    """The same result in every thread. `name` is that of a reduction primitive, less its prefix."""
    combine = functools.partial(INSTRUCTIONS[{"sum": "add", "prod": "mul"}.get(name, name)], f)
    x = functools.reduce(combine, registers)
    if x.dtype == BOOL and name in ("or", "and"):
        return f.intrinsic(BOOL, f"nvvm.vote.{'any' if name == 'or' else 'all'}.sync", f.literal(-1, INT), x)
    for bit in range(WARP.bit_length() - 1):
        x = combine(x, shuffle(f, "bfly", x, f.literal(1 << bit, INT)))
    return x


def meet(f: Body) -> None:
    """Orders the warp's memory accesses before this point against those after it."""
    f.intrinsic(None, "nvvm.bar.warp.sync", f.literal(-1, INT))

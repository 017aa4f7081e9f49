"""Runs the MLIR that the Mosaic GPU back end writes, in NumPy, with all threads in step.

Pallas's own GPU interpreter cannot run a gather. This one can, and it raises on an access out of range, on a
warp operation that only part of a warp reaches, and on a race: two threads that touch one element, one of
them writing, with no warp barrier between them. Integers are held unsigned, as MLIR's are signless.
"""

import contextlib
import math
import operator
import re
import sys
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.extend.mlir import ir
from jax.interpreters import mlir

import pallas_sim as ps
from pallas_sim.kernels.targets import backends, mosaic

WARP = 32
NOBODY, SEVERAL = -1, -2


class Fault(Exception):
    pass


def signed(x):
    return x.view(f"i{x.dtype.itemsize}") if x.dtype.kind == "u" else x


def on_signed(f):
    return lambda *xs: f(*map(signed, xs))


def toward_zero(a, b):
    return (a - np.fmod(a, b)) // b


def saturated(x, dtype):
    limits = np.iinfo(dtype)
    whole = [min(max(int(v), limits.min), limits.max) for v in np.nan_to_num(x)]
    return np.array(whole, dtype)


ELEMENTWISE = {
    **{f"arith.{name}{kind}": getattr(operator, name) for name in ("add", "sub", "mul") for kind in "if"},
    **{f"arith.{name}i": getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor")},
    **{f"arith.{name}ui": getattr(np, f"{name}imum") for name in ("max", "min")},
    **{f"arith.{name}si": on_signed(getattr(np, f"{name}imum")) for name in ("max", "min")},
    **{f"arith.{name}": lambda x: x for name in ("extui", "extf", "truncf", "trunci", "uitofp")},
    **{f"arith.{name}": signed for name in ("extsi", "sitofp")},
    **{f"llvm.{name}": getattr(np, name) for name in ("maximum", "minimum", "fabs", "sqrt", "floor", "ceil")},
    "arith.divf": lambda a, b: a * (1 / b) if a.itemsize == 4 else a / b,  # as div.full.f32 does
    "arith.divsi": on_signed(toward_zero),
    "arith.divui": np.floor_divide,
    "arith.negf": np.negative,
    "arith.remsi": on_signed(np.fmod),
    "arith.remui": np.fmod,
    "arith.select": np.where,
    "arith.shli": np.left_shift,
    "arith.shrsi": on_signed(np.right_shift),
    "arith.shrui": np.right_shift,
    "llvm.ctlz": lambda x, _: np.array([8 * x.itemsize - int(v).bit_length() for v in x]),
    "llvm.nvvm.div.rn.f": np.divide,
    "llvm.ctpop": np.bitwise_count,
}
LIBDEVICE = {
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "lgamma": scipy.special.gammaln,
    "round": lambda x: np.trunc(x + np.copysign(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)), x)),
}
ATOMICS = {"add": np.add, "max": np.maximum, "min": np.minimum}


def dtype_of(value):
    text = str(value.type)
    return np.dtype(bool if text == "i1" else f"{text[0].replace('i', 'u')}{int(text[1:]) // 8}")


def step_of(op):
    """An operation in plain Python, which is much quicker to read than MLIR."""
    name, detail = op.operation.name, None
    regions = [[r.blocks[0]] if len(r.blocks) else [] for r in op.regions]
    regions = [(list(map(hash, b.arguments)), list(map(step_of, b))) for blocks in regions for b in blocks]
    if name == "llvm.call_intrinsic":
        name = ir.StringAttr(op.attributes["intrin"]).value
    elif name == "llvm.call":
        symbol = str(op.attributes["callee"]).removeprefix("@__nv_")
        symbol = symbol.removesuffix("f") if dtype_of(op.result).itemsize == 4 else symbol
        name, detail = "function", LIBDEVICE.get(symbol) or getattr(np, symbol)
    elif name == "arith.constant":
        detail = np.array(op.attributes["value"].value).astype(dtype_of(op.result))
    elif name == "llvm.getelementptr":
        detail = next(iter(op.attributes["rawConstantIndices"]))
    elif name in ("arith.cmpi", "arith.cmpf"):
        detail = int(op.attributes["predicate"])
    elif name == "llvm.atomicrmw":
        detail = re.search(r"atomicrmw (\w+)", str(op))[1]
    dtype = dtype_of(op.results[0]) if len(op.results) and "ptr" not in str(op.results[0].type) else None
    return name, list(map(hash, op.operands)), list(map(hash, op.results)), detail, dtype, regions


ORDER = (operator.lt, operator.le, operator.gt, operator.ge)
COMPARISONS = {
    "arith.cmpi": dict(enumerate([operator.eq, operator.ne, *map(on_signed, ORDER), *ORDER])),
    "arith.cmpf": {
        1: operator.eq,
        2: operator.gt,
        3: operator.ge,
        4: operator.lt,
        5: operator.le,
        13: operator.ne,
    },
}


class Memory:
    """An array, and for each element the last thread that wrote it and that read it, and in which phase."""

    def __init__(self, data):
        self.data = data
        self.writer, self.reader = (np.full(len(data), NOBODY) for _ in range(2))
        self.written, self.read = (np.zeros(len(data), int) for _ in range(2))


class Machine:
    def __init__(self, blocks, threads, races):
        self.thread, self.threads, self.races = np.arange(blocks * threads), threads, races
        self.phase = np.zeros(blocks * threads, int)  # the barriers that each thread has passed
        self.env = {}

    def run(self, region, args, active):
        params, steps = region
        self.env.update(zip(params, args))
        for name, operands, results, detail, dtype, regions in steps:
            xs = [self.env[key] for key in operands]
            if name in ("scf.yield", "scf.condition", "func.return"):
                return xs
            if name == "llvm.intr.assume":
                continue
            if regions:
                found = (self.branch if name == "scf.if" else self.loop)(regions, xs, active)
            else:
                found = [self.value(name, xs, detail, dtype, active)]
            self.env.update(zip(results, found))

    def branch(self, regions, xs, active):
        masks = active & xs[0], active & ~xs[0]
        found = [self.run(region, (), mask) for region, mask in zip(regions, masks) if mask.any()]
        return (
            [np.where(xs[0], *pair) for pair in zip(*found)] if len(found) == 2 else found[0] if found else []
        )

    def loop(self, regions, xs, active):
        while True:
            go, *xs = self.run(regions[0], xs, active)
            if not (active := active & go).any():
                return xs
            xs = [np.where(active, new, old) for new, old in zip(self.run(regions[1], xs, active), xs)]

    def value(self, name, xs, detail, dtype, active):
        if name in ELEMENTWISE or name == "function":
            if name[6:9] in ("div", "rem") and dtype.kind == "u" and (xs[1][active] == 0).any():
                raise Fault("an integer is divided by zero")
            return (detail or ELEMENTWISE[name])(*xs).astype(dtype, copy=False)
        if name in COMPARISONS:
            return COMPARISONS[name][detail](*xs)
        if name.startswith("llvm.nvvm."):
            return self.together(name.removeprefix("llvm.nvvm."), xs, active)
        if name in ("llvm.fptosi.sat", "llvm.fptoui.sat"):
            return saturated(xs[0], f"{'i' if 'si' in name else 'u'}{dtype.itemsize}").view(dtype)
        return getattr(self, name.partition(".")[2])(xs, detail, dtype, active)

    def constant(self, xs, detail, dtype, active):
        return np.full(len(active), detail)

    def bitcast(self, xs, detail, dtype, active):
        return xs[0].view(dtype)

    def addrspacecast(self, xs, detail, dtype, active):
        return xs[0], np.zeros(len(active), int)

    def getelementptr(self, xs, detail, dtype, active):
        return xs[0][0], xs[0][1] + (signed(xs[1]) if len(xs) > 1 else detail)

    def together(self, name, xs, active):
        if name.startswith("read.ptx.sreg"):
            return divmod(self.thread, self.threads)[name.endswith(".tid.x")].astype(np.uint32)
        warps = active.reshape(-1, WARP)
        if (warps.any(1) != warps.all(1)).any():
            raise Fault(f"only part of a warp reaches {name}")
        if name == "bar.warp.sync":
            self.phase += active
        elif name.startswith("vote"):
            return np.repeat(getattr(xs[1].reshape(-1, WARP), name.split(".")[1])(1), WARP)
        else:
            lane = xs[2].astype(int) % WARP
            return xs[1][self.thread ^ lane if "bfly" in name else self.thread - self.thread % WARP + lane]

    def touch(self, address, active, writes):
        memory, at = address[0], address[1][active]
        if ((at < 0) | (at >= len(memory.data))).any():
            raise Fault(f"elements {at.min()} to {at.max()} of {len(memory.data)} are accessed")
        if not self.races:
            return memory, at
        who, phase = self.thread[active], self.phase[active]

        def clashes(other, when):
            other = other[at]
            same_warp = (other // WARP == who // WARP) | (other == SEVERAL)
            return (other != NOBODY) & (other != who) & ~(same_warp & (when[at] < phase))

        race = clashes(memory.writer, memory.written)
        if writes:
            race |= clashes(memory.reader, memory.read)
            memory.writer[at], memory.written[at] = who, phase
            race |= memory.writer[at] != who
        else:
            before = clashes(memory.reader, memory.read)
            memory.reader[at], memory.read[at] = who, phase
            memory.reader[at[before | (memory.reader[at] != who)]] = SEVERAL
        if race.any():
            raise Fault(f"thread {who[race][0]} races for element {at[race][0]}")
        return memory, at

    def load(self, xs, detail, dtype, active):
        memory, at = self.touch(xs[0], active, writes=False)
        value = np.zeros(len(active), dtype)
        value[active] = memory.data.view(dtype)[at]
        return value

    def store(self, xs, detail, dtype, active):
        memory, at = self.touch(xs[1], active, writes=True)
        memory.data.view(xs[0].dtype)[at] = xs[0][active]

    def atomicrmw(self, xs, detail, dtype, active):
        view = signed if detail in ("max", "min") else lambda x: x
        data, old = view(xs[0][0].data.view(dtype)), np.zeros(len(active), dtype)
        for thread in self.thread[active][::-1]:
            if not 0 <= (at := xs[0][1][thread]) < len(data):
                raise Fault(f"element {at} of {len(data)} is updated")
            view(old)[thread], data[at] = data[at], ATOMICS[detail[-3:]](data[at], view(xs[1])[thread])
        return old


def simulate(text, blocks, threads, arrays, races=True):
    """Changes the arrays in place."""
    with mlir.make_ir_context():
        *_, function = (module := ir.Module.parse(text)).body.operations
        (region,) = step_of(function)[-1]
        del module
    with np.errstate(all="ignore"):
        Machine(blocks, threads, races).run(region, map(Memory, arrays), np.ones(blocks * threads, bool))


@contextlib.contextmanager
def simulated_mosaic(races=True):
    """Inside, every kernel takes the Mosaic GPU back end and runs here."""

    def as_bytes(x):  # a callback would narrow 64-bit arrays
        return x.astype(np.uint8) if x.dtype == bool else x.view(np.uint8)

    def run(call):
        results = [*call.updated, *call.new]
        sizes = [x.dtype.itemsize for x in (*call.read, *results)]
        types = [jax.ShapeDtypeStruct((math.prod(x.shape) * x.dtype.itemsize,), np.uint8) for x in results]

        def on_host(*given):
            poison = [np.full(x.shape, 0xFF, np.uint8) for x in types[len(call.updated) :]]
            arrays = [np.array(x).view(f"u{size}") for x, size in zip([*given, *poison], sizes)]
            simulate(call.text, call.blocks, call.threads, arrays, races)
            return [x.view(np.uint8) for x in arrays[len(call.read) :]]

        found = jax.pure_callback(on_host, types, *map(as_bytes, [*call.read, *call.updated]))
        return [
            x != 0 if like.dtype == bool else jnp.asarray(x).view(like.dtype)
            for x, like in zip(found, results)
        ]

    with (
        mock.patch.object(sys.modules[mosaic.launch.__module__], "run", run),
        mock.patch.dict(backends._NATIVE, cpu=("cpu", "mosaic_gpu")),
        ps.backend("mosaic_gpu"),
    ):
        yield

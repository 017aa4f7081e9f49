"""Pass: a Pallas kernel whose values are scalars and lane vectors, to the MLIR of one thread.

A warp runs a program. Each thread holds the scalars, and every 32nd element of a vector. A kernel with no
vectors at all gets one thread for each program instead.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pallas_sim.kernels.base.flat import WARP
from pallas_sim.kernels.compiler.graph import Graph, Node, Var, walk
from pallas_sim.kernels.compiler.refs import values_of
from pallas_sim.kernels.compiler.scalar.operations import REDUCTIONS, RESHAPES
from pallas_sim.kernels.compiler.scalarise import DTYPES
from pallas_sim.kernels.targets.mosaic import warps
from pallas_sim.kernels.targets.mosaic.instructions import INSTRUCTIONS, compare, convert
from pallas_sim.kernels.targets.mosaic.text import BOOL, INT, Body, Value, names, type_of, types

Registers = list[Value]

_MAX_LANES = 256
_GLOBAL = "!llvm.ptr<1>"
_ATOMICS = {"f": ("fadd", "fmax", "fmin"), "i": ("add", "max", "min"), "u": ("add", "umax", "umin")}


class Pointer(NamedTuple):
    number: int  # among the function's arguments
    is_constant: bool


def is_lane_form(graph: Graph) -> bool:
    """Whether `translate` takes the graph as it is."""

    def fits(node: Node) -> bool:
        values = values_of(node)
        if node.name in ("mul", "pow") and len({var.dtype for var in values}) > 1:
            return False
        known = node.name in INSTRUCTIONS or node.name in REDUCTIONS | RESHAPES
        whole = all(var.shape in shapes and var.dtype in DTYPES for var in values)
        return whole and (known or hasattr(_Translator, f"op_{node.name}"))

    shapes = {(), *((lanes,) for lanes in range(WARP, _MAX_LANES + 1, WARP))}
    return all(map(fits, walk(graph)))


def threads_of(graph: Graph) -> int:
    """For one program."""
    return WARP if any(var.shape for node in walk(graph) for var in values_of(node)) else 1


def translate(graph: Graph, pointers: Sequence[Pointer], programs: int, block: int, crosses: bool) -> str:
    """A module whose function takes the pointers, and runs as `block` threads in each of enough blocks.

    `crosses` says that a lane may touch memory that another lane of its program writes.
    """
    f, threads = Body(), threads_of(graph)
    thread, group = (f.intrinsic(INT, f"nvvm.read.ptx.sreg.{name}.x") for name in ("tid", "ctaid"))
    lane, within = (f.op(f"arith.{name}ui", thread, f.literal(threads, INT)) for name in ("rem", "div"))
    program = f.op("arith.addi", f.op("arith.muli", group, f.literal(block // threads, INT)), within)
    count = 1 + max(pointer.number for pointer in pointers)
    f.lines += [f"%g{k} = llvm.addrspacecast %p{k} : !llvm.ptr to {_GLOBAL}" for k in range(count)]
    f.lines += [_aligned(f, f"%g{k}") for k in range(count)]
    with f.only_if(compare("lt", f, program, f.literal(programs, INT))):
        refs = dict(zip(graph.ins, pointers))
        _Translator(f, refs, program, lane if threads > 1 else None, crosses and threads > 1).run(graph)
    header = f"func.func @thread({', '.join(f'%p{k}: !llvm.ptr' for k in range(count))}) {{"
    return "\n".join([*f.declarations.values(), header, f.text(), "return\n}"])


def _aligned(f: Body, pointer: str) -> str:
    """XLA aligns every buffer so. Knowing it, LLVM moves the fields of a record 128 bits at a time."""
    true, size = f.literal(True, BOOL), f.literal(16, INT)
    return f'llvm.intr.assume {true} ["align"({pointer}, {size} : {_GLOBAL}, i32)] : i1'


def _each(rule: Callable[..., Value], *operands: Registers) -> Registers:
    """Applies `rule` to each register. A scalar serves for all."""
    return [rule(*(x[k % len(x)] for x in operands)) for k in range(max(map(len, operands)))]


def _joined(values: Sequence[Registers]) -> Registers:
    return [register for value in values for register in value]


class _Translator:
    def __init__(
        self, f: Body, refs: dict[Var, Pointer], program: Value, lane: Value | None, crosses: bool
    ) -> None:
        self.f, self.refs, self.program, self.lane, self.crosses = f, refs, program, lane, crosses
        self.env: dict[Var, Registers] = {}

    def get(self, var: Var) -> Registers:
        return self.env[var] if var.value is None else [self.f.literal(var.value, var.dtype)]

    def fresh(self, variables: Sequence[Var]) -> list[Registers]:
        return [[self.f.fresh(var.dtype) for _ in range(_registers(var))] for var in variables]

    def run(self, graph: Graph, args: Sequence[Registers] = ()) -> list[Registers]:
        self.env.update(zip(graph.ins, args))
        for node in graph.nodes:
            self.env.update(zip(node.outs, self._node(node)))
        return [self.get(var) for var in graph.outs]

    def _node(self, node: Node) -> Sequence[Registers]:
        if rule := getattr(self, f"op_{node.name}", None):
            return rule(node)
        args = [self.get(var) for var in node.ins]
        if node.name in REDUCTIONS and node.ins[0].shape and not node.outs[0].shape:
            return [[warps.reduce(self.f, node.name.removeprefix("reduce_"), args[0])]]
        if node.name in INSTRUCTIONS:
            return [_each(functools.partial(INSTRUCTIONS[node.name], self.f), *args)]
        return [args[0] * (_registers(node.outs[0]) // len(args[0]))]

    def _lanes(self, var: Var) -> Registers:
        assert self.lane is not None
        return [self.f.op("arith.addi", self.lane, self.f.literal(k, INT)) for k in range(0, var.size, WARP)]

    def op_program_id(self, node: Node) -> list[Registers]:
        return [[self.program]]

    def op_iota(self, node: Node) -> list[Registers]:
        return [[convert(self.f, lane, node.outs[0].dtype) for lane in self._lanes(node.outs[0])]]

    def op_empty(self, node: Node) -> list[Registers]:
        return [[self.f.literal(0, node.outs[0].dtype)] * _registers(node.outs[0])]

    def op_pick(self, node: Node) -> list[Registers]:
        (x,), (lane,) = map(self.get, node.ins)
        return [[warps.shuffle(self.f, "idx", x, lane)]]

    def op_convert_element_type(self, node: Node) -> list[Registers]:
        return [[convert(self.f, x, node.outs[0].dtype) for x in self.get(node.ins[0])]]

    def op_bitcast_convert_type(self, node: Node) -> list[Registers]:
        return [[self.f.cast("bitcast", x, node.outs[0].dtype) for x in self.get(node.ins[0])]]

    def op_round(self, node: Node) -> list[Registers]:
        rule = INSTRUCTIONS["round_even" if node.params["rounding_method"] else "round_away"]
        return [[rule(self.f, x) for x in self.get(node.ins[0])]]

    def op_select_n(self, node: Node) -> list[Registers]:
        def choose(which: Value, result: Value, *others: Value) -> Value:
            for k, case in enumerate(others, 1):
                result = self.f.select(self._at_least(which, k), case, result)
            return result

        return [_each(choose, *map(self.get, node.ins))]

    def _at_least(self, x: Value, k: int) -> Value:
        return x if x.dtype == BOOL else compare("ge", self.f, x, self.f.literal(k, x.dtype))

    def _addresses(self, node: Node, value: Var) -> Registers:
        """The constant offset is added last, so that it becomes part of the instruction."""
        ref, index = node.ins[0], self.get(node.ins[1])
        if value.shape and not node.ins[1].shape:
            index = _each(functools.partial(self.f.op, "arith.addi"), index, self._lanes(value))
        element = type_of(_stored(ref.dtype))

        def address(index: Value) -> Value:
            base = f"llvm.getelementptr %g{self.refs[ref].number}[{index}]"
            start = self.f.emit(INT, f"{base} : ({_GLOBAL}, {index.type}) -> {_GLOBAL}, {element}")
            if not (offset := node.params["offset"]):
                return start
            return self.f.emit(
                INT, f"llvm.getelementptr {start}[{offset}] : ({_GLOBAL}) -> {_GLOBAL}, {element}"
            )

        return list(map(address, index))

    def _or_zero(self, mask: Value | None, dtype: np.dtype, text: str) -> Value:
        """The result of an access where the mask is set."""
        if mask is None:
            return self.f.emit(dtype, text)
        result = self.f.fresh(dtype)
        self.f.open([result], f"scf.if {mask} -> ({result.type})")
        self.f.leave([self.f.emit(dtype, text)], "else")
        self.f.leave([self.f.literal(0, dtype)])
        return result

    def op_read(self, node: Node) -> list[Registers]:
        (out,), stored = node.outs, _stored(node.outs[0].dtype)
        flag = " invariant" * self.refs[node.ins[0]].is_constant

        def load(address: Value, mask: Value | None = None) -> Value:
            value = self._or_zero(mask, stored, f"llvm.load {address}{flag} : {_GLOBAL} -> {type_of(stored)}")
            return convert(self.f, value, BOOL) if out.dtype == BOOL else value

        return [_each(load, self._addresses(node, out), *map(self.get, node.ins[2:]))]

    def _change(self, node: Node, access: Callable[..., Value]) -> Registers:
        """Applies `access(address, value, mask)`. One thread changes a scalar for its whole warp."""
        value, masks = node.ins[2], [self.get(var) for var in node.ins[3:]]
        if self.lane is not None and not value.shape:
            first = compare("eq", self.f, self.lane, self.f.literal(0, INT))
            masks = [[self.f.op("arith.andi", first, masks[0][0]) if masks else first]]
        if self.crosses:
            warps.meet(self.f)
        results = _each(access, self._addresses(node, value), self.get(value), *masks)
        if self.crosses:
            warps.meet(self.f)
        return results

    def op_write(self, node: Node) -> list[Registers]:
        def store(address: Value, value: Value, mask: Value | None = None) -> Value:
            value = convert(self.f, value, _stored(BOOL)) if value.dtype == BOOL else value
            with self.f.only_if(mask):
                self.f.lines.append(f"llvm.store {value}, {address} : {value.type}, {_GLOBAL}")
            return value

        if node.params["how"] != "prefetch":  # a GPU hides latency with its other warps
            self._change(node, store)
        return []

    def op_update(self, node: Node) -> list[Registers]:
        def update(address: Value, value: Value, mask: Value | None = None) -> Value:
            how = _ATOMICS[value.dtype.kind][("add", "max", "min").index(node.params["how"])]
            text = f'llvm.atomicrmw {how} {address}, {value} syncscope("device") monotonic'
            return self._or_zero(mask, value.dtype, f"{text} : {_GLOBAL}, {value.type}")

        old = self._change(node, update)
        is_shared = self.lane is not None and not node.outs[0].shape
        return [[warps.shuffle(self.f, "idx", old[0], self.f.literal(0, INT))] if is_shared else old]

    def op_cond(self, node: Node) -> list[Registers]:
        (index,) = self.get(node.ins[0])

        def branch(k: int) -> list[Registers]:
            if not k:
                return self.run(node.bodies[0])
            results, taken = self.fresh(node.outs), self._at_least(index, k)
            self.f.open(_joined(results), f"scf.if {taken} -> ({types(_joined(results))})")
            self.f.leave(_joined(self.run(node.bodies[k])), "else")
            self.f.leave(_joined(branch(k - 1)))
            return results

        return branch(len(node.bodies) - 1)

    def op_loop(self, node: Node) -> list[Registers]:
        f, body, trips = self.f, node.bodies[0], node.params["trips"]
        tested, params, results = (self.fresh(body.ins) for _ in range(3))
        inits = _joined([[f.literal(0, INT)], *map(self.get, node.ins)])
        carried = types(inits)
        bound = ", ".join(f"{name} = {init}" for name, init in zip(_joined(tested), inits))
        f.open(_joined(results), f"scf.while ({bound}) : ({carried}) -> ({carried})")
        if trips is None:
            ((go,),) = self.run(node.bodies[1], tested[1:])
        else:
            go = compare("lt", f, tested[0][0], f.literal(trips, INT))
        f.lines.append(f"scf.condition({go}) {names(_joined(tested))} : {carried}\n}} do {{")
        f.lines.append(f"^bb0({', '.join(f'{x}: {x.type}' for x in _joined(params))}):")
        after = self.run(body, params)
        f.leave([f.op("arith.addi", params[0][0], f.literal(1, INT)), *_joined(after)])
        return results[1:]


def _registers(var: Var) -> int:
    return -(-var.size // WARP)


def _stored(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype == BOOL else dtype

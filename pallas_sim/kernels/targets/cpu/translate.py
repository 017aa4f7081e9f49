"""Pass: a Pallas kernel whose values are scalars and lane vectors, to LLVM IR."""

import collections
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from pallas_sim.kernels import maths
from pallas_sim.kernels.compiler.graph import Graph, Node, Var, walk
from pallas_sim.kernels.compiler.inline import inline
from pallas_sim.kernels.compiler.scalar.operations import FUNCTIONS, REDUCTIONS, RESHAPES
from pallas_sim.kernels.compiler.scalarise import DTYPES
from pallas_sim.kernels.targets.cpu import machine, memory, rows
from pallas_sim.kernels.targets.cpu.instructions import INSTRUCTIONS, convert, reduce_lanes, through_libm
from pallas_sim.kernels.targets.cpu.text import Function, Operand, Type, literal, vector

MAX_LANES = 256
_INT = Type(np.dtype(np.int32))


def is_lane_form(graph: Graph) -> bool:
    """Whether `Translator` takes the graph as it is."""

    def fits(node: Node) -> bool:
        values = node.ins[node.name in ("read", "write") :] + node.outs
        known = node.name in INSTRUCTIONS or node.name in FUNCTIONS or node.name in REDUCTIONS | RESHAPES
        if node.name in ("mul", "pow") and len({var.dtype for var in values}) > 1:
            return False
        small = all(
            len(var.shape) <= 1 and 0 < var.size <= MAX_LANES and var.dtype in DTYPES for var in values
        )
        return small and (known or hasattr(Translator, f"op_{node.name}"))

    return all(map(fits, walk(graph)))


def type_of(var: Var) -> Type:
    return Type(var.dtype, var.shape[0] if var.shape else 0)


class Translator:
    """Writes a graph into one function. `refs` are its pointers; those in `read_only` never change."""

    def __init__(self, f: Function, refs: dict[Var, memory.Pointer], read_only: set[Var]) -> None:
        self.f, self.refs, self.read_only = f, refs, read_only
        self.env: dict[Var, Operand] = {}
        self.ramps: dict[Var, memory.Ramp] = {}
        self.records: dict[Node, list[Node]] = {}  # for an access, the others to the same record

    def get(self, var: Var) -> Operand:
        if var.value is None:
            return self.env[var]
        return vector(var.value, var.dtype) if var.shape else literal(var.value[()], type_of(var))

    def run(self, graph: Graph, args: Sequence[Operand] = ()) -> list[Operand]:
        self.env.update(zip(graph.ins, args))
        self._find_records(graph)
        for node in graph.nodes:
            self.env.update(zip(node.outs, self._node(node)))
            if (
                node.name in ("iota", "add", "mul")
                and node.outs[0].shape
                and node.outs[0].dtype == _INT.dtype
            ):
                self._find_ramp(node)
        return [self.get(var) for var in graph.outs]

    def _find_ramp(self, node: Node) -> None:
        """Notes an index that grows evenly from lane to lane, whose addresses then need no extracting."""
        (out,) = node.outs
        if node.name == "iota":
            self.ramps[out] = memory.Ramp(literal(0, _INT), 1)
            return
        ramp, other = sorted(node.ins, key=lambda var: var not in self.ramps)
        if ramp in self.ramps and not other.shape and (node.name == "add" or other.value is not None):
            (start, step), scalar = self.ramps[ramp], self.get(other)
            step = step * int(scalar.constant) if node.name == "mul" else step
            self.ramps[out] = memory.Ramp(self.f.binary(node.name, start, scalar), step)

    def _node(self, node: Node) -> Sequence[Operand]:
        if rule := getattr(self, f"op_{node.name}", None):
            return rule(node)
        lanes = type_of(node.outs[0]).lanes
        if node.name in REDUCTIONS and node.ins[0].shape and not lanes:
            return [reduce_lanes(self.f, node.name.removeprefix("reduce_"), self.get(node.ins[0]))]
        args = [self.f.spread(self.get(var), lanes) for var in node.ins]
        if node.name in maths.ROUTINES and node.outs[0].dtype.kind == "f":
            return [self._function(node.name, args)]
        return [INSTRUCTIONS[node.name](self.f, *args)] if node.name in INSTRUCTIONS else args

    def _function(self, name: str, args: list[Operand]) -> Operand:
        """Within a routine, a function means the C library's, which serves the rare hard cases."""
        type = args[0].type
        symbol = f"{name}.{type.suffix}{'' if self.f.contract else '.libm'}"
        if symbol not in self.f.definitions:
            self.f.definitions.update(
                _routine(name, symbol, type, len(args), machine.host().has_fma)
                if self.f.contract
                else _definition(
                    symbol, type, len(args), "cold noinline", functools.partial(through_libm, name)
                )
            )
        return self.f.call(type, symbol, *args)

    def op_program_id(self, node: Node) -> list[Operand]:
        return [self.f.named(_INT, "%program")]

    def op_iota(self, node: Node) -> list[Operand]:
        return [vector(range(node.outs[0].size), node.outs[0].dtype)]

    def op_empty(self, node: Node) -> list[Operand]:
        return [literal(0, type_of(node.outs[0]))]

    def op_pick(self, node: Node) -> list[Operand]:
        x, lane = map(self.get, node.ins)
        return [self.f.emit(type_of(node.outs[0]), f"extractelement {x}, {lane}")]

    def op_convert_element_type(self, node: Node) -> list[Operand]:
        return [convert(self.f, self.get(node.ins[0]), node.outs[0].dtype)]

    def op_bitcast_convert_type(self, node: Node) -> list[Operand]:
        x, type = self.get(node.ins[0]), type_of(node.outs[0])
        return [self.f.emit(type, f"bitcast {x} to {type}")]

    def op_round(self, node: Node) -> list[Operand]:
        return [
            INSTRUCTIONS["round_even" if node.params["rounding_method"] else "round_away"](
                self.f, self.get(node.ins[0])
            )
        ]

    def op_select_n(self, node: Node) -> list[Operand]:
        which, result, *others = map(self.get, node.ins)
        for k, case in enumerate(others, 1):
            chosen = (
                which
                if which.type.dtype == bool
                else INSTRUCTIONS["ge"](self.f, which, literal(k, which.type))
            )
            result = self.f.select(chosen, case, result)
        return [result]

    def _find_records(self, graph: Graph) -> None:
        """Groups by index the gathers from unchanging memory, and scatters with no access between."""
        found: dict[tuple[object, ...], list[Node]] = collections.defaultdict(list)
        stretch, previous = 0, None
        for node in graph.nodes:
            if node.name not in ("read", "write") and not node.bodies:
                continue
            key = None
            if not node.bodies and memory.group_size(node.ins[0].dtype, type_of(node.ins[1]).lanes):
                if node.name == "write":
                    key = (node.params["how"], *node.ins[:2], *node.ins[3:])
                elif node.ins[0] in self.read_only and len(node.ins) == 2:
                    found[*node.ins].append(node)
            stretch, previous = stretch + (key != previous), key
            if key:
                found[stretch, *key].append(node)
        self.records.update((node, nodes) for nodes in found.values() if len(nodes) > 1 for node in nodes)

    def op_read(self, node: Node) -> list[Operand]:
        (out,), ref = node.outs, self.refs[node.ins[0]]
        index, *mask = map(self.get, node.ins[1:])
        if node in self.records and node is self.records[node][0]:
            self._read_record(ref, self.ramps.get(node.ins[1], index), self.records[node])
        if out in self.env:
            return [self.env[out]]
        value = memory.load(
            self.f, ref, index, node.params["offset"], type_of(out).lanes, mask[0] if mask else None
        )
        return [convert(self.f, value, out.dtype) if out.dtype == bool else value]

    def _read_record(self, ref: memory.Pointer, index: Operand | memory.Ramp, nodes: list[Node]) -> None:
        offsets = sorted({node.params["offset"] for node in nodes})
        fields = rows.load_records(self.f, ref, index, nodes[0].outs[0].size, offsets)
        self.env.update(
            (node.outs[0], fields[node.params["offset"]]) for node in nodes if node.params["offset"] in fields
        )

    def op_write(self, node: Node) -> list[Operand]:
        ref = self.refs[node.ins[0]]
        index, value, *masks = map(self.get, node.ins[1:])
        mask = masks[0] if masks else None
        nodes = self.records.get(node, [node])
        if node.params["how"] == "prefetch":
            memory.prefetch(self.f, ref, index, node.params["offset"])
            return []
        if node.params["how"] == "add":
            return self._add(ref, index, nodes) if node is nodes[-1] else []
        fields = {other.params["offset"]: other.ins[2] for other in nodes}
        if not any(offset + 1 in fields for offset in fields):
            value = convert(self.f, value, ref.dtype) if value.type.dtype == bool else value
            memory.store(
                self.f, ref, index, node.params["offset"], value, mask, node.params["how"] == "blend"
            )
        elif node is nodes[-1]:
            values = {offset: self.get(var) for offset, var in fields.items()}
            rows.store_records(self.f, ref, self.ramps.get(node.ins[1], index), values, mask)
        return []

    def _add(self, ref: memory.Pointer, index: Operand, nodes: list[Node]) -> list[Operand]:
        terms: dict[int, Operand] = {}
        for node in nodes:
            offset, value = node.params["offset"], self.get(node.ins[2])
            terms[offset] = INSTRUCTIONS["add"](self.f, terms[offset], value) if offset in terms else value
        memory.add_records(self.f, ref, index, terms)
        return []

    def _phis(self, variables: Sequence[Var], arrivals: Sequence[tuple[str, Sequence[Operand]]]) -> list[str]:
        return [
            f"phi {type_of(var)} " + ", ".join(f"[{values[k].name}, %{block}]" for block, values in arrivals)
            for k, var in enumerate(variables)
        ]

    def op_cond(self, node: Node) -> list[Operand]:
        f, index = self.f, self.get(node.ins[0])
        blocks, end = [f.fresh("branch") for _ in node.bodies], f.fresh("join")
        cases = " ".join(f"{index.type} {k}, label %{block}" for k, block in enumerate(blocks[:-1]))
        f.do(f"switch {index}, label %{blocks[-1]} [{cases}]")
        arrivals = []
        for block, body in zip(blocks, node.bodies):
            f.start(block)
            values = self.run(body)
            arrivals.append((f.block, values))
            f.do(f"br label %{end}")
        f.start(end)
        return [f.emit(type_of(var), phi) for var, phi in zip(node.outs, self._phis(node.outs, arrivals))]

    def op_loop(self, node: Node) -> list[Operand]:
        f, body, trips = self.f, node.bodies[0], node.params["trips"]
        head, inside, end = f.fresh("head"), f.fresh("body"), f.fresh("end")
        arrivals = [(f.block, [literal(0, _INT), *map(self.get, node.ins)])]
        f.do(f"br label %{head}")
        f.start(head)
        place = len(f.lines)
        counter, *carries = params = [f.named(type_of(var), f.fresh()) for var in body.ins]
        go = (
            self.run(node.bodies[1], carries)[0]
            if trips is None
            else f.binary("icmp ult", counter, literal(trips, _INT))
        )
        f.do(f"br {go}, label %{inside}, label %{end}")
        f.start(inside)
        after = self.run(body, params)
        after.insert(0, f.binary("add", counter, literal(1, _INT)))
        arrivals.append((f.block, after))
        f.do(f"br label %{head}")
        f.lines[place:place] = [
            f"  {param.name} = {phi}" for param, phi in zip(params, self._phis(body.ins, arrivals))
        ]
        f.start(end)
        return carries


def _definition(
    symbol: str, type: Type, arity: int, attributes: str, body: Callable[..., Operand]
) -> dict[str, str]:
    """The function whose result is `body(f, *params)`, and the others that it needs."""
    f = Function({}, contract=False)
    params = [Operand(type, f"%x{k}") for k in range(arity)]
    f.do(f"ret {f.spread(body(f, *params), type.lanes)}")
    header = f"define internal {type} @{symbol}({', '.join(map(str, params))}) {attributes} #0 {{\nentry:"
    return {**f.definitions, symbol: "\n".join([header, *f.lines, "}"])}


@functools.cache
def _routine(name: str, symbol: str, type: Type, arity: int, has_fma: bool) -> dict[str, str]:
    lanes = type.lanes or 1
    with maths.fusing(has_fma):  # the lambda keeps JAX from reusing a trace made for another processor
        jaxpr = jax.make_jaxpr(lambda *xs: maths.ROUTINES[name](*xs))(
            *[jax.ShapeDtypeStruct((lanes,), type.dtype)] * arity
        )

    def body(f: Function, *params: Operand) -> Operand:
        return Translator(f, {}, set()).run(inline(jaxpr, "cpu"), [f.spread(x, lanes) for x in params])[0]

    return _definition(symbol, type, arity, "inlinehint", body)

"""The passes, in order, from an item's jaxpr to a flat Pallas kernel."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim.kernels.base import compat, layouts, stages
from pallas_sim.kernels.base.flat import MAX_ELEMENTS, Dialect, FlatKernel, Memory
from pallas_sim.kernels.base.sharding import SUMMED, Batch
from pallas_sim.kernels.compiler import graph as graphs
from pallas_sim.kernels.compiler.additions import sink_additions
from pallas_sim.kernels.compiler.addressing import Block, is_paddable
from pallas_sim.kernels.compiler.hoist import Hoister
from pallas_sim.kernels.compiler.inline import inline
from pallas_sim.kernels.compiler.rewrites import REWRITES
from pallas_sim.kernels.compiler.scalar import ir
from pallas_sim.kernels.compiler.scalar.allocate import Allocation, allocate, buffers_of
from pallas_sim.kernels.compiler.scalar.builder import Builder
from pallas_sim.kernels.compiler.scalar.copies import insert_copies
from pallas_sim.kernels.compiler.scalar.prune import prune
from pallas_sim.kernels.compiler.scalar.uniformity import find_varying
from pallas_sim.kernels.compiler.scalarise import is_supported, scalarise
from pallas_sim.kernels.compiler.sums import accumulate_into
from pallas_sim.kernels.compiler.vectorise import vectorise

UNKNOWN_TRIPS = 16  # a guess for a loop whose length is known only at run time


@dataclasses.dataclass(frozen=True)
class Signature:
    """How the arrays of a kernel call relate to the arguments and results of the item's jaxpr."""

    count: int  # of items
    inputs: tuple[str | None, ...]  # each one's layout, or None if it is shared
    outputs: tuple[str, ...]
    donated: tuple[bool, ...]

    @property
    def batch(self) -> Batch:
        return Batch(self.count, self.inputs, self.outputs)


@dataclasses.dataclass
class Program:
    """A scalar program whose arrays have their buffers."""

    root: ir.Region
    buffers: list[ir.Buffer]  # all that it touches
    allocation: Allocation
    tables: dict[ir.Buffer, np.ndarray]

    def scratch(self, lanes: int) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct((size * lanes,), dtype) for dtype, size in self.allocation.scratch.items()
        ]

    def memories(self, known: dict[ir.Buffer, Memory], scratch: Sequence[Memory]) -> dict[ir.Buffer, Memory]:
        by_dtype = dict(zip(self.allocation.scratch, scratch))
        return {buffer: known.get(buffer) or by_dtype[buffer.dtype] for buffer in self.buffers}


def finish(name: str, b: Builder, donated: Collection[ir.Buffer] = ()) -> Program:
    def done(stage: str) -> None:
        def render() -> str:
            ir.verify(b.root)
            return ir.render(b.root, find_varying(b.root))

        stages.report(name, stage, render)

    done("scalarise")
    prune(b.root)
    done("prune")
    insert_copies(b.root)
    done("copies")
    allocation = allocate(b.root, donated)
    done("allocate")
    buffers = list(dict.fromkeys(buffer for op in ir.walk(b.root) for buffer in buffers_of(op)))
    return Program(b.root, buffers, allocation, b.tables)


class Form(NamedTuple):
    """What a call needs to know of a compiled kernel. It holds for any item count, and is plain JSON."""

    operands: Sequence[int]  # places among the arguments, then the hoisted values, then the tables
    aliases: Sequence[tuple[int, int]]  # from an operand to an output; the sums' own come on top
    outputs: Sequence[tuple[Sequence[int], str]]  # shape and dtype, for one item
    lanes: int
    widest: int  # the most elements that one item has in an argument or a result
    cycles: int  # about how long one item takes


@dataclasses.dataclass(frozen=True)
class Compiled:
    form: Form
    hoists: bool
    hoisted: Callable[..., list[Any]]  # from the shared arguments
    tables: list[np.ndarray]
    complete: Callable[[FlatKernel], FlatKernel]  # gives a result of `instantiate` its body


def compile_items(
    name: str,
    jaxpr: compat.Jaxpr,
    signature: Signature,
    platform: str,
    choose_lanes: Callable[[ir.Region, set[ir.Value]], int],
    sums_in_order: bool = False,
) -> Compiled:
    """The kernel that runs `jaxpr` for every item. No output may be empty.

    `sums_in_order` says that the back end adds the items' terms one after another, rounding each time.
    """
    stages.report(name, "trace", lambda: jaxpr)
    shared = [layout is None for layout in signature.inputs]
    hoister = Hoister(shared, lambda node: node.name in REWRITES or is_supported(node))
    graph = inline(jaxpr, platform, hoister)
    stages.report(name, "inline", lambda: graphs.render(graph))

    described = [*zip(graph.ins, signature.inputs), *((var, None) for var in hoister.hoisted)]
    inputs = {var: _buffer("input", k, var, layout) for k, (var, layout) in enumerate(described)}
    results = list(zip(graph.outs, signature.outputs))
    outputs = [
        _buffer("output", k, var, None if how == SUMMED else how) for k, (var, how) in enumerate(results)
    ]
    sums = [buffer for buffer in outputs if buffer.layout is None]
    for buffer in sums:
        dense = accumulate_into(graph, graph.outs[buffer.number], buffer)
        if dense and "_vjp" not in name:  # the form of a derivative is not the user's to change
            _warn_of_dense_scatter(name, dense[0])
    graph.outs = [var for var, how in results if how != SUMMED]
    sink_additions(graph)
    donated = [
        inputs[var] for var, donate in zip(graph.ins, signature.donated) if donate and inputs[var].layout
    ]
    program = finish(name, scalarise(graph, inputs, [x for x in outputs if x not in sums]), donated)
    for buffer in program.buffers:
        _check_size(name, buffer.size * (128 if buffer.layout else 1))

    aliases = program.allocation.aliases
    operands = [buffer for buffer in dict.fromkeys([*program.buffers, *aliases]) if buffer.kind == "input"]
    hoisted = [var for var in hoister.hoisted if inputs[var] in operands]
    tables = [buffer for buffer in operands if buffer in program.tables]
    sources = [*(inputs[var] for var in (*graph.ins, *hoisted)), *tables]
    varying = find_varying(program.root)
    lanes = choose_lanes(program.root, varying)
    if sums_in_order:
        _compensate(program.root, varying)

    form = Form(
        list(map(sources.index, operands)),
        [(operands.index(source), target.number) for source, target in aliases.items()],
        [((2,) * x.is_compensated + var.shape, var.dtype.name) for x, (var, _) in zip(outputs, results)],
        lanes,
        max((x.size for x in program.buffers if x.layout and x.kind != "scratch"), default=0),
        round(_cycles(program.root, lanes)),
    )
    operands += [dataclasses.replace(buffer, kind="input") for buffer in sums]

    def evaluate(*values: Any) -> list[Any]:
        return hoister.evaluate(hoisted, dict(zip(itertools.compress(graph.ins, shared), values)))

    def body(
        dialect: Dialect, program_id: Any, ins: Sequence[Memory], outs: Sequence[Memory], scratch: Any
    ) -> None:
        memories = program.memories(dict(zip(operands + outputs, [*ins[1:], *outs])), scratch)
        block = Block(program_id, lanes, ins[0].read(np.int32(0)), dialect.pads_rows)
        block.part = jax.lax.div(program_id, ins[0].read(np.int32(1))) if sums else None
        block.contested = () if dialect.pads_rows else {*aliases, *outputs}
        vectorise(program.root, varying, dialect, block, memories)

    rows = {1 + k: buffer.size for k, buffer in enumerate(operands + outputs) if is_paddable(buffer)}
    complete = functools.partial(dataclasses.replace, body=body, scratch=program.scratch(lanes), rows=rows)
    return Compiled(form, bool(hoisted), evaluate, [program.tables[x].ravel() for x in tables], complete)


def instantiate(
    name: str, form: Form, signature: Signature, arrays: Sequence[Any], parts: int
) -> tuple[FlatKernel, list[Any]]:
    """The kernel for one item count, without a body, and its inputs. A sum comes in `parts` parts."""
    count, sums = signature.count, [k for k, how in enumerate(signature.outputs) if how == SUMMED]
    _check_size(name, form.widest * (128 + count))
    types = [
        jax.ShapeDtypeStruct(
            (parts, *shape) if how == SUMMED else layouts.stored_shape(tuple(shape), count, how), dtype
        )
        for (shape, dtype), how in zip(form.outputs, signature.outputs)
    ]
    tile = layouts.TILE if "blocks" in signature.outputs else 1
    programs = -(-(-(-count // tile) * tile) // form.lanes)
    part = -(-programs // parts) if sums else 1
    # The count is an operand, so that another can use the same machine code. A sum starts as zeros.
    inputs = [np.array([count, part], np.int32), *(arrays[k] for k in form.operands)]
    aliases = {1 + source: target for source, target in form.aliases}
    aliases |= {len(inputs) + place: k for place, k in enumerate(sums)}
    kernel = FlatKernel(
        name, lambda *_: None, programs, types, aliases=aliases, lanes=form.lanes, sums=sums, part=part
    )
    return kernel, [*inputs, *(jnp.zeros_like(types[k]) for k in sums)]


def _warn_of_dense_scatter(name: str, node: graphs.Node) -> None:
    warnings.warn(
        f"each item of the kernel {name} adds all {node.outs[0].size:,} entries of a scatter to a sum, "
        f"because of the '{node.name}' at {compat.source_line(node.source)}; that is slow. Return "
        "zeros.at[j].add(v) as it is, and do other work on v before, or on the sum afterwards",
        stacklevel=1,
    )


def _cycles(region: ir.Region, lanes: int) -> float:
    """The lanes share an operation, but add their terms to a sum one by one."""

    def of(op: ir.Op) -> float:
        trips = (op.attr or UNKNOWN_TRIPS) if op.name == "loop" else 1
        return (1 if op.name == "accumulate" else 1 / lanes) + trips * sum(
            _cycles(x, lanes) for x in op.regions
        )

    return sum(map(of, region.ops))


def _compensate(program: ir.Region, varying: set[ir.Value]) -> None:
    """Gives a second word to each sum with elements that every item adds to, where digits would be lost."""
    additions = (op for op in ir.walk(program) if op.name == "accumulate")
    for buffer in {
        op.attr[0] for op in additions if op.args[0] not in varying and op.attr[0].dtype.kind == "f"
    }:
        buffer.is_compensated, buffer.size = True, 2 * buffer.size


def _buffer(kind: str, number: int, var: graphs.Var, layout: str | None) -> ir.Buffer:
    return ir.Buffer(kind, number, var.dtype, var.size, layout)


def _check_size(name: str, elements: int) -> None:
    if elements > MAX_ELEMENTS:
        raise ValueError(
            f"the kernel {name} has an array of {elements:,} elements with its padding, "
            f"above the limit of {MAX_ELEMENTS:,}; split the items between several calls"
        )

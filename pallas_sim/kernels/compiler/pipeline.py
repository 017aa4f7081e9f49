"""The passes, in order, from an item's jaxpr to a flat Pallas kernel."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim.kernels import compat, layouts, stages
from pallas_sim.kernels.compiler import graph as graphs
from pallas_sim.kernels.compiler import ir
from pallas_sim.kernels.compiler.addressing import Block, is_paddable
from pallas_sim.kernels.compiler.allocate import Allocation, allocate, buffers_of
from pallas_sim.kernels.compiler.builder import Builder
from pallas_sim.kernels.compiler.copies import insert_copies
from pallas_sim.kernels.compiler.hoist import Hoister
from pallas_sim.kernels.compiler.inline import inline
from pallas_sim.kernels.compiler.prune import prune
from pallas_sim.kernels.compiler.rewrites import REWRITES
from pallas_sim.kernels.compiler.scalarise import is_supported, scalarise
from pallas_sim.kernels.compiler.sums import accumulate_into
from pallas_sim.kernels.compiler.uniformity import find_varying
from pallas_sim.kernels.compiler.vectorise import vectorise
from pallas_sim.kernels.flat import MAX_ELEMENTS, Dialect, FlatKernel, Memory

SUMMED = "summed"  # in place of an output's layout: the sum of all the items' results


@dataclasses.dataclass(frozen=True)
class Signature:
    """How the arrays of a kernel call relate to the arguments and results of the item's jaxpr."""

    count: int  # of items
    inputs: tuple[str | None, ...]  # each one's layout, or None if it is shared
    outputs: tuple[str, ...]
    donated: tuple[bool, ...]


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


def compile_items(
    name: str,
    jaxpr: compat.Jaxpr,
    signature: Signature,
    args: Sequence[Any],
    platform: str,
    choose_lanes: Callable[[ir.Region, set[ir.Value]], int],
    parts: int = 1,
) -> tuple[FlatKernel, list[Any]]:
    """The kernel that runs `jaxpr` for every item, and the arrays to launch it on. No output may be empty.

    A summed output leads with `parts` partial sums.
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
        accumulate_into(graph, graph.outs[buffer.number], buffer)
    graph.outs = [var for var, how in results if how != SUMMED]
    donated = [
        inputs[var] for var, donate in zip(graph.ins, signature.donated) if donate and inputs[var].layout
    ]
    program = finish(name, scalarise(graph, inputs, [x for x in outputs if x not in sums]), donated)
    _check_sizes(name, program.buffers, signature.count)

    aliases = program.allocation.aliases
    operands = [buffer for buffer in dict.fromkeys([*program.buffers, *aliases]) if buffer.kind == "input"]
    variables = [var for var, buffer in inputs.items() if buffer in operands]
    arrays = dict(zip((inputs[var] for var in variables), hoister.evaluate(variables, args))) | program.tables
    types = [
        jax.ShapeDtypeStruct(
            (parts, *var.shape) if how == SUMMED else layouts.stored_shape(var.shape, signature.count, how),
            var.dtype,
        )
        for var, how in results
    ]
    for buffer in sums:  # a sum starts as an input of zeros
        zeros = dataclasses.replace(buffer, kind="input")
        operands.append(zeros)
        arrays[zeros], aliases[zeros] = jnp.zeros_like(types[buffer.number]), buffer
    varying = find_varying(program.root)
    lanes = choose_lanes(program.root, varying)

    def body(
        dialect: Dialect, program_id: Any, ins: Sequence[Memory], outs: Sequence[Memory], scratch: Any
    ) -> None:
        memories = program.memories(dict(zip(operands + outputs, [*ins[1:], *outs])), scratch)
        block = Block(program_id, lanes, ins[0].read(np.int32(0)), dialect.pads_rows)
        block.part = jax.lax.div(program_id, ins[0].read(np.int32(1))) if sums else None
        vectorise(program.root, varying, dialect, block, memories)

    # The item count is an operand, not a constant, so that another count can use the same machine code.
    tile = layouts.TILE if "blocks" in signature.outputs else 1
    programs = -(-(-(-signature.count // tile) * tile) // lanes)
    kernel = FlatKernel(
        name,
        body,
        programs,
        outputs=types,
        sums=[buffer.number for buffer in sums],
        part=-(-programs // parts) if sums else 1,
        scratch=program.scratch(lanes),
        aliases={1 + operands.index(source): target.number for source, target in aliases.items()},
        rows={1 + k: buffer.size for k, buffer in enumerate(operands + outputs) if is_paddable(buffer)},
        lanes=lanes,
    )
    return kernel, [
        np.array([signature.count, kernel.part], np.int32),
        *(arrays[buffer] for buffer in operands),
    ]


def _buffer(kind: str, number: int, var: graphs.Var, layout: str | None) -> ir.Buffer:
    return ir.Buffer(kind, number, var.dtype, var.size, layout)


def _check_sizes(name: str, buffers: Sequence[ir.Buffer], count: int) -> None:
    for buffer in buffers:
        items = 1 if buffer.layout is None else 128 + (0 if buffer.kind == "scratch" else count)
        if buffer.size * items > MAX_ELEMENTS:
            raise ValueError(
                f"the kernel {name} has an array of {buffer.size * items:,} elements with its padding, "
                f"above the limit of {MAX_ELEMENTS:,}; split the items between several calls"
            )

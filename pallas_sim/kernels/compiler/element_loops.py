"""A hand-written kernel whose values have any shape, as loops over elements."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from pallas_sim.kernels.base.flat import Dialect, FlatKernel, Memory
from pallas_sim.kernels.compiler.addressing import Block
from pallas_sim.kernels.compiler.graph import Graph
from pallas_sim.kernels.compiler.pipeline import finish
from pallas_sim.kernels.compiler.scalar.ir import Buffer
from pallas_sim.kernels.compiler.scalarise import scalarise
from pallas_sim.kernels.compiler.vectorise import vectorise


def one_element_at_a_time(
    kernel: FlatKernel, inputs: Sequence[Any], graph: Graph
) -> tuple[FlatKernel, list[Any]]:
    """An equal kernel of scalars only, and its inputs. `graph` is the kernel's own."""
    kinds = [
        "input" if k < len(inputs) and k not in kernel.aliases else "output" for k in range(len(graph.ins))
    ]
    buffers = [
        Buffer(kind, k, var.dtype, var.size, None) for k, (kind, var) in enumerate(zip(kinds, graph.ins))
    ]
    program = finish(kernel.name, scalarise(graph, dict(zip(graph.ins, buffers)), []))
    tables = [buffer for buffer in program.buffers if buffer in program.tables]
    own = len(kernel.scratch)

    def body(
        dialect: Dialect, program_id: Any, ins: Sequence[Memory], outs: Sequence[Memory], scratch: Any
    ) -> None:
        known = dict(zip(buffers + tables, [*ins[: len(inputs)], *outs, *scratch[:own], *ins[len(inputs) :]]))
        vectorise(
            program.root,
            set(),
            dialect,
            Block(program_id, None, None),
            program.memories(known, scratch[own:]),
        )

    scalar = dataclasses.replace(kernel, body=body, scratch=[*kernel.scratch, *program.scratch(1)])
    return scalar, [*inputs, *(program.tables[buffer] for buffer in tables)]

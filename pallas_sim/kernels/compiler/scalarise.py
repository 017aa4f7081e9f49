"""Pass: graph to scalar program. Small arrays become scalars; large ones become loops over memory."""

from collections.abc import Sequence

import numpy as np

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.errors import Unsupported
from pallas_sim.kernels.compiler.arrays import SMALL, Array, Registers, Stored
from pallas_sim.kernels.compiler.graph import Graph, Node, Var, walk
from pallas_sim.kernels.compiler.rules import RULES
from pallas_sim.kernels.compiler.scalar.builder import Builder
from pallas_sim.kernels.compiler.scalar.ir import Buffer, Value
from pallas_sim.kernels.compiler.scalariser import Scalariser

DTYPES = {np.dtype(code) for code in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8")}


def is_supported(node: Node) -> bool:
    return node.name in RULES and all(var.dtype in DTYPES for var in node.ins + node.outs)


def _check_supported(graph: Graph) -> None:
    """An unknown primitive is reported first, since it is usually the reason for an unusual dtype."""
    for node in walk(graph):
        if node.name not in RULES:
            raise Unsupported(f"the primitive '{node.name}'", compat.source_line(node.source))
    for node in walk(graph):
        if dtypes := {var.dtype for var in node.ins + node.outs} - DTYPES:
            raise Unsupported(
                f"the primitive '{node.name}' on {dtypes.pop()}", compat.source_line(node.source)
            )
    if dtypes := {var.dtype for var in graph.outs} - DTYPES:
        raise Unsupported(f"a result of the dtype {dtypes.pop()}")


def _is_unrolled(x: Array) -> bool:
    return isinstance(x, Registers) or x.size <= (SMALL // 2 if isinstance(x, Stored) else SMALL)


def scalarise(graph: Graph, inputs: dict[Var, Buffer], outputs: Sequence[Buffer]) -> Builder:
    """The program that computes the graph's results from `inputs` and puts them in `outputs`."""
    _check_supported(graph)
    scalariser = Scalariser(graph, inputs, RULES)
    b = scalariser.b
    results = scalariser.run(graph, [])
    # Everything is computed before anything is put, because an output may share memory with an input.
    ready = [x.scalars() if _is_unrolled(x) else x.written() for x in results]
    for buffer, result in zip(outputs, ready, strict=True):
        if isinstance(result, Value):
            b.effect("put_all", [result], buffer)
        else:
            for offset, value in enumerate(result):
                b.effect("put", [value], (buffer, offset))
    return b

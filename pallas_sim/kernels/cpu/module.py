"""The LLVM module of one kernel: its body, the loop over programs, and the handler that XLA calls."""

import math
from collections.abc import Mapping

from pallas_sim.kernels.compiler.graph import Graph
from pallas_sim.kernels.cpu import memory
from pallas_sim.kernels.cpu.text import Function
from pallas_sim.kernels.cpu.translate import Translator

HANDLER = "handler"
_ALIGNMENT = 128

_TEMPLATE = """
{definitions}
declare ptr @pallas_sim_launch(ptr, ptr, i64, i64)

define internal void @body(i32 %first, i32 %end, {params}) #0 {{
entry:
  {sink} = alloca [16 x i8], align 16
  br label %next
next:
  %program = phi i32 [%first, %entry], [%following, %{last_block}]
{body}
  %following = add nsw i32 %program, 1
  %more = icmp slt i32 %following, %end
  br i1 %more, label %next, label %done
done:
  ret void
}}

define internal void @programs(ptr %buffers, ptr %scratch, i32 %first, i32 %end) #0 {{
{addresses}
  call void @body(i32 %first, i32 %end, {args})
  ret void
}}

define ptr @{handler}(ptr %frame) {{
  %error = call ptr @pallas_sim_launch(ptr %frame, ptr @programs, i64 {buffers}, i64 {scratch_bytes})
  ret ptr %error
}}

attributes #0 = {{
  nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" "probe-stack"="inline-asm"
}}
"""


def module_text(graph: Graph, inputs: int, outputs: int, aliases: Mapping[int, int]) -> str:
    """The graph's arguments are its input, output and scratch refs. Buffer 0 of the call is the runtime's."""
    names = [f"%ref{k}" for k in range(len(graph.ins))]
    addresses, scratch_bytes = [], 0
    for k, (name, var) in enumerate(zip(names, graph.ins)):
        if k < inputs + outputs:
            addresses.append(f"  {name}.at = getelementptr ptr, ptr %buffers, i32 {k + 1}")
            addresses.append(f"  {name} = load ptr, ptr {name}.at")
        else:
            addresses.append(f"  {name} = getelementptr i8, ptr %scratch, i64 {scratch_bytes}")
            scratch_bytes += math.ceil(var.size * var.dtype.itemsize / _ALIGNMENT) * _ALIGNMENT
    f = Function({}, block="next")
    refs = {var: memory.pointer(name, var.dtype) for var, name in zip(graph.ins, names)}
    Translator(f, refs, read_only=set(graph.ins[:inputs])).run(graph)
    aliased = {*aliases, *(inputs + output for output in aliases.values())}
    return _TEMPLATE.format(
        definitions="\n".join(f.definitions.values()),
        params=", ".join(f"ptr {'' if k in aliased else 'noalias '}{name}" for k, name in enumerate(names)),
        sink=memory.SINK,
        last_block=f.block,
        body="\n".join(f.lines),
        addresses="\n".join(addresses),
        args=", ".join(f"ptr {name}" for name in names),
        handler=HANDLER,
        buffers=1 + inputs + outputs,
        scratch_bytes=scratch_bytes,
    )

"""The LLVM module of one kernel: its body, the loop over programs, and the handler that XLA calls."""

import math

import numpy as np

from pallas_sim.kernels.base.flat import MAX_ELEMENTS, FlatKernel
from pallas_sim.kernels.compiler.graph import Graph
from pallas_sim.kernels.targets.cpu import memory
from pallas_sim.kernels.targets.cpu.machine import Processor
from pallas_sim.kernels.targets.cpu.outline import Rows, outline
from pallas_sim.kernels.targets.cpu.text import Function, stored_bytes
from pallas_sim.kernels.targets.cpu.translate import Translator

HANDLER = "handler"
_ALIGNMENT = 128

_TEMPLATE = """
{definitions}
{own_stack}
declare ptr @pallas_sim_launch(ptr, ptr, i64, i64)
declare ptr @memcpy(ptr, ptr, i64)
declare ptr @memset(ptr, i32, i64)
declare i32 @llvm.usub.sat.i32(i32, i32)

define internal void @body(i32 %first, i32 %end, {params}) noinline #0 {{
entry:
  {sink} = alloca [16 x i8], align 16
{stack}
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

define internal void @programs(ptr %buffers, ptr %scratch, i32 %first.part, i32 %end.part) noinline #0 {{
entry:
  %plan.at = load ptr, ptr %buffers
  %plan = load <4 x i32>, ptr %plan.at, align 4
  %part = extractelement <4 x i32> %plan, i32 2
  %programs = extractelement <4 x i32> %plan, i32 3
  %first = mul i32 %first.part, %part
  %reach = mul i32 %end.part, %part
  %end = call i32 @llvm.smin.i32(i32 %reach, i32 %programs)
{addresses}
  %count = {count}
  %whole = udiv i32 %count, {lanes}
  %middle = call i32 @llvm.smin.i32(i32 %end, i32 %whole)
  %rest = call i32 @llvm.smax.i32(i32 %first, i32 %middle)
  %some = icmp slt i32 %first, %middle
  br i1 %some, label %direct, label %check
direct:
  call void @body(i32 %first, i32 %middle, {args})
  br label %check
check:
  %program = phi i32 [%rest, %entry], [%rest, %direct], [%following, %padded]
  %more = icmp slt i32 %program, %end
  br i1 %more, label %padded, label %done
padded:
  %following = add i32 %program, 1
  %item.32 = mul i32 %program, {lanes}
  %item = zext i32 %item.32 to i64
  %items.32 = call i32 @llvm.usub.sat.i32(i32 %count, i32 %item.32)
  %items = zext i32 %items.32 to i64
{copy_in}
  call void @body(i32 %program, i32 %following, {padded_args})
{copy_out}
  br label %check
done:
  ret void
}}

define ptr @{handler}(ptr %frame) {{
  %error = call ptr @pallas_sim_launch(ptr %frame, ptr @{start}, i64 {buffers}, i64 {scratch_bytes})
  ret ptr %error
}}

; Without a frame pointer LLVM does not align the stack, and spilled vectors would straddle cache lines.
attributes #0 = {{
  nounwind "frame-pointer"="all" "min-legal-vector-width"="512" "prefer-vector-width"="512" {probes}
}}
"""

# The unused dynamic alloca makes LLVM find this function's own data without the stack pointer.
_OWN_STACK = """
declare ptr @llvm.stacksave.p0()
declare void @llvm.stackrestore.p0(ptr)

define internal void @on_own_stack(ptr %buffers, ptr %scratch, i32 %first, i32 %end) noinline optnone #0 {{
  %callers = call ptr @llvm.stacksave.p0()
  %none = and i32 %first, 0
  %anchor = alloca i8, i32 %none
  %top = getelementptr i8, ptr %scratch, i64 {top}
  call void @llvm.stackrestore.p0(ptr %top)
  notail call void @programs(ptr %buffers, ptr %scratch, i32 %first, i32 %end)
  call void @llvm.stackrestore.p0(ptr %callers)
  ret void
}}
"""
_SMALL_STACK = 2**16  # bytes that any thread can spare
_STACK_MARGIN = 2**18  # for the C library and for signal handlers


class _Scratch:
    """Hands out one worker's memory."""

    def __init__(self) -> None:
        self.bytes = 0

    def take(self, name: str, size: int) -> str:
        start = self.bytes
        self.bytes += math.ceil(size / _ALIGNMENT) * _ALIGNMENT
        return f"  {name} = getelementptr i8, ptr %scratch, i64 {start}"


def _padding(name: str, row: int, lanes: int, is_input: bool, scratch: _Scratch) -> tuple[str, str]:
    """Code for before and after a program with too few items, which works on a padded copy of their rows."""
    before = f"""{scratch.take(f"{name}.copy", row * lanes)}
  {name}.start = mul i64 %item, {row}
  {name}.back = sub i64 0, {name}.start
  {name}.bytes = mul i64 %items, {row}
  {name}.rows = getelementptr i8, ptr {name}, i64 {name}.start
  {name}.padded = getelementptr i8, ptr {name}.copy, i64 {name}.back"""
    if not is_input:
        return before, f"  call ptr @memcpy(ptr {name}.rows, ptr {name}.copy, i64 {name}.bytes)"
    before += f"\n  call ptr @memset(ptr {name}.copy, i32 0, i64 {row * lanes})"
    return before + f"\n  call ptr @memcpy(ptr {name}.copy, ptr {name}.rows, i64 {name}.bytes)", ""


def _own_stack(f: Function, scratch: _Scratch, processor: Processor) -> str:
    """Code that runs a large kernel on a stack in its scratch memory, since the caller's may be small."""
    most = sum(map(stored_bytes, f.types.values()))  # if every value were spilled
    if most <= _SMALL_STACK or processor.system == "windows":  # which checks the bounds of a thread's stack
        return ""
    scratch.take("", 2 * most + _STACK_MARGIN)
    return _OWN_STACK.format(top=scratch.bytes - _ALIGNMENT)


def plan(kernel: FlatKernel, workers: int) -> np.ndarray:
    """How to divide a call. The runtime hands out whole parts, and reads only the first two numbers."""
    parts = -(-kernel.programs // kernel.part)
    return np.array([parts, min(workers, parts), kernel.part, kernel.programs], np.int32)


def module_text(kernel: FlatKernel, graph: Graph, inputs: int, processor: Processor) -> str:
    """The graph's arguments are its input, output and scratch refs. Buffer 0 of the call is its `plan`."""
    names = [f"%ref{k}" for k in range(len(graph.ins))]
    buffers, addresses, scratch = inputs + len(kernel.outputs), [], _Scratch()
    for k, (name, var) in enumerate(zip(names, graph.ins)):
        if k < buffers:
            addresses.append(f"  {name}.at = getelementptr ptr, ptr %buffers, i32 {k + 1}")
            addresses.append(f"  {name} = load ptr, ptr {name}.at")
        else:
            addresses.append(scratch.take(name, var.size * var.dtype.itemsize))
    row_bytes = {k: size * graph.ins[k].dtype.itemsize for k, size in kernel.rows.items()}
    paddings = [_padding(names[k], size, kernel.lanes, k < inputs, scratch) for k, size in row_bytes.items()]
    f = Function({}, block="next")
    for name in ("llvm.smin.i32", "llvm.smax.i32"):
        f.call_text("i32", name, "i32 0", "i32 0")
    refs = {var: memory.pointer(name, var.dtype) for var, name in zip(graph.ins, names)}
    Translator(f, refs, read_only=set(graph.ins[:inputs])).run(graph)
    rows = [Rows(names[k], size * kernel.lanes, is_input=k < inputs) for k, size in row_bytes.items()]
    outline(f, processor, rows)
    own_stack = _own_stack(f, scratch, processor)
    aliased = {*kernel.aliases, *(inputs + output for output in kernel.aliases.values())}
    return _TEMPLATE.format(
        definitions="\n".join(f.definitions.values()),
        own_stack=own_stack,
        start="on_own_stack" if own_stack else "programs",
        params=", ".join(f"ptr {'' if k in aliased else 'noalias '}{name}" for k, name in enumerate(names)),
        sink=memory.SINK,
        stack="\n".join(f.stack),
        last_block=f.block,
        body="\n".join(f.lines),
        addresses="\n".join(addresses),
        count="load i32, ptr %ref0" if kernel.rows else f"add i32 0, {MAX_ELEMENTS}",
        lanes=kernel.lanes if kernel.rows else 1,
        args=", ".join(f"ptr {name}" for name in names),
        padded_args=", ".join(f"ptr {name}{'.padded' * (k in kernel.rows)}" for k, name in enumerate(names)),
        copy_in="\n".join(before for before, _ in paddings),
        copy_out="\n".join(after for _, after in paddings),
        # Windows probes a large frame with __chkstk, and would take this value for a function's name.
        probes="" if processor.system == "windows" else '"probe-stack"="inline-asm"',
        handler=HANDLER,
        buffers=1 + buffers,
        scratch_bytes=scratch.bytes,
    )

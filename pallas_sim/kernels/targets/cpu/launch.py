"""Compiles a flat kernel for this processor, once per distinct program, and calls it through XLA's FFI."""

import ctypes
import functools
import hashlib
import importlib.resources
import math
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_sim.kernels.base import stages
from pallas_sim.kernels.base.allowance import thread_count
from pallas_sim.kernels.base.flat import MAX_ELEMENTS, Dialect, FlatKernel
from pallas_sim.kernels.base.memory_limit import bytes_of, require_memory
from pallas_sim.kernels.base.products import rounded_mul
from pallas_sim.kernels.base.sharding import SUMMED
from pallas_sim.kernels.cache.entries import Entry, key_of
from pallas_sim.kernels.cache.store import Absent
from pallas_sim.kernels.compiler import refs
from pallas_sim.kernels.compiler.element_loops import one_element_at_a_time
from pallas_sim.kernels.compiler.graph import Graph
from pallas_sim.kernels.compiler.pipeline import UNKNOWN_TRIPS, Form, Signature
from pallas_sim.kernels.compiler.scalar import ir
from pallas_sim.kernels.compiler.scalar.operations import FUNCTIONS
from pallas_sim.kernels.targets.cpu import machine
from pallas_sim.kernels.targets.cpu.module import HANDLER, module_text, plan
from pallas_sim.kernels.targets.cpu.translate import is_lane_form

_WORK_PER_THREAD = 40_000  # instructions: less is done sooner than another thread wakes up
_MOST_RUNS, _SHORTEST_RUN = 64, 2**14  # parts, and items in each
_USUAL_PARTS = 8
_MOST_SHARING = 4
_PARTIAL_SUM_BYTES = 2**28  # beyond the usual parts, no more are made than fit in this
_DIALECT = Dialect(
    lambda mask: jax.lax.reduce_or(mask, (0,)),
    refs.pick,
    np.dtype(bool),
    {"rounded_mul": rounded_mul},
    pads_rows=True,
)

_lock = threading.Lock()
_targets: set[str] = set()
_handlers: dict[str, int] = {}  # the address for each module's hash


class Code(NamedTuple):
    target: str  # its name in XLA's FFI, which ends in the hash of its module
    work: int


def host() -> machine.Processor:
    return machine.host()


def choose_lanes(program: ir.Region, varying: set[ir.Value], width: float = 1) -> int:
    """As many as fill `width` vector registers with the widest floats that vary, and at least one."""
    wide = any(value.dtype == np.float64 for value in varying)
    return max(1, int(width * max(4, host().vector_bytes // (8 if wide else 4))))


def parts_of_sums(form: Form, signature: Signature) -> int:
    """How many partial sums a kernel makes. One thread adds to each, in the items' order.

    It does not depend on the threads, and so neither do the rounding and the memory.
    """
    sums = [jax.ShapeDtypeStruct(*x) for x, how in zip(form.outputs, signature.outputs) if how == SUMMED]
    elements = max(1, sum(x.size for x in sums))
    # p parts share the work, but each is cleared and added: work / p + p * elements is least at the root.
    # Cores share the clearing and adding too, until the memory's speed limits them.
    cores = os.cpu_count() or 1
    sharing = min(max(cores // 2, 1), _MOST_SHARING)
    worthwhile = math.isqrt(sharing * signature.count * form.cycles // elements)
    affordable = max(_USUAL_PARTS, _PARTIAL_SUM_BYTES // max(1, bytes_of(sums)))
    for_speed = max(1, min(cores, worthwhile, affordable))
    # Many terms in few entries lose fewer digits in short runs.
    for_accuracy = min(_MOST_RUNS, signature.count // max(_SHORTEST_RUN, _MOST_RUNS * elements))
    rounds = max(1, for_accuracy // for_speed)  # whole ones, or some cores would idle in the last
    return max(1, min(rounds * for_speed, MAX_ELEMENTS // elements))


def launch(kernel: FlatKernel, inputs: Sequence[Any]) -> list[jax.Array]:
    """For a kernel whose values may have any shape."""
    graph = _graph(kernel, inputs)
    if is_lane_form(graph):
        return call(generate(kernel, inputs, graph), kernel, inputs)
    kernel, inputs = one_element_at_a_time(kernel, inputs, graph)
    return call(generate(kernel, inputs), kernel, inputs)


def _graph(kernel: FlatKernel, inputs: Sequence[Any]) -> Graph:
    return refs.graph_of(kernel, inputs, _DIALECT, "cpu")


def generate(kernel: FlatKernel, inputs: Sequence[Any], graph: Graph | None = None) -> Code:
    graph = graph or _graph(kernel, inputs)
    text = module_text(kernel, graph, len(inputs), host())
    stages.report(kernel.name, "translate", lambda: text)
    return Code(_target(kernel.name, text), _work(graph))


def call(code: Code, kernel: FlatKernel, inputs: Sequence[Any]) -> list[jax.Array]:
    size = bytes_of([x for k, x in enumerate(kernel.outputs) if k not in kernel.aliases.values()])
    require_memory(size, f"the results of the kernel {kernel.name}", "split the items between several calls")
    workers = 1 if kernel.sequential else min(kernel.programs * code.work // _WORK_PER_THREAD, thread_count())
    shapes = {source: kernel.outputs[target].shape for source, target in kernel.aliases.items()}
    inputs = [x.reshape(shapes.get(k, x.shape)) for k, x in enumerate(inputs)]
    aliases = {source + 1: target for source, target in kernel.aliases.items()}
    run = jax.ffi.ffi_call(code.target, list(kernel.outputs), input_output_aliases=aliases)
    return list(run(plan(kernel, workers), *inputs))


def _work(graph: Graph) -> int:
    """A rough count of the instructions that one program executes."""
    total = 0
    for node in graph.nodes:
        trips = (node.params["trips"] or UNKNOWN_TRIPS) if node.name == "loop" else 1
        slow = node.name in FUNCTIONS or (node.name in ("read", "write") and node.ins[1].shape)
        total += (16 if slow else 1) + trips * sum(map(_work, node.bodies))
    return total


def loaded(name: str, code: Code) -> Code:
    """Code that an earlier process generated. Raises `Absent` if the cache has lost it."""
    _register(name, code.target, None)
    return code


def _digest(text: str) -> str:
    return hashlib.sha256(f"{host()}{text}".encode()).hexdigest()[:24]


def _target(name: str, text: str) -> str:
    target = f"pallas_sim_{name}_{_digest(text)}"
    _register(name, target, text)
    return target


def _register(name: str, target: str, text: str | None) -> None:
    with _lock:
        if target not in _targets:
            _load_runtime()
            if (digest := target.rpartition("_")[2]) not in _handlers:
                _handlers[digest] = machine.load(_machine_code(name, digest, text), HANDLER)
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(_handlers[digest])
            jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(handler), platform="cpu")
            _targets.add(target)


def _machine_code(name: str, digest: str, text: str | None) -> bytes:
    entry = Entry(name, "machine code", key_of("machine code", digest))
    if (code := entry.load(lambda _, code: code)) is not None:
        return code
    if text is None:
        raise Absent(f"for its machine code, {entry.why or 'the entry has been evicted'}")
    report = functools.partial(stages.report, name) if name != "runtime" else lambda *_: None
    code = machine.compile_object(text, host(), report)
    entry.save([], code)
    return code


def runtime_text() -> str:
    text = importlib.resources.files(__package__).joinpath("runtime.ll").read_text(encoding="utf-8")
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if host().system == "linux" or "@madvise" not in line)


@functools.cache
def _load_runtime() -> None:
    text = runtime_text()
    code = _machine_code("runtime", _digest(text), text)
    machine.export("pallas_sim_launch", machine.load(code, "pallas_sim_launch"))

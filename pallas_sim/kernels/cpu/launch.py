"""Compiles a flat kernel for this processor, once per distinct program, and calls it through XLA's FFI."""

import ctypes
import functools
import hashlib
import importlib.resources
import sys
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from pallas_sim.kernels import stages
from pallas_sim.kernels.compiler import ir
from pallas_sim.kernels.compiler.graph import Graph
from pallas_sim.kernels.compiler.inline import inline
from pallas_sim.kernels.compiler.scalar_ops import FUNCTIONS
from pallas_sim.kernels.cpu import machine, refs
from pallas_sim.kernels.cpu.elementwise import one_element_at_a_time
from pallas_sim.kernels.cpu.module import HANDLER, module_text, plan
from pallas_sim.kernels.cpu.translate import is_lane_form
from pallas_sim.kernels.flat import FlatKernel

_WORK_PER_THREAD = 40_000  # instructions: less is done sooner than another thread wakes up
_UNKNOWN_TRIPS = 16

_lock = threading.Lock()
_targets: dict[str, str] = {}  # the FFI target for each module's hash


def choose_lanes(program: ir.Region, varying: set[ir.Value]) -> int:
    """As many as fill one vector register with the widest floats that vary; more would spill."""
    wide = any(value.dtype == np.float64 for value in varying)
    return max(4, machine.host().vector_bytes // (8 if wide else 4))


def launch(kernel: FlatKernel, inputs: Sequence[Any]) -> list[jax.Array]:
    jaxpr = refs.trace(kernel, inputs)
    graph = inline(jaxpr, "cpu")
    if not is_lane_form(graph):
        kernel, inputs = one_element_at_a_time(kernel, inputs, graph)
        jaxpr = refs.trace(kernel, inputs)
        graph = inline(jaxpr, "cpu")
    stages.report(kernel.name, "vectorise", lambda: jaxpr)
    text = module_text(kernel, graph, len(inputs))
    stages.report(kernel.name, "translate", lambda: text)
    workers = 1 if kernel.sequential else kernel.programs * _work(graph) // _WORK_PER_THREAD
    shapes = {source: kernel.outputs[target].shape for source, target in kernel.aliases.items()}
    inputs = [x.reshape(shapes.get(k, x.shape)) for k, x in enumerate(inputs)]
    aliases = {source + 1: target for source, target in kernel.aliases.items()}
    call = jax.ffi.ffi_call(_target(kernel.name, text), list(kernel.outputs), input_output_aliases=aliases)
    return list(call(plan(kernel, workers), *inputs))


def _work(graph: Graph) -> int:
    """A rough count of the instructions that one program executes."""
    total = 0
    for node in graph.nodes:
        trips = (node.params["trips"] or _UNKNOWN_TRIPS) if node.name == "loop" else 1
        slow = node.name in FUNCTIONS or (node.name in ("read", "write") and node.ins[1].shape)
        total += (16 if slow else 1) + trips * sum(map(_work, node.bodies))
    return total


def _target(name: str, text: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()[:24]
    with _lock:
        if digest not in _targets:
            _load_runtime()
            code = machine.compile_object(text, machine.host(), functools.partial(stages.report, name))
            handler = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(machine.load(code, HANDLER))
            jax.ffi.register_ffi_target(
                f"pallas_sim_{name}_{digest}", jax.ffi.pycapsule(handler), platform="cpu"
            )
            _targets[digest] = f"pallas_sim_{name}_{digest}"
        return _targets[digest]


def runtime_text() -> str:
    text = importlib.resources.files(__package__).joinpath("runtime.ll").read_text(encoding="utf-8")
    lines = text.splitlines(keepends=True)
    return "".join(line for line in lines if sys.platform == "linux" or "@madvise" not in line)


@functools.cache
def _load_runtime() -> None:
    code = machine.compile_object(runtime_text(), machine.host(), lambda *_: None)
    machine.export("pallas_sim_launch", machine.load(code, "pallas_sim_launch"))

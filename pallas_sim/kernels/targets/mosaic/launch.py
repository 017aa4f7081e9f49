"""Hands a flat kernel to Mosaic GPU, which compiles and launches it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.flat import Dialect, FlatKernel
from pallas_sim.kernels.base.products import rounded_mul
from pallas_sim.kernels.base.stages import report
from pallas_sim.kernels.compiler import refs
from pallas_sim.kernels.compiler.element_loops import one_element_at_a_time
from pallas_sim.kernels.targets.exact_sums import launch_with_exact_sums
from pallas_sim.kernels.targets.mosaic.translate import Pointer, is_lane_form, threads_of, translate
from pallas_sim.kernels.targets.scratch import scratch_outputs, with_resident_scratch

_DIALECT = Dialect(
    lambda mask: lax.reduce_or(mask, (0,)), refs.pick, np.dtype(bool), {"rounded_mul": rounded_mul}
)
_MANY_THREADS = 2**17  # from here on, blocks of one warp would be too many to fill the GPU's cores


class Call(NamedTuple):
    """The function in `text` takes a pointer for each array: those only read, those updated, then the new."""

    name: str
    text: str
    blocks: int
    threads: int  # in a block
    read: Sequence[jax.Array]
    updated: Sequence[jax.Array]
    new: Sequence[jax.ShapeDtypeStruct]


def launch(kernel: FlatKernel, inputs: Sequence[Any]) -> list[jax.Array]:
    if kernel.crosses_lanes and not is_lane_form(graph := refs.graph_of(kernel, inputs, _DIALECT, "cuda")):
        kernel, inputs = one_element_at_a_time(kernel, inputs, graph)
    return launch_with_exact_sums(_launch, kernel, inputs)


def _launch(kernel: FlatKernel, inputs: Sequence[Any]) -> list[jax.Array]:
    kernel = with_resident_scratch(kernel)
    graph = refs.graph_of(kernel, inputs, _DIALECT, "cuda", shares_scratch=True)
    outputs = [*kernel.outputs, *scratch_outputs(kernel)]
    read = [k for k in range(len(inputs)) if k not in kernel.aliases]
    new = [k for k in range(len(outputs)) if k not in kernel.aliases.values()]
    written = [*kernel.aliases.values(), *new]
    pointers = [Pointer(len(read) + written.index(k), False) for k in range(len(outputs))]
    pointers[:0] = [
        Pointer(read.index(k), True) if k in read else pointers[kernel.aliases[k]] for k in range(len(inputs))
    ]
    threads = kernel.programs * threads_of(graph)
    block = 128 if threads >= _MANY_THREADS else 32
    text = translate(graph, pointers, kernel.programs, block, kernel.crosses_lanes)
    report(kernel.name, "translate", lambda: text)
    arrays = ([jnp.ravel(inputs[k]) for k in numbers] for numbers in (read, kernel.aliases))
    types = [jax.ShapeDtypeStruct((math.prod(outputs[k].shape),), outputs[k].dtype) for k in new]
    results = run(Call(kernel.name, text, -(-threads // block), block, next(arrays), next(arrays), types))
    return [results[written.index(k)].reshape(out.shape) for k, out in enumerate(kernel.outputs)]


def run(call: Call) -> list[jax.Array]:
    """The updated arrays, then the new."""
    results = compat.mosaic_kernel(*call)
    return [*results[len(call.new) :], *results[: len(call.new)]]

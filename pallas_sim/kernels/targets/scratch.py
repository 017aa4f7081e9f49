"""A kernel's scratch memory on a GPU, which is sized by the programs that run at once and not by all."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax import lax

from pallas_sim.kernels.base.flat import MAX_ELEMENTS, Dialect, FlatKernel
from pallas_sim.kernels.base.memory_limit import bytes_of

_H100_CORES = 132  # for compiling with no GPU to ask
# A core holds 64 warps, or 8 whose threads take all their registers, as those with much scratch do.
_LIGHT_WARPS, _HEAVY_WARPS = 64, 8
_HEAVY_BYTES = 2**17  # of a program


def resident_programs(scratch_bytes: int) -> int:
    cores = getattr(jax.local_devices()[0], "core_count", _H100_CORES)
    return cores * (_HEAVY_WARPS if scratch_bytes > _HEAVY_BYTES else _LIGHT_WARPS)


def _sizes(kernel: FlatKernel) -> list[int]:
    return [max(1, math.prod(x.shape)) for x in kernel.scratch]


def with_resident_scratch(kernel: FlatKernel) -> FlatKernel:
    """The same work in fewer programs, each of which runs several of the old ones in the same scratch."""
    if not kernel.scratch:
        return kernel
    most = min(resident_programs(bytes_of(kernel.scratch)), max(MAX_ELEMENTS // max(_sizes(kernel)), 1))
    if kernel.programs <= most:
        return kernel
    turns = math.ceil(kernel.programs / most)
    stride = np.int32(math.ceil(kernel.programs / turns))

    def body(dialect: Dialect, program_id: Any, *memories: Any) -> None:
        def turn(program: Any) -> Any:
            kernel.body(dialect, program, *memories)
            return program + stride

        lax.while_loop(lambda program: program < np.int32(kernel.programs), turn, program_id)

    return dataclasses.replace(kernel, body=body, programs=int(stride))


def scratch_outputs(kernel: FlatKernel) -> list[jax.ShapeDtypeStruct]:
    """Extra outputs hold the scratch memory of all programs."""
    sizes = [kernel.programs * size for size in _sizes(kernel)]
    if max(sizes, default=0) > MAX_ELEMENTS:
        raise ValueError(
            f"a program of the kernel {kernel.name} needs {max(sizes):,} elements of scratch memory, "
            f"above the limit of {MAX_ELEMENTS:,}; give it smaller arrays"
        )
    return [jax.ShapeDtypeStruct((size,), x.dtype) for size, x in zip(sizes, kernel.scratch)]

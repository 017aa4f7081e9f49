"""The JAX primitive behind `pallas_call`: a kernel's jaxpr, its grid, and the block of each operand."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.flat import MAX_ELEMENTS, Dialect, FlatKernel, Memory
from pallas_sim.kernels.blocks.flatten import Flattener
from pallas_sim.kernels.blocks.windows import Window
from pallas_sim.kernels.compiler.graph import Graph, walk
from pallas_sim.kernels.compiler.inline import inline
from pallas_sim.kernels.compiler.rewrites import REWRITES
from pallas_sim.kernels.targets import backends


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    shape: tuple[int, ...]
    dtype: Any
    block: tuple[int | None, ...]  # None takes one position and drops the axis
    index_map: Callable[..., Sequence[Any]]  # from a program's ids to its block's

    @property
    def block_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tuple(size for size in self.block if size is not None), self.dtype)

    def corners(self, grid: Sequence[int]) -> np.ndarray:
        """The first position of each program's block, (rank, programs)."""
        ids = np.indices(grid, np.int32).reshape(len(grid), math.prod(grid))
        with jax.ensure_compile_time_eval():
            blocks = [np.broadcast_to(np.asarray(i), ids.shape[1:]) for i in self.index_map(*ids)]
        return np.array([i.astype(np.int64) * (size or 1) for i, size in zip(blocks, self.block)]).reshape(
            -1, ids.shape[1]
        )

    def window(self, memory: Memory, grid: Sequence[int], ids: Sequence[Any]) -> Window:
        sizes = [size or 1 for size in self.block]
        corners = self.corners(grid)
        inside = all(0 <= c.min() <= c.max() <= n - size for c, n, size in zip(corners, self.shape, sizes))
        slices = [compat.Slice(i * size, size) for i, size in zip(self.index_map(*ids), sizes)]
        window = Window.whole(memory, self.shape, self.dtype).indexed(slices, inside)
        return window.indexed([0 if size is None else compat.Slice(0, size) for size in self.block])


@dataclasses.dataclass(frozen=True, eq=False)
class Launch:
    jaxpr: compat.Jaxpr  # over the input, output and scratch refs
    grid: tuple[int, ...]
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    scratch: tuple[jax.ShapeDtypeStruct, ...]
    aliases: dict[int, int]
    options: backends.Options
    compiler_params: Any
    batch_rank: int = 0  # leading axes of the grid that vmap added, and that the body does not see

    def __repr__(self) -> str:
        return f"{self.options.name}[grid={self.grid}]"


block_p = Primitive("pallas_sim_pallas_call")
block_p.multiple_results = True
block_p.def_abstract_eval(
    lambda *args, launch: compat.varying_as(
        args, [compat.ShapedArray(x.shape, x.dtype) for x in launch.outputs]
    )
)


def _shares_results(launch: Launch, graph: Graph) -> bool:
    """Whether a program may depend on what another wrote, so that their order matters."""
    reads = {
        node.ins[0] for node in walk(graph) if node.name in compat.ACCESSES and not node.name.endswith("swap")
    }
    for operand, ref in zip(launch.outputs, graph.ins[len(launch.inputs) :]):
        # Programs that all see a whole array and only write to it are taken to write to their own parts.
        if ref in reads or operand.block[launch.batch_rank :] != operand.shape[launch.batch_rank :]:
            corners = operand.corners(launch.grid)
            if not operand.shape or np.unique(corners, axis=1).shape[1] < corners.shape[1]:
                return True
    return False


def _flat(launch: Launch, platform: str) -> FlatKernel:
    graph = inline(launch.jaxpr, platform, keep=REWRITES)
    fixed = {ref for k, ref in enumerate(graph.ins[: len(launch.inputs)]) if k not in launch.aliases}
    operands, grid = launch.inputs + launch.outputs, launch.grid
    if (
        largest := max(math.prod(x) for x in (grid, *(operand.shape for operand in operands)))
    ) > MAX_ELEMENTS:
        raise ValueError(
            f"a kernel's arrays and grid may hold {MAX_ELEMENTS:,} elements each, not {largest:,}"
        )

    def body(
        dialect: Dialect, program_id: Any, ins: Sequence[Memory], outs: Sequence[Memory], scratch: Any
    ) -> None:
        ids = [jax.lax.div(program_id, np.int32(math.prod(grid[k + 1 :]))) for k in range(len(grid))]
        ids[1:] = [jax.lax.rem(i, np.int32(size)) for i, size in zip(ids[1:], grid[1:])]
        ins = [outs[launch.aliases[k]] if k in launch.aliases else memory for k, memory in enumerate(ins)]
        windows = [operand.window(memory, grid, ids) for operand, memory in zip(operands, [*ins, *outs])]
        windows += [Window.whole(memory, x.shape, x.dtype) for x, memory in zip(launch.scratch, scratch)]
        Flattener(graph, fixed, ids[launch.batch_rank :], grid[launch.batch_rank :], dialect).run(
            graph, windows
        )

    outputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in launch.outputs]
    sequential = _shares_results(launch, graph)
    name, params = launch.options.name, launch.compiler_params
    return FlatKernel(
        name, body, math.prod(grid), outputs, launch.scratch, launch.aliases, sequential, True, params
    )


def _on_platform(platform: str, *args: Any, launch: Launch) -> list[Any]:
    if not math.prod(launch.grid) or not any(math.prod(x.shape) for x in launch.outputs):
        given = {output: args[source] for source, output in launch.aliases.items()}
        return [given[k] if k in given else jnp.zeros(x.shape, x.dtype) for k, x in enumerate(launch.outputs)]
    args = tuple(x if x.size else jnp.zeros(1, x.dtype) for x in args)
    results = None
    if launch.options.backend != "xla":
        results = backends.run(
            launch.options, platform, lambda on: backends.launch(on, platform, _flat(launch, platform), args)
        )
    if results is None:  # Pallas's interpreter is the XLA form of a block kernel
        results = backends.launch("interpret", platform, _flat(launch, platform), args)
    return results


def _batched(
    size: int, args: Sequence[Any], dims: Sequence[int | None], *, launch: Launch
) -> tuple[Any, list[int]]:
    def extended(operand: Operand, batched: bool) -> Operand:
        if not batched:
            return dataclasses.replace(operand, index_map=lambda _, *ids: operand.index_map(*ids))
        shape, block = (size, *operand.shape), (None, *operand.block)
        return Operand(shape, operand.dtype, block, lambda member, *ids: (member, *operand.index_map(*ids)))

    batched = [dim is not None or k in launch.aliases for k, dim in enumerate(dims)]
    arrays = [
        jax.vmap(lambda x: x, dim, axis_size=size)(x) if flag else x
        for x, dim, flag in zip(args, dims, batched)
    ]
    launch = dataclasses.replace(
        launch,
        grid=(size, *launch.grid),
        inputs=tuple(map(extended, launch.inputs, batched)),
        outputs=tuple(extended(operand, True) for operand in launch.outputs),
        batch_rank=launch.batch_rank + 1,
    )
    return block_p.bind(*arrays, launch=launch), [0] * len(launch.outputs)


def _no_derivative(*_: Any, launch: Launch) -> Any:
    raise NotImplementedError(
        f"the hand-written kernel {launch.options.name} has no derivative; attach one with jax.custom_vjp or "
        "jax.custom_jvp, or write it for one item with ps.kernel, which derives it"
    )


ad.primitive_jvps[block_p] = _no_derivative
compat.lower_by_platform(block_p, _on_platform)
compat.register_batching(block_p, _batched)

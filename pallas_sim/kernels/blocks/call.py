"""`pallas_call`: hand-written block kernels over pytrees."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from pallas_sim.kernels.base import compat, layouts
from pallas_sim.kernels.blocks.primitive import Launch, Operand, block_p
from pallas_sim.kernels.items.arguments import broadcast_prefix, is_array, is_size
from pallas_sim.kernels.items.kernel import name_of
from pallas_sim.kernels.targets import backends


def pallas_call(
    body: Callable[..., Any],
    out_shape: Any,
    *,
    grid: int | Sequence[int] = (),
    in_specs: Any = None,
    out_specs: Any = None,
    scratch_shapes: Sequence[Any] = (),
    input_output_aliases: Mapping[int, int] | None = None,
    backend: str = "auto",
    name: str | None = None,
    compiler_params: Any = None,
) -> Callable[..., Any]:
    """Runs a hand-written Pallas kernel, as `pl.pallas_call` does, on pytrees and `kernel`'s back ends.

    Args:
        body: `body(*inputs, *output_refs, *scratch_refs)`, which writes to the refs and returns nothing.
            Each input is a pytree of arrays that are loaded only where they are used, so `system.dt * x`,
            `state.r[j]` and `x[...]` all work.
        out_shape: A pytree of arrays or `jax.ShapeDtypeStruct`s that describe the results. A tuple or
            list gives `body` one argument for each member.
        grid: How many programs run, along one axis or several.
        in_specs: For each input, a `pl.BlockSpec` that says which block a program sees, or None for whole
            arrays. One spec covers a whole pytree. A spec with fewer axes than a leaf covers its leading
            axes and leaves the rest whole.
        out_specs: The same for the results.
        scratch_shapes: A tuple of pytrees of shapes and dtypes, for memory that is private to one program
            and starts undefined.
        input_output_aliases: From the number of an input leaf to that of the output leaf which starts
            with its contents. Leaves are counted from 0, through all arguments.
        backend: As for `kernel`.
        name: The kernel's name in profiles and messages; by default that of `body`.
        compiler_params: Pallas's parameters for Triton. The other back ends ignore them.

    Returns:
        A function from the inputs to the results, which have the structure of `out_shape`.
    """
    backends.check_backend(backend)
    if not callable(body):
        raise TypeError(f"pallas_call needs a function as its body, not {body!r:.80}")
    if name is not None and not (isinstance(name, str) and name.isprintable()):
        raise ValueError(f"name must be one line of text, not {name!r}")
    sizes: tuple[Any, ...] = tuple(grid) if isinstance(grid, Sequence | np.ndarray) else (grid,)
    if not all(map(is_size, sizes)):
        raise ValueError(f"grid must hold sizes that are known when the kernel is traced, not {grid!r}")
    if not isinstance(scratch_shapes, Sequence):
        raise TypeError(f"scratch_shapes must be a tuple or a list, not {scratch_shapes!r:.80}")
    _check_types(out_shape, "out_shape")
    _check_types(scratch_shapes, "scratch_shapes")
    sizes, aliases = tuple(map(int, sizes)), dict(input_output_aliases or {})
    results, out_tree = compat.flatten(out_shape)
    outputs = _operands(out_specs, out_shape, "out_specs", len(sizes))
    scratch, scratch_tree = compat.flatten(tuple(scratch_shapes))
    scratch_types = tuple(jax.ShapeDtypeStruct(x.shape, jnp.result_type(x.dtype)) for x in scratch)

    def run(*args: Any) -> Any:
        args = layouts.unpack(args)
        leaves, in_tree = compat.flatten(args)
        arrays = [jnp.asarray(leaf) if is_array(leaf) else jnp.zeros(0) for leaf in leaves]
        inputs = _operands(in_specs, in_tree.unflatten(arrays), "in_specs", len(sizes))
        _check_aliases(aliases, inputs, outputs)

        def on_refs(refs: Sequence[Any], dereference: bool) -> None:
            first, second = len(arrays), len(arrays) + len(results)
            values = [_seen(leaf, refs[k], dereference and k not in aliases) for k, leaf in enumerate(leaves)]
            outs = out_tree.unflatten(refs[first:second])
            outs = (
                outs if isinstance(out_shape, tuple | list) and not hasattr(out_shape, "_fields") else [outs]
            )
            if body(*in_tree.unflatten(values), *outs, *scratch_tree.unflatten(refs[second:])) is not None:
                raise ValueError("a block kernel returns nothing; write its results to the output refs")

        types = [x.block_type for x in inputs], [*(x.block_type for x in outputs), *scratch_types]
        jaxpr = _trace(on_refs, *types, sizes)
        options = backends.Options(name or name_of(body), backends.requested(backend))
        launch = Launch(jaxpr, sizes, inputs, outputs, scratch_types, aliases, options, compiler_params)
        return out_tree.unflatten(block_p.bind(*compat.varying_alike(arrays), launch=launch))

    return run


def _check_types(tree: Any, what: str) -> None:
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
            raise TypeError(f"{what}{keystr(path)} is {leaf!r:.80}; use a jax.ShapeDtypeStruct or an array")


def _seen(leaf: Any, ref: Any, dereference: bool) -> Any:
    """An input leaf as the body sees it."""
    return leaf if not is_array(leaf) else ref[...] if dereference else ref


def _trace(
    on_refs: Callable[..., None], inputs: Sequence[Any], outputs: Sequence[Any], grid: Sequence[int]
) -> Any:
    grid = tuple(max(size, 1) for size in grid)
    try:
        return compat.kernel_jaxpr(lambda *refs: on_refs(refs, True), inputs, outputs, grid)
    except (TypeError, ValueError, AttributeError) as error:
        try:  # a kernel written for plain Pallas may need refs, for a masked load
            return compat.kernel_jaxpr(lambda *refs: on_refs(refs, False), inputs, outputs, grid)
        except Exception:
            raise error from None


def _operands(specs: Any, tree: Any, what: str, grid_rank: int) -> tuple[Operand, ...]:
    entries = broadcast_prefix(specs, tree, what)
    leaves = jax.tree.leaves_with_path(tree)
    return tuple(
        _operand(spec, x, what + keystr(path), grid_rank) for spec, (path, x) in zip(entries, leaves)
    )


def _operand(spec: Any, array: Any, name: str, grid_rank: int) -> Operand:
    shape, dtype = tuple(array.shape), jnp.result_type(array.dtype)
    if spec is not None and not hasattr(spec, "block_shape"):
        raise TypeError(f"{name} is {spec!r}; use a pl.BlockSpec, or None for the whole array")
    if spec is None or spec.block_shape is None or not shape:
        return Operand(shape, dtype, shape, lambda *_: (0,) * len(shape))
    block = tuple(_block_size(size, name) for size in spec.block_shape)
    if len(block) > len(shape):
        raise ValueError(f"{name} has the block shape {block} but its array has the shape {shape}")

    def index_map(*ids: Any) -> tuple[Any, ...]:
        found = spec.index_map(*ids) if spec.index_map else (0,) * len(block)
        found = tuple(found) if isinstance(found, tuple | list) else (found,)
        if len(found) != len(block):
            raise ValueError(
                f"the index map of {name} gives {len(found)} indices for the block shape {block}"
            )
        return found + (0,) * (len(shape) - len(block))

    index_map(*[0] * grid_rank)
    return Operand(shape, dtype, block + shape[len(block) :], index_map)


def _block_size(size: Any, name: str) -> int | None:
    kind = type(size).__name__
    size = None if kind == "Squeezed" else size.block_size if kind == "Blocked" else size
    if size is not None and not (is_size(size) and size > 0):
        raise ValueError(
            f"{name} has the block size {size!r}; use a positive integer, or None to drop the axis"
        )
    return None if size is None else int(size)


def _check_aliases(aliases: Mapping[int, int], inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
    if len(set(aliases.values())) < len(aliases):
        raise ValueError(f"input_output_aliases is {aliases}, but an output can start as one input only")
    for source, target in aliases.items():
        pair = [x[k] for x, k in ((inputs, source), (outputs, target)) if is_size(k) and k < len(x)]
        if len(pair) < 2 or len({(x.shape, x.dtype) for x in pair}) > 1:
            raise ValueError(
                f"input_output_aliases pairs input leaf {source} with output leaf {target}; both must "
                "exist and have the same shape and dtype"
            )

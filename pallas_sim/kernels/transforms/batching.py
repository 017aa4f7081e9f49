"""`jax.vmap` of a kernel is one kernel over every item of every batch member."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pallas_sim.kernels.base import compat, layouts
from pallas_sim.kernels.compiler.pipeline import SUMMED, Signature
from pallas_sim.kernels.items.item import Item
from pallas_sim.kernels.items.primitive import call, kernel_p
from pallas_sim.kernels.targets.backends import Options


def _batched(
    size: int,
    args: Sequence[Any],
    dims: Sequence[int | None],
    *,
    item: Item,
    signature: Signature,
    options: Options,
) -> tuple[list[Any], list[int]]:
    count = signature.count
    arrays, inputs, looked_up = [], [], []
    for x, dim, layout in zip(args, dims, signature.inputs):
        if layout:
            rows = jax.vmap(lambda x, how=layout: layouts.restore(x, count, how), dim, axis_size=size)(x)
            x = rows.reshape(size * count, *rows.shape[2:])
        elif dim is not None:
            x = jnp.moveaxis(x, dim, 0)
        # Data shared within a batch member is found by the member's index, unless the member is one item.
        looked_up.append(not layout and dim is not None and count != 1)
        inputs.append("batch_first" if (layout or dim is not None) and not looked_up[-1] else None)
        arrays.append(x)

    plain = tuple(SUMMED if how == SUMMED and count > 1 else "batch_first" for how in signature.outputs)

    def flat_item(member: jax.Array, *leaves: jax.Array) -> list[Any]:
        def own(x: jax.Array) -> jax.Array:
            return lax.dynamic_index_in_dim(x, member, keepdims=False, allow_negative_indices=False)

        def placed(y: jax.Array) -> jax.Array:
            total = jnp.zeros((size, *y.shape), y.dtype)
            return lax.dynamic_update_index_in_dim(total, y, member, 0, allow_negative_indices=False)

        outs = item(*(own(x) if indirect else x for x, indirect in zip(leaves, looked_up)))
        return [placed(jnp.asarray(y)) if how == SUMMED else y for y, how in zip(outs, plain)]

    if size * count:
        arrays, inputs = (
            [jnp.arange(size * count, dtype=jnp.int32) // count, *arrays],
            ["batch_first", *inputs],
        )
        types = [
            jax.ShapeDtypeStruct(x.shape[1:] if how else x.shape, x.dtype) for x, how in zip(arrays, inputs)
        ]
        flat = Signature(size * count, tuple(inputs), plain, (False, *signature.donated))
        how = "vmap", types, looked_up, [size * (layout == SUMMED) for layout in plain]
        derived = item.derive(options.name, how, lambda: (jax.make_jaxpr(flat_item)(*types), None))
        results = call(derived, flat, options, arrays)
    else:
        results = [jnp.zeros((0, *aval.shape), aval.dtype) for aval in item.out_avals]

    def by_member(y: jax.Array, flat_layout: str, layout: str) -> jax.Array:
        if flat_layout == SUMMED and size:
            return y
        rows = y.reshape(size, count, *y.shape[1:])
        return rows.sum(1) if layout == SUMMED else jax.vmap(lambda x: layouts.store(x, layout))(rows)

    return list(map(by_member, results, plain, signature.outputs)), [0] * len(results)


compat.register_batching(kernel_p, _batched)


_any_p = Primitive("in_any_member")
_any_p.def_impl(lambda flag: flag)
_any_p.def_abstract_eval(lambda flag: flag)
batching.primitive_batchers[_any_p] = lambda args, _: (_any_p.bind(args[0].any()), None)
mlir.register_lowering(_any_p, lambda _, flag: [flag])


def in_any_member(flag: jax.Array) -> jax.Array:
    """The scalar itself or, under `vmap`, one answer for the whole batch: whether it holds in any member."""
    return _any_p.bind(flag)

"""`jax.vmap` of a kernel is one kernel over every item of every batch member."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pallas_sim.kernels.base import compat, layouts
from pallas_sim.kernels.compiler.long_sums import SHORT
from pallas_sim.kernels.compiler.pipeline import SUMMED, Signature
from pallas_sim.kernels.items.item import Item
from pallas_sim.kernels.items.primitive import call, kernel_p, with_vmap
from pallas_sim.kernels.targets.backends import Options
from pallas_sim.kernels.transforms.derivatives import sparse_jvp
from pallas_sim.kernels.transforms.shared_rules import (
    differentiated_by_xla,
    mapped_axes_of_rules,
    may_have_rule,
)


def _batched(
    size: int,
    args: Sequence[Any],
    dims: Sequence[int | None],
    *,
    item: Item,
    signature: Signature,
    options: Options,
) -> tuple[list[Any], list[int]]:
    def run(*args: Any) -> list[Any]:
        return _as_one_kernel(size, args, dims, item, signature, options)

    if not (options.may_fall_back and may_have_rule(item)):
        return run(*args), [0] * len(signature.outputs)

    def slopes(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moved = [k for k, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        levels = ([x is not None for x in level] for level in (signature.inputs, dims))
        if 1 not in mapped_axes_of_rules(item, moved, *levels):
            return sparse_jvp(run, primals, tangents)
        # A rule has to see a sum over the items or over the members, and one kernel has both on one axis.
        plain = jax.vmap(functools.partial(with_vmap, item=item, signature=signature), tuple(dims))
        return sparse_jvp(differentiated_by_xla(options.name, plain), primals, tangents)

    ruled = jax.custom_jvp(run)
    ruled.defjvp(slopes, symbolic_zeros=True)
    return ruled(*args), [0] * len(signature.outputs)


def _stretches(item: Item, signature: Signature, dims: Sequence[int | None]) -> int:
    """Into how many stretches a member's items are cut, each with sums and shared data of its own.

    The terms of a stretch are added one after another, so short ones lose fewer digits. Their copies take
    about one number for each item.
    """
    shared = [x for x, how, dim in zip(item.in_avals, signature.inputs, dims) if not how and dim is not None]
    sums = [x for x, how in zip(item.out_avals, signature.outputs) if how == SUMMED]
    return max(1, signature.count // max(SHORT, sum(x.size for x in shared + sums)))


def _sharded_as_members(table: jax.Array, args: Sequence[Any], dims: Sequence[Any]) -> jax.Array:
    """If all members have the same items, only their shared data shows how they are spread over devices."""
    for x, dim in zip(args, dims):
        if dim is not None and (entry := (sharding := jax.typeof(x).sharding).spec[dim]):
            with compat.under_mesh(sharding.mesh):
                return jax.reshard(table, jax.P(entry, None))
    return table


def _as_one_kernel(
    size: int, args: Sequence[Any], dims: Sequence[Any], item: Item, signature: Signature, options: Options
) -> list[Any]:
    count = signature.count
    stretches = _stretches(item, signature, dims) if options.may_fall_back else 1
    arrays, inputs, looked_up = [], [], []
    for x, dim, layout in zip(args, dims, signature.inputs):
        if layout:
            rows = jax.vmap(lambda x, how=layout: layouts.restore(x, count, how), dim, axis_size=size)(x)
            x = rows.reshape(size * count, *rows.shape[2:])
        elif dim is not None:
            x = jnp.moveaxis(x, dim, 0)
            x = lax.broadcast_in_dim(x, (size, stretches, *x.shape[1:]), (0, *range(2, x.ndim + 1)))
            x = x.reshape(size * stretches, *x.shape[2:])
        # Data shared within a batch member is found by the stretch's index, unless the member is one item.
        looked_up.append(not layout and dim is not None and count != 1)
        inputs.append("batch_first" if (layout or dim is not None) and not looked_up[-1] else None)
        arrays.append(x)

    plain = tuple(SUMMED if how == SUMMED and count > 1 else "batch_first" for how in signature.outputs)

    def flat_item(stretch: jax.Array, *leaves: jax.Array) -> list[Any]:
        def own(x: jax.Array) -> jax.Array:
            return lax.dynamic_index_in_dim(x, stretch, keepdims=False, allow_negative_indices=False)

        def placed(y: jax.Array) -> jax.Array:
            total = jnp.zeros((size * stretches, *y.shape), y.dtype)
            return lax.dynamic_update_index_in_dim(total, y, stretch, 0, allow_negative_indices=False)

        outs = item(*(own(x) if indirect else x for x, indirect in zip(leaves, looked_up)))
        return [placed(jnp.asarray(y)) if how == SUMMED else y for y, how in zip(outs, plain)]

    if size * count:
        members, places = (lax.broadcasted_iota(np.int32, (size, count), axis) for axis in (0, 1))
        stretch = members * stretches + lax.div(places, np.int32(-(-count // stretches)))
        arrays, inputs = [_sharded_as_members(stretch, args, dims).ravel(), *arrays], ["batch_first", *inputs]
        types = [
            jax.ShapeDtypeStruct(x.shape[1:] if how else x.shape, x.dtype) for x, how in zip(arrays, inputs)
        ]
        flat = Signature(size * count, tuple(inputs), plain, (False, *signature.donated))
        how = "vmap", types, looked_up, [size * stretches * (layout == SUMMED) for layout in plain]
        derived = item.derive(options.name, how, lambda: (jax.make_jaxpr(flat_item)(*types), None))
        results = call(derived, flat, options, arrays)
    else:
        results = [jnp.zeros((0, *aval.shape), aval.dtype) for aval in item.out_avals]

    def by_member(y: jax.Array, flat_layout: str, layout: str) -> jax.Array:
        if flat_layout == SUMMED and size:
            return y.reshape(size, stretches, *y.shape[1:]).sum(1)
        rows = y.reshape(size, count, *y.shape[1:])
        return rows.sum(1) if layout == SUMMED else jax.vmap(lambda x: layouts.store(x, layout))(rows)

    return list(map(by_member, results, plain, signature.outputs))


compat.register_batching(kernel_p, _batched)


_any_p = Primitive("in_any_member")
_any_p.def_impl(lambda flag: flag)
_any_p.def_abstract_eval(lambda flag: flag)
batching.primitive_batchers[_any_p] = lambda args, _: (_any_p.bind(args[0].any()), None)
mlir.register_lowering(_any_p, lambda _, flag: [flag])


def in_any_member(flag: jax.Array) -> jax.Array:
    """The scalar itself or, under `vmap`, one answer for the whole batch: whether it holds in any member."""
    return _any_p.bind(flag)

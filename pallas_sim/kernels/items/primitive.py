"""The JAX primitive behind `kernel`. It keeps the item function until lowering knows the platform."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from pallas_sim.kernels.base import compat, layouts, sharding
from pallas_sim.kernels.compiler.pipeline import SUMMED, Signature
from pallas_sim.kernels.compiler.rewrites import REWRITES
from pallas_sim.kernels.items import scatters
from pallas_sim.kernels.items.cooperative.split import is_splittable, run_split
from pallas_sim.kernels.items.item import Item
from pallas_sim.kernels.items.launches import Launch
from pallas_sim.kernels.targets import backends
from pallas_sim.kernels.targets.backends import Options

kernel_p = Primitive("pallas_sim_kernel")
kernel_p.multiple_results = True


SUMMED_OUTSIDE = 64  # elements: up to this, each item writes its own term and XLA adds them


def call(item: Item, signature: Signature, options: Options, args: Sequence[Any]) -> list[Any]:
    """Runs `item` for each item. What it does not use, or hands back unchanged, costs nothing."""
    unchanged = [
        args[k] if k is not None and signature.inputs[k] == layout else None
        for k, layout in zip(item.passed, signature.outputs)
    ]
    # What is handed back lives on, so XLA would have to copy it before it could be overwritten.
    alive = {k for k, x in zip(item.passed, unchanged) if x is not None}
    donated = tuple(gives and k not in alive for k, gives in enumerate(signature.donated))
    signature = dataclasses.replace(signature, donated=donated)
    item, signature, used = _pruned(item, signature, [x is None for x in unchanged])
    bind, avals = functools.partial(_bind, item, signature, options), _results(item, signature)
    results = iter(sharding.by_types(bind, signature.batch, _kept(args, used), avals))
    return [next(results) if x is None else x for x in unchanged]


def _bind(item: Item, signature: Signature, options: Options, count: int, *args: Any) -> list[Any]:
    return kernel_p.bind(
        *args, item=item, signature=dataclasses.replace(signature, count=count), options=options
    )


def _kept(values: Sequence[Any], used: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(value for value, keep in zip(values, used) if keep)


def _pruned(item: Item, signature: Signature, outputs: Sequence[bool]) -> tuple[Any, Signature, list[bool]]:
    item, used = item.pruned(outputs)
    inputs, donated = _kept(signature.inputs, used), _kept(signature.donated, used)
    return item, Signature(signature.count, inputs, _kept(signature.outputs, outputs), donated), used


def with_vmap(*args: Any, item: Item, signature: Signature, options: Options | None = None) -> list[Any]:
    """The definition of a kernel's result."""
    plain = [layouts.restore(x, signature.count, how) if how else x for x, how in zip(args, signature.inputs)]
    in_axes = tuple(0 if layout else None for layout in signature.inputs)
    sums = [k for k, how in enumerate(signature.outputs) if how == SUMMED]
    results = scatters.mapped(item.jaxpr, plain, in_axes, signature.count, sums)
    return [x if how == SUMMED else layouts.store(x, how) for x, how in zip(results, signature.outputs)]


REWRITES[kernel_p.name] = with_vmap  # a kernel called for one item of another


@kernel_p.def_abstract_eval
def _abstract(*args: Any, item: Item, signature: Signature, options: Options) -> list[Any]:
    return compat.varying_as(args, _results(item, signature))


def _results(item: Item, signature: Signature) -> list[Any]:
    return [
        compat.ShapedArray(
            aval.shape if layout == SUMMED else layouts.stored_shape(aval.shape, signature.count, layout),
            aval.dtype,
            aval.weak_type,
        )
        for aval, layout in zip(item.out_avals, signature.outputs)
    ]


def _without_unused(used_outputs: list[bool], equation: compat.Equation) -> tuple[list[bool], Any]:
    if all(used_outputs) or not any(used_outputs):
        return [any(used_outputs)] * len(equation.invars), equation if any(used_outputs) else None
    item, signature, used = _pruned(equation.params["item"], equation.params["signature"], used_outputs)
    ins, outs = list(_kept(equation.invars, used)), list(_kept(equation.outvars, used_outputs))
    params = {**equation.params, "item": item, "signature": signature}
    return used, equation.replace(invars=ins, outvars=outs, params=params)


compat.register_dce(kernel_p, _without_unused)


def _on_platform(platform: str, *args: Any, item: Item, signature: Signature, options: Options) -> list[Any]:
    if options.backend == "xla":
        return with_vmap(*args, item=item, signature=signature)
    if options.cooperates and signature.count and SUMMED not in signature.outputs and is_splittable(item):
        return run_split(call, platform, item, signature, options, args)
    avals = _results(item, signature)
    filled = [signature.count * math.prod(aval.shape) > 0 for aval in avals]
    pruned, narrowed, used = _pruned(item, signature, filled)
    small = [
        how == SUMMED and aval.size <= SUMMED_OUTSIDE for aval, how in zip(pruned.out_avals, narrowed.outputs)
    ]
    outputs = tuple("batch_last" if outside else how for outside, how in zip(small, narrowed.outputs))

    data = list(map(layouts.without_keys, _kept(args, used), narrowed.inputs))
    launch = Launch(pruned, dataclasses.replace(narrowed, outputs=outputs), options, platform, data)
    found = backends.run(options, platform, launch) if any(filled) else []
    if found is None:
        return with_vmap(*args, item=item, signature=signature)
    results = (
        x.sum(-1, dtype=x.dtype) if outside else _total(x.reshape(-1, *aval.shape)) if how == SUMMED else x
        for x, aval, outside, how in zip(found, pruned.out_avals, small, outputs)
    )
    return [
        layouts.with_keys(next(results), layout, aval.dtype) if full else jnp.zeros(aval.shape, aval.dtype)
        for aval, layout, full in zip(avals, signature.outputs, filled)
    ]


def _total(parts: jax.Array) -> jax.Array:
    """Adds partial sums one by one: XLA's reduction over so short an axis is fifty times slower."""
    return sum(parts[1:], parts[0])


def _spread(*args: Any, item: Item, signature: Signature, options: Options) -> list[Any]:
    bind = functools.partial(_bind, item, signature, options)
    return sharding.by_callback(bind, signature.batch, args, _results(item, signature))


compat.lower_by_platform(kernel_p, _on_platform, _spread, lambda item, **_: compat.has_x64(item.settings))


@kernel_p.def_impl
def _outside_jit(*args: Any, item: Item, **params: Any) -> list[Any]:
    return compat.run_compiled(kernel_p, *args, item=item.first_alike(), **params)

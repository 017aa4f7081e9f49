"""The JAX primitive behind `kernel`. It keeps the item's jaxpr until lowering knows the platform."""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from pallas_sim.kernels import backends, compat, layouts
from pallas_sim.kernels.backends import Options
from pallas_sim.kernels.compiler.pipeline import SUMMED, Signature, compile_items
from pallas_sim.kernels.compiler.rewrites import REWRITES
from pallas_sim.kernels.flat import FlatKernel

kernel_p = Primitive("pallas_sim_kernel")
kernel_p.multiple_results = True


_SUMMED_OUTSIDE = 64  # elements: up to this, each item writes its own term and XLA adds them
_PARTS = min(os.cpu_count() or 1, 8)  # partial sums on a CPU, each made by one thread in the items' order


def call(jaxpr: compat.Jaxpr, signature: Signature, options: Options, args: Sequence[Any]) -> list[Any]:
    """Runs a closed jaxpr for each item. What it does not use, or hands back unchanged, costs nothing."""
    bare = compat.opened(jaxpr)[0]
    given = {(id(var), layout): x for var, layout, x in zip(bare.invars, signature.inputs, args)}
    unchanged = [given.get((id(var), layout)) for var, layout in zip(bare.outvars, signature.outputs)]
    jaxpr, signature, used = _pruned(jaxpr, signature, [x is None for x in unchanged])
    results = iter(kernel_p.bind(*_kept(args, used), jaxpr=jaxpr, signature=signature, options=options))
    return [next(results) if x is None else x for x in unchanged]


def _kept(values: Sequence[Any], used: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(value for value, keep in zip(values, used) if keep)


def _pruned(
    jaxpr: compat.Jaxpr, signature: Signature, outputs: Sequence[bool]
) -> tuple[Any, Signature, list[bool]]:
    jaxpr, used = compat.without_dead_code(jaxpr, outputs)
    inputs, donated = _kept(signature.inputs, used), _kept(signature.donated, used)
    return jaxpr, Signature(signature.count, inputs, _kept(signature.outputs, outputs), donated), used


def with_vmap(
    *args: Any, jaxpr: compat.Jaxpr, signature: Signature, options: Options | None = None
) -> list[Any]:
    """The definition of a kernel's result."""
    plain = [layouts.restore(x, signature.count, how) if how else x for x, how in zip(args, signature.inputs)]
    in_axes = tuple(0 if layout else None for layout in signature.inputs)
    results = jax.vmap(functools.partial(compat.evaluate, jaxpr), in_axes, axis_size=signature.count)(*plain)
    return [
        x.sum(0) if how == SUMMED else layouts.store(x, how) for x, how in zip(results, signature.outputs)
    ]


REWRITES[kernel_p.name] = with_vmap  # a kernel called for one item of another


@kernel_p.def_abstract_eval
def _abstract(*args: Any, jaxpr: compat.Jaxpr, signature: Signature, options: Options) -> list[Any]:
    return [
        compat.ShapedArray(
            aval.shape if layout == SUMMED else layouts.stored_shape(aval.shape, signature.count, layout),
            aval.dtype,
            aval.weak_type,
        )
        for aval, layout in zip(jaxpr.out_avals, signature.outputs)
    ]


def _without_unused(used_outputs: list[bool], equation: compat.Equation) -> tuple[list[bool], Any]:
    if all(used_outputs) or not any(used_outputs):
        return [any(used_outputs)] * len(equation.invars), equation if any(used_outputs) else None
    jaxpr, signature, used = _pruned(equation.params["jaxpr"], equation.params["signature"], used_outputs)
    ins, outs = list(_kept(equation.invars, used)), list(_kept(equation.outvars, used_outputs))
    params = {**equation.params, "jaxpr": jaxpr, "signature": signature}
    return used, equation.replace(invars=ins, outvars=outs, params=params)


compat.register_dce(kernel_p, _without_unused)


def _on_platform(
    platform: str, *args: Any, jaxpr: compat.Jaxpr, signature: Signature, options: Options
) -> list[Any]:
    avals = _abstract(jaxpr=jaxpr, signature=signature, options=options)
    filled = [signature.count * math.prod(aval.shape) > 0 for aval in avals]
    pruned, narrowed, used = _pruned(jaxpr, signature, filled)
    small = [
        how == SUMMED and aval.size <= _SUMMED_OUTSIDE
        for aval, how in zip(pruned.out_avals, narrowed.outputs)
    ]
    outputs = tuple("batch_last" if outside else how for outside, how in zip(small, narrowed.outputs))

    def compile_for(choose_lanes: Any) -> tuple[FlatKernel, list[Any]]:
        items, parts = (
            dataclasses.replace(narrowed, outputs=outputs),
            _PARTS if platform == "cpu" and options.backend != "interpret" else 1,
        )
        data = list(map(layouts.without_keys, _kept(args, used), narrowed.inputs))
        return compile_items(options.name, pruned, items, data, platform, choose_lanes, parts)

    found = backends.run(options, platform, compile_for) if any(filled) else []
    if found is None:
        return with_vmap(*args, jaxpr=jaxpr, signature=signature)
    # Partial sums are added one by one: XLA's reduction over so short an axis is fifty times slower.
    results = (
        x.sum(-1) if outside else sum(x[1:], x[0]) if how == SUMMED else x
        for x, outside, how in zip(found, small, outputs)
    )
    return [
        layouts.with_keys(next(results), layout, aval.dtype) if full else jnp.zeros(aval.shape, aval.dtype)
        for aval, layout, full in zip(avals, signature.outputs, filled)
    ]


compat.lower_by_platform(kernel_p, _on_platform)

"""Finds a `custom_vjp` whose rule `jax.vmap` would apply once, to a cotangent that is summed over the items.

A kernel would apply it for each item and sum afterwards. That differs if the rule is not linear, as when it
clips. `shared_work` takes such a call out of the kernel where it can, and XLA differentiates what is left.
"""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.items.item import Item, LazyItem
from pallas_sim.kernels.items.primitive import kernel_p
from pallas_sim.kernels.targets.backends import FallbackWarning
from pallas_sim.kernels.transforms.reverse_loops import reversible

_SIZES = 1_000_003, 1_000_033  # of the mapped axes, by which they are told from an item's own


def may_have_rule(item: Item) -> bool:
    """Whether the item's derivative can meet a `custom_vjp`."""
    # A function with a rule of its own is always traced.
    return not isinstance(item, LazyItem) and any(map(_may_apply_rule, compat.all_equations(item.jaxpr)))


def _may_apply_rule(equation: compat.Equation) -> bool:
    if equation.primitive is kernel_p:
        return may_have_rule(equation.params["item"])
    if equation.primitive.name == "custom_jvp_call":  # whose own rule may call one
        return not compat.is_library_code(equation.params["call_jaxpr"])
    return bool(equation.primitive.name == "custom_vjp_call")


def mapped_axes_of_rules(item: Item, moved: Collection[int], *levels: Sequence[bool]) -> set[int]:
    """For each rule that the inputs `moved` reach, how many mapped axes its cotangent has under `jax.vmap`.

    Each of the `levels` is one `vmap`, the innermost first, and says which inputs it maps.
    """
    if not may_have_rule(item):
        return set()
    f: Callable[..., Any] = item
    types = list(item.in_avals)
    for is_mapped, size in zip(levels, _SIZES):
        f = jax.vmap(f, tuple(0 if flag else None for flag in is_mapped), axis_size=size)
        types = [x.update(shape=(size, *x.shape)) if flag else x for x, flag in zip(types, is_mapped)]

    def slopes(*args: Any) -> Any:
        floats = {k: args[k] for k in moved if _is_float(args[k])}
        return jax.jvp(lambda given: f(*(given.get(k, x) for k, x in enumerate(args))), (floats,), (floats,))

    with compat.with_settings(item.settings), compat.without_mesh():
        equations = compat.all_equations(jax.make_jaxpr(slopes)(*types))
    rules = [x for x in equations if x.primitive.name == "custom_lin"]
    cotangents = [var.aval for rule in rules for var in rule.outvars if _is_float(var.aval)]
    return {sum(size in x.shape for size in _SIZES) for x in cotangents}


def differentiated_by_xla(name: str, f: Callable[..., Any]) -> Callable[..., list[Any]]:
    """`f`, which stands for a kernel, in the form that reverse mode can follow."""
    warnings.warn(
        f"the kernel {name} applies a custom_vjp to data that its items share, in a place that it cannot be "
        "moved from, so XLA runs the derivative, which is slower. If you can, apply it before the kernel.",
        FallbackWarning,
        stacklevel=1,
    )
    return lambda *args: reversible(jax.make_jaxpr(f)(*args))(*args)


def _is_float(x: Any) -> bool:
    return bool(jnp.issubdtype(x.dtype, jnp.inexact))

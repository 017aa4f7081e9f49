"""Takes work on whole shared arrays out of a kernel before it is differentiated.

Inside, the derivative of `r.max()` or `(2 * r)[j]` would cost every item the length of `r`.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.interpreting import flattened, inlining, run
from pallas_sim.kernels.compiler.hoist import is_heavy
from pallas_sim.kernels.compiler.pipeline import Signature
from pallas_sim.kernels.items.item import Item
from pallas_sim.kernels.items.primitive import call, with_vmap
from pallas_sim.kernels.targets.backends import Options
from pallas_sim.kernels.transforms.shared_rules import differentiated_by_xla, mapped_axes_of_rules


def with_shared_work_outside(
    moved: Collection[int], item: Item, signature: Signature, options: Options
) -> Callable[..., list[Any]] | None:
    """The kernel call in the form to differentiate, or None if no such work depends on the inputs `moved`."""
    shared = [k for k, layout in enumerate(signature.inputs) if layout is None]
    moving = [k for k in shared if k in moved]
    # The library's own kernels are written without such work, and are spared the search.
    if not (moving and options.may_fall_back):
        return None

    def trace() -> tuple[compat.Jaxpr, bool]:
        _, inside = _split(item, shared, moving)
        return inside or item.jaxpr, inside is not None

    inner = item.derive(options.name, ("shared work", shared, moving), trace)
    if not inner.notes:
        is_per_item = [layout is not None for layout in signature.inputs]
        if 0 not in mapped_axes_of_rules(item, moving, is_per_item):
            return None
        return differentiated_by_xla(
            options.name, functools.partial(with_vmap, item=item, signature=signature)
        )
    outside, _ = _split(item, shared, moving)
    extra = len(inner.in_avals) - len(item.in_avals)
    inputs, donated = signature.inputs + (None,) * extra, signature.donated + (False,) * extra
    wider = dataclasses.replace(signature, inputs=inputs, donated=donated)
    return lambda *args: call(inner, wider, options, [*args, *outside(*(args[k] for k in shared))])


def _split(item: Item, shared: Sequence[int], moving: Sequence[int]) -> tuple[Any, compat.Jaxpr | None]:
    """A function of the shared inputs, and the item's jaxpr with that function's results as last inputs."""
    bare, consts = compat.opened(flattened(item.jaxpr))
    common, changing = {*bare.constvars, *(bare.invars[k] for k in shared)}, {bare.invars[k] for k in moving}
    before, taken = [], []
    for equation in bare.eqns:
        ins = [var for var in equation.invars if not isinstance(var, Literal)]
        if common.issuperset(ins):
            common.update(equation.outvars)
            before.append(equation)
            if not changing.isdisjoint(ins):
                changing.update(equation.outvars)
                name, sizes = (
                    equation.primitive.name,
                    ([v.aval.size for v in x] for x in (ins, equation.outvars)),
                )
                # A custom rule may be nonlinear, as in clipping, and then has to see the whole sum.
                taken += [equation] if name == "custom_vjp_call" or is_heavy(name, *sizes) else []
    outs = [var for equation in taken for var in equation.outvars]

    def outside(*values: Any) -> list[Any]:
        given = dict(zip([*bare.constvars, *(bare.invars[k] for k in shared)], [*consts, *values]))
        return run(before, given, outs, inlining)

    def inside(*values: Any) -> list[Any]:
        given = dict(zip([*bare.constvars, *bare.invars, *outs], [*consts, *values]))
        return run([x for x in bare.eqns if not any(x is y for y in taken)], given, bare.outvars, inlining)

    return outside, jax.make_jaxpr(inside)(*item.in_avals, *(var.aval for var in outs)) if outs else None

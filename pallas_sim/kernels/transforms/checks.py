"""`checkify` of a kernel. Its checks cannot see into machine code, so they are given `jax.vmap` instead.

A function that calls `checkify.check` itself has a side effect, and never becomes a kernel.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from pallas_sim.kernels.base import compat, layouts
from pallas_sim.kernels.compiler.pipeline import SUMMED, Signature
from pallas_sim.kernels.items.item import Item
from pallas_sim.kernels.items.primitive import SUMMED_OUTSIDE, kernel_p, with_vmap
from pallas_sim.kernels.targets.backends import Options
from pallas_sim.kernels.transforms.derivatives import forward, tangent_p


def _checked(
    checker: compat.Checker, *args: Any, item: Item, signature: Signature, options: Options
) -> Sequence[Any]:
    run = functools.partial(kernel_p.bind, *args, item=item, signature=signature, options=options)
    sums = [x.size for x, how in zip(item.out_avals, signature.outputs) if how == SUMMED]
    # Built-in kernels drop indices and NaN on purpose, and `vmap` would make a large sum for every item.
    if not options.may_fall_back or max(sums, default=0) > SUMMED_OUTSIDE:
        results = run()
        # What passes between kernels in another layout may hold memory that nothing has written.
        plain = [x for x, how in zip(results, signature.outputs) if how in ("batch_first", SUMMED)]
        checker.look_for_nan(kernel_p, plain)
        return results
    mapped = jax.make_jaxpr(functools.partial(with_vmap, item=item, signature=signature))(*args)
    try:
        return checker.run(mapped, args)
    except (ValueError, IndexError):  # `checkify` cannot follow a mapped while loop, or some mapped scatters
        in_turn = jax.make_jaxpr(functools.partial(_one_by_one, item, signature))(*args)
    checker.run(in_turn, jax.lax.stop_gradient(args))
    return run()


def _one_by_one(item: Item, signature: Signature, *args: Any) -> None:
    described = enumerate(zip(args, signature.inputs))
    rows = {k: layouts.restore(x, signature.count, layout) for k, (x, layout) in described if layout}

    def visit(_: None, own: dict[int, Any]) -> tuple[None, None]:
        item(*(own.get(k, x) for k, x in enumerate(args)))
        return None, None

    jax.lax.scan(visit, None, rows, signature.count)


def _checked_tangent(checker: compat.Checker, *args: Any, of: Any) -> Sequence[Any]:
    return checker.run(jax.make_jaxpr(functools.partial(forward, of=of))(*args), args)


compat.register_checks(kernel_p, _checked)
compat.register_checks(tangent_p, _checked_tangent)

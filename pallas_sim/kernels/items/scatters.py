"""Large results that are summed over the items, outside the compiler: in the item's jaxpr, and under XLA."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.interpreting import flattened, interpret

# Pairs of a result and a shared argument, which every item adds to that result besides its own terms.
Bases = list[tuple[int, int]]

_LARGE = 64  # elements of one item's result
_AT_ONCE = 2**22  # elements: the most that XLA holds of the items' terms


def _additions(bare: compat.Jaxpr, var: Any) -> tuple[Any, list[tuple[compat.Equation, int]]]:
    """The array from which `var` was made only by adding to it, and each step with that operand's slot.

    The last step comes first. No other work reads the arrays between the steps.
    """
    makers, uses = (
        {id(out): equation for equation in bare.eqns for out in equation.outvars},
        compat.uses(bare),
    )
    steps = []
    while uses[id(var)] == 1 and (equation := makers.get(id(var))):
        if (slot := _added_to(equation, equation.outvars.index(var))) is None:
            break
        steps.append((equation, slot))
        var = equation.invars[slot]
    return var, steps


def _start(jaxpr: compat.Jaxpr, result: int) -> int | None:
    """The argument that a result only adds to, if nothing else reads it."""
    bare = compat.opened(jaxpr)[0]
    var, _ = _additions(bare, bare.outvars[result])
    return next((k for k, x in enumerate(bare.invars) if x is var and compat.uses(bare)[id(var)] == 1), None)


def _added_to(equation: compat.Equation, result: int) -> int | None:
    """The operand that one of an equation's results only adds to."""
    name, params = equation.primitive.name, equation.params
    if name in ("scatter-add", "scatter-sub"):
        return 0
    if name == "jit":
        return _start(params["jaxpr"], result)
    if name == "cond":
        first, *others = (_start(branch, result) for branch in params["branches"])
        return None if first is None or set(others) - {first} else 1 + first
    if name == "scan":
        consts, carries = compat.scan_arity(params)
        is_carried = result < carries and _start(params["jaxpr"], result) == consts + result
        return consts + result if is_carried else None
    if name == "while":
        test, tested, consts = (
            compat.opened(params["cond_jaxpr"])[0],
            params["cond_nconsts"],
            params["body_nconsts"],
        )
        is_tested = compat.uses(test)[id(test.invars[tested + result])]
        is_carried = _start(params["body_jaxpr"], result) == consts + result
        return tested + consts + result if is_carried and not is_tested else None
    return None


def without_shared_bases(
    jaxpr: compat.Jaxpr, sums: Sequence[int], shared: Sequence[bool]
) -> tuple[compat.Jaxpr, Bases]:
    """Starts from zeros each sum that started from a shared array, which would cost every item its length.

    Often that array holds zeros too, but was made outside the function.
    """
    bare, bases, cleared = compat.opened(jaxpr)[0], [], set()
    for result in (k for k in sums if jaxpr.out_avals[k].size > _LARGE):
        var, steps = _additions(bare, bare.outvars[result])
        for argument in (k for k, x in enumerate(bare.invars) if x is var and shared[k] and steps):
            bases.append((result, argument))
            cleared.add((id(steps[-1][0]), steps[-1][1]))

    def from_zeros(equation: compat.Equation, args: list[Any]) -> list[Any]:
        args = [jnp.zeros_like(x) if (id(equation), k) in cleared else x for k, x in enumerate(args)]
        return compat.rebind(equation.primitive, equation.params, args)

    if not bases:
        return jaxpr, []
    return jax.make_jaxpr(lambda *args: interpret(jaxpr, args, from_zeros))(*jaxpr.in_avals), bases


def mapped(
    jaxpr: compat.Jaxpr, args: Sequence[Any], axes: tuple[int | None, ...], count: int, sums: Sequence[int]
) -> list[Array]:
    """`jax.vmap` of a jaxpr, with some results summed. A large sum is never held for all items at once."""
    sizes = {k: jaxpr.out_avals[k].size for k in sums}
    large = [k for k in sums if sizes[k] > _LARGE and count * sizes[k] > _AT_ONCE and not jaxpr.effects]
    others = [k for k in range(len(jaxpr.out_avals)) if k not in large]
    results = dict(zip(others, _for_all(jaxpr, others if large else None, args, axes, count)))
    results.update({k: x.sum(0, dtype=x.dtype) for k, x in results.items() if k in sums})
    for k in large:
        total = _scattered(flattened(jaxpr), k, args, axes, count)
        results[k] = _in_batches(jaxpr, k, args, axes, count) if total is None else total
    return [results[k] for k in range(len(results))]


def _for_all(
    jaxpr: compat.Jaxpr, results: Sequence[int] | None, args: Sequence[Any], axes: Any, count: int
) -> list[Array]:
    """Some of the results for every item, or by default all."""
    used = [True] * len(args)
    if results is not None:
        jaxpr, used = compat.without_dead_code(jaxpr, [k in results for k in range(len(jaxpr.out_avals))])

    def item(*values: Any) -> list[Any]:
        return compat.evaluate(jaxpr, *(x for x, is_used in zip(values, used) if is_used))

    return jax.vmap(item, axes, axis_size=count)(*args)


def _scattered(jaxpr: compat.Jaxpr, result: int, args: Sequence[Any], axes: Any, count: int) -> Array | None:
    """A sum of plain scatters into zeros, as one scatter of all items for each. None for any other sum."""
    bare = compat.opened(jaxpr)[0]
    var, steps = _additions(bare, bare.outvars[result])
    is_plain = all(
        equation.primitive.name == "scatter-add"
        and not equation.params["dimension_numbers"].operand_batching_dims
        for equation, _ in steps
    )
    if not (is_plain and _is_zeros(bare, var)):
        return None
    total = jnp.zeros(var.aval.shape, var.aval.dtype)
    for equation, _ in steps:
        terms = compat.with_results(jaxpr, equation.invars[1:])
        indices, updates = _for_all(terms, (0, 1), args, axes, count)
        numbers = equation.params["dimension_numbers"]
        numbers = numbers._replace(update_window_dims=tuple(k + 1 for k in numbers.update_window_dims))
        total = lax.scatter_add(total, indices, updates, numbers, mode=equation.params["mode"])
    return total


def _is_zeros(bare: compat.Jaxpr, var: Any) -> bool:
    makers = (x for x in bare.eqns if x.primitive.name == "broadcast_in_dim" and x.outvars[0] is var)
    return any(isinstance(x.invars[0], Literal) and not np.any(x.invars[0].val) for x in makers)


def _in_batches(jaxpr: compat.Jaxpr, result: int, args: Sequence[Any], axes: Any, count: int) -> Array:
    """Every item still costs the whole length of the result, but only a few are in memory at a time."""
    aval = jaxpr.out_avals[result]
    size = max(1, _AT_ONCE // aval.size)

    def total_of(start: Any, length: int) -> Array:
        rows = [
            x if axis is None else lax.dynamic_slice_in_dim(x, start, length) for x, axis in zip(args, axes)
        ]
        return _for_all(jaxpr, [result], rows, axes, length)[0].sum(0, dtype=aval.dtype)

    @jax.checkpoint
    def add_batch(total: Array, start: Array) -> tuple[Array, None]:
        return total + total_of(start, size), None

    rest = count % size
    return lax.scan(add_batch, total_of(0, rest), jnp.arange(rest, count, size))[0]

"""Pass: leaves a mark only at the top level of a jaxpr or of a `while`, by opening or rewriting all else."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.items.cooperative.marks import has_mark, method_of


def with_plain_loops(jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    return jax.make_jaxpr(lambda *args: _evaluate(jaxpr, args))(*jaxpr.in_avals)


def _evaluate(jaxpr: compat.Jaxpr, args: Sequence[Any]) -> list[Any]:
    bare, consts = compat.opened(jaxpr)
    env = dict(zip([*bare.constvars, *bare.invars], [*consts, *args]))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else env[var]

    for equation in bare.eqns:
        ins = [read(var) for var in equation.invars]
        if method_of(equation) or not has_mark(equation):
            outs = compat.rebind(equation.primitive, equation.params, ins)
        elif equation.primitive.name in _CONTROL:
            outs = _CONTROL[equation.primitive.name](equation, ins)
        else:
            outs = _evaluate(compat.inner_jaxprs(equation)[0], ins)
        env.update(zip(equation.outvars, outs))
    return [read(var) for var in bare.outvars]


def _empty(variables: Sequence[Any]) -> list[Any]:
    return [lax.empty(var.aval.shape, var.aval.dtype) for var in variables]


def _while(equation: compat.Equation, ins: list[Any]) -> list[Any]:
    params = equation.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda now: compat.evaluate(params["cond_jaxpr"], *ins[:first], *now)[0],
        lambda now: _evaluate(params["body_jaxpr"], [*ins[first:second], *now]),
        ins[second:],
    )


def _cond(equation: compat.Equation, ins: list[Any]) -> list[Any]:
    """Each branch is a loop of one trip or none."""
    results = _empty(equation.outvars)
    for k, branch in enumerate(equation.params["branches"]):
        _, results = lax.while_loop(
            lambda now: now[0],
            lambda _, branch=branch: (np.False_, _evaluate(branch, ins[1:])),  # type: ignore[misc]
            (ins[0] == k, results),
        )
    return results


def _scan(equation: compat.Equation, ins: list[Any]) -> list[Any]:
    (consts, carries), length = compat.scan_arity(equation.params), equation.params["length"]

    def trip(now: tuple[Any, list[Any], list[Any]]) -> tuple[Any, list[Any], list[Any]]:
        t, carry, stacks = now
        at = length - 1 - t if equation.params["reverse"] else t
        rows = [lax.dynamic_index_in_dim(xs, at, keepdims=False) for xs in ins[consts + carries :]]
        outs = _evaluate(equation.params["jaxpr"], [*ins[:consts], *carry, *rows])
        stacks = [lax.dynamic_update_index_in_dim(ys, y, at, 0) for ys, y in zip(stacks, outs[carries:])]
        return t + 1, outs[:carries], stacks

    start = jnp.int32(0), ins[consts : consts + carries], _empty(equation.outvars[carries:])
    _, carry, stacks = lax.while_loop(lambda now: now[0] < length, trip, start)
    return [*carry, *stacks]


_CONTROL = {"while": _while, "cond": _cond, "scan": _scan}

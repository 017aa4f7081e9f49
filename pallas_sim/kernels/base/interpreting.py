"""Running a jaxpr with some of its equations done in another way."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from pallas_sim.kernels.base import compat

Apply = Callable[[compat.Equation, list[Any]], Sequence[Any]]


def interpret(jaxpr: compat.Jaxpr, args: Sequence[Any], apply: Apply) -> list[Any]:
    """The results of a jaxpr, where `apply(equation, operands)` gives those of each equation."""
    bare, consts = compat.opened(jaxpr)
    env = dict(zip([*bare.constvars, *bare.invars], [*consts, *args], strict=True))
    return run(bare.eqns, env, bare.outvars, apply)


def run(
    equations: Sequence[compat.Equation], env: dict[Any, Any], outs: Sequence[Any], apply: Apply
) -> list[Any]:
    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else env[var]

    for equation in equations:
        with compat.at_source(equation.source_info):
            env.update(zip(equation.outvars, apply(equation, list(map(read, equation.invars)))))
    return list(map(read, outs))


def inlining(equation: compat.Equation, args: list[Any]) -> list[Any]:
    """An `Apply` that opens plain calls."""
    if equation.primitive.name in ("jit", "remat2"):
        return interpret(equation.params["jaxpr"], args, inlining)
    return compat.rebind(equation.primitive, dict(equation.params), args)


def flattened(jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    """The same jaxpr without plain calls at its top level."""
    return jax.make_jaxpr(lambda *args: interpret(jaxpr, args, inlining))(*jaxpr.in_avals)

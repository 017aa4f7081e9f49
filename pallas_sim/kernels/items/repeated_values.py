"""Derivatives through svd and eigh where values repeat, as they do in any material at rest.

There the vectors have no derivative, and JAX's rule divides by zero. But an isotropic function such as
`u @ diag(f(s)) @ vt` has one, the limit from matrices whose values differ. So a derivative is taken at the
nearest matrix whose values are apart by about the square root of the rounding error, which balances the
error of moving against that of dividing by the gap. Nothing but a derivative is ever taken there.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.interpreting import interpret
from pallas_sim.kernels.compiler.rewrites.decompositions import powers_of_two

_NOISE = 16  # roundings of the largest value: a smaller one counts as zero


def with_values_apart(jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    """The jaxpr to differentiate. A function with a derivative rule of its own is left as it is."""
    if not compat.has_primitive(jaxpr, "svd", "eigh"):
        return jaxpr
    return _retraced(jaxpr)


def with_finite_inner_derivatives(jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    """For a function that calls `jax.grad` itself. Only a decomposition whose gaps it divides by is moved."""
    if not compat.has_primitive(jaxpr, "svd", "eigh"):
        return jaxpr
    live, used = compat.without_dead_code(jaxpr, [True] * len(jaxpr.out_avals))
    if not any(map(_divides_by_gaps, compat.all_equations(live))):
        return jaxpr

    def moved(*args: Any) -> list[Any]:
        return _evaluate(live, False, *itertools.compress(args, used))

    return jax.make_jaxpr(moved)(*jaxpr.in_avals)


def _divides_by_gaps(call: compat.Equation) -> bool:
    """Whether it is JAX's own svd or eigh, differentiated: only then does it invert a matrix of gaps."""
    if call.primitive.name != "jit" or call.params["name"].lstrip("_") not in ("svd", "eigh"):
        return False
    derived, rank = set[int](), None
    for equation in compat.opened(call.params["jaxpr"])[0].eqns:
        name = equation.primitive.name
        if name in ("svd", "eigh"):
            derived, rank = {id(equation.outvars[name == "eigh"])}, equation.invars[0].aval.ndim
        elif derived.intersection(map(id, equation.invars)):
            derived.update(map(id, equation.outvars))
            last = equation.invars[-1]
            if name in ("div", "integer_pow") and id(last) in derived and last.aval.ndim == rank:
                return True
    return False


def _retraced(jaxpr: compat.Jaxpr, moves: bool = True) -> compat.Jaxpr:
    return jax.make_jaxpr(functools.partial(_evaluate, jaxpr, moves))(*jaxpr.in_avals)


def _evaluate(jaxpr: compat.Jaxpr, moves: bool, *args: Any) -> list[Any]:
    """Unless it `moves` all values apart, it does so only in calls that divide by their gaps."""
    return interpret(jaxpr, args, functools.partial(_apply, compat.uses(jaxpr), moves))


def _apply(
    uses: collections.Counter[int], moves: bool, equation: compat.Equation, args: list[Any]
) -> Sequence[Any]:
    name, params = equation.primitive.name, dict(equation.params)
    run = functools.partial(compat.rebind, equation.primitive, params)
    if name in ("svd", "eigh"):
        vectors = equation.outvars[1:] if name == "svd" else equation.outvars[:1]
        is_real = args[0].dtype in (np.float32, np.float64) and args[0].size
        # The derivative of the values alone is right as it is.
        if moves and is_real and not params["subset_by_index"] and any(uses[id(var)] for var in vectors):
            return (_svd if name == "svd" else _eigh)(lambda a: run([a]), args[0])
    elif any(compat.has_primitive(inner, "svd", "eigh") for inner in compat.inner_jaxprs(equation)):
        if name in ("jit", "remat2"):
            return _evaluate(params["jaxpr"], moves or _divides_by_gaps(equation), *args)
        if name == "cond":
            params["branches"] = tuple(_retraced(branch, moves) for branch in params["branches"])
        elif key := {"scan": "jaxpr", "while": "body_jaxpr"}.get(name):
            params[key] = _retraced(params[key], moves)
    return run(args)


def _normalised(a: Array) -> tuple[Array, Array]:
    """JAX's rules square the values, which must not overflow. A matrix of zeros has no scale but 1."""
    largest = abs(lax.stop_gradient(a)).max((-2, -1))
    down, up = powers_of_two(jnp.where(largest == 0, 1, largest))
    return a * down[..., None, None], up[..., None]


def _svd(decompose: Callable[[Array], list[Array]], a: Array) -> list[Array]:
    a, scale = _normalised(a)
    values, u, vt = decompose(lax.stop_gradient(a))
    ascending, count = jnp.flip(values, -1), values.shape[-1]
    lowered, raised = _apart(ascending)
    apart = jnp.where(lowered[..., :1] > 0, 0.5 * (lowered + raised), raised)  # none may pass zero
    shift = jnp.flip(apart - ascending, -1)
    values, u, vt = decompose(a + (u[..., :count] * shift[..., None, :]) @ vt[..., :count, :])
    return [values * scale, u, vt]


def _eigh(decompose: Callable[[Array], list[Array]], a: Array) -> list[Array]:
    a, scale = _normalised(a)
    vectors, values = decompose(lax.stop_gradient(a))
    lowered, raised = _apart(values)
    shift = 0.5 * (lowered + raised) - values
    vectors, values = decompose(a + (vectors * shift[..., None, :]) @ vectors.mT)
    return [vectors, values * scale]


def _apart(values: Array) -> tuple[Array, Array]:
    """Ascending values with their gaps opened downwards, and upwards. Wide gaps stay as they are."""
    eps = float(np.finfo(values.dtype).eps)
    largest = jnp.maximum(abs(values).max(-1, keepdims=True), 1)
    # A function such as the logarithm bends on the scale of the values themselves.
    local = jnp.maximum(abs(values[..., 1:]), abs(values[..., :-1]))
    gaps = jnp.sqrt(eps * largest * jnp.where(local > _NOISE * eps * largest, local, largest))
    lowered = list(jnp.unstack(values, axis=-1))
    raised = lowered.copy()
    for k in range(len(raised) - 1):
        raised[k + 1] = jnp.maximum(raised[k + 1], raised[k] + gaps[..., k])
        lowered[-2 - k] = jnp.minimum(lowered[-2 - k], lowered[-1 - k] - gaps[..., -1 - k])
    return jnp.stack(lowered, -1), jnp.stack(raised, -1)

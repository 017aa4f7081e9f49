"""A digest of what a jaxpr computes, as the key of a kernel that has to be traced.

It leaves out custom derivative rules, which are Python functions, so it says nothing about derivatives.
"""

import enum
import functools
import hashlib
import types
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Primitive, primitives

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.cache.snapshot import Snapshot
from pallas_sim.kernels.cache.trust import Unkeyable, library_of
from pallas_sim.kernels.compiler.inline import CALLS, HANDLED
from pallas_sim.kernels.compiler.rewrites import REWRITES
from pallas_sim.kernels.compiler.rules import RULES

_DESCRIBED = (type(None), int, str, np.dtype, enum.Enum, jax.sharding.Sharding, jax.P)  # by their `repr`
_OF_JAX = [x.name for x in (vars(primitives) | vars(jax.lax.linalg)).values() if isinstance(x, Primitive)]


def digest_of(jaxpr: compat.Jaxpr, seen: dict[Any, str]) -> str:
    """Raises `Unkeyable` if a primitive's meaning is not fixed by its name and parameters.

    `seen` collects the digests of inner jaxprs, since a jitted function is one jaxpr with many calls.
    """
    if jaxpr in seen:
        return seen[jaxpr]
    bare, consts = compat.opened(jaxpr)
    defined = [*bare.constvars, *bare.invars, *(var for equation in bare.eqns for var in equation.outvars)]
    numbers = {var: k for k, var in enumerate(defined)}

    def read(var: Any) -> Any:
        return (_type(var), _value(var.val, seen)) if isinstance(var, Literal) else numbers[var]

    rows = [(x.primitive.name, _params(x, seen), [*map(read, x.invars)], len(x.outvars)) for x in bare.eqns]
    parts = _value(consts, seen), [*map(_type, defined)], rows, [*map(read, bare.outvars)]
    return seen.setdefault(jaxpr, hashlib.sha256(repr(parts).encode()).hexdigest())


def _params(equation: compat.Equation, seen: dict[Any, str]) -> Any:
    name, params = equation.primitive.name, dict(equation.params)
    # XLA may run any other primitive before the kernel, by a rule that its maker can edit.
    if not any(name in known for known in (RULES, REWRITES, HANDLED, _OF_JAX, ["random_poisson"])):
        raise Unkeyable(f"uses the primitive '{name}'")
    if name in CALLS and name != "custom_vmap_call":  # whose rule an inner kernel would apply
        return digest_of(params[CALLS[name]], seen)
    if name == "call_hi_primitive":
        expanded = jax.make_jaxpr(functools.partial(compat.expand, **params))
        return digest_of(expanded(*(var.aval for var in equation.invars)), seen)
    if name == "scan":
        params = {k: params[k] for k in ("jaxpr", "length", "reverse", "unroll")}
        params["arity"] = compat.scan_arity(equation.params)
    params.pop("computation", None)  # of a reduction, which has its jaxpr too
    return _value(sorted(params.items()), seen)


def _value(x: Any, seen: dict[Any, str]) -> Any:
    if isinstance(x, _DESCRIBED):
        return x
    if isinstance(x, tuple | list):
        return [_value(part, seen) for part in x]
    if isinstance(x, compat.JAXPRS):
        return digest_of(x, seen)
    f = compat.unjitted(x)
    if isinstance(f, types.FunctionType) and library_of(f) == "jax" and not f.__closure__:
        return f.__module__, f.__qualname__  # such as a part of a random generator
    is_number = isinstance(x, float | complex) or (hasattr(x, "__array__") and not isinstance(x, jax.Array))
    return Snapshot().take(np.asarray(x) if is_number else x, in_builtin=True)[1]


def _type(var: Any) -> Any:
    if not isinstance(aval := var.aval, compat.ShapedArray):
        raise Unkeyable(f"has a value of the type {aval}")
    dtype = _value(compat.key_generator(aval.dtype), {}) if compat.is_key(aval.dtype) else aval.dtype.name
    return aval.shape, dtype, aval.weak_type

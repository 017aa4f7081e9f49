"""A digest of what a jaxpr computes, as the key of a kernel that has to be traced.

It leaves out custom derivative rules, which are Python functions, so it says nothing about derivatives.
"""

import enum
import hashlib
import itertools
import types
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive, primitives

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.cache.trust import Unkeyable, library_of
from pallas_sim.kernels.compiler.inline import CALLS, HANDLED
from pallas_sim.kernels.compiler.pipeline import Signature
from pallas_sim.kernels.compiler.rewrites import REWRITES
from pallas_sim.kernels.compiler.rules import RULES
from pallas_sim.kernels.targets.backends import Options

# The `repr` of these says all about them.
_PLAIN = (type(None), int, str, np.dtype, enum.Enum, jax.sharding.Sharding, jax.P, Signature, Options)
_OF_JAX = {
    x.name for module in (primitives, lax.linalg) for x in vars(module).values() if isinstance(x, Primitive)
}


def digest_of(jaxpr: compat.Jaxpr) -> str:
    """Raises `Unkeyable` if a primitive's meaning is not fixed by its name and parameters."""
    return _Digests().of_jaxpr(jaxpr)


class _Digests:
    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, str]] = {}  # a jitted function is one jaxpr with many calls

    def of_jaxpr(self, jaxpr: compat.Jaxpr) -> str:
        if id(jaxpr) not in self._seen:
            self._seen[id(jaxpr)] = jaxpr, hashlib.sha256(repr(self._rows(jaxpr)).encode()).hexdigest()
        return self._seen[id(jaxpr)][1]

    def _rows(self, jaxpr: compat.Jaxpr) -> list[Any]:
        bare, consts = compat.opened(jaxpr)
        numbers, counter = dict[Any, int](), itertools.count()

        def define(var: Any) -> Any:
            numbers[var] = next(counter)
            return self._type(var)

        def read(var: Any) -> Any:
            return (self._type(var), self._value(var.val)) if isinstance(var, Literal) else numbers[var]

        rows = [[*map(define, bare.constvars)], [*map(self._value, consts)], [*map(define, bare.invars)]]
        for equation in bare.eqns:
            name, params = equation.primitive.name, self._params(equation)
            rows.append([name, params, [*map(read, equation.invars)], [*map(define, equation.outvars)]])
        return [*rows, [*map(read, bare.outvars)]]

    def _params(self, equation: compat.Equation) -> Any:
        name, params = equation.primitive.name, equation.params
        # XLA may run any other primitive before the kernel, by a rule that its maker can edit.
        if not any(name in known for known in (RULES, REWRITES, HANDLED, _OF_JAX, ["random_poisson"])):
            raise Unkeyable(f"uses the primitive '{name}'")
        if name in CALLS and name != "custom_vmap_call":  # whose rule an inner kernel would apply
            return self.of_jaxpr(params[CALLS[name]])
        if name == "call_hi_primitive":
            expanded = jax.make_jaxpr(lambda *args: compat.expand(*args, **params))
            return self.of_jaxpr(expanded(*(var.aval for var in equation.invars)))
        if name == "scan":
            params = {k: params[k] for k in ("jaxpr", "length", "reverse", "unroll")}
            return compat.scan_arity(equation.params), self._value(params)
        return self._value(
            params | {"computation": None} if name == "reduce" else params
        )  # its jaxpr says it

    def _value(self, x: Any) -> Any:
        if isinstance(x, _PLAIN):
            return x
        if isinstance(x, dict):
            return [(name, self._value(part)) for name, part in sorted(x.items())]
        if isinstance(x, tuple | list):
            return [self._value(part) for part in x]
        if isinstance(x, compat.JAXPRS):
            return self.of_jaxpr(x)
        if _is_of_jax(x):
            return x.__module__, x.__qualname__
        if hasattr(x, "__array__") or isinstance(x, float | complex):
            return _contents(x)
        if library_of(x) == "pallas_sim" and hasattr(x, "_cache_key"):  # of an inner kernel
            return x._cache_key()
        raise Unkeyable(f"has a primitive with a parameter of the type {type(x).__name__}")

    def _type(self, var: Any) -> Any:
        if not isinstance(aval := var.aval, compat.ShapedArray):
            raise Unkeyable(f"has a value of the type {aval}")
        dtype = self._value(compat.key_generator(aval.dtype)) if compat.is_key(aval.dtype) else aval.dtype
        return aval.shape, dtype, aval.weak_type


def _is_of_jax(x: Any) -> bool:
    """Whether `x` is a class or a top-level function of JAX or NumPy, such as a random generator's."""
    f = compat.unjitted(x)
    is_fixed = isinstance(f, type) or (
        isinstance(f, types.FunctionType) and "<" not in f.__code__.co_qualname
    )
    return is_fixed and library_of(f) in ("jax", "numpy")


def _contents(x: Any) -> Any:
    if isinstance(x, jax.core.Tracer):
        raise Unkeyable("captures a traced value in an inner function")
    with compat.outside_traces():
        is_key = isinstance(x, jax.Array) and compat.is_key(x.dtype)
        data = np.asarray(jax.random.key_data(x) if is_key else x)
    return data.shape, data.dtype, hashlib.sha256(data.tobytes()).digest()

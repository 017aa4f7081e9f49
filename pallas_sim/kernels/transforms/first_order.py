"""A guard for a derivative rule that is right to first order only."""

from typing import Any, TypeVar

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")


def _refuse(*_: Any, message: str) -> Any:
    raise NotImplementedError(message)


# A custom_jvp would not do: reverse mode through a scan inlines it, and so drops its rule.
_guard_p = Primitive("first_order_only")
_guard_p.def_impl(lambda x, message: x)
_guard_p.def_abstract_eval(lambda x, message: x)
batching.defvectorized(_guard_p)
mlir.register_lowering(_guard_p, lambda ctx, x, message: [x])
ad.primitive_jvps[_guard_p] = _refuse


def first_order_only(primals: T, message: str) -> T:
    """The same values, whose own derivative raises NotImplementedError."""
    return jax.tree.map(lambda x: _guard_p.bind(x, message=message), primals)

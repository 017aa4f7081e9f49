"""Marks, in an item function, the work that a warp could share.

A mark is a `jit` with a known name, so that every transformation and back end takes it as the plain function.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.items.cooperative.warp import Warp
from pallas_sim.kernels.targets import backends


class Method(Protocol):
    """A frozen dataclass. Its result has the shape and dtype of its last operand."""

    def applies(self, dtype: Any) -> bool:
        """Whether the item is large enough for a warp, and small enough for its registers."""

    def __call__(self, warp: Warp) -> None: ...


_marks: dict[str, tuple[Method, list[Any]]] = {}


def together(method: Method, alone: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
    """`alone(*operands)`, which a kernel that is told to cooperate computes by `method` instead."""
    if not backends.cooperates.value or not method.applies(operands[-1].dtype):
        return alone(*operands)

    def marked(*operands: jax.Array) -> jax.Array:
        return alone(*operands)

    types = _types(operands)
    marked.__name__ = f"together_{hashlib.sha256(repr((method, types)).encode()).hexdigest()[:16]}"
    _marks[marked.__name__] = method, types
    return jax.jit(marked)(*operands)


def _types(values: Sequence[Any]) -> list[Any]:
    return [(x.shape, x.dtype) for x in values]


def method_of(equation: compat.Equation) -> Method | None:
    """None also for a mark that a transformation has changed."""
    method, types = _marks.get(equation.params.get("name", ""), (None, None))
    return method if method and types == _types([var.aval for var in equation.invars]) else None


def has_mark(equation: compat.Equation) -> bool:
    inner = (x for jaxpr in compat.inner_jaxprs(equation) for x in compat.opened(jaxpr)[0].eqns)
    return method_of(equation) is not None or any(map(has_mark, inner))

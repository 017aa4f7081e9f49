"""Loops whose length differs from item to item."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pallas_sim.kernels import backends

_lowest_p = Primitive("lowest_in_block")
_lowest_p.def_impl(lambda x: x)
_lowest_p.def_abstract_eval(lambda x: x)
batching.defvectorized(_lowest_p)
mlir.register_lowering(_lowest_p, lambda ctx, x: [x])


def lowest_in_block(index: jax.Array) -> jax.Array:
    """Some integer no greater than `index`: the least in the block, or outside a kernel `index` itself.

    A loop that starts there has one index for all lanes, so its lookups are broadcasts instead of gathers.
    The caller must ignore the extra trips.
    """
    return _lowest_p.bind(index)


def ragged_loop(count: Any, bound: int, body: Callable[[jax.Array, Any], Any], init: Any) -> Any:
    """`lax.fori_loop(0, count, body, init)` for a count of at most `bound`, differentiable on every back end.

    Plain XLA has no reverse mode for a loop of unknown length, so there `body` runs `bound` times and the
    extra results are dropped.
    """
    if backends.requested("auto") != "xla":
        return lax.fori_loop(np.int32(0), count, body, init)

    def trip(carry: Any, k: jax.Array) -> tuple[Any, None]:
        return jax.tree.map(lambda new, old: lax.select(k < count, new, old), body(k, carry), carry), None

    return lax.scan(trip, init, lax.iota(np.int32, bound))[0]

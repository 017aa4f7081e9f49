"""Loops whose length differs from item to item."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from pallas_sim.kernels.targets import backends


def _of_block(name: str, alone: Callable[..., Any]) -> Callable[..., jax.Array]:
    """An operation on a block's lanes. Outside a kernel an item is a block of its own, and gets `alone`."""
    primitive = Primitive(name)
    primitive.def_impl(alone)
    primitive.def_abstract_eval(lambda x, *_: x)
    batching.primitive_batchers[primitive] = lambda args, dims: (alone(*args), dims[0])
    mlir.register_lowering(primitive, mlir.lower_fun(alone, multiple_results=False))
    return primitive.bind


_lowest = _of_block("lowest_in_block", lambda x: x)
_plus_lane = _of_block("plus_lane", lambda x: x)
_plus_lanes = _of_block("plus_lanes", lambda x: x + 1)
_from_lane = _of_block("from_lane", lambda x, lane: x)


def lowest_in_block(index: jax.Array) -> jax.Array:
    """Some integer no greater than `index`: the least in the block, or outside a kernel `index` itself.

    A loop that starts there has one index for all lanes, so its lookups are broadcasts instead of gathers.
    The caller must ignore the extra trips.
    """
    return _lowest(index)


def tiled_loop(
    start: jax.Array, stop: jax.Array, load: Callable[[jax.Array], Any], body: Callable[..., Any], carry: Any
) -> Any:
    """`carry = body(j, load(j), carry)` for j from `lowest_in_block(start)` to `stop`, a tile at a time.

    Each lane loads for one j of a tile, and hands that to the others in turn: one coalesced access in
    place of one for each j. `load` takes any index, has no branch, and gives a few numbers from shared data.
    """

    def tile(state: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        first, following = state[0], _plus_lanes(state[0])
        own = load(_plus_lane(first))

        def turn(j: jax.Array, carry: Any) -> Any:
            return body(j, jax.tree.map(lambda x: _from_lane(x, j - first), own), carry)

        return following, lax.fori_loop(first, lax.min(following, stop), turn, state[1])

    return lax.while_loop(lambda state: state[0] < stop, tile, (lowest_in_block(start), carry))[1]


def ragged_loop(count: Any, bound: int, body: Callable[[jax.Array, Any], Any], init: Any) -> Any:
    """`lax.fori_loop(0, count, body, init)` for a count of at most `bound`, differentiable on every back end.

    Plain XLA has no reverse mode for a loop of unknown length, so there `body` runs `bound` times and the
    extra results are dropped.

    Args:
        count: how many trips this item takes.
        bound: the most that any item takes. It is static.
        body: a function `body(k, carry)` that returns the next carry.
        init: the first carry.
    """
    if backends.requested("auto") != "xla":
        return lax.fori_loop(np.int32(0), count, body, init)

    def trip(carry: Any, k: jax.Array) -> tuple[Any, None]:
        return jax.tree.map(lambda new, old: lax.select(k < count, new, old), body(k, carry), carry), None

    return lax.scan(trip, init, lax.iota(np.int32, bound))[0]

"""A hint by which the items of a block agree on where a loop starts."""

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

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

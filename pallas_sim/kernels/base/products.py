"""Two products that plain JAX cannot express. Their factors have one shape and dtype."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad

from pallas_sim.kernels.base import compat

Product = Callable[[Any, Any], jax.Array]


def _bilinear(name: str, definition: Product) -> Product:
    """A primitive that JAX can transpose in either factor, and that XLA computes by its definition."""
    primitive = Primitive(name)
    primitive.multiple_results = True

    def product(a: Any, b: Any) -> jax.Array:
        return primitive.bind(a, b)[0]

    def tangent(factors: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        terms = [product(x, t) for x, t in zip(factors[::-1], tangents) if type(t) is not ad.Zero]
        return [product(*factors)], [functools.reduce(lax.add, terms) if terms else tangents[0]]

    def transpose(cotangents: Sequence[Any], a: Any, b: Any) -> list[Any]:
        (cotangent,), first = cotangents, ad.is_undefined_primal(a)
        result = None if type(cotangent) is ad.Zero else product(b if first else a, cotangent)
        return [result, None] if first else [None, result]

    def batched(size: int, factors: Sequence[Any], dims: Sequence[int | None]) -> tuple[list[Any], list[int]]:
        pairs = zip(factors, dims)
        leading = [lax.broadcast(x, (size,)) if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
        return [product(*leading)], [0]

    # Inside a block kernel, one factor may be a scalar that all lanes share.
    primitive.def_abstract_eval(lambda a, b: [compat.ShapedArray(a.shape or b.shape, a.dtype)])
    ad.primitive_jvps[primitive] = tangent
    ad.primitive_transposes[primitive] = transpose
    compat.register_batching(primitive, batched)
    compat.lower_by_platform(primitive, lambda platform, a, b: [definition(a, b)])
    return product


def zero_wins(a: jax.Array, b: jax.Array) -> jax.Array:
    return lax.select((a != 0) & (b != 0), a * b, lax.full_like(a, 0))


# For chain rules: zero times NaN or infinity is zero. JAX could not transpose `zero_wins` itself.
absorbing_mul = _bilinear("absorbing_mul", zero_wins)

# The CPU back end never fuses this product with an addition, so it rounds as unoptimised C does.
rounded_mul = _bilinear("rounded_mul", lax.mul)

"""Random numbers. In a kernel a key is its data: an array of uint32 with one more axis."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.base.errors import Unsupported
from pallas_sim.kernels.compiler.rewrites.loops import each_element

# Threefry-2x32 with 20 rounds, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = np.uint32(0x1BD11BDA)

# The primitives that only move elements, and so can move each word of a key alike.
_MOVES = {
    *("broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "gather", "pad", "reshape"),
    *("rev", "scatter", "select_n", "slice", "split", "squeeze", "stack", "tile", "transpose", "unstack"),
}


def _threefry(key0: Array, key1: Array, x0: Array, x1: Array) -> tuple[Array, Array]:
    schedule = key0, key1, key0 ^ key1 ^ _PARITY
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for rotation in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = x0 ^ (x1 << rotation | x1 >> 32 - rotation)
        x0, x1 = x0 + schedule[group % 3], x1 + (schedule[(group + 1) % 3] + group)
    return x0, x1


def _counters(*, shape: tuple[int, ...], **_: Any) -> tuple[Array, Array]:
    """The high and low words of each element's position."""
    return jnp.zeros(shape, np.uint32), lax.iota(np.uint32, math.prod(shape)).reshape(shape)


def _for_each_key(f: Callable[[Array], Array], data: Array) -> Array:
    return functools.reduce(lambda g, _: jax.vmap(g), data.shape[1:], f)(data)


def on_key_data(*args: Array, primitive: Any, dtypes: Sequence[Any], params: Sequence[Any]) -> Any:
    """A primitive that takes or gives keys, on their data. `dtypes` cover its operands and results."""
    name, given = primitive.name, dict(params)
    keyed = [compat.is_key(dtype) for dtype in dtypes]
    generator = compat.key_generator(dtypes[keyed.index(True)])
    if name == "random_seed":
        return jnp.vectorize(generator.seed, signature="()->(w)")(*args)
    if name == "random_fold_in":
        return jnp.vectorize(generator.fold_in, signature="(w),()->(w)")(*args)
    if name == "random_split":
        return _for_each_key(lambda key: generator.split(key, given["shape"]), *args)
    if name == "random_bits" and given.get("num_streams", 1) == 1:
        return _for_each_key(
            lambda key: generator.random_bits(key, given["bit_width"], given["shape"]), *args
        )
    if name in ("random_gamma", "random_poisson"):
        return compat.sampler(name, given)(jax.random.wrap_key_data(args[0], impl=generator), args[1])
    if name in ("eq", "ne"):
        return (args[0] == args[1]).all(-1) ^ (name == "ne")
    if name == "empty":
        return lax.empty((*given["shape"], *generator.key_shape), np.uint32)
    if name not in _MOVES:
        raise Unsupported(f"the primitive '{name}' on random keys")
    if name == "gather" and given["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        given["fill_value"] = np.iinfo(np.uint32).max
    axes = tuple(-1 if is_key else None for is_key in keyed[: len(args)])
    return jax.vmap(lambda *words: compat.rebind(primitive, given, words), axes, out_axes=-1)(*args)


REWRITES: dict[str, Callable[..., Any]] = {
    "iota_2x32_shape": _counters,
    "threefry2x32": lambda *words, **_: each_element(_threefry, *words),
}

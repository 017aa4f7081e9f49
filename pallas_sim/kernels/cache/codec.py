"""Array types and pytree structures as JSON. Reading them back imports nothing and calls no constructor."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.cache import trust
from pallas_sim.kernels.cache.store import Absent


def encode(x: Any, known: Sequence[Any]) -> Any:
    """`known` has the objects that a later process will have too, in the same order."""
    if x is None or type(x) in (bool, int, float, str):
        return x
    if type(x) in (tuple, list):
        return [type(x).__name__, *(encode(part, known) for part in x)]
    if isinstance(x, np.dtype) and x.isbuiltin:
        return ["dtype", x.name]
    if isinstance(x, compat.ShapedArray) and compat.is_plain(x):
        return ["array", *(encode(part, known) for part in (x.shape, x.dtype, x.weak_type))]
    if isinstance(x, jax.tree_util.PyTreeDef):
        return ["tree", encode(x.node_data(), known), encode(x.children(), known)]
    if x is type(None):
        return ["none"]
    if isinstance(x, type) and (name := trust.library_name(x, True)):
        return ["class", *name]
    for place, other in enumerate(known):
        if other is x:
            return ["known", place]
    raise trust.Unkeyable(
        f"makes or captures something that a later process cannot find ({type(x).__name__})"
    )


def decode(x: Any, known: Sequence[Any]) -> Any:
    if not isinstance(x, list):
        return x
    kind, *parts = (decode(part, known) for part in x)
    if kind in ("tuple", "list"):
        return tuple(parts) if kind == "tuple" else parts
    if kind == "dtype":
        return jnp.dtype(parts[0])
    if kind == "array":
        return compat.ShapedArray(*parts)
    if kind == "tree":
        return compat.tree_of(*parts)
    found = type(None) if kind == "none" else trust.named(*parts) if kind == "class" else known[parts[0]]
    if found is None:
        raise Absent("a class in its result is not loaded")
    return found

"""Convolutions, sliding windows, and reductions with a body of the caller's own."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim.kernels.base import compat
from pallas_sim.kernels.compiler.rewrites.loops import combined
from pallas_sim.kernels.compiler.scalar import fold


def _on_arrays(jaxpr: compat.Jaxpr, rank: int, consts: Sequence[Any] | None = None) -> Callable[..., Any]:
    """A body that maps scalar totals and terms to new totals, for lists of arrays."""

    def combine(totals: list[Array], terms: list[Array]) -> list[Array]:
        return compat.evaluate(jaxpr, *totals, *terms, consts=consts)

    return functools.reduce(lambda f, _: jax.vmap(f), range(rank), combine)


def _reduce(*args: Array, jaxpr: compat.Jaxpr, dimensions: tuple[int, ...], **_: Any) -> list[Array]:
    count = len(args) // 2
    kept = [n for axis, n in enumerate(args[0].shape) if axis not in dimensions]
    terms = math.prod(args[0].shape[axis] for axis in dimensions)
    rows = [
        jnp.moveaxis(x, sorted(dimensions), range(len(dimensions))).reshape(terms, *kept)
        for x in args[:count]
    ]
    combine, starts = _on_arrays(jaxpr, len(kept)), [jnp.broadcast_to(x, kept) for x in args[count:]]

    def term(k: Any) -> list[Array]:
        return [lax.dynamic_index_in_dim(x, k, keepdims=False, allow_negative_indices=False) for x in rows]

    return combined(term, terms, combine, starts)


class _Windows:
    """The windows over the leading axes of arrays of one shape."""

    def __init__(self, shape: Sequence[int], window: Any, strides: Any, padding: Any, dilations: Any) -> None:
        self.window, self.strides, self.gaps = window, strides, dilations[1]
        self.padding = [(low, high, gap - 1) for (low, high), gap in zip(padding, dilations[0])]
        sizes = [low + high + n + max(n - 1, 0) * gap for n, (low, high, gap) in zip(shape, self.padding)]
        reaches = [(n - 1) * gap + 1 for n, gap in zip(window, self.gaps)]
        self.shape = [max(0, (n - reach) // k + 1) for n, reach, k in zip(sizes, reaches, strides)]

    def padded(self, x: Array, fill: Any) -> Array:
        return lax.pad(x, jnp.asarray(fill, x.dtype), self.padding + [(0, 0, 0)] * (x.ndim - len(self.shape)))

    def fold(self, term: Callable[..., Any], combine: Any, identity: Any, padded: Sequence[Array]) -> Any:
        """Combines `term(place, elements)` for each place in a window, with all windows' elements."""
        spans = [(n - 1) * k + 1 for n, k in zip(self.shape, self.strides)]

        def visit(k: Any) -> Any:
            place = tuple(k // math.prod(self.window[axis + 1 :]) % n for axis, n in enumerate(self.window))
            parts = list(padded)
            for axis, (i, gap, span, stride) in enumerate(zip(place, self.gaps, spans, self.strides)):
                parts = [lax.dynamic_slice_in_dim(x, i * gap, span, axis) for x in parts]
                parts = [lax.slice_in_dim(x, 0, span, stride, axis) for x in parts]
            return term(place, parts)

        return combined(visit, math.prod(self.window) if all(self.shape) else 0, combine, identity)


def _slide(combine: Callable[..., Any], xs: Sequence[Array], starts: Sequence[Any], **p: Any) -> list[Array]:
    dilations = p["base_dilation"], p["window_dilation"]
    windows = _Windows(xs[0].shape, p["window_dimensions"], p["window_strides"], p["padding"], dilations)
    totals = [jnp.full(windows.shape, start, x.dtype) for x, start in zip(xs, starts)]
    padded = [windows.padded(x, start) for x, start in zip(xs, starts)]
    return windows.fold(lambda _, parts: parts, combine, totals, padded)


def _reduce_window(*args: Array, jaxpr: compat.Jaxpr, consts: Any, **params: Any) -> list[Array]:
    count = len(args) // 2
    return _slide(_on_arrays(jaxpr, args[0].ndim, consts or None), args[:count], args[count:], **params)


def _pool(combine: Callable[..., Array], x: Array, **params: Any) -> list[Array]:
    least, greatest = (-np.inf, np.inf) if x.dtype.kind == "f" else fold.limits(x.dtype)
    start = x.dtype.type(least if combine is jnp.maximum else greatest if combine is jnp.minimum else 0)
    return _slide(lambda totals, parts: [combine(*totals, *parts)], [x], [start], **params)


def _convolve(
    lhs: Array, rhs: Array, *, dimension_numbers: Any, preferred_element_type: Any, **p: Any
) -> Array:
    lhs_axes, rhs_axes, out_axes = dimension_numbers
    dtype, groups = preferred_element_type or lhs.dtype, p["feature_group_count"] * p["batch_group_count"]
    x = lhs.transpose(*lhs_axes[2:], *lhs_axes[:2]).astype(dtype)
    weights = rhs.transpose(*rhs_axes[2:], *rhs_axes[:2]).astype(dtype)
    *extent, batch, features = x.shape
    *window, outputs, inputs = weights.shape
    if p["batch_group_count"] > 1:
        x = x.reshape(*extent, groups, batch // groups, features).swapaxes(-3, -2)
    else:
        x = x.reshape(*extent, batch, groups, inputs)
    weights = weights.reshape(*window, groups, outputs // groups, inputs)
    windows = _Windows(
        extent, window, p["window_strides"], p["padding"], (p["lhs_dilation"], p["rhs_dilation"])
    )

    def term(place: tuple[Any, ...], parts: list[Array]) -> Array:
        return jnp.einsum("...ngi,goi->...ngo", parts[0], weights[place])

    shape = (*windows.shape, x.shape[-3])
    zeros = jnp.zeros((*shape, groups, outputs // groups), dtype)
    total = windows.fold(term, jnp.add, zeros, [windows.padded(x, 0)])
    return total.reshape(*shape, outputs).transpose(np.argsort([*out_axes[2:], *out_axes[:2]]).tolist())


REWRITES: dict[str, Callable[..., Any]] = {
    "conv_general_dilated": _convolve,
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "reduce_window_max": functools.partial(_pool, jnp.maximum),
    "reduce_window_min": functools.partial(_pool, jnp.minimum),
    "reduce_window_sum": functools.partial(_pool, jnp.add),
}

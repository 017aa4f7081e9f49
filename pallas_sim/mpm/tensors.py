"""Tensors of one particle, 2 x 2 or 3 x 3."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def identity(like: Array) -> np.ndarray:
    return np.eye(len(like), dtype=like.dtype)


def trace(tensor: Array) -> Array:
    return sum((tensor[k, k] for k in range(1, len(tensor))), tensor[0, 0])


def deviator(tensor: Array) -> Array:
    return tensor - trace(tensor) * (1 / len(tensor)) * identity(tensor)


def triangle(tensor: Array) -> Array:
    """The 3 or 6 numbers of a symmetric tensor, row by row."""
    return jnp.concatenate([tensor[k, k:] for k in range(len(tensor))])


def symmetric(numbers: Array) -> Array:
    """The inverse of `triangle`."""
    places = [[0, 1], [1, 2]] if len(numbers) == 3 else [[0, 1, 2], [1, 3, 4], [2, 4, 5]]
    entries = list(numbers)
    return jnp.stack([jnp.stack([entries[k] for k in row]) for row in places])


def volume_change(x: Array) -> Array:
    """det(I + x) - 1, without rounding a small x away."""
    if len(x) == 2:
        return trace(x) + (x[0, 0] * x[1, 1] - x[0, 1] * x[1, 0])
    minors = (trace(x) ** 2 - jnp.sum(x * x.T)) / 2
    return trace(x) + (minors + jnp.sum(x[0] * jnp.cross(x[1], x[2])))


@jax.custom_jvp
def spectral_clip(tensor: Array, least: Array, most: Array) -> Array:
    """A symmetric tensor with its eigenvalues clipped."""
    values, axes = jnp.linalg.eigh(tensor)
    return tensor + (axes * (jnp.clip(values, least, most) - values)[None]) @ axes.T


@spectral_clip.defjvp
def _spectral_clip_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Divided differences, which stay finite where eigenvalues repeat."""
    (tensor, least, most), (change, least_change, most_change) = primals, tangents
    values, axes = jnp.linalg.eigh(tensor)
    clipped, below, above = jnp.clip(values, least, most), values < least, values > most
    side = above.astype(tensor.dtype) - below.astype(tensor.dtype)
    is_alike = side[:, None] == side[None, :]
    chord = (clipped[:, None] - clipped[None, :]) / jnp.where(is_alike, 1, values[:, None] - values[None, :])
    slopes = jnp.where(is_alike, 1 - jnp.abs(side)[:, None], chord)
    bounds = jnp.where(below, least_change, 0) + jnp.where(above, most_change, 0)
    inner = slopes * (axes.T @ change @ axes) + bounds[None] * identity(tensor)
    return tensor + (axes * (clipped - values)[None]) @ axes.T, axes @ inner @ axes.T

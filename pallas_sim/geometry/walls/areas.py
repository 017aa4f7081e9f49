"""The part of a plane that other planes enclose, on which a stress acts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.geometry.vectors import cross, dot, matvec, perpendicular, unit_or

_PARALLEL = 1e-4  # the sine of a smaller angle counts as zero
_ENDLESS = 1e18


class Sides(NamedTuple):
    """Half-spaces, each of the points x with normal . x + clearance >= 0."""

    normal: Array  # (sides, d) of unit length, or zero for one that bounds nothing
    clearance: Array  # (sides,) of the origin, which should be near, for the sake of rounding


class Tube(NamedTuple):
    point: Array
    axis: Array
    radius: Array  # zero for none


def _span(slope: Array, height: Array) -> Array:
    """The length of the interval of s in which all of `slope * s + height` that vary are positive."""
    varies = jnp.abs(slope) > _PARALLEL
    end = -height / jnp.where(varies, slope, 1)
    lowest = jnp.where(varies & (slope > 0), end, -_ENDLESS).max()
    highest = jnp.where(varies & (slope < 0), end, _ENDLESS).min()
    return jnp.maximum(highest - lowest, 0)


def _polygon(lines: Sides) -> Array:
    """The area within lines, from the length of each one's edge; endless if they leave it open."""
    order, is_line = jnp.arange(len(lines.clearance)), lines.normal.any(1)

    def edge(k: Array, normal: Array, clearance: Array) -> Array:
        slope, cosine = matvec(lines.normal, perpendicular(normal)), matvec(lines.normal, normal)
        is_parallel = is_line & (jnp.abs(slope) <= _PARALLEL)
        is_nearer = (lines.clearance < clearance) | ((lines.clearance == clearance) & (order < k))
        cuts_off = is_parallel & jnp.where(cosine > 0, is_nearer, lines.clearance + clearance < 0)
        return jnp.where(cuts_off.any(), 0, _span(slope, lines.clearance - clearance * cosine))

    lengths = jnp.where(is_line, jax.vmap(edge)(order, *lines), 0)
    is_open = ~is_line.any() | (lengths > _ENDLESS / 2).any()
    return jnp.where(is_open, _ENDLESS, dot(lengths, lines.clearance) / 2)


def enclosed_area(normal: Array, clearance: Array, sides: Sides, tube: Tube | None = None) -> Array:
    """Of the plane that bounds such a half-space; a length in 2D. It is zero if there is no such part.

    A tube counts only if it stands square on the plane, and no side cuts into it.
    """
    heights = sides.clearance - clearance * matvec(sides.normal, normal)
    first = perpendicular(normal)
    if len(normal) == 2:
        length = _span(matvec(sides.normal, first), heights)
        return jnp.where(length < _ENDLESS / 2, length, 0)
    axes = jnp.stack([first, cross(normal, first)])
    across, sines = jax.vmap(lambda x: unit_or(matvec(axes, x), 0))(sides.normal)
    crosses = sines > _PARALLEL
    lines = Sides(jnp.where(crosses[:, None], across, 0), heights / jnp.where(crosses, sines, 1))
    area = _polygon(lines)
    area = jnp.where(area < _ENDLESS / 2, area, 0)
    if tube is None:
        return area
    room = matvec(lines.normal, matvec(axes, tube.point)) + lines.clearance
    is_whole = (~crosses | (room > 0.999 * tube.radius)).all() & (jnp.abs(dot(tube.axis, normal)) > 0.9999)
    return jnp.where(tube.radius > 0, jnp.where(is_whole, np.pi * tube.radius**2, 0), area)

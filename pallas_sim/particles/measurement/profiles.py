"""Averages over slabs across one axis."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_sim import checks
from pallas_sim.geometry.digits import in_two_parts
from pallas_sim.geometry.twofold import Twofold, exactly
from pallas_sim.geometry.vectors import ratio
from pallas_sim.kernels import builtin_kernel, row
from pallas_sim.particles.integrate.consistency import check_kinds
from pallas_sim.particles.measurement.contact_sums import survey
from pallas_sim.particles.measurement.measure import (
    moving_mass,
    peculiar_velocity,
    present_rows,
    solid_volume,
)
from pallas_sim.particles.model.types import State, System
from pallas_sim.pytree import Struct


class Profile(Struct):
    """Averages over slabs across one axis.

    Attributes:
        position: (bins,) of the slabs' middles, in m.
        count: (bins,) of the centres in each.
        packing_fraction: (bins,) with each grain cut exactly at the slabs' faces.
        velocity: (bins, dim) weighted by mass, in m/s.
        temperature: (bins,) the mean of m |v - velocity|^2 / dim, in J.
        stress: (bins, dim, dim) positive in compression, in Pa; in N/m in 2D.
    """

    position: Array
    count: Array
    packing_fraction: Array
    velocity: Array
    temperature: Array
    stress: Array


class _Row(NamedTuple):
    x: Array  # along the axis, from the first slab's lower face
    v: Array
    peculiar: Array  # without the mean flow, a difference of squares loses fewer digits
    rad: Array
    mass: Array  # zero unless it moves
    virial: Array
    present: Array


class _Sums(NamedTuple):
    centers: Array  # how many
    moving: Array  # how many of those move
    mass: Array
    solid: Array
    momentum: Array
    drift: Array  # the momentum of the peculiar velocities
    flux: Array  # of that momentum
    virial: Array


def _solid_below(height: Array, rad: Array, dim: int) -> Array:
    """Of a grain, below a plane so high above its centre."""
    cut = jnp.abs(height) < rad
    u = jnp.where(cut, height / rad, 0)
    share = u * (3 - u * u) / 4 if dim == 3 else (jnp.arcsin(u) + u * jnp.sqrt(1 - u * u)) / np.pi
    return solid_volume(rad, dim) * jnp.where(cut, 0.5 + share, height > 0)


def _share(own: _Row, low: Array, high: Array, period: Array) -> _Sums:
    """What one grain adds to a slab."""

    def solid_at(x: Array) -> Array:
        return _solid_below(high - x, own.rad, len(own.v)) - _solid_below(low - x, own.rad, len(own.v))

    whole = _Sums(
        centers=jnp.ones_like(own.x),
        moving=jnp.sign(own.mass),
        mass=own.mass,
        solid=jnp.zeros_like(own.x),
        momentum=own.mass * own.v,
        drift=own.mass * own.peculiar,
        flux=own.mass * jnp.outer(own.peculiar, own.peculiar),
        virial=own.virial,
    )
    inside = jax.tree.map(lambda term: jnp.where((own.x >= low) & (own.x < high), term, 0), whole)
    images = jnp.where(period > 0, solid_at(own.x - period) + solid_at(own.x + period), 0)
    return inside._replace(solid=solid_at(own.x) + images)


def _slab(low: Array, high: Array, rows: _Row, period: Array) -> _Sums:
    """One slab's sums, over the grains in a fixed order. A plain sum of many like terms would drift."""

    def share(k: Array | int) -> _Sums:
        own = row(rows, jnp.int32(k))
        return jax.tree.map(lambda term: jnp.where(own.present, term, 0), _share(own, low, high, period))

    def add(k: Array, totals: list[Twofold]) -> list[Twofold]:
        return [total.plus_small(term) for total, term in zip(totals, share(k))]

    totals = lax.fori_loop(1, len(rows.x), add, [exactly(term) for term in share(0)])
    return _Sums(*(total.high for total in totals))


_slabs = builtin_kernel(_slab, (0, 0, None, None))


def profile(
    state: State,
    system: System,
    axis: int = -1,
    bins: int = 20,
    bounds: ArrayLike | Sequence[float] | None = None,
) -> Profile:
    """Averages over equal slabs along one axis, such as the velocity of a flow against its height.

    Args:
        state: the grains.
        system: their `System`.
        axis: across which the slabs lie; the last by default.
        bins: how many slabs.
        bounds: (2,) where the first slab starts and the last ends, in m; by default at the box's faces.

    Returns:
        A row for each slab.
    """
    check_kinds(state, system)
    dim = len(system.periodic)
    checks.require_count("bins", bins)
    if isinstance(axis, bool) or not isinstance(axis, int | np.integer) or not -dim <= axis < dim:
        raise ValueError(f"axis is {axis!r} but must be from 0 to {dim - 1}")
    if bounds is None:
        return _profile(state, system, int(axis), int(bins), None)
    ends = in_two_parts("bounds", bounds, state.r.dtype)
    checks.require_shape("bounds", ends.high, (2,), "it is (lower, upper)")
    checks.require("bounds[1] - bounds[0]", (ends[1] - ends[0]).high, *checks.POSITIVE)
    return _profile(state, system, int(axis), int(bins), ends)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _profile(state: State, system: System, axis: int, bins: int, bounds: Twofold | None) -> Profile:
    found = survey(state, system)
    box = found.now.box
    r, v = jax.vmap(box.wrapped)(state._precise("r").astype(state.r.dtype), Twofold(state.v))
    start = box.anchor[axis] if bounds is None else bounds[0]
    height = box.length.high[axis] if bounds is None else (bounds[1] - bounds[0]).high
    edges = jnp.linspace(0, height, bins + 1, dtype=height.dtype)
    rows = _Row(
        x=(r[:, axis] - start).high,
        v=v.high,
        peculiar=peculiar_velocity(state, found),
        rad=state.rad,
        mass=moving_mass(state),
        virial=found.sums().virial,
        present=present_rows(state),
    )
    sums = _slabs(edges[:-1], edges[1:], rows, box.period[axis])
    volume = jnp.prod(box.length.high) / box.length.high[axis] * height / bins
    flux = sums.flux - ratio(sums.drift[:, :, None] * sums.drift[:, None], sums.mass[:, None, None])
    return Profile(
        position=(start + (edges[:-1] + edges[1:]) / 2).high,
        count=sums.centers.astype(jnp.int32),
        packing_fraction=sums.solid / volume,
        velocity=ratio(sums.momentum, sums.mass[:, None]),
        temperature=ratio(jnp.trace(flux, axis1=1, axis2=2), len(box.periodic) * sums.moving),
        stress=(sums.virial + flux) / volume,
    )

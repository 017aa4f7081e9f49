"""Sinks and flow meters, which tally the grains that they remove or see pass."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim.geometry.vectors import matvec, ratio, unit_or
from pallas_sim.particles.flows import regions, rows
from pallas_sim.particles.model.flows import Meter, Sink, Tally, added
from pallas_sim.particles.model.periodic_box import PeriodicBox
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import State


def _counted(tally: Tally, state: State, signs: Array) -> Tally:
    """With each row's grain added as many times as its sign says."""
    return added(tally, jnp.where(rows.leading(state), signs, 0).sum(), (signs * state.mass).sum())


def drained(state: State, tally: Tally, sink: Sink) -> tuple[State, Tally]:
    caught = sink.active & state.active & ~state.frozen & regions.contains(sink.region, state._precise("r"))
    after = rows.emptied(state, caught)
    return after, _counted(tally, state, (state.active != after.active).astype(jnp.int32))  # type: ignore[union-attr]


def heights(state: State, meter: Meter, box: PeriodicBox) -> Array:
    """(n,) of each row over the nearest image of the meter's plane."""
    offset = jax.vmap(box.offset, (0, None))(state._precise("r"), meter._precise("point"))
    return lax.stop_gradient(matvec(offset.high, unit_or(meter.normal, 0)[0]))


def read(state: State, tally: Tally, meter: Meter, now: Instant) -> Tally:
    """With the grains that have crossed since the last reading."""
    assert tally.height is not None
    height, normal = heights(state, meter, now.box), unit_or(meter.normal, 0)[0]
    signs = (height >= 0).astype(jnp.int32) - (tally.height >= 0)
    # Midway between two images of the plane the height also changes its sign, but there by a leap.
    leaps = jnp.abs(normal) * now.box.period
    counts = jnp.abs(height - tally.height) < jnp.where(leaps > 1e-3 * leaps.max(), leaps, jnp.inf).min() / 2
    if state.active is not None:
        counts &= state.active
    if meter.region is not None:
        speed = matvec(state.v, normal)
        since = jnp.minimum(ratio(height * speed, speed * speed), meter.every * now.time_step)
        back = jnp.maximum(since, 0)[:, None] * state.v
        back += (height - matvec(back, normal))[:, None] * normal[None]  # onto the plane, whatever its path
        counts &= regions.contains(meter.region, state._precise("r") - back)
    return _counted(tally, state, jnp.where(counts, signs, 0)).replace(height=height)

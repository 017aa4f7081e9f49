"""What a source does each time that it acts.

Its grains come in a fixed sequence, of which it looks at a window. The window moves on only when its first
grain has been delivered, so small grains, which find room more easily, cannot get far ahead of large ones.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import spin_cross, spin_shape
from pallas_sim.particles.flows import placing, rows, sizes
from pallas_sim.particles.flows.placing import Offer
from pallas_sim.particles.model.fields import for_grains
from pallas_sim.particles.model.flows import Source, Supply, added
from pallas_sim.particles.model.prescribed_motion import Instant
from pallas_sim.particles.model.types import State


def supplied(state: State, supply: Supply, source: Source, number: int, now: Instant) -> tuple[State, Supply]:
    """After the source, which has that `number` in the system, has delivered what is due and finds room."""
    assert supply.placed is not None
    dim, span = state.r.shape[1], source.every * now.time_step
    numbers = supply.first + jnp.arange(len(supply.placed), dtype=jnp.int32)
    start = (state.clock.seed + np.uint32(number)) * np.uint32(0x85EBCA6B) + np.uint32(2**31)
    travel = jnp.zeros(dim, span.dtype) if source.v is None else source.v * span
    offer = Offer(source.region, sizes.kinds(source, numbers, start, dim), travel)
    mass = offer.kinds.mass.sum(1)

    vacant = rows.free(state) if supply.rows is None else ~state.active[supply.rows[:, 0]]  # type: ignore[index]
    supply = _charged(supply, source, _time_left(state, source), span, vacant.sum())
    due = _due(supply, source, numbers, mass) & _is_open(state, source)
    housed = due & (jnp.cumsum(due) <= vacant.sum())
    placed, chance = placing.found(state, now, offer, housed, _key(state, number))

    state = _filled(state, source, offer, chance, _rows_for(placed, vacant, supply, len(state.r)))
    supply = _credited(supply, source, placed, due, mass)
    return state, supply.replace(lacks_rows=jnp.where(due.any(), (due & ~housed).any(), supply.lacks_rows))


def _key(state: State, number: int) -> Array:
    key = jax.random.wrap_key_data(jnp.stack([~state.clock.seed, state.clock.steps]), impl="threefry2x32")
    return jax.random.fold_in(key, number)


def _time_left(state: State, source: Source) -> Array | float:
    return np.inf if source.until is None else (source.until - state.clock.reading("time")).high


def _is_open(state: State, source: Source) -> Array:
    """At `until`, a mass rate still owes what was due by then. Other sources just stop."""
    return source.active if source.mass_rate is not None else source.active & (_time_left(state, source) >= 0)


def has_finished(state: State, supply: Supply, source: Source) -> Array:
    """Whether it will deliver no more, as things stand."""
    is_paid = supply.missing_count == 0
    done = ~_is_open(state, source) | (is_paid & (_time_left(state, source) <= 0))
    if source.total is not None:
        return done | (supply.count >= source.total)
    if source.count is not None and supply.rows is None:
        return done | ~rows.free(state).any()
    return done if source.mass_rate is None else done | (is_paid & (source.mass_rate == 0))


def _charged(
    supply: Supply, source: Source, time_left: Array | float, span: Array, vacancies: Array
) -> Supply:
    """With what falls due in the coming `span` of time."""
    if source.mass_rate is not None:
        more = jnp.where(source.active, source.mass_rate * jnp.clip(time_left, 0, span), 0)
        return supply.replace(missing_mass=supply.missing_mass + more)
    if source.count is None:
        missing = jnp.where(source.active, source.total - supply.count, supply.missing_count)
    else:
        missing = supply.missing_count + jnp.where(source.active & (time_left >= 0), source.count, 0)
        # Without a total, to run out of rows is how such a pour ends.
        missing = jnp.minimum(missing, vacancies if source.total is None else source.total - supply.count)
    return supply.replace(missing_count=jnp.maximum(missing, 0).astype(jnp.int32))


def _due(supply: Supply, source: Source, numbers: Array, mass: Array) -> Array:
    """(window,) the first of those still waiting, as many as come nearest to what is owed."""
    waiting = ~supply.placed  # type: ignore[operator]
    if source.total is not None:
        waiting &= numbers < source.total
    if source.mass_rate is None:
        return waiting & (jnp.cumsum(waiting) <= supply.missing_count)
    return waiting & (jnp.cumsum(jnp.where(waiting, mass, 0)) - mass / 2 <= supply.missing_mass)


def _rows_for(placed: Array, vacant: Array, supply: Supply, none: int) -> Array:
    """(window * k,) the rows of the spheres of those placed."""
    (first,) = jnp.nonzero(vacant, size=len(placed), fill_value=0)
    chosen = first[jnp.cumsum(placed) - 1]
    taken = chosen[:, None] if supply.rows is None else supply.rows[chosen]
    return jnp.where(placed[:, None], taken, none).ravel()


def _filled(state: State, source: Source, offer: Offer, chance: Array, where: Array) -> State:
    r, arm = placing.posed(offer, chance)
    dim, v = arm.shape[2], jnp.zeros_like(arm)
    omega = jnp.zeros(spin_shape(dim), arm.dtype) if source.omega is None else source.omega
    if source.omega is not None:
        v += jnp.vectorize(lambda arm: spin_cross(omega, arm), signature="(d)->(d)")(arm)
    if source.v is not None:
        v += source.v[None, None]
    if source.v_spread is not None:
        v += source.v_spread * ndtri(jnp.maximum(chance[:, None, placing.SPEED][..., :dim], 2**-24))
    motion = {
        "r": r,
        "v": Twofold(v.reshape(-1, dim)),
        "omega": Twofold(jnp.broadcast_to(omega, (len(where), *omega.shape))),
    }
    material = 0 if source.material is None else source.material
    fields = for_grains(None, source.fields, len(where))
    rad, mass = offer.kinds.rad.ravel(), offer.kinds.mass.ravel()
    return rows.filled(state, where, motion, fields, rad=rad, mass=mass, material=material)


def _credited(supply: Supply, source: Source, placed: Array, due: Array, mass: Array) -> Supply:
    """With those `placed` off its debt. It owes a mass or a number, and the other follows from that."""
    delivered, typical, waiting = jnp.where(placed, mass, 0).sum(), mass.mean(), due & ~placed
    supply = added(supply, placed.sum(), delivered)
    known_mass = jnp.where(waiting, mass, 0).sum()
    if source.mass_rate is None:
        missing = supply.missing_count - placed.sum()
        missing_mass = known_mass + (missing - waiting.sum()) * typical
    else:
        missing_mass = supply.missing_mass - delivered
        is_beyond_window = (due | supply.placed).all()  # type: ignore[operator]
        beyond = jnp.where(
            is_beyond_window, jnp.clip(jnp.round((missing_mass - known_mass) / typical), 0, 2**30), 0
        )
        missing = jnp.where(source.active, waiting.sum() + beyond.astype(jnp.int32), supply.missing_count)
        if source.total is not None:
            left = jnp.maximum(source.total - supply.count, 0)
            missing, missing_mass = jnp.minimum(missing, left), jnp.minimum(missing_mass, left * mass.max())
    supply = supply.replace(missing_count=missing.astype(jnp.int32), missing_mass=missing_mass)
    return _moved_on(supply, supply.placed | placed)  # type: ignore[operator]


def _moved_on(supply: Supply, placed: Array) -> Supply:
    """With the window starting at the first grain that still waits."""
    padded = jnp.concatenate([placed, jnp.zeros_like(placed)])
    shift = jnp.argmin(padded).astype(jnp.int32)
    return supply.replace(
        first=supply.first + shift, placed=jax.lax.dynamic_slice(padded, (shift,), placed.shape)
    )

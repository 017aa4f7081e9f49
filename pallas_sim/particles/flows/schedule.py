"""When sources, sinks and meters act: at the steps whose numbers are multiples of their `every`.

So it makes no difference how a run is cut into calls. Meters are read after such a step. Sinks and then
sources act before the next, so a state's accounts always agree with its grains.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.loops import rarely
from pallas_sim.particles.flows import meters, sources
from pallas_sim.particles.model.flows import Flow
from pallas_sim.particles.model.prescribed_motion import instant_of
from pallas_sim.particles.model.types import State, System


def flows_of(system: System) -> tuple[Flow, ...]:
    return (*(system.sources or ()), *(system.sinks or ()), *(system.meters or ()))


def _phase(state: State, flow: Any) -> Array:
    return (state.clock.steps % np.uint32(flow.every)).astype(jnp.int32)


def steps_to_next(state: State, system: System) -> Array:
    """Until anything is due again."""
    return functools.reduce(jnp.minimum, [x.every - _phase(state, x) for x in flows_of(system)])  # type: ignore[attr-defined]


def _with(accounts: Any, k: int, account: Any) -> tuple[Any, ...]:
    return (*accounts[:k], account, *accounts[k + 1 :])


def _drained(k: int, state: State, system: System) -> State:
    assert state.sinks and system.sinks
    after, tally = meters.drained(state, state.sinks[k], system.sinks[k]._cast(state.r.dtype))
    return after.replace(sinks=_with(state.sinks, k, tally))


def _supplied(k: int, state: State, system: System) -> State:
    assert state.sources and system.sources
    source = system.sources[k]
    given = source.fields or {}
    fields = {
        name: jnp.broadcast_to(given.get(name, x), x.shape) for name, x in (system.fields or {}).items()
    }
    source = source.replace(fields=fields or None)._cast(state.r.dtype)
    after, supply = sources.supplied(state, state.sources[k], source, k, instant_of(state, system))
    return sighted(
        after.replace(sources=_with(state.sources, k, supply)), system, after.active != state.active
    )


def sighted(state: State, system: System, where: Array | bool = True) -> State:
    """With the meters knowing where these rows now are, so that a new grain does not seem to have crossed."""
    if not (state.meters and system.meters):
        return state
    box, tallies = instant_of(state, system).box, []
    for tally, meter in zip(state.meters, system.meters):
        height = meters.heights(state, meter._cast(state.r.dtype), box)
        tallies.append(tally.replace(height=jnp.where(where, height, tally.height)))  # type: ignore[arg-type]
    return state.replace(meters=tuple(tallies))


def metered(state: State, system: System) -> State:
    """With all meters read."""
    now, pairs = instant_of(state, system), zip(state.meters or (), system.meters or ())
    tallies = tuple(meters.read(state, tally, meter._cast(state.r.dtype), now) for tally, meter in pairs)
    return state.replace(meters=tallies or None)


def around(run: Callable[[State], State], state: State, system: System, moves: Array | bool = True) -> State:
    """`run`, which takes `steps_to_next` at most, with what is due before and after it if it `moves`."""
    for k, sink in enumerate(system.sinks or ()):
        state = rarely(moves & (_phase(state, sink) == 0), functools.partial(_drained, k), state, system)
    for k, (source, supply) in enumerate(zip(system.sources or (), state.sources or ())):
        has_work = (supply.missing_count > 0) | ~sources.has_finished(state, supply, source)
        is_due = moves & (_phase(state, source) == 0) & has_work
        state = rarely(is_due, functools.partial(_supplied, k), state, system)
    state = run(state)
    if not system.meters:
        return state
    is_due = jnp.stack([_phase(state, flow) == 0 for flow in flows_of(system)]).any()
    return rarely(moves & is_due, metered, state, system)

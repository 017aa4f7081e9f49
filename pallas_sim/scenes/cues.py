"""The step and the frames of a scene that has stages. Stages that differ only in numbers compile once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_sim import particles
from pallas_sim.particles import State, System
from pallas_sim.particles.model.flows import EVERY
from pallas_sim.pytree import Struct, static
from pallas_sim.running.plan import repeats, sees_system
from pallas_sim.scenes.endings import Ending
from pallas_sim.scenes.outputs import MEASURES


class Cue(Struct):
    """All that compiled code needs to know of a stage."""

    system: System
    stage: Array  # () its number
    began: Array  # () uint32, at that step
    endings: tuple[Ending | None, ...] = static()  # of every stage
    measures: tuple[str, ...] = static()


@jax.jit
def is_met(state: State, cue: Cue) -> Array:
    """The stage's condition. It is looked at only at fixed steps, however the run is cut up."""
    elapsed = state.clock.steps - cue.began
    endings = {k: ending for k, ending in enumerate(cue.endings) if ending}
    tests = [lambda *_: jnp.zeros((), bool), *(ending.test for ending in endings.values())]
    own = sum(place * (cue.stage == k) for place, k in enumerate(endings, 1))
    is_due = (state.clock.steps % EVERY == 0) & (elapsed > 0)
    return lax.switch(jnp.where(is_due, own, 0), tests, state, cue.system, elapsed)


@repeats
def step(state: State, cue: Cue, n: Array | int = 1) -> State:
    """`particles.step`, which goes no further once the condition is met."""

    def stretch(carry: tuple[State, Array]) -> tuple[State, Array]:
        state, left = carry
        length = jnp.minimum(left, EVERY - (state.clock.steps % EVERY).astype(jnp.int32))
        return particles.step(state, cue.system, length), left - length

    if not any(cue.endings):
        return particles.step(state, cue.system, n)
    return lax.while_loop(lambda x: (x[1] > 0) & ~is_met(x[0], cue), stretch, (state, jnp.int32(n)))[0]


@sees_system
def record(state: State, cue: Cue) -> Any:
    """As `Scene.record`."""
    return state._frame(), {name: MEASURES[name](state, cue.system) for name in cue.measures}

"""Sources and sinks: grains that come and go while a scene runs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import checks, particles
from pallas_sim.geometry.digits import in_two_parts
from pallas_sim.particles import State, System
from pallas_sim.running import repeats
from pallas_sim.scenes.grains import GRAIN_KEYS, REGION_KEYS, Grains, described, region, sampled_radii
from pallas_sim.scenes.sections import Section

SOURCE_KEYS = (*REGION_KEYS, *GRAIN_KEYS, "count", "every", "interval", "until")
SINK_KEYS = (*REGION_KEYS, "inside", "every", "interval")
_KINDS = 1000  # of grain that stand for a source's size distribution
_MOST_OFFERED = 10**5  # each is tested against all that are there

Flow = tuple[int, Callable[[State, System], State]]  # steps from one time to the next, and what happens then


@dataclasses.dataclass(frozen=True, eq=False)
class Source:
    """Offers `count` grains at random places in a region. Those that find room and an empty row stay."""

    number: int
    count: int
    anchor: np.ndarray
    length: np.ndarray
    kinds: Grains
    v_spread: float
    until: float

    @classmethod
    def of(cls, section: Section, system: System, seed: int) -> "Source":
        number, (anchor, length) = section.index or 0, region(section, system)
        with section.blamed():
            rad = sampled_radii(section, _KINDS, len(system.periodic), np.random.default_rng([seed, number]))
            kinds = described(section, rad, system, {})
        if (length < 2 * rad.max() * (1 - 1e-6)).any():
            raise section.bad(
                "box_length", f"the region is narrower than a grain, {2 * rad.max():g}; enlarge it"
            )
        count, until = section.count("count", most=_MOST_OFFERED), section.positive("until", np.inf)
        return cls(number, count, anchor, length, kinds, section.positive("v_spread", 0), until)

    def __call__(self, state: State, system: System) -> State:
        key = jax.random.wrap_key_data(jnp.stack([~state.clock.seed, state.clock.steps]), impl="threefry2x32")
        keys = jax.random.split(jax.random.fold_in(key, self.number), 3)
        shape = self.count, len(self.anchor)
        chosen = jax.random.randint(keys[0], shape[:1], 0, _KINDS)
        new = {name: jnp.asarray(values)[chosen] for name, values in self.kinds.items()}
        margin = new["rad"][:, None]
        place = margin + (self.length[None] - 2 * margin) * jax.random.uniform(keys[1], shape)
        r: Any = in_two_parts("box_anchor", self.anchor[None], place.dtype) + place
        new["v"] += self.v_spread * jax.random.normal(keys[2], shape)
        if state.material is None:
            del new["material"]
        after, _ = particles.insert(state, system, r, **new, where=state.time <= self.until)
        return after.replace(unplaced=state.unplaced)  # to run out of rows is how a pour ends


def _sink(section: Section, system: System) -> Callable[[State, System], State]:
    (anchor, length), inside = region(section, system), section.flag("inside", True)
    if inside and not any(key in section for key in REGION_KEYS):
        raise section.bad("", "this sink would empty the whole box; give its region, or `inside = false`")

    def drain(state: State, system: System) -> State:
        r = state._precise("r")
        lower, upper = (in_two_parts("box_anchor", x[None], state.r.dtype) for x in (anchor, anchor + length))
        within = (((r - lower).high >= 0) & ((r - upper).high <= 0)).all(1)
        return particles.remove(state, (within == inside) & ~state.frozen)

    return drain


def flows_of(scene: Section, sources: Sequence[Source], system: System) -> list[Flow]:
    """Sinks come first, since they make room."""
    dt = float(system.dt)
    flows = [(s.steps("every", "interval", dt, 100), _sink(s, system)) for s in scene.tables("sinks")]
    return flows + [
        (s.steps("every", "interval", dt), pour) for s, pour in zip(scene.tables("sources"), sources)
    ]


def stepper(flows: Sequence[Flow]) -> Callable[..., State]:
    """`particles.step`, with each flow before every step whose number is a multiple of its interval."""
    if not flows:
        return particles.step

    @jax.jit
    def run(state: State, system: System, n: Array) -> State:
        def stretch(carry: tuple[State, Array]) -> tuple[State, Array]:
            state, left = carry
            length = left
            for every, flow in flows:
                phase = (state.clock.steps % every).astype(jnp.int32)
                state = lax.cond(phase == 0, flow, lambda state, _: state, state, system)
                length = jnp.minimum(length, every - phase)
            return particles.step(state, system, length), left - length

        return lax.while_loop(lambda carry: carry[1] > 0, stretch, (state, n))[0]

    @repeats
    def step(state: State, system: System, n: Array | int = 1) -> State:
        checks.require_steps("n", n)
        return run(state, system, jnp.int32(n))

    return step

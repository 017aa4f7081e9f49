"""The empty rows that a system's sources need, and the accounts that a new state opens for its flows."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim import checks
from pallas_sim.particles.flows import regions, schedule, sizes
from pallas_sim.particles.model.flows import Source, Supply, Tally
from pallas_sim.particles.model.types import State, System

_DENSEST = {2: 0.9, 3: 0.7}  # packing fractions that a heap of mixed sizes stays below
_MOST_GUESSED = 10**6  # rows for a source without an end, which only the box's size limits
_LEAST_WINDOW, _MOST_WINDOW = 128, 2**15


def _sample(source: Source, system: System) -> sizes.Kinds | None:
    """None under jit."""
    kinds = sizes.sample(source, len(system.periodic))
    return None if checks.is_traced(kinds) else jax.tree.map(lambda x: np.asarray(x, float), kinds)


def to_come(source: Source, system: System, duration: float = np.inf) -> float:
    """How many grains or clumps a source delivers at most in that time; infinite if that is not known."""
    if checks.is_traced(source.total):
        return np.inf
    most = np.inf if source.total is None else float(source.total)
    if checks.is_traced(source.mass_rate, source.count, source.until, system.dt):
        return most
    span = source.every * float(system.dt)
    duration = min(duration + span, np.inf if source.until is None else float(source.until))
    if source.count is not None:
        return min(most, float(source.count) * np.floor(duration / span * (1 + 1e-6) + 1))
    if source.mass_rate is None or (kinds := _sample(source, system)) is None:
        return most
    mass = kinds.mass.sum(1)
    is_even = source.rad is None or source.density is None
    mean = mass[0] if is_even else float(source.density) * sizes.mean_volume(source, len(system.periodic))
    # The sequence is behind its mean by a few of the heaviest grains at most.
    asked = float(source.mass_rate) * duration if source.mass_rate else 0
    return min(most, float(np.ceil((1.005 * asked + 4 * mass.max()) / mean)))


def _filling_box(source: Source, system: System) -> float:
    """How many of its grains or clumps the system's box can hold."""
    if (kinds := _sample(source, system)) is None or checks.is_traced(system.box_length):
        return np.inf
    dim = len(system.periodic)
    volume = sizes.sphere_volume(kinds.rad, dim).max(1).mean()
    return np.ceil(_DENSEST[dim] * np.prod(np.asarray(system.box_length, float)) / volume)


def _needed(source: Source, system: System) -> float:
    """How many of its grains or clumps can be there at once."""
    most = to_come(source, system)
    if not system.sinks and most < np.inf:
        return most
    filling = _filling_box(source, system)
    return min(most, filling if filling * source._members <= _MOST_GUESSED else np.inf)


def _shared(system: System, spare: int | None) -> np.ndarray:
    """The rows for each source: what it needs, or its share of `spare`."""
    rows = np.array([source._members * _needed(source, system) for source in system.sources or ()])
    if spare is not None:
        rows = np.minimum(rows, spare)
        return rows * min(1, spare / max(rows.sum(), 1))
    if not np.isfinite(rows).all():
        raise ValueError(
            f"spare cannot be worked out for sources[{np.isinf(rows).argmax()}], which has no end or is "
            "traced; give it a `total` or an `until`, or give `spare`, the most grains there at once"
        )
    return rows


def planned(system: System, spare: int | None, count: int) -> tuple[int | None, list[np.ndarray]]:
    """How many empty rows are to follow `count` grains, and those (clumps, k) that each source keeps."""
    members = np.array([source._members for source in system.sources or ()], int)
    if (members == 1).all() and (spare is not None or not (system.sources or system.sinks)):
        return spare, [np.zeros((0, 1), int)] * len(members)
    rows = _shared(system, spare)
    clumps = np.where(members > 1, np.maximum(rows // members, 1), 0).astype(int)
    spare = max(int(rows.sum()) if spare is None else spare, int(clumps @ members))
    ends = count + spare - np.cumsum(clumps * members)
    return spare, [first + np.arange(n * k).reshape(n, k) for first, n, k in zip(ends, clumps, members)]


def radii(system: System, count: int) -> Any:
    """For empty rows, whose sizes choose the neighbour list's skin and cells: those of the grains to come."""
    dim = len(system.periodic)
    every = jnp.concatenate([sizes.sample(source, dim).rad.ravel() for source in system.sources or ()])
    return jax.lax.stop_gradient(every[np.linspace(0, len(every) - 1, count).astype(int)])


def _window(source: Source, system: System) -> int:
    """How many grains it looks at each time: several times what is due, or else what fills its region."""
    kinds = _sample(source, system)
    if kinds is None or checks.is_traced(source.region, source.mass_rate, source.count, system.dt):
        return 8 * _LEAST_WINDOW
    volume = sizes.sphere_volume(kinds.rad, len(system.periodic)).max(1).mean()
    span, speed = source.every * float(system.dt), checks.known(0 if source.v is None else source.v)
    thickness = 2 * kinds.rad.max() + span * np.linalg.norm(0 if speed is None else speed)
    wanted = 0.4 * regions.volume(source.region, thickness) / volume
    if source.mass_rate is not None:
        wanted = min(wanted, 4 * float(source.mass_rate) * span / kinds.mass.sum(1).mean())
    if source.count is not None:
        wanted = min(wanted, 2 * int(source.count))
    wanted = min(wanted, to_come(source, system), _MOST_WINDOW)
    return int(2 ** np.ceil(np.log2(max(wanted, _LEAST_WINDOW))))  # so that scenes share kernels


def with_accounts(state: State, system: System, kept: list[np.ndarray]) -> State:
    """With nothing delivered, removed or counted so far. `kept` is as `planned` gives it."""
    if not schedule.flows_of(system):
        return state
    none, zero = jnp.int32(0), jnp.zeros((), state.r.dtype)
    supplies = [
        Supply(
            count=none,
            mass=zero,
            missing_count=none,
            missing_mass=zero,
            lacks_rows=jnp.zeros((), bool),
            first=none,
            placed=jnp.zeros(_window(source, system), bool),
            rows=jnp.asarray(rows, jnp.int32) if len(rows) else None,
        )._completed()
        for source, rows in zip(system.sources or (), kept)
    ]
    tally = Tally(count=none, mass=zero)._completed()
    state = state.replace(
        sources=tuple(supplies) or None,
        sinks=system.sinks and (tally,) * len(system.sinks),
        meters=system.meters and (tally.replace(height=jnp.zeros_like(state.rad)),) * len(system.meters),
    )
    return _sighted(state, system) if system.meters else state


_sighted = jax.jit(schedule.sighted)

"""Whether float32 in two parts is enough for a scene. All of this runs on the host."""

import warnings

import jax
import numpy as np

from pallas_sim import checks
from pallas_sim.particles.model.prescribed_motion import PRESSING_STEPS
from pallas_sim.particles.model.types import State, System
from pallas_sim.particles.neighbors import validity
from pallas_sim.particles.setup.timestep import impact_speed

_RESOLUTION = 2.0**-48  # of a coordinate in two parts, over its size
_LEAST_TRAVEL = 100  # such units in one step, so that a speed is followed to 1%
_FINEST_OVERLAP = 1e-6  # of a radius: what walls must resolve
_PLACES = ("point", "pivot", "lower", "upper", "vertices", "radius", "end_radius")  # a wall's lengths
_MOST_SPREAD = 500  # of the radii, as a tile grows with the largest
_COARSE_START = 1e-4  # of a radius: positions that are rounded by less are let pass
_FLOAT64 = "work in float64, with jax.config.update('jax_enable_x64', True) or `float64 = true` under [run]"
_CURE = f"put the origin nearer to the grains, or {_FLOAT64}"


def warn_of_lost_digits(state: State, system: System, came_rounded: bool) -> None:
    """`came_rounded` says that the positions were given in float32."""
    if state.r.dtype != np.float32 or not len(state.r) or checks.is_traced(state, system):
        return
    if problem := _problem(state, system) or (came_rounded and _rounded_contacts(state, system)):
        warnings.warn(problem, stacklevel=3)


def _rounded_contacts(state: State, system: System) -> str | None:
    """Whether the rounding of positions is more than the overlaps that the grains' weight and speed make."""
    r, v, a, rad = (np.asarray(x) for x in (state.r, state.v, state.a, state.rad))
    gravity, pressing = np.asarray(system.gravity), PRESSING_STEPS * float(system.dt)
    is_pushed = (a != gravity).any(1) & (a != 0).any(1)
    rounding = np.spacing(np.abs(r[is_pushed]).max(initial=0))
    overlap = np.abs(v).max() * pressing + np.abs(gravity).max() * pressing**2
    if rounding <= max(overlap, _COARSE_START * rad.min()):
        return None
    return (
        f"r was given in float32, which rounds these positions to {rounding:.2g}, so grains that touch will "
        "start with wrong overlaps and jump apart; give r as a NumPy float64 array, such as "
        "particles.positions(state) in place of state.r"
    )


def _farthest(state: State, system: System) -> float:
    """The largest coordinate that a grain has, or that wrapping or `insert` is likely to give one."""
    r = np.asarray(state.r, float)[slice(None) if state.active is None else np.asarray(state.active)]
    anchor, length = np.asarray(system.box_anchor, float), np.asarray(system.box_length, float)
    corners = np.stack([anchor, anchor + length])
    return float(np.abs(np.concatenate([r, corners * system.periodic if len(r) else corners])).max())


def _problem(state: State, system: System) -> str | None:
    assert state.neighbors is not None
    far, rad = _farthest(state, system), float(np.mean(np.asarray(state.rad, float)))
    skin = max(float(state.neighbors.skin), 2 * validity.SKIN * rad)
    if validity.rounding(np.float32(far)) > validity.ROUNDING_SHARE * skin:
        return (
            f"this scene reaches {far:.3g} from the origin, or {far / (2 * rad):.2g} grain diameters, where "
            f"float32 is too coarse for the neighbour search, so contacts may be found late; {_CURE}"
        )
    if (spread := float(np.max(np.asarray(state.rad)) / np.min(np.asarray(state.rad)))) > _MOST_SPREAD:
        return (
            f"the largest grain is {spread:.2g} times the smallest, whose overlaps float32 then resolves to "
            f"only {spread * 1e-8:.1g} of its size; make the large one a wall, or {_FLOAT64}"
        )
    travel = impact_speed(state, system) * float(system.dt)
    if 0 < travel < _LEAST_TRAVEL * _RESOLUTION * far:
        return (
            f"the fastest grains close in by {travel:.2g} in a step, and at {far:.3g} from the origin "
            f"float32 resolves only {_RESOLUTION * far:.2g}, so their motion will be wrong by more than 1%; "
            f"{_CURE}"
        )
    for k, wall in enumerate(system.walls):
        places = jax.tree.leaves([x for name, x in wall._numbers().items() if name in _PLACES])
        if (
            reach := max(float(np.abs(np.asarray(x)).max()) for x in places)
        ) * _RESOLUTION > _FINEST_OVERLAP * rad:
            return f"walls[{k}] reaches {reach:.3g} from the origin, too far to resolve overlaps; {_CURE}"
    return None

"""The angles by which a bulk material is calibrated: that of a bed in a turning drum, and that of a heap."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim import checks
from pallas_sim.geometry.digits import in_two_parts
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.vectors import root
from pallas_sim.geometry.walls.shapes import Cylinder
from pallas_sim.particles.integrate.consistency import check_one_world
from pallas_sim.particles.measurement.measure import moving_mass
from pallas_sim.particles.model.prescribed_motion import instant_of
from pallas_sim.particles.model.types import State, System

# Half of a heap's volume lies within this share of its half width.
_MEDIAN_OF_CONE, _MEDIAN_OF_RIDGE = 0.5, 1 - 0.5**0.5
_FLANK = 0.1, 0.9  # of the half width: the tip is rounded, and the foot trails off


def _upwards(what: str, state: State, system: System) -> Array:
    check_one_world(what, state, system)
    checks.require_direction("gravity", system.gravity, f"down, for {what} to have a level to measure from")
    return (-system.gravity / jnp.linalg.norm(system.gravity)).astype(state.r.dtype)


def _drum_of(system: System, wall: int | None) -> int:
    turning = [k for k, x in enumerate(system.walls) if x.omega is not None]
    hollow = [k for k, x in enumerate(system.walls) if isinstance(x, Cylinder) and x.inside]
    if wall is None and (turning or hollow):
        return ([k for k in hollow if k in turning] or turning or hollow)[0]
    if wall not in turning + hollow:
        which = "the system has no drum" if wall is None else f"walls[{wall!r}] is not a drum"
        raise ValueError(f"{which}; that is a Cylinder with the grains inside, or any wall with an omega")
    return int(wall)  # type: ignore[arg-type]


def drum_angle(state: State, system: System, wall: int | None = None) -> Array:
    """The dynamic angle of repose: how far a drum has carried its bed's centre of mass from the bottom.

    That is the slope of the bed's surface if it is flat, and a mean slope if it is S-shaped. It swings with
    every avalanche, so average it over a turn or more.

    Args:
        state: the grains, or a frame. Frozen ones do not count.
        system: their `System`, with gravity.
        wall: the drum's index in `system.walls`; by default the first wall that turns, or else the first
            `Cylinder`. Its pivot must lie on its axis.

    Returns:
        The angle in rad, positive in the direction of turning.
    """
    up, index = _upwards("drum_angle", state, system), _drum_of(system, wall)
    drum, walls = system.walls[index], instant_of(state, system).walls
    assert walls is not None
    arms = (state._precise("r").astype(up.dtype) - walls.pivot[index][None]).high
    center = (moving_mass(state)[:, None] * arms).sum(0)
    if len(up) == 2:
        up, center = jnp.pad(up, (0, 1)), jnp.pad(center, (0, 1))
    axis = jnp.array([0.0, 0.0, 1.0]) if getattr(drum, "axis", None) is None else drum.axis  # type: ignore[attr-defined]
    if drum.omega is not None:
        turning = drum.omega * axis if drum.omega.ndim == 0 else drum.omega
        axis = jnp.where(turning.any(), turning, axis)
    axis = (axis / jnp.linalg.norm(axis)).astype(up.dtype)
    down = (up @ axis) * axis - up
    return jnp.arctan2(jnp.cross(down, center) @ axis, down @ center)


def _median(x: Array, weights: Array) -> Array:
    order = jnp.argsort(x)
    below = jnp.cumsum(weights[order])
    return x[order[jnp.argmax(below >= below[-1] / 2)]]


def _ridge(system: System, up: Array, along: int | None) -> Array:
    """The unit vector along a ridge in 3D, or zero."""
    if along is not None:
        if len(up) == 2 or isinstance(along, bool) or along not in range(3):
            raise ValueError(f"along is {along!r} but must be the axis 0, 1 or 2 of a scene in 3D")
        return jnp.eye(3, dtype=up.dtype)[along]
    wraps = np.array(system.periodic) & (jnp.abs(up) < 0.5)
    return (wraps & (wraps.sum() == 1) & (len(up) == 3)).astype(up.dtype)


class _Heap(NamedTuple):
    """Its grains, seen from its axis or its middle plane."""

    volume: Array  # (n,) in any unit; zero for a grain that does not count
    height: Array  # (n,)
    distance: Array  # (n,)
    is_ridge: Array

    def mean(self, x: Array, weights: Array | float = 1.0) -> Array:
        return (self.volume * weights * x).sum() / (self.volume * weights).sum()


def _slope_of_flank(heap: _Heap) -> Array:
    """The grains under a point of the surface lie half as high as it does, on average."""
    share = jnp.where(heap.is_ridge, _MEDIAN_OF_RIDGE, _MEDIAN_OF_CONE)
    place = heap.distance * share / _median(heap.distance, heap.volume)
    weights = jnp.maximum((place - _FLANK[0]) * (_FLANK[1] - place), 0)
    out, up = (x - heap.mean(x, weights) for x in (heap.distance, heap.height))
    return -2 * heap.mean(out * up, weights) / heap.mean(out * out, weights)


def _slope_of_whole(heap: _Heap, rad: Array) -> Array:
    """A ridge has its mean at 1/3 of its height and half width, and a cone at 1/4 and 1/2."""
    base = jnp.min(heap.height - rad, where=heap.volume > 0, initial=np.inf)
    return jnp.where(heap.is_ridge, 1, 2) * heap.mean(heap.height - base) / heap.mean(heap.distance)


def heap_angle(
    state: State,
    system: System,
    *,
    fit: str = "flank",
    apex: ArrayLike | None = None,
    along: int | None = None,
    where: ArrayLike = True,
) -> Array:
    """The angle of repose of a heap on a level base.

    Args:
        state: the grains, or a frame. Frozen ones do not count.
        system: their `System`, with gravity.
        fit: "flank" gives the slope between the rounded tip and the foot, and ignores strays. "whole" gives
            that of the cone or ridge whose grains have the same mean height and mean distance from the
            middle. It varies less from heap to heap, but a trailing foot and grains that roll away lower it.
        apex: (dim,) any point above or below the tip, in m; by default the middle of the grains. Give it
            for a slope that leans against a wall.
        along: in 3D, the axis along which the heap is a ridge, as it is between two plates. By default it is
            a ridge if one level axis is periodic, and otherwise a cone.
        where: (n,) false for grains to leave out, such as those that have fallen off a pedestal.

    Returns:
        The angle in rad; NaN if there are no grains.
    """
    up = _upwards("heap_angle", state, system)
    if fit not in ("flank", "whole"):
        raise ValueError(f"fit is {fit!r} but must be 'flank' or 'whole'")
    chosen = checks.numbers("where", where, bool)
    checks.require_shape("where", chosen, state.rad.shape * chosen.ndim, "it has a flag for each grain")
    volume = jnp.where(chosen & (moving_mass(state) > 0), (state.rad / state.rad.max()) ** len(up), 0)

    position, ridge = state._precise("r").astype(up.dtype), _ridge(system, up, along)
    origin = position[jnp.argmax(volume)] if apex is None else _checked_apex(apex, up)
    r = jnp.where(volume[:, None] > 0, (position - origin[None]).high, 0)
    level = r - _part_along(r, up) - _part_along(r, ridge)
    if apex is None:
        level -= jnp.stack([_median(x, volume) for x in level.T])[None]
    heap = _Heap(
        volume=volume,
        height=(r * up[None]).sum(1),
        distance=root((level * level).sum(1)),
        is_ridge=ridge.any() | (len(up) == 2),
    )
    return jnp.arctan(_slope_of_flank(heap) if fit == "flank" else _slope_of_whole(heap, state.rad))


def _part_along(r: Array, direction: Array) -> Array:
    """The part of each vector that lies along a unit vector."""
    return (r * direction[None]).sum(1, keepdims=True) * direction[None]


def _checked_apex(apex: ArrayLike, up: Array) -> Twofold:
    point = in_two_parts("apex", apex, up.dtype)
    checks.require_shape("apex", point.high, up.shape, "it is a point above or below the heap's tip")
    return point

"""Making a system and a state from what a user gives."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.particles import checks, geometry, neighbors
from pallas_sim.particles.forces import has_history
from pallas_sim.particles.laws import Hertz, Hooke
from pallas_sim.particles.stepping import check_system_shapes, step
from pallas_sim.particles.types import Plane, State, System, as_system_fields, with_margin

_CAPACITY = {2: 10, 3: 16}  # neighbours of a grain in a dense packing of similar sizes, and a margin
_POSITIVE = (lambda x: x > 0, "positive")
_NOT_NEGATIVE = (lambda x: x >= 0, "zero or more")
_LAW_RANGES = {
    "kn": _POSITIVE,
    "young": _POSITIVE,
    "poisson": (lambda x: (x > -1) & (x <= 0.5), "above -1 and at most 0.5"),
    "restitution": (lambda x: (x > 0) & (x <= 1), "above 0 and at most 1"),
}


def make_system(
    dt: ArrayLike,
    box_anchor: Any,
    box_length: Any,
    law: Any,
    periodic: bool | Sequence[bool] = True,
    gravity: Any = None,
    walls: Sequence[Plane] = (),
    search: str = "auto",
    *,
    skin: ArrayLike | None = None,
) -> System:
    """A 2D or 3D system, by the length of `box_length`.

    Args:
        dt: the time step.
        box_anchor, box_length: the box's lowest corner and its sides. Grains may leave it along open axes.
        law: `Hooke`, `Hertz` or a `Law` of your own.
        periodic: for all axes, or one flag for each.
        gravity: an acceleration vector.
        walls: `Plane`s, of the same material as the grains.
        search: "cells", "sap" (sweep and prune), "all_pairs" or "auto". All find the same neighbours.
        skin: the gap within which grains are listed as neighbours; by default 0.15 mean diameters.
    """
    box_length = _numbers("box_length", box_length, float)
    if np.shape(box_length) not in ((2,), (3,)):
        raise ValueError(
            f"box_length has shape {np.shape(box_length)}; give one side for each of 2 or 3 axes"
        )
    if not callable(law) or isinstance(law, type):
        raise TypeError(
            f"law is {law!r}; give Hooke(kn=...), Hertz(young=..., poisson=...) or Law(function, params)"
        )
    walls = (walls,) if isinstance(walls, Plane) else tuple(walls)
    if not all(isinstance(wall, Plane) for wall in walls):
        raise TypeError("walls must be a sequence of particles.Plane(point=..., normal=...)")
    given = {"dt": dt, "box_anchor": box_anchor, "box_length": box_length, "gravity": gravity, "skin": skin}
    given |= {"law": law, "walls": walls, "periodic": periodic, "search": search}
    system = System(**as_system_fields(given, len(box_length)))
    check_system_shapes(system, len(box_length))
    _check_system_values(system)
    has_history(system)
    return system


def _check_system_values(system: System) -> None:
    for path, leaf in jax.tree.leaves_with_path(system):
        checks.require(jax.tree_util.keystr(path).lstrip("."), leaf)
    checks.require("dt", system.dt, *_POSITIVE)
    checks.require("box_length", system.box_length, *_POSITIVE)
    if system.skin is not None:
        checks.require("skin", system.skin, *_NOT_NEGATIVE)
    for k, wall in enumerate(system.walls):
        if (normal := checks.known(wall.normal)) is not None and not normal.any():
            raise ValueError(f"walls[{k}].normal is zero; it must point from the wall towards the grains")
    if isinstance(system.law, Hooke | Hertz):
        for name, value in vars(system.law).items():
            if value is not None:
                checks.require(f"law.{name}", value, *_LAW_RANGES.get(name, _NOT_NEGATIVE))
    if isinstance(system.law, Hooke) and system.law.restitution is not None:
        checks.require(
            "law.gamma_n", system.law.gamma_n, lambda x: x == 0, "left out when restitution is given"
        )


def make_state(
    system: System,
    r: Any,
    rad: Any,
    mass: Any,
    v: Any = None,
    omega: Any = None,
    frozen: Any = None,
    *,
    capacity: int | None = None,
) -> State:
    """Grains in `system`, with their neighbours found and their accelerations evaluated.

    Args:
        r, v: positions and velocities, (n, d).
        rad, mass: (n,), or one number for all.
        omega: angular velocities, (n, 3), or (n,) in 2D.
        frozen: (n,) booleans. A frozen grain stays at rest, whatever velocity it is given.
        capacity: room for neighbours per grain; by default enough for this scene and for a dense packing.
    """
    if not isinstance(system, System):
        raise TypeError(f"make_state takes the System first, not {type(system).__name__}")
    grains = _grains(system, r=r, rad=rad, mass=mass, v=v, omega=omega, frozen=frozen)
    if capacity is not None and not (isinstance(capacity, int | np.integer) and capacity > 0):
        raise ValueError(f"capacity is {capacity!r} but must be a positive whole number")
    state = _started(grains, system, capacity or _CAPACITY[len(system.periodic)])
    ((_, _, room, needed),) = state._buffers()
    if checks.known(needed) is None or int(needed) <= room:
        return state
    if capacity:
        raise ValueError(
            f"capacity is {capacity} but a grain already has {needed} neighbours; raise it or leave it out"
        )
    return _started(grains, system, with_margin(int(needed)))


def _started(grains: dict[str, Array], system: System, capacity: int) -> State:
    r, omega = grains["r"], grains["omega"]
    known = neighbors.empty(r, int(max(1, min(capacity, len(r) - 1))), len(system.walls), has_history(system))
    labels, stale = jnp.arange(len(r), dtype=jnp.int32), jnp.ones((), bool)
    state = State(
        **grains, a=jnp.zeros_like(r), alpha=jnp.zeros_like(omega), ID=labels, stale=stale, neighbors=known
    )
    # Positions stay as given. The state stays stale, so that the first step may come with another system.
    return step(state, system, 0).replace(r=r)


def _numbers(name: str, value: Any, dtype: Any) -> Array:
    try:
        with np.errstate(over="ignore"):
            return jnp.asarray(value, dtype)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from None


def _grains(system: System, **given: Any) -> dict[str, Array]:
    dim, r = len(system.periodic), _numbers("r", given["r"], float)
    if r.ndim != 2 or r.shape[1] != dim:
        raise ValueError(
            f"r has shape {r.shape} but must have shape (n, {dim}), because the system is {dim}D"
        )
    count = len(r)
    items = {"r": (dim,), "v": (dim,), "omega": (3,) if dim == 3 else (), "rad": (), "mass": (), "frozen": ()}
    grains = {}
    for name, item in items.items():
        missing = given[name] is None and name in ("v", "omega", "frozen")
        value = jnp.zeros((count, *item)) if missing else _numbers(name, given[name], float)
        if not item and value.shape in ((), (count, 1)):
            value = jnp.broadcast_to(value.reshape(-1), (count,))
        checks.require_shape(name, value, (count, *item), f"r holds {count} grains in {dim}D")
        checks.require(name, value, *(_POSITIVE if name in ("rad", "mass") else ()))
        grains[name] = value
    checks.require(
        "frozen", grains["frozen"], lambda x: (x == 0) | (x == 1), "True or False, such as kind == 2"
    )
    if problem := checks.box_too_small(geometry.period(system), grains["rad"]):
        raise ValueError(problem)
    return grains | {"frozen": grains["frozen"] != 0}

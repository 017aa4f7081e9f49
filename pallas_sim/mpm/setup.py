"""Making systems and states."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim import checks
from pallas_sim.geometry.digits import in_two_parts
from pallas_sim.geometry.quaternions import UPRIGHT
from pallas_sim.geometry.twofold import exactly
from pallas_sim.geometry.walls import validation
from pallas_sim.geometry.walls.schedules import travel_size
from pallas_sim.geometry.walls.shapes import Wall
from pallas_sim.geometry.walls.tables import Pose
from pallas_sim.mpm import measure
from pallas_sim.mpm.grid import BORDER, Room
from pallas_sim.mpm.types import Clock, State, System, as_fields, check_system, period_in_cells

Numbers = ArrayLike | Sequence[Any]

_LEAST_NODES = {2: 2**14, 3: 2**15}
_LEAST_SPAN = {2: 4096, 3: 256}


def make_system(
    dt: ArrayLike,
    box_anchor: Numbers,
    box_length: Numbers,
    cell: ArrayLike,
    material: Any,
    gravity: Numbers | None = None,
    walls: Sequence[Wall] = (),
    sticky: bool | Sequence[bool] = False,
    *,
    wall_friction: Numbers = 0.0,
    periodic: bool | Sequence[bool] = False,
) -> System:
    """A continuum in 2D or 3D, by the length of `box_length`. Any consistent units will do in place of SI.

    Args:
        dt: the time step, in s. `suggest_dt` advises one.
        box_anchor: (dim,) the grid's lowest corner, in m. A node lies there.
        box_length: (dim,) its sides, in m. They are not walls. Empty space costs little, so be generous.
        cell: the distance between the grid's nodes, in m.
        material: `Elastic`, `Sand`, `MuI`, `Fluid`, `Snow`, a `Material` or a function of your own; or a list
            of them.
        gravity: (dim,) in m/s^2; none by default.
        walls: any of `Plane`, `Box`, `Cylinder`, `Cone` and `Mesh`.
        sticky: whether the material neither slips along a wall nor leaves it. One flag, or one for each wall.
        wall_friction: Coulomb's coefficient of the walls that are not sticky. One number, or one for each
            wall.
        periodic: a flag for each axis, of which at least one must be open.

    Returns:
        The system, with every number checked and turned into an array.
    """
    anchor, length = in_two_parts("box_anchor", box_anchor), in_two_parts("box_length", box_length)
    if length.high.shape not in ((2,), (3,)):
        raise ValueError(f"box_length has shape {length.high.shape}; give one side for each of 2 or 3 axes")
    dim, flags = len(length.high), checks.flags("periodic", periodic)
    checks.require_shape("periodic", flags, (dim,) * bool(flags.ndim), "it is one flag for each axis")
    checks.require("box_anchor", anchor.high)
    checks.require("box_length", length.high, *checks.POSITIVE)
    given = {"dt": dt, "cell": cell, "material": material, "walls": walls, "sticky": sticky}
    fields = as_fields(
        given | {"gravity": np.zeros(dim) if gravity is None else gravity, "wall_friction": wall_friction}
    )
    period = period_in_cells(box_length, cell, tuple(map(bool, np.broadcast_to(flags, dim))))
    system = System(box_anchor=anchor.high, box_length=length.high, period=period, **fields)
    system = system._with_precise(box_anchor=anchor, box_length=length)
    check_system(system)
    for k, wall in enumerate(system.walls):
        validation.check_values(f"walls[{k}]", wall)
    return system


def make_state(
    system: System,
    r: Numbers,
    volume: Numbers,
    density: Numbers,
    v: Numbers | None = None,
    *,
    material: Numbers | None = None,
    capacity: int | None = None,
    span: int | None = None,
) -> State:
    """Particles of the continuum, free of stress. Give each cell 4 of them in 2D and 8 in 3D, as `fill` does.

    Positions and velocities that are given in float64, as lists or NumPy arrays, keep their digits. It warns
    if the time step is too long, or if particles are inside a solid wall or too large for the cells.

    Args:
        system: what `make_system` has returned.
        r: (n, dim) positions, in m.
        volume: (n,) what each stands for, in m^3, or m^2 in 2D; or one for all.
        density: (n,) in kg/m^3, or one for all. For sand it is that of the bulk, pores included.
        v: (n, dim) velocities in m/s, or one for all; zero by default.
        material: (n,) indices, from 0, into the system's list of materials.
        capacity: room for the grid's nodes near particles; by default several times what they now need.
        span: how many cells the particles may come to span along each axis but the last; by default ample.

    Returns:
        The state at time zero.
    """
    if not isinstance(system, System):
        raise TypeError(f"make_state takes the mpm.System first, not {type(system).__name__}")
    dim, dtype = len(system.period), jax.dtypes.canonicalize_dtype(float)
    place = in_two_parts("r", r)
    if place.high.shape[1:] != (dim,) or not (count := len(place.high)):
        raise ValueError(f"r has shape {place.high.shape} but must be (n, {dim}), with at least one particle")
    velocity = in_two_parts("v", np.zeros(dim) if v is None else v)
    velocity = jax.tree.map(lambda part: _for_each("v", part, (count, dim)), velocity)
    volume, density = (
        _for_each(name, checks.quantity(name, x), (count,))
        for name, x in (("volume", volume), ("density", density))
    )
    checks.require("r", place.high)
    checks.require("volume", volume, *checks.POSITIVE)
    checks.require("density", density, *checks.POSITIVE)
    state = State(
        r=place.high,
        v=velocity.high,
        mass=volume * density,
        volume=volume,
        material=_material_indices(material, system, count),
        gradient=jnp.zeros((count, dim, dim), dtype),
        memory=jnp.zeros((count, max(x._memory_size(dim) for x in system._materials)), dtype),
        origin=jax.lax.stop_gradient(place.high[0]),
        lost=jnp.zeros(count, bool),
        courant=jnp.zeros((), dtype),
        clock=_started(len(system.walls), dim, dtype),
        room=_room(system, count, None if checks.is_traced(r) else np.asarray(r, float), capacity, span),
    )._with_precise(r=place, v=velocity)
    if not checks.is_traced(state, system):
        _check_start(state, system)
    return state


def fill(system: System, lower: Numbers, upper: Numbers, per_cell: int = 2) -> tuple[np.ndarray, float]:
    """Particles on a lattice that fills a box, less those inside solid walls.

    Args:
        system: the `System`, whose cells set the spacing.
        lower: (dim,) the box's lowest corner, in m.
        upper: (dim,) the opposite corner, in m.
        per_cell: how many particles a cell has along each axis.

    Returns:
        The positions, (n, dim) in float64, and the volume of each particle: `r` and `volume` for
        `make_state`.
    """
    checks.on_host("fill", system, lower, upper)
    checks.require_count("per_cell", per_cell)
    lower, upper = (np.asarray(x, float) for x in (lower, upper))
    for name, corner in {"lower": lower, "upper": upper}.items():
        checks.require_shape(
            name, corner, (len(system.period),), f"the simulation is in {len(system.period)}D"
        )
    checks.require("(upper - lower)", upper - lower, *checks.POSITIVE)
    counts = np.maximum(np.round((upper - lower) * per_cell / float(system.cell)), 1).astype(int)
    spacing = (upper - lower) / counts
    r = lower + (np.indices(counts).reshape(len(counts), -1).T + 0.5) * spacing
    if system.walls:
        clock = _started(len(system.walls), len(counts), system.dt.dtype)
        r = r[~np.asarray(measure.are_in_solids(in_two_parts("r", r), clock, system))]
    return r, float(spacing.prod())


def _for_each(name: str, value: Array, shape: tuple[int, ...]) -> Array:
    if value.shape != shape[1:]:
        checks.require_shape(
            name, value, shape, f"give one for each of the {shape[0]} particles, or one for all"
        )
    checks.require(name, value)
    return jnp.broadcast_to(value, shape)


def _material_indices(given: Any, system: System, count: int) -> Array | None:
    kinds = len(system._materials)
    if given is None:
        if kinds > 1:
            raise ValueError(
                f"the system has {kinds} materials; say which each particle is of, with material="
            )
        return None
    indices = _for_each("material", checks.numbers("material", given, jnp.int32), (count,))
    rule = f"the index of one of the system's materials, from 0 to {kinds - 1}"
    checks.require("material", indices, lambda x: (x >= 0) & (x < kinds), rule)
    return indices


def _started(walls: int, dim: int, dtype: Any) -> Clock:
    pose = Pose(
        shift=exactly(jnp.zeros((walls, dim), dtype)),
        turn=exactly(jnp.tile(jnp.array([UPRIGHT], dtype), (walls, 1))),
        lag=jnp.zeros((walls, travel_size(dim)), dtype),
    )
    return Clock(time=exactly(jnp.zeros((), dtype)), steps=jnp.zeros((), jnp.uint32), pose=pose)


def _doubled(size: int, needed: float) -> int:
    """States of like scenes then have the same sizes, and can be stacked."""
    return size << max(0, math.ceil(math.log2(needed / size)))


def _room(system: System, count: int, r: np.ndarray | None, capacity: int | None, span: int | None) -> Room:
    """A step's cost grows a little with the room, so it is never more than the whole grid needs."""
    period, dim = np.array(system.period), len(system.period)
    along = np.flatnonzero(period == 0)[-1]
    nodes, width, whole = max(count // 2, _LEAST_NODES[dim]), _LEAST_SPAN[dim], np.full(dim, 2.0**20)
    if not checks.is_traced(system.cell, system.box_length):
        cell = float(system.cell)
        whole = np.ceil(np.asarray(system.box_length, float) / cell - 1e-3) + 2 * BORDER + 2
        if r is not None:
            cells = np.floor((r - r.min(0)) / cell)
            width = _doubled(width, 2 * (np.delete(cells, along, 1).max() + 2 * BORDER))
            nodes = _doubled(nodes, 3 * _nodes_needed(cells, along))
    whole = np.where(period > 0, period, whole)
    for name, size in {"capacity": capacity, "span": span}.items():
        if size is not None:
            checks.require_count(name, size, 2 * BORDER + 1)
    spans = np.where(period > 0, period, np.minimum(span or width, whole))
    return Room(
        nodes_needed=jnp.zeros((), jnp.int32),
        span_needed=jnp.zeros(dim - 1, jnp.int32),
        nodes=int(capacity or min(nodes, whole.prod())),
        span=tuple(int(size) for size in np.delete(spans, along)),
        whole=tuple(map(bool, np.delete(period, along))),
    )


def _nodes_needed(cells: np.ndarray, along: int) -> float:
    """Roughly: the occupied columns, each from its lowest particle to its highest."""
    sideways, height = np.delete(cells, along, 1), cells[:, along]
    _, column = np.unique(
        sideways @ (sideways.max() + 1) ** np.arange(sideways.shape[1]), return_inverse=True
    )
    lowest, highest = np.full(column.max() + 1, np.inf), np.zeros(column.max() + 1)
    np.minimum.at(lowest, column, height)
    np.maximum.at(highest, column, height)
    return float((highest - lowest + 2 * BORDER + 1).sum())


def _check_start(state: State, system: System) -> None:
    r, cell = state._precise("r").on_host(), float(system.cell)
    lower, length = (system._precise(name).on_host() for name in ("box_anchor", "box_length"))
    is_out = ((r < lower - cell / 2) | (r >= lower + length + cell / 2)) & ~np.array(system.periodic)
    if is_out.any():
        first = is_out.any(1).argmax()
        raise ValueError(
            f"r[{first}] is {r[first]}, outside the grid, which runs from {lower} to {lower + length}; "
            "enlarge the box"
        )
    if (side := 2 * float(state.rad.max())) > 1.01 * cell:
        warnings.warn(
            f"a particle's volume is {side:.3g} m across and a cell only {cell:.3g} m, so the material will "
            "fall apart; use at least two particles along each side of a cell, as mpm.fill does",
            stacklevel=3,
        )
    if 1 < measure.largest_courant(state, system) < np.inf:
        warnings.warn(
            f"dt is {float(system.dt):.3g} s, too large for this material and these cells: the run will be "
            f"unstable. Use a time step of {measure.suggest_dt(state, system):.3g} s or less",
            stacklevel=3,
        )
    if (
        system.walls
        and (buried := np.asarray(measure.are_in_solids(state._precise("r"), state.clock, system))).any()
    ):
        warnings.warn(
            f"{buried.sum()} particles are inside a solid wall, the first being r[{buried.argmax()}], and "
            "will be pushed out; leave them out, as mpm.fill does, or check the wall's normal and inside=",
            stacklevel=3,
        )

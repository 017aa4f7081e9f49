"""The system and the state."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from jax import Array

from pallas_sim import checks, toolkit
from pallas_sim.geometry.digits import Lows, Precise
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.walls import validation
from pallas_sim.geometry.walls.shapes import Wall
from pallas_sim.geometry.walls.tables import Pose
from pallas_sim.health import on_host
from pallas_sim.mpm.grid import Room
from pallas_sim.mpm.materials import Base, Material
from pallas_sim.toolkit import Buffer, Struct, static


class System(Struct, Precise):
    """What stays the same during a run. `make_system` makes one, and `replace` gives a changed copy.

    Attributes:
        dt: () the time step, in s.
        box_anchor: (dim,) the grid's lowest corner, in m.
        box_length: (dim,) its sides, in m.
        cell: () the distance between its nodes, in m.
        material: one material, or a tuple of them.
        gravity: (dim,) in m/s^2.
        walls: a tuple of walls, as they were at time zero.
        wall_friction: () or (walls,) Coulomb's coefficient between each wall and the material.
        sticky: one flag, or one for each wall.
        period: Internal. For each axis, its length in cells if it is periodic, and else 0.
    """

    dt: Array
    box_anchor: Array
    box_length: Array
    cell: Array
    material: Any
    gravity: Array
    walls: tuple[Wall, ...]
    wall_friction: Array
    sticky: bool | tuple[bool, ...] = static()
    period: tuple[int, ...] = static()
    _low: Lows | None = None

    @property
    def periodic(self) -> tuple[bool, ...]:
        """For each axis, whether it wraps round."""
        return tuple(map(bool, self.period))

    @property
    def _materials(self) -> tuple[Base, ...]:
        return self.material if isinstance(self.material, tuple) else (self.material,)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        changed = self._replaced(**as_fields(changes))
        if any(self.period) and changes.keys() & {"cell", "box_length"}:
            period = period_in_cells(changed.box_length, changed.cell, self.periodic)
            return dataclasses.replace(changed, period=period)  # type: ignore[type-var]
        return changed

    def _precise_fields(self) -> tuple[str, ...]:
        return "box_anchor", "box_length"


_NUMBERS: dict[str, tuple[Any, ...]] = {
    "dt": checks.POSITIVE,
    "cell": checks.POSITIVE,
    "gravity": (),
    "wall_friction": checks.NOT_NEGATIVE,
}


def as_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    """What a user gave for some fields of a system, checked and in the form in which it is kept."""
    fields = dict(given)
    for name in _NUMBERS.keys() & fields.keys():
        fields[name] = checks.quantity(name, fields[name])
        checks.require(name, fields[name], *_NUMBERS[name])
    if "walls" in fields:
        fields["walls"] = validation.as_walls(fields["walls"])
    if "sticky" in fields:
        flags = checks.flags("sticky", fields["sticky"])
        fields["sticky"] = tuple(map(bool, flags.ravel())) if flags.ndim else bool(flags)
    if isinstance(several := fields.get("material"), list | tuple):
        if not several:
            raise ValueError("material is an empty list; give at least one")
        fields["material"] = tuple(_as_material(f"material[{k}]", x) for k, x in enumerate(several))
    elif "material" in fields:
        fields["material"] = _as_material("material", fields["material"])
    return fields


def _as_material(name: str, given: Any) -> Base:
    if not isinstance(given, Base) and (isinstance(given, type | Struct) or not callable(given)):
        raise TypeError(
            f"{name} is {given!r}; give mpm.Elastic(young=..., poisson=...), a Sand, MuI, Fluid or Snow, or "
            "a function of your own"
        )
    return (given if isinstance(given, Base) else Material._of(given))._checked(name)


def period_in_cells(length: Any, cell: Any, periodic: tuple[bool, ...]) -> tuple[int, ...]:
    if not any(periodic):
        return (0,) * len(periodic)
    if all(periodic):
        raise ValueError("at least one axis must be open; give periodic a flag for each, as in (True, False)")
    checks.on_host("a periodic box", length, cell)
    counts = np.where(periodic, np.asarray(length, float) / float(cell), 3)
    if (bad := (np.abs(counts - counts.round()) > 1e-3) | (counts < 2.5)).any():
        raise ValueError(
            f"box_length[{bad.argmax()}] is {counts[bad.argmax()]:g} cells, but a periodic side must be a "
            "whole number of them, and at least 3"
        )
    return tuple(int(count) for count in counts.round() * periodic)


class Clock(Struct):
    """How far time and the walls have come."""

    time: Twofold
    steps: Array
    pose: Pose

    @property
    def moved(self) -> Pose:
        """In plain arrays, as `ps.show` reads it."""
        return Pose(shift=self.pose.shift.high, turn=self.pose.turn.high)  # type: ignore[arg-type]


class State(toolkit.State, Precise):
    """The particles. `make_state` makes a state, and `replace` gives a changed copy.

    Attributes:
        r: (n, dim) positions, in m.
        v: (n, dim) velocities, in m/s.
        mass: (n,) in kg; in 2D, for each metre of depth.
        volume: (n,) at the start, in m^3, or m^2 in 2D.
        material: (n,) indices into the system's materials; None if all are 0.
        gradient: (n, dim, dim) the velocity gradient, d v_i / d x_j, in 1/s.
        memory: Internal. (n, size) what each particle's material remembers, such as its strain.
        origin: Internal. (dim,) a point near the particles, from where their places are measured, in m.
        lost: (n,) whether a particle has left the grid. It then stays where it is.
        courant: () the largest share of a stable time step that a step has taken. Above 1, `ps.check` raises.
        clock: Internal. The time, and where the walls are.
        room: Internal. How many nodes can be stored; None in a frame.
    """

    r: Array
    v: Array
    mass: Array
    volume: Array
    material: Array | None
    gradient: Array
    memory: Array
    origin: Array
    lost: Array
    courant: Array
    clock: Clock
    room: Room | None
    _low: Lows | None = None

    @property
    def time(self) -> Array:
        """() since the state was made, in s."""
        return self.clock.time.high

    @property
    def rad(self) -> Array:
        """(n,) half the side of each particle's volume, in m. Particles are drawn with this radius."""
        return self.volume ** (1 / self.r.shape[-1]) / 2

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        for name in changes.keys() & {"mass", "volume", "gradient"}:
            changes[name] = checks.quantity(name, changes[name], self.r.dtype)
        return self._replaced(**changes)

    def _precise_fields(self) -> tuple[str, ...]:
        return "r", "v"

    def _headline(self) -> str:
        *frames, count, dim = self.r.shape
        if frames:
            return f"{' x '.join(map(str, frames))} frames or worlds of {count:,} particles in {dim}D"
        return f"{count:,} particles in {dim}D at {float(self.time):g} s"

    def buffers(self) -> list[Buffer]:
        """The room for the grid's nodes."""
        if (room := self.room) is None:
            return []
        spans = [
            Buffer("cells across the particles", "span", size, room.span_needed[..., k], "mpm.make_state")
            for k, size in enumerate(room.span)
        ]
        return [Buffer("grid nodes", "capacity", room.nodes, room.nodes_needed, "mpm.make_state"), *spans]

    def with_room(self, needed: Mapping[str, int]) -> Self:
        """The same state with room for more of the grid's nodes.

        Args:
            needed: the least `capacity` or `span`, or both.
        """
        assert self.room is not None
        nodes, span = max(self.room.nodes, 2 * needed.get("capacity", 0)), 2 * needed.get("span", 0)
        spans = tuple(
            size if fixed else max(size, span) for size, fixed in zip(self.room.span, self.room.whole)
        )
        return self.replace(room=self.room.replace(nodes=nodes, span=spans))

    def faults(self) -> list[str]:
        """Whether the time step was too long, and whether particles have left the grid."""
        problems = []
        if (courant := on_host(self.courant).max(initial=0)) > 1:
            problems.append(
                f"the time step is too large: dt was up to {courant:.3g} times the longest stable one, which "
                "shortens as the material gets stiffer or faster; mpm.suggest_dt(state, system) advises one"
            )
        if (lost := on_host(self.lost)).any():
            first = np.unravel_index(lost.argmax(), lost.shape)
            problems.append(
                f"{lost.sum(-1).max()} particles have left the grid and stopped, the first being particle "
                f"{first[-1]}, at {on_host(self.r)[first]}; enlarge the box, or close it with walls"
            )
        return problems

    def frame(self) -> Self:
        """The state without its room for nodes, which may grow during a run."""
        return self.replace(room=None)


def check_system(system: System) -> None:
    """Raises unless the system's shapes fit each other."""
    dim = len(system.period)
    for name in ("dt", "cell"):
        checks.require_shape(name, getattr(system, name), (), "it is one number; use jax.vmap for a batch")
    for name in ("gravity", "box_anchor", "box_length"):
        checks.require_shape(name, getattr(system, name), (dim,), f"the simulation is in {dim}D")
    for name in ("sticky", "wall_friction"):
        if np.ndim(value := getattr(system, name)):
            checks.require_shape(name, value, (len(system.walls),), "give one for all walls, or one for each")
    for k, wall in enumerate(system.walls):
        validation.check_shapes(f"walls[{k}]", wall, dim)
        if wall._is_loaded:
            raise ValueError(
                f"walls[{k}] has a mass or holds a force, which only grains can act on; give it a velocity "
                "or a motion, and read its load with mpm.wall_loads"
            )


def check_fit(state: State, system: System) -> None:
    """Raises unless the state's shapes fit each other and the system."""
    if not isinstance(state, State) or not isinstance(system, System):
        raise checks.wrong_pair("mpm", state, system)
    if state.lost.ndim != 1:
        raise ValueError("this is a batch of states, or a rollout's frames; use jax.vmap, or pick one")
    check_system(system)
    count, dim = len(state.lost), len(system.period)
    shapes = {"r": (dim,), "v": (dim,), "mass": (), "volume": (), "gradient": (dim, dim)}
    for name, shape in shapes.items():
        reason = f"there are {count} particles in {dim}D"
        checks.require_shape(f"state.{name}", getattr(state, name), (count, *shape), reason)
    if state.material is None and len(system._materials) > 1:
        raise ValueError(
            "the system has several materials, but the state does not say which each particle is of; call "
            "make_state with this system and material="
        )
    size = max(material._memory_size(dim) for material in system._materials)
    if state.memory.shape[1] != size or len(state.clock.pose.shift.high) != len(system.walls):
        raise ValueError(
            "the state was made for other kinds of material or another number of walls; call make_state with "
            "this system"
        )

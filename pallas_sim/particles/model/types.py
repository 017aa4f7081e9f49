"""The pytrees of a granular simulation. n is the number of grains and d the number of dimensions."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pallas_sim.health import Buffer, Monitored
from pallas_sim.kernels import Members, Packed, pack, unpack
from pallas_sim.particles import checks
from pallas_sim.particles.laws import BuiltIn, Law
from pallas_sim.particles.walls.meshes import FaceLinks, FaceList
from pallas_sim.particles.walls.shapes import Wall
from pallas_sim.pytree import Struct, static


class BodyForce(Struct):
    """`force(grain, params)` on every grain. It returns the (d,) force, or that and a torque."""

    force: Callable[[Any, Any], Any] = static()
    params: Any = None


class Langevin(Struct):
    """Drag and random kicks on every grain's motion and spin, which hold a temperature."""

    temperature: Any  # k T, an energy
    gamma: Any  # 1/s, the rate at which a free grain forgets its velocity


class Bond(Struct):
    """The material of bonds: elastic beams between centres, which break for good."""

    young: Any  # Pa
    poisson: Any = 0.25
    tensile_strength: Any = None  # Pa; None never breaks
    shear_strength: Any = None  # Pa
    radius: Any = 1.0  # of the beam, over that of the smaller grain
    damping: Any = 0.0  # as a fraction of the critical damping of the two grains alone


class System(Struct):
    """What stays the same from step to step."""

    dt: Array  # () s
    box_anchor: Array  # (d,) the box's lowest corner
    box_length: Array  # (d,) the period along periodic axes; grains may leave the box along the others
    gravity: Array  # (d,) m/s^2
    law: Any
    walls: Any  # a tuple; within a step, their tables
    skin: Any  # () grains this close count as neighbours; None follows their mean size
    periodic: tuple[bool, ...] = static()
    search: str = static()
    shear_rate: Any = None  # () 1/s, d v_x / d y
    strain_rate: Any = None  # (d,) 1/s, d ln(box_length) / dt
    body_force: BodyForce | None = None
    thermostat: Langevin | None = None
    bond: Bond | None = None
    tilt: Any = None  # within a sheared step, as in `Moved`

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Numbers become arrays, so that a new value compiles nothing."""
        return super().replace(**as_system_fields(changes, len(self.periodic)))


def as_system_fields(given: Mapping[str, Any], dim: int) -> dict[str, Any]:
    fields = dict(given)
    for name in ("dt", "box_anchor", "box_length", "gravity", "skin", "shear_rate", "strain_rate"):
        if fields.get(name) is not None:
            fields[name] = checks.numbers(name, fields[name], float)
    if "gravity" in fields and fields["gravity"] is None:
        fields["gravity"] = jnp.zeros(dim)
    if "walls" in fields:
        fields["walls"] = _as_walls(fields["walls"])
    if "periodic" in fields:
        flags = np.asarray(fields["periodic"])
        fields["periodic"] = tuple(map(bool, flags if flags.ndim else [flags] * dim))
    if "law" in fields:
        law = fields["law"]
        fields["law"] = law._as_arrays() if isinstance(law, BuiltIn) else _as_function(law, Law)
    if fields.get("body_force") is not None:
        fields["body_force"] = _as_function(fields["body_force"], BodyForce)
    for name, kind in (("thermostat", Langevin), ("bond", Bond), ("body_force", BodyForce)):
        if not isinstance(fields.get(name), kind | None):
            raise TypeError(f"{name} is {fields[name]!r} but must be a particles.{kind.__name__}")
        if kind is not BodyForce and name in fields:
            fields[name] = jax.tree.map(lambda x: jnp.asarray(x, float), fields[name])
    return fields


def _as_walls(walls: Any) -> tuple[Wall, ...]:
    walls = (walls,) if isinstance(walls, Wall) else tuple(walls)
    if not all(isinstance(wall, Wall) for wall in walls):
        raise TypeError("walls must be a sequence of particles.Plane, Box, Cylinder, Cone or Mesh")
    return tuple(wall._as_arrays() for wall in walls)


def _as_function(given: Any, kind: type) -> Any:
    if not jax.tree_util.all_leaves([given]):
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), given)
    return kind(_without_params, jax.tree_util.Partial(given)) if callable(given) else given


def _without_params(argument: Any, force: Any) -> Any:
    return force(argument)


class Links(Struct):
    """One grain's neighbours, and what its contacts remember."""

    count: Array  # () how many entries of `index` are in use
    held: Array  # () how many of those, from the first, have a history; the others' is left undefined
    index: Array  # (capacity,) the neighbours' slots
    history: Array | None  # (capacity, size); None for a law without history
    wall_history: Array | None  # (parts of walls, size)
    faces: FaceLinks | None = None


class Anchor(Struct):
    """A grain as it was when the list was built."""

    r: Array
    rad: Array  # its extent, if the law reaches across gaps
    frozen: Array  # 1.0 or 0.0
    group: Array | None = None


class Frame(Struct):
    """A deforming box as it was when the list was built."""

    center: Array  # (d,)
    tilt: Array  # ()
    largest: Array  # () of the grains' extents


class Large(Struct):
    """The few grains that are much larger than most. Their long lists are kept apart from the others."""

    rows: Array  # (m,)
    place: Array  # (n,) where each row is among those, or -1
    links: Packed  # of Links, without walls
    needed: Array


class Neighbors(Struct):
    """The neighbour list. It holds grains in slots, sorted so that neighbours are close in memory."""

    order: Array  # (n,) the row of the state that is in each slot
    slot: Array  # (n,) the slot of each row
    links: Packed  # of Links, by slot
    anchors: Packed  # of Anchor, by slot
    period: Array  # (d,) of the box that the list is for; 0 along an open axis
    skin: Array  # () negative if there is no list yet
    needed: Array  # () the most neighbours that any grain has had; above the capacity, some were dropped
    frame: Frame | None = None
    faces: FaceList | None = None
    large: Large | None = None
    levels: int = static(default=1)  # classes of size, each with cells of its own

    @property
    def capacity(self) -> int:
        return room(self.links)


def item_shapes(links: Packed) -> Links:
    return links.tree.unflatten([shape for shape, _ in links.items])


def room(links: Packed) -> int:
    return item_shapes(links).index[0]  # type: ignore[return-value]


class Moved(Struct):
    """How far time, walls and the box have come since the state was made."""

    time: Array  # ()
    shift: Array  # (walls, d)
    turn: Array  # (walls, 4) quaternions
    tilt: Array  # () the offset in x of the image above the box, over box_length[0]; within 1/2 of zero
    strain: Array  # (d,) the logarithm of the box's stretch


class Clock(Struct):
    moved: Moved
    lost: Moved  # to rounding, and added back later: a step's share is often below float32's resolution
    steps: Array  # () uint32
    seed: Array  # () uint32
    torn: Array  # () bool: a sheared box was stepped as an upright one


class Bonds(Struct):
    """Bonds between grains. Forces and torques act on the first grain of a pair."""

    pairs: Array  # (m, 2) rows
    intact: Array  # (m,) bool
    length: Array  # (m,) at rest
    sheared: Array  # (m, d)
    turned: Array  # (m, 3), or (m,) in 2D
    ends: Members | None  # for each row, twice the bond plus the side


class Clumps(Struct):
    """Rigid bodies of grains, in order of their labels."""

    r: Array  # (m, d) centres of mass
    v: Array
    a: Array
    omega: Array  # (m, 3), or (m,) in 2D
    orientation: Array  # (m, 4) quaternions (w, x, y, z) of the rotation since the state was made
    angular_momentum: Array  # about the centre
    torque: Array
    inverse_mass: Array  # (m,) 0 if a member is frozen or absent
    inverse_inertia: Array  # (m, 3, 3) in the body's frame, or (m,) in 2D
    of: Any  # (n,) the clump of each row, or -1
    arm: Any  # (n, d) from its centre, in its frame
    members: Any  # Members: the rows of each clump


class State(Struct, Monitored):
    """The grains. Row k is always the same grain."""

    r: Array  # (n, d) centres
    v: Array  # (n, d)
    a: Array  # (n, d)
    omega: Array  # (n, 3) angular velocity; (n,) in 2D, positive anticlockwise
    alpha: Array  # angular acceleration, shaped as omega
    rad: Array  # (n,)
    mass: Array  # (n,)
    frozen: Array  # (n,) bool: at rest, whatever pushes it
    ID: Array  # (n,) int32 labels, which the simulation never reads
    stale: Array  # () bool: the next step evaluates a and alpha anew before it uses them
    neighbors: Neighbors | None  # None in the frames of a rollout
    clock: Clock
    material: Array | None = None  # (n,) int32; None if all are 0
    active: Array | None = None  # (n,) bool: false in an empty row; None if rows cannot be empty
    unplaced: Array | None = None  # () how many grains `insert` has found no row for
    bonds: Bonds | None = None
    clumps: Clumps | None = None

    @property
    def time(self) -> Array:
        return self.clock.moved.time

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. One that forces depend on marks the accelerations stale."""
        for name in set(changes) & set(vars(self)):
            kind = {"material": np.int32, "active": bool}.get(
                name, getattr(getattr(self, name), "dtype", None)
            )
            if kind is not None and isinstance(changes[name], Array | np.ndarray | list):
                changes[name] = jnp.asarray(changes[name], kind)
        shaping = {"r", "rad", "mass", "frozen", "material", "active"}
        shaping |= {"v", "omega"} if self.clumps else set()  # a stale clump takes its motion from its grains
        if shaping & set(changes) and isinstance(self.stale, Array):
            changes.setdefault("stale", jnp.ones_like(self.stale))
        return super().replace(**changes)

    def _headline(self) -> str:
        *frames, count, dim = self.r.shape
        if frames:
            return f"{' x '.join(map(str, frames))} frames or worlds of {count:,} grains in {dim}D"
        present = count if self.active is None else int(np.sum(self.active))
        return f"{present:,} grains in {dim}D at {float(self.time):g} s"

    def _buffers(self) -> list[Buffer]:
        if (known := self.neighbors) is None:
            return []
        buffers = [Buffer("neighbours per grain", "capacity", known.capacity, known.needed)]
        if large := known.large:
            buffers.append(
                Buffer("neighbours per large grain", "large_capacity", room(large.links), large.needed)
            )
        if known.faces and (faces := item_shapes(known.links).faces):
            buffers.append(Buffer("faces per grain", "face_capacity", faces.index[0], known.faces.needed))  # type: ignore[arg-type]
        return buffers

    def _with_room(self, needed: Mapping[str, int]) -> Self:
        assert self.neighbors is not None
        known, most = self.neighbors, self.rad.shape[-1] - 1

        def widened(packed: Packed, option: str, faces: int) -> Packed:
            def widen(packed: Packed) -> Packed:
                links = unpack(packed)
                size = min(with_margin(needed[option]), most) if option in needed else 0
                links = padded(links, ("index", "history"), size)
                return pack(
                    links.replace(faces=padded(links.faces, ("index", "normal", "history"), faces)), "blocks"
                )

            for _ in self.stale.shape:  # a batch of worlds
                widen = jax.vmap(widen)
            return widen(packed)

        faces = with_margin(needed["face_capacity"]) if "face_capacity" in needed else 0
        large = known.large and known.large.replace(links=widened(known.large.links, "large_capacity", 0))
        return self.replace(
            neighbors=known.replace(links=widened(known.links, "capacity", faces), large=large)
        )

    def _faults(self) -> list[str]:
        problems = [checks.not_positive(f"state.{name}", getattr(self, name)) for name in ("rad", "mass")]
        if self.neighbors is not None:
            extent = self.rad if np.any(self.stale) else unpack(self.neighbors.anchors).rad
            problems.append(checks.box_too_small(self.neighbors.period, extent))
        if self.unplaced is not None and (unplaced := int(np.max(self.unplaced))):
            problems.append(
                f"overflow: insert found no empty row for {unplaced} grains; repeat the run with so many "
                "more in make_state(..., spare=)"
            )
        if np.any(self.clock.torn):
            problems.append(
                "a sheared state was stepped without shear_rate; to stop the shear, give shear_rate=0"
            )
        return [problem for problem in problems if problem]

    def _frame(self) -> Self:
        return self.replace(neighbors=None)


def padded(tables: Any, names: tuple[str, ...], size: int) -> Any:
    def pad(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, max(0, size - x.shape[1])), *[(0, 0)] * (x.ndim - 2)])

    return tables and tables.replace(**{name: jax.tree.map(pad, getattr(tables, name)) for name in names})


def with_margin(needed: int) -> int:
    return needed + max(2, needed // 4)

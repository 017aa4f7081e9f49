"""The pytrees of a granular simulation. n is the number of grains and d the number of dimensions."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from pallas_sim import checks
from pallas_sim.geometry.digits import Lows, Precise
from pallas_sim.geometry.twofold import Twofold
from pallas_sim.geometry.walls.schedules import travel_size
from pallas_sim.geometry.walls.shapes import Wall
from pallas_sim.geometry.walls.validation import as_walls
from pallas_sim.health import Buffer, Monitored
from pallas_sim.kernels import Members, Packed, unpack
from pallas_sim.particles.laws import BuiltIn, Conduction, Law
from pallas_sim.particles.model import control
from pallas_sim.particles.model import fields as user_fields
from pallas_sim.particles.model.fields import Digits, Fields
from pallas_sim.particles.model.flows import Meter, Sink, Source, Supply, Tally, as_flows
from pallas_sim.particles.model.neighbor_list import Neighbors, item_shapes, room, widened, with_margin
from pallas_sim.pytree import Struct, static


class BodyForce(Struct):
    """A force of your own on every grain, such as drag or a magnetic field.

    Attributes:
        force: `force(grain, params)` returns the (dim,) force in N, or that and a torque in N m. The grain
            has the fields `r`, `v`, `omega`, `rad`, `mass`, `material`, `row` and `time`, and your own in
            the dict `fields`. A dict may come last in the result, of what to add to their rates, per s.
        params: any pytree of numbers. They can be changed without compiling, and differentiated.
    """

    force: Callable[[Any, Any], Any] = static()
    params: Any = None


class Langevin(Struct):
    """Drag and random kicks on every grain's motion and spin, which hold a temperature.

    Attributes:
        temperature: k T, in J.
        gamma: the rate at which a free grain forgets its velocity, in 1/s.
    """

    temperature: Array | float
    gamma: Array | float


class Bond(Struct):
    """The material of bonds: elastic beams between centres, which break for good.

    Attributes:
        young: Young's modulus, in Pa.
        poisson: Poisson's ratio.
        tensile_strength: the stress of stretching and bending at which a bond breaks, in Pa; None for never.
        shear_strength: the same for shear and twist.
        radius: of the beam, over that of the smaller grain.
        damping: as a fraction of the critical damping of the two grains alone.
    """

    young: Array | float
    poisson: Array | float = 0.25
    tensile_strength: Array | float | None = None
    shear_strength: Array | float | None = None
    radius: Array | float = 1.0
    damping: Array | float = 0.0


class System(Struct, Precise):
    """What stays the same from step to step. `make_system` makes one.

    Attributes:
        dt: () the time step, in s.
        box_anchor: (dim,) the box's lowest corner at time zero, in m.
        box_length: (dim,) its sides at time zero, in m. Grains may leave it along open axes.
        gravity: (dim,) in m/s^2.
        law: the contact law.
        walls: a tuple of walls, as they were at time zero.
        skin: () the gap within which grains are listed as neighbours, in m; None follows their mean size.
        periodic: a flag for each axis.
        search: how neighbours are found.
        shear_rate: () d v_x / d y in 1/s, or None.
        strain_rate: (dim,) d ln(box_length) / dt in 1/s, or None.
        body_force: a `BodyForce`, or None.
        thermostat: a `Langevin` bath, or None.
        bond: the material of bonds, or None.
        fields: the grains' fields of your own by name, each with the value that a new grain gets; or None.
        conduction: how heat flows through contacts, or None.
        stress: what the periodic box holds, in Pa: one number, or a tuple with one or None for each axis.
        max_strain_rate: () the fastest that it changes for that, in 1/s, or None.
        sources: a tuple of `Source`s, or None.
        sinks: a tuple of `Sink`s, or None.
        meters: a tuple of `Meter`s, or None.
    """

    dt: Array
    box_anchor: Array
    box_length: Array
    gravity: Array
    law: Any
    walls: tuple[Wall, ...]
    skin: Array | None
    periodic: tuple[bool, ...] = static()
    search: str = static()
    shear_rate: Array | None = None
    strain_rate: Array | None = None
    body_force: BodyForce | None = None
    thermostat: Langevin | None = None
    bond: Bond | None = None
    fields: Fields | None = None
    conduction: Conduction | None = None
    stress: control.Stress | None = None
    max_strain_rate: Array | None = None
    sources: tuple[Source, ...] | None = None
    sinks: tuple[Sink, ...] | None = None
    meters: tuple[Meter, ...] | None = None
    _low: Lows | None = None

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Numbers become arrays, so that a new value compiles nothing."""
        corners = {name: changes.pop(name) for name in self._precise_fields() if name in changes}
        changed = super().replace(**as_system_fields(changes, len(self.periodic)))
        return changed._with_precise(**{name: self._succeeding(name, x) for name, x in corners.items()})

    def _precise_fields(self) -> tuple[str, ...]:
        return "box_anchor", "box_length"


def as_system_fields(given: Mapping[str, Any], dim: int) -> dict[str, Any]:
    """What a user gave for any fields of a `System` but its box, in the form that they have there."""
    fields = dict(given)
    for name in ("dt", "gravity", "skin", "shear_rate", "strain_rate", "max_strain_rate"):
        if fields.get(name) is not None or (name == "dt" and name in fields):
            fields[name] = checks.quantity(name, fields[name])
    if "gravity" in fields and fields["gravity"] is None:
        fields["gravity"] = jnp.zeros(dim)
    if fields.get("stress") is not None:
        fields["stress"] = _as_stress(fields["stress"])
    if "walls" in fields:
        fields["walls"] = as_walls(fields["walls"])
    for name, flow in (("sources", Source), ("sinks", Sink), ("meters", Meter)):
        if name in fields:
            fields[name] = as_flows(name, fields[name], flow)
    if "periodic" in fields:
        flags = checks.flags("periodic", fields["periodic"])
        checks.require_shape("periodic", flags, flags.shape[:1], "it is one flag, or one for each axis")
        fields["periodic"] = tuple(map(bool, flags if flags.ndim else [flags] * dim))
    if "law" in fields:
        fields["law"] = _as_law(fields["law"])
    if fields.get("body_force") is not None:
        fields["body_force"] = _as_function(fields["body_force"], BodyForce)
    if fields.get("fields") is not None:
        fields["fields"] = user_fields.declared(fields["fields"])
    kinds = {"thermostat": Langevin, "bond": Bond, "conduction": Conduction, "body_force": BodyForce}
    for name, kind in kinds.items():
        if not isinstance(part := fields.get(name), kind | None):
            raise TypeError(f"{name} is {part!r} but must be a particles.{kind.__name__}")
        if part is not None and kind is not BodyForce:
            numbers = {key: x for key, x in vars(part).items() if x is not None}
            fields[name] = cast(Struct, part).replace(
                **{key: checks.quantity(f"{name}.{key}", x) for key, x in numbers.items()}
            )
    return fields


def _as_stress(given: Any) -> control.Stress | None:
    if not isinstance(given, list | tuple) and not np.ndim(given):
        return checks.quantity("stress", given)
    each = tuple(None if x is None else checks.quantity("stress", x) for x in given)
    return each if any(x is not None for x in each) else None


def _as_law(law: Any) -> Any:
    if not isinstance(law, BuiltIn):
        return _as_function(law, Law)
    for path, value in jax.tree.leaves_with_path(law, is_leaf=lambda x: isinstance(x, list | tuple)):
        name = f"law{jax.tree_util.keystr(path)}"
        checks.require_real(name, value)
        checks.require_not_flags(name, value)
    return law._as_arrays()


def _as_function(given: Any, kind: type) -> Any:
    if not jax.tree_util.all_leaves([given]):
        return jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), given)
    return kind(_without_params, jax.tree_util.Partial(given)) if callable(given) else given


def _without_params(argument: Any, force: Any) -> Any:
    return force(argument)


class Moved(Struct):
    """How far time, walls and the box have come since the state was made."""

    time: Array  # ()
    shift: Array  # (walls, d)
    turn: Array  # (walls, 4) quaternions
    tilt: Array  # () the offset in x of the image above the box, over box_length[0]; within 1/2 of zero
    strain: Array  # (d,) the logarithm of the box's stretch


class Clock(Struct):
    moved: Moved
    lost: Moved  # the low parts of those, in float32: a step's share is often below its resolution
    steps: Array  # () uint32
    seed: Array  # () uint32
    torn: Array  # () bool: a sheared box was stepped as an upright one
    # These are always there, so that a state fits whatever later moves its walls or its box.
    lag: Array = None  # type: ignore[assignment]  # (walls, travel_size) as in a `Pose`
    wall_control: Array = None  # type: ignore[assignment]  # the tables of two `Control`s
    box_control: Array = None  # type: ignore[assignment]
    wall_flags: Array = None  # type: ignore[assignment]  # (walls,) int32
    wear: control.Wear | None = None  # if the state was made for a mesh that wears

    def _completed(self) -> Self:
        if not hasattr(shift := self.moved.shift, "dtype"):  # a tree of its form, such as `in_axes`
            return self
        *worlds, walls, dim = shift.shape
        blanks = {
            "lag": ((walls, travel_size(dim)), shift.dtype),
            "wall_control": ((*control.TABLE_SHAPE, walls, dim), shift.dtype),
            "box_control": ((*control.TABLE_SHAPE, dim), shift.dtype),
            "wall_flags": ((walls,), np.int32),
        }
        zeros = jnp.zeros_like if isinstance(shift, Array) else np.zeros_like
        missing: dict[str, Any] = {
            name: blank for name, blank in blanks.items() if getattr(self, name) is None
        }
        return self.replace(
            **{name: zeros(shift, kind, shape=(*worlds, *shape)) for name, (shape, kind) in missing.items()}
        )

    def reading(self, name: str) -> Twofold:
        """A field of `moved`, with all of its digits."""
        high, low = getattr(self.moved, name), getattr(self.lost, name)
        return Twofold(high, lax.stop_gradient(low) if high.dtype == np.float32 else None)

    def with_readings(self, **readings: Twofold) -> Self:
        highs = {name: x.high for name, x in readings.items()}
        lows = {name: x.low for name, x in readings.items() if x.low is not None}
        return self.replace(moved=self.moved.replace(**highs), lost=self.lost.replace(**lows))


class Bonds(Struct, Precise):
    """The bonds between grains, as `state.bonds`.

    Attributes:
        pairs: (m, 2) the rows that each joins.
        intact: (m,) false once it has broken.
        length: (m,) at rest, in m.
        sheared: (m, dim) how far the first grain's end has moved across the beam, in m.
        turned: (m, 3), or (m,) in 2D: how far the first grain has turned against the second, in rad.
        ends: Internal.
    """

    pairs: Array
    intact: Array
    length: Array
    sheared: Array
    turned: Array
    ends: Members | None  # for each row, twice the bond plus the side
    _low: Lows | None = None

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return self._replaced(**changes)

    def _precise_fields(self) -> tuple[str, ...]:
        return "length", "sheared", "turned"


class Clumps(Struct, Precise):
    """Rigid bodies of grains, as `state.clumps`, in order of their labels.

    Attributes:
        r: (m, dim) centres of mass, in m.
        v: (m, dim) their velocities, in m/s.
        a: (m, dim) their accelerations, in m/s^2.
        omega: (m, 3), or (m,) in 2D: angular velocities, in rad/s.
        orientation: (m, 4) quaternions (w, x, y, z) of the rotation since the state was made.
        angular_momentum: about the centre, in kg m^2/s; shaped as `omega`.
        torque: about the centre, in N m; shaped as `omega`.
        inverse_mass: (m,) in 1/kg; zero if a member is frozen or absent.
        inverse_inertia: (m, 3, 3) in the body's frame, or (m,) in 2D, in 1/(kg m^2).
        of: (n,) the clump of each row of the state, or -1.
        arm: (n, dim) from the centre of its clump to each grain, in the body's frame, in m.
        members: Internal.
    """

    r: Array
    v: Array
    a: Array
    omega: Array
    orientation: Array
    angular_momentum: Array
    torque: Array
    inverse_mass: Array
    inverse_inertia: Array
    of: Array
    arm: Array
    members: Members  # the rows of each clump
    _low: Lows | None = None

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        return self._replaced(**changes)

    def _precise_fields(self) -> tuple[str, ...]:
        return "r", "v", "orientation", "angular_momentum"


class State(Struct, Monitored, Precise):
    """The grains. Row k is always the same grain. `make_state` makes one.

    Attributes:
        r: (n, dim) centres, in m. In float32 it shows about seven digits of each; `positions` has them all.
        v: (n, dim) velocities, in m/s.
        a: (n, dim) accelerations, in m/s^2.
        omega: (n, 3) angular velocities, in rad/s; (n,) in 2D, positive anticlockwise.
        alpha: angular accelerations, in rad/s^2; shaped as `omega`.
        rad: (n,) radii, in m.
        mass: (n,) in kg.
        frozen: (n,) true for a grain that stays at rest, whatever pushes it.
        ID: (n,) int32 labels, which the simulation never reads.
        stale: Internal.
        neighbors: Internal.
        clock: Internal, except for `clock.steps`, the number of steps taken.
        material: (n,) int32 indices into the law's parameters; None if all are 0.
        active: (n,) false in an empty row; None if the state was made without `spare`.
        unplaced: () how many grains `insert` has found no row for; None without `spare`.
        bonds: the bonds that `bond` has made, or None.
        clumps: the rigid bodies of grains, or None.
        fields: the system's `fields` by name, each (n,) or (n, k); None if it has none.
        sources: for each of the system's, what it has delivered and what it owes; None if it has none.
        sinks: for each of the system's, what it has removed; None if it has none.
        meters: for each of the system's, what has crossed it; None if it has none.
    """

    r: Array
    v: Array
    a: Array
    omega: Array
    alpha: Array
    rad: Array
    mass: Array
    frozen: Array
    ID: Array
    stale: Array  # () bool: the next step evaluates a and alpha anew before it uses them
    neighbors: Neighbors | None  # None in the frames of a rollout
    clock: Clock
    material: Array | None = None
    active: Array | None = None
    unplaced: Array | None = None
    bonds: Bonds | None = None
    clumps: Clumps | None = None
    fields: Fields | None = None
    sources: tuple[Supply, ...] | None = None
    sinks: tuple[Tally, ...] | None = None
    meters: tuple[Tally, ...] | None = None
    _low: Lows | None = None

    @property
    def time(self) -> Array:
        """The time since `make_state`, in s."""
        return self.clock.moved.time

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed.

        A NumPy float64 `r`, `v` or `omega` keeps all of its digits. So does every element that is given back
        unchanged, as the others are in `state.replace(r=state.r.at[0].set(...))`. The same goes for
        `fields`, which need name only those that change.
        """
        if changes.get("fields") is not None and isinstance(self.stale, Array | np.ndarray):
            return self._with_fields_given(changes.pop("fields")).replace(**changes)
        if "fields" in (self._low or ()) and changes.get("fields", True) is None:
            return self._carrying(None).replace(**changes)
        for name in (set(changes) & set(vars(self))) - set(self._precise_fields()):
            kinds = {"material": np.int32, "active": bool}
            kind = kinds.get(name, getattr(getattr(self, name), "dtype", None))
            if kind is not None and isinstance(changes[name], Array | np.ndarray | list):
                changes[name] = checks.numbers(name, changes[name], kind)
        shaping = {"r", "rad", "mass", "frozen", "material", "active"}
        if self.clumps:  # a stale clump takes its motion from its grains
            shaping |= {"v", "omega"}
        if shaping & set(changes) and isinstance(self.stale, Array):
            changes.setdefault("stale", jnp.ones_like(self.stale))
        return self._replaced(**changes)

    def _precise_fields(self) -> tuple[str, ...]:
        return "r", "v", "omega"

    def _carried(self) -> Digits | None:
        """The user's fields, in two parts."""
        return user_fields.whole(self.fields, (self._low or {}).get("fields"))  # type: ignore[arg-type]

    def _carrying(self, fields: Digits | None) -> Self:
        highs, lows = user_fields.parts(fields)
        return self._with_precise(fields=highs and Twofold(highs, lows))  # type: ignore[arg-type]

    def _with_fields_given(self, given: Any) -> Self:
        state = self._carrying(user_fields.changed(self._carried(), given, self.rad.shape) or None)
        if self.fields is None and (known := self.neighbors):  # the list lacks the pairs of frozen grains
            state = state.replace(neighbors=known.replace(skin=-jnp.ones_like(known.skin)))
        return state.replace(stale=jnp.ones_like(self.stale))

    def _completed(self) -> Self:
        completed = super()._completed()
        return completed if self.neighbors else completed._frame()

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

        def enlarged(packed: Packed, option: str, faces: int) -> Packed:
            pairs = min(with_margin(needed[option]), most) if option in needed else 0
            widen: Callable[[Packed], Packed] = functools.partial(widened, pairs=pairs, faces=faces)
            for _ in self.stale.shape:  # a batch of worlds
                widen = jax.vmap(widen)
            return widen(packed)

        faces = with_margin(needed["face_capacity"]) if "face_capacity" in needed else 0
        links = enlarged(known.links, "capacity", faces)
        large = known.large and known.large.replace(links=enlarged(known.large.links, "large_capacity", 0))
        return self.replace(neighbors=known.replace(links=links, large=large))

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
        problems += control.faults(np.asarray(self.clock.wall_flags))
        for k, supply in enumerate((self.neighbors and self.sources) or ()):
            if shortfall := supply._shortfall(f"sources[{k}]"):  # no fault, as it may yet catch up
                warnings.warn(shortfall, stacklevel=3)
        return [problem for problem in problems if problem]

    def _must_be_finite(self) -> Self:
        return self.replace(_low=None)  # they are finite wherever the fields that they belong to are

    def _frame(self) -> Self:
        """Of the low parts only the positions' are of use outside a step."""
        meters = self.meters and tuple(tally.replace(height=None) for tally in self.meters)
        sources = self.sources and tuple(supply.replace(placed=None, rows=None) for supply in self.sources)
        lows = self._low and {"r": self._low["r"]}
        return self.replace(neighbors=None, meters=meters, sources=sources, _low=lows)

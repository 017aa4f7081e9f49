"""Making a system and a state from what a user gives."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from pallas_sim import checks
from pallas_sim.geometry.digits import in_two_parts
from pallas_sim.geometry.twofold import Twofold, exactly
from pallas_sim.geometry.vectors import spin_shape
from pallas_sim.geometry.walls.shapes import Wall
from pallas_sim.kernels import require_memory
from pallas_sim.particles import laws
from pallas_sim.particles.flows.checking import check_flows
from pallas_sim.particles.forces import clumps
from pallas_sim.particles.forces.contacts import history_length
from pallas_sim.particles.integrate import consistency
from pallas_sim.particles.model import control, prescribed_motion
from pallas_sim.particles.model.fields import Digits, for_grains
from pallas_sim.particles.model.flows import Meter, Sink, Source
from pallas_sim.particles.model.neighbor_list import with_margin
from pallas_sim.particles.model.types import (
    BodyForce,
    Bond,
    Clumps,
    Langevin,
    State,
    System,
    as_system_fields,
)
from pallas_sim.particles.neighbors import rebuild
from pallas_sim.particles.setup import spare as spare_rows
from pallas_sim.particles.setup.resolution import warn_of_lost_digits
from pallas_sim.particles.setup.timestep import warn_of_long_steps, warn_of_thin_sinks
from pallas_sim.particles.stepping import step

Numbers: TypeAlias = ArrayLike | Sequence[Any]  # an array, or nested lists of numbers
_CAPACITY = {2: 10, 3: 16}  # neighbours of a grain in a dense packing of similar sizes, and a margin
_NUMBERS_PER_GRAIN = 37  # in a state, beside its list
_FACE_CAPACITY = {2: 4, 3: 8}
_SIZE_CLASS = 3.2  # the greatest ratio of radii within one level of cells
_LARGE = 2.5  # times the median radius


def make_system(
    dt: ArrayLike,
    box_anchor: Numbers,
    box_length: Numbers,
    law: Callable[..., Any],
    periodic: bool | Sequence[bool] = True,
    gravity: Numbers | None = None,
    walls: Sequence[Wall] = (),
    search: str = "auto",
    *,
    skin: ArrayLike | None = None,
    shear_rate: ArrayLike | None = None,
    strain_rate: Numbers | None = None,
    body_force: BodyForce | Callable[..., Any] | None = None,
    thermostat: Langevin | None = None,
    bond: Bond | None = None,
    fields: Mapping[str, Numbers] | None = None,
    conduction: laws.Conduction | None = None,
    stress: Numbers | None = None,
    max_strain_rate: ArrayLike | None = None,
    sources: Sequence[Source] = (),
    sinks: Sequence[Sink] = (),
    meters: Sequence[Meter] = (),
) -> System:
    """A 2D or 3D system, by the length of `box_length`. Any consistent units will do in place of SI.

    Args:
        dt: the time step, in s. `suggest_dt` advises one.
        box_anchor: (dim,) the box's lowest corner, in m.
        box_length: (dim,) its sides, in m. Grains may leave it along open axes.
        law: `Hooke`, `Hertz`, `JKR`, `DMT`, `LennardJones`, `WCA` or a `Law` of your own.
        periodic: one flag for all axes, or one for each.
        gravity: (dim,) in m/s^2; none by default.
        walls: any of `Plane`, `Box`, `Cylinder`, `Cone` and `Mesh`.
        search: "cells", "sap" (sweep and prune), "all_pairs" or "auto". All find the same neighbours.
        skin: the gap within which grains are listed as neighbours, in m; by default 0.15 mean diameters.
        shear_rate: d v_x / d y in 1/s, imposed by Lees-Edwards boundaries.
        strain_rate: (dim,) the rate at which the logarithm of each periodic side grows, in 1/s.
        body_force: a `BodyForce`, or a function of one grain.
        thermostat: a `Langevin` bath.
        bond: the material of the bonds that `particles.bond` makes.
        fields: what each grain carries besides, by name, such as {"temperature": 293.0}: the number or
            vector that a grain has unless it is given another.
        conduction: lets heat flow through contacts. It needs the field "temperature".
        stress: what the periodic box holds by growing and shrinking, in Pa, positive in compression; in N/m
            in 2D. One number for all periodic axes, or one or None for each axis.
        max_strain_rate: the fastest that it does so, in 1/s; by default a rate that is slow for that stress.
        sources: any `Source`s, which add grains as `step` runs.
        sinks: any `Sink`s, which remove them.
        meters: any `Meter`s, which count those that pass.

    Returns:
        The system, with every number checked and turned into an array.
    """
    anchor, length = in_two_parts("box_anchor", box_anchor), in_two_parts("box_length", box_length)
    if length.high.shape not in ((2,), (3,)):
        raise ValueError(f"box_length has shape {length.high.shape}; give one side for each of 2 or 3 axes")
    if not callable(law) or isinstance(law, type):
        raise TypeError(
            f"law is {law!r}; give Hooke(kn=...), Hertz(young=..., poisson=...) or Law(function, params)"
        )
    given = {
        "dt": dt,
        "gravity": gravity,
        "law": law,
        "walls": walls,
        "skin": skin,
        "periodic": periodic,
        "search": search,
        "shear_rate": shear_rate,
        "strain_rate": strain_rate,
        "body_force": body_force,
        "thermostat": thermostat,
        "bond": bond,
        "stress": stress,
        "max_strain_rate": max_strain_rate,
        "fields": fields,
        "conduction": conduction,
        "sources": sources,
        "sinks": sinks,
        "meters": meters,
    }
    dim = len(length.high)
    system = System(box_anchor=anchor.high, box_length=length.high, **as_system_fields(given, dim))
    system = system._with_precise(box_anchor=anchor, box_length=length)
    consistency.check_system_shapes(system, dim)
    consistency.check_system_values(system)
    check_flows(system)
    history_length(system)  # which raises if the law does not return what a law must
    return system


class Grains(NamedTuple):
    """What a user gives of each grain, checked and in arrays of one length."""

    r: Twofold
    v: Twofold
    omega: Twofold
    rad: Array
    mass: Array
    frozen: Array
    material: Array | None
    fields: Digits | None = None


def make_state(
    system: System,
    r: Numbers = (),
    rad: Numbers = (),
    mass: Numbers = (),
    v: Numbers | None = None,
    omega: Numbers | None = None,
    frozen: Numbers | None = None,
    *,
    material: Numbers | None = None,
    fields: Mapping[str, Numbers] | None = None,
    clump: Numbers | None = None,
    spare: int | None = None,
    seed: ArrayLike = 0,
    capacity: int | None = None,
    large_capacity: int | None = None,
    face_capacity: int | None = None,
) -> State:
    """Grains in `system`, with their neighbours found and their accelerations evaluated.

    Positions and velocities that are given in float64, as lists or NumPy arrays, keep their digits. It
    warns if the time step is too long for the law, or if the grains are too far from the origin for
    their size.

    Args:
        system: what `make_system` has returned.
        r: (n, dim) centres, in m. Leave out all grains to start empty, with the system's sources.
        rad: (n,) radii in m, or one for all.
        mass: (n,) in kg, or one for all.
        v: (n, dim) velocities, in m/s; zero by default.
        omega: (n, 3) angular velocities, or (n,) in 2D, in rad/s; zero by default.
        frozen: (n,) booleans. A frozen grain stays at rest, whatever velocity it is given.
        material: (n,) indices, from 0, into the law's parameters.
        fields: any of the system's `fields` by name, each with one value for all grains or one for each.
        clump: (n,) labels. Grains with the same one form a rigid body; -1 leaves a grain free.
        spare: how many empty rows to add for `insert`. With 0 or more, the state also allows `remove`.
            By default, as many as the system's sources need.
        seed: of the thermostat's noise and of the sources, a whole number of 32 bits.
        capacity: room for neighbours per grain; by default enough for this scene and for a dense packing.
        large_capacity: the same for grains far larger than most.
        face_capacity: the same for the faces of meshes near one grain.

    Returns:
        The state at time zero.
    """
    if not isinstance(system, System):
        raise TypeError(f"make_state takes the System first, not {type(system).__name__}")
    grains = checked_grains(
        system, r=r, rad=rad, mass=mass, v=v, omega=omega, frozen=frozen, material=material, fields=fields
    )
    sizes = {"capacity": capacity, "large_capacity": large_capacity, "face_capacity": face_capacity}
    asked = {name: size for name, size in sizes.items() if size is not None}
    for name, size in asked.items():
        checks.require_count(name, size)
    check_flows(system)

    count = len(grains.rad)
    if spare is not None:
        checks.require_count("spare", spare, 0)
    spare, kept = spare_rows.planned(system, spare, count)
    if spare is not None:
        _require_memory(count + spare, _CAPACITY[len(system.periodic)], system)
        grains = _with_empty_rows(grains, spare, system, rad)
    _require_room_in_box(grains.rad if system.sources else grains.rad[:count], system)
    state = _unlisted(grains, len(system.walls), _checked_seed(seed))
    if spare is not None:
        state = state.replace(active=jnp.arange(count + spare) < count, unplaced=jnp.int32(0))
    if clump is not None or any(map(len, kept)):
        state = state.replace(
            clumps=_clumps(np.full(count, -1) if clump is None else clump, count, state, kept)
        )

    state = state.replace(clock=state.clock.replace(wear=control.unworn(system.walls)))
    state = _listed(state, system.replace(sources=None, sinks=None, meters=None), asked)
    state = spare_rows.with_accounts(state, system, kept)
    if (flags := checks.known(state.clock.wall_flags)) is not None and (problems := control.faults(flags)):
        raise ValueError(problems[0])
    warn_of_long_steps(state, system)
    warn_of_thin_sinks(state, system)
    warn_of_lost_digits(state, system, came_rounded=getattr(r, "dtype", None) == np.float32)
    return state


def sketched(system: System, clump: Numbers | None = None, **grains: Any) -> State:
    """The grains that `make_state` would take, without a list: enough to choose a time step by."""
    return _unlisted(checked_grains(system, **grains), len(system.walls), np.uint32(0))


def _require_room_in_box(rad: Array, system: System) -> None:
    extent = laws.extent(system.law, rad)
    period = jnp.where(np.array(system.periodic), system.box_length, 0)
    if problem := checks.box_too_small(period, rad if extent is None else extent):
        raise ValueError(problem + ("" if extent is None else " (diameters include the law's reach)"))


def _checked_seed(seed: ArrayLike) -> Array | np.uint32:
    checks.require_shape("seed", seed, (), "it is one whole number")
    if isinstance(seed, jax.core.Tracer):
        return seed  # type: ignore[return-value]
    checks.require_real("seed", seed)
    rule = "a whole number that fits 32 bits"
    checks.require(
        "seed", np.asarray(seed, float), lambda x: (x % 1 == 0) & (x >= -(2**31)) & (x < 2**32), rule
    )
    return np.uint32(int(seed) % 2**32)  # type: ignore[arg-type]


def _clumps(labels: Numbers, count: int, state: State, kept: list[np.ndarray]) -> Clumps | None:
    """`kept` has the rows of the clumps that each source is to deliver."""
    checks.on_host("make_state, for `clump`,", labels)
    checks.require_real("clump", labels)
    given = np.asarray(labels)
    checks.require_shape("clump", given, (count,), f"r holds {count} grains")
    if given.dtype == bool:
        raise TypeError("clump holds True and False but must hold labels, such as np.where(chosen, 0, -1)")
    rule = "a whole number, or -1"
    checks.require("clump", given.astype(float), lambda x: (x % 1 == 0) & (x >= -1) & (x < 2**63), rule)
    padded = np.pad(given.astype(np.int64), (0, len(state.r) - count), constant_values=-1)
    for rows in kept:
        padded[rows] = padded.max() + 1 + np.arange(len(rows))[:, None]
    return clumps.labelled(padded, state.r, state.omega)


@functools.partial(jax.jit, static_argnums=1)
def _unlisted(grains: Grains, walls: int, seed: Array) -> State:
    count, dim = grains.r.high.shape
    state = State(
        r=grains.r.high,
        v=grains.v.high,
        a=jnp.zeros_like(grains.v.high),
        omega=grains.omega.high,
        alpha=jnp.zeros_like(grains.omega.high),
        rad=grains.rad,
        mass=grains.mass,
        frozen=grains.frozen,
        ID=jnp.arange(count, dtype=jnp.int32),
        stale=jnp.ones((), bool),
        neighbors=None,
        clock=prescribed_motion.started(walls, dim, grains.rad.dtype, seed),
        material=grains.material,
    )
    return state._with_precise(r=grains.r, v=grains.v, omega=grains.omega)._carrying(grains.fields)


def _with_empty_rows(grains: Grains, spare: int, system: System, size: Numbers) -> Grains:
    """They take the size of a typical grain or, if there is none, the one `size` given for all."""
    count = len(grains.rad)
    if system.sources:
        rad = spare_rows.radii(system, spare)
    elif count:
        rad = jnp.median(grains.rad)
    else:
        rad = system.box_length.min() / 1000 if np.ndim(size) else jnp.asarray(size)  # type: ignore[arg-type]
    has_materials = any(source.material is not None for source in system.sources or ())
    if grains.material is None and (has_materials or consistency.material_count(system)):
        grains = grains._replace(material=jnp.zeros(count, jnp.int32))
    center = (system.box_anchor + system.box_length / 2).astype(grains.rad.dtype)
    blank = jax.tree.map(lambda _: 0, grains)._replace(r=exactly(center), rad=rad, mass=1)
    blank = blank._replace(fields=for_grains(None, system.fields, 1))

    def extended(column: Array, fill: ArrayLike) -> Array:
        return jnp.concatenate([column, jnp.full((spare, *column.shape[1:]), fill, column.dtype)])

    return jax.tree.map(extended, grains, lax.stop_gradient(blank))


def _size_classes(state: State) -> tuple[int, Array | None]:
    """How many levels of cells the radii call for, and the rows of any grains far larger than most."""
    if (rad := checks.known(state.rad)) is None or not len(rad):
        return 1, None
    levels = int(np.clip(np.ceil(np.log(rad.max() / rad.min()) / np.log(_SIZE_CLASS)), 1, 6))
    large = np.flatnonzero(rad > _LARGE * np.median(rad))
    return levels, jnp.asarray(large, jnp.int32) if levels > 1 and len(large) else None


def _require_memory(count: int, capacity: int, system: System) -> None:
    """A step holds the old state, the new one, and a list that is being rebuilt."""
    numbers = _NUMBERS_PER_GRAIN + capacity * (1 + (history_length(system) or 0))
    what = f"stepping {count:,} grains with room for {capacity:,} neighbours each"
    cure = "use fewer, or if so many neighbours are unexpected, check the units of r and rad"
    require_memory(3 * int(count) * numbers * system.dt.dtype.itemsize, what, cure)


def _room_of_large(rad: np.ndarray, large: int, dim: int) -> int:
    """For a dense shell of small grains, if there are so many. Rounded up, to let scenes share kernels."""
    shell = (2 * (rad.max() / np.quantile(rad, 0.25) + 2)) ** (dim - 1) * (1 if dim == 3 else 2)
    return int(2 ** np.ceil(np.log2(min(shell, _CAPACITY[dim] + 4 * len(rad) / large))))


def _listed(state: State, system: System, asked: dict[str, int]) -> State:
    """With a list that has the room asked for, and otherwise the room needed."""
    dim, most = len(system.periodic), max(1, len(state.r) - 1)
    levels, large = _size_classes(state)
    grouped = state.active is not None or state.clumps is not None
    sizes = {
        "capacity": _CAPACITY[dim],
        "large_capacity": 1 if large is None else _room_of_large(np.asarray(state.rad), len(large), dim),
        "face_capacity": _FACE_CAPACITY[dim],
    }
    sizes |= asked
    while True:
        room = rebuild.Room(
            capacity=int(min(sizes["capacity"], most)),
            large_capacity=int(min(sizes["large_capacity"], most)),
            face_capacity=int(sizes["face_capacity"]),
            levels=levels,
        )
        _require_memory(len(state.r), room.capacity, system)
        empty = rebuild.empty(state.r, system, room, grouped, large)
        # Positions stay as given. The state stays stale, so that the first step may come with another system.
        started = step(state.replace(neighbors=empty), system, 0)
        started = started._with_precise(r=state._precise("r")).replace(stale=state.stale)
        short = [
            b for b in started._buffers() if checks.known(b.needed) is not None and int(b.needed) > b.capacity
        ]
        if not short:
            return started
        for buffer in short:
            if buffer.option in asked:
                raise ValueError(
                    f"{buffer.option} is {buffer.capacity} but a grain already has {buffer.needed} "
                    f"{buffer.name.split()[0]}; raise it or leave it out"
                )
            sizes[buffer.option] = with_margin(int(buffer.needed))


def checked_grains(
    system: System,
    r: Numbers | Twofold,
    rad: Numbers,
    mass: Numbers,
    v: Numbers | None = None,
    omega: Numbers | None = None,
    frozen: Numbers | None = None,
    material: Numbers | None = None,
    fields: Mapping[str, Numbers] | None = None,
) -> Grains:
    """What is not given is zero, or None for the material."""
    dim, centers = len(system.periodic), in_two_parts("r", r)
    if centers.high.shape == (0,):
        centers = centers.reshape(0, dim)
    if centers.high.ndim != 2 or centers.high.shape[1] != dim:
        raise ValueError(
            f"r has shape {centers.high.shape} but must have shape (n, {dim}), because the system is {dim}D"
        )
    count = len(centers.high)

    def checked(name: str, value: Array, item: tuple[int, ...] = ()) -> Array:
        if not item and value.shape in ((), (count, 1)):
            value = jnp.broadcast_to(value.reshape(-1), (count,))
        checks.require_shape(name, value, (count, *item), f"r holds {count} grains in {dim}D")
        checks.require(name, value, *(checks.POSITIVE if name in ("rad", "mass") else ()))
        return value

    def motion(name: str, value: Numbers | Twofold | None, item: tuple[int, ...]) -> Twofold:
        given = exactly(jnp.zeros((count, *item))) if value is None else in_two_parts(name, value)
        return jax.tree.map(lambda part: checked(name, part, item), given)

    flags = checked("frozen", checks.numbers("frozen", False if frozen is None else frozen, float))
    checks.require("frozen", flags, lambda x: (x == 0) | (x == 1), "True or False, such as kind == 2")
    indices = None
    if material is not None:
        last = (consistency.material_count(system) or 2**24) - 1
        indices = checked("material", checks.numbers("material", material, float))
        rule = f"a whole number from 0 to {last}, such as kind - 1"
        checks.require("material", indices, lambda x: (x % 1 == 0) & (x >= 0) & (x <= last), rule)
    return Grains(
        r=motion("r", centers, (dim,)),
        v=motion("v", v, (dim,)),
        omega=motion("omega", omega, spin_shape(dim)),
        rad=checked("rad", checks.quantity("rad", rad)),
        mass=checked("mass", checks.quantity("mass", mass)),
        frozen=flags != 0,
        material=None if indices is None else indices.astype(jnp.int32),
        fields=for_grains(fields, system.fields, count),
    )

"""Making a system and a state from what a user gives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from pallas_sim.geometry.vectors import spin_shape
from pallas_sim.kernels import require_memory
from pallas_sim.particles import checks, laws
from pallas_sim.particles.forces import clumps
from pallas_sim.particles.forces.contacts import history_length
from pallas_sim.particles.integrate import consistency
from pallas_sim.particles.model import periodic_box, prescribed_motion
from pallas_sim.particles.model.types import Bond, Langevin, State, System, as_system_fields, with_margin
from pallas_sim.particles.neighbors import rebuild
from pallas_sim.particles.setup.timestep import warn_of_long_steps
from pallas_sim.particles.stepping import step
from pallas_sim.particles.walls.shapes import Wall

_CAPACITY = {2: 10, 3: 16}  # neighbours of a grain in a dense packing of similar sizes, and a margin
_NUMBERS_PER_GRAIN = 28  # in a state, beside its list
_FACE_CAPACITY = {2: 4, 3: 8}
_SIZE_CLASS = 3.2  # the greatest ratio of radii within one level of cells
_LARGE = 2.5  # times the median radius


def make_system(
    dt: ArrayLike,
    box_anchor: Any,
    box_length: Any,
    law: Any,
    periodic: bool | Sequence[bool] = True,
    gravity: Any = None,
    walls: Sequence[Wall] = (),
    search: str = "auto",
    *,
    skin: ArrayLike | None = None,
    shear_rate: ArrayLike | None = None,
    strain_rate: Any = None,
    body_force: Any = None,
    thermostat: Langevin | None = None,
    bond: Bond | None = None,
) -> System:
    """A 2D or 3D system, by the length of `box_length`.

    Args:
        dt: the time step.
        box_anchor, box_length: the box's lowest corner and its sides. Grains may leave it along open axes.
        law: `Hooke`, `Hertz`, `JKR`, `DMT`, `LennardJones`, `WCA` or a `Law` of your own.
        periodic: for all axes, or one flag for each.
        gravity: an acceleration vector.
        walls: any of `Plane`, `Box`, `Cylinder`, `Cone` and `Mesh`.
        search: "cells", "sap" (sweep and prune), "all_pairs" or "auto". All find the same neighbours.
        skin: the gap within which grains are listed as neighbours; by default 0.15 mean diameters.
        shear_rate: d v_x / d y, imposed by Lees-Edwards boundaries.
        strain_rate: for each axis, the rate at which the logarithm of its period grows.
        body_force: a `BodyForce`, or a function of one grain.
        thermostat: a `Langevin` bath.
        bond: the material of the bonds that `particles.bond` makes.
    """
    box_length = checks.numbers("box_length", box_length, float)
    if np.shape(box_length) not in ((2,), (3,)):
        raise ValueError(
            f"box_length has shape {np.shape(box_length)}; give one side for each of 2 or 3 axes"
        )
    if not callable(law) or isinstance(law, type):
        raise TypeError(
            f"law is {law!r}; give Hooke(kn=...), Hertz(young=..., poisson=...) or Law(function, params)"
        )
    given = {"dt": dt, "box_anchor": box_anchor, "box_length": box_length, "gravity": gravity, "skin": skin}
    given |= {"law": law, "walls": walls, "periodic": periodic, "search": search, "bond": bond}
    given |= {"shear_rate": shear_rate, "strain_rate": strain_rate, "body_force": body_force}
    system = System(**as_system_fields(given | {"thermostat": thermostat}, len(box_length)))
    consistency.check_system_shapes(system, len(box_length))
    consistency.check_system_values(system)
    history_length(system)
    return system


def make_state(
    system: System,
    r: Any,
    rad: Any,
    mass: Any,
    v: Any = None,
    omega: Any = None,
    frozen: Any = None,
    *,
    material: Any = None,
    clump: Any = None,
    spare: int | None = None,
    seed: Any = 0,
    capacity: int | None = None,
    large_capacity: int | None = None,
    face_capacity: int | None = None,
) -> State:
    """Grains in `system`, with their neighbours found and their accelerations evaluated.

    Args:
        r, v: positions and velocities, (n, d).
        rad, mass: (n,), or one number for all.
        omega: angular velocities, (n, 3), or (n,) in 2D.
        frozen: (n,) booleans. A frozen grain stays at rest, whatever velocity it is given.
        material: (n,) indices, from 0, into the law's parameters.
        clump: (n,) labels. Grains with the same one form a rigid body; -1 leaves a grain free.
        spare: empty rows to add for `insert`. With 0 or more, the state also allows `remove`.
        seed: of the thermostat's noise.
        capacity: room for neighbours per grain; by default enough for this scene and for a dense packing.
        large_capacity, face_capacity: the same for grains far larger than most, and for faces of meshes.
    """
    if not isinstance(system, System):
        raise TypeError(f"make_state takes the System first, not {type(system).__name__}")
    grains = checked_grains(
        system, r=r, rad=rad, mass=mass, v=v, omega=omega, frozen=frozen, material=material
    )
    asked = {"capacity": capacity, "large_capacity": large_capacity, "face_capacity": face_capacity}
    asked = {name: size for name, size in asked.items() if size is not None}
    for name, size in asked.items():
        checks.require_count(name, size)
    state = _unlisted(system, grains, clump, spare, seed, rad)
    extent = laws.extent(system.law, grains["rad"])
    if problem := checks.box_too_small(
        periodic_box.period(system), grains["rad"] if extent is None else extent
    ):
        raise ValueError(problem + ("" if extent is None else " (diameters include the law's reach)"))
    state = _listed(state, system, asked)
    warn_of_long_steps(state, system)
    return state


def _unlisted(
    system: System, grains: dict[str, Any], clump: Any, spare: int | None, seed: Any, size: Any
) -> State:
    count, extras = len(grains["r"]), {}
    if spare is not None:
        checks.require_count("spare", spare, 0)
        _require_memory(count + spare, _CAPACITY[len(system.periodic)], system)
        grains = _with_empty_rows(grains, spare, system, size)
        extras = {"active": jnp.arange(count + spare) < count, "unplaced": jnp.int32(0)}
    r, omega = grains["r"], grains["omega"]
    if clump is not None:
        checks.on_host("make_state, for `clump`,", clump)
        checks.require_shape("clump", clump, (count,), f"r holds {count} grains")
        checks.require(
            "clump", np.asarray(clump, float), lambda x: (x % 1 == 0) & (x >= -1), "a whole number, or -1"
        )
        extras["clumps"] = clumps.labelled(
            np.pad(np.asarray(clump, np.int64), (0, spare or 0), constant_values=-1), r, omega
        )  # type: ignore[assignment]
    checks.require_shape("seed", seed, (), "it is one whole number")
    return State(**grains, **_blank(r, omega, len(system.walls), seed), neighbors=None, **extras)  # type: ignore[arg-type]


@functools.partial(jax.jit, static_argnums=2)
def _blank(r: Array, omega: Array, walls: int, seed: Array) -> dict[str, Any]:
    rates = {"a": jnp.zeros_like(r), "alpha": jnp.zeros_like(omega), "stale": jnp.ones((), bool)}
    return rates | {
        "ID": jnp.arange(len(r), dtype=jnp.int32),
        "clock": prescribed_motion.started(walls, r.shape[1], r.dtype, seed),
    }


def _with_empty_rows(grains: dict[str, Any], spare: int, system: System, size: Any) -> dict[str, Any]:
    """They take the size of a typical grain or, if there is none, the one `size` given for all."""
    count, side = len(grains["r"]), jax.lax.stop_gradient(system.box_length).min()
    typical = jnp.median(grains["rad"]) if count else side / 1000 if np.ndim(size) else size
    fill: dict[str, Any] = {
        "r": jax.lax.stop_gradient(periodic_box.center(system)),
        "rad": jax.lax.stop_gradient(typical),
        "mass": 1,
    }
    if grains["material"] is None and consistency.material_count(system):
        grains = grains | {"material": jnp.zeros(count, jnp.int32)}
    return {
        name: x
        if x is None
        else jnp.concatenate([x, jnp.full((spare, *x.shape[1:]), fill.get(name, 0), x.dtype)])
        for name, x in grains.items()
    }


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


def _listed(state: State, system: System, asked: dict[str, Any]) -> State:
    """With a list that has the room asked for, and otherwise the room needed."""
    dim, most = len(system.periodic), max(1, len(state.r) - 1)
    (levels, large), grouped = _size_classes(state), state.active is not None or state.clumps is not None
    sizes = {
        "capacity": _CAPACITY[dim],
        "large_capacity": 1 if large is None else _room_of_large(np.asarray(state.rad), len(large), dim),
        "face_capacity": _FACE_CAPACITY[dim],
    }
    sizes |= asked
    while True:
        pairs = (int(min(sizes[name], most)) for name in ("capacity", "large_capacity"))
        room = rebuild.Room(*pairs, int(sizes["face_capacity"]), levels)  # type: ignore[call-arg]
        _require_memory(len(state.r), room.capacity, system)
        empty = rebuild.empty(state.r, system, room, grouped, large)
        # Positions stay as given. The state stays stale, so that the first step may come with another system.
        started = step(state.replace(neighbors=empty), system, 0).replace(r=state.r)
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


def checked_grains(system: System, **given: Any) -> dict[str, Any]:
    """Arrays of the right shapes and types. What is not given is zero, or None for the material."""
    dim, r = len(system.periodic), checks.numbers("r", given["r"], float)
    r = r.reshape(0, dim) if r.shape == (0,) else r
    if r.ndim != 2 or r.shape[1] != dim:
        raise ValueError(
            f"r has shape {r.shape} but must have shape (n, {dim}), because the system is {dim}D"
        )
    count, grains = len(r), dict.fromkeys(["material"])
    items = {"r": (dim,), "v": (dim,), "omega": spin_shape(dim), "rad": (), "mass": (), "frozen": ()}
    for name, item in (items if given["material"] is None else items | {"material": ()}).items():
        missing = given[name] is None and name in ("v", "omega", "frozen")
        value = (
            jnp.zeros((count, *item))
            if missing
            else r
            if name == "r"
            else checks.numbers(name, given[name], float)
        )
        if not item and value.shape in ((), (count, 1)):
            value = jnp.broadcast_to(value.reshape(-1), (count,))
        checks.require_shape(name, value, (count, *item), f"r holds {count} grains in {dim}D")
        checks.require(name, value, *(checks.POSITIVE if name in ("rad", "mass") else ()))
        grains[name] = value
    checks.require(
        "frozen", grains["frozen"], lambda x: (x == 0) | (x == 1), "True or False, such as kind == 2"
    )
    if (material := grains["material"]) is not None:
        last = (consistency.material_count(system) or 2**24) - 1
        rule = f"a whole number from 0 to {last}, such as kind - 1"
        checks.require("material", material, lambda x: (x % 1 == 0) & (x >= 0) & (x <= last), rule)
        grains["material"] = material.astype(jnp.int32)
    return grains | {"frozen": grains["frozen"] != 0}

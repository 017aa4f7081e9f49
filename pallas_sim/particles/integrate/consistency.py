"""Whether a system makes sense, and whether a state fits it."""

from typing import Any

import jax
import numpy as np

from pallas_sim import checks
from pallas_sim.checks import NOT_NEGATIVE, POSITIVE
from pallas_sim.geometry.vectors import spin_shape
from pallas_sim.geometry.walls import validation
from pallas_sim.geometry.walls.shapes import Mesh, Wall
from pallas_sim.geometry.walls.tables import tabulated
from pallas_sim.particles.forces.contacts import history_length
from pallas_sim.particles.laws import TEMPERATURE, BuiltIn, Hooke
from pallas_sim.particles.model import control, fields, plane_areas
from pallas_sim.particles.model.neighbor_list import item_shapes
from pallas_sim.particles.model.types import State, System
from pallas_sim.particles.neighbors import rebuild

_RANGES = {
    **dict.fromkeys(("kn", "young", "epsilon", "radius", "tensile_strength", "shear_strength"), POSITIVE),
    "heat_capacity": POSITIVE,
    "poisson": (lambda x: (x > -1) & (x <= 0.5), "above -1 and at most 0.5"),
    "restitution": (lambda x: (x > 0) & (x <= 1), "above 0 and at most 1"),
    "cutoff": (lambda x: x >= 1, "at least 1, in units of sigma"),
}
_ONE_NUMBER = "it is one number; use jax.vmap for a batch of systems"


def _parameters(system: System, *parts: str) -> dict[str, Any]:
    owners = {part: getattr(system, part) for part in parts}
    owners = {part: x for part, x in owners.items() if x and (part != "law" or isinstance(x, BuiltIn))}
    return {
        f"{part}.{name}": x
        for part, owner in owners.items()
        for name, x in vars(owner).items()
        if x is not None and not isinstance(x, str)
    }


def material_count(system: System) -> int | None:
    """How many materials the law has parameters for; None if it takes any."""
    tables = {name: np.shape(x) for name, x in _parameters(system, "law", "conduction").items() if np.ndim(x)}
    if not tables:
        return None
    first, (count, *_) = next(iter(tables.items()))
    for name, shape in tables.items():
        if shape not in ((count,), (count, count)) or not count:
            raise ValueError(
                f"{name} has shape {shape} but must be one number, one per material or a square table, and "
                f"{first} is for {count} materials; use jax.vmap for a batch of systems"
            )
    if {len(tables.get(f"law.{name}", ())) for name in ("young", "poisson")} == {1, 2}:
        raise ValueError("law.young and law.poisson mix together; give both per material, or both as tables")
    return count


def check_system_shapes(system: System, dim: int) -> None:
    shapes = dict.fromkeys(("box_length", "box_anchor", "gravity", "periodic", "strain_rate"), (dim,))
    for name, shape in (shapes | dict.fromkeys(("dt", "skin", "shear_rate", "max_strain_rate"), ())).items():
        if (value := getattr(system, name)) is not None:
            checks.require_shape(name, value, shape, f"the simulation is in {dim}D" if shape else _ONE_NUMBER)
    for name, value in _parameters(system, "thermostat", "bond").items():
        checks.require_shape(name, value, (), _ONE_NUMBER)
    _check_fields(system)
    materials = material_count(system)
    for k, wall in enumerate(system.walls):
        _check_wall_shapes(f"walls[{k}]", wall, dim, materials)
    _check_stress_shapes(system, dim)
    if system.search not in ("auto", *rebuild.SEARCHES):
        raise ValueError(
            f"search is {system.search!r}; choose 'auto', {', '.join(map(repr, rebuild.SEARCHES))}"
        )
    if system.shear_rate is not None and not all(system.periodic[:2]):
        raise ValueError(
            "shear_rate needs x and y to be periodic; between walls, give a wall a velocity instead"
        )
    if dim == 2 and getattr(system.law, "twisting_friction", None) is not None:
        raise ValueError("law.twisting_friction has no meaning in 2D, where discs cannot twist; leave it out")


def _check_fields(system: System) -> None:
    fields.check_shapes(system.fields, system.walls)
    if system.conduction is None:
        return
    if np.shape((system.fields or {}).get(TEMPERATURE, ())) != ():
        raise ValueError(
            "conduction needs a field that is one number, the temperature of new grains; give make_system "
            f"fields={{{TEMPERATURE!r}: 293.0}}, and make_state any values for each grain"
        )
    for name, value in _parameters(system, "conduction").items():
        checks.require_shape(name, value, np.shape(value)[:1], "it is one number, or one for each material")


def _check_stress_shapes(system: System, dim: int) -> None:
    enclosed = [k for k, wall in enumerate(system.walls) if control.needs_area(wall)]
    if enclosed and (obstacle := plane_areas.why_no_areas(system.walls)):
        raise ValueError(f"walls[{enclosed[0]}].stress needs its `area`, as the system has {obstacle}")
    if (stress := system.stress) is None:
        if system.max_strain_rate is not None:
            raise ValueError("max_strain_rate is for a box that holds a `stress`")
        return
    each = stress if isinstance(stress, tuple) else [stress] * dim
    if len(each) != dim or any(np.ndim(x) for x in each if x is not None):
        raise ValueError(f"stress must be one number, or one or None for each of the {dim} axes")
    is_held = np.array([x is not None for x in each])
    if not any(system.periodic) or (
        isinstance(stress, tuple) and (is_held & ~np.array(system.periodic)).any()
    ):
        raise ValueError("stress is for periodic axes; along an open one, give a Plane a stress instead")


def _check_wall_shapes(name: str, wall: Wall, dim: int, materials: int | None) -> None:
    validation.check_shapes(name, wall, dim)
    if materials and wall.material >= materials:
        raise ValueError(
            f"{name}.material is {wall.material}, but the law has materials 0 to {materials - 1}"
        )


def check_system_values(system: System) -> None:
    for path, leaf in jax.tree.leaves_with_path(system):
        if "._low" not in (name := jax.tree_util.keystr(path)):
            checks.require(name.lstrip("."), leaf)
    checks.require("dt", system.dt, *POSITIVE)
    checks.require("box_length", system.box_length, *POSITIVE)
    if system.skin is not None:
        checks.require("skin", system.skin, *NOT_NEGATIVE)
    if system.strain_rate is not None:
        rule = "zero along an open axis; give a wall a velocity instead"
        checks.require(
            "strain_rate", system.strain_rate, lambda x: np.array(system.periodic) | (x == 0), rule
        )
    if system.max_strain_rate is not None:
        checks.require("max_strain_rate", system.max_strain_rate, *POSITIVE)
    barostat = control.barostat_of(system.stress, None, system.periodic)
    if barostat and system.strain_rate is not None:
        rule = "zero along an axis that holds a stress; leave that axis out of `stress`"
        checks.require(
            "strain_rate", system.strain_rate, lambda x: ~np.array(barostat.holds) | (x == 0), rule
        )
    for k, wall in enumerate(system.walls):
        validation.check_values(f"walls[{k}]", wall)
    for name, value in _parameters(system, "law", "thermostat", "bond", "conduction").items():
        checks.require(name, value, *_RANGES.get(name.partition(".")[2], NOT_NEGATIVE))
        if value.ndim == 2:
            checks.require(name, value, lambda x: x == x.T, "the same for both orders of a pair of materials")
    if isinstance(law := system.law, Hooke):
        if law.restitution is not None:
            checks.require("law.gamma_n", law.gamma_n, lambda x: x == 0, "left out when restitution is given")
        if law.rolling_friction is not None or law.twisting_friction is not None:
            checks.require(
                "law.kt", law.kt, lambda x: x > 0, "positive, as rolling and twisting use that spring"
            )


def check_kinds(state: State, system: System) -> None:
    if not isinstance(state, State) or not isinstance(system, System):
        raise checks.wrong_pair("particles", state, system)


def check_one_world(what: str, state: State, system: System) -> None:
    """For a measurement that needs no contacts, and so takes a frame too."""
    check_kinds(state, system)
    if state.r.ndim != 2:
        raise ValueError(f"this state holds frames or worlds; use jax.vmap(particles.{what}, (0, None))")


def check_fit(state: State, system: System) -> None:
    """Raises unless the state's shapes fit its list and the system."""
    check_kinds(state, system)
    if (known := state.neighbors) is None:
        raise ValueError(
            "this state is a frame, without contact history; continue from the rollout's final state, record "
            "whole states with record=lambda state: state, or start afresh with make_state"
        )
    if known.order.ndim != 1:
        raise ValueError(
            "this state holds a batch of worlds; step it with jax.vmap(particles.step, (0, None))"
        )
    count, dim = len(known.order), len(known.period)
    reason = f"the state was made with {count} grains in {dim}D; make_state makes one of another size"
    for names, item in (
        ("r v a", (dim,)),
        ("omega alpha", spin_shape(dim)),
        ("rad mass frozen ID material active", ()),
    ):
        for name in names.split():
            if (value := getattr(state, name)) is not None:
                checks.require_shape(f"state.{name}", value, (count, *item), reason)
    check_system_shapes(system, dim)
    fields.check_fit(state.fields, system.fields, count)
    if _room_for(system) != _room_in(state):
        raise ValueError(
            "the state has no room for this system's contact history: it was made for another number of "
            "walls, other kinds of wall or another kind of law; call make_state with this system"
        )
    if state.active is not None and item_shapes(known.anchors).group is None:  # type: ignore[attr-defined]
        raise ValueError("this state was made without empty rows; give make_state spare=0 or more")
    if state.clock.wear is None and any(isinstance(x, Mesh) and x._wears for x in system.walls):
        raise ValueError(
            "the state has no room for wear; make it with a system whose mesh has `archard` or `finnie`, "
            "which may be 0 until the wear is to count"
        )
    if state.bonds is not None and system.bond is None:
        raise ValueError(
            "the state has bonds, so the system needs their material: make_system(..., bond=Bond(...))"
        )


def _room_for(system: System) -> tuple[Any, ...]:
    walls = jax.eval_shape(tabulated, system.walls) if system.walls else None
    length = history_length(system)
    mesh = (walls.faces.vertices.high.shape, walls.faces.corners.shape) if walls and walls.faces else None
    return len(system.walls), length and (walls.part_count if walls else 0, length), mesh


def _room_in(state: State) -> tuple[Any, ...]:
    assert state.neighbors is not None
    faces = state.neighbors.faces
    mesh = faces and (faces.vertices.shape, faces.corners.shape)
    return len(state.clock.moved.shift), item_shapes(state.neighbors.links).wall_history, mesh

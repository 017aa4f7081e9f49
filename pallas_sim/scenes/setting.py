"""The system of a scene. Its keys are the arguments of the same things in Python."""

import dataclasses
from typing import Any

import numpy as np

from pallas_sim import particles
from pallas_sim.io.records import ParticleData
from pallas_sim.particles.integrate import consistency
from pallas_sim.particles.laws import HISTORIES
from pallas_sim.scenes import fields as user_fields
from pallas_sim.scenes import walls
from pallas_sim.scenes.sections import REQUIRED, Section

SYSTEM_KEYS = "dt box_anchor box_length periodic gravity search skin shear_rate strain_rate spare".split()  # noqa: SIM905
SYSTEM_KEYS += ["stress", "max_strain_rate"]
_LAWS = {
    "hooke": particles.Hooke,
    "hertz": particles.Hertz,
    "jkr": particles.JKR,
    "dmt": particles.DMT,
    "lennard_jones": particles.LennardJones,
    "wca": particles.WCA,
}
_WALLS = {
    "plane": particles.Plane,
    "box": particles.Box,
    "cylinder": particles.Cylinder,
    "cone": particles.Cone,
    "mesh": particles.Mesh,
}


def arguments(
    section: Section, kind: type, *more: str, without: tuple[str, ...] = (), dim: int = 3
) -> dict[str, Any]:
    """The fields of a dataclass. The section may also have `more` keys."""
    fields = [field for field in dataclasses.fields(kind) if field.name not in (*without, "_low")]
    section.allow([*more, *(field.name for field in fields)])

    def value(field: dataclasses.Field) -> Any:
        if field.name in ("inside", "active"):
            return section.flag(field.name, field.default)
        if field.name in walls.READERS:
            return walls.READERS[field.name](section, dim)
        if field.name == "history":
            return section.choice("history", HISTORIES, "stretch")
        if field.name == "fields":  # only the system knows their names
            return None
        if field.name == "material":
            return section.count("material", 0, least=0)
        return section.numbers(
            field.name, REQUIRED if field.default is dataclasses.MISSING else field.default
        )

    return {field.name: value(field) for field in fields}


def kind_of(section: Section, kinds: dict[str, Any]) -> Any:
    if "kind" not in section:  # it may be misspelt
        section.allow(
            {"kind", "file", "scale"} | {x.name for kind in kinds.values() for x in dataclasses.fields(kind)}
        )
    return kinds[section.choice("kind", kinds)]


def wall_of(section: Section, dim: int, *more: str) -> Any:
    if (kind := kind_of(section, _WALLS)) is particles.Mesh and "vertices" not in section:
        motion = arguments(
            section, kind, "kind", "file", "scale", *more, without=("vertices", "faces"), dim=dim
        )
        return particles.read_mesh(section.file(), section.positive("scale", 1), **motion)
    return kind(**arguments(section, kind, "kind", *more, dim=dim))


def dimension(section: Section) -> int:
    """That of the first vector in [system]."""
    for key in ("box_length", "box_anchor", "gravity", "periodic"):
        if isinstance(vector := section.values.get(key), list):
            if len(vector) not in (2, 3):
                raise section.wrong(key, "a list with an entry for each of 2 or 3 axes")
            return len(vector)
    return 3


def rounded_step(dt: float) -> float:
    """A round step divides round times."""
    decade = 10 ** np.floor(np.log10(dt))
    return decade * max(x for x in (1, 1.25, 1.6, 2, 2.5, 4, 5, 8) if x <= max(1, dt / decade))


def _bare(section: Section, data: ParticleData | None) -> particles.System:
    """The box may come from a file of grains. The law and a missing time step are filled in later."""
    vector = (dimension(section),)
    from_file = data is not None and "box_length" not in section
    anchor, length = (data.box_anchor, data.box_length) if data and from_file else ([0] * vector[0], REQUIRED)
    return particles.make_system(
        section.positive("dt", 1),
        section.numbers("box_anchor", anchor, vector),
        section.numbers("box_length", length, vector),
        particles.Hooke(kn=1),
        section.flag("periodic", data.periodic if data and from_file and data.periodic else True, vector[0]),
        section.numbers("gravity", None, vector),
        search=section.choice("search", ("auto", "cells", "sap", "all_pairs"), "auto"),
        skin=section.numbers("skin", None, ()),
        shear_rate=section.numbers("shear_rate", None, ()),
        strain_rate=section.numbers("strain_rate", None, vector),
        stress=walls.box_stress(section, vector[0]),
        max_strain_rate=section.positive("max_strain_rate", None),
    )


def _with(system: particles.System, **changes: Any) -> particles.System:
    system = system.replace(**changes)
    consistency.check_system_shapes(system, len(system.periodic))
    consistency.check_system_values(system)
    return system


def system_of(scene: Section, data: ParticleData | None) -> particles.System:
    """It grows part by part, so that a complaint is known to be about the last."""
    with (section := scene.table("system")).blamed():
        system = _bare(section, data)
    with (section := scene.table("law")).blamed():
        kind = kind_of(section, _LAWS)
        system = _with(system, law=kind(**arguments(section, kind, "kind")))
    with (section := scene.table("fields")).blamed():
        system = _with(system, fields=user_fields.declared(section))
    if "conduction" in scene and "temperature" not in section:
        raise scene.bad("conduction", "conduction needs a table [fields] with a line `temperature = ...`")
    for name, kind, more in (
        ("conduction", particles.Conduction, ()),
        ("thermostat", particles.Langevin, ()),
        ("bond", particles.Bond, ("gap", "pairs")),
    ):
        if name in scene:
            with (section := scene.table(name)).blamed():
                system = _with(system, **{name: kind(**arguments(section, kind, *more))})
    for section in scene.tables("walls"):
        with section.blamed():
            wall = wall_of(section, len(system.periodic)).replace(fields=user_fields.given(section, system))
            system = _with(system, walls=[*system.walls, wall])
    return system

"""The sources, sinks and flow meters of a scene."""

from typing import Any

import numpy as np

from pallas_sim import particles
from pallas_sim.geometry.walls.shapes import Wall
from pallas_sim.particles import State, System
from pallas_sim.particles.flows.checking import KINDS, check_flows
from pallas_sim.particles.model.flows import EVERY
from pallas_sim.scenes import fields
from pallas_sim.scenes.grains import GRAIN_KEYS, REGION_KEYS, region
from pallas_sim.scenes.sections import REQUIRED, Section

_BOX = (*REGION_KEYS, "lower", "upper")
_SHAPES = {
    "box": _BOX,
    "cylinder": ("point", "radius", "axis", "length"),
    "mesh": ("file", "scale", "vertices", "faces"),
    "plane": ("point", "normal"),
}
_TIMING = ("every", "interval")
KEYS = {
    "sources": (
        *("kind", *_BOX, *_SHAPES["cylinder"], *_SHAPES["mesh"], *GRAIN_KEYS, "template", "fields"),
        *("mass_rate", "total", "count", "until", "active", *_TIMING),
    ),
    "sinks": ("kind", *_BOX, *_SHAPES["cylinder"], "normal", "inside", "active", *_TIMING),
    "meters": ("point", "normal", "radius", *_BOX, *_TIMING),
}


def _shape(section: Section, *shapes: str) -> str:
    """As `kind` says, or else the keys."""
    given = [key for key in section.values if any(key in _SHAPES[shape] for shape in shapes)]
    likeliest = max(shapes, key=lambda shape: sum(key in _SHAPES[shape] for key in given))
    shape = section.choice("kind", shapes, likeliest)
    if "radius" in section and "point" not in section:
        raise section.bad("radius", "radius is a cylinder's, which needs a `point` too; a grain's is `rad`")
    if strays := [key for key in given if key not in _SHAPES[shape]]:
        raise section.bad(strays[0], f"the region is a {shape}, which has no {strays[0]}; give it one shape")
    return shape


def _box(section: Section, system: System, inside: bool = True) -> Wall:
    if "lower" not in section and "upper" not in section:
        anchor, length = region(section, system)
        return particles.Box(anchor, anchor + length, inside)
    for key in REGION_KEYS:
        section.one_of(key, "lower" if "lower" in section else "upper")
    lower, upper = (section.numbers(key, REQUIRED, (len(system.periodic),)) for key in ("lower", "upper"))
    if not (upper > lower).all():
        raise section.wrong("upper", "above `lower` on every axis")
    return particles.Box(lower, upper, inside)


def _region(section: Section, system: System, shape: str, inside: bool = True) -> Wall:
    vector = (len(system.periodic),)
    if shape == "box":
        return _box(section, system, inside)
    if shape == "mesh" and "vertices" in section:
        section.one_of("vertices", "file")
        return particles.Mesh(
            section.positive("scale", 1) * section.numbers("vertices"), section.numbers("faces")
        )
    if shape == "mesh":
        return particles.read_mesh(section.file(), section.positive("scale", 1))
    point = section.numbers("point", REQUIRED, vector)
    if shape == "plane":
        return particles.Plane(point, section.numbers("normal", REQUIRED, vector) * (1 if inside else -1))
    axis, length = section.numbers("axis", None, vector), section.positive("length", None)
    return particles.Cylinder(point, section.positive("radius"), axis, length, inside)


def _template(section: Section, dim: int) -> np.ndarray | None:
    if not isinstance(section.values.get("template"), str):
        return section.numbers("template", None)
    data = particles.read(section.file("template"), dim=dim)
    if data.rad is None:
        raise section.bad("template", "the template's file has no sizes; add a column of radii or diameters")
    return np.column_stack([data.r, data.rad])


def _amount(section: Section) -> dict[str, Any]:
    if not any(key in section for key in ("mass_rate", "total", "count")):
        raise section.bad("", "[[sources]] needs `mass_rate = ...` in kg/s, or `total = ...` grains, or both")
    section.one_of("mass_rate", "count", needed=False)
    amount = {
        "mass_rate": section.numbers("mass_rate", None, ()),
        "total": section.count("total", None, least=0),
        "count": section.count("count", None, most=10**5),
        "until": section.positive("until", None),
    }
    if "count" in section and not any(key in section for key in _TIMING):
        raise section.bad(
            "count", "count is how many come each time, so add `interval` or `every`; `total` is for all"
        )
    return amount


def _source(section: Section, system: System, every: int) -> particles.Source:
    section.one_of("density", "mass")
    return particles.Source(
        region=_region(section, system, _shape(section, "box", "cylinder", "mesh")),
        rad=section.numbers("rad", None if "template" in section else REQUIRED),
        **_amount(section),
        **{key: section.positive(key, None) for key in ("density", "mass")},
        **{key: section.numbers(key, None) for key in ("shares", "v", "v_spread", "omega")},
        by=section.choice("by", ("number", "mass"), "number"),
        template=_template(section, len(system.periodic)),
        material=section.count("material", 0, least=0) or None,
        fields=fields.given(section, system),
        active=section.flag("active", True),
        every=every,
    )


def _sink(section: Section, system: System, every: int) -> particles.Sink:
    shape, inside = _shape(section, "box", "plane", "cylinder"), section.flag("inside", True)
    if inside and shape == "box" and not any(key in section for key in _BOX):
        raise section.bad("", "this sink would empty the whole box; give its region, or `inside = false`")
    return particles.Sink(
        _region(section, system, shape, inside), active=section.flag("active", True), every=every
    )


def _meter(section: Section, system: System, every: int) -> particles.Meter:
    point, normal = (section.numbers(key, REQUIRED, (len(system.periodic),)) for key in ("point", "normal"))
    within: Wall | None = None
    if sides := [key for key in _BOX if key in section]:
        section.one_of(sides[0], "radius")
        within = _box(section, system)
    elif "radius" in section and normal.any():
        within = particles.Cylinder(point, section.positive("radius"), normal if len(normal) == 3 else None)
    return particles.Meter(point, normal, within, every=every)


def with_flows(scene: Section, system: System) -> System:
    """It grows part by part, so that a complaint is known to be about the last."""
    for kind, read in zip(KINDS, (_source, _sink, _meter)):
        for section in scene.tables(kind):
            place = next((key for key in ("box_length", "upper", "radius", "file") if key in section), "")
            with section.blamed({"region": place}):
                flow = read(section, system, section.steps(*_TIMING, float(system.dt), EVERY))
                system = system.replace(**{kind: [*(getattr(system, kind) or ()), flow]})
                check_flows(system)
    return system


def accounts(state: State, system: System) -> dict[str, Any]:
    """The columns of the measure `flows`."""
    found: dict[str, Any] = {}
    for kind in KINDS:
        names = ("count", "mass", "missing_count", "missing_mass")[: 4 if kind == "sources" else 2]
        for k, account in enumerate(getattr(state, kind) or ()):
            found |= {f"{kind[:-1]}{k}_{name}": getattr(account, name) for name in names}
    return found


def report(state: State, system: System, names: dict[str, str]) -> list[str]:
    """A line for each source, sink and meter."""
    lines = []
    for kind, verb in zip(KINDS, ("delivered", "removed", "counted")):
        for k, account in enumerate(getattr(state, kind) or ()):
            name = names.get(f"{kind[:-1]}{k}")
            title = f"{kind}[{k}]" + (f", {name}," if name else "")
            things = "grains" if getattr(account, "rows", None) is None else "clumps"
            line = f"{title} {verb} {int(account.count):,} {things}, {float(account.mass):.6g} kg"
            total = getattr(getattr(system, kind)[k], "total", None)
            if total is not None and (rest := int(total - account.count)) > 0:
                line += f": {rest:,} short of its total of {int(total):,}"
            lines.append(line)
    return lines

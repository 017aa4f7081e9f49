"""Whether a system's sources, sinks and meters make sense, and whether a state keeps accounts of them."""

import dataclasses
from typing import Any

import numpy as np

from pallas_sim import checks
from pallas_sim.checks import NOT_NEGATIVE, POSITIVE
from pallas_sim.geometry.vectors import spin_shape
from pallas_sim.geometry.walls.shapes import Box, Cylinder, Mesh, Plane, Wall
from pallas_sim.particles.flows import regions, sizes
from pallas_sim.particles.integrate.consistency import material_count
from pallas_sim.particles.model.fields import require_known
from pallas_sim.particles.model.flows import Flow, Meter, Source
from pallas_sim.particles.model.types import State, System

KINDS = ("sources", "sinks", "meters")
_REGIONS: dict[str, tuple[type, ...]] = {
    "sources": (Box, Cylinder, Mesh),
    "sinks": (Box, Cylinder, Plane),
    "meters": (Box, Cylinder),
}
_GEOMETRY = ("lower", "upper", "point", "radius", "axis", "length", "normal", "vertices", "faces", "inside")
_RANGES = {
    **dict.fromkeys(("density", "mass", "count"), POSITIVE),
    **dict.fromkeys(("mass_rate", "total", "until", "v_spread", "material"), NOT_NEGATIVE),
}


def check_flows(system: System) -> None:
    """Values are checked where they are known."""
    dim = len(system.periodic)
    for kind in KINDS:
        for k, flow in enumerate(getattr(system, kind) or ()):
            name = f"{kind}[{k}]"
            checks.require_count(f"{name}.every", flow.every)
            checks.require_steps(f"{name}.every", flow.every)
            _check_numbers(name, flow, dim)
            if flow.region is not None or not isinstance(flow, Meter):
                _check_region(f"{name}.region", flow.region, _REGIONS[kind], dim)
            if isinstance(flow, Meter):
                checks.require_direction(f"{name}.normal", flow.normal, "the way that counts as forwards")
            if isinstance(flow, Source):
                _check_source(name, flow, dim, material_count(system))
                _check_fields(f"{name}.fields", flow.fields or {}, system)


def _check_numbers(name: str, flow: Flow, dim: int) -> None:
    shapes = dict.fromkeys(("v", "point", "normal"), (dim,)) | {"omega": spin_shape(dim)}
    for field, value in flow._numbers().items():
        if field not in ("rad", "shares", "template"):
            shape = shapes.get(field, ())
            reason = f"the simulation is in {dim}D" if shape else "it is one number"
            checks.require_shape(f"{name}.{field}", value, shape, reason)
        checks.require(f"{name}.{field}", value, *_RANGES.get(field, ()))


def _check_region(name: str, region: Any, kinds: tuple[type, ...], dim: int) -> None:
    if not isinstance(region, kinds):
        choices = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} is a {type(region).__name__} but must be a particles.{choices}")
    assert isinstance(region, Wall)
    for field in dataclasses.fields(region):  # type: ignore[arg-type]
        if (value := getattr(region, field.name)) is None or field.name[0] == "_":
            continue
        if field.name in _GEOMETRY:
            shape = region._shapes(dim).get(field.name, ())
            checks.require_shape(f"{name}.{field.name}", value, shape, f"the simulation is in {dim}D")
        elif field.default is None:
            raise ValueError(
                f"{name} has a {field.name}, but a region is no wall and stays put; leave it out"
            )
    region._check_values(name)


def _check_amount(name: str, source: Source) -> None:
    if source.mass_rate is None and source.total is None and source.count is None:
        raise ValueError(f"{name} needs a mass_rate, or a total number of grains, or both")
    if source.mass_rate is not None and source.count is not None:
        raise ValueError(f"{name} has a count and a mass_rate, which both set its rate; leave one out")
    if (source.density is None) == (source.mass is None):
        raise ValueError(f"{name} takes one of density or mass")


def _check_grains(name: str, source: Source, dim: int) -> None:
    if source.by not in ("number", "mass"):
        raise ValueError(f"{name}.by is {source.by!r}; choose 'number' or 'mass'")
    if source.rad is not None:
        sizes.check_sizes(*sizes.distribution(source), f"{name}.")
    elif source.template is None or source.shares is not None:
        raise ValueError(f"{name} needs rad, the radius of its grains or their sizes")
    if (template := source.template) is not None:
        if template.ndim != 2 or template.shape[1] != dim + 1 or len(template) < 2:
            raise ValueError(
                f"{name}.template has shape {template.shape} but must have a row for each of two or more "
                f"spheres, with {dim} coordinates and then the radius"
            )
        checks.require(f"{name}.template's radius", template[:, -1], *POSITIVE)


def _check_source(name: str, source: Source, dim: int, materials: int | None) -> None:
    _check_amount(name, source)
    _check_grains(name, source, dim)
    if source.material is not None and materials:
        rule = f"one of the law's materials, 0 to {materials - 1}"
        checks.require(f"{name}.material", source.material, lambda x: x < materials, rule)
    region = source.region
    if not getattr(region, "inside", True):
        raise ValueError(f"{name}.region has inside=False, but a source fills the inside; leave it out")
    if isinstance(region, Cylinder) and dim == 3 and region.length is None:
        raise ValueError(f"{name}.region is an endless cylinder; give it a length")
    if isinstance(region, Mesh):
        checks.require(f"the area of {name}.region", regions.areas(region).sum(), *POSITIVE)
    reach, width = checks.known(sizes.sample(source, dim).reach), checks.known(regions.narrowest(region))
    if reach is not None and width is not None and width < 2 * reach.max() * (1 - 1e-5):
        raise ValueError(f"the region is narrower than a grain, {2 * reach.max():g}, in {name}; enlarge it")


def _check_fields(name: str, given: Any, system: System) -> None:
    require_known(name, given, system.fields)
    for field, value in given.items():
        shape = system.fields[field].shape if system.fields and value.ndim else ()
        checks.require_shape(f"{name}[{field!r}]", value, shape, "so has the system's field")


def check_accounts(state: State, system: System) -> None:
    """Raises unless the state was made for such sources, sinks and meters. A system may leave all out."""
    for kind in KINDS:
        flows, accounts = getattr(system, kind) or (), getattr(state, kind) or ()
        if flows and len(flows) != len(accounts):
            raise ValueError(
                f"the system has {len(flows)} {kind} but the state was made for {len(accounts)}; call "
                "make_state with all that the run will need, and switch them with `active`"
            )
    for k, (source, supply) in enumerate(zip(system.sources or (), state.sources or ())):
        if source._members != (1 if supply.rows is None else np.shape(supply.rows)[1]):
            raise ValueError(
                f"sources[{k}].template has another number of spheres than the state was made for"
            )
        if source.material is not None and state.material is None:
            raise ValueError(f"sources[{k}] has a material but the state has none; give make_state material=")

"""The user's fields in a scene: [fields] names them, and other tables give values by the key `fields`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_sim.io.records import ParticleData
from pallas_sim.particles import State, System
from pallas_sim.particles.measurement.measure import present_rows
from pallas_sim.particles.model.fields import for_grains
from pallas_sim.scenes.sections import Section, suggestion


def declared(section: Section) -> dict[str, Any]:
    return {name: section.numbers(name) for name in section.values}


def given(section: Section, system: System) -> dict[str, Any] | None:
    """The values under a table's key `fields`."""
    if "fields" not in section:
        return None
    if not isinstance(values := section.values["fields"], dict):
        raise section.wrong("fields", "names with values, such as {temperature = 400}")
    for name in values:
        if name not in (system.fields or ()):
            cure = suggestion(name, system.fields) if system.fields else "name it under [fields] first"
            raise section.bad("fields", f"there is no field {name!r}; {cure}")
    return {
        name: dataclasses.replace(section, values={"fields": x}).numbers("fields")
        for name, x in values.items()
    }


def _columns(data: ParticleData, system: System) -> dict[str, np.ndarray]:
    """Those of a file that are named as `write` names a field's."""
    found = {}
    for name, default in (system.fields or {}).items():
        headings = [f"{name}_{k}" for k in range(len(default))] if default.ndim else [name]
        if all(heading in data.extra for heading in headings):
            found[name] = np.stack([data.extra[x] for x in headings], 1).reshape(-1, *default.shape)
    return found


def of_group(
    section: Section, data: ParticleData | None, system: System, count: int
) -> dict[str, np.ndarray]:
    """Every field for each grain: as the table says, or else its file, or else [fields]."""
    values = (_columns(data, system) if data else {}) | (given(section, system) or {})
    return {name: x.on_host() for name, x in (for_grains(values, system.fields, count) or {}).items()}


def summary(state: State, system: System) -> dict[str, Any]:
    """The least, the greatest and the mean by mass of each field, over all grains."""
    present = present_rows(state)
    found: dict[str, Any] = {}
    mass = jnp.where(present, state.mass, 0)
    for name, values in (state.fields or {}).items():
        columns = {name: values} if values.ndim == 1 else {f"{name}_{k}": x for k, x in enumerate(values.T)}
        for heading, x in columns.items():
            numbers = {
                "min": x.min(where=present, initial=np.inf),
                "mean": jnp.where(present, mass * x, 0).sum() / mass.sum(),
                "max": x.max(where=present, initial=-np.inf),
            }
            found |= {f"{heading}_{kind}": jnp.where(present.any(), y, np.nan) for kind, y in numbers.items()}
    return found

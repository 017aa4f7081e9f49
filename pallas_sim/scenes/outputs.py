"""What a scene writes as it runs: frames of the grains, and tables of measurements."""

import dataclasses
import pathlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_sim import particles
from pallas_sim.io import columns, formats
from pallas_sim.io.text import write_text
from pallas_sim.particles import State, System
from pallas_sim.particles.measurement.faces import FaceLoads
from pallas_sim.scenes import fields, flows
from pallas_sim.scenes.sections import Section

OUTPUT_KEYS = ("file", "every", "interval", "measure")
_FRAMES = 100  # of a run, unless the scene says otherwise


def _amount(state: State, system: System) -> dict[str, Any]:
    moving = ~state.frozen if state.active is None else ~state.frozen & state.active
    return {"count": moving.sum(), "mass": jnp.where(moving, state.mass, 0).sum()}


def load_columns(loads: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for k in range(len(loads.force)):
        for name, vector in (("force", loads.force[k]), ("torque", loads.torque[k])):
            parts = zip("xyz", vector) if vector.ndim else [("z", vector)]
            found |= {f"wall{k}_{name}_{axis}": value for axis, value in parts}
    return found


def _wall_stress(state: State, system: System) -> dict[str, Any]:
    loads = particles.wall_loads(state, system)
    planes = [k for k, wall in enumerate(system.walls) if isinstance(wall, particles.Plane)]
    return {f"wall{k}_{name}": getattr(loads, name)[k] for k in planes for name in ("area", "stress")}


def _wall_shifts(state: State, system: System) -> dict[str, Any]:
    shifts = enumerate(state.clock.moved.shift)
    return {f"wall{k}_shift_{axis}": x for k, shift in shifts for axis, x in zip("xyz", shift)}


def _box(state: State, system: System) -> dict[str, Any]:
    return {f"box_length_{axis}": x for axis, x in zip("xyz", particles.box(state, system)[1])}


def _face_loads(state: State, system: System) -> dict[str, Any]:
    """These have a row for each face, and so are for a .pvd file and not for a table."""
    has_faces = any(isinstance(wall, particles.Mesh) for wall in system.walls)
    found = vars(particles.face_loads(state, system)) if has_faces else {}
    return {name: x for name, x in found.items() if x is not None}


def _stress(state: State, system: System) -> dict[str, Any]:
    tensor = particles.stress(state, system)
    return {f"stress_{a}{b}": value for a, row in zip("xyz", tensor) for b, value in zip("xyz", row)}


MEASURES: dict[str, Callable[[State, System], dict[str, Any]]] = {
    "amount": _amount,
    "flows": flows.accounts,
    "energies": lambda *scene: {f"{name}_energy": x for name, x in vars(particles.energies(*scene)).items()},
    "wall_loads": lambda *scene: load_columns(particles.wall_loads(*scene)),
    "wall_stress": _wall_stress,
    "wall_shifts": _wall_shifts,
    "face_loads": _face_loads,
    "box": _box,
    "stress": _stress,
    "packing_fraction": lambda *scene: {"packing_fraction": particles.packing_fraction(*scene)},
    "coordination": lambda *scene: {"coordination": particles.coordination(*scene)},
    "drum_angle": lambda *scene: {"drum_angle": particles.drum_angle(*scene)},
    "heap_angle": lambda *scene: {"heap_angle": particles.heap_angle(*scene)},
    "fields": fields.summary,
}


def renamed(column: str, names: dict[str, str]) -> str:
    """With the `name` of a table in place of its label: wall2_force_z may become gate_force_z."""
    label, joint, rest = column.partition("_")
    return names.get(label, label) + joint + rest


@dataclasses.dataclass(frozen=True)
class Output:
    path: pathlib.Path
    every: int | None  # steps; None for a format of one frame, which gets the last
    measures: tuple[str, ...]  # none for the grains themselves

    def write(
        self, state: State, system: System, measured: dict[str, Any], goes_on: bool, stage: dict[str, int]
    ) -> None:
        """Adds to the file if that `goes_on`. `stage` has the column of that name, if there is one."""
        append = self.every is not None and goes_on and self.path.exists()
        if self.measures in ((), ("face_loads",)):
            faces = FaceLoads(**measured["face_loads"]) if self.measures and measured["face_loads"] else None
            return particles.write(self.path, state, system, append=append, faces=faces)
        row = {"step": state.clock.steps, "time": state.time, **stage}
        row |= {name: x for measure in self.measures for name, x in sorted(measured[measure].items())}
        lines = columns.rows([np.asarray(x)[None] for x in row.values()], ",")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        write_text(self.path, lines if append else [",".join(row) + "\n", *lines], append)


def _output(section: Section, steps: int, dt: float, known: Iterable[str]) -> Output:
    path, names = section.file(exists=False), section.values.get("measure", [])
    measures = [section.among("measure", x, known) for x in (names if isinstance(names, list) else [names])]
    with section.blamed():
        kind = formats.suffix(path)
    if "face_loads" in measures:
        if kind != "pvd" or len(set(measures)) > 1:
            raise section.bad(
                "measure", "face_loads go with the grains into a .pvd file, and with nothing else"
            )
    elif measures and kind != "csv":
        raise section.bad("file", "measurements make a table, so the file's name must end in .csv")
    if kind not in formats.SERIES and (key := section.one_of("every", "interval", needed=False)):
        raise section.bad(
            key, f"a .{kind} file holds the last frame only; leave {key} out, or write a .pvd file"
        )
    every = section.steps("every", "interval", dt, 0) if kind in formats.SERIES else None
    return Output(path, every, tuple(dict.fromkeys(measures)))


def require_same_columns(
    sections: Sequence[Section], outputs: Sequence[Output], earlier: Sequence[Output]
) -> None:
    """As in the `earlier` stages."""
    for section, output in zip(sections, outputs):
        if any(x.path == output.path and x.measures != output.measures for x in earlier):
            raise section.bad("measure", "a file keeps its columns, so give these measures a new `file` too")


def outputs_of(
    sections: Sequence[Section],
    inputs: Sequence[pathlib.Path],
    steps: int,
    dt: float,
    known: Iterable[str] = tuple(MEASURES),
) -> tuple[list[Output], int]:
    """The outputs, and the steps between the frames that serve them all. `known` are the measures."""
    outputs, taken = (
        [_output(section, steps, dt, known) for section in sections],
        [x.resolve() for x in inputs],
    )
    least = min((output.every for output in outputs if output.every), default=max(1, steps // _FRAMES))
    for k, (section, output) in enumerate(zip(sections, outputs)):
        if output.path.resolve() in taken or output.path.is_dir():
            raise section.bad(
                "file", f"{output.path} is an input, a folder or another output; choose a new name"
            )
        taken.append(output.path.resolve())
        if "every" in section and (output.every or 0) % least:
            raise section.wrong(
                "every", f"a multiple of {least}, the steps between the most frequent outputs"
            )
        if output.every is not None:
            multiple = max(1, round((output.every or steps / _FRAMES) / least))
            outputs[k] = dataclasses.replace(output, every=multiple * least)
    return outputs, least

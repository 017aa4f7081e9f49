"""A scene of the material point method: [[materials]] and [[blocks]] in place of [law] and [[grains]]."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from pallas_sim import mpm, particles
from pallas_sim.scenes import changes, outputs, setting
from pallas_sim.scenes.scene import Progress, Scene, Stage
from pallas_sim.scenes.sections import MOST_STEPS, Section

_TABLES = ("run", "system", "materials", "blocks", "walls", "outputs", "stages")
_KEYS = {
    "run": ("steps", "time", "float64"),
    "system": ("dt", "box_anchor", "box_length", "cell", "gravity", "periodic"),
    "blocks": ("box_anchor", "box_length", "per_cell", "file", "volume", "density", "v", "material"),
    "outputs": outputs.OUTPUT_KEYS,
}
_STAGE_KEYS = ("name", "time", "steps", "system", "walls", "outputs")
_MATERIALS = {"elastic": mpm.Elastic, "sand": mpm.Sand, "mu_i": mpm.MuI, "fluid": mpm.Fluid, "snow": mpm.Snow}
_OF_THE_GRID = ("box_anchor", "box_length", "cell", "periodic")
_MOST_PARTICLES = 10**8


def is_continuum(scene: Section) -> bool:
    system = scene.values.get("system")
    return "materials" in scene or "blocks" in scene or (isinstance(system, dict) and "cell" in system)


def _extent(state: mpm.State, system: mpm.System) -> dict[str, Any]:
    center = jnp.sum(state.mass[:, None] * state.r, 0) / state.mass.sum()
    vectors = {"center": center, "lowest": state.r.min(0), "highest": state.r.max(0)}
    return {f"{name}_{axis}": x for name, vector in vectors.items() for axis, x in zip("xyz", vector)}


_MEASURES: dict[str, Callable[[mpm.State, mpm.System], dict[str, Any]]] = {
    "amount": lambda state, _: {"count": len(state.mass), "mass": state.mass.sum()},
    "energies": lambda state, _: {"kinetic_energy": jnp.sum(state.mass[:, None] * state.v**2) / 2},
    "extent": _extent,
    "wall_loads": lambda *scene: outputs.load_columns(mpm.wall_loads(*scene)),
    "wall_shifts": outputs.MEASURES["wall_shifts"],  # type: ignore[dict-item]
}


class _Output(outputs.Output):
    def write(self, state: Any, system: Any, measured: Any, goes_on: bool, stage: dict[str, int]) -> None:
        if self.measures:
            return super().write(state, system, measured, goes_on, stage)
        mpm.write(self.path, state, system, append=self.every is not None and goes_on and self.path.exists())


class Continuum(Scene):
    """A `Scene` whose states and systems are those of `mpm`."""

    @property
    def step(self) -> Callable[..., Any]:
        return mpm.step

    def begin_next(self, state: Any) -> Any:
        self.progress = Progress(
            self.progress.stage + 1, int(state.clock.steps), float(state.clock.time.on_host())
        )
        if any(map(self._is_new, self.stage.outputs)):
            self.write(self.record(state))
        return state

    def report(self, state: Any) -> list[str]:
        return []

    def record(self, state: Any) -> Any:
        names = {name for output in self.stage.outputs for name in output.measures}
        return state.frame(), {name: _MEASURES[name](state, self.system) for name in sorted(names)}  # type: ignore[arg-type]


def _material(section: Section) -> Any:
    if "density" in section:
        raise section.bad("density", "density belongs under [[blocks]]")
    kind = setting.kind_of(section, _MATERIALS)
    with section.blamed():
        return kind(**setting.arguments(section, kind, "kind", "name"))._checked(section.values["kind"])


def _wall(section: Section, dim: int) -> Any:
    if section.flag("sticky", False) and "friction" in section:
        raise section.bad("friction", "a sticky wall does not slip, so it has no friction; leave one out")
    if section.numbers("friction", 0, ()) < 0:
        raise section.wrong("friction", "zero or more")
    return setting.wall_of(section, dim, "sticky", "friction")


def _system(scene: Section) -> mpm.System:
    """A time step that the scene leaves out is filled in later."""
    section = scene.table("system")
    vector = (setting.dimension(section),)
    if not (materials := [_material(x) for x in scene.tables("materials")]):
        raise scene.bad("blocks", "the scene has no material; add [[materials]] with a line `kind = ...`")
    given = {
        "dt": section.positive("dt", 1e-12),
        "box_anchor": section.numbers("box_anchor", [0] * vector[0], vector),
        "box_length": section.numbers("box_length", shape=vector),
        "cell": section.positive("cell"),
        "gravity": section.numbers("gravity", None, vector),
        "periodic": section.flag("periodic", False, vector[0]),
    }
    with section.blamed():
        system = mpm.make_system(**given, material=materials)
    walls, sections = [], scene.tables("walls")
    for k, wall in enumerate(sections):  # one by one, so that a complaint is known to be about the last
        with wall.blamed():
            walls.append(_wall(wall, vector[0]))
            system = mpm.make_system(
                **given,
                material=materials,
                walls=walls,
                sticky=[x.flag("sticky", False) for x in sections[: k + 1]],
                wall_friction=[x.numbers("friction", 0.0, ()) for x in sections[: k + 1]],
            )
    return system


def _material_index(block: Section, materials: Sequence[Section]) -> int:
    names = [str(x.values.get("name", x.values["kind"])) for x in materials]
    if not isinstance(given := block.values.get("material"), str):
        if given is None and len(names) > 1:
            raise block.bad("", f"say which material this is, as in `material = '{names[0]}'`")
        return block.count("material", 0, 0, len(names) - 1)
    if names.count(name := block.among("material", given, [x.lower() for x in names])) > 1:
        raise block.bad("material", f"several materials are called {name}; give each a `name` of its own")
    return [x.lower() for x in names].index(name)


def _points(block: Section, system: mpm.System) -> tuple[np.ndarray, float]:
    dim = len(system.periodic)
    if block.one_of("file", "box_length") == "file":
        block.allow(("file", "volume", "density", "v", "material"))
        return particles.read(block.file(), dim=dim).r, block.positive("volume")
    if "volume" in block:
        raise block.bad("volume", "volume is for the particles of a file; in a box, per_cell sets it")
    lower = block.numbers("box_anchor", system._precise("box_anchor").on_host(), (dim,))
    sides, per_cell = block.numbers("box_length", shape=(dim,)), block.count("per_cell", 2, most=16)
    if (sides <= 0).any():
        raise block.wrong("box_length", "positive")
    if (count := np.prod(sides * per_cell / float(system.cell))) > _MOST_PARTICLES:
        raise block.bad(
            "box_length", f"this block has {count:.2g} particles; check its units, and those of cell"
        )
    r, volume = mpm.fill(system, lower, lower + sides, per_cell)
    if not len(r):
        raise block.bad("", "this block lies inside a solid wall; check the wall's normal, or its `inside`")
    return r, volume


def _state(scene: Section, system: mpm.System) -> mpm.State:
    groups: list[dict[str, np.ndarray]] = []
    if not (blocks := scene.tables("blocks")):
        raise scene.bad(
            "materials", "the scene has no particles; add [[blocks]] with a box_length and a density"
        )
    for block in blocks:
        with block.blamed():
            r, volume = _points(block, system)
        if (
            any(((r > x["r"].min(0)) & (r < x["r"].max(0))).all(1).any() for x in groups)
            and "file" not in block
        ):
            raise block.bad("", "this block overlaps an earlier one; change its box_anchor or box_length")
        shared = {
            "volume": volume,
            "density": block.positive("density"),
            "v": block.numbers("v", np.zeros(r.shape[1]), r.shape[1:]),
            "material": _material_index(block, scene.tables("materials")),
        }
        groups.append(
            {"r": r} | {key: np.broadcast_to(x, (len(r), *np.shape(x))) for key, x in shared.items()}
        )
    with blocks[-1].blamed():
        columns: dict[str, Any] = {key: np.concatenate([x[key] for x in groups]) for key in groups[0]}
        return mpm.make_state(system, **columns)


def _stage(section: Section | None, tables: Section, system: mpm.System, most: int) -> Stage:
    dt, written = float(system.dt), tables.tables("outputs")
    steps = most if section is None else section.steps("steps", "time", dt)
    inputs = [x.file() for name in ("blocks", "walls") for x in tables.tables(name) if "file" in x]
    found, every = outputs.outputs_of(written, [tables.path, *inputs], steps, dt, _MEASURES)
    name = section and section.values.get("name")
    return Stage(name, system, steps, np.inf, [_Output(**vars(x)) for x in found], every)  # type: ignore[arg-type]


def check_keys(scene: Section) -> None:
    for key in ("law", "grains", "sources", "sinks"):
        if key in scene:
            raise scene.bad(
                key, f"{key} is for grains, but cell, [[materials]] and [[blocks]] make a continuum"
            )
    scene.allow(_TABLES, {name: _KEYS[name] for name in ("run", "system")})
    for stage in scene.tables("stages"):
        stage.allow(_STAGE_KEYS)
    for tables in changes.settings_of(scene):
        for name, keys in _KEYS.items():
            for section in [tables.table(name)] if name in ("run", "system") else tables.tables(name):
                section.allow(keys)
        for key in _OF_THE_GRID:
            if tables.table("system").values.get(key) != scene.table("system").values.get(key):
                raise tables.table("system").bad(key, f"no stage may change {key}")


def built(scene: Section, float64: bool, length: Callable[[Section, float], tuple[int, float]]) -> Continuum:
    """`length(scene, dt)` is that of the whole run, in steps and in time."""
    settings, names = changes.settings_of(scene), changes.names_of(scene)
    systems = [_system(tables) for tables in settings]
    state = _state(scene, systems[0])
    suggested = setting.rounded_step(mpm.suggest_dt(state, systems[0]))
    systems = [x if "dt" in y.table("system") else x.replace(dt=suggested) for x, y in zip(systems, settings)]
    most_steps, most_time = length(scene, float(systems[0].dt))
    stages: list[Stage] = []
    for section, tables, system in zip(scene.tables("stages") or [None], settings, systems):  # type: ignore[list-item]
        stage = _stage(section, tables, system, most_steps)
        if section is None:  # so that --steps may lengthen the run
            stage = dataclasses.replace(stage, steps=MOST_STEPS)
        outputs.require_same_columns(
            tables.tables("outputs"), stage.outputs, [x for y in stages for x in y.outputs]
        )
        stages.append(stage)
    return Continuum(stages, state, float64, names, most_steps, most_time)  # type: ignore[arg-type]

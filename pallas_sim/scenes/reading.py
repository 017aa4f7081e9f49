"""From a scene file to a simulation that is ready to run."""

import dataclasses
import functools
import os
import pathlib
import warnings
from collections.abc import Sequence

import jax
import numpy as np

from pallas_sim import particles
from pallas_sim.io.table import located
from pallas_sim.particles import State, System
from pallas_sim.particles.flows.checking import check_accounts
from pallas_sim.particles.integrate.consistency import check_fit
from pallas_sim.particles.setup import packings
from pallas_sim.particles.setup.create import sketched
from pallas_sim.particles.setup.spare import to_come
from pallas_sim.particles.setup.timestep import warn_of_long_steps
from pallas_sim.scenes import changes, continua, flows, grains, outputs, setting
from pallas_sim.scenes.endings import ending_of
from pallas_sim.scenes.scene import Scene, Stage
from pallas_sim.scenes.sections import MOST_STEPS, Section

_SINGLE = {"run": ("steps", "time", "seed", "float64"), "system": setting.SYSTEM_KEYS}
_REPEATED = {
    "grains": (*grains.GROUP_KEYS, *grains.REGION_KEYS, *grains.GRAIN_KEYS),
    **flows.KEYS,
    "outputs": outputs.OUTPUT_KEYS,
}
_STAGE_KEYS = ("name", "time", "steps", "until", "speed", *changes.SINGLE, *changes.NAMED)


def read_scene(path: str | os.PathLike[str]) -> Scene:
    """Raises ValueError, with the line and a suggestion, for a scene that makes no sense. Writes nothing."""
    with located(path):
        scene = Section.of(pathlib.Path(path).expanduser())
        if continua.is_continuum(scene):
            return _continuum(scene)
        scene.allow(dict.fromkeys([*_SINGLE, *changes.SINGLE, *changes.NAMED, *_REPEATED, "stages"]), _SINGLE)
        names = changes.names_of(scene)
        for stage in scene.tables("stages"):
            _check_stage_keys(stage, scene, names)
        settings = changes.settings_of(scene)
        for tables in settings:
            _check_keys(tables)
        with jax.enable_x64(float64 := _is_float64(scene)), np.errstate(over="ignore"):
            return _built(scene, settings, names, float64)


def _is_float64(scene: Section) -> bool:
    return scene.table("run").flag("float64", False) or jax.config.read("jax_enable_x64")


def _continuum(scene: Section) -> Scene:
    continua.check_keys(scene)
    with jax.enable_x64(float64 := _is_float64(scene)), np.errstate(over="ignore"):
        return continua.built(scene, float64, _length)


def _check_keys(scene: Section) -> None:
    for name, keys in _SINGLE.items():
        scene.table(name).allow(keys, _SINGLE)
    for name, keys in _REPEATED.items():
        for section in scene.tables(name):
            section.allow(keys)


def _check_stage_keys(stage: Section, scene: Section, names: dict[str, str]) -> None:
    homes = {key: f"law.{key}" for key in scene.table("law").values if key != "kind"}
    homes |= {key: f"system.{key}" for key in setting.SYSTEM_KEYS}
    homes |= {name: f"{label.rstrip('0123456789')}s.{name}" for label, name in names.items()}
    for key in stage.values:
        if key in homes and key not in _STAGE_KEYS:
            raise stage.bad(key, f"a stage names the table that it changes; write {homes[key]} for {key}")
    if "grains" in stage:
        raise stage.bad(
            "grains", "[[grains]] are there from the start; a stage adds some by switching a source on"
        )
    stage.allow(_STAGE_KEYS)
    if not isinstance(stage.values.get("name", ""), str):
        raise stage.wrong("name", "a word in quotes")
    if isinstance(system := stage.values.get("system"), dict) and "spare" in system:
        raise stage.bad("system", "spare is for the whole run; give it under [system]")


def _built(scene: Section, settings: list[Section], names: dict[str, str], float64: bool) -> Scene:
    run, groups = scene.table("run"), scene.tables("grains")
    files = [grains.file_of(section, setting.dimension(scene.table("system"))) for section in groups]
    systems = [setting.system_of(tables, next(filter(None, files), None)) for tables in settings]
    stages = _stages(scene, settings, systems)  # so that a slip is reported before anything is compiled
    seed = run.count("seed", 0, least=0)
    given = grains.grains_of(groups, files, systems[0], seed)
    if not len(given["r"]) and not stages[0].system.sources:
        raise scene.bad("grains", "the scene has no grains; add [[grains]] or [[sources]]")
    stages = _stages(scene, settings, _timed(settings, stages, sketched(systems[0], **given)))
    state = _state(scene, given, stages, seed)
    if len(files) == 1 and files[0] and not state.sources and files[0].ID.max(initial=0) < 2**31:
        state = state.replace(ID=state.ID.at[: len(files[0].ID)].set(files[0].ID.astype(np.int32)))
    if "bond" in settings[0]:
        state = _bonded(settings[0].table("bond"), systems[0], state, quietly=True)
        stages = _stages(scene, settings, _timed(settings, stages, state))
    for tables, stage in zip(settings, stages):
        if "dt" in tables.table("system"):
            warn_of_long_steps(state, stage.system)
    for k, section in enumerate(scene.tables("stages")):
        _check_fit(section, state, stages[k].system)
        stages[k] = dataclasses.replace(stages[k], ending=ending_of(section, state, stages[k].system, names))
    return Scene(stages, state, float64, names, *_length(scene, float(stages[0].system.dt)))


def _length(scene: Section, dt: float) -> tuple[int, float]:
    """Of the whole run at most, in steps and in time."""
    run = scene.table("run")
    if not scene.tables("stages"):
        return run.steps("steps", "time", dt, least=0), np.inf
    run.one_of("steps", "time", needed=False)
    return run.count("steps", MOST_STEPS, least=0), run.positive("time", np.inf)


def _stage_length(stage: Section, scene: Section, dt: float) -> tuple[int, float]:
    """The most steps that it takes, and the time at which it ends at the latest."""
    until = np.inf if isinstance(stage.values.get("until"), str) else stage.positive("until", np.inf)
    steps = stage.steps("steps", "time", dt, MOST_STEPS)
    if steps == MOST_STEPS and until == np.inf:
        if not any(key in scene.table("run") for key in ("steps", "time")):
            longest = "the longest that it may wait" if "until" in stage else "how long it lasts"
            raise stage.bad("", f"this stage has no end; add `time = ...`, {longest}")
        if "until" not in stage and stage.index != len(scene.tables("stages")) - 1:
            raise stage.bad("", "this stage leaves no time for the next; add `time = ...` or `until = ...`")
    return steps, until


def _durations(scene: Section, lengths: Sequence[tuple[int, float]], dts: Sequence[float]) -> list[float]:
    """The longest that each stage can last."""
    most_steps, most_time = _length(scene, dts[0])
    return [min(min(steps, most_steps) * dt, until, most_time) for (steps, until), dt in zip(lengths, dts)]


def _stages(scene: Section, settings: Sequence[Section], systems: Sequence[System]) -> list[Stage]:
    """Without their conditions, which need a state."""
    sections, dts = scene.tables("stages"), [float(system.dt) for system in systems]
    lengths = [_stage_length(x, scene, dt) for x, dt in zip(sections, dts)] or [(MOST_STEPS, np.inf)]
    duration = min(sum(_durations(scene, lengths, dts)), _length(scene, dts[0])[1])
    readers = [
        x for tables in settings for name in ("grains", "walls", "sources") for x in tables.tables(name)
    ]
    inputs = [
        x.file(key) for x in readers for key in ("file", "template") if isinstance(x.values.get(key), str)
    ]
    stages: list[Stage] = []
    for k, (tables, system) in enumerate(zip(settings, systems)):
        written = outputs.outputs_of(
            tables.tables("outputs"), [scene.path, *inputs], round(duration / dts[k]), dts[k]
        )
        outputs.require_same_columns(
            tables.tables("outputs"), written[0], [x for s in stages for x in s.outputs]
        )
        before, system = settings[max(k - 1, 0)], flows.with_flows(tables, system)
        bonds = "bond" in tables and "bond" not in before
        stage = Stage(
            sections[k].values.get("name") if sections else None,
            system,
            *lengths[k],
            *written,
            bonding=functools.partial(_bonded, tables.table("bond"), system) if bonds else None,
            moves_meters=tables.values.get("meters") != before.values.get("meters"),
        )
        stages.append(stage)
    return stages


def _check_fit(stage: Section, state: State, system: System) -> None:
    try:
        check_fit(state, system)
        check_accounts(state, system)
    except ValueError as error:
        kept = "the number of spheres in a template or of faces in a mesh, the kind of a wall, or the fields"
        problem = f"this stage cannot go on from the first, as no stage may change {kept}"
        raise stage.bad("", f"{problem}: {str(error).partition(';')[0]}") from None


def _for_whole_run(scene: Section, stages: Sequence[Stage]) -> System:
    """The first stage's system, with sources that ask for as much as those of all stages together."""
    dts = [float(stage.system.dt) for stage in stages]
    durations = _durations(scene, [(stage.steps, stage.until) for stage in stages], dts)
    sources = []
    for forms in zip(*(stage.system.sources or () for stage in stages)):
        used = [(x, stage.system, time) for x, stage, time in zip(forms, stages, durations) if x.active]
        amounts = [to_come(*use) for use in used]
        total = min(
            sum(amounts), max((to_come(x.replace(until=None), system) for x, system, _ in used), default=0)
        )
        # The fastest form chooses how many grains the source can deliver at a time.
        fastest = max(used, key=lambda use: to_come(use[0], use[1], 0))[0] if used else forms[0]
        material = next((x.material for x in forms if x.material is not None), None)
        sources.append(fastest.replace(total=int(min(total, MOST_STEPS)), until=None, material=material))
    return stages[0].system.replace(sources=sources)


def _recirculates(scene: Section, given: grains.Grains) -> bool:
    """Whether sources of a mere `count` are to put back the grains that sinks take out, and no more."""
    counts = all("count" in x and "total" not in x and "template" not in x for x in scene.tables("sources"))
    return counts and "sinks" in scene and "stages" not in scene and len(given["r"]) > 0


def _state(scene: Section, given: grains.Grains, stages: Sequence[Stage], seed: int) -> State:
    section = scene.table("system")
    spare = section.count("spare", 0 if _recirculates(scene, given) else None, 0, packings.MOST_GRAINS)
    if spare == 0 and scene.tables("sources") and not ("sinks" in scene and len(given["r"])):
        raise section.bad("spare", "a source needs empty rows; leave spare out, and they are worked out")
    with warnings.catch_warnings(), section.blamed():
        warnings.filterwarnings("ignore", "dt is")  # it is judged later, for each stage
        state = particles.make_state(_for_whole_run(scene, stages), **given, spare=spare, seed=seed)
    if not len(state.r):
        raise scene.bad("sources", "the scene has no grains, as no source is ever active or has any to give")
    return state


def _bonded(section: Section, system: System, state: State, quietly: bool = False) -> State:
    with located(section.path), warnings.catch_warnings(), section.blamed():
        if quietly:
            warnings.filterwarnings("ignore", "dt is")
        return particles.bond(
            state, system, section.numbers("pairs", None), gap=section.numbers("gap", 0, ())
        )


def _round_step(section: Section, state: State, system: System) -> float:
    with section.blamed():
        return setting.rounded_step(particles.suggest_dt(state, system))


def _timed(settings: Sequence[Section], stages: Sequence[Stage], state: State) -> list[System]:
    """The stages' systems without their flows, and with a time step where the scene gives none.

    Stages of one law share the shortest, since grains carry their speed from one to the next.
    """
    systems = [stage.system.replace(sources=None, sinks=None, meters=None) for stage in stages]
    laws = {
        k: tables.values.get("law") for k, tables in enumerate(settings) if "dt" not in tables.table("system")
    }
    suggested = {k: _round_step(settings[k].table("system"), state, stages[k].system) for k in laws}
    for k, law in laws.items():
        systems[k] = systems[k].replace(dt=min(dt for j, dt in suggested.items() if laws[j] == law))
    return systems

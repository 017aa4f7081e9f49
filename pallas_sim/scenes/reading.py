"""From a scene file to a simulation that is ready to run."""

import dataclasses
import os
import pathlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from pallas_sim import particles
from pallas_sim.io import formats
from pallas_sim.io.table import located
from pallas_sim.particles import State, System
from pallas_sim.particles.setup import packings
from pallas_sim.particles.setup.timestep import warn_of_long_steps
from pallas_sim.scenes import flows, grains, outputs, setting
from pallas_sim.scenes.sections import Section

_SINGLE = {"run": ("steps", "time", "seed", "float64"), "system": setting.SYSTEM_KEYS}
_REPEATED = {
    "grains": (*grains.GROUP_KEYS, *grains.REGION_KEYS, *grains.GRAIN_KEYS),
    "sources": flows.SOURCE_KEYS,
    "sinks": flows.SINK_KEYS,
    "outputs": outputs.OUTPUT_KEYS,
}


@dataclasses.dataclass(eq=False)
class Scene:
    system: System
    state: State
    step: Callable[..., State]  # as `particles.step`, with the sources and sinks
    steps: int
    every: int  # every output falls due at a multiple of so many steps, or at the end
    float64: bool  # it must run under `jax.enable_x64`
    outputs: Sequence[outputs.Output]
    _written: int = -1

    @property
    def files(self) -> list[pathlib.Path]:
        return [output.path for output in self.outputs]

    def record(self, state: State) -> Any:
        """What `write` needs of a state. Works under jit."""
        names = {name for output in self.outputs for name in output.measures}
        return state._frame(), {name: outputs.MEASURES[name](state, self.system) for name in sorted(names)}

    def write(self, frame: Any) -> None:
        """Gives one result of `record` to the outputs that are due. Step 0 starts their files anew."""
        state, measured = jax.device_get(frame)
        if (step := int(state.clock.steps)) == self._written:
            return
        for output in self.outputs:
            if step >= self.steps or (output.every and step % output.every == 0):
                output.write(state, self.system, measured)
        self._written = step

    def rewind(self, state: State) -> None:
        """Leaves the files as they were when the run had reached `state`, from which it can then go on."""
        step = int(state.clock.steps)
        for output in self.outputs:
            if output.every and output.path.exists():
                # A table of grains has no line for a frame without any, so there a gap is no damage.
                is_table_of_grains = formats.suffix(output.path) == "csv" and not output.measures
                every = None if is_table_of_grains and state.active is not None else output.every
                formats.rewind(output.path, step - 1, every)  # the frame of `step` itself may be half written
        self._written = -1
        self.write(self.record(state))


def read_scene(path: str | os.PathLike[str]) -> Scene:
    """Raises ValueError, with the line and a suggestion, for a scene that makes no sense. Writes nothing."""
    with located(path):
        scene = Section.of(pathlib.Path(path).expanduser())
        scene.allow(
            [*_SINGLE, "law", "thermostat", "bond", "fields", "conduction", "walls", *_REPEATED], _SINGLE
        )
        for name, keys in _SINGLE.items():
            scene.table(name).allow(keys, _SINGLE)
        for name, keys in _REPEATED.items():
            for section in scene.tables(name):
                section.allow(keys)
        float64 = scene.table("run").flag("float64", False) or jax.config.read("jax_enable_x64")
        with jax.enable_x64(float64), np.errstate(over="ignore"):
            return _built(scene, float64)


def _built(scene: Section, float64: bool) -> Scene:
    run, groups = scene.table("run"), scene.tables("grains")
    files = [grains.file_of(section, setting.dimension(scene.table("system"))) for section in groups]
    system, seed = setting.system_of(scene, next(filter(None, files), None)), run.count("seed", 0, least=0)
    sources = [flows.Source.of(section, system, seed) for section in scene.tables("sources")]
    _plan(scene, sources, system, float(system.dt))  # so that a slip is reported before anything is compiled
    state = _state(scene, grains.grains_of(groups, files, system, seed), sources, system, seed)
    if len(files) == 1 and files[0] and not sources and files[0].ID.max(initial=0) < 2**31:
        state = state.replace(ID=state.ID.at[: len(files[0].ID)].set(files[0].ID.astype(np.int32)))
    system = _timed(scene.table("system"), _with_all_to_come(state, sources), system)
    step, steps, written, every = _plan(scene, sources, system, float(system.dt))
    return Scene(system, state, step, steps, every, float64, written)


def _plan(scene: Section, sources: Sequence[flows.Source], system: System, dt: float) -> Any:
    readers = [section for name in ("grains", "walls") for section in scene.tables(name) if "file" in section]
    inputs, steps = (
        [scene.path, *(x.file() for x in readers)],
        scene.table("run").steps("steps", "time", dt, least=0),
    )
    step = flows.stepper(flows.flows_of(scene, sources, system))
    return step, steps, *outputs.outputs_of(scene.tables("outputs"), inputs, steps, dt)


def _state(
    scene: Section, given: grains.Grains, sources: Sequence[flows.Source], system: System, seed: int
) -> State:
    section, count = scene.table("system"), len(given["r"])
    spare = section.count("spare", 0 if sources or "sinks" in scene else None, 0, packings.MOST_GRAINS)
    if sources and not spare and "sinks" not in scene:
        raise section.bad(
            "spare", "a source needs empty rows; give their number here, such as `spare = 1000`"
        )
    if not count and not (sources and spare):
        raise scene.bad("grains", "the scene has no grains; add [[grains]], or [[sources]] and `spare` rows")
    if given.get("material") is None and any(source.kinds["material"].any() for source in sources):
        given["material"] = np.zeros(count)
    if not count:  # the size of the empty rows
        given["rad"] = np.median(sources[0].kinds["rad"])
    with warnings.catch_warnings(), section.blamed():
        warnings.filterwarnings("ignore", "dt is")  # it is judged later, with the grains to come
        state = particles.make_state(system, **given, spare=spare, seed=seed)
        if "bond" not in scene:
            return state
        with (section := scene.table("bond")).blamed():
            return particles.bond(
                state, system, section.numbers("pairs", None), gap=section.numbers("gap", 0, ())
            )


def _with_all_to_come(state: State, sources: Sequence[flows.Source]) -> State:
    """Not a state to step, but one to choose the time step by."""
    parts = [{name: np.asarray(getattr(state, name)) for name in ("r", "v", "rad", "mass", "frozen")}]
    parts[0]["frozen"] = parts[0]["frozen"] | (False if state.active is None else ~np.asarray(state.active))
    parts[0]["material"] = (
        np.zeros(len(state.r), int) if state.material is None else np.asarray(state.material)
    )
    for source in sources:
        kinds = source.kinds | {"v": np.abs(source.kinds["v"]) + 3 * source.v_spread}
        kinds["material"] = kinds["material"].astype(int)
        top = np.broadcast_to(source.anchor + source.length, kinds["v"].shape)
        parts.append(kinds | {"r": top, "frozen": np.zeros(len(top), bool)})
    joined: dict[str, Any] = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return dataclasses.replace(state, active=None, **joined)


def _timed(section: Section, state: State, system: System) -> System:
    if "dt" in section:
        warn_of_long_steps(state, system)
        return system
    with section.blamed():
        dt = particles.suggest_dt(state, system)
    decade = 10 ** np.floor(np.log10(dt))  # a round step divides round times
    return system.replace(
        dt=decade * max(x for x in (1, 1.25, 1.6, 2, 2.5, 4, 5, 8) if x <= max(1, dt / decade))
    )

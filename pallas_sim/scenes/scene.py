"""A scene that is ready to run: its stages, the one that it has reached, and the files that it writes."""

import dataclasses
import pathlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_sim import particles
from pallas_sim.io import formats
from pallas_sim.particles import State, System
from pallas_sim.particles.flows import schedule
from pallas_sim.scenes import flows
from pallas_sim.scenes.cues import Cue, is_met
from pallas_sim.scenes.endings import Ending
from pallas_sim.scenes.outputs import MEASURES, Output, renamed
from pallas_sim.scenes.sections import MOST_STEPS


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    name: str | None
    system: System
    steps: int  # at most
    until: float  # the time at which it ends at the latest
    outputs: Sequence[Output]
    every: int  # every output falls due at a multiple of so many steps, or at the end
    ending: Ending | None = None
    bonding: Callable[[State], State] | None = None  # if it is the first to have [bond]
    moves_meters: bool = False


class Progress(NamedTuple):
    """What a checkpoint must know of the stages."""

    stage: int = 0
    step: int = 0  # at which that began
    time: float = 0.0


@dataclasses.dataclass(eq=False)
class Scene:
    """Its `system`, `step`, `steps` and `every` are those of the stage that it has reached."""

    stages: Sequence[Stage]
    state: State  # at the start
    float64: bool  # it must run under `jax.enable_x64`
    names: dict[str, str]  # of its tables, by labels such as "wall2"
    most_steps: int = MOST_STEPS  # of the whole run
    most_time: float = float("inf")
    progress: Progress = dataclasses.field(default_factory=Progress)
    _written: dict[pathlib.Path, int] = dataclasses.field(default_factory=dict)  # the last step in each file
    _fullest: int = 0  # the most rows in use in a frame

    @property
    def stage(self) -> Stage:
        return self.stages[self.progress.stage]

    @property
    def system(self) -> System:
        return self.stage.system

    @property
    def every(self) -> int:
        return self.stage.every

    @property
    def step(self) -> Callable[..., State]:
        return particles.step

    @property
    def is_staged(self) -> bool:
        return len(self.stages) > 1 or self.stage.ending is not None

    @property
    def cue(self) -> Cue:
        """What `cues.step` and `cues.record` take in place of the system."""
        return Cue(
            system=self.system,
            stage=jnp.int32(self.progress.stage),
            began=jnp.uint32(self.progress.step),
            endings=tuple(stage.ending for stage in self.stages),
            measures=tuple(sorted({name for output in self.stage.outputs for name in output.measures})),
        )

    @property
    def steps(self) -> int:
        """The step at which the stage ends, unless its condition is met before."""
        return min(self._stage_end, self._run_end)

    @steps.setter
    def steps(self, steps: int) -> None:
        """Sets the length of the whole run."""
        self.most_steps, self.most_time = steps, float("inf")

    def _step_at(self, time: float) -> int:
        steps = (time - self.progress.time) / float(self.system.dt)
        return self.progress.step + round(min(max(steps, 0), MOST_STEPS))

    @property
    def _stage_end(self) -> int:
        return min(self.progress.step + self.stage.steps, self._step_at(self.stage.until))

    @property
    def _run_end(self) -> int:
        return min(self.most_steps, self._step_at(self.most_time))

    @property
    def title(self) -> str:
        name = f", {self.stage.name}," if self.stage.name else ""
        return f"stage {self.progress.stage + 1} of {len(self.stages)}{name}"

    @property
    def files(self) -> list[pathlib.Path]:
        stages = self.stages[: self.progress.stage + 1]
        return list(dict.fromkeys(output.path for stage in stages for output in stage.outputs))

    # From stage to stage

    def has_next(self, state: State) -> bool:
        """Whether the run goes on after the stage, which has ended at `state`."""
        return self.progress.stage + 1 < len(self.stages) and int(state.clock.steps) < self._run_end

    def outcome(self, state: State) -> str:
        """How the stage has ended, in words. It warns if that was not as the scene meant it."""
        step, ending = int(state.clock.steps), self.stage.ending
        when = f"at {float(state.time):.6g} s, step {step:,}"
        has_held = ending and (step < self.steps or is_met(state, self.cue))
        if ending and not has_held:
            warnings.warn(f"{self.title} ran out of time before `{ending.words}`; give it more", stacklevel=1)
        if not self.has_next(state) and (left := len(self.stages) - 1 - self.progress.stage):
            warnings.warn(
                f"the run has reached its length with {left} of its stages still to come", stacklevel=1
            )
        return f"{self.title} ended {when}" + (f": {ending.words}" if ending and has_held else "")

    def begin_next(self, state: State) -> State:
        """Goes on to the next stage, and returns the state to start it from. Contacts keep their history."""
        before, time = self.system, float(state.clock.reading("time").on_host())
        self.progress = Progress(self.progress.stage + 1, int(state.clock.steps), time)
        if self.stage.moves_meters:
            state = schedule.sighted(schedule.metered(state, before), self.system)
        if self.stage.bonding:
            state = self.stage.bonding(state)
        state = state.replace(stale=jnp.ones((), bool))
        if any(map(self._is_new, self.stage.outputs)):
            self.write(self.record(state))
        return state

    def report(self, state: State) -> list[str]:
        lines = flows.report(state, self.system, self.names)
        if state.sinks and len(state.r) > 2 * self._fullest + 1000:
            lines.append(
                f"of {len(state.r):,} rows, no frame had more than {self._fullest:,} in use; "
                "a smaller `spare` under [system] runs faster"
            )
        return lines

    # Its files

    def record(self, state: State) -> Any:
        """What `write` needs of a state. Works under jit."""
        names = {name for output in self.stage.outputs for name in output.measures}
        return state._frame(), {name: MEASURES[name](state, self.system) for name in sorted(names)}

    def _is_new(self, output: Output) -> bool:
        """Whether its file begins with this stage."""
        return all(
            x.path != output.path for stage in self.stages[: self.progress.stage] for x in stage.outputs
        )

    def write(self, frame: Any, is_last: bool = False) -> None:
        """Gives one result of `record` to the outputs that are due. All are at the end of a stage."""
        state, measured = jax.device_get(frame)
        step = int(state.clock.steps)
        active = getattr(state, "active", None)
        self._fullest = max(self._fullest, len(state.r) if active is None else int(active.sum()))
        if self.names:
            measured = {
                name: {renamed(x, self.names): y for x, y in row.items()} for name, row in measured.items()
            }
        stage = {"stage": self.progress.stage + 1} if len(self.stages) > 1 else {}
        for output in self.stage.outputs:
            is_first = step == self.progress.step and self._is_new(output)
            is_due = (
                is_last or step >= self.steps or (output.every and (is_first or step % output.every == 0))
            )
            if is_due and self._written.get(output.path) != step:
                output.write(state, self.system, measured, not is_first, stage)
                self._written[output.path] = step

    def rewind(self, state: State) -> None:
        """Leaves the files as they were when the run had reached `state`, from which it can then go on."""
        step = int(state.clock.steps)
        self._written = {}
        for output in self.stage.outputs:
            # The stage before wrote the frame that this one began at.
            is_handed_over = step == self.progress.step and not self._is_new(output)
            if is_handed_over:
                self._written[output.path] = step
            if output.every and output.path.exists():
                # A table of grains has no line for a frame without any, so there a gap is no damage.
                is_table_of_grains = formats.suffix(output.path) == "csv" and not output.measures
                every = (
                    None
                    if is_table_of_grains and getattr(state, "active", None) is not None
                    else output.every
                )
                formats.rewind(output.path, step - (not is_handed_over), every)  # it may be half written
        self.write(self.record(state))

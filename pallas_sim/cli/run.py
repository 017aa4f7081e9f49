"""Simulate a granular scene, or many copies of a robot.

Each copy of a robot starts from the same pose and gets its own random controls at every step. A checkpoint is
written every minute and at Ctrl-C, and --resume goes on from it as if nothing had happened.
"""

import argparse
import dataclasses
import pathlib
import shlex
import time
import warnings
from typing import Any, cast

import jax
import numpy as np

import pallas_sim as ps
from pallas_sim.checks import MOST_STEPS
from pallas_sim.cli.jobs import ROBOT_SETTINGS, Job, is_scene, job_of
from pallas_sim.cli.options import count, output_file
from pallas_sim.files import as_path, replacing
from pallas_sim.particles.flows.checking import KINDS
from pallas_sim.running.outputs import CHECKPOINT, Checkpointed
from pallas_sim.saving import frames
from pallas_sim.scenes import Scene, cues
from pallas_sim.scenes.scene import Progress

_SETTINGS = (*ROBOT_SETTINGS, "steps", "every", "float64")  # a checkpoint remembers these


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", help="a scene (.toml), an MJCF or URDF file, or a bundled robot: cartpole or quadruped")
    add("--steps", type=count(1, 10**9), help="time steps in all (default: the scene's, or 500)")
    add("--float64", action="store_true", default=None, help="compute in double precision")
    add("--folder", type=as_path, help="for the checkpoint and frames (default: NAME.run, here)")
    add(
        "--every", type=count(1, 10**9), metavar="N", help="keep a frame every N steps, for `pallas-sim show`"
    )
    add("--resume", action="store_true", help="go on from the folder's checkpoint, with its settings")
    add = parser.add_argument_group("for robots").add_argument
    add("--envs", type=count(1, 10**6), help="copies of the robot (default: 1024)")
    add("--keyframe", help="the name or number of the keyframe to start from (default: the first, if any)")
    add(
        "--control",
        choices=("random", "hold"),
        help="uniform over each actuator's range, or held at the keyframe's (default: random)",
    )
    add("--seed", type=count(0, 2**31 - 1), help="of the random controls (default: 0)")
    add("-o", "--output", type=output_file(".npz"), help="write the final time, qpos and qvel to this file")


def run(args: argparse.Namespace) -> None:
    folder = args.folder or pathlib.Path(f"{pathlib.Path(args.model).stem}.run")
    saved = _checkpoint(folder)
    settings = _settings(args, folder, saved)
    robot = None
    if args.resume and _was_imported_otherwise(args.model, saved):
        print(f"going on with the robot in {folder}, as the earlier release that began this run imported it")
        settings["keeps_robot"] = True
        robot = saved["system"]
    job = job_of(args.model, settings, robot)
    if args.resume and job.scene:
        job = _resumed(job, saved, folder)
    del saved  # which may be large
    print(f"{args.model}: {job.description}", flush=True)
    output = (_SceneOutput if job.scene else _Output)(
        job, folder, args.resume, settings, args.folder is not None
    )
    with jax.enable_x64(job.float64):
        try:
            state = _play(job.scene, job.state, output) if job.scene else _simulate(job, output)
        except ps.Interrupted as stop:
            where = ["--folder", str(folder)] if args.folder else []
            command = shlex.join(["pallas-sim", "run", args.model, "--resume", *where])
            message = f"stopped {output.place(stop)}; go on with: {command}"
            raise KeyboardInterrupt(message) from None
        output.report(state)
        if args.output:
            with replacing(args.output) as file:
                np.savez(file, time=state.time, qpos=state.qpos, qvel=state.qvel, diverged=state.diverged)
            print(f"wrote {args.output}")
        ps.check(state)


def _simulate(job: Job, output: Any) -> Any:
    state, _ = ps.rollout(
        job.step,
        job.state,
        job.system,
        job.steps,
        job.every,
        control=job.control,
        record=job.record,
        output=output,
        on_frame=output.write,
    )
    return state


def _play(scene: Scene, state: Any, output: Any) -> Any:
    """A rollout for each stage, from the one that the scene has reached."""
    while True:
        step, system, record = (
            (cues.step, scene.cue, cues.record)
            if scene.is_staged and isinstance(state, ps.particles.State)
            else (scene.step, scene.system, scene.record)
        )
        state, _ = ps.rollout(
            step,
            state,
            system,
            scene.steps,
            scene.every,
            record=cast(Any, record),
            progress=True,
            output=output,
            on_frame=output.write,
        )
        scene.write(scene.record(state), is_last=True)
        if scene.is_staged:
            print(scene.outcome(state), flush=True)
        if not scene.has_next(state):
            output.close(state)
            return state
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* is short by")  # a later stage may make up for it
            ps.check(state)
        state = scene.begin_next(state)


def _resumed(job: Job, saved: dict[str, Any], folder: pathlib.Path) -> Job:
    """With the scene at the checkpoint's stage, and with a state of the form that it has there."""
    scene, state = job.scene, saved["state"]
    if not isinstance(state, type(job.state)):
        return job
    scene.progress = Progress(*saved.get("progress", ()))
    if scene.progress.stage >= len(scene.stages):
        raise ValueError(
            f"the run in {folder} is in stage {scene.progress.stage + 1}, which the scene has lost"
        )
    if getattr(job.state, "sources", None) and len(state.r) != len(job.state.r):
        spare = len(state.r) - int(job.state.active.sum())
        raise ValueError(
            f"the run in {folder} has {len(state.r):,} rows, but the scene now makes {len(job.state.r):,}; "
            f"to go on with it, give `spare = {spare}` under [system]"
        )
    if any(stage.bonding for stage in scene.stages):
        return dataclasses.replace(job, state=job.state.replace(bonds=state.bonds))
    return job


def _checkpoint(folder: pathlib.Path) -> Any:
    if not (folder / CHECKPOINT).exists():
        return None
    with jax.enable_x64(True):
        return ps.load(folder / CHECKPOINT)


def _was_imported_otherwise(model: str, saved: dict[str, Any]) -> bool:
    """Runs of format 1, which have no checksums, come from before the URDF importer changed its defaults."""
    if "checksums" in saved:
        return "keeps_robot" in saved["settings"]
    if is_scene(model):
        return False
    from pallas_sim.rigid.loading.sources import model_path  # a scene starts sooner without `rigid`
    from pallas_sim.rigid.loading.urdf.document import is_urdf

    return is_urdf(model_path(model))


def _settings(args: argparse.Namespace, folder: pathlib.Path, saved: Any) -> dict[str, Any]:
    """The options that were given, and on resuming those that were given at first."""
    given = {name: value for name in _SETTINGS if (value := getattr(args, name)) is not None}
    for_robots = [name for name in (*ROBOT_SETTINGS, "output") if getattr(args, name) is not None]
    if for_robots and is_scene(args.model):
        raise ValueError(f"--{for_robots[0]} is for robots; a scene's file describes its run and its outputs")
    if saved is None:
        if args.resume:
            raise ValueError(f"there is no {folder / CHECKPOINT} to resume from; name the run's --folder")
        return given
    if not isinstance(saved, dict) or "settings" not in saved:
        raise ValueError(f"{folder} holds a run that this command did not make; name another --folder")
    if not args.resume:
        if 0 < saved["step"] < saved["steps"]:
            length = "" if "progress" in saved else f" of {saved['steps']:,}"
            where = f"at step {saved['step']:,}{length}"
            raise ValueError(
                f"{folder} holds a run {where}; add --resume, delete it, or name another --folder"
            )
        return given
    for name in given.keys() - {"steps"}:
        if given[name] != (first := (ROBOT_SETTINGS | saved["settings"]).get(name)):
            raise ValueError(f"the run in {folder} has {name} {first}; leave out --{name} to go on with it")
    return saved["settings"] | given


class _Output(Checkpointed):
    """Feeds the folder's frames, and keeps the time."""

    def __init__(
        self, job: Job, folder: pathlib.Path, resume: bool, settings: dict[str, Any], is_named: bool
    ) -> None:
        super().__init__(folder, resume)
        self.job = job
        self.kept_every = settings.get("every")
        self.fixed |= {"settings": settings, "steps": job.steps}
        self.is_lasting = bool(is_named or resume or job.scene or self.kept_every or folder.exists())
        self.began = time.perf_counter()
        self.stepping = 0.0  # seconds

    def frames_by(self, done: int) -> int:
        return done // self.kept_every if self.kept_every else 0

    def start(self, state: Any, system: Any, steps: int, every: int) -> tuple[Any, int]:
        state, self.first = super().start(state, system, steps, every)
        self.frame_step = self.first - self.first % every
        if not self.writer.count:
            frames.clear(self.folder)
        if self.is_lasting and not self.resume:
            self.keep(state, 0)
        return state, self.first

    def write(self, frame: tuple[Any, ...]) -> None:
        self.frame_step += self.job.every
        if self.kept_every and self.frame_step % self.kept_every == 0:
            self.writer.append(jax.tree.map(lambda x: x[None], frame[0]))

    def reached(self, state: Any, done: int, seconds: float) -> None:
        self.stepping += seconds
        super().reached(state, done, seconds)

    def keep(self, state: Any, done: int) -> None:
        """A short run of robots leaves nothing behind."""
        if self.is_lasting or done < self.job.steps:
            super().keep(state, done)
            self.is_lasting = True

    def place(self, stop: ps.Interrupted) -> str:
        return f"at step {stop.steps:,} of {self.job.steps:,}"

    def _report_speed(self, done: int) -> None:
        job, steps = self.job, done - self.first
        print(f"compiling and writing took {time.perf_counter() - self.began - self.stepping:.1f} s")
        rate = job.items * steps / (self.stepping or 1)
        print(f"{steps:,} steps in {self.stepping:.3g} s: {rate:,.0f} {job.unit} steps per second")

    def report(self, state: Any) -> None:
        self._report_speed(self.job.steps)
        ncon = np.mean(state.ncon)
        most = np.max(state.contacts_needed)
        print(f"contacts per environment: {ncon:.1f} on average at the end, {most} at most")
        if self.is_lasting:
            print(f"wrote {self.folder}")


class _SceneOutput(_Output):
    """Also feeds the scene's files, through the rollouts of all its stages.

    Once a stage's condition is met its step stands still, so the state's own count of steps is what holds.
    """

    has_started = False

    def start(self, state: Any, system: Any, steps: int, every: int) -> tuple[Any, int]:
        scene = self.job.scene
        system = scene.system  # and not its cue
        if scene.is_staged:
            self.fixed |= {"progress": tuple(scene.progress), "steps": MOST_STEPS}
        if self.has_started:
            self.fixed |= {"system": system, "every": every}
            self.keep(state, done := int(state.clock.steps))
            return state, done
        self.has_started, self.last_kept = True, 0
        resumed, self.last_kept = super().start(state, system, steps, every)
        self.left_out = self._accounts_not_in_frames()
        if self.first:
            scene.rewind(resumed)
        else:
            scene.write(scene.record(resumed))
        return resumed, self.first

    def _accounts_not_in_frames(self) -> list[str]:
        """A folder's frames are all alike, so accounts that began on resuming stay out of them."""
        if not self.writer.count or not isinstance(self.job.state, ps.particles.State):
            return []
        earlier = frames.read(self.folder, self.job.state._frame(), self.writer.count)
        return [kind for kind in KINDS if getattr(earlier, kind) is None]

    def _resumed_state(self, saved: Any, state: Any) -> Any:
        """A run of an earlier release kept no accounts of its flows, so those begin now."""
        if not isinstance(saved, ps.particles.State) or saved.sources or saved.sinks or saved.meters:
            return saved
        return saved.replace(sources=state.sources, sinks=state.sinks, meters=state.meters)

    def write(self, frame: tuple[Any, ...]) -> None:
        self.job.scene.write(frame)
        step = int(frame[0].clock.steps)
        if self.kept_every and step % self.kept_every == 0 and step > self.last_kept:
            kept = dataclasses.replace(frame[0], **dict.fromkeys(self.left_out))
            self.writer.append(jax.tree.map(lambda x: x[None], kept))
            self.last_kept = step

    def has_ended(self, state: Any, done: int) -> bool:
        return int(state.clock.steps) < done

    def keep(self, state: Any, done: int) -> None:
        super().keep(state, int(state.clock.steps))

    def close(self, state: Any) -> None:
        """Marks the run as finished, at whatever step that is."""
        if self.fixed["steps"] != (done := int(state.clock.steps)):
            self.fixed["steps"] = done
            self.keep(state, done)

    def place(self, stop: ps.Interrupted) -> str:
        if "progress" not in self.fixed:
            return super().place(stop)
        return f"at step {int(stop.state.clock.steps):,}, in {self.job.scene.title.rstrip(',')}"

    def report(self, state: Any) -> None:
        scene = self.job.scene
        self._report_speed(int(state.clock.steps))
        print(*scene.report(state), *(f"wrote {path}" for path in (*scene.files, self.folder)), sep="\n")

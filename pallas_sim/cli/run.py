"""Simulate a granular scene, or many copies of a robot.

Each copy of a robot starts from the same pose and gets its own random controls at every step. A checkpoint is
written every minute and at Ctrl-C, and --resume goes on from it as if nothing had happened.
"""

import argparse
import pathlib
import shlex
import time
from typing import Any

import jax
import numpy as np

import pallas_sim as ps
from pallas_sim.cli.jobs import ROBOT_SETTINGS, Job, is_scene, job_of
from pallas_sim.cli.options import count, output_file
from pallas_sim.files import as_path, replacing
from pallas_sim.rigid.loading.sources import model_path
from pallas_sim.rigid.loading.urdf.document import is_urdf
from pallas_sim.running.outputs import CHECKPOINT, Checkpointed
from pallas_sim.saving import frames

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
    del saved  # which may be large
    job = job_of(args.model, settings, robot)
    print(f"{args.model}: {job.description}", flush=True)
    output = _Output(job, folder, args.resume, settings, args.folder is not None)
    with jax.enable_x64(job.float64):
        try:
            state = _simulate(job, output)
        except ps.Interrupted as stop:
            where = ["--folder", str(folder)] if args.folder else []
            command = shlex.join(["pallas-sim", "run", args.model, "--resume", *where])
            message = f"stopped at step {stop.steps:,} of {job.steps:,}; go on with: {command}"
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
        progress=True if job.scene else None,
        output=output,
        on_frame=output.write,
    )
    if job.scene:
        job.scene.write(job.record(state))
    return state


def _checkpoint(folder: pathlib.Path) -> Any:
    if not (folder / CHECKPOINT).exists():
        return None
    with jax.enable_x64(True):
        return ps.load(folder / CHECKPOINT)


def _was_imported_otherwise(model: str, saved: dict[str, Any]) -> bool:
    """Runs of format 1, which have no checksums, come from before the URDF importer changed its defaults."""
    if "checksums" in saved:
        return "keeps_robot" in saved["settings"]
    return not is_scene(model) and is_urdf(model_path(model))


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
            where = f"at step {saved['step']:,} of {saved['steps']:,}"
            raise ValueError(
                f"{folder} holds a run {where}; add --resume, delete it, or name another --folder"
            )
        return given
    for name in given.keys() - {"steps"}:
        if given[name] != (first := (ROBOT_SETTINGS | saved["settings"]).get(name)):
            raise ValueError(f"the run in {folder} has {name} {first}; leave out --{name} to go on with it")
    return saved["settings"] | given


class _Output(Checkpointed):
    """Feeds the scene's files and the folder's frames, and keeps the time."""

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
        if (scene := self.job.scene) and self.first:
            scene.rewind(state)
        elif scene:
            scene.write(scene.record(state))
        return state, self.first

    def write(self, frame: tuple[Any, ...]) -> None:
        self.frame_step += self.job.every
        if self.job.scene:
            self.job.scene.write(frame)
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

    def report(self, state: Any) -> None:
        job = self.job
        steps = job.steps - self.first
        print(f"compiling and writing took {time.perf_counter() - self.began - self.stepping:.1f} s")
        rate = job.items * steps / (self.stepping or 1)
        print(f"{steps:,} steps in {self.stepping:.3g} s: {rate:,.0f} {job.unit} steps per second")
        if not job.scene:
            ncon = np.mean(state.ncon)
            most = np.max(state.contacts_needed)
            print(f"contacts per environment: {ncon:.1f} on average at the end, {most} at most")
        for path in (job.scene.files if job.scene else []) + [self.folder] * self.is_lasting:
            print(f"wrote {path}")

"""Where the frames of a run go: into one buffer, or through a small one to a function or a folder."""

import pathlib
import signal
import time
import warnings
from typing import Any

import jax
import numpy as np

from pallas_sim import kernels, saving
from pallas_sim.convert import to_numpy
from pallas_sim.health import on_host
from pallas_sim.hosts import agreed, wait_for_hosts
from pallas_sim.running.plan import default_frame
from pallas_sim.saving.frames import Writer

CHECKPOINT = "checkpoint.npz"
_CHECKPOINT_SECONDS = 60.0
_BUFFER_BYTES = 2**24
_BUFFER_ROWS = 4096


class Output:
    """Each call of the compiled loop writes frames into a buffer, whose leaves lead with `rows`."""

    keeps_buffer = False  # or else each call starts at its first row again
    signals: tuple[signal.Signals, ...] = (signal.SIGINT,)  # that stop the run in good order
    hint = ""  # for the user, after Ctrl-C

    def start(self, state: Any, system: Any, steps: int, every: int) -> tuple[Any, int]:
        """The state to go on from, and the steps that lie behind it."""
        return state, 0

    def rows(self, form: Any, count: int) -> int:
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(form))
        return max(1, min(count, _BUFFER_ROWS, _BUFFER_BYTES // max(size, 1)))

    def take(self, buffer: Any, first: int, end: int) -> None:
        """The frames from number `first` up to `end` are ready."""

    def reached(self, state: Any, done: int, seconds: float) -> None:
        """A stretch took so long, and all frames up to its end have been taken."""

    def has_ended(self, state: Any, done: int) -> bool:
        """Whether the run is to stop short of its steps."""
        return False

    def keep(self, state: Any, done: int) -> None:
        """The run has ended, or is about to be stopped."""

    def frames(self, buffer: Any, count: int) -> Any:
        return None


class InMemory(Output):
    keeps_buffer = True
    hint = "The exception has its .state and .frames; in a notebook it is sys.last_value."

    def rows(self, form: Any, count: int) -> int:
        return count

    def frames(self, buffer: Any, count: int) -> Any:
        return jax.tree.map(lambda x: x if len(x) == count else x[:count], buffer)


class Streamed(Output):
    hint = "The exception has its .state; in a notebook it is sys.last_value."


class Checkpointed(Output):
    """A checkpoint follows the frames that it counts on, so that any kill leaves a run to resume."""

    signals = (signal.SIGINT, signal.SIGTERM)  # a job scheduler asks before it kills

    def __init__(self, folder: pathlib.Path, resume: bool) -> None:
        self.folder = folder
        self.resume = resume
        self.hint = f"The run is saved in {folder}, and resume=True goes on from there."
        self.fixed: dict[str, Any] = {}  # what a checkpoint holds beside the state and the step
        self.writer = Writer(folder)

    def frames_by(self, done: int) -> int:
        """How many frames the folder holds after so many steps."""
        return done // self.fixed["every"]

    def start(self, state: Any, system: Any, steps: int, every: int) -> tuple[Any, int]:
        self.fixed |= {"system": system, "every": every}
        self.saved_at = time.monotonic()
        if not (self.resume and (self.folder / CHECKPOINT).exists()):
            return state, 0
        saved = saving.load(self.folder / CHECKPOINT, like={"state": state, **self.fixed})
        self._check_fit(saved, state, steps)
        self.writer.resume(self.frames_by(saved["step"]), saved.get("checksums", {}))
        return saved["state"], saved["step"]

    def _resumed_state(self, saved: Any, state: Any) -> Any:
        """The saved one, brought up to date. `state` is the one that a new run would start from."""
        return saved

    def _check_fit(self, saved: Any, state: Any, steps: int) -> None:
        if not isinstance(saved, dict) or not {"state", "step", "every"} <= set(saved):
            raise ValueError(f"{self.folder / CHECKPOINT} was not written by a rollout")
        run = f"the run in {self.folder}"
        saved["state"] = self._resumed_state(saved["state"], state)
        if _shapes(state) != _shapes(saved["state"]):
            raise ValueError(f"{run} has a state of other shapes; name another folder")
        if saved["every"] != self.fixed["every"]:
            raise ValueError(f"{run} has a frame every {saved['every']} steps; keep to that")
        if saved["step"] > steps:
            raise ValueError(f"{run} is already at step {saved['step']}, beyond {steps}")
        if not _is_same(saved.get("system"), self.fixed["system"]):
            warnings.warn(f"{run} goes on with a system that has changed", stacklevel=1)

    def reached(self, state: Any, done: int, seconds: float) -> None:
        if agreed(time.monotonic() - self.saved_at) > _CHECKPOINT_SECONDS:
            self.keep(state, done)

    def keep(self, state: Any, done: int) -> None:
        self.writer.sync()
        checkpoint = {"state": state, "step": done, "checksums": self.writer.checksums, **self.fixed}
        saving.save(self.folder / CHECKPOINT, checkpoint)
        self.saved_at = time.monotonic()


def _shapes(state: Any) -> list[tuple[int, ...]]:
    return [np.shape(x) for x in jax.tree.leaves(default_frame(state))]


def _is_same(one: Any, other: Any) -> bool:
    """By the numbers that the user gave. An earlier release's checkpoint may lack the private ones."""

    def public_leaves(tree: Any) -> list[Any]:
        keyed = jax.tree.leaves_with_path(to_numpy(tree))
        return [x for path, x in keyed if not any(getattr(key, "name", "").startswith("_") for key in path)]

    ours = public_leaves(one)
    theirs = public_leaves(other)
    return len(ours) == len(theirs) and all(map(np.array_equal, ours, theirs))


class InFolder(Checkpointed):
    def start(self, state: Any, system: Any, steps: int, every: int) -> tuple[Any, int]:
        exists = (self.folder / CHECKPOINT).exists()
        if not (exists and self.resume) and (exists or any(self.folder.glob("*.npy"))):
            cure = "pass resume=True to go on with it" if exists else f"it has no {CHECKPOINT} to resume from"
            raise FileExistsError(f"{self.folder} already holds a run; {cure}, or delete it, or name another")
        state, done = super().start(state, system, steps, every)
        if not exists:
            wait_for_hosts()
            self.keep(state, done)
        return state, done

    def take(self, buffer: Any, first: int, end: int) -> None:
        def ready(x: Any) -> Any:
            return (x if kernels.is_key(x.dtype) else on_host(x))[: end - first]

        if end > first or not self.writer.is_open:
            self.writer.append(jax.tree.map(ready, buffer))

    def frames(self, buffer: Any, count: int) -> Any:
        return saving.load(self.folder, like=buffer)

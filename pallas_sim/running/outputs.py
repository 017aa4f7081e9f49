"""Where the frames of a run go: into one buffer, or through a small one to a function or a folder."""

import pathlib
import signal
import time
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from pallas_sim import kernels, saving
from pallas_sim.convert import to_numpy
from pallas_sim.health import on_host
from pallas_sim.hosts import agreed, wait_for_hosts
from pallas_sim.running.plan import default_frame
from pallas_sim.saving import frames as on_disk

CHECKPOINT = "checkpoint.npz"
_CHECKPOINT_SECONDS = 60.0
_BUFFER_BYTES, _BUFFER_ROWS = 2**24, 4096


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

    def __init__(self, on_frame: Callable[[Any], Any] | None) -> None:
        self.on_frame = on_frame

    def take(self, buffer: Any, first: int, end: int) -> None:
        if self.on_frame and end > first:
            # Copies, because the buffer is used again and the function may keep what it gets.
            leaves, tree = kernels.flatten(to_numpy(buffer))
            for k in range(end - first):
                self.on_frame(tree.unflatten([np.array(x[k]) for x in leaves]))


class Checkpointed(Streamed):
    """A checkpoint follows the frames that it counts on, so that any kill leaves a run to resume."""

    signals = (signal.SIGINT, signal.SIGTERM)  # a job scheduler asks before it kills

    def __init__(self, on_frame: Callable[[Any], Any] | None, folder: pathlib.Path, resume: bool) -> None:
        super().__init__(on_frame)
        self.folder, self.resume = folder, resume
        self.hint = f"The run is saved in {folder}, and resume=True goes on from there."
        self.fixed: dict[str, Any] = {}  # what a checkpoint holds beside the state and the step

    def start(self, state: Any, system: Any, steps: int, every: int) -> tuple[Any, int]:
        self.fixed |= {"system": system, "every": every}
        self.saved_at = time.monotonic()
        return (
            self._restored(state, steps)
            if self.resume and (self.folder / CHECKPOINT).exists()
            else (state, 0)
        )

    def _restored(self, state: Any, steps: int) -> tuple[Any, int]:
        saved = saving.load(self.folder / CHECKPOINT, like={"state": state, **self.fixed})
        if not isinstance(saved, dict) or not {"state", "step", "every"} <= set(saved):
            raise ValueError(f"{self.folder / CHECKPOINT} was not written by a rollout")
        shapes = [[np.shape(x) for x in jax.tree.leaves(default_frame(s))] for s in (state, saved["state"])]
        if shapes[0] != shapes[1]:
            raise ValueError(f"the run in {self.folder} has a state of other shapes; name another folder")
        if saved["every"] != self.fixed["every"]:
            raise ValueError(
                f"the run in {self.folder} has a frame every {saved['every']} steps; keep to that"
            )
        if saved["step"] > steps:
            raise ValueError(f"the run in {self.folder} is already at step {saved['step']}, beyond {steps}")
        if not _is_same(saved.get("system"), self.fixed["system"]):
            warnings.warn(f"the run in {self.folder} goes on with a system that has changed", stacklevel=1)
        return saved["state"], saved["step"]

    def reached(self, state: Any, done: int, seconds: float) -> None:
        if agreed(time.monotonic() - self.saved_at) > _CHECKPOINT_SECONDS:
            self.keep(state, done)

    def keep(self, state: Any, done: int) -> None:
        on_disk.sync(self.folder)
        saving.save(self.folder / CHECKPOINT, {"state": state, "step": done, **self.fixed})
        self.saved_at = time.monotonic()


def _is_same(one: Any, other: Any) -> bool:
    leaves = [jax.tree.leaves(to_numpy(tree)) for tree in (one, other)]
    return len(leaves[0]) == len(leaves[1]) and all(map(np.array_equal, *leaves))


class InFolder(Checkpointed):
    def start(self, state: Any, system: Any, steps: int, every: int) -> tuple[Any, int]:
        self.is_open, exists = False, (self.folder / CHECKPOINT).exists()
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

        if end > first or not self.is_open:
            on_disk.write(self.folder, jax.tree.map(ready, buffer), first)
            self.is_open = True
        super().take(buffer, first, end)

    def frames(self, buffer: Any, count: int) -> Any:
        return saving.load(self.folder, like=buffer)

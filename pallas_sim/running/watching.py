"""What someone who watches a long run sees and can do: the progress bar, and Ctrl-C."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

import jax

_PATIENCE = 2.0  # seconds before a bar appears unasked


class Interrupted(KeyboardInterrupt):
    """Ctrl-C ended a rollout early. The exception holds the results up to there.

    Attributes:
        state: the state at which the rollout stopped.
        frames: the frames so far, or None if they were only passed to `on_frame`.
        steps: how many steps were done.
    """

    def __init__(self, message: str, state: Any = None, frames: Any = None, steps: int = 0) -> None:
        super().__init__(message)
        self.state, self.frames, self.steps = state, frames, steps


@contextlib.contextmanager
def deferred(signals: tuple[signal.Signals, ...]) -> Iterator[threading.Event]:
    """Within, the first of these signals only sets the event, and a second acts as usual.

    A program's own handlers stay. So do all with several hosts, which would not stop at the same step.
    """
    asked, usual = threading.Event(), {number: signal.getsignal(number) for number in signals}
    may_defer = threading.current_thread() is threading.main_thread() and jax.process_count() == 1
    taken = [x for x in signals if may_defer and usual[x] in (signal.default_int_handler, signal.SIG_DFL)]

    def restore() -> None:
        for number in taken:
            signal.signal(number, usual[number])

    def note(*_: Any) -> None:
        asked.set()
        restore()

    for number in taken:
        signal.signal(number, note)
    try:
        yield asked
    finally:
        restore()


class Progress:
    """The bar starts once the run is compiled, so that this does not spoil its rate."""

    def __init__(self, steps: int, wanted: bool | None) -> None:
        in_notebook = "ipykernel" in sys.modules
        self._file = sys.stdout if in_notebook else sys.stderr  # Jupyter paints stderr as an error
        self._is_live = in_notebook or (self._file is not None and self._file.isatty())
        self._is_wanted = (self._is_live if wanted is None else wanted) and jax.process_index() == 0
        self._steps, self._patience = steps, _PATIENCE if wanted is None else 0
        self._began: float | None = None
        self._bar: Any = None

    def show(self, done: int) -> None:
        began = self._began = self._began or time.perf_counter()
        if self._bar is None and self._is_wanted and time.perf_counter() - began >= self._patience:
            from tqdm import tqdm

            pace = {"mininterval": 0.2 if self._is_live else 5, "miniters": 1, "dynamic_ncols": True}
            self._bar = tqdm(total=self._steps, initial=done, unit="step", file=self._file, **pace)
        if self._bar is not None:
            self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

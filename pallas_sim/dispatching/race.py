"""Times implementations in turns, and decides between them."""

import dataclasses
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_sim import kernels

_SAMPLE = 2e-3  # seconds: a shorter call is repeated, so that the clock and the launch matter less
_ROUNDS = 15
_MARGIN, _HOPELESS = 1.03, 2  # a smaller gain counts as noise; a larger loss needs no more rounds


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which implementation a function uses for one geometry, and why.

    Attributes:
        function: the dispatched function's name.
        geometry: the arguments' shapes, types and static values, in words.
        chosen: the name of the implementation in use.
        source: "timed" in this process, read from "disk", "pinned", or "first" if nothing has been timed.
        seconds: the median time of a call, for each implementation that was timed.
        dropped: the reason, for each implementation that failed, disagreed or was not tried.
    """

    function: str
    geometry: str
    chosen: str
    source: str
    seconds: Mapping[str, float] = dataclasses.field(default_factory=dict)
    dropped: Mapping[str, str] = dataclasses.field(default_factory=dict)


def race(
    runs: Mapping[str, Callable[[], Any]], tolerance: float | None, budget: float
) -> tuple[str, dict[str, float], dict[str, str]]:
    """The winner, the seconds of each, and why some were dropped. The first that runs is the reference.

    If none runs, the first wins: it may work on the real arguments, or else raise its own error.
    """
    samples: dict[str, list[float]] = {}
    dropped: dict[str, str] = {}
    reference, deadline = None, math.inf
    for name, run in runs.items():
        if time.perf_counter() > deadline:
            dropped[name] = "not tried within the time budget"
            continue
        try:
            result = jax.block_until_ready(run())
        except Exception as error:
            dropped[name] = f"failed: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            continue
        if not samples:  # its compile is no cost of tuning: the caller would have paid for that anyway
            reference, deadline = result, time.perf_counter() + budget
        elif difference := disagreement(result, reference, tolerance):
            dropped[name] = f"disagrees with {next(iter(samples))!r}: {difference}"
            continue
        samples[name] = []
    if not samples:
        return next(iter(runs)), {}, dropped
    _take_turns({name: runs[name] for name in samples}, samples, deadline)
    seconds = {name: statistics.median(times) for name, times in samples.items() if times}
    return winner(samples), seconds, dropped


def _take_turns(runs: dict[str, Callable[[], Any]], samples: dict[str, list[float]], deadline: float) -> None:
    for turn in range(_ROUNDS):
        if len(runs) < 2 or (turn >= 1 and time.perf_counter() > deadline):
            return
        for name in list(runs)[:: 1 if turn % 2 else -1]:  # so that a drift favours neither end
            start, calls = time.perf_counter(), 0
            while not calls or time.perf_counter() - start < _SAMPLE:
                jax.block_until_ready(runs[name]())
                calls += 1
            samples[name].append((time.perf_counter() - start) / calls)
        best = min(min(samples[name]) for name in runs)
        runs = {name: run for name, run in runs.items() if not turn or min(samples[name]) < _HOPELESS * best}


def winner(samples: Mapping[str, Sequence[float]]) -> str:
    """A later one takes over only by a clear margin, and in nearly every round."""
    holder, *others = samples
    for name in others:
        gains = [theirs / ours for theirs, ours in zip(samples[holder], samples[name])]
        margin = _MARGIN if len(gains) >= 5 else 1.5
        if (
            gains
            and statistics.median(gains) > margin
            and sum(gain > 1 for gain in gains) >= 0.75 * len(gains)
        ):
            holder = name
    return holder


def disagreement(result: Any, reference: Any, tolerance: float | None) -> str | None:
    """Floats are compared relative to the largest entry of their array, and all else exactly."""
    if kernels.flatten(result)[1] != kernels.flatten(reference)[1]:
        return "the results have another structure"
    for (path, x), y in zip(jax.tree.leaves_with_path(result), jax.tree.leaves(reference)):
        name = f"result{jax.tree_util.keystr(path)}"
        if (x.shape, x.dtype) != (y.shape, y.dtype):
            return f"{name} is {x.dtype}{list(x.shape)}, not {y.dtype}{list(y.shape)}"
        ours, theirs = (np.asarray(jax.random.key_data(z) if kernels.is_key(z.dtype) else z) for z in (x, y))
        if jnp.issubdtype(x.dtype, jnp.inexact):
            ours, theirs = (z.astype(np.result_type(z.dtype, np.float32)) for z in (ours, theirs))
            relative = 3 * float(jnp.finfo(x.dtype).eps) ** 0.5 if tolerance is None else tolerance
            scale = np.max(np.abs(theirs), initial=0, where=np.isfinite(theirs))
            same = np.isclose(ours, theirs, 0, relative * scale, equal_nan=True)
        else:
            same = ours == theirs
        if not same.all():
            return f"{name} has {ours[~same].flat[0]} in place of {theirs[~same].flat[0]}"
    return None

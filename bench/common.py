"""What the benchmarks share: timing in turns, ratios against targets, and Markdown tables."""

import dataclasses
import os
import pathlib
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax

# Compile times are those of a first run, unless the caller asks for the cache.
os.environ.setdefault("PALLAS_SIM_CACHE_MB", "0")

ROOT = pathlib.Path(__file__).resolve().parents[1]
DATA = ROOT.parent / "shared" / "data"  # models made by others, which the project does not ship


class Seconds(float):
    """Returned by a contender that times itself, such as a program whose start-up should not count."""


@dataclasses.dataclass(frozen=True)
class Timing:
    samples: tuple[float, ...]  # seconds, one per round

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    def speedups(self, other: "Timing") -> list[float]:
        """How many times faster than `other`. Rounds are paired, so that a drift in the machine cancels."""
        return [theirs / ours for ours, theirs in zip(self.samples, other.samples)]

    def speedup(self, other: "Timing") -> float:
        return statistics.median(self.speedups(other))

    def __str__(self) -> str:
        return f"{self.seconds:.3g} ({min(self.samples):.3g} to {max(self.samples):.3g})"


def cores() -> int:
    """The logical cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def hardware() -> str:
    cpuinfo = pathlib.Path("/proc/cpuinfo")
    info = cpuinfo.read_text() if cpuinfo.exists() else ""
    model = re.search(r"model name\s*: (.*)", info)
    simd = [
        name for flag, name in (("avx512f", "AVX-512"), ("avx2", "AVX2"), ("asimd", "NEON")) if flag in info
    ]
    parts = [model[1] if model else platform.machine(), *simd[:1], f"{cores()} cores"]
    if jax.default_backend() != "cpu":
        parts.append(jax.devices()[0].device_kind)
    return ", ".join([*parts, f"Python {platform.python_version()}", f"JAX {jax.__version__}"])


def timed(run: Callable[[], Any]) -> tuple[float, Any]:
    """The seconds that one call takes until its arrays are ready, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return (float(result) if isinstance(result, Seconds) else time.perf_counter() - start), result


def compiled(fn: Callable[..., Any], *args: Any, **jit_options: Any) -> tuple[float, Callable[..., Any]]:
    """The seconds spent tracing and compiling jit(fn) for `args`, and the executable."""
    return timed(lambda: jax.jit(fn, **jit_options).lower(*args).compile())


def in_precision(precision: str, run: Callable[[], Any]) -> Callable[[], Any]:
    """`run` under "float32" or "float64", so that both can take turns in one process."""

    def wrapped() -> Any:
        with jax.enable_x64(precision == "float64"):
            return run()

    return wrapped


def interleave(contenders: Mapping[str, Callable[[], Any]], rounds: int = 5) -> dict[str, Timing]:
    """Times every contender once per round, in turn. Compile and warm them up first."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            samples[name].append(timed(run)[0])
    return {name: Timing(tuple(seconds)) for name, seconds in samples.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Prints Markdown that also reads well in a terminal. Floats get three digits."""
    lines = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    print()
    for first, *rest in lines:
        print("|", " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]), "|")
    print()


def print_comparison(
    timings: Mapping[str, Timing], compile_times: Mapping[str, float], work: int, unit: str
) -> None:
    """A table of contenders that each did `work` units per round. The first is the baseline."""
    baseline = next(iter(timings.values()))
    print_table(
        ["", "Seconds (range)", f"Million {unit}/s", "Speed-up", "Compile s"],
        [
            [name, time, work / time.seconds / 1e6, time.speedup(baseline), compile_times.get(name, "")]
            for name, time in timings.items()
        ],
    )


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def target(what: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> bool:
    """Prints whether a figure meets its one bound. A miss is a finding, not an error."""
    met = value <= at_most if at_least is None else value >= at_least
    bound = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
    print(f"{what}: {value:.2f} (target {bound}: {'met' if met else 'MISSED'})")
    return met


def require_close(what: str, ours: float, theirs: float, tolerance: float) -> None:
    """Ends the benchmark unless both sides computed the same thing: a wrong answer has no speed."""
    report = f"{what}: {ours:.8g} against {theirs:.8g}, tolerance {tolerance:.2g}"
    if not abs(ours - theirs) <= tolerance:
        raise SystemExit(f"The answers differ. {report}")
    print(report)

"""A way to see what each compiler pass produces."""

import contextlib
import contextvars
import os
import sys
from collections.abc import Callable, Iterator

STAGES = (
    "trace",
    "inline",
    "scalarise",
    "prune",
    "copies",
    "allocate",
    "vectorise",
    "translate",
    "optimise",
    "assemble",
)

_sink: contextvars.ContextVar[list[tuple[str, str, str]] | None] = contextvars.ContextVar(
    "stages", default=None
)


def report(kernel: str, stage: str, render: Callable[[], object]) -> None:
    """Prints a pass's result if PALLAS_SIM_DUMP names it, and hands it to any `collected` in progress."""
    wanted = [name for name in os.environ.get("PALLAS_SIM_DUMP", "").split(",") if name]
    if unknown := set(wanted) - {*STAGES, "all"}:
        raise ValueError(
            f"PALLAS_SIM_DUMP names {min(unknown)!r}; choose 'all' or some of {','.join(STAGES)}"
        )
    if stage in wanted or "all" in wanted:
        print(f"=== {kernel}: {stage} ===\n{render()}", file=sys.stderr)
    if (sink := _sink.get()) is not None:
        sink.append((kernel, stage, str(render())))


def is_watched() -> bool:
    return bool(os.environ.get("PALLAS_SIM_DUMP")) or _sink.get() is not None


@contextlib.contextmanager
def collected() -> Iterator[list[tuple[str, str, str]]]:
    """Gathers (kernel, stage, text) for every kernel that is lowered inside."""
    found: list[tuple[str, str, str]] = []
    token = _sink.set(found)
    try:
        yield found
    finally:
        _sink.reset(token)

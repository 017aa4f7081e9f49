"""The process behind one side of an A/B comparison. It answers each line of JSON with another."""

import json
import os
import pathlib
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import jax

from bench import common
from bench.compare import fingerprint, stats, workloads


def require_copy(package: pathlib.Path) -> None:
    """An import hook, as some editable installs use, can win over sys.path: both sides would be one copy."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__file__", None) if name.partition(".")[0] == "pallas_sim" else None
        if file and not pathlib.Path(file).resolve().is_relative_to(package.resolve()):
            raise ImportError(f"{name} was imported from {file}, not from {package}; uninstall that copy")


def used_parameters(program: Any, system: Any) -> list[Any]:
    """jit drops the leaves that the program never reads, and gives them no sharding."""
    leaves, structure = jax.tree.flatten(system)
    shardings = structure.flatten_up_to(program.input_shardings[0][1])
    return [leaf for leaf, sharding in zip(leaves, shardings) if sharding is not None]


def _prepare(request: dict) -> tuple[Callable[[], Any], dict]:
    """Compiles the workload. Returns a function that runs it, and what is known before any timing."""
    import pallas_sim as ps

    package = pathlib.Path(request["package"])
    require_copy(package)
    jax.config.update("jax_enable_x64", request["precision"] == "float64")
    start = time.perf_counter()
    with ps.backend(request["backend"]):
        job = workloads.WORKLOADS[request["workload"]].make(**request["options"])
        lowered = jax.jit(job.run).lower(job.state, job.system)
    program = lowered.compile()
    seconds = time.perf_counter() - start
    require_copy(package)  # again, for the modules that the workload brought in
    args = jax.device_put((job.state, job.system))
    parameters = used_parameters(program, job.system)
    return lambda: program(*args), {
        "set_up": seconds,
        "hardware": common.hardware(),
        "fingerprint": fingerprint.fingerprint(lowered.as_text(), parameters, package),
        "summary": stats.summarise(job.results(program(*args))),
    }


def _answers(requests: TextIO) -> Iterator[dict]:
    try:
        run, facts = _prepare(json.loads(requests.readline()))
        yield facts
        for line in requests:
            calls = json.loads(line)["calls"]
            yield {"seconds": sum(common.timed(run)[0] for _ in range(calls)) / calls}
    except workloads.Skipped as reason:
        yield {"skipped": str(reason)}
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        yield {"error": f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})"}


def serve() -> None:
    # Whatever the library prints, from C too, must stay out of the answers.
    with os.fdopen(os.dup(1), "w") as channel:
        os.dup2(2, 1)
        for answer in _answers(sys.stdin):
            print(json.dumps(answer), file=channel, flush=True)

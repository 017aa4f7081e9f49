"""`make test-gpu`: the tests for a real GPU, from the smallest kernel up, with one table at the end.

Each rung has a process of its own, because a fault in a kernel spoils the GPU for the rest of its process.
"""

import argparse
import concurrent.futures
import pathlib
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple
from xml.etree import ElementTree

from bench import common
from tests.kernels.gpu import programs
from tests.kernels.gpu.stand_ins import BACKENDS, HAS_GPU

HERE = "tests/kernels/gpu"
SINGLED_OUT = "smallest or every_rule or float64 or built_in or folds"
# What each tries: a file, and the words that choose its tests.
RUNGS = {
    "the smallest kernel": (f"{HERE}/test_backends.py", "smallest"),
    "arithmetic, scratch and sums": (f"{HERE}/test_backends.py", f"not ({SINGLED_OUT})"),
    "every operation": (f"{HERE}/test_backends.py", "every_rule or float64"),
    "a warp for each item": (f"{HERE}/test_cooperative.py", "test"),
    "a folded cell table": (f"{HERE}/test_backends.py", "folds"),
    **{name: (f"{HERE}/test_backends.py", f"test_built_in_programs[{name}-") for name in programs.CORE},
}
FOREIGN = "CuPy arrays", "auto", "tests/casadi/test_foreign.py", "test"


class Row(NamedTuple):
    rung: str
    backend: str
    outcome: str
    seconds: int
    remark: str = ""


def outcome_of(report, output):
    """In a word, and the first reason that pytest gives."""
    if not report.exists():
        return "CRASHED", (output.strip().splitlines() or [""])[-1]
    cases = list(ElementTree.parse(report).iter("testcase"))
    faults = [(case, x) for case in cases for x in case if x.tag in ("failure", "error")]
    skips = [x for case in cases for x in case.iter("skipped")]
    if faults:
        case, fault = faults[0]
        return f"FAILED {len(faults)} of {len(cases)}", f"{case.get('name')}: {fault.get('message', '')}"
    passed = len(cases) - len(skips)
    return f"passed {passed}" if passed else "skipped", skips[0].get("message", "") if skips else ""


def climb(rung, backend, path, words, deadline, extra=()):
    began = time.monotonic()
    words = words if backend == "auto" else f"({words}) and {backend}"
    with tempfile.TemporaryDirectory() as folder:
        report = pathlib.Path(folder, "report.xml")
        command = [sys.executable, "-m", "pytest", "-q", "-m", "device or gpu", "-k", words, path, *extra]
        try:
            done = subprocess.run(
                [*command, f"--junitxml={report}"],
                cwd=common.ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                timeout=max(deadline - began, 0),
            )
            outcome, remark = outcome_of(report, done.stdout)
            if outcome.split()[0].isupper():
                print(done.stdout[-3000:], file=sys.stderr)
        except subprocess.TimeoutExpired:
            outcome, remark = "UNFINISHED", "raise --seconds"
    row = Row(rung, backend, outcome, round(time.monotonic() - began), " ".join(remark.split())[:100])
    print(*row, sep="; ", file=sys.stderr, flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with stand-ins for the GPU")
    parser.add_argument("--seconds", type=float, help="for the whole run (default: 480, or 3600 to rehearse)")
    args, extra = parser.parse_known_args()
    if not (HAS_GPU or args.rehearse):
        parser.error("JAX sees no GPU; install jax[cuda13], or rehearse with make test-gpu REHEARSE=1")
    deadline = time.monotonic() + (args.seconds or (3600 if args.rehearse else 480))
    jobs = [(rung, backend, *tests) for backend in BACKENDS for rung, tests in RUNGS.items()]
    # Most of the time goes to compiling, on the host.
    with concurrent.futures.ThreadPoolExecutor(min(max(common.cores() // 2, 1), 8)) as pool:
        rows = [climb(*jobs[0], deadline, extra)]
        rows += pool.map(lambda job: climb(*job, deadline, extra), [*jobs[1:], FOREIGN])
    print(common.hardware())
    common.print_table(["Rung", "Back end", "Outcome", "Seconds", ""], rows)
    sys.exit(any(row.outcome.split()[0].isupper() for row in rows))


if __name__ == "__main__":
    main()

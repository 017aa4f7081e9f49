"""One side of an A/B comparison: its settings, its copy of the library, and the handle on its worker."""

import contextlib
import dataclasses
import io
import json
import math
import os
import pathlib
import re
import select
import signal
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from typing import IO, Any

ROOT = pathlib.Path(__file__).resolve().parents[2]
SETTINGS = ("rev", "precision", "backend", "solver", "search", "skin")


class Failure(Exception):
    """Ends the comparison. The message names the cause and the cure."""


@dataclasses.dataclass(frozen=True)
class Variant:
    rev: str | None = None  # None is the working tree
    precision: str = "float32"
    backend: str = "auto"
    options: dict[str, Any] = dataclasses.field(default_factory=dict)  # for the workload
    environment: dict[str, str] = dataclasses.field(default_factory=dict)

    def __str__(self) -> str:
        settings = {"backend": self.backend, **self.options, **self.environment}
        words = (f"{name}={value}" for name, value in settings.items())
        return ", ".join([self.rev or "working tree", self.precision, *words])


def parse_variant(words: Sequence[str]) -> Variant:
    """From NAME=VALUE words; the last for a name wins. The library judges its own settings' values."""
    given: dict[str, Any] = {}
    for word in words:
        name, _, value = word.partition("=")
        is_variable = re.match(r"[A-Z_][A-Z0-9_]*=", word)
        if not is_variable and not (name in SETTINGS and value):
            raise Failure(
                f"{word!r} is not a setting; write NAME=VALUE, where NAME is one of {', '.join(SETTINGS)}, "
                "or an environment variable in capitals"
            )
        given[name] = value
    if given.get("precision", "float32") not in ("float32", "float64"):
        raise Failure(f"the precision is {given['precision']!r}; choose float32 or float64")
    if "skin" in given:
        given["skin"] = _length(given["skin"])
    fields = {name: given.pop(name) for name in ("rev", "precision", "backend") if name in given}
    options = {name: given.pop(name) for name in SETTINGS if name in given}
    return Variant(**fields, options=options, environment=given)


def _length(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise Failure(f"the skin is {text!r}; give a length, such as skin=0.2")


@contextlib.contextmanager
def library(rev: str | None, repository: pathlib.Path = ROOT) -> Iterator[pathlib.Path]:
    """The folder of the package: the working tree's, or a temporary copy of a revision's."""
    if rev is None:
        yield repository / "pallas_sim"
        return
    command = ["git", "-C", repository, "archive", "--format=zip", "--end-of-options", rev, "pallas_sim"]
    try:
        archive = subprocess.run(command, capture_output=True)
    except FileNotFoundError:
        raise Failure(f"rev={rev} needs git; install it, or compare variants of the working tree") from None
    if archive.returncode:
        raise Failure(
            f"cannot read revision {rev!r} ({archive.stderr.decode(errors='replace').strip()}); "
            "give a commit, branch or tag that holds pallas_sim/, as `git log --all` lists them"
        )
    with tempfile.TemporaryDirectory(prefix="pallas-sim-ab-") as folder:
        zipfile.ZipFile(io.BytesIO(archive.stdout)).extractall(folder)
        yield pathlib.Path(folder, "pallas_sim")


@dataclasses.dataclass(frozen=True)
class Worker:
    name: str
    process: subprocess.Popen
    log: IO[bytes]
    timeout: float  # seconds for each answer

    def ask(self, **request: Any) -> dict:
        """Waits for the answer, so that only one worker runs at a time."""
        with contextlib.suppress(BrokenPipeError):  # the missing answer tells more
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
        if not select.select([self.process.stdout], [], [], self.timeout)[0]:
            raise Failure(
                f"{self.name} gave no answer in {self.timeout:g} s; lower --size, or raise --timeout"
            )
        line = self.process.stdout.readline()
        if not line.endswith(b"\n"):
            raise Failure(self._cause_of_death())
        answer = json.loads(line)
        if "error" in answer:
            raise Failure(f"{self.name} failed; correct its settings or its code.\n{answer['error']}")
        return answer

    def _cause_of_death(self) -> str:
        status = self.process.wait()
        how = f"exit status {status}" if status >= 0 else f"signal {-status}, {signal.strsignal(-status)}"
        cure = "check its revision and environment variables"
        if status == -signal.SIGKILL:
            cure = "it may have run out of memory, so lower --size"
        self.log.seek(0)
        output = self.log.read()[-2000:].decode(errors="replace").strip()
        return f"{self.name} died ({how}); {cure}." + (f" Its last output:\n{output}" if output else "")


@contextlib.contextmanager
def worker(name: str, variant: Variant, package: pathlib.Path, timeout: float) -> Iterator[Worker]:
    paths = [str(package.parent), str(ROOT)]
    code = f"import sys; sys.path[:0] = {paths!r}; from bench.compare import worker; worker.serve()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    command, environment = [sys.executable, "-P", "-c", code], os.environ | variant.environment
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=environment, stderr=log, **pipes) as process,
    ):
        try:
            yield Worker(f"side {name} ({variant})", process, log, timeout)
        finally:
            process.kill()

"""The `pallas-sim` command.

Each subcommand is a module with a docstring, whose first line is its summary, `add_arguments(parser)` and
`run(args)`. To report a problem to the user, `run` raises one of `_USER_ERRORS` with a full message.
"""

import argparse
import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import jax

from pallas_sim import kernels
from pallas_sim.cli import doctor
from pallas_sim.health import SimulationError

__all__ = ["main"]

_COMMANDS = ("demo", "example", "run", "show", "casadi", "doctor", "cache")
_REPEATED = ("demo", "run", "show")  # these start sooner if XLA's programs are kept too

_USER_ERRORS = (ValueError, OSError, ImportError, NotImplementedError, SimulationError)


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command. The exit status is 0, 1 for an error, 2 for wrong usage or 130 after Ctrl-C."""
    argv = sys.argv[1:] if argv is None else argv
    # The other commands' modules would take time to import.
    args = _parser([name for name in argv[:1] if name in _COMMANDS] or _COMMANDS).parse_args(argv)
    try:
        with warnings.catch_warnings(), contextlib.ExitStack() as stack:
            warnings.showwarning = _show_warning
            if args.command in _REPEATED:
                stack.enter_context(kernels.keeping_programs(kernels.host_processor()))
            _module(args.command).run(args)
    except KeyboardInterrupt as stop:
        print(f"pallas-sim: {str(stop) or 'interrupted'}", file=sys.stderr)
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough; spare it an error at exit too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if args.traceback:
            raise
        print(f"pallas-sim: error: {_describe(error)}", file=sys.stderr)
        return 1
    return 0


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{command}")


def _parser(names: Sequence[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pallas-sim", description="Fast simulation in JAX, on CPUs and GPUs."
    )
    parser.add_argument(
        "--version",
        action="version",
        version=f"%(prog)s {doctor.version('pallas-sim') or 'from a source tree'} (JAX {jax.__version__})",
    )
    commands = parser.add_subparsers(dest="command", required=True, title="commands", metavar="COMMAND")
    for name in names:
        module = _module(name)
        description = module.__doc__ or ""
        command = commands.add_parser(name, help=description.partition("\n")[0], description=description)
        module.add_arguments(command)
        command.add_argument("--traceback", action="store_true", help="show where an error was raised")
    return parser


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
        return "out of memory; try a smaller problem"
    if isinstance(error, _USER_ERRORS):
        return str(error)
    return f"unexpected {type(error).__name__}: {error}\nThis may be a bug; --traceback shows where it arose."


def _show_warning(message: Warning | str, *location: Any, **more: Any) -> None:
    print(f"pallas-sim: warning: {message}", file=sys.stderr)

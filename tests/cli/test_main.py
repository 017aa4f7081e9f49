import argparse
import subprocess
import sys
import types
import warnings

import jax
import pytest

import pallas_sim as ps
from pallas_sim import cli
from pallas_sim.cli import options


@pytest.fixture
def run_with(monkeypatch):
    """Runs the command line `job ...` with `action` as the subcommand."""

    def run(action, *argv):
        module = types.SimpleNamespace(__doc__="A job.", add_arguments=lambda parser: None, run=action)
        monkeypatch.setattr(cli, "_COMMANDS", ("job",))
        monkeypatch.setitem(sys.modules, "pallas_sim.cli.job", module)
        return cli.main(["job", *argv])

    return run


def raiser(error):
    def action(args):
        raise error

    return action


def test_version_as_a_program():
    result = subprocess.run(
        [sys.executable, "-m", "pallas_sim.cli", "--version"], capture_output=True, text=True
    )
    assert result.returncode == 0
    assert result.stdout.startswith("pallas-sim ") and f"JAX {jax.__version__}" in result.stdout


@pytest.mark.parametrize("command", cli._COMMANDS)
def test_help(capsys, command):
    for argv in (["--help"], [command, "--help"]):
        with pytest.raises(SystemExit, match="0"):
            cli.main(argv)
        assert command in capsys.readouterr().out


@pytest.mark.parametrize("argv", [[], ["no-such-command"]])
def test_wrong_usage(capsys, argv):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    assert "usage: pallas-sim" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (ValueError("rad is 0"), 1, "error: rad is 0\n"),
        (ps.SimulationError("overflow"), 1, "error: overflow\n"),
        (FileNotFoundError(2, "No such file", "a.xml"), 1, "error: a.xml: No such file\n"),
        (MemoryError(), 1, "error: out of memory"),
        (KeyError("x"), 1, "error: unexpected KeyError: 'x'\nThis may be a bug; --traceback"),
        (KeyboardInterrupt(), 130, "interrupted\n"),
    ],
)
def test_an_error_is_one_message(run_with, capsys, error, status, message):
    assert run_with(raiser(error)) == status
    assert capsys.readouterr().err.startswith(f"pallas-sim: {message}")


def test_traceback_on_request(run_with):
    with pytest.raises(KeyError):
        run_with(raiser(KeyError("x")), "--traceback")


def test_a_warning_is_one_line(run_with, capsys):
    assert run_with(lambda args: warnings.warn("careful", stacklevel=1)) == 0
    assert capsys.readouterr().err == "pallas-sim: warning: careful\n"


def test_count():
    parse = options.count(1, 10**6)
    assert [parse(text) for text in ("1", "20_000", "2e4", "1000000")] == [1, 20000, 20000, 10**6]
    for text in ("0", "1.5", "1e7", "nan", "inf", "many", ""):
        with pytest.raises(argparse.ArgumentTypeError, match="whole number from 1 to 1000000"):
            parse(text)


def test_output_file(tmp_path):
    parse = options.output_file(".png")
    assert parse(f"{tmp_path}/a.PNG") == tmp_path / "a.PNG"
    for name, problem in (("", "is a folder"), ("a.txt", "must end in .png"), ("b/a.png", "no folder")):
        with pytest.raises(argparse.ArgumentTypeError, match=problem):
            parse(f"{tmp_path}/{name}")

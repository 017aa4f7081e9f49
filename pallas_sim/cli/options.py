"""Argument types that the subcommands share. They refuse a bad value before any work is done."""

import argparse
import os
import pathlib
from collections.abc import Callable


def count(low: int, high: int) -> Callable[[str], int]:
    """A whole number from `low` to `high`, also when typed as 20_000 or 2e4."""

    def parse(text: str) -> int:
        try:
            value = float(text)
        except ValueError:
            value = float("nan")
        if not (low <= value <= high and value.is_integer()):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {low} to {high}")
        return int(value)

    return parse


def output_file(*suffixes: str) -> Callable[[str], pathlib.Path]:
    """A path that ends in one of the `suffixes` and can be written."""

    def parse(text: str) -> pathlib.Path:
        path = pathlib.Path(os.path.expanduser(text))
        if path.is_dir():
            problem = f"is a folder; name a file, such as {path / ('out' + suffixes[0])}"
        elif path.suffix.lower() not in suffixes:
            problem = f"must end in {' or '.join(suffixes)}"
        elif not path.parent.is_dir():
            problem = f"cannot be written, because there is no folder {path.parent}"
        elif not os.access(path if path.exists() else path.parent, os.W_OK):
            problem = "cannot be written: permission denied"
        else:
            return path
        raise argparse.ArgumentTypeError(f"{text!r} {problem}")

    return parse

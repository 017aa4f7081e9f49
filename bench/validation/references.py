"""Runs LAMMPS and stores its results in bench/validation/lammps, so that the tests need no LAMMPS."""

import argparse

import jax
import numpy as np

from bench import lmp
from bench.validation import crystals, heap, plants

RUNS = dict.fromkeys(crystals.CRYSTALS, crystals.of_lammps) | dict.fromkeys(heap.SIZES, heap.of_lammps)
RUNS |= dict.fromkeys(plants.RUNS, plants.of_lammps)


def of_lammps(name: str) -> dict[str, np.ndarray]:
    with jax.enable_x64(True):
        return RUNS[name](name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(map(repr, RUNS))} (default: all)")
    names = parser.parse_args().names or list(RUNS)
    if unknown := set(names) - set(RUNS):
        parser.error(f"there is no run {min(unknown)!r}; choose from {', '.join(map(repr, RUNS))}")
    if not lmp.is_installed():
        parser.error("this needs LAMMPS's `lmp` (Debian: apt install lammps)")
    for name in names:
        np.savez(lmp.stored_path(name), **of_lammps(name))
        print(lmp.stored_path(name), flush=True)


if __name__ == "__main__":
    main()

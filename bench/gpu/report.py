"""Registers, spills and shared memory of each kernel, compiled for a GPU on a machine that needs none.

Needs the gpu-compile extra. Without ../shared/data, the bundled quadruped stands in for the G1.
"""

import argparse
import functools
import pathlib
import sys

ROOT = pathlib.Path(__file__).resolve().parents[2]
sys.path[1:1] = [str(ROOT)]

from bench import common  # noqa: E402
from tests.kernels.gpu import programs  # noqa: E402
from tests.kernels.gpu.compiling import TARGETS, compile_for_gpu  # noqa: E402
from tests.kernels.gpu.stand_ins import BACKENDS  # noqa: E402

G1 = ROOT.parent / "shared" / "data" / "g1" / "scene.xml"
ROBOT = G1 if G1.exists() else "quadruped"
PROGRAMS = {
    "G1": functools.partial(programs.rigid_step, ROBOT),
    "G1_cooperative": functools.partial(programs.rigid_step, ROBOT, "cooperative"),
    "chute_forward": programs.chute,
}


def main():
    known = PROGRAMS | programs.BUILT_IN
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", default=list(PROGRAMS), help=f"of {list(known)}")
    parser.add_argument("--target", choices=TARGETS, default="sm_90")
    args = parser.parse_args()
    if unknown := set(args.programs) - set(known):
        parser.error(f"unknown program {unknown.pop()!r}; choose from {list(known)}")
    for name in args.programs:
        for backend, found in zip(
            BACKENDS, compile_for_gpu(known[name], backend=BACKENDS, target=args.target)
        ):
            print(f"{name}, {backend}, {args.target}: compiled in {found.seconds:.1f} s of processor time")
            common.print_table(
                ["Kernel", "Registers", "Spilled bytes", "Stack bytes", "Shared bytes"],
                sorted({tuple(vars(kernel).values())[:5] for kernel in found.kernels}),
            )


if __name__ == "__main__":
    main()

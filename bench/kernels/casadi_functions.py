"""CasADi functions at N = 80,000, against CasADi's threaded map, its generated C and plain jit(vmap).

python -m bench.kernels.casadi_functions [arm vehicle inertial_quantities compile] [--all-xla] [--files DIR]
"""

import argparse
import dataclasses
import pathlib
import shutil
import subprocess
import tempfile

import casadi as ca
import jax
import numpy as np

import pallas_sim as ps
from bench import common
from pallas_sim.casadi import examples

N = 80_000
STEPS = 10
CASES = ("arm", "vehicle", "inertial_quantities")
FILES = common.DATA / "casadi"


@dataclasses.dataclass
class Case:
    function: ca.Function
    inputs: list[np.ndarray]
    batched: list[int]
    steps: int = 0  # of a rollout that feeds the output back into input 0
    repeats: int = 1  # calls per round, so that our side is long enough to time


def make_case(name, folder):
    rng = np.random.default_rng(0)
    if name == "arm":
        return Case(examples.arm(), [rng.uniform(-3, 3, (N, 4)), examples.ARM_LINKS], [0], repeats=10)
    if name == "vehicle":
        thrust = np.array([20.0, 5, -3, 0.1, 0.2, 0.5])
        inputs = [rng.uniform(-0.3, 0.3, (N, 12)), thrust, examples.vehicle_samples(N), np.array([0.02])]
        return Case(examples.vehicle(), inputs, [0, 2], steps=STEPS)
    if not (folder / f"{name}.casadi").exists():
        return None
    return Case(
        ca.Function.load(str(folder / f"{name}.casadi")), list(rng.uniform(-1, 1, (2, N, 24))), [0, 1]
    )


def in_c(function, folder):
    generator = ca.CodeGenerator("model.c")
    generator.add(function)
    source, library = generator.generate(f"{folder}/"), f"{folder}/{function.name()}.so"
    command = ["gcc", "-O3", "-march=native", "-shared", "-fPIC", source, "-o", library, "-lm"]
    seconds, _ = common.timed(lambda: subprocess.run(command, check=True))
    return seconds, ca.external(function.name(), library)


def threaded(function, case):
    """CasADi at its best: a thread per core, called on buffers, so that nothing is converted or allocated."""
    threads = max(k for k in range(1, common.cores() + 1) if N % k == 0)
    shared = [k not in case.batched for k in range(function.n_in())]
    body = function.fold(case.steps) if case.steps else function
    if case.steps:  # a fold wants its other inputs once per step
        symbols = function.mx_in()
        body = ca.Function("rollout", symbols, [body(*symbols)])
    mapped = body.map(N // threads, shared, [False] * body.n_out()).map(threads, "thread")
    buffer, call = mapped.buffer()
    inputs = [
        np.tile(x.ravel("F"), threads) if is_shared else x.ravel()
        for x, is_shared in zip(case.inputs, shared)
    ]
    outputs = [np.empty(mapped.nnz_out(k)) for k in range(mapped.n_out())]
    for k, x in enumerate(inputs):
        buffer.set_arg(k, memoryview(x))
    for k, y in enumerate(outputs):
        buffer.set_res(k, memoryview(y))

    def run(_alive=(buffer, inputs)):
        for _ in range(case.repeats):
            call()
        return [y.reshape(N, *function.size_out(k)[::-1]).swapaxes(1, 2) for k, y in enumerate(outputs)]

    return run


def ours(case, precision, backend):
    f = ps.from_casadi(case.function, case.batched)

    def whole(first, *rest):
        if not case.steps:
            return f(first, *rest)
        return ps.rollout(lambda x, rest: f(x, *rest), first, rest, case.steps, every=case.steps)[0]

    with jax.enable_x64(precision == "float64"), ps.backend(backend):
        inputs = [jax.device_put(x.astype(precision)) for x in case.inputs]
        seconds, executable = common.compiled(whole, *inputs)

    def run():
        for _ in range(case.repeats):
            results = jax.block_until_ready(executable(*inputs))
        return jax.tree.leaves(results)

    return seconds, common.in_precision(precision, run)


def require_agreement(runs):
    """With the first."""
    (_, first), *others = runs.items()
    expected = [y.copy() for y in first()]
    for label, run in others:
        error = max(
            abs(np.asarray(y).reshape(z.shape) - z).max() / abs(z).max() for y, z in zip(run(), expected)
        )
        common.require_close(f"{label}, relative error", error, 0, 1e-5 if "32" in label else 1e-12)


def compare(name, case, with_xla, folder):
    runs, compile_times = {"CasADi map": threaded(case.function, case)}, {}
    if shutil.which("gcc"):
        compile_times["CasADi C"], external = in_c(case.function, folder)
        runs["CasADi C"] = threaded(external, case)
    settings = {"jit(vmap) float32": ("float32", "xla")} if with_xla else {}
    settings |= {"kernel float64": ("float64", "auto"), "kernel float32": ("float32", "auto")}
    for label, setting in settings.items():
        compile_times[label], runs[label] = ours(case, *setting)

    print(f"\n{name}: {ps.from_casadi(case.function).manifest.operations:,} operations")
    require_agreement(runs)
    timings = common.interleave(runs, rounds=7)
    common.print_comparison(timings, compile_times, N * case.repeats * max(1, case.steps), "evaluations")
    for peer, least in (("CasADi map", 30), ("CasADi C", 4)):
        if peer in timings:
            common.target(
                f"{name}, float32 over {peer}",
                timings["kernel float32"].speedup(timings[peer]),
                at_least=least,
            )
            print(f"{name}, float64 over {peer}: {timings['kernel float64'].speedup(timings[peer]):.2f}")


def compile_times():
    """From the casadi.Function to machine code, for more and more vehicle steps in one expression."""
    step, rows = examples.vehicle(), []
    size = ps.from_casadi(step).manifest.operations
    for wanted in (1, 12_500, 25_000, 50_000, 100_000):  # the first one warms up
        x, *rest = symbols = step.sx_in()
        for _ in range(-(-wanted // size)):
            x = step(x, *rest)
        while (function := ca.Function("long", symbols, [x])).n_instructions() < wanted + 200:
            x = step(x, *rest)
        reading, f = common.timed(lambda function=function: ps.from_casadi(function))
        inputs = [jax.ShapeDtypeStruct((N, *port.shape), np.float32) for port in f.manifest.inputs]
        seconds = reading + common.compiled(f, *inputs)[0]
        rows.append([f.manifest.operations, seconds, seconds / f.manifest.operations * 1e6])
    common.print_table(["Operations", "Compile s", "Microseconds each"], rows[1:])
    common.target("seconds for 100,000 operations", rows[-1][1], at_most=30)
    print(f"time per operation, largest over smallest: {rows[-1][2] / rows[1][2]:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "parts", nargs="*", default=[*CASES, "compile"], help=f"of {', '.join(CASES)}, compile"
    )
    parser.add_argument(
        "--all-xla", action="store_true", help="run jit(vmap) even where it compiles for minutes"
    )
    parser.add_argument("--files", type=pathlib.Path, default=FILES, help="holds inertial_quantities.casadi")
    args = parser.parse_args()
    print(common.hardware(), f"CasADi {ca.__version__}", sep=", ")
    for name in args.parts:
        if name == "compile":
            compile_times()
        elif case := make_case(name, args.files):
            with tempfile.TemporaryDirectory() as folder:
                compare(name, case, args.all_xla or name != "inertial_quantities", folder)
        else:
            print(f"\n{name}: left out, because {args.files} has no {name}.casadi")


if __name__ == "__main__":
    main()

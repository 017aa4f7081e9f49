"""How far each workload is from what this machine's arithmetic and memory allow, in float32.

Operations are counted as they run, by a counter that is compiled into the kernels: with one item in a block
for those that the work needs, and with whole blocks for those that are issued, idle lanes included. Bytes are
those of the arrays that a step has to read and write.
"""

import contextlib
import ctypes
from unittest import mock

import jax
import jax.numpy as jnp

import pallas_sim as ps
from bench import common
from bench.grains import chute, drum
from bench.kernels import casadi_functions
from bench.robots import rigid as robots
from pallas_sim import particles, rigid
from pallas_sim.kernels.base.memory_limit import bytes_of
from pallas_sim.kernels.targets import backends
from pallas_sim.kernels.targets.cpu.translate import Translator
from pallas_sim.rigid.loading.mjcf import read_model

OPERATIONS = {"add": 1, "sub": 1, "mul": 1, "rounded_mul": 1, "div": 1, "sqrt": 1, "rsqrt": 2, "fma": 2}


def best_seconds(f, *args):
    program = common.compiled(f, *args)[1]
    return min(common.timed(lambda: program(*args))[0] for _ in range(6))


def peak_operations():
    """Twelve independent chains of multiply-adds keep both units of a core busy."""

    def chains(x):
        def trip(_, xs):
            return [x * 0.999 + 0.001 for x in xs]

        return sum(jax.lax.fori_loop(0, 10_000, trip, [x + k for k in range(12)]))

    return 2 * 12 * 10_000 * 2**16 / best_seconds(ps.kernel(chains), jnp.ones(2**16))


def bandwidth():
    """Of main memory: 512 MB, read and written in place ten times."""
    scale, x = ps.kernel(lambda x: 1.001 * x, donate=0), jnp.ones(2**27)
    long, short = (
        best_seconds(lambda x, n: jax.lax.fori_loop(0, n, lambda _, x: scale(x), x), x, n) for n in (11, 1)
    )
    return 10 * 2 * x.nbytes / (long - short)


@contextlib.contextmanager
def counting():
    total, plain = ctypes.c_int64(), Translator.run

    def run(self, graph, args=()):
        floats = [node for node in graph.nodes if node.name in OPERATIONS and node.outs[0].dtype.kind == "f"]
        if count := sum(OPERATIONS[node.name] * node.outs[0].size for node in floats):
            self.f.do(
                f"atomicrmw add ptr inttoptr (i64 {ctypes.addressof(total)} to ptr), i64 {count} monotonic"
            )
        return plain(self, graph, args)

    with mock.patch.object(Translator, "run", run):
        yield total


def operations(f, args, width):
    jax.clear_caches()
    ps.kernels.cpu.translate._routine.cache_clear()
    with counting() as total, backends.width(width):
        jax.block_until_ready(jax.jit(lambda *args: f(*args))(*args))
    ps.kernels.cpu.translate._routine.cache_clear()
    return total.value


def robot(path, envs=256, steps=100):
    model = read_model(path)
    system = rigid.load(model)
    args = (
        rigid.make_state(system, envs, 0),
        system,
        jnp.asarray(robots.controls(model, envs, steps).swapaxes(0, 1)),
    )
    return robots.rollout, args, envs * steps, 2 * bytes_of(args[0]) / envs


def grains(state, system, steps=200):
    """A grain, its rates and its contacts' histories are read and written; its anchor and list are read."""
    state = particles.step(state, system, 100)
    links = ps.unpack(state.neighbors.links)
    numbers = 2 * (12 + 8) + 5 + links.count.mean() + 2 * links.history.shape[-1] * links.held.mean()
    return (
        lambda *args: particles.step(*args, steps),
        (state, system),
        len(state.r) * steps,
        4 * float(numbers),
    )


def function(case):
    f, inputs = ps.from_casadi(case.function, case.batched), list(map(jnp.float32, case.inputs))
    return f, inputs, casadi_functions.N, bytes_of((inputs, jax.eval_shape(f, *inputs))) / casadi_functions.N


def workloads():
    for name, path in robots.ROBOTS.items():
        yield f"{name}, per step", robot(path)
    if chute.DATA.exists():
        yield "Chute, per grain and step", grains(*chute.make_chute(particles.read(chute.DATA)))
    yield "Drum, per grain and step", grains(*drum.scene())
    for name in casadi_functions.CASES:
        if case := casadi_functions.make_case(name, casadi_functions.FILES):
            yield f"CasADi, `{name}`", function(case)


def main():
    peak, speed, rows = peak_operations(), bandwidth(), []
    print(f"{common.hardware()}: {peak / 1e9:.0f} billion operations/s at best, and {speed / 1e9:.0f} GB/s")
    for name, (f, args, items, size) in workloads():
        jax.clear_caches()
        time = best_seconds(f, *args) / items
        needed, issued = (operations(f, args, width) / items for width in (0, 1))
        needed = min(needed, issued)  # a block of one item repeats for each what a whole block does once
        floor = max(needed / peak, size / speed)
        bound = "arithmetic" if floor > size / speed else "memory"
        rows.append(
            [name, needed, issued / needed, float(size), 1e9 * floor, bound, 1e9 * time, time / floor]
        )
    header = [
        "",
        "Operations",
        "Issued over needed",
        "Bytes",
        "Floor, ns",
        "Set by",
        "Measured, ns",
        "Over the floor",
    ]
    common.print_table(header, rows)


if __name__ == "__main__":
    main()

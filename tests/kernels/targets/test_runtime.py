"""runtime.ll, against a stand-in for XLA's interface and on a real pool of many threads."""

import ctypes
import os
import subprocess
import sys
from ctypes import c_char_p, c_int32, c_int64, c_void_p

import jax
import jax.numpy as jnp
import llvmlite.binding as llvm
import numpy as np
import pytest

import pallas_sim as ps
from tests.kernels.processors import LAUNCH

FUNCTION = ctypes.CFUNCTYPE(c_void_p, c_void_p)
KERNEL = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int32, c_int32)
ERROR_CREATE, SCHEDULE, NUM_THREADS = 0, 11, 12


def structure(*types):
    return type("Structure", (ctypes.Structure,), {"_fields_": [(f"f{k}", x) for k, x in enumerate(types)]})


def word(address, k):
    return c_void_p.from_address(address + 8 * k).value


class StandIn:
    """The structures of xla/ffi/api/c_api.h. A task runs at once, or waits in `queue`."""

    def __init__(self, version=(0, 3), threads=64, eager=True):
        self.eager, self.threads = eager, threads
        self.queue, self.errors, self.programs, self.starters, self.running = [], [], [], [], ["caller"]
        self.functions = {
            ERROR_CREATE: FUNCTION(self.create_error),
            SCHEDULE: FUNCTION(self.schedule),
            NUM_THREADS: FUNCTION(self.count_threads),
        }
        table = (c_void_p * 15)(*(ctypes.cast(self.functions.get(k), c_void_p) for k in range(15)))
        api = structure(c_int64, c_void_p, c_int64, c_void_p, c_int32, c_int32, c_void_p, c_void_p * 15)
        self.api = api(ctypes.sizeof(api), None, 24, None, *version, None, table)

    def create_error(self, call):
        self.errors.append(c_char_p(word(call, 2)).value.decode())
        return 1

    def count_threads(self, call):
        c_int64.from_address(word(call, 3)).value = self.threads

    def schedule(self, call):
        self.starters.append(self.running[-1])
        self.queue.append((word(call, 3), word(call, 4)))
        if self.eager:
            self.run_task()

    def run_task(self):
        task, job = self.queue.pop()
        self.running.append(len(self.starters))
        ctypes.CFUNCTYPE(None, c_void_p)(task)(job)
        self.running.pop()

    def launch(self, programs, workers):
        LAUNCH._load_runtime()
        plan = (c_int32 * 4)(programs, workers, 1, programs)
        buffer = structure(c_int64, c_void_p, c_int32, c_void_p, c_int64, c_void_p)(f3=ctypes.addressof(plan))
        items = (c_void_p * 1)(ctypes.addressof(buffer))
        frame = (c_int64 * 22)(21 * 8, 0, ctypes.addressof(self.api))
        frame[7], frame[9] = 1, ctypes.addressof(items)  # the count and the items of the arguments
        kernel = KERNEL(lambda _, __, first, end: self.programs.extend(range(first, end)))
        launch = ctypes.CFUNCTYPE(c_void_p, c_void_p, KERNEL, c_int64, c_int64)
        return launch(llvm.address_of_symbol("pallas_sim_launch"))(frame, kernel, 1, 0)


@pytest.mark.parametrize("version", [(1, 0), (1, 3), (0, 2)])
def test_the_cpu_runtime_refuses_an_interface_that_it_does_not_know(version):
    xla = StandIn(version)
    assert xla.launch(100, 64) and not xla.programs
    assert "version of XLA's interface" in xla.errors[0]


def test_cpu_workers_start_each_other():
    xla = StandIn(version=(0, 99))
    assert xla.launch(1000, 64) is None
    assert sorted(xla.programs) == list(range(1000))
    assert len(xla.starters) == 63 and max(map(xla.starters.count, xla.starters)) <= 4


def test_a_cpu_worker_that_wakes_after_the_call_touches_nothing_of_it():
    xla = StandIn(eager=False)
    assert xla.launch(1000, 64) is None
    while xla.queue:
        xla.run_task()
    assert xla.starters == ["caller"] * 4 and sorted(xla.programs) == list(range(1000))


def check_a_shared_gradient(calls, items=200_000):
    rng = np.random.default_rng(0)
    table, index = rng.uniform(1, 2, (300, 2)).astype(np.float32), rng.integers(0, 300, items)
    run = ps.kernel(lambda j, table: jnp.sin(table[j]).prod(), (0, None), backend="cpu")
    slope = jax.jit(jax.grad(lambda table: run(index, table).sum()))
    first = slope(table)
    expected = np.bincount(index)[:, None] * np.cos(table) * np.sin(table)[:, ::-1]
    np.testing.assert_allclose(first, expected, rtol=2e-5, atol=1e-4)
    assert all((slope(table) == first).all() for _ in range(calls))
    return slope.lower(table).as_text()


def test_a_gradient_on_this_cpu_repeats():
    check_a_shared_gradient(2)


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_a_pool_of_64_threads():
    script = """if True:
        import os
        from tests.kernels.targets.test_runtime import check_a_shared_gradient
        os.cpu_count = lambda: 64
        program = check_a_shared_gradient(100, items=400_000)  # work for 64, also with the widest vectors
        assert "64x300x2xf32" in program  # a partial sum for each core
        assert len(os.listdir("/proc/self/task")) > 64
    """
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PJRT_NPROC": "64"}, check=True, timeout=300
    )

import functools

import jax
import numpy as np
import pytest

import pallas_sim as ps
from tests.gpu_compile import Float64, compile_for_gpu, lower_for_gpu
from tests.kernels.cases import CASES, build
from tests.kernels.test_pallas_call import lane_program


def program(name):
    f, in_axes, args = build(name)
    return ps.kernel(f, in_axes), args


def gradient_program():
    """With a shared array large enough to be summed inside the kernel."""
    run = ps.kernel(lambda j, table: table[j] * table[0], (0, None))
    return jax.grad(lambda table, j: run(j, table).sum()), (np.ones((100, 2)), np.arange(300))


# XLA's own GPU form of its eigenvalues needs a library that a machine without a GPU lacks.
NAMES = [name for name in CASES if name != "heavy_shared_work"]


@pytest.mark.parametrize("name", ["small_algebra", "collatz", "compaction", "ragged_loops"])
def test_auto_lowers_to_triton_for_a_gpu(name):
    f, args = program(name)
    assert "pallas_sim_" + name not in lower_for_gpu(f, *args)


def test_every_rule_compiles_for_an_h100():
    programs = [functools.partial(program, name) for name in NAMES]
    wide = [Float64(functools.partial(program, name)) for name in ("functions", "rounding", "ragged_loops")]
    compiled = compile_for_gpu(*programs, *wide, lane_program, gradient_program, Float64(gradient_program))
    assert compiled[NAMES.index("small_algebra")].spill_bytes == 0

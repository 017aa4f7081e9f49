"""Kernels compile to machine code for NVIDIA GPUs, and lower for AMD. Nothing runs here."""

import functools

import pytest

from tests.kernels.blocks.test_pallas_call import lane_program
from tests.kernels.cases import CASES
from tests.kernels.gpu import programs
from tests.kernels.gpu.compiling import Float64, compile_for_gpu, lower_for_gpu
from tests.kernels.gpu.stand_ins import each_backend

# XLA's own GPU form of its eigenvalues needs a library that a machine without a GPU lacks.
RULES = [functools.partial(programs.rule, name) for name in CASES if name != "heavy_shared_work"]
WIDE = [Float64(functools.partial(programs.rule, name)) for name in ("functions", "rounding", "ragged_loops")]
OTHERS = [lane_program, programs.shared_gradient, Float64(programs.shared_gradient)]
later = functools.partial(pytest.param, marks=pytest.mark.slow)
targets = pytest.mark.parametrize("target", ["sm_90", later("sm_80"), later("sm_120")])


@pytest.mark.compiles
@each_backend
@targets
def test_every_rule_compiles(target, backend):
    compiled = compile_for_gpu(*RULES, *WIDE, *OTHERS, backend=backend, target=target, counts=False)
    assert len(compiled) == len(RULES + WIDE + OTHERS)


@pytest.mark.compiles
@each_backend
@targets
@pytest.mark.parametrize("name", [x if x in programs.CORE else later(x) for x in programs.BUILT_IN])
def test_built_in_kernels_compile_and_no_product_is_tf32(name, target, backend):
    (compiled,) = compile_for_gpu(programs.BUILT_IN[name], backend=backend, target=target, counts=False)
    assert compiled.coarse_products == 0


@pytest.mark.triton
@pytest.mark.parametrize("name", [name if name == "arm" else later(name) for name in programs.BUILT_IN])
def test_triton_lowers_for_amd(name):
    fn, args = programs.BUILT_IN[name]()
    assert "ld.global" not in lower_for_gpu(fn, *args, backend="triton", platform="rocm")

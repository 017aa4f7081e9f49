"""Kernels compile to machine code for NVIDIA GPUs on both back ends, and lower for AMD. Nothing runs here."""

import functools

import pytest

from tests.kernels.blocks.test_pallas_call import lane_program
from tests.kernels.cases import CASES
from tests.kernels.gpu import programs
from tests.kernels.gpu.compiling import Float64, compile_for_gpu, lower_for_gpu
from tests.kernels.gpu.stand_ins import BACKENDS

# XLA's own GPU form of its eigenvalues needs a library that a machine without a GPU lacks.
RULES = [functools.partial(programs.rule, name) for name in CASES if name != "heavy_shared_work"]
WIDE = [Float64(functools.partial(programs.rule, name)) for name in ("functions", "rounding", "ragged_loops")]
OTHERS = [lane_program, programs.shared_gradient, Float64(programs.shared_gradient)]
later = functools.partial(pytest.param, marks=pytest.mark.slow)
targets = pytest.mark.parametrize("target", ["sm_90", later("sm_80"), later("sm_120")])


@targets
def test_every_rule_compiles(target):
    compiled = compile_for_gpu(*RULES, *WIDE, *OTHERS, backend=BACKENDS, target=target, counts=False)
    assert len(compiled) == 2 * len(RULES + WIDE + OTHERS)


@targets
@pytest.mark.parametrize("name", [x if x in programs.CORE else later(x) for x in programs.BUILT_IN])
def test_built_in_kernels_compile_and_no_product_is_tf32(name, target):
    triton, mosaic = compile_for_gpu(programs.BUILT_IN[name], backend=BACKENDS, target=target, counts=False)
    assert {x.name for x in triton.kernels} == {x.name for x in mosaic.kernels}
    assert triton.coarse_products == 0


@pytest.mark.parametrize("name", [name if name == "arm" else later(name) for name in programs.BUILT_IN])
def test_triton_lowers_for_amd(name):
    fn, args = programs.BUILT_IN[name]()
    assert "ld.global" not in lower_for_gpu(fn, *args, backend="triton", platform="rocm")

"""The CPU back end at other lane widths than this processor's."""

import jax
import pytest

import pallas_sim as ps
from pallas_sim.kernels.targets.cpu import machine, outline
from tests.kernels import cases
from tests.kernels.guard_pages import behind_guard_pages
from tests.kernels.processors import AARCH64, running_as, without_cache
from tests.kernels.test_against_vmap import assert_same


def quick(*names):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in names)) for name in cases.CASES]


@pytest.mark.parametrize("processor", ["haswell", "x86-64", pytest.param("host", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", quick("shared_lookup"))
def test_equals_vmap_behind_guard_pages(name, processor):
    f, in_axes, args = cases.build(name)
    with running_as(processor), behind_guard_pages():
        result = ps.kernel(f, in_axes, backend="cpu")(*args)
    assert_same(result, jax.jit(jax.vmap(f, in_axes))(*args))


@pytest.mark.parametrize(("isa", "vector_bytes", "has_fma"), [("AVX2", 32, True), ("SSE4_2", 16, False)])
def test_kernels_keep_to_xlas_limit_on_instructions(monkeypatch, isa, vector_bytes, has_fma):
    monkeypatch.setenv("XLA_FLAGS", f"--xla_cpu_max_isa={isa}")
    wide = machine.Processor("x86_64-unknown-linux-gnu", "znver4", "+sse2,+sse4.2,+avx,+avx2,+fma,+avx512f")
    assert (machine._capped(wide).vector_bytes, machine._capped(wide).has_fma) == (vector_bytes, has_fma)
    assert machine._capped(AARCH64) == AARCH64


@pytest.mark.parametrize("name", quick("shared_lookup"))
def test_code_that_is_cut_into_pieces_equals_vmap(monkeypatch, name):
    monkeypatch.setattr(outline, "_PIECE", 3)
    monkeypatch.setattr(outline, "_LONG", 9)
    f, in_axes, args = cases.build(name)
    with running_as("haswell"), without_cache():
        result = ps.kernel(lambda *xs: f(*xs), in_axes, backend="cpu")(*args)
    assert_same(result, jax.jit(jax.vmap(f, in_axes))(*args))

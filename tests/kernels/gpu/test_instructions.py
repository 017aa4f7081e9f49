"""What the stand-ins assume of a GPU, against the PTX that comes out."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_sim as ps
from pallas_sim.kernels import rounded_mul
from tests.kernels.gpu import programs
from tests.kernels.gpu.compiling import Float64, compile_for_gpu
from tests.kernels.gpu.stand_ins import each_backend

pytestmark = pytest.mark.compiles


def quotients(a, b, shared):
    return a / b, 1 / a, a / 47, a**-2, jnp.sqrt(a), lax.rsqrt(b), jnp.sqrt(shared[0]) / shared[1] + a


def roundings(a, b, shared):
    return jnp.floor(a), jnp.ceil(a), jnp.round(a), a.astype(jnp.int32).astype(a.dtype), abs(b), a < b


def compensated_sum(a, b, shared):
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


def unfused_product(a, b, shared):
    return rounded_mul(a, a) - b


def maximum(a, b, shared):
    return jnp.maximum(a, b)


def record(a, b, shared):
    return a * shared.reshape(-1, 8)[b.astype(jnp.int32)]


def of_items(f):
    return ps.kernel(f, (0, 0, None)), (jnp.ones(64), jnp.ones(64), jnp.ones(800))


def hand_written():
    def body(x, out):
        out[...] = lax.rsqrt(x[...]) + jnp.sqrt(x[...]) / x[0] + x[...] ** -2

    return ps.pallas_call(body, jax.ShapeDtypeStruct((128,), np.float32)), (jnp.ones(128),)


ITEMS = (quotients, roundings, compensated_sum, unfused_product, maximum, record)
PROGRAMS = {f.__name__: functools.partial(of_items, f) for f in ITEMS} | {
    "quotients in float64": Float64(functools.partial(of_items, quotients)),
    "hand-written": hand_written,
    "exchange": programs.exchange_through_scratch,
    "chute": programs.chute,
}


@functools.cache
def compiled(backend):
    return dict(zip(PROGRAMS, compile_for_gpu(*PROGRAMS.values(), backend=backend, counts=False)))


def count(pattern, name, backend):
    return sum(n for text, n in compiled(backend)[name].instructions.items() if re.search(pattern, text))


@each_backend
@pytest.mark.parametrize("name", ["quotients", "quotients in float64", "hand-written", "chute"])
def test_division_and_square_root_are_correctly_rounded(name, backend):
    assert count(r"^(div|rcp)\.rn\.f", name, backend) and count(r"^sqrt\.rn\.f", name, backend)
    assert not count(r"\.(approx|full)", name, backend)


@each_backend
def test_nothing_is_flushed_to_zero(backend):
    assert not [name for name in PROGRAMS if count(r"\.ftz", name, backend)]


@each_backend
def test_conversions_round_as_the_stand_ins_do(backend):
    """Towards zero for an integer, which in PTX also saturates, and to the nearest for a float."""
    assert count(r"^cvt\.rzi\.s32\.f32", "roundings", backend) == 1
    assert count(r"^cvt\.rn\.f32\.s32", "roundings", backend) == 1


@each_backend
def test_a_compensated_sum_keeps_its_six_operations(backend):
    assert count(r"^(add|sub)(\.rn)?\.f32", "compensated_sum", backend) == 6


@each_backend
def test_a_rounded_product_cannot_be_fused(backend):
    """ptxas may fuse only a product that names no rounding mode."""
    assert count(r"^mul\.rn\.f32", "unfused_product", backend) == 1
    assert not count(r"^fma", "unfused_product", backend)


@each_backend
def test_a_maximum_passes_on_nan(backend):
    assert count(r"^max\.NaN|^setp\.nan", "maximum", backend)


@each_backend
def test_a_barrier_parts_the_stores_to_scratch_from_its_loads(backend):
    assert count(r"^bar\.", "exchange", backend) > count(r"^bar\.", "maximum", backend)


def test_a_record_moves_128_bits_at_a_time():
    assert count(r"^ld\.global.*\.v4", "record", "mosaic_gpu") == 2
    assert count(r"^st\.global\.v4", "record", "mosaic_gpu") == 2
    assert count(r"^ld\.global.*\.v4", "chute", "mosaic_gpu") and count(
        r"^st\.global\.v4", "chute", "mosaic_gpu"
    )


def test_a_list_is_built_without_a_search_over_the_cells():
    assert "searchsorted" not in compiled("mosaic_gpu")["chute"].hlo


def test_a_granular_step_whose_list_is_valid_waits_for_the_host_once():
    """XLA waits at each test of a loop and at each branch. So a step must be a loop with neither inside."""
    bodies = re.findall(r"^%?([\w.]+) \(.*?\{$(.*?)^\}", compiled("mosaic_gpu")["chute"].hlo, re.M | re.S)
    looped = re.findall(r" while\(.*body=%?([\w.]+)", compiled("mosaic_gpu")["chute"].hlo)
    steps = [text for name, text in bodies if name in looped and "accelerate" in text]
    plain = [text for text in steps if not re.search(r" (while|conditional)\(", text)]
    assert len(plain) == 1 and plain[0].count("mosaic_gpu_v2") == 2  # the drift, and the forces
    assert not re.search(r"= \w+\[\d{3,}[\d,]*\]\S* copy\(", plain[0])

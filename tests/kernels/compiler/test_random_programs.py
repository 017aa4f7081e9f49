"""Random item functions against vmap. To see one, set PALLAS_SIM_DUMP=inline and run its seed."""

import jax
import numpy as np
import pytest

import pallas_sim as ps
from tests.kernels import random_programs
from tests.kernels.guard_pages import behind_guard_pages
from tests.kernels.processors import quick_jit, running_as


def seeds(start, quick, in_all):
    return [pytest.param(start + k, marks=[pytest.mark.slow] * (k >= quick)) for k in range(in_all)]


def check(seed, backend="cpu"):
    program = random_programs.draw(seed)
    with jax.enable_x64(program.x64):
        run = ps.kernel(
            program.f, program.in_axes, backend=backend, out_layout=program.out_layouts, donate=program.donate
        )

        def both(*args):
            return ps.unpack(run(*map(ps.pack, args, program.in_layouts))), jax.vmap(
                program.f, program.in_axes
            )(*args)

        got, expected = quick_jit(both)(*program.args)
    for k, pair in enumerate(zip(got, expected, strict=True)):
        np.testing.assert_array_equal(*pair, f"result {k}", strict=True)


@pytest.mark.parametrize("seed", seeds(0, 2, 300))
def test_on_this_processor(seed):
    check(seed)


@pytest.mark.parametrize("seed", seeds(1002, 3, 300))
def test_at_each_lane_width_behind_guard_pages(seed):
    with running_as(("host", "haswell", "x86-64")[seed % 3]), behind_guard_pages():
        check(seed)


@pytest.mark.parametrize("seed", seeds(2000, 1, 60))
def test_in_the_interpreter(seed):
    check(seed, "interpret")

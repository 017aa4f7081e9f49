"""The kernels compile for a GPU. Nothing here runs on one."""

import functools

import jax.numpy as jnp
import pytest

from pallas_sim import rigid
from tests.gpu_compile import TRITON_CALL, Float64, compile_for_h100, lower_for_cuda
from tests.rigid.scenes import random_scene


def program(call, source="quadruped", solver="newton"):
    system = rigid.load(source() if callable(source) else source)
    system = system.replace(opt=system.opt.replace(solver=solver))
    extra = (jnp.ones(system.nv),) if call is rigid.solve_mass else ()
    return call, (rigid.make_state(system, 256), system, *extra)


def everything(integrator):
    return random_scene(0, f'integrator="{integrator}"', shapes=("sphere", "capsule", "box"))


def test_the_step_lowers_to_triton():
    call, args = program(rigid.step)
    assert lower_for_cuda(call, *args).count(TRITON_CALL) == 1


def test_the_mass_kernels_compile_for_an_h100():
    calls = (rigid.mass_matrix, rigid.solve_mass)
    compiled = compile_for_h100(*(functools.partial(program, call) for call in calls))
    assert [len(one.kernels) for one in compiled] == [1, 1]


@pytest.mark.slow
def test_every_feature_compiles_for_an_h100():
    programs = [
        functools.partial(program, rigid.step, functools.partial(everything, "implicitfast")),
        functools.partial(program, rigid.step, functools.partial(everything, "RK4"), "cg"),
        functools.partial(program, rigid.forward),
        Float64(functools.partial(program, rigid.step)),
    ]
    assert [len(one.kernels) for one in compile_for_h100(*programs, timeout=1800)] == [1] * len(programs)

"""The kernels compile for a GPU. Nothing here runs on one."""

import functools

import jax
import jax.numpy as jnp
import pytest

from pallas_sim import rigid
from tests.gpu_compile import TRITON_CALL, Float64, compile_for_gpu, lower_for_gpu
from tests.rigid.scenes import random_scene


def program(call, source="quadruped", solver="newton"):
    system = rigid.load(source)
    system = system.replace(opt=system.opt.replace(solver=solver))
    extra = (jnp.ones(system.nv),) if call is rigid.solve_mass else ()
    return call, (rigid.make_state(system, 256), system, *extra)


def gradient(source):
    _, (state, system) = program(rigid.step, source)

    def speed(qpos, mass):
        return rigid.step(state.replace(qpos=qpos), system.replace(body_mass=mass)).qvel.sum()

    return jax.grad(speed, (0, 1)), (state.qpos, system.body_mass)


def everything(integrator):
    return random_scene(0, f'integrator="{integrator}"', shapes=("sphere", "capsule", "box"))


def test_the_step_lowers_to_triton():
    call, args = program(rigid.step)
    assert lower_for_gpu(call, *args).count(TRITON_CALL) == 2  # the derived constants, and the step


def test_the_gradient_lowers_to_triton():
    call, args = gradient("cartpole")
    assert "advance_vjp" in lower_for_gpu(call, *args)


def test_the_mass_solve_compiles_for_an_h100():
    (compiled,) = compile_for_gpu(functools.partial(program, rigid.solve_mass))
    assert [kernel.name for kernel in compiled.kernels] == ["mass_solve"]


@pytest.mark.slow
@pytest.mark.parametrize(("integrator", "solver"), [("implicitfast", "newton"), ("RK4", "cg")])
def test_every_feature_lowers_to_triton(x64, integrator, solver):
    call, args = program(rigid.step, everything(integrator), solver)
    assert lower_for_gpu(call, *args).count(TRITON_CALL) == 2  # the derived constants, and the step


@pytest.mark.slow
def test_the_other_kernels_compile_for_an_h100():
    """Triton's compile time grows faster than the program: the quadruped's step takes several minutes."""
    programs = [
        functools.partial(program, rigid.step),
        functools.partial(gradient, "cartpole"),
        functools.partial(program, rigid.forward, "cartpole"),
        Float64(functools.partial(program, rigid.mass_matrix, "cartpole")),
    ]
    names = {kernel.name for one in compile_for_gpu(*programs, timeout=3600) for kernel in one.kernels}
    assert names >= {
        "inverse_weights",
        "advance",
        "inverse_weights_vjp",
        "advance_vjp",
        "observe",
        "dense_mass",
    }

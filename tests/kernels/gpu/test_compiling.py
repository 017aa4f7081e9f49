import os
import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import pytest

import pallas_sim as ps
from tests.kernels.gpu import compiling
from tests.kernels.gpu.compiling import Float64, compile_for_gpu, lower_for_gpu


def scale(x):
    return 2 * x


def churn(*values):
    """Keeps all of them alive across a loop."""
    return jax.lax.fori_loop(0, 100, lambda _, xs: tuple(x * y for x, y in zip(xs, (*xs[1:], xs[0]))), values)


def two_kernels():
    return lambda x, k: ps.kernel(scale)(k * ps.kernel(scale)(x)[:64]), (jnp.ones(128), 3.0)


def live_values(per_thread):
    return lambda x: ps.kernel(lambda x: sum(churn(*x)))(x), (jnp.ones((128, per_thread)),)


def plain_xla():
    return jnp.sin, (jnp.ones(128),)


def abort():
    os._exit(3)


@pytest.mark.compiles
def test_counts_follow_the_live_values():
    held = partial(live_values, 32)
    small, single, double, large = compile_for_gpu(
        two_kernels, held, Float64(held), partial(live_values, 300)
    )
    assert [kernel.name[:5] for kernel in small.kernels] == ["scale", "scale"]  # and not XLA's own fusion
    assert small.registers < 32 < single.registers < 64 < double.registers
    assert small.spill_bytes == single.spill_bytes == double.spill_bytes == 0
    assert large.spill_bytes > 0  # a thread has 255 registers


@pytest.mark.compiles
def test_a_program_without_a_kernel_fails():
    with pytest.raises(pytest.fail.Exception, match=r"(?s)plain_xla.*holds no kernel"):
        compile_for_gpu(two_kernels, plain_xla)


@pytest.mark.compiles
def test_a_later_process_compiles_a_mosaic_kernel_from_the_cache(monkeypatch):
    """It never imports the back end, which is what tells XLA where Mosaic's libraries are."""
    for name in [name for name in os.environ if name.startswith("MOSAIC_GPU_")]:
        monkeypatch.delenv(name)
    # `compile_for_gpu` would import it.
    script = """if True:
        import pathlib, sys, tempfile, jax, pallas_sim as ps
        from tests.kernels.gpu import compiling as g
        mesh = jax.sharding.Mesh(g._devices("sm_90"), ("gpu",))
        with ps.backend("mosaic_gpu"), tempfile.TemporaryDirectory() as name:
            fn, args = ps.kernel(lambda x: x * 37), (jax.numpy.ones(40),)
            g._compile(fn, args, mesh, "mosaic_gpu", False, pathlib.Path(name))
        print("pallas_sim.kernels.targets.mosaic" in sys.modules)
    """
    compiling._require_plugin()
    command = [sys.executable, "-c", script]
    imported = [subprocess.check_output(command, cwd=compiling.ROOT).split()[-1] for _ in range(2)]
    assert imported == [b"True", b"False"]


@pytest.mark.slow
@pytest.mark.compiles
def test_a_crash_names_its_program():
    with pytest.raises(pytest.fail.Exception, match=r"abort.*exit status 3"):
        compile_for_gpu(two_kernels, abort, two_kernels)


@pytest.mark.parametrize(("ci", "outcome"), [("", pytest.skip), ("true", pytest.fail)])
def test_a_missing_compiler_skips_except_in_ci(monkeypatch, ci, outcome):
    monkeypatch.setattr(compiling, "_ptxas", lambda: None)
    monkeypatch.setattr(compiling.sys, "platform", "linux")
    monkeypatch.setenv("CI", ci)
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="gpu-compile") as caught:
        compile_for_gpu(two_kernels)
    assert caught.type is outcome.Exception


@pytest.mark.smoke
def test_lowering_needs_no_plugin():
    fn, args = two_kernels()
    assert lower_for_gpu(fn, *args).count(compiling.CALLS["mosaic_gpu"]) == 2
    with pytest.raises(AssertionError, match="holds no kernel"):
        lower_for_gpu(jnp.sin, jnp.ones(128))

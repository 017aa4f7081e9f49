import gc
import os
import pathlib
import shutil
import signal
import tempfile

import jax
import pytest

from pallas_sim.kernels import has_triton

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_num_cpu_devices", 4)
gc.set_threshold(100_000, 20, 100)  # tracing makes millions of objects, which Python would keep rescanning
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a job in the background

TESTS = pathlib.Path(__file__).resolve().parent
DATA = TESTS.parents[1] / "shared" / "data"
SMOKE = [TESTS / "kernels" / x for x in ("", "blocks", "compiler", "items", "maths", "targets", "transforms")]


def pytest_configure(config):
    """Each run starts with an empty cache, which its workers and their subprocesses share."""
    if os.environ.get("REQUIRE_GPU") and jax.default_backend() != "gpu":
        raise pytest.UsageError(
            "JAX sees no GPU; install jax[cuda13], or rehearse with make test-gpu REHEARSE=1"
        )
    if not hasattr(config, "workerinput"):
        folder = os.environ["PALLAS_SIM_CACHE_DIR"] = tempfile.mkdtemp(prefix="pallas_sim_cache_")
        os.environ.update(PALLAS_SIM_CACHE_MB="1024", PALLAS_SIM_PIN="")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_itemcollected(item):
    # The interpreter is slow to compile, and the later versions get its few cases in other files.
    if item.path.resolve().parent in SMOKE and "-interpret-False" not in item.name:
        item.add_marker("smoke")
    if "torch" in item.name or "torch" in item.fixturenames:  # CI has PyTorch only beside the oldest JAX
        item.add_marker("smoke")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    if item.get_closest_marker("triton") and not has_triton():
        pytest.skip("this JAX has no Triton")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def real_input():
    """Finds a file made by others, which the project may read but does not ship."""

    def find(name):
        if not (DATA / name).exists():
            pytest.skip(f"{name} is not in ../shared/data")
        return DATA / name

    return find


@pytest.fixture
def nnx():
    """Mark its tests `smoke`, so that CI runs them on an older JAX too."""
    return pytest.importorskip(
        "flax.nnx", reason="this flax does not work with this JAX", exc_type=ImportError
    )

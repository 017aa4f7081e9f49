import pathlib

import jax
import pytest

jax.config.update("jax_numpy_rank_promotion", "raise")

DATA = pathlib.Path(__file__).resolve().parents[2] / "shared" / "data"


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

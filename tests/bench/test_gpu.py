"""What makes the first run on a GPU count: robots without MuJoCo, and a ladder that outlives its faults."""

import time

import jax
import numpy as np
import pytest

import pallas_sim as ps
from bench.gpu import models
from tests.kernels.gpu import ladder

MARKED = "import os, pytest\npytestmark = pytest.mark.device\n"


@pytest.mark.parametrize("name", ["hopper", "quadruped"])
def test_the_saved_robots_are_those_of_today(name):
    saved, loaded = ps.load(models.SAVED / f"{name}.npz"), models.system(name)
    for old, new in zip(jax.tree.leaves(saved), jax.tree.leaves(loaded), strict=True):
        np.testing.assert_allclose(old, new, rtol=1e-6, atol=1e-9, err_msg="run python -m bench.gpu.models")


@pytest.mark.parametrize(
    ("body", "outcome", "remark"),
    [
        ("assert 1 == 2, 'wrong sum'", "FAILED 1 of 2", "test_a: AssertionError: wrong sum"),
        ("os._exit(9)", "CRASHED", ""),
    ],
)
def test_a_rung_reports_its_fault(tmp_path, body, outcome, remark):
    path = tmp_path / "test_rung.py"
    path.write_text(f"{MARKED}def test_a(): {body}\ndef test_b(): assert os.name\n")
    row = ladder.climb("rung", "auto", path, "test", time.monotonic() + 300)
    assert row.outcome == outcome and row.remark.startswith(remark)

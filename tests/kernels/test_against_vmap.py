import jax
import numpy as np
import pytest

import pallas_sim as ps
from tests.kernels.cases import CASES, build


def assert_same(result, expected):
    assert jax.tree.structure(result) == jax.tree.structure(expected)
    for (path, got), want in zip(jax.tree.leaves_with_path(result), jax.tree.leaves(expected)):
        where = jax.tree_util.keystr(path)
        assert (got.shape, got.dtype) == (want.shape, want.dtype), where
        # Sums of up to 100 terms of order 1 round differently when their order or fusion differs.
        tolerance = 100 * np.finfo(want.dtype).eps if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance, err_msg=where)


@pytest.mark.parametrize(("backend", "x64"), [("cpu", False), ("cpu", True), ("interpret", False)])
@pytest.mark.parametrize("name", CASES)
def test_kernel_equals_vmap(name, backend, x64):
    with jax.enable_x64(x64):
        f, in_axes, args = build(name)
        assert_same(ps.kernel(f, in_axes, backend=backend)(*args), jax.jit(jax.vmap(f, in_axes))(*args))

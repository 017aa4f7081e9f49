import os

import jax
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.casadi import foreign

ca = pytest.importorskip("casadi")  # `make test-gpu` installs nothing
X = np.random.default_rng(0).normal(size=(7, 2))


@pytest.fixture(scope="module")
def torch():
    if os.environ.get("REQUIRE_TORCH"):
        return __import__("torch")
    return pytest.importorskip(
        "torch", reason="needs PyTorch, a large download: make test TORCH=torch==2.13.0"
    )


@pytest.fixture(scope="module")
def f():
    x, k = ca.SX.sym("x", 2), ca.SX.sym("k")
    return ps.from_casadi(ca.Function("f", [x, k], [k * x**2, ca.if_else(x[0] > 0, ca.sqrt(x[0]), 0)]), [0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_tensors_come_back_in_their_own_precision(torch, f, dtype):
    y, root = f(torch.tensor(X.astype(dtype)), np.float64(3))
    assert (type(y), y.dtype, root.shape) == (torch.Tensor, getattr(torch, dtype), (7, 1))
    np.testing.assert_allclose(y, 3 * X**2, rtol=4 * np.finfo(dtype).eps)
    assert not jax.config.jax_enable_x64


def test_aligned_tensors_are_not_copied(torch):
    x = torch.ones(64, 2)
    seen = []

    def double(x):
        seen.extend([x, 2 * x])
        return seen[1:]

    (y,) = foreign.Bridge(double)(x)
    assert [array.unsafe_buffer_pointer() for array in seen] == [x.data_ptr(), y.data_ptr()]


def test_strided_misaligned_and_empty_tensors(torch, f):
    whole = torch.arange(40.0)
    views = whole[1:15].view(7, 2), whole[:14].view(2, 7).T, whole[:2].expand(7, 2), whole[:0].view(0, 2)
    for x in views:
        np.testing.assert_array_equal(f(x, torch.tensor(3.0))[0], 3 * x**2)


def test_results_do_not_change_with_their_inputs(torch):
    s = ca.SX.sym("s", 2)
    x = torch.ones(64, 2)
    y = ps.from_casadi(ca.Function("same", [s], [s]))(x)
    x += 1
    y *= 3
    assert (x.unique().tolist(), y.unique().tolist()) == ([2], [3])


def test_gradients_flow_through_autograd(torch, f):
    x, k = torch.tensor(X, requires_grad=True), torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    y, root = f(2 * x, k)
    (y.sum() + root.sum()).backward()
    np.testing.assert_allclose(k.grad, 4 * (X**2).sum(), rtol=1e-13)
    np.testing.assert_allclose(
        x.grad[:, 0], 24 * X[:, 0] + (X[:, 0] > 0) / np.sqrt(2 * abs(X[:, 0])), rtol=1e-13
    )
    assert torch.autograd.gradgradcheck(f, (x, k))


def test_gradients_with_mixed_precision_and_an_unused_output(torch, f):
    x = torch.tensor(X, dtype=torch.float32, requires_grad=True)
    f(x, torch.tensor([3.0], dtype=torch.float64))[0].sum().backward()
    np.testing.assert_allclose(x.grad, 6 * X, rtol=1e-6)


@pytest.mark.gpu
def test_cupy_arrays_on_a_stream_of_their_own(f):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros((2**22, 2), cupy.float32)
        for _ in range(50):  # work that is still queued when the kernel is launched
            x += 1
        y = f(x, 2.0)[0] + 1
        assert isinstance(y, cupy.ndarray)
        assert bool((y == 5001).all())

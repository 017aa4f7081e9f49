"""svd, eigh and qr inside kernels, against LAPACK in float64, and their derivatives at repeated values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax import lax

import pallas_sim as ps
from tests.kernels.gpu.compiling import compile_for_gpu
from tests.kernels.gpu.stand_ins import each_backend, on

slow = pytest.mark.slow
OTHER_SHAPES = [(1, 1), (2, 2), (4, 4), (7, 7), (5, 2), (2, 3), (12, 9)]
CASES = [
    ((3, 3), "float32"),
    pytest.param((3, 3), "float64", marks=slow),
    *(pytest.param(shape, "float32", marks=slow) for shape in OTHER_SHAPES),
]


def with_values(rng, shape, values):
    u, v = (np.linalg.qr(rng.normal(size=(n, n)))[0][:, : min(shape)] for n in shape)
    return u * np.resize(values, min(shape)) @ v.T


def matrices(shape, dtype):
    """Random, graded, singular and repeated ones, from the least to the greatest scale."""
    rng = np.random.default_rng(0)
    spectra = [[1], [2, 1, 1], [1, 0, 0], [1, 1, 0], [1, 1e-4, 1e-9], [1, 1 + 1e-6, 1 - 1e-7]]
    kinds = [*rng.normal(size=(40, *shape)), *(with_values(rng, shape, x) for x in spectra * 4)]
    kinds += [np.eye(*shape), -np.eye(*shape)[::-1], np.ones(shape), np.zeros(shape)]
    top = np.log10(np.finfo(dtype).max) - 2
    return np.concatenate([np.array(kinds) * 10.0**k for k in (0, top, 8 - top)]).astype(dtype)


def assert_near(got, wanted, a):
    """To some ten roundings for each row, on the scale of the matrix `a`."""
    scale = np.abs(a).max((1, 2)).astype(float).reshape(-1, *[1] * (np.ndim(got) - 1))
    bound = 10 * max(a.shape[1:]) * float(np.finfo(a.dtype).eps) * scale
    assert (abs(np.asarray(got, float) - wanted) <= bound).all()


def assert_orthonormal(columns):
    columns = np.asarray(columns)
    assert_near(columns.mT.astype(float) @ columns, np.eye(columns.shape[2]), np.ones_like(columns))


def in_kernel(f, a):
    with jax.enable_x64(a.dtype == np.float64):
        return jax.device_get(ps.kernel(f, backend="cpu")(a))


@pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
def test_svd(shape, dtype):
    a, k = matrices(shape, dtype), min(shape)
    u, s, vt = in_kernel(jnp.linalg.svd, a)
    assert_near(s, np.linalg.svdvals(a.astype(float)), a)
    assert_near(u[..., :k] * s[:, None].astype(float) @ vt[:, :k], a, a)
    assert_orthonormal(u)
    assert_orthonormal(vt.mT)
    assert (np.diff(s) <= 0).all()


@pytest.mark.parametrize(("shape", "dtype"), CASES[:6], ids=str)
def test_eigh(shape, dtype):
    a = matrices(shape, dtype)
    general, gram = a + a.mT, a[:68] @ a[:68].mT
    a = np.concatenate([general, (gram + gram.mT) / 2])
    w, v = in_kernel(lambda a: jnp.linalg.eigh(jnp.triu(a), "U", symmetrize_input=False), a)
    assert_near(w, np.linalg.eigvalsh(a.astype(float)), a)
    assert_near(v * w[:, None].astype(float) @ v.mT, a, a)
    assert_orthonormal(v)


@pytest.mark.parametrize("mode", ["reduced", pytest.param("complete", marks=slow)])
@pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
def test_qr(shape, dtype, mode):
    a = matrices(shape, dtype)
    q, r = in_kernel(lambda a: jnp.linalg.qr(a, mode), a)
    assert_near(q.astype(float) @ r, a, a)
    assert_orthonormal(q)
    assert not np.tril(r, -1).any()
    np.testing.assert_allclose(r[:40], np.linalg.qr(a[:40], mode)[1], atol=1e-4)  # with LAPACK's signs


def test_a_bad_matrix_spoils_only_its_own_result():
    a = matrices((3, 3), "float32")
    good = in_kernel(jnp.linalg.svd, a)
    a[0, 1, 2], a[1, 0, 0] = np.nan, np.inf
    for x, y in zip(in_kernel(jnp.linalg.svd, a), good):
        assert np.isnan(x[:2]).all()
        np.testing.assert_array_equal(x[2:], y[2:])


@slow
def test_what_jax_builds_on_them():
    def built(a):
        stack = jnp.stack([a, a.T])
        return (
            jnp.linalg.pinv(a),
            jnp.linalg.norm(a, 2),
            jnp.linalg.lstsq(a, a[0])[0],
            jnp.linalg.svdvals(stack),
        )

    a = matrices((3, 3), "float32")[:20] + 4 * np.eye(3, dtype=np.float32)
    for x, y in zip(in_kernel(built, a), jax.vmap(built)(a)):
        np.testing.assert_allclose(x, y, rtol=1e-4, atol=1e-5)


def hencky(f):
    u, s, _ = jnp.linalg.svd(f)
    return u * jnp.log(s)[None] @ u.T


def rotation(f):
    u, _, vt = jnp.linalg.svd(f)
    return u @ vt


def exponential(f):
    w, v = jnp.linalg.eigh(f + f.T - 2 * jnp.eye(3))
    return v * jnp.exp(w)[None] @ v.T


def in_loops(f):
    def once(_, total):
        return lax.cond(f[0, 0] < 9, lambda: total + hencky(f) / 2, lambda: total)

    return lax.fori_loop(0, 2, once, lax.fori_loop(0, 2 * (f[0, 0] > 9), once, jnp.zeros((3, 3))))


def log_stretch(f):
    return scipy.linalg.logm(f @ f.T) / 2


ISOTROPIC = {
    hencky: log_stretch,
    rotation: lambda f: scipy.linalg.polar(f)[0],
    exponential: lambda f: scipy.linalg.expm(f + f.T - 2 * np.eye(3)),
    in_loops: log_stretch,
}


@pytest.mark.parametrize(
    ("f", "dtype", "backend"),
    [
        (hencky, "float32", "cpu"),
        (exponential, "float64", "cpu"),
        pytest.param(hencky, "float64", "cpu", marks=slow),
        pytest.param(hencky, "float32", "xla", marks=slow),
        *(pytest.param(f, "float32", "cpu", marks=slow) for f in (rotation, exponential, in_loops)),
    ],
)
def test_derivatives_at_repeated_values(f, dtype, backend):
    rng = np.random.default_rng(1)
    spectra = [[1], [2, 1, 1], [1.5, 1.5, 1], [1, 1 + 1e-6, 1 - 1e-7], [1, 1.001, 1.002], [1.5, 1, 0.5]]
    a = np.array([np.eye(3), np.diag([1, 2, 1]), *(with_values(rng, (3, 3), x) for x in spectra)])
    along, weights = rng.normal(size=(2, *a.shape))
    slope = (
        np.array([ISOTROPIC[f](x + 1e-5 * d) - ISOTROPIC[f](x - 1e-5 * d) for x, d in zip(a, along)]) / 2e-5
    )
    with jax.enable_x64(dtype == "float64"):
        run, point = ps.kernel(f, backend=backend), jnp.asarray(a, dtype)
        tangent = np.asarray(jax.jvp(run, (point,), (jnp.asarray(along, dtype),))[1])
        gradient = np.asarray(jax.grad(lambda a: (run(a) * weights).sum())(point))
    # The values are moved apart by the root of the rounding error, and that is the error to expect.
    bound = 10 * np.finfo(dtype).eps ** 0.5 * np.linalg.norm(slope, axis=(1, 2))
    assert (np.linalg.norm(tangent - slope, axis=(1, 2)) < bound).all()
    miss = (gradient * along).sum((1, 2)) - (weights * slope).sum((1, 2))
    assert (abs(miss) < bound * np.linalg.norm(weights, axis=(1, 2))).all()


@slow
def test_an_energy_of_the_values_alone_has_no_stress_at_rest():
    energy = ps.kernel(lambda f: (jnp.log(jnp.linalg.svd(f)[1]) ** 2).sum(), out_axes="sum")
    assert not jax.grad(energy)(jnp.eye(3)[None]).any()


@pytest.mark.parametrize("f", [rotation, pytest.param(exponential, marks=slow)])
def test_a_gradient_taken_inside_the_kernel_at_repeated_values(f):
    along, weights = np.random.default_rng(2).normal(size=(2, 3, 3))
    a = np.array([np.eye(3), np.diag([1, 2, 1])])
    slopes = [(ISOTROPIC[f](x + 1e-5 * along) - ISOTROPIC[f](x - 1e-5 * along)) / 2e-5 for x in a]
    gradient = ps.kernel(jax.grad(lambda a: (f(a) * weights).sum()), backend="cpu")(jnp.asarray(a))
    miss = (gradient * along[None]).sum((1, 2)) - np.sum(weights * slopes, (1, 2))
    bound = 10 * np.finfo("f4").eps ** 0.5 * np.linalg.norm(slopes, axis=(1, 2)) * np.linalg.norm(weights)
    assert (abs(miss) < bound).all()


@slow
def test_an_inner_gradient_of_the_values_alone_is_not_moved():
    stress = ps.kernel(jax.grad(lambda f: (jnp.log(jnp.linalg.svd(f)[1]) ** 2).sum()))
    assert not stress(jnp.eye(3)[None]).any()


def all_three(a):
    return hencky(a), exponential(a), jnp.linalg.qr(a)


def gpu_program():
    def run(a):
        return ps.kernel(all_three)(a), jax.grad(lambda a: ps.kernel(hencky)(a).sum())(a)

    return run, (np.eye(3, dtype=np.float32) + matrices((3, 3), "float32")[:20] / 8,)


@slow
@each_backend
def test_on_a_gpu(backend):
    _, (a,) = gpu_program()
    with on(backend):
        got = jax.jit(ps.kernel(all_three))(a)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), got, jax.vmap(all_three)(a))


@slow
@pytest.mark.compiles
def test_they_compile_for_a_gpu():
    assert compile_for_gpu(gpu_program)[0].spill_bytes == 0

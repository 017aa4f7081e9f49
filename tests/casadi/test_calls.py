import json
import re

import casadi as ca
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.cli import main
from tests.casadi import reference

PATTERN = ca.Sparsity.triplet(2, 3, [1, 0, 1], [0, 2, 2])
RNG = np.random.default_rng(0)
X, A, GAIN = RNG.normal(size=(5, 3)), RNG.normal(size=(5, 2, 3)), RNG.normal(size=(5, 1))
MASK = ca.DM.ones(PATTERN).full()


def model(name="model"):
    x, a, gain = ca.SX.sym("x", 3), ca.SX.sym("a", PATTERN), ca.SX.sym("gain")
    return ca.Function(
        name, [x, a, gain], [gain * (a @ x), 2 * a.T, x.T], ["x", "a", "gain"], ["y", "b", "row"]
    )


def expected(x, a, gain):
    return gain * np.einsum("...ij,...j", a * MASK, x), 2 * np.swapaxes(a * MASK, -1, -2), x[..., None, :]


def assert_close(ours, theirs):
    for y, reference_y in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(y, np.broadcast_to(reference_y, y.shape), rtol=1e-5, atol=1e-6)


@pytest.fixture(scope="module")
def f():
    return ps.from_casadi(model())


@pytest.mark.smoke
def test_sparse_matrices_are_dense_by_default(f):
    results = f(X, np.where(MASK, A, np.nan), GAIN)  # entries outside the pattern are never read
    assert [y.shape for y in results] == [(5, 2), (5, 3, 2), (5, 1, 3)]
    assert_close(results, expected(X, A, GAIN))


def test_nonzeros_are_in_casadi_s_order():
    packed = np.array([ca.DM(a)[PATTERN].nonzeros() for a in A])
    y, b, row = ps.from_casadi(model(), nonzeros=True)(X, packed, GAIN)
    assert_close([y, row], [expected(X, A, GAIN)[0], X])
    assert_close([b], [np.array([model()(0, ca.DM(PATTERN, a), 0)[1].nonzeros() for a in packed])])
    assert [p.shape for p in ps.from_casadi(model(), nonzeros="b").manifest.outputs] == [(2,), (3,), (1, 3)]


def test_a_large_sparse_matrix():
    a = ca.SX.sym("a", ca.Sparsity.triplet(60, 50, [3, 59, 0], [0, 7, 49]))
    reference.assert_values(ca.Function("f", [a], [a.T * 2]), RNG.normal(size=(3, 60, 50)), rtol=1e-6)


@pytest.mark.parametrize("choice", [[2], ["gain"], "gain", -1, np.array([2])], ids=str)
def test_batched_inputs_by_position_or_name(choice):
    assert [p.batched for p in ps.from_casadi(model(), choice).manifest.inputs] == [False, False, True]


def test_shared_inputs_and_calls_by_name():
    f = ps.from_casadi(model(), batch_inputs=["gain"])
    results = f(list(X[0]), gain=GAIN[:, 0], a=ca.DM(A[0]))
    assert [len(y) for y in results] == [5, 5, 5]
    assert_close(results, expected(X[0], A[0], GAIN))


def test_batches_of_none_and_one_and_single_items(f):
    assert [y.shape for y in f(X[:0], A[:0], GAIN[:0])] == [(0, 2), (0, 3, 2), (0, 1, 3)]
    assert f(X[:1], A[:1], GAIN[:1])[0].shape == f(X[:1], A[:1], GAIN[0])[0].shape == (1, 2)
    single = f(X[0], A[0], float(GAIN[0, 0]))
    assert single[0].shape == (2,)
    assert_close(single, expected(X[0], A[0], GAIN[0]))
    assert ps.from_casadi(reference.of_vector(1, lambda x: [x]))(np.ones((1, 1))).shape == (1, 1)


def test_functions_without_inputs_or_with_empty_ones():
    np.testing.assert_array_equal(ps.from_casadi(ca.Function("f", [], [ca.SX([1, 2])]))(), [1, 2])
    x, nothing = ca.MX.sym("x", 3), ca.MX.sym("nothing", 0)
    y, empty, zeros = ps.from_casadi(ca.Function("f", [x, nothing], [x, nothing, ca.MX(2, 2)]))(X)
    assert_close([y, zeros], [X, 0])
    assert (empty.shape, zeros.shape) == ((5, 0), (5, 2, 2))
    jacobian = ps.from_casadi(reference.of_vector(3, lambda x: [x[0] * x[1]]).jacobian())
    assert_close([jacobian(X)[:, 0]], [X[:, [1, 0, 2]] * [1, 1, 0]])


def test_precision_follows_the_inputs(f):
    def result(*args):
        return jax.eval_shape(f, *args)[0].dtype

    narrow = X.astype("f4"), A.astype("f4")
    assert result(X, A, GAIN) == result(X.astype(int), A.astype("f2"), GAIN > 0) == np.float32
    with jax.enable_x64(True):
        assert result(*narrow, GAIN) == result(X.astype(int), A.astype(int), GAIN > 0) == np.float64
        assert result(*narrow, GAIN.astype("f4")) == result(narrow[0][0], narrow[1][0], 2.0) == np.float32


@pytest.mark.parametrize(
    ("batched", "args", "message"),
    [
        (None, (X[:, :2], A, GAIN), "'x' has shape (5, 2), but (N, 3) is expected"),
        (None, (X.T, A, GAIN), "transpose it"),
        (None, (X, A[0], GAIN), "'a' has shape (2, 3), but (N, 2, 3) is expected; to share it"),
        (None, (X, X, GAIN), "import with nonzeros=['a']"),
        (None, (X, A, GAIN[:4]), "'x' has 5 items but 'gain' has 4"),
        ([0], (X, A, 1.0), "'a' has shape (5, 2, 3), but (2, 3) is expected; to give each item its own"),
        (["z"], (), "batch_inputs holds 'z', but the inputs of model are: 0 or 'x', 1 or 'a', 2 or 'gain'"),
        ([3], (), "batch_inputs holds 3"),
        ([True, False], (), "batch_inputs holds True"),
    ],
)
def test_wrong_shapes_and_choices(batched, args, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        ps.from_casadi(model(), batched)(*args)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f: f(X, A), "is missing 'gain'"),
        (lambda f: f(X, A, GAIN, 1), "takes 3 inputs but got 4"),
        (lambda f: f(X, A, x=X), "got the input 'x' twice"),
        (lambda f: f(X, A, gian=GAIN), "model(x, a, gain) has no input 'gian'"),
        (lambda f: f(X, A, "3"), "'gain' must be an array of numbers"),
        (lambda f: f(ca.SX.sym("x", 3), A, GAIN), "'x' must be an array of numbers"),
        (lambda f: f(X * 1j, A, GAIN), "'x' is complex"),
        (lambda f: ps.from_casadi(ca.SX.sym("x")), "wrap the expression in casadi.Function"),
        (lambda f: ps.from_casadi(["a.casadi"]), "Registry"),
    ],
)
def test_wrong_arguments(f, call, message):
    with pytest.raises(TypeError, match=re.escape(message)):
        call(f)


@pytest.mark.smoke
def test_vmap_over_items_and_over_shared_inputs():
    f = ps.from_casadi(model(), batch_inputs=[0])
    assert_close(jax.jit(jax.vmap(f))(X, A, GAIN), expected(X, A, GAIN))
    swept = jax.vmap(f, (None, None, 0))(X, A[0], GAIN)[0]
    assert_close([swept], [expected(X, A[0], GAIN[:, None])[0]])


def test_gradients_of_batched_and_shared_inputs():
    f = ps.from_casadi(model(), batch_inputs=[0])
    ours = jax.grad(lambda *args: f(*args)[0].sum(), (0, 1, 2))(X, A[0], 2.0)
    a = A[0] * MASK
    assert_close(ours, [2 * a.sum(0), 2 * MASK * X.sum(0), (X @ a.T).sum()])


@pytest.mark.smoke
def test_a_contact_law_inside_another_kernel():
    overlap, stiffness = ca.SX.sym("overlap"), ca.SX.sym("stiffness")
    hertz = ca.if_else(overlap > 0, stiffness * overlap * ca.sqrt(overlap), 0)
    law = ps.from_casadi(ca.Function("hertz", [overlap, stiffness], [hertz]), batch_inputs=[0])

    def load(overlaps, stiffness):
        return jax.lax.scan(lambda total, x: (total + law(x, stiffness)[0], None), 0.0, overlaps)[0]

    loads = ps.kernel(load, (0, None), backend="cpu" if jax.default_backend() == "cpu" else "mosaic_gpu")
    powers = (np.maximum(X, 0) ** 1.5).sum(1)
    assert jax.jit(loads).lower(X, 3.0).as_text().count("custom_call") == 1
    assert_close([loads(X, 3.0)], [3 * powers])
    gradients = jax.grad(lambda x, k: loads(x, k).sum(), (0, 1))(jnp.asarray(X), 3.0)
    assert_close(gradients, [4.5 * np.sqrt(np.maximum(X, 0)), powers.sum()])


def test_the_manifest():
    manifest = ps.from_casadi(model(), batch_inputs=[0]).manifest
    a = manifest.inputs[1]
    assert (a.name, a.shape, a.nnz, a.batched, a.rows, a.columns) == (
        "a",
        (2, 3),
        3,
        False,
        (1, 0, 1),
        (0, 2, 2),
    )
    assert manifest.operations == 9  # three products, a sum, two gains and three doublings
    assert str(manifest).splitlines()[:4] == [
        "model: 9 operations",
        "            name  array      CasADi  nonzeros",
        "  input 0   x     (N, 3)     3x1     3",
        "  input 1   a     (2, 3)     2x3     3",
    ]


@pytest.fixture
def folder(tmp_path):
    model().save(str(tmp_path / "first.casadi"))
    reference.of_vector(3, lambda x: [-x]).save(str(tmp_path / "second.casadi"))
    (tmp_path / "._first.casadi").write_bytes(b"\0\5\x16\7")
    return tmp_path


def test_a_registry_lists_and_launches(folder):
    registry = ps.casadi.Registry([folder, model("other")], batch_inputs={"model": ["x"]})
    assert list(registry) == ["model", "f", "other"]
    assert [p.batched for p in registry["model"].manifest.inputs] == [True, False, False]
    assert_close([registry.launch("f", x=X)], [-X])
    with pytest.raises(KeyError, match="no function 'g'; the registry holds model, f, other"):
        registry.launch("g")


def test_a_registry_refuses_doubt(folder):
    with pytest.raises(ValueError, match=r"first\.casadi and .* define a function named 'model'"):
        ps.casadi.Registry([folder, model()])
    with pytest.raises(ValueError, match="batch_inputs names 'modle'"):
        ps.casadi.Registry(folder, {"modle": [0]})
    (folder / "empty").mkdir()
    with pytest.raises(ValueError, match=r"holds no \.casadi files"):
        ps.casadi.Registry(folder / "empty")


def test_the_command_prints_tables(folder, capsys):
    assert main(["casadi", str(folder / "first.casadi"), "--batch-inputs", "x,2"]) == 0
    assert capsys.readouterr().out == f"{ps.from_casadi(model(), [0, 2]).manifest}\n"
    assert main(["casadi", str(folder / "second.casadi"), "--time"]) == 0
    assert re.search(r"80,000 items in .* ms .*float32.*compiled in", capsys.readouterr().out)


def test_the_command_prints_json_and_times(folder, capsys):
    assert main(["casadi", str(folder), "--json", "--items", "100", "--float64"]) == 0
    first, second = json.loads(capsys.readouterr().out)
    assert first["inputs"][1] == {"name": "a", "shape": [2, 3], "size": [2, 3], "nnz": 3, "batched": True}
    assert (second["name"], second["operations"], second["timing"]["items"]) == ("f", 3, 100)
    assert second["timing"]["seconds"] > 0


def test_the_command_reports_problems(folder, capsys):
    assert main(["casadi", str(folder / "absent.casadi")]) == 1
    assert "absent.casadi: No such file" in capsys.readouterr().err
    assert main(["casadi", str(folder), "--items", "1e8"]) == 1
    assert "GiB; lower --items" in capsys.readouterr().err

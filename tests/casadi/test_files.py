import shutil
import struct
import subprocess
import sys

import casadi as ca
import jax
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.casadi import files, stream
from tests.casadi import reference

X = ca.SX.sym("x", 2)
PLAIN = ca.Function("plain", [X], [ca.sin(X) * X[0] + 1.5])


def nested():
    x = ca.MX.sym("x", 2)
    line = ca.interpolant("line", "linear", [[0, 1, 2]], [1, 3, 2])
    curve = ca.interpolant("curve", "bspline", [[0, 1, 2, 3]], [1, 3, 2, 0])
    mapped = [PLAIN.map(2, "thread")(x), PLAIN.map(2, [False], [True])(x), ca.jacobian(line(x[0]), x)]
    return ca.Function("nested", [x], [ca.veccat(*mapped, curve(x[1]), ca.if_else(x[0] > 0, x, -x, True))])


@pytest.fixture
def saved(tmp_path):
    def save(function, **options):
        function.save(str(tmp_path / "saved.casadi"), options)
        return (tmp_path / "saved.casadi").read_bytes()

    return save


@pytest.fixture
def load(tmp_path):
    def from_bytes(content):
        (tmp_path / "model.casadi").write_bytes(content)
        return files.load(tmp_path / "model.casadi")

    return from_bytes


def edited(text, old, new):
    assert old in stream.decode(text)
    return stream.encode(stream.decode(text).replace(old, new, 1))


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("function", [PLAIN, nested()], ids=str)
def test_saved_and_serialised_functions_load(function, debug, saved, load):
    for content in saved(function, debug=debug), function.serialize({"debug": debug}).encode():
        np.testing.assert_array_equal(load(content)([0.3, 0.7]), function([0.3, 0.7]))


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text + b"\r\n",
        lambda text: b"\xef\xbb\xbf" + text + b"\n",
        lambda text: text.decode().encode("utf-16"),
        lambda text: b"\n".join(text[k : k + 75] for k in range(0, len(text), 75)),
    ],
)
def test_an_editor_s_changes_do_no_harm(change, saved, load):
    assert load(change(saved(PLAIN))).serialize() == PLAIN.serialize()


@pytest.mark.parametrize("stride", [211, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", [PLAIN, nested()], ids=str)
def test_every_truncation_is_reported(function, stride, saved, load):
    text = saved(function)
    for length in {*range(1, len(text), stride), *range(len(text) - 20, len(text))}:
        with pytest.raises(ValueError, match=r"model\.casadi is truncated"):
            load(text[:length])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (
            b"version https://git-lfs.github.com/spec/v1\noid sha256:12ab\nsize 9\n",
            "Git LFS pointer.*git lfs pull",
        ),
        (b"\n<!DOCTYPE html><html>", "web page; download the raw file"),
        (b"\x80\x04pickle", "not a CasADi file"),
        (PLAIN.serialize().encode() + b"\n=======\n", "damaged: byte"),
        (ca.DM([1, 2]).serialize().encode(), "holds no .*function"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_content_is_named(content, message, load):
    with pytest.raises(ValueError, match=message):
        load(content)


def test_two_functions_in_one_file_are_not_mistaken_for_one(load):
    writer = ca.StringSerializer()
    writer.pack(PLAIN)
    writer.pack(nested())
    with pytest.raises(ValueError, match="more than one object"):
        load(writer.encode().encode())


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.casadi", "wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="larger than the limit of 256 MiB"):
        ps.from_casadi(tmp_path / "huge.casadi")


def test_a_newer_casadi_is_named(saved, load):
    text, labelled = saved(PLAIN), saved(PLAIN, debug=True)
    magic = stream.decode(text)[:8]
    versions = [
        edited(text, magic + b"\x03", magic + b"\x04"),
        edited(text, b"SXFunction\x02", b"SXFunction\x07"),
    ]
    label = b"SXFunction::serialization::versioni"
    start = stream.decode(labelled).index(label)
    versions.append(
        edited(labelled, stream.decode(labelled)[start : start + len(label) + 1], label + b"\x63")
    )
    versions.append(edited(text, b"SXFunction", b"QXFunction"))
    for content in versions:
        with pytest.raises(ValueError, match="newer CasADi"):
            load(content)


needs_compiler = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")


def hidden_in_a_call(function):
    x = ca.MX.sym("x", 2)
    return ca.Function("outer", [x], [function.map(2)(x)])


@needs_compiler
@pytest.mark.parametrize("mode", ["source", "link", "embed"])
def test_jit_is_refused_before_its_compiler_runs(mode, tmp_path, monkeypatch, saved, load):
    monkeypatch.chdir(tmp_path)
    options = {"compiler": "touch ran; gcc", "cleanup": False}
    settings = {"jit": True, "jit_serialize": mode, "jit_cleanup": False, "jit_options": options}
    jitted = ca.Function("jitted", [X], [2 * X], settings)
    contents = [saved(f, debug=debug) for f in (jitted, hidden_in_a_call(jitted)) for debug in (False, True)]
    (tmp_path / "ran").unlink()
    for content in [*contents, jitted.serialize().encode()]:
        with pytest.raises(ValueError, match="holds 'jitted', a function with JIT options"):
            load(content)
    assert not (tmp_path / "ran").exists()
    assert ps.from_casadi(jitted).manifest.operations == 2  # in memory, only its expressions are read
    if mode == "source":  # what the refusal prevents
        ca.Function.deserialize(jitted.serialize())
        assert (tmp_path / "ran").exists()


def test_a_library_is_refused_even_with_the_jit_flag_off(saved, load):
    content = edited(saved(PLAIN), struct.pack("<i", 6) + b"source", struct.pack("<i", 4) + b"link")
    with pytest.raises(ValueError, match="JIT options"):
        load(content)


@needs_compiler
def test_an_external_is_refused_before_its_library_loads(tmp_path, monkeypatch, saved, load):
    monkeypatch.chdir(tmp_path)
    PLAIN.generate("plain.c")
    with open("plain.c", "a") as file:
        file.write('#include <stdio.h>\n__attribute__((constructor)) void mark() { fopen("ran", "w"); }\n')
    subprocess.run(["gcc", "-shared", "-fPIC", "plain.c", "-o", "plain.so", "-lm"], check=True)
    shutil.copy("plain.so", "other.so")
    external = ca.external("plain", str(tmp_path / "plain.so"))
    (tmp_path / "ran").unlink()
    for debug in False, True:
        content = edited(saved(hidden_in_a_call(external), debug=debug), b"plain.so", b"other.so")
        with pytest.raises(ValueError, match="holds 'plain', an external function"):
            load(content)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(ValueError, match=r"calls 'plain'.*external"):
        ps.from_casadi(hidden_in_a_call(external))


def test_casadi_is_optional():
    script = """if True:
        import sys, pallas_sim.cli
        assert not {"casadi", "torch", "cupy"} & set(sys.modules)
        sys.modules["casadi"] = None
        sys.exit(pallas_sim.cli.main(["casadi", "model.casadi"]))"""
    child = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert child.returncode == 1
    assert "pip install 'pallas-sim[casadi]'" in child.stderr


def real_case(name, count):
    """The two factorisations get the well-conditioned symmetric matrices that they are meant for."""
    rng = np.random.default_rng(0)
    if name == "inertial_quantities":
        return [rng.uniform(-1, 1, (count, 24)) for _ in range(2)]
    n, m = (3, 2) if name == "fn_1e2" else (19, 14)
    a = rng.normal(size=(count, n, n))
    square = a @ a.transpose(0, 2, 1) + n * np.eye(n)
    return [square.reshape(count, -1), *(rng.normal(size=(count, size)) for size in (n, n * m, m))]


REAL = ["fn_1e2", "inertial_quantities", pytest.param("fn_1e4", marks=pytest.mark.slow)]


@pytest.mark.parametrize("name", REAL)
def test_real_files_give_casadi_s_values(name, real_input, x64):
    path, inputs = real_input(f"casadi/{name}.casadi"), real_case(name, 19)
    for y, expected in zip(
        ps.from_casadi(path)(*inputs), reference.values(ca.Function.load(str(path)), *inputs)
    ):
        np.testing.assert_allclose(y, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("name", [REAL[0], pytest.param(REAL[1], marks=pytest.mark.slow), REAL[2]])
def test_real_files_give_casadi_s_jacobians(name, real_input, x64):
    path, inputs = real_input(f"casadi/{name}.casadi"), [x[0] for x in real_case(name, 1)]
    f, theirs = ps.from_casadi(path), ca.Function.load(str(path))
    symbols, places = theirs.sx_in(), tuple(range(len(inputs)))
    outputs = ca.veccat(*(ca.densify(y.T) for y in theirs.call(symbols)))
    expected = ca.Function("jacobian", symbols, [ca.jacobian(outputs, x) for x in symbols])(*inputs)
    ours = jax.jacrev(lambda *xs: jax.numpy.concatenate([y.ravel() for y in f(*xs)]), places)(*inputs)
    # The factorisations divide by pivots of 1e-10, which magnify any change in the order of the chain rule.
    magnified = 1e3 if name == "inertial_quantities" else 1e10
    for block, wanted in zip(ours, (y.full() for y in expected)):
        np.testing.assert_allclose(block, wanted, rtol=0, atol=magnified * 2e-16 * abs(wanted).max())

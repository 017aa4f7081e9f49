"""Every scalar operation on the GPU's path: compiled for an H100, and run by the interpreter."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_sim as ps
from pallas_sim.kernels.compiler.scalar.operations import SCALAR_OPS
from pallas_sim.kernels.compiler.scalarise import DTYPES
from tests.kernels import accuracy, library_cases
from tests.kernels.gpu.compiling import Float64, compile_for_gpu
from tests.kernels.gpu.stand_ins import each_backend

_NOT_FOR_FLOATS = ("and", "or", "xor", "not", "population_count", "clz", "shift")
_ONLY_FOR_FLOATS = (*accuracy.FUNCTIONS, "floor", "ceil", "sqrt", "rsqrt")
_UNARY = {"neg", "abs", "not", "population_count", "clz", *_ONLY_FOR_FLOATS} - set(accuracy.BINARY)


def _applies(name, dtype):
    if dtype.kind == "b":
        return name in ("and", "or", "xor", "not", "eq", "ne", "lt", "max")
    if dtype.kind == "f":
        return not name.startswith(_NOT_FOR_FLOATS)
    return name not in _ONLY_FOR_FLOATS and (name, dtype.kind) != ("abs", "u")


def _every_operation(a, b):
    functions = {name: getattr(lax, name, None) or getattr(lax, f"bitwise_{name}") for name in SCALAR_OPS}
    results = {
        name: f(a) if name in _UNARY else f(a, b) for name, f in functions.items() if _applies(name, a.dtype)
    }
    results["constant"] = a * np.array(-3).astype(a.dtype)
    return results | {dtype.name: a.astype(dtype) for dtype in DTYPES}


def _operands(dtype):
    values = np.array([0, 1, -1, 2, 7, 8, 33, 64, -100, 2**31, 2**63 - 1, -(2**63)]).astype(dtype)
    return np.repeat(values, len(values)), np.tile(values, len(values))


def _all_operations_program(names, uniform=False):
    def f(pairs):
        return [_every_operation(*pair) for pair in pairs]

    def with_uniform_operands(pairs, shared):
        constants = [np.array(3, x.dtype) for x in shared]
        own = [a for a, _ in pairs]
        return f(
            [*zip(own, constants), *zip(shared, own), *zip(shared, constants), *zip(constants, constants)]
        )

    pairs = [_operands(np.dtype(name)) for name in names]
    if uniform:
        return ps.kernel(with_uniform_operands, (0, None)), (pairs, [a[0] for a, _ in pairs])
    return ps.kernel(f), (pairs,)


def _library_program(name):
    f, args = library_cases.build(name)
    return ps.kernel(f), args


@pytest.mark.slow
@pytest.mark.parametrize("dtype", sorted(dtype.name for dtype in DTYPES))
@pytest.mark.compiles
@each_backend
def test_every_type_compiles_for_an_h100(dtype, backend):
    programs = (functools.partial(_all_operations_program, [dtype], uniform) for uniform in (False, True))
    compile_for_gpu(*map(Float64, programs), backend=backend, counts=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", library_cases.CASES)
@pytest.mark.compiles
@each_backend
def test_every_rewrite_compiles_for_an_h100(name, backend):
    compile_for_gpu(functools.partial(_library_program, name), backend=backend, counts=False)


@pytest.mark.compiles
@each_backend
def test_every_operation_compiles_for_an_h100(backend):
    compile_for_gpu(
        Float64(functools.partial(_all_operations_program, ["f4", "u8"])), backend=backend, counts=False
    )


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_integer_operations_equal_xlas(x64, backend):
    def f(pairs):
        return [_every_operation(*pair) for pair in pairs]

    pairs = [_operands(dtype) for dtype in DTYPES if dtype.kind != "f"]
    got, expected = ps.kernel(f, backend=backend)(pairs), jax.jit(f)(pairs)
    np.testing.assert_equal(*jax.tree.map(np.asarray, (got, expected)))


@pytest.mark.parametrize("dtype", [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)])
def test_the_functions_that_triton_lacks(dtype):
    args = {name: accuracy.arguments(name, dtype, 4000) for name in ("erf", "erfc", "lgamma", "rem")}
    with jax.enable_x64(dtype == np.float64):
        results = accuracy.apply_all(args, "interpret")
    for name, (x, *others) in args.items():
        exact = accuracy.reference(name, x, *others)
        errors = accuracy.ulps(results[name], exact)
        if name == "lgamma":  # near its zeros below 0, the error is that of numbers the size of 4
            errors = np.where(x < 0, errors * np.minimum(abs(exact) / 4, 1), errors)
        assert errors.max() <= (0 if name == "rem" else 8), name  # with the errors of XLA's exp and log


def test_remainder_of_special_values():
    values = np.float32([0, -0.0, 3, -6, 3e38, np.inf, -np.inf, np.nan])
    x, y = np.repeat(values, len(values)), np.tile(values, len(values))
    got = ps.kernel(lambda x, y, s: lax.rem(x, y) + lax.rem(s, s), (0, 0, None), backend="interpret")(
        x, y, 2.0
    )
    np.testing.assert_array_equal(got, accuracy.in_numpy("rem", x, y))


def test_zero_keeps_its_sign():
    x = np.float32([0.0, -0.0, -0.2, 0.2])
    got = ps.kernel(lambda x: (-x, jnp.round(x), lax.erf(x)), backend="interpret")(x)
    np.testing.assert_array_equal(np.signbit(got), np.signbit([-x, x, x]))

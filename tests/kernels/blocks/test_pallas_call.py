import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

import pallas_sim as ps
from pallas_sim.pytree import Struct, static

backends = pytest.mark.parametrize("backend", ["cpu", "interpret"])
rng = np.random.default_rng(0)
ROWS = pl.BlockSpec((16,), lambda i: (i,))


class State(Struct):
    r: jax.Array
    mass: jax.Array
    spin: jax.Array | None = None
    label: str = static(default="grains")


class System(Struct):
    box: jax.Array
    dt: float


def floats(*shape):
    return rng.uniform(1, 2, shape).astype(np.float32)


def like(x):
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def moved(state, system):
    return state.replace(
        r=(state.r + system.dt * state.mass[:, None]) % system.box[None], mass=state.mass * 2
    )


@backends
@pytest.mark.parametrize("count", [0, 1, 16, 37])
def test_one_spec_covers_a_dataclass_and_inputs_need_no_dereferencing(backend, count):
    def body(state, system, out):
        new = moved(state, system)
        out.r[...], out.mass[...] = new.r, new.mass

    state, system = State(floats(count, 3), floats(count)), System(floats(3), 0.25)
    call = ps.pallas_call(
        body,
        jax.tree.map(like, state),
        grid=pl.cdiv(count, 16),
        in_specs=(ROWS, None),
        out_specs=ROWS,
        backend=backend,
    )
    result, expected = call(state, system), moved(state, system)
    assert result.label == "grains" and result.spin is None
    np.testing.assert_allclose(result.r, expected.r, atol=1e-6)
    np.testing.assert_array_equal(result.mass, expected.mass)


def sum_of_next(index, table, out):
    """In the portable subset: lane vectors, gathers, and a loop that runs while any lane needs it."""

    def step(carry):
        j, total, active = carry
        total += jnp.where(active > 0, table.r[j, 1] * table.mass[j], 0)
        return j + 1, total, jnp.where(j + 1 < index + index % 4, active, 0)

    start = index, jnp.zeros(index.shape, jnp.float32), jnp.ones_like(index)
    out[...] = lax.while_loop(lambda carry: jnp.max(carry[2]) > 0, step, start)[1]


def lane_program(backend="auto"):
    index, table = rng.integers(-60, 60, 300).astype(np.int32), State(floats(50, 3), floats(50))
    lanes = pl.BlockSpec((128,), lambda i: i)
    out = jax.ShapeDtypeStruct((300,), jnp.float32)
    call = ps.pallas_call(sum_of_next, out, grid=3, in_specs=[lanes, None], out_specs=lanes, backend=backend)
    return call, (index, table)


@backends
def test_gathers_wrap_and_clamp_as_in_jax(backend):
    call, (index, table) = lane_program(backend)
    terms = jnp.asarray(table.r[:, 1] * table.mass)
    expected = sum(jnp.where(k < np.maximum(index % 4, 1), terms[index + k], 0) for k in range(3))
    np.testing.assert_allclose(call(index, table), expected, rtol=1e-6)


@backends
def test_tiles_of_a_matrix_product_accumulate_in_order(backend):
    def body(a, b, out):
        @pl.when(pl.program_id(2) == 0)
        def _():
            out[...] = jnp.zeros(out.shape, out.dtype)

        out[...] += a[...] @ b[...]

    a, b = floats(64, 96), floats(96, 32)
    specs = [pl.BlockSpec((32, 32), lambda i, j, k: (i, k)), pl.BlockSpec((32, 16), lambda i, j, k: (k, j))]
    out_spec = pl.BlockSpec((32, 16), lambda i, j, k: (i, j))
    call = ps.pallas_call(
        body, like(a @ b), grid=(2, 2, 3), in_specs=specs, out_specs=out_spec, backend=backend
    )
    np.testing.assert_allclose(call(a, b), a @ b, rtol=1e-5)


@backends
@pytest.mark.triton
def test_a_plain_pallas_kernel_with_masks_runs_unchanged(backend):
    from jax.experimental.pallas import triton as plt

    def body(x_ref, out_ref):
        at = pl.ds(pl.program_id(0) * 8, 8)
        inside = pl.program_id(0) * 8 + jnp.arange(8) < 19
        plt.store(out_ref.at[at], plt.load(x_ref.at[at], mask=inside, other=0.0) + 1, mask=inside)

    x = floats(19)
    np.testing.assert_array_equal(ps.pallas_call(body, like(x), grid=3, backend=backend)(x), x + 1)


@backends
@pytest.mark.triton
def test_writes_out_of_range_are_dropped_and_atomics_add_up(backend):
    from jax.experimental.pallas import triton as plt

    def body(index, _, __, marks, counts):
        marks[index] = jnp.ones(16, jnp.float32)
        plt.atomic_add(counts, (index,), jnp.ones(16, jnp.float32))

    index, zeros = rng.integers(-40, 40, 48).astype(np.int32), jnp.zeros(20, jnp.float32)
    options = {"grid": 3, "in_specs": (ROWS, None, None), "input_output_aliases": {1: 0, 2: 1}}
    marks, counts = ps.pallas_call(body, (like(zeros), like(zeros)), backend=backend, **options)(
        index, zeros, zeros
    )
    np.testing.assert_array_equal(marks, zeros.at[index].set(1))
    np.testing.assert_array_equal(counts, zeros.at[index].add(1))


@backends
def test_scratch_squeezed_axes_and_vmap(backend):
    def body(row, scale, out, scratch):
        scratch[...] = row * scale + pl.program_id(0) + pl.num_programs(0)
        out[...] = scratch[...][::-1]

    x, scales = floats(2, 5, 8), floats(2)
    spec = pl.BlockSpec((None, 8), lambda i: (i, 0))
    options = {"grid": 5, "in_specs": (spec, None), "out_specs": spec, "scratch_shapes": [like(x[0, 0])]}
    call = ps.pallas_call(body, like(x[0]), backend=backend, **options)
    expected = x * scales[:, None, None] + np.arange(5, 10)[None, :, None]
    np.testing.assert_allclose(jax.jit(jax.vmap(call))(x, scales), expected[..., ::-1], rtol=1e-6)


def test_an_unsupported_primitive_warns_under_auto_and_raises_by_name():
    def body(x, out):
        out[...] = jnp.fft.fft(x).real

    x = floats(8)
    with pytest.warns(UserWarning, match="test_pallas_call.py"):
        np.testing.assert_allclose(ps.pallas_call(body, like(x))(x), np.fft.fft(x).real, atol=1e-5)
    with pytest.raises(NotImplementedError, match="fft"):
        ps.pallas_call(body, like(x), backend="cpu")(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_specs": (ROWS, ROWS)}, "in_specs is a tuple of 2 but stands for a tuple of 1"),
        ({"in_specs": 0}, r"in_specs\[0\] is 0; use a pl.BlockSpec"),
        (
            {"out_specs": pl.BlockSpec((4, 4), lambda i: (i, 0))},
            r"block shape \(4, 4\) but its array has the shape \(8,\)",
        ),
        ({"input_output_aliases": {3: 0}}, "pairs input leaf 3"),
        ({"input_output_aliases": {False: 0}}, "pairs input leaf False"),
        ({"input_output_aliases": {0: 0, 1: 0}}, "as one input only"),
        ({"in_specs": pl.BlockSpec((True,), lambda i: i)}, "block size True"),
        ({"scratch_shapes": [(8,)]}, r"scratch_shapes\[0\]\[0\] is 8"),
        ({"scratch_shapes": np.ones(8)}, "must be a tuple or a list"),
        ({"name": 3}, "name must be one line of text"),
        *(({"grid": x}, "grid must hold sizes") for x in (True, 2.0, "2", {2}, (2, -1))),
    ],
)
def test_bad_specs_are_named(options, message):
    call = functools.partial(ps.pallas_call, lambda x, out: None, like(floats(8)), grid=1)
    with pytest.raises((ValueError, TypeError), match=message):
        call(**options)(floats(8))

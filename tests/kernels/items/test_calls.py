"""Pytrees, layouts, item counts and transformations around `ps.kernel`."""

import itertools
import resource
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import pallas_sim as ps
from pallas_sim.kernels import builtin_kernel
from pallas_sim.kernels.base import stages
from pallas_sim.pytree import Struct, static
from tests.kernels.gpu.compiling import lower_for_gpu
from tests.kernels.test_against_vmap import assert_same

rng = np.random.default_rng(1)
LAYOUTS = ["batch_first", "batch_last", "blocks", "records"]


class Domain(Struct):
    length: jax.Array
    periodic: bool = static()


class System(Struct):
    domain: Domain
    stiffness: float
    walls: None = None


class State(Struct):
    r: jax.Array
    kind: jax.Array
    history: jax.Array


def rij(ri, rj, system):
    offset, length = ri - rj, system.domain.length
    return offset - length * jnp.round(offset / length) if system.domain.periodic else offset


def pull(own, state, system):
    offset = rij(own.r, state.r[own.kind], system)
    history = own.history.at[own.kind % 20].add(state.history[own.kind, 3])
    return own.replace(r=system.stiffness * offset, history=history)


def scene(count, *batch):
    shape = (*batch, count)
    kind = rng.integers(0, 50, shape)
    state = State(*map(jnp.asarray, (rng.uniform(0, 4, (*shape, 3)), kind, rng.uniform(0, 1, (*shape, 20)))))
    return state, System(Domain(np.array([4.0, 3.0, 2.0], np.float32), periodic=True), 1.5)


AXES = (0, None, None)


@pytest.mark.parametrize("backend", ["cpu", "interpret", "xla"])
@pytest.mark.parametrize("count", [0, 1, 131])
def test_any_item_count(backend, count):
    own, system = scene(count)
    args = own, scene(7)[0], system
    assert_same(ps.kernel(pull, AXES, backend=backend)(*args), jax.vmap(pull, AXES)(*args))


@pytest.mark.parametrize(("backend", "layout"), list(itertools.product(["cpu", "interpret"], LAYOUTS[1:])))
def test_layouts_change_no_result(backend, layout):
    state, system = scene(45)
    packed = ps.pack(state, layout)
    result = ps.kernel(pull, AXES, backend=backend, out_layout=layout)(packed, packed, system)
    expected = jax.vmap(pull, AXES)(state, state, system)
    assert_same(ps.unpack(result), expected)
    assert_same(result, ps.pack(expected, layout))


def test_each_leaf_has_its_own_layout():
    state, system = scene(45)
    own = State(state.r.T, state.kind, ps.pack(state.history, "blocks"))
    out_layout = State("records", "batch_first", "batch_last")
    result = ps.kernel(pull, (State(1, 0, 0), None, None), out_layout=out_layout)(own, state, system)
    assert result.history.data[0].shape == (20, 45)
    assert_same(ps.unpack(result), jax.vmap(pull, AXES)(state, state, system))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_donated_arguments_in_a_scan(layout):
    state, system = scene(70)

    def run(step, own):
        return lax.scan(
            lambda own, _: (step(own, state, system.replace(stiffness=0.5)), None), own, length=3
        )[0]

    packed = ps.pack(state, layout)
    result = jax.jit(lambda own: run(ps.kernel(pull, AXES, out_layout=layout, donate=0), own))(packed)
    assert_same(ps.unpack(result), run(jax.vmap(pull, AXES), state))
    assert_same(ps.unpack(packed), state)


@pytest.mark.parametrize("axes", [(0, None, None), (None, 0, None), (0, 0, None)])
@pytest.mark.parametrize("count", [1, 21])
def test_vmap_of_a_kernel(axes, count):
    (batched, system), (single, _) = scene(count, 3), scene(count)
    args = *(single if axis is None else batched for axis in axes[:2]), system
    result = jax.vmap(ps.kernel(pull, AXES, backend="cpu", out_layout="blocks"), axes)(*args)
    assert_same(ps.unpack(result), jax.vmap(jax.vmap(pull, AXES), axes)(*args))


def test_decorator_keywords_closures_and_python_values():
    table = jnp.arange(5000.0)

    @jax.jit
    def outer(x, scale):
        @ps.kernel(in_axes=(0, None, None, None))
        def inner(x, repeats, mode, limit, *, j):
            assert mode == "text" and limit > 0
            return jnp.full(repeats, x * scale + table[j])

        return inner(x, 2, "text", 0.5, j=jnp.arange(3) * 2000)

    np.testing.assert_array_equal(outer(jnp.ones(3), 2.0), [[2, 2], [2002, 2002], [4002, 4002]])


def test_a_kernel_inside_a_kernel():
    x = rng.uniform(size=(5, 4, 3)).astype(np.float32)
    norms = ps.kernel(lambda rows: ps.kernel(jnp.linalg.norm)(rows), backend="cpu")(x)
    np.testing.assert_allclose(norms, np.linalg.norm(x, axis=2), rtol=1e-6)


def test_unused_leaves_and_results_cost_nothing():
    state, system = scene(9)
    text = jax.jit(lambda s: ps.kernel(pull, AXES)(s, s, system).r).lower(state).as_text()
    assert "custom_call @pallas_sim_pull" in text and "9x20" not in text


def test_a_new_item_count_reuses_the_machine_code():
    def stages_for(count):
        with stages.collected() as found:
            ps.kernel(lambda x: x * 1.2345 + x[::-1])(jnp.ones((count, 3)))
        return [stage for _, stage, _ in found]

    assert stages_for(100) == list(stages.STAGES)
    assert "assemble" not in stages_for(1234)


def test_stages_print_on_request(monkeypatch, capfd):
    monkeypatch.setenv("PALLAS_SIM_DUMP", "allocate,translate")
    ps.kernel(lambda x: x - 1)(jnp.ones(3))
    printed = capfd.readouterr().err
    assert "=== lambda: allocate ===" in printed and "fsub" in printed and "scalarise" not in printed


def test_a_branch_that_no_lane_takes_is_skipped():
    def spin(x):  # it would never end
        return lax.while_loop(lambda y: x[0] == x[0], lambda y: y + 1, x[1])

    def guarded(x, s):
        return lax.cond(
            x[0] < 0, lambda: lax.while_loop(lambda y: s > 0, lambda y: y + 1, s) + spin(x), lambda: x[1]
        )

    np.testing.assert_array_equal(ps.kernel(guarded, (0, None))(jnp.ones((40, 2)), 1.0), np.ones(40))


def test_many_blocks_on_many_threads():
    x = rng.uniform(size=(200_003, 3)).astype(np.float32)
    run = jax.jit(ps.kernel(lambda x: lax.fori_loop(0, (x[0] * 9).astype(int), lambda _, y: y + 1, x)))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: np.asarray(run(x)), range(12)))
    np.testing.assert_allclose(results[0], x + np.floor(x[:, :1] * 9), rtol=1e-6)
    assert all(np.array_equal(result, results[0]) for result in results)


def spectrum(x):
    return abs(jnp.fft.fft(x))


def test_large_scratch_memory_is_kept_between_calls():
    @ps.kernel(backend="cpu")
    def far_sum(x):
        return jnp.cumsum(jnp.full(2**21, x))[x.astype(int)]  # 32 MB or more for a block

    x = jnp.arange(4.0)
    faults = []
    for _ in range(4):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        np.testing.assert_array_equal(far_sum(x), [0, 2, 6, 12])
        faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    assert min(faults) < 8  # fresh memory takes 16 even in huge pages


def test_auto_falls_back_with_one_warning_that_names_the_line():
    x = rng.uniform(size=(4, 8)).astype(np.float32)
    run = ps.kernel(spectrum)
    with pytest.warns(UserWarning, match="'fft'") as caught:
        np.testing.assert_allclose(run(x), abs(np.fft.fft(x)), atol=1e-5)
        run(x)
    assert len(caught) == 1
    assert f"test_calls.py:{spectrum.__code__.co_firstlineno + 1}" in str(caught[0].message)


def test_a_named_back_end_runs_or_raises():
    x = jnp.ones((4, 8))
    with pytest.raises(NotImplementedError, match="spectrum cannot be compiled for backend='cpu'"):
        ps.kernel(spectrum, backend="cpu")(x)
    with pytest.raises(NotImplementedError, match="io_callback"):
        ps.kernel(lambda x: io_callback(print, None, x), backend="cpu")(x)
    if jax.default_backend() == "cpu":
        with pytest.raises(ValueError, match="cannot run on the platform 'cpu'"):
            ps.kernel(jnp.sin, backend="triton")(x)


def test_the_backend_context_reaches_functions_that_were_already_compiled():
    run, x = jax.jit(ps.kernel(jnp.negative)), jnp.ones(3)
    assert "custom_call" in run.lower(x).as_text()
    with ps.backend("xla"), warnings.catch_warnings(action="error"):
        assert "custom_call" not in run.lower(x).as_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"in_axes": (0, 0, None)}, "own.r has 5 items but state.r has 7"),
        ({"in_axes": (0, None, 0)}, r"system.stiffness has shape \(\), so no item axis"),
        ({"in_axes": (0, None)}, "in_axes is a tuple of 2 but stands for a tuple of 3"),
        ({"in_axes": None}, "at least one per-item array"),
        ({"in_axes": AXES, "backend": "gpu"}, "unknown backend 'gpu'; choose one of"),
        ({"in_axes": AXES, "out_layout": "soa"}, "unknown layout 'soa'"),
        ({"in_axes": AXES, "out_layout": None}, "unknown layout None"),
        ({"in_axes": AXES, "donate": 3}, "the function has 3 positional arguments"),
        *(({"in_axes": AXES, "donate": x}, "must hold positions") for x in (True, -1, "own", 0.0, [None])),
    ],
)
def test_bad_calls_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        ps.kernel(pull, **options)(scene(5)[0], *scene(7))


@pytest.mark.parametrize("backend", ["cpu", "interpret"])
def test_the_padding_of_blocks_is_zero_after_writes_in_a_branch(backend):
    def filled(x, k):
        return jax.lax.cond(x > 0, lambda: jnp.full(100, x).at[k].set(1.0), lambda: jnp.full(100, 2.0))

    x, k = np.linspace(-1, 1, 37, dtype=np.float32), np.arange(37)
    for _ in range(3):
        jnp.full((2, 100, 32), np.nan).block_until_ready()  # for the result to find, once it is freed
        packed = ps.kernel(filled, out_layout="blocks", backend=backend)(x, k)
        np.testing.assert_array_equal(packed.data[0], ps.pack(jax.vmap(filled)(x, k), "blocks").data[0])


@pytest.mark.parametrize(
    ("backend", "held"), [("cpu", tuple), ("cpu", list), ("interpret", tuple), ("xla", tuple)]
)
def test_a_kernel_may_work_in_float64_inside_a_float32_program(backend, held):
    table = held([1 + 1e-10 * np.arange(5000)] if held is list else [1.0])

    def item(x):
        one = jnp.asarray(table[0]).ravel()[(x > 1).astype(int) + 1] - 1e-10 * (held is list)
        return ((one + x.astype(jnp.float64)) ** 2 - 1).astype(jnp.float32)

    def wide(x):
        with jax.enable_x64(True):
            return ps.kernel(item, backend=backend)(x)

    def scanned(x):
        return lax.scan(lambda x, _: (wide(x) / 2, None), x, length=2)[0].sum()

    x = np.full(9, 1e-10, np.float32)
    for result in (wide(x), jax.jit(wide)(x), jax.jit(jax.vmap(wide))(x[None])):
        np.testing.assert_allclose(result, 2e-10, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(lambda x: jax.jvp(wide, (x,), (x,))[1])(x), 2e-10, rtol=1e-5)
    np.testing.assert_allclose(jax.grad(lambda x: wide(x).sum())(x), 2, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(jax.grad(scanned))(x), 1, rtol=1e-5)
    if backend == "interpret":
        backend = "auto"
        assert "item_vjp" in lower_for_gpu(jax.grad(scanned), x)


def test_a_built_in_kernel_keeps_its_float64_through_a_gradient_under_xla():
    def item(x):
        squares = (1 + x.astype(jnp.float64)) ** 2
        return (squares.at[x.argmax()].add(squares[x.argmin()]).sum() - 4).astype(jnp.float32)

    def loss(x):
        with jax.enable_x64(True):
            results = builtin_kernel(item)(x)
        return results.sum()

    with ps.backend("xla"):
        value, slope = jax.jit(jax.value_and_grad(loss))(np.array([[1e-10, 2e-10, 3e-10]], np.float32))
    np.testing.assert_allclose(value, 14e-10, rtol=1e-5)
    np.testing.assert_allclose(slope, [[4, 2, 2]], rtol=1e-5)


@pytest.mark.parametrize("axis", [False, 0.0])
def test_packed_data_takes_only_an_axis_number(axis):
    with pytest.raises(TypeError, match="use an axis number"):
        ps.kernel(jnp.sin, axis)(ps.pack(jnp.ones(3), "blocks"))

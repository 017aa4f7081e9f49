"""The cache within one process: variables that change under it, damaged entries, and its folder."""

import functools
import gc
import os
import random
import threading
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import cli, particles
from pallas_sim.kernels.cache import store
from pallas_sim.kernels.cache.snapshot import Snapshot, fingerprint
from pallas_sim.kernels.cache.trust import Unkeyable
from pallas_sim.kernels.items.jaxpr_digest import digest_of
from tests.kernels import cases, library_cases
from tests.kernels.gpu.compiling import lower_for_gpu
from tests.kernels.processors import LAUNCH

pytestmark = pytest.mark.smoke
ONES = np.ones(3, np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PALLAS_SIM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def forget():
    """Leaves only the disk, as in a new process."""
    jax.clear_caches()
    gc.collect()
    LAUNCH._handlers.clear()


def reasons(run):
    before = ps.cache_info().misses
    result = run()
    info = ps.cache_info()
    return result, [x.why for x in info.lookups if not x.hit][::-1][: info.misses - before]


class Slotted:
    __slots__ = ("k",)


def test_a_function_that_counts_its_calls_runs_every_time():
    def twice():
        counter = Slotted()
        counter.k = 0

        def counted(x):
            counter.k += 1
            return x * counter.k

        return [ps.kernel(counted)(ONES)[0] for _ in range(2)]

    assert twice() == twice() == [1, 2]


def test_a_late_trace_sees_the_values_of_the_call():
    """The second time the calls hit, and their derivatives are traced after the loop has ended."""
    holder, slotted, table = types.SimpleNamespace(), Slotted(), np.zeros(1, np.float32)

    def product(x):
        for k in (2, 3):
            holder.k = slotted.k = table[0] = k
            x = ps.kernel(lambda x: x * k * holder.k * slotted.k * table[0])(x)  # noqa: B023
        return x.sum()

    assert jax.jit(product)(ONES) == 3 * 1296
    forget()
    np.testing.assert_array_equal(jax.grad(jax.jit(product))(ONES), 1296)
    assert holder.k == table[0] == 3


def test_a_skipped_trace_is_made_later_from_the_values_of_the_call():
    def product(x):
        for k in (2, 3):

            def scaled(x):
                return x * k  # noqa: B023

            x = ps.kernel(lambda x: scaled(x))(x)
        return x.sum()

    assert jax.jit(product)(ONES) == 18
    forget()
    slopes, why = reasons(lambda: jax.grad(jax.jit(product))(ONES))
    np.testing.assert_array_equal(slopes, 6)
    assert "something made from it is missing" in why


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_writing_to_a_captured_array_changes_no_other_kernel(wrap, monkeypatch):
    monkeypatch.setenv("PALLAS_SIM_CACHE_MB", "0")

    def weighted(table, x):
        weigh = wrap(lambda x: (x * table).sum())
        return ps.kernel(lambda x, _: weigh(x), (0, None))(x, "not an array, so the call is not jitted")

    first, second = (np.array([1, 2, 3], np.float32) for _ in range(2))
    np.testing.assert_array_equal(weighted(first, ONES), 6)
    first[:] = 0
    np.testing.assert_array_equal(weighted(second, ONES[:2]), 6)


def test_a_derivative_sees_a_captured_array_as_it_was_at_the_call():
    table = np.zeros(2, np.float32)

    def product(x):
        for k in (2, 3):
            table[:] = k
            x = ps.kernel(lambda x: (x * table).mean())(x)
        return x.sum()

    np.testing.assert_array_equal(jax.grad(product)(ONES), 6)


GAIN = 2


def amplified(x):
    return jax.lax.scan(amplify, x, length=1)[0]


def amplify(x, _):
    return x * GAIN, None


def test_a_trace_that_jax_remembers_is_not_kept_under_a_new_value(monkeypatch):
    assert amplified(ONES[0]) == 2
    for k in (3, 4, 3):
        monkeypatch.setitem(globals(), "GAIN", k)
        np.testing.assert_array_equal(ps.kernel(amplified)(ONES), k)


def test_a_late_trace_leaves_the_variables_to_other_threads(monkeypatch):
    ps.kernel(amplified)(ONES)
    forget()
    program = jax.jit(lambda x: ps.kernel(amplified)(x).sum())
    assert program(ONES) == 6
    monkeypatch.setitem(globals(), "GAIN", 5)
    seen, make_jaxpr = [], jax.make_jaxpr

    def write():
        seen.append(GAIN)
        globals()["GAIN"] += 1

    def interrupted(*args, **options):
        (thread := threading.Thread(target=write)).start()
        thread.join()
        return make_jaxpr(*args, **options)

    monkeypatch.setattr(jax, "make_jaxpr", interrupted)
    np.testing.assert_array_equal(jax.grad(program)(ONES), 2)
    assert seen and [*seen, GAIN] == list(range(5, 6 + len(seen)))


def test_a_miss_says_what_changed_and_a_trace_why_it_is_needed():
    def scaled(k):
        return ps.kernel(lambda x: x * k)

    scaled(2)(ONES)
    assert reasons(lambda: scaled(2)(ONES))[1] == []
    assert reasons(lambda: scaled(3)(ONES))[1][-1].endswith("in: code or captured values")
    assert reasons(lambda: scaled(3)(ONES[:, None]))[1][-1].endswith("in: argument types")
    jax.jit(lambda k: scaled(k)(ONES))(2.0)
    assert ps.cache_info().traced["lambda"] == "it captures a traced value"
    assert "captures a traced value" in repr(ps.cache_info())


@pytest.mark.parametrize("kind", ["jvp", "vjp"])
def test_kernels_that_differ_only_in_a_custom_rule_keep_their_own_derivatives(kind):
    def slope(k):
        if kind == "jvp":
            f = jax.custom_jvp(lambda x: x + 1)
            f.defjvp(lambda x, t: (x[0] + 1, t[0] * k))
            return jax.jvp(ps.kernel(f), (ONES,), (ONES,))[1]
        f = jax.custom_vjp(lambda x: x + 1)
        f.defvjp(lambda x: (x + 1, None), lambda _, g: (g * k,))
        return jax.grad(lambda x: ps.kernel(f)(x).sum())(ONES)

    assert [slope(k)[0] for k in (2, 3, 2)] == [2, 3, 2]
    forget()
    found, why = reasons(lambda: slope(3))
    assert found[0] == 3 and why == []


def test_a_traced_kernel_is_compiled_once_for_many_gradients_outside_jit():
    gains = [2.0]
    slope = jax.grad(lambda x: ps.kernel(lambda x: x * x * gains[0])(x).sum())
    slope(ONES)
    before = ps.cache_info()
    np.testing.assert_array_equal(slope(ONES), 4)
    assert ps.cache_info().lookups[-1] is before.lookups[-1]


def test_a_result_holds_the_callers_own_static_fields():
    law = particles.Law(lambda contact, k: k * contact, ONES)
    for _ in range(2):
        assert ps.kernel(lambda law: law.replace(params=law(2.0)))(law).force is law.force
        forget()
    assert ps.kernel(lambda x: particles.Law(amplified, x))(ONES).force is amplified


class Described:
    def _cache_key(self):
        return "a user's own method"


def with_attribute():
    return with_attribute.k


def count():
    global GAIN
    GAIN += 1


def imports():
    import this  # noqa: F401


@pytest.mark.parametrize(
    "f",
    [
        lambda: np.random.rand(),
        lambda: random.random(),
        lambda: time.time(),
        lambda: open("gains.txt"),  # noqa: SIM115
        lambda: jnp.load("gains.npy"),
        lambda: ps.load("gains.npz"),
        lambda: np.get_printoptions(),
        lambda: jax.config.jax_enable_x64,
        lambda: jax.device_count(),
        lambda: getattr(np, "random"),  # noqa: B009
        lambda: globals()["ONES"],
        lambda: ONES,
        lambda: amplify.__doc__,
        lambda: [x for x in {"a", "b", "c"}],  # noqa: C416
        lambda table=[1]: table,
        functools.partial(jnp.multiply, ONES),
        functools.cache(lambda: 1),
        jax.jit(amplified),
        jax.grad(amplified),
        np.random.default_rng(0),
        iter([1, 2]),
        Described(),
        with_attribute,
        count,
        imports,
    ],
)
@pytest.mark.parametrize("in_builtin", [False, True])
def test_what_may_change_is_traced(f, in_builtin):
    with pytest.raises(Unkeyable):
        Snapshot().take(particles.Law(jnp.multiply, f), in_builtin)


def test_values_that_compare_equal_but_act_otherwise_have_other_keys():
    first, second = (lambda: 1 for _ in range(2))
    values = [
        1,
        1.0,
        True,
        0.0,
        -0.0,
        np.float32(1),
        np.ones(()),
        jnp.ones(()),
        jnp.array(1.0),
        (1,),
        [1],
        "1",
    ]
    values += [{"a": 1, "b": 2}, {"b": 2, "a": 1}, (first, first), (first, second), ((1,), 1), ((1, 1),)]
    assert len({Snapshot().take(x, True)[1] for x in values}) == len(values)


def test_a_fingerprint_sees_through_wrappers_and_objects():
    def made(k):
        holder = types.SimpleNamespace(gains=[k])
        return jax.jit(jax.vmap(ps.kernel(lambda x: x * holder.gains[0] * random.random())))

    assert fingerprint(made(2)) == fingerprint(made(2)) != fingerprint(made(3))


def test_jaxprs_that_differ_in_anything_have_other_digests():
    table = np.arange(2000.0)
    functions = [
        *(lambda x, k=k: x * k for k in (0.0, -0.0, 1, 1 + 2**-23)),
        *(lambda x, t=t: x[0] * t for t in (table, np.where(table == 1000, 0, table))),
        *(lambda x, t=t: jax.jit(lambda y: y * t)(x[0]) for t in (table, np.where(table == 1000, 0, table))),
        *(lambda x, r=r: jax.lax.scan(lambda a, b: (b, a), 0.0, x, reverse=r) for r in (False, True)),
        *(lambda x, k=k: ps.kernel(lambda y: y * k)(x) for k in (2, 3)),
        *(lambda x, k=k: ps.kernel(lambda y: y * k[0])(x) for k in ([2], [3])),
        *(lambda x, m=m: x.at[x.astype(int)].get(mode=m) for m in ("clip", "fill")),
        *(lambda x, f=f: f(x, x + 1) for f in (jnp.subtract, lambda a, b: b - a)),
    ]
    digests = [
        [digest_of(jax.make_jaxpr(lambda x, f=f: f(x))(ONES), {}) for f in functions] for _ in range(2)
    ]
    assert digests[0] == digests[1] and len(set(digests[0])) == len(functions)


def test_all_that_the_compiler_takes_has_a_digest():
    functions = [cases.build(name) for name in cases.CASES]
    functions += [(f, 0, args) for f, args in map(library_cases.build, library_cases.CASES)]
    for f, in_axes, args in functions:
        traced = ps.kernel(lambda *args, held=[f]: held[0](*args), in_axes)
        (call,) = (x for x in jax.make_jaxpr(traced)(*args).eqns if "item" in x.params)
        assert call.params["item"].key == digest_of(call.params["item"].jaxpr, {})


def test_a_primitive_of_the_users_own_has_no_digest():
    primitive = jax.extend.core.Primitive("users_own")
    primitive.def_abstract_eval(lambda x: x)
    with pytest.raises(Unkeyable, match="users_own"):
        digest_of(jax.make_jaxpr(primitive.bind)(ONES), {})


@pytest.mark.parametrize("harm", ["truncate", "flip", "swap", "share", "remove code"])
def test_a_harmed_entry_costs_only_time(folder, harm):
    def run():
        return ps.kernel(lambda x: x * 5 + len(harm) + ord(harm[1]))(ONES)

    forget()
    run()
    paths = sorted(folder.iterdir(), key=lambda path: path.stat().st_size)
    contents = [path.read_bytes() for path in paths]
    for path, own, other in zip(paths, contents, contents[1:] + contents[:1]):
        if harm == "share":
            path.chmod(0o666)
        elif harm != "remove code":
            path.write_bytes(
                {"truncate": own[:-1], "flip": own[:-1] + bytes([own[-1] ^ 1]), "swap": other}[harm]
            )
        elif b"ELF" in own[:64] or b"\xcf\xfa\xed\xfe" in own[:64]:  # object files of Linux and macOS
            path.unlink()
    forget()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LAUNCH, "_targets", set())
        patch.setattr(jax.ffi, "register_ffi_target", lambda *_, **__: None)  # XLA still has the first one
        result, why = reasons(run)
    np.testing.assert_array_equal(result, 5 + len(harm) + ord(harm[1]))
    assert any({"share": "another user", "remove code": "evicted"}.get(harm, "damaged") in x for x in why)
    forget()
    assert reasons(run)[1] == []


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file in the folder's place")
    result, why = reasons(lambda: ps.kernel(lambda x: x * 11)(ONES))
    np.testing.assert_array_equal(result, 11)
    assert "cannot be written" in why[0]


def test_a_full_disk_leaves_no_partial_file(folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    np.testing.assert_array_equal(ps.kernel(lambda x: x * 12)(ONES), 12)
    assert not list(folder.iterdir())


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("PALLAS_SIM_CACHE_MB", "0.035")
    keys = [f"{k:064x}" for k in range(4)]
    for age, key in enumerate(keys[:3]):
        store.write(key, bytes(10_000))
        os.utime(folder / f"{key}.entry", (age, age))
    store.read(keys[0])
    store.write(keys[3], bytes(10_000))
    assert sorted(path.stem for path in folder.iterdir()) == [keys[0], *keys[2:]]
    assert folder.stat().st_mode & 0o077 == 0


def test_the_command_shows_and_clears_only_the_caches_own_files(folder, capsys):
    store.write("0" * 64, bytes(300_000))
    (folder / "notes.txt").write_text("mine")
    assert cli.main(["cache"]) == cli.main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.splitlines() == [
        f"{folder}: 1 entries, 0.3 MB of at most 1024 MB",
        f"{folder}: removed 1 entries, 0.3 MB",
    ]
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_a_gpu_kernel_is_lowered_once():
    def lower():
        return lower_for_gpu(ps.kernel(lambda x: x * 13), ONES)

    cold = lower()
    forget()
    assert lower() == cold
    assert ps.cache_info().lookups[-1][1:3] == ("launch", True)

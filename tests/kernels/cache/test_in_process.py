"""The cache within one process: variables that change under it, damaged entries, and its folder."""

import functools
import gc
import os
import random
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import cli
from pallas_sim.kernels.cache import store
from pallas_sim.kernels.cache.fingerprint import Fingerprint
from pallas_sim.kernels.cache.trust import Unkeyable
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


def test_a_trace_that_jax_remembers_is_not_kept_under_a_new_value():
    k = 2
    helper = jax.jit(lambda x: x * k)
    assert helper(ONES[0]) == 2
    for k in (3, 4, 3):
        np.testing.assert_array_equal(ps.kernel(lambda x: helper(x))(ONES), k)


def test_a_miss_says_what_changed_or_why_there_is_no_key():
    def scaled(k):
        return ps.kernel(lambda x: x * k)

    scaled(2)(ONES)
    assert reasons(lambda: scaled(2)(ONES))[1] == []
    assert reasons(lambda: scaled(3)(ONES))[1][-1].endswith("in: code or captured values")
    assert reasons(lambda: scaled(3)(ONES[:, None]))[1][-1].endswith("in: argument types")
    assert "captures a traced value" in reasons(lambda: jax.jit(lambda k: scaled(k)(ONES))(2.0))[1][-1]
    assert "captures a traced value" in repr(ps.cache_info())


@pytest.mark.parametrize(
    "f",
    [
        lambda: np.random.rand(),
        lambda: random.random(),
        lambda: time.time(),
        lambda: open("gains.txt"),  # noqa: SIM115
        lambda: jax.config.jax_enable_x64,
        lambda: getattr(np, "random"),  # noqa: B009
        lambda: globals()["ONES"],
        functools.cache(lambda: 1),
        np.random.default_rng(0),
        iter([1, 2]),
    ],
)
def test_what_reads_outside_state_has_no_key(f):
    with pytest.raises(Unkeyable):
        Fingerprint(f)


def test_values_that_compare_equal_but_act_otherwise_have_other_keys():
    token = object()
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
    values += [{"a": 1, "b": 2}, {"b": 2, "a": 1}, (token, token), (token, object())]
    values += [{0, 8}, set(map(int, "80"))]  # equal, but iterated in other orders
    assert len({Fingerprint(x).digests[0] for x in values}) == len(values)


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

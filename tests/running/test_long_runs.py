import re
import signal
import tracemalloc
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim.running import host, outputs

START = {"x": jnp.linspace(0.1, 0.9, 5), "key": jax.random.key(0)}


def noisy_map(state, rate):
    """Chaotic, so that a lost or repeated step shows."""
    key, noise = jax.random.split(state["key"])
    return {"x": rate * state["x"] * (1 - state["x"]) * jax.random.uniform(noise, minval=0.99), "key": key}


def run(steps=100, every=7, **options):
    return ps.rollout(noisy_map, START, 3.9, steps, every, **options)


@pytest.fixture(autouse=True)
def short_stretches(monkeypatch):
    monkeypatch.setattr(host, "_SECONDS", 0)
    monkeypatch.setattr(host, "_OUTPUT_SECONDS", 1e9)


@pytest.fixture
def at_step(monkeypatch):
    """Arranges for something to happen once, in the stretch that passes a step."""

    def arrange(step, action):
        attempt = host.Run._attempt

        def watched(self, stop):
            if stop > step:
                monkeypatch.setattr(host.Run, "_attempt", attempt)
                action()
            return attempt(self, stop)

        monkeypatch.setattr(host.Run, "_attempt", watched)

    return arrange


def ctrl_c():
    signal.raise_signal(signal.SIGINT)


def assert_whole(result):
    final, frames = run()
    np.testing.assert_array_equal(result[0]["x"], final["x"])
    np.testing.assert_array_equal(result[1]["x"], frames["x"])
    assert (result[1]["key"] == frames["key"]).all()


def test_stretches_add_up_to_the_traced_rollout():
    assert_whole(jax.jit(run)())


def test_ctrl_c_keeps_what_was_computed(at_step):
    at_step(40, ctrl_c)
    with pytest.raises(ps.Interrupted, match="after 48 of 100 steps") as caught:
        run()
    final, frames = run(48)
    np.testing.assert_array_equal(caught.value.state["x"], final["x"])
    np.testing.assert_array_equal(caught.value.frames["x"], frames["x"])
    assert caught.value.steps == 48 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_stops_at_once(at_step):
    at_step(40, lambda: (ctrl_c(), ctrl_c()))
    with pytest.raises(KeyboardInterrupt) as caught:
        run()
    assert not isinstance(caught.value, ps.Interrupted)


def test_a_run_resumes_after_ctrl_c(tmp_path, at_step):
    at_step(40, ctrl_c)
    with pytest.raises(ps.Interrupted, match="resume=True"):
        run(output=tmp_path)
    assert ps.load(tmp_path / "checkpoint.npz")["step"] == 48 and np.load(tmp_path / "x.npy").shape == (6, 5)
    seen = []
    assert_whole(run(output=tmp_path, resume=True, on_frame=seen.append))
    np.testing.assert_array_equal([frame["x"] for frame in seen], run()[1]["x"][6:])
    assert_whole(run(output=tmp_path, resume=True))


def test_a_run_resumes_after_a_crash_that_left_frames_beyond_its_checkpoint(tmp_path, at_step):
    run(30, output=tmp_path)
    at_step(70, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(output=tmp_path, resume=True)
    assert ps.load(tmp_path / "checkpoint.npz")["step"] == 30 and len(ps.load(tmp_path)["x"]) == 8
    with open(tmp_path / "x.npy", "ab") as file:
        file.write(b"half a frame")
    assert_whole(run(output=tmp_path, resume=True))


def test_checkpoints_come_by_the_clock(tmp_path, at_step, monkeypatch):
    monkeypatch.setattr(outputs, "_CHECKPOINT_SECONDS", 0)
    at_step(70, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(output=tmp_path)
    assert ps.load(tmp_path / "checkpoint.npz")["step"] == 64


@pytest.mark.parametrize("slow_from", [0, 2000], ids=["always", "suddenly"])
def test_slow_output_does_not_delay_ctrl_c(tmp_path, monkeypatch, slow_from):
    """On a clock of the test's own, by which a frame takes a tenth of a second to draw."""
    now, seen = [0.0], []
    monkeypatch.setattr(host, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(host, "_SECONDS", 0.4)
    monkeypatch.setattr(host, "_OUTPUT_SECONDS", 0.4)

    def draw(frame):
        seen.append(frame["x"])
        now[0] += 0.1 * (len(seen) > slow_from)
        if len(seen) == slow_from + 30:
            ctrl_c()

    with pytest.raises(ps.Interrupted) as caught:
        run(10**6, 2, on_frame=draw, output=tmp_path)
    assert len(seen) <= slow_from + 30 + 10  # within a second
    assert caught.value.steps == ps.load(tmp_path / "checkpoint.npz")["step"] == 2 * len(seen)
    final, frames = run(caught.value.steps, 2)
    np.testing.assert_array_equal(caught.value.state["x"], final["x"])
    np.testing.assert_array_equal(caught.value.frames["x"], frames["x"])
    np.testing.assert_array_equal(seen, frames["x"])


@pytest.mark.parametrize(
    "odd",
    [{"steps": True}, {"resume": "no"}, {"progress": "False"}, {"record": "x"}, {"on_frame": []}],
    ids=str,
)
def test_an_argument_of_the_wrong_kind_is_named(odd):
    with pytest.raises((TypeError, ValueError), match=next(iter(odd))):
        run(**odd)


def test_integer_controls_that_would_wrap_round_are_refused():
    with pytest.raises(ValueError, match="control holds integers beyond int32"):
        ps.rollout(
            lambda state, _, push: state + push, jnp.int32(0), None, 2, control=np.array([2**32 + 3, 1])
        )


def test_check_does_not_pass_the_name_of_a_file():
    with pytest.raises(TypeError, match=r"ps\.load"):
        ps.check("final.npz")


def test_a_folder_is_neither_overwritten_nor_resumed_wrongly(tmp_path):
    run(output=tmp_path)
    with pytest.raises(FileExistsError, match="resume=True"):
        run(output=tmp_path)
    wrong = [
        ({"every": 5}, "every 7 steps"),
        ({"steps": 50}, "at step 100"),
    ]
    for options, message in [*wrong, ({"record": lambda s: s["x"]}, "same `record`")]:
        with pytest.raises(ValueError, match=message):
            run(output=tmp_path, resume=True, **options)
    with pytest.raises(ValueError, match="other shapes"):
        ps.rollout(noisy_map, START | {"x": jnp.ones(3)}, 3.9, 100, 7, output=tmp_path, resume=True)
    assert_whole(run(output=tmp_path, resume=True))
    with pytest.warns(UserWarning, match="a system that has changed"):
        ps.rollout(noisy_map, START, 3.8, 100, 7, output=tmp_path, resume=True)
    with pytest.raises(ValueError, match="needs output"):
        run(resume=True)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda: run(output=tmp_path))()


def test_streamed_frames_take_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "_BUFFER_BYTES", 2**20)
    held, before = [], sum(x.nbytes for x in jax.live_arrays())

    def measure(_):
        held.append(sum(x.nbytes for x in jax.live_arrays()) - before + tracemalloc.get_traced_memory()[0])

    tracemalloc.start()
    try:
        _, frames = ps.rollout(jnp.add, jnp.zeros(2**16), 1.0, 100, output=tmp_path, on_frame=measure)
    finally:
        tracemalloc.stop()
    assert isinstance(frames, np.memmap) and max(held) < frames.nbytes / 4
    np.testing.assert_array_equal(frames[:, -1], np.arange(1, 101))


def test_the_bar_shows_rate_and_time_left_when_asked(capsys):
    run()
    assert capsys.readouterr() == ("", "")
    run(progress=True)
    assert re.search(r"100/100 \[\d\d:\d\d<00:00, +[\d.]+step/s\]", capsys.readouterr().err)

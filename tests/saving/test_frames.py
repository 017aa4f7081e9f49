"""Run folders that are damaged, full, or open in another program."""

import errno
import os
import resource
import signal

import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps

WIDTH = 2000  # so that a frame is more than a page of memory


def count(state, _):
    return {"up": state["up"] + 1, "down": state["down"] - 1}


def run(folder, steps):
    start = {"up": jnp.zeros(WIDTH), "down": jnp.zeros(())}
    return ps.rollout(count, start, None, steps, output=folder, resume=True)[1]


def killed(folder, checkpoint, frames):
    """A run whose frames have gone beyond its last checkpoint."""
    run(folder, checkpoint)
    earlier = (folder / "checkpoint.npz").read_bytes()
    run(folder, frames)
    (folder / "checkpoint.npz").write_bytes(earlier)


def assert_whole(frames, steps):
    np.testing.assert_array_equal(frames["up"], np.arange(1, steps + 1)[:, None].repeat(WIDTH, 1))
    np.testing.assert_array_equal(frames["down"], -np.arange(1, steps + 1))


def zero(path, start, length):
    with open(path, "r+b") as file:
        file.seek(start)
        file.write(bytes(length))


DAMAGE = {
    "cut": ("up.npy", lambda path: os.truncate(path, path.stat().st_size - 1)),
    "emptied": ("up.npy", lambda path: os.truncate(path, 0)),
    "deleted": ("down.npy", os.remove),
    "zeroed": ("up.npy", lambda path: zero(path, 4096, 4096)),
    "no shape": ("up.npy", lambda path: zero(path, 40, 20)),
    "older": ("down.npy", lambda path: np.save(path, np.load(path)[:5])),
    "no header": ("frames.json", os.remove),
}


@pytest.mark.parametrize(("name", "damage"), DAMAGE.values(), ids=DAMAGE)
def test_resuming_over_damaged_frames_is_refused_and_changes_nothing(tmp_path, name, damage):
    run(tmp_path, 10)
    damage(tmp_path / name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ValueError, match=rf"damaged or cut short \({name} .*checkpoint"):
        run(tmp_path, 12)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_damage_beyond_the_checkpoint_is_repaired(tmp_path):
    killed(tmp_path, 10, 20)
    os.truncate(tmp_path / "up.npy", (tmp_path / "up.npy").stat().st_size * 3 // 4)
    with pytest.raises(ValueError, match=r"up\.npy holds fewer than its 20 frames"):
        ps.load(tmp_path)
    assert_whole(run(tmp_path, 30), 30)


@pytest.mark.parametrize("checkpoint", [0, 5])
def test_frames_that_are_open_outlive_a_resume(tmp_path, checkpoint):
    killed(tmp_path, checkpoint, 20)
    opened = ps.load(tmp_path)
    with open(tmp_path / "up.npy", "rb") as file:
        size = os.fstat(file.fileno()).st_size
        assert_whole(run(tmp_path, 8), 8)
        assert os.fstat(file.fileno()).st_size == size  # or else the next line would end the process
    assert_whole(opened, 20)
    assert np.load(tmp_path / "up.npy").shape == (8, WIDTH)


@pytest.fixture
def limit_files():
    """A limit on a file's size makes a write fail as it does on a full disk, without the file's name."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    yield lambda size=before[0]: resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)
    signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_names_the_file_and_the_run_goes_on_later(tmp_path, limit_files):
    run(tmp_path, 10)
    limit_files(15 * 4 * WIDTH)
    with pytest.raises(OSError, match=r"up\.npy") as of_frames:
        run(tmp_path, 30)
    with pytest.raises(OSError, match=r"large\.npz'") as of_file:
        ps.save(tmp_path / "large.npz", np.ones(15 * WIDTH))
    limit_files()
    assert of_frames.value.errno == of_file.value.errno == errno.EFBIG
    assert not list(tmp_path.glob("*large*"))
    assert_whole(run(tmp_path, 30), 30)

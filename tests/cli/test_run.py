"""`run --resume` and `show`. Scenes and robots themselves are tested with their packages."""

import pathlib
import signal

import numpy as np
import pytest
from PIL import Image

import pallas_sim as ps
from pallas_sim.cli import main
from pallas_sim.running import host
from tests.saving.same import assert_same

SCENE = """
[run]
steps = 110
[system]
dt = 1e-3
box_anchor = [0, 0]
box_length = [6, 6]
[law]
kind = "Hooke"
kn = 1e4
kt = 3e3
friction = 0.5
[[grains]]
lattice = "square"
rad = 0.5
mass = 1
v_spread = 1
[[outputs]]
file = "grains.dump"
every = 20
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(host, "_SECONDS", 0)
    monkeypatch.setattr(host, "_OUTPUT_SECONDS", 1e9)


def stopped(argv, number, monkeypatch):
    """Runs the command, and sends it a signal in the stretch that passes step 40."""
    attempt = host.Run._attempt

    def watched(self, stop):
        if stop > 40:
            signal.raise_signal(number)
        return attempt(self, stop)

    with monkeypatch.context() as patch:
        patch.setattr(host.Run, "_attempt", watched)
        return main(argv)


def test_robots_resume_as_if_never_stopped(monkeypatch, capsys):
    argv = ["run", "cartpole", "--envs", "3", "--steps", "90", "--seed", "5", "--every", "10"]
    assert main([*argv, "--folder", "whole"]) == 0
    assert stopped(argv, signal.SIGINT, monkeypatch) == 130
    assert "step 48 of 90; go on with: pallas-sim run cartpole --resume\n" in capsys.readouterr().err
    for wrong, words in (([], "add --resume"), (["--resume", "--seed", "6"], "has seed 5")):
        assert main(["run", "cartpole", *wrong]) == 1
        assert words in capsys.readouterr().err
    assert main(["run", "cartpole", "--resume"]) == 0
    assert_same(ps.load("cartpole.run/checkpoint.npz"), ps.load("whole/checkpoint.npz"))
    assert_same(ps.load("cartpole.run"), ps.load("whole"))
    assert ps.load("whole").qpos.shape == (9, 3, 2)

    assert main(["show", "whole"]) == 0
    assert '"t = 0.9"]' in pathlib.Path("view.html").read_text(encoding="utf-8")


def test_a_scene_resumes_with_the_same_files(monkeypatch, capsys):
    pathlib.Path("gas.toml").write_text(SCENE)
    assert main(["run", "gas.toml", "--folder", "whole"]) == 0
    whole = pathlib.Path("grains.dump").read_text()
    assert whole.count("ITEM: TIMESTEP") == 7
    assert stopped(["run", "gas.toml", "--every", "40"], signal.SIGTERM, monkeypatch) == 130
    so_far = pathlib.Path("grains.dump").read_text()
    assert so_far != whole
    pathlib.Path("grains.dump").write_text(so_far[: len(so_far) // 2])
    assert main(["run", "gas.toml", "--resume"]) == 1
    assert "grains.dump is damaged or cut short" in capsys.readouterr().err
    pathlib.Path("grains.dump").write_text(so_far)
    assert main(["run", "gas.toml", "--resume"]) == 0
    assert pathlib.Path("grains.dump").read_text() == whole
    assert_same(*(ps.load(f"{folder}/checkpoint.npz")["state"] for folder in ("gas.run", "whole")))
    np.testing.assert_allclose(ps.load("gas.run").time, [0.04, 0.08], rtol=1e-6)

    assert main(["show", "gas.run", "-o", "gas.png", "--color", "omega"]) == 0
    assert len(Image.open("gas.png").getcolors(10**6)) > 1000


@pytest.mark.parametrize("z", [0, 3])
def test_a_particle_file_is_shown_if_it_has_sizes(z, capsys):
    pathlib.Path("bed.csv").write_text(f"x,y,z,radius,mass,heat\n0,0,0,1,1,5\n3,0,{z},0.5,1,7\n")
    ps.particles.write("data.bed", ps.particles.read("bed.csv"))
    assert main(["show", "bed.csv", "-o", "bed.png", "--color", "heat"]) == 0
    assert len(Image.open("bed.png").getcolors(10**6)) > 200
    assert main(["show", "data.bed", "--color", "kind"]) == 0
    pathlib.Path("points.csv").write_text("x,y,z\n0,0,0\n")
    assert main(["show", "points.csv"]) == 1 and "no sizes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["run", "cartpole", "--resume"], "no cartpole.run/checkpoint.npz to resume from"),
        (["run", "gas.toml", "--envs", "2"], "--envs is for robots"),
        (["run", "absent.toml"], "absent.toml"),
        (["run", "bed.data"], "run a scene.toml that names it"),
        (["show", "absent.npz"], "absent.npz: No such file"),
    ],
)
def test_mistakes_are_named_and_leave_nothing_behind(argv, words, capsys, tmp_path):
    assert main(argv) == 1
    assert words in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_the_doctor_reports_devices_back_ends_and_cache(capsys):
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    assert all(
        words in report for words in ("-bit vectors", "cpu: works", "interpret: works", "entries", "mujoco")
    )
    assert "FAILS" not in report


def test_a_scene_without_outputs_keeps_frames_at_any_interval():
    pathlib.Path("gas.toml").write_text(SCENE.partition("[[outputs]]")[0].replace("110", "1200"))
    assert main(["run", "gas.toml", "--every", "500"]) == 0
    frames = ps.load("gas.run")
    np.testing.assert_array_equal(frames.clock.steps, [500, 1000])

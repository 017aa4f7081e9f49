"""Scene files for the material point method."""

import pathlib

import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import mpm, scenes
from pallas_sim.cli import main

EXAMPLE = (pathlib.Path(scenes.__file__).parent / "examples" / "collapse.toml").read_text(encoding="utf-8")
FALL = """
[system]
box_anchor = [-0.05, -0.05]
box_length = [0.2, 0.2]
cell = 0.01
dt = 2e-4

[[materials]]
kind = "elastic"
young = 2e5
poisson = 0.3

[[blocks]]
box_anchor = [0, 0]
box_length = [0.04, 0.04]
density = 1500
v = [0.5, 0]

[[outputs]]
file = "fall.csv"
every = 50
measure = ["extent", "amount"]

[[outputs]]
file = "fall.pvd"
every = 100

[[stages]]
steps = 100

[[stages]]
time = 0.04
system.gravity = [0, -10]
"""


@pytest.fixture
def scene_of(tmp_path, monkeypatch):
    def write(text):
        monkeypatch.chdir(tmp_path)
        pathlib.Path("scene.toml").write_text(text, encoding="utf-8")
        return "scene.toml"

    return write


@pytest.mark.filterwarnings("ignore:the run has reached its length")
def test_a_scene_runs_in_stages_resumes_and_is_shown(scene_of):
    path = scene_of(FALL)
    assert not main(["run", path, "--steps", "150"])
    assert not main(["run", path, "--steps", "300", "--resume"])
    table = np.genfromtxt("fall.csv", delimiter=",", names=True)
    falling = np.maximum(table["time"] - 0.02, 0)
    np.testing.assert_array_equal(table["step"], np.arange(0, 301, 50))
    np.testing.assert_allclose(table["center_x"], 0.02 + 0.5 * table["time"], atol=1e-6)
    np.testing.assert_allclose(table["center_y"], 0.02 - 5 * falling * (falling + 2e-4), atol=1e-6)
    np.testing.assert_allclose(table["mass"], 2.4, rtol=1e-5)
    assert pathlib.Path("fall_frames/grains_000003_step300.vtu").exists()
    assert not main(["show", "scene.run", "-o", "fall.html"])


@pytest.mark.slow
def test_the_example_ends_with_the_sand_on_the_walls(scene_of):
    assert not main(["run", scene_of(EXAMPLE)])
    last = np.genfromtxt("collapse.csv", delimiter=",", names=True)[-1]
    load = sum(last[f"{name}_force_y"] for name in ("floor", "back", "post"))
    np.testing.assert_allclose(load, -1500 * 0.02 * 9.81, rtol=0.05)
    assert last["post_force_x"] > 0 and isinstance(ps.load("scene.run/checkpoint.npz")["state"], mpm.State)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("cell = 0.005", "", "needs a line `cell = ...`"),
        ('"sand"', '"snad"', "line 12.*did you mean sand"),
        ("poisson = 0.3", "poisson = 0.7", "line 14.*poisson is 0.7"),
        ("poisson = 0.3", "density = 1500", r"belongs under \[\[blocks\]\]"),
        ("[[blocks]]", "[[grains]]", "grains is for grains"),
        ("sticky = true", "sticky = true\nfriction = 1", "leave one out"),
        ("friction = 0.5", "mass = 3", "only grains can act on"),
        ("box_length = [0.1, 0.2]", "box_length = [100, 200]", "check its units"),
        pytest.param(
            "box_length = [0.1, 0.2]", "box_length = [0.1, 0.3]", "outside the grid", marks=pytest.mark.slow
        ),
        pytest.param('"extent"', '"coordination"', "choose from amount", marks=pytest.mark.slow),
    ],
)
def test_a_slip_is_named(scene_of, old, new, message):
    with pytest.raises(ValueError, match=message):
        scenes.read_scene(scene_of(EXAMPLE.replace(old, new)))

import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles
from pallas_sim.cli import main
from pallas_sim.scenes import read_scene

WARMING = """\
[run]
time = 0.5

[system]
box_length = [0.02, 0.02]
periodic = false
dt = 1e-4

[law]
kind = "hooke"
kn = 100

[fields]
temperature = 300

[conduction]
conductivity = 50
heat_capacity = 500

[[walls]]
kind = "plane"
point = [0, 0]
normal = [0, 1]
fields = {temperature = 400}

[[grains]]
r = [[0.005, 0.00098], [0.01, 0.01]]
rad = 0.001
mass = 1e-5
frozen = true
fields.temperature = [320, 250]

[[outputs]]
file = "warm.dump"

[[outputs]]
file = "warm.csv"
measure = ["fields"]
"""
LATER = """
[[sources]]
box_anchor = [0.014, 0.014]
box_length = [0.004, 0.004]
rad = 0.001
mass = 1e-5
total = 1
fields.temperature = 777

[[stages]]
time = 0.25

[[stages]]
time = 0.25
walls.0.fields.temperature = 200
"""


def scene_of(folder, text):
    (folder / "scene.toml").write_text(text)
    return read_scene(folder / "scene.toml")


def test_a_grain_on_a_hot_wall_warms_and_a_later_scene_starts_from_its_file(tmp_path):
    scene = scene_of(tmp_path, WARMING)
    state = scene.step(scene.state, scene.system, scene.steps)
    scene.write(scene.record(state))
    warmed = 400 - 80 * np.exp(-0.5 * 2 * 50 * np.sqrt(1e-3 * 2e-5) / (1e-5 * 500))
    np.testing.assert_allclose(
        particles.read(tmp_path / "warm.dump").extra["temperature"], [warmed, 250], atol=0.01
    )
    table = np.genfromtxt(tmp_path / "warm.csv", delimiter=",", names=True)
    found = [table[f"temperature_{kind}"] for kind in ("min", "mean", "max")]
    np.testing.assert_allclose(found, [250, (warmed + 250) / 2, warmed], atol=0.01)

    later = scene_of(tmp_path, WARMING[: WARMING.index("r = [[")] + 'file = "warm.dump"')
    np.testing.assert_array_equal(later.state.fields["temperature"], state.fields["temperature"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "{temperature =",
            "{temperture =",
            "line 24: there is no field 'temperture'; did you mean temperature",
        ),
        ("{temperature = 400}", "400", "line 24: fields is 400 but must be names with values"),
        ("[320, 250]", "[1, 2, 3]", r"line 31: fields\['temperature'\] has shape \(3,\)"),
        ("temperature = 300", "T = 300", r"line 16: conduction needs a table \[fields\]"),
        (
            "temperature = 300",
            'temperature = "300 K"',
            "line 14: temperature is '300 K' but must be a number",
        ),
        ("heat_capacity = 500", "heat_capacity = -5", "line 18: .*must be positive"),
    ],
)
def test_a_slip_is_named_with_its_line(tmp_path, old, new, message):
    with pytest.raises(ValueError, match=message):
        scene_of(tmp_path, WARMING.replace(old, new))


@pytest.mark.slow
def test_a_source_gives_its_values_and_a_stage_changes_a_wall_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = WARMING.replace("[run]\ntime = 0.5\n", "").replace("= 300", "= 300\ndye = 0")
    text = text.replace("{temperature = 400}", "{temperature = 400, dye = 1}")
    (tmp_path / "scene.toml").write_text(text + LATER)
    assert main(["run", "scene.toml", "--steps", "2000"]) == 0
    assert main(["run", "scene.toml", "--resume", "--steps", "9000"]) == 0
    saved = ps.load("scene.run/checkpoint.npz")
    fading = np.exp(-0.25 * 2 * 50 * np.sqrt(1e-3 * 2e-5) / (1e-5 * 500))
    cooled = 200 + (400 - 80 * fading - 200) * fading
    np.testing.assert_allclose(saved["state"].fields["temperature"][:3], [cooled, 250, 777], atol=0.02)
    assert saved["system"].walls[0].fields == {"temperature": 200, "dye": 1}

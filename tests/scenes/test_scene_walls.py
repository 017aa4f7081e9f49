"""The keys of a scene that move walls or hold a stress, and the triaxial example."""

import pathlib

import numpy as np
import pytest

from pallas_sim import scenes
from pallas_sim.cli import main
from pallas_sim.geometry.twofold import exactly
from pallas_sim.io.table import BadLine
from pallas_sim.scenes.sections import Section
from pallas_sim.scenes.setting import system_of

TRIAXIAL = (pathlib.Path(scenes.__file__).parent / "examples/triaxial.toml").read_text(encoding="utf-8")
# The same to a smaller strain, with fewer grains that start on a lattice.
QUICK = {
    "count = 2000": 'lattice = "fcc"\nv_spread = 1',
    "rad = [0.0008, 0.0012]": "rad = [0.0014, 0.0022]",
    "dt = 2e-6": "dt = 4e-6",
    ', "coordination"]': "]",
    "time = 0.01\n": "time = 0.015\n",  # from a lattice, it takes longer to compact
    "time = 0.05": "time = 0.03",
}
SCENE = """\
[system]
box_length = [1, 1, 1]
stress = { x = 5, z = 7 }

[law]
kind = "hooke"
kn = 1

[[walls]]
kind = "plane"
point = [0, 0, 0]
normal = [0, 0, 1]
"""


@pytest.mark.slow
@pytest.mark.parametrize("changes", [QUICK, {}], ids=["quick", "whole"])
def test_the_triaxial_example_holds_its_confining_stress(changes, tmp_path):
    text = TRIAXIAL
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "triaxial.toml").write_text(text, encoding="utf-8")
    assert not main(["run", str(tmp_path / "triaxial.toml")])
    rows = np.genfromtxt(tmp_path / "triaxial.csv", delimiter=",", names=True, dtype=None, encoding="utf-8")
    compacted = rows["time"][rows["stage"] == 1].max()
    rows = rows[rows["time"] > compacted - 0.002]

    # The areas follow from the walls' shifts, apart from those that the servos go by.
    height = 0.027 + rows["top_shift_z"]
    width = 0.027 + rows["right_shift_x"] - rows["left_shift_x"]
    depth = 0.027 + rows["back_shift_y"] - rows["front_shift_y"]
    for side, across in {"left": depth, "right": depth, "front": width, "back": width}.items():
        np.testing.assert_allclose(rows[f"{side}_area"], height * across, rtol=1e-5)
        np.testing.assert_allclose(rows[f"{side}_stress"], 100e3, rtol=0.01)
    assert height[-1] < 0.92 * height[0] and width[-1] * depth[-1] > width[0] * depth[0]
    assert rows["top_stress"].max() > 180e3  # a friction angle above 17 degrees


def system_with(line, folder):
    (folder / "scene.toml").write_text(SCENE + line, encoding="utf-8")
    return system_of(Section.of(folder / "scene.toml"), None)


@pytest.mark.parametrize(
    ("motion", "shift", "angle"),
    [
        ("{ frequency = 0.5, amplitude = [0, 0, 2] }", [0, 0, 2], [0, 0, 0]),
        ("{ times = [0, 1], angle = [[0, 0, 0], [0, 1, 0]] }", [0, 0, 0], [0, 0.5, 0]),
        ('{ file = "stroke.csv" }', [1, 0, 0], [0, 0, 2]),
        ('[{ shift = [0, "2 * t^2", "max(t, 1)"] }, { angle = ["-t", 0, 0] }]', [0, 0.5, 1], [-0.5, 0, 0]),
    ],
)
def test_motions(motion, shift, angle, tmp_path):
    (tmp_path / "stroke.csv").write_text("time, X, angle_z\n0, 3, 0\n\n1, 5, 4\n", encoding="utf-8")
    (wall,) = system_with(f"motion = {motion}", tmp_path).walls
    travel = sum(x._at(exactly(np.float32(0.5)), 3)[0] for x in wall._motions)
    np.testing.assert_allclose(travel, shift + angle, atol=1e-6)


def test_flags_and_the_axes_that_a_name_stands_for(tmp_path):
    system = system_with('mass = 2\nfree = "xz"\nactive = false', tmp_path)
    assert system.stress == (5, None, 7)
    assert system.walls[0].free == (True, False, True) and not system.walls[0].active


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("motion = { frequncy = 5 }", "did you mean frequency"),
        ("motion = { frequency = 5, amplitude = 1 }", r"amplitude has shape \(\)"),
        ("motion = { shift = [0, 0, 1] }", "needs a frequency, times, a file, or formulas"),
        ('motion = { shift = [0, 0, "sin t"] }', "no formula"),
        ('motion = { file = "scene.toml" }', "must begin with a line that names its columns"),
        ('motion = "sin(t)"', "must be a table"),
        ('free = "up"', "the names of axes"),
        ("active = 0", "true or false"),
    ],
)
def test_a_mistake_gets_its_line(line, message, tmp_path):
    with pytest.raises(BadLine, match=message) as caught:
        system_with(line, tmp_path)
    assert caught.value.number == 13

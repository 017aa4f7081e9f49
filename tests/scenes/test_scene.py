import pathlib
import random
import re

import jax
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles
from pallas_sim.scenes import read_scene
from tests.geometry.meshes.test_reading import STL

POUR = """\
[run]
time = 1.5

[system]
box_length = [6, 12]
periodic = false
gravity = [0, -10]
spare = 12

[law]
kind = "hooke"
kn = 2e4
restitution = 0.5

[[walls]]
kind = "box"
lower = [0, 0]
upper = [6, 12]

[[grains]]
r = [[1, 1], [5, 10]]
rad = [0.5, 0.4]
density = 2

[[sources]]
box_anchor = [0, 2]
box_length = [3, 2]
rad = [0.2, 0.3]
density = 2
v = [0, -1]
count = 3
interval = 0.05

[[sinks]]
box_anchor = [4, 7]
box_length = [2, 1]

[[outputs]]
file = "out/pour.xyz"
interval = 0.5

[[outputs]]
file = "out/log.csv"
interval = 0.25
measure = ["amount"]

[[outputs]]
file = "out/last.data"
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "scene.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        return read_scene(tmp_path / "scene.toml")

    return load


def run(scene, state, end):
    while (done := int(state.clock.steps)) < end:
        state = scene.step(state, scene.system, min(end - done, scene.every - done % scene.every))
        scene.write(scene.record(state))
    return state


def test_a_pour_runs_writes_and_resumes(load, tmp_path):
    scene = load(POUR.replace("\n", "\r\n").encode("utf-8-sig"))
    scene.write(scene.record(scene.state))
    early = run(scene, scene.state, 2 * scene.every)
    final = run(scene, early, scene.steps)
    ps.check(final)
    frames, log = (
        particles.read(scene.files[0], slice(None), dim=2),
        np.genfromtxt(scene.files[1], delimiter=",", names=True),
    )
    np.testing.assert_allclose([frame.time for frame in frames], [0, 0.5, 1, 1.5], rtol=1e-6)
    np.testing.assert_allclose(
        frames[1].r[1], [5, 10 - 10 * 0.5**2 / 2], rtol=1e-4
    )  # in free fall, to the sink
    assert (log["count"][0], log["count"][-1], len(log)) == (2, 14, 7)
    assert final.rad[1] <= 0.3  # its row was used again
    np.testing.assert_allclose(log["mass"][-1], 2 * np.pi * (frames[-1].rad ** 2).sum(), rtol=1e-6)
    np.testing.assert_array_equal(particles.read(scene.files[2], dim=2).r.astype(np.float32), final.r)

    written = [path.read_bytes() for path in scene.files]
    scene.rewind(early)
    assert particles.read(scene.files[0]).step == 2 * scene.every
    run(scene, scene.step(early, scene.system, 37), scene.steps)
    assert [path.read_bytes() for path in scene.files] == written


MISTAKES = [
    ("gravity", "gravty", "line 7: [system] has no key 'gravty'; did you mean gravity?"),
    ("[[walls]]", "[[wall]]", "line 15: the scene has no key 'wall'; did you mean walls?"),
    ("[law]", "[LAW]", "line 10: the scene has no key 'LAW'; did you mean law?"),
    ("time = 1.5", "time = 1.5\ndt = 1", "line 3: [run] has no key 'dt'; it belongs under [system]"),
    ("restitution", "restitusion", "line 13: [law] has no key 'restitusion'; did you mean restitution?"),
    ('"hooke"', '"hook"', "line 11: kind cannot be 'hook'; did you mean hooke?"),
    ('kind = "hooke"', 'knid = "hooke"', "line 11: [law] has no key 'knid'; did you mean kind?"),
    ("kn = 2e4\n", "", "line 10: [law] needs a line `kn = ...`"),
    ("kn = 2e4", "kn = -1", "line 12: law.kn is -1 but must be positive"),
    ("kn = 2e4", 'kn = "2e4 N/m"', "line 12: kn is '2e4 N/m' but must be a number"),
    ("= 0.5\n", "= 0,5\n", "line 13: this is not TOML"),
    ("[0, -10]", "[0, 0, -10]", "line 7: gravity is [0, 0, -10] but must be 2 numbers"),
    ("false", '"false"', "line 6: periodic is 'false' but must be true or false"),
    ("upper = [6, 12]", "upper = [6, 12, 1]", "line 18: walls[0].upper has shape (3,)"),
    ("[0.5, 0.4]", "[0.5, 0.4, 1]", "line 22: rad is [0.5, 0.4, 1] but must be one number, or a list"),
    ("density = 2\n", "density = 2\nmass = 1\n", "line 24: [[grains]] takes one of density or mass"),
    ("r = [[1, 1], [5, 10]]", "count = 1e15", "line 21: count is 1000000000000000.0 but must be a whole"),
    ("r = [[1, 1], [5, 10]]", "count = 5000", "line 21: 5,000 such grains do not fit"),
    ("r = [[1, 1], [5, 10]]", "file = 'gone.data'", "line 21: there is no file"),
    ("count = 3", "count = 0", "line 31: count is 0 but must be a whole number from 1"),
    ("[3, 2]", "[3, 0.5]", "line 27: the region is narrower than a grain"),
    ("time = 1.5", "time = 1e30", "line 2: time is 1e+30 but must be at most"),
    ("pour.xyz", "pour.png", "pour.png: the name must end in one of"),
    ("out/last.data", "out/pour.xyz", "pour.xyz is an input, a folder or another output"),
    ('"amount"', '"energy"', "line 45: measure cannot be 'energy'; did you mean energies?"),
]


@pytest.mark.parametrize(("old", "new", "message"), MISTAKES, ids=[case[2] for case in MISTAKES])
def test_a_mistake_gets_its_line_and_a_suggestion(load, tmp_path, old, new, message):
    text = POUR.replace(old, new, 1)
    with pytest.raises(ValueError, match=r"scene\.toml.*" + re.escape(message)):
        load(text.replace("[0.5, 0.4]", "0.5") if new.startswith("count") else text)
    assert not (tmp_path / "out").exists()


def test_random_values_give_a_scene_or_a_message(load, monkeypatch):
    class Built(Exception):
        pass

    def stop(*_, **__):
        raise Built

    monkeypatch.setattr(particles, "make_state", stop)
    rng, lines, refused = random.Random(0), POUR.splitlines(), 0
    values = ["[]", "[[]]", "[1, [2]]", "[[1, 2]]", "''", "'a'", "true", "-1", "0", "nan", "1e300", "9" * 400]
    values += ["{a = 1}", "[{a = 1}]", "1979-05-27", "[true, 1]", "3"]
    for _ in range(150):
        k = rng.randrange(len(lines))
        line = (
            f"{lines[k].partition('=')[0].strip('[]')} = {rng.choice(values)}" if rng.random() < 0.9 else ""
        )
        with pytest.raises((ValueError, Built)) as caught:
            load("\n".join([*lines[:k], line, *lines[k + 1 :]]))
        assert caught.type is Built or "scene.toml" in str(caught.value)
        refused += caught.type is ValueError
    assert 75 < refused < 150


MIXTURE = """
run = {steps = 20, float64 = true}
system = {dt = 1e-5, box_anchor = [0, 0, -1], box_length = [4, 3, 6], periodic = [true, true, false]}
law = {kind = "Hertz", young = [1e6, 2e6], poisson = 0.3}
walls = [{kind = "mesh", file = "plate.stl", scale = 2, velocity = [0, 0, 1], material = 1}]
grains = [
    {file = "bed.csv", frozen_kinds = [2]},
    {lattice = "cubic", box_anchor = [0, 0, 4], box_length = [4, 3, 1], rad = 0.5, mass = 1, clump = 0},
    {count = 30, box_anchor = [0, 0, 0], box_length = [4, 3, 3], rad = [0.2, 0.4], density = 1},
    {count = 10, box_anchor = [0, 0, 0], box_length = [4, 3, 3], rad = 0.3, mass = 1, material = 1},
]
outputs = [{file = "a.pvd", every = 10}, {file = "a.csv", every = 20, measure = ["energies", "wall_loads"]}]
"""


@pytest.mark.slow
def test_a_scene_of_files_lattices_and_mixed_packings(load, tmp_path):
    (tmp_path / "plate.stl").write_text(STL)
    (tmp_path / "bed.csv").write_text("x;y;z;type;radius;mass\n1;1;-0,6;2;0,5;1\n3;1;-0,6;1;0,5;1\n")
    scene = load(MIXTURE)
    state = scene.state
    assert state.r.dtype == np.float64 and state.frozen.tolist() == [True] + [False] * 53
    assert state.material.tolist() == [1] + [0] * 43 + [1] * 10 and (state.clumps.of >= 0).sum() == 12
    with jax.enable_x64(scene.float64):
        assert (particles.contacts(state, scene.system).overlap < 1e-12).all()
        scene.write(scene.record(state))
        run(scene, state, 20)
    assert len(list((tmp_path / "a_frames").iterdir())) == 6
    assert "wall0_force_z" in (tmp_path / "a.csv").read_text()


@pytest.mark.slow
def test_the_scene_in_the_docs_runs(load):
    page = (pathlib.Path(__file__).parents[2] / "docs" / "guide/scenes.md").read_text(encoding="utf-8")
    scene = load(re.search(r"```toml\n(.*?)```", page, re.DOTALL)[1])
    ps.check(run(scene, scene.state, 2 * scene.every))
    assert scene.files[0].exists()

"""Stages, and the scene keys of sources, sinks and meters. The example scenes run with the validation."""

import pathlib
import re
import signal

import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles
from pallas_sim.cli import main
from pallas_sim.running import host
from pallas_sim.scenes import read_scene
from tests.saving.same import assert_same

# A disc sticks on a slope, where only its contact's history holds it, until the floor is taken away.
SLOPE = """\
[system]
dt = 1e-4
box_length = [1, 1]
periodic = false
gravity = [1, -10]

[law]
kind = "hooke"
kn = 1e4
kt = 3e3
restitution = 0.1
gamma_t = 200
friction = 0.5
rolling_friction = 0.5

[[walls]]
name = "floor"
kind = "plane"
point = [0, 0.5]
normal = [0, 1]

[[grains]]
r = [[0.5, 0.55]]
rad = 0.05
mass = 0.1

[[stages]]
name = "settle"
until = "rest"
speed = 1e-6
time = 5

[[stages]]
law.friction = 0.6
system.dt = 5e-5
time = 0.0317

[[stages]]
name = "drop"
walls.floor.active = false
system.gravity = [0, -10]
until = "kinetic_energy > 0.05"
time = 1

[[outputs]]
file = "log.csv"
interval = 0.001
measure = ["wall_loads"]
"""
SOURCE = """
[[sources]]
name = "feed"
box_anchor = [0, 0.8]
box_length = [0.4, 0.2]
rad = 0.02
mass = 0.01
total = 7
"""


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(text, *options):
    pathlib.Path("scene.toml").write_text(text)
    return main(["run", "scene.toml", *options])


def load(text):
    pathlib.Path("scene.toml").write_text(text)
    return read_scene("scene.toml")


def stopped_after(step, text, monkeypatch, *options):
    attempt = host.Run._attempt

    def watched(self, stop):
        after, seconds = attempt(self, stop)
        if after.clock.steps > step:
            signal.raise_signal(signal.SIGINT)
        return after, seconds

    with monkeypatch.context() as patch:
        patch.setattr(host, "_SECONDS", 0)
        patch.setattr(host.Run, "_attempt", watched)
        return run(text, *options)


def test_stages_keep_the_history_and_resume_as_if_never_stopped(monkeypatch, capsys):
    assert run(SLOPE, "--folder", "whole", "--every", "20") == 0
    assert re.search(r"stage 1 of 3, settle, ended at .*: rest\n", capsys.readouterr().out)
    whole, log = pathlib.Path("log.csv").read_text(), np.genfromtxt("log.csv", delimiter=",", names=True)
    settle, hold, drop = (log[log["stage"] == k] for k in (1, 2, 3))
    np.testing.assert_allclose(hold["floor_force_x"], 0.1 * 1, rtol=1e-3)  # a new spring would start at zero
    np.testing.assert_allclose(hold["time"][-1] - settle["time"][-1], 0.0317, atol=1e-7)
    assert 0 < drop["time"][-1] - hold["time"][-1] - 0.1 <= 100 * 5e-5  # it takes 0.1 s to reach 1 m/s
    assert (np.diff(log["step"]) > 0).all() and not drop["floor_force_y"].any()

    assert stopped_after(hold["step"][3], SLOPE, monkeypatch, "--every", "20") == 130
    assert "in stage 2 of 3; go on with" in capsys.readouterr().err
    assert run(SLOPE) == 1 and "add --resume" in capsys.readouterr().err
    assert run(SLOPE, "--resume") == 0
    assert pathlib.Path("log.csv").read_text() == whole
    assert_same(*(ps.load(f"{folder}/checkpoint.npz")["state"] for folder in ("scene.run", "whole")))
    np.testing.assert_array_equal(ps.load("scene.run").clock.steps, np.arange(20, log["step"][-1] + 1, 20))


@pytest.mark.slow
def test_a_finished_run_goes_on_with_a_stage_that_is_added(capsys):
    later = '[[stages]]\nsteps = 30\noutputs.0.file = "later.csv"\nsystem.gravity = [0, 0]\n'
    pathlib.Path("later.csv").write_text("of another run")
    assert run(SLOPE.replace("time = 1\n", "time = 0.05\n")) == 0
    assert "drop, ran out of time before `kinetic_energy > 0.05`" in capsys.readouterr().err
    before = pathlib.Path("log.csv").read_text()
    assert run(SLOPE.replace("time = 1\n", "time = 0.05\n") + later, "--resume") == 0
    assert pathlib.Path("log.csv").read_text() == before
    steps = np.genfromtxt("later.csv", delimiter=",", names=True)["step"]
    assert steps[-1] - steps[0] == 30
    np.testing.assert_allclose(ps.load("scene.run/checkpoint.npz")["state"].v[0, 1], -0.5, rtol=1e-4)


@pytest.mark.slow
def test_a_stage_switches_a_source_on_and_another_bonds_the_grains(capsys):
    stages = """
[[stages]]
steps = 200
[[stages]]
sources.feed.active = true
until = "delivered"
steps = 1000
[[stages]]
bond = {young = 1e3, gap = 1.0}
steps = 100
[[outputs]]
file = "log.csv"
every = 100
measure = "flows"
"""
    text = (
        SLOPE[: SLOPE.index("[[stages]]")].replace("rolling_friction = 0.5\n", "") + SOURCE + "active = false"
    )
    text += stages.replace("steps = 100\n", "steps = 100\nlaw.rolling_friction = 0.1\n")
    assert run(text, "--steps", "350") == 0 and run(text, "--resume", "--steps", "1000") == 0
    assert "sources[0], feed, delivered 7 grains, 0.07 kg" in capsys.readouterr().out
    log = np.genfromtxt("log.csv", delimiter=",", names=True)
    assert log["feed_count"].tolist() == [0, 0, 0, 7, 7]
    state = ps.load("scene.run/checkpoint.npz")["state"]
    assert len(state.r) == 8 and len(state.bonds.pairs) == 8 * 7 / 2


@pytest.mark.slow
def test_a_run_that_kept_no_accounts_goes_on_with_its_frames():
    text = "[run]\nsteps = 300\n" + SLOPE[: SLOPE.index("[[stages]]")]
    assert run(text, "--steps", "102", "--every", "51") == 0
    text += "[[meters]]\npoint = [0, 0.2]\nnormal = [0, 1]"
    assert run(text, "--resume", "--steps", "204") == 0 and run(text, "--resume", "--steps", "306") == 0
    assert ps.load("scene.run").clock.steps.tolist() == list(range(51, 307, 51))


@pytest.mark.slow
def test_a_pour_that_falls_short_says_by_how_much(capsys):
    text = "[run]\nsteps = 300\n" + SLOPE[: SLOPE.index("[[stages]]")] + SOURCE.replace("= 7", "= 3000")
    assert run(text) == 0
    count = int(ps.load("scene.run/checkpoint.npz")["state"].active.sum()) - 1
    assert f"short by {3000 - count:,} grains, or {0.01 * (3000 - count):.4g} kg" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_ends_before_a_total_says_by_how_much(capsys):
    text = "[run]\nsteps = 300\n" + SLOPE[: SLOPE.index("[[stages]]")] + SOURCE + "mass_rate = 1"
    assert run(text) == 0
    assert "delivered 3 grains, 0.03 kg: 4 short of its total of 7" in capsys.readouterr().out


MISTAKES = [
    ("walls.floor.", "walls.flor.", "line 40: there is no 'flor' among the walls; did you mean floor?"),
    (
        "walls.floor.",
        "floor.",
        "line 40: a stage names the table that it changes; write walls.floor for floor",
    ),
    ("walls.floor.", "walls.", "line 40: say which of the walls changes"),
    ("walls.floor.", "sinks.0.", "the scene has none. Describe it before the stages"),
    ("floor.active", "floor.activ", "line 40: [[walls]] has no key 'activ'; did you mean active?"),
    ("law.friction", "friction", "line 34: a stage names the table that it changes; write law.friction"),
    ("friction = 0.6", "friction = -1", "line 34: law.friction is -1 but must be zero or more"),
    ("time = 0.0317", "", "line 33: this stage has no end; add `time = ...`"),
    ('"floor"', "3", "line 17: name is 3 but must be a word in quotes"),
    ('"feed"', '"floor"', "line 51: an earlier table is called 'floor' too"),
    ("total = 7", "", "line 50: [[sources]] needs `mass_rate = ...`"),
    ("total = 7", "count = 7", "line 56: count is how many come each time"),
    ("total = 7", "mass_rate = -2", "line 56: sources[0].mass_rate is -2 but must be zero or more"),
    ("total = 7", 'mass_rate = "2 kg/s"', "line 56: mass_rate is '2 kg/s' but must be a number"),
    ("rad = 0.02", "radius = 0.02", "line 54: radius is a cylinder's, which needs a `point` too"),
    ("total = 7", "total = 7\nscale = 2", "line 57: the region is a box, which has no scale"),
]
LATE_MISTAKES = [
    ('"rest"', '"rset"', "line 29: until cannot be 'rset'; did you mean rest?"),
    ("energy > 0.05", "energy = 0.05", "line 42: until is 'kinetic_energy = 0.05' but must be a column"),
    ("kinetic_energy", "kinetic", "line 42: no measure has a column 'kinetic'; did you mean kinetic_energy?"),
    (
        "total = 7",
        "mass_rate = 1",
        "line 29: this stage waits for the sources to finish, but sources[0] never",
    ),
    ('name = "drop"', "fields.heat = 1", "line 38: this stage cannot go on from the first"),
]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    MISTAKES + [pytest.param(*case, marks=pytest.mark.slow) for case in LATE_MISTAKES],
    ids=[case[2] for case in MISTAKES + LATE_MISTAKES],
)
def test_a_mistake_gets_its_line_and_a_cure(old, new, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        load((SLOPE + SOURCE).replace(old, new, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "walls = {floor = {active = false}}",
        'walls."0".active = false',
        "[stages.walls.floor]\nactive = false",
        '[[stages.walls]]\nname = "floor"\nactive = false',
    ],
)
def test_a_change_may_be_spelt_in_any_of_tomls_ways(change):
    scene = load(
        SLOPE[: SLOPE.index("[[stages]]")] + f"[[stages]]\nsteps = 1\n[[stages]]\nsteps = 1\n{change}"
    )
    assert not scene.stages[1].system.walls[0].active


@pytest.mark.slow
def test_regions_and_templates_are_read_from_their_keys():
    pathlib.Path("rod.csv").write_text("x,y,radius\n0,0,0.01\n0.01,0,0.02\n")
    flows = """
[[sources]]
point = [0.2, 0.8]
radius = 0.1
template = "rod.csv"
density = 1
total = 2
[[sources]]
vertices = [[0, 1], [1, 1]]
faces = [[0, 1]]
rad = 0.01
mass = 0.5
mass_rate = 10
[[sinks]]
point = [0, 0.1]
normal = [0, 1]
[[meters]]
point = [0.5, 0.2]
normal = [0, -1]
radius = 0.1
"""
    scene = load("[run]\ntime = 2\n" + SLOPE[: SLOPE.index("[[stages]]")] + flows)
    (rods, line), (sink,), (meter,) = scene.system.sources, scene.system.sinks, scene.system.meters
    kinds = particles.Cylinder, particles.Mesh, particles.Plane, particles.Cylinder
    assert tuple(type(flow.region) for flow in (rods, line, sink, meter)) == kinds
    np.testing.assert_allclose(rods.template, [[0, 0, 0.01], [0.01, 0, 0.02]], rtol=1e-6)
    assert 1 + 2 * 2 + 40 <= len(scene.state.r) <= 1 + 2 * 2 + 46


def test_an_example_is_copied_but_replaces_nothing(capsys):
    assert main(["example"]) == 0 and "hopper      Fill a conical hopper" in capsys.readouterr().out
    assert main(["example", "belt"]) == 0 and pathlib.Path("chute.obj").exists()
    pathlib.Path("belt.toml").write_text("mine")
    assert main(["example", "belt"]) == 1 and pathlib.Path("belt.toml").read_text() == "mine"
    assert main(["example", "hoper"]) == 1 and "did you mean hopper?" in capsys.readouterr().err

"""Files and run folders that earlier releases wrote."""

import functools
import inspect
import pathlib
import shutil
import subprocess
import sys

import jax
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles, rigid
from pallas_sim.saving import format_1, names
from tests.saving import more_samples, samples, solver_samples
from tests.saving.same import assert_same
from tests.saving.samples import STEPS, motion, step_of

HERE = pathlib.Path(__file__).parent
VERSIONS = [1, 2]
SAMPLES = samples.SAMPLES | more_samples.SAMPLES
# Contacts at the seams of a height field have been corrected since these were saved.
ON_HEIGHT_FIELDS = ("mechanism", "everything")
# The migration reads these by itself.
MIGRATED = format_1.ROBOT_TABLES | {"rigid.System", "particles.Neighbors"}
MIGRATED |= {f"particles.{x}" for x in ("Anchor", "FaceLinks", "FaceList", "Frame", "Large", "Links")}

each_version = pytest.mark.parametrize("version", VERSIONS)


@functools.cache
def saved(version):
    more = ps.load(HERE / f"version_{version}_more.npz", like=[more_samples.drag])
    return ps.load(HERE / f"version_{version}.npz") | more


def quick(cases, *chosen):
    return [x if x in chosen else pytest.param(x, marks=pytest.mark.slow) for x in cases]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())  # float32


@each_version
@pytest.mark.parametrize("name", quick([x for x in SAMPLES if x not in ON_HEIGHT_FIELDS], "gas", "robots"))
def test_a_file_steps_on_as_it_did_then(version, name):
    state, system, expected = saved(version)[name]
    final = step_of(state)(state, system, STEPS)
    ps.check(final)
    assert_close(motion(final), expected)


@pytest.mark.slow
@each_version
def test_a_file_of_a_robot_on_a_height_field_steps_on_as_in_mujoco(version):
    state, system, _ = saved(version)["mechanism"]
    model = mujoco.MjModel.from_xml_string(samples.MECHANISM)
    data = rigid.to_mujoco(state, model)
    mujoco.mj_step(model, data, STEPS)
    assert_close(rigid.step(state, system, STEPS).qvel, data.qvel)


@pytest.mark.slow
@each_version
def test_a_saved_system_moves_a_robot_as_its_model_does_today(version):
    state, system, _ = saved(version)["everything"]
    assert_close(*(rigid.step(state, x, STEPS).qvel for x in (system, more_samples.everything()[1])))


@functools.cache
def solvers():
    return ps.load(HERE / "version_2_solvers.npz", like=[solver_samples.viscous])


@pytest.mark.parametrize("name", quick(solver_samples.SAMPLES, "flows", "in_ground"))
def test_a_file_of_another_solver_steps_on_as_it_did_then(name):
    state, system, expected = solvers()[name]
    final = solver_samples.step_of(state)(state, system, STEPS)
    ps.check(final)
    assert_close(solver_samples.motion(final), expected)


def test_a_policy_a_plan_and_a_list_of_neighbours_open():
    policy, _, actions = solvers()["policy"]
    near, points = solvers()["neighbors"]
    assert_close(policy(points), actions)
    np.testing.assert_array_equal(near.update(points).count, near.count)
    np.testing.assert_array_equal(solvers()["plan"].qpos[-1], [0.5, 0.5])


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", solver_samples.RUNS)
def test_a_stopped_run_of_another_solver_goes_on(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(HERE / "version_2_solver_runs.zip")
    solver_samples.RUNS[name](name, 40, True)
    assert_close(solver_samples.motion(ps.load(name)), ps.load(f"{name}.npz"))


@each_version
def test_every_state_opens_and_shows(version):
    for name in SAMPLES:
        state, system, _ = saved(version)[name]
        assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves((state, system)))
        if isinstance(state, particles.State):
            assert "iframe" in ps.show(state, system)._repr_html_()


@each_version
def test_what_was_opened_can_be_saved_again(version, tmp_path):
    ps.save(tmp_path / "again.npz", saved(version))
    assert_same(ps.load(tmp_path / "again.npz", like=[more_samples.drag]), saved(version))


@each_version
def test_a_robot_gets_the_tables_that_its_model_gives_today(version):
    system = saved(version)["everything"][1]
    fresh = more_samples.everything()[1]
    assert system.topology == fresh.topology
    jax.tree.map(np.testing.assert_array_equal, system._appearance, fresh._appearance)
    assert system.body_mass.shape == (2, system.nbody)


def test_a_robot_opens_without_mujoco():
    script = """
import sys
sys.modules["mujoco"] = None
import pallas_sim as ps
for path in sys.argv[1:]:
    assert ps.load(path)["mechanism"][1].topology.hulls is not None"""
    files = [HERE / f"version_{version}.npz" for version in VERSIONS]
    subprocess.run([sys.executable, "-c", script, *files], check=True, cwd=HERE.parents[1])


def test_a_type_is_found_in_a_module_that_the_process_has_not_imported():
    """A continuum's state holds the poses of its walls."""
    script = "from pallas_sim.saving import names; assert names.find('geometry.Pose')"
    subprocess.run([sys.executable, "-c", script], check=True, cwd=HERE.parents[1])


@each_version
def test_results_and_batches_open(version):
    found = saved(version)
    assert_same(jax.tree.map(lambda x: x[1], found["worlds"].neighbors), found["later"].neighbors)
    assert not any(np.any(x) for x in jax.tree.leaves(found["zeros"]))
    assert found["contacts"].count > 0
    np.testing.assert_array_equal(found["episodes"].obs, found["episodes"].state.qpos)
    np.testing.assert_allclose(found["data"].qacc, 0, atol=1e-4)  # it hangs at rest
    hanging = rigid.make_state(rigid.load("cartpole"), 3, "hanging")
    assert_same(ps.unpack(found["packed"]), hanging)


@each_version
@pytest.mark.filterwarnings("error::UserWarning")  # such as that the system has changed
@pytest.mark.parametrize("name", quick(more_samples.RUNS, "states", "robot_states", "urdf"))
def test_a_run_that_was_killed_goes_on(version, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(HERE / f"version_{version}_runs.zip")
    expected = ps.load(f"{name}.npz")
    before = ps.load(name)
    np.testing.assert_array_equal(more_samples.speeds(before), expected[:3])

    more_samples.RUNS[name](name, 40, True)
    after = ps.load(name)
    assert_close(more_samples.speeds(after), expected)
    assert_same(*(jax.tree.map(lambda x: np.array(x[:2]), frames) for frames in (after, before)))
    assert ps.load(f"{name}/checkpoint.npz")["step"] == 40


@each_version
def test_every_type_and_field_is_still_understood(version):
    """Also those that the files have no example of. A field that was added since needs a default."""
    for line in (HERE / f"version_{version}_types.txt").read_text(encoding="utf-8").splitlines():
        name, *then = line.split()
        if version == 1 and name in MIGRATED:
            continue
        fields = {names.FORMER_FIELDS.get((name, field), field) for field in then} - {None}
        kind = names.find(names.FORMER_TYPES.get(name, name), fields)
        assert kind is not None, f"{name} is gone; add it to FORMER_TYPES"
        try:
            inspect.signature(kind).bind(**dict.fromkeys(fields))
        except TypeError as error:
            pytest.fail(f"{name} no longer takes its saved fields: {error}")

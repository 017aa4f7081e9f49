"""Rollouts, files and pictures; and what bad input is told."""

import ast
import pathlib

import jax
import meshio
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import mpm, particles
from tests.mpm.scenes import RUBBER, SAND, assert_same, block, floor, run


def test_a_run_is_recorded_saved_resumed_drawn_and_written(tmp_path):
    state, system = block(SAND, [floor()], wall_friction=0.3)
    final, frames = ps.rollout(mpm.step, state, system, 100, 50, output=tmp_path / "run")
    direct = run(state, system, 100)
    assert_same(final, direct)
    ps.save(tmp_path / "half.npz", (run(state, system, 50), system))
    assert_same(run(*ps.load(tmp_path / "half.npz"), 50), direct)
    ps.show(frames, system, tmp_path / "run.png", size=(64, 48))
    assert (tmp_path / "run.png").stat().st_size
    mpm.write(tmp_path / "run.pvd", frames, system)
    written = meshio.read(tmp_path / "run_frames" / "grains_000001_step100.vtu")
    np.testing.assert_allclose(written.points[:, :2], final.r, rtol=1e-6)
    np.testing.assert_allclose(written.point_data["stress_xy"], mpm.stress(final, system)[:, 0, 1], rtol=1e-6)
    with pytest.raises(ValueError, match="is a frame"):
        mpm.step(jax.tree.map(lambda x: x[0], frames), system)


@pytest.mark.slow
def test_a_moving_mesh_is_drawn_and_written_where_it_is(tmp_path):
    lid = particles.Mesh([[0, 0.1], [0.1, 0.1]], [[0, 1]], velocity=[0, 1.0])
    state, system = block(lambda point: 1e4 * point.H, [floor(), lid])
    final = run(state, system, 100)
    ps.save(tmp_path / "run.npz", (final, system))
    final, system = ps.load(tmp_path / "run.npz", like=system)
    ps.show(final, system, tmp_path / "run.html")
    mpm.write(tmp_path / "run.pvd", final, system)
    np.testing.assert_allclose(
        meshio.read(tmp_path / "run_frames" / "mesh1_000000_step100.vtu").points[:, 1], 0.12
    )
    mpm.write(tmp_path / "open.pvd", final, system.replace(walls=[floor(), lid.replace(active=False)]))
    assert "mesh" not in (tmp_path / "open.pvd").read_text()


SYSTEM = {"dt": 1e-4, "box_anchor": [0, 0], "box_length": [1, 1], "cell": 0.1, "material": RUBBER}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dt": 0}, "dt is 0 but must be positive"),
        ({"cell": [0.1, 0.2]}, "cell has shape"),
        ({"box_length": [1]}, "2 or 3 axes"),
        ({"gravity": -9.81}, "gravity has shape"),
        ({"material": mpm.Elastic(1e6, 0.5)}, "material.poisson is 0.5"),
        ({"material": [RUBBER, mpm.Sand(1e6, 0.3, -1)]}, r"material\[1\].friction_angle is -1"),
        ({"material": mpm.MuI(1e6, 0.3, 1e-3, 2500, 0.7)}, "limit_friction - material.static_friction"),
        ({"material": mpm.Sand}, "give mpm.Elastic"),
        ({"material": particles.Hooke(kn=1.0)}, "give mpm.Elastic"),
        ({"walls": [floor(3)]}, r"walls\[0\].* has shape"),
        ({"walls": [floor()], "sticky": [True, False]}, "one for all walls, or one for each"),
        ({"walls": [floor(mass=1.0)]}, "only grains can act on"),
        ({"periodic": True}, "one axis must be open"),
        ({"periodic": [True, False], "cell": 0.3}, "whole number"),
    ],
)
def test_a_bad_system_is_refused(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mpm.make_system(**SYSTEM | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": [[0.5, 0.5, 0.5]]}, r"must be \(n, 2\)"),
        ({"r": [[0.5, 1.5]]}, "outside the grid"),
        ({"r": [[0.5, np.nan]]}, "must be finite"),
        ({"volume": [1e-3, 1e-3]}, "one for each of the 1 particles"),
        ({"density": 0}, "density.* must be positive"),
        ({"material": 1}, "from 0 to 0"),
    ],
)
def test_a_bad_state_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        mpm.make_state(
            mpm.make_system(**SYSTEM), **{"r": [[0.5, 0.5]], "volume": 1e-3, "density": 1e3} | changes
        )


def test_doubtful_starts_are_warned_of():
    _, system = block(SAND, [floor()])
    with pytest.warns(UserWarning, match="1 particles are inside a solid wall"):
        mpm.make_state(system, [[0, 0.01], [0, -0.01]], 1e-5, 1e3)
    with pytest.warns(UserWarning, match="will fall apart"):
        mpm.make_state(system, [[0, 0.01], [0, 0.03]], 1e-3, 1e3)
    assert mpm.fill(system, [0, -0.02], [0.02, 0.02])[0].shape == (16, 2)


@pytest.mark.slow
def test_the_advised_step_of_a_viscous_function_does_not_depend_on_the_present_one():
    state, system = block(lambda point: 1e5 * (point.H + point.H.T) + 20 * (point.L + point.L.T), dt=1e-9)
    short, long = (mpm.suggest_dt(state, system.replace(dt=dt)) for dt in (1e-9, 1.0))
    np.testing.assert_allclose(short, long, rtol=0.02)


def test_a_state_of_one_material_is_refused_by_a_system_of_several():
    state, system = block(SAND, [floor()])
    with pytest.raises(ValueError, match="does not say which"):
        mpm.step(state, system.replace(material=[SAND, SAND]))


def test_a_function_that_returns_no_stress_is_refused():
    with pytest.raises(ValueError, match=r"must return the stress, \(2, 2\)"):
        block(lambda point: point.density)


def test_it_is_built_from_the_public_kernels_and_toolkit():
    """Beside those it takes only walls and their arithmetic, checks of input, and the writing of files."""
    public, shared = {*ps.__all__, "on_host"}, ("geometry", "toolkit", "mpm", "checks", "io", "files")
    for file in pathlib.Path(mpm.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("pallas_sim"):
                for alias in node.names:
                    part = f"{node.module}.{alias.name}".split(".")[1]
                    assert part in shared or alias.name in public, (file.name, alias.name)

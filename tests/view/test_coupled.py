"""A robot and its medium in one picture. The states take no step, which would be slow to compile."""

import av
import jax
import mujoco
import numpy as np
import pytest
from PIL import Image

import pallas_sim as ps
from pallas_sim import cli, coupling, mpm, particles, rigid
from pallas_sim.view import api
from tests.view.scenes import ROOM, drawn, is_red

BED = 0.04 * (np.indices((12, 8, 3)).reshape(3, -1).T + 0.5) + [-0.24, -0.16, 0.2]
FLOOR = [particles.Plane([0, 0, 0.2], [0, 0, 1])]


@pytest.fixture(scope="module")
def robot():
    return rigid.load(mujoco.MjModel.from_xml_string(ROOM))


def grains():
    system = particles.make_system(
        1e-3, [-0.3, -0.2, 0.2], [0.6, 0.4, 0.4], particles.Hooke(kn=1.0), False, walls=FLOOR
    )
    return particles.make_state(system, BED, 0.02, 1.0), system


def continuum():
    box = {"box_anchor": [-0.4, -0.4, 0], "box_length": [0.8, 0.8, 0.8], "cell": 0.08}
    system = mpm.make_system(dt=1e-3, **box, material=mpm.Elastic(young=1e3, poisson=0.3), walls=FLOOR)
    return mpm.make_state(system, r=BED, volume=0.04**3, density=1000), system


def joined(robot, medium, medium_system, envs=None):
    state = rigid.make_state(robot, envs)
    if envs:
        medium = jax.tree.map(lambda x: np.stack([x] * envs), medium)
    return coupling.State(state, medium, state.xfrc_applied), coupling.System(robot, medium_system)


def is_sand(image):
    red, green, blue = image.T
    return ((red > green + 5) & (green > blue + 20)).T


@pytest.mark.parametrize("medium", [grains, continuum])
def test_a_robot_is_seen_above_its_sand(robot, medium):
    image = drawn(*joined(robot, *medium()), angles=(70, 10))
    assert is_red(image).mean() > 0.05 and is_sand(image).mean() > 0.05
    assert np.nonzero(is_red(image))[0].mean() < np.nonzero(is_sand(image))[0].mean()


def test_each_robot_of_a_batch_has_its_own_bed_on_one_scale_of_colours(robot):
    state, system = joined(robot, *grains(), envs=3)
    state = state.replace(medium=jax.tree.map(np.array, state.medium))
    state.medium.r[2, :, 2] += 0.1
    scene = ps.show(state, system, envs=[0, 2], color="z")._scene
    first, second = (part.poses[0, :, 3] for part in scene.parts if part.name == "cart")
    beds = scene.spheres.r[0].reshape(2, -1, 3)
    np.testing.assert_allclose(
        beds[1] - beds[0], np.tile(second - first + [0, 0, 0.1], (len(BED), 1)), atol=1e-5
    )
    np.testing.assert_allclose([scene.legend.low, scene.legend.high], [0.22, 0.4], rtol=1e-5)


def test_resistive_ground_covers_what_has_sunk(robot):
    """The cart reaches from 0.4 to 0.6, and a step up to 0.7 hides the part of it that has x above 0."""
    hill = coupling.RFT(1e6, 0.5, height=np.array([[0.1, 0.1, 0.7]] * 2), size=(0.007, 0.05))
    grounds = [coupling.RFT(1e6, 0.5, height=0.1), coupling.RFT(1e6, 0.5, height=0.7), hill]
    images = [drawn(*joined(robot, None, x), angles=(-90, 90)) for x in grounds]
    whole, none, half = (is_red(image).sum() for image in images)
    assert whole > 1000 and none == 0 and is_sand(images[1]).all()
    np.testing.assert_allclose(half / whole, 0.52, atol=0.03)


def test_each_robot_stands_on_its_own_level(robot):
    scene = ps.show(*joined(robot, None, coupling.RFT(1e6, 0.5, height=np.array([0.1, 0.3])), envs=2))._scene
    levels = [part.mesh.vertices[:, 2].mean() for part in scene.parts if part.name == "soil"]
    np.testing.assert_allclose(levels, [0.1, 0.3])


def test_the_command_films_a_saved_run(robot, tmp_path, monkeypatch):
    monkeypatch.setattr(api, "_FRAMES", 2)
    state, system = joined(robot, *grains())
    state = state.replace(robot=state.robot._frame(), medium=state.medium._frame())
    frames = jax.tree.map(lambda x: np.stack([x] * 5), state)
    frames.robot.time[:], frames.robot.qpos[:, 0] = np.arange(5) / 20, np.arange(5) / 20
    ps.save(tmp_path / "a.npz", (frames, system))
    show = ["show", str(tmp_path / "a.npz"), "--size", "96", "64", "-o"]
    assert cli.main([*show, str(tmp_path / "a.mp4"), "--camera", "fixed", "--zoom", "1.2"]) == 0
    with av.open(tmp_path / "a.mp4") as film:
        assert film.streams.video[0].average_rate == 20
        images = [frame.to_ndarray(format="rgb24").astype(int) for frame in film.decode(video=0)]
    assert len(images) == 5 and all(is_sand(image).any() for image in images)
    assert (np.diff([np.nonzero(is_red(image))[1].mean() for image in images]) < 0).all()
    assert cli.main([*show, str(tmp_path / "a.png"), "--target", "0.2,0,0.5", "--angles", "90", "0"]) == 0
    columns = np.nonzero(is_red(np.asarray(Image.open(tmp_path / "a.png"), int)))[1]
    assert abs(columns.mean() - 47.5) < 1


def test_a_coupled_state_needs_its_system(robot):
    state, _ = joined(robot, None, coupling.RFT(1e6, 0.5))
    with pytest.raises(TypeError, match=r"ps.show\(state.robot, system.robot\)"):
        ps.show(state, robot)

"""What the renderer draws, against geometry, closed forms and MuJoCo's rays."""

import sys

import av
import mujoco
import numpy as np
import pytest
from PIL import Image

import pallas_sim as ps
from pallas_sim import rigid
from pallas_sim.view import api, meshes, studio
from pallas_sim.view.picture import FINE, pictures
from pallas_sim.view.scene import STILL, Camera, Mesh, Part, Scene, Spheres
from tests.view.scenes import ROOM, drawn, is_red, share_of

RED, BLUE = [1, 0, 0], [0, 0, 1]
PAPER = [251, 250, 247]

# Looks along +y at the square from -2 to 2 in x and z, with 25 pixels per unit.
FRONT = Camera(np.array([[[1, 0, 0, 0], [0, 0, -1, -20], [0, 1, 0, 0.0]]]), 4.0, is_orthographic=True)
ABOVE = Camera(np.array([[[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 20.0]]]), 4.0, is_orthographic=True)


def pixels(r=(), rad=(), colours=(), parts=(), camera=FRONT):
    r, palette = np.reshape(r, (1, -1, 3)), np.reshape(colours, (-1, 3))
    spheres = Spheres(r, np.array([rad]), np.arange(len(rad))[None], palette)
    scene = Scene(
        [""], np.array([[-2.0] * 3, [2] * 3]), (0, 0), tuple(parts), spheres, cameras=(camera,), camera=0
    )
    return np.asarray(next(pictures(scene, [0], (100, 100), FINE)), int)


def covered(image):
    """The share of each pixel that a red thing covers: it sends back little blue."""
    return np.clip((PAPER[2] - image[..., 2]) / (PAPER[2] - 20), 0, 1)


@pytest.fixture(scope="module")
def room():
    model = mujoco.MjModel.from_xml_string(ROOM)
    return model, rigid.load(model)


def test_a_sphere_is_a_disc_at_its_place_with_a_smooth_rim():
    cover = covered(pixels([[0.8, 0, 0.4]], [1], [RED]))
    rows, columns = np.nonzero(cover > 0.45)
    np.testing.assert_allclose(len(rows), np.pi * 25**2, rtol=0.01)  # the rim is whole pixels
    np.testing.assert_allclose([columns.mean() + 0.5, rows.mean() + 0.5], [70, 40], atol=0.1)
    assert np.sum((cover > 0.1) & (cover < 0.55)) > 50  # of the 200 pixels that the rim crosses


def test_the_nearer_surface_wins():
    """The blue sphere's centre is nearer at first, but its surface is inside the red one."""
    for y, seen in ((-0.5, 0), (-0.9, 2)):
        assert pixels([[0, 0, 0], [0, y, 0]], [1, 0.3], [RED, BLUE])[50, 50].argmax() == seen


def test_a_sloping_triangle_cuts_through_a_sphere():
    slope = Mesh(np.array([[-9.0, -9, -9], [9, 9, -9], [0, 0, 9]]), np.array([[0, 1, 2]]))
    image = pixels([[0, 0, 0]], [1], [RED], [Part(slope, STILL, (*BLUE, 1))])
    red = np.flatnonzero(image[50, :, 0] > image[50, :, 2])
    assert (red[0], red[-1]) == (round(50 - 25 / np.sqrt(2)), 74)


def test_a_ball_of_triangles_is_shaded_as_a_sphere():
    exact = pixels([[0, 0, 0]], [1], [RED])
    faceted = pixels(parts=[Part(meshes.capsule(1, 0), STILL, (*RED, 1))])
    assert np.abs(exact - faceted)[35:65, 35:65, 0].mean() < 3


def test_a_shadow_lies_where_the_sun_casts_it_and_has_no_noise():
    floor = Part(
        meshes.sheet(np.array([-9.0, 9]), np.array([-9.0, 9])), STILL, (0.8, 0.8, 0.8, 1), backdrop=True
    )
    sun = np.array([0.55, 0, 1.25])  # for a camera that looks down
    grey = pixels([5 * sun], [1.2], [RED], [floor], ABOVE)[..., 1]
    assert np.ptp(grey[42:58, 42:58]) == 0 and np.ptp(grey[:5, -10:]) == 0
    assert grey[50, 50] < 0.85 * grey[0, -1]
    edge = grey[50:, 50] ** 2.2  # the light across the shadow, which is as wide as the ball
    assert abs(np.sum(edge < (edge[0] + edge[-1]) / 2) - 30) <= 1
    assert np.diff(grey[50:, 50]).min() >= -1 and np.diff(edge).max() < 0.2 * np.ptp(edge)


def test_a_container_and_glass_let_the_grains_be_seen():
    box = meshes.box(np.array([[-1.6] * 3, [1.6] * 3]))
    solid, glass = Part(box, STILL, (*BLUE, 1)), Part(box, STILL, (*BLUE, 0.2))
    container = Part(meshes.inside_out(box), STILL, (*BLUE, 1), backdrop=True)
    images = [pixels([[0, 0, 0]], [1], [RED], [part]) for part in (solid, glass, container)]
    assert [image[50, 50].argmax() for image in images] == [2, 0, 0]
    assert [(image != PAPER).any(2).sum() for image in images] == [80**2] * 3


def test_one_kernel_draws_any_size_of_scene_and_of_picture_anywhere(tmp_path):
    studio.tile.clear_cache()  # earlier tests may have drawn with other settings of JAX
    r = np.random.default_rng(0).uniform(0, 0.1, (3000, 3))
    near, far = (drawn({"r": r + shift, "rad": 2e-3}, color=r[:, 0]) for shift in (0, 1e6))
    assert np.abs(near - far).mean() < 0.5
    ps.show({"r": r[:7, :2], "rad": 0.01}, None, tmp_path / "a.png", size=(250, 130))
    assert studio.tile._cache_size() == 1


@pytest.mark.parametrize("camera", ["fixed", 2])
def test_a_models_camera_sees_what_mujocos_rays_meet(room, camera):
    model, system = room
    data, number = mujoco.MjData(model), model.camera(camera).id
    data.qpos[0] = 0.2
    mujoco.mj_forward(model, data)
    geom, met = np.zeros(1, np.int32), np.zeros((64, 96), bool)
    focal = 32 / np.tan(np.radians(model.cam_fovy[number]) / 2)
    for line, column in np.ndindex(met.shape):
        way = data.cam_xmat[number].reshape(3, 3) @ [column - 47.5, 31.5 - line, -focal]
        mujoco.mj_ray(model, data, data.cam_xpos[number], way, None, 1, -1, geom)
        met[line, column] = geom[0] == model.geom("cart").id
    red = is_red(drawn(data.qpos, system, camera=camera))
    assert met.sum() > 150 and np.sum(red != met) < 0.15 * met.sum()  # its rim is partly covered


def test_textures_and_the_sky_are_drawn(room):
    plan = drawn(np.zeros(1), room[1], camera="plan")
    assert plan[32, 2].argmax() == 1  # beyond the floor
    quarters = plan[[16, 16, 48, 48], [32, 64, 32, 64]]
    assert (quarters[:, 2] > quarters[:, 0] + 100).tolist() == [True, False, False, True]


def test_the_free_camera_frames_what_moves_even_behind_a_wall(room):
    near, far = (is_red(drawn(np.zeros(1), room[1], zoom=zoom)) for zoom in (1, 0.5))
    assert near.mean() > 0.25 and not near[[0, -1]].any() and not near[:, [0, -1]].any()
    np.testing.assert_allclose(far.sum() / near.sum(), 0.25, rtol=0.1)


def test_the_free_camera_goes_round_what_is_in_the_way():
    """The cupboard stands where the camera would look from."""
    spec = mujoco.MjSpec.from_string(ROOM)
    spec.geom("wall").size, spec.geom("wall").pos = [0.15, 0.1, 0.5], [0.25, -0.43, 0.5]
    azimuth, _ = ps.show(np.zeros(1), rigid.load(spec.compile()))._scene.angles
    assert abs(azimuth + 60) >= 30


@pytest.mark.parametrize(("counts", "frame"), [([40, 30, 10, 1], 1), ([40, 30, 10, 2], 3), ([0] * 4, 3)])
def test_the_picture_of_an_emptied_hopper_still_has_grains(tmp_path, counts, frame):
    r = np.random.default_rng(0).random((4, 40, 3))
    frames = {"r": r, "rad": 0.1, "active": np.arange(40) < np.array(counts)[:, None]}
    view = ps.show(frames, None, tmp_path / "a.png", size=(96, 64))
    np.testing.assert_array_equal(
        Image.open(tmp_path / "a.png"), next(pictures(view._scene, [frame], (96, 64), FINE))
    )


def test_a_png_leaves_no_room_for_earlier_frames(room, tmp_path):
    for name, path in (("moved", [[-0.2], [0.2]]), ("stood", [[0.2], [0.2]])):
        ps.show(np.array(path), room[1], tmp_path / f"{name}.png", size=(96, 64))
    moved, stood = (is_red(np.asarray(Image.open(tmp_path / f"{x}.png"), int)) for x in ("moved", "stood"))
    assert stood.mean() > 0.25 and np.mean(moved != stood) < 0.01


def test_a_target_is_in_the_middle(room):
    path = np.array([[0.0], [0.3]])
    for target in ("cart", (0.3, 0, 0.5)):
        lines, columns = np.nonzero(is_red(drawn(path, room[1], target=target, angles=(90, 0))))
        np.testing.assert_allclose([lines.mean(), columns.mean()], [31.5, 47.5], atol=0.6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"camera": "side"}, "the model's cameras are 'fixed', 'plan', 'chase'"),
        ({"camera": 3}, "the model's cameras are"),
        ({"camera": 0, "angles": (0, 0)}, "for the free camera"),
        ({"target": "kart"}, "the model's bodies are world, cart"),
        ({"target": (0, 0)}, "a point of 3 numbers"),
        ({"target": (0, 0, np.nan)}, "must be a point"),
        ({"zoom": 0}, "zoom is 0"),
        ({"fps": "fast"}, "frames per second"),
    ],
)
def test_a_bad_camera_is_named(room, options, message):
    with pytest.raises(ValueError, match=message):
        ps.show(np.zeros(1), room[1], **options)


def test_an_mp4_has_every_frame_though_few_fit_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(api, "_FRAMES", 4)
    x = np.linspace(-1, 1, 11)
    frames = {"r": x[:, None, None] * [1, 0], "rad": 0.5}
    options = {"color": "x", "cmap": "bwr", "limits": (-3, -2), "size": (201, 120), "fps": 12.5}
    view = ps.show(frames, None, tmp_path / "a.mp4", **options)
    assert "11 frames" in repr(view) and view._repr_html_().startswith("<video")
    with av.open(tmp_path / "a.mp4") as film:
        assert film.streams.video[0].average_rate == 12.5
        images = [frame.to_ndarray(format="rgb24").astype(int) for frame in film.decode(video=0)]
    assert images[0].shape == (120, 202, 3) and np.abs(images[0][2, 2] - PAPER).max() <= 3
    places = np.array([np.nonzero(is_red(image[:66]))[1].mean() for image in images])
    np.testing.assert_allclose(places, np.linspace(places[0], places[-1], 11), atol=1)
    assert places[-1] - places[0] > 60
    with Image.open(ps.show(frames, None, tmp_path / "a.png", **options)._path) as still:
        assert abs(share_of(still, 0) - share_of(Image.fromarray(images[-1].astype(np.uint8)), 0)) < 0.03


def test_an_mp4_without_its_library_names_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"pip install 'pallas-sim\[video\]'"):
        ps.show({"r": np.zeros((1, 3)), "rad": 1}, None, tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("mesh", "volume"),
    [
        (meshes.box(np.array([[0, 0, 0], [1, 2, 3]])), 6),
        (meshes.cylinder(1, 2), 4 * np.pi),
        (meshes.capsule(1, 2), 16 / 3 * np.pi),
        (meshes.coarsened(meshes.capsule(1, 0), 20), 4 / 3 * np.pi),
    ],
)
def test_meshes_are_closed_and_face_outwards(mesh, volume):
    enclosed = np.linalg.det(mesh.vertices[mesh.faces] + 5).sum() / 6
    np.testing.assert_allclose(enclosed, volume, rtol=0.03)  # facets cut the curves short


def test_doors_and_what_blew_up_are_left_out_of_the_frame():
    model = mujoco.MjModel.from_xml_string("""<mujoco><worldbody>
        <body><joint name="arm" type="slide"/><geom size="0.1"/></body>
        <body pos="0 0 -9"><joint name="door"/><geom type="box" size="1 0.1 0.1"/></body>
        </worldbody><actuator><motor joint="arm"/></actuator></mujoco>""")
    system = rigid.load(model)
    for qpos, heights in (([0, 0], [-0.1, 0.1]), ([0, 1], [-9.1, 0.1]), ([np.nan, 0], [-0.1, 0.1])):
        bounds = ps.show(np.array([[0, 0], qpos], float), system)._scene.bounds
        np.testing.assert_allclose(bounds[:, 2], heights, atol=1e-5)
    bounds = ps.show(np.array([[500, 0], [np.nan, 0]]), system)._scene.bounds
    np.testing.assert_allclose(bounds[:, 2], [499.9, 500.1], atol=1e-3)

import subprocess
import sys
import types

import jax
import mujoco
import numpy as np
import pytest
from PIL import Image

import pallas_sim as ps
from pallas_sim import particles, rigid
from pallas_sim.rigid.queries.paths.plan import Plan
from pallas_sim.view import api
from pallas_sim.view.scene import at
from tests.view.scenes import ODD_NAME, grain_system, robot_model, share_of

R = np.array([[[2.0, 5, 1], [5, 5, 1], [8, 5, 1]]]) + np.arange(4)[:, None, None] * [0, 0, 2]
FRAMES = {"r": R, "rad": np.ones((4, 3)), "v": R * [1, 0, 0], "heat": np.tile([3, 1, 2], (4, 1))}


def vertices(part, frame=0):
    pose = at(part.poses, frame)
    return part.mesh.vertices @ pose[:, :3].T + pose[:, 3]


@pytest.mark.parametrize(
    ("color", "shades"),
    [
        (None, [0, 128, 255]),
        ("x", [0, 128, 255]),
        ("heat", [255, 0, 128]),
        (np.array([True, False, True]), [255, 0, 255]),
        (np.array([np.nan, 1, 2]), [0, 0, 255]),
        (lambda frame: frame["v"] - 8, [255, 67, 0]),
    ],
)
def test_grains_are_coloured_by_any_field(color, shades):
    np.testing.assert_allclose(ps.show(FRAMES, color=color)._scene.spheres.shade, [shades], atol=1)


def test_options_as_people_type_them():
    scene = ps.show(FRAMES | {"rad": 0.5}, color="x", limits=(0, None), angles=np.array([10, 20]))._scene
    assert (scene.legend.low, scene.legend.high, scene.angles) == (0, 8, (10, 20))
    assert scene.spheres.rad.tolist() == [[0.5] * 3]


def test_a_picture_and_an_animation_need_no_display(tmp_path):
    options = {"cmap": "bwr", "color": "z", "size": (160, 120), "title": "é"}
    view = ps.show(FRAMES, grain_system(), tmp_path / "a.PNG", **options)
    assert "written to" in repr(view) and view._repr_html_().startswith(
        '<img src="data:image/png;base64,iVBOR'
    )
    ps.show(FRAMES, **options).save(tmp_path / "a.gif")
    with Image.open(tmp_path / "a.PNG") as last, Image.open(tmp_path / "a.gif") as film:
        assert last.size == film.size == (160, 120) and film.n_frames == 4
        assert share_of(last, 0) > share_of(last, 2) + 0.02 and share_of(film, 2) > share_of(film, 0) + 0.02


@pytest.mark.parametrize("dim", [2, 3])
def test_every_wall_is_drawn_where_it_is(dim, tmp_path):
    five, up = np.full(dim, 5.0), np.eye(dim)[-1]
    walls = [
        particles.Plane(five - 4 * up, up),
        particles.Box(five - 2, five + 3),
        particles.Cylinder(five, 4.0),
        particles.Cone(five, up, 2.0, 1.0, 3.0),
        particles.Mesh(five + 2 * np.eye(dim), [list(range(dim))]),
    ]
    view = ps.show({"r": five[None], "rad": [1]}, grain_system(walls, dim), tmp_path / "a.png", size=(64, 48))
    plane, box, cylinder, cone, mesh = map(vertices, view._scene.parts)
    line = 1e-5 if dim == 3 else 0.06  # in 2D, walls are bars
    np.testing.assert_allclose(plane[:, 2], 1, atol=line)
    across = cylinder[:, :2] if dim == 3 else cylinder[:, ::2]
    np.testing.assert_allclose(np.linalg.norm(across - 5, axis=1), 4, atol=line)
    spans = [[x[:, 2].min(), x[:, 2].max(), x[:, 0].max()] for x in (box, cone, mesh)]
    np.testing.assert_allclose(spans, [[3, 8, 8], [5, 7, 8], [5, 7, 7]], atol=line)


def test_a_wall_follows_the_states_clock():
    wall = particles.Box(
        [1, 1, 1], [3, 2, 2], inside=False, omega=[0, 0, 1], velocity=[0, 0, 1], pivot=[1, 1, 0]
    )
    moved = types.SimpleNamespace(shift=np.array([[0, 0, 2.0]]), turn=np.array([[1, 0, 0, 1]]) / np.sqrt(2))
    state = {"r": R[0], "rad": np.ones(3), "clock": types.SimpleNamespace(moved=moved)}
    corners = vertices(ps.show(state, grain_system([wall]))._scene.parts[0])
    np.testing.assert_allclose([corners.min(0), corners.max(0)], [[0, 1, 3], [1, 3, 4]], atol=1e-6)


def test_a_wall_that_is_off_is_hidden():
    moved = types.SimpleNamespace(shift=np.zeros((2, 3)), turn=np.eye(4)[[0, 0]])
    clock = types.SimpleNamespace(moved=moved, wall_flags=np.array([1, 0]))
    walls = [particles.Box([1, 1, 1], [3, 2, 2], inside=False)] * 2
    off, on = ps.show({"r": R[0], "rad": np.ones(3), "clock": clock}, grain_system(walls))._scene.parts[:2]
    np.testing.assert_allclose(
        [np.ptp(vertices(x), axis=0) for x in (off, on)], [[0, 0, 0], [2, 1, 1]], atol=1e-6
    )


def test_lost_and_absent_grains_do_not_spoil_the_picture():
    r = R.copy()
    r[1:, 0], r[2:, 1] = np.nan, [5, 5, -1e6]
    scene = ps.show(FRAMES | {"r": r, "active": np.array([1, 1, 0])}, grain_system())._scene
    assert scene.spheres.rad.tolist() == [[1, 1, 0]] + [[0, 1, 0]] * 3 and np.abs(scene.bounds).max() < 20
    assert "iframe" in ps.show({"r": np.zeros((0, 3)), "rad": np.zeros(0)})._repr_html_()


def test_up_is_against_gravity():
    scene = ps.show({"r": R[0], "rad": np.ones(3)}, grain_system(gravity=[0, -1, 0]))._scene
    np.testing.assert_array_equal(scene.spheres.r[0, :, 2], 5)


def test_a_long_run_is_thinned_with_a_warning(monkeypatch):
    monkeypatch.setattr(api, "_FRAMES", 2)
    with pytest.warns(UserWarning, match="2 of these 4 frames"):
        assert ps.show(FRAMES)._scene.captions == ["frame 1", "frame 3"]


def test_geoms_are_where_mujoco_has_them(tmp_path):
    model = robot_model()
    system, data = rigid.load(model), mujoco.MjData(model)
    data.qpos[:], data.mocap_pos[:] = [0.1, 0.2, 0.7, 0.5, 0.5, -0.5, 0.5, 0.8], [0.3, 0, 1]
    mujoco.mj_forward(model, data)
    ps.save(tmp_path / "a.npz", (rigid.from_mujoco(data, system), system))
    parts = {p.name: p for p in ps.show(*ps.load(tmp_path / "a.npz"))._scene.parts}
    assert set(parts) == {"floor", "hills", ODD_NAME, "wedge", "egg", "can", "rod", "target"}
    for name, part in parts.items():
        pose = np.column_stack([data.geom(name).xmat.reshape(3, 3), data.geom(name).xpos])
        np.testing.assert_allclose(part.poses[0], pose, atol=1e-5)
    reaches = [parts[name].mesh.vertices.max(0) for name in ("hills", "egg", "can", "rod")]
    np.testing.assert_allclose(
        reaches, [[1, 1, 0.2], [0.1, 0.2, 0.3], [0.1, 0.1, 0.2], [0.05, 0.05, 0.35]], rtol=1e-5
    )
    np.testing.assert_allclose(parts["wedge"].mesh.vertices, model.mesh_vert, atol=1e-6)
    assert parts[ODD_NAME].rgba == (1, 0, 0, 1)


def test_a_batch_of_plans_has_a_robot_for_each_and_its_waypoints_as_frames():
    qpos = np.zeros((2, 3, 2))
    qpos[..., 0] = [[0, 0.1, 0.2], [0, -0.3, -0.6]]
    results = dict.fromkeys(("found", "count", "reason", "geom", "joint"))
    plans = Plan(qpos=qpos, joints=(0, 1), held=(), **results)
    scene = ps.show(plans, rigid.load("cartpole"), envs=[1])._scene
    (cart,) = (part for part in scene.parts if part.name == "cart")
    np.testing.assert_allclose(cart.poses[:, 0, 3], [0, -0.3, -0.6], atol=1e-6)


def test_a_batch_is_told_from_a_trajectory():
    system = rigid.load("cartpole")
    batch = rigid.make_state(system, 3)
    system = system.replace(geom_size=system.geom_size[None] * np.array([1, 2, 3])[:, None, None])
    scene = ps.show(batch, system, envs=[2, 0])._scene
    carts = [part for part in scene.parts if part.name == "cart"]
    assert len(scene.captions) == 1 and not np.allclose(carts[0].poses, carts[1].poses)
    np.testing.assert_allclose([cart.mesh.vertices.max() for cart in carts], [0.45, 0.15], rtol=1e-6)
    scene = ps.show(batch.replace(time=np.array([0.02, 0.04, 0.06])), system)._scene
    assert scene.captions == ["t = 0.02", "t = 0.04", "t = 0.06"] and scene.rate == pytest.approx(50)
    with pytest.raises(ValueError, match="how many of the 3"):
        ps.show(batch, system, envs=[3])
    for odd in (True, 2.0, "12", [0.5], [[0, 1]], [], 0, -1, np.array([True, False, True])):
        with pytest.raises(ValueError, match="how many of the 3"):
            ps.show(batch, system, envs=odd)
    with pytest.raises(TypeError, match=r"ps.show\(state, system\)"):
        ps.show(batch)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"path": "a.avi"}, "must end in .html, .png, .gif or .mp4"),
        ({"color": "hate"}, "choose one of speed, x, y, z, r, rad, v, heat"),
        ({"color": np.ones(7)}, "each of 3 grains"),
        ({"size": (10**5, 10)}, "from 16 to 4096"),
        ({"angles": 30}, "an azimuth and an elevation"),
        ({"angles": ("north", 30)}, "an azimuth and an elevation"),
        ({"limits": 1}, "the two ends"),
        ({"limits": (0, np.nan)}, "a finite number or None"),
        ({"limits": ("0", "1")}, "a finite number or None"),
        ({"system": "a.png"}, "system is a str"),
        ({"state": R}, "a dict with r and rad"),
        ({"state": FRAMES | {"r": R[None]}}, "pick one world"),
        ({"state": FRAMES | {"r": R[:0]}}, "no frames"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        ps.show(**{"state": FRAMES} | arguments)


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match=r"pip install 'pallas-sim\[view\]'"):
        ps.show(FRAMES, cmap="viridis")


def test_showing_grains_imports_nothing_for_robots(tmp_path):
    system = grain_system()
    ps.save(tmp_path / "a.npz", (particles.make_state(system, R[0], 1.0, 1.0), system))
    code = f"""if True:
        import sys
        from pallas_sim import cli
        assert cli.main(["show", {str(tmp_path / "a.npz")!r}, "-o", {str(tmp_path / "a.html")!r}]) == 0
        print(sorted({{"mujoco", "pallas_sim.rigid", "pallas_sim.coupling"}} & set(sys.modules)))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()[-1] == "[]"


def test_states_and_systems_print_in_a_few_lines():
    system = rigid.load("quadruped")
    state = rigid.make_state(system, 4096)
    assert repr(system).startswith("rigid.System: 9 bodies, 18 DoFs, 12 actuators")
    assert repr(state).startswith("rigid.State: 4,096 environments") and "qpos=float32[4096,19]" in repr(
        state
    )
    assert "law=Hooke(kn=1," in repr(grain_system())
    texts = [repr(system), repr(state), repr(jax.tree.map(lambda _: None, state))]
    jax.eval_shape(lambda *traced: texts.extend(map(repr, traced)), state, system)
    assert all(len(text.splitlines()) <= 8 and max(map(len, text.splitlines())) <= 110 for text in texts)

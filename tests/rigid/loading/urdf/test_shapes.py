"""No collision shape is lost: not a point, a plate, a convex piece or a hollow."""

import sys

import mujoco
import numpy as np
import pytest
import trimesh

from pallas_sim import rigid
from tests.rigid.loading.urdf.files import collision, compiled, inertial, link, pendulum, write

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def resting_height(path):
    data = mujoco.MjData(model := compiled(path, floating=True, ground=True))
    mujoco.mj_step(model, data, 500)
    return data.qpos[2]


POINTS = "".join(
    collision('<sphere radius="0"/>', f'<origin xyz="{x} {y} -0.1"/>')
    for x in (-0.1, 0.1)
    for y in (-0.1, 0.1)
)


def test_a_stool_stands_on_points(tmp_path):
    system = rigid.load(
        write(tmp_path / "a.urdf", link("seat", inertial() + POINTS)), floating=True, ground=True
    )
    assert rigid.step(rigid.make_state(system), system, 500).qpos[2] == pytest.approx(0.1, abs=1e-4)


def test_points_give_no_mass(tmp_path):
    with pytest.warns(UserWarning, match="it was given 0.01 kg"):
        assert resting_height(write(tmp_path / "a.urdf", link("seat", POINTS))) == pytest.approx(
            0.1, abs=1e-4
        )


@pytest.mark.parametrize(
    ("shape", "height"),
    [
        ('<box size="0.2 0.2 0"/>', 0),
        ('<cylinder radius="0.1" length="0"/>', 0),
        ('<capsule radius="0.1" length="0"/>', 0.1),
    ],
)
def test_a_shape_with_one_size_of_zero_collides(tmp_path, shape, height):
    path = write(tmp_path / "a.urdf", link("a", inertial() + collision(shape)))
    assert resting_height(path) == pytest.approx(height, abs=2e-4)


def test_a_placeholder_is_left_out(tmp_path):
    with pytest.warns(UserWarning, match="has no size"):
        assert (
            compiled(pendulum(tmp_path / "a.urdf", inertial() + collision('<box size="0 0 0"/>'))).ngeom == 0
        )


def test_a_robot_with_no_collision_shapes_stands_on_its_visual_ones(tmp_path):
    visual = '<visual><geometry><sphere radius="0.2"/></geometry></visual>'
    with pytest.warns(UserWarning, match="its visual shapes collide instead"):
        height = resting_height(write(tmp_path / "a.urdf", link("a", inertial() + visual)))
    assert height == pytest.approx(0.2, abs=1e-4)
    with pytest.warns(UserWarning, match="it falls through the ground"):
        compiled(write(tmp_path / "a.urdf", link("a")), floating=True, ground=True)


def gap_at(point, path, **options):
    """From a point to the nearest collision shape."""
    spec = rigid.read_urdf(path, **options)
    spec.worldbody.add_geom(size=[1e-9, 0, 0], pos=point)
    data = mujoco.MjData(model := spec.compile())
    mujoco.mj_kinematics(model, data)
    return min(mujoco.mj_geomDistance(model, data, 0, k, 1, None) for k in range(1, model.ngeom))


def with_mesh(path, mesh, inside=""):
    mesh.export(path)
    shape = collision(f'<mesh filename="{path.name}">{inside}</mesh>')
    return write(path.with_suffix(".urdf"), link("a", shape))


SLABS = [[(-5, -5, 0), (5, 5, 1)], [(-5, -5, 0), (-4, 5, 10)], [(4, -5, 0), (5, 5, 10)]]
PIECES = trimesh.util.concatenate([trimesh.creation.box(bounds=np.divide(x, 100)) for x in SLABS])
HOLLOW = (0, 0, 0.06)  # 4 cm from either wall


def test_convex_pieces_collide_one_by_one(tmp_path):
    path = with_mesh(tmp_path / "a.stl", PIECES)
    assert gap_at(HOLLOW, path) == pytest.approx(0.04, abs=1e-5)
    names = [geom.name for geom in rigid.read_urdf(path).geoms]
    assert names == ["a_collision_0", "a_collision_0_1", "a_collision_0_2"]
    assert gap_at(HOLLOW, with_mesh(tmp_path / "a.stl", PIECES, "<drake:declare_convex/>")) < 0


def trough():
    """The same shape as one surface."""
    outline = np.array([(-5, 0), (5, 0), (5, 10), (4, 10), (4, 1), (-4, 1), (-4, 10), (-5, 10)]) / 100
    triangles = [(0, 1, 4), (0, 4, 5), (1, 2, 3), (1, 3, 4), (0, 5, 6), (0, 6, 7)]
    upright = trimesh.transformations.rotation_matrix(np.pi / 2, (1, 0, 0))
    return trimesh.creation.extrude_triangulation(outline, triangles, 0.1, upright).apply_translation(
        (0, 0.05, 0)
    )


def test_a_concave_mesh_is_decomposed_only_when_asked(tmp_path):
    path = with_mesh(tmp_path / "a.stl", trough())
    assert gap_at(HOLLOW, path) < 0 and gap_at(HOLLOW, path, decompose=[]) < 0
    # CoACD allows a concavity of 5% of half the mesh's size.
    assert gap_at(HOLLOW, path, decompose=["a"]) == pytest.approx(0.04, abs=0.0025)


def test_a_missing_decomposer_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "coacd", None)
    with pytest.raises(ImportError, match=r"pip install 'pallas-sim\[decompose\]'"):
        compiled(with_mesh(tmp_path / "a.stl", trough()), decompose=True)


def test_a_gltf_post_stands_upright(tmp_path):
    path = with_mesh(tmp_path / "a.glb", trimesh.creation.box(bounds=[(-0.1, 0, -0.1), (0.1, 1, 0.1)]))
    np.testing.assert_allclose(compiled(path).geom_pos[0], [0, 0, 0.5], atol=1e-6)
    np.testing.assert_allclose(compiled(path, gltf_up="z").geom_pos[0], [0, 0.5, 0], atol=1e-6)

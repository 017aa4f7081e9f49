"""Finding and reading meshes."""

import sys

import mujoco
import numpy as np
import pytest
import trimesh

from pallas_sim import rigid
from tests.rigid.loading.urdf.files import compiled, inertial, pendulum

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
WEDGE = np.array([[0, 0, 0], [0.3, 0, 0], [0, 0.2, 0], [0, 0, 0.1]])


def save(path, vertices=WEDGE, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    trimesh.convex.convex_hull(vertices).export(path, **options)
    return path


def with_mesh(path, name, role="collision", more=""):
    return pendulum(
        path, f'{inertial()}<{role}><geometry><mesh filename="{name}" {more}/></geometry></{role}>'
    )


def assert_has(model, expected, geom=0):
    data, mesh = mujoco.MjData(model), model.geom_dataid[geom]
    mujoco.mj_kinematics(model, data)
    local = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    found = data.geom_xpos[geom] + local @ data.geom_xmat[geom].reshape(3, 3).T
    assert len(found) == len(expected)
    assert np.linalg.norm(found[:, None] - expected[None], axis=2).min(axis=0).max() < 1e-6


@pytest.mark.parametrize(
    ("name", "kind"), [("a.stl", "stl"), ("a.STL", "stl_ascii"), ("a.obj", "obj"), ("a.dae", "dae")]
)
def test_formats_and_a_mirroring_scale(tmp_path, name, kind):
    save(tmp_path / name, file_type=kind)
    assert_has(compiled(with_mesh(tmp_path / "a.urdf", name, more='scale="2 -1 1"')), WEDGE * [[2, -1, 1]])


OBJ = "v 0 0 0\nv .3 0 0\nv 0 .2 0\nv 0 0 .1\nv 9 9 9\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
BINARY, ASCII = (trimesh.convex.convex_hull(WEDGE).export(file_type=x) for x in ("stl", "stl_ascii"))
SAVED = {
    "byte order mark.obj": OBJ.encode("utf-8-sig"),
    "UTF-16.obj": OBJ.encode("utf-16"),
    "Latin-1.obj": f"# Müller\no Gehäuse\n{OBJ}".encode("latin-1"),
    "tabs and indents.obj": OBJ.replace(" ", "\t").replace("\n", "\r\n  ").encode(),
    "comments.obj": OBJ.replace("\n", " # a note\r").encode(),
    "padded.stl": BINARY + b"\r\n",
    "binary that says solid.stl": b"solid".ljust(80) + BINARY[80:],
    "named.stl": ASCII.replace("solid", "solid 底座 vertex_normal").encode("gbk"),
    "capitals.stl": ASCII.upper().encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED)
def test_it_is_the_same_mesh_however_it_was_saved(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "charset_normalizer", None)  # trimesh uses it, but does not install it
    (tmp_path / name).write_bytes(SAVED[name])
    assert_has(compiled(with_mesh(tmp_path / "a.urdf", name)), WEDGE)


def test_a_missing_reader_says_how_to_install_it(tmp_path, monkeypatch):
    save(tmp_path / "a.dae")
    monkeypatch.setitem(sys.modules, "collada", None)
    with pytest.raises(ImportError, match=r"pip install 'pallas-sim\[rigid\]'"):
        rigid.load(with_mesh(tmp_path / "a.urdf", "a.dae"))


COLLADA = """<COLLADA xmlns="http://www.collada.org/2005/11/COLLADASchema" version="1.4.1">
<asset><unit name="millimeter" meter="0.001"/><up_axis>Y_UP</up_axis></asset>
<library_geometries><geometry id="g"><mesh><source id="s">
<float_array id="f" count="12">0 0 0 300 0 0 0 200 0 0 0 100</float_array>
<technique_common><accessor source="#f" count="4" stride="3"><param name="X" type="float"/>
<param name="Y" type="float"/><param name="Z" type="float"/></accessor></technique_common></source>
<vertices id="v"><input semantic="POSITION" source="#s"/></vertices>
<triangles count="4"><input semantic="VERTEX" source="#v" offset="0"/><p>0 2 1 0 1 3 0 3 2 1 2 3</p>
</triangles></mesh></geometry></library_geometries>
<library_visual_scenes><visual_scene id="w"><node id="n"><translate>0 0 500</translate>
<instance_geometry url="#g"/></node></visual_scene></library_visual_scenes>
<scene><instance_visual_scene url="#w"/></scene></COLLADA>"""


def test_collada_units_and_nodes_count_but_not_the_up_axis(tmp_path):
    (tmp_path / "a.dae").write_text(COLLADA)
    assert_has(compiled(with_mesh(tmp_path / "a.urdf", "a.dae")), WEDGE + np.array([[0, 0, 0.5]]))


PLACES = [
    ("package://bot/meshes/a.stl", "src/bot/meshes/a.stl"),
    ("package://parts/meshes/a.stl", "src/parts/meshes/a.stl"),
    ("package://renamed/meshes/a.stl", "src/bot/meshes/a.stl"),
    ("package://all/robots/bot/meshes/a.stl", "src/bot/meshes/a.stl"),
    ("$(find bot)/meshes/a.stl", "src/bot/meshes/a.stl"),
    ("model://bot/my%20meshes/a.stl", "src/bot/my meshes/a.stl"),
    ("../meshes/a.stl", "src/bot/meshes/a.stl"),
    ("meshes\\A.STL", "src/bot/meshes/a.stl"),
    ("file://{}/a.stl", "a.stl"),
    ("C:/Users/someone/bot/meshes/a.stl", "src/bot/meshes/a.stl"),
]


@pytest.mark.parametrize(("name", "place"), PLACES)
def test_a_mesh_is_found_by_walking_up(tmp_path, name, place):
    save(tmp_path / place)
    assert_has(compiled(with_mesh(tmp_path / "src/bot/urdf/a.urdf", name.format(tmp_path))), WEDGE)


def test_packages_may_be_given_and_the_named_one_wins(tmp_path, monkeypatch):
    save(tmp_path / "far/parts/a.stl")
    save(tmp_path / "bot/a.stl", 2 * WEDGE)
    path, far = with_mesh(tmp_path / "bot/a.urdf", "package://parts/a.stl"), tmp_path / "far"
    for packages in (far, str(far / "parts"), [far], {"parts": far / "parts"}):
        assert_has(compiled(path, packages=packages), WEDGE)
    monkeypatch.setenv("ROS_PACKAGE_PATH", str(far))
    assert_has(compiled(path), WEDGE)


def test_a_missing_collision_mesh_says_where_it_was_looked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match="line 4: the collision mesh of link 'bob'") as caught:
        rigid.load(with_mesh(tmp_path / "bot/a.urdf", "package://bot/meshes/a.stl"))
    assert f"\n  {tmp_path}/bot/meshes/a.stl\n" in str(caught.value) and "packages=" in str(caught.value)


BROKEN = {
    "a.stl": (b"version https://git-lfs.example/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
    "binary.stl": (BINARY[:-20], "cut short"),
    "miscounted.stl": (BINARY + BINARY[84:], "miscounts"),
    "text.stl": (ASCII[:-200].encode(), "cut short"),
    "a.obj": (b"", "no triangles"),
    "a.dae": (b"<COLLADA", "not a valid DAE"),
    "a.step": (b"ISO-10303-21;", "STL, OBJ, DAE"),
    "missing.stl": (None, "not found"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_mesh_stops_a_load_only_if_it_collides(tmp_path, name):
    content, message = BROKEN[name]
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises((ValueError, FileNotFoundError), match=f"link 'bob'.*{message}"):
        rigid.load(with_mesh(tmp_path / "a.urdf", name))
    with pytest.warns(UserWarning, match=f"visual shapes were left out.*link 'bob'.*{message}"):
        assert rigid.load(with_mesh(tmp_path / "a.urdf", name, "visual")).topology.ngeom == 0


def test_visual_meshes_show_but_do_not_collide(tmp_path):
    save(tmp_path / "a.stl")
    path = with_mesh(tmp_path / "a.urdf", "a.stl", "visual")
    assert_has(model := compiled(path), WEDGE)
    assert (
        not (model.geom_contype | model.geom_conaffinity).any() and compiled(path, visuals=False).ngeom == 0
    )


@pytest.mark.parametrize("role", ["visual", "collision"])
def test_a_single_triangle_loads(tmp_path, role):
    (tmp_path / "a.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n")
    system = rigid.load(with_mesh(tmp_path / "a.urdf", "a.obj", role), ground=True)
    assert 0 < system.geom_size[-1].min() < 1e-3


def test_a_hull_is_simplified_only_when_asked(tmp_path):
    save(tmp_path / "a.stl", trimesh.creation.icosphere(2, 0.1).vertices)
    path = with_mesh(tmp_path / "a.urdf", "a.stl")
    whole, small = (
        len(rigid.load(path, ground=True, max_hull_vertices=n).topology.hulls.vertices) for n in (None, 20)
    )
    assert whole - small == 162 - 20


def test_a_link_with_no_inertial_weighs_what_its_hull_holds(tmp_path):
    save(tmp_path / "a.stl")
    shape = '<geometry><mesh filename="a.stl"/></geometry>'
    path = pendulum(tmp_path / "a.urdf", f"<visual>{shape}</visual><collision>{shape}</collision>")
    with pytest.warns(UserWarning, match="link 'bob' moves but has no mass"):
        np.testing.assert_allclose(compiled(path).body("bob").mass, 1000 * 0.3 * 0.2 * 0.1 / 6, rtol=1e-6)

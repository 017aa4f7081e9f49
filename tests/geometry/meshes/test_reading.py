"""Mesh files as people save them, and damaged ones."""

import json
import random
import re
import struct

import numpy as np
import pytest
import trimesh

from pallas_sim.geometry.meshes.reading import read_parts, read_surface

SQUARE = np.array([[[0, 0, 0], [2, 0, 0], [2, 1.5, 0]], [[0, 0, 0], [2, 1.5, 0], [0, 1.5, 0]]])
FACET = "facet normal 0 0 1\n outer loop\n" + "  vertex {} {} {}\n" * 3 + " endloop\nendfacet\n"
STL = "solid vertex plate\n" + "".join(FACET.format(*face.ravel()) for face in SQUARE) + "endsolid\n"
BINARY = b"solid, yet binary".ljust(80) + struct.pack("<I", 2)
BINARY += b"".join(struct.pack("<12fH", 0, 0, 1, *face.ravel(), 0) for face in SQUARE)
OBJ = "mtllib gone.mtl\no plate\nv 0 0 0\nv 2 0 0\nv 2 1.5 0\nv 0 1.5 0\nvn 0 0 1\nf 1//1 2//1 3//1 4//1\n"
OFF = "OFF\n4 1 0\n0 0 0\n2 0 0\n2 1.5 0\n0 1.5 0\n4 0 1 2 3\n"
PLY = """ply
format ascii 1.0
element vertex 4
property float x
property float y
property float z
element face 2
property list uchar int vertex_indices
end_header
0 0 0\n2 0 0\n2 1.5 0\n0 1.5 0\n3 0 1 2\n3 0 2 3
"""
PLATE = trimesh.Trimesh(SQUARE.reshape(-1, 3), [[0, 1, 2], [3, 4, 5]])


@pytest.fixture
def parse(tmp_path):
    def parse(suffix, content):
        (path := tmp_path / f"wall.{suffix}").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return read_surface(path)

    return parse


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("stl", STL),
        ("STL", STL.upper().replace("\n", "\r\n").encode("utf-16")),
        ("stl", STL.replace("endfacet\nfacet", "endfacet\nendsolid a\nsolid b\nfacet")),
        ("stl", STL + "\0" * 300),
        ("stl", BINARY),
        ("stl", BINARY + b"\n"),
        ("stl", BINARY + bytes(500)),
        ("stl", STL.replace("\n ", " ")),
        ("off", OFF),
        ("off", OFF.replace("OFF\n", "# plate\nOFF ").replace("2 3", "2 3 255 0 0").encode("utf-16")),
        ("ply", PLY),
        ("ply", PLY.replace("\n", "\r\n\r\n").encode("utf-8-sig")),
        ("ply", PLATE.export(file_type="ply")),
        ("dae", PLATE.export(file_type="dae")),
        ("obj", OBJ),
        ("obj", OBJ.partition("plate\n")[2].replace(" ", "\t").replace("\n", " # 1\r\n").encode("utf-8-sig")),
        ("obj", OBJ.replace("f 1//1 2//1 3//1 4//1", "f -4 -3 \\\n -2\nusemtl b\nf 1 3 4\nv 9 9 9")),
    ],
)
def test_ways_of_saving_give_the_same_surface(parse, suffix, content):
    vertices, faces = parse(suffix, content)
    assert len(vertices) == 4
    assert sorted(map(sorted, vertices[faces].tolist())) == sorted(map(sorted, SQUARE.tolist()))


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        ("stl", BINARY[:-9], "the header says 2 triangles, but 1 follow"),
        ("stl", BINARY[:80] + b"\xff" * 4 + BINARY[84:], "the header says 4294967295 triangles"),
        ("stl", STL[: STL.rindex("facet normal")], "line 8: the file ends before `endsolid`"),
        ("stl", STL.replace("1.5", "1,5"), "line 6: cannot read 'vertex 2.0 1,5 0.0'"),
        ("stl", STL.replace("  vertex 2.0 0.0 0.0\n", ""), "line 6: this facet has 2 vertices"),
        ("obj", OBJ.replace("4//1", "5//1"), "line 8: a face uses vertex 5 of 4"),
        ("obj", OBJ.replace("f 1/", "f 0/"), "line 8: 'f 0//1 2//1 3//1 4//1' must list three or more"),
        ("obj", OBJ.replace("v 2 0 0", "v 2e999 0 0"), "a vertex is not finite"),
        ("obj", OBJ.partition("vn")[0], "there are no triangles"),
        ("obj", OBJ + "f 1 2", "line 9: 'f 1 2' must list three or more"),
        ("obj", OBJ + "surf 0 1 0 1 1 2 3 4", "line 9: a free-form surface"),
        ("off", OFF.replace("4 1 0", "4 2 0"), "the header says 2 faces, but 1 follow"),
        ("off", OFF[:-3], "should have 4 corners, but they have 3"),
        ("off", OFF.replace("2 3", "2 -1"), "a face uses vertex -1 of 4"),
        ("ply", PLY[:-8], "the header says 2 faces, but fewer follow"),
        ("ply", PLY[:-3], "the header says 2 faces, but fewer follow"),
        ("ply", PLATE.export(file_type="ply")[:-5], "not a valid PLY"),
        ("glb", PLATE.export(file_type="glb")[:-5], "cannot be read as glTF"),
        ("glb", "version https://git-lfs.example/spec/v1", "git lfs pull"),
        ("step", "ISO-10303-21;", "one of the formats STL, OBJ, DAE"),
    ],
)
def test_a_bad_mesh_is_refused_with_its_cause(parse, suffix, content, message):
    with pytest.raises(ValueError, match=r"wall\..*" + re.escape(message)):
        parse(suffix, content)


@pytest.mark.parametrize(
    ("suffix", "clean"),
    [
        ("stl", STL.encode()),
        ("stl", BINARY),
        ("obj", OBJ.encode()),
        ("off", OFF.encode()),
        ("ply", PLY.encode()),
    ],
)
def test_random_damage_gives_a_surface_or_a_message(parse, suffix, clean):
    rng, refused = random.Random(0), 0
    for _ in range(150):
        start, patch = (
            rng.randrange(len(clean)),
            rng.choice([b"", b"\n", b" ", b"-", b"\\\n", b"\xff\xff", b"9" * 99]),
        )
        try:
            vertices, faces = parse(suffix, clean[:start] + patch + clean[start + rng.choice([0, 2, 999]) :])
        except ValueError as error:
            assert "wall." in str(error)
            refused += 1
        else:
            assert np.isfinite(vertices[faces]).all()
    assert 20 < refused < 150


def test_loose_edges_are_skipped_only_when_asked(tmp_path):
    (tmp_path / "a.obj").write_text(OBJ + "f 1 3\n")
    assert [part.mesh.area for part in read_parts(tmp_path / "a.obj", skip_edges=True)] == [3]


@pytest.mark.parametrize(
    ("library", "color"),
    [
        ("newmtl red paint\nKd 1 0 0\nmap_Kd gone.png", (1, 0, 0, 1)),
        ("newmtl red paint\nKd x", None),
        ("\0", None),
    ],
)
def test_a_broken_material_library_costs_only_the_colour(tmp_path, library, color):
    (tmp_path / "a.obj").write_text(OBJ.replace("gone", "a").replace("o plate", "usemtl red paint"))
    (tmp_path / "a.mtl").write_text(library)
    assert [(part.mesh.area, part.color) for part in read_parts(tmp_path / "a.obj")] == [(3, color)]


def edited_gltf(path, edit):
    """A post that is 1 m tall along glTF's up axis, and longer in +z than in x."""
    post = trimesh.creation.box(bounds=[[0, 0, 0], [0.1, 1, 0.2]])
    header = json.loads(trimesh.exchange.gltf.export_gltf(post, embed_buffers=True)["model.gltf"])
    edit(header, header["meshes"][0]["primitives"][0])
    path.write_text(json.dumps(header), encoding="utf-8-sig")
    return path


def test_gltfs_up_axis_becomes_z_unless_the_file_ignores_it(tmp_path):
    path = edited_gltf(tmp_path / "a.gltf", lambda *_: None)
    for axis, bounds in (("y", [[0, -0.2, 0], [0.1, 0, 1]]), ("z", [[0, 0, 0], [0.1, 1, 0.2]])):
        mesh = trimesh.Trimesh(*read_surface(path, gltf_up=axis))
        np.testing.assert_allclose(mesh.bounds, bounds, atol=1e-7)
        assert mesh.volume == pytest.approx(0.02)
    with pytest.raises(ValueError, match='choose "y"'):
        read_surface(path, gltf_up="x")


@pytest.mark.parametrize("materials", [[], [{"pbrMetallicRoughness": {"baseColorTexture": {"index": 7}}}]])
def test_a_broken_gltf_material_removes_no_geometry(tmp_path, materials):
    def paint(header, primitive):
        header["materials"], primitive["material"] = materials, 0

    assert read_surface(edited_gltf(tmp_path / "a.gltf", paint)).area == pytest.approx(0.64)


def test_gltf_geometry_that_would_be_skipped_is_refused(tmp_path):
    with pytest.raises(ValueError, match="export plain triangles"):
        read_surface(edited_gltf(tmp_path / "a.gltf", lambda _, primitive: primitive.update(mode=6)))

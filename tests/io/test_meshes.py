import random
import re
import struct

import numpy as np
import pytest

from pallas_sim.io.meshes import read

SQUARE = np.array([[[0, 0, 0], [2, 0, 0], [2, 1.5, 0]], [[0, 0, 0], [2, 1.5, 0], [0, 1.5, 0]]])
FACET = "facet normal 0 0 1\n outer loop\n" + "  vertex {} {} {}\n" * 3 + " endloop\nendfacet\n"
STL = "solid vertex plate\n" + "".join(FACET.format(*face.ravel()) for face in SQUARE) + "endsolid\n"
BINARY = b"solid, yet binary".ljust(80) + struct.pack("<I", 2)
BINARY += b"".join(struct.pack("<12fH", 0, 0, 1, *face.ravel(), 0) for face in SQUARE)
OBJ = "mtllib gone.mtl\no plate\nv 0 0 0\nv 2 0 0\nv 2 1.5 0\nv 0 1.5 0\nvn 0 0 1\nf 1//1 2//1 3//1 4//1\n"


@pytest.fixture
def parse(tmp_path):
    def parse(suffix, content):
        (path := tmp_path / f"wall.{suffix}").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return read(path)

    return parse


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        ("stl", STL),
        ("STL", STL.upper().replace("\n", "\r\n").encode("utf-16")),
        ("stl", STL.replace("endfacet\nfacet", "endfacet\nendsolid a\nsolid b\nfacet")),
        ("stl", BINARY),
        ("stl", BINARY + b"\n"),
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
        ("ply", "ply", "must be an .stl or .obj file"),
    ],
)
def test_a_bad_mesh_is_refused_with_its_cause(parse, suffix, content, message):
    with pytest.raises(ValueError, match=r"wall\..*" + re.escape(message)):
        parse(suffix, content)


@pytest.mark.parametrize(("suffix", "clean"), [("stl", STL.encode()), ("stl", BINARY), ("obj", OBJ.encode())])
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

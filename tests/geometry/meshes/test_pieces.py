"""Which meshes are taken as several convex pieces."""

import numpy as np
import pytest
import trimesh

from pallas_sim.geometry.meshes.mesh import Mesh, joined
from pallas_sim.geometry.meshes.pieces import given_pieces
from pallas_sim.geometry.meshes.reading import read_surface


def box(low, high):
    return trimesh.creation.box(bounds=[low, high])


def volumes(solids):
    pieces = given_pieces(joined([Mesh(np.array(x.vertices), np.array(x.faces)) for x in solids]))
    return sorted(trimesh.convex.convex_hull(piece.vertices).volume for piece in pieces)


TROUGH = [box((0, 0, 0), (5, 1, 1)), box((0, 0, 0), (1, 1, 3)), box((4, 0, 0), (5, 1, 4))]
TORUS = trimesh.creation.torus(2, 0.5, 12, 6)


@pytest.mark.parametrize("kind", ["stl", "obj", "ply", "off", "dae", "glb"])
def test_convex_pieces_stay_pieces_in_every_format(tmp_path, kind):
    trimesh.util.concatenate(TROUGH).export(tmp_path / f"a.{kind}")
    assert volumes([read_surface(tmp_path / f"a.{kind}")]) == pytest.approx([3, 4, 5])


def test_pieces_may_share_a_whole_face():
    cubes = [box((x, 0, z), (x + 1, 1, z + 1)) for x, z in [(0, 0), (1, 0), (0, 1)]]
    assert volumes(cubes) == pytest.approx([1, 1, 1])


def test_pieces_may_have_their_faces_sorted_by_material():
    both = trimesh.util.concatenate(TROUGH[1:])
    both.faces = both.faces[np.random.default_rng(0).permutation(24)]
    assert volumes([both]) == pytest.approx([3, 4])


def test_a_sliver_among_the_pieces_does_not_merge_them():
    sliver = Mesh(np.array([[2.0, 0, 2], [3, 0, 2], [2, 1, 2]]), np.array([[0, 1, 2], [2, 1, 0]]))
    assert len(given_pieces(joined([TROUGH[0], sliver, *TROUGH[1:]]))) == 4


def test_material_groups_are_not_split(tmp_path):
    lines = trimesh.creation.cylinder(1, 20).export(file_type="obj").splitlines()
    groups = [f"o part{k}\ng part{k}\nusemtl m{k}\n" * (k % 7 == 0) + line for k, line in enumerate(lines)]
    (tmp_path / "a.obj").write_text("\n".join(groups))
    assert len(given_pieces(read_surface(tmp_path / "a.obj"))) == 1


@pytest.mark.parametrize(
    "solids",
    [[TORUS], [TORUS, TROUGH[1]], [TROUGH[0], TROUGH[0]], [box((-1, -1, -1), (9, 9, 9)), *TROUGH]],
    ids=["concave", "mostly concave", "written twice", "one holds the others"],
)
def test_other_meshes_stay_whole(solids):
    assert len(volumes(solids)) == 1

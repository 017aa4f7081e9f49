"""A fault in a COLLADA file's appearance removes no geometry, and a fault in its geometry is refused."""

import pytest

from pallas_sim.geometry.meshes.reading import read_parts
from tests.geometry.meshes import documents

SQUARE = documents.dae([(0, 0, 0), (2, 0, 0), (2, 2, 0), (0, 2, 0)], [(0, 1, 2, 3)])
RED = (1, 0, 0, 1)
LOST_IMAGE = '<newparam sid="s"><surface type="2D"><init_from>gone</init_from></surface></newparam>'
HARMLESS = {
    "nothing": ("", "", RED),
    "an image that is not listed": ("<technique ", f"{LOST_IMAGE}<technique ", RED),
    "a texture with no sampler": ("<color>1 0 0 1</color>", '<texture texture="gone" texcoord="uv"/>', None),
    "a malformed colour": ("1 0 0 1</color>", "1,0 0</color>", None),
    "a missing effect": ('url="#effect"', 'url="#gone"', None),
    "a missing material": ('target="#red"', 'target="#gone"', None),
    "missing texture coordinates": ('source="#map"', 'source="#gone"', RED),
    "malformed texture coordinates": ("0.5 0.5", "-1.#IND", RED),
    "a missing light": ("</node>", '<instance_light url="#gone"/></node>', RED),
    "an empty list of triangles": ("</mesh>", '<triangles count="0"/></mesh>', RED),
    "no default scene": ('<scene><instance_visual_scene url="#all"/></scene>', "", RED),
}


@pytest.mark.parametrize("fault", HARMLESS)
def test_a_fault_in_the_appearance_costs_at_most_the_colour(tmp_path, fault):
    old, new, color = HARMLESS[fault]
    assert old in SQUARE
    (tmp_path / "a.dae").write_text(SQUARE.replace(old, new))
    assert [(part.mesh.area, part.color) for part in read_parts(tmp_path / "a.dae")] == [(4, color)]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</node>", '<instance_geometry url="#gone"/></node>', "#gone not found"),
        ("2 2 0", "2 nan 0", "not finite"),
        ("2 2 0", "2 2,5 0", "not a valid DAE"),
        ("3 0</p>", "4 0</p>", "not a valid DAE"),
        ("3 0</p>", "</p>", "corners"),
        ("</polylist>", "<ph/></polylist>", "polygons with holes"),
    ],
)
def test_a_fault_in_the_geometry_is_refused(tmp_path, old, new, message):
    (tmp_path / "a.dae").write_text(SQUARE.replace(old, new))
    with pytest.raises(ValueError, match=rf"a\.dae.*{message}"):
        read_parts(tmp_path / "a.dae")

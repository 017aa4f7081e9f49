"""Files as people save them, and files that are wrong."""

import numpy as np
import pytest

from pallas_sim import rigid
from tests.rigid.loading.urdf.files import ARM, compiled, joint, link, write

TEXT = ARM.read_text()
SAVED = {
    "byte order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.replace("UTF-8", "UTF-16").encode("utf-16"),
    "UTF-16 that says it is UTF-8": TEXT.encode("utf-16"),
    "UTF-8 that says it is UTF-16": TEXT.replace("UTF-8", "utf-16").encode(),
    "GB2312": TEXT.replace("UTF-8", "GB2312").replace('name="arm"', 'name="手臂"').encode("gb2312"),
    "Latin-1 in a name": TEXT.replace('name="arm"', 'name="Ärmel"').encode("latin-1"),
    "Windows line ends": TEXT.replace("\n", "\r\n").encode(),
    "text before the declaration": f"\n  <!-- licence -->\n{TEXT}".encode(),
    "dashes and Latin-1 in a comment": TEXT.replace("A two-link", "---- Müller's ----").encode("latin-1"),
    "an undeclared prefix": TEXT.replace("</robot>", "<gazebo><sensor:camera/></gazebo></robot>").encode(),
    "a namespace": TEXT.replace('name="arm"', 'name="arm" xmlns="urn:a" xmlns:xacro="urn:b"').encode(),
    "loose numbers": TEXT.replace('"0 0 0.3"', '" 0,  +0,\n\t3E-1 "').encode(),
    "a transmission": TEXT.replace(
        "</robot>", '<transmission><joint name="left"/></transmission></robot>'
    ).encode(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SAVED)
def test_it_is_the_same_robot(tmp_path, name):
    (tmp_path / "Arm 1.URDF").write_bytes(SAVED[name])
    system, clean = rigid.load(tmp_path / "Arm 1.URDF"), rigid.load(ARM)
    assert system.topology == clean.topology
    np.testing.assert_array_equal(system.body_pos, clean.body_pos)


WRONG = {
    ('"0 0 0.3"', '"0 0 0,3"'): r"line 11: xyz='0 0 0,3' .* 3 numbers",
    ('"0 0 0.3"', '"0 0.3"'): "line 11: .* 3 numbers",
    ('value="3"', 'value="nan"'): "line 6: .* a number",
    ('value="3"', 'value="inf"'): "line 6: .* finite",
    ('"0 0 2"', '"0 0 0"'): "line 12: the axis of joint 'shoulder' is zero",
    ('"continuous"', '"hinge"'): "'hinge'; URDF has revolute",
    ('<child link="upper"', '<child link="uper"'): "line 10: the child of joint 'shoulder' is 'uper'",
    ('<child link="right_finger"', '<child link="left_finger"'): "child of both 'left' and 'right'",
    ('<parent link="upper"', '<parent link="hand"'): "form a loop",
    ("</robot>", '<link name="spare"/></robot>'): "no joint connects the links 'base', 'spare'",
    ("</robot>", '<link name="hand"/></robot>'): "already a link named 'hand', on line 38",
    ('radius="0.05"', 'radius="-0.05"'): "cannot be negative",
    ("<sphere ", "<cone "): "needs a <geometry> with a box",
    ("</robot>", ""): "not well-formed XML: .* line",
    ('value="3"', 'value="${mass}"'): "xacro a.urdf > a_expanded.urdf",
    ("</robot>", '<xacro:include filename="leg.xacro"/></robot>'): "(?s)xacro template.*pip install xacro",
    (
        "<robot ",
        '<!DOCTYPE robot [<!ENTITY a "1"><!ENTITY b "&a;&a;">]><robot ',
    ): "entity 'a' is not expanded",
    ("<robot ", '<!DOCTYPE robot [<!ENTITY a SYSTEM "other.txt">]><robot '): "entity 'a' is not expanded",
    (TEXT, '<sdf version="1.6"/>'): "starts with <robot>, not <sdf>",
    (TEXT, "<robot/>"): "has no <link>",
    (TEXT, ""): "not well-formed",
}


@pytest.mark.parametrize("change", WRONG, ids=WRONG.values())
def test_an_error_names_the_cause(tmp_path, change):
    (tmp_path / "a.urdf").write_text(TEXT.replace(*change))
    with pytest.raises(ValueError, match=WRONG[change]):
        rigid.load(tmp_path / "a.urdf")


@pytest.mark.parametrize(
    ("inside", "note"),
    [('<limit lower="0" upper="0" effort="0"/>', "left unlimited"), ('<mimic joint="gone"/>', "not coupled")],
)
def test_what_exporters_leave_behind_is_passed_over_with_a_warning(tmp_path, inside, note):
    path = write(tmp_path / "a.urdf", link("base"), link("bob"), joint("base", "bob", "revolute", inside))
    with pytest.warns(UserWarning, match=f"joint 'to_bob' is {note}") as caught:
        model = compiled(path)
    assert not (model.jnt_limited.any() or model.jnt_actfrclimited.any() or model.neq) and len(caught) == 1

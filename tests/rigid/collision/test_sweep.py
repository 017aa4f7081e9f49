"""Sweep and prune finds what MuJoCo finds."""

import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from pallas_sim.rigid.collision.search import is_swept
from tests.rigid.collision import shapes


def crowd(count, geoms):
    bodies = "".join(
        f'<body name="b{k}"><freejoint/><geom name="g{k}" {geoms[k % len(geoms)]}/></body>'
        for k in range(count)
    )
    wall = '<geom type="capsule" size="0.1 2" euler="90 0 0"/>'
    rules = '<contact><exclude body1="b0" body2="b1"/><pair geom1="g2" geom2="g3" margin="3"/></contact>'
    xml = f"<mujoco><worldbody>{shapes.FLOOR}{wall}{bodies}</worldbody>{rules}</mujoco>"
    return mujoco.MjModel.from_xml_string(xml)


ROUND = ['size="0.06"', 'size="0.1" margin="0.02"', 'size="0.04" contype="2" conaffinity="3"']
MIXED = [*ROUND, shapes.GEOMS["brick"], shapes.GEOMS["egg"], shapes.GEOMS["can"]]


@pytest.mark.parametrize(
    "geoms", [ROUND, pytest.param(MIXED, marks=pytest.mark.slow)], ids=["round", "mixed"]
)
def test_a_crowd_has_mujocos_pairs(x64, geoms):
    model = crowd(70, geoms)
    assert is_swept(rigid.load(model).topology)
    # Each environment is widest along another axis, and in the last ones many centres tie.
    corners = [[2, 0.3, 0.3], [0.3, 2, 0.3], [0.3, 0.3, 3], [1, 1, 0.2]]
    poses = np.concatenate([shapes.scattered(8, 70, [-x, -y, 0], [x, y, z]) for x, y, z in corners])
    poses[-4:, :, 0] = np.round(poses[-4:, :, 0] * 3) / 3
    poses[:, 1, :3] = poses[:, 0, :3] + 0.01
    for mine, expected in zip(shapes.ours(model, poses, batch=32), shapes.theirs(model, poses), strict=True):
        assert set(map(frozenset, mine)) == set(map(frozenset, expected)) and len(mine) > 20


def test_a_few_geoms_and_a_robot_are_not_swept():
    assert not is_swept(rigid.load(crowd(12, ROUND)).topology)
    assert not is_swept(rigid.load("quadruped").topology)

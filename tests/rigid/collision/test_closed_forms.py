"""Each collider against MuJoCo's, in random poses and in the aligned ones that real scenes start from."""

import itertools

import jax
import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from pallas_sim.rigid.collision.pairs import COLLIDERS
from tests.rigid.oracle import assert_contacts_match
from tests.rigid.scenes import FLOOR, model_of

pytestmark = pytest.mark.usefixtures("x64")

GEOMS = {
    "ball": 'type="sphere" size="0.06"',
    "bead": 'type="sphere" size="0.03"',
    "rod": 'type="capsule" size="0.03 0.12"',
    "peg": 'type="capsule" size="0.02 0.05" margin="0.01"',
    "slab": 'type="box" size="0.14 0.1 0.04"',
    "brick": 'type="box" size="0.05 0.07 0.06"',
}
BODIES = "".join(f'<body><freejoint/><geom name="{name}" {geom}/></body>' for name, geom in GEOMS.items())
MODEL = model_of(FLOOR + BODIES, option='<option tolerance="1e-15"/>')
COUNT = 640
UPRIGHT, ALONG_X, YAWED = [1, 0, 0, 0], [1, 0, 1, 0], [1, 0, 0, 0.3]


def apart():
    return np.array([[k, 0, 1, *UPRIGHT] for k in range(len(GEOMS))], float)


def compare(poses):
    """Returns MuJoCo's contacts in each pose. One batch size serves every test, to compile once."""
    system, qpos = rigid.load(MODEL), np.resize(poses, (COUNT, MODEL.nq))
    results = jax.device_get(rigid.forward(rigid.make_state(system, COUNT).replace(qpos=qpos), system))
    contacts = []
    for k in range(len(poses)):
        now = mujoco.MjData(MODEL)
        now.qpos = qpos[k]
        mujoco.mj_forward(MODEL, now)
        assert_contacts_match(MODEL, now, jax.tree.map(lambda x, k=k: x[k], results))
        contacts.append(np.array(now.contact.geom))
    return contacts


@pytest.mark.parametrize("seed", [3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 12))])
def test_random_poses(seed):
    rng = np.random.default_rng(seed)
    pos = rng.uniform([-0.13, -0.13, 0], [0.13, 0.13, 0.2], (COUNT, len(GEOMS), 3))
    contacts = compare(np.concatenate([pos, rng.normal(size=(COUNT, len(GEOMS), 4))], axis=2))
    assert {tuple(MODEL.geom_type[pair]) for found in contacts for pair in found} == {
        kind for kind in COLLIDERS if set(kind) <= set(MODEL.geom_type)
    }


ALIGNED = {
    "capsule lying on the floor": ({"rod": [0, 0, 0.029, *ALONG_X]}, 2),
    "capsule standing on the floor": ({"rod": [0, 0, 0.149, *UPRIGHT]}, 1),
    "box flat on the floor": ({"slab": [0, 0, 0.039, *YAWED]}, 4),
    "parallel capsules": ({"rod": [0, 0, 3, *UPRIGHT], "peg": [0.045, 0, 3.1, *UPRIGHT]}, 2),
    "crossed capsules": ({"rod": [0, 0, 3, *UPRIGHT], "peg": [0, 0.04, 3, *ALONG_X]}, 1),
    "coincident spheres": ({"ball": [0, 0, 3, *UPRIGHT], "bead": [0, 0, 3, *UPRIGHT]}, 1),
    "sphere at the centre of a box": ({"ball": [0, 0, 3, *UPRIGHT], "slab": [0, 0, 3, *UPRIGHT]}, 1),
    "capsule lying on a box": ({"peg": [0.01, 0, 3.059, *ALONG_X], "slab": [0, 0, 3, *UPRIGHT]}, 2),
    "capsule over a box's end": ({"rod": [0.1, 0, 3.069, *ALONG_X], "slab": [0, 0, 3, *UPRIGHT]}, 2),
    "capsule over both sides": ({"rod": [0, 0, 3.089, 1, 0, 1.001, 0], "brick": [0, 0, 3, *UPRIGHT]}, 2),
    "box on a box": ({"brick": [0.01, 0, 3.099, *UPRIGHT], "slab": [0, 0, 3, *UPRIGHT]}, 4),
    "box over a box's corner": ({"brick": [0.12, 0.08, 3.099, *UPRIGHT], "slab": [0, 0, 3, *UPRIGHT]}, 4),
    "turned box over an edge": ({"brick": [0.1, 0, 3.099, *YAWED], "slab": [0, 0, 3, *UPRIGHT]}, 5),
}


@pytest.mark.parametrize("name", ALIGNED)
def test_aligned_poses(name):
    placed, count = ALIGNED[name]
    poses = apart()
    for geom, pose in placed.items():
        poses[list(GEOMS).index(geom)] = pose
    assert len(compare([poses])[0]) == count


def test_nearly_parallel_capsules():
    scenes = []
    for tilt, height in itertools.product(np.geomspace(1.1e-9, 1e-2, 15), (0, 0.1, 0.2)):
        scenes.append(apart())
        scenes[-1][2:4] = [0, 0, 3, *UPRIGHT], [0.045, 0, 3 + height, 1, 0, tilt, 0]
    assert {len(found) for found in compare(scenes)} >= {1, 2}

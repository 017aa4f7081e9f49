"""Every pair of shapes against MuJoCo, and against the definition of depth."""

import collections
import itertools

import jax
import mujoco
import numpy as np
import pytest
from scipy.spatial import ConvexHull

from pallas_sim import rigid
from pallas_sim.rigid.api import launch
from pallas_sim.rigid.collision import collide
from pallas_sim.rigid.smooth.kinematics import kinematics
from tests.rigid.collision import shapes
from tests.rigid.collision.shapes import ALONG_X, GEOMS, UPRIGHT, YAWED, ours, reach, theirs

MODEL = shapes.rough_model(GEOMS)
NAMES = ["floor", "hills", *GEOMS]
PILES = shapes.scattered(512, len(GEOMS), [-0.2, -0.2, 0], [0.2, 0.2, 0.25])
LYING_FLAT = np.radians(5)  # within this angle, a contact takes the normal of a face
precisions = pytest.mark.parametrize("is_double", [True, False], ids=["float64", "float32"])


def agree(mine, expected, turn=2e-2):
    """The same contacts. Where a round surface is deep in another, the normal is barely defined."""
    order = np.linalg.norm(mine.pos[:, None] - expected.pos[None], axis=2).argmin(axis=0)
    limits = zip(mine, expected, (3e-6, 1e-3, turn))
    return len(mine.dist) == len(expected.dist) and all(
        abs(x[order] - y).max() < most for x, y, most in limits
    )


def area(contacts):
    across = np.linalg.svd(contacts.normal[:1])[2][1:]
    return ConvexHull(contacts.pos @ across.T, qhull_options="QJ").volume


def overlap(pose, pair, directions):
    """How far the second geom must move along each direction to clear the first."""
    data = mujoco.MjData(MODEL)
    data.qpos = pose.ravel()
    mujoco.mj_kinematics(MODEL, data)
    return reach(MODEL, data, pair[0], directions) + reach(MODEL, data, pair[1], -directions)


def assert_as_good(pose, pair, mine, expected):
    """Contacts that differ are still as deep, and their normal is the same or as short a way apart."""
    assert abs(mine.dist.min() - expected.dist.min()) < 5e-4
    own, other = overlap(pose, pair, np.stack([mine.normal[0], expected.normal[0]]))
    assert mine.normal[0] @ expected.normal[0] > np.cos(LYING_FLAT + 0.01) or own < other + 1e-4


@precisions
@pytest.mark.parametrize("tilt", [None, 0.015], ids=["random", "almost square"])
def test_every_pair_against_mujoco(is_double, tilt):
    poses = PILES if tilt is None else shapes.almost_square(PILES, tilt)
    with jax.enable_x64(is_double):
        found = ours(MODEL, poses)
    same = collections.defaultdict(list)
    for pose, mine, expected in zip(poses, found, theirs(MODEL, poses)):
        for pair in mine.keys() ^ expected.keys():
            assert (mine | expected)[pair].dist.min() > -1e-6
        for pair in mine.keys() & expected.keys():
            a, b = mine[pair], expected[pair]
            # Of an overlap with more than four corners, the two may keep different ones.
            others = len(a.dist) == len(b.dist) == 4 and abs(a.normal - b.normal).max() < 1e-5
            is_same = agree(a, b) or (pair[0] > 0 and others and area(a) > 0.95 * area(b))
            assert others or abs(a.dist.min() - b.dist.min()) < 5e-4
            if not is_same:
                assert_as_good(pose, pair, a, b)
            same[tuple(MODEL.geom_type[list(pair)])].append(is_same)
    kinds = itertools.combinations_with_replacement([0, *range(2, 8)], 2)
    assert set(same) == set(kinds) - {(0, 0), (2, 2), (3, 3), (6, 6)}  # the scene has one geom of those
    # The rest are on the five-degree limit of lying flat, or centimetres deep in an ellipsoid.
    assert np.concatenate([*same.values()]).mean() > 0.998
    for kind, results in same.items():
        assert np.mean(results) >= (1 if kind[0] in (0, 2) else 0.98), kind


@precisions
@pytest.mark.parametrize("tilt", [None, 0.0], ids=["random", "exactly square"])
def test_no_direction_is_a_shorter_way_apart(is_double, tilt):
    """Without MuJoCo. The square poses are on a grid, so that centres, edges and faces coincide."""
    poses = PILES[:96]
    if tilt is not None:
        poses = shapes.almost_square(np.round(poses * 20) / 20, tilt)
    with jax.enable_x64(is_double):
        found = ours(MODEL, poses)
    data, ways, shortest = mujoco.MjData(MODEL), shapes.pebble(500, 2, (1, 1, 1)), []
    for pose, contacts in zip(poses, found):
        data.qpos = pose.ravel()
        mujoco.mj_kinematics(MODEL, data)
        for (a, b), (dist, pos, normal) in contacts.items():
            if a < 2 or {NAMES[a], NAMES[b]} == {"rod", "brick"}:  # which follows MuJoCo's closed form
                continue
            directions = np.vstack([normal[:1], ways])
            along, *others = reach(MODEL, data, a, directions) + reach(MODEL, data, b, -directions)
            assert np.isfinite(pos).all() and -dist.min() <= along + 2e-4
            # Deep in a round shape the polytope stops at its largest size, a little short.
            is_shortest = along <= min(others) * 1.02 + 1e-5
            assert is_shortest or not {2, 4} & set(MODEL.geom_type[[a, b]]), (NAMES[a], NAMES[b])
            assert along - min(others) <= np.sin(LYING_FLAT) * (MODEL.geom_rbound[a] + MODEL.geom_rbound[b])
            shortest += [is_shortest] * (len(dist) == 1)
    # Faces that are almost parallel take the normal of one of them, as in MuJoCo, even for one contact.
    assert len(shortest) > 300 and np.mean(shortest) > 0.97


def apart(**placed):
    poses = np.array([[k, 5, 1, *UPRIGHT] for k in range(len(GEOMS))], float)
    for name, pose in placed.items():
        poses[list(GEOMS).index(name)] = pose
    return poses


SQUARE = {
    "cylinder standing on the floor": ({"can": [0, 0, 0.079, *YAWED]}, 3),
    "cylinder lying on the floor": ({"can": [0, 0, 0.039, *ALONG_X]}, 2),
    "mesh flat on the floor": ({"nut": [0, 0, 0.029, *UPRIGHT]}, 4),
    "mesh on a box": ({"nut": [0, 0, 3.069, *UPRIGHT], "brick": [0, 0, 3, *UPRIGHT]}, 4),
    "mesh on a mesh": ({"nut": [0.05, 0, 3.049, *YAWED], "tile": [0, 0, 3, *UPRIGHT]}, 4),
    "cylinder on a box": ({"can": [0, 0, 3.119, *UPRIGHT], "brick": [0, 0, 3, *UPRIGHT]}, 4),
    "cylinder lying on a box": ({"can": [0.05, 0, 3.079, *ALONG_X], "brick": [0, 0, 3, *UPRIGHT]}, 2),
    "cylinder on a cylinder": ({"can": [0, 0, 3.099, *UPRIGHT], "coin": [0, 0, 3, *UPRIGHT]}, 4),
    "capsule lying on a mesh": ({"rod": [0, 0, 3.059, *ALONG_X], "nut": [0, 0, 3, *UPRIGHT]}, 2),
    "ellipsoid on an ellipsoid": ({"egg": [0, 0, 3.119, *UPRIGHT], "lentil": [0, 0, 3, *UPRIGHT]}, 1),
    "sphere on a mesh": ({"ball": [0, 0, 3.069, *UPRIGHT], "tile": [0, 0, 3, *UPRIGHT]}, 1),
}


@precisions
@pytest.mark.parametrize("name", SQUARE)
def test_shapes_set_squarely_a_millimetre_deep(name, is_double):
    placed, count = SQUARE[name]
    with jax.enable_x64(is_double):
        ((dist, _, normal),) = ours(MODEL, [apart(**placed)])[0].values()
    assert len(dist) == count
    np.testing.assert_allclose(dist, -0.001, atol=2e-6)
    np.testing.assert_allclose(abs(normal[:, 2]), 1, atol=1e-5)


def test_margins_report_geoms_that_are_apart(x64):
    model, count = shapes.rough_model(GEOMS), 0
    model.geom_margin = 0.02
    found, data = ours(model, PILES[:64]), mujoco.MjData(model)
    for pose, contacts in zip(PILES, found):
        data.qpos = pose.ravel()
        mujoco.mj_kinematics(model, data)
        for pair in itertools.product([NAMES.index(name) for name in ("ball", "egg")], range(5, model.ngeom)):
            distance = mujoco.mj_geomDistance(model, data, *pair, 1, None)
            assert (pair in contacts) == (distance < 0.04)
            if 0 < distance < 0.04:
                np.testing.assert_allclose(contacts[pair].dist, distance, atol=1e-7)
                count += 1
    assert count > 50


def test_geom_size_stretches_a_mesh(x64):
    system, nut = rigid.load(MODEL), NAMES.index("nut")
    larger = system.replace(geom_size=system.geom_size.at[nut].multiply(3))
    ((dist, _, _),) = ours(MODEL, [apart(nut=[0, 0, 0.089, *UPRIGHT])], larger)[0].values()
    np.testing.assert_allclose(dist, [-0.001] * 4, atol=1e-7)


@pytest.mark.slow
def test_without_multiccd_a_pair_has_one_contact(x64):
    model = shapes.model_of(["brick", "nut", "rock"], "", option='<flag multiccd="disable"/>')
    poses = shapes.scattered(200, 3, [-0.1] * 3, [0.1] * 3)
    for mine, expected in zip(ours(model, poses), theirs(model, poses)):
        assert mine.keys() == expected.keys()
        assert all(agree(mine[pair], expected[pair], 1e-6) for pair in mine)


@pytest.mark.slow
def test_a_list_of_one_keeps_the_deepest_contact(x64):
    system, qpos = rigid.load(MODEL), PILES.reshape(len(PILES), -1)
    kept = launch.run(lambda q, system: collide(system, kinematics(system, q), 1).touch.dist[0], qpos, system)
    deepest = [min(x.dist.min() for x in contacts.values()) for contacts in ours(MODEL, PILES)]
    np.testing.assert_allclose(kept, deepest, atol=1e-9)


def test_a_negative_margin_hides_no_contact_at_a_corner():
    """Four spheres are enough to be ruled out together, by the box."""
    spheres = '<geom size=".05" margin=".01"/>' * 4
    model = mujoco.MjModel.from_xml_string(f"""<mujoco><worldbody>
        <geom type="box" size=".2 .2 .2" margin="-.01"/>
        <body pos=".226 .226 .226"><freejoint/>{spheres}</body></worldbody></mujoco>""")
    data, system = mujoco.MjData(model), rigid.load(model)
    mujoco.mj_forward(model, data)
    assert rigid.forward(rigid.make_state(system), system).ncon == data.ncon == 4

"""Height fields, against MuJoCo and against the heights themselves."""

import itertools

import jax
import mujoco
import numpy as np
import pytest

from pallas_sim.rigid.model.capacity import MOST_ON_TERRAIN
from pallas_sim.rigid.model.tables import SPHERE
from tests.rigid.collision import shapes
from tests.rigid.collision.shapes import GEOMS, HILLS, UPRIGHT, ours, theirs

POSES = shapes.scattered(
    256, len(GEOMS), HILLS + np.array([-0.8, -0.8, 0.08]), HILLS + np.array([0.8, 0.8, 0.15])
)


def on_hills(found):
    return {b: contacts for (a, b), contacts in found.items() if a == 1}


@pytest.mark.parametrize("roughness", [0, 0.1, 1])
def test_the_deepest_contact_is_mujocos(x64, roughness):
    model, same = shapes.rough_model(GEOMS, roughness), {}
    found = map(on_hills, ours(model, POSES)), map(on_hills, theirs(model, POSES))
    for pose, mine, expected in zip(POSES, *found):
        for geom, (dist, _, normal) in expected.items():
            if dist.min() > -0.01:
                best = mine[geom].dist.argmin()
                is_same = abs(mine[geom].dist[best] - dist.min()) < 1e-6
                is_same &= abs(normal - mine[geom].normal[best]).max(axis=1).min() < 5e-3
                if not is_same:  # never much shallower than MuJoCo's, nor deeper than the geom truly lies
                    assert mine[geom].dist[best] < dist.min() + 5e-4
                    assert -mine[geom].dist[best] < depth_of(model, pose, geom, surface(model, geom)) + 2e-3
                same.setdefault(model.geom_type[geom], []).append(is_same)
    assert set(same) == set(range(2, 8))
    # The rest straddle a seam, where the two filter the prisms' contacts differently.
    assert min(np.mean(results) for results in same.values()) > 0.9, same


@pytest.mark.parametrize("roughness", [0, 0.1, 1])
def test_the_contacts_at_seams_are_mujocos(x64, roughness):
    model, same = shapes.rough_model(GEOMS, roughness), {}
    for mine, expected in zip(map(on_hills, ours(model, POSES)), map(on_hills, theirs(model, POSES))):
        for geom in mine.keys() | expected.keys():
            a, b = (np.sort(x[geom][0] if geom in x else []) for x in (mine, expected))
            if b.min(initial=0) > -0.02:
                same.setdefault(model.geom_type[geom], []).append(
                    len(a) == len(b) and np.allclose(a, b, atol=2e-6)
                )
    assert all(same[SPHERE])
    # Where a flat side lies across several prisms, the two still choose some corners differently.
    assert np.mean(np.concatenate(list(same.values()))) > 0.95


def heights(model, points):
    """Of the ground under some points of the world. The field is turned by a quarter."""
    grid = model.hfield_data.reshape(12, 14) * 0.1 + HILLS[2]
    x, y = (points[:, 1] - HILLS[1] + 1) * 13 / 2, (HILLS[0] - points[:, 0] + 1) * 11 / 2
    (column, u), (row, v) = ((t.astype(int), t % 1) for t in (x, y))
    middle = np.where(u > v, grid[row, column + 1], grid[row + 1, column])
    most, least = np.maximum(u, v), np.minimum(u, v)
    return (1 - most) * grid[row, column] + (most - least) * middle + least * grid[row + 1, column + 1]


def surface(model, geom):
    """Many points on a geom, in its own frame, where rays from outside meet it."""
    if model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_MESH:
        mesh = model.geom_dataid[geom]
        tips = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    else:
        tips = model.geom_size[geom][None] * np.array(list(itertools.product((-1, 1), repeat=3)))
    data, ways = mujoco.MjData(model), shapes.pebble(4000, 3, (1, 1, 1))
    data.qpos.reshape(-1, 7)[:, 0] = 10 * np.arange(model.nbody - 1)
    data.qpos.reshape(-1, 7)[:, 2] = 5
    mujoco.mj_forward(model, data)
    center = data.geom_xpos[geom]
    aims = tips @ data.geom_xmat[geom].reshape(3, 3).T + 1e-5 * ways[: len(tips)]
    ways = np.vstack([ways, aims / np.linalg.norm(aims, axis=1, keepdims=True)])
    lengths = [0.5 - mujoco.mj_ray(model, data, center + way / 2, -way, None, 1, -1, None) for way in ways]
    return (ways * np.array(lengths)[:, None]) @ data.geom_xmat[geom].reshape(3, 3)


def depth_of(model, pose, geom, points):
    """How far the lowest of these points of a geom lies under the ground."""
    data = mujoco.MjData(model)
    data.qpos = pose.ravel()
    mujoco.mj_kinematics(model, data)
    placed = data.geom_xpos[geom] + points @ data.geom_xmat[geom].reshape(3, 3).T
    return (heights(model, placed) - placed[:, 2]).max()


@pytest.mark.parametrize("is_double", [True, False], ids=["float64", "float32"])
@pytest.mark.parametrize("roughness", [0, 1])
def test_what_is_under_the_ground_is_pushed_up(roughness, is_double):
    model, count = shapes.rough_model(GEOMS, roughness), 0
    with jax.enable_x64(is_double):
        found = ours(model, POSES)
    points = {geom: surface(model, geom) for geom in range(2, model.ngeom)}
    for pose, contacts in zip(POSES[:128], map(on_hills, found)):
        for geom, local in points.items():
            depth = depth_of(model, pose, geom, local)
            assert geom in contacts or depth < 1e-6
            if geom in contacts and depth < 0.04:  # deeper, the normal leads well to the side
                count += 1
                assert -contacts[geom].dist.min() < depth + 0.01  # the points can miss an edge
                assert contacts[geom].normal[:, 2].min() > (0.5 if roughness else 0.99)
    assert count > 400


def test_a_sphere_on_level_ground_has_one_contact_at_every_seam(x64):
    model = shapes.rough_model(GEOMS, 0)
    poses = np.tile([[[k, 5, 1, *UPRIGHT] for k in range(len(GEOMS))]], (64, 1, 1)).astype(float)
    offsets = np.array([[x, y, 0] for x in (0, 1e-9, 1e-3, 0.01) for y in (0, -1e-9, 1e-3, 0.02)])
    poses[:, 0, :3] = HILLS + np.array([1 / 11, 1 / 13, 0.095]) + np.resize(offsets, (64, 3))
    for contacts in ours(model, poses):
        np.testing.assert_allclose(contacts[1, 2].dist, [-0.005], atol=1e-7)
        np.testing.assert_allclose(contacts[1, 2].normal, [[0, 0, 1]], atol=1e-7)


def test_a_geom_over_many_cells_keeps_its_deepest_contacts(x64):
    model, brick = shapes.rough_model(GEOMS, 0), list(GEOMS).index("brick")
    model.geom_size[2 + brick] = 0.8, 0.8, 0.04
    pose = np.array([[k, 5, 1, *UPRIGHT] for k in range(len(GEOMS))], float)
    pose[brick] = *HILLS[:2], 1.085, 1, 0, -0.0005, 0  # lowest at the cells that come last
    dist = ours(model, [pose])[0][1, 2 + brick].dist
    assert len(dist) == MOST_ON_TERRAIN
    np.testing.assert_allclose(dist.min(), -0.005 - 0.8 * 0.001, atol=1e-6)

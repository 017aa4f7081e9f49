"""The distance of a point from each shape, against a general minimiser and against MuJoCo's geoms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

import pallas_sim as ps
from pallas_sim.coupling import geoms
from tests.coupling.grains.scenes import SHAPES, load

SIZE = np.array([0.03, 0.05, 0.01])
CLOUD = np.random.default_rng(1).normal(0, 0.02, (30, 3))


@pytest.fixture(scope="module")
def robot():
    shapes = "".join(f'<geom type="{kind}" size="0.03 0.05 0.01"/>' for kind in SHAPES[:-1])
    mesh = f'<asset><mesh name="rock" vertex="{" ".join(map(str, CLOUD.ravel()))}"/></asset>'
    return load(f'<body><freejoint/>{shapes}<geom type="mesh" mesh="rock"/></body>', mesh)


@ps.kernel(in_axes=(0, None, None))
def measured(x, k, table):
    slope = jax.grad(lambda x: geoms.nearest(table, k, x).distance)(x)
    return *geoms.nearest(table, k, x), slope


def support(shape, way, vertices):
    """How far the shape reaches along each unit vector."""
    a, b, _ = SIZE
    return {
        "sphere": lambda: a + 0 * way[:, 0],
        "capsule": lambda: a + b * np.abs(way[:, 2]),
        "ellipsoid": lambda: np.linalg.norm(way * SIZE, axis=1),
        "cylinder": lambda: a * np.hypot(way[:, 0], way[:, 1]) + b * np.abs(way[:, 2]),
        "box": lambda: np.abs(way) @ SIZE,
        "mesh": lambda: (way @ vertices.T).max(axis=1),
    }[shape]()


@pytest.mark.parametrize("shape", SHAPES)
def test_the_distance_is_the_largest_height_over_a_supporting_plane(robot, shape):
    """That holds inside a convex solid too, and the normal is that of the plane."""
    rng = np.random.default_rng(0)
    special = 0.02 * np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 4], [3, 3, 0]])
    x = np.concatenate([rng.normal(0, 0.03, (400, 3)), special])
    vertices = robot.topology.source.vertices_of(0)
    results = measured(jnp.asarray(x), jnp.int32(SHAPES.index(shape)), geoms.colliding_geoms(robot))
    normal, distance, slope = (np.asarray(y, float) for y in results)

    np.testing.assert_allclose(np.linalg.norm(normal, axis=1), 1, atol=1e-5)
    np.testing.assert_allclose((x * normal).sum(1) - support(shape, normal, vertices), distance, atol=1e-6)
    ways = [Rotation.random(5000, rng).apply([0, 0, 1]), ConvexHull(vertices).equations[:, :3], np.eye(3)]
    ways = np.concatenate(ways)
    assert ((x @ ways.T - support(shape, ways, vertices)).max(axis=1) < distance + 1e-6).all()
    np.testing.assert_allclose(slope[:400], normal[:400], atol=1e-3)
    assert np.isfinite(slope).all()


def test_planes_and_geoms_that_only_show_meet_no_medium():
    robot = load(
        '<geom type="plane" size="1 1 1"/><geom name="rock" size="1"/>'
        '<body><freejoint/><geom size="1" contype="0" conaffinity="0"/>'
        '<geom name="paired" size="1" contype="0" conaffinity="0"/><geom size="1"/></body>',
        '<contact><pair geom1="rock" geom2="paired"/></contact>',
    )
    assert geoms.geom_ids(robot).tolist() == [1, 3, 4]

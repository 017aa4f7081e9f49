"""The bounds on which the proof of a free motion rests, and the proof on scenes of every shape."""

import functools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from pallas_sim.rigid.api.launch import run
from pallas_sim.rigid.collision.convex.solids import guide_cell
from pallas_sim.rigid.queries.frames import Configuration
from pallas_sim.rigid.queries.paths.linkage import Request, linkage_of
from pallas_sim.rigid.queries.paths.sag import follow_links
from pallas_sim.rigid.queries.paths.scene import Problem, make_scene
from pallas_sim.rigid.queries.paths.supports import estimates_of
from tests.rigid.queries.paths.scenes import along, free_poses, gaps, geoms_under

SHAPES = ("sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh")


def words(values):
    return " ".join(f"{x:.4f}" for x in np.ravel(values))


def random_geom(rng, shape, size, pos):
    form = 'mesh="rock"' if shape == "mesh" else f'size="{words(size * rng.uniform(0.3, 1, 3))}"'
    return f'<geom type="{shape}" {form} pos="{words(pos)}" quat="{words(rng.normal(size=4))}"/>'


def random_robot(rng, shapes):
    """Two branches from one base, with slides among the hinges, and joints off their bodies' origins."""

    def link(kind, inside=""):
        limits = "-.15 .15" if kind == "slide" else "-2 2"
        axis, pos = words(rng.normal(size=3)), words(rng.normal(0, 0.03, 3))
        joint = f'<joint type="{kind}" axis="{axis}" pos="{pos}" range="{limits}"/>'
        geom = random_geom(rng, next(shapes), 0.06, rng.normal(0, 0.02, 3))
        return f'<body pos="{words(rng.normal([0, 0, 0.15], 0.12))}">{joint}{geom}{inside}</body>'

    branches = link("hinge", link("slide", link("hinge"))) + link("slide", link("hinge"))
    return f'<body name="base" pos="0 0 .15">{link("hinge", branches)}</body>'


def random_scene(seed, robot=SHAPES, obstacles=SHAPES, ground=""):
    rng = np.random.default_rng(seed)
    assets = f"""<mesh name="rock" vertex="{words(rng.normal(0, [0.04, 0.02, 0.01], (60, 3)))}"/>
        <hfield name="hills" nrow="7" ncol="9" size="1 1 .5 .1" elevation="{words(rng.random(63))}"/>"""
    things = "".join(random_geom(rng, x, 0.15, rng.normal([0, 0, 0.6], [0.35, 0.35, 0.2])) for x in obstacles)
    return mujoco.MjModel.from_xml_string(
        f"""<mujoco><compiler angle="radian"/><asset>{assets}</asset>
        <worldbody>{ground}{things}{random_robot(rng, iter(robot))}</worldbody></mujoco>"""
    )


def sags_of(request, problem, system):
    linkage = linkage_of(request)
    scene = make_scene(request, linkage, problem, system)
    return follow_links(linkage, scene, scene.space.goal / 2, scene.space.goal)[1]


def test_no_corner_of_a_link_strays_farther_from_its_chord_than_the_sag():
    model, rng = random_scene(0, robot=["box"] * 6, obstacles=["box"]), np.random.default_rng(0)
    system, data = rigid.load(model), mujoco.MjData(model)
    request = Request(system.topology, tuple(range(6)), False, (), (), waypoints=2, iterations=1)
    start = rng.uniform(*model.jnt_range.T, (60, 6))
    scales = np.geomspace(0.05, 2, 60)[:, None] * (rng.random((60, 6)) < 0.7)
    goal = start + scales * rng.uniform(*model.jnt_range.T, (60, 6))
    problem = Problem(Configuration(jnp.asarray(start), None), jnp.asarray(goal), jnp.zeros(60))
    sags = np.asarray(run(functools.partial(sags_of, request), problem, system))

    corners, times = np.stack(np.meshgrid(*[[-1, 1]] * 3), axis=-1).reshape(8, 3), np.linspace(0, 1, 21)
    spans, strays = list(linkage_of(request).spans)[1:], np.zeros_like(sags)
    for k in range(60):
        seen = []  # geom 0 is the world's, and geom j is on link j
        for data.qpos in np.linspace((start[k] + goal[k]) / 2, goal[k], len(times)):
            mujoco.mj_kinematics(model, data)
            pos, mat = data.geom_xpos, data.geom_xmat.reshape(-1, 3, 3)
            points = pos[:, None] + (corners[None] * model.geom_size[:, None]) @ mat.swapaxes(1, 2)
            seen.append([(points[x.second] - pos[x.first][None]) @ mat[x.first] for x in spans])
        chords = np.linspace(seen[0], seen[-1], len(times))
        strays[k, 1:] = np.linalg.norm(np.array(seen) - chords, axis=-1).max(axis=(0, 2))
    assert (strays <= sags + 1e-6).all() and strays.max() > 0.05
    assert np.median((sags / np.maximum(strays, 1e-9))[strays > 1e-4]) < 3  # or edges would take many steps


def test_no_vertex_is_beyond_a_meshs_estimate_by_more_than_its_shortfall():
    model = random_scene(1, robot=["mesh"] * 6, obstacles=["box"])
    tree, ways = rigid.load(model).topology, np.random.default_rng(0).normal(size=(5000, 3))
    cells = jax.vmap(functools.partial(guide_cell, tree.hulls, 1))(ways)
    estimates = np.asarray(estimates_of(tree))[np.asarray(cells)]
    furthest = (ways @ (model.mesh_vert / model.geom_size[1][None]).T).max(axis=1)
    beyond = furthest - np.sum(ways * estimates[:, :3], axis=1)
    assert beyond.max() > 0.01 and (beyond <= estimates[:, 3] * np.abs(ways).max(axis=1) + 1e-6).all()


GROUNDS = (
    '<geom type="plane" size="0 0 1" pos="0 0 .1" euler=".3 .2 0"/>',
    '<geom type="hfield" hfield="hills" pos="0 0 -.2" euler=".1 0 .5"/><geom type="plane" size="0 0 1"/>',
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 5, 8, 10])  # in some scenes the robot has no free pose
def test_paths_among_every_shape_are_free_and_collisions_are_mujocos(seed):
    model = random_scene(seed, np.roll(SHAPES, seed), SHAPES * 2, GROUNDS[seed % 2])
    system, robot = rigid.load(model), geoms_under(model, "base")
    start, goal = (free_poses(model, 32, k, joints=6) for k in range(2))
    plan = jax.device_get(rigid.plan_path(start, goal, system, key=jax.random.key(seed), iterations=10000))
    assert (plan.count > 2).sum() >= 4 and np.isin(plan.reason, (0, 7)).all()
    for k in np.flatnonzero(plan.found):
        assert gaps(model, along(plan, k), robot).min() == 0

    anywhere = np.float32(np.random.default_rng(seed).uniform(*model.jnt_range.T, (32, 6)))
    reason = rigid.plan_path(anywhere, goal, system, key=jax.random.key(0), iterations=10000).reason
    depth = -gaps(model, anywhere, robot)
    assert (reason[depth > 1e-3] == 1).all() and (reason[depth == 0] != 1).all() and (depth > 1e-3).any()


@pytest.mark.slow
def test_each_model_of_a_stack_and_of_a_batch_has_its_own_obstacles():
    def scene(geom, height):
        return mujoco.MjModel.from_xml_string(f"""<mujoco><asset>
            <hfield name="hill" nrow="3" ncol="3" size=".3 .3 {height} .1" elevation="0 0 0 0 1 0 0 0 0"/>
            </asset><worldbody><geom type="hfield" hfield="hill" pos="0 .6 -.2"/><geom {geom}/><body>
            <joint type="slide" axis="1 0 0" range="-1 1"/><joint type="slide" axis="0 1 0" range="-1 1"/>
            <geom size=".02"/></body></worldbody></mujoco>""")

    models = [scene('type="box" size=".2 .2 .2"', 0.1), scene('type="sphere" size=".2"', 1)]
    system = rigid.stack([rigid.load(model) for model in models])
    for start, goal, counts in (
        ([-0.38, 0], [0, -0.38], [True, False]),
        ([-0.5, 0.6], [0.5, 0.6], [False, True]),
    ):
        plan = rigid.plan_path(np.tile(start, (2, 1)), goal, system, key=jax.random.key(0))
        assert plan.found.all() and (plan.count > 2).tolist() == counts
        assert all(gaps(model, along(plan, k), [2]).min() == 0 for k, model in enumerate(models))

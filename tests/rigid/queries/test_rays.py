"""`cast_rays` and its helpers, against mj_ray. Unless a test says otherwise they are in float32."""

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from tests.rigid.queries.sights import jumble, mj_rays, posed, random_rays, shaken
from tests.rigid.scenes import numbers


def assert_as_mujoco(hits, expected, atol=2e-5, slips=0):
    """`slips` rays may differ: those that graze an edge, which rounding decides."""
    dist, geom, normal = expected
    agree = (hits.geom == geom) & (abs(hits.dist - dist) <= atol * np.maximum(1, dist))
    agree &= abs(hits.normal - normal).max(-1) <= 100 * atol  # the smallest radius of curvature is 0.03 m
    assert (~agree).sum() <= slips, (np.sum(~agree), dist[~agree][:5], np.asarray(hits.dist)[~agree][:5])


def stacked(rays):
    return tuple(map(np.stack, zip(*rays)))


def small(geoms, assets="", body='<geom size=".1"/>'):
    return mujoco.MjModel.from_xml_string(
        f"""<mujoco><default><geom contype="0" conaffinity="0"/></default><asset>{assets}</asset>
        <worldbody>{geoms}<body name="robot" pos="0 0 1"><freejoint/>{body}</body></worldbody></mujoco>"""
    )


@pytest.mark.parametrize(("seed", "at"), [(0, (0, 0, 0)), (1, (0, 0, 0)), (0, (2000, -3000, 500))])
def test_rays_meet_every_shape_in_a_batch(seed, at):
    model, rng = jumble(seed, at=at), np.random.default_rng(seed)
    system, qpos = rigid.load(model), shaken(model, rng, 3)
    mocap = (at + rng.uniform(-1, 1, (3, 1, 3))).astype(np.float32)
    origins, directions = random_rays(rng, (3, 3000), at)
    state = rigid.make_state(system, 3).replace(qpos=qpos, mocap_pos=mocap)
    hits = rigid.cast_rays(state, system, origins, directions)
    data = [posed(model, *each) for each in zip(qpos, mocap)]
    expected = stacked(mj_rays(model, *each) for each in zip(data, origins, directions))
    assert set(expected[1].ravel()) == set(range(-1, model.ngeom)) - {3}  # which is transparent
    assert_as_mujoco(hits, expected, slips=2)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_crowded_scenes_in_float64(seed, x64):
    model, rng = jumble(seed, copies=6), np.random.default_rng(seed)
    (qpos,), rays = shaken(model, rng, 1), random_rays(rng, (20000,))
    hits = rigid.cast_rays(qpos, rigid.load(model), *rays)
    assert_as_mujoco(hits, mj_rays(model, posed(model, qpos), *rays), atol=1e-9)


@pytest.mark.slow
def test_filters_by_group_body_and_range():
    model, rng = jumble(2), np.random.default_rng(2)
    system, (qpos,), rays = rigid.load(model), shaken(model, rng, 1), random_rays(rng, (2000,))
    data = posed(model, qpos)
    hits = rigid.cast_rays(qpos, system, *rays, groups=(0, 2), exclude="arm")
    assert_as_mujoco(hits, mj_rays(model, data, *rays, groups=(0, 2), exclude=model.body("arm").id))
    dist, geom, normal = mj_rays(model, data, *rays, static=False)
    is_near = dist < 0.7
    expected = np.where(is_near, dist, -1), np.where(is_near, geom, -1), normal * is_near[:, None]
    assert_as_mujoco(rigid.cast_rays(qpos, system, *rays, static=False, max_dist=0.7), expected)
    assert (rigid.cast_rays(qpos, system, *rays, groups=()).dist == -1).all()


def test_no_ray_slips_through_a_mesh_or_a_terrain():
    """The rays are aimed at corners and edges. Of two geoms in one place, the first is found."""
    heights = np.random.default_rng(0).integers(0, 2, 81)
    rng = np.random.default_rng(0)
    model = small(
        '<geom type="hfield" hfield="steps" pos="0 0 -5"/>'
        + '<geom type="mesh" mesh="ball" pos="9 0 0"/>' * 2,
        f"""<mesh name="ball" builtin="sphere" params="3" scale=".01 .01 .01"/>
        <hfield name="steps" size="2 2 1 .1" nrow="9" ncol="9" elevation="{numbers(heights)}"/>""",
    )
    system, data = rigid.load(model), posed(model, model.qpos0)
    corners = model.mesh_vert[model.mesh_face] @ data.geom_xmat[1].reshape(3, 3).T
    targets = np.concatenate([corners[:, 0], corners[:, :2].mean(1)])
    away = targets / 0.01 + 0.3 * rng.normal(size=targets.shape).clip(-1, 1)
    x, y = np.mgrid[-2:2:33j, -2:2:33j].reshape(2, -1)
    origins = np.concatenate([data.geom_xpos[1] + targets + away, np.stack([x, y, 0 * x - 3], 1)])
    directions = np.concatenate([-away, np.tile([0, 0, -1], (len(x), 1))])
    hits, count = rigid.cast_rays(model.qpos0, system, origins, directions), len(targets)
    np.testing.assert_allclose(hits.dist[:count], 1, atol=1e-5)
    assert (hits.geom[:count] == 1).all()
    heights = model.hfield_data.reshape(9, 9).T
    np.testing.assert_allclose(hits.dist[count:].reshape(33, 33)[::4, ::4], 2 - heights, atol=1e-5)
    assert (hits.geom[count:] == 0).all() and (hits.dist[count:] < 2.00001).all()


@pytest.mark.slow
def test_gradients_are_those_of_finite_differences(x64):
    model, rng = jumble(3), np.random.default_rng(3)
    system, qpos = rigid.load(model), shaken(model, rng, 2)
    origins, directions = random_rays(rng, (2, 600))
    names = ("geom_size", "geom_pos", "geom_quat", "body_pos", "hfield_data", "hfield_size")
    point = {name: getattr(system, name) for name in names}
    point |= {"qpos": qpos, "origins": origins, "directions": directions}
    weights = rng.normal(size=(2, 600, 4))

    @jax.jit
    def total(x):
        own = system.replace(**{name: x[name] for name in names})
        hits = rigid.cast_rays(x["qpos"], own, x["origins"], x["directions"])
        return jnp.sum(weights * jnp.concatenate([jnp.tanh(hits.dist)[..., None], hits.normal], -1))

    gradient = jax.jit(jax.grad(total))(point)
    for name, value in point.items():
        step = 1e-8 * rng.normal(size=value.shape) * (np.asarray(value) != 0 if name == "geom_size" else 1)
        step[0] *= name != "body_pos"  # the world stays
        change = total(point | {name: value + step}) - total(point | {name: value - step})
        np.testing.assert_allclose(np.sum(gradient[name] * step), change / 2, rtol=1e-4, err_msg=name)


def test_the_slope_of_a_distance_has_its_closed_form():
    system = rigid.load(small('<geom type="plane" size="0 0 1"/>', body='<geom size=".25"/>'))

    def distances(qpos, size):
        origins, directions = [[0.15, 0, 3], [5, 0, 3], [0, 0, 3]], [[0, 0, -1], [0, 0, -2], [0, 0, 1]]
        return rigid.cast_rays(qpos, system.replace(geom_size=size), origins, directions).dist.sum()

    by_qpos, by_size = jax.grad(distances, (0, 1))(system.qpos0, system.geom_size)
    np.testing.assert_allclose(by_qpos[:3], [-0.15 / 0.2, 0, -1], atol=1e-5)
    np.testing.assert_allclose(by_size[:, 0], [0, -0.25 / 0.2], atol=1e-5)


def test_lidar_and_height_scan_follow_their_frame():
    """Each environment has hills of its own, and all are far from the origin."""
    rng, at = np.random.default_rng(4), np.array([1000, 2000, 0])
    model = small(
        f'<geom type="hfield" hfield="hills" pos="{numbers(at)}"/>',
        '<hfield name="hills" size="1.5 2 .5 .1" nrow="20" ncol="30"/>',
        '<geom size=".2"/><site name="eye" pos=".1 0 0" euler="0 20 0"/>',
    )
    hills = rng.random((2, 600)).astype(np.float32)
    system = rigid.load(model).replace(hfield_data=jnp.asarray(hills))
    qpos = shaken(model, rng, 2) * [0.5, 0.5, 0, 1, 1, 1, 1] + [*at[:2], 1, 0, 0, 0, 0]
    state, elevation = rigid.make_state(system, 2).replace(qpos=qpos), np.radians([-60, -30, 5])
    fans = rigid.lidar(state, system, site="eye", azimuth=40, elevation=elevation)
    scans = rigid.height_scan(state, system, body="robot", size=(3.2, 1.0), spacing=0.2, below=3)
    assert scans.shape == (2, 17, 6) and (scans == 3).any()
    for k in range(2):
        model.hfield_data = hills[k]
        data = posed(model, qpos[k])
        around, up = np.meshgrid(np.arange(40) * np.pi / 20, elevation)
        local = np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)], -1)
        expected = mj_rays(model, data, data.site_xpos[0], local @ data.site_xmat.reshape(3, 3).T, exclude=1)
        assert_as_mujoco(jax.tree.map(lambda x, k=k: x[k], fans), expected)

        heading = np.exp(1j * np.arctan2(data.xmat[1, 3], data.xmat[1, 0]))
        grid = heading * (np.linspace(-1.6, 1.6, 17)[:, None] + 1j * np.linspace(-0.5, 0.5, 6))
        origins = data.xpos[1] + np.stack([grid.real, grid.imag, 0 * grid.real], -1)
        dist = mj_rays(model, data, origins, [0, 0, -1], exclude=1)[0]
        np.testing.assert_allclose(scans[k], np.where(dist < 0, 3, dist), atol=1e-5)


RING = '<mesh name="ring" builtin="supertorus" params="8 .4 1 1" scale=".3 .3 .5"/>'


@pytest.mark.slow
def test_a_stack_of_objects_that_was_saved(tmp_path):
    bodies = [
        '<geom type="mesh" mesh="ring"/><geom size=".1" pos="0 0 .4"/>',
        '<geom type="box" size=".3 .2 .1"/>',
    ]
    models = [small('<geom type="plane" size="0 0 1"/>', RING, body) for body in bodies]
    ps.save(tmp_path / "stack.npz", rigid.stack([rigid.load(model) for model in models], [1, 0, 1]))
    system, rng = ps.load(tmp_path / "stack.npz"), np.random.default_rng(5)
    qpos, rays = shaken(models[0], rng, 3), random_rays(rng, (2000,), (0, 0, 1))
    expected = stacked(mj_rays(models[k], posed(models[k], x), *rays) for k, x in zip([1, 0, 1], qpos))
    assert set(expected[1][1]) == {-1, 0, 1, 2}
    assert_as_mujoco(rigid.cast_rays(qpos, system, *rays), expected)


@pytest.mark.slow
def test_vmap_gives_what_a_batch_does():
    model, rng = jumble(6), np.random.default_rng(6)
    system, qpos, rays = rigid.load(model), shaken(model, rng, 3), random_rays(rng, (3, 500))
    hits = jax.jit(jax.vmap(rigid.cast_rays, (0, None, 0, 0)))(qpos, system, *rays)
    assert_as_mujoco(hits, stacked(mj_rays(model, posed(model, x), *own) for x, *own in zip(qpos, *rays)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_batch_stays_on_its_devices(kind):
    system = rigid.load(small('<geom type="plane" size="0 0 1"/>'))
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("envs",), (kind,)), jax.P("envs"))
    heights = np.arange(1.0, 9)
    qpos = jax.device_put(jnp.tile(system.qpos0, (8, 1)).at[:, 2].set(heights), sharding)
    camera = rigid.FreeCamera(pos=(0, 0, 1), lookat=(0, 0, 0), body="robot")
    scan = rigid.height_scan(qpos, system, body="robot")
    depth = rigid.render(qpos, system, camera=camera, size=(8, 8), rgb=False).depth
    hits = rigid.cast_rays(qpos, system, [0, 0, 10], [0, 0, -1])
    np.testing.assert_allclose(np.asarray(scan)[:, 0, 0], heights, rtol=1e-6)
    np.testing.assert_allclose(np.asarray(depth)[:, 0, 0], heights + 1, rtol=1e-6)
    np.testing.assert_allclose(hits.dist, 9.9 - heights, rtol=1e-6)
    assert all(x.sharding.spec[0] == "envs" for x in (scan, depth, hits.dist))


def test_a_jitted_function_is_not_reused_for_a_model_that_only_looks_different():
    systems = [rigid.load(small("", body=f'<geom size=".25" group="{group}"/>')) for group in (0, 3)]
    cast = jax.jit(lambda x: rigid.cast_rays(x.qpos0, x, [0, 0, 3], [0, 0, -1], groups=[0]).dist)
    np.testing.assert_allclose([cast(system) for system in systems], [1.75, -1])


def test_what_is_not_finite_reads_nan():
    system = rigid.load(small('<geom type="plane" size="0 0 1"/>'))
    qpos = jnp.stack([system.qpos0, system.qpos0.at[3].set(jnp.nan)])
    origins = jnp.array([[0, 0, 3], [jnp.nan, 0, 3], [0, 0, 3], [jnp.inf, 0, 3]])
    hits = rigid.cast_rays(qpos, system, origins, jnp.array([[0, 0, -1], [0, 0, -1], [0, 0, 0], [0, 0, -1]]))
    np.testing.assert_allclose(hits.dist, [[1.9, np.nan, np.nan, np.nan], [np.nan] * 4], rtol=1e-6)


@pytest.mark.parametrize(
    ("call", "arguments", "message"),
    [
        (rigid.cast_rays, {"origins": np.zeros((2, 3)), "directions": np.ones((5, 3))}, r"\(2, 1, 3\)"),
        (rigid.cast_rays, {"origins": np.zeros((3, 5, 3)), "directions": np.ones(3)}, r"\(2, n, 3\)"),
        (rigid.cast_rays, {"origins": np.zeros(2), "directions": np.ones(2)}, r"must be \(3,\)"),
        (rigid.cast_rays, {"origins": np.zeros(3), "directions": np.zeros(3)}, "direction is zero"),
        (rigid.cast_rays, {"origins": 0, "directions": 0, "yaw_only": True}, "needs a frame"),
        (rigid.lidar, {"body": "robot", "groups": [1, 1, 0, 0, 0, 0]}, "flatnonzero"),
        (rigid.lidar, {"body": "robot", "elevation": [-15, 15]}, "radians"),
        (rigid.lidar, {"body": "robot", "exclude": "robit"}, "the model has"),
        (rigid.lidar, {"body": "robot", "max_dist": -1}, "0 or more"),
        (rigid.height_scan, {}, "body= or site="),
        (rigid.height_scan, {"body": "robot", "spacing": 0}, "spacing above 0"),
    ],
)
def test_bad_arguments_are_named(call, arguments, message):
    system = rigid.load(small(""))
    with pytest.raises(ValueError, match=message):
        call(np.tile(system.qpos0, (2, 1)), system, **arguments)

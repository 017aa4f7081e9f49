"""The sensors of shapes, cameras and energy, against MuJoCo's."""

import itertools

import jax
import mujoco
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from pallas_sim import rigid
from tests.rigid import oracle
from tests.rigid.scenes import numbers

SHAPES = {x: f'type="{x}" size=".12 .2 .15"' for x in ("sphere", "capsule", "ellipsoid", "cylinder", "box")}
SHAPES["mesh"] = 'type="mesh" mesh="gem"'
RAY = 'data="dist dir origin point normal depth"'
ASSETS = f"""<mesh name="gem" vertex="{numbers(np.random.default_rng(1).normal(size=36) * 0.1 + 0.03)}"/>
  <mesh name="pad" builtin="plate" params="4 3" scale=".1 .1 .03"/>
  <hfield name="hills" size=".6 .5 .3 .1" nrow="3" ncol="3" elevation="0 1 .3 .6 .2 .9 0 .5 .4"/>"""


def scene(sensors, shapes=tuple(SHAPES), world="", contact="disable"):
    """A free body for each shape, with a geom of that shape and a larger site."""
    bodies = "".join(
        f'<body name="{x}"><freejoint/><geom name="{x}" {SHAPES[x]}/>'
        f'<site name="{x}" {SHAPES[x].replace(".12 .2 .15", ".3 .25 .35")} pos=".02 0 0" euler="10 20 0"/>'
        "</body>"
        for x in shapes
    )
    xml = f"""<mujoco><option><flag contact="{contact}"/></option><asset>{ASSETS}</asset><worldbody>
      <geom name="floor" type="plane" size="2 2 1" pos="0 0 -.4"/>{bodies}{world}
    </worldbody><sensor>{sensors}</sensor></mujoco>"""
    return oracle.converged(mujoco.MjModel.from_xml_string(xml))


def scattered(model, count=32, spread=0.3):
    rng, snapshots = np.random.default_rng(0), [mujoco.MjData(model) for _ in range(count)]
    for now in snapshots:
        now.qpos, now.qvel = rng.uniform(-spread, spread, model.nq), rng.normal(size=model.nv)
        mujoco.mj_normalizeQuat(model, now.qpos)
        mujoco.mj_forward(model, now)
    return snapshots


def readings(model, snapshots):
    system = rigid.load(model)
    return np.asarray(
        jax.jit(lambda x: rigid.forward(x, system).sensordata)(oracle.state_of(system, snapshots))
    )


def assert_read_alike(model, snapshots, rtol=1e-6):
    """Returns MuJoCo's readings, in which every sensor must vary."""
    for now, ours in zip(snapshots, readings(model, snapshots)):
        oracle.assert_sensors_match(model, now, ours, rtol)
    expected = np.array([now.sensordata for now in snapshots])
    assert np.add.reduceat(np.ptp(expected, axis=0), model.sensor_adr).all()
    return expected


def assert_slopes_alike(model, snapshots, rtol=1e-4):
    """Along one random direction in qpos, for each environment."""
    system, rng = rigid.load(model), np.random.default_rng(0)
    state, weights, way = (
        oracle.state_of(system, snapshots),
        rng.normal(size=model.nsensordata),
        rng.normal(size=model.nq),
    )

    def ours(qpos):
        return (rigid.forward(state.replace(qpos=qpos), system).sensordata @ weights).sum()

    def theirs(now, qpos):
        now.qpos = qpos
        mujoco.mj_forward(model, now)
        return now.sensordata @ weights

    # MuJoCo's searches jump by their tolerance here and there, so take the median of three differences.
    shifts = 1e-6 * np.array([-1.5, -0.5, 0.5, 1.5])
    values = [[theirs(now, q + x * way) for x in shifts] for now, q in zip(snapshots, np.asarray(state.qpos))]
    expected = np.median(np.diff(values), axis=1) / 1e-6
    np.testing.assert_allclose(jax.jit(jax.grad(ours))(state.qpos) @ way, expected, rtol=rtol)


def between(first, second, cutoff=0.3):
    return "".join(
        f'<{kind} {first} {second} cutoff="{cutoff}"/>' for kind in ("distance", "normal", "fromto")
    )


FEW = between('geom1="box"', 'geom2="sphere"') + between('body1="sphere"', 'geom2="floor"', cutoff=0.2)


def test_distances_normals_and_nearest_points(x64):
    model = scene(FEW + between('site1="sphere"', 'body2="box"', cutoff=0), ("sphere", "box"))
    expected = assert_read_alike(model, scattered(model))
    assert expected[:, 0].min() < 0 < expected[:, 0].max() == 0.3


@pytest.mark.slow
def test_distances_between_all_shapes(x64):
    pairs = itertools.combinations(["floor", *SHAPES], 2)
    sensors = "".join(between(f'geom1="{b}"', f'geom2="{a}"') for a, b in pairs)
    sensors += "".join(between(f'site1="{x}"', 'geom2="box"') for x in ("mesh", "cylinder"))
    sensors += between('body1="twin"', 'body2="box"')
    twin = '<geom type="box" size=".1 .05 .1"/><geom size=".1" pos=".2 0 0"/>'
    model = scene(sensors, world=f'<body name="twin"><freejoint/>{twin}</body>')
    snapshots = scattered(model, spread=0.5)
    # Between curved shapes, a search that has the distance to 1e-7 has the direction to about its root.
    expected = assert_read_alike(model, snapshots, rtol=5e-4)
    np.testing.assert_allclose(readings(model, snapshots)[:, ::10], expected[:, ::10], atol=1e-6)


CAMERAS = """<geom type="hfield" hfield="hills" pos="0 0 -.3" euler="10 0 20"/>
  <body name="head" pos="0 0 .9"><joint type="ball" stiffness="3 .5 .2"/><geom size=".01" pos=".1 0 0"/>
    <camera name="fixed" resolution="3 2" fovy="70"/>
    <camera name="lens" resolution="2 3" sensorsize=".02 .03" focal=".03 .04" principal=".002 .01"/>
    <camera name="flat" resolution="2 2" projection="orthographic" fovy=".5"/>
    <camera name="track" mode="track" pos=".1 0 .2" euler="5 0 30" resolution="2 1"/>
    <camera name="trackcom" mode="trackcom" pos=".1 0 .2" euler="0 9 0"/>
    <camera name="aim" mode="targetbody" target="box" pos=".1 0 0" resolution="2 2"/>
    <camera name="aimcom" mode="targetbodycom" target="head" pos="0 .3 .1"/>
    <body name="hub"><joint type="slide" stiffness="20 3 1" springref=".1"/><geom size=".01"/></body>
  </body>"""
OPTICS = "".join(
    f'<rangefinder camera="{x}" {RAY} cutoff="1.4"/>' for x in ("fixed", "lens", "flat", "track", "aim")
)
OPTICS += "".join(f'<camprojection camera="{x}" site="box"/>' for x in ("fixed", "lens", "track"))
OPTICS += "".join(
    f'<{kind} objtype="site" objname="box" reftype="camera" refname="{x}"/>'
    for kind in ("framepos", "framequat", "framelinvel")
    for x in ("trackcom", "aim", "aimcom")
)
OPTICS += f'<rangefinder site="box" {RAY}/><rangefinder site="box" cutoff=".3"/><e_potential/>'


def test_cameras_rays_and_potential_energy(x64):
    model = scene(OPTICS, world=CAMERAS)
    model.jnt_stiffness[0], model.jnt_stiffnesspoly[0] = 2, (1, 3)
    snapshots = scattered(model, 64)
    for now in snapshots:
        now.qpos[-5] += 2  # the head looks roughly down
        mujoco.mj_forward(model, now)
    assert_read_alike(model, snapshots)


def test_points_inside_sites(x64):
    kinds = itertools.cycle(("body", "xbody", "geom", "site"))
    others = zip(SHAPES, np.roll(list(SHAPES), 1), kinds)
    model = scene(
        "".join(f'<insidesite site="{a}" objtype="{kind}" objname="{b}"/>' for a, b, kind in others)
    )
    assert_read_alike(model, scattered(model, 256, 0.2))


def enclosures(pairs):
    return "".join(f'<insidesite site="{a}" objtype="body" objname="{b}" enclosed="true"/>' for a, b in pairs)


@pytest.mark.slow
def test_how_far_shapes_jut_out_of_sites(x64):
    """MuJoCo's search gives a lower bound, so the judge of a difference is a dense sample of directions."""
    pairs = list(itertools.permutations(SHAPES, 2))
    model = scene(enclosures(pairs))
    snapshots = scattered(model, 16, 0.08)
    found, expected = readings(model, snapshots), np.array([now.sensordata for now in snapshots])
    assert expected.min() < 0 < expected.max()
    assert (found > expected - 1e-6).all()
    for env, k in np.argwhere(found > expected + 1e-6):
        np.testing.assert_allclose(found[env, k], sampled_excess(model, snapshots[env], *pairs[k]), atol=1e-4)


def sampled_excess(model, now, site, geom):
    """The most among random directions, in ever smaller clouds around the best ones so far."""
    rng, best = np.random.default_rng(0), np.zeros((50, 3))
    for spread in 0.4 ** np.arange(14):
        ways = np.repeat(best, 100, axis=0) + spread * rng.normal(size=(5000, 3))
        ways /= np.linalg.norm(ways, axis=1, keepdims=True)
        beyond = reach(model, model.geom(geom), now.geom(geom), ways)
        beyond -= reach(model, model.site(site), now.site(site), ways)
        best = ways.reshape(50, 100, 3)[np.arange(50), beyond.reshape(50, 100).argmax(axis=1)]
    return beyond.max()


def reach(model, shape, placed, ways):
    """How far a geom or a site, which is named for its type, extends in each direction."""
    local, size = ways @ placed.xmat.reshape(3, 3), shape.size
    corners = model.mesh_vert[: model.mesh_vertnum[0]].astype(float)
    if hasattr(shape, "contype"):
        of_mesh = (local @ corners.T).max(axis=1)
    else:  # a site keeps the frame in which its mesh was written
        written = Rotation.from_quat(np.roll(model.mesh_quat[0], -1)).apply(corners) + model.mesh_pos[:1]
        of_mesh = (local @ written.T).max(axis=1)
    from_center = {
        "sphere": size[0],
        "capsule": size[0] + size[1] * abs(local[:, 2]),
        "ellipsoid": np.linalg.norm(local * size[None], axis=1),
        "cylinder": size[0] * np.hypot(*local.T[:2]) + size[1] * abs(local[:, 2]),
        "box": abs(local) @ size,
        "mesh": of_mesh,
    }
    return ways @ placed.xpos + from_center[shape.name]


PAD = """<body name="pad"><freejoint/><geom type="box" size=".1 .1 .03"/>
  <site name="skin" type="mesh" mesh="gem"/>
  <geom name="pad" type="mesh" mesh="pad" contype="0" conaffinity="0"/></body>"""
FEELING = '<tactile geom="pad" mesh="pad"/><tactile geom="sphere" mesh="gem"/>'


@pytest.mark.slow
def test_tactile_pads(x64):
    model = scene(FEELING, world=PAD, contact="enable")
    assert_read_alike(model, scattered(model, 64, 0.4))


@pytest.mark.slow
def test_contacts_in_a_mesh_site(x64):
    model = scene('<touch site="skin"/><contact site="skin"/>', ("sphere",), PAD, "enable")
    assert_read_alike(model, scattered(model, 64, 0.15))


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        lambda: scene(FEW + between('site1="mesh"', 'geom2="box"') + enclosures([("box", "mesh")])),
        lambda: scene(OPTICS, world=CAMERAS),
        lambda: scene(FEELING, ("sphere", "capsule"), PAD, "enable"),
    ],
    ids=["distances", "optics", "tactile"],
)
def test_the_slopes_are_those_of_mujocos_readings(x64, model):
    model = model()
    assert_slopes_alike(model, scattered(model, 8, 0.2))

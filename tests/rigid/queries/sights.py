"""Scenes to look at, and what MuJoCo's rays find in them."""

import mujoco
import numpy as np

from tests.rigid.scenes import numbers

SOLIDS = ("sphere", "capsule", "ellipsoid", "cylinder", "box")


def jumble(seed, copies=1, at=(0, 0, 0), extra="", head=""):
    """Every shape, fixed, on a nested fixed body, on free bodies and on a mocap body, in groups 0 to 3."""
    rng = np.random.default_rng(seed)

    def pose(reach):
        return f'pos="{numbers(rng.uniform(-reach, reach, 3))}" quat="{numbers(rng.normal(size=4))}"'

    def geoms(reach):
        kinds = [f'type="{x}" size="{numbers(rng.uniform(0.1, 0.3, 3))}"' for x in SOLIDS * copies]
        kinds += ['type="mesh" mesh="ring"', 'type="mesh" mesh="wedge"'] * copies
        return "".join(f'<geom {x} {pose(reach)} group="{rng.integers(4)}"/>' for x in kinds)

    def placed(offset):
        return f'pos="{numbers(np.add(at, offset))}"'

    return mujoco.MjModel.from_xml_string(f"""<mujoco>{head}
      <default><geom contype="0" conaffinity="0"/></default>
      <asset>
        <hfield name="hills" size="1.5 1.2 .5 .2" nrow="7" ncol="9" elevation="{numbers(rng.random(63))}"/>
        <mesh name="ring" builtin="supertorus" params="12 .4 1 1" scale=".3 .3 .5"/>
        <mesh name="wedge" vertex="0 0 0  .5 0 0  0 .4 0  0 0 .3"/>
      </asset>
      <worldbody>
        <geom type="plane" size="0 0 1" {placed([0, 0, -2])}/>
        <geom type="plane" size="1 .5 1" {placed([0, 1.5, 0])} euler="80 10 0"/>
        <geom type="hfield" hfield="hills" {placed([0, 0, -1.25])} euler="10 0 20"/>
        <geom type="box" size="1 1 1" {placed([0, 0, 0])} rgba="1 1 1 0"/>
        <body name="shelf" {placed([0, 0, 0])} euler="0 0 90"><body {pose(0.1)}>{geoms(1.5)}</body></body>
        <body name="robot" {placed([0.5, 0, 0])}><freejoint/>{geoms(1)}
          <site name="eye" {pose(0.3)}/>{extra}
          <body name="arm" {pose(0.5)}><joint/>{geoms(1)}</body>
        </body>
        <body name="hand" mocap="true" {placed([-1, 0, 1])}><geom type="box" size=".2 .3 .1"/></body>
      </worldbody></mujoco>""")


def shaken(model, rng, count):
    """(count, nq) poses near the default one, which float32 holds exactly."""
    qpos = np.tile(model.qpos0, (count, 1))
    for own in qpos:
        mujoco.mj_integratePos(model, own, rng.normal(size=model.nv), 0.5)
    return qpos.astype(np.float32).astype(float)


def posed(model, qpos, mocap_pos=None):
    data = mujoco.MjData(model)
    data.qpos = qpos
    if mocap_pos is not None:
        data.mocap_pos = mocap_pos
    mujoco.mj_forward(model, data)
    return data


def mj_rays(model, data, origins, directions, groups=None, static=True, exclude=-1):
    """The distances, the geoms and the normals."""
    origins, directions = np.broadcast_arrays(origins, directions)
    mask = None if groups is None else np.isin(np.arange(6), groups).astype(np.uint8)
    dist, geom = np.zeros(origins.shape[:-1]), np.zeros((*origins.shape[:-1], 1), np.int32)
    normal = np.zeros(origins.shape)
    for k in np.ndindex(dist.shape):
        ray = np.array(origins[k], float), np.array(directions[k], float)
        dist[k] = mujoco.mj_ray(model, data, *ray, mask, static, exclude, geom[k], normal[k])
    return dist, geom[..., 0], normal


def random_rays(rng, shape, at=(0, 0, 0)):
    """Of any length, and as float32 holds them."""
    origins, directions = rng.uniform(-2, 2, (*shape, 3)), rng.normal(size=(*shape, 3))
    return tuple(x.astype(np.float32).astype(float) for x in (origins + at, directions - origins / 2))

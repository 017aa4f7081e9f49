"""Scenes to plan in, and MuJoCo's judgement of a path."""

import itertools

import mujoco
import numpy as np

ARM = 4  # joints of the cell's arm, which come first
HANDLE = "0 0 -.02  .03 0 0  0 .03 0  -.03 0 0  0 -.03 0  0 0 .04  .02 .02 .03"


def cell(at="0 0 0"):
    """An arm with coupled fingers, a floor, a sheet of 1 mm, a box on a table, a ball joint and a drawer."""
    x, y, z = map(float, at.split())
    return mujoco.MjModel.from_xml_string(f"""<mujoco><compiler angle="radian"/>
      <asset><mesh name="palm" vertex="{HANDLE}"/></asset>
      <worldbody>
        <geom name="floor" type="plane" size="0 0 1" pos="0 0 {z}"/>
        <body name="base" pos="{x} {y} {z + 0.3}">
          <joint name="turn"/><geom size=".04"/>
          <body pos="0 0 .06">
            <joint name="lift" axis="0 1 0" range="-1.6 1"/>
            <geom name="upper" type="capsule" size=".025" fromto=".04 0 0 .3 0 0"/>
            <body pos=".3 0 0">
              <joint name="bend" axis="0 1 0" range="-2.4 2.4"/>
              <geom name="fore" type="cylinder" size=".02" fromto=".03 0 0 .22 0 0"/>
              <body name="hand" pos=".26 0 0">
                <joint name="wrist" axis="0 1 0" range="-1.5 1.5"/><geom name="palm" type="mesh" mesh="palm"/>
                <body pos=".06 .02 0"><joint name="left" type="slide" axis="0 1 0" range="0 .02"/>
                  <geom name="left" type="box" size=".03 .004 .008"/></body>
                <body pos=".06 -.02 0"><joint name="right" type="slide" axis="0 -1 0" range="0 .02"/>
                  <geom name="right" type="box" size=".03 .004 .008"/></body>
        </body></body></body></body>
        <body name="sheet" mocap="true" pos="{x + 0.5} {y} {z + 0.31}">
          <geom name="sheet" type="box" size=".25 .0005 .3"/></body>
        <body pos="{x + 0.35} {y + 0.6} {z + 0.15}"><geom name="table" type="box" size=".15 .15 .15"/></body>
        <body name="box" pos="{x + 0.35} {y + 0.55} {z + 0.3597}">
          <freejoint name="box"/><geom name="box" type="box" size=".017 .017 .06"/></body>
        <body pos="{x - 0.5} {y} {z + 0.9}"><joint name="swing" type="ball"/>
          <geom name="bob" type="ellipsoid" size=".05 .08 .2" pos="0 0 -.3"/></body>
        <body pos="{x} {y - 0.6} {z + 0.049}"><joint name="drawer" type="slide" axis="1 0 0" range="-.5 .5"/>
          <geom name="drawer" type="box" size=".1 .1 .05"/></body>
      </worldbody>
      <equality><joint joint1="left" joint2="right"/></equality></mujoco>""")


def puck(walls, joint='range="-1 1"', radius=0.01):
    """A ball that slides in a plane, among boxes that are each given as x, y and two half-widths."""
    boxes = "".join(f'<geom type="box" pos="{x} {y} 0" size="{a} {b} .1"/>' for x, y, a, b in walls)
    slides = "".join(f'<joint type="slide" axis="{axis}" {joint}/>' for axis in ("1 0 0", "0 1 0"))
    ball = f'<body>{slides}<geom size="{radius}" mass="1"/></body>'
    return mujoco.MjModel.from_xml_string(f"<mujoco><worldbody>{boxes}{ball}</worldbody></mujoco>")


def along(plan, k=(), stride=0.002):
    """Configurations at most `stride` apart on one path of a plan."""
    path = np.asarray(plan.qpos[k][: plan.count[k]], float)
    legs = [np.linspace(a, b, 2 + int(np.linalg.norm(b - a) / stride)) for a, b in itertools.pairwise(path)]
    return np.concatenate(legs)


def gaps(model, configurations, geoms, within=0.0):
    """For each qpos, the least distance that MuJoCo finds from any of these geoms, up to `within`."""
    model = model.__copy__()
    model.geom_margin[geoms] = within
    data, least = mujoco.MjData(model), []
    for data.qpos in configurations:
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        counts = np.isin(data.contact.geom, geoms).any(axis=1)
        least.append(data.contact.dist[counts].min(initial=within))
    return np.array(least)


def geoms_under(model, body):
    return np.flatnonzero(model.body_rootid[model.geom_bodyid] == model.body(body).id)


def free_poses(model, count, seed, body="base", joints=ARM, within=0.0):
    """Random values of the first joints, at which the robot keeps its distance."""
    rng = np.random.default_rng(seed)
    low, high = np.where(model.jnt_limited[:joints, None], model.jnt_range[:joints], [[-3, 3]]).T
    qpos = np.tile(model.qpos0, (20 * count, 1))
    qpos[:, :joints] = rng.uniform(low, high, (len(qpos), joints))
    qpos = qpos.astype(np.float32)
    is_free = gaps(model, qpos, geoms_under(model, body), within + 1e-3) >= within + 1e-3
    assert is_free.sum() >= count
    return qpos[is_free][:count]

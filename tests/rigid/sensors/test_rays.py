"""Rangefinders against MuJoCo's, in float64."""

import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from tests.rigid.scenes import model_of, numbers

pytestmark = pytest.mark.usefixtures("x64")


def test_rangefinders_meet_every_shape():
    shapes = ("sphere", "capsule", "ellipsoid", "cylinder", "box")
    geoms = [f'type="{shape}" size="0.3 0.2 0.4"' for shape in shapes]
    geoms += ['type="mesh" mesh="dent"', 'type="box" size=".5 .5 .5" rgba="1 1 1 0"']
    rng, angles = np.random.default_rng(0), np.linspace(0, 2 * np.pi, len(geoms), endpoint=False)
    world = '<geom type="plane" size="2 1 1" pos="0 0 -1"/>'
    world += '<geom type="hfield" hfield="hills" pos="0 0 -0.7" euler="10 0 20"/>'
    for geom, angle in zip(geoms, angles):
        world += (
            f'<geom {geom} pos="{np.cos(angle)} {np.sin(angle)} 0" quat="{numbers(rng.normal(size=4))}"/>'
        )
    world += '<body><freejoint/><geom size="0.1"/><site name="eye"/></body>'
    extra = f"""<asset><hfield name="hills" size=".6 .5 .3 .1" nrow="4" ncol="5"
        elevation="{numbers(rng.random(20))}"/>
        <mesh name="dent" builtin="supertorus" params="8 .4 1 1" scale=".3 .3 .5"/></asset>
        <sensor><rangefinder site="eye"/></sensor>"""
    model = model_of(world, extra, '<option><flag contact="disable"/></option>')
    system, now, hit = rigid.load(model), mujoco.MjData(model), np.zeros(1, np.int32)
    qpos = np.hstack([rng.uniform(-1, 1, (1500, 3)), rng.normal(size=(1500, 4))])
    found = rigid.forward(rigid.make_state(system, 1500).replace(qpos=qpos), system)
    expected, seen = [], set()
    for now.qpos in qpos:
        mujoco.mj_forward(model, now)
        mujoco.mj_ray(model, now, now.site_xpos[0], now.site_xmat[0, 2::3].copy(), None, True, 1, hit)
        expected.append(now.sensordata.copy())
        seen.add(int(hit[0]))
    assert seen == set(range(-1, 8))
    np.testing.assert_allclose(found.sensordata, expected, atol=1e-6)  # MuJoCo keeps meshes in float32

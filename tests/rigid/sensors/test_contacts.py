"""Contact sensors in all their forms, against MuJoCo's."""

import jax
import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from tests.rigid import oracle

ALL = "found force torque dist pos normal tangent"
SCENE = """<mujoco><option cone="elliptic"/><default><geom condim="6"/></default><worldbody>
  <geom name="floor" type="plane" size="1 1 1" gap=".004"/>
  <site name="zone" type="cylinder" size=".15 .03" pos=".1 0 0"/>
  <body name="sled" pos="0 0 .05" euler="0 1 0"><freejoint/>
    <geom name="runner" type="capsule" size=".05" fromto="-.1 0 0 .1 0 0"/>
    <body name="arm" pos="0 .2 0"><joint axis="1 0 0" damping=".1"/><geom name="hand" size=".05"/></body>
  </body>
  <body name="ball" pos="0 .09 .09"><freejoint/><geom name="ball" size=".06"/></body>
</worldbody><sensor>{}</sensor></mujoco>"""
SENSORS = f"""
  <contact geom1="hand" geom2="floor" reduce="mindist" num="1" data="found"/>
  <contact num="8"/> <contact site="zone" subtree2="sled" cutoff=".5"/>
  <contact subtree1="sled" reduce="mindist" num="4" data="{ALL} linvel angvel"/>
  <contact body1="sled" body2="ball" reduce="maxforce" data="{ALL} linvel angvel"/>
  <contact geom2="floor" reduce="maxforce" num="2" data="{ALL} linvel angvel"/>
  <contact body1="ball" num="3" data="{ALL} linvel angvel"/>
  <contact subtree1="sled" subtree2="sled" data="{ALL} linvel angvel"/>
  <contact subtree1="sled" reduce="netforce" data="{ALL}"/>
  <contact site="zone" reduce="netforce" num="2" data="{ALL}"/>"""


def scene(sensors=SENSORS):
    return oracle.converged(mujoco.MjModel.from_xml_string(SCENE.format(sensors)))


def test_every_form_reads_as_in_mujoco(x64):
    model = scene()
    system, snapshots = rigid.load(model), oracle.trajectory(model, push=2.0)
    found = rigid.forward(oracle.state_of(system, snapshots), system).sensordata
    for now, ours in zip(snapshots, np.asarray(found)):
        mujoco.mj_forward(model, now)
        oracle.assert_sensors_match(model, now, ours)
    is_read = np.any([now.sensordata[model.sensor_adr] for now in snapshots], axis=0)
    assert np.flatnonzero(~is_read).tolist() == [7]  # the sled never touches itself


@pytest.mark.slow
def test_the_slopes_are_those_of_mujocos_readings(x64):
    model = scene()
    system, now = rigid.load(model), oracle.trajectory(model, push=2.0)[3]
    state = oracle.pick(oracle.state_of(system, [now]), 0)
    weights, way = (np.random.default_rng(0).normal(size=n) for n in (model.nsensordata, model.nq))

    def ours(shift):
        return rigid.forward(state.replace(qpos=state.qpos + shift * way), system).sensordata @ weights

    def theirs(shift):
        now.qpos = state.qpos + shift * way
        mujoco.mj_forward(model, now)
        return now.sensordata @ weights

    np.testing.assert_allclose(jax.grad(ours)(0.0), (theirs(1e-7) - theirs(-1e-7)) / 2e-7, rtol=1e-4)

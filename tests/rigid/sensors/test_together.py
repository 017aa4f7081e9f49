"""Contact, distance, camera and delayed sensors at once, in a stack: as users run them, and for a GPU."""

import copy

import jax
import mujoco
import numpy as np
import pytest

from pallas_sim import rigid
from tests.kernels.gpu.compiling import compile_for_gpu

pytestmark = pytest.mark.slow


def scene(shape, x=0):
    return mujoco.MjModel.from_xml_string(f"""<mujoco>
    <asset><mesh name="pad" builtin="plate" params="3 3" scale=".03 .03 .06"/>
      <hfield name="hills" size=".5 .5 .02 .1" nrow="2" ncol="2" elevation="0 .3 .5 1"/></asset>
    <worldbody><geom name="ground" type="hfield" hfield="hills" pos="{x} 0 0"/>
      <body name="object" pos="{x + 0.2} 0 .05"><freejoint/>
        <geom name="object" {shape}/><site name="mark"/></body>
      <body pos="{x + 0.28} 0 .07"><joint name="push" type="slide" axis="1 0 0"/>
        <geom name="finger" size=".04"/>
        <site name="zone" type="box" size=".2 .1 .1"/>
        <camera name="eye" mode="targetbody" target="object" pos="0 .1 .3" resolution="2 2" fovy="10"/></body>
    </worldbody>
    <actuator><motor joint="push" delay=".004" nsample="2"/></actuator>
    <sensor>
      <contact geom1="object" geom2="ground"/> <contact body1="object" reduce="netforce" data="found force"/>
      <contact geom1="finger" reduce="mindist" num="2" data="dist normal linvel"/>
      <distance geom1="finger" geom2="object" cutoff="1" delay=".003" nsample="3" interp="linear"/>
      <normal geom1="finger" geom2="object" cutoff="1"/> <tactile geom="finger" mesh="pad"/> <e_potential/>
      <insidesite site="zone" objtype="geom" objname="object" enclosed="true"/>
      <insidesite site="zone" objtype="site" objname="mark"/> <camprojection camera="eye" site="mark"/>
      <rangefinder camera="eye" data="dist normal depth"/>
    </sensor></mujoco>""")


def stacked(x):
    models = [scene('size=".05"', x), scene('type="capsule" size=".05 .02" euler="80 0 0"', x)]
    for model in models:  # so that both engines have the same numbers
        for name in ("geom_pos", "body_pos", "qpos0"):
            getattr(model, name)[:] = getattr(model, name).astype(np.float32)
    system = rigid.stack([rigid.load(model) for model in models])
    return models, system, rigid.make_state(system, 2).replace(ctrl=[-1.0])


def readings(state, system):
    return rigid.step_with_data(state, system)[1].sensordata


def test_in_float32_far_from_the_origin():
    models, system, _ = stacked(1000)
    runs = [mujoco.MjData(model) for model in models]
    for model, now in zip(models, runs):
        now.ctrl = -1
        mujoco.mj_step(model, now, 5)
    found = jax.jit(readings)(rigid.from_mujoco(runs, system), system)
    for model, now, ours in zip(models, map(copy.copy, runs), np.asarray(found)):
        mujoco.mj_step(model, now)
        np.testing.assert_allclose(ours, now.sensordata, rtol=1e-3, atol=1e-4)


def program():
    _, system, state = stacked(0)
    return readings, (state, system)


@pytest.mark.compiles
def test_they_compile_for_a_gpu():
    (compiled,) = compile_for_gpu(program)
    assert compiled.registers > 0

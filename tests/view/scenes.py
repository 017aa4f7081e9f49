import dataclasses

import mujoco
import numpy as np

import pallas_sim as ps
from pallas_sim import particles
from pallas_sim.view.picture import pictures

ODD_NAME = "</script><b id='bold'>é & $x <!--"

ROOM = """
<mujoco>
  <asset>
    <texture type="skybox" builtin="flat" rgb1="0 1 0" rgb2="0 1 0" width="8" height="48"/>
    <texture name="squares" type="2d" builtin="checker" rgb1="0 0 1" rgb2="1 1 1" width="64" height="64"/>
    <material name="squares" texture="squares"/>
  </asset>
  <default><geom contype="0" conaffinity="0"/></default>
  <worldbody>
    <geom type="plane" size="30 30 1" material="squares"/>
    <geom name="wall" type="box" size="20 0.01 5" pos="0 -0.6 5" rgba="0.5 0.5 0.5 1"/>
    <camera name="fixed" pos="0.3 0.9 0.8" xyaxes="-1 0.3 0 0 -0.3 1" fovy="60"/>
    <camera name="plan" pos="0 0 15" projection="orthographic" fovy="60"/>
    <body name="cart" pos="0 0 0.5">
      <joint type="slide" axis="1 0 0"/>
      <geom name="cart" type="box" size="0.15 0.1 0.1" rgba="1 0 0 1"/>
      <camera name="chase" mode="trackcom" pos="0 1 0" xyaxes="-1 0 0 0 0 1"/>
    </body>
  </worldbody>
</mujoco>"""


def grain_system(walls=(), dim=3, **options):
    return particles.make_system(
        1e-3, [0] * dim, [10] * dim, particles.Hooke(kn=1.0), False, walls=walls, **options
    )


def robot_model():
    """With every kind of geom. The first is a large red box."""
    spec = mujoco.MjSpec.from_string("""
        <mujoco>
          <asset>
            <hfield name="hills" nrow="3" ncol="4" size="1 1 0.2 0.1" elevation="0 1 0 0 1 0 0 1 0 0 1 1"/>
            <mesh name="wedge" vertex="0 0 0 0.3 0 0 0 0.2 0 0 0 0.1"/>
            <material name="red" rgba="1 0 0 1"/>
          </asset>
          <default><geom contype="0" conaffinity="0"/></default>
          <worldbody>
            <geom name="floor" type="plane" size="0 0 1"/>
            <geom name="hills" type="hfield" hfield="hills"/>
            <body pos="0 0 0.6">
              <freejoint/>
              <geom name="trunk" type="box" size="0.5 0.5 0.4" material="red"/>
              <geom name="hidden" size="0.1" group="3"/>
              <body pos="0.6 0 0">
                <joint axis="0 1 0"/>
                <geom name="wedge" type="mesh" mesh="wedge"/>
                <geom name="egg" type="ellipsoid" size="0.1 0.2 0.3" euler="10 20 30"/>
                <geom name="can" type="cylinder" size="0.1 0.2"/>
                <geom name="rod" type="capsule" size="0.05 0.3"/>
              </body>
            </body>
            <body mocap="true" pos="0 0 1.2"><geom name="target" size="0.05"/></body>
          </worldbody>
        </mujoco>""")
    spec.geom("trunk").name = ODD_NAME
    return spec.compile()


def drawn(*arguments, **options):
    scene = ps.show(*arguments, **options)._scene
    scene = dataclasses.replace(scene, captions=[""] * len(scene.captions), legend=None)
    return np.asarray(next(pictures(scene, [len(scene.captions) - 1], (96, 64), (1, 1))), int)


def is_red(image):
    return image[..., 0] > 50 + image[..., 1:].max(2)


def share_of(image, channel):
    """Of the pixels, those that are clearly red (0) or blue (2)."""
    rgb = np.asarray(image.convert("RGB"), int)
    return np.mean(rgb[..., channel] > 60 + np.delete(rgb, channel, 2).max(2))

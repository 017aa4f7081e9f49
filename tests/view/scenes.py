import mujoco
import numpy as np

from pallas_sim import particles

ODD_NAME = "</script><b id='bold'>é & $x <!--"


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


def share_of(image, channel):
    """Of the pixels, those that are clearly red (0) or blue (2)."""
    rgb = np.asarray(image.convert("RGB"), int)
    return np.mean(rgb[..., channel] > 60 + np.delete(rgb, channel, 2).max(2))

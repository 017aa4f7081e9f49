"""A small legged robot in each of the three media."""

import functools

import jax
import mujoco
import numpy as np

from pallas_sim import coupling, mpm, particles, rigid

XML = """
<mujoco>
  <option timestep="0.002" integrator="implicitfast"/>
  <worldbody>
    <body pos="0 0 .12">
      <joint type="slide" axis="0 0 1"/>
      <geom size=".02" mass=".3" contype="0" conaffinity="0"/>
      <site name="imu"/>
      <body name="leg">
        <joint name="hip" axis="0 1 0" damping=".01"/>
        <geom type="capsule" fromto="0 0 0 0 0 -.085" size=".008" mass=".02" conaffinity="0"/>
        <geom pos="0 0 -.1" size=".02" mass=".03" conaffinity="0"/>
        <site name="sole" pos="0 0 -.1" size=".025"/>
        <site name="aside" pos="0 .1 0" size=".01"/>
      </body>
    </body>
  </worldbody>
  <actuator><position joint="hip" kp="2"/></actuator>
  <sensor><accelerometer site="imu"/><force site="imu"/><touch site="sole"/><touch site="aside"/></sensor>
</mujoco>"""
WEIGHT = 0.35 * 9.81
GRAVITY, LOWER, UPPER = [0, 0, -9.81], np.array([-0.05, -0.05, -0.04]), np.array([0.05, 0.05, 0])


def _ground():
    return coupling.RFT(stiffness=2e6, friction=0.5), None


def _grains(**room):
    law = particles.Hooke(kn=2e3, kt=1e3, restitution=0.3, friction=0.5)
    walls = [particles.Box(LOWER, UPPER + 0.3 * np.eye(3)[2])]
    system = particles.make_system(
        2e-4, LOWER, [0.1, 0.1, 0.4], law, periodic=False, gravity=GRAVITY, walls=walls
    )
    r = LOWER[None] + 0.01 * (np.indices((10, 10, 4)).reshape(3, -1).T + 0.5)
    r += np.random.default_rng(0).uniform(-1e-4, 1e-4, r.shape)
    return system, particles.make_state(system, r, rad=0.0049, mass=1e-3, **room)


def _continuum(**room):
    sand = mpm.Sand(young=3e5, poisson=0.3, friction_angle=35.0)
    walls = [mpm.Box(LOWER, UPPER + 0.3 * np.eye(3)[2])]
    system = mpm.make_system(5e-4, [-0.4] * 3, [0.8] * 3, 0.02, sand, gravity=GRAVITY, walls=walls)
    return system, mpm.make_state(system, *mpm.fill(system.replace(walls=()), LOWER, UPPER), 1500.0, **room)


MEDIA = {"ground": _ground, "grains": _grains, "continuum": _continuum}


@functools.cache
def _robot(_precision):
    return rigid.load(mujoco.MjModel.from_xml_string(XML))


def walker(medium="ground", n_envs=None, **room):
    robot = _robot(jax.config.jax_enable_x64)
    medium, bed = MEDIA[medium](**room)
    system = coupling.make_system(robot, medium)
    return coupling.make_state(system, rigid.make_state(robot, n_envs), bed), system

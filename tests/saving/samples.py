"""States and systems that, between them, hold most of the types that are saved.

`python -m tests.saving.samples FILE` writes them, each with its velocities some steps later. That made
version_1.npz, which must stay as it is; a new version of the format gets a file of its own.
"""

import sys

import jax
import mujoco
import numpy as np

import pallas_sim as ps
from pallas_sim import particles, rigid

STEPS = 20

MECHANISM = """
<mujoco>
  <option cone="elliptic" density="1.2"/>
  <asset>
    <hfield name="ground" nrow="2" ncol="2" size="1 1 0.02 0.1" elevation="0 1 0 1"/>
    <mesh name="wedge" vertex="0 0 0 0.2 0 0 0 0.2 0 0 0 0.1"/>
  </asset>
  <worldbody>
    <geom type="hfield" hfield="ground"/>
    <site name="hook" pos="0.2 0 1"/>
    <body pos="0 0 0.012"><freejoint/><geom type="mesh" mesh="wedge"/></body>
    <body name="arm" pos="0 0 0.6">
      <joint name="a" axis="0 1 0"/><geom type="capsule" size="0.02" fromto="0 0 0 0.3 0 0"/>
      <site name="tip" pos="0.1 0 -0.05" zaxis="0 0 -1"/>
      <body pos="0.3 0 0"><joint name="b" axis="0 1 0"/><geom size="0.03" pos="0.1 0 0"/></body>
    </body>
  </worldbody>
  <tendon><spatial name="cord" stiffness="5"><site site="hook"/><site site="tip"/></spatial></tendon>
  <equality><joint joint1="a" joint2="b"/></equality>
  <actuator><general tendon="cord" dyntype="filter" dynprm="0.1"/></actuator>
  <sensor><rangefinder site="tip"/><jointpos joint="a"/></sensor>
</mujoco>"""


def step_of(state):
    return rigid.step if isinstance(state, rigid.State) else particles.step


def motion(state):
    state = particles.join(state) if isinstance(state, particles.Slabs) else state
    return state.qvel if isinstance(state, rigid.State) else state.v


def _grains(law, walls=(), dim=2, **options):
    extras = {name: options.pop(name) for name in ("clump", "spare") if name in options}
    system = particles.make_system(1e-3, [0] * dim, [6] * dim, law, walls=walls, **options)
    r = particles.lattice([0] * dim, [6] * dim, 1.0)[:36]
    return particles.make_state(system, r, 0.505, 1.0, v=np.sin(r @ np.tri(dim)), **extras), system


def gas():
    return _grains(particles.Hooke(kn=1e4, kt=3e3, friction=0.5))


def robots():
    system = rigid.load("quadruped")
    return rigid.make_state(system, 2, "home").replace(qvel=np.full((2, 18), -0.5, np.float32)), system


def walled():
    walls = [
        particles.Plane([0, 0, 0], [0, 0, 1], velocity=[1, 0, 0]),
        particles.Box([0, 0, -1], [6, 6, 6]),
        particles.Cylinder([3, 3, 0], 4.03, omega=[0, 0, 1]),
        particles.Cone([3, 3, 0.9], [0, 0, 1], 1.0, 1.0, 2.0),
        particles.Mesh([[0, 0, 1], [3, 0, 1], [0, 3, 1]], [[0, 1, 2]]),
    ]
    law = particles.Hertz(young=1e5, poisson=0.3, friction=0.4, rolling_friction=0.1)
    return _grains(law, walls, 3, periodic=False, gravity=[0, 0, -1], spare=2)


def bonded():
    law = particles.JKR(young=1e4, poisson=0.3, surface_energy=1.0)
    state, system = _grains(law, bond=particles.Bond(young=1e4), clump=np.r_[0, 0, np.full(34, -1)])
    return particles.bond(state, system, [[10, 11], [20, 21]]), system


def sheared():
    return _grains(particles.WCA(epsilon=1.0), shear_rate=0.1, thermostat=particles.Langevin(0.1, 1.0))


def slabs():
    state, system = gas()
    return particles.split(state, system, devices=jax.devices()[:2]), system


def mechanism():
    system = rigid.load(mujoco.MjModel.from_xml_string(MECHANISM))
    return rigid.make_state(system), system


SAMPLES = {make.__name__: make for make in (gas, robots, walled, bonded, sheared, slabs, mechanism)}


def stepped(samples, step_of=step_of, motion=motion):
    """Each sample after some steps, with its system and its motion as many steps later."""
    saved = {}
    for name, make in samples.items():
        state, system = make()
        state = step_of(state)(state, system, STEPS)
        later = step_of(state)(state, system, STEPS)
        ps.check(later)
        saved[name] = state, system, np.array(motion(later))
    return saved


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    ps.save(sys.argv[1], stepped(SAMPLES))

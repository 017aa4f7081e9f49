"""Small scenes that several tests share, so that they share compiled steps too."""

import jax.numpy as jnp
import mujoco
import numpy as np

import pallas_sim as ps
from pallas_sim import coupling, mpm, rigid

G, CELL, DENSITY, DT = 9.81, 0.02, 1500.0, 2e-3
SAND = mpm.Sand(young=3e5, poisson=0.3, friction_angle=35.0)


def model(bodies, gravity=(0, 0, -G), extra=""):
    option = f'<option timestep="{DT}" gravity="{" ".join(map(str, gravity))}"/>'
    return mujoco.MjModel.from_xml_string(f"<mujoco>{option}<worldbody>{bodies}</worldbody>{extra}</mujoco>")


def free(geoms, pos):
    return f'<body pos="{" ".join(map(str, pos))}"><freejoint/>{geoms}</body>'


def slab(mass, size="0.03 0.03 0.01", friction=0.5):
    return f'<geom type="box" size="{size}" mass="{mass}" friction="{friction}"/>'


def joined(robot, material=SAND, *, origin=0.0, floor=0.0, v=None, qvel=None, dt=5e-4, **options):
    """A robot over a block of 6 x 6 x 3 cells, which stands at the origin in a box of its own width."""
    origin = np.broadcast_to(origin, 3)
    lower, upper = np.add(origin, [-0.06, -0.06, 0]), origin + 0.06
    walls = [mpm.Box(lower + floor, np.add(upper, [0, 0, 0.3]) - floor)]
    options = {"gravity": robot.opt.gravity, "walls": walls, "wall_friction": 0.5} | options
    medium = mpm.make_system(dt, origin - 0.4, [0.8] * 3, CELL, material, **options)
    bed = mpm.make_state(medium, *mpm.fill(medium.replace(walls=()), lower, upper), DENSITY, v=v)
    system = coupling.make_system(rigid.load(robot), medium)
    state = rigid.make_state(system.robot).replace(qpos=robot.qpos0)  # with all its digits
    return coupling.make_state(system, state if qvel is None else state.replace(qvel=qvel), bed), system


def run(state, system, n):
    state = coupling.step(state, system, jnp.int32(n))  # one compile for every n
    ps.check(state)
    return state


def momenta(state, robot):
    """Linear and then angular, of the robot by MuJoCo, and of the particles with their own spin."""
    data = mujoco.MjData(robot)
    data.qpos, data.qvel = state.robot.qpos, state.robot.qvel
    mujoco.mj_forward(robot, data)
    mujoco.mj_subtreeVel(robot, data)
    linear = robot.body_subtreemass[1] * data.subtree_linvel[1]
    own = np.concatenate([linear, data.subtree_angmom[1] + np.cross(data.subtree_com[1], linear)])
    bed, gradient = state.medium, np.asarray(state.medium.gradient, float)
    spin = CELL**2 / 4 * (gradient - gradient.swapaxes(1, 2))[:, [2, 0, 1], [1, 2, 0]]
    each = np.concatenate([bed.v, np.cross(mpm.positions(bed), bed.v) + spin], axis=1)
    return own, np.asarray(bed.mass, float) @ each

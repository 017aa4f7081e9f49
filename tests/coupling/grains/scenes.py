"""Small robots and beds for the tests of robots in grains."""

import functools

import jax.numpy as jnp
import mujoco
import numpy as np

import pallas_sim as ps
from pallas_sim import coupling, particles, rigid

DENSITY = 2500.0
GRAVITY = 9.81
FLOOR = particles.Plane([0, 0, 0], [0, 0, 1])
SAND = particles.Hertz(young=5e6, poisson=0.3, restitution=0.5, friction=0.5)


def load(bodies, more="", timestep=1e-3, gravity=0.0, integrator="Euler"):
    option = f'<option timestep="{timestep}" gravity="0 0 {-gravity}" integrator="{integrator}"/>'
    text = f"<mujoco>{option}<worldbody>{bodies}</worldbody>{more}</mujoco>"
    return rigid.load(mujoco.MjModel.from_xml_string(text))


def mass_of(rad):
    return DENSITY * 4 / 3 * np.pi * rad**3


def settled_bed(side, depth, rad, dt, seed=0):
    """Grains that have rained onto a floor, in a box that is periodic in x and y."""
    rng = np.random.default_rng(seed)
    system = particles.make_system(
        dt,
        [-side / 2, -side / 2, 0],
        [side, side, 4 * depth],
        SAND,
        [True, True, False],
        [0, 0, -GRAVITY],
        [FLOOR],
    )
    spacing = side / np.floor(side / (2.32 * rad))
    height = depth * 0.59 * spacing**3 / (4 / 3 * np.pi * rad**3)
    r = particles.lattice([-side / 2, -side / 2, 0], [side, side, height], spacing * (1 - 1e-9))
    radii = rad * rng.uniform(0.85, 1.15, len(r))
    state = particles.make_state(system, r, radii, mass_of(radii), v=rng.normal(0, 0.1, r.shape))
    state = particles.step(state, system, round((0.15 + (2 * (height - depth) / GRAVITY) ** 0.5) / dt))
    ps.check(state)
    return state, system


def level_of(grains):
    """Twice the height of the centre of mass above the floor."""
    return 2 * float(np.average(grains.r[:, 2], weights=grains.mass))


def crater_depth(grains, medium, diameter, density, fall):
    """How far below the surface the bottom of a ball stops. It starts at the speed of its fall."""
    level, top = level_of(grains), float(np.max(grains.r[:, 2] + grains.rad))
    start = top + diameter / 2
    ball = f'<geom size="{diameter / 2}" density="{density}"/>'
    robot = load(f'<body pos="0 0 {start}"><freejoint/>{ball}</body>', gravity=GRAVITY)
    speed = (2 * GRAVITY * (fall - (top - level))) ** 0.5
    system = coupling.make_system(robot, medium)
    falling = rigid.make_state(robot).replace(qvel=np.array([0, 0, -speed, 0, 0, 0]))
    state = coupling.make_state(system, falling, grains)
    while state.robot.qvel[2] < -0.002 or state.time < 0.05:
        state = coupling.step(state, system, 10)
    ps.check(state)
    return level - (float(state.robot.qpos[2]) - diameter / 2)


# Each with the probe that suits it, and with its bottom at its body's origin.
FEET = {
    "ball": ("ball", 'size="0.02" pos="0 0 0.02"'),
    "hoof": ("ball", 'type="ellipsoid" size="0.032 0.022 0.025" pos="0 0 0.025"'),
    "sole": ("plate", 'type="box" size="0.025 0.015 0.02" pos="0 0 0.02"'),
}


def forces_on_foot(geom, start, medium, medium_state=None):
    """As it sinks at 0.1 m/s from the height `start`: the means from 13 to 23 mm lower, and from 23 to 33."""
    joint, foot = '<joint type="slide" axis="0 0 -1"/>', f'<geom {geom} mass="1e5" friction="0.5"/>'
    robot = load(f'<body pos="0.03 -0.02 {start}">{joint}{foot}</body>')
    system = coupling.make_system(robot, medium)
    state = coupling.make_state(system, rigid.make_state(robot).replace(qvel=jnp.array([0.1])), medium_state)
    final, forces = ps.rollout(coupling.step, state, system, 330, record=lambda state: state.load[1, 2])
    ps.check(final)
    return np.reshape(forces[130:], (2, 100)).mean(axis=1)


SHAPES = ("sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh")
WEDGE = np.array([[x, y, z * (1 if x < 0 else 0.6)] for x in (-1, 1) for y in (-1, 1) for z in (-1, 1)])
MESH = f'<asset><mesh name="wedge" vertex="{" ".join(map(str, 0.01 * WEDGE.ravel()))}"/></asset>'
RAD, COUNT = 0.005, 125


@functools.cache
def _all_shapes():
    kinds = [f'type="{kind}" size="0.01 0.01 0.01"' for kind in SHAPES[:-1]] + ['type="mesh" mesh="wedge"']
    geoms = "".join(f'<geom name="{name}" {kind}/>' for name, kind in zip(SHAPES, kinds))
    return load(f'<body><freejoint/><inertial pos="0 0 0" mass="1" diaginertia="1 1 1"/>{geoms}</body>', MESH)


def probe(shape, size=(0.015, 0.012, 0.018), mass=0.1, gravity=0.0, timestep=1e-3):
    """A free body that shows one shape, and hides the others within. All share one compiled step."""
    robot = _all_shapes()
    sizes = np.where((np.array(SHAPES) == shape)[:, None], np.array([size]), 1e-4)
    return robot.replace(
        geom_size=jnp.asarray(sizes, float),
        geom_pos=jnp.zeros((6, 3)),
        body_mass=jnp.array([0, mass]),
        body_inertia=jnp.array([[0] * 3, [0.4 * mass * max(size) ** 2] * 3]),
        opt=robot.opt.replace(gravity=jnp.array([0, 0, -gravity]), timestep=jnp.asarray(timestep, float)),
    )


def cube_of_grains(spacing=2.1 * RAD):
    jitter = np.random.default_rng(0).uniform(-0.02 * RAD, 0.02 * RAD, (COUNT, 3))
    return (np.indices((5, 5, 5)).reshape(3, -1).T - 2) * spacing + jitter


def medium(law=SAND, dt=2e-5, gravity=0.0, floor=-1.0, side=1.0, origin=(0, 0, 0), **options):
    origin = np.array(origin, float)
    anchor = origin + np.array([-side / 2, -side / 2, floor])
    walls = [particles.Plane(anchor, [0, 0, 1])]
    return particles.make_system(
        dt, anchor, [side, side, 2], law, [True, True, False], [0, 0, -gravity], walls, **options
    )


def coupled(robot, grains, r, pos, qvel=(0,) * 6, v=None, frozen=None, **options):
    """The state and the system of a free body among grains of one size."""
    system = coupling.make_system(robot, grains, **{"geoms_per_grain": 6} | options)
    body = rigid.make_state(robot).replace(qpos=np.array([*pos, 1, 0, 0, 0.0]), qvel=jnp.array(qvel, float))
    bed = particles.make_state(grains, r, RAD, mass_of(RAD), v=v, frozen=frozen, capacity=20)
    return coupling.make_state(system, body, bed), system

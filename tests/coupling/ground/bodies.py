"""One free body of each shape, and the theory's wrench on each by brute force."""

import functools
import itertools

import jax
import jax.numpy as jnp
import mujoco
import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.transform import Rotation

from pallas_sim import coupling, rigid
from pallas_sim.coupling.ground import law

ENVS = 16  # in every test, so that they share one compile
GEOMS = {
    "box": 'size=".05 .05 .01"',
    "sphere": 'size=".04"',
    "capsule": 'size=".02 .06"',
    "ellipsoid": 'size=".05 .03 .02"',
    "cylinder": 'size=".05 .02"',
    "mesh": 'mesh="wedge"',
}
BOX, SPHERE = 0, 1
BODY = '<body><freejoint/><geom type="{}" {} mass="1" conaffinity="0"/></body>'
XML = f"""
<mujoco>
  <option timestep="0.002"/>
  <asset><mesh name="wedge" vertex="0 0 0  .1 0 0  0 .06 0  .1 .06 0  0 0 .04  .02 .06 .05"/></asset>
  <worldbody>
    {"".join(BODY.format(*geom) for geom in GEOMS.items())}
  </worldbody>
</mujoco>"""
MODEL = mujoco.MjModel.from_xml_string(XML)


@functools.cache
def _loaded(_precision):
    return rigid.load(MODEL)


def each(value, *shape):
    return jnp.broadcast_to(jnp.asarray(value, float), (ENVS, *shape))


def scene(pos, quat=(1, 0, 0, 0), qvel=0.0, *, mass=1.0, gravity=9.81, **soil):
    """Each argument is for all bodies and environments alike, or else has those two axes."""
    robot = _loaded(jax.config.jax_enable_x64)
    scale = jnp.pad(each(mass, 6), ((0, 0), (1, 0)))
    robot = robot.replace(
        body_mass=scale,
        body_inertia=scale[..., None] * robot.body_inertia[None],
        opt=robot.opt.replace(gravity=jnp.array([0, 0, -float(gravity)])),
    )
    soil = {"stiffness": 1e6, "friction": 0.4} | soil
    soil |= {name: each(soil[name]) for name in ("stiffness", "friction")}
    system = coupling.make_system(robot, coupling.RFT(**soil))
    parts = [np.broadcast_to(np.asarray(x, float), (ENVS, 6, size)) for x, size in ((pos, 3), (quat, 4))]
    state = rigid.make_state(robot, ENVS).replace(
        qpos=np.concatenate(parts, axis=-1).reshape(ENVS, -1), qvel=each(qvel, 6, 6).reshape(ENVS, -1)
    )
    return coupling.make_state(system, state), system


def run(state, system, n):
    return coupling.step(state, system, jnp.int32(n))


def pushed(state, force):
    """With a force, (envs, 3), on every body."""
    xfrc = state.robot.xfrc_applied.at[:, :, :3].set(each(force, 3)[:, None])
    return state.replace(robot=state.robot.replace(xfrc_applied=xfrc))


def places(state):
    return np.asarray(state.robot.qpos).reshape(ENVS, 6, 7)


def velocities(state):
    return np.asarray(state.robot.qvel).reshape(ENVS, 6, 6)


@functools.cache
def facets(geom):
    """Centres and vector areas of thousands of small triangles, in the body's frame."""
    kind, size = list(GEOMS)[geom], MODEL.geom_size[geom]
    k = np.arange(1500) + 0.5
    z, angle = 1 - k / 750, k * np.pi * (3 - 5**0.5)
    ball = np.column_stack([np.sqrt(1 - z * z) * np.cos(angle), np.sqrt(1 - z * z) * np.sin(angle), z])
    turns = np.arange(96) * np.pi / 48
    points = {
        "box": np.array(list(itertools.product((-1, 1), repeat=3))) * size[None],
        "sphere": size[0] * ball,
        "capsule": np.concatenate([size[0] * ball + [[0, 0, end * size[1]]] for end in (-1, 1)]),
        "ellipsoid": ball * size[None],
        "cylinder": np.array(
            [(size[0] * np.cos(a), size[0] * np.sin(a), e * size[1]) for a in turns for e in (-1, 1)]
        ),
        "mesh": MODEL.mesh_vert.astype(float),
    }[kind]
    points = (
        Rotation.from_quat(MODEL.geom_quat[geom], scalar_first=True).apply(points)
        + MODEL.geom_pos[geom][None]
    )
    hull = ConvexHull(points)
    triangles, normals, done = points[hull.simplices], hull.equations[:, :3], []
    while len(triangles):  # cuts each longest edge in two
        lengths = np.linalg.norm(triangles - np.roll(triangles, -1, axis=1), axis=-1)
        is_small = lengths.max(axis=1) < 0.005
        done.append((triangles[is_small], normals[is_small]))
        order = (lengths.argmax(axis=1)[:, None] + np.arange(3)[None]) % 3
        a, b, c = np.take_along_axis(triangles, order[..., None], axis=1)[~is_small].transpose(1, 0, 2)
        triangles = np.concatenate([np.stack(x, axis=1) for x in ((a, (a + b) / 2, c), ((a + b) / 2, b, c))])
        normals = np.tile(normals[~is_small], (2, 1))
    triangles, normals = map(np.concatenate, zip(*done))
    a, b, c = triangles.transpose(1, 0, 2)
    return triangles.mean(axis=1), normals, np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2


_stresses = jax.jit(jax.vmap(law.resistance, (0, 0, None)))


def exact_wrench(geom, pos, quat, qvel, friction, surface=lambda x, y: 0.0):
    """Force and torque about the centre of mass, for a unit of stiffness; and the integral of the depth."""
    turn = Rotation.from_quat(quat, scalar_first=True)
    centers, normals, areas = facets(geom)
    arms, normals = turn.apply(centers), turn.apply(normals)
    headings = qvel[None, :3] + np.cross(turn.apply(qvel[3:])[None], arms)
    headings /= np.linalg.norm(headings, axis=1, keepdims=True)
    x, y, z = (pos[None] + arms).T
    weights = areas * np.maximum(surface(x, y) - z, 0)
    leads = np.sum(normals * headings, axis=1) >= 0
    forces = (weights * leads)[:, None] * np.asarray(_stresses(normals, headings, friction))
    torques = np.cross(arms - turn.apply(MODEL.body_ipos[geom + 1])[None], forces)
    return np.concatenate([forces.sum(axis=0), torques.sum(axis=0)]), weights.sum()

"""Scenes of convex geoms, and their contacts as we and MuJoCo find them."""

import collections
from typing import NamedTuple

import jax
import mujoco
import numpy as np

from pallas_sim import rigid
from pallas_sim.rigid.api import launch
from pallas_sim.rigid.collision import collide
from pallas_sim.rigid.model.tables import geoms_of
from pallas_sim.rigid.smooth.kinematics import kinematics

CAPACITY = 300
UPRIGHT, ALONG_X, YAWED = [1, 0, 0, 0], [1, 0, 1, 0], [1, 0, 0, 0.3]


def pebble(count, seed, size=(0.09, 0.07, 0.05)):
    points = np.random.default_rng(seed).normal(size=(count, 3))
    return points / np.linalg.norm(points, axis=1, keepdims=True) * [size]


def column(sides, radius, half):
    angles = np.arange(sides) * 2 * np.pi / sides
    return np.array(
        [[radius * np.cos(a), 0.8 * radius * np.sin(a), z] for a in angles for z in (-half, half)]
    )


MESHES = {
    "rock": pebble(14, 0),
    "boulder": pebble(400, 1),
    "nut": column(7, 0.08, 0.03),
    "tile": column(4, 0.12, 0.02),
}
GEOMS = {
    "ball": 'type="sphere" size="0.05"',
    "rod": 'type="capsule" size="0.03 0.09"',
    "egg": 'type="ellipsoid" size="0.04 0.06 0.09"',
    "lentil": 'type="ellipsoid" size="0.08 0.06 0.03"',
    "can": 'type="cylinder" size="0.04 0.08"',
    "coin": 'type="cylinder" size="0.09 0.02"',
    "brick": 'type="box" size="0.1 0.07 0.04"',
    **{name: f'type="mesh" mesh="{name}"' for name in MESHES},
}
HILLS = np.array([3.0, 0, 1])
FLOOR = '<geom name="floor" type="plane" size="0 0 1"/>'


def model_of(names, world=FLOOR, assets="", option=""):
    """A free body for each of these geoms. MuJoCo's own search is told to converge."""
    meshes = "".join(
        f'<mesh name="{k}" vertex="{" ".join(map(str, v.ravel()))}"/>' for k, v in MESHES.items()
    )
    bodies = "".join(f"<body><freejoint/><geom {GEOMS[name]}/></body>" for name in names)
    option = f'<option ccd_tolerance="1e-10" ccd_iterations="200">{option}</option>'
    xml = f"<mujoco>{option}<asset>{meshes}{assets}</asset><worldbody>{world}{bodies}</worldbody></mujoco>"
    return mujoco.MjModel.from_xml_string(xml)


def rough_model(names, roughness=1.0):
    """With a floor, and a height field far from the origin. Only the heights depend on `roughness`."""
    world = f'{FLOOR}<geom type="hfield" hfield="hills" pos="{" ".join(map(str, HILLS))}" euler="0 0 90"/>'
    model = model_of(names, world, '<hfield name="hills" nrow="12" ncol="14" size="1 1 0.1 0.3"/>')
    model.hfield_data = 0.5 + roughness * np.random.default_rng(0).uniform(-0.5, 0.5, model.nhfielddata)
    return model


def scattered(count, bodies, low, high, seed=0):
    rng = np.random.default_rng(seed)
    return np.concatenate(
        [rng.uniform(low, high, (count, bodies, 3)), rng.normal(size=(count, bodies, 4))], 2
    )


def almost_square(poses, tilt, seed=0):
    """The same places, with flat sides and axes nearly in line."""
    rng, turns = np.random.default_rng(seed), np.array([UPRIGHT, ALONG_X, YAWED, [1, 1, 0, 0]])
    quats = turns[rng.integers(0, len(turns), poses.shape[:2])] + tilt * rng.normal(size=poses[..., 3:].shape)
    return np.concatenate([poses[..., :3], quats], axis=2)


def reach(model, data, geom, directions):
    """How far a geom extends along each of some unit vectors, from the definition of its shape."""
    kind, size = mujoco.mjtGeom(model.geom_type[geom]).name[7:], model.geom_size[geom]
    x, y, z = local = (directions @ data.geom_xmat[geom].reshape(3, 3)).T
    if kind == "MESH":
        mesh = model.geom_dataid[geom]
        own = (model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]] @ local).max(axis=0)
    else:
        own = {
            "SPHERE": size[0],
            "CAPSULE": size[0] + size[1] * abs(z),
            "ELLIPSOID": np.linalg.norm(local.T * size, axis=1),
            "CYLINDER": size[0] * np.hypot(x, y) + size[1] * abs(z),
            "BOX": size @ abs(local),
        }[kind]
    return own + directions @ data.geom_xpos[geom]


class Contacts(NamedTuple):
    dist: np.ndarray
    pos: np.ndarray
    normal: np.ndarray


def by_pair(geoms, *fields):
    rows = collections.defaultdict(list)
    for k, pair in enumerate(geoms.tolist()):
        rows[tuple(pair)].append(k)
    return {pair: Contacts(*(np.array(field[ks], float) for field in fields)) for pair, ks in rows.items()}


def theirs(model, qpos):
    """For each pose, the contacts of each pair of geoms."""
    data, found = mujoco.MjData(model), []
    for pose in qpos:
        data.qpos = np.ravel(pose)
        mujoco.mj_kinematics(model, data)
        mujoco.mj_collision(model, data)
        contact = data.contact
        found.append(by_pair(contact.geom, contact.dist, contact.pos, contact.frame[:, :3]))
    return found


def _search(qpos, system):
    return collide(system, kinematics(system, qpos), CAPACITY)[:4]


search = jax.jit(lambda qpos, system: launch.run(_search, qpos, system))


def ours(model, qpos, system=None, batch=512):
    """Likewise. One batch size serves every test, to compile once."""
    system = system or rigid.load(model)
    padded = np.resize(np.asarray(qpos, system.qpos0.dtype), (max(batch, len(qpos)), model.nq))
    total, pair, _, touch = jax.device_get(search(padded, system))
    assert total.max() <= pair.shape[1]
    geoms = geoms_of(system.topology.all_pairs)
    return [by_pair(geoms[pair[k, :n]], *(x[k] for x in touch[:3])) for k, n in enumerate(total[: len(qpos)])]

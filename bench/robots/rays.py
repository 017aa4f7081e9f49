"""Rays and cameras: against mj_multiRay and Embree, beside a quadruped's steps, and for a batch of G1s.

    python -m bench.robots.rays [terrain] [heap] [g1-meshes] [scan] [depth] [model.xml]

Both peers run on all cores. Embree is given the scene as one mesh whose tree is already built, while
`cast_rays` starts from qpos in every call. The G1's meshes come from the package example-robot-data.
"""

import concurrent.futures
import functools
import importlib.metadata
import sys

import jax
import mujoco
import numpy as np
from embreex import mesh_construction, rtcore_scene
from scipy import ndimage

from bench import common
from pallas_sim import rigid
from pallas_sim.rigid.loading.sources import model_path

TARGET_RAYS, TARGET_SCAN = 3, 0.3
POOL = concurrent.futures.ThreadPoolExecutor(common.cores())
FAR_BODY = '<body pos="0 0 -50"><freejoint/><geom size=".1" group="3"/></body>'  # a model needs a joint


def hills(rng, nodes):
    heights = ndimage.gaussian_filter(rng.normal(size=(nodes, nodes)), 3)
    return ((heights - heights.min()) / np.ptp(heights)).ravel()


def fan(rows, columns, low, high):
    around, up = np.meshgrid(np.linspace(0, 2 * np.pi, columns), np.radians(np.linspace(low, high, rows)))
    return np.stack([np.cos(up) * np.cos(around), np.cos(up) * np.sin(around), np.sin(up)], -1).reshape(-1, 3)


def terrain(rng):
    """Lidars of 16 x 256 rays, all of which point down, over 20 m of hills."""
    model = mujoco.MjModel.from_xml_string(f"""<mujoco>
        <asset><hfield name="hills" size="10 10 .6 .1" nrow="257" ncol="257"/></asset>
        <worldbody><geom type="hfield" hfield="hills"/>{FAR_BODY}</worldbody></mujoco>""")
    model.hfield_data = hills(rng, 257)
    origins = rng.uniform([-5, -5, 0.8], [5, 5, 1.2], (16, 3))
    return model, origins, np.tile(fan(16, 256, -60, -10), (16, 1, 1))


def heap(rng):
    """Lidars of 32 x 512 rays among 300 rings and blobs, of 10 meshes with 2,048 to 5,120 triangles each."""
    shapes = ['builtin="supertorus" params="32 .35 1 1"', 'builtin="sphere" params="4"']
    meshes = "".join(
        f'<mesh name="m{k}" {shapes[k % 2]} scale="{_numbers(rng.uniform(0.15, 0.4, 3))}"/>'
        for k in range(10)
    )
    geoms = "".join(
        f"""<geom type="mesh" mesh="m{k % 10}" pos="{_numbers(rng.uniform([-4, -4, 0], [4, 4, 2]))}"
        quat="{_numbers(rng.normal(size=4))}" contype="0" conaffinity="0"/>"""
        for k in range(300)
    )
    model = mujoco.MjModel.from_xml_string(
        f"<mujoco><asset>{meshes}</asset><worldbody>{geoms}{FAR_BODY}</worldbody></mujoco>"
    )
    return model, rng.uniform([-2, -2, 0.5], [2, 2, 1.5], (8, 3)), np.tile(fan(32, 512, -25, 25), (8, 1, 1))


def g1_meshes(rng):
    """Rays at random vertices of a G1, from eight places around it. Neighbours have little in common."""
    spec = meshed_g1()
    spec.delete(spec.geom("floor"))
    model = spec.compile()
    origins = 2 * fan(1, 9, 20, 20)[:8] + [0, 0, 0.5]
    vertices = triangles(model, placed(model, model.qpos0)).mean(1)
    return model, origins, rng.choice(vertices, (8, 8192)) - origins[:, None]


def from_file(path, rng):
    """Lidars of 32 x 512 rays around the middle of a model, of which they see the meshes in groups 0 to 2."""
    model = mujoco.MjModel.from_xml_path(path)
    model.geom_group[model.geom_type != mujoco.mjtGeom.mjGEOM_MESH] = 3
    model.geom_rgba[:, 3] = model.mat_rgba[:, 3] = 1
    vertices = triangles(model, placed(model, model.qpos0)).mean(1)
    origins = rng.uniform(*np.percentile(vertices, [25, 75], axis=0), (8, 3))
    return model, origins, np.tile(fan(32, 512, -25, 25), (8, 1, 1))


def meshed_g1():
    """The G1 of the other benchmarks, which has only capsules, with its maker's meshes added for show."""
    spec = mujoco.MjSpec.from_file(str(common.DATA / "g1" / "scene.xml"))
    files = importlib.metadata.files("example-robot-data")
    meshes = {x.stem: x.locate() for x in files if "g1_description" in x.parts and x.suffix == ".STL"}
    extra = {"torso_link": ["head_link"], "pelvis": ["pelvis_contour_link"]}
    for body in spec.bodies:
        for name in {body.name, *extra.get(body.name, ())} & meshes.keys():
            spec.add_mesh(name=name, file=str(meshes[name]))
            mesh = mujoco.mjtGeom.mjGEOM_MESH
            body.add_geom(type=mesh, meshname=name, group=2, contype=0, conaffinity=0, density=0)
    return spec


def _numbers(values):
    return " ".join(map(str, values))


def placed(model, qpos):
    data = mujoco.MjData(model)
    data.qpos = qpos
    mujoco.mj_kinematics(model, data)
    return data


def triangles(model, data):
    """(n, 3, 3): the meshes and the hills of groups 0 to 2, in the world."""
    found = []
    for geom in np.flatnonzero(model.geom_group < 3):
        k = model.geom_dataid[geom]
        if model.geom_type[geom] == mujoco.mjtGeom.mjGEOM_MESH:
            faces = model.mesh_face[model.mesh_faceadr[k] :][: model.mesh_facenum[k]]
            corners = model.mesh_vert[model.mesh_vertadr[k] + faces]
        else:
            (x, y, z, _), n = model.hfield_size[k], model.hfield_nrow[k]
            grid = np.meshgrid(np.linspace(-x, x, n), np.linspace(-y, y, n))
            nodes = np.stack([*grid, z * model.hfield_data.reshape(n, n)], -1)
            a, b, c, d = nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]
            corners = np.stack([a, b, c, a, c, d], -2).reshape(-1, 3, 3)
        found.append(corners @ data.geom_xmat[geom].reshape(3, 3).T + data.geom_xpos[geom])
    return np.concatenate(found)


def multi_ray(model, data, origins, directions, groups=(1, 1, 1, 0, 0, 0)):
    """One call for each origin, shared out over the threads. `data` has an MjData for each origin."""
    dist, geom = np.empty(directions.shape[:2]), np.empty(directions.shape[:2], np.int32)
    mask, count = np.array(groups, np.uint8), directions.shape[1]

    def cast(k):
        rays = origins[k], directions[k].ravel()
        mujoco.mj_multiRay(model, data[k], *rays, mask, True, -1, geom[k], dist[k], None, count, 1e9)

    list(POOL.map(cast, range(len(origins))))
    return dist


def embree(corners, origins, directions):
    """A function that gives the distances."""
    scene = rtcore_scene.EmbreeScene()
    mesh_construction.TriangleMesh(scene, corners.astype(np.float32))
    ways = directions.astype(np.float32)
    starts = np.ascontiguousarray(np.broadcast_to(origins[:, None], ways.shape), np.float32)
    scene.run(starts[0], ways[0])  # which builds the tree
    return lambda: np.stack(list(POOL.map(functools.partial(scene.run, query="DISTANCE"), starts, ways)))


def require_same(what, ours, theirs):
    """A ray that grazes an edge may go either way."""
    theirs = np.where(theirs > 1e30, -1, theirs)
    differ = np.mean(np.abs(ours - theirs) > 1e-4 * np.maximum(1, theirs))
    common.require_close(f"{what}, the share of rays that differ", differ, 0, 1e-3)


def race_rays(name, scene):
    model, origins, directions = scene(np.random.default_rng(0))
    directions /= np.linalg.norm(directions, axis=-1, keepdims=True)
    system, data = rigid.load(model), [placed(model, model.qpos0) for _ in origins]
    corners = triangles(model, data[0])

    def cast(qpos, system, origins, directions):
        hits = rigid.cast_rays(qpos, system, origins[:, None], directions, groups=(0, 1, 2))
        return hits.dist, hits.geom

    arguments = jax.device_put((system.qpos0, system, origins, directions))
    seconds, program = common.compiled(cast, *arguments)
    runs = {
        "mj_multiRay": functools.partial(multi_ray, model, data, origins, directions),
        "Embree": embree(corners, origins, directions),
        "cast_rays": lambda: program(*arguments)[0],
    }
    dist = np.asarray(runs["cast_rays"]())
    print(f"\n{name}: {len(corners):,} triangles; {np.mean(dist >= 0):.0%} of {dist.size:,} rays hit")
    for peer in ("mj_multiRay", "Embree"):
        require_same(peer, dist, runs[peer]())
    timings = common.interleave(runs)
    common.print_comparison(timings, {"cast_rays": seconds}, dist.size, "rays")
    common.target(
        "cast_rays over mj_multiRay",
        timings["cast_rays"].speedup(timings["mj_multiRay"]),
        at_least=TARGET_RAYS,
    )


def quadruped_on(ground, rng):
    spec = mujoco.MjSpec.from_file(str(model_path("quadruped")))
    if ground == "hills":
        spec.add_hfield(name="hills", size=[10, 10, 0.1, 0.1], nrow=257, ncol=257, userdata=hills(rng, 257))
        floor = spec.geom("floor")
        floor.type, floor.hfieldname, floor.pos = mujoco.mjtGeom.mjGEOM_HFIELD, "hills", [0, 0, -0.1]
    return spec.compile()


def race_scan(ground, envs=1024, trips=10):
    """Five steps with fresh random controls, with and without a scan after them."""
    rng = np.random.default_rng(0)
    model = quadruped_on(ground, rng)
    system = rigid.load(model)
    state = rigid.make_state(system, envs, 0)
    state = rigid.step(
        state.replace(qpos=state.qpos.at[:, :2].set(rng.uniform(-8, 8, (envs, 2)))), system, 50
    )
    ctrl = jax.device_put(model.key_ctrl[0] + 0.3 * rng.normal(size=(trips, envs, model.nu)))

    def rollout(scans, state, system, ctrl):
        def trip(state, ctrl):
            state = rigid.step(state.replace(ctrl=ctrl), system, 5)
            return state, rigid.height_scan(state, system, body="trunk") if scans else None

        return jax.lax.scan(trip, state, ctrl)

    programs = [common.compiled(functools.partial(rollout, x), state, system, ctrl)[1] for x in (False, True)]
    runs = {
        name: functools.partial(x, state, system, ctrl) for name, x in zip(("steps", "and scan"), programs)
    }
    end, heights = runs["and scan"]()
    data = placed(model, end.qpos[0])
    middle = mujoco.mj_rayHfield if ground == "hills" else None
    expected = middle(model, data, 0, data.xpos[1], np.array([0, 0, -1.0])) if middle else data.xpos[1, 2]
    print(f"\nA scan of {heights[0, 0].size} points for {envs:,} quadrupeds on {ground}")
    common.require_close("the height in the middle", float(heights[-1, 0, 8, 5]), expected, 1e-5)
    runs["steps"]()
    timings = common.interleave(runs, 7)
    common.print_comparison(timings, {}, 5 * envs * trips, "steps")
    common.target("added by the scan", timings["steps"].speedup(timings["and scan"]) - 1, at_most=TARGET_SCAN)


def race_depth(envs=256):
    """Each robot has a pose of its own, and fills the height of its image."""
    spec, rng = meshed_g1(), np.random.default_rng(0)
    spec.body("pelvis").add_camera(name="chase", pos=[1.5, -1, 0.3], xyaxes=[1, 1.5, 0, -0.2, 0.13, 1])
    model = spec.compile()
    system = rigid.load(model)
    qpos = np.tile(model.key_qpos[0], (envs, 1))
    qpos[:, 7:] += 0.3 * rng.normal(size=(envs, model.nq - 7))
    data, rows = [placed(model, x) for x in qpos[:32]], []
    for own in data:
        mujoco.mj_camlight(model, own)
    x, y = np.meshgrid(*[np.tan(np.pi / 8) * ((np.arange(64) + 0.5) / 32 - 1)] * 2)
    local = np.stack([x, -y, -np.ones_like(x)], -1).reshape(-1, 3)
    rays = (
        np.array([x.cam_xpos[-1] for x in data]),
        np.array([local @ x.cam_xmat[-1].reshape(3, 3).T for x in data]),
    )
    lengths = np.linalg.norm(local, axis=1)
    for name, groups in {"capsules": (0, 3), "meshes": (0, 2)}.items():

        def images(field, qpos, system, groups=groups):
            return getattr(rigid.render(qpos, system, camera="chase", size=(64, 64), groups=groups), field)

        runs = {
            "peer": functools.partial(
                multi_ray, model, data, rays[0], rays[1] / lengths[:, None], np.isin(range(6), groups)
            )
        }
        for field in ("depth", "rgb"):
            program = common.compiled(functools.partial(images, field), qpos, system)[1]
            runs[field] = functools.partial(program, jax.device_put(qpos), system)
        dist = runs["peer"]()
        require_same(
            name, np.reshape(runs["depth"]()[:32], dist.shape), np.where(dist < 0, -1, dist / lengths)
        )
        runs["rgb"]()
        seconds = {key: x.seconds for key, x in common.interleave(runs).items()}
        rows.append([name, envs / seconds["depth"], envs / seconds["rgb"], len(data) / seconds["peer"]])
    print(f"\nImages of 64 x 64 a second, for {envs} G1s; the meshes have {model.nmeshface:,} triangles")
    common.print_table(["", "Depth", "Colour, with shadows", "Depth by mj_multiRay"], rows)


PARTS = {
    "terrain": functools.partial(race_rays, "terrain", terrain),
    "heap": functools.partial(race_rays, "heap", heap),
    "g1-meshes": functools.partial(race_rays, "G1", g1_meshes),
    "scan": lambda: [race_scan(ground) for ground in ("a plane", "hills")],
    "depth": race_depth,
}

if __name__ == "__main__":
    print(common.hardware())
    for part in sys.argv[1:] or PARTS:
        PARTS.get(part, functools.partial(race_rays, part, functools.partial(from_file, part)))()

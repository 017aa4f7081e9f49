"""The robots of the example-robot-data package, unedited, against Pinocchio."""

import importlib
import itertools

import jax
import mujoco
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import rigid
from tests.rigid.loading.urdf.files import example_robots

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*urdf")]
ROBOTS = {
    "Panda": "panda_description/urdf/panda.urdf",
    "UR5": "ur_description/urdf/ur5_robot.urdf",
    "Go2": "go2_description/urdf/go2.urdf",
    "ANYmal C": "anymal_c_simple_description/urdf/anymal.urdf",
    "G1": "g1_description/urdf/g1_29dof_rev_1_0.urdf",
}
ARMS = ("Panda", "UR5")


@pytest.fixture(scope="module")
def folder():
    return example_robots()


@pytest.fixture(scope="module")
def pin():
    return importlib.import_module("pinocchio")


@pytest.mark.parametrize("name", ROBOTS)
def test_mass_matrices_are_pinocchios(x64, folder, pin, name):
    path, rng = str(folder / ROBOTS[name]), np.random.default_rng(0)
    system, model = rigid.load(path, floating=True), pin.buildModelFromUrdf(path, pin.JointModelFreeFlyer())
    dofs = [*range(6), *(system.index("qvel", joint).start for joint in model.names[2:])]
    angles, qpos = rng.uniform(-1, 1, (4, model.nv - 6)), np.tile(system.qpos0, (4, 1))
    qpos[:, np.add(dofs[6:], 1)] = angles  # the base is upright, so both measure its velocity alike
    found = np.asarray(rigid.mass_matrix(rigid.make_state(system, 4).replace(qpos=qpos), system))
    for mass, q in zip(found, angles):
        expected = pin.crba(model, model.createData(), np.concatenate([[0, 0, 0, 0, 0, 0, 1], q]))
        np.testing.assert_allclose(mass[np.ix_(dofs, dofs)], expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("name", ROBOTS)
def test_a_limp_robot_takes_a_thousand_steps_on_a_plane(folder, name):
    system = rigid.load(folder / ROBOTS[name], floating=name not in ARMS, ground=True, visuals=False)
    state = rigid.make_state(system, 8)
    state = state.replace(qvel=0.1 * jax.random.normal(jax.random.key(0), state.qvel.shape))
    state = rigid.step(state, system, 1000)
    ps.check(state)
    assert abs(state.qvel).max() < 50
    if name not in ARMS:
        assert (state.qpos[:, 2] > 0).all() and (state.qpos[:, 2] < 1).all() and state.ncon.min() > 0


def reach_for(model, height):
    """The Panda's joint angles that hold the hand downwards, at this height over the box."""
    data, hand = mujoco.MjData(model), model.body("panda_hand_tcp").id
    data.qpos[:7], jacobian = [0, 0, 0, -2, 0, 2, 0.8], np.zeros((6, model.nv))
    for _ in range(100):
        mujoco.mj_forward(model, data)
        mujoco.mj_jacBody(model, data, jacobian[:3], jacobian[3:], hand)
        turn = np.cross(data.xmat[hand].reshape(3, 3).T, np.diag([1, -1, -1])).sum(axis=0) / 2
        data.qpos[:7] += np.linalg.pinv(jacobian[:, :7]) @ [*([0.5, 0, height] - data.xpos[hand]), *turn] / 2
    return data.qpos[:7].copy()


def test_the_panda_picks_up_a_box(folder):
    spec = rigid.read_urdf(folder / ROBOTS["Panda"], ground=True, actuators="position", visuals=False)
    box = spec.worldbody.add_body(name="box", pos=[0.5, 0, 0.025])
    box.add_freejoint()
    box.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.02, 0.02, 0.025], mass=0.2)
    system, (high, low) = rigid.load(spec), (reach_for(spec.compile(), z) for z in (0.25, 0.035))
    state = rigid.make_state(system)
    state = state.replace(qpos=state.qpos.at[:9].set([*high, 0.04, 0.04]))
    waypoints = np.float32([[*high, 0.04], [*low, 0.04], [*low, 0], [*high, 0], [*high, 0]])
    for start, end in itertools.pairwise(waypoints):
        for ctrl in np.linspace(start, end, 50, dtype=np.float32):
            state = rigid.step(state.replace(ctrl=ctrl), system, 10)
    ps.check(state)
    np.testing.assert_allclose(state.qpos[9:11], [0.5, 0], atol=0.01)
    assert state.qpos[11] > 0.2
    assert abs(state.qvel[9:12]).max() < 0.005  # soft friction creeps, as it does in MuJoCo


def vertices_in_link(model, geom):
    mesh, turn = geom.dataid[0], np.zeros(9)
    mujoco.mju_quat2Mat(turn, geom.quat)
    local = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]]
    return local @ turn.reshape(3, 3).T + geom.pos[None]


def test_every_robot_loads_with_pinocchios_collision_meshes(folder, pin):
    paths = [path for path in sorted(folder.rglob("*.urdf")) if "<link" in path.read_text()]
    assert len(paths) > 60
    for path in paths:
        model = rigid.read_urdf(path, floating=True, ground=True, visuals=False).compile()
        assert rigid.load(model).nv == model.nv
        tree = pin.buildModelFromUrdf(str(path))
        shapes = pin.buildGeomFromUrdf(tree, str(path), pin.COLLISION, package_dirs=[str(folder.parents[1])])
        for shape in shapes.geometryObjects:
            if hasattr(shape.geometry, "vertices"):
                frame = tree.frames[shape.parentFrame]
                placed = frame.placement.actInv(shape.placement)
                expected = shape.geometry.vertices() @ placed.rotation.T + placed.translation[None]
                name = "_collision_".join(shape.name.rsplit("_", 1))
                geoms = map(model.geom, range(model.ngeom))
                pieces = [geom for geom in geoms if f"{geom.name}_".startswith(f"{name}_")]
                found = np.concatenate([vertices_in_link(model, geom) for geom in pieces])
                corners = [[points.min(axis=0), points.max(axis=0)] for points in (found, expected)]
                np.testing.assert_allclose(*corners, atol=1e-4, err_msg=f"{path.name}: {shape.name}")

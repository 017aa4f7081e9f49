"""Seeded problems of path planning for the Panda of example-robot-data, and MuJoCo's verdict on a path.

Every problem has a scene of its own: the furniture and the cans are mocap bodies.
"""

import importlib.metadata
import itertools
from typing import NamedTuple

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from pallas_sim import rigid

ARM = 7  # joints
HOME = np.array([0, -0.785, 0, -2.356, 0, 1.571, 0.785, 0.04, 0.04])
TIP = "panda_hand_tcp"
BOARDS = (0.1, 0.42, 0.74, 1.06)  # heights in m
CANS, CAN = 8, (0.03, 0.07)  # how many, and their radius and half-height in m
_URDF = "cmeel.prefix/share/example-robot-data/robots/panda_description/urdf/panda.urdf"
_SHELF = [((0, 0, z - 0.01), (0.17, 0.45, 0.01)) for z in BOARDS] + [
    ((0, -0.46, 0.53), (0.17, 0.01, 0.53)),
    ((0, 0.46, 0.53), (0.17, 0.01, 0.53)),
    ((0.18, 0, 0.53), (0.01, 0.47, 0.53)),
]
_TABLE = [
    ((0, 0, 0.18), (0.35, 0.7, 0.02)),
    *(((x, y, 0.08), (0.02, 0.02, 0.08)) for x in (-0.3, 0.3) for y in (-0.65, 0.65)),
    ((0.05, 0, 0.4), (0.25, 0.02, 0.2)),  # a divider, with the start on one side and the goal on the other
]


class Problems(NamedTuple):
    start: np.ndarray  # (n, nq)
    goal: np.ndarray  # (n, nq)
    mocap_pos: np.ndarray  # (n, nmocap, 3)
    mocap_quat: np.ndarray  # (n, nmocap, 4)

    def one(self, k):
        return Problems(*(x[k] for x in self))


def make_model(kind):
    path = importlib.metadata.distribution("example-robot-data").locate_file(_URDF)
    spec = rigid.read_urdf(path, ground=True, visuals=False)
    furniture = spec.worldbody.add_body(name=kind, mocap=True, pos=[2, 0, 0])
    for pos, size in _SHELF if kind == "shelf" else _TABLE:
        furniture.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, pos=pos, size=size, contype=0)
    for k in range(CANS):
        can = spec.worldbody.add_body(name=f"can_{k}", mocap=True, pos=[2, 1, 0])
        can.add_geom(type=mujoco.mjtGeom.mjGEOM_CYLINDER, size=[*CAN, 0], contype=0)
    return spec.compile()


class Checker:
    """MuJoCo as a collision checker, with no more work than that needs."""

    def __init__(self, model):
        self.model = model.__copy__()
        self.model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_MULTICCD
        self.data = mujoco.MjData(self.model)
        self.qpos = self.data.qpos

    def set_scene(self, problem):
        self.qpos[:] = problem.start
        self.data.mocap_pos, self.data.mocap_quat = problem.mocap_pos, problem.mocap_quat

    def is_free(self, angles):
        self.qpos[:ARM] = angles
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_collision(self.model, self.data)
        return not self.data.ncon

    def is_path_free(self, path, stride):
        """Whether the arm is free at points that are at most `stride` rad apart."""
        legs = itertools.pairwise(np.asarray(path, float)[:, :ARM])
        points = (np.linspace(a, b, 2 + int(np.linalg.norm(b - a) / stride)) for a, b in legs)
        return all(map(self.is_free, itertools.chain.from_iterable(points)))


def _shelf_layout(rng):
    """The cans, and two poses of the hand that reach into different compartments, in the shelf's frame."""
    cans = [[*rng.uniform([-0.1, -0.4], [0.12, 0.4]), BOARDS[k % 3] + CAN[1]] for k in range(CANS)]
    hands = [
        (
            [*rng.uniform([-0.1, -0.3], [0.02, 0.3]), BOARDS[k] + rng.uniform(0.09, 0.16)],
            Rotation.from_euler("yz", [np.pi / 2, rng.uniform(-0.3, 0.3)]),
        )
        for k in rng.permutation(3)[:2]
    ]
    return cans, hands


def _table_layout(rng):
    """The cans, and two poses of the hand that reach down among them, on either side of the divider."""
    cans = [[*rng.uniform([-0.3, 0.08], [0.3, 0.6]) * [1, (-1) ** k], 0.2 + CAN[1]] for k in range(CANS)]
    hands = [
        (
            [*rng.uniform([-0.25, 0.12], [0.05, 0.45]) * [1, side], rng.uniform(0.23, 0.3)],
            Rotation.from_euler("xz", [np.pi, rng.uniform(-1.5, 1.5)]),
        )
        for side in rng.permutation([-1, 1])
    ]
    return cans, hands


def _reach(checker, pos, turn, rng):
    """Free joint angles that put the hand at a pose, by damped Newton steps from near home, or None."""
    model, data, tip = checker.model, checker.data, checker.model.body(TIP).id
    low, high = model.jnt_range[:ARM].T
    jacobian = np.zeros((6, model.nv))
    goal, rest, error = turn.as_quat(scalar_first=True), np.zeros(4), np.zeros(6)
    for _ in range(4):
        data.qpos[:ARM] = np.clip(HOME[:ARM] + rng.normal(0, 0.7, ARM), low, high)
        for _ in range(40):
            mujoco.mj_kinematics(model, data)
            mujoco.mj_comPos(model, data)
            mujoco.mj_jacBody(model, data, jacobian[:3], jacobian[3:], tip)
            mujoco.mju_mulQuat(rest, goal, data.xquat[tip] * [1, -1, -1, -1])
            mujoco.mju_quat2Vel(error[3:], rest, 1)
            error[:3] = pos - data.xpos[tip]
            if (square := error @ error) < 1e-6:
                break
            arm = jacobian[:, :ARM]
            move = arm.T @ np.linalg.solve(arm @ arm.T + (0.1 * square + 1e-4) * np.eye(6), error)
            data.qpos[:ARM] = np.clip(data.qpos[:ARM] + move, low, high)
        if square < 1e-6 and checker.is_free(data.qpos[:ARM].astype(np.float32)):
            return data.qpos.astype(np.float32)
    return None


def _draw(kind, checker, rng):
    """One problem, or None if the arm cannot take its start or its goal."""
    turn = Rotation.from_euler("z", rng.uniform(-0.5, 0.5))
    center = turn.apply([rng.uniform(0.68, 0.8) if kind == "shelf" else rng.uniform(0.6, 0.7), 0, 0])
    cans, hands = (_shelf_layout if kind == "shelf" else _table_layout)(rng)
    pos = np.float32(center[None] + turn.apply([[0, 0, 0], *cans]))
    quat = np.float32(np.tile(turn.as_quat(scalar_first=True), (len(pos), 1)))
    checker.set_scene(Problems(start=HOME, goal=HOME, mocap_pos=pos, mocap_quat=quat))
    ends = []
    for place, facing in hands:
        ends.append(_reach(checker, center + turn.apply(place), turn * facing, rng))
        if ends[-1] is None:
            return None
    return Problems(start=ends[0], goal=ends[1], mocap_pos=pos, mocap_quat=quat)


def make_problems(kind, model, count, seed):
    checker, rng = Checker(model), np.random.default_rng(seed)
    drawn = (_draw(kind, checker, rng) for _ in itertools.count())
    return Problems(*map(np.stack, zip(*itertools.islice(filter(None, drawn), count))))

"""The description of a scene: physical numbers as leaves, with MuJoCo's names, and a static topology."""

import dataclasses
import functools
import hashlib
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_sim.pytree import Struct, static

Array = jax.Array
Table = np.ndarray  # of int32

FREE, BALL, SLIDE, HINGE = range(4)  # mjtJoint
PLANE, SPHERE, CAPSULE, BOX = 0, 2, 3, 6  # mjtGeom
TILE = 4  # loops over DoFs take this many at a time; 4 x 4 accumulators fit the vector registers

CHOICES = {
    "integrator": ("euler", "implicitfast", "rk4"),
    "solver": ("newton", "cg"),
    "fricmix": ("max", "geometric", "min"),
    "solmix": ("average", "series"),
}


class Pairs(NamedTuple):
    """The pairs of geoms that may touch, for one combination of shapes."""

    shapes: tuple[int, int]
    table: Table  # (n, 3): the two geoms, and the explicit <pair> or -1


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Topology:
    """What is connected to what. DoFs come in depth-first order, so a DoF's descendants follow it."""

    nq: int
    nv: int
    nu: int
    nbody: int
    ngeom: int
    disabled: tuple[str, ...]  # MuJoCo's disable flags, in lower case
    override: bool  # whether the options' o_* parameters replace every contact's
    key_names: tuple[str, ...]
    leaf_shapes: tuple[tuple[int, ...], ...]  # of the System's leaves, for one environment

    # A row for each joint and each body without one: the body, the body that it starts from (its parent, or
    # for a later joint itself), whether body_pos and body_quat apply, and the joint or else njnt.
    segments: Table
    body_lastdof: Table  # the last DoF that moves the body, or -1
    moving_bodies: Table  # (n, 2): the body and its last DoF
    body_simple: Table  # 2 for a lone body that only slides along the axes

    jnt_type: Table
    # Each of these has rows (joint, address in qpos, address in qvel).
    scalar_joints: Table  # hinges and slides
    rotations: Table  # ball joints, and the second half of free joints
    translations: Table  # the first half of free joints
    scalar_limits: Table
    ball_limits: Table
    loose_bodies: Table  # free joints with no joint below them
    clamped_joints: Table  # (n, 2): a joint whose total actuator force is limited, and its DoF
    clamped_actuators: Table  # (n, 3): an actuator on such a joint, the joint and the DoF

    dof_parentid: Table
    dof_bodyid: Table
    dof_axes: (
        Table  # (nv, 4): the joint, which of x, y, z or else -1, whether it turns, whether in world axes
    )
    dof_carrier: Table  # the last DoF that turns this one's axis without being part of its rotation, or -1
    dof_rootbody: Table  # the first body of the DoF's tree
    dof_depth: Table  # the number of ancestors
    dof_end: Table  # one past the last descendant
    dof_path: Table  # (nv, width): the ancestors from the root down, then the DoF itself
    dof_actgravcomp: Table
    dof_simplenum: Table

    geom_type: Table
    geom_bodyid: Table
    geom_condim: Table
    geom_priority: Table
    pair_dim: Table
    pairs: tuple[Pairs, ...]

    actuators: tuple[Table, Table, Table]  # rows (actuator, qpos, qvel address) on scalar, ball, free joints
    actuator_inparent: Table
    actuator_ctrllimited: Table
    actuator_forcelimited: Table
    actuator_wraps: Table  # position servos on ball joints, whose setpoint lies on a circle

    @functools.cached_property
    def _digest(self) -> bytes:
        values = jax.tree.leaves([getattr(self, field.name) for field in dataclasses.fields(self)])
        plain = [(v.shape, v.tobytes()) if isinstance(v, np.ndarray) else v for v in values]
        return hashlib.sha256(repr(plain).encode()).digest()

    def _cache_key(self) -> bytes:
        return self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, Topology) and self._digest == other._digest

    def __repr__(self) -> str:
        return f"Topology(nq={self.nq}, nv={self.nv}, nu={self.nu}, nbody={self.nbody}, ngeom={self.ngeom})"

    @property
    def padded_nv(self) -> int:
        return -(-self.nv // TILE) * TILE

    def enabled(self, *flags: str) -> bool:
        return not any(flag in self.disabled for flag in flags)


class Options(Struct):
    """MuJoCo's <option>."""

    timestep: Array  # () s
    gravity: Array  # (3,) m/s^2
    impratio: Array  # ()
    tolerance: Array  # ()
    o_margin: Array  # () m
    o_solref: Array  # (2,)
    o_solimp: Array  # (5,)
    o_friction: Array  # (2,) the two sliding coefficients
    integrator: str = static()
    solver: str = static()
    iterations: int = static()
    fricmix: str = static()
    solmix: str = static()

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise ValueError(f"opt.{name} is {getattr(self, name)!r}; choose one of {choices}")


class Weights(NamedTuple):
    """Inverse inertias at qpos0, which scale the softness of constraints."""

    body: Array  # (nbody,) MuJoCo's body_invweight0[:, 0]
    dof: Array  # (nv,) MuJoCo's dof_invweight0


class System(Struct):
    """A scene, from `rigid.load`. Leaves mean what the mjModel fields of the same name do, in SI units."""

    opt: Options
    qpos0: Array  # (nq,)
    qpos_spring: Array  # (nq,)

    body_pos: Array  # (nbody, 3) in the parent's frame
    body_quat: Array  # (nbody, 4)
    body_ipos: Array  # (nbody, 3) centre of mass, in the body's frame
    body_iquat: Array  # (nbody, 4)
    body_mass: Array  # (nbody,)
    body_inertia: Array  # (nbody, 3) principal moments
    body_gravcomp: Array  # (nbody,)

    jnt_pos: Array  # (njnt, 3) in the body's frame
    jnt_axis: Array  # (njnt, 3)
    jnt_stiffness: Array  # (njnt,)
    jnt_stiffnesspoly: Array  # (njnt, 2)
    jnt_range: Array  # (njnt, 2)
    jnt_margin: Array  # (njnt,)
    jnt_solref: Array  # (njnt, 2)
    jnt_solimp: Array  # (njnt, 5)
    jnt_actfrcrange: Array  # (njnt, 2)

    dof_armature: Array  # (nv,) with the actuators' share
    dof_damping: Array  # (nv,) with the actuators' share
    dof_dampingpoly: Array  # (nv, 2) with the actuators' share
    dof_frictionloss: Array  # (nv,)
    dof_solref: Array  # (nv, 2)
    dof_solimp: Array  # (nv, 5)

    geom_pos: Array  # (ngeom, 3) in the body's frame
    geom_quat: Array  # (ngeom, 4)
    geom_size: Array  # (ngeom, 3)
    geom_friction: Array  # (ngeom, 3)
    geom_margin: Array  # (ngeom,)
    geom_gap: Array  # (ngeom,)
    geom_solref: Array  # (ngeom, 2)
    geom_solimp: Array  # (ngeom, 5)

    pair_friction: Array  # (npair, 5)
    pair_margin: Array  # (npair,)
    pair_gap: Array  # (npair,)
    pair_solref: Array  # (npair, 2)
    pair_solimp: Array  # (npair, 5)

    actuator_gear: Array  # (nu, 6)
    actuator_gainprm: Array  # (nu, 3) gain = [0] + [1] length + [2] velocity
    actuator_biasprm: Array  # (nu, 3) likewise
    actuator_ctrlrange: Array  # (nu, 2)
    actuator_forcerange: Array  # (nu, 2)

    key_time: Array  # (nkey,)
    key_qpos: Array  # (nkey, nq)
    key_qvel: Array  # (nkey, nv)
    key_ctrl: Array  # (nkey, nu)

    topology: Topology = static()
    # Weights, inside a call. They are derived there, so that they follow the other leaves.
    _weights: Any = None

    @property
    def nq(self) -> int:
        return self.topology.nq

    @property
    def nv(self) -> int:
        return self.topology.nv

    @property
    def nu(self) -> int:
        return self.topology.nu

    @property
    def nbody(self) -> int:
        return self.topology.nbody

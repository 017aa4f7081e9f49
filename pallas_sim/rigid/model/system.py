"""The description of a scene: physical numbers as leaves, with MuJoCo's names, and a static topology."""

import dataclasses
import difflib
import functools
import hashlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_sim.pytree import Struct, static
from pallas_sim.rigid.model.appearance import Appearance
from pallas_sim.rigid.model.tables import (
    DriveTables,
    Hulls,
    LineTables,
    Pairs,
    SensorTables,
    Table,
    TendonTables,
)

Array = jax.Array
TILE = 4  # loops over DoFs take this many at a time; 4 x 4 accumulators fit the vector registers
MOST_NUMBERS = 2**24 - 1  # in an array of one environment: a kernel indexes 128 of them with 32 bits

INDEXED = {"qpos": "joint", "qvel": "joint", "act": "actuator", "sensordata": "sensor"}
CHOICES = {
    "integrator": ("euler", "implicitfast", "rk4"),
    "solver": ("newton", "cg"),
    "cone": ("pyramidal", "elliptic"),
    "fricmix": ("max", "geometric", "min"),
    "solmix": ("average", "series"),
}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Topology:
    """What is connected to what. DoFs come in depth-first order, so a DoF's descendants follow it."""

    nq: int
    nv: int
    nu: int
    na: int
    nbody: int
    ngeom: int
    disabled: tuple[str, ...]  # MuJoCo's disable flags, in lower case
    override: bool  # whether the options' o_* parameters replace every contact's
    islands: bool  # whether the trees are many enough to be solved apart
    names: dict[str, tuple[str, ...]]  # of each kind of element; "" for one without a name
    spans: dict[str, Table]  # (n, 2) for each field of `INDEXED`: the part that belongs to each element
    optional_leaves: tuple[str, ...]  # those that are not None
    leaf_shapes: tuple[tuple[int, ...], ...]  # of the System's leaves, for one environment

    # A row for each joint and each body without one: the body, the body that it starts from (its parent, or
    # for a later joint itself), whether body_pos and body_quat apply, and the joint or else njnt.
    segments: Table
    body_lastdof: Table  # the last DoF that moves the body, or -1
    moving_bodies: Table  # (n, 2): the body and its last DoF
    body_simple: Table  # 2 for a lone body that only slides along the axes
    body_parentid: Table
    mocap_bodies: Table  # (n, 2): the body, and its row in mocap_pos
    tree_dofs: Table  # (ntree, 2) the span of each tree's DoFs
    site_bodyid: Table
    site_type: Table

    jnt_type: Table
    jnt_limited: Table
    # Each of these has rows (joint, address in qpos, address in qvel).
    scalar_joints: Table  # hinges and slides
    rotations: Table  # ball joints, and the second half of free joints
    translations: Table  # the first half of free joints
    scalar_limits: Table
    loose_bodies: Table  # free joints with no joint below them
    clamped_joints: Table  # (n, 2): a joint whose total actuator force is limited, and its DoF
    clamped_actuators: Table  # (n, 3): an actuator on such a joint, the joint and the DoF

    dof_parentid: Table
    dof_bodyid: Table
    dof_treeid: Table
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
    condim: int  # the most axes that a contact can have, and at least 3
    hulls: Hulls | None
    geom_grid: Table  # (ngeom, 4): a height field's number, address in hfield_data, rows and columns

    actuators: tuple[Table, Table, Table]  # rows (actuator, qpos, qvel address) on scalar, ball, free joints
    actuator_inparent: Table
    actuator_ctrllimited: Table
    actuator_forcelimited: Table
    actuator_on: Table  # not in a disabled group
    # (n, 2): a servo whose setpoint lies on a circle, and whether it is between sites, not on a ball joint
    circular_servos: Table
    activations: (
        Table  # (n, 5): the actuator, its address in act, its dynamics, whether limited, whether early
    )
    reflections: dict[str, Table]  # (n, 2) for "dof" and "tendon": an actuator, and one that it drives

    eq_active0: Table
    eq_anchors: Table  # (n, 4): an equality between bodies, not sites, whether a weld, and the bodies
    tendons: TendonTables | None
    drives: DriveTables | None
    lines: LineTables | None
    sensors: SensorTables

    @functools.cached_property
    def _digest(self) -> bytes:
        values = jax.tree.leaves([getattr(self, field.name) for field in dataclasses.fields(self)])
        plain = [(v.shape, _sha(v.tobytes())) if isinstance(v, np.ndarray) else v for v in values]
        return _sha(repr([plain, *self.sensors.groups]).encode())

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

    @property
    def most_contacts(self) -> int:
        """The room whose Jacobians still fit one array."""
        return MOST_NUMBERS // (self.padded_nv * self.condim)

    def enabled(self, *flags: str) -> bool:
        return not any(flag in self.disabled for flag in flags)

    @property
    def has_passive_forces(self) -> bool:
        """MuJoCo turns them all off when both springs and dampers are."""
        return self.enabled("spring") or self.enabled("damper")

    @property
    def key_names(self) -> tuple[str, ...]:
        return self.names["key"]


def _sha(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


class Options(Struct):
    """MuJoCo's <option>."""

    timestep: Array  # () s
    gravity: Array  # (3,) m/s^2
    impratio: Array  # ()
    tolerance: Array  # ()
    o_margin: Array  # () m
    o_solref: Array  # (2,)
    o_solimp: Array  # (5,)
    o_friction: Array  # (5,)
    magnetic: Array  # (3,) T
    # These three are None if the model was loaded without a fluid.
    density: Any  # () kg/m^3
    viscosity: Any  # () Pa s
    wind: Any  # (3,) m/s
    cone: str = static()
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
    """Vectors that follow from the other leaves at qpos0. Inverse inertias scale constraints' softness."""

    body: Array  # (nbody,) MuJoCo's body_invweight0[:, 0]
    dof: Array  # (nv,) MuJoCo's dof_invweight0
    # These are None in a model that has no use for them.
    turning: Any = None  # (nbody,) body_invweight0[:, 1]
    tendon: Any = None  # (ntendon,) tendon_invweight0
    tendon_length: Any = None  # (ntendon,) tendon_length0
    eq_data: Any = None  # (12 neq,) with the anchors and the relative poses that follow from qpos0


class Custom(NamedTuple):
    """A user's force, or with `actuators` the law of those."""

    function: Callable[..., Any]
    params: tuple[str, ...]
    actuators: tuple[int, ...] | None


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

    dof_armature: Array  # (nv,)
    dof_damping: Array  # (nv,)
    dof_dampingpoly: Array  # (nv, 2)
    dof_frictionloss: Array  # (nv,)
    dof_solref: Array  # (nv, 2)
    dof_solimp: Array  # (nv, 5)

    geom_pos: Array  # (ngeom, 3) in the body's frame
    geom_quat: Array  # (ngeom, 4)
    geom_size: Array  # (ngeom, 3); a mesh is stretched to these half-widths
    geom_friction: Array  # (ngeom, 3)
    geom_margin: Array  # (ngeom,)
    geom_gap: Array  # (ngeom,)
    geom_solref: Array  # (ngeom, 2)
    geom_solimp: Array  # (ngeom, 5)

    hfield_size: Array  # (nhfield, 4)
    hfield_data: Array  # (nhfielddata,) from 0 to 1

    site_pos: Array  # (nsite, 3) in the body's frame
    site_quat: Array  # (nsite, 4)
    site_size: Array  # (nsite, 3)
    cam_pos: Array  # (ncam, 3)
    cam_quat: Array  # (ncam, 4)

    pair_friction: Array  # (npair, 5)
    pair_margin: Array  # (npair,)
    pair_gap: Array  # (npair,)
    pair_solref: Array  # (npair, 2)
    pair_solreffriction: Array  # (npair, 2)
    pair_solimp: Array  # (npair, 5)

    eq_data: Array  # (neq, 12)
    eq_solref: Array  # (neq, 2)
    eq_solimp: Array  # (neq, 5)

    wrap_prm: Array  # (nwrap,) the coefficients of fixed tendons, and the divisors of pulleys
    tendon_stiffness: Array  # (ntendon,)
    tendon_stiffnesspoly: Array  # (ntendon, 2)
    tendon_lengthspring: Array  # (ntendon, 2)
    tendon_damping: Array  # (ntendon,)
    tendon_dampingpoly: Array  # (ntendon, 2)
    tendon_frictionloss: Array  # (ntendon,)
    tendon_range: Array  # (ntendon, 2)
    tendon_margin: Array  # (ntendon,)
    tendon_actfrcrange: Array  # (ntendon, 2)
    tendon_solref_lim: Array  # (ntendon, 2)
    tendon_solimp_lim: Array  # (ntendon, 5)
    tendon_solref_fri: Array  # (ntendon, 2)
    tendon_solimp_fri: Array  # (ntendon, 5)

    actuator_gear: Array  # (nu, 6)
    actuator_gainprm: Array  # (nu, 3) gain = [0] + [1] length + [2] velocity
    actuator_biasprm: Array  # (nu, 3) likewise
    actuator_ctrlrange: Array  # (nu, 2)
    actuator_forcerange: Array  # (nu, 2)
    actuator_dynprm: Array  # (nu, 1) a filter's time constant
    actuator_actrange: Array  # (nu, 2)
    # These three are None if they were all zero when the model was loaded.
    actuator_armature: Any  # (nu,)
    actuator_damping: Any  # (nu,)
    actuator_dampingpoly: Any  # (nu, 2)

    sensor_cutoff: Array  # (nsensor,)

    key_time: Array  # (nkey,)
    key_qpos: Array  # (nkey, nq)
    key_qvel: Array  # (nkey, nv)
    key_ctrl: Array  # (nkey, nu)
    key_act: Array  # (nkey, na)
    key_mpos: Array  # (nkey, 3 nmocap)
    key_mquat: Array  # (nkey, 4 nmocap)

    params: dict[str, Any]  # of the user's forces and actuators, by name
    topology: Topology = static()
    _custom: tuple[Custom, ...] = static(default=())
    _appearance: Appearance | None = static(default=None)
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

    def _headline(self) -> str:
        sizes = f"{self.nbody - 1} bodies, {self.nv} DoFs, {self.nu} actuators, {self.topology.ngeom} geoms"
        return f"{sizes}; {self.opt.integrator} at {float(self.opt.timestep):g} s"

    def names(self, kind: str) -> tuple[str, ...]:
        """The names of all elements of a kind, such as "joint", in order. One without a name has ""."""
        if kind not in self.topology.names:
            raise ValueError(
                f"{kind!r} is no kind of element; choose one of {', '.join(self.topology.names)}"
            )
        return self.topology.names[kind]

    def index(self, kind: str, name: str) -> Any:
        """The number of a named element, such as `index("body", "hand")`.

        For "qpos", "qvel", "act" or "sensordata", it is the slice of a joint, an actuator or a sensor.
        """
        names = self.names(INDEXED.get(kind, kind))
        if not name or name not in names:
            known = [x for x in names if x]
            near = difflib.get_close_matches(str(name), known, 6, 0) if len(known) > 6 else known
            hint = "the nearest are " if len(known) > 6 else "the model has "
            hint += ", ".join(near) or "none with a name"
            raise ValueError(f"there is no {INDEXED.get(kind, kind)} named {name!r}; {hint}")
        k = names.index(name)
        return slice(*self.topology.spans[kind][k].tolist()) if kind in INDEXED else k

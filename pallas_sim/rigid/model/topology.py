"""The static part of a System: sizes, names, and the index tables that the kernels loop over."""

import dataclasses
import functools
import hashlib

import jax
import numpy as np

from pallas_sim.kernels import Records, Table
from pallas_sim.rigid.model import records
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import (
    MESH,
    DriveTables,
    HistoryTables,
    Hulls,
    JointDrives,
    Pairs,
    SensorTables,
    SparseRowTables,
    TendonTables,
    Variants,
    joined,
)

TILE = 4  # loops over DoFs take this many at a time; 4 x 4 accumulators fit the vector registers
MOST_NUMBERS = 2**24 - 1  # in an array of one environment: a kernel indexes 128 of them with 32 bits

_UNSEEN = ("name", "geom_rbound", "site_size", "jnt_range", "tendon_range")  # of the Source's fields
_LOOKED_AT: set[bytes] = set()  # the digests for which `compare_looks` was called


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Topology:
    """What is connected to what. DoFs come in depth-first order, so a DoF's descendants follow it.

    A table that has the name of an mjModel field is a copy of it.
    """

    source: Source  # what all the rest is derived from, and what a file holds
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
    spans: dict[str, Table]  # (n, 2) for "qpos" and the like: the start and the stop of each element's part
    optional_leaves: tuple[str, ...]  # those that are not None
    leaf_shapes: tuple[tuple[int, ...], ...]  # of the System's leaves, for one environment

    segments: Records[records.Segment]  # parents first
    body_branches: Records[records.Branch]  # children first
    body_lastdof: Table  # the last DoF that moves the body, or -1
    body_simple: Table  # 2 for a lone body that only slides along the axes
    moving_bodies: Records[records.MovingBody]
    mocap_bodies: Records[records.MocapBody]
    tree_dofs: Table  # (ntree, 2) the start and the stop of each tree's DoFs
    site_bodyid: Table
    site_type: Table

    jnt_type: Table
    scalar_joints: Records[records.Joint]  # hinges and slides
    rotations: Records[records.Joint]  # ball joints, and the second half of free joints
    translations: Records[records.Joint]  # the first half of free joints
    scalar_limits: Records[records.Joint]  # the hinges and slides that are limited
    loose_bodies: Records[records.Joint]  # free joints with no joint below them
    clamped_joints: Records[records.Joint]  # those whose total actuator force is limited

    dof_parentid: Table
    dof_bodyid: Table
    dof_treeid: Table
    dof_simplenum: Table
    dof_branches: Records[records.Branch]  # children first
    dof_axes: Records[records.DofAxis]  # (nv,)
    dof_carrier: Table  # the last DoF that turns this one's axis without being part of its rotation, or -1
    dof_rootbody: Table  # the first body of the DoF's tree that turns, or else its first body
    dof_depth: Table  # the number of ancestors
    dof_end: Table  # one past the last descendant
    dof_path: Table  # (nv, width): the ancestors from the root down, then the DoF itself
    dof_actgravcomp: Table  # whether actuators supply its gravity compensation

    geom_type: Table
    geom_bodyid: Table
    geom_condim: Table
    geom_priority: Table
    geom_grid: Records[records.HeightGrid]  # (ngeom,) of which only the height fields' mean anything
    immersed_geoms: Records[records.Immersed]
    pair_dim: Table
    pairs: tuple[Pairs, ...]
    condim: int  # the most axes that a contact can have, and at least 3
    hulls: Hulls | None
    variants: Variants | None  # if there are several, `geom_type` is only the first one's

    joint_drives: JointDrives
    body_drives: Records[records.BodyDrive]
    muscles: Records[records.Muscle]
    clamped_actuators: Records[records.JointDrive]  # those on `clamped_joints`
    actuator_inparent: Table  # whether its gear is in the parent's frame
    actuator_ctrllimited: Table
    actuator_forcelimited: Table
    actuator_on: Table  # not in a disabled group
    circular_servos: Records[records.CircularServo]
    activations: Records[records.Activation]
    reflections: dict[str, Records[records.Reflection]]  # for "dof" and "tendon"

    eq_active0: Table
    body_equalities: Records[records.BodyEquality]
    tendons: TendonTables | None
    drives: DriveTables | None
    sparse_rows: SparseRowTables | None
    sensors: SensorTables
    history: HistoryTables | None

    @functools.cached_property
    def all_pairs(self) -> Records[records.GeomPair]:
        """Those of `pairs`, in one table. A contact names its pair by the number that it has here."""
        return joined(self.pairs)

    @functools.cached_property
    def geom_lastdof(self) -> Table:
        return self.body_lastdof[self.geom_bodyid]

    @functools.cached_property
    def _digest(self) -> bytes:
        # Without the source, so that other colours compile nothing.
        names = [field.name for field in dataclasses.fields(self) if field.name != "source"]
        return _digest_of([*(getattr(self, name) for name in names), *self.sensors.groups])

    def _cache_key(self) -> bytes:
        return self._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Topology) or self._digest != other._digest:
            return False
        return self._digest not in _LOOKED_AT or self.source is other.source or self._looks == other._looks

    def compare_looks(self) -> None:
        """From now on, models that have these tables but look different are not equal.

        A jitted function that casts rays holds the meshes and the colours that it was traced with, and JAX
        would use it again for any equal model.
        """
        _LOOKED_AT.add(self._digest)

    @functools.cached_property
    def _looks(self) -> bytes:
        fields = {field.name: getattr(self.source, field.name) for field in dataclasses.fields(Source)}
        fields["geom_size"] = self.source.geom_size[self.source.geom_type >= MESH]
        return _digest_of([value for name, value in fields.items() if name not in _UNSEEN])

    def __repr__(self) -> str:
        """JAX prints this where a tree.map meets two that differ, so it has a mark for each likely cause."""
        sizes = f"nq={self.nq}, nv={self.nv}, nu={self.nu}, nbody={self.nbody}, ngeom={self.ngeom}"
        parts = {
            "joints": (self.jnt_type, self.dof_parentid),
            "limits": self.scalar_limits,
            "geom types": self.geom_type,
            "meshes": self.hulls,
            "colliding pairs": self.pairs,
            "names": self.names,
            **({"looks": self._looks} if self._digest in _LOOKED_AT else {}),
            "all": self._digest,
        }
        marks = ", ".join(f"{name} #{_digest_of(part).hex()[:4]}" for name, part in parts.items())
        return (
            f"Topology({sizes}; {marks}; rigid.stack joins models whose geoms differ, or says what else does)"
        )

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


def _digest_of(tables: object) -> bytes:
    values = jax.tree.leaves(tables)
    return _sha(
        repr([(v.shape, _sha(v.tobytes())) if isinstance(v, np.ndarray) else v for v in values]).encode()
    )


def _sha(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()

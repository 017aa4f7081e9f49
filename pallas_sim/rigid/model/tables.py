"""The constant tables of a model's optional parts. Unless a comment says otherwise they hold int32."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pallas_sim.kernels import Records, Table
from pallas_sim.rigid.model import records

FREE, BALL, SLIDE, HINGE = range(4)  # mjtJoint
PLANE, HFIELD, SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX, MESH = range(8)  # mjtGeom
ABSENT = -1  # the type of a geom that only other variants of a stack have
TRACK_BODY, TRACK_COM, TARGET_BODY, TARGET_COM = 1, 2, 3, 4  # mjtCamLight
TUBE_VERTEX, CUBE_VERTEX, PRISM_VERTEX = 1, 3, 11  # the first of each in Hulls.vertices
INTEGRATOR, FILTER, FILTEREXACT, MUSCLE = 1, 2, 3, 4  # mjtDyn
AFFINE_LAW, MUSCLE_LAW = 1, 2  # mjtGain and mjtBias
MINDIST, MAXFORCE, NETFORCE = 1, 2, 3  # a contact sensor's reductions
# What a contact sensor may report, in the order of mjtConDataField, and in how many numbers.
CONTACT_FIELDS = {"found": 1, "force": 3, "torque": 3, "dist": 1}
CONTACT_FIELDS |= dict.fromkeys(("pos", "normal", "tangent", "linvel", "angvel"), 3)
RAY_FIELDS = {"dist": 1, "dir": 3, "origin": 3, "point": 3, "normal": 3, "depth": 1}  # mjtRayDataField


def chosen_fields(fields: dict[str, int], bits: int) -> dict[str, int]:
    return {name: size for k, (name, size) in enumerate(fields.items()) if bits >> k & 1}


def table(values: ArrayLike, dtype: type = np.int32) -> Table:
    return np.array(values, dtype).view(Table)


class Pairs(NamedTuple):
    """The pairs of geoms that may touch, for one combination of shapes."""

    shapes: tuple[int, int]
    table: Records[records.GeomPair]
    is_searched: bool = False  # by the general collider, even if there is a closed form


class Variants(NamedTuple):
    """How the geoms differ between the models of a stack. A table of *shapes* has ngeom rows for each."""

    geom_type: Table  # (variants, ngeom)
    pair_rule: Table  # for each of `Topology.all_pairs`, its column in `has_rule`
    has_rule: Table  # (variants, rules) whether the variant has the pairs of that rule


def joined(groups: tuple[Pairs, ...]) -> Records[records.GeomPair]:
    return sum((group.table for group in groups), Records.of(records.GeomPair, []))


def geoms_of(pairs: Records[records.GeomPair]) -> Table:
    """(n, 2): the two geoms of each pair."""
    return table(np.column_stack([pairs.columns.geom1, pairs.columns.geom2]))


class Pattern(NamedTuple):
    """Where a sparse Jacobian has entries, and what each is a sum of. See `sparse_jacobian`."""

    starts: Table  # (rows + 1,) each row's span of the entries
    entries: Records[records.Entry]
    pushes: Records[records.Push]
    terms: Records[records.Term]
    copies: Records[records.Copy]
    bodies: Records[records.BodyLoad]
    tendons: Records[records.TendonPull]
    couplings: Records[records.Coupling]

    @property
    def rows(self) -> int:
        return len(self.starts) - 1


class TendonTables(NamedTuple):
    pattern: Pattern  # factors are wrap_prm; each straight stretch is a load
    joints: Records[records.TendonJoint]
    stretches: Records[records.Stretch]
    wraps: Records[records.Wrap]
    inertial: Records[
        records.Coupling
    ]  # the places in the mass matrix that armature reaches, if there is any
    clamped: Records[records.TendonDrive]  # on the tendons whose total actuator force is limited


class JointDrives(NamedTuple):
    """The actuators on joints."""

    scalar: Records[records.JointDrive]  # hinges and slides
    ball: Records[records.JointDrive]
    free: Records[records.JointDrive]


class DriveTables(NamedTuple):
    """The actuators on tendons, sites and slider-cranks."""

    pattern: Pattern  # factors are the first gears; row r has the loads 2 r and 2 r + 1
    actuators: Table  # (rows,)
    tendons: Records[records.TendonDrive]
    sites: Records[records.SiteDrive]
    cranks: Records[records.CrankDrive]


class SparseRowTables(NamedTuple):
    """The constraint rows that have a sparse Jacobian."""

    pattern: Pattern  # row r has the factors 3 r to 3 r + 2, and the loads 2 r and 2 r + 1
    connects: Records[records.Joining]
    welds: Records[records.Joining]
    couplers: Records[records.Coupler]
    frictions: Records[records.TendonFriction]
    tendon_limits: Records[records.TendonLimit]
    ball_limits: Records[records.BallLimit]


class Hulls(NamedTuple):
    """Convex forms, scaled to fit the cube from -1 to 1. A geom's size stretches its form."""

    geom_guide: Records[records.CubeMap]  # (shapes,)
    loaded_size: Table  # (shapes, 3) floats: a mesh's size as loaded
    loaded_radius: Table  # (shapes,) floats: its bounding radius then
    guide: Table  # for each cell of a cube map of directions, the vertex that reaches furthest that way
    vertices: Table  # (n, 3) floats: those of a ball, a tube, a cube and a prism, and then the meshes'
    neighbor_spans: Table  # (vertices, 2) the start and the stop in `neighbors`
    neighbors: Records[records.Neighbor]
    corner_spans: Table  # (vertices, 2) the start and the stop in `corners`
    corners: Records[records.FaceCorner]
    corner_quads: Table  # (corners, 3): the other vertices of a large quadrilateral on that face, or -1
    face_normals: Table  # (faces, 3) floats, of any length
    face_spans: Table  # (faces, 2) the start and the stop in `outlines`
    outlines: Table  # (n, 3) floats, anticlockwise as seen from outside
    widest_face: int  # the most points that an outline has


class Probes(NamedTuple):
    """Shapes that sensors measure. They are counted through the geoms, and then the sites."""

    site_offsets: Table  # (nsite, 7) floats: the position and the orientation of a mesh in its site
    topology: dict[str, Any]  # the fields of a Topology in which all of them are geoms


class MeshSites(NamedTuple):
    spans: Table  # (nsite, 2) the start and the stop in `planes`
    planes: Table  # (n, 4) floats: the outward normal of a face, and the height of the site's origin over it


class Pads(NamedTuple):
    """What tactile sensors share."""

    taxels: Table  # (n, 3, 3) floats: a point and its two tangents, in the frame of the sensor's geom
    geom_weldid: Table


class HistoryTables(NamedTuple):
    actuators: Records[records.HistoryBuffer]
    sensors: Records[records.HistoryBuffer]  # those that are simulated
    entries: Records[records.HistoryEntry]  # (nhistory,)


class SensorTables(NamedTuple):
    size: int  # of sensordata
    groups: dict[str, Records[Any]]  # the sensors that are read alike, by the name of their reader
    cutoffs: Records[records.Cutoff]
    frame_bodyid: Table  # the world's or a body's own frame, then those of inertias, geoms, sites and cameras
    cameras: Records[records.Camera]  # all of them, or none if no sensor needs more than their fixed poses
    scenery: Any  # the Scenery that rangefinders can see, or None without any
    probes: dict[str, Probes]  # by the name of their group
    mesh_sites: MeshSites | None
    pads: Pads | None

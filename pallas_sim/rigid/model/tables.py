"""The constant tables of a model's optional parts. Unless a comment says otherwise they hold int32."""

from typing import NamedTuple

import numpy as np

Table = np.ndarray

FREE, BALL, SLIDE, HINGE = range(4)  # mjtJoint
PLANE, HFIELD, SPHERE, CAPSULE, ELLIPSOID, CYLINDER, BOX, MESH = range(8)  # mjtGeom
TUBE_VERTEX, CUBE_VERTEX, PRISM_VERTEX = 1, 3, 11  # the first of each in Hulls.vertices
INTEGRATOR, FILTER, FILTEREXACT = 1, 2, 3  # mjtDyn


def table(rows: object, columns: int | None = None) -> Table:
    array = np.array(rows, np.int32)
    return array if columns is None else array.reshape(-1, columns)


class Pairs(NamedTuple):
    """The pairs of geoms that may touch, for one combination of shapes."""

    shapes: tuple[int, int]
    table: Table  # (n, 3): the two geoms, and the explicit <pair> or -1


class Pattern(NamedTuple):
    """Where a sparse Jacobian has entries, and what each is a sum of. `sparse` does the arithmetic."""

    starts: Table  # (rows + 1,) each row's span of the entries
    entries: Table  # (n, 2): the row and the DoF
    pushes: Table  # (n, 4): an entry, its DoF, a load that acts along that DoF, and the load's sign
    terms: Table  # (n, 2): an entry, and a factor that is added to it
    copies: Table  # (n, 3): an entry, an entry of the tendons' Jacobian, and the factor between them
    bodies: Table  # (n, 4): a row, one of its loads, the body that takes it, and the sign
    tendons: Table  # (n, 3): a row, a tendon that it pulls on, and the factor
    couplings: Table  # (n, 5): a row, two of its entries, and their place in the mass matrix

    @property
    def rows(self) -> int:
        return len(self.starts) - 1


class TendonTables(NamedTuple):
    pattern: Pattern  # factors are wrap_prm; each straight stretch is a load
    joints: Table  # (n, 3): a fixed tendon, an address in qpos, and the coefficient's index in wrap_prm
    stretches: Table  # (n, 4): a spatial tendon, two sites, and the pulley's index in wrap_prm or else -1
    clamped: Table  # (n, 2): an actuator on a tendon whose total actuator force is limited, and the tendon


class DriveTables(NamedTuple):
    """The actuators on tendons and sites."""

    pattern: Pattern  # factors are the first gears; row r has the loads 2 r and 2 r + 1
    actuators: Table  # (rows,)
    tendons: Table  # (n, 2): the actuator and the tendon
    sites: Table  # (n, 4): the row, the actuator, the site, and the reference site or else -1


class LineTables(NamedTuple):
    """The constraint rows that have a sparse Jacobian. Each table leads with the first row."""

    pattern: Pattern  # row r has the factors 3 r to 3 r + 2, and the loads 2 r and 2 r + 1
    connects: Table  # (n, 6): the equality, its two bodies, and its two sites or else -1
    welds: Table  # likewise
    couplers: Table  # (n, 6): the equality, two coordinates and two weights; the second ones may be -1
    frictions: Table  # (n, 2): the tendon
    tendon_limits: Table  # (n, 3): the tendon, and which end of its range
    ball_limits: Table  # (n, 4): the joint, and its addresses in qpos and qvel


class Hulls(NamedTuple):
    """Convex forms, scaled to fit the cube from -1 to 1. A geom's size stretches its form."""

    geom_guide: Table  # (ngeom, 2): a mesh's address in `guide`, and the cells along a side of its cube map
    geom_loaded: Table  # (ngeom, 4) floats: a mesh's size and bounding radius as loaded
    guide: Table  # for each cell of a cube map of directions, the vertex that reaches furthest that way
    vertices: Table  # (n, 3) floats: those of a ball, a tube, a cube and a prism, and then the meshes'
    neighbor_spans: Table  # (vertices, 2) of `neighbors`
    neighbors: Table  # (n, 4) floats: where a vertex is, and its number
    corner_spans: Table  # (vertices, 2) of `corners`
    corners: Table  # (n, 3): a face at the vertex, and the vertices before and after it on that face
    corner_quads: Table  # (n, 3): the other vertices of a large quadrilateral on that face, or -1
    face_normals: Table  # (faces, 3) floats, of any length
    face_spans: Table  # (faces, 2) of `outlines`
    outlines: Table  # (n, 3) floats, anticlockwise as seen from outside
    widest_face: int  # the most points that an outline has


class Scenery(NamedTuple):
    """What a rangefinder can see."""

    geoms: Table  # (n, 3): the geom, and for a mesh its span of `clumps`
    clumps: Table  # (n, 2) spans of `triangles`
    spheres: Table  # (n, 4) floats: the centre and the radius of each clump
    triangles: Table  # (n, 3, 3) floats, scaled as the hulls are


class SensorTables(NamedTuple):
    size: int  # of sensordata
    groups: dict[str, Table]  # by kind: rows that lead with the address in sensordata
    cutoffs: Table  # (n, 3): an address, its sensor, and whether it is cut off from below too
    frame_bodyid: Table  # the world's or a body's own frame, then those of inertias, geoms, sites and cameras
    scenery: Scenery | None

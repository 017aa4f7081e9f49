"""The tables of convex hulls: the unit forms that primitives share, and the colliding meshes."""

import collections
import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull

from pallas_sim.rigid.building.common import Model, spans_of
from pallas_sim.rigid.tables import CYLINDER, ELLIPSOID, HFIELD, MESH, Hulls, Table, table

_RIM = 16  # corners of the polygon that stands for a cylinder's cap where it lies on a face, as in MuJoCo
_FINEST_GUIDE = 32


class _Form(NamedTuple):
    vertices: Table  # (n, 3) floats
    normals: Table  # (faces, 3)
    outlines: list[Table]  # (n, 3) for each face
    corners: list[list[tuple[int, ...]]]  # for each vertex: a face, the vertices before and after, a quad
    neighbors: list[list[int]]


def build_hulls(model: Model, geoms: Table) -> Hulls | None:
    """None if the colliding `geoms` are all planes, spheres, capsules and boxes."""
    if not np.isin(model.geom_type[geoms], (HFIELD, ELLIPSOID, CYLINDER, MESH)).any():
        return None
    forms, guides = _unit_forms(), [table([0])]
    geom_guide, geom_loaded = np.tile([0, 1], (model.ngeom, 1)), np.ones((model.ngeom, 4))
    known: dict[tuple[int, bytes], tuple[int, int]] = {}
    for geom in geoms[model.geom_type[geoms] == MESH]:
        size = np.maximum(model.geom_size[geom], 1e-15)
        if (key := (model.geom_dataid[geom], size.tobytes())) not in known:
            form = _mesh_form(model, key[0], size)
            cells, guide = _guide(form)
            known[key] = sum(map(len, guides)), cells
            guides.append(guide + sum(len(earlier.vertices) for earlier in forms))
            forms.append(form)
        geom_guide[geom], geom_loaded[geom] = known[key], [*size, model.geom_rbound[geom]]
    return _joined(forms, table(geom_guide), geom_loaded, table(np.concatenate(guides)))


def _joined(forms: list[_Form], geom_guide: Table, geom_loaded: Table, guide: Table) -> Hulls:
    vertices = np.concatenate([form.vertices for form in forms])
    outlines: list[Table] = []
    neighbors, corners, first = [], [], 0
    for form in forms:
        neighbors += [table(around) + first for around in form.neighbors]
        shift = np.array([[len(outlines), *[first] * 5]])
        corners += [np.where(rows < 0, -1, rows + shift) for rows in (table(x, 6) for x in form.corners)]
        outlines += form.outlines
        first += len(form.vertices)
    around, rows = np.concatenate(neighbors), table(np.concatenate(corners))
    return Hulls(
        geom_guide=geom_guide,
        geom_loaded=geom_loaded,
        guide=guide,
        vertices=vertices,
        neighbor_spans=spans_of([len(x) for x in neighbors]),
        neighbors=np.column_stack([vertices[around], around]),
        corner_spans=spans_of([len(x) for x in corners]),
        corners=table(rows[:, :3]),
        corner_quads=table(rows[:, 3:]),
        face_normals=np.concatenate([form.normals for form in forms]),
        face_spans=spans_of([len(x) for x in outlines]),
        outlines=np.concatenate(outlines),
        widest_face=max(map(len, outlines)),
    )


def _unit_forms() -> list[_Form]:
    """In the order that `tables.TUBE_VERTEX` and its fellows count."""
    ball = _Form(np.zeros((1, 3)), np.zeros((0, 3)), [], [[]], [[]])
    angles, ends = np.arange(_RIM) * 2 * np.pi / _RIM, np.array([[0, 0, -1.0], [0, 0, 1.0]])
    caps = [np.column_stack([np.cos(angles), z * np.sin(angles), np.full(_RIM, z)]) for z in (-1, 1)]
    tube = _Form(ends, ends, caps, [[(k, 1 - k, 1 - k, -1, -1, -1)] for k in range(2)], [[], []])
    cube = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))[:, ::-1]
    sides = [[0, 4, 6, 2], [1, 3, 7, 5], [0, 1, 5, 4], [2, 6, 7, 3], [0, 2, 3, 1], [4, 5, 7, 6]]
    prism = np.array([[x, y, z] for z in (0.0, -1.0) for x, y in ((0, 0), (1, 0), (0, 1))])
    walls = [[0, 1, 2], [3, 5, 4], [0, 3, 4, 1], [1, 4, 5, 2], [2, 5, 3, 0]]
    box = _polyhedron(cube, sides)
    for vertex, corners in enumerate(box.corners):
        corners.sort(key=lambda corner: corner[1] ^ vertex)  # so that its edges come along x, y and z
    return [ball, tube, box, _polyhedron(prism, walls)]


def _polyhedron(points: Table, faces: list[list[int]], normals: Table | None = None) -> _Form:
    corners: list[list[tuple[int, ...]]] = [[] for _ in points]
    for number, face in enumerate(faces):
        outline = points[face].tolist()
        for k, vertex in enumerate(face):
            quad = [face[j] for j in _largest_quad(outline, k)]
            corners[vertex].append((number, face[k - 1], face[(k + 1) % len(face)], *[*quad, -1][:3]))
    if normals is None:
        p, q, r = points[np.array([face[:3] for face in faces]).T]
        normals = np.cross(q - p, r - p)
    return _Form(points, normals, [points[face] for face in faces], corners, [[] for _ in points])


def _largest_quad(outline: list[list[float]], anchor: int) -> list[int]:
    """The other corners of a large quadrilateral at `anchor`: the one on which MuJoCo rests a mesh."""
    count = len(outline)

    def area(corners: list[int]) -> float:
        a, b, c, d = (outline[k % count] for k in corners)
        (ux, uy, uz), (vx, vy, vz) = ([x - y for x, y in zip(p, q)] for p, q in ((a, c), (b, d)))
        return math.hypot(uy * vz - uz * vy, uz * vx - ux * vz, ux * vy - uy * vx)

    def advance(k: int) -> bool:
        trial = [corner + (j == k) for j, corner in enumerate(quad)]
        if grows := area(trial) > area(quad):
            quad[k] += 1
        return grows

    quad = list(range(anchor, anchor + min(count, 4)))
    while count > 4 and advance(3):
        for k in (2, 1):
            while advance(k):
                pass
    return [k % count for k in quad[1:]]


def _mesh_form(model: Model, mesh: int, size: Table) -> _Form:
    """MuJoCo has merged faces that are almost coplanar. As there, only their outlines count."""
    points = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]].astype(float)
    polygons = np.arange(model.mesh_polynum[mesh]) + model.mesh_polyadr[mesh]
    faces = [model.mesh_polyvert[model.mesh_polyvertadr[k] :][: model.mesh_polyvertnum[k]] for k in polygons]
    faces, normals = (faces, model.mesh_polynormal[polygons]) if faces else _triangles(points)
    used = np.unique(np.concatenate(faces))
    form = _polyhedron(points[used], [np.searchsorted(used, face).tolist() for face in faces], normals)

    vertices, around = form.vertices / size[None], collections.defaultdict(set)
    for triangle in ConvexHull(vertices).simplices.tolist():
        for i, j in itertools.permutations(triangle, 2):
            around[i].add(j)
    neighbors = [sorted(around[k]) for k in range(len(used))]
    return _Form(
        vertices, normals * size[None], [x / size[None] for x in form.outlines], form.corners, neighbors
    )


def _triangles(points: Table) -> tuple[list[Table], Table]:
    """The faces of a mesh that was compiled without a hull, because it did not collide then."""
    hull = ConvexHull(points)
    normals, (p, q, r) = hull.equations[:, :3], points[hull.simplices.T]
    outward = np.sum(np.cross(q - p, r - p) * normals, axis=1, keepdims=True) > 0
    return list(np.where(outward, hull.simplices, hull.simplices[:, ::-1])), normals


def _guide(form: _Form) -> tuple[int, Table]:
    """A cube map with a few cells for each vertex: the cells along a side, and each one's furthest vertex."""
    connected = np.flatnonzero([len(around) for around in form.neighbors])
    cells = min(math.ceil(math.sqrt(len(connected))), _FINEST_GUIDE)
    middles, best = (2 * np.arange(cells) + 1) / cells - 1, []
    for axis, major in itertools.product(range(3), (1, -1)):
        ways = np.roll([(major, *minor) for minor in itertools.product(middles, repeat=2)], axis, axis=1)
        best.append(connected[(ways @ form.vertices[connected].T).argmax(axis=1)])
    return cells, np.concatenate(best)

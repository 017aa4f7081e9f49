"""The tables of convex hulls: the unit forms that primitives share, and the colliding meshes."""

import collections
import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull

from pallas_sim.rigid.loading.building.common import spans_of
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import CYLINDER, ELLIPSOID, HFIELD, MESH, Hulls, Table, table

_RIM = 16  # corners of the polygon that stands for a cylinder's cap where it lies on a face, as in MuJoCo
_FINEST_GUIDE = 32
_chain = itertools.chain.from_iterable


class _Form(NamedTuple):
    vertices: Table  # (n, 3) floats
    normals: Table  # (faces, 3)
    outlines: list[Table]  # (n, 3) for each face
    corners: list[list[tuple[int, ...]]]  # for each vertex: a face, the vertices before and after, a quad
    neighbors: list[list[int]]


def build_hulls(model: Source, geoms: Table) -> Hulls | None:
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
    firsts = np.cumsum([0, *(len(form.vertices) for form in forms)])
    first_faces = np.cumsum([0, *(len(form.outlines) for form in forms)])
    around = np.concatenate([table([*_chain(x.neighbors)]) + first for x, first in zip(forms, firsts)])
    parts = [table([*_chain(form.corners)], 6) for form in forms]
    shifts = [np.array([[face, *[first] * 5]]) for face, first in zip(first_faces, firsts)]
    rows = np.concatenate([np.where(part < 0, -1, part + shift) for part, shift in zip(parts, shifts)])
    outlines = [*_chain(form.outlines for form in forms)]
    return Hulls(
        geom_guide=geom_guide,
        geom_loaded=geom_loaded,
        guide=guide,
        vertices=vertices,
        neighbor_spans=spans_of([len(x) for form in forms for x in form.neighbors]),
        neighbors=np.column_stack([vertices[around], around]),
        corner_spans=spans_of([len(x) for form in forms for x in form.corners]),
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
        if len(face) > 4:
            quads = np.array(face)[_largest_quads(points[face])].tolist()
        else:
            quads = [[*face[k + 1 :], *face[:k], -1][:3] for k in range(len(face))]
        for k, (vertex, quad) in enumerate(zip(face, quads)):
            corners[vertex].append((number, face[k - 1], face[(k + 1) % len(face)], *quad))
    if normals is None:
        p, q, r = points[np.array([face[:3] for face in faces]).T]
        normals = np.cross(q - p, r - p)
    return _Form(points, normals, [points[face] for face in faces], corners, [[] for _ in points])


def _largest_quads(outline: Table) -> Table:
    """(n, 3): for each corner, the others of the large quadrilateral on which MuJoCo rests a mesh.

    The three start next to it, and move on one place at a time while that adds area.
    """
    count = len(outline)
    quads = np.arange(count)[:, None] + np.arange(4)[None]

    def areas(quads: Table) -> Table:
        a, b, c, d = outline[quads.T % count]
        (ux, uy, uz), (vx, vy, vz) = (a - c).T, (b - d).T
        return np.sqrt((uy * vz - uz * vy) ** 2 + (uz * vx - ux * vz) ** 2 + (ux * vy - uy * vx) ** 2)

    def advance(rows: Table, corner: int) -> Table:
        """Returns the rows that gained."""
        trial = quads[rows] + (np.arange(4) == corner)[None]
        rows = rows[areas(trial) > areas(quads[rows])]
        quads[rows, corner] += 1
        return rows

    growing = np.arange(count)
    while len(growing := advance(growing, 3)):
        for corner in (2, 1):
            rows = growing
            while len(rows):
                rows = advance(rows, corner)
    return quads[:, 1:] % count


def _mesh_form(model: Source, mesh: int, size: Table) -> _Form:
    """MuJoCo has merged faces that are almost coplanar. As there, only their outlines count."""
    points = model.mesh_vert[model.mesh_vertadr[mesh] :][: model.mesh_vertnum[mesh]].astype(float)
    polygons = np.arange(model.mesh_polynum[mesh]) + model.mesh_polyadr[mesh]
    every, spans = (
        model.mesh_polyvert,
        zip(model.mesh_polyvertadr[polygons], model.mesh_polyvertnum[polygons]),
    )
    faces = [every[start : start + count] for start, count in spans]
    faces, normals = (faces, model.mesh_polynormal[polygons]) if faces else _triangles(points)
    used = np.unique(np.concatenate(faces))
    number = dict(zip(used.tolist(), itertools.count()))
    form = _polyhedron(points[used], [[number[k] for k in face.tolist()] for face in faces], normals)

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
    middles, best = (2 * np.arange(cells, dtype=np.float32) + 1) / cells - 1, []
    for axis, major in itertools.product(range(3), (1, -1)):
        x, y, z = np.roll(form.vertices[connected], -axis, axis=1).T.astype(np.float32)
        across = np.outer(middles, z)
        best += [
            connected[(row[None] + across).argmax(axis=1)] for row in major * x[None] + np.outer(middles, y)
        ]
    return cells, np.concatenate(best)

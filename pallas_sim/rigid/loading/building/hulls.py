"""The tables of convex hulls: the unit forms that primitives share, and the colliding meshes."""

import collections
import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.spatial import ConvexHull

from pallas_sim.kernels import Records
from pallas_sim.rigid.loading.building.common import spans_of
from pallas_sim.rigid.model.records import CubeMap, FaceCorner, Neighbor
from pallas_sim.rigid.model.source import Source
from pallas_sim.rigid.model.tables import CYLINDER, ELLIPSOID, HFIELD, MESH, Hulls, table

_RIM = 16  # corners of the polygon that stands for a cylinder's cap where it lies on a face, as in MuJoCo
_FINEST_GUIDE = 32
_chain = itertools.chain.from_iterable


class _Corner(NamedTuple):
    """A row of `Hulls.corners`, and of `Hulls.corner_quads`."""

    face: int
    before: int
    after: int
    quad: list[int]

    def shifted(self, faces: int, vertices: int) -> "_Corner":
        quad = [-1 if vertex < 0 else vertex + vertices for vertex in self.quad]
        return _Corner(
            face=self.face + faces, before=self.before + vertices, after=self.after + vertices, quad=quad
        )


class _Form(NamedTuple):
    vertices: np.ndarray  # (n, 3) floats
    normals: np.ndarray  # (faces, 3)
    outlines: list[np.ndarray]  # (n, 3) for each face
    corners: list[list[_Corner]]  # for each vertex
    neighbors: list[list[int]]


def build_hulls(model: Source, shapes: np.ndarray, *, always: bool) -> Hulls | None:
    """None if the colliding `shapes` are all planes, spheres, capsules and boxes, unless `always`."""
    kinds, dataid = model.shapes("geom_type"), model.shapes("geom_dataid")
    if not always and not np.isin(kinds[shapes], (HFIELD, ELLIPSOID, CYLINDER, MESH)).any():
        return None
    forms = _unit_forms()
    guides: list[np.ndarray] = [table([0])]
    cube_maps = [CubeMap(address=0, cells=1)] * len(kinds)
    meshes = shapes[kinds[shapes] == MESH]
    sizes, radii = np.ones((len(kinds), 3)), np.ones(len(kinds))
    sizes[meshes] = np.maximum(model.shapes("geom_size")[meshes], 1e-15)
    radii[meshes] = model.shapes("geom_rbound")[meshes]
    known: dict[tuple[int, bytes], CubeMap] = {}
    for geom in meshes:
        mesh = dataid[geom]
        if (key := (mesh, sizes[geom].tobytes())) not in known:
            form = _mesh_form(model, mesh, sizes[geom])
            cells, guide = _guide(form)
            known[key] = CubeMap(address=sum(map(len, guides)), cells=cells)
            guides.append(guide + sum(len(earlier.vertices) for earlier in forms))
            forms.append(form)
        cube_maps[geom] = known[key]
    whole = _joined(forms)
    corners = [*_chain(whole.corners)]
    around = table([*_chain(whole.neighbors)])
    x, y, z = whole.vertices[around].T
    return Hulls(
        geom_guide=Records.of(CubeMap, cube_maps),
        loaded_size=table(sizes, float),
        loaded_radius=table(radii, float),
        guide=table(np.concatenate(guides)),
        vertices=table(whole.vertices, float),
        neighbor_spans=spans_of([len(x) for x in whole.neighbors]),
        neighbors=Records.from_columns(Neighbor(x=x, y=y, z=z, vertex=around), float),
        corner_spans=spans_of([len(x) for x in whole.corners]),
        corners=Records.of(
            FaceCorner, [FaceCorner(face=x.face, before=x.before, after=x.after) for x in corners]
        ),
        corner_quads=table([corner.quad for corner in corners]),
        face_normals=table(whole.normals, float),
        face_spans=spans_of([len(x) for x in whole.outlines]),
        outlines=table(np.concatenate(whole.outlines), float),
        widest_face=max(map(len, whole.outlines)),
    )


def _joined(forms: list[_Form]) -> _Form:
    """All as one form, whose vertices and faces are numbered on from those of the one before."""
    outlines: list[np.ndarray] = []
    corners: list[list[_Corner]] = []
    neighbors: list[list[int]] = []
    for form in forms:
        first_face, first_vertex = len(outlines), len(corners)
        outlines += form.outlines
        corners += [[corner.shifted(first_face, first_vertex) for corner in at] for at in form.corners]
        neighbors += [[first_vertex + vertex for vertex in around] for around in form.neighbors]
    return _Form(
        vertices=np.concatenate([form.vertices for form in forms]),
        normals=np.concatenate([form.normals for form in forms]),
        outlines=outlines,
        corners=corners,
        neighbors=neighbors,
    )


def _unit_forms() -> list[_Form]:
    """In the order that `tables.TUBE_VERTEX` and its fellows count."""
    ball = _Form(
        vertices=np.zeros((1, 3)), normals=np.zeros((0, 3)), outlines=[], corners=[[]], neighbors=[[]]
    )
    angles = np.arange(_RIM) * 2 * np.pi / _RIM
    ends = np.array([[0, 0, -1.0], [0, 0, 1.0]])
    caps = [np.column_stack([np.cos(angles), z * np.sin(angles), np.full(_RIM, z)]) for z in (-1, 1)]
    on_caps = [[_Corner(face=k, before=1 - k, after=1 - k, quad=[-1, -1, -1])] for k in range(2)]
    tube = _Form(vertices=ends, normals=ends, outlines=caps, corners=on_caps, neighbors=[[], []])
    cube = np.array(list(itertools.product((-1.0, 1.0), repeat=3)))[:, ::-1]
    sides = [[0, 4, 6, 2], [1, 3, 7, 5], [0, 1, 5, 4], [2, 6, 7, 3], [0, 2, 3, 1], [4, 5, 7, 6]]
    prism = np.array([[x, y, z] for z in (0.0, -1.0) for x, y in ((0, 0), (1, 0), (0, 1))])
    walls = [[0, 1, 2], [3, 5, 4], [0, 3, 4, 1], [1, 4, 5, 2], [2, 5, 3, 0]]
    box = _polyhedron(cube, sides)
    for vertex, corners in enumerate(box.corners):
        corners.sort(key=lambda corner: corner.before ^ vertex)  # so that its edges come along x, y and z
    return [ball, tube, box, _polyhedron(prism, walls)]


def _polyhedron(points: np.ndarray, faces: list[list[int]], normals: np.ndarray | None = None) -> _Form:
    corners: list[list[_Corner]] = [[] for _ in points]
    for number, face in enumerate(faces):
        if len(face) > 4:
            quads = np.array(face)[_largest_quads(points[face])].tolist()
        else:
            quads = [[*face[k + 1 :], *face[:k], -1][:3] for k in range(len(face))]
        for k, (vertex, quad) in enumerate(zip(face, quads)):
            corners[vertex].append(
                _Corner(face=number, before=face[k - 1], after=face[(k + 1) % len(face)], quad=quad)
            )
    if normals is None:
        p, q, r = points[np.array([face[:3] for face in faces]).T]
        normals = np.cross(q - p, r - p)
    outlines = [points[face] for face in faces]
    return _Form(
        vertices=points, normals=normals, outlines=outlines, corners=corners, neighbors=[[] for _ in points]
    )


def _largest_quads(outline: np.ndarray) -> np.ndarray:
    """(n, 3): for each corner, the others of the large quadrilateral on which MuJoCo rests a mesh.

    The three start next to it, and move on one place at a time while that adds area.
    """
    count = len(outline)
    quads = np.arange(count)[:, None] + np.arange(4)[None]

    def areas(quads: np.ndarray) -> np.ndarray:
        a, b, c, d = outline[quads.T % count]
        (ux, uy, uz), (vx, vy, vz) = (a - c).T, (b - d).T
        return np.sqrt((uy * vz - uz * vy) ** 2 + (uz * vx - ux * vz) ** 2 + (ux * vy - uy * vx) ** 2)

    def advance(rows: np.ndarray, corner: int) -> np.ndarray:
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


def _mesh_form(model: Source, mesh: int, size: np.ndarray) -> _Form:
    """MuJoCo has merged faces that are almost coplanar. As there, only their outlines count."""
    points = model.vertices_of(mesh)
    polygons = np.arange(model.mesh_polynum[mesh]) + model.mesh_polyadr[mesh]
    spans = zip(model.mesh_polyvertadr[polygons], model.mesh_polyvertnum[polygons])
    faces = [model.mesh_polyvert[start : start + count] for start, count in spans]
    faces, normals = (faces, model.mesh_polynormal[polygons]) if faces else _triangles(points)
    used = np.unique(np.concatenate(faces))
    number = dict(zip(used.tolist(), itertools.count()))
    form = _polyhedron(points[used], [[number[k] for k in face.tolist()] for face in faces], normals)

    vertices = form.vertices / size[None]
    around = collections.defaultdict(set)
    for triangle in ConvexHull(vertices).simplices.tolist():
        for i, j in itertools.permutations(triangle, 2):
            around[i].add(j)
    neighbors = [sorted(around[k]) for k in range(len(used))]
    return _Form(
        vertices=vertices,
        normals=normals * size[None],
        outlines=[x / size[None] for x in form.outlines],
        corners=form.corners,
        neighbors=neighbors,
    )


def _triangles(points: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The faces of a mesh that was compiled without a hull, because it did not collide then."""
    hull = ConvexHull(points)
    normals = hull.equations[:, :3]
    p, q, r = points[hull.simplices.T]
    outward = np.sum(np.cross(q - p, r - p) * normals, axis=1, keepdims=True) > 0
    return list(np.where(outward, hull.simplices, hull.simplices[:, ::-1])), normals


def _guide(form: _Form) -> tuple[int, np.ndarray]:
    """A cube map with a few cells for each vertex: the cells along a side, and each one's furthest vertex."""
    connected = np.flatnonzero([len(around) for around in form.neighbors])
    cells = min(math.ceil(math.sqrt(len(connected))), _FINEST_GUIDE)
    middles = (2 * np.arange(cells, dtype=np.float32) + 1) / cells - 1
    best = []
    for axis, major in itertools.product(range(3), (1, -1)):
        x, y, z = np.roll(form.vertices[connected], -axis, axis=1).T.astype(np.float32)
        across = np.outer(middles, z)
        best += [
            connected[(row[None] + across).argmax(axis=1)] for row in major * x[None] + np.outer(middles, y)
        ]
    return cells, np.concatenate(best)

"""Triangle meshes of simple shapes."""

import itertools

import numpy as np

from pallas_sim.view.scene import Mesh, corners

SIDES = 32  # of a circle


def grid_faces(rows: int, columns: int) -> np.ndarray:
    """(rows - 1, columns - 1, 2, 3), which face up if the columns run along x and the rows along y."""
    k = np.arange(rows * columns).reshape(rows, columns)
    a, b, c, d = k[:-1, :-1], k[:-1, 1:], k[1:, 1:], k[1:, :-1]
    return np.stack([np.stack([a, b, c], -1), np.stack([a, c, d], -1)], -2)


def lathe(profile: object, sides: int = SIDES) -> Mesh:
    """Points (radius, z) turned about z. A rising profile faces outwards."""
    (radius, z), angle = np.asarray(profile, float).T[..., None], np.linspace(0, 2 * np.pi, sides + 1)
    vertices = np.stack(np.broadcast_arrays(radius * np.cos(angle), radius * np.sin(angle), z), -1)
    faces = grid_faces(*vertices.shape[:2]).reshape(-1, 3)
    return Mesh(vertices.reshape(-1, 3), faces - sides * (faces % (sides + 1) == sides))


def capsule(radius: float, half: float) -> Mesh:
    latitude = np.linspace(0, np.pi / 2, 9)
    cap = np.stack([radius * np.cos(latitude), half + radius * np.sin(latitude)], 1)
    return lathe([*(cap * [1, -1])[::-1], *cap[0 if half else 1 :]])


def cylinder(radius: float, half: float, sides: int = SIDES) -> Mesh:
    return lathe([(0, -half), (radius, -half), (radius, half), (0, half)], sides)


def box(bounds: np.ndarray) -> Mesh:
    quads = np.array([[0, 1, 3, 2], [4, 6, 7, 5], [0, 4, 5, 1], [2, 3, 7, 6], [0, 2, 6, 4], [1, 5, 7, 3]])
    return Mesh(corners(bounds), quads[:, [0, 1, 2, 0, 2, 3]].reshape(-1, 3))


def box_edges(bounds: np.ndarray) -> np.ndarray:
    """(n, 2, d), in any number of dimensions."""
    pairs = itertools.combinations(enumerate(corners(bounds)), 2)
    return np.array([(a, b) for (i, a), (j, b) in pairs if (i ^ j).bit_count() == 1])


def sheet(x: np.ndarray, y: np.ndarray, z: np.ndarray | float = 0) -> Mesh:
    """Heights (len(y), len(x)) over a grid."""
    vertices = np.stack(np.broadcast_arrays(x[None], y[:, None], z), -1)
    return Mesh(vertices.reshape(-1, 3), grid_faces(len(y), len(x)).reshape(-1, 3))


def section(bounds: np.ndarray, point: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """The corners of a plane's part within a box, in order about the normal."""
    edges = box_edges(bounds)
    height = (edges - point) @ normal
    crossed = (height[:, 0] > 0) != (height[:, 1] > 0)
    (a, b), (above_a, above_b) = edges[crossed].swapaxes(0, 1), height[crossed].T[..., None]
    points = a + (b - a) * above_a / (above_a - above_b)
    if len(normal) == 2 or not len(points):
        return points
    x, y, _ = ((points - points.mean(0)) @ frame_along(normal)).T
    return points[np.argsort(np.arctan2(y, x))]


def polygon(points: np.ndarray) -> Mesh:
    return Mesh(points, np.array([[0, k, k + 1] for k in range(1, len(points) - 1)], int).reshape(-1, 3))


def rods(segments: np.ndarray, width: float) -> Mesh:
    """Lines, (n, 2, 3), as thin bars."""
    unit, bars = box(np.array([[-1, -1, -1], [1, 1, 1]]) / 2), [np.zeros((0, 3))]
    for start, end in segments:
        if length := float(np.linalg.norm(end - start)):
            bar = unit.vertices * [width, width, length + width]
            bars.append(bar @ frame_along(end - start).T + (start + end) / 2)
    faces = unit.faces + 8 * np.arange(len(bars) - 1)[:, None, None]
    return Mesh(np.concatenate(bars), faces.reshape(-1, 3))


def frame_along(axis: np.ndarray) -> np.ndarray:
    """A rotation that takes z to `axis`."""
    z = axis / np.linalg.norm(axis)
    x = np.cross(np.eye(3)[np.argmin(np.abs(z))], z)
    x /= np.linalg.norm(x)
    return np.stack([x, np.cross(z, x), z], 1)


def placed(mesh: Mesh, axis: np.ndarray, point: np.ndarray) -> Mesh:
    return mesh._replace(vertices=mesh.vertices @ frame_along(axis).T + point)


def inside_out(mesh: Mesh) -> Mesh:
    return mesh._replace(faces=mesh.faces[:, ::-1])


def coarsened(mesh: Mesh, cells: int) -> Mesh:
    """With the vertices merged that share one of so many cells along the longest side."""
    low, side = mesh.vertices.min(0), np.ptp(mesh.vertices, axis=0).max()
    cell = ((mesh.vertices - low) * (cells / side)).astype(np.int64) @ (cells + 1) ** np.arange(3)
    _, merged, counts = np.unique(cell, return_inverse=True, return_counts=True)
    vertices = np.stack([np.bincount(merged, x) / counts for x in mesh.vertices.T], 1)
    faces = merged[mesh.faces]
    kept = (faces != np.roll(faces, 1, 1)).all(1)
    return Mesh(vertices, faces[kept], None if mesh.uv is None else mesh.uv[kept])

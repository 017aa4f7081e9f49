"""A surface of triangles, and how one is made of polygons."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

Color = tuple[float, ...] | None  # red, green, blue and opacity, from 0 to 1


class Mesh(NamedTuple):
    vertices: np.ndarray  # (n, 3) float64
    faces: np.ndarray  # (m, 3) indices of vertices, anticlockwise as seen from outside

    def transformed(self, matrix: np.ndarray) -> "Mesh":
        """By a (3, 3) matrix, or by a (4, 4) one that also shifts. A mirror image still faces outwards."""
        linear = matrix[:3, :3]
        shift = matrix[None, :3, 3] if len(matrix) == 4 else 0
        is_mirrored = np.linalg.det(linear) < 0
        return Mesh(self.vertices @ linear.T + shift, self.faces[:, ::-1] if is_mirrored else self.faces)

    @property
    def area(self) -> float:
        p, q, r = self.vertices[self.faces.T]
        return float(np.linalg.norm(np.cross(q - p, r - p), axis=1).sum() / 2)

    def solid(self) -> "Mesh":
        """A sheet has no hull, so it is given a thickness of a thousandth of its width."""
        centered = self.vertices - self.vertices.mean(axis=0, keepdims=True)
        thinnest, _, widest = np.linalg.eigh(centered.T @ centered)[1].T
        width = np.ptp(centered @ widest)
        if np.ptp(centered @ thinnest) > 1e-5 * width:
            return self
        lift = 5e-4 * width * thinnest[None]
        top = Mesh(self.vertices + lift, self.faces)
        bottom = Mesh(self.vertices - lift, self.faces[:, ::-1])
        return joined([top, bottom])


class Part(NamedTuple):
    """Faces that follow one another in a file, and have one colour."""

    mesh: Mesh
    color: Color = None


def joined(meshes: Sequence[Mesh]) -> Mesh:
    """One mesh with the faces in their order, in which each vertex is used and none repeats."""
    corners = np.concatenate([mesh.vertices[mesh.faces.ravel()] for mesh in meshes])
    order = np.lexsort(corners.T[::-1])
    ordered = corners[order]
    is_new = np.append(True, (ordered[1:] != ordered[:-1]).any(axis=1))
    indices = np.empty(len(corners), int)
    indices[order] = np.cumsum(is_new) - 1
    return Mesh(ordered[is_new], indices.reshape(-1, 3))


def from_polygons(vertices: np.ndarray, corners: np.ndarray, counts: np.ndarray) -> Mesh:
    """Cuts polygons into triangles, and keeps their order.

    Args:
        vertices: (n, 3) points.
        corners: indices of vertices, around the first polygon, then around the second, and so on.
        counts: how many corners each polygon has. One with fewer than three has no triangle.
    """
    vertices, corners, counts = np.asarray(vertices, float), np.asarray(corners, int), np.asarray(counts, int)
    if counts.sum() != len(corners) or (counts < 0).any():
        raise ValueError(f"the faces should have {counts.sum()} corners, but they have {len(corners)}")
    if (wrong := corners[(corners < 0) | (corners >= len(vertices))]).size:
        raise ValueError(f"a face uses vertex {wrong[0]} of {len(vertices)}; export the mesh again")
    if not np.isfinite(vertices[corners]).all():
        raise ValueError("a vertex is not finite; repair the mesh and export it again")
    if (counts == 3).all():
        return Mesh(vertices, corners.reshape(-1, 3))

    starts = np.cumsum(counts) - counts
    owners = np.repeat(np.arange(len(counts)), np.maximum(counts - 2, 0))  # the polygon of each triangle
    second = starts[owners] + 1 + np.arange(len(owners)) - np.searchsorted(owners, owners)
    fans = corners[np.column_stack([starts[owners], second, second + 1])]

    # A fan covers its polygon exactly unless one of its triangles faces backwards.
    p, q, r = vertices[fans.T]
    fan_normals = np.cross(q - p, r - p)
    normals = np.zeros((len(counts), 3))
    np.add.at(normals, owners, fan_normals)
    concave = np.unique(owners[np.sum(fan_normals * normals[owners], axis=1) < 0])
    rings = [corners[starts[k] :][: counts[k]] for k in concave]
    clipped = [ring[_clip_ears(vertices[ring], normals[k])] for ring, k in zip(rings, concave)]

    is_kept = ~np.isin(owners, concave)
    faces = np.concatenate([fans[is_kept], *clipped])
    owners = np.append(owners[is_kept], np.repeat(concave, [len(triangles) for triangles in clipped]))
    return Mesh(vertices, faces[np.argsort(owners, kind="stable")])


def _clip_ears(points: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """(k, 3) indices of the points of one polygon, for triangles that face along its normal."""
    import mapbox_earcut

    flat = np.ascontiguousarray(np.delete(points - points[:1], np.abs(normal).argmax(), axis=1))
    ring_ends = np.array([len(points)], np.uint32)
    triangles = mapbox_earcut.triangulate_float64(flat, ring_ends).reshape(-1, 3).astype(int)
    p, q, r = points[triangles.T]
    is_backwards = np.cross(q - p, r - p) @ normal < 0
    return np.where(is_backwards[:, None], triangles[:, ::-1], triangles)

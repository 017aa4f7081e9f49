"""Normals that make a mesh look smooth, and keep its sharp edges."""

import numpy as np

_CREASE = np.cos(np.radians(35))  # faces that differ by more meet in a sharp edge
_MOST_FACES = 16  # on each side of a corner, among those around its vertex, that count


def corner_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """(faces, 3, 3) float32 unit vectors: at each corner, the mean by area of the like faces around it."""
    a, b, c = np.asarray(vertices, float)[faces].swapaxes(0, 1)
    weighted = np.cross(b - a, c - a)
    area = np.maximum(np.linalg.norm(weighted, axis=1), 1e-300)
    order = np.argsort(faces.ravel(), kind="stable")
    vertex, normal = faces.ravel()[order], (weighted / area[:, None]).astype(np.float32)[order // 3]
    weight = np.maximum(area / area.max(initial=1e-300), 1e-12).astype(np.float32)[order // 3]
    sums, first = normal * weight[:, None], np.arange(len(order))
    for gap in range(1, _MOST_FACES + 1):
        first = first[first + gap < len(order)]
        first = first[vertex[first] == vertex[first + gap]]
        one = first[np.einsum("nd,nd->n", normal.take(first, 0), normal.take(first + gap, 0)) > _CREASE]
        for own, other in ((one, one + gap), (one + gap, one)):
            sums[own] += normal.take(other, 0) * weight[other, None]
    normals = np.empty_like(sums)
    normals[order] = sums / np.maximum(np.linalg.norm(sums, axis=1, keepdims=True), 1e-18)
    return normals.reshape(-1, 3, 3)

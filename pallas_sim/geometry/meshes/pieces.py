"""Cuts a mesh into convex pieces, since a collision sees only the hull of each."""

import numpy as np
from scipy import sparse, spatial

from pallas_sim.geometry.meshes.mesh import Mesh, joined

_TOLERANCE = 0.05  # of a piece's area and volume; decomposers write pieces that are only nearly convex
_FEWEST_FACES = 4  # of a solid


def given_pieces(mesh: Mesh) -> list[Mesh]:
    """The convex solids that a mesh consists of, or else the whole mesh. Equal vertices must be merged.

    The shape alone decides, because formats differ in what they call an object, and exporters also make
    objects of the faces that share a material.
    """
    pieces = []
    for run in _closed_runs(mesh):
        pieces += [run] if _is_convex(run) else _shells(run)
    pieces = [piece for piece in pieces if piece.area > 0]
    if len(pieces) == 1:
        return [mesh]
    convex = [piece for piece in pieces if _is_convex(piece)]
    if sum(piece.area for piece in convex) <= mesh.area / 2:  # a housing and its screws, say
        return [mesh]
    one_holds_all = max(_hull(piece)[1] for piece in convex) > 0.999 * _hull(mesh)[1]
    return [mesh] if one_holds_all else pieces


def decomposed(mesh: Mesh) -> list[Mesh]:
    """Convex pieces that together come close to the mesh, by CoACD (Wei and others, SIGGRAPH 2022)."""
    try:
        import coacd
    except ImportError as error:
        raise ImportError("decomposing a mesh needs CoACD: pip install 'pallas-sim[decompose]'") from error
    if _is_convex(mesh):
        return [mesh]
    coacd.set_log_level("error")
    solid = mesh.solid()
    pieces = coacd.run_coacd(coacd.Mesh(solid.vertices, solid.faces), seed=0)
    return [Mesh(vertices, faces) for vertices, faces in pieces] or [mesh]


def _edges(mesh: Mesh) -> np.ndarray:
    """(faces, 3) a number for each edge, which is the same in every face that has it."""
    ends = np.roll(mesh.faces, 1, axis=1)
    keys = np.minimum(mesh.faces, ends) * len(mesh.vertices) + np.maximum(mesh.faces, ends)
    return np.unique(keys, return_inverse=True)[1].reshape(-1, 3)


def _closed_runs(mesh: Mesh) -> list[Mesh]:
    """Cuts the list of faces wherever those so far are closed, which also parts solids that touch."""
    edges = _edges(mesh)
    # In a closed surface each edge comes twice, so a random mark for each cancels out.
    marks = np.random.default_rng(0).integers(1 << 63, size=edges.size)[edges]
    open_edges = np.bitwise_xor.accumulate(np.bitwise_xor.reduce(marks, axis=1))
    cuts = np.flatnonzero(open_edges[:-1] == 0) + 1
    # Fewer faces close only as the two sides of a sheet, of which a file may have thousands.
    return _split(mesh, mesh.faces, cuts[np.diff(cuts, prepend=0) >= _FEWEST_FACES])


def _shells(mesh: Mesh) -> list[Mesh]:
    """The sets of faces that edges connect."""
    edges = _edges(mesh).ravel()
    incidence = sparse.csr_array((np.ones(len(edges)), (np.arange(len(edges)) // 3, edges)))
    _, labels = sparse.csgraph.connected_components(incidence @ incidence.T, directed=False)
    order = np.argsort(labels, kind="stable")
    return _split(mesh, mesh.faces[order], np.flatnonzero(np.diff(labels[order])) + 1)


def _split(mesh: Mesh, faces: np.ndarray, cuts: np.ndarray) -> list[Mesh]:
    if not len(cuts):
        return [mesh]
    return [joined([Mesh(mesh.vertices, some)]) for some in np.split(faces, cuts)]


def _hull(mesh: Mesh) -> tuple[float, float]:
    """The area and the volume of the convex hull, or zeros for a flat mesh."""
    try:
        hull = spatial.ConvexHull(mesh.vertices - mesh.vertices[:1])
    except spatial.QhullError:
        return 0.0, 0.0
    return hull.area, hull.volume


def _is_convex(mesh: Mesh) -> bool:
    """Whether it has its hull's area and volume, whichever way its faces are turned."""
    if len(mesh.faces) < _FEWEST_FACES:
        return False
    area, volume = _hull(mesh)
    centered = mesh.vertices - mesh.vertices.mean(axis=0, keepdims=True)
    cones = np.abs(np.linalg.det(centered[mesh.faces])).sum() / 6
    return volume > 0 and np.allclose([mesh.area, cones], [area, volume], rtol=_TOLERANCE, atol=0)

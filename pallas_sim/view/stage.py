"""Sets robots out side by side on their floor, and frames them."""

import math

import numpy as np

from pallas_sim.rigid import System
from pallas_sim.rigid.model import tables
from pallas_sim.view import meshes
from pallas_sim.view.scene import Part, corners


def _reach(parts: list[Part]) -> np.ndarray:
    """(frames, 2, 3): the box around the parts."""
    spans = []
    for part in parts:
        points = corners(np.array([part.mesh.vertices.min(0), part.mesh.vertices.max(0)]))
        spans.append(points @ part.poses[..., :3].swapaxes(1, 2) + part.poses[:, None, :, 3])
    points = np.concatenate(np.broadcast_arrays(*spans), 1) if spans else np.zeros((1, 1, 3))
    return np.clip(np.stack([points.min(1), points.max(1)], 1), -1e4, 1e4)


def arranged(
    robots: list[dict[int, Part]], system: System
) -> tuple[list[Part], np.ndarray, np.ndarray | None]:
    """All parts, the bounds, and the camera's shift. Robots stand in a grid, or share a landscape."""
    kinds, bodies, first = system.topology.geom_type, system.topology.geom_bodyid, robots[0]
    size = np.ptp(_reach([part for geom, part in first.items() if bodies[geom]])[0], axis=0).max()
    fixed = {geom: part for geom, part in first.items() if not bodies[geom] and kinds[geom] != tables.PLANE}
    vast = [geom for geom, part in fixed.items() if np.ptp(_reach([part])[0], axis=0).max() > 8 * size]
    shared = list(fixed) if vast or tables.HFIELD in kinds else []
    footprint = np.ptp(_reach([p for geom, p in first.items() if kinds[geom] != tables.PLANE])[0], axis=0)[:2]
    pitch = 0 if shared else 1.2 * footprint + 0.5 * size
    framed, columns = [first[geom] for geom in shared if geom not in vast], math.ceil(math.sqrt(len(robots)))
    for k, robot in enumerate(robots):
        offset = np.zeros((3, 4))
        offset[:2, 3] = pitch * np.array(divmod(k, columns))
        own = [part for geom, part in robot.items() if kinds[geom] != tables.PLANE and geom not in shared]
        framed += [part._replace(poses=part.poses + offset) for part in own]
    bounds, shift, covered = _framing(_reach(framed), size)
    planes = [part for geom, part in first.items() if kinds[geom] == tables.PLANE]
    floors = [half for plane in planes for half in _floor(plane, covered, size, len(robots))]
    return (
        framed + [first[geom] for geom in vast] + floors,
        bounds + size * np.array([[-0.15, -0.15, 0], [0.15, 0.15, 0.1]]),
        shift,
    )


def _framing(reach: np.ndarray, size: float) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """The bounds, the shift of a camera that follows what travels far, and all that is ever covered."""
    covered = np.array([reach[:, 0].min(0), reach[:, 1].max(0)])
    covered[0, 2] = max(covered[0, 2], reach[0, 0, 2] - 20 * size)  # what falls for ever is let go
    if np.ptp(covered, axis=0)[:2].max() <= 2.5 * np.ptp(reach, axis=1)[:, :2].max():
        return covered, None, covered
    window = max(1, len(reach) // 16)
    path = np.pad(reach.mean(1) * [1, 1, 0], [(window, window), (0, 0)], "reflect", reflect_type="odd")
    shift = np.lib.stride_tricks.sliding_window_view(path, 2 * window + 1, axis=0).mean(2)
    return np.array([(reach[:, 0] - shift).min(0), (reach[:, 1] - shift).max(0)]), shift, covered


def _floor(plane: Part, covered: np.ndarray, size: float, robots: int) -> list[Part]:
    """A chequered patch around the robots, which shows how they move."""
    pose, half = plane.poses[0], plane.mesh.vertices.max(0)[:2]
    seen = ((corners(covered) - pose[:, 3]) @ pose[:, :3])[:, :2]
    tile = 2.0 ** np.ceil(np.log2(max(size / 4, np.ptp(seen, axis=0).max() / 100, 1e-6)))
    low, high = np.floor(seen.min(0) / tile) - 3, np.ceil(seen.max(0) / tile) + 3
    limit = np.where((half > 0) & (robots == 1), half, np.inf)
    x, y = (np.clip(tile * np.arange(a, b + 1), -end, end) for a, b, end in zip(low, high, limit))
    mesh, is_dark = meshes.sheet(x, y), np.indices((len(y) - 1, len(x) - 1)).sum(0).repeat(2) % 2 == 1
    tones = [(*(tone * (0.5 + 0.5 * np.array(plane.rgba[:3]))).tolist(), 1) for tone in (1.0, 0.92)]
    halves = [mesh._replace(faces=mesh.faces[which]) for which in (~is_dark, is_dark)]
    return [Part(half, plane.poses, rgba, plane.name, backdrop=True) for half, rgba in zip(halves, tones)]

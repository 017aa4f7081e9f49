"""The walls of a granular system as parts of a scene, in the system's own axes."""

from typing import Any

import numpy as np

from pallas_sim import particles
from pallas_sim.view import meshes
from pallas_sim.view.scene import MATT, STILL, Mesh, Part

_PALE, _STRIPE, _SOLID = (0.69, 0.68, 0.67, 1), (0.6, 0.595, 0.59, 1), (0.6, 0.62, 0.66, 1)
_GLASS, _LINE = (0.25, 0.33, 0.42, 0.13), (0.45, 0.45, 0.48, 1)
_SIDES = 128  # of a circle: with fewer, grains would poke through the wall
_EVEN = MATT._replace(emission=0.55)  # so that a container's sides are about as pale as its floor
_GLOSSY = MATT._replace(specular=0.6)


def in_3d(points: np.ndarray) -> np.ndarray:
    return np.pad(points, [(0, 0)] * (points.ndim - 1) + [(0, 3 - points.shape[-1])])


def extent(wall: Any, around: np.ndarray) -> np.ndarray:
    """Points, (n, d), that a picture should include, for grains within the box `around`."""
    if isinstance(wall, particles.Plane):
        normal, centre = wall.normal / np.linalg.norm(wall.normal), around.mean(0)
        return (centre - normal * ((centre - wall.point) @ normal))[None]
    if around.shape[1] == 2:
        return _segments(wall, around).reshape(-1, 2)
    return _surface(wall, around).vertices


def outline(bounds: np.ndarray, width: float) -> Part:
    return Part(meshes.rods(in_3d(meshes.box_edges(bounds)), width / 3), STILL, _LINE, "box", backdrop=True)


def backdrop(mesh: Mesh, poses: np.ndarray = STILL, name: str = "", rgba: tuple[float, ...] = _PALE) -> Part:
    return Part(mesh, poses, rgba, name, backdrop=True, paint=_EVEN)


def parts(wall: Any, name: str, bounds: np.ndarray, width: float, moved: Any, is_off: Any) -> list[Part]:
    """`moved` is the wall's shift and turn in each frame, or None. `bounds` cut endless walls short."""
    poses = STILL if moved is None or not (moved[0].any() or moved[1][:, 1:].any()) else _poses(wall, *moved)
    if np.any(is_off):  # it shrinks to a point in those frames
        point = np.concatenate([1e-9 * np.eye(3), in_3d(bounds.mean(0))[:, None]], 1)
        poses = np.where(np.reshape(is_off, (-1, 1, 1)), point, poses)
    if bounds.shape[1] == 2:
        return [Part(meshes.rods(in_3d(_segments(wall, bounds)), width), poses, _LINE, name, backdrop=True)]
    mesh = _surface(wall, bounds)
    if isinstance(wall, particles.Cone | particles.Mesh):
        return [Part(mesh, poses, _GLASS, name, paint=_GLOSSY)]
    if not getattr(wall, "inside", True):
        return [Part(mesh, poses, _SOLID, name, paint=_GLOSSY)]
    if isinstance(wall, particles.Cylinder) and wall.omega is not None:  # so that it is seen to turn
        is_pale = np.arange(len(mesh.faces)) // (_SIDES // 4) % 2 == 0
        stripes = ((mesh.faces[is_pale], _PALE), (mesh.faces[~is_pale], _STRIPE))
        return [backdrop(mesh._replace(faces=faces), poses, name, rgba) for faces, rgba in stripes]
    return [backdrop(mesh, poses, name)]


def _surface(wall: Any, bounds: np.ndarray) -> Mesh:
    """It faces the grains."""
    if isinstance(wall, particles.Plane):
        return meshes.polygon(meshes.section(bounds, wall.point, wall.normal))
    if isinstance(wall, particles.Mesh):
        return Mesh(wall.vertices, wall.faces)
    if isinstance(wall, particles.Cone):
        shell = meshes.lathe([(wall.radius, 0), (wall.end_radius, wall.length)], _SIDES)
        return meshes.placed(shell, wall.axis, wall.point)
    solid = meshes.box(np.array([wall.lower, wall.upper])) if isinstance(wall, particles.Box) else None
    solid = solid or _cylinder(wall, bounds)
    return meshes.inside_out(solid) if wall.inside else solid


def _cylinder(wall: Any, bounds: np.ndarray) -> Mesh:
    axis = np.eye(3)[2] if wall.axis is None else wall.axis / np.linalg.norm(wall.axis)
    if wall.length is not None:
        return meshes.placed(meshes.cylinder(wall.radius, wall.length / 2, _SIDES), axis, wall.point)
    along = (meshes.corners(bounds) - wall.point) @ axis
    return meshes.placed(
        meshes.lathe([(wall.radius, z) for z in (min(along), max(along))], _SIDES), axis, wall.point
    )


def _segments(wall: Any, bounds: np.ndarray) -> np.ndarray:
    """(n, 2, 2), of a wall in 2D."""
    if isinstance(wall, particles.Plane):
        return meshes.section(bounds, wall.point, wall.normal).reshape(-1, 2, 2)
    if isinstance(wall, particles.Mesh):
        return wall.vertices[wall.faces]
    if isinstance(wall, particles.Box):
        return meshes.box_edges(np.array([wall.lower, wall.upper]))
    if isinstance(wall, particles.Cone):
        x, y = wall.axis / np.linalg.norm(wall.axis)
        sides = [[(0, side * wall.radius), (wall.length, side * wall.end_radius)] for side in (1, -1)]
        return np.array(sides) @ np.array([[x, y], [-y, x]]) + wall.point
    angle = np.linspace(0, 2 * np.pi, 65)
    ring = wall.radius * np.stack([np.cos(angle), np.sin(angle)], 1)
    ticks = np.stack([ring[:-1:8], (1.04 if wall.inside else 0.8) * ring[:-1:8]], 1)
    return (
        np.concatenate([np.stack([ring[:-1], ring[1:]], 1), ticks[: 8 * (wall.omega is not None)]])
        + wall.point
    )


def _poses(wall: Any, shift: np.ndarray, turn: np.ndarray) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    rotation, shift = Rotation.from_quat(turn[:, [1, 2, 3, 0]]).as_matrix(), in_3d(shift)
    pivot = in_3d(wall._pivot().on_host())
    if isinstance(wall, particles.Plane):  # a belt that slides along itself stays in the picture
        normal = rotation @ in_3d(wall.normal / np.linalg.norm(wall.normal))
        shift = normal * (shift * normal).sum(1, keepdims=True)
    return np.concatenate([rotation, (pivot + shift - rotation @ pivot)[..., None]], 2)

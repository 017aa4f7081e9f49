"""Sets robots out side by side on their floor, and frames what moves."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pallas_sim.rigid.model import tables
from pallas_sim.rigid.model.source import Source
from pallas_sim.view import meshes
from pallas_sim.view.scene import MATT, STILL, Camera, Part, corners, thinned
from pallas_sim.view.sightlines import clearest_angles

_STIR = 0.02  # of a model's size: what moves by less stands still
_NEARBY = 0.3  # of the size of what moves: a small thing that lies wholly so near it is framed too
_FLOOR = 100  # times the size of what is framed, on each side
_CHEQUER = (
    np.kron([[255, 238], [238, 255]], np.ones((128, 128))).astype(np.uint8)[None, ..., None].repeat(3, 3)
)


class Robot(NamedTuple):
    """One environment."""

    parts: dict[int, Part]  # by geom
    cameras: tuple[Camera, ...]
    bodies: np.ndarray  # (frames, nbody, 3) their centres of mass


class Stage(NamedTuple):
    offsets: np.ndarray  # (robots, 3) where each stands; the first is at zero
    shared: list[int]  # the geoms that are drawn once for all
    floors: dict[int, Part]  # what stands for each plane
    outline: np.ndarray  # (n, 3) of what is framed
    shift: np.ndarray | None  # (frames, 3) of a camera that follows
    last_outline: np.ndarray | None  # in the last frame alone
    angles: tuple[float, float]  # of the free camera
    scenery: tuple[Part, ...] = ()  # what is no geom

    def parts(self, robots: list[Robot]) -> tuple[Part, ...]:
        first, common = robots[0].parts, {*self.shared, *self.floors}
        own = [
            moved(part, offset)
            for robot, offset in zip(robots, self.offsets)
            for geom, part in robot.parts.items()
            if geom not in common
        ]
        floors = [floor._replace(poses=first[geom].poses) for geom, floor in self.floors.items()]
        return *own, *(first[geom] for geom in self.shared), *floors, *self.scenery


def moved(part: Part, offset: np.ndarray) -> Part:
    return part._replace(poses=part.poses + np.column_stack([np.zeros((3, 3)), offset]))


def _corners(parts: Iterable[Part], frames: np.ndarray | None = None) -> np.ndarray:
    """(frames, n, 3): those of the box around each part."""
    spans = []
    for part in (part for part in parts if part.poses[..., :3].any()):  # or else it is never seen
        points = corners(np.array([part.mesh.vertices.min(0), part.mesh.vertices.max(0)]))
        poses = part.poses if frames is None or len(part.poses) == 1 else part.poses[frames]
        spans.append(points @ poses[..., :3].swapaxes(1, 2) + poses[:, None, :, 3])
    points = np.concatenate(np.broadcast_arrays(*spans), 1) if spans else np.zeros((1, 1, 3))
    return np.clip(points, -1e7, 1e7)


def reach(parts: Iterable[Part]) -> np.ndarray:
    """(frames, 2, 3): the box around the parts."""
    points = _corners(parts)
    return np.stack([points.min(1), points.max(1)], 1)


def _size(parts: Iterable[Part]) -> float:
    return float(np.ptp(reach(parts)[0], axis=0).max())


def stage_for(
    robots: list[Robot], source: Source, bed: Part | None = None, share_ground: bool = False
) -> Stage:
    """Robots stand in a grid, or share a landscape. `bed` is as large as the medium that each of them has."""
    first, beds = robots[0].parts, [] if bed is None else [bed]
    planes = [geom for geom in first if source.geom_type[geom] == tables.PLANE]
    solids = {geom: part for geom, part in first.items() if geom not in planes}
    size = _size(part for geom, part in solids.items() if source.geom_bodyid[geom]) or _size(solids.values())
    fixed = [geom for geom in solids if not source.geom_bodyid[geom]]
    is_landscape = tables.HFIELD in source.geom_type or any(_size([first[geom]]) > 8 * size for geom in fixed)
    is_landscape = (is_landscape or share_ground) and bed is None
    footprint = np.ptp(reach([*solids.values(), *beds])[0], axis=0)[:2]
    pitch = 0 * footprint if is_landscape else 1.2 * footprint + 0.5 * size
    columns = math.ceil(math.sqrt(len(robots)))
    offsets = np.array([[*pitch * np.array(divmod(k, columns)), 0] for k in range(len(robots))])

    beds = [bed for bed in beds if _size([bed]) < 4 * size or len(robots) > 1]
    actions = [_action(robot, source) for robot in robots]
    framed = [moved(part, at) for action, at in zip(actions, offsets) for part in action.parts + beds]
    outline, shift, covered = _framing(framed, size)
    last = _last_outline(framed, covered, size)
    floors = {geom: floor(first[geom], covered, size, is_alone=len(robots) == 1) for geom in planes}
    groups = [np.flatnonzero(np.isin(list(solids), geoms)) for geoms in actions[0].mechanisms]
    angles = clearest_angles(list(solids.values()), groups, reach(actions[0].parts))
    return Stage(offsets, fixed if is_landscape else [], floors, outline, shift, last, angles)


class _Action(NamedTuple):
    parts: list[Part]  # to be framed
    mechanisms: list[list[int]]  # the geoms of each robot or moving object among them


def _action(robot: Robot, source: Source) -> _Action:
    """The robots; what moves in these frames, or else the loose objects; and what lies close to them."""
    solids = {geom: part for geom, part in robot.parts.items() if source.geom_type[geom] != tables.PLANE}
    welds = source.body_weldid[source.geom_bodyid]
    has_dofs = source.body_dofnum[welds] > 0
    # A mechanism is a tree of DoFs, or else a body: that of a mocap can move too.
    trees = np.pad(source.dof_treeid, (0, 1))[source.body_dofadr[welds]]
    mechanism = np.where(has_dofs, trees, -1 - source.geom_bodyid)
    free = [part for geom, part in solids.items() if has_dofs[geom]] or list(solids.values())
    least = _STIR * _size(free)
    stirring = {
        mechanism[geom] for geom, part in solids.items() if np.ptp(_corners([part]), axis=0).max() > least
    }
    driven = _driven_trees(source)
    loose = np.flatnonzero(source.tree_dofnum > 2 * bool(driven))  # a door or a knob has fewer DoFs
    chosen = driven | (stirring or set(loose))
    mechanisms = [own for one in sorted(chosen) if (own := [x for x in solids if mechanism[x] == one])]
    action = [solids[geom] for geoms in mechanisms for geom in geoms] or free

    # Near it all the time, so that a camera that follows leaves the scenery behind.
    box = reach(action)
    size = np.ptp(box, axis=1).max()
    low, high = box[:, 0].max(0) - _NEARBY * size, box[:, 1].min(0) + _NEARBY * size

    def is_near(part: Part) -> bool:
        span = reach([part])
        return bool(((span > low) & (span < high)).all() and np.ptp(span, axis=1).max() < size / 2)

    return _Action(action + list(filter(is_near, solids.values())), mechanisms)


def _driven_trees(source: Source) -> set[int]:
    joints = source.actuator_trnid[source.actuator_trntype == 0, 0]
    return set(source.dof_treeid[source.jnt_dofadr[joints]].tolist())


def block(bounds: np.ndarray) -> Part:
    """What stands for a region while robots are set out and framed."""
    return Part(meshes.box(bounds), STILL, (1, 1, 1, 1))


def _framing(parts: list[Part], size: float) -> tuple[np.ndarray, np.ndarray | None, np.ndarray]:
    """The outline, the shift of a camera that follows what travels far, and all that is ever covered."""
    box = reach(parts)
    box[..., 2] = np.maximum(box[..., 2], box[0, 0, 2] - 20 * size)  # what falls for ever is let go
    covered = np.array([box[:, 0].min(0), box[:, 1].max(0)])
    frames = np.unique([*thinned(len(box), 24), *box[:, 0].argmin(0), *box[:, 1].argmax(0)])
    points = np.clip(_corners(parts, frames), *covered)
    if np.ptp(covered, axis=0)[:2].max() <= 2.5 * np.ptp(box, axis=1)[:, :2].max():
        return points.reshape(-1, 3), None, covered
    window = max(1, len(box) // 16)
    path = np.pad(box.mean(1) * [1, 1, 0], [(window, window), (0, 0)], "reflect", reflect_type="odd")
    shift = np.lib.stride_tricks.sliding_window_view(path, 2 * window + 1, axis=0).mean(2)
    return (points - shift[frames, None]).reshape(-1, 3), shift, covered


def _last_outline(parts: list[Part], covered: np.ndarray, size: float) -> np.ndarray | None:
    """None if too little is left to frame, as when a robot has blown up."""
    points = np.clip(_corners(parts, np.array([-1]))[0], *covered)
    return points if np.ptp(points, axis=0).max() > _STIR * size else None


def floor(plane: Part, covered: np.ndarray, size: float, is_alone: bool) -> Part:
    """A wide patch around the robots. Without a texture of its own it is chequered, to show how they move."""
    pose, half = plane.poses[0], plane.mesh.vertices.max(0)[:2]
    seen = ((corners(covered) - pose[:, 3]) @ pose[:, :3])[:, :2]
    spread = max(size, np.ptp(seen, axis=0).max(), 1e-6)
    wide = np.array([seen.min(0) - _FLOOR * spread, seen.max(0) + _FLOOR * spread])
    x, y = np.where((half > 0) & is_alone & (half < 10 * _FLOOR * spread), [-half, half], wide).T
    plane = plane._replace(mesh=meshes.sheet(x, y), backdrop=True, fades=True)
    if plane.texture is not None:
        return plane._replace(paint=plane.paint._replace(specular=0.0))
    tile = 2.0 ** np.ceil(np.log2(max(size / 4, spread / 100)))
    paint = MATT._replace(repeat=(1 / tile, 1 / tile, 1), density=0.5 / tile)
    rgb = 0.5 + 0.5 * np.array(plane.rgba[:3])
    return plane._replace(rgba=(*rgb.tolist(), 1), paint=paint, texture=_CHEQUER)

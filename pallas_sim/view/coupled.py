"""Robots and their medium as one Scene."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from pallas_sim import coupling, mpm
from pallas_sim.coupling.media import system_axes
from pallas_sim.health import on_host
from pallas_sim.kernels import is_key
from pallas_sim.view import colors, grains, meshes, robots
from pallas_sim.view.scene import MATT, STILL, Choose, Part, Scene, Spheres
from pallas_sim.view.stage import Robot, Stage, block, moved, reach, stage_for

_SAND = np.array([[0.72, 0.62, 0.47], [0.92, 0.84, 0.68]])  # its darkest and its palest grains
_FAR = 50  # times the range of the robots: so far reaches the soil that they share


def scene(
    state: coupling.State,
    system: coupling.System,
    envs: Any,
    choose: Choose,
    coloring: grains.Coloring,
    target: Any,
) -> Scene:
    timeline = robots.Timeline(state.robot, system.robot, envs)
    count = 0 if state.medium is None else np.shape(state.medium.r)[-2]
    chosen = choose(len(timeline.qpos), timeline.bytes_each + 8 * count * len(timeline.envs))
    batch = np.shape(state.robot.qpos)[timeline.has_frames : -1]
    system = dataclasses.replace(system, robot=timeline.system)  # which has arrays in place of lists
    media = [_of_env(system, batch, env) for env in timeline.envs]
    shown = timeline.robots(chosen)
    if isinstance(system.medium, coupling.RFT):
        if any(option is not None for option in coloring):
            raise TypeError("color, cmap and limits are for grains; resistive ground has none")
        stage, soil = _on_soil(shown, system, media)
        return robots.staged(timeline, chosen, shown, stage._replace(scenery=soil), target)
    if state.medium is None:
        raise ValueError(
            "these frames do not hold the medium; draw the robot with ps.show(frames.robot, system.robot)"
        )
    frames = [
        grains.Frames(_frames_of_env(state.medium, timeline, batch, env), lambda *_: chosen)
        for env in timeline.envs
    ]
    beds = _beds(frames, media, coloring)
    extent = np.array([np.min([x.bounds[0] for x in beds], 0), np.max([x.bounds[1] for x in beds], 0)])
    stage = _with_lowered_floors(stage_for(shown, system.robot.topology.source, block(extent)))
    is_loose = isinstance(system.medium, mpm.System) and beds[0].legend is None
    return _joined(robots.staged(timeline, chosen, shown, stage, target), beds, stage.offsets, is_loose)


def _of_env(system: coupling.System, batch: tuple[int, ...], env: int) -> Any:
    """The medium of one environment."""

    def own(axis: int | None, part: Any) -> Any:
        index = np.unravel_index(env % math.prod(batch), batch)
        return part if axis is None else jax.tree.map(lambda x: on_host(x)[index], part)

    if not batch:
        return system.medium
    return jax.tree.map(own, system_axes(system, batch).medium, system.medium, is_leaf=lambda x: x is None)


def _frames_of_env(medium: Any, timeline: robots.Timeline, batch: tuple[int, ...], env: int) -> Any:
    if not batch:
        return medium
    index = (slice(None),) * timeline.has_frames + np.unravel_index(env % math.prod(batch), batch)
    return jax.tree.map(lambda x: (x if is_key(x.dtype) else on_host(x))[index], medium)


def _with_lowered_floors(stage: Stage) -> Stage:
    """By a hair, since the medium's own floor or surface often lies in the same plane."""
    drop = [0, 0, 5e-4 * np.ptp(stage.outline, axis=0).max()]
    lowered = {
        geom: floor._replace(mesh=floor.mesh._replace(vertices=floor.mesh.vertices - drop))
        for geom, floor in stage.floors.items()
    }
    return stage._replace(floors=lowered)


# Grains and continua


def _beds(frames: list[grains.Frames], systems: list[Any], coloring: grains.Coloring) -> list[Scene]:
    """One for each environment, all on one scale of colours."""

    def colored(coloring: grains.Coloring) -> list[Scene]:
        return [grains.scene(*own, coloring, is_upright=True) for own in zip(frames, systems)]

    if all(option is None for option in coloring):
        speckle = grains.Coloring(np.random.default_rng(0).random(frames[0].grains), limits=(0, 1))
        return [dataclasses.replace(bed, legend=None) for bed in colored(speckle)]
    coloring = coloring._replace(
        color=grains.default_color(frames[0]) if coloring.color is None else coloring.color
    )
    beds = colored(coloring)
    ends = np.array([bed.legend[1:] for bed in beds if bed.legend])
    return beds if (ends == ends[0]).all() else colored(coloring._replace(limits=(ends.min(), ends.max())))


def _joined(robot: Scene, beds: list[Scene], offsets: np.ndarray, is_loose: bool) -> Scene:
    assert robot.reel is not None and beds[0].spheres is not None
    reel = robot.reel
    palette = beds[0].spheres.palette if beds[0].legend else np.linspace(_SAND[0], _SAND[1], colors.SHADES)

    def moving(own: dict[str, Any], of_beds: list[dict[str, Any]]) -> dict[str, Any]:
        walls = [moved(part, offset) for bed, offset in zip(of_beds, offsets) for part in bed["parts"]]
        clouds = [bed["spheres"] for bed in of_beds]
        spheres = Spheres(
            r=np.concatenate([x.r + offset.astype(x.r.dtype) for x, offset in zip(clouds, offsets)], 1),
            rad=np.concatenate(np.broadcast_arrays(*(x.rad for x in clouds)), 1),
            shade=np.concatenate(np.broadcast_arrays(*(x.shade for x in clouds)), 1),
            palette=palette,
        )
        return own | {
            "parts": (*own["parts"], *walls),
            "spheres": _loosened(spheres) if is_loose else spheres,
        }

    def moving_at(frames: np.ndarray) -> dict[str, Any]:
        return moving(reel.moving(frames), [bed.reel.moving(frames) for bed in beds if bed.reel])

    now = moving({"parts": robot.parts}, [vars(bed) for bed in beds])
    return dataclasses.replace(robot, **now, legend=beds[0].legend, reel=reel._replace(moving=moving_at))


def _loosened(spheres: Spheres) -> Spheres:
    """A continuum starts on a lattice. Each particle is drawn at another place within its own volume."""
    within = np.random.default_rng(1).uniform(-0.7, 0.7, spheres.r.shape[1:]).astype(spheres.r.dtype)
    return spheres._replace(r=spheres.r + within * spheres.rad[..., None], rad=1.1 * spheres.rad)


# Resistive ground


def _on_soil(
    shown: list[Robot], system: coupling.System, soils: list[coupling.RFT]
) -> tuple[Stage, tuple[Part, ...]]:
    """One surface if the robots have the same, and else a patch for each."""
    source = system.robot.topology.source
    boxes = [reach(part for geom, part in robot.parts.items() if source.geom_bodyid[geom]) for robot in shown]
    size = np.ptp(boxes[0][0], axis=0).max() or 1.0
    covered = np.array(
        [np.min([x[:, 0].min(0) for x in boxes], 0), np.max([x[:, 1].max(0) for x in boxes], 0)]
    )
    shapes = [[on_host(x) for x in (soil.height, soil.size, soil.center) if x is not None] for soil in soils]
    if all(all(map(np.array_equal, shape, shapes[0])) for shape in shapes):
        stage = stage_for(shown, source, share_ground=soils[0].size is not None)
        far = _FAR * (np.ptp(covered, axis=0).max() + stage.offsets.max())
        return _with_lowered_floors(stage), (
            _soil(soils[0], covered + np.array([[-far], [far]]), size, fades=True),
        )
    patch = covered + 0.3 * size * np.array([[-1, -1, 0], [1, 1, 0]])
    stage = _with_lowered_floors(stage_for(shown, source, block(patch)))
    return stage, tuple(
        moved(_soil(soil, patch, size, fades=False), at) for soil, at in zip(soils, stage.offsets)
    )


def _soil(soil: coupling.RFT, bounds: np.ndarray, size: float, fades: bool) -> Part:
    """Its surface within the bounds, speckled so that one sees robots of this size travel over it."""
    from scipy.interpolate import RegularGridInterpolator  # SciPy is slow to import

    x, y = bounds.T[:2]
    height = on_host(soil.height).astype(float)
    if soil.size is not None:
        center = np.zeros(2) if soil.center is None else on_host(soil.center)
        grid = [
            np.linspace(c - half, c + half, n)
            for c, half, n in zip(center, on_host(soil.size), height.shape[::-1])
        ]
        x, y = (np.unique(np.clip([*ends, *lines], *ends)) for ends, lines in zip((x, y), grid))
        places = np.meshgrid(*(np.clip(own, lines[0], lines[-1]) for own, lines in zip((x, y), grid)))
        height = RegularGridInterpolator(grid, height.T)(tuple(places))
    noise = np.random.default_rng(0).random((1, 256, 256, 1))
    texture = np.rint(255 * (_SAND[0] + noise * (_SAND[1] - _SAND[0]))).astype(np.uint8)
    paint = MATT._replace(repeat=(1 / size, 1 / size, 1), density=0.5 / size)
    mesh = meshes.sheet(x, y, height)
    return Part(
        mesh,
        STILL,
        (1, 1, 1, 1),
        "soil",
        backdrop=soil.size is None,
        paint=paint,
        texture=texture,
        fades=fades,
    )

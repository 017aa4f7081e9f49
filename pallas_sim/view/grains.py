"""A granular state, or frames of one, as a Scene."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_sim.convert import to_numpy
from pallas_sim.health import on_host
from pallas_sim.particles.model.control import IS_OFF
from pallas_sim.view import colors, walls
from pallas_sim.view.scene import Choose, Legend, Part, Reel, Scene, Spheres, captions, corners, once


class Frames:
    """Reads the chosen frames of any object or dict with `r` and `rad`. A single state is one frame."""

    def __init__(self, source: Any, choose: Choose) -> None:
        self.source, shape = source, np.shape(field(source, "r"))
        if len(shape) not in (2, 3) or shape[-1] not in (2, 3):
            raise ValueError(
                f"r has shape {shape} but must be (grains, 2 or 3), or frames of that; of a batch, pick one "
                "world with jax.tree.map(lambda x: x[:, 0], frames)"
            )
        self.lead, (self.grains, self.dim) = shape[:-2], shape[-2:]
        self.count = shape[0] if self.lead else 1
        self.chosen = choose(self.count, 8 * self.grains)

    def at(self, chosen: np.ndarray) -> "Frames":
        return Frames(self.source, lambda *_: chosen)

    def pick(self, x: Any) -> np.ndarray:
        """Of an array that has the frames' axis if there are frames."""
        return on_host(x)[self.chosen] if self.lead else on_host(x)[None]

    def per_grain(self, x: Any, what: str) -> np.ndarray:
        """(frames or 1, grains), from a number or a vector for each grain, or one number for all."""
        shape, rank = np.shape(x), len(self.lead)
        if shape[: rank + 1] == (*self.lead, self.grains) and len(shape) <= rank + 2:
            values = self.pick(x)
        elif not shape:
            values = np.full((1, self.grains), on_host(x))
        elif shape[:1] == (self.grains,) and len(shape) <= 2:
            values = on_host(x)[None]
        else:
            raise ValueError(f"{what} has shape {shape} but needs a value for each of {self.grains} grains")
        return (np.linalg.norm(values, axis=2) if values.ndim == 3 else values).astype(np.float32)


def field(source: Any, name: str) -> Any:
    if name != "fields" and name in (own := field(source, "fields") or ()):
        return own[name]  # type: ignore[call-overload]
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)


class Setting(NamedTuple):
    """What is drawn of a system. That of a user's own solver may lack any of it."""

    box_anchor: np.ndarray
    box_length: np.ndarray
    periodic: np.ndarray
    gravity: np.ndarray
    walls: tuple[Any, ...]
    is_straining: bool


def _setting(system: Any, r: np.ndarray, rad: np.ndarray) -> Setting | None:
    """Without a box of its own, a system gets one around the grains."""
    if system is None:
        return None

    def along_axes(name: str, default: Any) -> np.ndarray:
        given = field(system, name)
        value = np.asarray(default) if given is None else on_host(given)
        return np.broadcast_to(value, r.shape[2]) if value.ndim == 0 else value

    low, high = _bounds(r, rad, None)
    return Setting(
        box_anchor=along_axes("box_anchor", low if field(system, "box_length") is None else 0.0),
        box_length=along_axes("box_length", high - low),
        periodic=along_axes("periodic", False),
        gravity=along_axes("gravity", 0.0),
        walls=tuple(to_numpy(field(system, "walls") or ())),
        is_straining=any(field(system, name) is not None for name in ("strain_rate", "stress")),
    )


def radii(state: Any, system: Any) -> Any:
    return field(system, "rad") if field(state, "rad") is None else field(state, "rad")


class Coloring(NamedTuple):
    """As `show` takes them."""

    color: Any = None
    cmap: Any = None
    limits: Any = None


def scene(
    frames: Frames, system: Any, coloring: Coloring, target: Any = None, is_upright: bool = False
) -> Scene:
    """If it `is_upright`, z is up whatever the gravity."""
    r, rad = _positions(frames, system)
    setting = _setting(system, r, rad)
    bounds = _bounds(r, rad, setting)
    axes = _axes(None if is_upright else setting, frames.dim)
    color = default_color(frames) if coloring.color is None else coloring.color
    label, values = _coloring(frames, color, r)
    ends = colors.limits_of(np.broadcast_to(values, rad.shape)[rad > 0], coloring.limits)
    palette, time = colors.palette(coloring.cmap), field(frames.source, "time")

    def moving(own: Frames, r: np.ndarray, rad: np.ndarray, values: np.ndarray) -> dict[str, Any]:
        r = walls.in_3d(np.where(rad[..., None] > 0, r, bounds.mean(0).astype(r.dtype))) @ axes.T
        parts = [part for part in _walls(own, setting, bounds) if len(part.mesh.faces)]
        return {
            "captions": captions(None if time is None else np.ravel(on_host(time)), own.chosen),
            "parts": tuple(part._replace(poses=axes @ part.poses) for part in parts),
            "spheres": Spheres(r, once(rad), once(colors.shades(values, *ends)), palette),
        }

    def moving_at(chosen: np.ndarray) -> dict[str, Any]:
        r, rad = _positions(own := frames.at(chosen), system)
        return moving(own, r, rad, _coloring(own, color, r)[1])

    now = moving(frames, r, rad, values)
    box = np.sort(walls.in_3d(bounds) @ axes.T, axis=0)
    return Scene(
        **now,
        bounds=box,
        angles=(-90, 0) if frames.dim == 2 else (-64, 22),
        legend=Legend(label, *ends),
        outline=_outline(now["spheres"], now["parts"], box),
        target=None if target is None else walls.in_3d(_point(target, frames.dim))[None] @ axes.T,
        reel=Reel(frames.count, Scene.rate, moving_at),
    )


def _positions(frames: Frames, system: Any) -> tuple[np.ndarray, np.ndarray]:
    """And the radii, which are 0 for the grains that are not shown."""
    r = frames.pick(field(frames.source, "r"))
    r = r.astype(np.result_type(r, np.float32), copy=False)
    shown = np.asarray(np.isfinite(r).all(2))
    if (active := field(frames.source, "active")) is not None:
        shown &= frames.per_grain(active, "active") > 0
    return r, np.where(shown, frames.per_grain(radii(frames.source, system), "rad"), 0)


def _point(target: Any, dim: int) -> np.ndarray:
    if isinstance(target, str) or np.shape(target) != (dim,):
        raise ValueError(f"target is {target!r}, but among these grains it must be a point of {dim} numbers")
    return np.asarray(target, float)


def _outline(spheres: Spheres, parts: tuple[Part, ...], box: np.ndarray) -> np.ndarray:
    """The walls and a sample of the grains, as far as they lie within the box."""
    r = spheres.r.reshape(-1, 3)
    sample = np.concatenate([r[:: 1 + len(r) // 20_000], r[[*r.argmin(0), *r.argmax(0)]]]) if len(r) else r
    around = sample[:, None] + spheres.rad.max(initial=0) * np.concatenate([np.eye(3), -np.eye(3)])
    of_walls = [part.mesh.vertices @ part.poses[0, :, :3].T + part.poses[0, :, 3] for part in parts]
    points = np.concatenate([around.reshape(-1, 3), *of_walls])
    return np.clip(points, *box) if len(r) else corners(box)


def default_color(frames: Frames) -> str:
    v = field(frames.source, "v")
    return "speed" if v is not None and frames.pick(v).any() else "xyz"[frames.dim - 1]


def _coloring(frames: Frames, color: Any, r: np.ndarray) -> tuple[str, np.ndarray]:
    source, coordinates = frames.source, tuple("xyz"[: frames.dim])
    if callable(color):
        one_by_one = (color(jax.tree.map(lambda x, k=k: x[k], source)) for k in frames.chosen)
        values = np.stack([on_host(x) for x in (one_by_one if frames.lead else [color(source)])])
        label, alone = getattr(color, "__name__", "").replace("<lambda>", ""), Frames({"r": r}, _all)
        return label, alone.per_grain(values, "the result of color")
    if not isinstance(color, str):
        return "", frames.per_grain(color, "color")
    if color in coordinates:
        return color, r[..., coordinates.index(color)]
    if (values := field(source, "v" if color == "speed" else color)) is None:
        given = source if isinstance(source, Mapping) else vars(source)
        given = {**given, **(field(source, "fields") or {})}
        leading = (*frames.lead, frames.grains)
        fields = [name for name, x in given.items() if getattr(x, "shape", ())[: len(leading)] == leading]
        raise ValueError(f"color is {color!r}; choose one of {', '.join(['speed', *coordinates, *fields])}")
    return color, frames.per_grain(values, color)


def _all(count: int, _: int) -> np.ndarray:
    return np.arange(count)


def _bounds(r: np.ndarray, rad: np.ndarray, system: Setting | None) -> np.ndarray:
    """The grains and the walls near them. Grains that fly far out of the box are let go."""
    shown, reach, unit = rad > 0, rad.max(initial=0), np.array([[0.0], [1.0]]).repeat(r.shape[2], 1)
    box = unit if system is None else system.box_anchor + unit * system.box_length
    held = _box_around([r[shown]], reach) if shown.any() else box
    if system is None:
        return held
    room = _box_around([box, r[0][shown[0]]], reach + 0.25 * system.box_length)
    held = np.clip(held, *room)
    held = np.where(system.periodic, _box_around([box, held], 0), held)
    near = [np.clip(walls.extent(wall, held), *room) for wall in system.walls]
    return _box_around([held, *near], 1e-3 * np.ptp(held, axis=0).max())


def _box_around(groups: list[np.ndarray], pad: Any) -> np.ndarray:
    points = np.concatenate(groups)
    return np.array([points.min(0) - pad, points.max(0) + pad], float)


def _axes(system: Setting | None, dim: int) -> np.ndarray:
    """The rotation that makes z point up: against gravity, or along y in 2D."""
    if dim == 2:
        return np.array([[1, 0, 0], [0, 0, -1], [0, 1, 0]], np.float32)
    up = 2 if system is None or not system.gravity.any() else 2 - int(np.argmax(np.abs(system.gravity[::-1])))
    return np.roll(np.eye(3, dtype=np.float32), 2 - up, axis=0)


def _walls(frames: Frames, system: Setting | None, bounds: np.ndarray) -> list[Part]:
    if system is None:
        return []
    width, clock = 0.006 * np.ptp(bounds, axis=0).max(), field(frames.source, "clock")
    parts = []
    for k, wall in enumerate(system.walls):
        moved = field(clock, "moved") and [
            frames.pick(x)[:, k] for x in (clock.moved.shift, clock.moved.turn)
        ]
        flags = field(clock, "wall_flags")
        is_off = (
            wall.active is not None and not wall.active
            if flags is None
            else frames.pick(flags)[:, k] & IS_OFF
        )
        parts += walls.parts(wall, f"walls[{k}]: {type(wall).__name__}", bounds, width, moved, is_off)
    if any(system.periodic) and not system.is_straining:
        box = np.array([system.box_anchor, system.box_anchor + system.box_length])
        parts.append(walls.outline(np.where(system.periodic, box, bounds), width))
    return parts

"""`show`, and the View that it returns."""

import base64
import dataclasses
import html
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pallas_sim import particles
from pallas_sim.files import Path, as_path, drafting
from pallas_sim.view import grains
from pallas_sim.view.page import page
from pallas_sim.view.picture import video_library, write_gif, write_mp4, write_png
from pallas_sim.view.scene import Choose, Scene, thinned

_BYTES, _FRAMES = 60 * 10**6, 2000  # of frames in a page, at most
_WRITERS = {".png": write_png, ".gif": write_gif, ".mp4": write_mp4}
SUFFIXES = (".html", *_WRITERS)


class View:
    """What `show` returns.

    As the last value of a notebook's cell it appears in 3D, or as the picture that was written.
    """

    def __init__(
        self, scene: Scene, size: tuple[int, int], path: Path | None, fps: float | None = None
    ) -> None:
        self._scene, self._size, self._path, self._fps = scene, size, path, fps

    def save(self, path: Path) -> None:
        """Writes the view to a file.

        Args:
            path: ends in .html for a page that works offline, .png for the last frame, .gif for a short
                animation, or .mp4 for a film of all frames.
        """
        suffix = _suffix(path)
        with drafting(path) as draft:
            if suffix == ".html":
                draft.write_bytes(page(self._scene, self._size).encode())
            else:
                _WRITERS[suffix](draft, self._scene, self._size, self._fps)

    def _repr_html_(self) -> str | None:
        if self._path is not None:
            return _as_image(self._path)
        style = f"width: 100%; max-width: {self._size[0]}px; height: {self._size[1]}px; border: 0"
        text = html.escape(page(self._scene, self._size))
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{text}"></iframe>'

    def __repr__(self) -> str:
        is_film = self._path is not None and _suffix(self._path) == ".mp4"
        count = self._scene.reel.frames if is_film and self._scene.reel else len(self._scene.captions)
        end = f"written to {self._path}" if self._path else "to show in a notebook, or to .save('view.html')"
        return f"View of {count} frame{'s' * (count != 1)}, {end}"


def show(
    state: Any,
    system: Any = None,
    path: Path | None = None,
    *,
    color: Any = None,
    cmap: Any = None,
    limits: tuple[float | None, float | None] | None = None,
    envs: int | Sequence[int] | None = None,
    angles: tuple[float, float] | None = None,
    size: tuple[int, int] = (720, 480),
    title: str = "",
    camera: str | int | None = None,
    zoom: float = 1.0,
    target: str | Sequence[float] | None = None,
    fps: float | None = None,
) -> View:
    """Draws grains, continua or robots, or a robot in its medium: in a notebook, or to a file.

    Args:
        state: a state, or the frames of a rollout. For grains, any dict or object with `r` and `rad` will
            do. For a robot, so will an array of `qpos`, (frames, nq).
        system: the system, which holds the walls or the robot's shapes. Grains can be drawn without it. Of
            your own solver's system, the fields `rad`, `walls`, `gravity`, `box_anchor`, `box_length` and
            `periodic` are used if it has them.
        path: a file to write. It ends in .html for a page that works offline, .png for the last frame,
            .gif for a short animation, or .mp4 for a film of all frames, which needs the `video` extra.
        color: what colours the grains: "speed", "x", "y", "z", the name of a field, an array of shape (n,)
            or (frames, n), or a function from one frame to an array (n,). A vector counts by its length.
            The default is the speed, or the height if all are at rest. Around a robot they look like sand.
        cmap: a Matplotlib colour map or its name, for grains. It needs the `view` extra.
        limits: the values of `color` at the two ends of the colour map. For an end that is None, the data
            decide, leaving out the most extreme 0.2% of a large set.
        envs: for a batch of robots: how many to show, 16 by default, or a list of their numbers.
        angles: the camera's azimuth and elevation, in degrees.
        size: the width and the height in pixels, each from 16 to 4096.
        title: a line of text above the view.
        camera: the name or the number of one of the model's cameras. The default is a free one, which frames
            what moves.
        zoom: how many times larger things appear.
        target: what the free camera looks at: a point, in m, or the name of a body, which it then follows.
        fps: how many of the given frames pass in a second. By default a robot moves in real time, in an MP4
            at 60 frames a second at most, and grains get 25.

    Returns:
        A view, which shows itself in a notebook and has `.save(path)`.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, system))):
        raise TypeError("ps.show draws results; call it outside jit, grad and vmap")
    _check_options(size, angles, limits)
    _check_camera(camera, angles, zoom, target, fps)
    suffix = None if path is None else _suffix(path)
    if suffix == ".mp4":
        video_library()  # if it is missing, that is said before any work is done
    scene = _scene(state, system, _chooser(suffix), envs, grains.Coloring(color, cmap, limits), target)
    scene = dataclasses.replace(
        scene,
        title="" if title is None else str(title),
        angles=scene.angles if angles is None else (float(angles[0]), float(angles[1])),
        camera=_camera_number(camera, scene),
        zoom=float(zoom),
        rate=scene.rate if fps is None or not scene.reel else fps * len(scene.captions) / scene.reel.frames,
    )
    view = View(scene, (int(size[0]), int(size[1])), path, None if fps is None else float(fps))
    if path is not None:
        view.save(path)
    return view


def _check_options(size: Any, angles: Any, limits: Any) -> None:
    if not _is_pair(size, lambda x: isinstance(x, int | np.integer) and 16 <= x <= 4096):
        raise ValueError(f"size is {size!r} but must be a width and a height, from 16 to 4096 pixels")
    if angles is not None and not _is_pair(angles, _is_number):
        raise ValueError(f"angles is {angles!r} but must be an azimuth and an elevation, in degrees")
    if limits is not None and not _is_pair(limits, lambda x: x is None or _is_number(x)):
        raise ValueError(
            f"limits is {limits!r} but must be the values at the two ends of the colour map, each a finite "
            "number or None"
        )


def _check_camera(camera: Any, angles: Any, zoom: Any, target: Any, fps: Any) -> None:
    if not (_is_number(zoom) and 1e-3 <= zoom <= 1e4):
        raise ValueError(
            f"zoom is {zoom!r} but must be a number from 0.001 to 10,000; 2 shows things twice as large"
        )
    if fps is not None and not (_is_number(fps) and 0.01 <= fps <= 1000):
        raise ValueError(f"fps is {fps!r} but must be a number of frames per second, from 0.01 to 1000")
    if not (target is None or isinstance(target, str)):
        given = np.array(target, object)
        if given.ndim != 1 or not all(map(_is_number, given)):
            raise ValueError(f"target is {target!r} but must be a point, or the name of a body")
    if camera is not None and not (angles is None and target is None):
        raise ValueError("angles and target are for the free camera; leave them out, or leave out camera")


def _camera_number(camera: Any, scene: Scene) -> int | None:
    names = [own.name for own in scene.cameras]
    if camera is None:
        return None
    if isinstance(camera, str) and camera and camera in names:
        return names.index(camera)
    if isinstance(camera, int | np.integer) and not isinstance(camera, bool) and 0 <= camera < len(names):
        return int(camera)
    known = ", ".join(repr(name or k) for k, name in enumerate(names))
    found = (
        f"the model's cameras are {known}"
        if names
        else "there are no cameras here; use angles, zoom and target"
    )
    raise ValueError(f"camera is {camera!r}, but {found}")


def _is_pair(pair: Any, is_valid: Callable[[Any], bool | np.bool]) -> bool:
    return np.array(pair, object).shape == (2,) and all(is_valid(x) for x in pair)


def _is_number(x: Any) -> bool:
    return np.ndim(x) == 0 and np.asarray(x).dtype.kind in "iuf" and bool(np.isfinite(x))


def _as_image(path: Path) -> str | None:
    if (suffix := _suffix(path)) == ".html" or not as_path(path).exists():
        return None
    if suffix != ".mp4":
        return f'<img src="{_inline(path, "image/" + suffix[1:])}">'
    is_small = as_path(path).stat().st_size < _BYTES
    return f'<video controls loop src="{_inline(path, "video/mp4")}"></video>' if is_small else None


def _inline(path: Path, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(as_path(path).read_bytes()).decode()}"


def _suffix(path: Path) -> str:
    if (suffix := as_path(path).suffix.lower()) not in SUFFIXES:
        raise ValueError(f"{path} must end in {', '.join(SUFFIXES[:-1])} or {SUFFIXES[-1]}")
    return suffix


def _chooser(suffix: str | None) -> Choose:
    def choose(count: int, bytes_each: int) -> np.ndarray:
        if not count:
            raise ValueError("there are no frames to show; a rollout makes steps // every of them")
        chosen = thinned(count, min(_BYTES // max(bytes_each, 1), _FRAMES))
        if len(chosen) < count and suffix in (None, ".html"):
            warnings.warn(f"a page has room for {len(chosen)} of these {count} frames", stacklevel=5)
        return chosen

    return choose


def _has_fields(system: Any) -> bool:
    return dataclasses.is_dataclass(system) or hasattr(system, "_fields")


def _is_a(value: Any, package: str, name: str) -> bool:
    """Without importing the package, which would make a picture of grains wait for the robots' code."""
    return isinstance(value, getattr(sys.modules.get(f"pallas_sim.{package}"), name, ()))


def _scene(
    state: Any, system: Any, choose: Choose, envs: Any, coloring: grains.Coloring, target: Any
) -> Scene:
    state = particles.join(state) if isinstance(state, particles.Slabs) else state
    if _is_a(state, "coupling", "State") != _is_a(system, "coupling", "System"):
        raise TypeError(
            "a coupled state goes with its coupled system; for one of the two alone, call "
            "ps.show(state.robot, system.robot) or ps.show(state.medium, system.medium)"
        )
    if _is_a(system, "coupling", "System"):
        from pallas_sim.view import coupled

        return coupled.scene(state, system, envs, choose, coloring, target)
    if _is_a(system, "rigid", "System"):
        from pallas_sim.view import robots

        if any(option is not None for option in coloring):
            raise TypeError("color, cmap and limits are for grains; a robot has its model's colours")
        return robots.scene(state, system, envs, choose, target)
    if hasattr(state, "qpos"):
        raise TypeError("a robot's shapes are in its system; call ps.show(state, system)")
    if not (system is None or isinstance(system, Mapping) or _has_fields(system)):
        raise TypeError(f"system is a {type(system).__name__}; call ps.show(state, system, path)")
    if grains.field(state, "r") is None or grains.radii(state, system) is None:
        raise TypeError(
            f"expected a state, frames, or a dict with r and rad, but found a {type(state).__name__}"
        )
    if envs is not None:
        raise TypeError("envs is for a batch of robots")
    return grains.scene(grains.Frames(state, choose), system, coloring, target)

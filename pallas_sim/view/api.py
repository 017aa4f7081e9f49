"""`show`, and the View that it returns."""

import base64
import dataclasses
import html
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from pallas_sim import particles, rigid
from pallas_sim.files import Path, as_path, replacing
from pallas_sim.view import grains, robots
from pallas_sim.view.page import page
from pallas_sim.view.picture import write_gif, write_png
from pallas_sim.view.scene import Scene, thinned

_BYTES, _FRAMES = 60 * 10**6, 2000  # of frames in a page, at most
_SUFFIXES = (".html", ".png", ".gif")


class View:
    """What `show` returns.

    As the last value of a notebook's cell it appears in 3D, or as the picture that was written.
    """

    def __init__(self, scene: Scene, size: tuple[int, int], path: Path | None) -> None:
        self._scene, self._size, self._path = scene, size, path

    def save(self, path: Path) -> None:
        """Writes the view to a file.

        Args:
            path: ends in .html for a page that works offline, .png for the last frame, or .gif for an
                animation.
        """
        suffix = _suffix(path)
        with replacing(path) as file:
            if suffix == ".html":
                file.write(page(self._scene).encode())
            else:
                (write_png if suffix == ".png" else write_gif)(file, self._scene, self._size)

    def _repr_html_(self) -> str | None:
        if self._path is not None:
            return _as_image(self._path)
        style = f"width: 100%; max-width: {self._size[0]}px; height: {self._size[1]}px; border: 0"
        text = html.escape(page(self._scene))
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{text}"></iframe>'

    def __repr__(self) -> str:
        count = len(self._scene.captions)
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
) -> View:
    """Draws grains or robots: in a notebook, or to a page, a picture or an animation.

    Args:
        state: a state, or the frames of a rollout. For grains, any dict or object with `r` and `rad` will
            do. For a robot, so will an array of `qpos`, (frames, nq).
        system: the system, which holds the walls or the robot's shapes. Grains can be drawn without it. Of
            your own solver's system, the fields `rad`, `walls`, `gravity`, `box_anchor`, `box_length` and
            `periodic` are used if it has them.
        path: a file to write. It ends in .html for a page that works offline, .png for the last frame, or
            .gif for an animation.
        color: what colours the grains: "speed", "x", "y", "z", the name of a field, an array of shape (n,)
            or (frames, n), or a function from one frame to an array (n,). A vector counts by its length.
            The default is the speed, or the height if all grains are at rest.
        cmap: a Matplotlib colour map or its name, for grains. It needs the `view` extra.
        limits: the values of `color` at the two ends of the colour map. For an end that is None, the data
            decide, leaving out the most extreme 0.2% of a large set.
        envs: for a batch of robots: how many to show, 16 by default, or a list of their numbers.
        angles: the camera's azimuth and elevation, in degrees.
        size: the width and the height in pixels, each from 16 to 4096.
        title: a line of text above the view.

    Returns:
        A view, which shows itself in a notebook and has `.save(path)`.
    """
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((state, system))):
        raise TypeError("ps.show draws results; call it outside jit, grad and vmap")
    _check_options(size, angles, limits)
    suffix = None if path is None else _suffix(path)
    scene = _scene(state, system, _chooser(suffix), envs, color, cmap, limits)
    angles = scene.angles if angles is None else (float(angles[0]), float(angles[1]))
    caption = "" if title is None else str(title)
    view = View(dataclasses.replace(scene, title=caption, angles=angles), size, path)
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


def _is_pair(pair: Any, is_valid: Callable[[Any], bool | np.bool]) -> bool:
    return np.array(pair, object).shape == (2,) and all(is_valid(x) for x in pair)


def _is_number(x: Any) -> bool:
    return np.ndim(x) == 0 and np.asarray(x).dtype.kind in "iuf" and bool(np.isfinite(x))


def _as_image(path: Path) -> str | None:
    if (suffix := _suffix(path)) == ".html" or not as_path(path).exists():
        return None
    return (
        f'<img src="data:image/{suffix[1:]};base64,{base64.b64encode(as_path(path).read_bytes()).decode()}">'
    )


def _suffix(path: Path) -> str:
    if (suffix := as_path(path).suffix.lower()) not in _SUFFIXES:
        raise ValueError(f"{path} must end in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}")
    return suffix


def _chooser(suffix: str | None) -> Any:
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


def _scene(state: Any, system: Any, choose: Any, envs: Any, *coloring: Any) -> Scene:
    state = particles.join(state) if isinstance(state, particles.Slabs) else state
    if isinstance(system, rigid.System):
        if any(option is not None for option in coloring):
            raise TypeError("color, cmap and limits are for grains; a robot has its model's colours")
        return robots.scene(state, system, envs, choose)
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
    return grains.scene(grains.Frames(state, choose), system, *coloring)

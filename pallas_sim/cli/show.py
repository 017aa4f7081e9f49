"""Draw a run, a saved state, a particle file, a scene or a robot, as a 3D page, a picture or a film."""

import argparse
import os
import pathlib
from typing import Any

import jax
import numpy as np

import pallas_sim as ps
from pallas_sim import particles
from pallas_sim.cli.jobs import is_particle_file, job_of
from pallas_sim.cli.options import count, output_file
from pallas_sim.running.outputs import CHECKPOINT
from pallas_sim.saving import frames
from pallas_sim.saving.names import own_name

# By their names in files, so that a picture of grains does not wait for the robots' code to be imported.
_MEDIA = ("particles.State", "mpm.State")  # which can be drawn without a system
_STATES = (*_MEDIA, "particles.Slabs", "coupling.State", "rigid.State", "rigid.Frame")
_SYSTEMS = ("particles.System", "mpm.System", "coupling.System", "rigid.System")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a run's folder, a file from ps.save, a particle file, or anything that `run` takes")
    add(
        "-o",
        "--output",
        type=output_file(".html", ".png", ".gif", ".mp4"),
        default="view.html",
        help="default: %(default)s",
    )
    add("--color", metavar="FIELD", help="for grains: speed, x, y, z or a field such as rad")
    add("--envs", type=count(1, 1024), metavar="N", help="for robots: how many to show (default: 16)")
    add("--camera", metavar="NAME", help="one of the model's cameras, by its name or its number")
    add(
        "--angles",
        type=float,
        nargs=2,
        metavar=("AZIMUTH", "ELEVATION"),
        help="of the free camera, in degrees",
    )
    add("--target", nargs="+", metavar="X", help="what it looks at: a point's coordinates, or a body's name")
    add("--zoom", type=float, default=1.0, help="how many times larger things appear")
    add(
        "--size",
        type=count(16, 4096),
        nargs=2,
        default=(720, 480),
        metavar=("WIDTH", "HEIGHT"),
        help="in pixels",
    )
    add("--fps", type=float, help="how many frames pass in a second")
    add("--title", default="", help="a line of text above the view")


def run(args: argparse.Namespace) -> None:
    path = pathlib.Path(os.path.expanduser(args.source))
    options = {
        name: getattr(args, name) for name in ("color", "envs", "angles", "zoom", "size", "fps", "title")
    }
    options |= {"camera": _camera(args.camera), "target": _target(args.target)}
    if path.is_dir() or path.suffix.lower() == ".npz":
        with jax.enable_x64(True):
            ps.show(*_saved(path), args.output, **options)
    elif is_particle_file(args.source):
        ps.show(_grains(path), None, args.output, **options)
    else:
        job = job_of(args.source, {"envs": args.envs or 1})
        ps.show(job.state, job.system, args.output, **options)
    print(f"wrote {args.output}")


def _camera(text: str | None) -> str | int | None:
    return int(text) if text and text.isdecimal() else text


def _target(words: list[str] | None) -> str | list[float] | None:
    """A point, typed with spaces or with commas, or else a name."""
    text = " ".join(words or ())
    try:
        return [float(x) for x in text.replace(",", " ").split()] or None
    except ValueError:
        return text


def _grains(path: pathlib.Path) -> dict[str, Any]:
    """The last frame of a particle file. One whose grains all have the same z is drawn flat."""
    data = particles.read(path)
    if not len(data.r):
        raise ValueError(f"{path} has no grains in its last frame, so there is nothing to show")
    if data.rad is None or not data.rad.any():
        raise ValueError(f"{path} has no sizes to draw the grains with; add a column of radii or diameters")
    if not np.ptp(data.r[:, 2]):
        data = particles.read(path, dim=2)
    return {**data.extra, **vars(data)}


def _saved(path: pathlib.Path) -> tuple[Any, Any]:
    """The first state and system in a file. A folder's frames take the place of its last state."""
    saved = ps.load(path / CHECKPOINT if path.is_dir() else path)
    if (path / frames.HEADER).exists():
        saved = [ps.load(path), saved]
    nodes = jax.tree.leaves(saved, is_leaf=lambda node: own_name(type(node)) in _STATES + _SYSTEMS)
    state = next((x for x in nodes if own_name(type(x)) in _STATES), None)
    system = next((x for x in nodes if own_name(type(x)) in _SYSTEMS), None)
    if state is None or (system is None and own_name(type(state)) not in _MEDIA):
        raise ValueError(
            f"{path} holds no state with its system; write it with ps.save(path, (state, system))"
        )
    return state, system

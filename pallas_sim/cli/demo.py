"""Simulate a collapsing column of grains and draw it.

A column of mixed-size grains, in coloured layers, slumps into a channel of plane walls with a rough floor.
"""

import argparse
import dataclasses
import sys
import time
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import pallas_sim as ps
from pallas_sim import particles
from pallas_sim.cli import options
from pallas_sim.view import meshes
from pallas_sim.view.colors import RAMP
from pallas_sim.view.scene import Scene, Spheres
from pallas_sim.view.sheet import draw_sheet
from pallas_sim.view.walls import backdrop

_GRAVITY = 9.81  # m/s^2
_DIAMETER = 0.01  # m, of the largest grain
_SMALLEST = 0.65  # as a fraction of that
_DENSITY = 2500.0  # kg/m^3, glass
_COLUMN = np.array([0.5, 0.3, 1.0])  # length, width and height, in heights
_CHANNEL = np.array([1.9, 0.3, 1.0])
_STRETCHES = 50  # of the run, between updates of the progress bar
_SHOWN = (0, 14, 24, _STRETCHES)  # the stretches after which a panel is drawn

_FLOOR = np.array([0.68, 0.68, 0.7])


@dataclasses.dataclass(frozen=True)
class _Scene:
    r: np.ndarray
    rad: np.ndarray
    frozen: np.ndarray
    colors: np.ndarray
    box: np.ndarray  # the channel reaches from the origin to here
    stiffness: float
    dt: float
    steps: int  # until the grains have settled


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        "--grains",
        type=options.count(100, 10**6),
        default=12000,
        help="default: %(default)s",
        metavar="N",
    )
    parser.add_argument(
        "--steps",
        type=options.count(1, 10**9),
        help=f"rounded up to a multiple of {_STRETCHES}; default: until the grains have settled",
        metavar="N",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=options.output_file(".png"),
        default="demo.png",
        help="default: %(default)s",
        metavar="PNG",
    )


def run(args: argparse.Namespace) -> None:
    scene = _make_scene(args.grains)
    stretch = -(-(args.steps or scene.steps) // _STRETCHES)
    device = jax.default_backend().upper()
    print(f"{args.grains:,} grains on a floor of {scene.frozen.sum():,} fixed ones, on the {device}")
    views = _simulate(scene, stretch)
    title = f"A column of {args.grains:,} grains collapses"
    _draw(views, scene, title).save(args.output)
    print(f"Wrote {args.output}")


def _draw(views: dict[str, np.ndarray], scene: _Scene, title: str) -> Any:
    bounds = np.array([np.zeros(3), scene.box])
    channel = backdrop(meshes.inside_out(meshes.box(bounds)))
    spheres = Spheres(
        np.stack([*views.values()]), scene.rad[None], np.arange(len(scene.rad))[None], scene.colors
    )
    return draw_sheet(Scene(list(views), bounds, (-64, 19), (channel,), spheres, title=title))


def _make_scene(grains: int) -> _Scene:
    rng = np.random.default_rng(0)
    sites, column = _column_sites(grains)
    box = column / _COLUMN * _CHANNEL
    box[2] = sites[:, 2].max() + _DIAMETER
    floor = np.mgrid[0.5 : box[0] / _DIAMETER - 0.49, 0.5 : box[1] / _DIAMETER - 0.49, 0.5:1]
    r = np.concatenate([sites, _DIAMETER * floor.reshape(3, -1).T])
    rad = _DIAMETER / 2 * rng.uniform(_SMALLEST, 1, len(r))
    # Each grain moves off its site as far as it can without touching a neighbour.
    r += rng.uniform(-1, 1, r.shape) * (_DIAMETER / 2 - rad[:, None]) / np.sqrt(3)
    frozen = np.arange(len(r)) >= grains
    layer = (r[:, 2] / box[2] * 2 * len(RAMP)).astype(int) % len(RAMP)
    colors = np.where(frozen[:, None], _FLOOR, RAMP[layer]) * rng.uniform(0.9, 1, (len(r), 1))

    # The column's weight squeezes a grain by 1%, and the briefest collision takes ten steps.
    stiffness = 100 * _mass(_DIAMETER / 2) * _GRAVITY * box[2] / _DIAMETER**2
    dt = np.pi * np.sqrt(_mass(_SMALLEST * _DIAMETER / 2) / 2 / stiffness) / 10
    duration = 4 * np.sqrt(box[2] / _GRAVITY)
    return _Scene(r, rad, frozen, colors, box, stiffness, dt, round(duration / dt))


def _column_sites(grains: int) -> tuple[np.ndarray, np.ndarray]:
    """Sites one diameter apart on a face-centred cubic lattice above the floor, and the column's size."""
    pitch = _DIAMETER / np.sqrt(2)  # every other point of a cubic grid of this pitch is a site
    nx, ny = np.ceil(np.cbrt(2 * grains / _COLUMN.prod()) * _COLUMN[:2]).astype(int)
    k, j, i = np.indices((2 * grains // (nx * ny) + 2, ny, nx)).reshape(3, -1)
    grid = np.stack([i, j, k], axis=1)[(i + j + k) % 2 == 0][:grains]
    return pitch * grid + _DIAMETER * np.array([0.5, 0.5, 1.5]), pitch * grid.max(axis=0) + _DIAMETER


def _mass(rad: Any) -> Any:
    return _DENSITY * 4 / 3 * np.pi * rad**3


def _make_simulation(scene: _Scene) -> tuple[particles.State, particles.System]:
    x, y, z = np.eye(3)
    walls = [particles.Plane(point=np.zeros(3), normal=normal) for normal in (x, y, z)]
    walls += [particles.Plane(point=scene.box, normal=normal) for normal in (-x, -y)]
    system = particles.make_system(
        dt=scene.dt,
        box_anchor=np.zeros(3),
        box_length=scene.box,
        periodic=False,
        gravity=-_GRAVITY * z,
        walls=tuple(walls),
        law=particles.Hooke(kn=scene.stiffness, kt=2 / 7 * scene.stiffness, restitution=0.4, friction=0.5),
    )
    return particles.make_state(
        system, r=scene.r, rad=scene.rad, mass=_mass(scene.rad), frozen=scene.frozen
    ), system


def _simulate(scene: _Scene, stretch: int) -> dict[str, np.ndarray]:
    """Runs the scene, reports its speed and returns some of its positions, by caption."""
    start = time.perf_counter()
    state, system = _make_simulation(scene)

    def advance(state: particles.State) -> particles.State:
        final, _ = ps.rollout(particles.step, state, system, stretch, every=stretch)
        return jax.block_until_ready(final)

    advance(state)  # compiles, so that the timed run does not
    print(f"Set up and compiled in {time.perf_counter() - start:.1f} s", flush=True)

    views = {"t = 0 s": scene.r}
    steps = stretch * _STRETCHES
    start = time.perf_counter()
    with tqdm(
        total=steps, unit="step", file=sys.stderr, mininterval=0.1 if sys.stderr.isatty() else 2
    ) as bar:
        for done in range(1, _STRETCHES + 1):
            state = advance(state)
            bar.update(stretch)
            if done in _SHOWN:
                views[f"t = {done * stretch * scene.dt:.2g} s"] = np.asarray(state.r)
    seconds = time.perf_counter() - start
    rate = steps * len(scene.r) / seconds
    print(f"{steps:,} steps in {seconds:.1f} s: {rate / 1e6:.3g} million particle-steps/s")
    return views

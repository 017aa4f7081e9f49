"""The angle of repose of a heap on a ledge, beside that of LAMMPS from the same start."""

from typing import NamedTuple

import numpy as np

import pallas_sim as ps
from bench import lmp
from bench.validation.results import Check, Plot
from bench.validation.units import REDUCED, SI, Units
from pallas_sim import particles

STEPS = 625  # in a unit of time
DECK = """
group floor type 2
group loose type 1
pair_style granular
pair_coeff * * {law}
neighbor 0.2 bin
neigh_modify delay 0 exclude group floor floor
fix weight loose gravity 1 vector 0 0 -1
fix hold floor freeze
fix move loose nve/sphere
"""


class Size(NamedTuple):
    width: int  # in diameters
    depth: int
    duration: int


SIZES = {"small heap": Size(width=20, depth=8, duration=50), "heap": Size(width=36, depth=10, duration=100)}


def poured(rng, anchor, size):
    """Positions, radii and velocities of loose grains. Their sizes vary, so that they do not crystallise."""
    r = particles.lattice(anchor, size, 1.1, "hcp")
    return r, rng.uniform(0.45, 0.55, len(r)), 0.3 * rng.normal(size=r.shape)


def _scene(size: Size, units: Units):
    """A block of grains on a rough ledge, off both sides of which it slumps."""
    rng, (width, depth, _) = np.random.default_rng(0), size
    r, rad, v = poured(rng, [-width / 2, 0, 0.9], [width, depth, width / 2])
    floor = particles.lattice([-width / 2, 0, -0.5], [width, depth, 1], 1.0)
    floor[:, 2] = rng.uniform(-0.3, 0.3, len(floor))
    frozen = np.arange(len(r) + len(floor)) >= len(r)
    law = particles.Hooke(
        kn=5e3 * units.stiffness,
        kt=1e4 / 7 * units.stiffness,
        gamma_n=30 / units.time,
        gamma_t=15 / units.time,
        friction=0.5,
        rolling_friction=0.1,
    )
    system = particles.make_system(
        dt=units.time / STEPS,
        box_anchor=units.place([-width, 0, -3]),
        box_length=units.length * np.array([2 * width, depth, width]),
        law=law,
        periodic=(False, True, False),
        gravity=units.gravity,
    )
    state = particles.make_state(
        system,
        r=units.place(np.concatenate([r, floor])),
        rad=units.length * np.pad(rad, (0, len(floor)), constant_values=0.5),
        mass=units.mass,
        v=units.speed * np.pad(v, ((0, len(floor)), (0, 0))),
        frozen=frozen,
        material=frozen,
        spare=0,
    )
    return state, system


def _heights(r: np.ndarray, size: Size) -> np.ndarray:
    """The mean height of the top grains, in strips one diameter wide."""
    r = r[np.abs(r[:, 0]) < size.width / 2]
    strip, patch = (r[:, 0] + size.width / 2).astype(int), (r[:, 1] % size.depth / 2).astype(int)
    tops = np.zeros((size.width, size.depth // 2))
    np.maximum.at(tops, (strip, patch), r[:, 2])
    return tops.mean(1)


def _strips(heights: np.ndarray) -> np.ndarray:
    return np.arange(len(heights)) + 0.5 - len(heights) / 2


def angle(heights: np.ndarray) -> float:
    """The slope between ridge and edge, in degrees."""
    distance = np.abs(_strips(heights))
    flank = (distance > 1) & (distance < len(heights) / 2 - 1)
    return np.degrees(np.arctan(-np.polyfit(distance[flank], heights[flank], 1)[0]))


def of_lammps(name: str) -> dict[str, np.ndarray]:
    state, system = _scene(size := SIZES[name], REDUCED)
    final, _ = lmp.run(state, system, DECK.format(law=lmp.hooke(system.law, 0.5)), STEPS * size.duration)
    return {"heights": _heights(final.r, size)}


def heap(quick=False):
    name = "small heap" if quick else "heap"
    state, system = _scene(size := SIZES[name], SI)
    for _ in range(size.duration):
        state = particles.step(state, system, STEPS)
        state = particles.remove(state, SI.in_diameters(particles.positions(state))[:, 2] < -3)
    ps.check(state)
    ours = _heights(SI.in_diameters(particles.positions(state))[np.asarray(state.active)], size)
    theirs = lmp.stored(name)["heights"]
    yield Check("Angle of repose beside LAMMPS, degrees", angle(ours), angle(theirs), 0.15 if quick else 0.06)
    x = _strips(ours)
    yield Plot("Heap on a ledge", ("x / d", "height / d"), (x, ours), (x, theirs), "LAMMPS")

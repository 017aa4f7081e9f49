"""What the particle benchmarks share. In the gas of soft spheres, diameter, mass and temperature are 1."""

from typing import NamedTuple

import numpy as np

from bench import common
from pallas_sim import particles

SOLID_FRACTION = 0.3
STIFFNESS = 1000.0  # a thermal collision overlaps by about 4% of a diameter
DT = 0.002  # 35 steps per collision


class Gas(NamedTuple):
    r: np.ndarray
    v: np.ndarray
    side: float  # of the periodic cube


def lattice_gas(count: int, seed: int = 0) -> Gas:
    """Spheres near the sites of a cubic lattice, in the lattice's order, with Maxwell velocities."""
    rng = np.random.default_rng(seed)
    side = float(np.cbrt(count * np.pi / 6 / SOLID_FRACTION))
    per_side = int(np.ceil(np.cbrt(count) - 1e-9))
    sites = np.sort(rng.choice(per_side**3, count, replace=False))
    spacing = side / per_side
    r = (np.stack(np.unravel_index(sites, (per_side,) * 3), axis=1) + 0.5) * spacing
    r += rng.uniform(-0.5, 0.5, r.shape) * (spacing - 1)
    return Gas(r, rng.normal(size=r.shape), side)


def spring(contact, stiffness):
    return stiffness * contact.overlap * contact.normal


# The forces are the same, but Hooke also keeps a history, since kt is a run-time value.
LAWS = {"Hooke": particles.Hooke(kn=STIFFNESS), "plain law": particles.Law(spring, STIFFNESS)}


def make_gas(gas: Gas, law: str = "Hooke"):
    """The state and the system."""
    box = np.full(3, gas.side)
    system = particles.make_system(dt=DT, box_anchor=0 * box, box_length=box, law=LAWS[law])
    return particles.make_state(system, r=gas.r, v=gas.v, rad=0.5, mass=1.0), system


def set_up(make, precision: str):
    """Returns the compile time of the scene from `make()`, its state, and `advance(state, steps)`.

    make_state already compiles the step, so the time covers it and one step.
    """

    def first_step():
        state, system = make()
        return state, system, particles.step(state, system)

    def advance(state, steps):
        return common.in_precision(precision, lambda: particles.step(state, system, n=steps))()

    seconds, (state, system, _) = common.timed(common.in_precision(precision, first_step))
    return seconds, state, advance

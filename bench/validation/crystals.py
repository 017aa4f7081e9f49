"""Dense, moving crystals that run a few hundred steps, to be compared with LAMMPS grain by grain."""

from typing import NamedTuple

import numpy as np

from bench import lmp
from pallas_sim import particles

STEPS = 800
# LAMMPS gets one list for the whole run, because a rebuild changes its results with rolling or twisting.
_LIST = "neighbor 1.2 bin\nneigh_modify once yes\n"
_SLOPE = 26  # degrees
_CHUTE_LAW = particles.Hooke(kn=2e5, kt=2e5 * 2 / 7, gamma_n=50, friction=0.5)
_CHUTE = f"""
group floor type 2
group flow type 1
pair_style granular
pair_coeff * * {lmp.hooke(_CHUTE_LAW, 0.5)}
{_LIST}
neigh_modify exclude group floor floor
fix weight flow gravity 1 chute {_SLOPE}
fix hold floor freeze
fix move flow nve/sphere
"""


class Crystal(NamedTuple):
    law: particles.Hooke | particles.Hertz | particles.DMT | particles.JKR
    deck: str  # the same physics for LAMMPS
    spacing: float = 1.04  # in diameters
    dt: float = 2e-4
    on_a_slope: bool = False  # of frozen grains, under gravity


def _granular(law, arguments: str, **options) -> Crystal:
    deck = f"pair_style granular\npair_coeff * * {arguments}\n{_LIST}fix move all nve/sphere"
    return Crystal(law, deck, **options)


_SLIDING = particles.Hooke(2e3, 600.0, gamma_n=4.0, gamma_t=2.0, friction=0.4)
_ROLLING = particles.Hooke(2e3, 600.0, gamma_n=4.0, friction=0.4, rolling_friction=0.2)
_TWISTING = particles.Hooke(2e3, 600.0, gamma_n=4.0, gamma_t=2.0, friction=0.4, twisting_friction=1e9)
_DAMPED = particles.Hertz(1e4, 0.3, restitution=0.4)
_STRETCH = particles.Hertz(1e4, 0.3, friction=0.4)
_FORCE = particles.Hertz(1e4, 0.3, friction=0.4, history="force")
_ADHESIVE = "{} 1e4 0 0.3 0.5 tangential mindlin NULL 0 {} damping velocity"
CRYSTALS = {
    "sliding": _granular(_SLIDING, lmp.hooke(_SLIDING, 0.5)),
    "rolling": _granular(_ROLLING, lmp.hooke(_ROLLING, 0.5)),
    # LAMMPS turns a capped twist against the spin, not the spring, so this one is never capped. With a
    # reduced radius R of 1/4, the spring and the dashpot go with R^2.
    "twisting": _granular(_TWISTING, lmp.hooke(_SLIDING, 0.5) + " twisting sds 37.5 0.125 1e9"),
    "damped hertz": _granular(_DAMPED, lmp.hertz_mindlin(_DAMPED)),
    "mindlin": _granular(_STRETCH, lmp.hertz_mindlin(_STRETCH)),
    "mindlin force": _granular(_FORCE, lmp.hertz_mindlin(_FORCE)),
    # This LAMMPS leaves the pull-off force out of the load for DMT's friction, so that has none here.
    "dmt": _granular(particles.DMT(1e4, 0.3, 0.5), _ADHESIVE.format("dmt", 0)),
    # LAMMPS's JKR contacts let go at the greatest pull, before the neck snaps, so none may open.
    "jkr": _granular(particles.JKR(1e4, 0.3, 0.5, friction=0.3), _ADHESIVE.format("jkr", 0.3), spacing=0.85),
    # The law and the slope of LAMMPS's chute benchmark, for the time of about one collision and a half.
    "chute": Crystal(
        _CHUTE_LAW,
        _CHUTE,
        spacing=1.001,
        dt=1e-5,
        on_a_slope=True,
    ),
}


def scene(name: str) -> tuple[particles.State, particles.System]:
    """256 spheres of diameter and mass 1, with speeds and spins of about 1."""
    crystal = CRYSTALS[name]
    r = particles.lattice([0] * 3, [crystal.spacing * 6.1] * 3, crystal.spacing, "fcc")
    side = 4 * crystal.spacing * 2**0.5
    # NumPy promises never to change the numbers of this generator, on which the stored results depend.
    v, omega = np.random.RandomState(0).normal(size=(2, 256, 3))
    frozen = (r[:, 2] < r[:, 2].min() + 0.1) & crystal.on_a_slope
    v[frozen] = omega[frozen] = 0
    if crystal.on_a_slope:
        gravity = [np.sin(np.radians(_SLOPE)), 0, -np.cos(np.radians(_SLOPE))]
        box = [0, 0, -1], [side, side, side + 2]
        system = particles.make_system(crystal.dt, *box, crystal.law, (True, True, False), gravity)
        return particles.make_state(system, r, 0.5, 1.0, v, omega, frozen, material=frozen), system
    system = particles.make_system(crystal.dt, [0] * 3, [side] * 3, crystal.law)
    return particles.make_state(system, r, 0.5, 1.0, v, omega), system


def of_lammps(name: str) -> dict[str, np.ndarray]:
    final, _ = lmp.run(*scene(name), CRYSTALS[name].deck, STEPS)
    return {"v": final.v, "omega": final.omega}

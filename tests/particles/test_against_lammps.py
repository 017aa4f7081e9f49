"""A dense, moving crystal for 800 steps, grain by grain beside LAMMPS's pair_style granular."""

import numpy as np
import pytest

from bench import lmp
from pallas_sim import particles

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("x64"),
    pytest.mark.skipif(not lmp.is_installed(), reason="needs LAMMPS"),
]

# LAMMPS gets one list for the whole run, because a rebuild changes its results with rolling or twisting.
DECK = (
    "pair_style granular\npair_coeff * * {}\nneighbor 1.2 bin\nneigh_modify once yes\nfix move all nve/sphere"
)
SLIDING = particles.Hooke(2e3, 600.0, gamma_n=4.0, gamma_t=2.0, friction=0.4)
ROLLING = SLIDING.replace(gamma_t=0, rolling_friction=0.2)
DAMPED, ROUGH = particles.Hertz(1e4, 0.3, restitution=0.4), particles.Hertz(1e4, 0.3, friction=0.4)
ADHESIVE = "{} 1e4 0 0.3 0.5 tangential mindlin NULL 0 {} damping velocity"
CASES = {
    "sliding": (SLIDING, lmp.hooke(SLIDING, 0.5)),
    "rolling": (ROLLING, lmp.hooke(ROLLING, 0.5)),
    # LAMMPS turns a capped twist against the spin, not the spring, so this one is never capped. With a
    # reduced radius R of 1/4, the spring and the dashpot go with R^2.
    "twisting": (
        SLIDING.replace(twisting_friction=1e9),
        lmp.hooke(SLIDING, 0.5) + " twisting sds 37.5 0.125 1e9",
    ),
    "damped hertz": (DAMPED, lmp.hertz_mindlin(DAMPED)),
    "mindlin": (ROUGH, lmp.hertz_mindlin(ROUGH)),
    # This LAMMPS leaves the pull-off force out of the load for DMT's friction, so that has none here.
    "dmt": (particles.DMT(1e4, 0.3, 0.5), ADHESIVE.format("dmt", 0)),
    "jkr": (particles.JKR(1e4, 0.3, 0.5, friction=0.3), ADHESIVE.format("jkr", 0.3)),
}


@pytest.mark.parametrize("name", CASES)
def test_velocities_and_spins_agree(name):
    # LAMMPS's JKR contacts let go at the greatest pull, before the neck snaps, so none may open.
    (law, theirs), spacing = CASES[name], 0.85 if name == "jkr" else 1.04
    r, side = particles.lattice([0] * 3, [spacing * 6.1] * 3, spacing, "fcc"), 4 * spacing * 2**0.5
    system = particles.make_system(2e-4, [0] * 3, [side] * 3, law)
    state = particles.make_state(system, r, 0.5, 1.0, *np.random.default_rng(0).normal(size=(2, 256, 3)))
    expected, final = lmp.run(state, system, DECK.format(theirs), 800)[0], particles.step(state, system, 800)
    assert np.std(expected.v - state.v) > 0.5
    # LAMMPS does not turn a spring into the new tangent plane while the turn is very small.
    tolerance = 1e-4 if name == "rolling" else 1e-9
    np.testing.assert_allclose([final.v, final.omega], [expected.v, expected.omega], atol=tolerance)

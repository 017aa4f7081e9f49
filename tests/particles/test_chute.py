import jax
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles
from tests.particles.scenes import energies


@pytest.mark.parametrize(
    ("search", "x64"),
    [
        ("cells", False),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [("cells", True), ("sap", False)]),
    ],
)
def test_energies_match_lammps(real_input, search, x64):
    data, slope = particles.read(real_input("chute/data.chute")), np.radians(26)
    law = particles.Hooke(kn=2e5, kt=2e5 * 2 / 7, gamma_n=50, friction=0.5)
    gravity = [np.sin(slope), 0, -np.cos(slope)]
    with jax.enable_x64(x64):
        box = data.box_anchor, data.box_length
        system = particles.make_system(1e-4, *box, law, (True, True, False), gravity, search=search)
        state = particles.make_state(system, data.r, data.rad, data.mass, data.v, data.omega, data.kind == 2)
        state = particles.step(state, system, 100)
    ps.check(state)
    # LAMMPS's own figures. In 100 steps they change by 153 and by 30.
    np.testing.assert_allclose(energies(state), [784292.08, 1571.0968], atol=0.5, rtol=0)

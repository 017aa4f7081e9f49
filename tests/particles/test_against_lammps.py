"""Dense, moving crystals, grain by grain beside the stored results of LAMMPS."""

import numpy as np
import pytest

from bench import lmp
from bench.validation import crystals, heap, plants, references
from pallas_sim import particles


def assert_agrees(name, tolerance):
    state, system = crystals.scene(name)
    expected, final = lmp.stored(name), particles.step(state, system, crystals.STEPS)
    assert np.std(expected["v"] - state.v) > 0.5
    np.testing.assert_allclose([final.v, final.omega], [expected["v"], expected["omega"]], atol=tolerance)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", crystals.CRYSTALS)
def test_velocities_and_spins_agree(name):
    # LAMMPS does not turn a spring into the new tangent plane while the turn is very small.
    assert_agrees(name, 1e-4 if name == "rolling" else 1e-9)


@pytest.mark.parametrize("name", ["chute", "mindlin force"])
def test_they_agree_in_the_default_precision(name):
    # A contact that begins or slips a step later changes a spin by about 2.5 mu F dt / (m R), or 1e-2.
    assert_agrees(name, 1e-2)


@pytest.mark.slow
@pytest.mark.skipif(not lmp.is_installed(), reason="needs LAMMPS")
@pytest.mark.parametrize("name", references.RUNS)
def test_the_stored_results_are_still_those_of_lammps(name):
    stored, fresh = lmp.stored(name), references.of_lammps(name)
    if name in heap.SIZES:  # a heap is chaotic, so another build of LAMMPS gives it only the same slope
        angles = heap.angle(stored["heights"]), heap.angle(fresh["heights"])
        np.testing.assert_allclose(*angles, rtol=0.06 if name == "heap" else 0.15)
    elif name in plants.RUNS:  # so are these
        found = [
            plants.discharge_rate(x["time"], x["out"]) if "out" in x else x["height"] for x in (stored, fresh)
        ]
        np.testing.assert_allclose(*found, rtol=0.05)
    else:
        np.testing.assert_allclose([stored["v"], stored["omega"]], [fresh["v"], fresh["omega"]], atol=1e-9)

"""Four packages have a State and a System, and each call says which it needs."""

import inspect

import jax
import numpy as np
import pytest

from pallas_sim import coupling, mpm, particles, rigid
from tests.saving import samples, solver_samples

PACKAGES = {"particles": particles, "rigid": rigid, "mpm": mpm, "coupling": coupling}


def takes_a_pair(call):
    if inspect.isclass(call):
        return False
    needed = [x.name for x in inspect.signature(call).parameters.values() if x.default is x.empty]
    return needed in (["state", "system"], ["where", "system"]) and call is not rigid.inverse_kinematics


@pytest.fixture(scope="module")
def pairs():
    return {"rigid": samples.robots(), "coupling": solver_samples.in_ground()}


@pytest.mark.parametrize("package", PACKAGES)
def test_a_state_of_another_package_is_named_with_the_cure(package, pairs):
    other = "rigid" if package == "coupling" else "coupling"
    cure = {"coupling": "", "rigid": ".*pass state.robot"}.get(package, ".*pass state.medium")
    calls = [getattr(PACKAGES[package], name) for name in PACKAGES[package].__all__]
    calls = [call for call in calls if takes_a_pair(call)]
    assert len(calls) >= 3
    for call in calls:
        with pytest.raises(TypeError, match=f"{package}.System, but got {other}.State, {other}.System{cure}"):
            call(*pairs[other])


@pytest.mark.parametrize("measure", [particles.packing_fraction, particles.face_loads, particles.energies])
def test_frames_are_not_measured_as_one_world(measure):
    state, system = samples.gas()
    frames = jax.tree.map(lambda x: np.stack([x, x]), state)
    with pytest.raises(ValueError, match="vmap"):
        measure(frames, system)

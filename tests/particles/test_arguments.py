"""An argument that a cast would turn into something else is refused, by name."""

import jax
import numpy as np
import pytest

from pallas_sim import particles

LAW = particles.Hooke(kn=1e3)
SYSTEM = {"dt": 1e-3, "box_anchor": [0, 0], "box_length": [9, 9], "law": LAW}
STATE = {"r": [[1, 1], [3, 3]], "rad": 0.5, "mass": 1.0}
MASKED = np.ma.array([[1.0, 1.0], [3.0, 3.0]], mask=[[0, 0], [0, 1]])
refused = (TypeError, ValueError)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"periodic": "False"}, "periodic is 'False' but must be True or False"),
        ({"periodic": ["p", "f"]}, "must be True or False"),
        ({"periodic": [0, 2]}, "must be True or False"),
        ({"periodic": None}, "must be True or False"),
        ({"dt": True}, "dt is True or False but must be a number"),
        ({"dt": np.timedelta64(1, "ms")}, "dt holds durations"),
        ({"box_length": ["9", "9"]}, "box_length holds text"),
        ({"gravity": [0, 1j]}, "gravity holds complex numbers"),
        ({"shear_rate": False}, "shear_rate is True or False"),
        ({"law": particles.Hooke(kn=1e3, friction=True)}, "law.friction is True or False"),
        ({"thermostat": particles.Langevin("1", 1)}, "thermostat.temperature holds text"),
        ({"walls": [particles.Box([0, 0], [1, 1], inside="no")]}, r"walls\[0\].inside is 'no'"),
        ({"walls": [particles.Cylinder([0, 0], True)]}, "radius is True or False"),
        (
            {"walls": [particles.Mesh([[0, 0], [1, 1]], [[0, 0.9]])]},
            r"faces\[0, 1\] is 0.9 but must be a whole",
        ),
        ({"walls": [particles.Mesh([[0, 0], [1, 1]], np.array([[0, 2**32 + 1]]))]}, "that fits int32"),
    ],
)
def test_of_a_system(change, message):
    with pytest.raises(refused, match=message):
        particles.make_system(**SYSTEM | change)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": MASKED}, "r holds masked entries"),
        ({"v": np.ones((2, 2), complex)}, "v holds complex numbers"),
        ({"rad": np.array([True, True])}, "rad is True or False"),
        ({"frozen": ["False", "True"]}, "frozen holds text"),
        ({"clump": np.array([True, False])}, "clump holds True and False"),
        ({"seed": 0.5}, "seed is 0.5 but must be a whole number"),
        ({"seed": 2**32 + 3}, "fits 32 bits"),
    ],
)
def test_of_a_state(change, message):
    with pytest.raises(refused, match=message):
        particles.make_state(particles.make_system(**SYSTEM), **STATE | change)


@pytest.fixture(scope="module")
def scene():
    system = particles.make_system(**SYSTEM)
    return particles.make_state(system, **STATE), system


@pytest.mark.parametrize("n", [np.int64(2**32 + 3), 2**31, True, 2.0, np.array([1, 2]), "3"])
def test_a_number_of_steps(scene, n):
    with pytest.raises(ValueError, match="whole number of steps"):
        particles.step(*scene, n)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda *scene: jax.jit(particles.step)(*scene, 2.5), "whole number of steps"),
        (lambda *scene: particles.minimize(*scene, 2**32 + 3), "whole number of steps"),
        (lambda state, _: state.replace(r=MASKED), "r holds masked entries"),
        (lambda state, _: state.replace(ID=np.array([0, 2**32])), r"ID\[1\] .* that fits int32"),
        (lambda state, _: state.replace(material=[0, 0.5]), r"material\[1\] is 0.5"),
        (lambda state, _: state.replace(frozen=[0, 2]), r"frozen\[1\] is 2 but must be True or False"),
        (lambda _, system: system.replace(periodic="no"), "must be True or False"),
        (lambda *scene: particles.packing_fraction(*scene, volume=-1), "volume is -1 but must be positive"),
        (lambda *scene: particles.coordination(*scene, least=2.5), "least is"),
        (lambda *scene: particles.profile(*scene, axis=True), "axis is True"),
        (lambda *scene: particles.split(*scene, local="False"), "local is 'False'"),
        (lambda *scene: particles.suggest_dt(*scene, speed="2"), "speed holds text"),
        (lambda *_: particles.lattice([0, 0], [9, 9], True), "spacing is True or False"),
        (lambda *_: particles.sample_radii(3, ["1", "2"]), "rad holds text"),
    ],
)
def test_of_later_calls(scene, call, message):
    with pytest.raises(refused, match=message):
        call(*scene)

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import particles
from tests.kernels.gpu.compiling import lower_for_gpu
from tests.particles.scenes import ROUGH, random_scene


def walled(search="cells"):
    walls = [particles.Plane(np.zeros(3), np.ones(3))]
    return particles.step, random_scene(2, (6, 6, 6), (True, False, True), search, walls=walls)


@pytest.mark.smoke
def test_one_call_equals_many_bit_for_bit():
    _, (state, system) = walled()
    many = functools.reduce(lambda state, _: particles.step(state, system), range(25), state)
    assert not np.array_equal(many.neighbors.order, state.neighbors.order)
    for result in (
        particles.step(state, system, 25),
        ps.rollout(particles.step, state, system, 25, every=7)[0],
    ):
        jax.tree.map(np.testing.assert_array_equal, result, many)


@pytest.mark.parametrize("x64", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_feeding_back_and_changing_values_compiles_once(x64):
    with jax.enable_x64(x64):
        _, (state, system) = walled()
        step = jax.jit(lambda state, system: particles.step(state, system))
        for _ in range(3):
            state = step(state, system)
        step(state.replace(v=np.zeros((150, 3))), system.replace(dt=1e-4, gravity=(0, 0, -1)))
        step(state, system.replace(law=system.law.replace(kn=10)))
        step(state, system.replace(law=particles.Hooke(kn=5)))
        assert step._cache_size() == 1
        assert state.r.dtype == (np.float64 if x64 else np.float32)


@pytest.mark.parametrize(
    ("backend", "search"),
    [("xla", "cells"), *(pytest.param(name, "sap", marks=pytest.mark.slow) for name in ("xla", "interpret"))],
)
def test_back_ends_agree(backend, search):
    _, (state, system) = walled(search)
    expected = particles.step(state, system, 4)
    with ps.backend(backend):
        result = particles.step(state, system, 4)
    # Float32 positions, differentiated by a stiffness of 2000 over four steps.
    np.testing.assert_allclose(result.v, expected.v, atol=2e-3)
    np.testing.assert_allclose(result.omega, expected.omega, atol=2e-2)


def test_a_batch_of_systems_equals_each_alone():
    _, (state, system) = walled()

    def run(kn):
        return particles.step(state, system.replace(law=system.law.replace(kn=kn)), 20).v

    stiffnesses = jnp.array([500.0, 2000.0])
    np.testing.assert_allclose(jax.jit(jax.vmap(run))(stiffnesses), list(map(run, stiffnesses)), atol=2e-3)


@pytest.mark.smoke
def test_the_step_lowers_for_a_gpu():
    step, scene = walled()
    assert "pallas_sim_" not in lower_for_gpu(step, *scene).replace("pallas_sim_kernel", "")


def test_a_law_that_no_kernel_can_hold_is_refused_not_slowed():
    system = particles.make_system(0.1, [0, 0], [9, 9], lambda contact: abs(jnp.fft.fft(contact.normal)))
    with pytest.raises(NotImplementedError, match=r"'fft', at .*test_interface\.py"):
        particles.make_state(system, [[1, 1], [2, 2]], 1.0, 1.0)


def test_no_grains():
    system = particles.make_system(0.1, [0, 0], [9, 9], ROUGH)
    final, frames = ps.rollout(
        particles.step, particles.make_state(system, np.zeros((0, 2)), 1.0, 1.0), system, 3
    )
    ps.check(final)
    assert frames.r.shape == (3, 0, 2)


SYSTEM = {"dt": 1e-3, "box_anchor": [0, 0], "box_length": [9, 9], "law": ROUGH}
STATE = {"r": [[1, 1], [3, 3], [5, 5]], "rad": [1, 1, 0.5], "mass": 1.0}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dt": 0}, "dt is 0 but must be positive"),
        ({"box_length": 9}, "box_length has shape"),
        ({"box_anchor": [0, 0, 0]}, r"box_anchor has shape \(3,\) but must have shape \(2,\)"),
        ({"gravity": [0, np.nan]}, r"gravity\[1\] is nan"),
        ({"periodic": [True] * 3}, "periodic has shape"),
        ({"search": "octree"}, "search is 'octree'; choose"),
        ({"walls": [particles.Plane([0, 0], [0, 0])]}, r"walls\[0\].normal is zero"),
        ({"law": particles.Hooke(kn=-1)}, "law.kn is -1"),
        ({"law": particles.Hertz(1e6, 0.3, restitution=1.5)}, "law.restitution is 1.5"),
        ({"law": particles.Hooke(1, gamma_n=1, restitution=0.5)}, "gamma_n is 1 but must be left out"),
        ({"law": lambda contact: contact.overlap}, r"must return a force of shape \(2,\)"),
        ({"law": "hooke"}, "law is 'hooke'; give Hooke"),
        ({"box_length": [9, 3.9]}, r"box_length\[1\] is 3.9, too small.*at least 4"),
        ({"r": np.zeros((3, 3))}, r"r has shape \(3, 3\) but must have shape \(n, 2\)"),
        ({"r": [[1, 1], [2]]}, "r must be a rectangular array"),
        ({"v": np.zeros((2, 2))}, r"v has shape \(2, 2\) but must have shape \(3, 2\)"),
        ({"rad": [1, 0, 1]}, r"rad\[1\] is 0 but must be positive"),
        ({"mass": -1}, r"mass\[0\] is -1 but must be positive"),
        ({"omega": [0, np.inf, 0]}, r"omega\[1\] is inf"),
        ({"frozen": [0, 2, 1]}, r"frozen\[1\] is 2 but must be True or False"),
        ({"r": [[1, 1], [2, 1], [1, 2]], "capacity": 1}, "capacity is 1 but a grain already has 2"),
    ],
)
def test_bad_input_names_the_field(change, message):
    for_state = {
        name: change.pop(name) for name in {*STATE, "v", "omega", "frozen", "capacity"} & set(change)
    }
    with pytest.raises((ValueError, TypeError), match=message):
        particles.make_state(particles.make_system(**SYSTEM | change), **STATE | for_state)


def test_mistakes_made_later_are_named_too():
    system = particles.make_system(**SYSTEM)
    state = particles.make_state(system, **STATE)
    with pytest.raises(ValueError, match=r"state.rad has shape \(2,\) but must have shape \(3,\)"):
        particles.step(state.replace(rad=jnp.ones(2)), system)
    with pytest.raises(ValueError, match="another number of walls"):
        particles.step(state, system.replace(walls=[particles.Plane([0, 0], [0, 1])]))
    with pytest.raises(ValueError, match="n is -1"):
        particles.step(state, system, -1)
    with pytest.raises(ps.SimulationError, match=r"box_length\[0\] is 9, too small"):
        ps.check(particles.step(state.replace(rad=state.rad * 3), system))
    with pytest.raises(ps.SimulationError, match=r"state.r is not finite"):
        ps.check(particles.step(state.replace(v=state.v.at[0, 0].set(np.nan)), system, 3))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"law": particles.Hertz([1e6, 2e6], 0.3, friction=[0, 0, 0])}, "law.young is for 2 materials"),
        ({"law": particles.Hooke([[1, 2], [3, 4]])}, "the same for both orders of a pair"),
        ({"law": particles.Hooke(1, rolling_friction=0.1)}, "law.kt is 0 but must be positive, as rolling"),
        ({"law": particles.JKR(1e6, 0.3, -1)}, "law.surface_energy is -1"),
        ({"walls": [particles.Box([0, 0], [1, -1])]}, r"upper - walls\[0\].lower\)\[1\] is -1"),
        (
            {"walls": [particles.Mesh([[0, 0], [1, 1]], [[1, 2]])]},
            "must be the index of a vertex, from 0 to 1",
        ),
        ({"walls": [particles.Cylinder([0, 0], 1, omega=[0, 0, 1])]}, r"omega has shape \(3,\)"),
        ({"shear_rate": 1, "periodic": False}, "needs x and y to be periodic"),
        ({"strain_rate": [0, -1], "periodic": (True, False)}, "must be zero along an open axis"),
        ({"thermostat": particles.Langevin(-1, 1)}, "thermostat.temperature is -1"),
    ],
)
def test_a_bad_material_wall_or_process_names_the_field(change, message):
    with pytest.raises(ValueError, match=message):
        particles.make_system(**SYSTEM | change)

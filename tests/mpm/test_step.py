"""The step against a plain NumPy one and against conservation laws; its precision, batches and faults."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_sim as ps
from pallas_sim import mpm
from tests.kernels.gpu.compiling import compile_for_gpu
from tests.mpm.scenes import CELL, DENSITY, RUBBER, SAND, G, assert_same, block, floor, run

slow = pytest.mark.slow


def stirred(state, speed=0.5):
    return state.replace(v=speed * np.random.default_rng(0).normal(size=state.v.shape))


def textbook(r, v, steps, dt, young, poisson):
    """MLS-MPM of a neo-Hookean solid, as Hu and others give it, on a dense grid in float64."""
    dim, shear = r.shape[1], young / (2 * (1 + poisson))
    lame, one = young * poisson / ((1 + poisson) * (1 - 2 * poisson)), np.eye(dim)
    affine, deformation = np.zeros((len(r), dim, dim)), np.tile(one, (len(r), 1, 1))
    for _ in range(steps):
        deformation = (one + dt * affine) @ deformation
        log_volume = np.log(np.linalg.det(deformation))[:, None, None]
        stress = shear * (deformation @ deformation.mT - one) + lame * log_volume * one
        base = np.floor(r / CELL - 0.5)
        f = r / CELL - base
        splines = np.array([(1.5 - f) ** 2 / 2, 0.75 - (f - 1) ** 2, (f - 0.5) ** 2 / 2])
        links = [
            (tuple((base + k).astype(int).T + 10), splines[k, :, range(dim)].prod(0)[:, None], (k - f) * CELL)
            for k in itertools.product(range(3), repeat=dim)
        ]
        mass, momentum = np.zeros((30,) * dim + (1,)), np.zeros((30,) * dim + (dim,))
        for node, w, arm in links:
            np.add.at(mass, node, w)
            np.add.at(
                momentum,
                node,
                w * (v + np.einsum("nij,nj->ni", affine - 4 * dt / CELL**2 / DENSITY * stress, arm)),
            )
        u = momentum / np.maximum(mass, 1e-300) - dt * G * one[-1]
        v = sum(w * u[node] for node, w, _ in links)
        affine = 4 / CELL**2 * sum(np.einsum("ni,nj->nij", w * u[node], arm) for node, w, arm in links)
        r = r + dt * v
    return r, v


@pytest.mark.parametrize("dim", [2, 3])
def test_it_is_the_textbooks_step(dim):
    """The block flies through two cells, so that the nodes are laid out anew on the way."""
    state, system = block(dim=dim)
    state = stirred(state)
    state = state.replace(v=state.v + 2.0)
    r, v = textbook(mpm.positions(state), np.asarray(state.v, float), 50, 2e-4, 2e5, 0.3)
    final = run(state, system, 50)
    np.testing.assert_allclose(final.r, r, atol=1e-7)
    np.testing.assert_allclose(final.v, v, atol=1e-5)
    np.testing.assert_allclose(final.time, 0.01, rtol=1e-6)


def test_one_call_equals_many_bit_for_bit():
    state, system = block(SAND, [floor()], v=[2.0, -0.3], wall_friction=0.3)
    stepwise = state
    for n in (1, 0, 30, 7, 62):
        stepwise = mpm.step(stepwise, system, n)
    assert_same(stepwise, run(state, system, 100))


def test_a_stiff_body_flies_along_its_parabola_far_from_the_origin():
    """A step adds 5e-6 m/s to 10 m/s, which is five roundings, and moves it by a two-hundredth of one."""
    state, system = block(mpm.Elastic(2e11, 0.3), dt=2e-7, origin=1e4, v=[3.0, 10.0])
    final, time = run(state, system, 20_000), 20_000 * float(system.dt)
    np.testing.assert_allclose(10 - final.v[:, 1], G * time, rtol=1e-4)
    travel = mpm.positions(final) - mpm.positions(state)
    rounding = 20_000 * 2.0**-48 * 1e4  # of a position in two parts, at each step
    np.testing.assert_allclose(travel.mean(0), [3 * time, 10 * time - G * time**2 / 2], atol=rounding / 2)


def test_a_slow_stiff_body_rings_at_its_own_frequency():
    """Its strain is 1e-10. A free bar's first mode has the period 2 L / c."""
    system = mpm.make_system(2e-7, [-0.05, -0.05], [0.7, 0.2], CELL, mpm.Elastic(2e11, 0.0))
    r, volume = mpm.fill(system, [0, 0], [0.32, 0.005])
    state = mpm.make_state(system, r, volume, 7850.0, v=5e-7 * np.cos(np.pi * r[:, :1] / 0.32) * [1, 0])
    half_period = round(0.32 / np.sqrt(2e11 / 7850) / 2e-7)
    np.testing.assert_allclose(run(state, system, half_period // 2).v, 0, atol=2.5e-8)
    np.testing.assert_allclose(run(state, system, half_period).v, -state.v, atol=2.5e-8)


def test_the_origin_changes_nothing():
    def travel(origin):
        state, system = block(SAND, [floor(height=origin)], origin=origin, wall_friction=0.3)
        return mpm.positions(run(state, system, 300)) - mpm.positions(state)

    near = travel(0.0)
    assert np.abs(near).max() > 0.3 * CELL
    np.testing.assert_allclose(travel(-12345.678), near, atol=1e-4 * CELL)


@slow
def test_a_huge_box_changes_nothing():
    """It is 10^7 cells wide, which float32 cannot count from its corner. The cell is a power of two."""

    def run_in(side):
        system = block(SAND, [floor()], wall_friction=0.3)[1]
        system = system.replace(box_anchor=[-side / 2] * 2, box_length=[side] * 2, cell=2.0**-7)
        state = mpm.make_state(system, *mpm.fill(system, [0, 0], [0.04] * 2), DENSITY, capacity=784, span=28)
        return mpm.positions(run(state, system, 300))

    np.testing.assert_allclose(run_in(1e5), run_in(1.0), atol=1e-3 * CELL)


@slow
def test_a_periodic_side_wraps_round():
    state, system = block(v=[5.0, 0.0], periodic=[True, False], gravity=[0, 0])
    state = state.replace(v=state.v + stirred(state, 0.1).v)
    wrapped = run(state, system, 220)
    free = run(*(lambda s: (mpm.make_state(s, state.r, state.volume, DENSITY, state.v), s))(
        mpm.make_system(2e-4, [-0.05, -0.05], [1, 0.2], CELL, RUBBER)), 220)  # fmt: skip
    np.testing.assert_allclose(wrapped.r, free.r - np.array([[0.2, 0]]), atol=1e-6)


def test_empty_space_takes_no_room():
    system = mpm.make_system(2e-4, [-500] * 3, [1000] * 3, CELL, RUBBER)
    state = mpm.make_state(system, *mpm.fill(system, [0] * 3, [0.04] * 3), DENSITY)
    assert state.room.nodes + np.prod(state.room.span) < 1e5


@slow
@pytest.mark.parametrize("room", [{"capacity": 150}, {"span": 12}])
def test_room_that_runs_out_is_reported_or_made(room):
    state, system = block(SAND, gravity=[0, 0])
    state = state.replace(v=40 * (state.r - 0.02))
    tight = mpm.make_state(system, mpm.positions(state), state.volume, DENSITY, state.v, **room)
    with pytest.raises(ps.SimulationError, match=rf"overflow.*{next(iter(room))}="):
        ps.check(jax.jit(mpm.step)(tight, system, 150))
    expected = run(state, system, 150)
    np.testing.assert_allclose(run(tight, system, 150).r, expected.r, atol=1e-7)
    np.testing.assert_allclose(ps.rollout(mpm.step, tight, system, 150, 50)[1].r[-1], expected.r, atol=1e-7)


def test_particles_that_leave_the_grid_are_reported():
    final = mpm.step(*block(v=[-5.0, 0.0]), 100)
    assert final.lost.any() and np.isfinite(final.r).all()
    with pytest.raises(ps.SimulationError, match=r"particles have left the grid.*enlarge the box"):
        ps.check(final)


def test_a_time_step_that_is_too_large_is_reported():
    with pytest.warns(UserWarning, match=r"dt is 0.002 s, too large.*0.000\d+ s or less"):
        state, system = block(dt=2e-3)
    with pytest.raises(ps.SimulationError, match="the time step is too large"):
        ps.check(mpm.step(stirred(state), system, 100))
    steady = run(stirred(state), system.replace(dt=mpm.suggest_dt(state, system), gravity=[0, 0]), 500)
    assert (steady.v**2).sum() < (stirred(state).v ** 2).sum()


@pytest.mark.parametrize("devices", [1, pytest.param(2, marks=slow)])
def test_a_batch_is_its_worlds(devices):
    state, system = block(SAND, [floor()], wall_friction=0.3)

    def world(angle, speed):
        material = SAND.replace(friction_angle=angle)
        return mpm.step(state.replace(v=state.v.at[:, 0].set(speed)), system.replace(material=material), 100)

    given = jnp.array([0.2, 0.7]), jnp.array([0.0, 2.0])
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("worlds",))
    batch = jax.jit(jax.vmap(world))(*jax.device_put(given, jax.NamedSharding(mesh, jax.P("worlds"))))
    ps.check(batch)
    assert (
        len(batch.r.sharding.device_set) == devices
        and batch.r.sharding.shard_shape(batch.r.shape)[0] == 2 // devices
    )
    for k in range(2):
        np.testing.assert_allclose(batch.r[k], world(given[0][k], given[1][k]).r, atol=1e-6)


@slow
@pytest.mark.parametrize("backend", ["xla", "interpret"])
def test_other_back_ends_agree(backend):
    state, system = block(SAND, [floor()], v=[0.5, -0.5], wall_friction=0.3)
    with ps.backend(backend):
        other = run(state, system, 5)
    np.testing.assert_allclose(other.v, run(state, system, 5).v, atol=1e-5)


def gpu_program():
    ramp = mpm.Mesh([[-1, -1, 0], [1, -1, 0], [0, 1, 0]], [[0, 1, 2]], velocity=[0, 0, 0.1])
    system = mpm.make_system(
        2e-4, [0] * 3, [0.2] * 3, CELL, [SAND, mpm.Snow(1e5, 0.2)], walls=[floor(3), ramp]
    )
    state = mpm.make_state(system, *mpm.fill(system, [0] * 3, [0.04] * 3), DENSITY, material=1)
    return jax.grad(lambda v: mpm.step(state.replace(v=v), system, 2).r.sum()), (state.v,)


@slow
@pytest.mark.compiles
def test_it_compiles_for_a_gpu():
    assert compile_for_gpu(gpu_program)[0].kernels

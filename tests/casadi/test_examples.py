import functools

import casadi as ca
import jax
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import pallas_sim as ps
from pallas_sim import particles
from pallas_sim.casadi import examples
from tests.casadi import reference, test_matrix_graphs, test_operations
from tests.kernels.gpu.compiling import Float64, compile_for_gpu

THRUST = np.array([20.0, 5, -3, 0.1, 0.2, 0.5])
START = np.array([0, 0, 5, 0.1, -0.2, 0.3, 0.2, 0, 0.1, 0.3, 0, -0.2])


@functools.cache
def vehicle():
    return ps.from_casadi(examples.vehicle(), batch_inputs=["x", "p"])


def step(x, p):
    return vehicle()(x, THRUST, p, 0.02)


def test_the_arm_equals_a_product_of_transforms():
    q = np.random.default_rng(0).uniform(-3, 3, (50, 4))
    position, rotation = ps.from_casadi(examples.arm(), batch_inputs=["q"])(q, examples.ARM_LINKS)
    frame, tip = Rotation.identity(50), np.zeros((50, 3))
    for angle, (offset, length, twist) in zip(q.T, examples.ARM_LINKS):
        frame *= Rotation.from_euler("z", angle[:, None])
        tip += frame.apply([length, 0, offset])
        frame *= Rotation.from_euler("x", twist)
    np.testing.assert_allclose(position, tip, atol=1e-6)
    np.testing.assert_allclose(rotation, frame.as_matrix(), atol=2e-6)


def test_the_vehicle_keeps_its_energy_in_an_ideal_fluid():
    p = examples.VEHICLE_PARAMETERS.copy()
    p[13:25], p[25], p[26:32] = 0, 9.81 * p[0], 0  # no drag, no net buoyancy and no current
    xx, yy, zz, xy, xz, yz = p[1:7]
    mass = np.diag(p[7:13] + np.repeat([p[0], 0], 3))
    mass[3:, 3:] += [[xx, xy, xz], [xy, yy, yz], [xz, yz, zz]]
    after = examples.vehicle().fold(100)(START, 0, p, 0.005).full()[6:, 0]
    assert abs(after - START[6:]).max() > 0.05
    np.testing.assert_allclose(after @ mass @ after, START[6:] @ mass @ START[6:], rtol=1e-8)


def test_the_vehicle_rolls_out_over_80000_samples():
    p = examples.vehicle_samples(80_000).astype(np.float32)
    final, frames = ps.rollout(step, np.tile(START, (80_000, 1)).astype(np.float32), p, 50, every=25)
    assert frames.shape == (2, 80_000, 12)
    assert np.isfinite(final).all()
    for k in 0, 12_345, 79_999:
        path = examples.vehicle().mapaccum(50)(START, THRUST, p[k].astype(float), 0.02).full()
        np.testing.assert_allclose(frames[:, k], path.T[24::25], rtol=1e-5, atol=1e-5)


def test_gradients_through_a_rollout(x64):
    x, u = ca.SX.sym("x", 2), ca.SX.sym("u")
    pendulum = ca.Function("pendulum", [x, u], [x + 0.1 * ca.vertcat(x[1], -u * ca.sin(x[0]))])
    f, start, gains = ps.from_casadi(pendulum), np.full((3, 2), 0.5), np.array([[1.0], [2], [3]])
    ours = jax.grad(lambda gains: ps.rollout(f, start, gains, 20)[0][:, 0].sum())(gains)
    whole = ca.Function("whole", [u], [pendulum.fold(20)(start[0], u)[0]])
    np.testing.assert_allclose(ours, reference.jacobians(whole, gains)[:, 0], rtol=1e-12)


def program(name):
    if name == "arm":
        return ps.from_casadi(examples.arm(), ["q"]), (np.zeros((1000, 4)), examples.ARM_LINKS)
    if name == "vehicle":
        return step, (np.zeros((1000, 12)), examples.vehicle_samples(1000))
    if name == "spline_slopes":
        f = ps.from_casadi(reference.of_vector(2, test_matrix_graphs.splines, ca.MX))
        return jax.grad(lambda x: f(x).sum()), (np.zeros((1000, 2)),)
    return ps.from_casadi(reference.of_vector(2, test_operations.every_operation)), (np.zeros((1000, 2)),)


@pytest.mark.compiles
def test_the_examples_and_every_operation_compile_for_an_h100():
    programs = [functools.partial(program, name) for name in ("arm", "vehicle", "spline_slopes", "all")]
    arm, vehicle, *_ = compile_for_gpu(*programs, Float64(programs[-1]))
    assert arm.spill_bytes == vehicle.spill_bytes == 0


@pytest.mark.slow
def test_a_casadi_function_as_the_contact_law_of_particles():
    overlap, k = ca.SX.sym("overlap"), ca.SX.sym("k")
    spring = ps.from_casadi(ca.Function("spring", [overlap, k], [k * overlap * ca.sqrt(overlap)]))
    law = particles.Law(lambda contact, k: spring(contact.overlap, k)[0] * contact.normal, 1e4)
    system = particles.make_system(dt=1e-4, box_anchor=np.zeros(3), box_length=np.full(3, 10.0), law=law)
    r, v = np.array([[4.45, 5, 5], [5.55, 5, 5]]), np.array([[1.0, 0, 0], [-1, 0, 0]])
    state = particles.make_state(system, r=r, v=v, rad=0.5, mass=1.0)
    final, gaps = ps.rollout(particles.step, state, system, 2500, 5, record=lambda s: s.r[1, 0] - s.r[0, 0])
    # The kinetic energy of 1 equals 2/5 k overlap^(5/2) at the deepest point.
    np.testing.assert_allclose(1 - gaps.min(), (2.5 / 1e4) ** 0.4, rtol=2e-3)
    np.testing.assert_allclose(final.v, -v, atol=2e-3)
